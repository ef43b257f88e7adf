"""Registration of an additional image, such as ADC, perfusion or PET, to a case's scans."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core.cases.case import Case
from cfci_core.cases.options import Transforms
from cfci_core.cases.scan import Scan
from cfci_core.errors import CfciError
from cfci_core.geometry import Volume, resample
from cfci_core.preprocess.alignment import RegistrationImage, compute_brain_overlap
from cfci_core.preprocess.coarse import subtract_background
from cfci_core.preprocess.registration import Registration, list_tilt_angles
from cfci_core.transforms import build_rigid_transform, compute_max_displacement_mm

_MIN_TISSUE_OVERLAP = 0.7


def register_additional_image(case: Case, transforms: Transforms, image: Scan) -> NDArray:
    """Register an additional image rigidly to the case's anchor scan.

    An image on the grid of one of the scans takes that scan's transform, unless registration finds a clearly
    different one.

    Args:
        case: The case as read, before alignment.
        transforms: The transforms of the scans that were aligned to the anchor scan.
        image: The image to register.

    Returns:
        A 4×4 matrix from the image's world coordinates to the anchor scan's.

    Raises:
        CfciError: Registration diverges, or leaves the tissue masks with less than 70% overlap.
    """
    same_grid_modalities = [
        modality for modality, scan in case.scans.items() if scan.volume.grid.matches(image.volume.grid)
    ]
    initial_transform = (
        np.array(transforms.get(same_grid_modalities[0], np.eye(4)))
        if same_grid_modalities and case.anchor_modality not in same_grid_modalities
        else np.eye(4)
    )
    fixed, moving = (
        RegistrationImage.from_head(scan.name, subtract_background(scan), scan.tissue_mask)
        for scan in (case.anchor, image)
    )
    region = ndimage.binary_dilation(resample(fixed.brain, fixed.coarse.grid), iterations=2)
    coarse_registration = Registration(fixed.coarse, moving.coarse, region)
    starts = [
        np.linalg.inv(initial_transform),
        *(build_rigid_transform(fixed.centre, moving.centre, tilt) for tilt in list_tilt_angles(12)),
    ]
    header_result, *other_results = coarse_registration.search(starts)
    best = min(other_results, key=lambda candidate: candidate.cost)
    # Costs are negative, so a result must be 10% better than the one initialised from the headers.
    best = (
        best if best.cost < 1.1 * header_result.cost or not np.isfinite(header_result.cost) else header_result
    )
    fine_registration = Registration(
        fixed.fine, moving.fine, resample(Volume(region, fixed.coarse.grid), fixed.fine.grid)
    )
    transform = np.linalg.inv(fine_registration.refine(best.matrix, sample_count=20000).matrix)
    if same_grid_modalities and compute_max_displacement_mm(
        transform, initial_transform, moving.centre
    ) < max(2, image.volume.grid.spacing.max()):
        return initial_transform
    if not np.isfinite(best.cost) or compute_brain_overlap(fixed, moving, transform) < _MIN_TISSUE_OVERLAP:
        raise CfciError(f"{image.name} could not be aligned with {case.anchor.name}.")
    return transform
