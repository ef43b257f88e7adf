"""The Edit tab: tools for correcting labels, the brain mask and the alignment."""

from collections.abc import Mapping

from PySide6.QtGui import QAction
from PySide6.QtWidgets import QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.display import Fusion
from cfci_app.model.signals import Subscription
from cfci_app.model.tools import BRUSH_RADIUS_RANGE_MM, Tool
from cfci_app.panels.thresholds import ThresholdSliders
from cfci_app.widgets import (
    ValueComboBox,
    create_button,
    create_form,
    create_label,
    create_row,
    create_spin_box,
    create_tool_button,
    set_row_visible,
    set_value_silently,
    stack_vertically,
)
from cfci_core.labels import DISPLAY_NAMES, PAPER_COLOURS, Label

_HINTS = {
    Tool.CROSSHAIR: "Mend a few slices with any tool, or scribble. Then press Space, and the rest follows.",
    Tool.BRUSH: "Drag on any slice. That slice then counts as checked.",
    Tool.ERASER: "Drag on any slice. That slice then counts as checked.",
    Tool.SMART: "A brush that keeps to what looks like its centre, or to a range, on the scan in view.",
    Tool.BALL: "A brush that reaches through the slices too.",
    Tool.SCRIBBLE: "Mark a little of what is wrong, and press Space. The rest of the slice may change too.",
    Tool.POLYGON: "Click each corner. Click the first again, or double-click, to fill. Esc abandons.",
    Tool.CONTOUR: "Drag around a region. It is filled when you let go.",
    Tool.RULER: "Drag to measure. Drag the end of any line to move it, or onto its other end to remove it.",
    Tool.PIECE: "Click to give a whole connected piece this label. No label removes it.",
}
_INTENSITY_LIMIT = 1e9


class EditPanel(QWidget):
    """The tool palette, the active tool's settings, and the buttons of the editing commands."""

    def __init__(self, controllers: Controllers, actions: Mapping[str, QAction]) -> None:
        super().__init__()
        self.controllers, self.workspace, editing = controllers, controllers.workspace, controllers.editing
        self.tool_buttons = {tool: create_tool_button(actions[tool.name.lower()]) for tool in Tool}
        palette = create_row(*self.tool_buttons.values(), spacing=0)
        self.hint_label = create_label("", "quiet", wrap=True)
        self.label_selector = ValueComboBox(lambda value: editing.update_settings(label=value))
        self.paint_over_selector = ValueComboBox(lambda value: editing.update_settings(only_over=value))
        self.radius_spin_box = create_spin_box(
            lambda value: editing.update_settings(radius_mm=value), *BRUSH_RADIUS_RANGE_MM, 0.5, " mm"
        )
        self.brush_mode_selector = ValueComboBox(
            self._on_brush_mode_selected,
            [("What looks like its centre", False), ("A range of intensities", True)],
        )
        self.tolerance_spin_box = create_spin_box(
            lambda value: editing.update_settings(tolerance=value / 100), 1, 100, 1, " %"
        )
        self.min_intensity_spin_box, self.max_intensity_spin_box = (
            create_spin_box(self._on_intensity_range_edited, -_INTENSITY_LIMIT, _INTENSITY_LIMIT, 0.01)
            for _ in range(2)
        )
        self._intensity_range_row = create_row(self.min_intensity_spin_box, self.max_intensity_spin_box)
        self._settings_form = create_form(
            ("Label", self.label_selector),
            ("Only over", self.paint_over_selector),
            ("Radius", self.radius_spin_box),
            ("Keep to", self.brush_mode_selector),
            ("Tolerance", self.tolerance_spin_box),
            ("Range", self._intensity_range_row),
        )
        self.propagate_button = create_tool_button(actions["propagate"], "Propagate")
        self.replaced_label_selector = ValueComboBox(
            lambda value: editing.update_settings(label_to_replace=value)
        )
        self.island_volume_spin_box = create_spin_box(
            lambda value: editing.update_settings(min_component_ml=value), 0.01, 100, 0.01, " mL"
        )
        self.remove_button = create_tool_button(actions["remove_lesion"], "Remove")
        self.relabel_button = create_button(
            "Give it this label", lambda: editing.relabel_lesion(self.workspace.tools.label)
        )
        self.threshold_sliders = ThresholdSliders(controllers)
        self.fusion_selector = ValueComboBox(
            controllers.preparation.set_fusion, [(fusion, fusion) for fusion in Fusion]
        )
        nudge_symbols = {
            "left": "←",
            "right": "→",
            "up": "↑",
            "down": "↓",
            "anticlockwise": "↺",
            "clockwise": "↻",
        }
        stack_vertically(
            self,
            palette,
            self.hint_label,
            self._settings_form,
            create_row(
                create_tool_button(actions["tick"], "Slice is right"),
                self.propagate_button,
                create_tool_button(actions["next_check"], "Next to check"),
            ),
            create_row(
                create_tool_button(actions["undo"], "Undo"), create_tool_button(actions["redo"], "Redo")
            ),
            self.threshold_sliders,
            create_label("Everywhere, with a preview", "section"),
            create_row(
                self.replaced_label_selector, create_tool_button(actions["replace"], "Replace with the label")
            ),
            create_row(
                self.island_volume_spin_box, create_tool_button(actions["islands"], "Remove smaller islands")
            ),
            create_row(
                create_tool_button(actions["holes"], "Fill holes"),
                create_tool_button(actions["smooth"], "Smooth"),
            ),
            create_label("The lesion under the crosshair", "section"),
            create_row(self.remove_button, self.relabel_button),
            create_label("Before Segment: brain mask and alignment", "section"),
            create_row(
                create_tool_button(actions["edit_mask"], "Edit the brain mask"),
                create_tool_button(actions["unprepare"], "Back to automatic"),
            ),
            create_form(
                ("Check", self.fusion_selector),
                (
                    "Nudge",
                    create_row(
                        *(
                            create_tool_button(actions[f"nudge {direction}"], symbol)
                            for direction, symbol in nudge_symbols.items()
                        ),
                        spacing=2,
                    ),
                ),
            ),
        )
        tool_fields = ("tool", "label", "only_over", "radius_mm", "intensity_range", "label_to_replace")
        tool_signals = [*self.workspace.tools.get_signals(*tool_fields), self.workspace.display.events.fusion]
        self._subscription = Subscription(
            lambda: [
                *tool_signals,
                *self.workspace.get_case_signals("displayed_item", "result", "editing_mask"),
            ],
            self.refresh,
        )
        self.refresh()

    def _on_brush_mode_selected(self, use_range: bool) -> None:
        """Switch the smart brush between a tolerance and an intensity range.

        The range initially covers the brighter half of the displayed scan.
        """
        case_state = self.workspace.current
        layer = case_state.layers.get(self.workspace.display.layer) if case_state else None
        window_min, window_max = layer.window if layer else (0, 1)
        self.controllers.editing.update_settings(
            intensity_range=((window_min + window_max) / 2, 2 * window_max - window_min)
            if use_range
            else None
        )

    def _on_intensity_range_edited(self, _: float) -> None:
        self.controllers.editing.update_settings(
            intensity_range=tuple(
                sorted((self.min_intensity_spin_box.value(), self.max_intensity_spin_box.value()))
            )
        )

    def _update_label_selectors(self) -> None:
        """List the labels of the result or brain mask that is being edited."""
        tools, case_state = self.workspace.tools, self.workspace.current
        titles = {tumour_label: DISPLAY_NAMES[tumour_label.name] for tumour_label in PAPER_COLOURS}
        if case_state and case_state.editing_mask:
            titles = {Label.ED: "Brain"}
        elif case_state and case_state.result:
            titles = case_state.result.label_titles
        label_options = [(title, tumour_label) for tumour_label, title in titles.items()]
        self.label_selector.set_options([*label_options, ("No label", Label.BACKGROUND)])
        self.label_selector.select_value(
            tools.label if tools.label in titles or not tools.label else Label.ED
        )
        self.replaced_label_selector.set_options(
            (tumour_label.name.replace("CAVITY", "Cavity") if len(label_options) > 2 else title, tumour_label)
            for title, tumour_label in label_options
        )
        self.replaced_label_selector.select_value(tools.label_to_replace)
        paint_over_options = [("Anything", None), ("Unlabelled voxels", Label.BACKGROUND), *label_options]
        if tools.only_over and tools.only_over not in titles:
            paint_over_options.append((DISPLAY_NAMES[tools.only_over.name], tools.only_over))
        self.paint_over_selector.set_options(paint_over_options)
        self.paint_over_selector.select_value(tools.only_over)

    def refresh(self) -> None:
        """Update the controls from the tool settings, and show only those that apply to the active tool."""
        tools, case_state = self.workspace.tools, self.workspace.current
        self._update_label_selectors()
        self.hint_label.setText(_HINTS[tools.tool])
        self.brush_mode_selector.select_value(tools.intensity_range is not None)
        self.fusion_selector.select_value(self.workspace.display.fusion)
        values = (
            tools.radius_mm,
            100 * tools.tolerance,
            tools.min_component_ml,
            *(tools.intensity_range or ()),
        )
        for spin_box, value in zip(
            (
                self.radius_spin_box,
                self.tolerance_spin_box,
                self.island_volume_spin_box,
                self.min_intensity_spin_box,
                self.max_intensity_spin_box,
            ),
            values,
            strict=False,
        ):
            set_value_silently(spin_box, value)
        is_smart_brush = tools.tool is Tool.SMART
        for widget, is_visible in (
            (self.paint_over_selector, not (case_state and case_state.editing_mask)),
            (self.radius_spin_box, tools.tool.is_round),
            (self.brush_mode_selector, is_smart_brush),
            (self.tolerance_spin_box, is_smart_brush and not tools.intensity_range),
            (self._intensity_range_row, is_smart_brush and bool(tools.intensity_range)),
        ):
            set_row_visible(self._settings_form, widget, is_visible)
