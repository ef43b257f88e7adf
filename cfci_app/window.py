"""The main window, which only assembles the views, panels and commands."""

from html import escape
from pathlib import Path
from typing import override

from PySide6.QtCore import QByteArray, Qt
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent, QResizeEvent
from PySide6.QtWidgets import (
    QMainWindow,
    QScrollArea,
    QSizePolicy,
    QSplitter,
    QStackedWidget,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from cfci_app import dialogs
from cfci_app.commands.exports import ExportCommands
from cfci_app.commands.loading import LoadCommands
from cfci_app.commands.menus import CommandBars
from cfci_app.commands.table import build_menu_table
from cfci_app.controllers.application import Controllers
from cfci_app.model.case_state import CaseState
from cfci_app.model.signals import Subscription
from cfci_app.model.workspace import StatusMessage
from cfci_app.panels.case import CasePanel
from cfci_app.panels.cohort import CohortPanel
from cfci_app.panels.compare import ComparePanel, ComparisonTable
from cfci_app.panels.display import DisplayPanel
from cfci_app.panels.edit import EditPanel
from cfci_app.panels.figure import FigureDialog
from cfci_app.panels.follow_up import FollowUpPanel
from cfci_app.panels.segment import SegmentPanel
from cfci_app.panels.statistics import StatisticsPanel
from cfci_app.panels.volumes import VolumeBars
from cfci_app.render import formatting
from cfci_app.views.banner import NotificationBanner
from cfci_app.views.view_grid import ViewGrid
from cfci_app.views.welcome import WelcomePage
from cfci_app.widgets import create_label
from cfci_core.modality import has_sufficient_modalities

_STATUS_MESSAGE_TIMEOUT_MS = 6000
_WIDE_WINDOW_THRESHOLD = 1700  # pixels


def _create_column(*widgets: QWidget, expanding_widget: QWidget) -> QWidget:
    """Create a container that stacks `widgets` and gives all spare height to `expanding_widget`."""
    container = QWidget()
    layout = QVBoxLayout(container)
    layout.setSpacing(0)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget, widget is expanding_widget)
    return container


class MainWindow(QMainWindow):
    """The viewer's top-level window: the welcome page, or the case table, views and side panels."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.setWindowTitle("CFCI Viewer")
        self.setAcceptDrops(True)
        self.controllers, self.workspace = controllers, controllers.workspace
        self.view_grid, self.banner = ViewGrid(controllers), NotificationBanner(controllers)
        self.export_commands, self.load_commands = (
            ExportCommands(controllers, self.view_grid),
            LoadCommands(controllers, self),
        )
        self.menu_table = build_menu_table(
            controllers,
            self.view_grid,
            self.export_commands,
            self.load_commands,
            lambda: self.compare_panel.score_cohort(),
            self.show_figure_dialog,
        )
        self.command_bars = CommandBars(self, controllers, self.menu_table)
        actions = self.command_bars.actions

        self.welcome_page, self.cohort_panel = (
            WelcomePage(controllers, actions),
            CohortPanel(controllers, actions),
        )
        self.segment_panel, self.comparison_table = SegmentPanel(controllers), ComparisonTable(controllers)
        self.statistics_panel, self.case_panel = (
            StatisticsPanel(controllers, actions),
            CasePanel(controllers, actions),
        )
        self.display_panel, self.edit_panel = DisplayPanel(controllers), EditPanel(controllers, actions)
        self.compare_panel: ComparePanel = ComparePanel(controllers, actions)
        self.volume_bars, self.tabs = VolumeBars(controllers), QTabWidget()
        panels = (
            self.statistics_panel,
            self.case_panel,
            self.display_panel,
            self.edit_panel,
            self.compare_panel,
        )
        for title, panel in zip(("Results", "Case", "Display", "Edit", "Compare"), panels, strict=True):
            scroll_area = QScrollArea(widgetResizable=True)
            scroll_area.setWidget(panel)
            self.tabs.addTab(scroll_area, title)

        self.heading = create_label("", "headline")
        self.heading.setContentsMargins(10, 8, 10, 0)
        self.heading.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        splitter = self.splitter = QSplitter(Qt.Orientation.Horizontal, childrenCollapsible=False)
        splitter.addWidget(self.cohort_panel)
        self.follow_up_panel = FollowUpPanel(controllers, actions)
        splitter.addWidget(
            _create_column(
                self.view_grid,
                self.comparison_table,
                self.comparison_table.caption,
                self.follow_up_panel,
                expanding_widget=self.view_grid,
            )
        )
        splitter.addWidget(
            _create_column(
                self.heading, self.segment_panel, self.volume_bars, self.tabs, expanding_widget=self.tabs
            )
        )
        splitter.setStretchFactor(1, 1)
        self.pages = QStackedWidget()
        self.pages.addWidget(self.welcome_page)
        self.pages.addWidget(splitter)
        self.setCentralWidget(self.pages)
        self.banner.attach_overlay(self.pages, self.view_grid)

        self.readout = create_label("")
        self.readout.setContentsMargins(6, 0, 6, 0)
        self.readout.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.statusBar().addWidget(self.readout, 1)
        self.device_label = create_label("", "quiet")
        self.workspace.segmentation.events.device_status.connect(self._on_device_changed)
        self.statusBar().addPermanentWidget(self.device_label)
        self.statusBar().addPermanentWidget(create_label("Research use only", "quiet"))
        self.resize(1360, 720)
        self.restoreGeometry(QByteArray.fromBase64(controllers.preferences.geometry.encode()))
        self.workspace.cohort.events.root.connect(self._resize_side_panels)
        self.workspace.events.status_message.connect(self._show_status_message)
        self.workspace.events.current.connect(self._on_case_changed)
        self._readout_subscription = Subscription(
            lambda: [
                self.workspace.cursor.events.world,
                *self.workspace.get_case_signals("displayed_item", "result", "images", "layers", "location"),
            ],
            self._update_readout,
        )

    def show_figure_dialog(self) -> None:
        """Open the figure dialog, first adding the current slice if the figure has no rows."""
        if not self.workspace.figure.rows:
            self.export_commands.add_figure_row()
        dialog = self.findChild(FigureDialog) or FigureDialog(
            self.controllers, self.command_bars.actions, self
        )
        dialog.show()
        dialog.raise_()

    def _resize_side_panels(self) -> None:
        """Set the splitter sizes. In a wide window, a long case table gets the width for all its columns."""
        character_width, is_wide = (
            self.fontMetrics().horizontalAdvance("0"),
            self.width() > _WIDE_WINDOW_THRESHOLD,
        )
        panel_widths = (
            (64 if is_wide and self.cohort_panel.has_many_cases else 36) * character_width,
            55 * character_width,
        )
        self.splitter.setSizes([panel_widths[0], self.width() - sum(panel_widths), panel_widths[1]])

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        if (event.oldSize().width() > _WIDE_WINDOW_THRESHOLD) != (self.width() > _WIDE_WINDOW_THRESHOLD):
            self._resize_side_panels()

    def _on_device_changed(self, device_status: tuple[str, str]) -> None:
        """Show the device in the status bar, and report the reason for a CPU fallback."""
        device_name, fallback_reason = device_status
        self.device_label.setText(
            f"Runs on: {device_name}{' (the GPU failed)' if fallback_reason else ''}  ·"
        )
        if fallback_reason:
            self.device_label.setToolTip(f"<p>{escape(fallback_reason)}</p>")
            self.controllers.notifications.show_error(
                f"{fallback_reason} The command cfci doctor says what to do."
            )

    def _show_status_message(self, message: StatusMessage) -> None:
        self.statusBar().showMessage(message.text, _STATUS_MESSAGE_TIMEOUT_MS)

    def _on_case_changed(self, case_state: CaseState) -> None:
        """Show the new case's name and views, and switch to the Case tab if scans are faulty or too few."""
        case = case_state.case
        title = f"{case.name}  (synthetic, not a patient)" if case.is_synthetic else case.name
        self.statusBar().clearMessage()
        self.heading.setText(title)
        self.setWindowTitle(f"{title.replace('[*]', '')} – CFCI Viewer")
        self.pages.setCurrentIndex(1)
        if case.scan_errors or not has_sufficient_modalities(case.scans):
            self.tabs.setCurrentIndex(1)

    def _update_readout(self) -> None:
        """Show the values at the cursor in the status bar."""
        if case_state := self.workspace.current:
            self.readout.setText(
                formatting.format_readout(case_state, self.workspace.cursor.world, self.workspace.user_atlas)
            )

    @override
    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(any(url.isLocalFile() for url in event.mimeData().urls()))

    @override
    def dropEvent(self, event: QDropEvent) -> None:
        self.load_commands.open_dropped_path(
            next(Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile())
        )

    @override
    def closeEvent(self, event: QCloseEvent) -> None:
        """Save pending work, and ask for confirmation if closing would lose work or interrupt a job."""
        self.controllers.editing.finish_editing()
        warnings = []
        if unsaved_case_names := self.controllers.autosave.flush():
            warnings.append(
                f"The work on {', '.join(unsaved_case_names)} could not be saved. Cancel to export it first."
            )
        if self.workspace.cohort.export_progress:
            warnings.append("Export all has not finished.")
        if self.workspace.fine_tuning.progress:
            warnings.append("Fine-tuning has not finished.")
        if warnings and not dialogs.confirm(self, " ".join(warnings), "Close anyway"):
            event.ignore()
            return
        self.controllers.close(bytes(self.saveGeometry().toBase64().data()).decode())
        self.view_grid.volume_view.close_scene()
        event.accept()
