import csv
import shutil
import sys

import numpy as np
import pytest
from PySide6.QtCore import QPoint
from PySide6.QtGui import QImage

from cfci_app import exception_hook
from cfci_app.model.display import Layout, Overlay
from cfci_app.panels.cohort_comparison import CohortComparisonDialog
from cfci_app.storage import paths
from cfci_core.geometry import resample
from cfci_core.io import nifti
from cfci_core.labels import Region
from cfci_core.measure.scores import compute_dice
from cfci_core.models import registry
from tests.app.conftest import to_rgb_array
from tests.builders import save_case, simulate_raw_scans


def segment_until_stage(driver, stage):
    reported_stages = []
    driver.controllers.worker.progressed.connect(lambda name, fraction: reported_stages.append(name))
    driver.click(driver.window.segment_panel.segment_button, wait=False)
    driver.qtbot.waitUntil(lambda: stage in reported_stages, timeout=90_000)


def test_segmentation_handles_cancel_worker_crash_case_switch_and_close(
    driver, demo_directory, other_directory
):
    driver.open_directory(demo_directory)
    driver.click(driver.window.segment_panel.segment_button, wait=False)
    driver.click(driver.window.segment_panel.cancel_button)
    assert driver.case_state.session.result_items == ()

    driver.run_command("thorough")
    segment_until_stage(driver, "Running the network")
    driver.click(driver.window.segment_panel.cancel_button)
    assert driver.case_state.session.result_items == ()

    segment_until_stage(driver, "Running the network")
    driver.controllers.worker.process.kill()
    driver.wait_until_idle()
    assert "ended unexpectedly" in driver.banner_text

    segment_until_stage(driver, "Running the network")
    driver.open_directory(other_directory)
    assert driver.case_state.session.result_items == ()
    driver.run_command("thorough")
    driver.click(driver.window.segment_panel.segment_button)
    assert [item.statistics[Region.WT].side for item in driver.case_state.session.result_items] == ["right"]

    driver.run_command("thorough")
    segment_until_stage(driver, "Running the network")
    assert driver.window.close()


def test_banner_reports_input_errors_and_offers_remedy(driver, tmp_path, demo_directory):
    directory = shutil.copytree(demo_directory, tmp_path / "c")
    for old_suffix, new_suffix in (("t2", "x"), ("flair", "t2"), ("x", "flair")):
        (directory / f"demo_{old_suffix}.nii.gz").rename(directory / f"demo_{new_suffix}.nii.gz")
    driver.open_directory(directory)
    driver.click(driver.window.segment_panel.segment_button)
    assert ("exchanged" in driver.banner_text, "--" in driver.banner_text, driver.case_state.result) == (
        True,
        False,
        None,
    )
    driver.click(driver.window.banner.buttons[0])
    driver.open_directory(directory)
    assert driver.window.case_panel.scan_selectors["T2"].currentText() == "demo_flair.nii.gz"

    driver.window.case_panel.scan_selectors["T1ce"].activated.emit(0)
    driver.wait_until_idle()
    assert (driver.window.segment_panel.segment_button.text(), driver.banner_text) == (
        "Segment without T1ce",
        "",
    )
    driver.click(driver.window.segment_panel.segment_button)
    assert [driver.window.statistics_panel.region_table.get_cell_text(row, 1) for row in range(4)] == [
        "–"
    ] * 4

    shutil.copy(directory / "demo_t1ce.nii.gz", directory / "demo_t1.nii.gz")
    driver.run_command("thorough")
    driver.click(driver.window.segment_panel.segment_button)
    assert "changed on disk" in driver.banner_text


@pytest.mark.in_3d
def test_raw_scans_are_displayed_aligned_with_brain_mask_and_usable_contrast(driver, tmp_path, demo_case):
    driver.open_directory(save_case(tmp_path / "raw", simulate_raw_scans(demo_case)))
    driver.qtbot.waitUntil(lambda: driver.case_state.brain_mask is not None, timeout=120_000)
    driver.wait_until_idle()
    flair, expected_flair = (
        driver.case_state.layers["FLAIR"],
        resample(demo_case.scans["FLAIR"].volume, driver.case_state.case.grid),
    )
    assert np.corrcoef(flair.data[expected_flair > 0], expected_flair[expected_flair > 0])[0, 1] > 0.7
    assert 0.25 < np.interp(np.median(expected_flair[expected_flair > 0]), flair.window, (0, 1)) < 0.75
    assert compute_dice(driver.case_state.brain_mask.data, expected_flair > 0) > 0.93

    driver.run_command("prepared", tmp_path)
    mask, aligned = (
        nifti.read_image(tmp_path / f"raw_{suffix}.nii.gz").volume
        for suffix in ("brain_mask", "flair_aligned")
    )
    assert np.array_equal(mask.data, driver.case_state.brain_mask.data)
    assert np.corrcoef(aligned.data[expected_flair > 0], expected_flair[expected_flair > 0])[0, 1] > 0.7


@pytest.mark.unpatched
def test_model_comparison_views_tables_and_exports(driver, tmp_path, demo_directory):
    driver.window.resize(1920, 1080)
    driver.open_directory(demo_directory)
    panel, views = driver.select_tab(driver.window.compare_panel), driver.window.view_grid
    driver.click(panel.ablation_buttons["4"])
    assert [item.name for item in views.columns] == [
        "reference",
        *(f"ablation-{variant}" for variant in ("parallel-scff", "mfc", "mfi", "full")),
    ]
    table = driver.window.comparison_table
    assert [table.get_cell_text(row, 0) for row in range(4)] == ["SCFF alone", "+ MFC", "+ MFI", "+ MFCI"]
    assert "+ MFC</b>" in views.headers[views.columns[2]].text()
    scores = [item.scores[Region.WT].dice for item in driver.case_state.session.compared_items]
    assert table.get_cell_text(int(np.argmax(scores)), 4) == f"★ {max(scores):.3f}"
    assert "within the seeds' noise" in table.caption.text()
    assert len({view.y() for view in views.slice_views}) == 2

    first_view, *_, last_view = views.slice_views
    driver.click(last_view, last_view.frame.to_screen((60, 110)).toPoint())
    assert first_view.voxel[:2] == (60, 110)
    driver.press_keys("J")
    assert (
        len(
            {
                bool(item.result.labels[driver.cursor_index])
                for item in driver.case_state.session.compared_items
            }
        )
        == 2
    )

    label_overlay_pixels = to_rgb_array(last_view.grab().toImage())
    driver.controllers.viewing.update_settings(overlay=Overlay.SELECTION)
    driver.wait_until_idle()
    assert "One half is clear" in views.legend.text().replace("&nbsp;", " ")
    assert "most selective" in driver.display.selection
    assert not np.array_equal(label_overlay_pixels, to_rgb_array(last_view.grab().toImage()))
    driver.controllers.viewing.update_settings(overlay=Overlay.LABELS)

    driver.click(panel.consensus_button)
    assert driver.case_state.session.displayed_item.scores[Region.WT].dice > 0.8
    driver.run_command("figure_row")
    driver.run_command("figure_row")
    driver.run_command("figure", tmp_path / "figure.png")
    assert round(QImage(str(tmp_path / "figure.png")).dotsPerMeterX() * 0.0254) == 300
    driver.run_command("comparison", tmp_path)
    with (tmp_path / "demo_comparison.csv").open() as file:
        assert len(list(csv.DictReader(file))) == len(list(tmp_path.glob("demo_*.nii.gz"))) == 5
    driver.controllers.viewing.update_settings(layout=Layout.COMPARE_3D)
    driver.wait_until_idle()
    cells = views.volume_view.scene.compute_viewport_rects(views.volume_view.size())
    assert (len(cells), len({cell.top() for cell in cells})) == (6, 2)
    for cell in (to_rgb_array(views.volume_view.grab(cell_rect.toRect()).toImage()) for cell_rect in cells):
        assert (cell[..., 1] > cell[..., 0] + 15).sum() > 100
    driver.run_command("report", tmp_path / "report.pdf")
    assert "Wrote" in driver.window.statusBar().currentMessage()

    (tmp_path / "bad.safetensors").write_bytes(b"nonsense")
    cached_result = driver.case_state.session.compared_items[3].result
    panel.select_models(
        [
            tmp_path / "bad.safetensors",
            registry.locate_model("ablation-full"),
            registry.locate_model("default"),
        ]
    )
    driver.click(panel.compare_button)
    results = {item.name: item.result for item in driver.case_state.session.compared_items}
    assert (results["ablation-full"], results["bad"], results["default"] is None) == (
        cached_result,
        None,
        False,
    )
    assert "bad: Cannot load" in driver.banner_text
    assert (driver.case_state.session.primary, driver.case_state.session.displayed_item.name) == (
        None,
        "consensus",
    )


def test_cohort_comparison_opens_clicked_case(driver, tmp_path, demo_directory, other_directory):
    for directory in (demo_directory, other_directory):
        shutil.copytree(directory, tmp_path / "study" / directory.name)
    driver.open_directory(tmp_path / "study")
    panel = driver.select_tab(driver.window.compare_panel)
    panel.select_models([registry.locate_model("ablation-baseline"), registry.locate_model("ablation-full")])
    driver.click(panel.cohort_button)
    dialog = driver.window.findChild(CohortComparisonDialog)
    driver.qtbot.waitUntil(lambda: dialog.case_table.rowCount() == 2)
    assert dialog.paired_table.get_cell_text(1, 1) == "2"
    driver.click(dialog.case_table.viewport(), QPoint(10, dialog.case_table.rowViewportPosition(1) + 4))
    assert (driver.case_state.case.name, len(driver.window.view_grid.columns)) == ("other", 3)
    axes = dialog.canvas.figure.axes[2]
    dialog.canvas.draw()
    x, y = axes.transData.transform(axes.lines[0].get_xydata()[1]) / dialog.canvas.devicePixelRatioF()
    driver.click(dialog.canvas, QPoint(round(x), round(dialog.canvas.height() - y)))
    assert driver.case_state.case.name == "demo"
    dialog.close()


@pytest.mark.qt_no_exception_capture
def test_unhandled_exception_is_shown_and_logged(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    shown_messages = []
    exception_hook.install_exception_hook(shown_messages.append)
    sys.excepthook(ValueError, ValueError("odd"), None)
    assert str(paths.get_log_path()) in shown_messages[0]
    assert "ValueError: odd" in paths.get_log_path().read_text()
