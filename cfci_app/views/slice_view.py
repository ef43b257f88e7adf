"""The view of one slice, and its mouse interaction."""

from typing import override

import numpy as np
from numpy.typing import NDArray
from psygnal import SignalInstance
from PySide6.QtCore import QEvent, QMargins, QPointF, QRect, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QPixmap, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.case_state import CaseState, Index
from cfci_app.model.display import Layout, Overlay, Plane
from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Subscription
from cfci_app.model.tools import Tool
from cfci_app.render import painting
from cfci_app.render.content import Ruler, build_slice_content
from cfci_app.render.frame import SliceFrame
from cfci_app.views.slice_slider import SLIDER_WIDTH, SliceSlider
from cfci_core.cases.annotations import Line
from cfci_core.geometry import as_point

_WHITE = (255, 255, 255)
_HANDLE_TOLERANCE = 7  # pixels
_REPAINT_MARGINS = QMargins(4, 4, 4, 4)  # covers the pen width of an outline
_Button, _Modifier = Qt.MouseButton, Qt.KeyboardModifier


class SliceView(QWidget):
    """A view of one plane of one case.

    Args:
        controllers: Provide the workspace, and handle the mouse actions.
        case_state: The case to display.
        plane: The plane to display.
        layer: Name of a fixed scan to display. If empty, the view follows the display settings.
        result_item: A fixed result to display. If None, the view follows the case's displayed result.
        index: A fixed slice index. If None, the view follows the cursor.
    """

    double_clicked = Signal()

    def __init__(
        self,
        controllers: Controllers,
        case_state: CaseState,
        plane: Plane,
        layer: str = "",
        result_item: ResultItem | None = None,
        index: int | None = None,
    ) -> None:
        super().__init__()
        self.controllers, self.workspace = controllers, controllers.workspace
        self.case_state, self.plane, self.layer, self.result_item = case_state, plane, layer, result_item
        self.index, self._is_maximised = index, False
        self._rulers: list[Ruler] = []
        self._cursor_before_press = self.workspace.cursor.world
        self._last_position = self._press_position = QPointF()
        self._hover_position: QPointF | None = None
        self._drag_handler = self._ignore_drag
        self._wheel_remainder = 0
        self._cache_key: object = None
        self._cached_pixmap: QPixmap | None = None
        self._dirty_rect = QRect()
        """The part of `_cached_pixmap` that a stroke has changed since it was painted."""
        self.setMouseTracking(True)
        self.setMinimumSize(80, 80)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setAccessibleName(f"{plane.name.capitalize()} view")
        self.slider = SliceSlider(
            controllers,
            plane,
            lambda: (self.case_state, self.result_item or self.case_state.session.displayed_item),
            self,
        )
        self.slider.setVisible(index is None)
        self._content_subscription = Subscription(self._list_content_signals, self.redraw)
        self._draft_subscription = Subscription(
            lambda: self.case_state.get_signals("draft"), self._on_draft_changed
        )
        self._pointer_subscription = Subscription(
            lambda: [
                self.workspace.cursor.events.world,
                *self.workspace.tools.get_signals("tool", "label", "vertices", "radius_mm", "line"),
            ],
            self._schedule_repaint,
        )

    def _list_content_signals(self) -> list[SignalInstance]:
        display = self.workspace.display
        case_fields = (
            "layers",
            "windows",
            "brain_mask",
            "displayed_item",
            "compared_items",
            "selected_diff_target",
            "editing_mask",
            "focus",
        )
        result_fields = ("result", "lesions", "selection_weights", "profiles", "reviewed")
        return [
            *display.get_signals(*display.events),
            *self.case_state.get_signals(*case_fields, *result_fields),
        ]

    def set_case(self, case_state: CaseState) -> None:
        """Display `case_state`, and subscribe to its changes instead of the previous case's."""
        self.case_state = case_state
        self._content_subscription.reconnect()
        self._draft_subscription.reconnect()
        self.redraw()

    def set_maximised(self, is_maximised: bool) -> None:
        """Set whether the view is maximised, and so fills its area regardless of the other planes' scale."""
        self._is_maximised = is_maximised
        self.redraw()

    def release(self) -> None:
        """Cancel the view's subscriptions, and schedule its deletion."""
        self._content_subscription.cancel()
        self._draft_subscription.cancel()
        self._pointer_subscription.cancel()
        self.deleteLater()

    @property
    def frame(self) -> SliceFrame | None:
        """The mapping between slice indices and widget pixels, or None if the case has no layers."""
        if not self.case_state.layers:
            return None
        display, is_four_view_layout = self.workspace.display, self.workspace.display.layout is Layout.FOUR
        rect = QRectF(0, 0, self.width() - SLIDER_WIDTH * (self.index is None), self.height())
        focus = self.case_state.focus if display.frame_tumour and not is_four_view_layout else None
        shared_scale = not self._is_maximised and (
            is_four_view_layout or display.layout is Layout.COMPARE_THREE
        )
        return SliceFrame(self.case_state.case, display, self.plane, rect, focus, shared_scale)

    @property
    def voxel(self) -> Index:
        """The cursor's (x, y, z) index in this view's case, moved to the fixed slice if there is one."""
        x, y, z = (
            coordinate if axis != self.plane or self.index is None else self.index
            for axis, coordinate in enumerate(self.case_state.find_nearest_voxel(self.workspace.cursor.world))
        )
        return x, y, z

    @property
    def displayed_layer(self) -> str:
        """The name of the scan that the view displays."""
        return self.layer or self.workspace.display.layer

    def redraw(self) -> None:
        """Invalidate the cached slice image, and schedule a repaint."""
        self._cache_key = self._cached_pixmap = None
        self._schedule_repaint()

    def _on_draft_changed(self) -> None:
        """Repaint only the area that a stroke touched.

        A stroke changes a small part of its own slice, and seldom intersects the slices of the other views.
        """
        result_item, frame = self.case_state.edit_target, self.frame
        box = (
            result_item.draft.dirty_box
            if result_item and result_item.draft and not result_item.draft.proposal
            else None
        )
        if box is None or frame is None:
            self.redraw()
        elif box[self.plane].start <= self.voxel[self.plane] < box[self.plane].stop:
            horizontal_range, vertical_range = (box[axis] for axis in self.plane.axes)
            voxel_rect = QRectF(
                QPointF(horizontal_range.start, vertical_range.start),
                QPointF(horizontal_range.stop, vertical_range.stop),
            )
            changed_rect = frame.transform.mapRect(voxel_rect).toAlignedRect().marginsAdded(_REPAINT_MARGINS)
            self._dirty_rect |= changed_rect
            self.update(changed_rect)

    def _schedule_repaint(self) -> None:
        self.update()
        self.slider.update()

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self.slider.setGeometry(self.width() - SLIDER_WIDTH, 0, SLIDER_WIDTH, self.height())

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        """Paint the slice, crosshair and tool.

        A slice that is painted a second time, for example under a moving crosshair, is cached as a pixmap.
        """
        frame, pixel_ratio = self.frame, self.devicePixelRatioF()
        cache_key = (frame and self.voxel[self.plane], self.size(), pixel_ratio)
        if cache_key != self._cache_key:
            self._cache_key, self._cached_pixmap = cache_key, None
        elif self._cached_pixmap is None:
            self._cached_pixmap = QPixmap(self.size() * pixel_ratio)
            self._cached_pixmap.setDevicePixelRatio(pixel_ratio)
            self._dirty_rect = self.rect()
        if self._cached_pixmap is not None and not self._dirty_rect.isEmpty():
            with QPainter(self._cached_pixmap) as painter:
                painter.setClipRect(self._dirty_rect)
                self._paint_slice(painter, frame)
            self._dirty_rect = QRect()
        with QPainter(self) as painter:
            if self._cached_pixmap is None:
                self._paint_slice(painter, frame)
            else:
                painter.drawPixmap(0, 0, self._cached_pixmap)
            if frame is not None:
                if frame.display.crosshair and self.voxel == self.case_state.find_nearest_voxel(
                    self.workspace.cursor.world
                ):
                    painting.paint_crosshair(painter, frame, self.voxel)
                self._paint_tool(painter, frame)

    def _paint_slice(self, painter: QPainter, frame: SliceFrame | None) -> None:
        """Paint the scan, overlays and annotations, which are the cacheable part of the view."""
        painter.fillRect(self.rect(), Qt.GlobalColor.black)
        if frame is None:
            return
        case_state, index, title = self.case_state, self.voxel[self.plane], self.displayed_layer
        content = build_slice_content(
            case_state,
            frame.display,
            self.result_item or case_state.session.displayed_item,
            title,
            self.plane,
            index,
        )
        if content is None:
            painter.setPen(painting.SECONDARY_TEXT_COLOUR)
            painter.drawText(self.rect(), Qt.AlignmentFlag.AlignCenter, f"No {title} scan")
            return
        painting.paint_content(painter, frame, content)
        self._rulers = content.rulers
        if self.width() > 330:
            title = f"{self.plane.name.capitalize()} · {title}"
        result_item, status_text = (
            self.result_item or case_state.session.displayed_item,
            f"{index + 1}/{case_state.case.grid.shape[self.plane]}",
        )
        if result_item and (self.plane, index) in result_item.reviewed.slices:
            status_text += " · checked"
        if (
            frame.display.overlay is Overlay.SELECTION
            and result_item
            and result_item.model_description
            and not result_item.model_description.has_scff
        ):
            status_text += " · has no SCFF"
        painting.paint_annotations(painter, frame, title, status_text)

    def _paint_tool(self, painter: QPainter, frame: SliceFrame) -> None:
        """Paint the active tool's footprint and any unfinished ruler or polygon."""
        tools = self.workspace.tools
        colour = frame.display.colours.get(tools.label, _WHITE) if tools.tool is not Tool.ERASER else _WHITE
        current_slice = self.controllers.editing.get_slice_at_cursor(self.case_state, self.plane)
        if (
            tools.tool in (Tool.SMART, Tool.PIECE)
            and self._hover_position is not None
            and tools.active_slice is None
        ):
            hover_index = frame.to_index(self._hover_position)
            if footprint := self.controllers.editing.compute_tool_mask(
                current_slice, self.displayed_layer, hover_index, hover_index
            ):
                painting.paint_mask_outline(painter, frame, *footprint, current_slice.index, _WHITE)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QPen(QColor(*colour), 1.5))
        if tools.tool.is_round and self._hover_position is not None:
            radius = tools.radius_mm * frame.pixels_per_mm
            painter.drawEllipse(self._hover_position, radius, radius)
        if tools.line and self._drag_handler == self._drag_ruler:
            endpoints = self.case_state.case.grid.to_index(tools.line)[:, self.plane.axes]
            painting.paint_ruler(painter, frame, Ruler(tools.line, endpoints, _WHITE, endpoints[1]))
        if tools.vertices and tools.active_slice == current_slice:
            corners = [frame.to_screen(corner) for corner in tools.vertices]
            painter.drawPolyline(corners + ([] if self._hover_position is None else [self._hover_position]))
            painter.drawEllipse(corners[0], 5, 5)

    def _ignore_drag(self, frame: SliceFrame, position: QPointF) -> None:
        pass

    def _move_cursor(self, frame: SliceFrame, position: QPointF) -> None:
        self.controllers.viewing.move_to_voxel(self.case_state, self._to_voxel_index(frame, position))

    def _to_voxel_index(self, frame: SliceFrame, position: QPointF) -> NDArray:
        """Return the continuous (x, y, z) voxel index at `position`, which is in widget pixels."""
        return np.insert(frame.to_index(position), self.plane, self.voxel[self.plane])

    def _find_ruler_endpoint(self, frame: SliceFrame, position: QPointF) -> tuple[Line, int] | None:
        """Return a draggable line with an endpoint near `position`, and that endpoint's index (0 or 1)."""
        if self.workspace.tools.tool not in (Tool.CROSSHAIR, Tool.RULER) or self.result_item:
            return None
        endpoints = ((ruler, endpoint_index) for ruler in self._rulers for endpoint_index in range(2))
        return next(
            (
                (ruler.line, endpoint_index)
                for ruler, endpoint_index in endpoints
                if (frame.to_screen(ruler.endpoints[endpoint_index]) - position).manhattanLength()
                < _HANDLE_TOLERANCE
            ),
            None,
        )

    def _begin_ruler_drag(self, frame: SliceFrame, position: QPointF) -> None:
        """Start dragging the endpoint near `position`, or start a new ruler there."""
        if endpoint := self._find_ruler_endpoint(frame, position):
            self.controllers.measurement.begin_drag(
                self.case_state, endpoint[0][1 - endpoint[1]], endpoint[0]
            )
        else:
            self.controllers.measurement.begin_drag(
                self.case_state,
                as_point(self.case_state.case.grid.to_world(self._to_voxel_index(frame, position))),
            )

    def _drag_ruler(self, frame: SliceFrame, position: QPointF) -> None:
        self.controllers.measurement.update_drag(
            as_point(self.case_state.case.grid.to_world(self._to_voxel_index(frame, position)))
        )

    def _apply_stroke(self, frame: SliceFrame, position: QPointF) -> None:
        self.controllers.editing.paint_stroke(
            self.case_state,
            self.plane,
            self.displayed_layer,
            frame.to_index(self._last_position),
            frame.to_index(position),
        )

    def _extend_contour(self, frame: SliceFrame, position: QPointF) -> None:
        self.controllers.editing.add_vertex(self.case_state, self.plane, frame.to_index(position))

    def _pan_by(self, frame: SliceFrame, offset_pixels: QPointF) -> None:
        offset_mm = np.multiply(offset_pixels.toTuple(), frame.signs) / frame.pixels_per_mm
        pan = frame.display.pan.get(self.plane, (0, 0)) - offset_mm
        self.controllers.viewing.set_item("pan", self.plane, tuple(pan.tolist()))

    def _drag_pan(self, frame: SliceFrame, position: QPointF) -> None:
        self._pan_by(frame, position - self._last_position)

    def _zoom_about(self, frame: SliceFrame, position: QPointF, factor: float) -> None:
        voxel_index = self._to_voxel_index(frame, position)
        self.controllers.viewing.zoom_by(
            factor, {plane: frame.compute_offset_mm(voxel_index, plane) for plane in Plane}
        )

    def _drag_zoom(self, frame: SliceFrame, position: QPointF) -> None:
        self._zoom_about(frame, self._press_position, 1.008 ** (self._last_position.y() - position.y()))

    def _drag_contrast(self, frame: SliceFrame, position: QPointF) -> None:
        """Adjust the window and level: dragging right widens the window, and dragging up brightens."""
        if self.displayed_layer in self.case_state.layers:
            default_window = self.case_state.layers[self.displayed_layer].window
            window_min, window_max = self.case_state.windows.get(self.displayed_layer, default_window)
            offset = position - self._last_position
            width = max(
                (window_max - window_min) * 1.005 ** offset.x(),
                0.01 * (default_window[1] - default_window[0]),
            )
            level = (window_min + window_max) / 2 + 0.003 * offset.y() * width
            self.controllers.viewing.set_window(
                self.case_state, self.displayed_layer, level - width / 2, level + width / 2
            )

    def _add_polygon_vertex(self, frame: SliceFrame, position: QPointF) -> None:
        """Add a vertex at `position`, or close the polygon if `position` is near its first vertex."""
        corners = self.workspace.tools.vertices
        if len(corners) > 2 and (frame.to_screen(corners[0]) - position).manhattanLength() < 9:
            self.controllers.editing.close_polygon()
        else:
            self.controllers.editing.add_vertex(self.case_state, self.plane, frame.to_index(position))

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._last_position = self._press_position = event.position()
        self._cursor_before_press = self.workspace.cursor.world
        self.controllers.viewing.update_settings(plane=self.plane)
        button, modifiers, tool = event.button(), event.modifiers(), self.workspace.tools.tool
        if (frame := self.frame) is None:
            return
        if button == _Button.RightButton:
            self._drag_handler = self._drag_zoom
        elif button == _Button.MiddleButton or modifiers & _Modifier.ShiftModifier:
            self._drag_handler = self._drag_pan
        elif modifiers & _Modifier.ControlModifier:
            self._drag_handler = self._drag_contrast
        else:
            if self.case_state is not self.workspace.current or (
                self.result_item and self.result_item is self.case_state.reference
            ):
                tool = Tool.CROSSHAIR
            elif self.result_item and tool is not Tool.CROSSHAIR:
                self.controllers.results.select(self.case_state, self.result_item)
            self.controllers.viewing.go_to_slice(self.case_state, self.plane, self.voxel[self.plane])
            press_handler, self._drag_handler = {
                Tool.RULER: (self._begin_ruler_drag, self._drag_ruler),
                Tool.CROSSHAIR: (self._move_cursor, self._move_cursor),
                Tool.POLYGON: (self._add_polygon_vertex, self._ignore_drag),
                Tool.CONTOUR: (self._extend_contour, self._extend_contour),
                Tool.PIECE: (self._apply_stroke, self._ignore_drag),
            }.get(
                Tool.RULER if self._find_ruler_endpoint(frame, self._last_position) else tool,
                (self._apply_stroke, self._apply_stroke),
            )
            press_handler(frame, self._last_position)

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        previous_position, self._hover_position = self._hover_position, event.position()
        if event.buttons() and (frame := self.frame):
            self._drag_handler(frame, self._hover_position)
        elif self._rulers and (frame := self.frame):
            self.setCursor(Qt.CursorShape.SizeAllCursor) if self._find_ruler_endpoint(
                frame, self._hover_position
            ) else self.unsetCursor()
        self._last_position, tools = self._hover_position, self.workspace.tools
        if (
            tools.tool.is_round
            and tools.active_slice
            and previous_position is not None
            and (frame := self.frame)
        ):
            brush_extent = QPointF(1, 1) * tools.radius_mm * frame.pixels_per_mm
            for position in (previous_position, self._hover_position):  # repaint only the brush outline
                self.update(
                    QRectF(position - brush_extent, position + brush_extent)
                    .toAlignedRect()
                    .marginsAdded(_REPAINT_MARGINS)
                )
        elif tools.tool is not Tool.CROSSHAIR:
            self.update()

    @override
    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if self._drag_handler == self._extend_contour:
            self.controllers.editing.close_polygon()
        self._drag_handler = self._ignore_drag
        self.controllers.measurement.end_drag()
        self.controllers.editing.commit()

    @override
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        tool = self.workspace.tools.tool
        if tool is Tool.POLYGON:
            self.controllers.editing.close_polygon()
        elif tool is Tool.CROSSHAIR and event.button() == _Button.LeftButton:
            # The first click of the double click moved the cursor; restore it.
            self.controllers.viewing.move_to_point(self.case_state, self._cursor_before_press)
            self.double_clicked.emit()
        else:
            self.mousePressEvent(event)

    @override
    def wheelEvent(self, event: QWheelEvent) -> None:
        angle_delta = event.angleDelta().y()
        if event.modifiers() & _Modifier.ControlModifier and (frame := self.frame):
            self._zoom_about(frame, event.position(), 1.15 ** (angle_delta / 120))
            return
        self._wheel_remainder += angle_delta  # touchpads send fractions of a 120-unit step
        steps = int(self._wheel_remainder / 120)
        self._wheel_remainder -= 120 * steps
        self.controllers.viewing.update_settings(plane=self.plane)
        self.controllers.viewing.step_cursor(self.case_state, self.plane, steps)

    @override
    def leaveEvent(self, event: QEvent) -> None:
        self._hover_position = None
        if self.workspace.tools.tool is not Tool.CROSSHAIR:
            self.update()
