"""Scores of the resection cavity, which is outside every tumour region and absent from most references."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cfci_core.labels import Label
from cfci_core.measure.scores import compute_dice


@dataclass(frozen=True)
class CavityScore:
    """One case's predicted cavity against its reference."""

    dice: float
    """NaN if the reference labels no cavity, since most data sets leave a real one unlabelled."""
    volume_ml: float
    reference_ml: float


def score_cavity(prediction: NDArray, reference: NDArray, voxel_ml: float) -> CavityScore | None:
    """Score the cavity in the `Label` array `prediction`. Return None if `reference` has none either."""
    predicted_mask, reference_mask = prediction == Label.CAVITY.value, reference == Label.CAVITY.value
    volume_ml, reference_ml = (
        int(np.count_nonzero(mask)) * voxel_ml for mask in (predicted_mask, reference_mask)
    )
    if not (volume_ml or reference_ml):
        return None
    dice = compute_dice(predicted_mask, reference_mask) if reference_ml else math.nan
    return CavityScore(dice, volume_ml, reference_ml)
