"""Benchmark group that drives the window at 1920×1080."""

__lazy_modules__ = [
    "cfci_app",
    "cfci_app.model.cohort",
    "cfci_app.model.tools",
    "cfci_core.api",
    "cfci_core.export.results_directory",
    "cfci_core.geometry",
    "cfci_core.labels",
    "cfci_core.memory",
    "cfci_core.models",
    "cfci_core.network.variants",
    "numpy",
    "PySide6.QtCore",
    "PySide6.QtTest",
    "tests.benchmark.core",
    "tests.builders",
]

import json
import os
import re
import subprocess
import sys
import time
from argparse import Namespace
from itertools import pairwise
from pathlib import Path

import numpy as np
from PySide6.QtCore import QEvent, QObject, QPoint, Qt, QTimer
from PySide6.QtTest import QTest

from cfci_app import launch
from cfci_app.model.cohort import Column
from cfci_app.model.tools import Tool
from cfci_core.api import Segmenter, open_case
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.labels import Convention
from cfci_core.memory import freeze_imported_objects
from cfci_core.models import registry
from cfci_core.network.variants import ABLATION_TABLES
from tests.benchmark.core import ensure_raw_case
from tests.builders import get_scan_volumes, save_case

LARGE_CASE_SUFFIX = ", ten times the voxels"


def read_peak_memory_gb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e9


def write_inputs(case_directory, scratch_directory):
    """Write the raw case, the large case and the cohorts into `scratch_directory`.

    This runs in a separate process, because the window process must not import torch.
    """
    case, shape = open_case(case_directory), (512, 512, 340)
    ensure_raw_case(case_directory, scratch_directory)
    fine_grid = Grid(shape, case.grid.downsample(np.divide(case.grid.shape, shape)).affine)
    for name, volume in get_scan_volumes(case).items():
        save_case(
            scratch_directory / "big", {name: Volume(resample(volume, fine_grid, nearest=True), fine_grid)}
        )

    batch_results, rng = ResultsDirectory(scratch_directory / "batch"), np.random.default_rng(0)
    outcome = batch_results.write(Segmenter(device="cpu").segment(case), Convention.BRATS2020)
    record = outcome.record.model_dump(mode="json")
    for case_count in (1_000, 10_000):
        for name in (f"case{case_count}-{index}" for index in range(case_count)):
            (copy_directory := scratch_directory / str(case_count) / name).mkdir(parents=True)
            for scan in case.files.selected_sources.values():
                (copy_directory / scan.path.name).symlink_to(scan.path)
            record["regions"]["WT"]["volume_ml"] = rng.uniform(5, 200)
            batch_results.get_record_path(name).write_text(json.dumps(record))
            batch_results.get_label_path(name).symlink_to(batch_results.get_label_path(case.name))


class WindowBenchmark:
    """A window, and the timings measured in it, in seconds by row name."""

    def __init__(self):
        start_time = time.perf_counter()
        with freeze_imported_objects():  # as in `cfci-viewer`; import time counts towards launch time
            _ = launch
        self.app, self.wait_until = launch.create_application(), launch.script.wait_until
        self.controllers = launch.Controllers()
        self.window = launch.MainWindow(self.controllers)
        self.window.resize(1920, 1080)
        self.window.show()
        self.wait_until(self.window.windowHandle().isExposed)
        self.timings = {"Launch to a usable window": time.perf_counter() - start_time}

        self.workspace, self.views = self.controllers.workspace, self.window.view_grid
        self.tick_times, self.stall_seconds = [], {}
        self.tick_timer = QTimer(interval=2, timerType=Qt.TimerType.PreciseTimer)
        self.tick_timer.timeout.connect(lambda: self.tick_times.append(time.perf_counter()))
        self.tick_timer.start()
        launch_arguments = Namespace(model=None, device="cpu", segment=False, demo=False, case=None)
        self.measure_step(
            "Getting ready, in the background",
            lambda: launch.script.apply_arguments(self.window, launch_arguments),
            lambda: self.controllers.worker.is_idle,
        )

    def wait_until_idle(self):
        controllers, volume_view = self.controllers, self.views.volume_view
        self.wait_until(
            lambda: not controllers.is_busy and controllers.worker.is_idle and not volume_view.is_busy
        )

    def measure_step(self, row_name, action, is_done=lambda: True):
        """Time `action` until `is_done()`, and record the longest event-loop stall until idle."""
        self.tick_times[:] = [start_time := time.perf_counter()]
        action()
        self.wait_until(is_done)
        self.app.processEvents()
        self.timings[row_name] = time.perf_counter() - start_time
        self.wait_until_idle()
        self.stall_seconds[row_name] = max(
            next_tick - previous_tick for previous_tick, next_tick in pairwise(self.tick_times)
        )

    def measure_frames(self, row_name, action, view):
        """Record the median time from `action(frame_index)` until `view` is repainted and on screen."""

        class PaintCounter(QObject):
            count = 0

            def eventFilter(self, watched, event):
                self.count += event.type() == QEvent.Type.Paint
                return False

        durations, paint_counter = [], PaintCounter()
        view.installEventFilter(paint_counter)
        for frame_index in range(40):
            start_time, paint_counter.count = time.perf_counter(), 0
            action(frame_index)
            while not paint_counter.count and time.perf_counter() < start_time + 2:
                self.app.processEvents()
            durations.append(time.perf_counter() - start_time)
        self.timings[row_name] = sorted(durations)[20]

    def record_longest_stall(self, row_name):
        """Record the longest stall of the steps since the previous call."""
        self.timings[row_name], self.stall_seconds = max(self.stall_seconds.values()), {}

    def make_open_callbacks(self, directory, results_directory=None):
        """Return a callback that opens `directory`, and a predicate that is true once it is open."""
        previous_state = self.workspace.current
        return (
            lambda: self.controllers.cohort.open_path(directory, results_directory),
            lambda: self.workspace.current is not previous_state,
        )

    def measure_segmentation(self, row_name):
        session = self.workspace.current.session
        self.measure_step(
            row_name,
            self.window.segment_panel.segment_button.click,
            lambda: session.displayed_item and session.displayed_item.statistics,
        )

    def make_cursor_action(self, *voxel_steps):
        """Return an action that moves the cursor by `voxel_steps` per frame, reversing every ten frames."""
        case_state = self.workspace.current

        def move_cursor(frame_index):
            index_step_pairs = zip(
                case_state.find_nearest_voxel(self.workspace.cursor.world), voxel_steps, strict=True
            )
            self.controllers.viewing.move_to_voxel(
                case_state, [index + step * (-1) ** (frame_index // 10) for index, step in index_step_pairs]
            )

        return move_cursor

    def measure_brush_and_3d(self, row_suffix=""):
        case_state, axial_view, volume_view = (
            self.workspace.current,
            self.views.slice_views[0],
            self.views.volume_view,
        )
        left_button, start_position = Qt.MouseButton.LeftButton, axial_view.rect().center() - QPoint(60, 40)
        self.controllers.editing.update_settings(tool=Tool.BRUSH)
        QTest.mousePress(axial_view, left_button, pos=start_position)
        self.measure_frames(
            f"Frame, brush{row_suffix}",
            lambda frame_index: QTest.mouseMove(axial_view, start_position + QPoint(3 * frame_index + 3, 0)),
            axial_view,
        )
        self.measure_step(
            f"Labels to 3D surfaces{row_suffix}",
            lambda: QTest.mouseRelease(axial_view, left_button, pos=start_position + QPoint(120, 0)),
            lambda: case_state.session.displayed_item.surfaces.source is case_state.result.labels,
        )
        self.controllers.editing.update_settings(tool=Tool.CROSSHAIR)
        move_cursor = self.make_cursor_action(1, 1, 1)
        self.measure_frames(
            f"Frame, cutting in 3D{row_suffix}",
            lambda frame_index: (move_cursor(frame_index), volume_view.flush_updates()),
            volume_view,
        )
        QTest.mousePress(volume_view, left_button, pos=QPoint(0, 100))
        self.measure_frames(
            f"Frame, rotating in 3D{row_suffix}",
            lambda frame_index: QTest.mouseMove(volume_view, QPoint(9 * frame_index + 9, 100)),
            volume_view,
        )
        QTest.mouseRelease(volume_view, left_button, pos=QPoint(400, 100))

    def measure_case_opening(self, case_directory, row_suffix=""):
        start_opening, is_open = self.make_open_callbacks(case_directory)
        start_time = time.perf_counter()

        def open_and_record_time():
            start_opening()
            self.wait_until(is_open)
            self.app.processEvents()
            self.timings[f"Open a case to first slices{row_suffix}"] = time.perf_counter() - start_time

        self.measure_step(
            f"Open a case to its cortex in 3D{row_suffix}",
            open_and_record_time,
            lambda: self.workspace.current.brain_surface,
        )


def measure_single_case(benchmark, case_directory, scratch_directory):
    controllers, views = benchmark.controllers, benchmark.views
    benchmark.measure_case_opening(case_directory)
    case_state = benchmark.workspace.current
    benchmark.measure_segmentation("Click on Segment to overlay and statistics")
    benchmark.measure_frames("Frame, scrolling", benchmark.make_cursor_action(0, 0, 1), views.slice_views[0])
    benchmark.measure_frames("Frame, crosshair", benchmark.make_cursor_action(1, 1, 0), views.slice_views[0])
    benchmark.measure_frames(
        "Frame, contrast",
        lambda frame_index: controllers.viewing.set_window(case_state, "T1ce", frame_index, 900),
        views.slice_views[0],
    )
    benchmark.measure_brush_and_3d()
    benchmark.measure_step(
        "PDF report",
        lambda: controllers.tasks.run(
            benchmark.window.export_commands.create_report_writer(case_state, scratch_directory / "a.pdf")
        ),
        lambda: not controllers.is_busy,
    )
    models = [registry.locate_model(f"ablation-{variant}") for variant in ABLATION_TABLES["3"]]
    benchmark.measure_step(
        "Five models on screen",
        lambda: controllers.segmentation.compare_models(models),
        lambda: all(result_item.result for result_item in case_state.session.compared_items),
    )
    benchmark.measure_frames(
        "Frame, five models", benchmark.make_cursor_action(0, 0, 1), views.slice_views[0]
    )
    stall_rows = {f"  stall during: {name}": seconds for name, seconds in benchmark.stall_seconds.items()}
    benchmark.record_longest_stall("Longest stall of the window")
    benchmark.timings |= stall_rows | {
        "memory": read_peak_memory_gb(os.getpid()) + read_peak_memory_gb(controllers.worker.process.pid)
    }


def measure_raw_scans(benchmark, case_directory, scratch_directory):
    """Click Segment as soon as the slices appear, so the timing includes registration and skull stripping."""
    start_opening, is_open = benchmark.make_open_callbacks(scratch_directory / "raw")
    start_opening()
    benchmark.wait_until(is_open)
    benchmark.measure_segmentation("Click on Segment to overlay, raw scans")
    benchmark.record_longest_stall("Longest stall, raw scans")


def measure_cohort_tables(benchmark, case_directory, scratch_directory):
    """Time the cohort table for cohorts in which every case has a `cfci segment` result."""
    case_table, panel = benchmark.controllers.case_table, benchmark.window.cohort_panel
    for case_count in (1_000, 10_000):
        row_prefix = f"Table of {case_count:,} cases"
        benchmark.measure_step(
            f"{row_prefix}, opening",
            *benchmark.make_open_callbacks(scratch_directory / str(case_count), scratch_directory / "batch"),
        )
        assert sum(row.summary is not None for row in benchmark.workspace.cohort.visible_rows) == case_count
        benchmark.measure_step(f"{row_prefix}, sorting", lambda: case_table.sort_by(Column.WT))
        benchmark.measure_step(f"{row_prefix}, filtering", lambda: case_table.set_filter("auto WT>50"))
        benchmark.measure_frames(
            f"{row_prefix}, a frame of scrolling",
            lambda frame_index: panel.table_view.verticalScrollBar().setValue(3 * frame_index + 3),
            panel.table_view.viewport(),
        )
        benchmark.record_longest_stall(f"{row_prefix}, longest stall")


def measure_large_case(benchmark, case_directory, scratch_directory):
    benchmark.measure_case_opening(scratch_directory / "big", LARGE_CASE_SUFFIX)
    benchmark.measure_segmentation(f"Click on Segment to overlay{LARGE_CASE_SUFFIX}")
    benchmark.measure_brush_and_3d(LARGE_CASE_SUFFIX)
    benchmark.record_longest_stall(f"Longest stall{LARGE_CASE_SUFFIX}")


def measure_window(case_directory, scratch_directory):
    subprocess.run(
        [sys.executable, "-m", __spec__.name, "write_inputs", case_directory, scratch_directory], check=True
    )
    os.environ["CFCI_HOME"] = str(scratch_directory / "home")
    benchmark = WindowBenchmark()
    for measure_scenario in (
        measure_single_case,
        measure_raw_scans,
        measure_large_case,
        measure_cohort_tables,
    ):
        measure_scenario(benchmark, case_directory, scratch_directory)
    benchmark.window.close()
    print(json.dumps(benchmark.timings))


if __name__ == "__main__":
    {"window": measure_window, "write_inputs": write_inputs}[sys.argv[1]](*map(Path, sys.argv[2:]))
