"""Voxel grids, volumes, bounding boxes and resampling.

Every affine maps voxel indices to world coordinates, which are RAS millimetres.
"""

__lazy_modules__ = ["SimpleITK"]

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray

Box = tuple[slice, ...]
"""One slice per spatial axis, in voxel indices."""
Point = tuple[float, float, float]
"""World coordinates (x, y, z)."""


def as_point(coordinates: ArrayLike) -> Point:
    """Convert three world coordinates to a tuple of Python floats."""
    x, y, z = np.asarray(coordinates, float).tolist()
    return x, y, z


@dataclass(frozen=True, eq=False)
class Grid:
    """The shape of a 3D array and its position in world space."""

    shape: tuple[int, ...]
    affine: NDArray
    """4×4 matrix from voxel indices to RAS millimetres. Integer indices are voxel centres."""

    @property
    def spacing(self) -> NDArray:
        """Voxel size along each axis in mm, shape (3,)."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def extent(self) -> NDArray:
        """Field of view along each axis in mm, shape (3,)."""
        return self.spacing * self.shape

    @property
    def voxel_ml(self) -> float:
        """Volume of one voxel in mL."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def to_world(self, index: ArrayLike) -> NDArray:
        """Convert voxel indices of shape (..., 3) to world coordinates."""
        return np.asarray(index) @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_index(self, coordinates: ArrayLike) -> NDArray:
        """Convert world coordinates of shape (..., 3) to continuous voxel indices."""
        return (np.asarray(coordinates) - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T

    def compute_corners(self) -> NDArray:
        """Return the world coordinates of the grid's eight outer corners, shape (8, 3)."""
        return self.to_world(list(product(*[(-0.5, n - 0.5) for n in self.shape])))

    def crop_or_pad(self, start_index: ArrayLike, shape: ArrayLike) -> "Grid":
        """Return the grid on the same lattice that begins at `start_index` and has `shape`.

        The new grid may extend beyond this one, and `start_index` may be negative.
        """
        affine = self.affine.copy()
        affine[:3, 3] = self.to_world(start_index)
        return Grid(tuple(int(size) for size in np.asarray(shape)), affine)

    def crop(self, box: Box) -> "Grid":
        """Return the part of this grid that `box` selects."""
        return self.crop_or_pad(
            [axis_slice.start for axis_slice in box],
            [axis_slice.stop - axis_slice.start for axis_slice in box],
        )

    def fit_to_points(self, points: NDArray) -> "Grid":
        """Return the smallest grid on the same lattice whose voxels cover `points`.

        Args:
            points: World coordinates, shape (N, 3). They may lie outside this grid.
        """
        indices = self.to_index(points)
        start_index = np.floor(indices.min(0) + 0.51)
        shape = np.ceil(indices.max(0) - 0.51) - start_index + 1
        return self.crop_or_pad(start_index, shape.clip(min=1))

    def with_spacing(self, spacing_mm: float) -> "Grid":
        """Return a grid of isotropic `spacing_mm` voxels with the same axes and first outer corner."""
        scale = spacing_mm / self.spacing
        scale[np.abs(scale - 1) < 0.002] = 1  # avoid interpolating for a header's rounding error
        return self.downsample(scale)

    def downsample(self, factors: ArrayLike) -> "Grid":
        """Return a grid of larger voxels that has the same first outer corner and covers this grid.

        Args:
            factors: Ratio of new to old voxel size: a scalar, or one value per axis.
        """
        scale = np.broadcast_to(factors, 3)
        affine = self.affine @ np.diag([*scale, 1])
        affine[:3, 3] = self.to_world((scale - 1) / 2)
        return Grid(tuple(int(size) for size in np.ceil(self.shape / scale - 0.01)), affine)

    def pad(self, voxel_count: ArrayLike) -> "Grid":
        """Return the grid extended at both ends of each axis by `voxel_count` (a scalar or one per axis)."""
        margin = np.broadcast_to(voxel_count, 3)
        return self.crop_or_pad(-margin, self.shape + 2 * margin)

    def apply_transform(self, transform: NDArray) -> "Grid":
        """Return the same voxels moved by `transform`, a 4×4 matrix on world coordinates."""
        return Grid(self.shape, transform @ self.affine)

    def flip(self, axes: tuple[int, ...]) -> "Grid":
        """Return the grid that covers the same space with the voxel order of `axes` reversed."""
        flip_matrix = np.eye(4)
        for axis in axes:
            flip_matrix[axis, axis], flip_matrix[axis, 3] = -1, self.shape[axis] - 1
        return Grid(self.shape, self.affine @ flip_matrix)

    def overlaps(self, other: "Grid") -> bool:
        """Return whether the centre of either grid lies inside the other."""
        return self.contains(other.compute_corners().mean(0)) or other.contains(
            self.compute_corners().mean(0)
        )

    def contains(self, point: ArrayLike) -> bool:
        """Return whether `point`, in world coordinates, lies inside the field of view."""
        index = self.to_index(point) + 0.5
        return bool(((index >= 0) & (index <= self.shape)).all())

    def matches(self, other: "Grid") -> bool:
        """Return whether `other` has the same shape and its corners agree within 0.05 mm."""
        return self.shape == other.shape and np.allclose(
            self.compute_corners(), other.compute_corners(), atol=0.05
        )


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D array of shape `grid.shape`, with its position in world space."""

    data: NDArray
    grid: Grid

    def crop(self, box: Box) -> "Volume":
        """Return the part of the volume that `box` selects. The data is a view, not a copy."""
        return Volume(self.data[box], self.grid.crop(box))

    def average_pool(self, factors: ArrayLike) -> "Volume":
        """Downsample by averaging non-overlapping blocks, zero-padding incomplete ones.

        Args:
            factors: Block size in voxels: an integer, or one per axis.

        Returns:
            A float32 volume on the downsampled grid.
        """
        block_shape, grid = np.broadcast_to(factors, 3), self.grid.downsample(factors)
        data = self.data
        for axis in np.argsort(np.abs(data.strides))[::-1]:  # largest stride first, to add contiguous planes
            first_planes, *remaining_planes = (
                np.moveaxis(data, axis, 0)[offset :: block_shape[axis]] for offset in range(block_shape[axis])
            )
            total = first_planes.astype(np.float32, copy=bool(remaining_planes))
            for planes in remaining_planes:
                total[: len(planes)] += planes
            data = np.moveaxis(total, 0, axis)
        return Volume(data / np.float32(block_shape.prod()), grid)

    def compute_digest(self) -> str:
        """Return the first 32 hexadecimal digits of a SHA-256 hash of the voxels and the grid."""
        hasher = hashlib.sha256(self.data.tobytes("F"))
        hasher.update(f"{self.grid.shape}{self.grid.affine.round(4) + 0}".encode())
        return hasher.hexdigest()[:32]


def compute_bounding_box(mask: NDArray, margin: int = 0) -> Box | None:
    """Return the smallest box that contains the non-zero voxels of `mask`, or None if it has none.

    Args:
        mask: 3D array.
        margin: Voxels to add on every side. The box is clipped to the array.
    """
    outer_axis = int(np.argmax(np.abs(mask.strides)))
    projection = np.asarray(mask.any(outer_axis))
    inner_axes = [axis for axis in range(3) if axis != outer_axis]
    profiles = {
        outer_axis: mask.any(tuple(inner_axes)),
        inner_axes[0]: projection.any(1),
        inner_axes[1]: projection.any(0),
    }
    occupied_indices = [np.flatnonzero(profiles[axis]) for axis in range(3)]
    if not occupied_indices[0].size:
        return None
    return tuple(
        slice(max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, size))
        for indices, size in zip(occupied_indices, mask.shape, strict=True)
    )


def merge_boxes(boxes: Iterable[Box | None]) -> Box:
    """Return the smallest box that contains all `boxes`, ignoring None; the first voxel if there is none."""
    valid_boxes = [box for box in boxes if box] or [(slice(0, 1),) * 3]
    return tuple(
        slice(
            min(axis_slice.start for axis_slice in axis_slices),
            max(axis_slice.stop for axis_slice in axis_slices),
        )
        for axis_slices in zip(*valid_boxes, strict=True)
    )


def build_block_index(start: Iterable[int], stop: Iterable[int]) -> tuple[Any, ...]:
    """Return the index expression that selects `start` to `stop` (exclusive) of the last three axes."""
    return (..., *map(slice, start, stop))


def compute_overlap_indices(
    start_index: ArrayLike, block_shape: ArrayLike, array_shape: ArrayLike
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Compute the intersection of a block with an array, along the last three axes.

    Args:
        start_index: Array index of the block's first voxel. It may be negative.
        block_shape: The block's three spatial sizes.
        array_shape: The array's three spatial sizes.

    Returns:
        The index expression that selects the intersection in the block, and the one for the array.
    """
    block_start, block_size = np.asarray(start_index, int), np.asarray(block_shape, int)
    overlap_start = block_start.clip(min=0)
    overlap_stop = (block_start + block_size).clip(max=np.asarray(array_shape)).clip(min=overlap_start)
    return build_block_index(overlap_start - block_start, overlap_stop - block_start), build_block_index(
        overlap_start, overlap_stop
    )


def crop_or_pad(data: NDArray, start_index: ArrayLike, shape: ArrayLike, fill: ArrayLike = 0) -> NDArray:
    """Copy a block of the last three axes of `data`, padding where it extends beyond the array.

    Args:
        data: Array of shape (..., X, Y, Z).
        start_index: Index of the block's first voxel. It may be negative.
        shape: The block's three spatial sizes.
        fill: Padding value, broadcast against the block.

    Returns:
        An array of shape (..., *shape) with the dtype of `data`.
    """
    target_index, source_index = compute_overlap_indices(start_index, shape, data.shape[-3:])
    block = np.empty((*data.shape[:-3], *np.asarray(shape, int)), data.dtype)
    if block[target_index].shape != block.shape:
        block[...] = np.asarray(fill, data.dtype)
    block[target_index] = data[source_index]
    return block


def find_exact_block(
    mapping: NDArray, source_shape: tuple[int, ...], target_shape: tuple[int, ...]
) -> tuple[tuple[int, ...], NDArray] | None:
    """Determine whether a resampling reduces to a flip followed by a crop or pad.

    Args:
        mapping: 4×4 matrix from target voxel indices to source voxel indices.
        source_shape: Shape of the array that is read.
        target_shape: Shape of the array that is produced.

    Returns:
        The source axes to flip and the block's start index in the flipped source, or None if the resampling
        needs interpolation.
    """
    rounded = np.rint(mapping)
    rounding_error = abs(mapping - rounded)[:3] @ [*target_shape, 1]
    if rounding_error.max() >= 0.05 or not np.array_equal(abs(rounded[:3, :3]), np.eye(3)):
        return None
    is_flipped, start_index = np.diag(mapping)[:3] < 0, np.rint(mapping[:3, 3])
    return tuple(np.flatnonzero(is_flipped).tolist()), np.where(
        is_flipped, np.subtract(source_shape, 1) - start_index, start_index
    )


def is_axis_parallel(mapping: NDArray, target_shape: tuple[int, ...]) -> bool:
    """Return whether `mapping` only scales and translates, within 0.01 voxels over `target_shape`."""
    off_diagonal = mapping[:3, :3] - np.diag(mapping.diagonal()[:3])
    return bool((abs(off_diagonal) @ target_shape).max() < 0.01)


def iter_axis_samples(
    mapping: NDArray, source_shape: tuple[int, ...], target_shape: tuple[int, ...], *, nearest: bool
) -> Iterator[tuple[int, NDArray, NDArray, NDArray, NDArray]]:
    """Yield the sampling positions of a separable resampling, for the axes that shrink most first.

    Args:
        mapping: Axis-parallel 4×4 matrix from target voxel indices to source voxel indices.
        source_shape: Shape of the array that is read.
        target_shape: Shape of the array that is produced.
        nearest: Make the lower indices those of the nearest source planes.

    Yields:
        The axis and four arrays with one element per target plane: the lower source index, the upper source
        index, the weight of the upper plane (shaped to broadcast along the axis), and whether the target
        plane lies outside the source.
    """
    for axis in np.argsort(np.divide(target_shape, source_shape), kind="stable").tolist():
        last_index = source_shape[axis] - 1
        coordinates = (mapping[axis, axis] * np.arange(target_shape[axis]) + mapping[axis, 3]).round(6)
        lower_indices = np.floor(coordinates.clip(0, last_index) + (0.5 if nearest else 0)).astype(int)
        upper_weights = (
            (coordinates.clip(0, last_index) - lower_indices)
            .astype(np.float32)
            .reshape(-1, *[1] * (2 - axis))
        )
        yield (
            axis,
            lower_indices,
            np.minimum(lower_indices + 1, last_index),
            upper_weights,
            (coordinates < -0.5) | (coordinates >= last_index + 0.5),
        )


def _resample_separable(
    data: NDArray, mapping: NDArray, target_shape: tuple[int, ...], *, nearest: bool, fill: float
) -> NDArray:
    """Resample between grids with parallel axes, one axis at a time."""
    if data.strides[0] < data.strides[2]:  # `take` would first copy the whole array into C order
        return _resample_separable(
            data.T, mapping[[2, 1, 0, 3]][:, [2, 1, 0, 3]], target_shape[::-1], nearest=nearest, fill=fill
        ).T
    outside_planes = []
    for axis, lower_indices, upper_indices, upper_weights, is_outside in iter_axis_samples(
        mapping, data.shape, target_shape, nearest=nearest
    ):
        outside_planes.append((axis, is_outside))
        resampled = data.take(lower_indices, axis)
        if not nearest:
            resampled = resampled.astype(np.float32, copy=False)
            difference = data.take(upper_indices, axis).astype(np.float32, copy=False)
            difference -= resampled
            difference *= upper_weights
            resampled += difference
        data = resampled
    for axis, is_outside in outside_planes:
        np.moveaxis(data, axis, 0)[is_outside] = fill
    return data


def resample(volume: Volume, grid: Grid, *, nearest: bool = False, fill: float = 0) -> NDArray:
    """Resample `volume` onto `grid`, by trilinear interpolation unless `nearest` is set.

    Crops, padding and flips are exact copies.

    Args:
        volume: The source.
        grid: The target grid, in the same world space.
        nearest: Use nearest-neighbour interpolation, as labels require. Boolean masks always use it.
        fill: Value for voxels outside `volume`.

    Returns:
        An array of shape `grid.shape`: float32 if interpolated linearly, else of the source's dtype.
    """
    mapping = np.linalg.solve(volume.grid.affine, grid.affine)
    if block := find_exact_block(mapping, volume.grid.shape, grid.shape):
        flipped_axes, start_index = block
        return crop_or_pad(np.flip(volume.data, flipped_axes), start_index, grid.shape, fill)
    is_mask = volume.data.dtype == bool
    if is_axis_parallel(mapping, grid.shape):
        return _resample_separable(volume.data, mapping, grid.shape, nearest=nearest or is_mask, fill=fill)

    # SimpleITK's axis order is the reverse of numpy's.
    transform = sitk.AffineTransform(mapping[2::-1, 2::-1].ravel(), mapping[2::-1, 3])
    dtype = np.uint8 if is_mask else volume.data.dtype if nearest else np.float32
    image = sitk.GetImageFromArray(np.ascontiguousarray(volume.data, dtype))
    interpolator = sitk.sitkNearestNeighbor if nearest or is_mask else sitk.sitkLinear
    resampled = sitk.Resample(image, grid.shape[::-1], transform, interpolator, defaultPixelValue=float(fill))
    values = sitk.GetArrayFromImage(resampled)
    return values.view(bool) if is_mask else values
