"""Search for the largest pair of perpendicular, intersecting lines inside a mask, on its axial slices."""

from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np
import scipy  # submodules load lazily, which keeps them out of the viewer's start-up time
from numpy.typing import NDArray

from cfci_core.measure.diameter_masks import label_sections

_UPSAMPLING_FACTOR = 3  # of the mask, to interpolate its contour between voxels
_COARSE_SAMPLING, _FINE_SAMPLING = (15, 40), (5, 160)
"""The angle step in degrees, and the maximum number of samples along a line."""
_COARSE_ERROR = 0.25  # the fraction by which the coarse search can underestimate a length
_REFINED_SECTION_COUNT = 3
_LENGTH_TOLERANCE_MM = 0.05  # a length that is displayed as 10.0 reaches 10 mm


@dataclass(frozen=True, eq=False)
class LinePair:
    """Two perpendicular lines on one axial slice."""

    end_points: NDArray
    """Voxel indices, shape (line, end, axis), the longer line first."""
    long_mm: float
    short_mm: float

    @property
    def product_mm2(self) -> float:
        """The product of the two lengths."""
        return self.long_mm * self.short_mm


@dataclass(frozen=True, eq=False)
class _Section:
    """One 8-connected component of one axial slice."""

    z: int
    box: tuple[slice, slice]
    mask: NDArray
    """Cropped to `box`."""


def reaches_length(length_mm: float, min_mm: float) -> bool:
    """Return whether `length_mm`, rounded to 0.1 mm, is at least `min_mm`."""
    return length_mm >= min_mm - _LENGTH_TOLERANCE_MM


def _compute_run_lengths(inside: NDArray, axis: int) -> tuple[NDArray, NDArray]:
    """Return, for each sample, the length of its run of True along `axis` up to it and from it onwards.

    Args:
        inside: Boolean array of shape (angle, step, step).
        axis: 1 or 2. Both lengths include the sample itself.
    """
    index = np.arange(inside.shape[axis], dtype=np.int16).reshape(-1, *[1] * (2 - axis))
    before, after = (
        index - np.maximum.accumulate(np.where(mask, np.int16(-1), index), axis)
        for mask in (inside, np.flip(inside, axis))
    )
    return before, np.flip(after, axis)


def _upsample_mask(mask: NDArray) -> NDArray:
    """Return the 2D `mask`, padded by one pixel and upsampled bilinearly by `_UPSAMPLING_FACTOR`."""
    blocks = np.pad(mask, 1).astype(np.float32).repeat(_UPSAMPLING_FACTOR, 0).repeat(_UPSAMPLING_FACTOR, 1)
    return scipy.ndimage.uniform_filter(blocks, _UPSAMPLING_FACTOR) >= 0.5


def _find_section_lines(
    section: _Section, spacing: NDArray, angle_step_degrees: int, max_step_count: int
) -> LinePair:
    """Return the best pair of perpendicular lines within `section`, whose pixel size is `spacing`.

    The lines intersect within the middle half of each, which prevents them from following a ring. The score
    weights the longer line twice, so that it remains the longest diameter where an irregular contour would
    favour another pair under a plain product.
    """
    shape, upsampled = np.array(section.mask.shape), _upsample_mask(section.mask)
    centre, diagonal_mm = (shape - 1) / 2, float(np.linalg.norm(shape * spacing))
    step = max(spacing.min() / 3, diagonal_mm / max_step_count)
    offsets_mm = (
        (np.arange(step_count := int(diagonal_mm / step) + 2) - (step_count - 1) / 2 + 0.01) * step
    ).astype(np.float32)
    angles = np.radians(np.arange(0, 90, angle_step_degrees))
    cos, sin = np.cos(angles), np.sin(angles)
    # Shape (line, axis, angle), in pixels per mm.
    directions = np.array([[cos, sin], [-sin, cos]], np.float32) / spacing[:, None].astype(np.float32)
    coordinates = (
        (
            directions[0, axis, :, None, None] * offsets_mm[:, None]
            + directions[1, axis, :, None, None] * offsets_mm
            + np.float32(centre[axis] + 1.5)
        )
        * _UPSAMPLING_FACTOR
        for axis in range(2)
    )
    inside = upsampled[
        *(
            coordinate.astype(np.int16).clip(0, size - 1)
            for coordinate, size in zip(coordinates, upsampled.shape, strict=True)
        )
    ]
    runs = _compute_run_lengths(inside, 1), _compute_run_lengths(inside, 2)
    first_length, second_length = (before + after - 1 for before, after in runs)
    for (before, after), length in zip(runs, (first_length, second_length), strict=True):
        inside &= 4 * np.minimum(before, after) >= length
    score = first_length.astype(np.int32) * second_length * np.maximum(first_length, second_length)
    best_index = np.unravel_index(np.argmax(score * inside), inside.shape)
    best_directions = directions[..., best_index[0]]
    intersection = centre + offsets_mm[list(best_index[1:])] @ best_directions
    lines = np.array(
        [
            intersection + np.outer([0.5 - before[best_index], after[best_index] - 0.5], step * direction)
            for (before, after), direction in zip(runs, best_directions, strict=True)
        ]
    )
    lengths_mm = step * np.maximum([first_length[best_index], second_length[best_index]], 0)
    order = np.argsort(-lengths_mm, kind="stable")
    end_points = np.insert(lines[order] + [extent.start for extent in section.box], 2, section.z, axis=2)
    return LinePair(end_points, *lengths_mm[order].tolist())


def find_largest_line_pair(mask: NDArray, spacing: NDArray, min_mm: float) -> tuple[LinePair, bool]:
    """Find the pair of lines with the largest product, preferring a measurable pair.

    Every section of every slice is searched coarsely, and the best ones again at full resolution.

    Args:
        mask: Non-empty boolean array whose last axis indexes axial slices.
        spacing: Voxel size in mm, shape (3,).
        min_mm: The length that both lines of a measurable pair reach.

    Returns:
        The pair, and whether it is measurable: it reaches `min_mm`, and so does the pair of an overlapping
        section on an adjacent slice.
    """
    section_ids = label_sections(mask)
    sections = {
        section_id: _Section(z.start, (x, y), section_ids[x, y, z.start] == section_id)
        for section_id, (x, y, z) in enumerate(scipy.ndimage.find_objects(section_ids), 1)
    }

    areas_mm2 = {
        key: np.count_nonzero(section.mask) * spacing[:2].prod() for key, section in sections.items()
    }

    @cache
    def search_section(section_id: int, sampling: tuple[int, int]) -> LinePair:
        return _find_section_lines(sections[section_id], spacing[:2], *sampling)

    def reaches_minimum(section_id: int) -> bool:
        estimate_mm = search_section(section_id, _COARSE_SAMPLING).short_mm
        if estimate_mm < (1 - _COARSE_ERROR) * min_mm:
            return False
        return estimate_mm > 2 * min_mm or reaches_length(
            search_section(section_id, _FINE_SAMPLING).short_mm, min_mm
        )

    def is_measurable(section_id: int) -> bool:
        section = sections[section_id]
        adjacent_slices = section_ids[*section.box, max(section.z - 1, 0) : section.z + 2]
        adjacent_ids = set(np.unique(adjacent_slices[section.mask]).tolist()) - {0, section_id}
        return reaches_minimum(section_id) and any(map(reaches_minimum, adjacent_ids))

    min_area_mm2 = min(min_mm**2, max(areas_mm2.values())) / 2  # a rhombus fills half of its product
    ranked_ids = sorted(
        (section_id for section_id, area_mm2 in areas_mm2.items() if area_mm2 >= min_area_mm2),
        key=lambda section_id: -search_section(section_id, _COARSE_SAMPLING).product_mm2,
    )
    measurable_ids = list(islice(filter(is_measurable, ranked_ids), _REFINED_SECTION_COUNT))
    pairs = [
        search_section(section_id, _FINE_SAMPLING)
        for section_id in measurable_ids or ranked_ids[:_REFINED_SECTION_COUNT]
    ]
    best_pair = max(
        pairs,
        key=lambda pair: (bool(measurable_ids) and reaches_length(pair.short_mm, min_mm), pair.product_mm2),
    )
    return best_pair, bool(measurable_ids) and reaches_length(best_pair.short_mm, min_mm)
