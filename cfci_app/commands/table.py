"""The table of commands and shortcuts, from which the menus, toolbar and help are generated."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cfci_app.commands.command import Command, MenuTable, Precondition
from cfci_app.commands.edit import build_edit_menus
from cfci_app.commands.exports import ExportCommands
from cfci_app.commands.help import show_about, show_help
from cfci_app.commands.loading import LoadCommands
from cfci_app.controllers.application import Controllers
from cfci_app.model.display import Layout, Overlay
from cfci_app.model.layers import LAYER_NAMES
from cfci_app.panels.fine_tuning import show_fine_tuning_dialog
from cfci_app.views.view_grid import ViewGrid
from cfci_app.views.volume_view import CAMERA_DIRECTIONS
from cfci_core.cases.options import ProtocolName
from cfci_core.export.images import MapKind

TOOLBAR_COMMAND_NAMES = (
    *("open", "export_labels", "report", None),
    *(f"layer {name}" for name in LAYER_NAMES),
    *(
        None,
        "four",
        "modalities",
        "light_box",
        "columns",
        "visits",
        None,
        "labels",
        "uncertainty",
        "fit",
        None,
        "help",
    ),
)


def build_menu_table(
    controllers: Controllers,
    view_grid: ViewGrid,
    export_commands: ExportCommands,
    load_commands: LoadCommands,
    score_cohort: Callable[[], object],
    show_figure_dialog: Callable[[], object],
) -> MenuTable:
    """Return all commands, grouped by menu.

    Args:
        controllers: Implement the commands that show no dialog.
        view_grid: Target of the 3D camera commands, and owner of dialogs.
        export_commands: Implement the commands that write files.
        load_commands: Implement the commands that read files.
        score_cohort: Starts comparing the selected models over all cases.
        show_figure_dialog: Opens the figure preview.
    """
    workspace, viewing, results = controllers.workspace, controllers.viewing, controllers.results
    display = workspace.display
    global_command, result_command = (
        partial(Command, precondition=Precondition.NOTHING),
        partial(Command, precondition=Precondition.RESULT),
    )
    cohort_command = partial(Command, precondition=Precondition.COHORT)

    def create_toggle_command(name: str, text: str, field: str, keys: str = "", icon: str = "") -> Command:
        is_checked = partial(getattr, display, field)
        return Command(
            name,
            text,
            lambda: viewing.update_settings(**{field: not is_checked()}),
            keys,
            icon,
            is_checked=is_checked,
        )

    def create_setting_command(
        name: str, text: str, field: str, value: object, keys: str = "", icon: str = ""
    ) -> Command:
        callback = partial(viewing.update_settings, **{field: value})
        return Command(name, text, callback, keys, icon, is_checked=lambda: getattr(display, field) == value)

    def create_option_command(
        name: str, text: str, field: str, checked_value: object, unchecked_value: object
    ) -> Command:
        def is_checked() -> bool:
            return getattr(workspace.segmentation.options, field) == checked_value

        return global_command(
            name,
            text,
            lambda: controllers.segmentation.set_options(
                **{field: unchecked_value if is_checked() else checked_value}
            ),
            is_checked=is_checked,
        )

    def create_layout_command(name: str, layout: Layout, keys: str, icon: str) -> Command:
        return Command(
            name,
            layout,
            partial(viewing.set_layout, layout),
            keys,
            icon,
            is_checked=lambda: display.layout is layout,
        )

    def toggle_outlines() -> None:
        viewing.update_settings(
            outlined_labels=frozenset() if display.outlined_labels else frozenset(display.colours)
        )

    def reset_views() -> None:
        viewing.update_settings(zoom=1, pan={})
        view_grid.volume_view.set_camera_direction()

    menu_table: MenuTable = {
        "&File": [
            global_command("open", "Open…", load_commands.open_directory, "Ctrl+O", "open"),
            global_command("archive", "Open a zip archive…", load_commands.open_archive),
            global_command("demo", "Open the synthetic demo", controllers.cohort.open_demo),
            global_command("series", "Choose the series…", load_commands.show_series_dialog),
            Command("order_visits", "Add and order visits…", load_commands.show_visits_dialog),
            Command("import", "Open a label file as a result…", load_commands.open_label_file, "Ctrl+L"),
            Command("mask", "Use a brain mask…", load_commands.load_brain_mask),
            Command("image", "Add an image: ADC, perfusion, PET…", load_commands.add_image),
            global_command("atlas", "Use your own atlas…", load_commands.load_atlas),
            Command("batch", "Load a batch's results…", load_commands.load_batch_results),
            None,
            result_command(
                "export_labels", "Export labels…", export_commands.export_labels, "Ctrl+S", "export"
            ),
            result_command("report", "Report…", export_commands.export_report, "Ctrl+P", "report"),
            cohort_command(
                "export_all", "Export all cases…", partial(export_commands.export_all_cases, reports=False)
            ),
            cohort_command(
                "export_reports",
                "Export all cases, with their reports…",
                partial(export_commands.export_all_cases, reports=True),
            ),
            None,
            global_command("quit", "Quit", lambda: view_grid.window().close(), "Ctrl+Q"),
        ],
        "&File/Other exports": [
            result_command("numbers", "Statistics as CSV or JSON…", export_commands.export_statistics),
            result_command(
                "probabilities", "Probabilities…", partial(export_commands.export_maps, MapKind.PROBABILITY)
            ),
            result_command(
                "uncertainty_maps",
                "Uncertainty maps…",
                partial(export_commands.export_maps, MapKind.UNCERTAINTY),
            ),
            Command("prepared", "Brain mask and aligned scans…", export_commands.export_preprocessed_scans),
            result_command("mni", "Labels in MNI space…", export_commands.export_mni_labels),
            cohort_command("frequency", "The cohort's frequency map…", export_commands.export_frequency_map),
            Command(
                "export_visits",
                "The follow-up…",
                export_commands.export_follow_up,
                precondition=Precondition.FOLLOW_UP,
            ),
            result_command("stl", "Surfaces as STL…", export_commands.export_surfaces),
            Command("seg", "DICOM SEG…", export_commands.export_dicom_seg, precondition=Precondition.DICOM),
        ],
        "&File/Pictures": [
            Command(
                "save_view",
                "Save the active view…",
                partial(export_commands.save_screenshot, all_views=False),
            ),
            Command(
                "save_views", "Save all views…", partial(export_commands.save_screenshot, all_views=True)
            ),
            Command("save_3d", "Save the 3D view, large…", export_commands.save_3d_image),
            Command("save_gif", "Save the 3D view, turning…", export_commands.save_3d_animation),
            Command(
                "copy_view",
                "Copy the active view",
                partial(export_commands.copy_screenshot, all_views=False),
                "Ctrl+C",
            ),
            Command(
                "copy_views",
                "Copy all views",
                partial(export_commands.copy_screenshot, all_views=True),
                "Ctrl+Shift+C",
            ),
            Command("pin", "Pin the views for the report", export_commands.pin_views, "K"),
            Command("unpin", "Unpin all", lambda: results.unpin_all(export_commands.case_state)),
        ],
        "&Segment": [
            Command("segment", "Segment", controllers.segmentation.segment, "Ctrl+Return"),
            cohort_command("segment_all", "Segment all cases", controllers.queue.segment_all),
            global_command("model", "Open a model file…", load_commands.open_model),
            cohort_command(
                "fine_tune",
                "Fine-tune on accepted cases…",
                lambda: show_fine_tuning_dialog(controllers, view_grid.window()),
            ),
            None,
            create_option_command("thorough", "Thorough: eight mirrored passes", "flips", 8, None),
            create_option_command(
                "paper", "The authors' test protocol", "protocol", ProtocolName.PAPER, ProtocolName.DEFAULT
            ),
        ],
        **build_edit_menus(controllers, view_grid),
        "&View": [
            *(
                create_setting_command(f"layer {name}", name, "layer", name, str(key_number))
                for key_number, name in enumerate(LAYER_NAMES, 1)
            ),
            None,
            create_layout_command("four", Layout.FOUR, "F2", "four"),
            create_layout_command("modalities", Layout.MODALITIES, "F3", "modalities"),
            replace(
                create_layout_command("columns", Layout.COMPARE_ONE, "F4", "compare"),
                text="Results side by side",
                is_checked=lambda: display.layout.is_comparison,
            ),
            replace(
                create_layout_command("visits", Layout.VISITS, "F5", "visits"),
                run=load_commands.show_follow_up,
                precondition=Precondition.VISITS,
            ),
            create_layout_command("light_box", Layout.LIGHT_BOX, "F6", "light-box"),
            replace(
                create_toggle_command("flicker", "Flicker between the visits", "flicker", "L"),
                precondition=Precondition.FOLLOW_UP,
            ),
            create_toggle_command("frame", "Frame the tumour", "frame_tumour", "Z"),
            create_toggle_command("cutaway", "Cut the brain away in 3D", "cutaway", "Y"),
            Command("plane", "Next plane", viewing.cycle_plane, "V"),
            None,
            create_toggle_command("labels", "Labels", "labels_on", "S", "labels"),
            Command("fainter", "Fainter labels", partial(viewing.adjust_opacity, -0.1), "A"),
            Command("stronger", "Stronger labels", partial(viewing.adjust_opacity, 0.1), "D"),
            Command("outline", "Fill or outline", toggle_outlines, "O"),
            result_command(
                "uncertainty",
                "Uncertainty",
                viewing.toggle_uncertainty,
                "U",
                "uncertainty",
                is_checked=lambda: display.overlay is Overlay.UNCERTAINTY,
            ),
            create_toggle_command("cross", "Crosshair", "crosshair", "X"),
            create_toggle_command("reference", "Reference outline", "reference", "R"),
            None,
            Command("fit", "Fit", reset_views, "Ctrl+F", "fit"),
            Command("contrast", "Automatic contrast", viewing.reset_windows, "Ctrl+J"),
        ],
        "&View/3D from": [
            Command(
                direction,
                direction,
                partial(view_grid.volume_view.set_camera_direction, direction),
                f"Alt+{key_number}",
            )
            for key_number, direction in enumerate(CAMERA_DIRECTIONS, 1)
        ],
        "&Go": [
            Command("left", "Crosshair left", partial(viewing.step_in_view, right=-1), "Left"),
            Command("right", "Crosshair right", partial(viewing.step_in_view, right=1), "Right"),
            Command("up", "Crosshair up", partial(viewing.step_in_view, up=1), "Up"),
            Command("down", "Crosshair down", partial(viewing.step_in_view, up=-1), "Down"),
            Command("next_slice", "Next slice", partial(viewing.step_in_view, through=1), "PgUp"),
            Command("last_slice", "Previous slice", partial(viewing.step_in_view, through=-1), "PgDown"),
            None,
            Command("last_layer", "Previous modality", partial(viewing.step_layer, -1), "["),
            Command("next_layer", "Next modality", partial(viewing.step_layer, 1), "]"),
            result_command("last_result", "Previous result", partial(results.step_result, -1), "{"),
            result_command("next_result", "Next result", partial(results.step_result, 1), "}"),
            cohort_command("last_case", "Previous case", partial(controllers.cohort.step_case, -1), ","),
            cohort_command("next_case", "Next case", partial(controllers.cohort.step_case, 1), "."),
            None,
            result_command(
                "next_check",
                "Next slice worth checking",
                controllers.edit_preview.go_to_next_review_slice,
                "G",
            ),
            result_command("doubt", "Next doubtful place", viewing.go_to_next_uncertain_point, "N"),
            result_command("disagreement", "Next largest disagreement", viewing.go_to_next_disagreement, "J"),
        ],
        "&Compare": [
            Command(
                "probe", "Hide each scan, and hold SCFF at one half", controllers.segmentation.run_occlusions
            ),
            result_command("consensus", "Add the consensus", controllers.comparison.add_consensus),
            cohort_command("compare_cohort", "Over all cases…", score_cohort),
            None,
            result_command("figure_row", "Add this slice to the figure", export_commands.add_figure_row),
            global_command("figure_clear", "Clear the figure's rows", controllers.figure.clear),
            result_command("figure_preview", "The figure…", show_figure_dialog),
            result_command("figure", "Export the figure…", export_commands.export_figure),
            result_command(
                "comparison", "Export the table and each model's labels…", export_commands.export_comparison
            ),
        ],
        "&Help": [
            global_command(
                "help", "Keys and mouse", lambda: show_help(view_grid.window(), menu_table), "F1", "help"
            ),
            global_command("about", "About CFCI Viewer", lambda: show_about(view_grid.window())),
        ],
    }
    return menu_table
