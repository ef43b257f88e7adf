"""Per-case scores, and their cohort summaries with bootstrap intervals."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.cases.label_maps import LabelMap
from cfci_core.cases.result import Result
from cfci_core.labels import SCORED_REGIONS, Channel, Region, list_scored_regions
from cfci_core.measure.cavity_scores import CavityScore, score_cavity
from cfci_core.measure.scores import Score, compute_scores
from cfci_core.measure.statistics import Statistics, statistics
from cfci_core.models.card import Estimate, ValidationScores

METRICS = tuple(score_field.name for score_field in fields(Score) if not score_field.name.endswith("_ml"))
RELIABILITY_BIN_COUNT = 10


@dataclass(frozen=True, eq=False)
class CaseScores:
    """The scores of one case against its reference."""

    name: str
    regions: dict[Region, Score]
    trained_on: bool | None = None
    """Whether the model was trained on this case; None if unknown."""
    predicted_statistics: Statistics = field(default_factory=dict)
    """The result's statistics, including its expected Dice and volume intervals."""
    reliability: NDArray | None = None
    """Shape (3, `RELIABILITY_BIN_COUNT`): voxel count, summed probability and positive count per bin."""
    cavity: CavityScore | None = None
    """None if neither the prediction nor the reference has a resection cavity."""

    def to_rows(self) -> list[dict[str, Any]]:
        """Return a CSV row for each scored region, and one for the cavity if it has a score."""
        rows, case_columns = [], {"case": self.name, "trained_on": self.trained_on}
        for region, scores in self.regions.items():
            row: dict[str, Any] = case_columns | {"region": region}
            row |= asdict(scores)
            if predicted := self.predicted_statistics.get(region):
                low, high = predicted.volume_interval_ml or (None, None)
                row |= {"expected_dice": predicted.expected_dice, "low_ml": low, "high_ml": high}
            rows.append(row)
        if self.cavity:
            rows.append(case_columns | {"region": Channel.CAVITY} | asdict(self.cavity))
        return rows


def collect_voxel_samples(result: Result, reference: NDArray) -> dict[Region, tuple[NDArray, NDArray]]:
    """Return each nested region's probabilities and targets over the predicted or the reference tumour.

    Args:
        result: A prediction with probabilities, which count as 0 outside their bounding box.
        reference: Reference labels on `result.grid`.

    Returns:
        For each region, two 1D arrays with an element per voxel: probabilities and boolean targets.
    """
    assert result.probabilities is not None
    box = result.probabilities.box
    tumour_mask = labels.compute_region_mask(result.labels, Region.WT) | labels.compute_region_mask(
        reference, Region.WT
    )
    inside = tumour_mask[box].copy()
    tumour_mask[box] = False
    reference_values = np.concatenate([reference[box][inside], reference[tumour_mask]])
    return {
        region: (
            np.pad(probability[inside], (0, len(reference_values) - int(inside.sum()))),
            labels.compute_region_mask(reference_values, region),
        )
        for region, probability in result.probabilities.nested.items()
    }


def score_regions(result: Result, reference: Result | LabelMap) -> dict[Region, Score]:
    """Score `result` against `reference` on the regions that both define."""
    return compute_scores(
        result.labels, reference.labels, result.grid, list_scored_regions(result.regions, reference.regions)
    )


def score_result(result: Result, reference: LabelMap) -> CaseScores:
    """Return the scores of `result` against `reference`, with its statistics and reliability bins."""
    region_scores = score_regions(result, reference)
    reliability_bins = None
    if result.probabilities is not None:
        samples = collect_voxel_samples(result, reference.labels)
        probabilities, targets = map(
            np.concatenate, zip(*(samples[region] for region in region_scores), strict=True)
        )
        bin_indices = np.minimum(
            (probabilities * RELIABILITY_BIN_COUNT).astype(int), RELIABILITY_BIN_COUNT - 1
        )
        reliability_bins = np.stack(
            [
                np.bincount(bin_indices, weights, RELIABILITY_BIN_COUNT)
                for weights in (None, probabilities, targets)
            ]
        )
    return CaseScores(
        result.case_name,
        region_scores,
        result.origin.trained_on,
        statistics(result),
        reliability_bins,
        score_cavity(result.labels, reference.labels, result.grid.voxel_ml),
    )


def estimate_mean(values: Iterable[float]) -> Estimate | None:
    """Return the mean of `values` with its 95% percentile-bootstrap interval.

    NaNs are ignored. Returns None if no value remains.
    """
    valid_values = np.array([value for value in values if not np.isnan(value)])
    if not valid_values.size:
        return None
    bootstrap_means = np.random.default_rng(0).choice(valid_values, (2000, valid_values.size)).mean(1)
    mean, low, high = (
        round(float(value), 5)
        for value in (valid_values.mean(), *np.percentile(bootstrap_means, [2.5, 97.5]))
    )
    return Estimate(mean=mean, low=low, high=high, cases=valid_values.size)


def _collect_region_scores(cases: Sequence[CaseScores], region: Region) -> list[Score]:
    return [case.regions[region] for case in cases if region in case.regions]


def select_held_out_cases(cases: Sequence[CaseScores]) -> Sequence[CaseScores]:
    """Return the cases that the model was not trained on, or all of `cases` if there are none.

    Training cases would inflate the scores.
    """
    return [case for case in cases if not case.trained_on] or cases


def compute_metric_means(cases: Sequence[CaseScores]) -> dict[Region, dict[str, Estimate | None]]:
    """Return the mean over `cases`, with its interval, of each of `METRICS` for each scored region."""
    return {
        region: {
            metric: estimate_mean(
                getattr(region_score, metric) for region_score in _collect_region_scores(cases, region)
            )
            for metric in METRICS
        }
        for region in SCORED_REGIONS
    }


def compute_card_scores(cases: Sequence[CaseScores], note: str = "") -> ValidationScores:
    """Return the summary scores of `cases` for a model card, with `note` attached.

    ET's Dice covers the patients whose reference has ET. For the others, the mean false-positive ET volume is
    reported.
    """
    dice = {
        region: estimate_mean(
            region_score.dice
            for region_score in _collect_region_scores(cases, region)
            if region_score.reference_ml or region is not Region.ET
        )
        for region in SCORED_REGIONS
    }
    false_et_volumes = [
        region_score.volume_ml
        for region_score in _collect_region_scores(cases, Region.ET)
        if not region_score.reference_ml
    ]
    return ValidationScores(
        dice={region: dice_estimate for region, dice_estimate in dice.items() if dice_estimate},
        false_et_ml=round(float(np.mean(false_et_volumes)), 3) if false_et_volumes else None,
        note=note,
    )


@dataclass(frozen=True)
class CavitySummary:
    """A cohort's resection cavities against its references."""

    dice: Estimate | None
    """Over the cases whose reference labels a cavity."""
    unlabelled_case_count: int
    """The number of cases whose reference labels none."""
    unmatched_ml: dict[str, float]
    """By case name, the predicted cavity volume in each of those cases where it is not 0."""


def summarise_cavities(cases: Sequence[CaseScores]) -> CavitySummary:
    """Return the cavity scores of `cases`, split by whether the reference labels a cavity."""
    scores = {case.name: case.cavity for case in cases if case.cavity}
    dice = estimate_mean(score.dice for score in scores.values())
    return CavitySummary(
        dice,
        len(cases) - (dice.cases if dice else 0),
        {name: round(score.volume_ml, 4) for name, score in scores.items() if not score.reference_ml},
    )


def sum_reliability_bins(cases: Sequence[CaseScores]) -> NDArray | None:
    """Return the sum of `CaseScores.reliability` over `cases`, or None if no case has it."""
    tables = [case.reliability for case in cases if case.reliability is not None]
    return np.sum(tables, 0) if tables else None


def evaluate_confidence(cases: Sequence[CaseScores]) -> dict[str, float]:
    """Return metrics of how well the confidence estimates matched the references, pooled over regions.

    They cover calibration, expected Dice and interval coverage. A metric without data is omitted.
    """
    metrics = {}
    if (bins := sum_reliability_bins(cases)) is not None and bins[0].any():
        metrics["calibration_error"] = np.abs(bins[1] - bins[2]).sum() / bins[0].sum()
    samples = [
        (
            SCORED_REGIONS.index(region),
            predicted.expected_dice,
            actual.dice,
            *predicted.volume_interval_ml,
            actual.reference_ml,
        )
        for case in cases
        for region, actual in case.regions.items()
        if (predicted := case.predicted_statistics.get(region)) and predicted.volume_interval_ml
    ]
    if samples:
        region_indices, expected_dice, actual_dice, low, high, reference_ml = np.array(samples, float).T
        median_dice = np.array(
            [np.median(actual_dice[region_indices == region_index]) for region_index in region_indices]
        )
        metrics["expected_dice_error"] = np.abs(expected_dice - actual_dice).mean()
        metrics["best_constant_error"] = np.abs(median_dice - actual_dice).mean()
        metrics["interval_coverage"] = ((low - 1e-4 <= reference_ml) & (reference_ml <= high + 1e-4)).mean()
        if np.ptp(expected_dice) and np.ptp(actual_dice):
            metrics["expected_dice_spearman"] = scipy.stats.spearmanr(expected_dice, actual_dice).statistic
    return {name: round(float(value), 4) for name, value in metrics.items()}
