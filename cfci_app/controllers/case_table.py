"""The case table: per-case summaries, sorting and filtering."""

import re
from contextlib import suppress
from functools import partial
from operator import gt, lt
from pathlib import Path

from numpy.typing import NDArray

from cfci_app.controllers.base import Controller, Services
from cfci_app.model.case_state import CaseState
from cfci_app.model.cohort import BatchResults, CohortRow, Column, ResultSummary
from cfci_app.model.signals import Subscription
from cfci_app.storage.case_index import compute_json_digest, delete_summary, read_summary, write_summary
from cfci_core import labels
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.label_maps import read_labels
from cfci_core.errors import CfciError
from cfci_core.export.record import StoredRecord
from cfci_core.io.files import get_file_stamp
from cfci_core.labels import Region
from cfci_core.measure.scores import compute_dice


def _compute_batch_stamp(batch: BatchResults, source: CaseFiles) -> str:
    """Compute a cache key from the case's scans, its batch label file and its reference file."""
    return compute_json_digest(
        [
            source.compute_stamp(),
            get_file_stamp(batch.results_directory.get_label_path(source.name))[1:],
            source.label_path and get_file_stamp(source.label_path)[1:],
        ]
    )


def read_case_summary(
    source: CaseFiles, work_root: Path | None, batch: BatchResults | None, record: StoredRecord | None
) -> ResultSummary | None:
    """Return a case's table summary without reading any image.

    Args:
        source: Input files of the case.
        work_root: Root directory of saved sessions, or None to ignore them.
        batch: The attached output of `cfci segment`, if the case would take its result from there.
        record: The record of that result, or None if another program has modified its label file.

    Returns:
        The cached summary, else one built from `record`, else None.
    """
    if batch is None:
        return read_summary(work_root, source, source.compute_stamp())
    if record is None:
        return None
    return read_summary(work_root, source, _compute_batch_stamp(batch, source)) or ResultSummary.from_record(
        record
    )


def compute_whole_tumour_dice(prediction: NDArray, reference: NDArray) -> float:
    """Compute the whole-tumour Dice between the label arrays `prediction` and `reference`."""
    return compute_dice(
        labels.compute_region_mask(prediction, Region.WT), labels.compute_region_mask(reference, Region.WT)
    )


def _score_batch_result(
    source: CaseFiles, summary: ResultSummary, work_root: Path | None, batch: BatchResults
) -> ResultSummary:
    """Add the whole-tumour Dice to `summary` and cache it, reading only the two label files."""
    assert source.label_path is not None
    prediction = read_labels(batch.results_directory.get_label_path(source.name))
    reference = read_labels(
        source.label_path,
        prediction.grid,
        convention=source.convention,
        proposed_mapping=source.label_mapping,
    )
    summary = summary.model_copy(
        update={"dice": compute_whole_tumour_dice(prediction.labels, reference.labels)}
    )
    write_summary(work_root, source, _compute_batch_stamp(batch, source), summary)
    return summary


def _build_search_text(row: CohortRow) -> str:
    warnings = ("warning", *row.summary.warnings) if row.summary and row.summary.warnings else ()
    return " ".join([row.source.name, row.status, row.error, *warnings]).casefold()


def _filter_rows(rows: list[CohortRow], query: str) -> list[CohortRow]:
    """Return the rows that match every whitespace-separated term of `query`.

    A term is a substring of the name, status, error or warnings, or a comparison such as `WT>50` or
    `dice<0.8`.
    """
    columns = {column.casefold(): column for column in list(Column)[2:]}
    for term in re.sub(r"\s*([<>])\s*", r"\1", query.casefold()).split():
        if (match := re.fullmatch(r"(.+)([<>])(\d*\.?\d+)", term)) and match[1] in columns:
            column, compare, threshold = columns[match[1]], lt if match[2] == "<" else gt, float(match[3])
            rows = [
                row
                for row in rows
                if (value := row.get_value(column)) is not None and compare(float(value), threshold)
            ]
        else:
            rows = [row for row in rows if term in _build_search_text(row)]
    return rows


class CaseTableController(Controller):
    """Controller of the case table's summaries, sort order and filter."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self.cohort = self.workspace.cohort
        self._scoring_token: object = None
        self._last_summarised: tuple[CaseState | None, NDArray | None] = None, None
        self._subscriptions = (
            Subscription(lambda: self.cohort.get_signals("subjects"), self._update_visible_rows),
            Subscription(lambda: self.cohort.get_signals("rows", "batch"), self._score_batch),
            Subscription(
                lambda: self.workspace.get_case_signals("review", "result", "statistics", "scores"),
                self._update_summary,
            ),
        )

    def sort_by(self, column: Column) -> None:
        """Cycle the sort order of `column`: sorted, reversed, then grouped by subject.

        Rows are sorted once, and do not move when their values change later.
        """
        first_order, reversed_order = (
            (column, column is Column.WARNINGS),
            (column, column is not Column.WARNINGS),
        )
        next_order: dict[object, tuple[Column, bool] | None] = {
            first_order: reversed_order,
            reversed_order: None,
        }
        self.cohort.sorted_by = next_order.get(self.cohort.sorted_by, first_order)
        self._update_visible_rows()

    def set_filter(self, query: str) -> None:
        """Show only the rows that match `query`: substrings, or comparisons such as `WT>50`."""
        self.cohort.filter_text = query
        self._update_visible_rows()

    def _update_visible_rows(self) -> None:
        """Apply the filter and the sort order. Rows without a value in the sort column come last."""
        rows = _filter_rows(
            [row for visits in self.cohort.subjects for row in visits], self.cohort.filter_text
        )
        if self.cohort.sorted_by:
            column, reverse = self.cohort.sorted_by
            value_by_row = {row: value for row in rows if (value := row.get_value(column)) is not None}
            rows = sorted(value_by_row, key=value_by_row.__getitem__, reverse=reverse) + [
                row for row in rows if row not in value_by_row
            ]
        self.cohort.visible_rows = tuple(rows)

    def _update_summary(self) -> None:
        """Update and cache the selected row's summary from its primary result."""
        case_state, row = self.workspace.current, self.cohort.selected_row
        if case_state is None or row is None or row.source is not case_state.case.files:
            return
        item = case_state.session.primary
        previous, self._last_summarised = (
            self._last_summarised,
            (case_state, item.result.labels if item and item.result else None),
        )
        # Clear the stale summary now: the user may leave the case before the new labels are measured.
        if previous[0] is case_state and previous[1] is not self._last_summarised[1]:
            row.summary = None
            self.tasks.run(partial(delete_summary, self.work_root, row.source), in_order=True)
        if item and item.result and item.statistics and (item.scores or not case_state.reference):
            dice_score = item.scores[Region.WT].dice if item.scores else None
            summary, source = (
                ResultSummary.from_result(item.result, item.statistics, dice_score),
                row.source,
            )
            if summary != row.summary:
                row.summary = summary
                self.tasks.run(
                    lambda: write_summary(self.work_root, source, source.compute_stamp(), summary),
                    in_order=True,
                )

    def _score_batch(self) -> None:
        """Score the batch results against their references, one case at a time so that other tasks run."""
        self._scoring_token = token = object()

        async def score_rows(batch: BatchResults) -> None:
            for row in self.cohort.rows:
                if self._scoring_token is not token:
                    return
                if row.source.label_path and (old_summary := row.summary) and old_summary.dice is None:
                    with suppress(CfciError):  # Reference errors are reported when the case is opened.
                        new_summary = await self.tasks.run_async(
                            partial(_score_batch_result, row.source, old_summary, self.work_root, batch)
                        )
                        if row.summary is old_summary:
                            row.summary = new_summary

        if self.cohort.batch:
            self.tasks.start(score_rows(self.cohort.batch))
