"""Window tests of follow-up, measurements, additional images, the cohort table, 3D export and the figure."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from PySide6.QtCore import QPoint, Qt

from cfci_app.model.cohort import Column
from cfci_app.panels.figure import FigureDialog
from cfci_app.storage import paths
from cfci_core.cases.annotations import compute_length_mm
from cfci_core.cases.result import Result
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.geometry import Volume
from cfci_core.io import nifti
from cfci_core.labels import Convention, Label, encode_labels
from cfci_core.modality import Modality
from cfci_core.models import registry
from cfci_core.workflows.loading import open_case
from tests.app.conftest import paint_stroke, to_rgb_array, to_view_position
from tests.builders import get_scan_volumes, save_case, save_nifti


def export_report_text(driver, tmp_path):
    driver.run_command("report", tmp_path / "report.pdf")
    return subprocess.run(["pdftotext", tmp_path / "report.pdf", "-"], capture_output=True, text=True).stdout


@pytest.mark.in_3d
def test_demo_follow_up_shows_visits_side_by_side(driver, tmp_path, demo_directory):
    (baseline_directory := paths.get_demo_directory() / "Synthetic_demo").mkdir(parents=True)
    for (
        path
    ) in demo_directory.iterdir():  # reuse it as the baseline, so that only the later visit is generated
        shutil.copy(path, baseline_directory / path.name.replace("demo_", "Synthetic_demo_"))
    driver.run_command("demo")
    assert not driver.window.segment_panel.post_treatment_checkbox.isChecked()
    driver.press_keys("F5")
    views, follow_up = driver.window.view_grid, driver.workspace.follow_up.data
    time_point = follow_up.measurements.time_points[1]
    assert (len(views.slice_views), time_point.new_lesions, time_point.beyond_noise["ET"]) == (2, 1, True)
    assert driver.statuses == ["automatic"] * 2
    baseline_t1, later_t1 = (visit.layers["T1"].data[:, :, 40:70] for visit in follow_up.visits)
    assert np.corrcoef(baseline_t1.ravel(), later_t1.ravel())[0, 1] > 0.97
    driver.window.follow_up_panel.lesion_table.cellClicked.emit(2, 0)
    assert [bool(visit.result.labels[driver.cursor_index]) for visit in follow_up.visits] == [False, True]

    driver.window.follow_up_panel.overlay_selector.activated.emit(1)
    assert "grew" in views.legend.text()
    driver.press_keys("L")
    displayed_cases = set()
    driver.qtbot.waitUntil(
        lambda: displayed_cases.add(views.slice_views[0].case_state) or len(displayed_cases) == 2
    )
    driver.press_keys("L")
    driver.run_command("export_visits", tmp_path)
    assert (
        json.loads((tmp_path / "Synthetic_demo_follow-up.json").read_bytes())["time_points"][1]["new_lesions"]
        == 1
    )
    assert "2 (new)" in export_report_text(driver, tmp_path)

    driver.press_keys("F2")
    paint_stroke(driver)
    assert driver.workspace.follow_up.data is None
    driver.press_keys(".")
    assert (
        driver.window.segment_panel.post_treatment_checkbox.isChecked(),
        driver.case_state.result.origin.settings.post_treatment,
    ) == (True, True)


def test_subject_can_be_assigned_and_visits_of_different_patients_are_rejected(
    driver, tmp_path, demo_directory, other_directory
):
    for directory in (demo_directory, other_directory):
        shutil.copytree(directory, tmp_path / "study" / directory.name)
    driver.open_directory(tmp_path / "study")
    assert not driver.window.command_bars.actions["visits"].isEnabled()
    driver.press_keys(".")
    panel = driver.select_tab(driver.window.case_panel)
    panel.subject_edit.setText("demo")
    panel.visit_edit.setText("month 3")
    driver.qtbot.keyClick(panel.visit_edit, Qt.Key.Key_Return)
    driver.wait_until_idle()
    driver.open_directory(tmp_path / "study")
    assert [row.source.name for row in driver.workspace.visits] == ["demo", "other"]
    driver.run_command("visits")
    assert ("different heads" in driver.banner_text, driver.statuses) == (True, ["unsegmented"] * 2)


def test_diameters_and_rulers_are_dragged_saved_and_reported(ui_driver, demo_directory, result, tmp_path):
    ui_driver.open_with_result(demo_directory, result)
    axial, grid = ui_driver.window.view_grid.slice_views[0], result.grid
    ui_driver.window.statistics_panel.lesion_table.cellClicked.emit(0, 0)
    initial_diameters = ui_driver.case_state.session.displayed_item.lesions[0].displayed_diameters[0]
    axial.grab()
    for ruler in axial._rulers:
        assert not result.labels[*np.rint(ruler.label_position).astype(int), ui_driver.cursor_index[2]]
    start, end = grid.to_index(initial_diameters.long)[:, :2]
    ui_driver.drag(axial, to_view_position(axial, *end), to_view_position(axial, *(end + (end - start) / 2)))
    ui_driver.press_keys("M")
    ui_driver.drag(axial, to_view_position(axial, 100, 60), to_view_position(axial, 130, 100))
    ui_driver.window.close()
    ui_driver.start_window()
    ui_driver.open_directory(demo_directory)
    item = ui_driver.case_state.session.displayed_item
    assert item.lesions[0].displayed_diameters[0].long_mm == pytest.approx(
        1.5 * initial_diameters.long_mm, abs=1.5
    )
    assert (length := compute_length_mm(*item.result.origin.rulers)) == pytest.approx(50, abs=1)
    text = export_report_text(ui_driver, tmp_path)
    assert (f"{length:.1f}" in text, "Moved by hand" in text, item.edited) == (True, True, False)
    ui_driver.run_command("clear_lines")
    assert item.lesions[0].displayed_diameters[0] == initial_diameters


def test_additional_image_is_restored_and_displayed_with_atlas(
    ui_driver, demo_directory, demo_case, result, tmp_path
):
    adc = demo_case.scans["T2"].volume.data * np.float32(2e-6)
    ui_driver.open_with_result(demo_directory, result)
    ui_driver.run_command("image", save_nifti(tmp_path / "adc.nii", adc, demo_case.grid.affine))
    ui_driver.open_directory(demo_directory)
    panel, axial = (
        ui_driver.window.statistics_panel.image_statistics,
        ui_driver.window.view_grid.slice_views[0],
    )
    assert panel.table.get_cell_text(0, 1) == f"{adc[result.labels == Label.NCR].mean():.4g}"
    assert "frontal" in ui_driver.window.readout.text()
    renderings = {to_rgb_array(axial.grab().toImage()).tobytes()}
    for change_display in (
        lambda: panel.colour_checkbox.click(),
        lambda: ui_driver.window.display_panel.atlas_selector.activated.emit(1),
    ):
        change_display()
        ui_driver.wait_until_idle()
        renderings.add(to_rgb_array(axial.grab().toImage()).tobytes())
    assert len(renderings) == 3
    assert "adc.nii, in its own units" in export_report_text(ui_driver, tmp_path)


@pytest.mark.in_3d
def test_cohort_table_sorts_filters_and_is_not_shifted_by_banner(
    ui_driver, demo_directory, demo_case, result, truth, tmp_path
):
    results_directory = ResultsDirectory(tmp_path / "out")
    for name, start_z in (("a", 0), ("b", 105), ("c", 100)):
        case = open_case(
            save_case(
                tmp_path / "study" / name,
                get_scan_volumes(demo_case)
                | {
                    "seg": Volume(encode_labels(truth, "brats2020"), demo_case.grid),
                    "t1": Volume(
                        demo_case.scans["T1"].volume.data
                        + np.int16(start_z) * (demo_case.scans["T1"].volume.data > 0),
                        demo_case.grid,
                    ),
                },
            )
        )
        truncated_labels = truth * (np.arange(truth.shape[2]) >= start_z)
        results_directory.write(
            Result.from_labels(case, truncated_labels.astype(np.uint8), "m").with_provenance(
                to_mni=result.origin.to_mni
            ),
            Convention.BRATS2020,
        )
    ui_driver.open_directory(tmp_path / "study")
    ui_driver.run_command("batch", results_directory.path)
    panel, cohort = ui_driver.window.cohort_panel, ui_driver.workspace.cohort
    panel.table_view.horizontalHeader().sectionClicked.emit(list(Column).index(Column.DICE))
    assert [row.source.name for row in cohort.visible_rows] == ["b", "c", "a"]
    ui_driver.press_keys(",")
    assert ui_driver.case_state.case.name == "c"
    table_position = panel.table_view.mapToGlobal(QPoint())
    ui_driver.controllers.notifications.show_error("Something")
    ui_driver.qtbot.keyClicks(panel.filter_edit, "dice < 0.99 auto")
    assert ([row.source.name for row in cohort.visible_rows], panel.table_view.mapToGlobal(QPoint())) == (
        ["b", "c"],
        table_position,
    )
    dice_column = list(Column).index(Column.DICE)
    assert (
        panel.table_view.isColumnHidden(dice_column),
        panel.table_view.horizontalScrollBar().maximum(),
    ) == (True, 0)
    ui_driver.window.splitter.setSizes([650, 300, 400])
    ui_driver.qtbot.waitUntil(lambda: not panel.table_view.isColumnHidden(dice_column))
    for row in cohort.rows:
        row.summary = None
    ui_driver.qtbot.waitUntil(lambda: panel.table_view.isColumnHidden(dice_column))
    ui_driver.run_command("export_reports", tmp_path / "all")
    assert len(list((tmp_path / "all").glob("*_report.pdf"))) == 3
    ui_driver.run_command("frequency", tmp_path / "map.nii.gz")
    assert np.unique(nifti.read_image(tmp_path / "map.nii.gz").volume.data).tolist() == pytest.approx(
        [0, 1 / 3, 2 / 3, 1]
    )


@pytest.mark.in_3d
def test_3d_view_preserves_label_colours_and_exports_png_and_gif(ui_driver, demo_directory, result, tmp_path):
    ui_driver.open_with_result(demo_directory, result)
    views = ui_driver.window.view_grid
    initial_pixels = to_rgb_array(views.capture_image(views.volume_view))
    red, green, blue = initial_pixels.reshape(-1, 3).T
    red_mask = (red > 120) & (red > 2 * blue)
    assert red_mask.sum() > 100
    assert np.median(green[red_mask] / red[red_mask]) < 0.3  # not orange
    ui_driver.run_command("save_3d", tmp_path / "large.png")
    ui_driver.run_command("save_gif", tmp_path / "turn.gif")
    assert max(Image.open(tmp_path / "large.png").size) == 2400
    with Image.open(tmp_path / "turn.gif") as animation:
        assert animation.n_frames == 48
    assert np.abs(to_rgb_array(views.capture_image(views.volume_view)) - initial_pixels).mean() < 1


def test_outlines_typed_contrast_and_light_box_layout(ui_driver, demo_directory, result):
    ui_driver.open_with_result(demo_directory, result)
    ui_driver.press_keys("O")
    ui_driver.press_keys("R")
    red, green, _ = to_rgb_array(ui_driver.window.view_grid.slice_views[0].grab().toImage())[:, :-20].T
    assert ((red == 240) & (green == 50)).sum() > 100
    contrast = ui_driver.select_tab(ui_driver.window.display_panel).contrast_controls
    contrast.window_width.setValue(400)
    contrast.level.setValue(500)
    assert ui_driver.case_state.windows["T1ce"] == (300, 700)
    ui_driver.press_keys("F6")
    tiles = ui_driver.window.view_grid.slice_views
    assert all(result.labels[..., tile.index].any() for tile in tiles)
    ui_driver.click(tiles[3], to_view_position(tiles[3], 50, 120))
    assert ui_driver.cursor_index == (50, 120, tiles[3].index)


def test_occlusion_changes_results_and_figure_omits_empty_columns(driver, demo_directory):
    driver.open_directory(demo_directory)
    driver.controllers.segmentation.set_model(registry.locate_model("ablation-full"))
    driver.run_command("probe")
    items = {item.name: item for item in driver.case_state.session.compared_items}
    assert list(items)[1:] == [*(f"without {modality}" for modality in Modality), "SCFF held at one half"]
    unoccluded = items["ablation-full"]
    assert items["without T1ce"].statistics["ET"].volume_ml < 0.5 * unoccluded.statistics["ET"].volume_ml
    assert not np.array_equal(items["SCFF held at one half"].result.labels, unoccluded.result.labels)
    assert driver.case_state.session.primary is None

    driver.run_command("figure_preview")
    dialog = driver.window.findChild(FigureDialog)
    driver.controllers.results.remove_result(driver.case_state, items["without T2"])
    driver.run_command("figure_row")
    dialog.column_titles.list_widget.item(0).setText("As scanned")
    dialog.column_titles.list_widget.setCurrentRow(0)
    driver.click(dialog.column_titles.move_later_button)
    headings = list(driver.workspace.figure.columns.values())
    assert (headings[:2], "without T2" in headings, "without T2" in dialog.note_label.text()) == (
        ["reference", "As scanned"],
        False,
        True,
    )
