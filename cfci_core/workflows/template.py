"""Construction of the average-brain template, through which cases are registered to MNI space."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core.cases.case import read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.errors import CfciError
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.modality import Modality
from cfci_core.preprocess.coarse import resample_isotropic
from cfci_core.preprocess.mni import is_plausible_brain_fit
from cfci_core.preprocess.registration import Registration, RegistrationResult
from cfci_core.preprocess.template import Template, load_bundled_template, write_template
from cfci_core.transforms import build_rigid_transform

_SHAPE = (86, 104, 86)
_GRID = Grid(_SHAPE, np.diag([2.0, 2, 2, 1])).crop_or_pad(-(np.array(_SHAPE) - 1) / 2, _SHAPE)
_MIRROR = np.diag([-1, 1, 1, 1])


def _register_average(t1: Volume, brain: Volume, target_t1: Volume) -> RegistrationResult:
    """Find the affine transform from the world coordinates of an average brain to those of `target_t1`.

    The metric includes a margin around `brain`, which is dark in both images.
    """
    region = ndimage.binary_dilation(brain.data > 127, iterations=2)
    registration = Registration(t1, Volume(resample(target_t1, _GRID), _GRID), region, same_contrast=True)
    return registration.refine(np.eye(4), affine=True, sample_count=10000)


def derive_mni_transform(t1: Volume, brain: Volume) -> NDArray:
    """Return the 4×4 transform from a new average brain to MNI space, by way of the bundled template.

    Args:
        t1: The average T1, symmetric about x = 0.
        brain: The average brain mask on the same grid, scaled to 0–255.

    Raises:
        CfciError: The average does not fit the bundled template.
    """
    bundled = load_bundled_template()
    result = _register_average(t1, brain, bundled.t1)
    if not is_plausible_brain_fit(result):
        raise CfciError(
            "The average of these cases does not fit the bundled template, so it has no transform to MNI "
            "space. Expected upright, skull-stripped adult brains."
        )
    transform = bundled.to_mni @ result.matrix
    return (transform + _MIRROR @ transform @ _MIRROR) / 2  # keeps the midline at x = 0


def _load_centred_brain(source: CaseFiles) -> tuple[Volume, Volume]:
    """Return the skull-stripped T1 and brain mask of `source` at 2 mm, with the centroid at the origin."""
    case = read_case(source)
    case.require_scans()
    scan = case.scans[Modality.T1]
    head, brain_mask = scan.cropped_volume, scan.foreground.mask
    centre = head.grid.to_world(ndimage.center_of_mass(brain_mask))
    grid = head.grid.apply_transform(build_rigid_transform(centre, np.zeros(3)))
    t1 = (head.data / scan.compute_quantile(0.5)).clip(0, 1.5) * brain_mask
    return resample_isotropic(Volume(t1, grid), 2), resample_isotropic(Volume(brain_mask, grid), 2)


def _average_brains(brains: list[tuple[Volume, Volume]], transforms: list[NDArray]) -> tuple[Volume, Volume]:
    """Average (T1, mask) pairs symmetrically, under `transforms` from the template to the brains."""
    total = np.zeros((2, *_SHAPE))
    for volumes, matrix in zip(brains, transforms, strict=True):
        total += [resample(volume, _GRID.apply_transform(matrix)) for volume in volumes]
    total += total[:, ::-1]  # adding the mirror image makes x = 0 the midline
    t1, brain = (np.rint(255 * channel / channel.max()).astype(np.uint8) for channel in total)
    return Volume(t1, _GRID), Volume(brain, _GRID)


def build_template(
    sources: Sequence[CaseFiles], output_directory: Path, progress: Callable[[int, int], None]
) -> None:
    """Average the centred brains, register them to that average, and average them again.

    Args:
        sources: Skull-stripped cases with all four scans.
        output_directory: Receives the template's images and its transform to MNI space.
        progress: Called with the completed and total step counts, at two steps per case.

    Raises:
        CfciError: A case lacks a scan, or the average cannot be registered to MNI space.
    """
    brains = []
    for source in sources:
        brains.append(_load_centred_brain(source))
        progress(len(brains), 2 * len(sources))
    initial_average = _average_brains(brains, [np.eye(4)] * len(brains))
    transforms = []
    for t1, _ in brains:
        transforms.append(_register_average(*initial_average, t1).matrix)
        progress(len(brains) + len(transforms), 2 * len(sources))
    t1, brain = _average_brains(brains, transforms)
    write_template(Template(t1, brain, derive_mni_transform(t1, brain)), output_directory)
