"""The decision, for each component of a model's cavity channel, between a resection cavity and a cyst."""

from collections.abc import Mapping

import cc3d
import numpy as np
import scipy
from numpy.typing import NDArray

from cfci_core.geometry import Grid
from cfci_core.labels import Region

_MIN_VOLUME_ML = {True: 0.5, False: 2}
"""The smallest cavity, by whether the scan is marked post-treatment. Smaller ones may be widened sulci."""
_CAVITY_ODDS = {True: 4, False: 1}
"""The factor on the odds of cavity against necrosis, by whether the scan is marked post-treatment."""
_MIN_CYST_ENCLOSURE = 0.6
"""In a scan not marked post-treatment, fluid is a cyst if tumour core lines this fraction of its wall."""
_MIN_PROBABILITY = 0.1
_WALL_MM = 3


def find_cavities(
    cavity: NDArray[np.float32],
    tumour: Mapping[Region, NDArray[np.float32]],
    grid: Grid,
    *,
    is_post_treatment: bool,
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Split the fluid that the model marks into resection cavities and tumour cysts.

    A cavity with protein or blood in it resembles necrosis, so the model may divide one collection of fluid
    between the two. Each collection is decided whole.

    Args:
        cavity: The cavity channel's probabilities on `grid`.
        tumour: The nested probabilities of ET, TC and WT on `grid`.
        grid: Gives the voxel size.
        is_post_treatment: Whether the user or the order of visits says that there may have been surgery.

    Returns:
        The mask of the cavities, and the mask of the cysts, which are tumour core.
    """
    cavities, cysts = np.zeros((2, *cavity.shape), bool)
    necrosis = tumour[Region.TC] - tumour[Region.ET]
    is_fluid = (cavity > _MIN_PROBABILITY) & (cavity + necrosis > 0.5)
    components = cc3d.connected_components(is_fluid, connectivity=6)
    wall_size = 2 * np.rint(_WALL_MM / grid.spacing).clip(min=1).astype(int) + 1
    for component_id, tight_box in enumerate(scipy.ndimage.find_objects(components), 1):
        box = tuple(
            slice(max(axis.start - size, 0), axis.stop + size)
            for axis, size in zip(tight_box, wall_size.tolist(), strict=True)
        )
        mask = components[box] == component_id
        if np.count_nonzero(mask) * grid.voxel_ml < _MIN_VOLUME_ML[True]:
            continue
        wall = scipy.ndimage.maximum_filter(mask, wall_size) & ~mask
        is_enclosed = wall.any() and (tumour[Region.TC][box][wall] > 0.5).mean() >= _MIN_CYST_ENCLOSURE
        is_likely = _CAVITY_ODDS[is_post_treatment] * cavity[box][mask].sum() > necrosis[box][mask].sum()
        is_large = np.count_nonzero(mask) * grid.voxel_ml >= _MIN_VOLUME_ML[is_post_treatment]
        if is_likely and is_large and (is_post_treatment or not is_enclosed):
            cavities[box] |= scipy.ndimage.binary_fill_holes(mask) & (tumour[Region.ET][box] <= 0.5)
        elif is_enclosed or not is_likely:
            cysts[box] |= mask
    return cavities, cysts
