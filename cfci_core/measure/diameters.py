"""Bidimensional diameters of a tumour: RANO's, the overall ones, and those that the user has moved."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import cc3d
import numpy as np
import scipy  # submodules load lazily, which keeps them out of the viewer's start-up time
from numpy.typing import NDArray

from cfci_core.cases.annotations import DiameterKind, Line, ManualDiameters, compute_length_mm
from cfci_core.cases.result import Result
from cfci_core.geometry import Grid, Point, Volume, as_point, compute_bounding_box, merge_boxes, resample
from cfci_core.labels import Label, Region, compute_region_mask
from cfci_core.measure.diameter_lines import find_largest_line_pair, reaches_length
from cfci_core.measure.diameter_masks import (
    RIM_MM,
    compute_overall_mask,
    compute_slice_hulls,
    compute_solid_mask,
)

MIN_FOCUS_ML = 0.05
"""An enhancing component under this volume is measured only if it is the largest of its lesion."""
_SAMPLES_PER_LINE = 200


@dataclass(frozen=True)
class Diameters:
    """Two perpendicular diameters on one axial slice, with end points in world mm."""

    kind: DiameterKind
    long: Line
    short: Line
    interior_point: Point
    """World coordinates of a voxel of the measured component, on the slice of the lines.

    For moved diameters it is their `ManualDiameters.within`."""
    measurable: bool
    """Whether both diameters reach `get_min_measurable_mm` on two consecutive slices, and are not in a rim.

    For moved diameters, their lengths alone determine it."""
    moved: bool = False
    """Whether the user adjusted the lines."""

    @property
    def midpoint(self) -> Point:
        """The midpoint of the long diameter."""
        return as_point(np.mean(self.long, 0))

    @property
    def long_mm(self) -> float:
        """The length of the long diameter."""
        return compute_length_mm(self.long)

    @property
    def short_mm(self) -> float:
        """The length of the short diameter."""
        return compute_length_mm(self.short)

    @property
    def product_mm2(self) -> float:
        """The product of the two lengths."""
        return self.long_mm * self.short_mm


_diameter_cache = WeakKeyDictionary[Result, dict[tuple, Diameters]]()


def get_min_measurable_mm(grid: Grid) -> float:
    """Return the minimum measurable diameter: 10 mm, or twice the slice thickness of `grid` if larger."""
    return max(10.0, 2 * float(grid.spacing.max().round(2)))


def compute_diameters(mask: NDArray, labels: NDArray, grid: Grid, kind: DiameterKind) -> Diameters:
    """Compute the automatic diameters of `mask`.

    Args:
        mask: Non-empty boolean mask, in RAS order, with a margin of `RIM_MM` on every side.
        labels: `Label` values of the same shape.
        grid: The grid of both arrays.
        kind: The definition to apply.
    """
    if kind is DiameterKind.OVERALL:
        mask = cc3d.largest_k(np.ascontiguousarray(mask), 1, connectivity=26) > 0
        measured_mask = compute_overall_mask(mask, labels, grid.spacing)
    else:
        measured_mask = compute_solid_mask(mask, labels == Label.CAVITY.value, grid.spacing)
    if not measured_mask.any():
        # A rim is measured on its widest slice alone, so it is never measurable.
        widest_z = compute_slice_hulls(mask).sum((0, 1)).argmax()
        measured_mask[..., widest_z] = mask[..., widest_z]
    pair, is_measurable = find_largest_line_pair(measured_mask, grid.spacing, get_min_measurable_mm(grid))
    long, short = ((as_point(start), as_point(end)) for start, end in grid.to_world(pair.end_points))
    z = round(pair.end_points[0, 0, 2])
    voxels = np.insert(np.argwhere(mask[..., z]), 2, z, axis=1)
    nearest_voxel = voxels[np.linalg.norm(voxels - pair.end_points.mean((0, 1)), axis=1).argmin()]
    return Diameters(kind, long, short, as_point(grid.to_world(nearest_voxel)), is_measurable)


def _find_anchor_point(pair: ManualDiameters, result: Result) -> NDArray | None:
    """Return a world point in the component that `pair` measures, or None if it touches none.

    That is `pair.within` if it lies in a component of at least `MIN_FOCUS_ML`. Otherwise the component that
    covers most of the lines is taken: release 0.3.0 could store a point in the necrotic centre, and a
    correction can erase the voxel.
    """
    box = merge_boxes([result.box])
    region = Region.WT if pair.kind is DiameterKind.FLAIR else Region.ET
    component_ids = cc3d.connected_components(
        np.ascontiguousarray(compute_region_mask(result.labels[box], region)), connectivity=26
    )
    grid = result.grid.crop(box)
    points = np.vstack(
        [pair.within, *(np.linspace(*line, _SAMPLES_PER_LINE) for line in (pair.long, pair.short))]
    )
    point_ids = scipy.ndimage.map_coordinates(component_ids, np.rint(grid.to_index(points)).T, order=0)
    if point_ids[0] and np.count_nonzero(component_ids == point_ids[0]) * grid.voxel_ml >= MIN_FOCUS_ML:
        return points[0]
    if not point_ids.any():
        return None
    return points[(point_ids == np.bincount(point_ids[point_ids > 0]).argmax()).argmax()]


def find_moved_diameters(mask: NDArray, grid: Grid, result: Result, kind: DiameterKind) -> Diameters | None:
    """Return the diameters of `kind` that the user last moved on `mask`, or None.

    The parameters are those of `measure_diameters`.
    """
    for pair in reversed(result.origin.own_diameters):
        anchor = _find_anchor_point(pair, result) if pair.kind is kind else None
        if (
            anchor is not None
            and scipy.ndimage.map_coordinates(mask, np.rint(grid.to_index([anchor])).T, order=0)[0]
        ):
            long, short = sorted((pair.long, pair.short), key=compute_length_mm, reverse=True)
            is_measurable = reaches_length(compute_length_mm(short), get_min_measurable_mm(grid))
            return Diameters(kind, long, short, pair.within, is_measurable, moved=True)
    return None


def measure_diameters(mask: NDArray, grid: Grid, result: Result, kind: DiameterKind) -> Diameters:
    """Return the diameters of `mask`, however small it is: the user's if they moved them, else computed ones.

    The value is cached per result, because the record, the follow-up and lesion tracking all request it.

    Args:
        mask: Boolean mask of the voxels to measure: of WT for `DiameterKind.FLAIR`, else of ET.
        grid: The grid of `mask`, a crop of `result.grid`.
        result: Supplies the surrounding labels and the moved diameters.
        kind: The definition to apply.

    Raises:
        ValueError: If `mask` is empty.
    """
    if (box := compute_bounding_box(mask)) is None:
        raise ValueError("Cannot measure diameters: mask is empty")
    mask, grid = mask[box], grid.crop(box)
    cached = _diameter_cache.setdefault(result, {})
    key = (kind, *np.rint(result.grid.to_index(grid.affine[:3, 3])), mask.shape, np.packbits(mask).tobytes())
    if key not in cached:
        margin = np.ceil(RIM_MM / grid.spacing).astype(int)
        padded_grid = grid.pad(margin)
        cached[key] = find_moved_diameters(mask, grid, result, kind) or compute_diameters(
            np.pad(mask, np.column_stack([margin, margin])),
            resample(Volume(result.labels, result.grid), padded_grid, nearest=True),
            padded_grid,
            kind,
        )
    return cached[key]
