"""Cropping and resampling of torch tensors on their own device; the counterpart of `geometry`.

The sampling positions come from `geometry`.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from cfci_core.geometry import (
    Grid,
    compute_overlap_indices,
    find_exact_block,
    is_axis_parallel,
    iter_axis_samples,
)


def to_tensor_like(reference: Tensor, values: ArrayLike) -> Tensor:
    """Convert a small array of `values` to a float32 tensor on the device of `reference`."""
    return torch.from_numpy(np.array(values, np.float32)).to(reference.device, non_blocking=True)


def crop_or_pad(data: Tensor, start_index: ArrayLike, shape: ArrayLike, fill: ArrayLike = 0) -> Tensor:
    """Copy a block of the last three axes of `data`, padding where it extends beyond the tensor.

    Args:
        data: Tensor of shape (..., X, Y, Z).
        start_index: Index of the block's first voxel. It may be negative.
        shape: The block's three spatial sizes.
        fill: Padding value, broadcast against the block.

    Returns:
        A tensor of shape (..., *shape) with the dtype and device of `data`.
    """
    target_index, source_index = compute_overlap_indices(start_index, shape, data.shape[-3:])
    block = data.new_empty((*data.shape[:-3], *np.asarray(shape, int).tolist()))
    if block[target_index].shape != block.shape:
        block[...] = to_tensor_like(data, fill)
    block[target_index] = data[source_index]
    return block


def downsample_by_two(data: Tensor) -> Tensor:
    """Average-pool the last three axes with a 2×2×2 kernel in float32, zero-padding odd sizes."""
    for axis in (-3, -2, -1):
        planes = data.movedim(axis, 0)
        total = planes[::2].to(torch.float32, copy=True)
        total[: len(planes) // 2] += planes[1::2]
        data = total.movedim(0, axis)
    return data / 8


def resample(data: Tensor, source_grid: Grid, target_grid: Grid, fill: float = 0) -> Tensor:
    """Resample `data` by trilinear interpolation, or by nearest neighbour if it is boolean.

    Args:
        data: Tensor of shape `source_grid.shape`.
        source_grid: The grid of `data`.
        target_grid: The grid of the result, in the same world space.
        fill: Value for voxels outside `source_grid`.

    Returns:
        A tensor of shape `target_grid.shape` with the dtype and device of `data`.
    """
    mapping, is_mask = np.linalg.solve(source_grid.affine, target_grid.affine), data.dtype == torch.bool
    if block := find_exact_block(mapping, source_grid.shape, target_grid.shape):
        flipped_axes, start_index = block
        return crop_or_pad(
            data.flip(flipped_axes) if flipped_axes else data, start_index, target_grid.shape, fill
        )
    if is_axis_parallel(mapping, target_grid.shape):
        outside_planes = []
        for axis, lower_indices, upper_indices, upper_weights, is_outside in iter_axis_samples(
            mapping, source_grid.shape, target_grid.shape, nearest=is_mask
        ):
            resampled = data.index_select(axis, to_tensor_like(data, lower_indices).long())
            if not is_mask:
                resampled.lerp_(
                    data.index_select(axis, to_tensor_like(data, upper_indices).long()),
                    to_tensor_like(data, upper_weights),
                )
            data = resampled
            outside_planes.append((axis, np.flatnonzero(is_outside)))
        for axis, plane_indices in outside_planes:
            data.index_fill_(axis, to_tensor_like(data, plane_indices).long(), fill)
        return data
    corners = np.indices((2, 2, 2)).T * np.subtract(target_grid.shape, 1)
    corner_coordinates = (2 * source_grid.to_index(target_grid.to_world(corners)) + 1) / source_grid.shape - 1
    coordinates = F.interpolate(
        to_tensor_like(data, corner_coordinates.T[None, ::-1]),
        target_grid.shape,
        mode="trilinear",
        align_corners=True,
    )
    mode = "nearest" if is_mask else "bilinear"
    values = F.grid_sample(data[None, None].float(), coordinates.movedim(1, -1), mode, "border", False)[0, 0]
    return values.masked_fill_(coordinates[0].abs().amax(0) > 1, fill).to(data.dtype)
