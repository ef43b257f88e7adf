"""The panel below the follow-up views: findings, the choice of baseline and targets, curves and tables."""

from collections.abc import Mapping

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import (
    QHBoxLayout,
    QMenu,
    QPlainTextEdit,
    QPushButton,
    QSizePolicy,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from cfci_app.controllers.application import Controllers
from cfci_app.controllers.follow_up import FollowUpController
from cfci_app.model.display import Layout, Overlay
from cfci_app.model.follow_up import FollowUpData
from cfci_app.model.signals import Subscription
from cfci_app.widgets import (
    ImageWidget,
    TextTable,
    ValueComboBox,
    create_label,
    create_row,
    create_tool_button,
    set_label_text,
    stack_vertically,
)
from cfci_core.export import follow_up_tables
from cfci_core.labels import SCORED_REGIONS
from cfci_core.measure.targets import MAX_TARGET_COUNT

_AUTOMATIC, _NO_SURGERY = (None, False), (None, True)
"""Values of the surgery selector, as (`after_surgery_index`, `no_surgery`)."""


class ChoiceBar(QWidget):
    """Selectors for the baseline, the first visit after surgery and the target lesions."""

    def __init__(self, controller: FollowUpController) -> None:
        super().__init__()
        self.controller = controller
        self._measurements: object = None
        self.baseline_selector = ValueComboBox(lambda index: controller.update_choices(baseline_index=index))
        self.surgery_selector = ValueComboBox(
            lambda value: controller.update_choices(after_surgery_index=value[0], no_surgery=value[1])
        )
        self.target_menu, self.target_button = QMenu(self), QPushButton()
        self.target_button.setMenu(self.target_menu)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for title, field in (
            ("Baseline", self.baseline_selector),
            ("First after surgery", self.surgery_selector),
            ("Targets", self.target_button),
        ):
            field.setAccessibleName(title)
            layout.addWidget(create_label(title))
            layout.addWidget(field, 1)

    def set_data(self, data: FollowUpData) -> None:
        """Show the options and the current choices of `data`."""
        if (
            data.measurements is self._measurements
        ):  # rebuilding the menu would delete an action while it is being triggered
            return
        self._measurements, choices, baseline = data.measurements, data.choices, data.measurements.baseline
        names = [point.visit for point in data.measurements.time_points]
        self.baseline_selector.set_options([("Automatic", None), *zip(names, range(len(names)), strict=True)])
        self.baseline_selector.select_value(choices.baseline_index)
        visit_options = [(name, (index, False)) for index, name in enumerate(names)]
        self.surgery_selector.set_options(
            [("Automatic", _AUTOMATIC), ("No surgery", _NO_SURGERY), *visit_options]
        )
        self.surgery_selector.select_value((choices.after_surgery_index, choices.no_surgery))

        target_names = [name for target in baseline.targets for name in target.names]
        self.target_button.setText(", ".join(target_names) or "None")
        self.target_menu.clear()
        automatic_action = self.target_menu.addAction(
            "Automatic", lambda: self.controller.update_choices(targets=None)
        )
        automatic_action.setEnabled(choices.targets is not None)
        self.target_menu.addSeparator()
        for lesion in baseline.lesions:
            toggled_names = set(target_names) ^ {lesion.name}
            centres = tuple(other.centre for other in baseline.lesions if other.name in toggled_names)
            action = self.target_menu.addAction(
                f"Lesion {lesion.name}: {follow_up_tables.format_lesion_size(lesion)}",
                lambda *_, centres=centres: self.controller.update_choices(targets=centres),
            )
            action.setCheckable(True)
            action.setChecked(lesion.name in target_names)
            action.setEnabled(len(centres) <= MAX_TARGET_COUNT)


class FollowUpPanel(QWidget):
    """The findings, volume curves, changes and tracked lesions of the current subject."""

    def __init__(self, controllers: Controllers, actions: Mapping[str, QAction]) -> None:
        super().__init__()
        self.workspace, viewing = controllers.workspace, controllers.viewing
        self.findings_label, self.warnings_label = (
            create_label("", "headline", wrap=True),
            create_label("", "warning", wrap=True),
        )
        self.baseline_label, self.choice_bar = create_label("", wrap=True), ChoiceBar(controllers.follow_up)
        self.target_table, self.findings_text = TextTable(6), QPlainTextEdit(readOnly=True)
        self.findings_text.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.findings_text.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
        self.curves_image, self.change_table, self.lesion_table = ImageWidget(), TextTable(6), TextTable(6)
        self.curves_image.setToolTip(follow_up_tables.VOLUME_CURVES_CAPTION)
        self.curves_image.setMinimumHeight(120)
        self.lesion_table.cellClicked.connect(self._go_to_lesion)
        self._move_cursor = viewing.move_to_point
        overlay_options = [("Labels", None), *((f"{region} change", region) for region in SCORED_REGIONS)]
        self.overlay_selector = ValueComboBox(
            lambda region: (
                viewing.update_settings(overlay=Overlay.CHANGE, region=region, labels_on=True)
                if region
                else viewing.update_settings(overlay=Overlay.LABELS)
            ),
            overlay_options,
        )
        self.tabs = QTabWidget()
        for title, widget in (
            ("Curves", self.curves_image),
            ("Change", self.change_table),
            ("Targets", self.target_table),
            ("Lesions", self.lesion_table),
            ("Findings", self.findings_text),
        ):
            self.tabs.addTab(page := QWidget(), title)
            QVBoxLayout(page).addWidget(widget)
        self.tabs.setCornerWidget(
            create_row(
                self.overlay_selector,
                create_tool_button(actions["flicker"], "Flicker"),
                create_tool_button(actions["export_visits"], "Export…"),
            )
        )
        overlay_list = self.overlay_selector.view()
        overlay_list.setMinimumWidth(overlay_list.sizeHintForColumn(0) + 20)
        disclaimer_label = create_label(
            "Measurements, not a response assessment. Check every mask.", "quiet", wrap=True
        )
        disclaimer_label.setToolTip(follow_up_tables.DISCLAIMER)
        stack_vertically(
            self,
            self.findings_label,
            self.baseline_label,
            self.warnings_label,
            self.choice_bar,
            self.tabs,
            disclaimer_label,
        )
        self.hide()
        signals = [
            *self.workspace.follow_up.get_signals("data", "progress"),
            *self.workspace.display.get_signals("layout", "overlay", "region"),
        ]
        self._subscription = Subscription(lambda: signals, self.refresh)

    def _go_to_lesion(self, row_index: int) -> None:
        if follow_up := self.workspace.follow_up.data:
            self._move_cursor(
                *[(visit, lesion.centre) for visit in follow_up.visits for lesion in visit.tracked_lesions][
                    row_index
                ]
            )

    def refresh(self) -> None:
        """Update the panel from the follow-up state, or hide it outside the follow-up layout."""
        state, display = self.workspace.follow_up, self.workspace.display
        self.setVisible(display.layout is Layout.VISITS)
        for widget in (self.tabs, self.choice_bar, self.baseline_label, self.warnings_label):
            widget.setVisible(state.data is not None)
        if state.data is None:
            self.findings_label.setText(state.progress)
            return
        measurements = state.data.measurements
        self.findings_label.setText(
            state.progress or follow_up_tables.format_headline(measurements.time_points[-1])
        )
        self.baseline_label.setText(follow_up_tables.format_baseline(measurements))
        warnings = follow_up_tables.format_visit_warnings(measurements)
        set_label_text(self.warnings_label, "\n".join(warnings[:3]))
        self.findings_text.setPlainText(
            "\n".join([*follow_up_tables.format_findings(measurements), *warnings])
        )
        self.choice_bar.set_data(state.data)
        self.choice_bar.setEnabled(not state.progress)
        self.curves_image.set_image(state.data.volume_plot)
        self.change_table.set_contents(*follow_up_tables.format_change_table(measurements))
        self.target_table.set_contents(*follow_up_tables.format_target_table(measurements))
        self.lesion_table.set_contents(*follow_up_tables.format_lesion_table(measurements))
        self.overlay_selector.select_value(display.region if display.overlay is Overlay.CHANGE else None)
