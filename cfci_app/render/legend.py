"""Legends and colour bars of the slice overlays."""

from collections.abc import Sequence
from dataclasses import dataclass

from cfci_app.model.case_state import CaseState
from cfci_app.model.display import DisplaySettings, Fusion, Overlay
from cfci_app.model.result_item import ResultItem
from cfci_app.render import colours
from cfci_app.render.content import get_overlay_region, get_overlay_target, list_agreement_items
from cfci_app.render.formatting import format_intensity
from cfci_core.cases.result import Result
from cfci_core.labels import Colour, Label, Region
from cfci_core.measure.statistics import compute_cavity_ml


@dataclass(frozen=True)
class ColourBar:
    """Colour gradient with a label at each end."""

    stops: tuple[Colour, ...]
    low: str
    high: str


def build_colour_bars(case_state: CaseState, display: DisplaySettings) -> list[ColourBar]:
    """Return the colour bars of the continuous overlays that `display` enables for `case_state`."""
    bars = []
    if layer := case_state.layers.get(display.colour_layer):
        low, high = case_state.windows.get(display.colour_layer, layer.window)
        bars.append(
            ColourBar(
                colours.INTENSITY_STOPS,
                f"{display.colour_layer}: {format_intensity(low)}",
                format_intensity(high),
            )
        )
    if display.overlay is Overlay.UNCERTAINTY and case_state.result and case_state.result.probabilities:
        bars.append(ColourBar(colours.UNCERTAINTY_STOPS, "slight doubt", "as likely as not"))
    if display.overlay is Overlay.SELECTION and " over " in display.selection:
        first, second = display.selection.partition(",")[0].split(" over ")
        bars.append(
            ColourBar(colours.WEIGHT_STOPS, f"0: only {second}", f"1: only {first}. One half is clear")
        )
    return bars


def _build_difference_legend(
    case_state: CaseState, display: DisplaySettings, other_item: ResultItem
) -> list[tuple[Colour, str]]:
    item = case_state.session.displayed_item
    displayed_title = "this column" if display.layout.is_comparison or item is None else item.title
    names = {
        Overlay.ERRORS: ("false positive", "false negative", "correct"),
        Overlay.CHANGE: ("grew", "shrank", "stayed"),
    }.get(display.overlay, (f"only {displayed_title}", f"only {other_item.title}", "both"))
    return [
        (colour, f"{get_overlay_region(case_state, display)}: {name}")
        for colour, name in zip(colours.DIFFERENCE.values(), names, strict=True)
    ]


def _build_label_legend(results: Sequence[Result], display: DisplaySettings) -> list[tuple[Colour, str]]:
    """Return the labels of the first of `results`, with the cavity and candidates if any of them has one."""
    has_cavity = any(map(compute_cavity_ml, results))
    legend = [
        (display.colours[label], title)
        for label, title in (results[0].label_titles.items() if results else ())
        if label is not Label.CAVITY or has_cavity
    ]
    if any(result.candidates for result in results):
        legend.append((colours.CANDIDATE, "Candidate (dashed)"))
    return legend


def build_legend(
    case_state: CaseState, display: DisplaySettings, other_items: Sequence[ResultItem] = ()
) -> list[tuple[Colour, str]]:
    """Return the legend of the discrete overlays as (colour, text) pairs.

    `other_items` are the results that are shown beside the displayed one. Continuous overlays are described
    by `build_colour_bars` instead.
    """
    other_item, result, anchor = (
        get_overlay_target(case_state, display),
        case_state.result,
        case_state.case.anchor_modality if case_state.case.scans else "",
    )
    if display.fusion is Fusion.BLEND:
        return [((200, 200, 200), display.layer), (colours.BLEND_LUT[31][:3], anchor)]
    if display.fusion is Fusion.CHECKERBOARD:
        return [
            ((200, 200, 200), f"Squares of {display.layer} and {anchor}: edges should run straight through")
        ]
    if display.overlay is Overlay.UNCERTAINTY and result and result.probabilities is None:
        return [
            (colours.UNCERTAINTY_STOPS[0], "This result has no probabilities: segment again to see its doubt")
        ]
    if display.overlay in (Overlay.UNCERTAINTY, Overlay.SELECTION):
        return []
    if display.overlay is Overlay.AGREEMENT:
        voter_count = len(list_agreement_items(case_state))
        return [
            (colour, f"{vote_count} of {voter_count} mark {display.region}")
            for vote_count, colour in colours.build_vote_colours(voter_count).items()
        ]
    if display.overlay is not Overlay.LABELS and other_item and other_item.result:
        return _build_difference_legend(case_state, display, other_item)
    results = list(filter(None, [result, *(item.result for item in other_items)]))
    legend = _build_label_legend(results, display)
    if (
        display.reference
        and not display.layout.is_comparison
        and case_state.reference
        and case_state.reference.result
    ):
        reference_regions = [
            region for region in colours.REFERENCE if region in case_state.reference.result.regions
        ]
        legend += [
            (colours.REFERENCE[region], f"Reference {region}" if region is Region.WT else region)
            for region in reference_regions
        ]
    if case_state.brain_mask is not None and display.brain_mask:
        legend.append((colours.MASK, "Brain mask"))
    return legend
