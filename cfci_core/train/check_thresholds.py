"""Fitting the thresholds of the input checks to valid cases."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

from cfci_core.cases.midline import Midline
from cfci_core.geometry import crop_or_pad
from cfci_core.models.card import CheckThresholds
from cfci_core.preprocess.check_metrics import (
    BlockDescriptorExtractor,
    CoarseCase,
    compute_similarity,
    measure_bias_field,
    measure_brain_size,
)

_BRAIN_SIZE_DEVIATIONS = 4


def _fit_same_head_weights(cases: Sequence[tuple[CoarseCase, Midline]]) -> tuple[float, float, float]:
    """Fit a logistic regression that predicts whether two scans show the same head.

    Positive pairs come from one case. Negative pairs have one scan mirrored, or come from two cases.

    Returns:
        The weights of the direct and the mirrored similarity, and the intercept.
    """
    rows, is_same_head = [], []
    for (case, midline), (other_case, _) in zip(cases, [*cases[1:], cases[0]], strict=True):
        extractor = BlockDescriptorExtractor(case, midline)
        descriptors = [extractor.extract(scan) for scan in case.scans.values()]
        start = np.rint(np.argwhere(other_case.brain).mean(0) - np.argwhere(case.brain).mean(0))
        other_descriptors = [
            extractor.extract(crop_or_pad(scan, start, case.grid.shape)) for scan in other_case.scans.values()
        ]
        pairs = [(compute_similarity(first, second), True) for first, second in combinations(descriptors, 2)]
        pairs += [
            (compute_similarity(first, second[::-1]), False) for first, second in combinations(descriptors, 2)
        ]
        pairs += [
            (compute_similarity(first, second), False)
            for first, second in product(descriptors, other_descriptors)
            if other_case is not case
        ]
        rows += [(*similarity, 1) for similarity, _ in pairs if similarity is not None]
        is_same_head += [label for similarity, label in pairs if similarity is not None]
    features, signs = np.array(rows), np.where(is_same_head, 1, -1)

    def compute_loss(weights: NDArray) -> float:
        return np.logaddexp(0, -signs * (features @ weights)).sum() + 0.01 * weights[:2] @ weights[:2]

    direct_weight, mirrored_weight, intercept = (
        optimize.minimize(compute_loss, np.zeros(3)).x.round(3).tolist()
    )
    return direct_weight, mirrored_weight, intercept


def fit_check_thresholds(
    cases: Sequence[tuple[CoarseCase, Midline]], saturations: Sequence[float]
) -> CheckThresholds:
    """Fit the thresholds of the input checks.

    One valid scan in 200 exceeds the saturation limit, and one in 200 the bias-field limit.

    Args:
        cases: Valid cases, each with its midline.
        saturations: The saturation of every scan of those cases.
    """
    sizes = np.array([measure_brain_size(case) for case, _ in cases])
    median, tolerance = (
        np.median(sizes, 0),
        _BRAIN_SIZE_DEVIATIONS * stats.median_abs_deviation(sizes, scale="normal"),
    )
    bias_strengths = [measure_bias_field(case, modality) for case, _ in cases for modality in case.scans]
    return CheckThresholds(
        same_head=_fit_same_head_weights(cases),
        saturation=max(round(float(np.quantile(saturations, 0.995)), 4), 0.005),
        shading=round(float(np.quantile(bias_strengths, 0.995)), 3),
        brain_size=np.column_stack([median - tolerance, median + tolerance]).round(3).tolist(),
    )
