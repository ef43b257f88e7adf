import csv
import errno
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import pyvista as pv
from PySide6.QtCore import QPoint, Qt
from PySide6.QtWidgets import QLabel

from cfci_app.model.display import Plane
from cfci_app.storage import paths
from cfci_app.views.series_dialog import SeriesDialog
from cfci_core.cases.label_maps import read_labels
from cfci_core.discovery.layout import find_case
from cfci_core.labels import Label, Region
from tests.app.conftest import get_volume_ml, paint_stroke, to_view_position
from tests.builders import SMALL_VOLUMES, get_scan_volumes, save_series, save_study, stack_probabilities

needs_poppler = pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler-utils")


@pytest.mark.in_3d
def test_brush_polygon_eraser_lesion_deletion_and_undo(ui_driver, demo_directory, result):
    ui_driver.open_with_result(demo_directory, result)
    panel, axial, initial_ml = (
        ui_driver.window.statistics_panel,
        ui_driver.window.view_grid.slice_views[0],
        get_volume_ml(ui_driver),
    )
    painted_count = paint_stroke(ui_driver)
    assert get_volume_ml(ui_driver) == pytest.approx(initial_ml + painted_count / 1000)
    assert panel.result_selector.currentText() == "default (edited)"
    assert panel.region_table.get_cell_text(4, 2) == panel.region_table.get_cell_text(4, 5) == "–"
    assert np.count_nonzero(result.labels) / 1000 == initial_ml

    ui_driver.controllers.editing.update_settings(label=Label.CAVITY, only_over=Label.BACKGROUND)
    ui_driver.press_keys("P")
    for corner in ((99.5, 49.5), (129.5, 49.5), (129.5, 69.5), (99.5, 69.5), (99.5, 49.5)):
        ui_driver.click(axial, to_view_position(axial, *corner))
    assert np.count_nonzero(ui_driver.case_state.result.labels == Label.CAVITY) == 600 - painted_count
    assert get_volume_ml(ui_driver) == pytest.approx(initial_ml + painted_count / 1000)

    ui_driver.press_keys("E")
    ui_driver.controllers.editing.update_settings(only_over=Label.ED)
    ui_driver.click(axial, to_view_position(axial, 115, 60))
    assert get_volume_ml(ui_driver) == pytest.approx(initial_ml + (painted_count - 29) / 1000)

    ui_driver.click(panel.lesion_table.viewport(), QPoint(20, 8))
    ui_driver.controllers.editing.update_settings(only_over=Label.CAVITY)
    ui_driver.press_keys("Del")
    assert "Only over" in ui_driver.banner_text
    ui_driver.controllers.editing.update_settings(only_over=None)
    ui_driver.press_keys("Del")
    assert get_volume_ml(ui_driver, Region.ET) == 0
    for _ in range(4):
        ui_driver.press_keys("Ctrl+Z")
    assert np.array_equal(ui_driver.case_state.result.labels, result.labels)
    assert panel.result_selector.currentText() == "default"
    ui_driver.press_keys("Ctrl+Y")
    assert get_volume_ml(ui_driver) == pytest.approx(initial_ml + painted_count / 1000)


def test_saved_work_survives_crash_and_concurrent_windows_do_not_overwrite_it(
    ui_driver, demo_directory, result
):
    ui_driver.open_with_result(demo_directory, result)
    paint_stroke(ui_driver)
    ui_driver.window.case_panel.notes_edit.setPlainText("first")
    ui_driver.wait_until_idle()
    first_controllers, first_result = ui_driver.controllers, ui_driver.case_state.result
    ui_driver.start_window()  # the first window stays open
    ui_driver.open_directory(demo_directory)
    assert np.array_equal(ui_driver.case_state.result.labels, first_result.labels)
    assert np.array_equal(ui_driver.case_state.result.original_labels, result.labels)
    assert np.allclose(
        stack_probabilities(ui_driver.case_state.result), stack_probabilities(result), atol=1e-5
    )
    assert (ui_driver.case_state.result.origin, ui_driver.window.case_panel.notes_edit.toPlainText()) == (
        result.origin,
        "first",
    )

    paint_stroke(ui_driver, (110, 80), (120, 80))
    second_result = ui_driver.case_state.result
    first_controllers.editing.paint_stroke(
        first_controllers.workspace.current, Plane.AXIAL, "T1ce", (100, 40), (100, 40)
    )
    first_controllers.editing.commit()
    ui_driver.qtbot.waitUntil(lambda: not first_controllers.is_busy, timeout=20_000)
    ui_driver.start_window()
    ui_driver.open_directory(demo_directory)
    saved_labels = {item.result.labels.tobytes() for item in ui_driver.case_state.session.result_items}
    assert saved_labels == {
        second_result.labels.tobytes(),
        first_controllers.workspace.current.result.labels.tobytes(),
    }


@pytest.mark.parametrize("is_newer_format", [False, True])
def test_unreadable_saved_work_is_reported_and_not_modified(
    ui_driver, demo_directory, result, is_newer_format
):
    ui_driver.open_with_result(demo_directory, result)
    ui_driver.window.close()
    path = next(paths.get_work_directory().glob("*/case.json" if is_newer_format else "*/*.result"))
    path.write_bytes(
        content := json.dumps({"format": 99}).encode() if is_newer_format else path.read_bytes()[:-200]
    )
    ui_driver.start_window()
    ui_driver.open_directory(demo_directory)
    assert ("newer version" if is_newer_format else "damaged") in ui_driver.banner_text
    paint_stroke(ui_driver)
    assert path.read_bytes() == content


def test_full_disk_is_reported_and_save_is_retried_on_close(
    ui_driver, demo_directory, other_directory, result, monkeypatch
):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    ui_driver.open_with_result(demo_directory, result)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        paint_stroke(ui_driver)
        edited_result = ui_driver.case_state.result
        assert "No space left" in ui_driver.banner_text
        ui_driver.open_directory(other_directory)
        ui_driver.confirm_response = False
        assert not ui_driver.window.close()
        assert "demo could not be saved" in ui_driver.confirm_prompts[0]
    assert ui_driver.window.close()
    ui_driver.start_window()
    ui_driver.open_directory(demo_directory)
    assert np.array_equal(ui_driver.case_state.result.labels, edited_result.labels)


def test_cohort_statuses_and_edits_survive_restart_and_are_exported(
    driver, tmp_path, demo_directory, other_directory, cfci
):
    for name, directory in {"a": demo_directory, "b": other_directory, "c": other_directory}.items():
        shutil.copytree(directory, tmp_path / "study" / name)
    (tmp_path / "study/c/other_t2.nii.gz").write_bytes(b"")
    cfci("segment", tmp_path / "study/a", "-o", tmp_path / "results")
    driver.open_directory(tmp_path / "study")
    assert driver.statuses == ["automatic", "unsegmented", "unsegmented"]
    assert driver.window.statistics_panel.region_table.get_cell_text(4, 3).endswith("%")
    edited_ml = get_volume_ml(driver) + paint_stroke(driver) / 1000
    driver.click(driver.window.cohort_panel.queue_button)
    driver.press_keys(".")
    driver.click(driver.window.statistics_panel.accepted_checkbox, QPoint(8, 10))
    driver.window.close()

    driver.start_window()
    driver.open_directory(tmp_path / "study")
    assert driver.statuses == ["edited", "accepted", "failed"]
    driver.dialog_path = tmp_path / "final"
    driver.click(driver.window.cohort_panel.export_button)
    with (tmp_path / "final/volumes.csv").open() as file:
        row_a, row_b, row_c = csv.DictReader(file)
    assert (row_a["status"], float(row_a["WT_ml"]), row_a["model"]) == (
        "edited",
        pytest.approx(edited_ml),
        "default",
    )
    assert (row_b["status"], row_b["side"], row_c["status"], row_c["WT_ml"]) == (
        "accepted",
        "right",
        "failed",
        "",
    )
    assert "other_t2.nii.gz: the file is empty" in row_c["error"]
    assert "2 of 3 cases" in driver.status_message
    assert "Failed: 1" in driver.banner_text
    assert np.count_nonzero(read_labels(tmp_path / "final/a.nii.gz").labels) == round(1000 * edited_ml)


def test_post_treatment_flag_withholds_estimates(ui_driver, real_directory, real_result):
    ui_driver.open_with_result(real_directory, real_result)
    wt_statistics = ui_driver.case_state.session.displayed_item.statistics[Region.WT]
    assert wt_statistics.volume_interval_ml[0] < wt_statistics.volume_ml < wt_statistics.volume_interval_ml[1]
    assert 0.7 < wt_statistics.expected_dice < 1
    ui_driver.click(ui_driver.window.segment_panel.post_treatment_checkbox, QPoint(8, 10))
    assert ui_driver.case_state.session.displayed_item.statistics[Region.WT].expected_dice is None
    assert "may have been treated" in ui_driver.window.statistics_panel.caveats_label.text()


@pytest.mark.in_3d
def test_empty_result_shows_no_tumour_headline(ui_driver, demo_directory, demo_case, result):
    ui_driver.open_with_result(
        demo_directory, result.from_labels(demo_case, np.zeros_like(result.labels), "empty")
    )
    assert ui_driver.window.statistics_panel.headline_label.text() == "No tumour found"


def test_exported_mesh_is_closed_and_matches_label_volume(ui_driver, tmp_path, demo_directory, result):
    ui_driver.open_with_result(demo_directory, result)
    ui_driver.run_command("stl", tmp_path)
    mesh = pv.read(tmp_path / "demo_WT.stl")
    assert mesh.volume / 1000 == pytest.approx(get_volume_ml(ui_driver), rel=0.02)
    assert (mesh.n_open_edges, mesh.center[0] > 15) == (0, True)  # in LPS, left is positive


@needs_poppler
@pytest.mark.in_3d
def test_report_has_extractable_text_and_escapes_user_markup(ui_driver, tmp_path, demo_directory, result):
    ui_driver.open_with_result(shutil.copytree(demo_directory, tmp_path / "<b>x&amp;y"), result)
    ui_driver.window.case_panel.notes_edit.setPlainText("<h1>=SUM(A1)</h1> Müller")
    ui_driver.press_keys("K")
    ui_driver.run_command("report", tmp_path / "report")
    text = subprocess.check_output(["pdftotext", "-layout", tmp_path / "report.pdf", "-"], text=True)
    for expected_text in (
        "<b>x&amp;y",
        "<h1>=SUM(A1)</h1> Müller",
        f"{get_volume_ml(ui_driver):.1f} mL",
        "Pinned",
        "Synthetic",
    ):
        assert expected_text in text
    for expected_text in ("untreated adult glioma", "M parameters", "Research use only"):
        assert expected_text in " ".join(text.split())


def test_series_selection_and_case_name_persist_for_batch_runs(ui_driver, tmp_path):
    study_uid = save_study(tmp_path / "export", SMALL_VOLUMES)
    save_series(tmp_path / "export", SMALL_VOLUMES["t2"], 9, "COR FLAIR", study_uid)
    save_series(tmp_path / "export", SMALL_VOLUMES["t1"], 10, "ADC", study_uid, SeriesTime="104200")
    ui_driver.open_directory(tmp_path / "export")
    assert (
        ui_driver.banner_text,
        "and not 9: COR FLAIR" in ui_driver.window.case_panel.summary_label.text(),
    ) == ("", True)
    ui_driver.run_command("series")
    series_dialog = ui_driver.window.findChild(SeriesDialog)
    tiles = {source.name: tile for source, tile in series_dialog.tiles.items()}
    assert [tile.thumbnail_button.icon().isNull() for tile in tiles.values()] == [False] * 6
    assert "Axial · 3 mm · 10:42" in [label.text() for label in tiles["10: ADC"].findChildren(QLabel)]
    ui_driver.click(tiles["10: ADC"].thumbnail_button)
    assert np.array_equal(
        series_dialog.preview_view.case_state.layers["10: ADC"].data, SMALL_VOLUMES["t1"].data
    )
    ui_driver.click(tiles["9: COR FLAIR"].modality_buttons["FLAIR"])
    assert ui_driver.case_state.case.scans["FLAIR"].name == "9: COR FLAIR"
    series_dialog.close()
    ui_driver.window.case_panel.name_edit.setText("P 07")
    ui_driver.qtbot.keyClick(ui_driver.window.case_panel.name_edit, Qt.Key.Key_Return)
    ui_driver.wait_until_idle()
    case_files = find_case(tmp_path / "export")
    assert (case_files.name, ui_driver.case_state.case.name, case_files.selected_sources["FLAIR"].name) == (
        "P-07",
        "P-07",
        "9: COR FLAIR",
    )


def test_study_without_series_descriptions_opens_and_restores_saved_work(driver, tmp_path, demo_case):
    for series_number, name in enumerate(("t1", "t2", "flair", "t1ce"), 1):
        save_series(
            tmp_path / "export",
            get_scan_volumes(demo_case)[name].average_pool((1, 1, 3)),
            series_number,
            "",
            "1.2.3",
        )
    driver.open_directory(tmp_path / "export")
    driver.click(driver.window.segment_panel.segment_button)
    assert (driver.case_state.case.anchor.name, driver.statuses) == ("4:", ["automatic"])
    driver.window.close()
    driver.start_window()
    driver.open_directory(tmp_path / "export")
    assert (driver.case_state.case.anchor.name, driver.statuses) == ("4:", ["automatic"])
