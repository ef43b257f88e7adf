"""Rasterisation of the drawing tools' shapes to voxel masks."""

from collections.abc import Sequence

import numpy as np
import scipy  # Submodules load on first use, so they do not delay the first window.
from numpy.typing import ArrayLike, NDArray

from cfci_core.geometry import Box, Grid


def compute_stroke_mask(
    grid: Grid, start: ArrayLike, end: ArrayLike, radius_mm: float, slice_axis: int | None
) -> tuple[Box, NDArray]:
    """Compute the voxels within a radius of a line segment, including those on the segment.

    Args:
        grid: Defines the voxel spacing and the bounds to which the result is clipped.
        start: Start point as a continuous 3D voxel index, which is rounded to the nearest voxel.
        end: End point, in the same coordinates.
        radius_mm: Brush radius. At least half the smallest voxel spacing is used.
        slice_axis: Axis along which the mask does not extend beyond the slice, or None for a 3D brush.

    Returns:
        A box in `grid`, and a boolean mask with its shape.
    """
    endpoints, spacing = np.rint(np.array([start, end])), grid.spacing
    margin = np.where(np.arange(3) == slice_axis, 0, np.ceil(radius_mm / spacing))
    lower_corner, upper_corner = (
        corner.clip(0, grid.shape).astype(int).tolist()
        for corner in (endpoints.min(0) - margin, endpoints.max(0) + margin + 1)
    )
    box = tuple(map(slice, lower_corner, upper_corner, strict=True))
    offsets = [
        (index - start_index) * step_mm
        for index, start_index, step_mm in zip(np.ogrid[box], endpoints[0], spacing, strict=True)
    ]
    segment = (endpoints[1] - endpoints[0]) * spacing
    projection = np.clip(
        sum(map(np.multiply, offsets, segment, strict=True)) / max(segment @ segment, 1e-9), 0, 1
    )
    squared_distance = np.sum(
        [(offset - projection * component) ** 2 for offset, component in zip(offsets, segment, strict=True)],
        0,
    )
    return box, squared_distance <= max(radius_mm, spacing.min() / 2) ** 2


def grow_region(
    image: NDArray, region_mask: NDArray, seeds: NDArray, min_intensity: float, max_intensity: float
) -> NDArray:
    """Select the voxels within an intensity range that are connected to a seed.

    Args:
        image: 3D intensities, which are denoised with a Gaussian filter (σ = 0.7 voxels) first.
        region_mask: Boolean array with the shape of `image` that limits the selection.
        seeds: Boolean array with the shape of `image`.
        min_intensity: Inclusive lower bound.
        max_intensity: Inclusive upper bound.

    Returns:
        Boolean mask, with the shape of `image`, of the 6-connected components that contain a seed.
    """
    smoothed_image = scipy.ndimage.gaussian_filter(image.astype(np.float32), 0.7)
    components = scipy.ndimage.label(
        region_mask & (smoothed_image >= min_intensity) & (smoothed_image <= max_intensity)
    )[0]
    return np.isin(components, components[seeds]) & (components > 0)


def compute_polygon_mask(shape: Sequence[int], vertices: Sequence[ArrayLike]) -> NDArray:
    """Rasterise a polygon by the even-odd rule.

    Args:
        shape: Size of the 2D output, in pixels.
        vertices: Continuous pixel indices, in the axis order of `shape`.

    Returns:
        Boolean mask of the pixels whose centres lie inside the polygon.
    """
    u, v = np.ix_(*map(np.arange, shape))
    inside = np.zeros(shape, bool)
    points = np.array(vertices, float)
    for (u0, v0), (u1, v1) in zip(points, np.roll(points, -1, 0), strict=True):
        if v0 != v1:
            inside ^= ((v0 > v) != (v1 > v)) & (u < u0 + (v - v0) * (u1 - u0) / (v1 - v0))
    return inside
