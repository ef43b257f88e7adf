"""The open cohort, and the scores of several models on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from psygnal import Signal

from cfci_app.model.signals import Evented
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.result import Result
from cfci_core.export.record import Record, Status
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.labels import SCORED_REGIONS, Region
from cfci_core.measure.statistics import Statistics, compute_cavity_ml
from cfci_core.schema import Schema

if TYPE_CHECKING:
    from cfci_core.measure.summary import CaseScores


@dataclass(frozen=True)
class BatchResults:
    """Output directory of `cfci segment`."""

    results_directory: ResultsDirectory
    is_explicit: bool = False
    """True if the user named the directory, False if it was discovered near the cases."""
    reload_token: str = ""
    """Token set when the user loads the directory from the menu, so that discarded results are reimported."""


class ResultSummary(Schema):
    """Measurements of a case's primary result, as shown in the case list."""

    volume_ml: dict[Region, float | None]
    expected_dice: float | None
    warnings: tuple[str, ...]
    dice: float | None = None
    """Dice of WT against the reference labels."""
    cavity_ml: float = 0
    candidate_count: int = 0

    @classmethod
    def from_result(cls, result: Result, statistics: Statistics, dice: float | None = None) -> ResultSummary:
        """Build the summary of `result` from its `statistics` and an optional WT `dice`."""
        return cls(
            volume_ml={region: statistics[region].volume_ml for region in SCORED_REGIONS},
            expected_dice=statistics[Region.WT].expected_dice,
            warnings=result.origin.warnings,
            dice=dice,
            cavity_ml=compute_cavity_ml(result),
            candidate_count=len(result.candidates),
        )

    @classmethod
    def from_record(cls, record: Record) -> ResultSummary:
        """Build the summary of the result that `record` describes."""
        return cls(
            volume_ml={region: record.regions[region].volume_ml for region in SCORED_REGIONS},
            expected_dice=record.regions[Region.WT].expected_dice,
            warnings=record.warnings,
            cavity_ml=record.cavity_ml or 0,
            candidate_count=record.candidate_count or 0,
        )


class Column(StrEnum):
    """Column of the case list. The value is its header text."""

    CASE = "Case"
    STATUS = "Status"
    WT = "WT"
    TC = "TC"
    ET = "ET"
    CAVITY = "Cavity"
    CANDIDATES = "Cand."
    EXPECTED_DICE = "~Dice"
    DICE = "Dice"
    WARNINGS = "\N{WARNING SIGN}"


@dataclass(eq=False)
class CohortRow:
    """One case in the case list.

    Changes are emitted through `Cohort.row_changed`, because per-row signals would be slow with thousands of
    rows.
    """

    source: CaseFiles
    status: Status = Status.UNSEGMENTED
    error: str = ""
    summary: ResultSummary | None = None
    cohort: Cohort | None = field(default=None, repr=False)

    def __setattr__(self, name: str, value: object) -> None:
        cohort_to_notify = self.cohort if getattr(self, name, None) is not value else None
        super().__setattr__(name, value)
        if cohort_to_notify:
            cohort_to_notify.row_changed.emit()

    def get_value(self, column: Column) -> str | float | None:
        """Return this row's cell value in `column`, or None if it is unknown."""
        if column is Column.CASE:
            return self.source.name
        if column is Column.STATUS:
            return self.status
        if self.summary is None:
            return None
        match column:
            case Column.EXPECTED_DICE:
                return self.summary.expected_dice
            case Column.CAVITY:
                return self.summary.cavity_ml
            case Column.CANDIDATES:
                return self.summary.candidate_count
            case Column.DICE:
                return self.summary.dice
            case Column.WARNINGS:
                return len(self.summary.warnings)
        return self.summary.volume_ml[Region[column.name]]


Subjects = tuple[tuple[CohortRow, ...], ...]


@dataclass(eq=False)
class Cohort(Evented):
    """Cases under the open root directory, with the sort order and filter of the case list."""

    root: Path | None = None
    batch: BatchResults | None = None
    rows: tuple[CohortRow, ...] = ()
    subjects: Subjects = ()
    """`rows` grouped by subject, with each subject's visits in order."""
    visible_rows: tuple[CohortRow, ...] = ()
    """Rows that match the filter, in sort order."""
    sorted_by: tuple[Column, bool] | None = None
    """Sort column and whether the order is reversed. None groups the rows by subject."""
    filter_text: str = ""
    skip_messages: tuple[str, ...] = ()
    """One message for each path under `root` that discovery skipped."""
    selected_row: CohortRow | None = None
    queued_count: int = 0
    """Number of cases queued by Segment all."""
    export_progress: str = ""
    row_changed = Signal()

    @property
    def accepted_rows(self) -> list[CohortRow]:
        """Rows whose primary result is accepted."""
        return [row for row in self.rows if row.status is Status.ACCEPTED]


@dataclass(eq=False)
class CohortScores(Evented):
    """Scores of several models against the cohort's reference labels."""

    models: tuple[Path, ...] = ()
    names: tuple[str, ...] = ()
    by_case: Mapping[CohortRow, Mapping[int, CaseScores]] = field(default_factory=dict)
    """Scores keyed by row, then by the model's index in `names`."""
    failures: Mapping[str, str] = field(default_factory=dict)
    """Error messages keyed by case name."""

    def get_complete_scores(self) -> tuple[list[CohortRow], dict[str, list[CaseScores]]]:
        """Return the rows that every model has scored, and each model's scores on them by model name."""
        rows = [row for row, scores in self.by_case.items() if len(scores) == len(self.names)]
        return rows, {
            name: [self.by_case[row][model_index] for row in rows]
            for model_index, name in enumerate(self.names)
        }
