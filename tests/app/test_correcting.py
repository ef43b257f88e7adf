"""Window tests of propagation, the drawing tools, brain mask editing, manual alignment and fine-tuning."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import scipy
from PySide6.QtCore import QPoint, Qt

from cfci_app.model.display import Plane
from cfci_app.panels.fine_tuning import FineTuningDialog
from cfci_core import labels
from cfci_core.editing import morphology
from cfci_core.geometry import Volume, resample
from cfci_core.labels import Label, Region
from tests.app.conftest import get_volume_ml, to_rgb_array, to_view_position
from tests.builders import add_simulated_skull, save_case


@pytest.fixture
def edit_driver(ui_driver, demo_directory, result):
    ui_driver.open_with_result(demo_directory, result)
    ui_driver.select_tab(ui_driver.window.edit_panel)
    return ui_driver


def count_voxels(driver, label):
    return np.count_nonzero(driver.case_state.session.displayed_item.labels == label)


def compute_dice(first_mask, second_mask):
    return (
        2
        * np.count_nonzero(first_mask & second_mask)
        / (np.count_nonzero(first_mask) + np.count_nonzero(second_mask))
    )


def drag_through_points(driver, view, points):
    driver.qtbot.mousePress(view, Qt.MouseButton.LeftButton, pos=to_view_position(view, *points[0]))
    for point in points[1:]:
        driver.qtbot.mouseMove(view, to_view_position(view, *point))
    driver.qtbot.mouseRelease(view, Qt.MouseButton.LeftButton, pos=to_view_position(view, *points[-1]))
    driver.wait_until_idle()


@pytest.mark.unpatched
def test_propagation_is_previewed_is_one_undo_step_and_preserves_reviewed_slices(
    driver, demo_directory, result
):
    initial_labels = np.where(result.labels == Label.NCR, np.uint8(Label.ED), result.labels)
    driver.open_with_result(demo_directory, replace(result, labels=initial_labels, probabilities=None))
    ncr_mask = result.labels == Label.NCR
    z = int(ncr_mask.sum((0, 1)).argmax())
    axial, preview_bar = driver.window.view_grid.slice_views[0], driver.window.view_grid.edit_preview_bar
    driver.click(axial.slider, QPoint(9, round(axial.slider.to_widget_y(z + 4))))
    assert driver.cursor_index[2] == z + 4
    driver.press_keys("T")
    assert driver.statuses == ["automatic"]
    driver.controllers.viewing.go_to_slice(driver.case_state, Plane.AXIAL, z)
    driver.press_keys("Space")
    assert "mend a slice" in driver.status_message

    driver.press_keys("C")
    driver.press_keys("Ctrl+1")
    driver.controllers.editing.update_settings(only_over=Label.ED)
    ncr_coordinates = np.argwhere(ncr_mask[..., z])
    drag_through_points(driver, axial, ncr_coordinates[scipy.spatial.ConvexHull(ncr_coordinates).vertices])
    corrected_labels = driver.case_state.result.labels
    assert driver.case_state.session.displayed_item.reviewed.list_slice_indices(2) == [z, z + 4]
    driver.press_keys("Space")
    assert driver.case_state.result.labels is corrected_labels
    added_ml = (count_voxels(driver, Label.NCR) - np.count_nonzero(corrected_labels == Label.NCR)) / 1000
    assert f"NCR +{added_ml:.1f} mL" in preview_bar.text_label.text()
    assert not driver.window.command_bars.actions["export_labels"].isEnabled()
    driver.press_keys("Esc")
    assert (preview_bar.isVisible(), driver.case_state.session.displayed_item.labels is corrected_labels) == (
        False,
        True,
    )

    driver.press_keys("Space")
    driver.press_keys("Return")
    propagated_labels = driver.case_state.result.labels
    assert compute_dice(propagated_labels == Label.NCR, ncr_mask) > 0.75
    assert np.array_equal(propagated_labels[..., [z, z + 4]], corrected_labels[..., [z, z + 4]])
    driver.press_keys("G")
    assert min(abs(driver.cursor_index[2] - reviewed_z) for reviewed_z in (z, z + 4)) > 3
    driver.press_keys("Space")
    assert "Nothing new" in driver.status_message

    driver.window.close()
    driver.start_window()
    driver.open_directory(demo_directory)
    assert driver.case_state.session.displayed_item.reviewed.list_slice_indices(2) == [z, z + 4]
    driver.press_keys("Ctrl+Z")
    assert np.array_equal(driver.case_state.result.labels, corrected_labels)
    driver.press_keys("Space")
    assert driver.workspace.proposal
    driver.press_keys("Ctrl+Z")
    driver.press_keys("Ctrl+Z")
    assert np.array_equal(driver.case_state.result.labels, initial_labels)
    assert driver.case_state.session.displayed_item.reviewed.list_slice_indices(2) == [z + 4]


def test_sphere_brush_spans_slices_and_neither_it_nor_scribble_marks_slice_reviewed(edit_driver, result):
    axial = edit_driver.window.view_grid.slice_views[0]
    edit_driver.press_keys("Shift+B")
    edit_driver.press_keys("+")
    edit_driver.click(axial, to_view_position(axial, 110, 60))
    radius = edit_driver.workspace.tools.radius_mm
    added_coordinates = np.argwhere(edit_driver.case_state.result.labels != result.labels)
    assert radius > 3
    assert len(added_coordinates) == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.1)
    edit_driver.press_keys("Q")
    edit_driver.click(axial, to_view_position(axial, 130, 60))
    review_marks = edit_driver.case_state.session.displayed_item.reviewed
    assert not review_marks.slices
    assert np.array_equal(
        review_marks.to_mask(result.grid.shape), edit_driver.case_state.result.labels != result.labels
    )


@pytest.mark.parametrize("use_intensity_range", [False, True])
def test_smart_brush_paints_only_one_tissue(ui_driver, demo_directory, demo_case, truth, use_intensity_range):
    ui_driver.open_directory(demo_directory)
    z = int((truth == Label.NCR).sum((0, 1)).argmax())
    ui_driver.controllers.viewing.go_to_slice(ui_driver.case_state, Plane.AXIAL, z)
    ncr_mask, t1ce = truth[..., z] == Label.NCR, demo_case.scans["T1ce"].volume.data[..., z]
    ui_driver.press_keys("W")
    ui_driver.controllers.editing.update_settings(radius_mm=float(np.sqrt(ncr_mask.sum() / np.pi) + 3))
    expected_mask = ncr_mask
    if use_intensity_range:
        expected_mask = truth[..., z] == Label.ET
        ui_driver.controllers.editing.update_settings(
            intensity_range=(float(np.quantile(t1ce[expected_mask], 0.05)), 1e9), radius_mm=25
        )
    axial = ui_driver.window.view_grid.slice_views[0]
    ui_driver.click(axial, to_view_position(axial, *np.argwhere(ncr_mask).mean(0)))
    assert compute_dice(ui_driver.case_state.result.labels[..., z] > 0, expected_mask) > 0.85


def test_component_tool_outlines_and_relabels_single_label(edit_driver, result):
    axial, z = edit_driver.window.view_grid.slice_views[0], edit_driver.cursor_index[2]
    x, y = np.argwhere(scipy.ndimage.binary_erosion(result.labels[..., z] == Label.ET))[0]
    edit_driver.press_keys("F")
    initial_pixels = to_rgb_array(axial.grab().toImage())
    edit_driver.qtbot.mouseMove(axial, to_view_position(axial, x, y))
    edit_driver.qtbot.waitUntil(
        lambda: (to_rgb_array(axial.grab().toImage()) != initial_pixels).any(2).sum() > 200
    )
    edit_driver.press_keys("Ctrl+4")
    edit_driver.click(axial, to_view_position(axial, x, y))
    changed_mask = edit_driver.case_state.result.labels != result.labels
    assert set(result.labels[changed_mask]) == {Label.ET}
    assert count_voxels(edit_driver, Label.CAVITY) > 0.95 * np.count_nonzero(result.labels == Label.ET)
    assert edit_driver.window.volume_bars.bars[-1].volume_ml == pytest.approx(changed_mask.sum() / 1000)


def test_cleanup_operations_are_previewed_and_one_undo_step_each(ui_driver, demo_directory, result, truth):
    truth = morphology.fill_holes(morphology.remove_islands(truth, result.grid, 0.1))
    noisy_labels = truth.copy()
    noisy_labels[100:102, 50:52, 60] = Label.ED
    hole_index = tuple(np.argwhere(scipy.ndimage.binary_erosion(truth == Label.ED, iterations=2))[0])
    noisy_labels[hole_index] = 0
    ui_driver.open_with_result(demo_directory, replace(result, labels=noisy_labels))
    ui_driver.press_keys("Shift+I")
    assert "ED \N{MINUS SIGN}0.004 mL" in ui_driver.window.view_grid.edit_preview_bar.text_label.text()
    ui_driver.press_keys("Shift+H")  # starting a second operation applies the previewed one
    ui_driver.press_keys("Return")
    assert np.array_equal(ui_driver.case_state.result.labels, truth)
    ui_driver.press_keys("Ctrl+1")
    ui_driver.press_keys("Shift+R")
    ui_driver.click(ui_driver.window.view_grid.edit_preview_bar.apply_button)
    assert get_volume_ml(ui_driver, Region.ET) == 0
    assert get_volume_ml(ui_driver, Region.NCR) == pytest.approx(
        labels.compute_region_mask(truth, Region.TC).sum() / 1000
    )
    ui_driver.press_keys("Shift+R")
    assert "nothing would change" in ui_driver.status_message
    for _ in range(3):
        ui_driver.press_keys("Ctrl+Z")
    assert np.array_equal(ui_driver.case_state.result.labels, noisy_labels)


def test_threshold_previews_volume_preserves_reviewed_slices_and_is_undoable(edit_driver, result):
    edit_driver.press_keys("T")
    slider, z, initial_ml = (
        edit_driver.window.edit_panel.threshold_sliders.sliders[Region.WT],
        edit_driver.cursor_index[2],
        get_volume_ml(edit_driver),
    )
    slider.setSliderDown(True)
    for percent in (70, 30, 10):
        slider.setValue(percent)
    preview_ml = edit_driver.window.volume_bars.bars[0].volume_ml
    assert (preview_ml > initial_ml, edit_driver.case_state.result.is_edited) == (True, False)
    slider.setSliderDown(False)
    edit_driver.wait_until_idle()
    assert get_volume_ml(edit_driver) == pytest.approx(preview_ml)
    assert np.array_equal(edit_driver.case_state.result.labels[..., z], result.labels[..., z])
    slider.setValue(50)
    assert np.array_equal(edit_driver.case_state.result.labels, result.labels)
    edit_driver.press_keys("Ctrl+Z")
    assert (slider.value(), get_volume_ml(edit_driver)) == (10, pytest.approx(preview_ml))


def test_segment_uses_edited_brain_mask_and_manual_alignment_after_restart(
    driver, tmp_path, demo_case, truth
):
    directory = save_case(tmp_path / "raw", add_simulated_skull(demo_case))
    driver.open_directory(directory)
    truth = resample(Volume(truth, demo_case.grid), driver.case_state.case.grid)
    driver.press_keys("Shift+M")
    assert driver.case_state.editing_mask
    centre = np.rint(np.argwhere(truth == Label.NCR).mean(0)).astype(int)
    driver.controllers.viewing.move_to_voxel(driver.case_state, centre)
    driver.press_keys("Shift+B")
    driver.press_keys("Ctrl+0")
    driver.controllers.editing.update_settings(radius_mm=6)
    axial = driver.window.view_grid.slice_views[0]
    driver.click(axial, to_view_position(axial, centre[0] + 18, centre[1]))
    erased_index = centre + np.array([18, 0, 0])
    assert (driver.case_state.brain_mask.data[*erased_index], driver.case_state.session.result_items) == (
        False,
        (),
    )

    driver.press_keys("4")
    unblended_pixels = to_rgb_array(axial.grab().toImage())
    driver.press_keys("Shift+A")
    assert not np.array_equal(to_rgb_array(axial.grab().toImage()), unblended_pixels)
    flair = driver.case_state.layers["FLAIR"].data
    driver.press_keys("Alt+Right")  # towards the patient's left
    assert np.allclose(driver.case_state.layers["FLAIR"].data[60:170], flair[61:171], atol=0.5)

    driver.window.close()
    driver.start_window()
    driver.open_directory(directory)
    driver.run_command("segment")
    result = driver.case_state.result
    assert (truth[*erased_index] > 0, result.labels[*erased_index], result.labels[*centre] > 0) == (
        True,
        0,
        True,
    )
    assert result.origin.transforms["FLAIR"][0][3] == -1
    driver.run_command("unprepare")
    assert (
        driver.case_state.brain_mask.data[*erased_index],
        driver.case_state.session.review.transforms,
    ) == (True, {})


def test_manual_rotation_follows_view_orientation(ui_driver, demo_directory):
    ui_driver.open_directory(demo_directory)
    ui_driver.press_keys("4")
    for view in ui_driver.window.view_grid.slice_views:
        ui_driver.controllers.preparation.reset()
        ui_driver.controllers.viewing.update_settings(plane=view.plane)
        ui_driver.press_keys("Alt+PgDown")
        source_index = np.array(ui_driver.cursor_index, float)
        source_index[view.plane.axes[1]] += 50
        grid = ui_driver.case_state.case.grid
        rotated_index = grid.to_index(
            (np.array(ui_driver.case_state.transforms["FLAIR"]) @ [*grid.to_world(source_index), 1])[:3]
        )
        source_position, rotated_position = (
            view.frame.to_screen(point[list(view.plane.axes)]) for point in (source_index, rotated_index)
        )
        assert rotated_position.x() - source_position.x() == pytest.approx(
            50 * np.radians(1) * view.frame.pixels_per_mm, rel=0.01
        )


def test_fine_tuning_is_cancellable_and_adds_model_with_before_and_after_scores(
    driver, demo_directory, other_directory, tmp_path
):
    for directory in (demo_directory, other_directory):
        shutil.copytree(directory, tmp_path / "cohort" / directory.name)
    driver.open_directory(tmp_path / "cohort")
    driver.run_command("fine_tune")
    dialog, initial_model_count = (
        driver.window.findChild(FineTuningDialog),
        len(driver.window.segment_panel.model_selector.options),
    )
    assert not dialog.start_button.isEnabled()
    for _ in range(2):
        driver.controllers.results.add_result(driver.case_state, "expert", driver.case_state.reference.result)
        driver.run_command("accept")
        driver.run_command("next_case")
    dialog.minutes_spin_box.setValue(0.1)
    driver.click(dialog.start_button)
    driver.click(dialog.cancel_button)
    assert "Cancelled" in dialog.outcome_label.text()
    driver.click(dialog.start_button)
    driver.qtbot.waitUntil(lambda: not driver.workspace.fine_tuning.progress, timeout=200_000)
    driver.wait_until_idle()
    assert [name for name, _ in driver.window.segment_panel.model_selector.options[initial_model_count:]] == [
        "default-tuned-1"
    ], dialog.outcome_label.text()
    assert driver.window.segment_panel.model_selector.currentText() == "default"
    assert (dialog.score_table.rowCount(), dialog.score_table.get_cell_text(1, 0)) == (2, "Mean")
    assert min(float(dialog.score_table.get_cell_text(0, column)) for column in (1, 2)) > 0.8
