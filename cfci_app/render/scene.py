"""Off-screen VTK scene with one viewport for each result and a shared camera.

The widget is never shown; it only renders images. If the window contained an OpenGL widget, Qt would
composite the whole window through OpenGL, which without a GPU takes far longer than painting the slices.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, override

import numpy as np
import pyvista as pv
from numpy.typing import ArrayLike, NDArray
from PySide6.QtCore import QEvent, QPointF, QRectF, QSize
from PySide6.QtGui import QImage, QPainter, QResizeEvent
from pyvistaqt import QtInteractor
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkRenderingAnnotation import vtkAnnotatedCubeActor
from vtkmodules.vtkRenderingCore import vtkBillboardTextActor3D, vtkCellPicker, vtkRenderer
from vtkmodules.vtkRenderingOpenGL2 import vtkOpenGLPolyDataMapper

from cfci_app.model.case_state import MAX_COLUMNS
from cfci_app.model.display import DisplaySettings, Plane
from cfci_app.render.cortex import Cortex
from cfci_app.render.frame import compute_column_count
from cfci_core.geometry import Grid
from cfci_core.labels import Label
from cfci_core.transforms import build_rigid_transform

Meshes = dict[Label, pv.PolyData]
_OUTERMOST_FIRST = (Label.ED, Label.ET, Label.CAVITY, Label.NCR)
_CLIP_UNIFORMS = ("cutX", "cutY", "cutZ")
_LIGHTS = (((-0.7, 0.9, 1), 0.8), ((0.9, -0.2, 0.7), 0.3))


def _create_actor(mesh: pv.PolyData) -> pv.Actor:
    mapper = vtkOpenGLPolyDataMapper()
    mapper.SetInputData(mesh)
    mapper.ScalarVisibilityOff()
    mapper.SetVBOShiftScaleMethod(0)  # so that shaders receive world coordinates
    actor = pv.Actor()
    actor.SetMapper(mapper)
    properties = actor.prop
    properties.culling, properties.interpolation = "back", "gouraud"
    properties.ambient, properties.diffuse, properties.specular, properties.specular_power = (
        0.25,
        0.8,
        0.15,
        25,
    )
    return actor


def _create_cortex_actor(mesh: pv.PolyData) -> pv.Actor:
    """Create an actor that discards fragments on the positive side of all three `_CLIP_UNIFORMS` planes."""
    actor = _create_actor(mesh)
    mapper, shader = actor.GetMapper(), actor.GetShaderProperty()
    mapper.ScalarVisibilityOn()
    mapper.SetScalarModeToUsePointFieldData()
    mapper.SelectColorArray("colours")
    mapper.SetColorModeToDirectScalars()
    actor.prop.ambient = 0.15
    plane_distances = ", ".join(f"dot({name}, vertexMC)" for name in _CLIP_UNIFORMS)
    for add_replacement, stage, code in (
        (shader.AddVertexShaderReplacement, "Dec", "out vec3 beyond;"),
        (shader.AddVertexShaderReplacement, "Impl", f"beyond = vec3({plane_distances});"),
        (shader.AddFragmentShaderReplacement, "Dec", "in vec3 beyond;"),
        (shader.AddFragmentShaderReplacement, "Impl", "if (all(greaterThan(beyond, vec3(0.0)))) discard;"),
    ):
        add_replacement(f"//VTK::Clip::{stage}", True, f"//VTK::Clip::{stage}\n{code}\n", False)
    _set_clip_planes(actor, np.zeros((3, 4)))
    return actor


def _set_clip_planes(actor: pv.Actor, planes: NDArray) -> None:
    """Set the clip `planes` of a cortex `actor`: shape (3, 4), one world-space plane equation per row."""
    for name, plane in zip(_CLIP_UNIFORMS, planes.tolist(), strict=True):
        actor.GetShaderProperty().GetVertexCustomUniforms().SetUniform4f(name, plane)


def _create_face_actor(brightness: float) -> pv.Actor:
    """Create an unlit, textured quad for one face of the cutaway. Transparent texels are discarded."""
    quad = pv.PolyData(np.eye(4, 3), [4, 0, 1, 2, 3])
    quad.active_texture_coordinates = np.zeros((4, 2), np.float32)
    actor = _create_actor(quad)
    actor.prop.lighting, actor.prop.culling, actor.prop.color = False, "none", (brightness,) * 3
    actor.prop.ambient, actor.prop.diffuse, actor.prop.specular = 0, 1, 0
    actor.texture = pv.Texture(np.zeros((2, 2, 4), np.uint8))
    actor.GetTexture().InterpolateOn()
    actor.ForceOpaqueOn()
    alpha_test = "//VTK::TCoord::Impl\nif (gl_FragData[0].a < 0.5) discard;\ngl_FragData[0].a = 1.0;\n"
    actor.GetShaderProperty().AddFragmentShaderReplacement("//VTK::TCoord::Impl", True, alpha_test, False)
    return actor


def _to_vtk_image(image: NDArray) -> vtkImageData:
    """Convert an RGBA `image` of shape (vertical, horizontal, 4) to VTK image data."""
    vtk_image = vtkImageData()
    vtk_image.SetDimensions(image.shape[1], image.shape[0], 1)
    vtk_image.GetPointData().SetScalars(numpy_to_vtk(image.reshape(-1, 4), deep=True))
    return vtk_image


@dataclass(frozen=True, eq=False)
class _ColumnActors:
    """Actors of one viewport."""

    cortex: tuple[pv.Actor, ...]
    """Actors of the fine and the coarse mesh."""
    faces: list[pv.Actor]
    tumour: list[tuple[Label, pv.Actor]]
    """Drawn outermost first, each over the previous one, so that no region is tinted by another."""
    cores: list[tuple[Label, pv.Actor]]
    """Opaque copies of the innermost surfaces, so that their near side occludes their far side."""


def _create_letter_actor(text: str, position: NDArray, font_size: int) -> vtkBillboardTextActor3D:
    actor = vtkBillboardTextActor3D()
    actor.SetInput(text)
    actor.SetPosition(*position)
    actor.PickableOff()
    text_property = actor.GetTextProperty()
    text_property.SetFontSize(font_size)
    text_property.SetColor(1, 0.8, 0.43)
    text_property.BoldOn()
    text_property.ShadowOn()
    text_property.SetJustificationToCentered()
    text_property.SetVerticalJustificationToCentered()
    return actor


class Scene(QtInteractor):
    """Hidden VTK widget that renders the cortex and the tumour surfaces of up to `MAX_COLUMNS` results."""

    def __init__(self) -> None:
        super().__init__(
            shape=(1, MAX_COLUMNS), border=False, multi_samples=0, auto_update=False, lighting="none"
        )
        self.set_background("black")
        self.link_views()
        for renderer in self.renderers:
            renderer.UseOITOff()
            for position, intensity in _LIGHTS:
                renderer.add_light(
                    pv.Light(position=position, light_type="camera light", intensity=intensity)
                )
        self._orientation_marker = self._add_orientation_marker()
        self._letter_actors: list[tuple[int, vtkBillboardTextActor3D]] = []
        self.renderers[0].camera.AddObserver("ModifiedEvent", self._on_camera_modified)
        self._columns: list[_ColumnActors] = []
        self._cortex: Cortex | None = None
        self._grid = self._head_grid = Grid((1, 1, 1), np.eye(4))
        self._clip_planes = np.zeros((3, 4))
        self._display = DisplaySettings()

    def _add_orientation_marker(self) -> vtkRenderer:
        """Add a corner renderer with an orientation cube that rotates with the camera."""
        cube = vtkAnnotatedCubeActor()
        for face, text in zip(product("XYZ", ("Plus", "Minus")), "RLAPSI", strict=True):
            getattr(cube, "Set{}{}FaceText".format(*face))(text)
            getattr(cube, "Get{}{}FaceProperty".format(*face))().SetColor(1, 0.8, 0.43)
        cube.SetZFaceTextRotation(-90)
        cube.SetTextEdgesVisibility(False)
        cube.GetCubeProperty().SetColor(0.25, 0.28, 0.35)
        marker = vtkRenderer(layer=1, interactive=False)
        marker.AddActor(cube)
        self.GetRenderWindow().SetNumberOfLayers(2)
        self.GetRenderWindow().AddRenderer(marker)
        return marker

    def _on_camera_modified(self, *event: object) -> None:
        """Rotate the orientation cube, and hide the letters along the view axis, which cover the brain."""
        camera, marker_camera = self.renderers[0].camera, self._orientation_marker.GetActiveCamera()
        to_camera = -np.array(camera.GetDirectionOfProjection())
        marker_camera.SetPosition(*3.6 * to_camera)
        marker_camera.SetViewUp(camera.GetViewUp())
        marker_camera.SetClippingRange(2, 6)
        for axis, letter in self._letter_actors:
            letter.SetVisibility(bool(abs(to_camera[axis]) < 0.7))

    @override
    def resizeGL(self, width: int, height: int) -> None:
        self._orientation_marker.SetViewport(0, 0, min(64 / max(width, 1), 1), min(64 / max(height, 1), 1))
        super().resizeGL(width, height)

    @contextmanager
    def _suspend_rendering(self) -> Iterator[None]:
        """Defer rendering to the next `render_image`, once the first frame has allocated VTK's buffers."""
        interactor = self.GetRenderWindow().GetInteractor()
        interactor.SetEnableRender(self.GetRenderWindow().GetNeverRendered())
        yield
        interactor.EnableRenderOn()

    def resize_now(self, size: QSize) -> None:
        """Resize to `size` immediately. Qt would defer a hidden widget's resize event until it is shown."""
        if size != (old_size := self.size()):
            with self._suspend_rendering():
                self.resize(size)
                self.resizeEvent(QResizeEvent(size, old_size))

    def compute_viewport_rects(self, size: QSize) -> list[QRectF]:
        """Return each viewport's rectangle within `size`, in the grid that shows the brain largest."""
        viewport_count = max(len(self._columns), 1)
        column_count = compute_column_count(viewport_count, size, np.ones(2))
        width, height = size.width() / column_count, size.height() / -(-viewport_count // column_count)
        return [
            QRectF(index % column_count * width, index // column_count * height, width, height)
            for index in range(viewport_count)
        ]

    def _update_viewports(self) -> None:
        """Lay out the viewports. The view angle spans the shorter side, so the brain fits any shape."""
        width, height = max(self.width(), 1), max(self.height(), 1)
        for renderer, cell in zip(self.renderers, self.compute_viewport_rects(self.size()), strict=False):
            left, top, right, bottom = cell.left(), cell.top(), cell.right(), cell.bottom()
            renderer.SetViewport(left / width, 1 - bottom / height, right / width, 1 - top / height)
            renderer.camera.SetUseHorizontalViewAngle(cell.width() < cell.height())

    def render_image(self) -> QImage:
        """Render the scene to an RGB32 image."""
        self._update_viewports()
        image = self.grabFramebuffer().convertToFormat(QImage.Format.Format_RGB32)
        image.setDevicePixelRatio(1)
        with QPainter(image) as painter:  # no renderer clears the unused cells of the last row
            painter.setWindow(self.rect())
            last_viewport = self.compute_viewport_rects(self.size())[-1]
            painter.fillRect(
                QRectF(last_viewport.topRight() - QPointF(0, 1), QPointF(self.width(), self.height())),
                "black",
            )
        return image

    def handle_mouse_event(self, event: QEvent) -> None:
        """Pass the mouse or wheel `event` to VTK's interactor to move the camera, without rendering."""
        with self._suspend_rendering():
            self.event(event)

    def compile_shaders(self) -> Iterator[None]:
        """Compile the shaders one at a time, yielding after each.

        Compiling all of them at once under software OpenGL would freeze the window.
        """
        self.resize_now(QSize(32, 32))
        yield
        sphere = pv.Sphere(theta_resolution=4, phi_resolution=4)
        sphere.point_data["colours"] = np.zeros((sphere.n_points, 3), np.uint8)
        self.set_meshes(
            self._grid,
            self._head_grid,
            True,
            Cortex(sphere, sphere, np.ones((1, 1, 1), bool)),
            [{Label.NCR: sphere, Label.ED: sphere}],
        )
        self.set_view_direction((0, 1, 0))
        renderers: list[Any] = [self._orientation_marker, self.renderers[0]]  # VTK's stubs lack __iter__
        props = [prop for renderer in renderers for prop in renderer.GetViewProps()]
        for prop in props:
            prop.VisibilityOff()
        for prop in props:
            self.render_image()
            yield
            prop.VisibilityOn()

    def set_meshes(
        self, grid: Grid, head_grid: Grid, is_oriented: bool, cortex: Cortex, columns: list[Meshes]
    ) -> None:
        """Replace the meshes in the scene.

        Args:
            grid: Grid of the case.
            head_grid: Part of `grid` that the camera frames.
            is_oriented: Whether the anatomical orientation is known. If not, the letters and the orientation
                cube are hidden.
            cortex: Cortical surface, shown in every viewport.
            columns: Tumour meshes of each viewport.
        """
        reusable_columns = self._columns if cortex is self._cortex else []  # uploading a cortex is slow
        self._grid, self._head_grid, self._cortex, self._columns, self._letter_actors = (
            grid,
            head_grid,
            cortex,
            [],
            [],
        )
        centre, letter_distance = (
            head_grid.compute_corners().mean(0),
            np.ptp(head_grid.compute_corners(), axis=0) / 2 + 10,
        )
        for column_index, renderer in enumerate(self.renderers):
            previous = (
                reusable_columns[column_index]
                if column_index < min(len(reusable_columns), len(columns))
                else None
            )
            reused_actors = (*previous.cortex, *previous.faces) if previous else ()
            for prop in [prop for prop in renderer.GetViewProps() if prop not in reused_actors]:
                renderer.RemoveViewProp(prop)
            renderer.SetDraw(column_index < len(columns))
            renderer.SetInteractive(column_index < len(columns))
            if column_index >= len(columns):
                continue
            meshes = [
                (label, columns[column_index][label])
                for label in _OUTERMOST_FIRST
                if label in columns[column_index]
            ]
            column = _ColumnActors(
                previous.cortex
                if previous
                else (_create_cortex_actor(cortex.fine_mesh), _create_cortex_actor(cortex.coarse_mesh)),
                previous.faces if previous else [_create_face_actor(shade) for shade in (0.8, 0.9, 1.0)],
                [(label, _create_actor(mesh)) for label, mesh in meshes],
                [
                    (label, _create_actor(mesh))
                    for label, mesh in meshes
                    if label in (Label.NCR, Label.CAVITY)
                ],
            )
            for _, actor in column.tumour:
                actor.ForceTranslucentOn()
            for actor in (
                *column.faces,
                *column.cortex,
                *(actor for _, actor in (*column.cores, *column.tumour)),
            ):
                renderer.AddActor(actor)
            self._columns.append(column)
            for (axis, sign), text in zip(product(range(3), (1, -1)), "RLAPSI", strict=True):
                if is_oriented:
                    position = centre + sign * letter_distance * np.eye(3)[axis]
                    letter = _create_letter_actor(text, position, round(14 * self.devicePixelRatioF()))
                    renderer.AddActor(letter)
                    self._letter_actors.append((axis, letter))
        self._orientation_marker.SetDraw(is_oriented)
        self._on_camera_modified()

    def scale_letters(self, factor: float) -> None:
        """Scale the orientation letters by `factor` until the next `set_meshes`."""
        for _, letter in self._letter_actors:
            letter.GetTextProperty().SetFontSize(round(factor * letter.GetTextProperty().GetFontSize()))

    def apply_display_settings(self, display: DisplaySettings, *, moving: bool = False) -> None:
        """Apply the colours, opacities and visibility of `display`, with less detail while `moving`."""
        self._display = display
        for column in self._columns:
            for label, actor in (*column.tumour, *column.cores):
                actor.prop.color, actor.prop.opacity = display.colours[label], display.surface_opacity[label]
                actor.visibility = display.labels_on and label not in display.hidden_labels
            for _, actor in column.cores:
                actor.visibility = actor.visibility and actor.prop.opacity == 1 and not moving
            for is_coarse, actor in enumerate(column.cortex):
                actor.visibility, actor.prop.opacity = (
                    display.cortex and is_coarse == moving,
                    display.cortex_opacity,
                )
            for actor in column.faces:
                actor.visibility = display.cortex and display.cutaway

    def set_cutaway(self, voxel: ArrayLike, faces: Sequence[Sequence[NDArray]]) -> None:
        """Cut away the octant of the brain that lies between `voxel` and the camera.

        Args:
            voxel: 3D voxel index of the octant's apex.
            faces: For each viewport, the slices through `voxel` normal to the X, Y and Z axes, as returned by
                `painting.render_face_texture`. If it is empty, nothing is cut away.
        """
        apex, shape, to_index = (
            np.asarray(voxel, float),
            np.array(self._grid.shape),
            np.linalg.inv(self._grid.affine)[:3],
        )
        to_camera = (
            -(self._grid.affine[:3, :3] / self._grid.spacing).T
            @ self.renderers[0].camera.GetDirectionOfProjection()
        )
        # Skip a clip plane that would be seen edge-on, so that an axis-aligned view shows a whole slice.
        signs = np.where(to_camera < 0, -1, 1)
        near, far = np.where(signs > 0, -0.5, shape - 0.5), np.where(signs > 0, shape - 0.5, -0.5)
        is_edge_on = np.abs(to_camera) < 0.15
        apex = np.where(is_edge_on, near, apex)
        self._clip_planes = signs[:, None] * (to_index - np.outer(apex, (0, 0, 0, 1))) * bool(faces)
        for column, images in zip(self._columns, faces or [()] * len(self._columns), strict=True):
            for actor in column.cortex:
                _set_clip_planes(actor, self._clip_planes)
            for axis, (actor, image) in enumerate(zip(column.faces, images, strict=False)):
                plane_axes, corners = list(Plane(axis).axes), np.tile(apex, (4, 1))
                corners[:, plane_axes] = (
                    np.where([(0, 0), (1, 0), (1, 1), (0, 1)], far[plane_axes], apex[plane_axes])
                    * ~is_edge_on[axis]
                )
                quad = pv.wrap(actor.GetMapper().GetInput())
                quad.points = self._grid.to_world(corners)
                quad.active_texture_coordinates = ((corners[:, plane_axes] + 0.5) / shape[plane_axes]).astype(
                    np.float32
                )
                actor.GetTexture().SetInputData(_to_vtk_image(image))

    def rotate_camera(self, degrees: float) -> None:
        """Rotate the camera by `degrees` about the patient's superior axis."""
        camera = self.renderers[0].camera
        rotation = build_rigid_transform(camera.focal_point, camera.focal_point, (0, 0, degrees))
        camera.position, camera.up = (rotation @ [*camera.position, 1])[:3], rotation[:3, :3] @ camera.up
        self.renderers[0].ResetCameraClippingRange()

    def set_view_direction(self, direction: ArrayLike) -> None:
        """Point the camera at the head's centre from `direction`, a non-zero RAS vector."""
        to_camera = np.divide(direction, np.linalg.norm(direction))
        centre, renderer = self._head_grid.compute_corners().mean(0), self.renderers[0]
        camera = renderer.camera
        camera.view_angle = 20
        camera.focal_point = centre
        camera.position = centre + to_camera * 3.05 * self._head_grid.extent.max()
        camera.up = (0, 1, 0) if abs(to_camera[2]) > 0.99 else (0, 0, 1)
        renderer.camera_set = True
        renderer.ResetCameraClippingRange()

    def pick(self, position: QPointF) -> NDArray | None:
        """Return the point in RAS millimetres under the widget `position`, or None if nothing is hit.

        The innermost visible tumour surface takes priority, then the cortex or a cutaway face. A point on a
        surface is moved 1 mm along the view direction, so that it lies inside.
        """
        pixel_ratio = self.devicePixelRatioF()
        x, y = position.x() * pixel_ratio, (self.height() - 1 - position.y()) * pixel_ratio
        viewports = zip(self.renderers, self._columns, strict=False)
        renderer, column = next(
            (
                (candidate_renderer, candidate_column)
                for candidate_renderer, candidate_column in viewports
                if candidate_renderer.IsInViewport(int(x), int(y))
            ),
            (None, None),
        )
        if renderer is None or column is None:
            return None

        def pick_point(*actors: pv.Actor) -> NDArray | None:
            picker = vtkCellPicker()
            picker.SetTolerance(0.0005)
            picker.PickFromListOn()
            for actor in actors:
                picker.AddPickList(actor)
            return np.array(picker.GetPickPosition()) if picker.Pick(x, y, 0, renderer) else None

        def is_cut_away(point: NDArray) -> bool:
            return bool((self._clip_planes @ [*point, 1] > 0).all())

        view_direction, is_cortex_opaque = (
            np.array(renderer.camera.direction),
            self._display.cortex and self._display.cortex_opacity == 1,
        )
        for _, actor in reversed(column.tumour):
            if (point := pick_point(actor)) is not None and (is_cut_away(point) or not is_cortex_opaque):
                return point + view_direction
        if (point := pick_point(*column.cortex)) is None:
            return None
        return pick_point(*column.faces) if is_cut_away(point) else point + view_direction
