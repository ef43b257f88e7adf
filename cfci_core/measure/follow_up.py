"""Assembly of a follow-up from one patient's results: tracking, baseline, targets and thresholds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import as_matrix
from cfci_core.cases.result import Result
from cfci_core.discovery.subjects import infer_subject_and_visit
from cfci_core.geometry import Point, merge_boxes
from cfci_core.labels import SCORED_REGIONS, Region, contains_subregions
from cfci_core.measure.assessment import (
    ASSESSED_REGIONS,
    LesionHistory,
    LesionState,
    Observation,
    ThresholdKind,
    assess_visit,
    compute_percent_change,
    find_nadir_index,
    summarise_findings,
)
from cfci_core.measure.candidates import compute_candidates_ml
from cfci_core.measure.comparison import deduplicate_names
from cfci_core.measure.follow_up_record import FollowUp, TimePoint
from cfci_core.measure.lesions import compute_sum_of_products, lesions
from cfci_core.measure.rescan_noise import compute_noise_ml
from cfci_core.measure.statistics import compute_cavity_ml, statistics
from cfci_core.measure.surgery import (
    MIN_ENHANCING_TUMOUR_ML,
    Surgery,
    detect_surgery,
    measure_resection,
    select_default_baseline,
)
from cfci_core.measure.targets import TracedTargets, is_rim, measure_targets, select_targets
from cfci_core.measure.tracking import LocatedLesion, TrackedVisit, trace_component, track_lesions


@dataclass(frozen=True, eq=False)
class Visit:
    """One visit's result, with its registration to the first visit."""

    name: str
    result: Result
    to_first_visit: NDArray
    """4×4 matrix from this visit's world space to the first visit's, in mm."""
    day: int | None = None
    """Days since the first visit, or None unless all visits are dated."""


@dataclass(frozen=True)
class FollowUpChoices:
    """What the user specified. Each None selects the default."""

    baseline_index: int | None = None
    targets: tuple[str | Point, ...] | None = None
    """Lesions of the baseline, by name or by a point in the first visit's world space."""
    after_surgery_index: int | None = None
    """The first visit after surgery."""
    no_surgery: bool = False
    """Assume that there was no surgery, whatever the labels and names suggest."""


def crop_result(result: Result) -> Result:
    """Return the part of `result` that a follow-up needs: the labels' bounding box, without probabilities.

    Its pending candidates become a warning, since one of them may be a new lesion.
    """
    box, warnings = merge_boxes([result.box]), result.origin.warnings
    if result.candidates:
        warnings += (
            f"Candidates awaiting review: {len(result.candidates)}, "
            f"with {compute_candidates_ml(result):.1f} mL in all. They count only once accepted.",
        )
    return replace(
        result.with_provenance(candidates=(), warnings=warnings),
        labels=result.labels[box].copy(),
        grid=result.grid.crop(box),
        probabilities=None,
        original_labels=None,
        was_edited_before_loading=result.is_edited,
    )


def list_visit_names(sources: Sequence[CaseFiles]) -> list[str]:
    """Return a unique name for each of `sources`: its visit name if all have distinct ones, else its own."""
    names = [infer_subject_and_visit(source)[1] for source in sources]
    if all(names) and len(set(names)) == len(names):
        return names
    return deduplicate_names([source.name for source in sources])


def build_visits(
    sources: Sequence[CaseFiles], results: Sequence[Result], transforms: Sequence[NDArray]
) -> list[Visit]:
    """Return a `Visit` for each source, with the days since the first one if all have ascending dates.

    Args:
        sources: The cases in chronological order.
        results: The result of each case.
        transforms: For each case, the 4×4 matrix to the first visit's world space.
    """
    dates = [source.date for source in sources if source.date]
    is_dated = len(dates) == len(sources) and dates == sorted(dates)
    days = [(date - dates[0]).days for date in dates] if is_dated else [None] * len(sources)
    return list(map(Visit, list_visit_names(sources), results, transforms, days))


def _observe_volumes(visit: Visit) -> Observation:
    """Return the volumes of `visit`, without lesions and targets."""
    region_statistics = statistics(visit.result)
    return Observation(
        visit.name,
        {region: region_statistics[region].volume_ml for region in SCORED_REGIONS},
        cavity_ml=compute_cavity_ml(visit.result),
        input_kind=visit.result.origin.input_kind,
    )


def _build_history(
    lesion: LocatedLesion, earlier_visits: dict[str, TrackedVisit], targets: TracedTargets
) -> LesionHistory:
    """Return `lesion` with the disease at its site in `earlier_visits`, which are in chronological order."""
    component, record = lesion.component, lesion.record
    earlier_states = {
        name: LesionState(
            sum(match.volume_ml for match in matches),
            any(
                other.record.measurable
                for other in earlier_visits[name].lesions
                if other.component in matches
            )
            or (
                component.region is Region.WT
                and any(match.measure_diameters().measurable for match in matches)
            ),
        )
        for name, matches in zip(
            reversed(earlier_visits),
            trace_component(component, reversed(earlier_visits.values())),
            strict=True,
        )
        if matches is not None
    }
    state = LesionState(component.volume_ml, record.measurable)
    return LesionHistory(
        record.name, component.region, state, earlier_states, record.new, component in targets.components
    )


def _is_enhancing(
    observations: Sequence[Observation], tracked_visits: Sequence[TrackedVisit], surgery: Surgery | None
) -> bool:
    """Return whether the tumour enhances at any of the visits, apart from a thin rim just after surgery."""
    rim_index = surgery.index if surgery and surgery.index else None
    return any(
        any(lesion.record.enhancing and lesion.record.measurable for lesion in tracked_visit.lesions)
        or (index != rim_index and (observation.volume_ml[Region.ET] or 0) >= MIN_ENHANCING_TUMOUR_ML)
        for index, (observation, tracked_visit) in enumerate(zip(observations, tracked_visits, strict=True))
    )


def _compute_volume_changes(course: Sequence[Observation], prefix: str) -> dict[str, Any]:
    """Return `TimePoint` fields for the last visit of `course`, against its first visit and its nadir.

    Args:
        course: The visits to consider. If it is empty, every value is None.
        prefix: The start of each field's name.
    """
    fields: dict[str, dict[Region, object]] = defaultdict(dict)
    for region in SCORED_REGIONS:
        series = [visit.volume_ml[region] for visit in course] or [None]
        for key, reference_index in ((prefix, 0), (f"{prefix}nadir_", find_nadir_index(series))):
            before, after = series[reference_index], series[-1]
            change = noise = is_beyond_noise = None
            if before is not None and after is not None:
                input_kinds = course[reference_index].input_kind, course[-1].input_kind
                change, noise = (
                    round(after - before, 4),
                    round(compute_noise_ml(region, before, after, input_kinds), 2),
                )
                is_beyond_noise = abs(change) > noise
            fields[f"{key}change_ml"][region], fields[f"{key}noise_ml"][region] = change, noise
            fields[f"{key}change_percent"][region] = compute_percent_change(after, before)
            fields[f"{key}beyond_noise"][region] = is_beyond_noise
    return fields


def _compute_product_changes(products: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Return the percent change of the last of `products` against the first one, and against the nadir."""
    current, nadir = products[-1], products[find_nadir_index(products)]
    return compute_percent_change(current, products[0]), compute_percent_change(current, nadir)


def _compute_target_fields(course: Sequence[Observation]) -> dict[str, Any]:
    """Return the `TimePoint` fields of the targets' products; `course` starts with the baseline."""
    fields: dict[str, dict[Region, object]] = defaultdict(dict)
    for region in ASSESSED_REGIONS:
        products = [visit.target_products_mm2.get(region) for visit in course] or [None]
        change, nadir_change = _compute_product_changes(products)
        fields["target_products_mm2"][region] = products[-1]
        fields["target_products_change_percent"][region] = change
        fields["target_products_nadir_change_percent"][region] = nadir_change
    return fields


def _sum_all_products(result: Result, targets: TracedTargets, region: Region) -> float | None:
    """Return the sum of products, in mm², over the measurable lesions and the smaller targets of `region`.

    It is None if the labels do not define `region`, or if a target is a rim, which has no RANO diameters.
    """
    small_targets = [
        target
        for target in targets.components
        if target.region is region and not target.measure_diameters().measurable
    ]
    total = sum(target.measure_diameters().product_mm2 for target in small_targets)
    if region is Region.WT:
        pairs = [lesion.flair_diameters for lesion in lesions(result)]
        return round(total + sum(pair.product_mm2 for pair in pairs if pair and pair.measurable), 1)
    if not contains_subregions(result.regions) or any(map(is_rim, small_targets)):
        return None
    return round(total + compute_sum_of_products(lesions(result)), 1)


def _list_comparability_warnings(result: Result, baseline: Result) -> Iterator[str]:
    """Yield a warning for each difference in method between `result` and `baseline`."""
    provenance, baseline_provenance = result.origin, baseline.origin
    if provenance.inputs.keys() != baseline_provenance.inputs.keys():
        yield "Its set of scans differs from the baseline's, which shifts volumes by more than rescan noise."
    if result.is_edited != baseline.is_edited:
        yield "Only one of this visit and the baseline was corrected manually."
    elif not result.is_edited and provenance.model.sha256 != baseline_provenance.model.sha256:
        yield "It was segmented by a different model than the baseline."


def _assess_time_point(
    observations: Sequence[Observation],
    baseline_index: int,
    surgery: Surgery | None,
    *,
    is_enhancing: bool,
    is_default_baseline: bool,
) -> dict[str, Any]:
    """Return the `TimePoint` fields of the thresholds that the last of `observations` reaches.

    Up to a default baseline, progression is still tested against the first visit, so that a mislabelled
    cavity cannot hide it. At the baseline itself only ET is tested, because surgery causes edema.
    """
    index = len(observations) - 1
    if index > baseline_index:
        surgery_index = (
            surgery.index - baseline_index if surgery and baseline_index < surgery.index <= index else 0
        )
        findings = assess_visit(
            observations[baseline_index:], is_enhancing=is_enhancing, surgery_index=surgery_index
        )
        kind, headline = summarise_findings(findings, spans_surgery=surgery_index > 0)
        if observations[-1].volume_ml[Region.ET] is None:
            headline += " ET was not measured."
    else:
        findings = (
            assess_visit(observations, is_enhancing=is_enhancing) if index and is_default_baseline else []
        )
        findings = [
            finding
            for finding in findings
            if finding.kind is ThresholdKind.PROGRESSION
            and (index < baseline_index or finding.region is Region.ET)
        ]
        kind, summary = summarise_findings(findings) if findings else (None, "")
        headline = f"{'Baseline' if index == baseline_index else 'Before the baseline'}. {summary}".rstrip()
    return {
        "thresholds_reached": tuple(finding.text for finding in findings),
        "headline": headline,
        "headline_kind": kind,
    }


def compute_follow_up(
    subject: str, visits: Sequence[Visit], choices: FollowUpChoices | None = None
) -> FollowUp:
    """Track the lesions, select the baseline and the targets, and test RANO's thresholds at each visit.

    Args:
        subject: The subject's name.
        visits: In chronological order, with unique names.
        choices: The user's baseline, targets and surgery. None selects the defaults.

    Raises:
        CfciError: A requested target is not a lesion of the baseline, or there are too many.
    """
    choices, observations = choices or FollowUpChoices(), [_observe_volumes(visit) for visit in visits]
    tracked_visits = track_lesions(
        [visit.result for visit in visits], [visit.to_first_visit for visit in visits]
    )
    if choices.after_surgery_index is not None:
        surgery: Surgery | None = Surgery(choices.after_surgery_index, "specified by the user")
    else:
        surgery = None if choices.no_surgery else detect_surgery(observations)
    baseline_index, baseline_reason = (
        select_default_baseline(observations, surgery)
        if choices.baseline_index is None
        else (choices.baseline_index, "chosen by the user")
    )
    is_enhancing = _is_enhancing(
        observations[: baseline_index + 1], tracked_visits[: baseline_index + 1], surgery
    )
    targets = select_targets(tracked_visits[baseline_index], choices.targets, is_enhancing=is_enhancing)
    traced_targets = [TracedTargets()] * baseline_index + measure_targets(
        targets, tracked_visits[baseline_index:]
    )
    products_region = Region.ET if _is_enhancing(observations, tracked_visits, None) else Region.WT

    earlier_visits: dict[str, TrackedVisit] = {}
    products, time_points = [], []
    for index, (visit, tracked_visit, traced) in enumerate(
        zip(visits, tracked_visits, traced_targets, strict=True)
    ):
        observations[index] = replace(
            observations[index],
            target_products_mm2={region: traced.sum_products(region) for region in ASSESSED_REGIONS},
            lesions=[_build_history(lesion, earlier_visits, traced) for lesion in tracked_visit.lesions],
        )
        earlier_visits[visit.name] = tracked_visit
        products.append(_sum_all_products(visit.result, traced, products_region))
        products_change, products_nadir_change = _compute_product_changes(products)
        course = observations[baseline_index : index + 1]
        records = tuple(
            lesion.record.model_copy(
                update={"target": not {lesion.component, lesion.wt_component}.isdisjoint(traced.components)}
            )
            for lesion in tracked_visit.lesions
        )
        time_points.append(
            TimePoint(
                visit=visit.name,
                case=visit.result.case_name,
                day=visit.day,
                edited=visit.result.is_edited,
                to_baseline=as_matrix(visit.to_first_visit),
                volume_ml=dict(observations[index].volume_ml),
                cavity_ml=observations[index].cavity_ml,
                sum_of_products_mm2=products[-1],
                products_change_percent=products_change,
                products_nadir_change_percent=products_nadir_change,
                new_lesions=sum(record.new for record in records),
                new_measurable_lesions=sum(record.new and record.measurable for record in records),
                lesions=records,
                targets=traced.measurements,
                warnings=(
                    *visit.result.origin.warnings,
                    *_list_comparability_warnings(visit.result, visits[baseline_index].result),
                ),
                **_compute_volume_changes(observations[: index + 1], ""),
                **_compute_volume_changes(course, "baseline_"),
                **_compute_target_fields(course),
                **_assess_time_point(
                    observations[: index + 1],
                    baseline_index,
                    surgery,
                    is_enhancing=is_enhancing,
                    is_default_baseline=choices.baseline_index is None,
                ),
            )
        )
    resection = None
    if surgery and surgery.index:
        before, after = visits[surgery.index - 1], visits[surgery.index]
        interval_days = None if before.day is None or after.day is None else after.day - before.day
        resection = measure_resection(
            observations[surgery.index - 1], observations[surgery.index], surgery.evidence, interval_days
        )
    return FollowUp(
        subject=subject,
        products_of="ET" if products_region is Region.ET else "FLAIR",
        baseline_index=baseline_index,
        baseline_reason=baseline_reason,
        resection=resection,
        time_points=tuple(time_points),
    )
