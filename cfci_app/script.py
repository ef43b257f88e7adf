"""Execution of `--segment`, `--screenshot` and `--report` through the same steps as interactive use."""

import pickle
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import QEventLoop, QTimer

from cfci_app.model.case_state import CaseState
from cfci_app.model.workspace import BannerMessage
from cfci_app.storage.image_files import write_png
from cfci_app.window import MainWindow
from cfci_core.errors import CfciError
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.models import registry


def wait_until(predicate: Callable[[], object]) -> None:
    """Run a Qt event loop until `predicate`, which is polled every 5 ms, returns a true value."""
    loop, timer = QEventLoop(), QTimer(interval=5)
    timer.timeout.connect(lambda: loop.quit() if predicate() else None)
    timer.start()
    loop.exec()


def apply_arguments(window: MainWindow, arguments: Namespace) -> None:
    """Select the device and models in `arguments`, and start loading its case.

    With `--segment`, the case is segmented as soon as it has loaded.
    """
    controllers, model_paths = (
        window.controllers,
        registry.locate_models(arguments.model or [registry.DEFAULT_MODEL_NAME]),
    )
    controllers.segmentation.set_device(arguments.device)
    controllers.segmentation.set_model(model_paths[0])
    if len(model_paths) > 1:
        window.compare_panel.select_models(model_paths)
        window.tabs.setCurrentIndex(window.tabs.count() - 1)

    def on_case_loaded(case_state: CaseState) -> None:
        if arguments.segment:
            controllers.segmentation.compare_models(model_paths) if len(
                model_paths
            ) > 1 else controllers.segmentation.segment()

    if arguments.demo:
        controllers.cohort.open_demo(on_case_loaded)
    elif arguments.case:
        controllers.cohort.open_path(arguments.case, arguments.results, on_case_loaded)
    controllers.segmentation.warm_up()
    controllers.surfaces.preload_libraries(window.view_grid.volume_view.start_scene_setup)


def write_reports(window: MainWindow, results_directory: Path) -> int:
    """Write a PDF report for each case that `cfci segment --report` pickles to standard input.

    Args:
        window: Renders the 3D images of the reports.
        results_directory: Output directory of `cfci segment`.

    Returns:
        The process exit status: 1 if an error was reported, else 0.
    """
    controllers = window.controllers
    controllers.reports.write_reports(
        pickle.load(sys.stdin.buffer),
        ResultsDirectory(results_directory),
        window.export_commands.create_report_writer,
    )
    wait_until(lambda: not controllers.is_busy)
    if notification := controllers.workspace.banner_message:
        print(f"Error: {notification.text}", file=sys.stderr)
    return int(notification is not None)


def write_outputs(window: MainWindow, arguments: Namespace) -> int:
    """Wait for pending work, then write the screenshot and report that `arguments` requests.

    Returns:
        The process exit status: 1 if an error was reported, else 0.

    Raises:
        CfciError: If the case failed to load, a required result is missing, or an output path is an
            input file.
    """
    controllers, error_messages = window.controllers, []

    def record_error(notification: BannerMessage | None) -> None:
        if notification:
            error_messages.append(notification.text)

    controllers.workspace.events.banner_message.connect(record_error)
    wait_until(lambda: not controllers.is_busy)
    case_state = controllers.workspace.current
    if (arguments.segment or arguments.report) and not (case_state and case_state.result):
        raise CfciError(
            error_messages[-1] if error_messages else "There is no result to report: add --segment."
        )
    if error_messages and case_state is None:
        raise CfciError(error_messages[-1])
    output_paths: list[Path] = [path for path in (arguments.screenshot, arguments.report) if path]
    if case_state:
        controllers.export.check_not_inputs(output_paths)
    if arguments.screenshot:
        write_png(window.view_grid.capture_image(window), arguments.screenshot)
    if arguments.report and case_state:
        window.export_commands.create_report_writer(case_state, arguments.report)()
    for message in error_messages:
        print(f"Error: {message}", file=sys.stderr)
    return int(bool(error_messages))
