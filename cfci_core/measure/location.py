"""Anatomical location of a tumour, and resampling of labels to MNI space."""

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.options import Matrix
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.geometry import Grid, Volume, compute_bounding_box, merge_boxes, resample
from cfci_core.labels import Region, compute_region_mask
from cfci_core.measure.atlas import Atlas
from cfci_core.measure.lesions import iter_lesion_masks
from cfci_core.measure.mask_location import Location, locate_mask

__all__ = ["MNI_GRID", "Location", "location", "resample_to_mni"]

_MIN_NAMED_ML, _MIN_NAMED_ENHANCING_ML = 1.0, 0.1
"""A lesion other than the largest is named in `Location.text` if its volume or its ET reaches these."""
_MAX_NAMED_LESIONS = 3
MNI_GRID = Grid((182, 218, 182), np.array([[1.0, 0, 0, -91], [0, 1, 0, -126], [0, 0, 1, -72], [0, 0, 0, 1]]))
"""The grid of FSL's MNI152 template at 1 mm, reoriented to RAS."""


def _join_descriptions(descriptions: list[str]) -> str:
    """Join the lesions' `descriptions`, without those that repeat or abbreviate an earlier one."""
    distinct: list[str] = []
    for description in descriptions:
        if not any(f"{earlier},".startswith(f"{description},") for earlier in distinct):
            distinct.append(description)
    omitted_count = len(distinct[_MAX_NAMED_LESIONS:])
    return "; ".join(distinct[:_MAX_NAMED_LESIONS]) + (f"; and {omitted_count} more" if omitted_count else "")


def location(result: Result, atlas: Atlas | None = None) -> Location | None:
    """Compute the anatomical location of the whole tumour.

    The fractions and the centre are those of all WT. The text describes each separate lesion.

    Args:
        result: The segmentation to locate.
        atlas: An atlas from `read_atlas`, used for `Location.regions`. Defaults to AAL3.

    Returns:
        The location, or None if `result` has no lesion or is not registered to MNI space.
    """
    if result.box is None:
        return None
    lesion_locations = [
        lesion_location
        for index, (mask, enhancing_mask, grid) in enumerate(iter_lesion_masks(result))
        if not index
        or np.count_nonzero(mask) * grid.voxel_ml >= _MIN_NAMED_ML
        or np.count_nonzero(enhancing_mask) * grid.voxel_ml >= _MIN_NAMED_ENHANCING_ML
        if (lesion_location := locate_mask(mask, grid, result.origin, atlas))
    ]
    if not lesion_locations:
        return None
    tumour_mask = compute_region_mask(result.labels[result.box], Region.WT)
    tumour_location = locate_mask(tumour_mask, result.grid.crop(result.box), result.origin, atlas)
    return tumour_location and tumour_location.model_copy(
        update={
            "text": _join_descriptions([lesion_location.text for lesion_location in lesion_locations]),
            "crosses_midline": any(lesion_location.crosses_midline for lesion_location in lesion_locations),
        }
    )


def resample_to_mni(label_volume: Volume, to_mni: Matrix | None, case_name: str) -> NDArray[np.uint8]:
    """Resample labels onto `MNI_GRID` by nearest-neighbour interpolation.

    Args:
        label_volume: Labels in the case's world space.
        to_mni: 4×4 matrix from that space to MNI space, in mm.
        case_name: Used in the error message.

    Raises:
        CfciError: If `to_mni` is None.
    """
    if to_mni is None:
        raise CfciError(
            f"{case_name} is not registered to MNI space. Segment it again, or open it in the viewer."
        )
    cropped = label_volume.crop(merge_boxes([compute_bounding_box(label_volume.data)]))
    transformed = Volume(cropped.data, cropped.grid.apply_transform(np.array(to_mni)))
    target_grid = MNI_GRID.fit_to_points(transformed.grid.compute_corners())
    return resample(
        Volume(resample(transformed, target_grid, nearest=True), target_grid), MNI_GRID, nearest=True
    )
