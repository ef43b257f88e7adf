"""Selection of the best of several candidate images for one modality."""

import math
from collections.abc import Mapping, Sequence

from cfci_core.io.images import ImageSource
from cfci_core.modality import Modality

_MIN_WHOLE_BRAIN_EXTENT_MM = 110
_SELECTION_REASONS = (
    "it is whole",
    "it is original",
    "it covers the whole brain",
    "it has the thinnest slices",
    "it is axial",
)


def _compute_penalties(source: ImageSource) -> tuple[float, ...]:
    """Return a sort key with one penalty for each of `_SELECTION_REASONS`; lower is better."""
    acquisition = source.acquisition
    thickness = (
        math.inf if acquisition.slice_spacing_mm is None else round(acquisition.slice_spacing_mm * 4, 0) / 4
    )
    has_partial_coverage = (
        acquisition.min_extent_mm is not None and acquisition.min_extent_mm < _MIN_WHOLE_BRAIN_EXTENT_MM
    )
    return (
        bool(getattr(source, "spacing_error", "")),
        acquisition.is_derived,
        has_partial_coverage,
        thickness,
        acquisition.slice_axis != 2,
    )


def select_best_source(modality: Modality, sources: Sequence[ImageSource]) -> tuple[ImageSource, str]:
    """Select the best of the non-empty `sources` for `modality`; the first one in a tie.

    Returns:
        The source, and a sentence that explains the selection, or "" if there was no alternative.
    """
    best_source, *other_sources = sorted(sources, key=_compute_penalties)
    if not other_sources:
        return best_source, ""
    criteria = zip(
        _SELECTION_REASONS, _compute_penalties(best_source), _compute_penalties(other_sources[0]), strict=True
    )
    reason = next(
        (
            description
            for description, best_penalty, runner_up_penalty in criteria
            if best_penalty != runner_up_penalty
        ),
        "they are alike, and it is the first",
    )
    other_names = ", ".join(source.name for source in other_sources[:3])
    return best_source, f"{modality} is {best_source.name}, and not {other_names}: {reason}."


def select_sources(
    sources_by_modality: Mapping[Modality, Sequence[ImageSource]],
) -> tuple[dict[Modality, tuple[ImageSource, ...]], dict[Modality, str]]:
    """Select the best source for each modality that has any.

    Returns:
        The `candidates` and `selection_reasons` of a `CaseFiles`.
    """
    selections = {
        modality: select_best_source(modality, sources)
        for modality, sources in sources_by_modality.items()
        if sources
    }
    return {modality: (source,) for modality, (source, _) in selections.items()}, {
        modality: reason for modality, (_, reason) in selections.items() if reason
    }
