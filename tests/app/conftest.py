import multiprocessing
import shutil
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QFileDialog

from cfci_app import dialogs, launch
from cfci_app.controllers.application import Controllers
from cfci_app.window import MainWindow
from cfci_core.labels import Convention, Region
from cfci_core.memory import freeze_imported_objects
from tests.app import memoization

# Set at import time, because a test in tests/core may be the first to start the fork server.
multiprocessing.set_forkserver_preload(["cfci_app.jobs.worker", memoization.__name__])


@pytest.fixture(scope="session")
def qapp():
    with freeze_imported_objects():
        return launch.create_application()


@pytest.fixture(scope="session")
def _worker_cache_directory(tmp_path_factory):
    yield (directory := tmp_path_factory.mktemp("worker_cache"))
    shutil.rmtree(directory)


@pytest.fixture
def _speed_patches(request, monkeypatch, _worker_cache_directory):
    """Memoize slow functions and, without the `in_3d` marker, stub the 3D view. `unpatched` opts out."""
    if request.node.get_closest_marker("unpatched"):
        return
    memoization.patch_window_process(monkeypatch)
    monkeypatch.setattr("cfci_app.controllers.autosave._AUTOSAVE_DELAY_MS", 10)
    if sys.platform == "linux":  # workers are forked from a server that has already imported torch
        monkeypatch.setattr("cfci_app.jobs.client._START_METHOD", "forkserver")
        spawn_stub = SimpleNamespace(serve=partial(memoization.serve_memoized, _worker_cache_directory))
        monkeypatch.setattr("cfci_app.jobs.client.spawn", spawn_stub)
    if not request.node.get_closest_marker("in_3d"):
        monkeypatch.setattr(
            "cfci_app.controllers.surfaces.SurfacesController._update_meshes", lambda self: None
        )
        monkeypatch.setattr("cfci_app.views.volume_view.VolumeView.start_scene_setup", lambda self: None)


def to_rgb_array(image):
    """Convert a QImage to an integer RGB array of shape (height, width, 3)."""
    image = image.convertToFormat(QImage.Format.Format_RGB32)
    rows = np.frombuffer(image.constBits(), np.uint8).reshape(image.height(), -1, 4)
    return rows[:, : image.width(), 2::-1].astype(int)


def to_view_position(view, *index):
    """Return the widget position of the in-plane voxel `index` of a slice view."""
    return view.frame.to_screen(index).toPoint()


def paint_stroke(driver, start=(110, 60), end=(120, 60)):
    """Paint a 10 mm stroke on healthy tissue at the default 3 mm radius, and return its voxel count."""
    driver.press_keys("B")
    axial = driver.window.view_grid.slice_views[0]
    driver.drag(axial, to_view_position(axial, *start), to_view_position(axial, *end))
    return 10 * 7 + 29


def get_volume_ml(driver, region=Region.WT):
    return driver.case_state.session.displayed_item.statistics[region].volume_ml


class WindowDriver:
    """Drives the main window with mouse and key events.

    File dialogs return `dialog_path` and `dialog_filter`. Confirmation dialogs return `confirm_response`.
    """

    def __init__(self, qtbot, monkeypatch):
        self.qtbot, self.windows, self.confirm_prompts = qtbot, [], []
        self.dialog_path, self.dialog_filter, self.confirm_response = "", "", True
        monkeypatch.setattr(
            QFileDialog, "getExistingDirectory", lambda *args, **kwargs: str(self.dialog_path)
        )
        for name in ("getOpenFileName", "getSaveFileName"):
            monkeypatch.setattr(QFileDialog, name, self._answer_file_dialog)
        monkeypatch.setattr(dialogs, "ask_convention", lambda *args: Convention.BRATS2020)
        monkeypatch.setattr(
            dialogs,
            "confirm",
            lambda parent, text, verb: self.confirm_prompts.append(text) or self.confirm_response,
        )
        self.start_window()

    def _answer_file_dialog(self, parent, title, suggested_path, *args, **kwargs):
        self.last_file_dialog = title, Path(suggested_path).name
        return str(self.dialog_path), self.dialog_filter

    def start_window(self):
        self.controllers = Controllers()
        self.workspace, self.window = self.controllers.workspace, MainWindow(self.controllers)
        self.windows.append(self.window)
        self.window.resize(1366, 720)
        with self.qtbot.waitExposed(self.window):
            self.window.show()
        self.window.activateWindow()
        self.qtbot.waitUntil(self.window.isActiveWindow)

    @property
    def case_state(self):
        return self.controllers.workspace.current

    @property
    def display(self):
        return self.workspace.display

    @property
    def cursor_index(self):
        return self.case_state.find_nearest_voxel(self.workspace.cursor.world)

    @property
    def statuses(self):
        return [row.status for row in self.workspace.cohort.rows]

    @property
    def status_message(self):
        return self.window.statusBar().currentMessage()

    @property
    def banner_text(self):
        return self.window.banner.text_label.text()

    def wait_until_idle(self):
        self.qtbot.waitUntil(
            lambda: not (self.controllers.is_busy or self.window.view_grid.volume_view.is_busy),
            timeout=120_000,
        )

    def click(self, widget, position=None, *, wait=True):
        assert widget.isVisible()
        self.qtbot.mouseClick(
            widget, Qt.MouseButton.LeftButton, pos=QPoint() if position is None else position
        )
        if wait:
            self.wait_until_idle()

    def drag(
        self, widget, start, end, button=Qt.MouseButton.LeftButton, modifiers=Qt.KeyboardModifier.NoModifier
    ):
        self.qtbot.mousePress(widget, button, modifiers, start)
        self.qtbot.mouseMove(widget, end)
        self.qtbot.mouseRelease(widget, button, modifiers, end)
        self.wait_until_idle()

    def press_keys(self, keys):
        self.qtbot.keySequence(self.window, keys)
        self.wait_until_idle()

    def run_command(self, command, dialog_path=""):
        self.dialog_path = dialog_path
        action = self.window.command_bars.actions[command]
        assert action.isEnabled()
        action.trigger()
        self.wait_until_idle()

    def open_directory(self, directory):
        self.run_command("open", directory)

    def open_with_result(self, directory, result):
        """Open the case in `directory` and add the precomputed `result` as its primary result."""
        self.open_directory(directory)
        self.controllers.results.add_result(self.case_state, "default", result, make_primary=True)
        self.wait_until_idle()

    def click_banner_button(self, text):
        self.click(
            next(candidate for candidate in self.window.banner.buttons if candidate.text().startswith(text))
        )

    def select_tab(self, panel):
        self.window.tabs.setCurrentWidget(panel.parent().parent())
        return panel


@pytest.fixture
def driver(qtbot, monkeypatch, _speed_patches):
    """Yield a `WindowDriver`. Teardown fails if the test leaks a process or a thread."""
    initial_threads = set(threading.enumerate())
    driver = WindowDriver(qtbot, monkeypatch)
    yield driver
    driver.confirm_response = True
    for window in driver.windows:
        if window.isVisible():
            assert window.close()
        window.deleteLater()
    assert not multiprocessing.active_children()
    assert (
        not {thread for thread in threading.enumerate() if not thread.name.startswith("Dummy")}
        - initial_threads
    )


@pytest.fixture
def ui_driver(driver, monkeypatch):
    """Return a `WindowDriver` whose worker requests are dropped, so that no worker process starts."""
    monkeypatch.setattr("cfci_app.jobs.client.WorkerClient.submit", lambda *args, **kwargs: None)
    return driver
