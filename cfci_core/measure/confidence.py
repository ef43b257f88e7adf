"""Region-level estimates of Dice and volume from voxel probabilities.

The estimates use the network's raw probabilities. The temperature-scaled ones have long tails that would
dominate the differences between patients.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

_MIN_PROBABILITY = 0.05
"""Lower probabilities are ignored: summed over a whole brain, they would outweigh a small tumour."""
_FLOOR_ML = 0.05  # annotators disagree by this much even where the model is certain


@dataclass(frozen=True)
class ProbabilityMass:
    """A predicted region's volume, and the summed probability inside and outside it."""

    volume_ml: float
    inside_ml: float
    outside_ml: float

    @classmethod
    def from_probabilities(cls, mask: NDArray, probability: NDArray, voxel_ml: float) -> "ProbabilityMass":
        """Sum `probability` inside and outside `mask`.

        Args:
            mask: Boolean mask of the predicted region.
            probability: The region's probabilities, with the shape of `mask`.
            voxel_ml: Volume of one voxel.
        """
        inside_sum = float(probability[mask].sum(dtype=float))
        outside_sum = float(probability[~mask & (probability > _MIN_PROBABILITY)].sum(dtype=float))
        return cls(np.count_nonzero(mask) * voxel_ml, inside_sum * voxel_ml, outside_sum * voxel_ml)

    @property
    def implied_dice(self) -> float:
        """The Dice that the probabilities imply.

        An empty prediction is correct only if the region is absent, so its value falls as `outside_ml` grows.
        """
        if not self.volume_ml:
            return _FLOOR_ML / (_FLOOR_ML + self.outside_ml)
        return 2 * self.inside_ml / (self.volume_ml + self.inside_ml + self.outside_ml)

    @property
    def volume_uncertainty(self) -> "VolumeUncertainty":
        """The volume with its expected false-positive and false-negative volumes."""
        return VolumeUncertainty(
            self.volume_ml, self.volume_ml - self.inside_ml + _FLOOR_ML, self.outside_ml + _FLOOR_ML
        )


@dataclass(frozen=True)
class VolumeUncertainty:
    """A predicted volume, with its expected false-positive and false-negative volumes."""

    volume_ml: float
    false_positive_ml: float
    false_negative_ml: float

    def __sub__(self, inner: "VolumeUncertainty") -> "VolumeUncertainty":
        return VolumeUncertainty(
            self.volume_ml - inner.volume_ml,
            self.false_positive_ml + inner.false_negative_ml,
            self.false_negative_ml + inner.false_positive_ml,
        )

    def compute_interval(self, lower_factor: float, upper_factor: float) -> tuple[float, float]:
        """Return the lower and upper bounds of the volume, in mL.

        Args:
            lower_factor: Multiple of `false_positive_ml` to subtract. The bound is clipped at 0.
            upper_factor: Multiple of `false_negative_ml` to add.
        """
        return max(
            self.volume_ml - lower_factor * self.false_positive_ml, 0
        ), self.volume_ml + upper_factor * self.false_negative_ml


def undo_temperature_scaling(probability: NDArray, temperature: float) -> NDArray:
    """Return the network's raw probability, given a `probability` calibrated with `temperature`."""
    odds = (1 / probability.clip(1e-6, 1 - 1e-6) - 1) ** temperature
    return 1 / (1 + odds)


def compute_uncertainty(probability: NDArray) -> NDArray:
    """Return the voxel-wise uncertainty: 0 at a `probability` of 0 or 1, and 1 at 0.5."""
    return 1 - np.abs(2 * probability - 1)


def compute_max_uncertainty(probabilities: Iterable[NDArray]) -> NDArray:
    """Return each voxel's greatest uncertainty over `probabilities`, which are one array per region."""
    return reduce(np.maximum, map(compute_uncertainty, probabilities))
