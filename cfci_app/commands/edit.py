"""Commands for correcting labels, the brain mask and the alignment."""

from functools import partial

from PySide6.QtWidgets import QWidget

from cfci_app import dialogs
from cfci_app.commands.command import Command, MenuTable, Precondition
from cfci_app.controllers.application import Controllers
from cfci_app.controllers.viewing import get_cyclic_neighbour
from cfci_app.model.display import Fusion
from cfci_app.model.tools import Tool
from cfci_core.export.record import Status
from cfci_core.labels import DISPLAY_NAMES, Label

_TOOL_SHORTCUTS = {
    Tool.BRUSH: "B",
    Tool.ERASER: "E",
    Tool.SMART: "W",
    Tool.BALL: "Shift+B",
    Tool.SCRIBBLE: "Q",
    Tool.POLYGON: "P",
    Tool.CONTOUR: "C",
    Tool.PIECE: "F",
    Tool.RULER: "M",
}
_NUDGES = {
    "left": ("Alt+Left", {"right": -1}),
    "right": ("Alt+Right", {"right": 1}),
    "up": ("Alt+Up", {"up": 1}),
    "down": ("Alt+Down", {"up": -1}),
    "anticlockwise": ("Alt+PgUp", {"clockwise": -1}),
    "clockwise": ("Alt+PgDown", {"clockwise": 1}),
}


def build_edit_menus(controllers: Controllers, parent: QWidget) -> MenuTable:
    """Return the Edit menu and its submenus. `parent` owns their confirmation dialogs."""
    workspace, results, editing = controllers.workspace, controllers.results, controllers.editing
    edit_preview, preparation, tools = controllers.edit_preview, controllers.preparation, workspace.tools
    result_command, labels_command = (
        partial(Command, precondition=Precondition.RESULT),
        partial(Command, precondition=Precondition.LABELS),
    )

    def create_tool_command(tool: Tool) -> Command:
        name = tool.name.lower()
        callback = (
            editing.cancel_tool if tool is Tool.CROSSHAIR else partial(editing.update_settings, tool=tool)
        )
        return Command(
            name,
            tool,
            callback,
            _TOOL_SHORTCUTS.get(tool, "Esc"),
            name,
            is_checked=lambda: tools.tool is tool,
        )

    def create_label_command(label: Label) -> Command:
        text, callback = (
            DISPLAY_NAMES.get(label.name, "No label"),
            partial(editing.update_settings, label=label),
        )
        return Command(
            f"label {label.name}",
            text,
            callback,
            f"Ctrl+{label.value}",
            is_checked=lambda: tools.label is label,
        )

    def is_editing_mask() -> bool:
        return workspace.current is not None and workspace.current.editing_mask

    def discard_result() -> None:
        case_state = workspace.current
        assert case_state is not None and case_state.session.displayed_item is not None
        result_item = case_state.session.displayed_item
        prompt = (
            f"Discard {result_item.title}, "
            f"which you have {'corrected' if result_item.edited else 'accepted'}?"
        )
        if case_state.session.get_item_status(result_item) is Status.AUTOMATIC or dialogs.confirm(
            parent, prompt, "Discard"
        ):
            results.remove_result(case_state, result_item)

    def reset_preparation() -> None:
        case_state = workspace.current
        assert case_state is not None
        if not case_state.session.user_brain_mask or dialogs.confirm(
            parent, "Discard your own brain mask?", "Discard"
        ):
            preparation.reset()

    return {
        "&Edit": [
            labels_command("undo", "Undo", controllers.drafts.undo, "Ctrl+Z"),
            labels_command("redo", "Redo", controllers.drafts.redo, "Ctrl+Shift+Z; Ctrl+Y"),
            None,
            labels_command("propagate", "Propagate the corrections", edit_preview.propagate, "Space"),
            labels_command("tick", "This slice is right", editing.toggle_slice_reviewed, "T"),
            Command(
                "apply",
                "Apply the preview",
                edit_preview.apply_preview,
                "Return; Enter",
                precondition=Precondition.EDIT_PREVIEW,
            ),
            None,
            labels_command(
                "remove_lesion",
                "Remove the lesion under the crosshair",
                partial(editing.relabel_lesion, Label.BACKGROUND),
                "Del",
            ),
            labels_command(
                "replace", "Replace one label with another", edit_preview.replace_label, "Shift+R"
            ),
            labels_command(
                "islands", "Remove small islands", edit_preview.remove_small_components, "Shift+I"
            ),
            labels_command("holes", "Fill holes", edit_preview.fill_holes, "Shift+H"),
            labels_command("smooth", "Smooth", edit_preview.smooth_labels, "Shift+S"),
            None,
            result_command(
                "clear_lines",
                "Remove the rulers, and reset the diameters",
                controllers.measurement.clear_lines,
            ),
            None,
            result_command("accept", "Accept this result", partial(results.set_accepted, True), "Ctrl+K"),
            result_command(
                "make_primary", "Make this the case's result", partial(results.set_accepted, False)
            ),
            result_command("discard", "Discard this result", discard_result),
            None,
        ],
        "&Edit/Tools": [
            *map(create_tool_command, Tool),
            None,
            Command("smaller", "Smaller radius", partial(editing.scale_brush, 0.8), "-"),
            Command("larger", "Larger radius", partial(editing.scale_brush, 1.25), "+; ="),
        ],
        "&Edit/Paint with": [*map(create_label_command, Label)],
        "&Edit/Brain mask and alignment": [
            Command(
                "edit_mask",
                "Edit the brain mask",
                lambda: preparation.set_mask_editing(not is_editing_mask()),
                "Shift+M",
                is_checked=is_editing_mask,
            ),
            Command(
                "alignment",
                "Check the alignment: checkerboard, blend, off",
                lambda: preparation.set_fusion(
                    get_cyclic_neighbour(list(Fusion), workspace.display.fusion, 1)
                ),
                "Shift+A",
            ),
            *(
                Command(
                    f"nudge {direction}",
                    f"Nudge the scan {direction}",
                    partial(preparation.adjust_alignment, **step),
                    keys,
                )
                for direction, (keys, step) in _NUDGES.items()
            ),
            Command("unprepare", "Back to the automatic mask and alignment", reset_preparation),
        ],
    }
