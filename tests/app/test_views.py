import numpy as np
import pytest
from PySide6.QtCore import QPoint, QPointF, QSize, Qt
from PySide6.QtGui import QImage, QPainter, QWheelEvent

from cfci_app.commands.help import format_help_html
from cfci_app.model.display import Overlay, Plane
from cfci_app.render import opengl, painting
from cfci_app.render.content import Outline
from cfci_core.geometry import Grid, Volume
from cfci_core.labels import Label, encode_labels
from tests.app.conftest import to_rgb_array, to_view_position
from tests.builders import save_case, save_nifti

GRID = Grid((60, 70, 30), np.diag([2.0, 2, 4, 1])).crop_or_pad((-29.5, -34.5, -14.5), (60, 70, 30))
MARKER_RAS = (-30, 30, 26)  # left, anterior, superior


def save_marker_case(directory, order):
    """Write a case of a sphere with a bright marker at `MARKER_RAS`, and return the marker's label file."""
    world_coordinates = GRID.to_world(np.moveaxis(np.indices(GRID.shape), 0, -1))
    marker_mask = np.linalg.norm(world_coordinates - MARKER_RAS, axis=-1) < 9
    sphere_mask = np.linalg.norm(world_coordinates, axis=-1) < 56
    scan = sphere_mask * np.random.default_rng(0).integers(90, 110, GRID.shape) + 900 * marker_mask
    save_case(
        directory, dict.fromkeys(("t1", "t1ce", "t2", "flair"), Volume(scan.astype("i2"), GRID)), [order]
    )
    return save_nifti(
        directory.parent / "spot.nii",
        encode_labels(marker_mask * np.uint8(Label.NCR), "brats2020"),
        GRID.affine,
        order,
    )


def find_red_centroid(image):
    """Return the centroid (x, y) of the red pixels, in [-1, 1], with x rightwards and y upwards."""
    red, green, blue = np.moveaxis(to_rgb_array(image), -1, 0)
    rows, columns = np.nonzero((red > green + 50) & (red > blue + 50) & (abs(green - blue) < 25))
    assert len(rows) > 30
    return 2 * columns.mean() / image.width() - 1, 1 - 2 * rows.mean() / image.height()


@pytest.fixture
def marker_driver(ui_driver, tmp_path, request):
    label_path = save_marker_case(tmp_path / "ball", getattr(request, "param", "RAS"))
    ui_driver.open_directory(tmp_path / "ball")
    ui_driver.window.load_commands.import_labels(label_path, "brats2020")
    ui_driver.wait_until_idle()
    return ui_driver


@pytest.mark.parametrize("marker_driver", ["RAS", "LPS", "PIL", "SLA"], indirect=True)
@pytest.mark.in_3d
def test_left_marker_appears_on_correct_side_of_every_view(marker_driver):
    views = marker_driver.window.view_grid
    axial, coronal, sagittal = views.slice_views
    for neurological, left_sign in ((False, 1), (True, -1)):
        marker_driver.controllers.viewing.update_settings(neurological=neurological)
        for view, expected_sign, vertical_letters in (
            (axial, left_sign, "AP"),
            (coronal, left_sign, "SI"),
            (sagittal, -1, "SI"),
        ):
            x, y = find_red_centroid(view.grab(view.frame.rect.toRect()).toImage())
            assert x * expected_sign > 0.2
            assert y > 0.2
            horizontal_letters = "AP" if view is sagittal else "RL"[::left_sign]
            assert "".join(view.frame.orientation_letters) == horizontal_letters + vertical_letters
    assert marker_driver.window.statistics_panel.region_table.get_cell_text(0, 6) == "left"
    assert not opengl.get_unavailable_reason()
    for camera_command, expected_sign in (("Front", 1), ("Back", -1), ("Above", -1), ("Left", -1)):
        marker_driver.run_command(camera_command)
        x, y = find_red_centroid(views.capture_image(views.volume_view))
        assert x * expected_sign > 0.1
        assert y > 0.1


@pytest.mark.in_3d
def test_report_3d_image_is_unchanged_while_pane_is_hidden(marker_driver):
    volume_view = marker_driver.window.view_grid.volume_view
    expected_image = volume_view.render_report_image(marker_driver.case_state, QSize(300, 300))
    marker_driver.press_keys("F3")
    marker_driver.window.resize(1200, 650)
    assert np.array_equal(
        to_rgb_array(volume_view.render_report_image(marker_driver.case_state, QSize(300, 300))),
        to_rgb_array(expected_image),
    )
    assert find_red_centroid(expected_image)[1] > 0


@pytest.mark.in_3d
def test_brain_fits_narrow_3d_pane_and_case_switch_clears_pane(marker_driver, demo_directory):
    views = marker_driver.window.view_grid
    marker_driver.window.splitter.setSizes([0, 300, 1000])
    marker_driver.qtbot.waitUntil(lambda: views.volume_view.width() < 0.7 * views.volume_view.height())
    foreground = to_rgb_array(views.capture_image(views.volume_view))[:-64].sum(2) > 60
    assert (foreground.mean() > 0.1, foreground[:, [0, -1]].sum() < 20) == (True, True)

    captured_frames = []
    marker_driver.workspace.events.current.connect(
        lambda: captured_frames.append(to_rgb_array(views.volume_view.grab().toImage()))
    )
    marker_driver.open_directory(demo_directory)
    assert not captured_frames[0].any()
    assert to_rgb_array(views.capture_image(views.volume_view)).any()


def test_anisotropic_voxels_keep_physical_aspect_ratio(marker_driver):
    marker_driver.controllers.viewing.update_settings(crosshair=False, labels_on=False)
    marker_driver.controllers.viewing.move_to_point(marker_driver.case_state, (0, 0, 0))
    for view in marker_driver.window.view_grid.slice_views:
        image = to_rgb_array(view.grab().toImage())
        middle_row, middle_column = (
            image[len(image) // 2 + 14, 20:-38],
            image[18:-18, image.shape[1] // 2 + 14],
        )
        width, height = ((profile.sum(1) > 30).sum() for profile in (middle_row, middle_column))
        assert width == pytest.approx(height, rel=0.1)


def test_mouse_and_keyboard_navigation(marker_driver):
    axial, coronal, _ = marker_driver.window.view_grid.slice_views
    marker_driver.click(axial, axial.frame.to_screen((40, 20)).toPoint())
    z = marker_driver.cursor_index[2]
    assert marker_driver.cursor_index == (40, 20, z)
    for keys in ("Right", "Up", "PgUp", "]", "S", "S", "D"):
        marker_driver.press_keys(keys)
    assert marker_driver.cursor_index == (39, 21, z + 1)
    assert (
        marker_driver.display.layer,
        marker_driver.display.labels_on,
        marker_driver.display.opacity[Label.ED],
    ) == ("T2", True, 0.5)
    assert marker_driver.window.readout.text().startswith("RAS 19.0, -27.0")

    no_modifier, position = Qt.KeyboardModifier.NoModifier, QPointF(100, 100)
    for _ in range(3):
        coronal.wheelEvent(
            QWheelEvent(
                position,
                position,
                QPoint(),
                QPoint(0, 80),
                Qt.MouseButton.NoButton,
                no_modifier,
                Qt.ScrollPhase.NoScrollPhase,
                False,
            )
        )
    assert (marker_driver.cursor_index[1], marker_driver.display.plane) == (23, Plane.CORONAL)

    anchor_index = axial.frame.to_index(position)
    marker_driver.drag(axial, QPoint(100, 100), QPoint(100, 40), Qt.MouseButton.RightButton)
    assert marker_driver.display.zoom > 1.3
    assert axial.frame.to_index(position) == pytest.approx(anchor_index)
    marker_driver.drag(axial, QPoint(100, 100), QPoint(130, 150), Qt.MouseButton.MiddleButton)
    assert axial.frame.to_index(QPointF(130, 150)) == pytest.approx(anchor_index)
    marker_driver.drag(
        axial, QPoint(100, 100), QPoint(160, 100), modifiers=Qt.KeyboardModifier.ControlModifier
    )
    assert list(marker_driver.case_state.windows) == ["T2"]
    marker_driver.press_keys("Ctrl+F")
    marker_driver.press_keys("Ctrl+J")
    assert (marker_driver.display.zoom, marker_driver.display.pan, marker_driver.case_state.windows) == (
        1,
        {},
        {},
    )

    assert len({view.frame.pixels_per_mm // 0.05 for view in marker_driver.window.view_grid.slice_views}) == 1
    initial_cursor = marker_driver.cursor_index
    marker_driver.click(axial, QPoint(150, 150))
    marker_driver.qtbot.mouseDClick(axial, Qt.MouseButton.LeftButton, pos=QPoint(150, 150))
    assert (axial.isVisible(), coronal.isVisible(), marker_driver.cursor_index) == (
        True,
        False,
        initial_cursor,
    )


@pytest.mark.in_3d
def test_3d_click_moves_crosshair_and_vtk_shortcuts_are_disabled(marker_driver):
    volume_view = marker_driver.window.view_grid.volume_view
    marker_driver.controllers.viewing.move_to_point(marker_driver.case_state, (20, -20, -20))
    marker_driver.controllers.viewing.update_settings(cortex=False)
    marker_driver.run_command("Front")
    x, y = find_red_centroid(marker_driver.window.view_grid.capture_image(volume_view))
    marker_driver.click(
        volume_view,
        QPoint(round((x + 1) / 2 * volume_view.width()), round((1 - y) / 2 * volume_view.height())),
    )
    assert np.linalg.norm(GRID.to_world(marker_driver.cursor_index) - MARKER_RAS) < 11
    initial_pixels = to_rgb_array(marker_driver.window.view_grid.capture_image(volume_view))
    marker_driver.qtbot.keyClicks(volume_view, "wq")
    assert np.array_equal(
        to_rgb_array(marker_driver.window.view_grid.capture_image(volume_view)), initial_pixels
    )
    marker_driver.drag(volume_view, QPoint(50, 100), QPoint(50 + volume_view.width() * 9 // 10, 100))
    assert find_red_centroid(marker_driver.window.view_grid.capture_image(volume_view))[0] * x < 0


def test_shortcuts_are_unique_and_listed_in_help(ui_driver):
    shortcut_commands = [command for command in ui_driver.window.command_bars.commands if command.keys]
    assert len({command.keys for command in shortcut_commands}) == len(shortcut_commands)
    html = format_help_html(ui_driver.window.menu_table)
    assert all(command.text.rstrip("…") in html for command in shortcut_commands)


def test_each_overlay_renders_differently(ui_driver, demo_directory, result):
    ui_driver.open_with_result(demo_directory, result)
    axial, renderings = ui_driver.window.view_grid.slice_views[0], set()
    for overlay in (Overlay.LABELS, Overlay.UNCERTAINTY, Overlay.ERRORS, Overlay.AGREEMENT):
        ui_driver.controllers.viewing.update_settings(overlay=overlay)
        renderings.add(to_rgb_array(axial.grab().toImage()).tobytes())
    assert len(renderings) == 4
    assert float(ui_driver.window.statistics_panel.reference_table.get_cell_text(0, 1)) > 0.8
    ui_driver.press_keys("N")
    first_cursor = ui_driver.cursor_index
    ui_driver.press_keys("N")
    assert (ui_driver.display.overlay, first_cursor != ui_driver.cursor_index) == (Overlay.UNCERTAINTY, True)
    lesion_table = ui_driver.window.statistics_panel.lesion_table
    # The overall diameters cross the necrosis; RANO's, in the next row, lie within ET.
    for row_index, expected_label in enumerate((Label.NCR, Label.ET)):
        ui_driver.click(lesion_table.viewport(), QPoint(20, lesion_table.rowViewportPosition(row_index) + 8))
        assert result.labels[ui_driver.cursor_index] == expected_label


def test_cached_slice_image_is_never_stale(marker_driver):
    axial = marker_driver.window.view_grid.slice_views[0]
    first_pixels, cached_pixels = (to_rgb_array(axial.grab().toImage()) for _ in range(2))
    axial.redraw()
    assert np.array_equal(to_rgb_array(axial.grab().toImage()), cached_pixels)
    assert np.array_equal(first_pixels, cached_pixels)
    for change_state in (
        lambda: marker_driver.controllers.editing.paint_stroke(
            marker_driver.case_state, Plane.AXIAL, "T1ce", (30, 30), (34, 30)
        ),
        lambda: marker_driver.press_keys("PgUp"),
        lambda: marker_driver.press_keys("D"),
    ):
        previous_pixels = [to_rgb_array(axial.grab().toImage()) for _ in range(2)][1]
        change_state()
        assert not np.array_equal(to_rgb_array(axial.grab().toImage()), previous_pixels)


@pytest.mark.parametrize("keys", ["B", "B O", "Shift+B"])
def test_stroke_partial_repaint_matches_full_repaint(marker_driver, keys):
    for key in keys.split():
        marker_driver.press_keys(key)
    views = marker_driver.window.view_grid.slice_views
    axial, (x, y, _) = views[0], marker_driver.cursor_index
    marker_driver.qtbot.mousePress(
        axial, Qt.MouseButton.LeftButton, pos=to_view_position(axial, x + 9, y - 9)
    )
    for offset in (6, 3, 0):
        previous_frames = [to_rgb_array(view.grab().toImage()) for view in views * 2][-3:]
        marker_driver.qtbot.mouseMove(axial, to_view_position(axial, x + offset, y - offset))
    for view, previous_pixels in zip(views, previous_frames, strict=True):
        partial_repaint = to_rgb_array(view.grab().toImage())
        view.redraw()
        assert not np.array_equal(partial_repaint, previous_pixels)
        assert np.abs(partial_repaint - to_rgb_array(view.grab().toImage())).max() < 8
    marker_driver.qtbot.mouseRelease(axial, Qt.MouseButton.LeftButton, pos=to_view_position(axial, x, y))


def test_outline_follows_voxel_edges():
    mask = np.zeros((8, 6), bool)
    mask[2:5, 1:3] = True
    image = QImage(80, 60, QImage.Format.Format_RGB32)
    image.fill(0)
    with QPainter(image) as painter:
        painter.scale(10, 10)
        painting._paint_outline(painter, Outline(mask, (255, 255, 255), faint=True), 1)
    rows, columns = np.nonzero(to_rgb_array(image)[..., 0])
    assert (columns.min(), columns.max(), rows.min(), rows.max()) == (20, 50, 10, 30)
    assert not to_rgb_array(image)[11:30, 21:50].any()
