"""Mapping between slice coordinates and screen coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PySide6.QtCore import QPointF, QRectF, QSize
from PySide6.QtGui import QTransform

from cfci_app.model.display import DisplaySettings, Plane
from cfci_core.cases.case import Case
from cfci_core.geometry import Box

_AXIS_LETTERS = ("LR", "PA", "IS")  # negative and positive direction of each RAS axis
_FOCUS_MARGIN_MM, _MIN_EXTENT_MM = 14, 95


def compute_view_bounds(case: Case, focus: Box | None) -> NDArray:
    """Compute the part of the volume that is fitted into a view.

    Args:
        case: Case whose anchor scan gives the extent of the head.
        focus: Box to frame with a margin, or None for the whole head.

    Returns:
        The start and stop along each axis in voxels, shape (3, 2).
    """
    head_bounds, spacing = (
        np.array([(axis_slice.start, axis_slice.stop) for axis_slice in case.anchor.tissue_box]),
        case.grid.spacing,
    )
    centre, size = head_bounds.mean(1), np.ptp(head_bounds, axis=1) * 1.1
    if focus:
        focus_bounds = np.array([(axis_slice.start, axis_slice.stop) for axis_slice in focus])
        focus_extent_mm = np.ptp(focus_bounds, axis=1) * spacing + 2 * _FOCUS_MARGIN_MM
        focus_size = (focus_extent_mm.clip(min=_MIN_EXTENT_MM) / spacing).clip(max=size)
        centre, size = (
            focus_bounds.mean(1).clip(centre - (size - focus_size) / 2, centre + (size - focus_size) / 2),
            focus_size,
        )
    return np.stack([centre - size / 2, centre + size / 2], 1)


@dataclass(frozen=True)
class SliceFrame:
    """Geometry of one slice view: scale, pan and mirroring within the screen rectangle `rect`."""

    case: Case
    display: DisplaySettings
    plane: Plane
    rect: QRectF
    focus: Box | None = None
    """Box to frame, with a margin of surrounding brain, instead of the whole head."""
    shared_scale: bool = False
    """Whether to fit all three planes, so that views of equal size have the same scale."""

    @cached_property
    def spacing(self) -> NDArray:
        """Voxel size in millimetres along the (horizontal, vertical) axes."""
        return self.case.grid.spacing[list(self.plane.axes)]

    @cached_property
    def _view_bounds(self) -> NDArray:
        return compute_view_bounds(self.case, self.focus)

    def compute_offset_mm(self, voxel: ArrayLike, plane: Plane) -> NDArray:
        """Return the offset of the 3D index `voxel` from the framed centre, along the axes of `plane`."""
        return ((np.add(voxel, 0.5) - self._view_bounds.mean(1)) * self.case.grid.spacing)[list(plane.axes)]

    @cached_property
    def pixels_per_mm(self) -> float:
        """Screen scale, including the zoom factor."""
        extent = np.ptp(self._view_bounds, axis=1) * self.case.grid.spacing
        planes = Plane if self.shared_scale else [self.plane]
        fit_scale = min(min(self.rect.size().toTuple() / extent[list(plane.axes)]) for plane in planes)
        return max(float(fit_scale), 1e-3) * self.display.zoom

    @cached_property
    def signs(self) -> NDArray:
        """For each in-plane axis, 1 if it increases in the direction of the screen's axis, else -1."""
        return np.array([-1 if self.display.is_mirrored(self.plane) else 1, -1])

    @cached_property
    def transform(self) -> QTransform:
        """Transform from slice pixels, whose centres are at index + 0.5, to screen coordinates."""
        scale = self.signs * self.spacing * self.pixels_per_mm
        centre = (
            self._view_bounds.mean(1)[list(self.plane.axes)]
            + self.display.pan.get(self.plane, (0, 0)) / self.spacing
        )
        shift = np.array(self.rect.center().toTuple()) - centre * scale
        return QTransform(scale[0], 0, 0, scale[1], shift[0], shift[1])

    def to_screen(self, index: ArrayLike) -> QPointF:
        """Convert the in-plane voxel coordinates `index` to a screen position."""
        return self.transform.map(QPointF(*np.add(index, 0.5)))

    def to_index(self, point: QPointF) -> NDArray:
        """Convert the screen position `point` to fractional in-plane voxel coordinates."""
        return np.subtract(self.transform.inverted()[0].map(point).toTuple(), 0.5)

    @property
    def orientation_letters(self) -> tuple[str, str, str, str]:
        """Orientation letters at the left, right, top and bottom; "?" if the orientation is unknown."""
        if not self.case.anchor.storage.has_orientation:
            return "?", "?", "?", "?"
        horizontal, vertical = (
            _AXIS_LETTERS[axis][::sign] for axis, sign in zip(self.plane.axes, self.signs, strict=True)
        )
        return horizontal[0], horizontal[1], vertical[0], vertical[1]


def compute_column_count(
    view_count: int, available_size: QSize, extent: NDArray, header_height: int = 0
) -> int:
    """Return the number of grid columns that maximises the scale of the views.

    Args:
        view_count: Number of views in the grid.
        available_size: Size of the whole grid in pixels.
        extent: Width and height of the content of one view, in any unit.
        header_height: Pixels reserved above each view.
    """

    def compute_scale(column_count: int) -> float:
        return min(
            available_size.width() / column_count / extent[0],
            (available_size.height() / -(-view_count // column_count) - header_height) / extent[1],
        )

    return max(range(1, view_count + 1), key=compute_scale)
