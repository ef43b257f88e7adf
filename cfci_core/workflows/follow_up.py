"""Longitudinal analysis: measurement of the change between a patient's visits."""

__lazy_modules__ = ["cfci_core.export.follow_up_files"]

from collections.abc import Sequence
from pathlib import Path

from cfci_core.cases.case import Case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cases.result import Result
from cfci_core.cases.subject import Subject
from cfci_core.discovery.subjects import infer_subject_name
from cfci_core.errors import CfciError
from cfci_core.export.follow_up_files import write_follow_up
from cfci_core.export.follow_up_tables import get_follow_up_paths
from cfci_core.inference.segmenter import Segmenter
from cfci_core.io import files
from cfci_core.measure.follow_up import FollowUpChoices, build_visits, compute_follow_up, list_visit_names
from cfci_core.measure.follow_up_record import FollowUp
from cfci_core.workflows.batch import BatchRunner
from cfci_core.workflows.visit_results import load_subject_visits, resolve_visit_results

NO_SURGERY = "none"
VisitKey = int | str | Path
"""A visit's index, visit name, case name or directory."""


def _find_visit_index(sources: Sequence[CaseFiles], key: VisitKey, role: str) -> int:
    """Return the index of the one visit that `key` denotes. `role` names its purpose in the error.

    Raises:
        CfciError: `key` matches no visit, or several.
    """
    names = list_visit_names(sources)
    if isinstance(key, int):
        matches = [key % len(sources)] if -len(sources) <= key < len(sources) else []
    else:
        matches = [index for index, name in enumerate(names) if name == str(key)] or [
            index
            for index, source in enumerate(sources)
            if str(key) in (source.name, source.base_name)
            or Path(key).resolve() == source.directory.resolve()
        ]
    if len(matches) != 1:
        raise CfciError(f"The {role} must be one of the visits {', '.join(names)}, but got {key}.")
    return matches[0]


def resolve_choices(
    sources: Sequence[CaseFiles],
    baseline: VisitKey | None,
    targets: Sequence[str | int] | None,
    after_surgery: VisitKey | None,
) -> FollowUpChoices:
    """Convert the parameters of `follow_up` to `FollowUpChoices` for the visits in `sources`.

    Raises:
        CfciError: `baseline` or `after_surgery` is not one of the visits.
    """
    return FollowUpChoices(
        baseline_index=None if baseline is None else _find_visit_index(sources, baseline, "baseline"),
        targets=None
        if targets is None
        else tuple(map(str, [targets] if isinstance(targets, str) else targets)),
        after_surgery_index=None
        if after_surgery is None or after_surgery == NO_SURGERY
        else _find_visit_index(sources, after_surgery, "first visit after surgery"),
        no_surgery=after_surgery == NO_SURGERY,
    )


def follow_up(
    cases: Sequence[Case],
    results: Sequence[Result | None] | None = None,
    *,
    segmenter: Segmenter | None = None,
    options: Options | None = None,
    keep_order: bool = False,
    baseline: VisitKey | None = None,
    targets: Sequence[str | int] | None = None,
    after_surgery: VisitKey | None = None,
) -> FollowUp:
    """Register a patient's visits to the first, and measure the changes between them.

    Args:
        cases: The visits in chronological order.
        results: One entry per case, such as a corrected result. A case whose entry is None is segmented.
        segmenter: The model to segment with. None selects the default model.
        options: Segmentation options. None selects the defaults.
        keep_order: Whether the order of `cases` takes precedence over their dates and names.
        baseline: The index, name or directory of the visit that responses are tested against. None selects
            the first visit after surgery if another follows it, else the first visit.
        targets: The names of up to three lesions of the baseline. None selects the largest measurable ones.
        after_surgery: The first visit after surgery, or "none". None infers it from cavities and names.

    Returns:
        The measurements, with one entry of `time_points` per visit.

    Raises:
        CfciError: Dates or names contradict the order of `cases`, the visits show different heads, one cannot
            be segmented, `results` does not match `cases`, or a chosen visit or target does not
            exist.

    Example:
        >>> follow_up([open_case("before"), open_case("after")]).time_points[1].change_percent["WT"]
    """
    sources = [case.files for case in cases]
    choices = resolve_choices(sources, baseline, targets, after_surgery)
    visit_results, transforms = resolve_visit_results(
        cases, results, segmenter, options or Options(), keep_order=keep_order
    )
    visits = build_visits(sources, visit_results, transforms)
    return compute_follow_up(infer_subject_name(sources), visits, choices)


def run_subject_follow_up(
    batch: BatchRunner, subject: Subject, choices: FollowUpChoices | None = None
) -> tuple[FollowUp, list[Path]]:
    """Measure one subject's follow-up, and write it to the results directory of `batch`.

    Reviewed and matching stored results are reused. The other visits are segmented and stored.

    Args:
        batch: Supplies the model, the options and the results directory.
        subject: A patient with two or more visits.
        choices: The baseline, targets and surgery. None selects the defaults.

    Returns:
        The measurements, and the directories to which superseded files were moved.

    Raises:
        CfciError: A visit cannot be read, registered or segmented, or an output conflicts with an existing
            file.
    """
    results_directory = batch.results_directory
    files.check_inputs_not_overwritten(
        get_follow_up_paths(results_directory.path, subject.name),
        [path for source in subject.visits for path in source.paths],
    )
    sources, results, transforms, superseded_directories = load_subject_visits(
        batch,
        subject,
        background_task=lambda: write_follow_up,  # resolves the lazy import of matplotlib
    )
    visits = build_visits(sources, results, transforms)
    measurements = compute_follow_up(subject.name, visits, choices)
    backup_directory = write_follow_up(measurements, results_directory.path, sources, visits)
    return measurements, list(dict.fromkeys(filter(None, [*superseded_directories, backup_directory])))
