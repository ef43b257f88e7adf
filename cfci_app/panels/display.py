"""The Display tab: contrast, overlay, and the appearance of each label."""

from functools import partial
from typing import override

import numpy as np
from PySide6.QtCore import QSignalBlocker
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QGridLayout, QVBoxLayout, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.display import Layout, Overlay
from cfci_app.model.layers import Layer
from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Subscription
from cfci_app.widgets import (
    HistogramWidget,
    ValueComboBox,
    create_button,
    create_checkbox,
    create_colour_icon,
    create_form,
    create_label,
    create_row,
    create_slider,
    create_spin_box,
    set_row_visible,
    set_value_silently,
    stack_vertically,
)
from cfci_core.labels import PAPER_COLOURS, Label, Region

_CHECKBOX_TITLES = {
    "colour_blind": "Colour-blind palette",
    "neurological": "Neurological: patient's left on the left",
    "crosshair": "Crosshair",
    "cutaway": "Cut the brain away at the crosshair, in 3D",
    "frame_tumour": "Frame the tumour in layouts of many views",
    "reference": "Reference outline",
    "diameters": "Diameters",
    "brain_mask": "Brain mask of raw scans",
}


class OverlayControls(QWidget):
    """The overlay selector, with only the settings that apply to the selected overlay."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.controllers, self.workspace, viewing = controllers, controllers.workspace, controllers.viewing
        self.overlay_selector = ValueComboBox(
            lambda value: viewing.update_settings(overlay=value, labels_on=True)
        )
        self.region_selector = ValueComboBox(
            lambda value: viewing.update_settings(region=value), [(region, region) for region in Region]
        )
        self.comparison_selector = ValueComboBox(self._on_comparison_selected)
        self.scff_weight_selector = ValueComboBox(lambda value: viewing.update_settings(selection=value))
        fields = {
            "Overlay": self.overlay_selector,
            "Region": self.region_selector,
            "Against": self.comparison_selector,
            "Weight": self.scff_weight_selector,
        }
        self._form = create_form(*fields.items())
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self._form)
        display_signals = self.workspace.display.get_signals("overlay", "region", "selection", "layout")
        case_fields = (
            "result",
            "model_description",
            "selection_weights",
            "displayed_item",
            "selected_diff_target",
        )
        self._subscription = Subscription(
            lambda: [*display_signals, *self.workspace.get_case_signals(*case_fields)], self.refresh
        )

    def _on_comparison_selected(self, result_item: ResultItem) -> None:
        if case_state := self.workspace.current:
            self.controllers.results.set_comparison_target(case_state, result_item)

    def refresh(self) -> None:
        """Update the options, values and visibility of the selectors for the current case."""
        case_state, display = self.workspace.current, self.workspace.display
        if case_state is None:
            return
        finished_items = case_state.session.finished_items
        availability = {
            Overlay.ERRORS: case_state.reference is not None,
            Overlay.CHANGE: display.layout is Layout.VISITS,
            Overlay.DIFFERENCE: len(finished_items) > 1,
            Overlay.AGREEMENT: len(finished_items) > 1,
            Overlay.SELECTION: any(
                result_item.model and result_item.model_description and result_item.model_description.has_scff
                for result_item in finished_items
            ),
        }
        self.overlay_selector.set_options(
            (overlay, overlay) for overlay in Overlay if availability.get(overlay, True)
        )
        self.comparison_selector.set_options(
            (result_item.title, result_item) for result_item in finished_items
        )
        self.scff_weight_selector.set_options(
            (name, name)
            for name in dict.fromkeys(
                weight_name
                for result_item in finished_items
                for weight_name in result_item.selection_weights or ()
            )
        )
        selector_states = {
            self.overlay_selector: (display.overlay, True),
            self.region_selector: (
                display.region,
                display.overlay in (Overlay.ERRORS, Overlay.DIFFERENCE, Overlay.AGREEMENT),
            ),
            self.comparison_selector: (case_state.session.diff_target, display.overlay is Overlay.DIFFERENCE),
            self.scff_weight_selector: (display.selection, display.overlay is Overlay.SELECTION),
        }
        for selector, (value, is_visible) in selector_states.items():
            selector.select_value(value)
            set_row_visible(self._form, selector, is_visible)


class ContrastControls(QWidget):
    """The window width and level of the displayed scan, with its histogram."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.viewing, self.workspace = controllers.viewing, controllers.workspace
        self.histogram = HistogramWidget()
        self.window_width, self.level = (
            create_spin_box(self._on_window_edited, minimum, 1e9, 1) for minimum in (0, -1e9)
        )
        self._histogram_cache: tuple[Layer, list[int], tuple[float, float]] | None = None
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.histogram)
        layout.addWidget(
            create_row(
                create_label("Window"),
                self.window_width,
                create_label("Level"),
                self.level,
                create_button("Auto", self.viewing.reset_windows),
            )
        )
        layer_signal = self.workspace.display.events.layer
        self._subscription = Subscription(
            lambda: [layer_signal, *self.workspace.get_case_signals("layers", "windows")], self.refresh
        )

    def _on_window_edited(self, _: float) -> None:
        if (case_state := self.workspace.current) and (half_width := self.window_width.value() / 2) > 0:
            self.viewing.set_window(
                case_state,
                self.workspace.display.layer,
                self.level.value() - half_width,
                self.level.value() + half_width,
            )

    @override
    def showEvent(self, event: QShowEvent) -> None:
        self.refresh()

    def refresh(self) -> None:
        """Update the histogram and spin boxes from the displayed scan. Does nothing while hidden."""
        case_state, layer_name = self.workspace.current, self.workspace.display.layer
        if case_state is None or (layer := case_state.layers.get(layer_name)) is None or not self.isVisible():
            return
        default_width = float(np.ptp(layer.window))
        if self._histogram_cache is None or self._histogram_cache[0] is not layer:
            value_range, values = (
                (layer.window[0], layer.window[1] + default_width / 2),
                layer.data[::3, ::3, ::3],
            )
            self._histogram_cache = (
                layer,
                np.histogram(values[values > value_range[0] + default_width / 25], 64, value_range)[
                    0
                ].tolist(),
                value_range,
            )
        window_min, window_max = case_state.windows.get(layer_name, layer.window)
        self.histogram.set_curves(
            [((200, 205, 215), self._histogram_cache[1])], self._histogram_cache[2], (window_min, window_max)
        )
        for field, value in (
            (self.window_width, window_max - window_min),
            (self.level, (window_max + window_min) / 2),
        ):
            with QSignalBlocker(field):
                field.setDecimals(max(2 - int(np.floor(np.log10(default_width))), 0))
                field.setSingleStep(default_width / 50)
                field.setValue(value)


class DisplayPanel(QWidget):
    """Controls for the display settings of the slice and 3D views."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.display, self.viewing, viewing = (
            controllers.workspace.display,
            controllers.viewing,
            controllers.viewing,
        )
        self.overlay_controls, self.contrast_controls = (
            OverlayControls(controllers),
            ContrastControls(controllers),
        )
        self.checkboxes = {
            name: create_checkbox(text, partial(self._set_field, name))
            for name, text in _CHECKBOX_TITLES.items()
        }
        self.cortex_checkbox = create_checkbox("Brain", partial(self._set_field, "cortex"))
        self.cortex_opacity_slider = create_slider(
            partial(self._set_field, "cortex_opacity"), "Opacity of the brain in 3D"
        )
        label_table = QWidget()
        grid = QGridLayout(label_table)
        grid.setContentsMargins(0, 0, 0, 0)
        self.label_controls = {}
        for column, title in enumerate(("", "On slices", "", "In 3D")):
            grid.addWidget(create_label(title, "quiet"), 0, column)
        for row_index, tumour_label in enumerate(PAPER_COLOURS, 1):
            name = tumour_label.name if tumour_label is not Label.CAVITY else "Cavity"
            self.label_controls[tumour_label] = (
                create_checkbox(
                    name,
                    lambda checked, tumour_label=tumour_label: self._set_label_membership(  # type: ignore[misc]
                        "hidden_labels", tumour_label, not checked
                    ),
                ),
                create_slider(partial(viewing.set_item, "opacity", tumour_label), f"Opacity of {name}"),
                create_checkbox(
                    "Outline", partial(self._set_label_membership, "outlined_labels", tumour_label)
                ),
                create_slider(
                    partial(viewing.set_item, "surface_opacity", tumour_label), f"Opacity of {name} in 3D"
                ),
            )
            for column, widget in enumerate(self.label_controls[tumour_label]):
                grid.addWidget(widget, row_index, column)
        grid.addWidget(self.cortex_checkbox, len(PAPER_COLOURS) + 1, 0)
        grid.addWidget(self.cortex_opacity_slider, len(PAPER_COLOURS) + 1, 3)
        self.atlas_selector = ValueComboBox(
            controllers.measurement.show_atlas, [("None", ""), ("Lobes", "lobes"), ("Regions", "regions")]
        )
        stack_vertically(
            self,
            self.contrast_controls,
            self.overlay_controls,
            label_table,
            create_form(("Atlas outlines", self.atlas_selector)),
            *self.checkboxes.values(),
        )
        fields = (
            "hidden_labels",
            "outlined_labels",
            "opacity",
            "surface_opacity",
            "cortex",
            "cortex_opacity",
            "atlas",
        )
        self._subscription = Subscription(
            lambda: self.display.get_signals(*_CHECKBOX_TITLES, *fields), self.refresh
        )
        self.refresh()

    def _set_field(self, field_name: str, value: object) -> None:
        self.viewing.update_settings(**{field_name: value})

    def _set_label_membership(self, field_name: str, tumour_label: Label, is_member: bool) -> None:
        """Add `tumour_label` to, or remove it from, the set in the display setting `field_name`."""
        members = getattr(self.display, field_name)
        self._set_field(field_name, members | {tumour_label} if is_member else members - {tumour_label})

    def refresh(self) -> None:
        """Update all controls from the display settings."""
        display = self.display
        for tumour_label, (
            visibility_checkbox,
            opacity_slider,
            outline_checkbox,
            surface_slider,
        ) in self.label_controls.items():
            visibility_checkbox.setChecked(tumour_label not in display.hidden_labels)
            visibility_checkbox.setIcon(create_colour_icon(display.colours[tumour_label]))
            outline_checkbox.setChecked(tumour_label in display.outlined_labels)
            set_value_silently(opacity_slider, 100 * display.opacity[tumour_label])
            set_value_silently(surface_slider, 100 * display.surface_opacity[tumour_label])
        self.cortex_checkbox.setChecked(display.cortex)
        set_value_silently(self.cortex_opacity_slider, 100 * display.cortex_opacity)
        self.atlas_selector.select_value(
            "" if display.atlas is None else "lobes" if display.atlas.name == "lobes" else "regions"
        )
        for field_name, checkbox in self.checkboxes.items():
            checkbox.setChecked(getattr(display, field_name))
