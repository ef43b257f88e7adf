"""Per-voxel features around a tumour, the input of the perceptron that propagates corrections."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from cfci_core.cases.case import Case
from cfci_core.cases.scan import Scan
from cfci_core.geometry import Grid, Volume, resample

_FINE_SIGMA_MM, _MEDIUM_SIGMA_MM, _COARSE_SIGMA_MM = 1.2, 3, 7
_FREQUENCY_COUNT, _WAVELENGTH_MM = 16, 80


def blur_gaussian(channels: Tensor, sigma_mm: float, spacing: NDArray) -> Tensor:
    """Apply a Gaussian blur to the last three axes of `channels`, whose voxel size in mm is `spacing`.

    Each axis takes one matrix product, so the cost does not depend on `sigma_mm`.
    """
    x, y, z = (
        torch.softmax(
            -0.5 * ((indices[:, None] - indices) * float(spacing_mm / sigma_mm)).square().clamp(max=100), 1
        )
        for side, spacing_mm in zip(channels.shape[-3:], spacing, strict=True)
        for indices in [torch.arange(side)]
    )
    x, y, z = (weights.where(weights > 1e-5, 0) for weights in (x, y, z))  # denormal numbers are slow
    return (x @ (y @ (channels @ z.T)).flatten(-2)).view(channels.shape)


def _downsample_by_two(channels: Tensor) -> Tensor:
    """Average-pool the last three axes by 2, replicating the border of odd sizes."""
    padding = [amount for side in channels.shape[:0:-1] for amount in (0, side % 2)]
    return F.avg_pool3d(F.pad(channels, padding, "replicate"), 2)


def _compute_z_scores(scan: Scan, grid: Grid, factors: NDArray) -> NDArray:
    """Return robust z-scores of `scan` on `grid` downsampled by `factors`."""
    low, median, high = (scan.compute_tissue_quantile(quantile) for quantile in (0.1, 0.5, 0.9))
    # Interpolating midway between two voxels gives their mean, much faster than pooling.
    interpolation_factors = 2 - factors % 2
    grid = grid.downsample(interpolation_factors)
    resampled = Volume(resample(scan.volume, grid, fill=scan.compute_quantile(0)), grid)
    return (
        (resampled.average_pool(factors // interpolation_factors).data - median)
        * (2.5 / max(high - low, 1e-9))
    ).clip(-6, 8)


@dataclass(frozen=True, eq=False)
class VoxelFeatures:
    """Intensity, mask and position features of every voxel of `grid`."""

    maps: Tensor
    """The full-resolution features, of shape (voxels, features)."""
    smooth_maps: Tensor
    """The features that are smooth enough to store at half resolution, of shape (x, y, z, features)."""
    grid: Grid
    frequencies: Tensor
    """Frequencies of the random Fourier features of position, in radians per mm; shape (3, frequencies)."""

    @classmethod
    def from_case(
        cls, case: Case, grid: Grid, factors: NDArray, logits: Tensor, generator: torch.Generator
    ) -> "VoxelFeatures":
        """Compute the features on `grid` downsampled by `factors`.

        Args:
            case: Its scans must be aligned.
            grid: The region of interest at the case's resolution.
            factors: The downsampling factor of each axis.
            logits: The current logits of each mask, of shape (masks, x, y, z) on the downsampled grid.
            generator: Draws the Fourier frequencies.
        """
        coarse_grid = grid.downsample(factors)
        scans = (
            torch.from_numpy(
                np.stack([_compute_z_scores(scan, grid, factors) for scan in case.scans.values()])
            )
            .float()
            .contiguous()
        )
        fine_maps = torch.cat(
            [scans / 2, blur_gaussian(scans, _FINE_SIGMA_MM, coarse_grid.spacing) / 2, logits / 4]
        )
        downsampled_maps = [_downsample_by_two(maps) for maps in (scans / 2, logits.sign())]
        smooth_maps = [
            blur_gaussian(maps, _MEDIUM_SIGMA_MM, 2 * coarse_grid.spacing) for maps in downsampled_maps
        ]
        smooth_maps.append(blur_gaussian(downsampled_maps[1], _COARSE_SIGMA_MM, 2 * coarse_grid.spacing))
        frequencies = torch.randn(3, _FREQUENCY_COUNT, generator=generator) * (2 * torch.pi / _WAVELENGTH_MM)
        return cls(
            fine_maps.flatten(1).T,
            torch.cat(smooth_maps).movedim(0, -1).contiguous(),
            coarse_grid,
            frequencies,
        )

    def gather_rows(self, flat_indices: Tensor) -> Tensor:
        """Return the (n, features) matrix of the n voxels at `flat_indices`."""
        indices = torch.from_numpy(np.stack(np.unravel_index(flat_indices.numpy(), self.grid.shape), 1))
        position_mm = (
            indices * torch.tensor(self.grid.spacing).float() - torch.tensor(self.grid.extent / 2).float()
        )
        phase, smooth_rows = position_mm @ self.frequencies, self.smooth_maps[(indices // 2).unbind(1)]
        return torch.cat(
            [self.maps[flat_indices], smooth_rows, position_mm / 40, phase.sin() / 2, phase.cos() / 2], 1
        )
