"""Brain extraction from a scan of any modality, with a small U-Net."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cc3d
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core.cases.foreground import Foreground
from cfci_core.cases.scan import Scan
from cfci_core.errors import CfciError, Remedy
from cfci_core.geometry import Grid, Volume, compute_bounding_box, crop_or_pad, merge_boxes, resample
from cfci_core.models.auxiliary_networks import load_bundled_network
from cfci_core.preprocess.coarse import estimate_tissue_intensity, resample_isotropic

_MAX_RELATIVE_INTENSITY = 4  # in multiples of the typical tissue intensity
_BACKGROUND_LOGIT = -12
_EDGE_INTENSITIES, _EDGE_LOGIT_OFFSETS = (0.5, 0.9), (-3.5, 1.0)
"""Logit offsets by intensity, as a fraction of the brain's median intensity.

The network's training masks include the CSF around the brain. The offsets shrink the mask where every scan is
dark, and expand it where any scan is bright, as over a tumour.
"""
_MIN_SCALP_FRACTION = 0.1
_TUMOUR_MARGIN_MM = 4


def scale_head_intensities(values: NDArray) -> NDArray:
    """Scale `values`, whose background is 0, to the network's input range: tissue at 1, clipped at 4."""
    return (values / np.float32(estimate_tissue_intensity(values))).clip(max=_MAX_RELATIVE_INTENSITY)


@dataclass(frozen=True, eq=False)
class BrainEstimate:
    """The brain-mask network's prediction for one scan, on a coarse grid."""

    logits: NDArray
    """Shape (x, y, z); positive inside the brain."""
    image: NDArray
    """The scan's intensities on `grid`, with the background at 0."""
    grid: Grid

    @cached_property
    def filled_mask(self) -> Volume:
        """The boolean mask of the largest predicted component, with its holes filled."""
        return Volume(_to_filled_mask(self.logits), self.grid)

    def apply_transform(self, transform: NDArray) -> "BrainEstimate":
        """Return a copy whose grid is moved by the 4×4 world `transform`."""
        return replace(self, grid=self.grid.apply_transform(transform))


def estimate_brain(head: Volume) -> BrainEstimate:
    """Run the brain-mask network on `head`, a scan with its background at 0."""
    network, config = load_bundled_network("brain-mask")
    coarse = resample_isotropic(head, config.spacing)
    shape = np.array(coarse.grid.shape)
    padded_shape = np.maximum(-(-shape // config.stride), 3) * config.stride
    start = (shape - padded_shape) // 2
    image = torch.from_numpy(crop_or_pad(scale_head_intensities(coarse.data), start, padded_shape))
    with torch.inference_mode():
        logits = network(image[None, None])[0, 0].numpy()
    return BrainEstimate(
        crop_or_pad(logits, -start, shape).clip(_BACKGROUND_LOGIT, -_BACKGROUND_LOGIT),
        coarse.data,
        coarse.grid,
    )


def _to_filled_mask(logits: NDArray) -> NDArray[np.bool_]:
    """Return the largest 6-connected component of `logits > 0`, with its holes filled."""
    return ndimage.binary_fill_holes(cc3d.largest_k(logits > 0, 1, connectivity=6) > 0)


def has_skull(scan: Scan, estimate: BrainEstimate) -> bool:
    """Return whether over 10% of the foreground of `scan` lies well outside the brain in `estimate`."""
    foreground = resample(Volume(scan.foreground.mask, scan.cropped_volume.grid), estimate.grid)
    outside = foreground & ~ndimage.binary_dilation(estimate.logits > 0, iterations=2)
    return bool(np.count_nonzero(outside) > _MIN_SCALP_FRACTION * np.count_nonzero(foreground))


def build_brain_mask(estimates: Sequence[BrainEstimate], reference_grid: Grid) -> Volume:
    """Combine the estimates of several scans into one brain mask by averaging their logits.

    Args:
        estimates: One per scan, already aligned in world coordinates.
        reference_grid: The grid whose axes the mask follows.

    Returns:
        A boolean mask with 1 mm voxels, cropped around the brain.
    """
    cropped_grids = [
        estimate.grid.crop(merge_boxes([compute_bounding_box(estimate.filled_mask.data, 2)]))
        for estimate in estimates
    ]
    corners = np.concatenate([grid.compute_corners() for grid in cropped_grids])
    coarse_grid = estimates[0].grid.fit_to_points(corners)
    logits = np.stack(
        [resample(Volume(estimate.logits, estimate.grid), coarse_grid, fill=np.nan) for estimate in estimates]
    )
    estimate_counts = np.isfinite(logits).sum(0)
    mean_logits = np.where(
        estimate_counts, np.nansum(logits, 0) / np.maximum(estimate_counts, 1), _BACKGROUND_LOGIT
    )
    images = (
        Volume(estimate.image / np.median(estimate.image[estimate.filled_mask.data]), estimate.grid)
        for estimate in estimates
    )
    mean_logits += np.interp(
        np.max([resample(image, coarse_grid) for image in images], 0), _EDGE_INTENSITIES, _EDGE_LOGIT_OFFSETS
    )
    filled_mask = _to_filled_mask(mean_logits)
    mean_logits[filled_mask != (mean_logits > 0)] *= -1  # fill holes and remove disconnected components
    fine_grid = reference_grid.with_spacing(1).fit_to_points(corners)
    return Volume(
        resample(Volume(mean_logits, coarse_grid), fine_grid, fill=_BACKGROUND_LOGIT) > 0, fine_grid
    )


def apply_brain_mask(scan: Scan, brain: Volume) -> Scan:
    """Resample a scan to the grid of a brain mask, and restrict its foreground to the brain.

    Args:
        scan: A scan that is aligned with `brain`.
        brain: A boolean brain mask.

    Returns:
        The skull-stripped scan, with float32 intensities.

    Raises:
        CfciError: The scan covers less than 10% of the mask.
    """
    # In an 8-bit scan, CSF can have the background value but is still part of the head.
    coarse_foreground = Volume(scan.foreground.mask, scan.cropped_volume.grid).average_pool(
        np.ceil(3 / scan.cropped_volume.grid.spacing).astype(int)
    )
    enclosed = ndimage.binary_erosion(ndimage.binary_fill_holes(coarse_foreground.data > 0), border_value=1)
    head_mask = scan.foreground.mask | resample(
        Volume(enclosed, coarse_foreground.grid), scan.cropped_volume.grid
    )
    covered = brain.data & resample(Volume(head_mask, scan.cropped_volume.grid), brain.grid)
    box = compute_bounding_box(covered)
    if box is None or np.count_nonzero(covered) < 0.1 * np.count_nonzero(brain.data):
        raise CfciError(f"{scan.name} covers less than 10% of the brain mask.", Remedy.CHOOSE_SCANS)
    values = resample(scan.volume, brain.grid).astype(np.float32, copy=False)
    foreground = Foreground(box, covered[box], scan.foreground.background or 0.0)
    return replace(scan, volume=Volume(values, brain.grid), foreground=foreground)


def measure_excluded_tumour_ml(tumour: Volume, brain: Volume, scan: Volume) -> float:
    """Estimate the tumour volume, in mL, that the brain mask excludes.

    Counts the voxels outside the mask that connect to the tumour within 4 mm and exceed its median intensity.
    Tumour at the brain's surface is common and normally ends at dark CSF or bone, so bright voxels beyond the
    mask indicate that it continues.

    Args:
        tumour: A boolean whole-tumour mask.
        brain: A boolean brain mask.
        scan: An aligned scan, not skull-stripped, on which the tumour is bright.
    """
    local_grid = brain.grid.fit_to_points(tumour.grid.compute_corners()).pad(_TUMOUR_MARGIN_MM)
    brain_region, tumour_region = resample(brain, local_grid), resample(tumour, local_grid)
    if not tumour_region.any():
        return 0.0
    values = resample(scan, local_grid)
    bright_outside = ~brain_region & (values > np.median(values[tumour_region]))
    grown_tumour = ndimage.binary_dilation(tumour_region, iterations=_TUMOUR_MARGIN_MM, mask=bright_outside)
    return np.count_nonzero(grown_tumour & bright_outside) * local_grid.voxel_ml
