"""A slice view's slider, which marks the tumour, the reviewed slices, and the next slice to review."""

from collections.abc import Callable
from typing import override

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QPixmap
from PySide6.QtWidgets import QWidget

from cfci_app import theme
from cfci_app.controllers.application import Controllers
from cfci_app.model.case_state import CaseState
from cfci_app.model.display import Plane
from cfci_app.model.result_item import ResultItem
from cfci_app.model.tools import Tool
from cfci_core.labels import Label

SLIDER_WIDTH = 18
_END_MARGIN = 6
_REVIEWED_COLOUR, _SUGGESTED_COLOUR = QColor("white"), QColor(theme.WARNING)


class SliceSlider(QWidget):
    """A vertical slider over the slices of one plane, with slice 0 at the bottom.

    Args:
        controllers: Provide the workspace, and move the cursor.
        plane: The plane whose slices the slider selects.
        get_displayed: Returns the view's case and the result that the view displays.
        parent: The slice view.
    """

    def __init__(
        self,
        controllers: Controllers,
        plane: Plane,
        get_displayed: Callable[[], tuple[CaseState, ResultItem | None]],
        parent: QWidget,
    ) -> None:
        super().__init__(parent)
        self.controllers, self.workspace, self.plane, self._get_displayed = (
            controllers,
            controllers.workspace,
            plane,
            get_displayed,
        )
        self.setAccessibleName(f"{plane.name.capitalize()} slice")
        self.setToolTip("White: checked slices. Amber: the next one worth checking (G).")
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self._track_cache: tuple[object, QPixmap] | None = None

    @property
    def _slice_count(self) -> int:
        return self._get_displayed()[0].case.grid.shape[self.plane]

    def to_widget_y(self, index: float) -> float:
        """Return the y coordinate, in widget pixels, of the centre of slice `index`."""
        return (
            self.height()
            - _END_MARGIN
            - (index + 0.5) / self._slice_count * (self.height() - 2 * _END_MARGIN)
        )

    def _paint_track(self, painter: QPainter, result_item: ResultItem | None, is_editing: bool) -> None:
        """Paint each slice's voxel counts as a stacked bar, and mark the reviewed and suggested slices."""
        painter.fillRect(self.rect(), QColor(theme.BASE))
        if result_item is None or result_item.profiles is None:
            return
        profile, reviewed_slices = (
            result_item.profiles[self.plane],
            result_item.reviewed.list_slice_indices(self.plane),
        )
        bar_widths = np.cumsum(
            [profile.voxel_counts[label] for label in (Label.ET, Label.NCR, Label.ED, Label.CAVITY)], 0
        )
        bar_widths = bar_widths * ((SLIDER_WIDTH - 5) / max(bar_widths.max(), 1))
        bar_widths[bar_widths > 0] += 1  # keeps the smallest lesion visible
        edge_ys = [self.to_widget_y(edge - 0.5) for edge in range(self._slice_count + 1)]
        for label, widths in zip(
            (Label.CAVITY, Label.ED, Label.NCR, Label.ET), bar_widths[::-1], strict=True
        ):
            colour = QColor(*self.workspace.display.colours[label]).darker(125)
            for index in np.flatnonzero(widths).tolist():
                top = edge_ys[index + 1]
                painter.fillRect(
                    QRectF(SLIDER_WIDTH - widths[index], top, widths[index], edge_ys[index] - top), colour
                )
        for index in reviewed_slices:
            painter.fillRect(QRectF(0, self.to_widget_y(index) - 1, 9, 2), _REVIEWED_COLOUR)
        if (is_editing or reviewed_slices) and (
            suggested_index := profile.suggest_review_slice(reviewed_slices)
        ) is not None:
            y = self.to_widget_y(suggested_index)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(_SUGGESTED_COLOUR)
            painter.drawPolygon([QPointF(0, y - 5), QPointF(8, y), QPointF(0, y + 5)])

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        (case_state, result_item), pixel_ratio = self._get_displayed(), self.devicePixelRatioF()
        is_editing = self.workspace.tools.tool is not Tool.CROSSHAIR
        cache_key = (
            result_item and (result_item.profiles, result_item.reviewed),
            is_editing,
            self.height(),
            pixel_ratio,
            self.workspace.display.colour_blind,
        )
        if self._track_cache is None or self._track_cache[0] != cache_key:
            track = QPixmap(self.size() * pixel_ratio)
            track.setDevicePixelRatio(pixel_ratio)
            with QPainter(track) as painter:
                self._paint_track(painter, result_item, is_editing)
            self._track_cache = cache_key, track
        with QPainter(self) as painter:
            painter.drawPixmap(0, 0, self._track_cache[1])
            painter.setPen(QPen(QColor(120, 200, 255), 1.5))
            y = self.to_widget_y(case_state.find_nearest_voxel(self.workspace.cursor.world)[self.plane])
            painter.drawRect(QRectF(1, y - 3, SLIDER_WIDTH - 2, 6))

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        fraction = (self.height() - _END_MARGIN - event.position().y()) / (self.height() - 2 * _END_MARGIN)
        self.controllers.viewing.go_to_slice(
            self._get_displayed()[0], self.plane, round(fraction * self._slice_count - 0.5)
        )

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons():
            self.mousePressEvent(event)

    @override
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)
