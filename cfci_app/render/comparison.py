"""Headings and tables for results that are compared side by side."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cfci_app.model.case_state import CaseState
from cfci_app.model.result_item import ResultItem
from cfci_app.model.workspace import Workspace
from cfci_app.render.formatting import UNKNOWN, get_hd95
from cfci_core.labels import SCORED_REGIONS, Region, contains_subregions, list_scored_regions
from cfci_core.measure.comparison import SEED_NOISE, deduplicate_names

BEST_MARKER, WITHIN_NOISE_MARKER = "★", "≈"


def _format_ablation_title(item: ResultItem, compared_items: Sequence[ResultItem]) -> str:
    """Name the modules that `item` has in addition to those common to all `compared_items`.

    Returns:
        The title, or "" if the items do not form an ablation that differs only in its modules.
    """
    traits = [
        other.model_description.ablation
        for other in compared_items
        if other.model_description and not other.edited
    ]
    modules = [ablation.components for ablation in traits]
    if (
        item.model_description is None
        or item.edited
        or len({ablation.family for ablation in traits}) > 1
        or len(set(modules)) < max(len(modules), 2)
    ):
        return ""
    common_modules = [name for name in modules[0] if all(name in module_names for module_names in modules)]
    added_modules = [
        name for name in item.model_description.ablation.components if name not in common_modules
    ]
    if not added_modules:
        return f"{common_modules[-1]} alone" if common_modules else "Baseline"
    return " ".join(
        f"+ {name}" for name in added_modules if name != "4 encoders" or len(added_modules) == 1
    ).replace("+ MFC + MFI", "+ MFCI")


def assign_unique_titles(items: Sequence[ResultItem]) -> dict[ResultItem, str]:
    """Return the title of each of `items`, numbered if it repeats, as for two edited results of one model."""
    return dict(zip(items, deduplicate_names([item.title for item in items]), strict=True))


def format_column_title(item: ResultItem, compared_items: Sequence[ResultItem]) -> str:
    """Return the column title of `item`: its modules if `compared_items` are an ablation, else its title."""
    return _format_ablation_title(item, compared_items) or assign_unique_titles(compared_items).get(
        item, item.title
    )


def format_column_heading(item: ResultItem, compared_items: Sequence[ResultItem]) -> tuple[str, str]:
    """Return the title and subtitle of the column of `item`, relative to all `compared_items`."""
    title, result = format_column_title(item, compared_items), item.result
    if result is None:
        return f"{title} – {'failed' if item.error else 'waiting'}", item.error[:120]
    details = [item.title] if _format_ablation_title(item, compared_items) else []
    if item.model_description and not item.occlusion_baseline:
        all_traits = [
            other.model_description.ablation.settings for other in compared_items if other.model_description
        ]
        traits = item.model_description.ablation.settings.items()
        details += (
            []
            if details
            else [
                text
                for key, text in traits
                if any(other_traits.get(key, text) != text for other_traits in all_traits)
            ]
        )
        details.append(f"{item.model_description.parameter_count / 1e6:.2f} M")
    elif item.name == "consensus":
        details.append("majority vote")
    details += [] if contains_subregions(result.regions) else ["whole tumour only"]
    return title, " · ".join([*details, *(["trained on this case"] if result.origin.trained_on else [])])


def _get_pair_dice(
    workspace: Workspace, first: ResultItem, second: ResultItem, region: Region
) -> float | None:
    """Return the cached Dice between two items for `region`, or None if it is not available."""
    if first.result is None or second.result is None:
        return None
    return (
        1.0
        if first.result is second.result
        else workspace.pair_dice.get(frozenset((first.result, second.result)), {}).get(region)
    )


def build_comparison_rows(workspace: Workspace, case_state: CaseState) -> list[dict[str, Any]]:
    """Return one record of unformatted values for each side-by-side result of `case_state`.

    A record holds the provenance, the volumes and confidences, the scores against the reference, and the Dice
    with every result, taken from `workspace`.
    """
    rows, items = [], case_state.session.side_by_side_items
    titles = assign_unique_titles(items)
    for item in items:
        row: dict[str, Any] = {"model": titles[item], "error": item.error}
        if item.result and item.statistics:
            provenance = item.result.origin
            row |= {
                "about": provenance.model.provenance,
                "trained_on": provenance.trained_on,
                "seconds": provenance.seconds,
            }
            for region, statistics in item.statistics.items():
                row |= {f"{region}_ml": statistics.volume_ml, f"{region}_confidence": statistics.confidence}
            row |= {"cavity_ml": item.cavity_ml, "candidate_count": len(item.result.candidates)}
            for region in list_scored_regions(item.result.regions):
                if score := (item.scores or {}).get(region):
                    row |= {f"{region}_dice": score.dice, f"{region}_hd95": get_hd95(score)}
                for other in items:
                    row[f"{region}_dice_with_{titles[other]}"] = _get_pair_dice(
                        workspace, item, other, region
                    )
        rows.append(row)
    return rows


def _format_ranked_values(
    values: Sequence[float | None],
    select_best: Callable[[list[float]], float],
    tolerance: float,
    format_spec: str,
) -> list[str]:
    """Format `values`, marking the best one and those within `tolerance` of it."""
    values = [
        None if value is None else float(format(value, format_spec)) for value in values
    ]  # rank as displayed
    known_values = [value for value in values if value is not None]
    best_value = select_best(known_values) if len(known_values) > 1 else math.nan
    markers = [
        f"{BEST_MARKER} "
        if value == best_value
        else f"{WITHIN_NOISE_MARKER} "
        if value is not None and abs(value - best_value) < tolerance
        else ""
        for value in values
    ]
    return [
        UNKNOWN if value is None else f"{marker}{value:{format_spec}}"
        for value, marker in zip(values, markers, strict=True)
    ]


def format_comparison_table(
    workspace: Workspace, case_state: CaseState, region: Region
) -> tuple[list[str], list[list[str]]]:
    """Format the output of `build_comparison_rows` as a table with one number per cell.

    Args:
        workspace: Window state that holds the pairwise Dice scores.
        case_state: Case whose side-by-side results are the rows.
        region: Region of the HD95, agreement and confidence columns.

    Returns:
        The header and the rows.
    """
    rows, items = build_comparison_rows(workspace, case_state), case_state.session.side_by_side_items

    def format_column(key: str, format_spec: str) -> list[str]:
        return [UNKNOWN if row.get(key) is None else format(row[key], format_spec) for row in rows]

    def format_agreement(row: dict[str, Any]) -> str:
        pair_dice = [row.get(f"{region}_dice_with_{other['model']}") for other in rows if other is not row]
        values = [value for value in pair_dice if value is not None]
        return f"{np.mean(values):.2f}" if values else UNKNOWN

    suffixes = [" (failed)" if row["error"] else " *" if row.get("trained_on") else "" for row in rows]
    columns = {
        "Model": [
            format_column_title(item, items) + suffix for item, suffix in zip(items, suffixes, strict=True)
        ]
    }
    columns |= {
        f"{scored_region} mL": format_column(f"{scored_region}_ml", ".1f") for scored_region in SCORED_REGIONS
    }
    for title, key, format_spec in (
        ("Cavity mL", "cavity_ml", ".1f"),
        ("Candidates", "candidate_count", "d"),
    ):
        if any(row.get(key) for row in rows):
            columns[title] = format_column(key, format_spec)
    if unmodified_item := next((item.occlusion_baseline for item in items if item.occlusion_baseline), None):
        title = assign_unique_titles(items).get(unmodified_item, unmodified_item.title)
        return _to_table(
            columns
            | {
                f"{scored_region} Dice with {title}": format_column(
                    f"{scored_region}_dice_with_{title}", ".3f"
                )
                for scored_region in SCORED_REGIONS
            }
        )
    if case_state.reference:
        columns |= {
            f"{scored_region} Dice": _format_ranked_values(
                [row.get(f"{scored_region}_dice") for row in rows], max, SEED_NOISE, ".3f"
            )
            for scored_region in SCORED_REGIONS
        }
        columns[f"{region} HD95 (mm)"] = _format_ranked_values(
            [row.get(f"{region}_hd95") for row in rows], min, 0, ".1f"
        )
    columns[f"{region} vs others"] = list(map(format_agreement, rows))
    return _to_table(
        columns
        | {
            f"{region} confidence": format_column(f"{region}_confidence", ".0%"),
            "Seconds": format_column("seconds", ".1f"),
        }
    )


def _to_table(columns: Mapping[str, Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """Transpose `columns`, keyed by heading, into a header and rows."""
    return list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)]


def format_comparison_caption(case_state: CaseState) -> str:
    """Return the caption that explains the markers in the comparison table of `case_state`."""
    items, sentences = case_state.session.side_by_side_items, []
    if any(item.occlusion_baseline for item in items):
        return (
            "The less a column overlaps the plain result, the more the model leans on what that column lacks."
        )
    if case_state.reference:
        sentences.append(
            f"{BEST_MARKER} best against the reference; {WITHIN_NOISE_MARKER} within {SEED_NOISE} of it, "
            f"which another training seed alone can give."
        )
    mean_dice = [
        item.model_description.validation_dice
        for item in items
        if item.model_description
        and item.model_description.validation_dice is not None
        and _format_ablation_title(item, items)
    ]
    if len(mean_dice) > 1 and (spread := np.ptp(mean_dice)) <= SEED_NOISE:
        sentences.append(
            f"Over their validation patients these models differ by {spread:.3f} at most, which is "
            f"within the seeds' noise."
        )
    if any(item.result and item.result.origin.trained_on for item in items):
        sentences.append("* Trained on this case.")
    return " ".join(sentences)
