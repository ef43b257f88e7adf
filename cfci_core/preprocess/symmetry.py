"""Estimation of the midsagittal plane of a head that may be tilted in the scanner."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import scipy  # scipy.optimize loads lazily: aligned, skull-stripped cases never need it
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core.cases.midline import Midline
from cfci_core.geometry import Volume, resample
from cfci_core.preprocess.brain_mask import scale_head_intensities
from cfci_core.preprocess.coarse import resample_isotropic
from cfci_core.transforms import build_rigid_transform

_SAMPLE_COUNT = 3000
_INITIAL_DEGREES = (-30, -15, 0, 15, 30)


def _compute_normal(yaw: float, roll: float) -> NDArray:
    """Return the unit x axis rotated by `yaw` and `roll`, in degrees."""
    return build_rigid_transform(np.zeros(3), np.zeros(3), (0, roll, yaw))[:3, 0]


def find_symmetry_plane(head: Volume, brain: Volume) -> Midline:
    """Find the plane that minimises the difference between the head and its mirror image.

    Skull and scalp are included, because a tumour does not displace them.

    Args:
        head: Intensities with the background at 0.
        brain: A boolean brain mask, on any grid.

    Returns:
        The plane, in RAS millimetres.
    """
    coarse = resample_isotropic(head, 3)
    image = ndimage.gaussian_filter(scale_head_intensities(coarse.data).clip(max=1.5), 0.8)
    brain_region = resample(brain, coarse.grid)
    centre = coarse.grid.to_world(np.argwhere(brain_region).mean(0))
    index = np.random.default_rng(0).choice(
        np.argwhere(ndimage.binary_dilation(brain_region, iterations=6)), _SAMPLE_COUNT
    )
    points, values = coarse.grid.to_world(index) - centre, image[*index.T]

    def compute_asymmetry(plane: Sequence[float]) -> float:
        normal = _compute_normal(plane[0], plane[1])
        mirrored = centre + points - 2 * np.outer(points @ normal - plane[2], normal)
        mirrored_values = ndimage.map_coordinates(
            image, coarse.grid.to_index(mirrored).T, order=1, cval=np.nan
        )
        return float(np.nanmean(np.abs(mirrored_values - values)))

    start = np.array(min(product(_INITIAL_DEGREES, _INITIAL_DEGREES, [0]), key=compute_asymmetry))
    simplex = start + np.vstack([np.zeros(3), np.diag([6, 6, 3])])
    options = {"initial_simplex": simplex, "xatol": 0.3, "fatol": 1e-3}
    yaw, roll, offset = scipy.optimize.minimize(
        compute_asymmetry, start, method="Nelder-Mead", options=options
    ).x
    normal = _compute_normal(yaw, roll)
    return Midline(point=tuple(centre + offset * normal), rightwards=tuple(normal))
