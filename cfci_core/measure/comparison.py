"""Comparison of several results on one case, and of several models on a cohort."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
import scipy  # submodules load lazily, which keeps them out of the viewer's start-up time
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.cases.provenance import ModelInfo
from cfci_core.cases.result import Probabilities, Result
from cfci_core.geometry import Point, merge_boxes
from cfci_core.labels import NESTED_REGIONS, SCORED_REGIONS, Label, Region
from cfci_core.measure.lesions import find_component_centres
from cfci_core.measure.scores import compute_dice
from cfci_core.measure.summary import CaseScores, estimate_mean

SEED_NOISE = 0.02
"""The variation in a bundled ablation's mean Dice due to the random seed alone. See docs/models.md."""


class Difference(IntEnum):
    """The non-zero values of `compute_difference_map`."""

    ONLY_A = 1
    ONLY_B = 2
    BOTH = 3


def compute_difference_map(a: NDArray, b: NDArray, region: Region) -> NDArray[np.uint8]:
    """Return a map of `Difference` values for `region`, with 0 where neither label array has it.

    If `b` is a reference, ONLY_A marks false positives and ONLY_B false negatives.
    """
    return labels.compute_region_mask(a, region).view(np.uint8) + 2 * labels.compute_region_mask(
        b, region
    ).view(np.uint8)


def count_votes(label_arrays: Sequence[NDArray], region: Region) -> NDArray[np.uint8]:
    """Return, for each voxel, how many of `label_arrays` assign it to `region`."""
    return np.sum([labels.compute_region_mask(array, region) for array in label_arrays], 0, np.uint8)


def compute_dice_between(a: Result, b: Result, region: Region) -> float:
    """Return the Dice of `region` between the results `a` and `b`, which share a grid."""
    box = merge_boxes([a.box, b.box])
    return compute_dice(
        labels.compute_region_mask(a.labels[box], region), labels.compute_region_mask(b.labels[box], region)
    )


def find_disagreements(results: Sequence[Result], region: Region) -> list[Point]:
    """Return a world point, in mm, in each of the 12 largest areas where `results` differ on `region`.

    The largest comes first. Thin layers along a boundary count only if there is no thicker area.
    """
    box = merge_boxes([result.box for result in results])
    votes = count_votes([result.labels[box] for result in results], region)
    disputed = (votes > 0) & (votes < len(results))
    eroded = scipy.ndimage.binary_erosion(disputed)
    return find_component_centres(eroded if eroded.any() else disputed, results[0].grid.crop(box), 12)


def compute_consensus(results: Sequence[Result]) -> Result:
    """Return the majority vote for ET, TC, WT and the cavity. The mean probability breaks tumour ties.

    Args:
        results: Results of one case on one grid. An edited result, or one without probabilities, contributes
            its masks as probabilities.
    """
    box = merge_boxes(
        [result.box for result in results]
        + [result.probabilities.box for result in results if result.probabilities]
    )
    masks = [labels.compute_nested_masks(result.labels[box]) for result in results]
    probabilities = [
        result.probabilities.crop(box).nested
        if result.probabilities and not result.is_edited
        else result_masks
        for result, result_masks in zip(results, masks, strict=True)
    ]
    votes, mean_probability = (
        {
            region: np.mean([arrays[region] for arrays in inputs], axis=0, dtype=np.float32)
            for region in NESTED_REGIONS
        }
        for inputs in (masks, probabilities)
    )
    majority = {
        region: np.where(votes[region] == 0.5, mean_probability[region], votes[region]) > 0.5
        for region in NESTED_REGIONS
    }
    cavity_votes = np.count_nonzero([result.labels[box] == Label.CAVITY.value for result in results], axis=0)
    consensus_labels = np.zeros(results[0].grid.shape, np.uint8)
    consensus_labels[box] = labels.build_labels_from_masks(
        labels.nest_regions(majority), 2 * cavity_votes > len(results)
    )
    models = [result.origin.model for result in results]
    trained_on_flags = [result.origin.trained_on for result in results]
    origin = results[0].origin.model_copy(
        update={
            "model": ModelInfo(
                name="consensus",
                provenance=f"the majority of {', '.join(model.name for model in models)}",
                scope=models[0].scope,
                credit=models[0].credit,
            ),
            "warnings": tuple(
                dict.fromkeys(warning for result in results for warning in result.origin.warnings)
            ),
            "candidates": (),
            "trained_on": any(trained_on_flags) or (None if None in trained_on_flags else False),
            **dict.fromkeys(("settings", "calibration", "seconds")),
        }
    )
    return replace(
        results[0],
        labels=consensus_labels,
        origin=origin,
        probabilities=Probabilities(box, mean_probability),
        original_labels=None,
        recorded_statistics=None,
        was_edited_before_loading=any(result.is_edited for result in results),
    )


ScoresByModel = Mapping[str, Sequence[CaseScores]]
"""Each model's scores on the same cases, in the same order."""


def collect_dice_values(cohort: ScoresByModel) -> dict[str, dict[Region, list[float]]]:
    """Return each case's Dice by model and region, with NaN where the region was not scored."""
    return {
        model: {
            region: [case.regions[region].dice if region in case.regions else np.nan for case in cases]
            for region in SCORED_REGIONS
        }
        for model, cases in cohort.items()
    }


def compute_paired_rows(cohort: ScoresByModel) -> list[dict[str, Any]]:
    """Return a row per model and region: the mean Dice, and the paired difference from the first model.

    Both have 95% intervals, and use only the cases that no model was trained on.
    """
    is_held_out = np.array(
        [
            not any(case.trained_on for case in case_scores)
            for case_scores in zip(*cohort.values(), strict=True)
        ]
    )
    dice_values = collect_dice_values(cohort)
    baseline_model = next(iter(dice_values))
    rows = []
    for model, regions in dice_values.items():
        for region, values in regions.items():
            dice_estimate = estimate_mean(np.array(values)[is_held_out])
            gap_estimate = estimate_mean(
                np.subtract(values, dice_values[baseline_model][region])[is_held_out]
            )
            if dice_estimate and gap_estimate:
                row = {
                    "model": model,
                    "region": region,
                    "cases": dice_estimate.cases,
                    "dice": dice_estimate.mean,
                }
                row |= {
                    "dice_low": dice_estimate.low,
                    "dice_high": dice_estimate.high,
                    "against": baseline_model,
                }
                rows.append(
                    row
                    | {"gap": gap_estimate.mean, "gap_low": gap_estimate.low, "gap_high": gap_estimate.high}
                )
    return rows


Table = tuple[list[str], list[list[str]]]
"""The header and the rows, as display strings."""


def format_paired_table(cohort: ScoresByModel) -> Table:
    """Return `compute_paired_rows` as a display table with one row per model."""
    rows: dict[str, list[str]] = {}
    for row in compute_paired_rows(cohort):
        gap = "  {gap:+.3f} ({gap_low:+.3f}, {gap_high:+.3f})".format_map(row)
        cells = rows.setdefault(row["model"], [row["model"], str(row["cases"])])
        cells.append(f"{row['dice']:.3f}" + ("" if row["model"] == row["against"] else gap))
    header = ["Model", "Cases", *(f"{region} Dice, gap (95%)" for region in SCORED_REGIONS)]
    return header, [cells + ["–"] * (len(header) - len(cells)) for cells in rows.values()]


def format_case_table(cohort: ScoresByModel) -> Table:
    """Return a table of each case's Dice under each model, with * where the model was trained on it."""

    def format_cell(case: CaseScores) -> str:
        text = " / ".join(
            f"{case.regions[region].dice:.2f}" if region in case.regions else "–" for region in SCORED_REGIONS
        )
        return f"{text} *" if case.trained_on else text

    rows = [
        [case_scores[0].name, *map(format_cell, case_scores)]
        for case_scores in zip(*cohort.values(), strict=True)
    ]
    return ["Dice WT / TC / ET", *cohort], rows


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with " (2)", " (3)" and so on appended to repeated names."""
    unique_names: list[str] = []
    for name in names:
        unique_name, number = name, 1
        while unique_name in unique_names:
            number += 1
            unique_name = f"{name} ({number})"
        unique_names.append(unique_name)
    return unique_names
