"""The 3D view."""

__lazy_modules__ = ["cfci_app.render.scene", "cfci_app.render.surfaces"]

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import override

from numpy.typing import NDArray
from PySide6.QtCore import QEvent, QPointF, QSize, Qt, QTimer, Signal
from PySide6.QtGui import QColor, QImage, QMouseEvent, QPainter, QPaintEvent, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.case_state import CaseState, Index
from cfci_app.model.display import DisplaySettings, Layout, Plane
from cfci_app.model.result_item import ResultItem, Surfaces
from cfci_app.model.signals import Subscription
from cfci_app.render import comparison, opengl
from cfci_app.render.content import build_slice_content
from cfci_app.render.painting import SECONDARY_TEXT_COLOUR, paint_text, render_face_texture
from cfci_app.render.scene import Scene
from cfci_app.render.surfaces import build_tumour_surfaces
from cfci_core.geometry import Point
from cfci_core.measure.focus import find_focus_point

CAMERA_DIRECTIONS = {
    "Front": (0, 1, 0),
    "Back": (0, -1, 0),
    "Left": (-1, 0, 0),
    "Right": (1, 0, 0),
    "Above": (0, 0, 1),
    "Below": (0, 0, -1),
}
_ANIMATION_FRAME_COUNT, _ANIMATION_SIZE = 48, QSize(480, 440)


def _compute_default_camera_direction(case_state: CaseState) -> Point:
    """Return the RAS direction from the head to the camera.

    The camera is above the head, on the tumour's side both left-right and anterior-posterior.
    """
    if case_state.focus is None:
        return -0.6, 1, 0.6
    x, y, _ = (
        (tumour_range.start + tumour_range.stop - head_range.start - head_range.stop) / 2
        for tumour_range, head_range in zip(case_state.focus, case_state.case.anchor.tissue_box, strict=True)
    )
    return 0.9 if x > 0 else -0.9, 0.8 if y * case_state.case.grid.spacing[1] > -15 else -0.8, 0.65


def _render_cut_faces(
    case_state: CaseState, display: DisplaySettings, result_items: Sequence[ResultItem | None], voxel: Index
) -> list[list[NDArray]]:
    """Render the faces of the cutaway: the displayed scan under the labels that are not hidden.

    Args:
        case_state: A case whose brain surface has been computed.
        display: Selects the scan, the labels and the palette.
        result_items: The result of each column; None shows no labels.
        voxel: The (x, y, z) index at which the three cut planes meet.

    Returns:
        For each result, the sagittal, coronal and axial faces as (height, width, 4) RGBA arrays. Empty if
        the cutaway is off.
    """
    assert case_state.brain_surface is not None
    layer = display.layer if display.layer in case_state.layers else case_state.case.anchor_modality
    face_display = DisplaySettings(
        layout=Layout.COMPARE_3D,
        labels_on=display.labels_on,
        hidden_labels=display.hidden_labels,
        colour_blind=display.colour_blind,
        opacity=dict.fromkeys(display.colours, 0.55),
    )

    def render_face(result_item: ResultItem | None, plane: Plane) -> NDArray:
        content = build_slice_content(case_state, face_display, result_item, layer, plane, voxel[plane])
        assert content is not None and case_state.brain_surface is not None
        return render_face_texture(
            content, case_state.brain_surface.meshes.interior_mask.take(voxel[plane], plane)
        )

    return (
        [[render_face(result_item, plane) for plane in sorted(Plane)] for result_item in result_items]
        if display.cutaway
        else []
    )


class VolumeView(QWidget):
    """The brain and tumour surfaces. VTK renders them in a hidden widget, and this one paints the image."""

    double_clicked = Signal()

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.controllers, self.workspace = controllers, controllers.workspace
        self.case_state: CaseState | None = None
        self.columns: Sequence[ResultItem] = ()
        """The results shown side by side. If empty, the case's displayed result is shown."""
        self.scene: Scene | None = None
        """None until the setup has finished."""
        self._render_widget: Scene | None = None
        self._setup_steps = self._iter_setup_steps()
        self._loaded_surfaces: tuple[Surfaces | None, ...] = ()
        """The surfaces in the scene: the brain, then each column's tumour. Empty if there is none."""
        self._camera_key: object = None
        self._image: QImage | None = None
        self._press_position = QPointF()
        self.setMinimumSize(80, 80)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setAccessibleName("3D view")
        self._setup_timer = QTimer(self, interval=0)
        self._setup_timer.timeout.connect(self._run_setup_step)
        # Updates are debounced: with software OpenGL, one 3D frame takes longer than all slice views.
        self._sync_timer = QTimer(self, singleShot=True, interval=90)
        self._sync_timer.timeout.connect(self._sync_scene)
        display_signals = self.workspace.display.get_signals(
            "hidden_labels",
            "labels_on",
            "colour_blind",
            "layer",
            "cutaway",
            "cortex",
            "cortex_opacity",
            "surface_opacity",
        )
        self._display_subscription = Subscription(
            lambda: [*display_signals, self.workspace.cursor.events.world], self._sync_timer.start
        )
        self._mesh_subscription = Subscription(
            lambda: (
                self.case_state.get_signals("brain_surface", "surfaces", "displayed_item", "focus")
                if self.case_state
                else []
            ),
            self._schedule_surface_update,
        )

    def set_case(self, case_state: CaseState, columns: Sequence[ResultItem] = ()) -> None:
        """Display `case_state`, with one viewport per result in `columns`, or else its displayed result."""
        self.case_state, self.columns = case_state, columns
        self._mesh_subscription.reconnect()
        self._schedule_surface_update()
        self.update()  # repaints the column headings

    def _iter_setup_steps(self) -> Iterator[None]:
        """Create the scene and compile its shaders, yielding between steps, if 3D is available."""
        if not opengl.get_unavailable_reason():
            yield
            scene = self._render_widget = Scene()
            yield
            yield from scene.compile_shaders()
            self.scene = scene

    def start_scene_setup(self) -> None:
        """Start creating the scene in short steps, so that the window stays responsive.

        VTK must already be imported.
        """
        self._setup_timer.start()

    @property
    def is_busy(self) -> bool:
        """Whether the scene is being set up or has surfaces waiting to be loaded."""
        return self._setup_timer.isActive() or self._is_stale

    @property
    def _is_stale(self) -> bool:
        """Whether the scene's surfaces or camera are out of date."""
        is_ready = self.scene and self.case_state and self.case_state.brain_surface
        return bool(is_ready) and (self._loaded_surfaces, self._camera_key) != self._compute_target_state()

    def _run_setup_step(self) -> None:
        if next(self._setup_steps, True):
            self._setup_timer.stop()
            if self.scene:
                self._schedule_surface_update()
            self.update()

    def _schedule_surface_update(self) -> None:
        """Schedule loading the current surfaces, so that the faster slice views are painted first."""
        brain_surface = self.case_state.brain_surface if self.case_state else None
        if self._loaded_surfaces and self._loaded_surfaces[0] is not brain_surface:
            self._loaded_surfaces = ()  # never show one patient's surfaces with another's scans
            self._invalidate_image()
        if brain_surface and self.scene is None:
            self.start_scene_setup()
        elif self._is_stale:
            self._sync_timer.start()

    def _compute_target_state(self) -> tuple[tuple[Surfaces | None, ...], object]:
        """Return the up-to-date values of `_loaded_surfaces` and `_camera_key`."""
        assert self.case_state is not None
        tumour_surfaces = [
            result_item.surfaces if result_item else None for result_item in self._result_items
        ]
        camera_key = (self.case_state.case.anchor.digest, len(tumour_surfaces), self.case_state.focus is None)
        return (self.case_state.brain_surface, *tumour_surfaces), camera_key

    @property
    def _result_items(self) -> Sequence[ResultItem | None]:
        return self.columns or (self.case_state.session.displayed_item if self.case_state else None,)

    def _load_surfaces(self, case_state: CaseState, tumour_surfaces: Sequence[Surfaces | None]) -> None:
        """Load the case's brain surface, and one of `tumour_surfaces` per column, into the scene."""
        assert self.scene and case_state.brain_surface
        case, cortex = case_state.case, case_state.brain_surface.meshes
        head_grid = case.grid.crop(cortex.box)
        self.scene.set_meshes(
            case.grid,
            head_grid,
            case.anchor.storage.has_orientation,
            cortex,
            [surfaces.meshes if surfaces else {} for surfaces in tumour_surfaces],
        )

    def _invalidate_image(self) -> None:
        self._image = None
        self.update()

    def _sync_scene(self, direction: str | None = None) -> None:
        """Update the scene's surfaces, display settings and cutaway.

        Args:
            direction: As for `set_camera_direction`. If None, the camera is reset only when the case, the
                number of columns or the presence of a tumour has changed.
        """
        case_state, scene = self.case_state, self.scene
        if scene is None or case_state is None or case_state.brain_surface is None:
            return
        surfaces, camera_key = self._compute_target_state()
        if self._loaded_surfaces != surfaces:
            self._loaded_surfaces = surfaces
            self._load_surfaces(case_state, surfaces[1:])
        if direction is not None or self._camera_key != camera_key:
            self._camera_key = camera_key
            scene.set_view_direction(
                CAMERA_DIRECTIONS.get(direction or "") or _compute_default_camera_direction(case_state)
            )
        display, voxel = self.workspace.display, case_state.find_nearest_voxel(self.workspace.cursor.world)
        scene.apply_display_settings(display)
        scene.set_cutaway(voxel, _render_cut_faces(case_state, display, self._result_items, voxel))
        self._invalidate_image()

    def _move_camera(self, event: QEvent) -> None:
        if self.scene and self._loaded_surfaces:
            self.scene.handle_mouse_event(event)
            self.scene.apply_display_settings(self.workspace.display, moving=True)
            self._invalidate_image()

    def set_camera_direction(self, direction: str = "") -> None:
        """Reset the camera.

        Args:
            direction: A key of `CAMERA_DIRECTIONS`. Any other value selects the best view of the tumour.
        """
        self._sync_scene(direction)

    def flush_updates(self) -> None:
        """Finish the scene setup and apply any pending update.

        Call this before capturing an image: the scene is created in steps, and follows the cursor with a
        delay.
        """
        while self._setup_timer.isActive():
            self._run_setup_step()
        if self._sync_timer.isActive():
            self._sync_timer.stop()
            self._sync_scene()

    def _paint_headings(self, painter: QPainter) -> None:
        assert self.scene is not None
        for result_item, cell in zip(
            self.columns, self.scene.compute_viewport_rects(self.size()), strict=False
        ):
            text = " · ".join(filter(None, comparison.format_column_heading(result_item, self.columns)))
            text = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, int(cell.width()) - 14)
            paint_text(painter, cell.adjusted(7, 2, -7, 0), Qt.AlignmentFlag.AlignLeft, text, QColor("white"))

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        if self.scene and self._loaded_surfaces and self._image is None:
            self.scene.resize_now(self.size())
            self._image = self.scene.render_image()
        with QPainter(self) as painter:
            if self._loaded_surfaces and self._image is not None:
                painter.drawImage(self.rect(), self._image)
                self._paint_headings(painter)
                return
            painter.fillRect(self.rect(), Qt.GlobalColor.black)
            if (
                self.case_state
                and self.case_state.brain_surface
                and not self.is_busy
                and opengl.get_unavailable_reason()
            ):
                painter.setPen(SECONDARY_TEXT_COLOUR)
                flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
                text = (
                    f"There is no 3D view, because {opengl.get_unavailable_reason()}. Everything else works."
                )
                painter.drawText(self.rect().adjusted(20, 20, -20, -20), flags, text)

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self._image = None

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._press_position = event.position()
        if self.scene:
            self.scene.handle_mouse_event(event)

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._move_camera(event)

    @override
    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if self.scene is None:
            return
        self.scene.handle_mouse_event(event)
        is_click = (event.position() - self._press_position).manhattanLength() < 3
        if (
            is_click
            and event.button() == Qt.MouseButton.LeftButton
            and self.case_state
            and self._loaded_surfaces
        ):
            world_point = self.scene.pick(event.position())
            if world_point is not None:
                self.controllers.viewing.move_to_point(self.case_state, world_point)
        self._sync_timer.start()

    @override
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self.double_clicked.emit()

    @override
    def wheelEvent(self, event: QWheelEvent) -> None:
        self._move_camera(event)
        self._sync_timer.start()

    @contextmanager
    def _use_scene_at_size(self, size: QSize) -> Iterator[Scene]:
        """Yield the scene resized to `size`, then restore its surfaces, camera and display settings."""
        assert self.scene is not None
        camera = self.scene.renderers[0].camera.copy()
        self.scene.resize_now(size)
        yield self.scene
        if self._loaded_surfaces and self.case_state:
            self._load_surfaces(self.case_state, self._loaded_surfaces[1:])
        self.scene.renderers[0].camera.DeepCopy(camera)
        self._sync_scene()

    def render_large_image(self, longest_side: int = 2400) -> QImage | None:
        """Render the current view with a longer side of `longest_side` pixels; None if the scene is empty."""
        self.flush_updates()
        if self.scene is None or not self._loaded_surfaces:
            return None
        scale = longest_side / max(self.width(), self.height())
        with self._use_scene_at_size(self.size() * scale) as scene:
            scene.scale_letters(scale / self.devicePixelRatioF())
            return scene.render_image()

    def iter_rotation_frames(self) -> Iterator[QImage]:
        """Yield the frames of one full rotation of the current view.

        The view remains usable between frames. Iteration stops early if its surfaces change.
        """
        self.flush_updates()
        surfaces = self._loaded_surfaces
        for frame_index in range(_ANIMATION_FRAME_COUNT):
            if self.scene is None or not surfaces or self._loaded_surfaces != surfaces:
                return
            self.scene.resize_now(_ANIMATION_SIZE)
            self.scene.rotate_camera(frame_index * 360 / _ANIMATION_FRAME_COUNT)
            frame = self.scene.render_image()
            self.scene.rotate_camera(-frame_index * 360 / _ANIMATION_FRAME_COUNT)
            yield frame

    def render_report_image(self, case_state: CaseState, size: QSize) -> QImage | None:
        """Render the cutaway of a case's displayed result for print, independently of the current view.

        Args:
            case_state: The case, which need not be the one in this view.
            size: Nominal size in pixels. The image is rendered at twice this size.

        Returns:
            The image, or None if 3D is unavailable or the case has no brain surface or no result.
        """
        self.start_scene_setup()
        self.flush_updates()
        result_item = case_state.session.displayed_item
        if (
            self.scene is None
            or case_state.brain_surface is None
            or result_item is None
            or result_item.result is None
        ):
            return None
        tumour_surfaces = result_item.surfaces
        if tumour_surfaces is None or tumour_surfaces.source is not result_item.result.labels:
            tumour_surfaces = Surfaces(None, build_tumour_surfaces(result_item.result))
        print_display = DisplaySettings(colour_blind=self.workspace.display.colour_blind)
        voxel = case_state.find_nearest_voxel(
            find_focus_point(result_item.result)
            or case_state.case.anchor.cropped_volume.grid.compute_corners().mean(0)
        )
        with self._use_scene_at_size(size * 2) as scene:
            self._load_surfaces(case_state, [tumour_surfaces])
            scene.scale_letters(2)
            scene.set_view_direction(_compute_default_camera_direction(case_state))
            scene.apply_display_settings(print_display)
            scene.set_cutaway(voxel, _render_cut_faces(case_state, print_display, [result_item], voxel))
            return scene.render_image()

    def close_scene(self) -> None:
        """Stop the timers, and release the VTK render window."""
        self._sync_timer.stop()
        self._setup_timer.stop()
        if self._render_widget:
            self._render_widget.close()
            self._render_widget.deleteLater()
        self.scene = self._render_widget = None
