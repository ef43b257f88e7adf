"""Text formatting of measurements, shared by the window and the report."""

from collections.abc import Mapping, Sequence

import numpy as np

from cfci_app.model.case_state import CaseState
from cfci_app.model.result_item import Draft, ResultItem
from cfci_core.cases.annotations import DiameterKind, compute_length_mm
from cfci_core.cases.calibration import TARGET_COVERAGE
from cfci_core.cases.result import RegionStatistics, Result
from cfci_core.geometry import Point, as_point
from cfci_core.labels import SCORED_REGIONS, Label, Region, contains_subregions, list_scored_regions
from cfci_core.measure.atlas import Atlas, build_lobe_atlas, load_aal_atlas
from cfci_core.measure.diameters import Diameters
from cfci_core.measure.lesions import Lesion, compute_sum_of_products
from cfci_core.measure.location import Location
from cfci_core.measure.scores import Score

Row = tuple[str, ...]
UNKNOWN = "–"
LESION_HEADER = ("Lesion", "mL", "ET mL", "Diameters (mm)", "Side")
_DIAMETER_NAMES = {DiameterKind.RANO: "RANO", DiameterKind.OVERALL: "Overall", DiameterKind.FLAIR: "FLAIR"}
_MAX_LOCATED_LESIONS = 10


def format_millilitres(value: float | None) -> str:
    """Format a volume in mL to one decimal. A small non-zero `value` gives "<0.1", never "0.0"."""
    return UNKNOWN if value is None else "<0.1" if 0 < value < 0.05 else f"{value:.1f}"


def format_intensity(value: float) -> str:
    """Format `value` to four significant digits, without an exponent for large scanner values."""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def format_interval(interval: tuple[float, float]) -> str:
    """Format `interval` as "low–high" to one decimal."""
    return f"{interval[0]:.1f}–{interval[1]:.1f}"


def format_signed(value: float, decimals: int = 1) -> str:
    """Format `value` with its sign. A small change gets two more `decimals` to avoid rounding to zero."""
    decimals += 2 * (0 < abs(value) < 0.05 and decimals > 0)
    return f"{value:+.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def format_proposal(draft: Draft, case_state: CaseState) -> str:
    """Describe a previewed `draft` of `case_state` with the volume change of each label."""
    names = {label: "cavity" if label is Label.CAVITY else label.name for label in Label if label}
    if case_state.editing_mask or (case_state.result and not contains_subregions(case_state.result.regions)):
        names[Label.ED] = "brain" if case_state.editing_mask else Region.WT
    changes_ml = draft.voxel_count_changes * case_state.case.grid.voxel_ml
    parts = [
        f"{name} {format_signed(changes_ml[label])} mL" for label, name in names.items() if changes_ml[label]
    ]
    return f"{draft.proposal}: {', '.join(parts) or 'no volume changes'}"


def _format_percentage(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.0%}"


def format_coverage(result: Result) -> str:
    """Format the coverage level of the volume intervals of `result` as a percentage."""
    return f"{result.estimator.coverage if result.estimator else TARGET_COVERAGE:.0%}"


def format_region_header(result: Result) -> Row:
    """Return the column headings that match `format_region_row` for `result`."""
    return (
        "Volume (mL)",
        f"{format_coverage(result)} interval",
        "Confidence",
        "Uncertain",
        "Exp. Dice",
        "Side",
    )


def format_region_row(statistics: RegionStatistics) -> Row:
    """Format one region's volume, interval, confidence, uncertain fraction, expected Dice and side."""
    interval = statistics.volume_interval_ml
    return (
        format_millilitres(statistics.volume_ml),
        format_interval(interval) if interval else UNKNOWN,
        _format_percentage(statistics.confidence),
        _format_percentage(statistics.uncertain_share),
        UNKNOWN if statistics.expected_dice is None else f"{statistics.expected_dice:.2f}",
        statistics.side or UNKNOWN,
    )


def _fails_rano_rule(diameters: Diameters) -> bool:
    return not diameters.measurable and diameters.kind is not DiameterKind.OVERALL


def _format_diameters(diameters: Diameters | None) -> str:
    """Format `diameters`, with † if they are not measurable and ‡ if the user moved them."""
    if diameters is None:
        return UNKNOWN
    return (
        f"{_DIAMETER_NAMES[diameters.kind]} {diameters.long_mm:.1f} × {diameters.short_mm:.1f}"
        + (" †" if _fails_rano_rule(diameters) else "")
        + (" ‡" if diameters.moved else "")
    )


def format_lesion_rows(lesions: Sequence[Lesion], result: Result) -> list[tuple[Point, Row]]:
    """Format one table row for each pair of diameters and for each ruler.

    Args:
        lesions: Lesions to list, numbered from 1.
        result: Result that the lesions were measured on, which holds the rulers.

    Returns:
        For each row, the point to navigate to in RAS millimetres, and the cells under `LESION_HEADER`.
    """
    rows: list[tuple[Point, Row]] = []
    for number, lesion in enumerate(lesions, 1):
        enhancing_text = format_millilitres(
            lesion.enhancing_ml if contains_subregions(result.regions) else None
        )
        for pair_index, diameters in enumerate(lesion.displayed_diameters or [None]):
            text = _format_diameters(diameters)
            cells = (
                str(number),
                format_millilitres(lesion.volume_ml),
                enhancing_text,
                text,
                lesion.side or UNKNOWN,
            )
            rows.append(
                (
                    diameters.midpoint if diameters else lesion.centre,
                    ("", "", "", text, "") if pair_index else cells,
                )
            )
    for number, line in enumerate(result.origin.rulers, 1):
        rows.append(
            (as_point(np.mean(line, 0)), (f"Ruler {number}", "", "", f"{compute_length_mm(line):.1f}", ""))
        )
    return rows


def format_lesion_notes(lesions: Sequence[Lesion]) -> str:
    """Return the footnotes of the table of `lesions`, with each one's location if there are several."""
    all_diameters = [diameters for lesion in lesions for diameters in lesion.displayed_diameters]
    sum_of_products = compute_sum_of_products(lesions)
    notes = {
        f"Lesion {number}: {lesion.location.text}.": len(lesions) > 1
        for number, lesion in enumerate(lesions[:_MAX_LOCATED_LESIONS], 1)
        if lesion.location
    } | {
        "Overall: ET with the necrosis that it encloses. RANO: solid ET only.": any(
            lesion.overall_diameters for lesion in lesions
        ),
        f"Sum of RANO products: {sum_of_products:.0f} mm².": sum_of_products > 0,
        "† Not measurable by RANO's rule.": any(map(_fails_rano_rule, all_diameters)),
        "‡ Moved by hand.": any(diameters.moved for diameters in all_diameters),
    }
    return " ".join(text for text, applies in notes.items() if applies)


def format_fractions(fractions: Mapping[str, float], max_count: int = 6) -> str:
    """Format the `max_count` largest `fractions` as named percentages, omitting those under 0.5%."""
    largest = sorted(fractions.items(), key=lambda name_and_fraction: -name_and_fraction[1])[:max_count]
    return ", ".join(
        f"{name.replace('_', ' ')} {fraction:.0%}" for name, fraction in largest if fraction >= 0.005
    )


def format_location(location: Location) -> str:
    """Format the lobes and the MNI centre of `location`."""
    x, y, z = map(round, location.centre_mni)
    return f"{format_fractions(location.lobes).capitalize()}. Centre in MNI space: {x}, {y}, {z}."


def get_hd95(score: Score) -> float | None:
    """Return the HD95 of `score` in millimetres, or None if exactly one of the two masks is empty."""
    return score.hd95 if bool(score.volume_ml) == bool(score.reference_ml) else None


def format_headline(item: ResultItem) -> str:
    """Return a one-line summary of `item`: the tumour's volume and location, or its status."""
    if item.statistics is None:
        return item.error or "Working…"
    whole_tumour = item.statistics[Region.WT]
    if not whole_tumour.volume_ml:
        return "No tumour is marked" if item.edited else "No tumour found"
    side = {"both": ", on both sides", None: ""}.get(
        whole_tumour.side, f", on the patient's {whole_tumour.side}"
    )
    side = f", {item.location.text}" if item.location else side
    return f"Whole tumour: {format_millilitres(whole_tumour.volume_ml)} mL{side}"


def list_caveats(result: Result) -> list[str]:
    """List the notes on how to interpret the measurements of `result`.

    Conditions that may invalidate the measurements are in the result's warnings instead.
    """
    provenance, notes = result.origin, []
    if not result.has_tumour:
        return list(provenance.notes)
    if result.is_edited:
        notes.append("Edited by hand. Confidence covers only the voxels that the model marked.")
    if provenance.trained_on:
        notes.append("The model was trained on this case, so it does better here than on new ones.")
    if provenance.calibration is None and result.probabilities:
        notes.append("Not calibrated: confidence is the network's raw output, and runs too high.")
    elif result.no_estimate_reason and provenance.calibration:
        notes.append(f"No expected Dice or interval: {result.no_estimate_reason}.")
    elif result.estimator and set(result.regions) - result.estimator.reach.keys():
        notes.append("On scans like these, expected Dice and intervals were measured for WT only.")
    if provenance.enhancement_in_doubt and not result.is_edited:
        notes.append("The enhancement is doubtful: there may be no ET at all.")
    return [*notes, *provenance.notes]


def format_score_rows(item: ResultItem) -> list[Row]:
    """Format a Dice row and an HD95 row for `item`, with one cell for each region in `SCORED_REGIONS`.

    Returns:
        The two rows, or an empty list if `item` has no scores.
    """
    if not (item.scores and item.result):
        return []
    scores = item.scores
    return [
        tuple(
            f"{item.scores[region].dice:.3f}" if region in scores else UNKNOWN for region in SCORED_REGIONS
        ),
        tuple(
            UNKNOWN
            if region not in scores or (hd95_mm := get_hd95(scores[region])) is None
            else f"{hd95_mm:.1f}"
            for region in SCORED_REGIONS
        ),
    ]


def format_readout(case_state: CaseState, world: Point, atlas: Atlas | None) -> str:
    """Format the position, intensities, label and probabilities under the crosshair.

    Args:
        case_state: Case whose scans, results and reference are used.
        world: Crosshair position in RAS millimetres.
        atlas: Atlas that names the anatomical region. None uses AAL3.
    """
    if not case_state.layers:
        return ""
    cursor = case_state.find_nearest_voxel(world)
    parts = ["RAS {:.1f}, {:.1f}, {:.1f} mm".format(*world)]
    parts.append(
        "  ".join(
            f"{layer_name} {format_intensity(float(case_state.layers[layer_name].data[cursor]))}"
            for layer_name in (*case_state.case.scans, *case_state.images)
        )
    )
    if result := case_state.result:
        label = Label(result.labels[cursor])
        parts.append(result.label_titles.get(label, "No label"))
        if result.original_labels is not None and result.original_labels[cursor] != label:
            parts.append("edited")
        elif result.probabilities:
            box_index = [
                index - axis_slice.start
                for index, axis_slice in zip(cursor, result.probabilities.box, strict=True)
            ]
            is_inside = all(
                0 <= index < size
                for index, size in zip(box_index, result.probabilities[Region.WT].shape, strict=True)
            )
            regions = list_scored_regions(result.regions)
            probabilities = (
                result.probabilities[region][*box_index] if is_inside else 0 for region in regions
            )
            parts.append(
                "  ".join(
                    f"p({region}) {probability:.2f}"
                    for region, probability in zip(regions, probabilities, strict=True)
                )
            )
        if (
            result.origin.to_mni
            and case_state.session.displayed_item
            and case_state.session.displayed_item.location
        ):  # atlases are loaded
            mni = (np.array(result.origin.to_mni) @ [*world, 1])[:3]
            names = [
                named_atlas.get_region_name(int(named_atlas.lookup_region_ids(mni))).replace("_", " ")
                for named_atlas in (build_lobe_atlas(), atlas or load_aal_atlas())
            ]
            x, y, z = mni
            parts.insert(
                1, f"MNI {x:z.0f}, {y:z.0f}, {z:z.0f}: {', '.join(name for name in names if name != 'none')}"
            )
    return "   |   ".join(parts)
