"""The fitted parameters that decide whether a predicted lesion is real. See docs/confidence.md."""

import math
from collections.abc import Mapping
from enum import StrEnum

from cfci_core.schema import Schema


class LesionFeature(StrEnum):
    """A measurement of one connected component of predicted tumour."""

    MEAN_PROBABILITY = "mean_probability"
    """The log-odds of its mean uncalibrated WT probability."""
    VOLUME = "volume"
    """The logarithm of its volume in mL."""
    ENHANCING_VOLUME = "enhancing_volume"
    """The logarithm of one plus its ET volume in units of 10 mm³."""
    PROXIMITY = "proximity"
    """From 1 beside a resection cavity or a larger component with a tumour core, to 0 far from any."""


class LesionClassifier(Schema):
    """A logistic regression on `LesionFeature`s, fitted on patients that the predicting weights never saw."""

    weights: dict[LesionFeature, float]
    bias: float
    method: str
    """How its training samples were obtained."""

    def predict_probability(self, features: Mapping[LesionFeature, float]) -> float:
        """Return the probability that a component with these `features` is tumour."""
        logit = self.bias + sum(weight * features[feature] for feature, weight in self.weights.items())
        return (1 + math.tanh(logit / 2)) / 2
