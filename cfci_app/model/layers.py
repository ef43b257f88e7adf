"""Greyscale display layers, all resampled to one grid."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.case import Case
from cfci_core.cases.scan import Scan
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.modality import Modality

SUBTRACTION = "T1ce − T1"
LAYER_NAMES = (*Modality, SUBTRACTION)


@dataclass(frozen=True, eq=False)
class Layer:
    """Image of shape (X, Y, Z) with its default intensity window."""

    data: NDArray
    window: tuple[float, float]
    """Intensities displayed as black and white under automatic contrast."""


def _build_scan_layer(scan: Scan, grid: Grid) -> Layer:
    """Resample `scan` to `grid` and choose its window from the tissue intensities."""
    low, median, high = (scan.compute_tissue_quantile(quantile) for quantile in (0.003, 0.5, 0.998))
    # Let enhancement and fat saturate, so that brain tissue is never too dark.
    black = low - 0.1 * (median - low) if scan.air_threshold == -np.inf else scan.compute_quantile(0.01)
    white = max(min(high, median + 2.2 * (median - black)), median + 0.35 * (median - black))
    data, background = scan.volume.data, scan.foreground.background
    if background is not None and background >= median - 0.5 * (median - low):  # z-scored
        data = np.full(data.shape, black, np.float32)
        np.copyto(data[scan.foreground.box], scan.cropped_volume.data, where=scan.foreground.mask)
    elif background is not None:
        black = max(black, background)
    if not scan.volume.grid.matches(grid):
        data = resample(Volume(data, scan.volume.grid), grid, fill=black)
    return Layer(data, (black, max(white, black + 1e-6)))


def _build_subtraction_layer(case: Case, layers: Mapping[str, Layer]) -> Layer:
    """Compute T1ce − T1 in T1ce units, after scaling T1 to the same black level and median."""
    (t1ce, t1ce_black), (t1, t1_black) = (
        (layers[modality].data, layers[modality].window[0]) for modality in (Modality.T1CE, Modality.T1)
    )
    t1ce_range = case.scans[Modality.T1CE].compute_tissue_quantile(0.5) - t1ce_black
    gain = t1ce_range / max(case.scans[Modality.T1].compute_tissue_quantile(0.5) - t1_black, 1e-9)
    box, foreground_mask = case.anchor.foreground.box, case.anchor.foreground.mask
    window = (-0.2 * t1ce_range, 0.9 * t1ce_range)
    data = np.full(t1ce.shape, window[0], np.float32, order="F")
    difference = t1ce[box] - np.float32(gain) * t1[box] + np.float32(gain * t1_black - t1ce_black)
    np.copyto(data[box], difference, where=foreground_mask)
    return Layer(data, window)


def build_image_layer(image: Volume, grid: Grid) -> Layer:
    """Resample an additional `image` to `grid` in its original units, with non-finite values set to 0."""
    data = resample(Volume(np.nan_to_num(image.data, nan=0, posinf=0, neginf=0), image.grid), grid)
    subsample = data[::3, ::3, ::3]
    low, high = np.percentile(
        subsample[subsample != 0] if subsample.any() else subsample, (0.5, 99.5)
    ).tolist()
    return Layer(data, (min(low, 0), max(high, min(low, 0) + 1e-9)))


def build_layers(case: Case, grid: Grid | None = None) -> dict[str, Layer]:
    """Build the display layers of a case.

    Args:
        case: Case whose scans become the layers.
        grid: Target grid. None uses the case's grid and, given T1 and T1ce, adds the `SUBTRACTION` layer.

    Returns:
        Layers keyed by name.
    """
    layers: dict[str, Layer] = {
        modality: _build_scan_layer(scan, grid or case.grid) for modality, scan in case.scans.items()
    }
    if grid is None and {Modality.T1, Modality.T1CE} <= layers.keys():
        layers[SUBTRACTION] = _build_subtraction_layer(case, layers)
    return layers
