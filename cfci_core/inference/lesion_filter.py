"""The decision, lesion by lesion, between tumour, a candidate for review, and a false positive."""

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.candidates import Candidate
from cfci_core.cases.lesion_classifier import LesionClassifier
from cfci_core.geometry import Box, Grid
from cfci_core.measure.predicted_lesions import PredictedLesion, list_predicted_lesions

_MIN_CANDIDATE_PROBABILITY = 0.15
_ALWAYS_OFFERED_ML = 0.5
"""A rejected lesion of this volume is a candidate however improbable it is, so that none vanishes unseen."""
_MAX_CANDIDATE_COUNT = 10


def _erase_lesion(label_map: NDArray[np.uint8], lesion: PredictedLesion) -> None:
    label_map[lesion.box][lesion.labels > 0] = 0


def remove_low_probability_lesions(
    label_map: NDArray[np.uint8], probability: NDArray, grid: Grid, min_probability: float
) -> None:
    """Erase, in place, each lesion but the largest whose mean `probability` is below `min_probability`.

    This is the rule for models that have no lesion classifier.
    """
    for lesion in list_predicted_lesions(label_map, probability, grid)[1:]:
        if lesion.mean_probability < min_probability:
            _erase_lesion(label_map, lesion)


def extract_candidates(
    label_map: NDArray[np.uint8], probability: NDArray, box: Box, grid: Grid, classifier: LesionClassifier
) -> tuple[Candidate, ...]:
    """Erase, in place, the lesions that are more likely false than real.

    Args:
        label_map: `Label` values within `box`.
        probability: The uncalibrated WT probability within `box`.
        box: The part of `grid` that the arrays cover.
        grid: The result's grid.
        classifier: Gives each lesion's probability.

    Returns:
        Those of the erased lesions that are worth a review, the greatest expected volume first.
    """
    candidates = []
    for lesion in list_predicted_lesions(label_map, probability, grid):
        lesion_probability = classifier.predict_probability(lesion.features)
        if lesion_probability >= 0.5:
            continue
        _erase_lesion(label_map, lesion)
        if lesion_probability >= _MIN_CANDIDATE_PROBABILITY or lesion.volume_ml >= _ALWAYS_OFFERED_ML:
            grid_box = tuple(
                slice(outer.start + inner.start, outer.start + inner.stop)
                for outer, inner in zip(box, lesion.box, strict=True)
            )
            candidates.append(Candidate.from_labels(lesion.labels, grid_box, grid, lesion_probability))
    candidates.sort(key=lambda candidate: -candidate.probability * candidate.volume_ml)
    return tuple(candidates[:_MAX_CANDIDATE_COUNT])
