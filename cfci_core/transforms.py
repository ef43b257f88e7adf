"""World-space transforms, as 4×4 matrices on RAS millimetres."""

import numpy as np
import scipy  # submodules load on first use, so they do not delay the window's start-up
from numpy.typing import ArrayLike, NDArray

_BRAIN_RADIUS_MM = 65


def build_rigid_transform(
    centre: ArrayLike, target_centre: ArrayLike, degrees: ArrayLike = (0, 0, 0)
) -> NDArray:
    """Return the 4×4 matrix that rotates about `centre` and then translates it to `target_centre`.

    Args:
        centre: World coordinates of the centre of rotation.
        target_centre: World coordinates that `centre` maps to.
        degrees: Extrinsic rotation angles about the x, y and z axes, applied in that order.
    """
    matrix = np.eye(4)
    matrix[:3, :3] = scipy.spatial.transform.Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    matrix[:3, 3] = np.subtract(target_centre, matrix[:3, :3] @ np.asarray(centre))
    return matrix


def compute_nearest_rotation(affine: NDArray) -> NDArray:
    """Return the orthogonal 3×3 matrix nearest to the linear part of `affine` (polar decomposition)."""
    left, _, right = np.linalg.svd(affine[:3, :3])
    return left @ right


def compute_max_displacement_mm(affine_a: NDArray, affine_b: NDArray, centre: NDArray) -> float:
    """Return the largest distance in mm between the points that two 4×4 transforms map a point to.

    The transforms are compared at six points, one brain radius from `centre` along each world axis.
    """
    points = centre + _BRAIN_RADIUS_MM * np.concatenate([np.eye(3), -np.eye(3)])
    difference = affine_a - affine_b
    return float(np.linalg.norm(points @ difference[:3, :3].T + difference[:3, 3], axis=1).max())
