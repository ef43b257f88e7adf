"""Registration of a patient's visits, and the reuse or computation of each visit's result."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.case import Case, read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cases.result import Result
from cfci_core.cases.subject import Subject
from cfci_core.errors import CfciError
from cfci_core.export.record import Status
from cfci_core.export.result_lookup import find_result_name, find_unused_name
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.inference.segmenter import Segmenter
from cfci_core.io import files
from cfci_core.measure.follow_up import crop_result
from cfci_core.preprocess.prepare import PreparedCase, ProgressCallback, ignore_progress, prepare
from cfci_core.preprocess.visits import VisitAnatomy, register_and_verify_visit, register_visit
from cfci_core.workflows.batch import BatchRunner
from cfci_core.workflows.series_selection import resolve_series
from cfci_core.workflows.thread_pool import create_case_pool
from cfci_core.workflows.visit_order import create_unknown_order_error, verify_given_order

_BATCH_SIZE = 2
VisitInput = tuple[Case, Result | None, Options]
"""A visit's scans, its existing result or None, and its options."""


def _build_preparation_options(result: Result | None, options: Options) -> Options:
    """Return `options`, relaxed if `result` exists, because the scans are then only registered."""
    if result is None:
        return options
    return replace(options, allow_missing=True, insist=True, transforms=result.origin.transforms)


def _build_visit_options(visit_index: int, options: Options) -> Options:
    """Return `options` with `post_treatment` defaulting to True for every visit after the first."""
    return (
        replace(options, post_treatment=True) if visit_index and options.post_treatment is None else options
    )


@dataclass(frozen=True, eq=False)
class _PreparedVisit:
    """A visit's prepared scans, with its existing result, if any, and its options."""

    prepared: PreparedCase
    result: Result | None
    options: Options

    @classmethod
    def from_input(cls, visit_input: VisitInput) -> "_PreparedVisit":
        case, result, options = visit_input
        try:
            return cls(prepare(case, _build_preparation_options(result, options)), result, options)
        except CfciError as error:
            raise error.with_context(case.name) from error


def register_and_segment_visits(
    load_visit: Callable[[int], VisitInput],
    visit_count: int,
    get_segmenter: Callable[[], Segmenter],
    progress: ProgressCallback = ignore_progress,
    background_task: Callable[[], object] = lambda: None,
    store_result: Callable[[Result], Result] = crop_result,
) -> tuple[list[Result], list[NDArray]]:
    """Register a patient's visits to the first, and segment those that have no result.

    Visits that show a different head are rejected before any visit is segmented. Only `_BATCH_SIZE` visits'
    scans are in memory at a time, so a visit outside the last batch is loaded again to be segmented.

    Args:
        load_visit: Returns the visit at an index, in chronological order.
        visit_count: The number of visits.
        get_segmenter: Returns the model. It is called only if a visit needs segmenting.
        progress: Called at the start of every stage.
        background_task: Runs on the core that is idle during registration.
        store_result: Receives each new result on a pool thread, and returns the part of it to keep.

    Returns:
        Per visit: the result (an existing one after `crop_result`), and the 4×4 transform to the first
        visit's world coordinates.

    Raises:
        CfciError: There are fewer than two visits, one cannot be prepared or segmented, or one without
            `insist` shows a different head.
    """
    if visit_count < 2:
        raise CfciError(f"A follow-up needs two or more visits, but got {visit_count}.")
    visits: dict[int, _PreparedVisit] = {}
    results: dict[int, Result] = {}
    transforms, first_anatomy = [np.eye(4)], None

    def prepare_batch(indices: Sequence[int]) -> None:
        visits.clear()
        with create_case_pool(len(indices)) as pool:
            visits.update(
                zip(indices, pool.map(_PreparedVisit.from_input, map(load_visit, indices)), strict=True)
            )

    def register(reference: VisitAnatomy, index: int) -> NDArray:
        register_pair = register_visit if visits[index].options.insist else register_and_verify_visit
        return register_pair(reference, VisitAnatomy.from_prepared(visits[index].prepared))

    def segment(segmenter: Segmenter, index: int) -> Result:
        options = _build_visit_options(index, visits[index].options)
        return store_result(segmenter.segment(visits[index].prepared, options))

    for indices in batched(range(visit_count), _BATCH_SIZE):
        progress(
            f"Registering visit {indices[-1] + 1} of {visit_count}", 0.05 + 0.35 * indices[0] / visit_count
        )
        prepare_batch(indices)
        results |= {index: crop_result(visit.result) for index, visit in visits.items() if visit.result}
        first_anatomy = first_anatomy or VisitAnatomy.from_prepared(visits[0].prepared)
        with create_case_pool(len(indices)) as pool:
            pending_transforms = pool.map(
                partial(register, first_anatomy), [index for index in indices if index]
            )
            pool.submit(background_task)
            transforms += pending_transforms
    for batch_indices in reversed(list(batched(range(visit_count), _BATCH_SIZE))):
        if missing_indices := [index for index in batch_indices if index not in results]:
            progress(
                f"Segmenting visit {len(results) + 1} of {visit_count}",
                0.4 + 0.6 * len(results) / visit_count,
            )
            if missing_indices[0] not in visits:
                prepare_batch(missing_indices)
            with create_case_pool(len(missing_indices)) as pool:
                new_results = pool.map(partial(segment, get_segmenter()), missing_indices)
                results.update(zip(missing_indices, new_results, strict=True))
    return [results[index] for index in range(visit_count)], transforms


def resolve_visit_results(
    cases: Sequence[Case],
    results: Sequence[Result | None] | None,
    segmenter: Segmenter | None,
    options: Options,
    *,
    keep_order: bool = False,
) -> tuple[list[Result], list[NDArray]]:
    """Return each visit's result and its 4×4 transform to the first visit, for the Python API.

    See `follow_up` for the parameters and errors.
    """
    existing_results = [None] * len(cases) if results is None else results
    if len(existing_results) != len(cases) or any(
        result and result.origin.inputs != case.digests
        for result, case in zip(existing_results, cases, strict=True)
    ):
        raise CfciError(
            "`results` must have one entry per case, in the order of `cases`: "
            "None, or a result computed from that case's scans."
        )
    sources = verify_given_order([case.files for case in cases], keep_order=keep_order)
    visits = [
        (replace(case, files=source), result, options)
        for case, source, result in zip(cases, sources, existing_results, strict=True)
    ]
    return register_and_segment_visits(
        visits.__getitem__, len(visits), cache(lambda: segmenter or Segmenter())
    )


def _read_visit(results_directory: ResultsDirectory, source: CaseFiles, other_names: Collection[str]) -> Case:
    """Read a visit, and name it after its stored result if it has one under none of `other_names`."""
    case = read_case(resolve_series(source))
    name = find_result_name(results_directory, case, other_names) or find_unused_name(results_directory, case)
    files.check_inputs_not_overwritten(results_directory.list_case_paths(name), source.paths)
    return replace(case, files=case.files.with_name(name))


def _is_newly_post_treatment(batch: BatchRunner, source: CaseFiles, result: Result) -> bool:
    """Return whether `result` was segmented as untreated, and `batch` takes `source` for post-treatment."""
    stored_settings, flag = result.origin.settings, batch.options.post_treatment
    is_post_treatment = source.possibly_treated if flag is None else flag
    return is_post_treatment and stored_settings is not None and not stored_settings.post_treatment


def _find_reusable_result(batch: BatchRunner, case: Case) -> Result | None:
    """Return the stored result of `case` if it was reviewed or `batch` would reproduce it, else None."""
    result = batch.results_directory.read_result(case)
    if result and batch.results_directory.read_status(case.name) is not Status.AUTOMATIC:
        return result
    stored_settings = result.origin.settings if result else None
    comparable_options = replace(
        batch.options, post_treatment=stored_settings.post_treatment if stored_settings else None
    )
    is_matching = replace(batch, options=comparable_options).find_matching_record(case)
    if not (result and is_matching and stored_settings):
        return None
    labels_are_outdated = result.origin.model.has_cavity_output and _is_newly_post_treatment(
        batch, case.files, result
    )
    return None if labels_are_outdated else result


def _update_post_treatment(batch: BatchRunner, source: CaseFiles, result: Result) -> None:
    """Rewrite a reused automatic result without its expected Dice if it is now known to be post-treatment.

    Call it only once the visits are verified to show one head, since their order means nothing otherwise.
    """
    current_settings = batch.options.resolve_defaults(
        batch.segmenter.description.protocol, possibly_treated=source.possibly_treated
    )
    if (
        _is_newly_post_treatment(batch, source, result)
        and batch.results_directory.read_status(source.name) is Status.AUTOMATIC
        and (full_result := batch.results_directory.read_result(read_case(source)))
    ):
        batch.results_directory.write(
            full_result.with_provenance(settings=current_settings), batch.convention
        )


def load_subject_visits(
    batch: BatchRunner, subject: Subject, background_task: Callable[[], object] = lambda: None
) -> tuple[list[CaseFiles], list[Result], list[NDArray], list[Path]]:
    """Read and register a subject's visits, reusing stored results and storing new ones.

    Args:
        batch: Supplies the model, the options and the results directory.
        subject: A patient with two or more visits.
        background_task: Runs on the core that is idle during registration.

    Returns:
        Each visit's selected scans, cropped result and transform to the first visit, and the directories to
        which superseded files were moved.

    Raises:
        CfciError: A visit cannot be read, registered or segmented, or an output conflicts with an existing
            file.
    """
    if not subject.is_order_known:
        raise create_unknown_order_error(subject.visits)
    results_directory, sources, backup_directories = batch.results_directory, list(subject.visits), []

    def load_visit(index: int) -> VisitInput:
        other_names = [source.name for source in sources[:index] + sources[index + 1 :]]
        case = _read_visit(results_directory, sources[index], other_names)
        sources[index] = case.files
        return case, _find_reusable_result(batch, case), batch.options

    def store_result(result: Result) -> Result:
        backup_directories.append(results_directory.write(result, batch.convention).backup_directory)
        return crop_result(result)

    results, transforms = register_and_segment_visits(
        load_visit,
        len(sources),
        lambda: batch.segmenter,
        background_task=background_task,
        store_result=store_result,
    )
    for source, result in zip(sources, results, strict=True):
        _update_post_treatment(batch, source, result)
    return sources, results, transforms, list(filter(None, backup_directories))
