"""The masks across which diameters are measured. Arrays are 3D, and their last axis indexes axial slices."""

import numpy as np
import scipy  # submodules load lazily, which keeps them out of the viewer's start-up time
from numpy.typing import NDArray

from cfci_core.geometry import compute_bounding_box
from cfci_core.labels import Label, Region, compute_region_mask

RIM_MM = 8
"""Tissue that borders an enclosed space or a cavity is rim if it is thinner than this."""
_MIN_ENCLOSED_MM = 4  # a narrower concavity is surface roughness
_MAX_SMALL_HOLE_MM2, _MAX_HOLE_FRACTION = 12, 0.1
_MAX_TIP_FRACTION = 0.25
_MAX_NARROW_MM, _MIN_SOLIDITY = 12, 0.8
"""A section narrower than this is not split into nodule and rim if it fills this fraction of its hull."""
_IN_PLANE_STRUCTURE = np.pad(np.ones((3, 3, 1), bool), [(0, 0), (0, 0), (1, 1)])


def label_sections(mask: NDArray) -> NDArray:
    """Number the sections of `mask`, which are the 8-connected components of each axial slice, from 1."""
    return scipy.ndimage.label(mask, _IN_PLANE_STRUCTURE)[0]


def compute_slice_hulls(mask: NDArray) -> NDArray:
    """Return the mask of the 2D convex hull of `mask` on each axial slice."""
    hulls = np.zeros_like(mask)
    x, y = np.arange(mask.shape[0]), np.arange(mask.shape[1])
    is_occupied, first_y, last_y = mask.any(1), mask.argmax(1), y[-1] - mask[:, ::-1].argmax(1)
    for z in np.flatnonzero(is_occupied.any(0)):
        rows = np.flatnonzero(is_occupied[:, z])
        row_ends = np.column_stack([np.tile(rows, 2), np.append(first_y[rows, z], last_y[rows, z])])
        # The offsets give collinear pixels a hull of non-zero area.
        points = (row_ends[:, None] + 0.1 * np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])).reshape(-1, 2)
        normal_x, normal_y, offset = scipy.spatial.ConvexHull(points).equations.T
        # Each edge bounds y from one side, as a linear function of x.
        bounds = -(np.outer(x, normal_x) + offset) / np.where(normal_y == 0, 1e-9, normal_y)
        lower, upper = bounds[:, normal_y < 0].max(1), bounds[:, normal_y >= 0].min(1)
        hulls[..., z] = (lower[:, None] <= y) & (y <= upper[:, None])
    return hulls


def _open_with_ball(mask: NDArray, spacing: NDArray, diameter_mm: float, axis_count: int) -> NDArray:
    """Return the morphological opening of `mask` by a ball (`axis_count` 3) or an in-plane disc (2).

    It convolves by FFT, so that the cost does not depend on the number of voxels in the ball.
    """
    if (box := compute_bounding_box(mask)) is None:
        return mask
    opened, mask = np.zeros_like(mask), mask[box]
    sizes = np.ceil(diameter_mm / spacing[:axis_count] - 0.01).astype(int)
    ball = sum(np.ix_(*(((2 * np.arange(size) + 1) / size - 1) ** 2 for size in sizes))) <= 1
    axes = tuple(range(axis_count))
    # One plane of padding suffices: a ball that wraps around crosses it, so the erosion rejects that ball.
    shape = [scipy.fft.next_fast_len(max(mask.shape[axis], sizes[axis]) + 1, real=True) for axis in axes]
    spectrum = scipy.fft.rfftn(np.atleast_3d(ball).astype(np.float32), shape, axes)

    def convolve(values: NDArray, kernel_spectrum: NDArray) -> NDArray:
        return scipy.fft.irfftn(
            scipy.fft.rfftn(values.astype(np.float32), shape, axes) * kernel_spectrum, shape, axes
        )

    eroded = convolve(mask, spectrum) > np.count_nonzero(ball) - 0.5
    opened[box] = convolve(eroded, spectrum.conj())[*map(slice, mask.shape)] > 0.5
    return opened


def _label_holes(mask: NDArray) -> NDArray:
    """Number the 4-connected holes of `mask` on each axial slice, with 0 elsewhere."""
    structure = _IN_PLANE_STRUCTURE & scipy.ndimage.generate_binary_structure(3, 1)
    ids, count = scipy.ndimage.label(~np.pad(mask, [(1, 1), (1, 1), (0, 0)]), structure)
    hole_ids = np.arange(count + 1)
    hole_ids[ids[0, 0]] = 0
    return hole_ids[ids[1:-1, 1:-1]]


def _fill_small_holes(mask: NDArray, cavity_mask: NDArray, spacing: NDArray) -> NDArray:
    """Return `mask` with each slice's small holes filled, except those with a voxel of `cavity_mask`.

    A hole is small if it is under `_MAX_SMALL_HOLE_MM2`, or if the holes of its section total under
    `_MAX_HOLE_FRACTION` of that section's area.
    """
    hole_ids = _label_holes(mask)
    is_hole = hole_ids > 0
    section_ids = label_sections(mask | is_hole)
    areas = np.bincount(section_ids[mask | is_hole])
    is_solid = np.bincount(section_ids[is_hole], minlength=len(areas)) < _MAX_HOLE_FRACTION * areas
    filled = mask.copy()
    pixel_hole_ids = hole_ids[is_hole]
    is_small = np.bincount(pixel_hole_ids)[pixel_hole_ids] * spacing[:2].prod() < _MAX_SMALL_HOLE_MM2
    filled[is_hole] = (is_small | is_solid[section_ids[is_hole]]) & ~np.isin(
        pixel_hole_ids, hole_ids[cavity_mask]
    )
    return filled


def _find_tips(rim: NDArray, thick: NDArray) -> NDArray:
    """Return the sections of `rim` that are small relative to an adjacent section of `thick`."""
    rim_ids, thick_ids = label_sections(rim)[rim], label_sections(thick)
    thick_areas = np.bincount(thick_ids[thick], minlength=1)
    adjacent_areas = thick_areas[scipy.ndimage.maximum_filter(thick_ids, (3, 3, 1))[rim]]
    tips = rim.copy()
    tips[rim] = np.isin(rim_ids, rim_ids[np.bincount(rim_ids)[rim_ids] < _MAX_TIP_FRACTION * adjacent_areas])
    return tips


def _find_narrow_nodules(mask: NDArray, thick: NDArray, spacing: NDArray) -> NDArray:
    """Return the narrow, nearly convex sections of `mask` that contain a voxel of `thick`."""
    section_ids, nodules = label_sections(mask), np.zeros_like(mask)
    boxes = scipy.ndimage.find_objects(section_ids)
    for section_id in np.setdiff1d(
        section_ids[thick], section_ids[_open_with_ball(mask, spacing, _MAX_NARROW_MM, 2)]
    ):
        box = boxes[section_id - 1]
        section = section_ids[box] == section_id
        if np.count_nonzero(section) >= _MIN_SOLIDITY * np.count_nonzero(compute_slice_hulls(section)):
            nodules[box] |= section
    return nodules


def _remove_rim(mask: NDArray, gaps: NDArray, cavity_mask: NDArray, spacing: NDArray) -> NDArray:
    """Return `mask` without its parts that are thinner than `RIM_MM` and border a gap or a cavity.

    If there is a gap or a cavity and no thicker part, all of `mask` is rim.

    Args:
        mask: Boolean mask.
        gaps: The space that `mask` encloses. Its parts under `_MIN_ENCLOSED_MM` across are ignored.
        cavity_mask: The resection cavity.
        spacing: Voxel size in mm, shape (3,).
    """
    enclosed = cavity_mask | _open_with_ball(gaps, spacing, _MIN_ENCLOSED_MM, 3)
    if not enclosed.any():
        return mask
    window = 2 * np.ceil(RIM_MM / spacing).astype(int) + 1
    # A shell appears solid on the slices tangent to its top and bottom, so there it must be thick in 3D.
    is_cap = scipy.ndimage.maximum_filter1d(enclosed, window[2], 2)
    thick = _open_with_ball(mask, spacing, RIM_MM, 3) | _open_with_ball(mask & ~is_cap, spacing, RIM_MM, 2)
    if not thick.any():
        return thick
    rim = mask & ~thick & scipy.ndimage.maximum_filter(is_cap, (*window[:2], 1))
    # An opening also blunts a nodule's ends, the more the narrower it is.
    return (mask & ~rim) | _find_tips(rim, thick) | _find_narrow_nodules(mask, thick, spacing)


def compute_solid_mask(component: NDArray, cavity_mask: NDArray, spacing: NDArray) -> NDArray:
    """Return the solid part of `component`, which is empty for a thin ring or shell.

    The enclosed space is derived from the component's shape, so NCR and ED labels have no effect.

    Args:
        component: Boolean mask, with a margin of `RIM_MM` so that an adjacent cavity is included.
        cavity_mask: The resection cavity, of the same shape.
        spacing: Voxel size in mm, shape (3,).
    """
    filled = _fill_small_holes(component, cavity_mask, spacing)
    return _remove_rim(filled, compute_slice_hulls(filled) & ~filled, cavity_mask, spacing)


def compute_overall_mask(component: NDArray, labels: NDArray, spacing: NDArray) -> NDArray:
    """Return an enhancing `component` with the tumour that it encloses, and without a cavity's thin lining.

    Enclosed tumour is TC within the component's convex hull on each slice, which closes an incomplete ring,
    and ED within a closed ring. A large unlabelled hole counts as a cavity, because many label files have no
    cavity label.

    Args:
        component: Boolean mask of one component of ET, with a margin of `RIM_MM`.
        labels: `Label` values of the same shape.
        spacing: Voxel size in mm, shape (3,).
    """
    cavity_mask = labels == Label.CAVITY.value
    mask = component | (compute_slice_hulls(component) & compute_region_mask(labels, Region.TC))
    mask |= (_label_holes(mask) > 0) & (labels == Label.ED.value)
    mask = _fill_small_holes(mask, cavity_mask, spacing)
    section_ids = label_sections(mask)
    mask[mask] = np.isin(section_ids[mask], section_ids[component])
    return _remove_rim(mask, _label_holes(mask) > 0, cavity_mask, spacing)
