"""Segmentation metrics against a reference, following the BraTS conventions for empty masks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy  # submodules load lazily, which keeps them out of the viewer's start-up time
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.geometry import Grid, compute_bounding_box
from cfci_core.labels import SCORED_REGIONS, Region
from cfci_core.measure.lesions import label_components

EMPTY_MASK_HD95 = 373.13
"""The HD95 when exactly one mask is empty: the diagonal of a BraTS volume, in mm."""
_MAX_IGNORED_LESION_MM3 = 50
_DILATION_COUNT = 3
_NEIGHBOURS_18 = np.abs(np.indices((3, 3, 3)) - 1).sum(0) <= 2


@dataclass(frozen=True)
class Score:
    """The metrics of one region. A ratio with a zero denominator is NaN, and is excluded from means."""

    dice: float
    hd95: float
    sensitivity: float
    specificity: float
    precision: float
    lesion_dice: float
    volume_ml: float
    reference_ml: float


def compute_dice(a: NDArray, b: NDArray) -> float:
    """Return the Dice coefficient of the boolean masks `a` and `b`, or 1 if both are empty."""
    total = np.count_nonzero(a) + np.count_nonzero(b)
    return 2 * np.count_nonzero(a & b) / total if total else 1.0


def compute_hd95(a: NDArray, b: NDArray, spacing: NDArray) -> float:
    """Return the 95th-percentile Hausdorff distance between the boolean masks `a` and `b`, in mm.

    It is the larger of the two directed percentiles between the centres of surface voxels, given `spacing` in
    mm. It is 0 if both masks are empty, and `EMPTY_MASK_HD95` if only one is.
    """
    if not (a.any() and b.any()):
        return EMPTY_MASK_HD95 if a.any() or b.any() else 0.0
    surface_a, surface_b = (
        np.argwhere(mask & ~scipy.ndimage.binary_erosion(mask)) * spacing for mask in (a, b)
    )
    return max(
        float(np.percentile(scipy.spatial.KDTree(target, balanced_tree=False).query(source)[0], 95))
        for source, target in ((surface_a, surface_b), (surface_b, surface_a))
    )


def compute_lesion_dice(prediction: NDArray, reference: NDArray, voxel_ml: float) -> float:
    """Return the lesion-wise Dice of BraTS 2023.

    It is the mean over reference lesions and false-positive components, which score 0.

    Args:
        prediction: Boolean mask of the predicted region.
        reference: Boolean mask of the same shape.
        voxel_ml: Volume of one voxel. Reference lesions of 50 mm³ or less are ignored.
    """
    dilated_lesions = label_components(
        scipy.ndimage.binary_dilation(reference, _NEIGHBOURS_18, _DILATION_COUNT)
    )
    components = label_components(prediction)
    component_sizes = np.bincount(components[prediction], minlength=1)
    matched_ids: set[int] = set()
    scores = []
    for lesion_id, box in enumerate(scipy.ndimage.find_objects(dilated_lesions), 1):
        dilated_mask = dilated_lesions[box] == lesion_id
        overlapping_ids = np.unique(components[box][dilated_mask & prediction[box]])
        matched_ids.update(overlapping_ids.tolist())
        lesion = dilated_mask & reference[box]
        voxel_count = np.count_nonzero(lesion)
        if round(voxel_count * voxel_ml * 1000, 3) > _MAX_IGNORED_LESION_MM3:
            scores.append(
                2
                * np.count_nonzero(lesion & prediction[box])
                / (voxel_count + component_sizes[overlapping_ids].sum())
            )
    lesion_count = len(scores) + len(component_sizes) - 1 - len(matched_ids)
    return float(sum(scores) / lesion_count) if lesion_count else 1.0


def _compute_ratio(numerator: int, denominator: int) -> float:
    return numerator / denominator if denominator else math.nan


def compute_scores(
    prediction: NDArray, reference: NDArray, grid: Grid, regions: Iterable[Region] = SCORED_REGIONS
) -> dict[Region, Score]:
    """Return the metrics of `prediction` against `reference` for each of `regions`.

    Args:
        prediction: `Label` values on `grid`.
        reference: `Label` values on `grid`.
        grid: Supplies the voxel spacing and volume.
        regions: The regions to score, which both arrays must define.
    """
    voxel_count = prediction.size
    box = compute_bounding_box(prediction | reference) or (slice(0, 1),) * 3
    scores = {}
    for region in regions:
        predicted_mask, reference_mask = (
            labels.compute_region_mask(prediction[box], region),
            labels.compute_region_mask(reference[box], region),
        )
        region_box = compute_bounding_box(predicted_mask | reference_mask) or (slice(0, 1),) * 3
        predicted_mask, reference_mask = predicted_mask[region_box].copy(), reference_mask[region_box].copy()
        predicted_count, reference_count, overlap_count = (
            int(np.count_nonzero(mask))
            for mask in (predicted_mask, reference_mask, predicted_mask & reference_mask)
        )
        scores[region] = Score(
            dice=compute_dice(predicted_mask, reference_mask),
            hd95=compute_hd95(predicted_mask, reference_mask, grid.spacing),
            sensitivity=_compute_ratio(overlap_count, reference_count),
            specificity=_compute_ratio(
                voxel_count - reference_count - predicted_count + overlap_count, voxel_count - reference_count
            ),
            precision=_compute_ratio(overlap_count, predicted_count),
            lesion_dice=compute_lesion_dice(
                np.pad(predicted_mask, _DILATION_COUNT),
                np.pad(reference_mask, _DILATION_COUNT),
                grid.voxel_ml,
            ),
            volume_ml=predicted_count * grid.voxel_ml,
            reference_ml=reference_count * grid.voxel_ml,
        )
    return scores
