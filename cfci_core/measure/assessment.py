"""RANO thresholds, as pure functions of the measurements from the baseline to one visit.

ET and WT are two independent series. docs/follow-up.md lists each rule with its source.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from cfci_core.cases.calibration import InputKind
from cfci_core.labels import Region
from cfci_core.measure.rescan_noise import compute_noise_ml

ASSESSED_REGIONS = (Region.ET, Region.WT)
MIN_DISEASE_ML = 0.1
"""A smaller volume counts as zero: it is no lesion, and no reference for a percentage threshold."""
_MAX_HEADLINE_FINDINGS = 3


class ThresholdKind(StrEnum):
    """The direction of a threshold, in the order of precedence."""

    PROGRESSION = "progression"
    RESPONSE = "response"
    MINOR_RESPONSE = "minor response"


@dataclass(frozen=True)
class Thresholds:
    """Changes in percent: `progression` against the nadir, and the others against the baseline."""

    progression: int
    response: int
    minor_response: int


VOLUME_THRESHOLDS = Thresholds(progression=40, response=-65, minor_response=-40)
PRODUCT_THRESHOLDS = Thresholds(progression=25, response=-50, minor_response=-25)


@dataclass(frozen=True)
class LesionState:
    """The disease at one lesion's site at one visit. `volume_ml` is 0 if there is none."""

    volume_ml: float
    measurable: bool


@dataclass(frozen=True)
class LesionHistory:
    """One lesion of a visit, with the disease that earlier visits show at its site."""

    name: str
    region: Region
    """ET for an enhancing lesion, else WT. The states measure this region."""
    state: LesionState
    earlier_states: Mapping[str, LesionState]
    """By visit name, without the visits whose labels do not define `region`."""
    is_new: bool = False
    is_target: bool = False


@dataclass(frozen=True)
class Observation:
    """The measurements of one visit. A value is None if it is unknown."""

    name: str
    """Unique among the visits."""
    volume_ml: Mapping[Region, float | None]
    target_products_mm2: Mapping[Region, float | None] = field(default_factory=dict)
    lesions: Sequence[LesionHistory] = ()
    cavity_ml: float = 0
    input_kind: InputKind = InputKind.CURATED


@dataclass(frozen=True)
class Finding:
    """A threshold that a visit reaches."""

    kind: ThresholdKind
    region: Region
    statement: str
    caveat: str = ""
    """A clause that weakens `statement`, or ""."""

    @property
    def text(self) -> str:
        """The statement with its caveat."""
        return f"{self.statement}, though {self.caveat}" if self.caveat else self.statement


def compute_percent_change(current: float | None, reference: float | None) -> float | None:
    """Return the change in percent, or None if a value is unknown or the change is an increase from 0."""
    if current is None or reference is None:
        return None
    return round(100 * (current / reference - 1), 1) if reference else None if current else 0.0


def find_nadir_index(values: Sequence[float | None]) -> int:
    """Return the index of the smallest known value before the last one, or 0 if there is none."""
    known_values = [(value, index) for index, value in enumerate(values[:-1]) if value is not None]
    return min(known_values, default=(0, 0))[1]


def format_percent(percent: float) -> str:
    """Format a signed `percent`. Only a complete disappearance reads as -100%."""
    return f"{percent:+.{int(-100 < percent <= -99.5)}f}%"


def format_volume(volume_ml: float) -> str:
    """Format `volume_ml` with its unit, so that only an absent region reads as 0.0 mL."""
    return f"{volume_ml:.1g} mL" if 0 < volume_ml < 0.1 else f"{volume_ml:.1f} mL"


def _compute_volume_trend(region: Region, reference: Observation, current: Observation) -> int:
    """Return +1 or -1 if the volume of `region` rose or fell by more than rescan noise, else 0."""
    before, after = reference.volume_ml[region] or 0, current.volume_ml[region] or 0
    noise_ml = compute_noise_ml(region, before, after, (reference.input_kind, current.input_kind))
    return (after - before > noise_ml) - (before - after > noise_ml)


def _iter_progression(
    region: Region, course: Sequence[Observation], values: Sequence[float | None], *, is_volume: bool
) -> Iterator[Finding]:
    """Yield a finding if the last of `values`, a series of `region`, reaches the progression threshold."""
    nadir_index, current = find_nadir_index(values), values[-1]
    nadir, threshold = (
        values[nadir_index],
        (VOLUME_THRESHOLDS if is_volume else PRODUCT_THRESHOLDS).progression,
    )
    if current is None or nadir is None or (course[-1].volume_ml[region] or 0) < MIN_DISEASE_ML:
        return
    percent = compute_percent_change(current, nadir)
    if is_volume and nadir < MIN_DISEASE_ML:
        statement = f"{region} volume rose to {format_volume(current)} from a nadir of {format_volume(nadir)}"
    elif percent is None:
        statement = f"Sum of products rose to {current:.0f} mm² ({region} targets) from a nadir of 0"
    elif percent >= threshold:
        change = _format_change(region, percent, is_volume=is_volume)
        statement = f"{change} against the nadir (RANO: {threshold:+}%)"
    else:
        return
    caveats = {1: "", 0: f"{region}'s change in volume is within rescan noise", -1: f"{region}'s volume fell"}
    trend = _compute_volume_trend(region, course[nadir_index], course[-1])
    yield Finding(ThresholdKind.PROGRESSION, region, statement, caveats[trend])


def _format_change(region: Region, percent: float, *, is_volume: bool) -> str:
    """Format a change of `percent` in the volume or in the targets' sum of products of `region`."""
    change = format_percent(percent)
    return f"{region} volume {change}" if is_volume else f"Sum of products {change} ({region} targets)"


def _iter_response(
    region: Region,
    course: Sequence[Observation],
    values: Sequence[float | None],
    *,
    is_volume: bool,
    is_non_enhancing: bool,
) -> Iterator[Finding]:
    """Yield a finding if the last of `values`, a series of `region`, reaches a response threshold.

    Volumes lead: a decrease in diameters is no finding if the region's volume rose beyond rescan noise.
    """
    baseline, current = course[0], course[-1]
    percent, trend = (
        compute_percent_change(values[-1], values[0]),
        _compute_volume_trend(region, baseline, current),
    )
    baseline_ml, thresholds = (
        baseline.volume_ml[region] or 0,
        VOLUME_THRESHOLDS if is_volume else PRODUCT_THRESHOLDS,
    )
    if percent is None or baseline_ml < MIN_DISEASE_ML or trend > 0:
        return
    if percent <= thresholds.response:
        kind, limit = ThresholdKind.RESPONSE, f"RANO: {thresholds.response:+}%"
    elif is_non_enhancing and percent <= thresholds.minor_response:
        kind, limit = ThresholdKind.MINOR_RESPONSE, f"RANO minor response: {thresholds.minor_response:+}%"
    else:
        return
    caveat, cavity_growth_ml = "", current.cavity_ml - baseline.cavity_ml
    if not trend:
        caveat = f"{region}'s change in volume is within rescan noise"
    elif not is_non_enhancing and not any(
        lesion.region is Region.ET and lesion.state.measurable for lesion in baseline.lesions
    ):
        caveat = "the baseline has no measurable enhancing lesion"
    elif cavity_growth_ml >= (baseline_ml - (current.volume_ml[region] or 0)) / 2:
        caveat = f"the cavity grew by {format_volume(cavity_growth_ml)}"
    change = _format_change(region, percent, is_volume=is_volume)
    yield Finding(kind, region, f"{change} against baseline ({limit})", caveat)


def _describe_lesion_progression(
    lesion: LesionHistory, course: Sequence[Observation], *, report_growth: bool
) -> str | None:
    """Return a statement if `lesion` is new, has appeared or has become measurable, else None.

    Args:
        lesion: A lesion of the last visit.
        course: The visits from the baseline to that visit.
        report_growth: Also report a non-target lesion that reaches the volume threshold on its own.
    """
    name, state = f"Lesion {lesion.name}", lesion.state
    size = f"{format_volume(state.volume_ml)} of {lesion.region}"
    if lesion.is_new:
        return (
            f"{name} is new and measurable" if state.measurable else f"{name} is new ({size}, not measurable)"
        )
    earlier_visits = [visit for visit in course[:-1] if visit.name in lesion.earlier_states]
    if not earlier_visits:
        return None
    nadir_visit = min(reversed(earlier_visits), key=lambda visit: lesion.earlier_states[visit.name].volume_ml)
    nadir = lesion.earlier_states[nadir_visit.name]
    percent = compute_percent_change(state.volume_ml, nadir.volume_ml)
    if percent is None:
        return f"{name} has {size} where {nadir_visit.name} had none"
    if percent < VOLUME_THRESHOLDS.progression:
        return None
    growth = f"from {format_volume(nadir.volume_ml)} to {size} since {nadir_visit.name}"
    if state.measurable and not nadir.measurable:
        return f"{name} has become measurable: {growth}"
    noise_ml = compute_noise_ml(
        lesion.region, nadir.volume_ml, state.volume_ml, (nadir_visit.input_kind, course[-1].input_kind)
    )
    if report_growth and not lesion.is_target and state.volume_ml - nadir.volume_ml > noise_ml:
        return f"{name}, not a target, grew {growth}"
    return None


def _add_surgery_caveat(finding: Finding, is_first_after_surgery: bool) -> Finding:
    """Return `finding`, of a course that spans surgery, with a caveat if the surgery can explain it."""
    if finding.kind is not ThresholdKind.PROGRESSION:
        return replace(finding, caveat="this includes the effect of surgery")
    if is_first_after_surgery and finding.region is Region.WT:
        return replace(finding, caveat=finding.caveat or "this may be edema from surgery")
    return finding


def assess_visit(
    course: Sequence[Observation], *, is_enhancing: bool, surgery_index: int = 0
) -> list[Finding]:
    """Return the thresholds that the last visit of `course` reaches.

    Args:
        course: Two or more visits in chronological order, starting with the baseline.
        is_enhancing: Whether the tumour enhanced up to the baseline. If not, WT can reach a minor response.
        surgery_index: The index of the first visit after surgery; 0 if none follows the baseline.

    Returns:
        Progression before response. Within a kind, findings without a caveat come first, and then the order
        is volumes, lesions, diameters, each for ET before WT.
    """

    def assess_series(region: Region, *, is_volume: bool) -> list[Finding]:
        values = [
            (visit.volume_ml if is_volume else visit.target_products_mm2).get(region) for visit in course
        ]
        is_non_enhancing = region is Region.WT and not is_enhancing
        return [
            *_iter_progression(region, course, values, is_volume=is_volume),
            *_iter_response(region, course, values, is_volume=is_volume, is_non_enhancing=is_non_enhancing),
        ]

    volume_findings = {region: assess_series(region, is_volume=True) for region in ASSESSED_REGIONS}
    findings = [finding for region in ASSESSED_REGIONS for finding in volume_findings[region]]
    for lesion in sorted(course[-1].lesions, key=lambda lesion: (lesion.region, -lesion.state.volume_ml)):
        has_region_progressed = any(
            finding.kind is ThresholdKind.PROGRESSION for finding in volume_findings[lesion.region]
        )
        if statement := _describe_lesion_progression(lesion, course, report_growth=not has_region_progressed):
            findings.append(Finding(ThresholdKind.PROGRESSION, lesion.region, statement))
    findings += [finding for region in ASSESSED_REGIONS for finding in assess_series(region, is_volume=False)]
    if surgery_index:
        findings = [_add_surgery_caveat(finding, surgery_index == len(course) - 1) for finding in findings]
    return sorted(
        findings, key=lambda finding: (list(ThresholdKind).index(finding.kind), bool(finding.caveat))
    )


def summarise_findings(
    findings: Sequence[Finding], *, spans_surgery: bool = False
) -> tuple[ThresholdKind | None, str]:
    """Return the leading kind of the output of `assess_visit`, and a headline with only that kind.

    If `spans_surgery`, no response leads.
    """
    if not findings:
        return None, "No threshold is reached."
    kind = findings[0].kind
    if spans_surgery and kind is not ThresholdKind.PROGRESSION:
        return None, "No progression threshold is reached. The decrease from baseline includes surgery."
    texts = [finding.text for finding in findings if finding.kind is kind]
    if (omitted_count := len(texts) - _MAX_HEADLINE_FINDINGS) > 0:
        texts[_MAX_HEADLINE_FINDINGS:] = [f"and {omitted_count} more"]
    title = (
        "Evidence of progression" if kind is ThresholdKind.PROGRESSION else f"{kind.capitalize()} threshold"
    )
    return kind, f"{title}: {'; '.join(texts)}."
