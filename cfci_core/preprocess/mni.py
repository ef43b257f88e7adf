"""Affine registration to MNI space, via the bundled average-brain template."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core.cases.options import as_matrix
from cfci_core.cases.result import Result
from cfci_core.geometry import Volume, merge_boxes, resample
from cfci_core.modality import Modality
from cfci_core.preprocess.coarse import estimate_tissue_intensity, resample_isotropic, subtract_background
from cfci_core.preprocess.prepared_case import PreparedCase
from cfci_core.preprocess.registration import Registration, RegistrationResult
from cfci_core.preprocess.template import load_bundled_template
from cfci_core.transforms import build_rigid_transform

_DARK_CSF_MODALITIES = (Modality.T1, Modality.T1CE, Modality.FLAIR)  # like the T1 template
_SPACING_MM = 3


@cache
def _load_template_t1() -> tuple[Volume, NDArray]:
    """Return the bundled template's T1 as float32, and its centroid in RAS millimetres."""
    t1 = load_bundled_template().t1
    return Volume(t1.data.astype(np.float32), t1.grid), t1.grid.to_world(ndimage.center_of_mass(t1.data > 80))


def is_plausible_brain_fit(result: RegistrationResult) -> bool:
    """Return whether an affine registration of two brains has a plausible correlation and scaling."""
    scales = np.linalg.svdvals(result.matrix[:3, :3])
    return bool(result.cost < -0.6 and 0.7 < scales.min() <= scales.max() < 1.5)


def register_to_mni(prepared: PreparedCase, tumour: Volume) -> NDArray | None:
    """Register a case's brain to MNI space with an affine transform.

    Args:
        prepared: The case. Its T1, T1ce or FLAIR scan is registered, whichever covers the brain best.
        tumour: A boolean mask of the voxels to exclude from the similarity metric.

    Returns:
        A 4×4 matrix from the anchor scan's world coordinates to MNI coordinates. None if the scan's
        orientation is unknown, or if the correlation or the scaling is implausible.
    """
    if prepared.midline is None:
        return None
    scans = prepared.stripped.scans
    modality = max(
        (m for m in _DARK_CSF_MODALITIES if m in scans),
        key=lambda m: round(scans[m].foreground_ml / prepared.stripped.anchor.foreground_ml / 2, 1),
    )
    head = resample_isotropic(subtract_background(scans[modality]), _SPACING_MM)
    grid = head.grid.pad(4)
    values = resample(head, grid)
    tissue_intensity = estimate_tissue_intensity(values)
    brain, excluded = values > 0.3 * tissue_intensity, resample(tumour, grid)
    brain |= excluded
    scan_grid = prepared.original.scans[modality].volume.grid.apply_transform(
        prepared.transforms.get(modality, np.eye(4))
    )
    field_of_view = resample(Volume(np.ones((1, 1, 1), bool), scan_grid.downsample(scan_grid.shape)), grid)
    region = ndimage.binary_dilation(brain, iterations=3) & field_of_view & ~ndimage.binary_dilation(excluded)
    template, centre = _load_template_t1()
    registration = Registration(
        Volume(ndimage.gaussian_filter(values.clip(max=1.3 * tissue_intensity), 0.7), grid),
        template,
        region,
        same_contrast=True,
    )
    x, y, z = prepared.midline.rightwards
    correction_degrees = np.degrees([0, math.atan2(z, math.hypot(x, y)), -math.atan2(y, x)])
    start = build_rigid_transform(grid.to_world(ndimage.center_of_mass(brain)), centre, correction_degrees)
    optimum = registration.refine(
        registration.refine(start, sample_count=1000).matrix, affine=True, sample_count=6000
    )
    return load_bundled_template().to_mni @ optimum.matrix if is_plausible_brain_fit(optimum) else None


def add_mni_location(result: Result, prepared: PreparedCase) -> Result:
    """Return `result` with `origin.to_mni` set by registering `prepared`, or None there if that fails."""
    box = merge_boxes([result.box])
    matrix = register_to_mni(prepared, Volume(result.labels[box] > 0, result.grid.crop(box)))
    return result.with_provenance(to_mni=None if matrix is None else as_matrix(matrix))
