"""The Segment all queue, which segments a cohort at lower priority than jobs on the current case."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from cfci_app.controllers import persistence
from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.case_table import compute_whole_tumour_dice
from cfci_app.controllers.cohort import CohortController
from cfci_app.controllers.persistence import restore_case
from cfci_app.controllers.results import ResultsController
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.case_session import CaseSession
from cfci_app.model.cohort import CohortRow, ResultSummary
from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Subscription
from cfci_app.storage.case_index import read_summary, write_index_record, write_summary
from cfci_app.storage.case_store import Snapshot
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.options import Options
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.export.record import Status
from cfci_core.measure.statistics import statistics
from cfci_core.modality import Modality, has_sufficient_modalities


def _ignores_manual_preparation(options: Options, session: CaseSession) -> bool:
    """Return whether `options` omit the user's mask, alignment or post-treatment flag for a new result."""
    has_manual_preparation = bool(session.user_brain_mask or session.review.transforms)
    is_post_treatment = session.possibly_treated if options.post_treatment is None else options.post_treatment
    return session.primary is None and (
        is_post_treatment != session.is_post_treatment
        or (has_manual_preparation and not (options.brain_mask or options.transforms))
    )


class QueueController(Controller):
    """Controller that segments a cohort's unsegmented cases in the background."""

    def __init__(self, services: Services, results: ResultsController, cohort: CohortController) -> None:
        super().__init__(services)
        self.results, self.cohort_controller, self.cohort = results, cohort, self.workspace.cohort
        self.worker.changed.connect(self._update_queued_count)
        self._cohort_subscription = Subscription(lambda: self.cohort.get_signals("rows"), self.stop)

    def _update_queued_count(self) -> None:
        self.cohort.queued_count = len(self.worker.list_jobs(self))

    def stop(self) -> None:
        """Cancel all queued cases."""
        self.worker.cancel(self)

    def segment_all(self, *, allow_missing: bool = False) -> None:
        """Queue every case that has no result and is not already queued.

        Args:
            allow_missing: Whether to include cases with missing scans, if the remaining scans suffice. If
                False, the banner offers to include them.
        """
        queued_sources = [
            job.request.source
            for job in self.worker.list_jobs(self)
            if isinstance(job.request, messages.CaseRequest | messages.ResolveSeries)
        ]
        jobs, incomplete_count = [], 0
        for row in self.cohort.rows:
            if row.status in (Status.UNSEGMENTED, Status.FAILED) and not any(
                row.source is queued_source for queued_source in queued_sources
            ):
                if job := self._create_job(row, allow_missing=allow_missing):
                    jobs.append(job)
                else:
                    incomplete_count += 1
        self.worker.submit(*jobs)
        self.notifications.dismiss_error()
        if incomplete_count:
            self._report_missing_scans(f"{incomplete_count} of the cases")

    def _create_job(self, row: CohortRow, *, allow_missing: bool) -> Job | None:
        """Create the next job for `row`, or None if it lacks scans and `allow_missing` would be required."""
        source, settings = row.source, self.workspace.segmentation
        on_error = partial(self._on_error, row, source)
        if source.needs_classification:

            def on_resolved(resolved_source: CaseFiles) -> None:
                row.source = resolved_source if row.source is source else row.source
                if job := self._create_job(row, allow_missing=allow_missing):
                    self.worker.submit(job)
                else:
                    self._report_missing_scans(row.source.name)

            return Job(messages.ResolveSeries(source), self, on_resolved, on_error, background=True)
        is_segmentable_subset = bool(source.missing_modalities) and has_sufficient_modalities(
            set(Modality) - set(source.missing_modalities)
        )
        if is_segmentable_subset and not allow_missing:
            return None
        options = replace(settings.options, allow_missing=is_segmentable_subset)
        return self._create_segmentation_job(
            row, messages.SegmentAndLocate(source, settings.model, settings.device, options)
        )

    def _create_segmentation_job(self, row: CohortRow, request: messages.Segment) -> Job:
        on_success, on_error = (
            partial(self._on_segmented, row, request),
            partial(self._on_error, row, request.source),
        )
        return Job(request, self, on_success, on_error, background=True)

    def _resubmit_with_manual_preparation(
        self, row: CohortRow, request: messages.Segment, session: CaseSession
    ) -> None:
        """Resubmit `request` with the user's brain mask and alignment, which only `session` records."""
        self.worker.submit(
            self._create_segmentation_job(
                row, replace(request, options=session.apply_preprocessing_overrides(request.options))
            )
        )

    def _report_missing_scans(self, case_description: str) -> None:
        """Report that cases were not queued because of missing scans, and offer to queue them anyway."""
        action = "Segment them with the scans that there are", partial(self.segment_all, allow_missing=True)
        self.notifications.show_error(f"Not queued, because scans are missing: {case_description}.", action)

    def _add_if_open(self, row: CohortRow, request: messages.Segment, result: Result) -> bool:
        """Pass `result` to the current case if it has the same scans, and return whether it does."""
        case_state = self.workspace.current
        if not (
            case_state
            and case_state.case.files is request.source
            and case_state.case.digests == result.origin.inputs
        ):
            return False
        if _ignores_manual_preparation(request.options, case_state.session):
            self._resubmit_with_manual_preparation(row, request, case_state.session)
        elif case_state.session.primary is None:  # Otherwise the user created a result in the meantime.
            self.results.add_result(case_state, result.origin.model.name, result, make_primary=True)
        return True

    def _on_segmented(
        self, row: CohortRow, request: messages.Segment, response: messages.SegmentResponse
    ) -> None:
        self.store_result(row, request, response.result)

    def store_result(self, row: CohortRow, request: messages.Segment, result: Result) -> None:
        """Store `result` as a case's primary result, unless the case has acquired one in the meantime.

        If `request` omitted the user's brain mask or alignment, the case is queued again with them instead.

        Args:
            row: The case's table row, whose status and summary are updated.
            request: The request that produced `result`.
            result: The segmentation to add to the open or saved session.
        """
        work_root, source = self.work_root, request.source
        if self._add_if_open(row, request, result) or work_root is None:
            return

        def save_result() -> CaseSession:
            restored = restore_case(source, work_root, None)
            session = restored.session
            if restored.store is None or restored.case.digests != result.origin.inputs:
                raise CfciError("The scans changed on disk while they were segmented.")
            if _ignores_manual_preparation(request.options, session):
                return session
            if session.primary is None:
                item = ResultItem(result.origin.model.name, session.apply_post_treatment_flag(result))
                session.result_items, session.review = (
                    (*session.result_items, item),
                    session.copy_review(primary=item.id, discarded=False),
                )
            persistence.save_session(
                work_root, source, restored.store, Snapshot.from_session(session), session.status
            )
            if session.primary and (primary_result := session.primary.result):
                dice_score = None
                with suppress(CfciError):  # Reference errors are reported when the case is opened.
                    dice_score = compute_whole_tumour_dice(
                        primary_result.labels, read_reference(source, restored.case).labels
                    )
                write_summary(
                    work_root,
                    source,
                    source.compute_stamp(),
                    ResultSummary.from_result(primary_result, statistics(primary_result), dice_score),
                )
            return session

        def on_saved(session: CaseSession) -> None:
            if _ignores_manual_preparation(request.options, session):
                self._resubmit_with_manual_preparation(row, request, session)
                return
            case_state = self.workspace.current
            if row.source is source:
                row.status, row.error = session.status, ""
                row.summary = read_summary(work_root, source, source.compute_stamp())
            # Reload the case if it was opened before its result was written.
            if case_state and case_state.case.files is source and not case_state.session.result_items:
                self.cohort_controller.select_row(row)

        self.tasks.run(save_result, on_saved, partial(self._on_error, row, source), in_order=True)

    def _on_error(self, row: CohortRow, source: CaseFiles, error: CfciError) -> None:
        if row.source is source and row.status in (Status.UNSEGMENTED, Status.FAILED):
            row.error, row.status = str(error), Status.FAILED
            if work_root := self.work_root:
                self.tasks.run(
                    lambda: write_index_record(work_root, source, Status.FAILED, str(error)), in_order=True
                )
