"""Conversion of a case to network input: z-scores of the brain, at 1 mm.

The crop and the statistics depend only on brain voxels, so padding and intensity scale have no effect.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cfci_core.cases.case import Case
from cfci_core.cases.protocol import Protocol
from cfci_core.cases.scan import Scan
from cfci_core.geometry import Grid
from cfci_core.modality import CHANNELS
from cfci_core.models.device import CPU, is_out_of_memory
from cfci_core.tensors import crop_or_pad, resample

PADDED_SHAPE = (240, 240, 160)
_BRATS_SHAPE = (240, 240, 155)
_MAX_Z_SCORE = 16  # prevents an outlier voxel from overflowing half precision


@dataclass(frozen=True, eq=False)
class NormalisedCase:
    """A case as network input."""

    image: Tensor
    """Z-scores, shape (CHANNELS, x, y, z). The channel of a missing scan is all zeros.

    It is on the network's device, unless that ran out of memory.
    """
    brain: NDArray[np.bool_]
    """The union of the scans' foregrounds, shape (x, y, z)."""
    grid: Grid
    fill: NDArray[np.float32]
    """The background value of every channel, shape (CHANNELS, 1, 1, 1)."""

    def extract_block(self, start: ArrayLike, shape: ArrayLike) -> Tensor:
        """Return the block of `image` with spatial `shape` at voxel index `start`, padded with `fill`."""
        return crop_or_pad(self.image, start, shape, self.fill)


def _compute_z_scores(scan: Scan, protocol: Protocol, foreground_mask: Tensor) -> tuple[Tensor, float]:
    """Return the z-scores of `scan.cropped_volume` and their background value.

    The z-scores are on the device of `foreground_mask`.
    """
    head = scan.cropped_volume
    values = torch.from_numpy(head.data.astype(np.float32)).to(foreground_mask.device)
    if protocol.normalisation == "brain":
        # Clipping the tails prevents a large bright tumour, or residual scalp, from dominating the scale.
        clipped_sample = scan.sorted_intensities.clip(
            scan.compute_quantile(0.02), scan.compute_quantile(0.98)
        ).astype(float)
        mean, std, fill = clipped_sample.mean(), clipped_sample.std() or 1.0, 0.0
    else:
        background = scan.foreground.background or 0
        brain_values = head.data[scan.foreground.mask].astype(float) - background
        voxel_count = math.prod(PADDED_SHAPE) / (1000 * head.grid.voxel_ml)
        padded_mean = brain_values.sum() / voxel_count
        std = math.sqrt(np.square(brain_values).sum() / voxel_count - padded_mean**2)
        mean, fill = background + padded_mean, -padded_mean / std
    values.sub_(mean).div_(std)
    if protocol.normalisation == "brain":
        values.clamp_(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    return values.masked_fill_(~foreground_mask, fill), fill


def _build_working_grid(case: Case, protocol: Protocol) -> Grid:
    """Return the grid of the network input: 1 mm voxels along the anchor scan's axes."""
    head_corners = np.concatenate(
        [scan.cropped_volume.grid.compute_corners() for scan in case.scans.values()]
    )
    grid = case.anchor.cropped_volume.grid.with_spacing(1).fit_to_points(head_corners)
    if protocol.cover == "volume":
        if case.grid.shape == _BRATS_SHAPE == case.grid.with_spacing(1).shape:
            grid = case.grid.crop_or_pad((0, 0, -3), PADDED_SHAPE)
        else:
            shape = np.maximum(PADDED_SHAPE, grid.shape)
            grid = grid.crop_or_pad((grid.shape - shape) // 2, shape)
    return grid.flip((0, 1)) if protocol.orientation == "LPS" else grid


def normalise(case: Case, protocol: Protocol, device: torch.device = CPU) -> NormalisedCase:
    """Resample a case to 1 mm and convert its intensities to z-scores.

    Args:
        case: An aligned, skull-stripped case.
        protocol: Selects the orientation, the normalisation statistics and the extent of the grid.
        device: The device to compute on. If it runs out of memory, the CPU is used.

    Returns:
        The network input.
    """
    try:
        return _normalise_on_device(case, protocol, device)
    except RuntimeError as error:
        if device == CPU or not is_out_of_memory(error):
            raise
    return _normalise_on_device(case, protocol, CPU)


def _normalise_on_device(case: Case, protocol: Protocol, device: torch.device) -> NormalisedCase:
    grid = _build_working_grid(case, protocol)
    image = torch.zeros(len(CHANNELS), *grid.shape, device=device)
    fills = np.zeros((len(CHANNELS), 1, 1, 1), np.float32)
    brain = torch.zeros(grid.shape, dtype=torch.bool, device=device)
    for modality, scan in case.scans.items():
        channel = CHANNELS.index(modality)
        foreground_mask = torch.from_numpy(np.copy(scan.foreground.mask)).to(device)
        z_scores, fill = _compute_z_scores(scan, protocol, foreground_mask)
        image[channel], fills[channel] = resample(z_scores, scan.cropped_volume.grid, grid, fill), fill
        brain |= resample(foreground_mask, scan.cropped_volume.grid, grid)
    return NormalisedCase(image, brain.cpu().numpy(), grid, fills)
