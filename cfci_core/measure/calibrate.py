"""Fitting a model's `Calibration` to its predictions on held-out patients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from cfci_core import labels
from cfci_core.cases.calibration import TARGET_COVERAGE, Calibration, Estimator, InputKind
from cfci_core.cases.label_maps import LabelMap
from cfci_core.cases.result import Result
from cfci_core.labels import NESTED_REGIONS, Region, list_scored_regions
from cfci_core.measure.confidence import ProbabilityMass, VolumeUncertainty
from cfci_core.measure.scores import compute_dice
from cfci_core.measure.summary import collect_voxel_samples

MIN_CASE_COUNT = 10
_LOGIT_BIN_EDGES = np.linspace(-14, 14, 561)
_LOGIT_BIN_CENTRES = (_LOGIT_BIN_EDGES[1:] + _LOGIT_BIN_EDGES[:-1]) / 2


def _compute_logit_histogram(probability: NDArray) -> NDArray:
    return np.histogram(special.logit(probability.clip(1e-6, 1 - 1e-6)), len(_LOGIT_BIN_CENTRES), (-14, 14))[
        0
    ]


@dataclass(frozen=True, eq=False)
class CalibrationSample:
    """Calibration data for one region of one case.

    The voxels are those of the predicted or the reference tumour. Histograms of their logits represent them
    at any temperature.
    """

    positive_histogram: NDArray
    """Logit histogram of the voxels inside the reference region."""
    negative_histogram: NDArray
    """Logit histogram of the voxels outside the reference region."""
    mass: ProbabilityMass
    dice: float
    reference_ml: float


def collect_calibration_samples(result: Result, reference: LabelMap) -> dict[Region, CalibrationSample]:
    """Return a calibration sample for each nested region that both `result` and `reference` define.

    Args:
        result: A prediction with probabilities, from an uncalibrated model.
        reference: Reference labels on the same grid.
    """
    assert result.probabilities is not None
    samples, voxel_ml = {}, result.grid.voxel_ml
    for region, (probability, target) in collect_voxel_samples(result, reference.labels).items():
        if region not in list_scored_regions(result.regions, reference.regions):
            continue
        mask, reference_mask = (
            labels.compute_region_mask(result.labels, region),
            labels.compute_region_mask(reference.labels, region),
        )
        cropped_mask, probability_map = (mask[result.probabilities.box], result.probabilities[region])
        samples[region] = CalibrationSample(
            positive_histogram=_compute_logit_histogram(probability[target]),
            negative_histogram=_compute_logit_histogram(probability[~target]),
            mass=ProbabilityMass.from_probabilities(cropped_mask, probability_map, voxel_ml),
            dice=compute_dice(mask, reference_mask),
            reference_ml=np.count_nonzero(reference_mask) * voxel_ml,
        )
    return samples


def _fit_temperature(samples: list[CalibrationSample]) -> float:
    """Return the temperature that minimises the Brier score.

    The Brier score is less sensitive than the log loss to a few entirely missed lesions.
    """
    positives, negatives = (
        sum(sample.positive_histogram for sample in samples),
        sum(sample.negative_histogram for sample in samples),
    )

    def compute_brier_score(temperature: float) -> float:
        probability = special.expit(_LOGIT_BIN_CENTRES / temperature)
        return positives @ (1 - probability) ** 2 + negatives @ probability**2

    # Above the upper bound, probabilities outside `Probabilities.box` would no longer be negligible.
    return round(float(optimize.minimize_scalar(compute_brier_score, bounds=(0.5, 2.5)).x), 3)


def _fit_dice_power(samples: list[CalibrationSample]) -> float:
    """Return the exponent of the implied Dice that minimises its mean absolute error."""
    implied_dice, actual_dice = (
        np.array([sample.mass.implied_dice for sample in samples]),
        [sample.dice for sample in samples],
    )
    optimum = optimize.minimize_scalar(
        lambda power: np.abs(implied_dice**power - actual_dice).mean(), bounds=(0.2, 5)
    )
    return round(float(optimum.x), 3)


def _fit_interval_factors(
    uncertainties: list[VolumeUncertainty], reference_ml: NDArray
) -> tuple[float, float]:
    """Return the lower and upper scale factors of the volume interval, by split conformal prediction.

    5% of cases may fall outside at either end. With few cases, the interval covers all of them.
    """
    volume_ml, false_positive_ml, false_negative_ml = np.array(
        [astuple(uncertainty) for uncertainty in uncertainties]
    ).T
    rank = min(math.ceil((1 + TARGET_COVERAGE) / 2 * (len(uncertainties) + 1) - 1e-9), len(uncertainties))
    errors = (volume_ml - reference_ml) / false_positive_ml, (reference_ml - volume_ml) / false_negative_ml
    lower_factor, upper_factor = (
        round(max(float(np.sort(side_errors)[rank - 1]), 0.1), 3) for side_errors in errors
    )
    return lower_factor, upper_factor


def _fit_estimator(cases: Sequence[dict[Region, CalibrationSample]]) -> Estimator:
    """Fit an estimator for all five regions if enough cases define the subregions, else for WT only."""
    subregion_cases = [case for case in cases if Region.ET in case]
    if len(subregion_cases) < max(MIN_CASE_COUNT, len(cases) / 2):
        wt_samples = [case[Region.WT] for case in cases]
        interval_factors = _fit_interval_factors(
            [case.mass.volume_uncertainty for case in wt_samples],
            np.array([case.reference_ml for case in wt_samples]),
        )
        return Estimator(
            dice_powers={Region.WT: _fit_dice_power(wt_samples)},
            reach={Region.WT: interval_factors},
            cases=len(cases),
        )
    uncertainties = [
        {region: sample.mass.volume_uncertainty for region, sample in case.items()}
        for case in subregion_cases
    ]
    reference_ml = {
        region: np.array([case[region].reference_ml for case in subregion_cases]) for region in NESTED_REGIONS
    }
    return Estimator(
        dice_powers={
            region: _fit_dice_power([case[region] for case in subregion_cases]) for region in NESTED_REGIONS
        },
        reach={
            region: _fit_interval_factors(
                [labels.derive_region_values(case, region) for case in uncertainties],
                labels.derive_region_values(reference_ml, region),
            )
            for region in Region
        },
        cases=len(subregion_cases),
    )


def fit_calibration(
    cases: Mapping[InputKind, Sequence[dict[Region, CalibrationSample]]],
    method: str,
    previous: Calibration | None = None,
) -> Calibration | None:
    """Fit temperatures, and an estimator for each input kind with at least `MIN_CASE_COUNT` cases.

    Args:
        cases: For each input kind, each case's output of `collect_calibration_samples`.
        method: A description of how the cases were obtained, stored in the calibration.
        previous: Supplies the estimators and temperatures for which `cases` has too little data.

    Returns:
        The calibration, or None if no input kind has enough cases.
    """
    estimators = {
        kind: _fit_estimator(kind_cases)
        for kind, kind_cases in cases.items()
        if len(kind_cases) >= MIN_CASE_COUNT
    }
    if not estimators:
        return None
    previous = previous or Calibration(temperatures=(1, 1, 1), estimators={}, method="")
    pooled_samples = (
        [case[region] for kind_cases in cases.values() for case in kind_cases if region in case]
        for region in NESTED_REGIONS
    )
    et, tc, wt = (
        _fit_temperature(samples) if len(samples) >= MIN_CASE_COUNT else previous_temperature
        for samples, previous_temperature in zip(pooled_samples, previous.temperatures, strict=True)
    )
    if inherited_kinds := previous.estimators.keys() - estimators.keys():
        method += f"; for {' and '.join(inherited_kinds)} scans, {previous.method}"
    return Calibration(temperatures=(et, tc, wt), estimators=previous.estimators | estimators, method=method)
