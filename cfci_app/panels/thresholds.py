"""Sliders for the probability threshold of each region."""

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QSlider, QVBoxLayout, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.signals import Subscription
from cfci_app.widgets import create_form, create_label, create_row, set_row_visible, set_value_silently
from cfci_core.labels import NESTED_REGIONS, SCORED_REGIONS, Region


class ThresholdSliders(QWidget):
    """One threshold slider per region. Dragging previews the labels, and releasing applies them."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.edit_preview, self.workspace = controllers.edit_preview, controllers.workspace
        self.sliders: dict[Region, QSlider] = {}
        self._value_labels = {region: create_label("") for region in SCORED_REGIONS}
        for region in SCORED_REGIONS:
            slider = self.sliders[region] = QSlider(Qt.Orientation.Horizontal)
            slider.setRange(2, 98)
            slider.setAccessibleName(f"Threshold of {region}")
            slider.valueChanged.connect(partial(self._on_slider_moved, region))
            slider.sliderReleased.connect(self.edit_preview.apply_preview)
        self._rows = {
            region: create_row(self.sliders[region], self._value_labels[region]) for region in SCORED_REGIONS
        }
        self._form = create_form(*self._rows.items())
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(create_label("Probability thresholds", "section"))
        layout.addWidget(self._form)
        self._subscription = Subscription(
            lambda: self.workspace.get_case_signals("displayed_item", "result", "reviewed", "editing_mask"),
            self.refresh,
        )
        self.refresh()

    def _on_slider_moved(self, region: Region, percent: int) -> None:
        self._value_labels[region].setText(f"{percent / 100:.2f}")
        self.edit_preview.set_threshold(region, percent / 100)
        if not self.sliders[region].isSliderDown():
            self.edit_preview.apply_preview()

    def refresh(self) -> None:
        """Update the sliders from the edited result, or hide them if it has no probabilities."""
        result_item = self.workspace.current.edit_target if self.workspace.current else None
        self.setVisible(bool(result_item and result_item.result and result_item.result.probabilities))
        if result_item and result_item.result:
            for region, threshold in zip(NESTED_REGIONS, result_item.reviewed.thresholds, strict=True):
                set_row_visible(self._form, self._rows[region], region in result_item.result.regions)
                if not self.sliders[region].isSliderDown():
                    set_value_silently(self.sliders[region], 100 * threshold)
                    self._value_labels[region].setText(f"{threshold:.2f}")
