"""Fitting a `LesionClassifier` to lesions that a reference shows to be real or false."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from cfci_core.cases.lesion_classifier import LesionClassifier, LesionFeature
from cfci_core.measure.predicted_lesions import PredictedLesion

MIN_SAMPLES_PER_CLASS = 10
_MIN_OVERLAP = 0.1
_RIDGE = 1.0


@dataclass(frozen=True)
class LesionSample:
    """The features of one lesion, and whether it is real."""

    features: dict[LesionFeature, float]
    is_real: bool


def is_real_lesion(lesion: PredictedLesion, reference: NDArray[np.bool_]) -> bool:
    """Return whether a tenth or more of `lesion` lies in `reference`, a WT mask on the lesion's grid."""
    return bool(reference[lesion.box][lesion.labels > 0].mean() >= _MIN_OVERLAP)


def fit_lesion_classifier(samples: Sequence[LesionSample], method: str) -> LesionClassifier | None:
    """Fit a ridge logistic regression, whose log loss makes its probabilities calibrated on such samples.

    No weight is negative, so a larger, surer or more enhancing lesion is never judged less likely. That
    keeps a tumour unlike any of the samples from being rejected.

    Args:
        samples: Lesions of models that were not trained on their cases.
        method: A description of the samples, stored in the classifier.

    Returns:
        None if there are fewer than `MIN_SAMPLES_PER_CLASS` real or false lesions.
    """
    targets = np.array([sample.is_real for sample in samples], float)
    if min(targets.sum(), (1 - targets).sum()) < MIN_SAMPLES_PER_CLASS:
        return None
    features = np.array([[sample.features[feature] for feature in LesionFeature] for sample in samples])
    mean, scale = features.mean(0), np.maximum(features.std(0), 1e-6)
    design = np.column_stack([(features - mean) / scale, np.ones(len(samples))])
    penalties = np.array([*[_RIDGE] * len(LesionFeature), 0])

    def compute_loss(weights: NDArray) -> tuple[float, NDArray]:
        logits = design @ weights
        loss = np.logaddexp(0, logits).sum() - targets @ logits + penalties @ weights**2 / 2
        return loss, design.T @ (special.expit(logits) - targets) + penalties * weights

    bounds = [*[(0, None)] * len(LesionFeature), (None, None)]
    solution = optimize.minimize(compute_loss, np.zeros(design.shape[1]), jac=True, bounds=bounds).x
    weights = solution[:-1] / scale
    return LesionClassifier(
        weights=dict(zip(LesionFeature, weights.round(4).tolist(), strict=True)),
        bias=round(float(solution[-1] - weights @ mean), 4),
        method=f"{method}: {int(targets.sum())} real and {int((1 - targets).sum())} false lesions",
    )
