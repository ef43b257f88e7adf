"""Low-resolution copies of a scan, for the steps that process the whole head."""

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.scan import Scan
from cfci_core.geometry import Volume, resample


def resample_isotropic(volume: Volume, spacing_mm: float) -> Volume:
    """Resample `volume` to cubic voxels of `spacing_mm` along the same axes.

    Voxels are block-averaged first where the spacing grows, and then interpolated linearly.
    """
    blocks = volume.average_pool(np.maximum((spacing_mm + 0.01) // volume.grid.spacing, 1).astype(int))
    grid = volume.grid.with_spacing(spacing_mm)
    return Volume(resample(blocks, grid), grid)


def subtract_background(scan: Scan) -> Volume:
    """Return the head in `scan` as float32, shifted so that the background is 0 and the minimum.

    In a z-scored scan, the background is not the darkest value.
    """
    head = scan.cropped_volume
    values = head.data.astype(np.float32)
    min_intensity, background = scan.compute_quantile(0.001), scan.foreground.background
    values -= np.float32(min_intensity if background is None else min(min_intensity, background))
    values *= scan.foreground.mask
    return Volume(np.maximum(values, 0, out=values), head.grid)


def estimate_tissue_intensity(values: NDArray) -> float:
    """Return the median of the above-mean `values`, whose background is 0: the typical tissue intensity."""
    tissue_values = values[values > values.mean()]
    return float(np.median(tissue_values)) if tissue_values.size else 1.0
