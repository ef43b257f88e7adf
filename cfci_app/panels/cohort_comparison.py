"""Comparison of several models over a cohort. This module is slow to import: use a background thread."""

from typing import Any

from matplotlib.backends.backend_qtagg import FigureCanvasQTAgg
from matplotlib.figure import Figure
from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QDialog, QVBoxLayout, QWidget

from cfci_app import dialogs, theme
from cfci_app.controllers.application import Controllers
from cfci_app.model.cohort import CohortRow
from cfci_app.model.signals import Subscription
from cfci_app.widgets import TextTable, create_button, create_label, create_row
from cfci_core.export import plots
from cfci_core.export.score_files import write_comparison
from cfci_core.measure import comparison


class CohortComparisonDialog(QDialog):
    """A Dice plot and score tables that update while the cases are scored. Closing it stops the scoring."""

    def __init__(self, controllers: Controllers, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Models over all cases")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.controllers, self.scores = controllers, controllers.workspace.cohort_scores
        self.rows: list[CohortRow] = []
        self.status_label = create_label("", wrap=True)
        self.canvas = FigureCanvasQTAgg(Figure(layout="constrained", facecolor=theme.WINDOW))
        self.canvas.setMinimumHeight(240)
        self.canvas.mpl_connect("pick_event", self._on_plot_picked)
        self.paired_table, self.case_table = TextTable(6), TextTable(6)
        self.case_table.cellClicked.connect(lambda row_index, _: self._open_case(row_index))
        layout = QVBoxLayout(self)
        button_row = create_row(
            create_button("Export…", self._export_scores), create_button("Close", self.close)
        )
        for widget in (self.status_label, self.canvas, self.paired_table, self.case_table, button_row):
            layout.addWidget(widget)
        self.resize(980, 700)
        self._refresh_timer = QTimer(self, singleShot=True, interval=1500)
        self._refresh_timer.timeout.connect(self.refresh)
        self._subscription = Subscription(
            lambda: self.scores.get_signals("by_case", "failures"), self._schedule_refresh
        )
        self.finished.connect(self._on_finished)
        self.refresh()

    def _schedule_refresh(self) -> None:
        if not self._refresh_timer.isActive():
            self._refresh_timer.start()

    def refresh(self) -> None:
        """Redraw the plot and tables from the cases that every model has scored."""
        self.rows, scores = self.scores.get_complete_scores()
        failure_text = "".join(f"\n{name}: {error}" for name, error in list(self.scores.failures.items())[:3])
        self.status_label.setText(
            f"{len(self.rows)} of {len(self.scores.by_case)} cases scored. "
            f"Click a point or a row to open its case. "
            f"A * marks a case that the model was trained on; paired figures leave those out.{failure_text}"
        )
        self.canvas.figure.clear()
        if self.rows:
            plots.plot_dice(self.canvas.figure, comparison.collect_dice_values(scores))
        for axes in self.canvas.figure.axes:
            axes.set_facecolor(theme.BASE)
            axes.spines[:].set_color(theme.BORDER)
            axes.tick_params(colors=theme.MUTED)
            axes.title.set_color(theme.TEXT)
            axes.yaxis.label.set_color(theme.MUTED)
        self.canvas.draw_idle()
        self.paired_table.set_contents(*(comparison.format_paired_table(scores) if self.rows else ((), ())))
        self.case_table.set_contents(*comparison.format_case_table(scores))

    def _on_plot_picked(self, event: Any) -> None:
        """Open the case of the line that has the point nearest to the click.

        Matplotlib sends one pick event for each line near the click; the others are ignored.
        """
        click = event.mouseevent

        def compute_click_distance(line: Any) -> float:
            points = line.get_transform().transform(line.get_xydata())
            return min(abs(x - click.x) + abs(y - click.y) for x, y in points)

        lines = [line for line in event.artist.axes.lines if line.get_gid()]
        if event.artist is min(lines, key=compute_click_distance):
            self._open_case(int(event.artist.get_gid()))

    def _open_case(self, row_index: int) -> None:
        model_paths = self.scores.models
        self.controllers.cohort.select_row(
            self.rows[row_index], lambda _: self.controllers.segmentation.compare_models(model_paths)
        )

    def _export_scores(self) -> None:
        if self.rows and (
            output_directory := dialogs.ask_directory(self, "A folder for the tables and the plot")
        ):
            scores, failures = self.scores.get_complete_scores()[1], self.scores.failures
            self.controllers.export.write_in_background(
                f"the comparison to {output_directory}",
                lambda: write_comparison(scores, failures, output_directory),
            )

    def _on_finished(self) -> None:
        self._subscription.cancel()
        self.controllers.comparison.stop_scoring()
