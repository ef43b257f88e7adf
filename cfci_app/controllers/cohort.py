"""Opening and navigating a directory of cases, and selecting each case's scans."""

__lazy_modules__ = ["cfci_core.discovery", "cfci_core.synthetic"]

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.batch_lookup import apply_batch_scan_selection, find_nearby_batch
from cfci_app.controllers.case_table import read_case_summary
from cfci_app.controllers.cases import CasesController
from cfci_app.controllers.persistence import read_case_status
from cfci_app.controllers.segmentation import SegmentationController
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.case_state import CaseState
from cfci_app.model.cohort import BatchResults, CohortRow, Subjects
from cfci_app.model.signals import Subscription
from cfci_app.storage import paths
from cfci_app.storage.case_index import restore_scan_selection, write_index_record
from cfci_app.storage.visit_assignments import restore_visit_assignment, write_visit_assignment
from cfci_core.cases.case import SYNTHETIC_MARKER_NAME
from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery import cases_csv, layout
from cfci_core.discovery.subjects import group_by_subject, mark_follow_up_visits
from cfci_core.errors import SwapRemedy
from cfci_core.export.record import Status
from cfci_core.export.result_lookup import adopt_stored_names
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import read_failures
from cfci_core.io.files import sanitize_file_name
from cfci_core.io.images import ImageSource
from cfci_core.labels import Convention
from cfci_core.modality import Modality
from cfci_core.synthetic import write_synthetic_case


def _group_by_subject(rows: Sequence[CohortRow]) -> Subjects:
    """Group `rows` by subject, with each subject's visits in order."""
    row_by_source_id = {id(row.source): row for row in rows}
    subjects = group_by_subject(row.source for row in rows)
    return tuple(tuple(row_by_source_id[id(visit)] for visit in subject.visits) for subject in subjects)


def _ensure_demo_cases() -> Path:
    """Generate the synthetic baseline and follow-up cases if missing, and return their directory."""
    directory = paths.get_demo_directory()
    for name, is_follow_up in (("Synthetic_demo", False), ("Synthetic_demo_FU90d", True)):
        if not (directory / name / SYNTHETIC_MARKER_NAME).exists():
            write_synthetic_case(directory / name, is_follow_up=is_follow_up)
    return directory


CaseOpenedCallback = Callable[[CaseState], object] | None
"""Optional callback that is invoked once a case is displayed."""


class CohortController(Controller):
    """Controller of the open cohort: its rows, the selected case and each case's input files."""

    def __init__(
        self, services: Services, cases: CasesController, segmentation: SegmentationController
    ) -> None:
        super().__init__(services)
        self.cases, self.cohort = cases, self.workspace.cohort
        self._request_token: object = None
        self._status_subscription = Subscription(
            lambda: self.workspace.get_case_signals("review", "result"), self._sync_row_status
        )
        segmentation.swap_requested.connect(self.swap_scans)

    def open_path(
        self, path: Path, batch_directory: Path | None = None, on_opened: CaseOpenedCallback = None
    ) -> None:
        """Discover the cases at `path` on a task thread, and open the first one.

        Args:
            path: One case, or a directory of cases.
            batch_directory: Output directory of `cfci segment`. If None and there are several cases, the most
                recent output in or next to `path` is used, if any.
            on_opened: Called once the first case is displayed.
        """
        self._request_token = token = object()

        def discover_cases() -> tuple[BatchResults | None, tuple[CohortRow, ...], Subjects, list[str]]:
            discovery = layout.search_cases([path])
            batch = (
                BatchResults(ResultsDirectory(batch_directory), is_explicit=True) if batch_directory else None
            )
            batch = batch or (
                find_nearby_batch(path.absolute(), discovery.cases) if len(discovery.cases) > 1 else None
            )
            sources = self.restore_sources(discovery.cases, batch)
            rows = self.build_rows(mark_follow_up_visits(sources), batch)
            return batch, rows, _group_by_subject(rows), discovery.skip_messages

        def on_discovered(
            discovery: tuple[BatchResults | None, tuple[CohortRow, ...], Subjects, list[str]],
        ) -> None:
            cohort, (batch, rows, subjects, skipped_messages) = self.cohort, discovery
            if self._request_token is token:
                for row in rows:
                    row.cohort = cohort
                cohort.batch, cohort.rows, cohort.skip_messages = batch, rows, tuple(skipped_messages)
                cohort.root, cohort.sorted_by, cohort.filter_text = path.absolute(), None, ""
                cohort.subjects = subjects
                self.select_row(subjects[0][0], on_opened)

        self.notifications.show_status("Looking for cases…")
        self.tasks.run(discover_cases, on_discovered)

    def restore_sources(self, sources: Sequence[CaseFiles], batch: BatchResults | None) -> list[CaseFiles]:
        """Return discovered `sources` with their names in `batch`, and with the user's saved choices."""
        if batch:
            sources = adopt_stored_names(batch.results_directory, sources, include_shorter=False)
        restored_sources = (
            restore_visit_assignment(restore_scan_selection(source, self.work_root), self.work_root)
            for source in sources
        )
        return [apply_batch_scan_selection(source, batch) for source in restored_sources]

    def build_rows(self, sources: Sequence[CaseFiles], batch: BatchResults | None) -> tuple[CohortRow, ...]:
        """Build a table row with the status and summary of each of `sources`."""
        failures = read_failures(batch.results_directory.path) if batch else {}

        def build_row(source: CaseFiles) -> CohortRow:
            status, error, result_batch, record = read_case_status(source, self.work_root, batch)
            if status is Status.UNSEGMENTED and source.name in failures:
                return CohortRow(source, Status.FAILED, failures[source.name])
            if status in (Status.UNSEGMENTED, Status.FAILED):
                return CohortRow(source, status, error)
            return CohortRow(
                source, status, error, read_case_summary(source, self.work_root, result_batch, record)
            )

        return tuple(map(build_row, sources))

    def set_visit(self, subject: str, time_point: str) -> None:
        """Assign the selected case to `subject` and `time_point`, regroup the visits and reopen it."""
        selected_row, details = (
            self.cohort.selected_row,
            {"subject": subject.strip(), "time_point": time_point.strip()},
        )
        if selected_row is None:
            return
        assignment = selected_row.source.assigned_visit
        is_same_subject = assignment and assignment.subject_key[0] == details["subject"]
        source = replace(
            selected_row.source, details=details, assigned_visit=assignment if is_same_subject else None
        )
        self.regroup_visits({selected_row: source})
        self._reopen_case(selected_row, selected_row.source)

    def regroup_visits(self, new_sources: Mapping[CohortRow, CaseFiles]) -> None:
        """Give rows their `new_sources`, and regroup and mark all visits. The caller reopens the case."""
        rows, work_root = self.cohort.rows, self.work_root
        sources = mark_follow_up_visits([new_sources.get(row, row.source) for row in rows])
        for row, source in zip(rows, sources, strict=True):
            if work_root and source.assigned_visit != row.source.assigned_visit:
                self.tasks.run(partial(write_visit_assignment, work_root, source), in_order=True)
            if source != row.source:
                row.source = source
        self.cohort.subjects = _group_by_subject(rows)

    def open_demo(self, on_opened: CaseOpenedCallback = None) -> None:
        """Open the synthetic demo cases, generating them if needed, then call `on_opened`."""
        self.notifications.show_status("Generating the synthetic case…")
        self.tasks.run(_ensure_demo_cases, lambda directory: self.open_path(directory, on_opened=on_opened))

    def load_batch(self, directory: Path) -> None:
        """Attach the `cfci segment` output in `directory` to the cohort.

        A batch result is merged into a case's session when that case is opened or exported.
        """
        batch, rows = BatchResults(ResultsDirectory(directory), True, secrets.token_hex(4)), self.cohort.rows

        def read_batch() -> tuple[int, tuple[CohortRow, ...]]:
            sources = adopt_stored_names(
                batch.results_directory, [row.source for row in rows], include_shorter=False
            )
            result_count = sum(
                batch.results_directory.read_status(source.name) is not Status.UNSEGMENTED
                for source in sources
            )
            return result_count, self.build_rows(sources, batch)

        def on_batch_read(loaded: tuple[int, tuple[CohortRow, ...]]) -> None:
            if not loaded[0]:
                self.notifications.show_error(
                    f"{directory} holds no results of cfci segment for these cases."
                )
            elif rows is self.cohort.rows and self.cohort.selected_row:
                for row, updated_row in zip(rows, loaded[1], strict=True):
                    if row.source.name != updated_row.source.name:
                        row.source = row.source.with_name(updated_row.source.name)
                    row.status, row.error, row.summary = (
                        updated_row.status,
                        updated_row.error,
                        updated_row.summary,
                    )
                self.cohort.batch = batch
                self.notifications.show_status(
                    f"Loaded {loaded[0]} results. Where you have worked on a case, yours stays its result."
                )
                self.select_row(self.cohort.selected_row)

        self.tasks.run(read_batch, on_batch_read, in_order=True)

    def select_row(self, row: CohortRow, on_opened: CaseOpenedCallback = None) -> None:
        """Select `row` and open its case, then call `on_opened`.

        If the case's series are unresolved, the worker first classifies them by image content. If that fails,
        the case opens with its current selection.
        """
        self.cohort.selected_row = row
        self.worker.cancel(self)
        if not row.source.needs_classification:
            self.cases.open_case(row.source, self.cohort.batch, on_opened)
            return

        def on_resolved(source: CaseFiles) -> None:
            row.source = source
            self.select_row(row, on_opened)

        self.cases.begin_loading(row.source)
        self.notifications.show_status(f"Choosing the series of {row.source.name} by their images…")
        fallback_source = replace(row.source, needs_classification=False)
        self.worker.submit(
            Job(messages.ResolveSeries(row.source), self, on_resolved, lambda _: on_resolved(fallback_source))
        )

    def step_case(self, offset: int) -> None:
        """Open the case `offset` rows from the selected one in the sorted and filtered table."""
        rows, selected_row = self.cohort.visible_rows, self.cohort.selected_row
        if 0 <= (index := rows.index(selected_row) + offset if selected_row in rows else 0) < len(rows):
            self.select_row(rows[index])

    def _sync_row_status(self) -> None:
        """Copy the current session's status to its table row."""
        case_state = self.workspace.current
        for row in self.cohort.rows:
            if (
                case_state
                and row.source is case_state.case.files
                and (case_state.session.primary or not row.error)
            ):
                row.status, row.error = case_state.session.status, ""

    def _reopen_case(self, row: CohortRow, source: CaseFiles, on_opened: CaseOpenedCallback = None) -> None:
        """Reopen `row` with the input files `source`, and persist that selection.

        A DICOM selection is also written to `cases.csv`, so that batch runs use it too.
        """
        row.source, row.error = source, ""

        def save_selection(case_state: CaseState) -> None:
            if work_root := self.work_root:
                listing_fields = case_state.session.status, "", case_state.session.review.batch_results_seen
                self.tasks.run(partial(write_index_record, work_root, source, *listing_fields), in_order=True)
            if on_opened:
                on_opened(case_state)

        self.select_row(row, save_selection)
        if source.study_code:
            self.tasks.run(
                lambda: cases_csv.write_selections([source], cases_csv.find_table_path(source.directory)),
                in_order=True,
            )

    def assign_scans(self, scan_selection: Mapping[Modality, ImageSource | None]) -> None:
        """Reopen the selected case with other scans.

        Sessions are keyed by their scans. If the change hides an edited or accepted result, the banner says
        so and offers to restore the previous scans or to transfer the labels.

        Args:
            scan_selection: New image source of each modality to change. None unassigns the modality.
        """
        row, previous_state = self.cohort.selected_row, self.workspace.current
        if row is None or previous_state is None:
            return
        was_reviewed = previous_state.case.files is row.source and previous_state.session.is_reviewed
        previous_source, item = row.source, previous_state.session.primary if was_reviewed else None

        def offer_recovery(case_state: CaseState) -> None:
            if item and not case_state.session.is_reviewed:
                actions = [("Go back to those scans", partial(self._reopen_case, row, previous_source))]
                if case_state.case.scans:
                    actions.append(
                        ("Carry the labels over", partial(self.cases.transfer_labels, item, case_state))
                    )
                message = f"Your work on {case_state.case.name} belongs to the earlier scans, and is kept."
                self.notifications.show_error(message, *actions)

        self._reopen_case(row, previous_source.with_selection(scan_selection), offer_recovery)

    def assign_scan(self, modality: Modality, source: ImageSource | None) -> None:
        """Assign `source` to `modality`. If it is assigned to another modality, the two are swapped."""
        if row := self.cohort.selected_row:
            selected_scans = row.source.selected_sources
            swapped = {
                other_modality: selected_scans.get(modality)
                for other_modality, scan in selected_scans.items()
                if scan == source
            }
            self.assign_scans(swapped | {modality: source})

    def rename_study(self, text: str) -> None:
        """Rename the selected DICOM study to `text`. An empty `text` restores the study code."""
        row = self.cohort.selected_row
        if (
            row
            and row.source.study_code
            and (name := sanitize_file_name(text) or row.source.study_code) != row.source.name
        ):
            if any(
                other_row.source.name.casefold() == name.casefold()
                for other_row in self.cohort.rows
                if other_row is not row
            ):
                self.notifications.show_error(f"Another case is called {name}.")
            else:
                self._reopen_case(row, replace(row.source, name=name, base_name=name))

    def swap_scans(self, swap: SwapRemedy) -> None:
        """Exchange the selected case's scans for each pair of modalities in `swap`."""
        if row := self.cohort.selected_row:
            selected_scans = row.source.selected_sources
            self.assign_scans(
                {
                    modality: selected_scans[other]
                    for first, second in swap.pairs
                    for modality, other in ((first, second), (second, first))
                }
            )

    def set_label_convention(self, convention: Convention) -> None:
        """Set the label convention of the selected case's reference, and reopen the case.

        `convention` also applies to every other case whose convention is neither set nor implied by its
        dataset layout.
        """
        for row in self.cohort.rows:
            if row is self.cohort.selected_row or not (row.source.label_mapping or row.source.convention):
                row.source = row.source.with_convention(convention)
        if self.cohort.selected_row:
            self.select_row(self.cohort.selected_row)
