"""Creation of the Qt application and the main window."""

import gc
import sys
from argparse import Namespace
from itertools import count

from PySide6 import QtCore, QtGui, QtOpenGL, QtOpenGLWidgets, QtWidgets
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication

from cfci_app import dialogs, exception_hook, script, theme
from cfci_app.controllers.application import Controllers
from cfci_app.render import opengl
from cfci_app.window import MainWindow
from cfci_core.errors import CfciError


def _start_gui_thread_garbage_collection(app: QApplication) -> None:
    """Replace automatic garbage collection with a timer on the GUI thread.

    Python collects on whichever thread allocates, but Qt and VTK objects must be destroyed on the GUI
    thread.
    """
    tick_counter = count(1)
    gc.disable()
    timer = QTimer(app, interval=500)
    timer.timeout.connect(lambda: gc.collect(1 if next(tick_counter) % 20 else 2))
    timer.start()


def _preload_qt_classes() -> None:
    """Initialise all PySide classes on the calling thread.

    PySide creates each class lazily and without a lock, and a thread that accesses a partly initialised
    class crashes. Background threads write PDFs and import pyvistaqt, which references every class, while
    the GUI thread paints.
    """
    for module in (QtCore, QtGui, QtWidgets, QtOpenGL, QtOpenGLWidgets):
        for name in dir(module):
            getattr(module, name)


def create_application() -> QApplication:
    """Create the `QApplication`, and configure its OpenGL format, theme and garbage collection."""
    _preload_qt_classes()
    opengl.set_default_surface_format()
    sys.setswitchinterval(0.001)  # limits how long a busy thread can block the GUI thread
    app = QApplication(["cfci-viewer"])
    app.setApplicationName("CFCI Viewer")
    app.setDesktopFileName("cfci-viewer")
    theme.apply_theme(app)
    _start_gui_thread_garbage_collection(app)
    return app


def run_application(arguments: Namespace, *, scripted: bool) -> int:
    """Run the viewer.

    Args:
        arguments: Parsed `cfci-viewer` command line.
        scripted: Write the requested files and exit, instead of running interactively.

    Returns:
        The process exit status.
    """
    app = create_application()
    if arguments.graphics:
        print(opengl.describe())
        return 0
    controllers = Controllers(use_persistence=not scripted)
    window = MainWindow(controllers)
    if scripted:
        window.resize(1600, 940)
        exception_hook.install_exception_hook(controllers.notifications.show_error)
    else:
        exception_hook.install_exception_hook(lambda text: dialogs.show_message(window, "CFCI Viewer", text))
    window.show()
    try:
        if arguments.reports_of_piped_cases:
            return script.write_reports(window, arguments.results)
        script.apply_arguments(window, arguments)
        return script.write_outputs(window, arguments) if scripted else app.exec()
    except CfciError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    finally:
        if window.isVisible():
            window.close()
