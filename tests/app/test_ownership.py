"""Window tests that saved work is never lost and that the primary result changes only on request."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PySide6.QtCore import Qt

from cfci_app.model.display import Overlay
from cfci_app.panels.cohort_comparison import CohortComparisonDialog
from cfci_app.render.comparison import format_column_heading
from cfci_app.storage.case_store import CaseStore
from cfci_core.cases.label_maps import read_labels
from cfci_core.errors import CfciError
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import update_volumes_table
from cfci_core.labels import Convention, Label, Region
from cfci_core.models import registry
from tests.app.conftest import get_volume_ml, paint_stroke, to_rgb_array, to_view_position
from tests.builders import read_csv_rows, save_nifti

LEFT_BUTTON = Qt.MouseButton.LeftButton


@pytest.fixture
def study_directory(tmp_path, demo_directory, other_directory):
    for directory in (demo_directory, other_directory):
        shutil.copytree(directory, tmp_path / "study" / directory.name)
    return tmp_path / "study"


def write_batch_results(result, directory):
    ResultsDirectory(directory).write(result, Convention.BRATS2020)
    update_volumes_table(ResultsDirectory(directory))
    return directory


def test_comparison_never_sets_primary_result(driver, tmp_path, demo_directory, result):
    models = [registry.locate_model(f"ablation-{name}") for name in ("baseline", "full")]
    driver.open_directory(demo_directory)
    driver.controllers.segmentation.compare_models(models)
    driver.wait_until_idle()
    driver.run_command("export_labels")
    assert driver.statuses == ["unsegmented"]
    assert driver.last_file_dialog == (
        "Export labels: ablation-baseline, NOT the result of demo",
        "demo_ablation-baseline.nii.gz",
    )
    driver.open_directory(demo_directory)
    assert (len(driver.case_state.session.result_items), driver.case_state.session.primary) == (2, None)

    driver.open_with_result(demo_directory, result)
    driver.controllers.segmentation.compare_models(models)
    driver.wait_until_idle()
    driver.run_command("export_labels")
    assert driver.last_file_dialog == ("Export labels: default, the result of demo", "demo.nii.gz")
    driver.press_keys("}")
    assert driver.case_state.session.primary.name == "default"
    driver.click(driver.window.statistics_panel.make_primary_button)
    assert driver.case_state.session.primary is driver.case_state.session.displayed_item
    assert driver.case_state.session.primary.name.startswith("ablation")
    driver.run_command("discard")
    assert driver.statuses == ["unsegmented"]


def test_result_arriving_during_stroke_moves_neither_cursor_nor_stroke(ui_driver, demo_directory, result):
    ui_driver.open_directory(demo_directory)
    ui_driver.press_keys("B")
    axial, initial_cursor = ui_driver.window.view_grid.slice_views[0], ui_driver.cursor_index
    ui_driver.qtbot.mousePress(axial, LEFT_BUTTON, pos=to_view_position(axial, 110, 60))
    ui_driver.controllers.results.add_result(ui_driver.case_state, "default", result, make_primary=True)
    ui_driver.wait_until_idle()
    ui_driver.qtbot.mouseMove(axial, to_view_position(axial, 120, 60))
    ui_driver.qtbot.mouseRelease(axial, LEFT_BUTTON, pos=to_view_position(axial, 120, 60))
    ui_driver.wait_until_idle()
    painted_coordinates = np.argwhere(ui_driver.case_state.session.primary.result.labels)
    assert (ui_driver.cursor_index, len(painted_coordinates), set(painted_coordinates[:, 2])) == (
        initial_cursor,
        99,
        {initial_cursor[2]},
    )


def test_unsaved_edits_on_full_disk_survive_case_switch_and_are_exported(
    ui_driver, tmp_path, study_directory, result, monkeypatch
):
    def raise_disk_full(self, snapshot):
        raise CfciError("No space left on device")

    ui_driver.open_with_result(study_directory, result)
    monkeypatch.setattr(CaseStore, "save", raise_disk_full)
    paint_stroke(ui_driver)
    edited_labels = ui_driver.case_state.result.labels
    ui_driver.press_keys(".")
    ui_driver.run_command("export_all", tmp_path / "out")
    assert np.array_equal(read_labels(tmp_path / "out/demo.nii.gz").labels, edited_labels)
    ui_driver.press_keys(",")
    assert np.array_equal(ui_driver.case_state.result.labels, edited_labels)
    ui_driver.press_keys("Ctrl+Z")
    assert np.array_equal(ui_driver.case_state.result.labels, result.labels)


@pytest.mark.parametrize(("button_text", "expected_status"), [("Go back", "accepted"), ("Carry", "edited")])
def test_selecting_another_scan_offers_to_revert_or_transfer_saved_work(
    ui_driver, study_directory, result, button_text, expected_status
):
    ui_driver.open_with_result(study_directory, result)
    paint_stroke(ui_driver)
    ui_driver.press_keys("Ctrl+K")
    edited_labels, t2_selector = (
        ui_driver.case_state.result.labels,
        ui_driver.window.case_panel.scan_selectors["T2"],
    )
    ui_driver.dialog_path = study_directory / "other/other_t2.nii.gz"
    t2_selector.activated.emit(t2_selector.findText("Another file…"))
    ui_driver.wait_until_idle()
    assert ("earlier scans" in ui_driver.banner_text, ui_driver.statuses[0]) == (True, "unsegmented")
    ui_driver.click_banner_button(button_text)
    assert (ui_driver.statuses[0], np.array_equal(ui_driver.case_state.result.labels, edited_labels)) == (
        expected_status,
        True,
    )
    ui_driver.open_directory(study_directory)
    assert (ui_driver.statuses[0], np.array_equal(ui_driver.case_state.result.labels, edited_labels)) == (
        expected_status,
        True,
    )


def test_scan_replaced_on_disk_warns_about_saved_work(ui_driver, study_directory, result):
    ui_driver.open_with_result(study_directory, result)
    paint_stroke(ui_driver)
    shutil.copy(study_directory / "other/other_t2.nii.gz", study_directory / "demo/demo_t2.nii.gz")
    ui_driver.open_directory(study_directory)
    assert "was done on other scans" in ui_driver.banner_text


def test_discarded_batch_result_stays_discarded_until_reloaded(ui_driver, tmp_path, study_directory, result):
    write_batch_results(result, tmp_path / "batch")
    ui_driver.open_directory(study_directory)
    ui_driver.run_command("export_all", tmp_path / "final/all")
    assert (ui_driver.statuses[0], "1 of 2 cases" in ui_driver.status_message) == ("automatic", True)
    ui_driver.run_command("discard")
    ui_driver.press_keys(".")
    ui_driver.run_command("export_all", tmp_path / "final/all")
    assert not (tmp_path / "final/all/demo.nii.gz").exists()
    assert [(row["status"], row["WT_ml"]) for row in read_csv_rows(tmp_path / "final/all/volumes.csv")] == [
        ("unsegmented", "")
    ] * 2
    ui_driver.open_directory(study_directory)
    assert (ui_driver.statuses[0], ui_driver.case_state.result) == ("unsegmented", None)
    ui_driver.run_command("batch", tmp_path / "batch")
    assert ui_driver.statuses[0] == "automatic"


@pytest.mark.parametrize("corrected", [False, True])
def test_loaded_batch_result_is_added_and_never_replaces_edited_primary(
    ui_driver, tmp_path, study_directory, result, corrected
):
    batch_result = replace(result, labels=result.labels[::-1], probabilities=None)
    write_batch_results(batch_result, tmp_path / "far/batch")
    ui_driver.open_with_result(study_directory, result)
    if corrected:
        paint_stroke(ui_driver)
    window_result = ui_driver.case_state.result
    ui_driver.run_command("batch", tmp_path / "far/batch")
    assert len(ui_driver.case_state.session.result_items) == 2
    assert np.array_equal(
        ui_driver.case_state.session.primary.result.labels,
        (window_result if corrected else batch_result).labels,
    )
    ui_driver.run_command("batch", tmp_path / "far")
    assert "holds no results" in ui_driver.banner_text


def test_lesion_relabelling_respects_only_over(ui_driver, demo_directory, result):
    ui_driver.open_with_result(demo_directory, result)
    tc_ml, wt_ml = get_volume_ml(ui_driver, Region.TC), get_volume_ml(ui_driver)
    ui_driver.controllers.editing.update_settings(label=Label.NCR, only_over=Label.ET)
    ui_driver.click(ui_driver.select_tab(ui_driver.window.edit_panel).relabel_button)
    assert [get_volume_ml(ui_driver, region) for region in (Region.ET, Region.NCR, Region.WT)] == [
        0,
        tc_ml,
        wt_ml,
    ]


def test_undo_history_pins_and_figure_rows_survive_case_switch(ui_driver, study_directory, result):
    ui_driver.open_with_result(study_directory, result)
    paint_stroke(ui_driver)
    paint_stroke(ui_driver, (110, 80), (120, 80))
    edited_labels = ui_driver.case_state.result.labels
    ui_driver.press_keys("Ctrl+Z")
    ui_driver.press_keys("K")
    ui_driver.run_command("figure_row")
    pin = ui_driver.case_state.session.pins[0]
    ui_driver.press_keys(".")
    assert ui_driver.case_state.session.pins == ()
    ui_driver.press_keys(",")
    [restored_pin] = ui_driver.case_state.session.pins
    assert (restored_pin.title, len(ui_driver.workspace.figure.rows)) == (pin.title, 1)
    assert np.array_equal(to_rgb_array(restored_pin.image), to_rgb_array(pin.image))
    for keys, expected_labels in (("Ctrl+Y", edited_labels), ("Ctrl+Z", None), ("Ctrl+Z", result.labels)):
        ui_driver.press_keys(keys)
        assert expected_labels is None or np.array_equal(ui_driver.case_state.result.labels, expected_labels)


def test_closing_cohort_comparison_does_not_cancel_segment_all(driver, study_directory):
    (study_directory / "other/other_t2.nii.gz").unlink()
    driver.open_directory(study_directory)
    panel = driver.select_tab(driver.window.compare_panel)
    panel.select_models([registry.locate_model("ablation-baseline"), registry.locate_model("ablation-full")])
    driver.click(panel.cohort_button, wait=False)
    driver.click(driver.window.cohort_panel.queue_button, wait=False)
    driver.qtbot.waitUntil(
        lambda: driver.window.findChild(CohortComparisonDialog) is not None, timeout=60_000
    )
    driver.window.findChild(CohortComparisonDialog).close()
    driver.wait_until_idle()
    assert driver.statuses == ["automatic", "unsegmented"]
    driver.click_banner_button("Segment them with the scans that there are")
    assert driver.statuses == ["automatic", "automatic"]


def test_wt_only_reference_is_scored_and_labelled_as_wt(
    ui_driver, tmp_path, demo_directory, demo_case, truth, result
):
    directory = shutil.copytree(demo_directory, tmp_path / "demo", ignore=shutil.ignore_patterns("*seg*"))
    save_nifti(directory / "demo_wt_mask.nii.gz", (truth > 0).astype("u1"), demo_case.grid.affine)
    ui_driver.open_with_result(directory, result)
    wt_cell, *subregion_cells = (
        ui_driver.window.statistics_panel.reference_table.get_cell_text(0, column) for column in (1, 2, 3)
    )
    assert (float(wt_cell) > 0.8, subregion_cells) == (True, ["–", "–"])
    assert ui_driver.window.view_grid.legend.text().replace("&nbsp;", " ").endswith("Reference WT")
    assert format_column_heading(ui_driver.case_state.reference, [])[1] == "whole tumour only"
    ui_driver.controllers.viewing.update_settings(overlay=Overlay.ERRORS, region=Region.ET)
    assert "WT: false positive" in ui_driver.window.view_grid.legend.text().replace("&nbsp;", " ")
