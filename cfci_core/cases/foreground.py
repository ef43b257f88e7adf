"""Separation of the head from a constant background of any value."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cfci_core.geometry import Box, compute_bounding_box

_MIN_BORDER_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class Foreground:
    """The voxels of a scan that are not background."""

    box: Box
    """Their bounding box in the scan."""
    mask: NDArray[np.bool_]
    """Their mask, cropped to `box`."""
    background: float | None
    """The background value adjacent to the head; None if the background is noise, or there is none."""


def _get_corner_values(data: NDArray) -> NDArray:
    return data[tuple(slice(None, None, max(size - 1, 1)) for size in data.shape)]


def _find_border_value(data: NDArray, foreground_mask: NDArray) -> float | None:
    """Return the value that fills all corners or much of the six faces, or None if no value does.

    Only voxels in `foreground_mask`, which are not yet classified as background, count.
    """
    if _get_corner_values(foreground_mask).all() and (_get_corner_values(data) == data[0, 0, 0]).all():
        return data[0, 0, 0]
    faces = [(*[slice(None)] * axis, end) for axis in range(3) for end in (0, -1)]
    face_values: list[NDArray] = [data[face][foreground_mask[face]] for face in faces]
    border = np.concatenate(face_values)
    values, counts = np.unique(border, return_counts=True)
    if counts.size and counts.max() > _MIN_BORDER_FRACTION * sum(data[face].size for face in faces):
        return values[counts.argmax()]
    return None


def find_foreground(data: NDArray) -> Foreground | None:
    """Find the foreground of the 3D array `data`, or return None if all of it is background.

    Background values are removed iteratively from the border inwards, because a scan that was z-scored and
    then zero-padded has two. Non-finite voxels are background too.
    """
    foreground_mask = np.isfinite(data) if data.dtype.kind == "f" else np.ones_like(data, bool)
    start_index, background = np.zeros(3, int), None if _get_corner_values(foreground_mask).any() else 0.0
    while True:
        if (value := _find_border_value(data, foreground_mask)) is not None:
            foreground_mask &= data != value
            background = float(value)
        if (box := compute_bounding_box(foreground_mask)) is None:
            return None
        if value is None and data[box].shape == data.shape:
            return Foreground(
                tuple(map(slice, start_index.tolist(), (start_index + data.shape).tolist())),
                foreground_mask,
                background,
            )
        data, foreground_mask = data[box], foreground_mask[box]
        start_index += [axis_slice.start for axis_slice in box]
