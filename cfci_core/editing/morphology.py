"""Morphological clean-up of label maps. Each function takes a `Label` array and returns a new array."""

from collections.abc import Callable

import cc3d
import numpy as np
import scipy  # its submodules load on first use, which keeps them out of the viewer's start-up
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.geometry import Grid, compute_bounding_box
from cfci_core.labels import Label, Region


def _apply_per_region(
    label_map: NDArray, operation: Callable[[NDArray], NDArray], margin: int = 1
) -> NDArray[np.uint8]:
    """Apply `operation` to the masks of ET, TC, WT and the cavity, and recombine them into labels.

    The regions stay nested, and tumour never replaces cavity. `operation` receives each mask cropped to the
    labels' bounding box plus `margin` voxels.
    """
    output = label_map.copy()
    if box := compute_bounding_box(label_map, margin):
        masks = labels.nest_regions(
            {region: operation(mask) for region, mask in labels.compute_nested_masks(label_map[box]).items()}
        )
        cavity = label_map[box] == Label.CAVITY.value
        output[box] = labels.build_labels_from_masks(masks)
        if cavity.any():
            output[box][operation(cavity) & (cavity | ~masks[Region.WT])] = Label.CAVITY
    return output


def remove_islands(label_map: NDArray, grid: Grid, min_volume_ml: float) -> NDArray[np.uint8]:
    """Remove the 26-connected components smaller than `min_volume_ml` from each region.

    A small component of ET becomes NCR, one of TC becomes ED, and one of WT becomes background.
    """
    min_voxel_count = int(np.ceil(min_volume_ml / grid.voxel_ml - 1e-6))
    return _apply_per_region(
        label_map, lambda mask: cc3d.dust(np.ascontiguousarray(mask), min_voxel_count, connectivity=26)
    )


def fill_holes(label_map: NDArray) -> NDArray[np.uint8]:
    """Return `label_map` with the holes in its cavity, core and whole tumour filled.

    Edema enclosed by the core becomes NCR, and unlabelled voxels join the region that encloses them. Necrosis
    inside a ring of ET is not a hole.
    """
    filled = label_map.copy()
    if box := compute_bounding_box(label_map):
        cropped = filled[box]
        for label, enclosing_mask in (
            (Label.CAVITY, cropped == Label.CAVITY.value),
            (Label.NCR, labels.compute_region_mask(cropped, Region.TC)),
            (Label.ED, cropped > 0),
        ):
            is_replaceable = (
                (cropped == 0) | (cropped == Label.ED.value) if label is Label.NCR else cropped == 0
            )
            cropped[scipy.ndimage.binary_fill_holes(enclosing_mask) & is_replaceable] = label
    return filled


def smooth_labels(label_map: NDArray, grid: Grid, sigma_mm: float = 1.0) -> NDArray[np.uint8]:
    """Smooth each region of `label_map` with a Gaussian of standard deviation `sigma_mm`.

    The threshold preserves each region's volume, so a thin rim does not disappear.
    """

    def smooth_mask(mask: NDArray) -> NDArray:
        if not (voxel_count := np.count_nonzero(mask)):
            return mask
        blurred_mask = scipy.ndimage.gaussian_filter(mask.astype(np.float32), sigma_mm / grid.spacing)
        return blurred_mask >= np.partition(blurred_mask[blurred_mask > 0], -voxel_count)[-voxel_count]

    return _apply_per_region(label_map, smooth_mask, int(np.ceil(2 * sigma_mm / grid.spacing.min())))


def find_label_components(label_map: NDArray) -> NDArray:
    """Return the 26-connected components of each label in `label_map`, numbered from 1."""
    return cc3d.connected_components(np.ascontiguousarray(label_map), connectivity=26)
