import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent, QImage

from cfci_app import system
from cfci_core.labels import Convention, encode_labels
from tests.app.conftest import to_rgb_array
from tests.builders import SMALL_CASE


@pytest.mark.unpatched
def test_open_segment_export(driver, tmp_path, demo_directory, result):
    window, driver.dialog_path = driver.window, demo_directory
    driver.click(window.welcome_page.open_button)
    assert "synthetic" in window.heading.text()
    driver.click(window.segment_panel.segment_button)
    assert np.array_equal(driver.case_state.result.labels, result.labels)
    assert result.labels[driver.cursor_index]
    assert (
        window.statistics_panel.region_table.get_cell_text(4, 1)
        == f"{np.count_nonzero(result.labels) / 1000:.1f}"
    )
    assert window.statistics_panel.region_table.get_cell_text(4, 3).endswith("%")
    assert "left frontal" in window.statistics_panel.headline_label.text()
    assert window.statistics_panel.region_table.columnWidth(
        0
    ) >= window.statistics_panel.region_table.sizeHintForColumn(0)
    assert window.minimumSizeHint().width() <= 1366
    assert window.minimumSizeHint().height() <= 700

    driver.dialog_path = tmp_path / "labels"
    driver.click(window.statistics_panel.export_button)
    exported_labels = np.asarray(nib.load(tmp_path / "labels.nii.gz").dataobj)
    assert np.array_equal(exported_labels, encode_labels(result.labels, Convention.BRATS2020))

    driver.confirm_response, driver.dialog_filter = False, "BraTS 2023 on: NCR 1, ED 2, ET 3 (*.nii.gz *.nii)"
    driver.click(window.statistics_panel.export_button)
    assert "Replace" in driver.confirm_prompts[0]
    assert nib.load(tmp_path / "labels.nii.gz").get_fdata().max() == 4
    driver.confirm_response = True
    driver.click(window.statistics_panel.export_button)
    assert nib.load(tmp_path / "labels.nii.gz").get_fdata().max() == 3
    driver.dialog_path = demo_directory / "demo_seg.nii.gz"
    driver.click(window.statistics_panel.export_button)
    assert "is an input" in driver.banner_text

    first_result = driver.case_state.result
    driver.click(window.segment_panel.segment_button)
    assert [item.result for item in driver.case_state.session.result_items] == [first_result]


def test_dropped_directory_opens_and_settings_persist(ui_driver, demo_directory):
    mime_data = QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(demo_directory)])
    drop_event = QDropEvent(
        QPointF(),
        Qt.DropAction.CopyAction,
        mime_data,
        Qt.MouseButton.LeftButton,
        Qt.KeyboardModifier.NoModifier,
    )
    ui_driver.window.dropEvent(drop_event)
    ui_driver.wait_until_idle()
    ui_driver.press_keys("F3")
    ui_driver.window.close()
    ui_driver.start_window()
    assert (ui_driver.controllers.preferences.recent, ui_driver.display.layout) == (
        [str(demo_directory)],
        "All modalities",
    )


def run_viewer(*arguments, env=None):
    command = [sys.executable, "-X", "importtime", "-m", "cfci_app", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=200)


def test_scripted_demo_writes_screenshot_and_report(tmp_path):
    process = run_viewer(
        "--demo", "--segment", "--screenshot", tmp_path / "a.png", "--report", tmp_path / "a.pdf"
    )
    assert process.returncode == 0, process.stderr[-2000:]
    red, green, blue = to_rgb_array(QImage(str(tmp_path / "a.png")))[:, :1100].T
    assert ((green > red + 40) & (green > blue + 40)).sum() > 5000
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    # Only the worker process imports torch.
    assert (
        sum(line.endswith("| torch") or line.endswith(" torch") for line in process.stderr.splitlines()) == 1
    )


def test_viewer_runs_without_opengl(tmp_path):
    offscreen_environment = os.environ | {"QT_QPA_PLATFORM": "offscreen"}
    assert "no 3D view" in run_viewer("--graphics", env=offscreen_environment).stdout
    assert (
        run_viewer(SMALL_CASE, "--screenshot", tmp_path / "a.png", env=offscreen_environment).returncode == 0
    )
    failed_process = run_viewer(
        tmp_path / "nowhere", "--segment", "--screenshot", tmp_path / "b.png", env=offscreen_environment
    )
    assert (failed_process.returncode, (tmp_path / "b.png").exists()) == (1, False)
    assert "nowhere does not exist" in failed_process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="wheels for other platforms bundle their libraries")
def test_missing_system_library_yields_install_command(monkeypatch):
    monkeypatch.setattr(system, "_can_load_library", lambda library: library != "libxcb-cursor.so.0")
    monkeypatch.setattr(system.shutil, "which", lambda name: None)
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.delenv("QT_QPA_PLATFORM", raising=False)
    assert system.build_install_command() == ["apt-get", "install", "-y", "libxcb-cursor0"]
