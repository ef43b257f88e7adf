"""Relabelling a result at probability thresholds other than 0.5."""

import numpy as np
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.cases.result import Result
from cfci_core.labels import NESTED_REGIONS, Label

Thresholds = tuple[float, ...]
"""One probability threshold for each of `NESTED_REGIONS`."""
DEFAULT_THRESHOLDS: Thresholds = (0.5, 0.5, 0.5)


def apply_thresholds(result: Result, thresholds: Thresholds) -> NDArray[np.uint8]:
    """Return the uncorrected labels of `result` with each region grown or shrunk to its threshold.

    Voxels that postprocessing removed or added keep that state. A region grows only inside the enclosing
    region, and never into the cavity.

    Args:
        result: It must have probabilities.
        thresholds: One for each of `NESTED_REGIONS`.

    Returns:
        A `Label` array that covers only `result.probabilities.box`.
    """
    assert result.probabilities is not None
    original_labels = (result.labels if result.original_labels is None else result.original_labels)[
        result.probabilities.box
    ]
    masks = labels.compute_nested_masks(original_labels)
    for region, threshold in zip(NESTED_REGIONS, thresholds, strict=True):
        low, high = sorted((threshold, 0.5))
        is_between = (result.probabilities[region] > low) & (result.probabilities[region] <= high)
        masks[region] = masks[region] | is_between if threshold < 0.5 else masks[region] & ~is_between
    return labels.build_labels_from_masks(labels.nest_regions(masks), original_labels == Label.CAVITY.value)
