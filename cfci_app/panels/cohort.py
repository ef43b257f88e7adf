"""The table of cases."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import override

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, Qt, QTimer
from PySide6.QtGui import QAction, QColor, QResizeEvent
from PySide6.QtWidgets import QAbstractItemView, QLineEdit, QSizePolicy, QTableView, QVBoxLayout, QWidget

from cfci_app import theme
from cfci_app.controllers.application import Controllers
from cfci_app.model.cohort import Cohort, CohortRow, Column
from cfci_app.model.signals import Subscription
from cfci_app.widgets import apply_table_style, create_button, create_label, create_row
from cfci_core.export.record import Status
from cfci_core.labels import DISPLAY_NAMES

_TEXT_COLOURS: dict[str, QColor] = {
    Status.UNSEGMENTED: QColor(theme.MUTED),
    Status.AUTOMATIC: QColor("#8fb4ff"),
    Status.EDITED: QColor(theme.WARNING),
    Status.ACCEPTED: QColor("#6fd08c"),
    Status.FAILED: QColor("#ff8080"),
    Column.WARNINGS: QColor(theme.WARNING),
}
_HEADER_TOOLTIPS = {
    Column.EXPECTED_DICE: "The Dice that WT is expected to score against an expert. Read the lowest first",
    Column.DICE: "WT's Dice against the reference",
    Column.WARNINGS: "Warnings",
    Column.CAVITY: "Resection cavity in mL, which is outside WT",
    Column.CANDIDATES: "Doubtful findings that await review, and are in no volume",
    **{column: f"{DISPLAY_NAMES[column]} in mL" for column in (Column.WT, Column.TC, Column.ET)},
}
_MAX_SHORT_TABLE_ROWS = 4
_NAME_COLUMN_CHARACTERS = 21  # length of the longest BraTS case name
_COLUMNS = list(Column)
_Role = Qt.ItemDataRole
# Plain integers: Qt queries seven roles per cell per frame, and its enums are slow to look up and compare.
_HANDLED_ROLES = _DISPLAY_ROLE, _FOREGROUND_ROLE, _ALIGNMENT_ROLE, _TOOLTIP_ROLE = tuple(
    map(int, (_Role.DisplayRole, _Role.ForegroundRole, _Role.TextAlignmentRole, _Role.ToolTipRole))
)
_ALIGN_RIGHT = Qt.AlignmentFlag.AlignVCenter | Qt.AlignmentFlag.AlignRight
_Index = QModelIndex | QPersistentModelIndex
_ROOT_INDEX = QModelIndex()


class _CohortTableModel(QAbstractTableModel):
    """Qt table model of the cohort's filtered and sorted rows."""

    def __init__(self, cohort: Cohort) -> None:
        super().__init__()
        self.cohort = cohort
        self.rows: Sequence[CohortRow] = ()
        self._follow_up_rows: set[CohortRow] = set()

    def reload_rows(self) -> None:
        """Reset the model from the cohort. Follow-up visits are indented unless it is sorted or filtered."""
        self.beginResetModel()
        self.rows = self.cohort.visible_rows
        subjects = () if self.cohort.sorted_by or self.cohort.filter_text else self.cohort.subjects
        self._follow_up_rows = {visit for visits in subjects for visit in visits[1:]}
        self.endResetModel()

    @override
    def rowCount(self, parent: _Index = _ROOT_INDEX) -> int:
        return 0 if parent.isValid() else len(self.rows)

    @override
    def columnCount(self, parent: _Index = _ROOT_INDEX) -> int:
        return len(_COLUMNS)

    @override
    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> object:
        column, sort_order = _COLUMNS[section % len(_COLUMNS)], self.cohort.sorted_by
        arrow = "▴▾"[sort_order[1]] if sort_order and sort_order[0] is column else ""
        return {_Role.DisplayRole: column + arrow, _Role.ToolTipRole: _HEADER_TOOLTIPS.get(column)}.get(
            _Role(role)
        )

    def _format_cell(self, cohort_row: CohortRow, column: Column) -> str:
        value = cohort_row.get_value(column)
        if isinstance(value, str):
            return (
                f" ↳ {value}" if column is Column.CASE and cohort_row in self._follow_up_rows else str(value)
            )
        if value is None or column in (Column.WARNINGS, Column.CANDIDATES):
            return str(value or "")
        return f"{value:.2f}" if column in (Column.DICE, Column.EXPECTED_DICE) else f"{value:.1f}"

    @override
    def data(self, index: _Index, role: int = 0) -> object:
        if role not in _HANDLED_ROLES:
            return None
        cohort_row, column = self.rows[index.row()], _COLUMNS[index.column()]
        if role == _DISPLAY_ROLE:
            return self._format_cell(cohort_row, column)
        if role == _FOREGROUND_ROLE:
            return _TEXT_COLOURS.get(cohort_row.status if column is Column.STATUS else column)
        if role == _ALIGNMENT_ROLE:
            return _ALIGN_RIGHT if index.column() > 1 else None
        lines = filter(
            None,
            [
                cohort_row.source.name,
                cohort_row.error,
                *(cohort_row.summary.warnings if cohort_row.summary else ()),
            ],
        )
        return "".join(f"<p>{escape(line)}</p>" for line in lines)


class CohortPanel(QWidget):
    """The case table with its filter, and the buttons that segment or export all cases."""

    def __init__(self, controllers: Controllers, actions: Mapping[str, QAction]) -> None:
        super().__init__()
        self.controllers, self.cohort = controllers, controllers.workspace.cohort
        self.table_model, self.table_view = _CohortTableModel(self.cohort), QTableView()
        self._configure_table_view()
        self.filter_edit = QLineEdit(placeholderText="Filter: name, edited, WT>50", clearButtonEnabled=True)
        self.filter_edit.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.filter_edit.textEdited.connect(controllers.case_table.set_filter)
        self.filter_edit.returnPressed.connect(self.filter_edit.clearFocus)
        self.summary_label = create_label("", "quiet")
        self.summary_label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.queue_button = create_button("Segment all", self._toggle_queue)
        self.export_button = create_button("Export all…", actions["export_all"].trigger)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(6, 6, 6, 6)
        for widget in (
            self.summary_label,
            self.filter_edit,
            self.table_view,
            create_row(self.queue_button, self.export_button),
        ):
            layout.addWidget(widget)
        self.hide()
        self._fit_timer = QTimer(self, singleShot=True, interval=0)
        self._fit_timer.timeout.connect(self._fit_columns)
        self.cohort.events.selected_row.connect(self._select_row)
        summary_fields = ("rows", "visible_rows", "batch", "skip_messages", "queued_count", "export_progress")
        self._subscriptions = (
            Subscription(
                lambda: self.cohort.get_signals("rows", "visible_rows", "sorted_by", "filter_text"),
                self._reload_table,
            ),
            Subscription(lambda: self.cohort.get_signals(*summary_fields), self._update_summary),
            Subscription(lambda: [self.cohort.row_changed], self._schedule_column_fit),
        )

    @property
    def has_many_cases(self) -> bool:
        """Whether the table is long enough to need all its columns, for sorting."""
        return len(self.cohort.rows) > _MAX_SHORT_TABLE_ROWS

    def _configure_table_view(self) -> None:
        table, header = self.table_view, self.table_view.horizontalHeader()
        table.setModel(self.table_model)
        apply_table_style(table)
        table.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        table.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        table.clicked.connect(
            lambda index: self.controllers.cohort.select_row(self.table_model.rows[index.row()])
        )
        header.setMinimumSectionSize(10)
        header.sectionClicked.connect(lambda section: self.controllers.case_table.sort_by(_COLUMNS[section]))

    def _toggle_queue(self) -> None:
        if self.cohort.queued_count:
            self.controllers.queue.stop()
        else:
            self.controllers.queue.segment_all()

    def _reload_table(self) -> None:
        if self.filter_edit.text() != self.cohort.filter_text:
            self.filter_edit.setText(self.cohort.filter_text)
        self.table_model.reload_rows()
        self.setVisible(len(self.cohort.rows) > 1)
        self._select_row(self.cohort.selected_row)
        self._schedule_column_fit()

    def _schedule_column_fit(self) -> None:
        self._fit_timer.start()

    def _fit_columns(self) -> None:
        """Hide the columns that have no values, and give the remaining width to the name column.

        A short table needs no sorting, so it also hides the columns that would require scrolling.
        """
        metrics, measured_rows = (
            self.fontMetrics(),
            [cohort_row for cohort_row in self.cohort.rows if cohort_row.summary],
        )
        character_width, available_width = metrics.horizontalAdvance("0"), self.table_view.viewport().width()
        for column_index, column in enumerate(_COLUMNS[1:], 1):
            widest_text = {Column.STATUS: Status.UNSEGMENTED, Column.WARNINGS: "00"}.get(column, "000.0")
            width = max(map(metrics.horizontalAdvance, (widest_text, column))) + 12
            is_visible = column is Column.STATUS or (
                any(cohort_row.get_value(column) for cohort_row in measured_rows)
                and (
                    self.has_many_cases
                    or available_width - width >= _NAME_COLUMN_CHARACTERS * character_width
                )
            )
            self.table_view.setColumnHidden(column_index, not is_visible)
            self.table_view.setColumnWidth(column_index, width)
            available_width -= width * is_visible
        self.table_view.setColumnWidth(0, max(available_width, 15 * character_width))
        self.table_view.viewport().update()

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self._schedule_column_fit()

    def _select_row(self, selected_row: CohortRow | None) -> None:
        if selected_row in self.table_model.rows:
            self.table_view.selectRow(self.table_model.rows.index(selected_row))

    def _update_summary(self) -> None:
        cohort = self.cohort
        text = (
            f"{len(cohort.visible_rows)} of {len(cohort.rows)} cases"
            if cohort.filter_text
            else f"{len(cohort.rows)} cases"
        )
        if cohort.skip_messages:
            text += f", {len(cohort.skip_messages)} passed over (point here)"
        if cohort.queued_count:
            text += f", {cohort.queued_count} queued"
        elif cohort.batch:
            text += f", with the results in {cohort.batch.results_directory.path.name}"
        self.summary_label.setToolTip("".join(f"<p>{escape(line)}</p>" for line in cohort.skip_messages[:20]))
        self.summary_label.setText(cohort.export_progress or text)
        self.queue_button.setText("Stop" if cohort.queued_count else "Segment all")
        self.export_button.setEnabled(not cohort.export_progress)
