"""Intensity statistics of an additional image in each region."""

from PySide6.QtWidgets import QSizePolicy, QVBoxLayout, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.signals import Subscription
from cfci_app.render.bars import build_histogram_curves
from cfci_app.widgets import (
    HistogramWidget,
    TextTable,
    ValueComboBox,
    create_button,
    create_checkbox,
    create_label,
    create_row,
)
from cfci_core.measure.intensities import format_intensity_table


class ImageStatisticsPanel(QWidget):
    """The table and histograms of one additional image. Hidden if the case has none."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.controllers, self.workspace = controllers, controllers.workspace
        self._selected_name = ""
        self.image_selector = ValueComboBox(self._on_image_selected)
        self.image_selector.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.colour_checkbox = create_checkbox("In colour", self._on_colour_toggled)
        self.table, self.histogram = TextTable(), HistogramWidget()
        self.remove_button = create_button("Remove", self._remove_selected_image)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for widget in (
            create_label("Further images, in their own units", "section"),
            create_row(self.image_selector, self.colour_checkbox, self.remove_button),
            self.table,
            self.histogram,
        ):
            layout.addWidget(widget)
        display_signals = self.workspace.display.get_signals("colour_layer", "colour_blind")
        self._subscription = Subscription(
            lambda: [
                *display_signals,
                *self.workspace.get_case_signals("images", "intensities", "displayed_item"),
            ],
            self.refresh,
        )
        self.hide()

    def _on_image_selected(self, name: str) -> None:
        self._selected_name = name
        self.controllers.viewing.update_settings(layer=name)
        self.refresh()

    def _remove_selected_image(self) -> None:
        if case_state := self.workspace.current:
            self.controllers.images.remove_image(case_state, self._selected_name)

    def _on_colour_toggled(self, checked: bool) -> None:
        """Toggle the colour overlay, over the anchor scan if the image itself is the base layer."""
        case_state, layer = self.workspace.current, self.workspace.display.layer
        base_layer = (
            case_state.case.anchor_modality
            if case_state and checked and layer == self._selected_name
            else layer
        )
        self.controllers.viewing.update_settings(
            colour_layer=self._selected_name if checked else "", layer=base_layer
        )

    def refresh(self) -> None:
        """Update the selector, table and histograms from the displayed result."""
        case_state = self.workspace.current
        self.setVisible(bool(case_state and case_state.images))
        if case_state is None or not case_state.images:
            return
        self._selected_name = (
            self._selected_name if self._selected_name in case_state.images else list(case_state.images)[-1]
        )
        self.image_selector.set_options((name, name) for name in case_state.images)
        self.image_selector.select_value(self._selected_name)
        self.colour_checkbox.setChecked(self.workspace.display.colour_layer == self._selected_name)
        intensities = (
            case_state.session.displayed_item.intensities.get(self._selected_name, {})
            if case_state.session.displayed_item
            else {}
        )
        header, rows = format_intensity_table(intensities)
        self.table.set_contents(header, rows)
        self.histogram.setVisible(bool(intensities))
        if intensities:
            self.histogram.set_curves(*build_histogram_curves(intensities, self.workspace.display.colours))
