"""Measurements of a result's pending candidates, and the voxels that automatic edits must leave to them."""

from collections.abc import Sequence

import numpy as np
import scipy
from numpy.typing import NDArray

from cfci_core.cases.candidates import Candidate
from cfci_core.cases.result import Result
from cfci_core.geometry import compute_bounding_box, merge_boxes
from cfci_core.labels import Region, compute_region_mask
from cfci_core.measure.lesions import label_components
from cfci_core.measure.statistics import classify_side, compute_right_side_mask


def compute_candidates_ml(result: Result) -> float:
    """Return the total volume of the pending candidates of `result`, in mL."""
    return round(sum(candidate.volume_ml for candidate in result.candidates), 4)


def classify_candidate_side(result: Result, candidate: Candidate) -> str | None:
    """Return "right", "left" or "both" for `candidate`, or None if `result` has no midline."""
    right_mask = compute_right_side_mask(result.grid.crop(candidate.box), result.origin.midline)
    if right_mask is None:
        return None
    return classify_side(float(right_mask[candidate.decode_labels() > 0].mean()))


def find_candidate_growth(
    result: Result, candidates: Sequence[Candidate], new_labels: NDArray
) -> NDArray[np.bool_]:
    """Return the mask of the tumour voxels that `new_labels` adds in or around `candidates`.

    A lower threshold labels a shell around a candidate, and propagation can grow into one. An added voxel
    belongs to a candidate if added voxels connect it to one, and it is nearer to that than to the tumour.

    Args:
        result: The result before the edit.
        candidates: The candidates of `result` that must stay unlabelled.
        new_labels: `Label` values on `result.grid` after the edit.
    """
    growth = np.zeros(result.grid.shape, bool)
    if not candidates:
        return growth
    for candidate in candidates:
        growth[candidate.box] |= candidate.decode_labels() > 0
    box = merge_boxes([compute_bounding_box(new_labels), *(candidate.box for candidate in candidates)])
    is_candidate, was_tumour = growth[box].copy(), compute_region_mask(result.labels[box], Region.WT)
    is_added = compute_region_mask(new_labels[box], Region.WT) & ~was_tumour
    components = label_components(is_added | is_candidate)
    growth[box] = is_added & np.isin(components, np.unique(components[is_candidate]))
    if (was_tumour := was_tumour & ~is_candidate).any() and growth.any():
        points = np.argwhere(growth[box]) * result.grid.spacing
        candidate_mm, tumour_mm = (
            scipy.spatial.KDTree(np.argwhere(mask) * result.grid.spacing, balanced_tree=False).query(points)[
                0
            ]
            for mask in (is_candidate, was_tumour)
        )
        growth[box][growth[box].copy()] = candidate_mm <= tumour_mm
    return growth
