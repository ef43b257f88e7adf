"""Individual lesions, with their volumes, diameters and locations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import cc3d
import numpy as np
import scipy  # submodules load lazily, which keeps them out of the viewer's start-up time
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.cases.annotations import DiameterKind
from cfci_core.cases.result import Result
from cfci_core.geometry import Box, Grid, Point, as_point, merge_boxes
from cfci_core.labels import Label, Region
from cfci_core.measure.atlas import Atlas
from cfci_core.measure.confidence import compute_max_uncertainty
from cfci_core.measure.diameters import MIN_FOCUS_ML, Diameters, find_moved_diameters, measure_diameters
from cfci_core.measure.mask_location import Location, locate_mask
from cfci_core.measure.statistics import classify_side, compute_right_side_mask

MAX_MEASURED_LESIONS = 25
"""Diameters and locations are computed for this many of the largest lesions."""
_MAX_FOCI_PER_LESION = 10
_MIN_LESION_ML, _MIN_ENHANCING_ML = 0.05, 0.01
"""A component of WT is a lesion if its volume or its ET reaches these. BraTS also ignores up to 0.05 mL."""


@dataclass(frozen=True)
class Lesion:
    """One 26-connected component of WT that is not negligibly small."""

    volume_ml: float
    enhancing_ml: float
    side: str | None
    """"left", "right" or "both"; None if the midline is unknown."""
    centre: Point
    """World coordinates, in mm, of the lesion's voxel nearest to its centroid."""
    foci: tuple[Diameters, ...]
    """RANO diameters of each enhancing component: measurable ones first, then by descending product."""
    flair_diameters: Diameters | None
    """Diameters of the whole lesion, if no focus is measurable and under 10% of the lesion enhances.

    Those that the user has moved are always given."""
    overall_diameters: Diameters | None = None
    """Diameters across the largest enhancing component and the necrosis that it encloses; None without ET."""
    location: Location | None = None
    """None if the result is not registered to MNI space."""

    @property
    def diameters(self) -> Diameters | None:
        """The diameters of the first of `foci`, or None if there is none."""
        return self.foci[0] if self.foci else None

    @property
    def displayed_diameters(self) -> tuple[Diameters, ...]:
        """The diameter pairs to display: FLAIR, overall, then RANO's.

        A focus that is neither measurable nor moved is included only if there is no other RANO pair.
        """
        foci = tuple(focus for focus in self.foci if focus.measurable or focus.moved)
        if not (foci or self.flair_diameters):
            foci = self.foci[:1]
        return (*filter(None, (self.flair_diameters, self.overall_diameters)), *foci)


def label_components(mask: NDArray) -> NDArray:
    """Return an array that numbers the 26-connected components of `mask` from 1, with 0 as background."""
    return cc3d.connected_components(np.ascontiguousarray(mask), connectivity=26)


def find_central_point(mask: NDArray, grid: Grid) -> Point:
    """Return the world coordinates, in mm, of the voxel of `mask` that is nearest to its centroid.

    The centroid itself may lie outside the mask.

    Args:
        mask: A non-empty boolean array.
        grid: The grid of `mask`.
    """
    voxels = np.argwhere(mask)
    offsets = (voxels - voxels.mean(0)) * grid.spacing
    return as_point(grid.to_world(voxels[np.einsum("ij,ij->i", offsets, offsets).argmin()]))


def iter_components_by_size(mask: NDArray) -> Iterator[tuple[Box, NDArray]]:
    """Yield the bounding box and cropped mask of each 26-connected component of `mask`, largest first."""
    components = label_components(mask)
    boxes = scipy.ndimage.find_objects(components)
    for index in np.argsort(-np.bincount(components[mask], minlength=1)[1:], kind="stable"):
        yield boxes[index], components[boxes[index]] == index + 1


def find_component_centres(mask: NDArray, grid: Grid, max_count: int) -> list[Point]:
    """Return a central world point for each of the `max_count` largest components of `mask` on `grid`."""
    return [
        find_central_point(component, grid.crop(box))
        for box, component in islice(iter_components_by_size(mask), max_count)
    ]


def _reaches_volume(mask: NDArray, grid: Grid, min_ml: float) -> bool:
    """Return whether `mask` on `grid` has at least `min_ml` and, however large voxels are, two of them."""
    return bool(np.count_nonzero(mask) >= max(2, round(min_ml / grid.voxel_ml, 6)))


def iter_lesion_masks(result: Result) -> Iterator[tuple[NDArray, NDArray, Grid]]:
    """Yield the WT mask, the ET mask and their cropped grid for each lesion of `result`, largest first."""
    result_box = merge_boxes([result.box])
    cropped_labels, grid = result.labels[result_box], result.grid.crop(result_box)
    for box, mask in iter_components_by_size(labels.compute_region_mask(cropped_labels, Region.WT)):
        if not _reaches_volume(mask, grid, _MIN_ENHANCING_ML):
            return
        enhancing_mask = mask & (cropped_labels[box] == Label.ET.value)
        if _reaches_volume(mask, grid, _MIN_LESION_ML) or _reaches_volume(
            enhancing_mask, grid, _MIN_ENHANCING_ML
        ):
            yield mask, enhancing_mask, grid.crop(box)


def measure_foci(enhancing_mask: NDArray, grid: Grid, result: Result) -> tuple[Diameters, ...]:
    """Return the RANO diameters of the enhancing components: measurable ones first, then by product.

    Components under `MIN_FOCUS_ML` are skipped, except for the largest.

    Args:
        enhancing_mask: The ET voxels of one lesion.
        grid: The grid of `enhancing_mask`, a crop of `result.grid`.
        result: The result that the lesion belongs to.
    """
    foci = [
        measure_diameters(component, grid.crop(box), result, DiameterKind.RANO)
        for index, (box, component) in enumerate(
            islice(iter_components_by_size(enhancing_mask), _MAX_FOCI_PER_LESION)
        )
        if not index or _reaches_volume(component, grid, MIN_FOCUS_ML)
    ]
    return tuple(sorted(foci, key=lambda focus: (focus.measurable, focus.product_mm2), reverse=True))


def compute_sum_of_products(lesion_list: Iterable[Lesion]) -> float:
    """Return the sum of the diameter products, in mm², over the measurable foci of `lesion_list`."""
    return sum(focus.product_mm2 for lesion in lesion_list for focus in lesion.foci if focus.measurable)


def _add_diameters(
    lesion: Lesion, mask: NDArray, enhancing_mask: NDArray, grid: Grid, result: Result
) -> Lesion:
    """Return `lesion`, whose masks on `grid` are `mask` and `enhancing_mask`, with its diameters."""
    if _reaches_volume(enhancing_mask, grid, _MIN_ENHANCING_ML):
        lesion = replace(
            lesion,
            foci=measure_foci(enhancing_mask, grid, result),
            overall_diameters=measure_diameters(enhancing_mask, grid, result, DiameterKind.OVERALL),
        )
    is_non_enhancing = lesion.enhancing_ml < 0.1 * lesion.volume_ml and not any(
        focus.measurable for focus in lesion.foci
    )
    measure_flair = measure_diameters if is_non_enhancing else find_moved_diameters
    return replace(lesion, flair_diameters=measure_flair(mask, grid, result, DiameterKind.FLAIR))


def lesions(result: Result, atlas: Atlas | None = None) -> list[Lesion]:
    """Return the lesions of `result`, largest first.

    A lesion is a 26-connected component of WT with at least 0.05 mL, or 0.01 mL of ET, and never a single
    voxel. Only the `MAX_MEASURED_LESIONS` largest have diameters and a location.

    Args:
        result: The segmentation to measure.
        atlas: An atlas from `read_atlas`, used for each `Location.regions`. Defaults to AAL3.
    """
    lesion_list: list[Lesion] = []
    for index, (mask, enhancing_mask, grid) in enumerate(iter_lesion_masks(result)):
        right_mask, is_measured = (
            compute_right_side_mask(grid, result.origin.midline),
            index < MAX_MEASURED_LESIONS,
        )
        lesion = Lesion(
            volume_ml=round(int(np.count_nonzero(mask)) * grid.voxel_ml, 4),
            enhancing_ml=round(int(np.count_nonzero(enhancing_mask)) * grid.voxel_ml, 4),
            side=None if right_mask is None else classify_side(float(right_mask[mask].mean())),
            centre=find_central_point(mask, grid),
            foci=(),
            flair_diameters=None,
            location=locate_mask(mask, grid, result.origin, atlas) if is_measured else None,
        )
        lesion_list.append(
            _add_diameters(lesion, mask, enhancing_mask, grid, result) if is_measured else lesion
        )
    return lesion_list


def find_tumour_centre(result: Result) -> Point | None:
    """Return the world point, in mm, on which to centre the initial view, or None without a tumour.

    It lies in the largest component of TC, or in the largest lesion if TC is 0.5 mL or less.
    """
    if result.box is None or not result.has_tumour:
        return None
    cropped_labels, grid = result.labels[result.box], result.grid.crop(result.box)
    has_core = labels.compute_region_mask(cropped_labels, Region.TC).sum() * grid.voxel_ml > 0.5
    mask = labels.compute_region_mask(cropped_labels, Region.TC if has_core else Region.WT)
    return find_component_centres(mask, grid, 1)[0]


def find_tumour_box(result: Result) -> Box | None:
    """Return the bounding box, in voxels of `result.grid`, of the main lesions and cavities, if any.

    These are the five largest components, excluding any under 5% of the volume of the largest.
    """
    if result.box is None:
        return None
    components = [
        (box, np.count_nonzero(component))
        for box, component in islice(iter_components_by_size(result.labels[result.box] > 0), 5)
    ]
    inner_box = merge_boxes(box for box, voxel_count in components if 20 * voxel_count >= components[0][1])
    return tuple(
        slice(outer.start + inner.start, outer.start + inner.stop)
        for outer, inner in zip(result.box, inner_box, strict=True)
    )


def compute_uncertainty_map(result: Result) -> NDArray | None:
    """Return the maximum uncertainty over the three nested regions, with 0 at edited voxels.

    Returns:
        An array that covers `result.probabilities.box`, or None if `result` has no probabilities.
    """
    if result.probabilities is None:
        return None
    uncertainty_map = compute_max_uncertainty(result.probabilities.nested.values())
    if result.original_labels is not None:
        uncertainty_map *= (
            result.labels[result.probabilities.box] == result.original_labels[result.probabilities.box]
        )
    return uncertainty_map


def find_uncertainty_peaks(result: Result, max_count: int = 12) -> list[Point]:
    """Return up to `max_count` world points, in mm, of the highest local mean uncertainty, highest first.

    Averaging over 7 mm suppresses the thin, uninformative layer of uncertainty along every boundary.
    """
    uncertainty_map = compute_uncertainty_map(result)
    if uncertainty_map is None or result.probabilities is None:
        return []
    grid = result.grid.crop(result.probabilities.box)
    kernel_size = np.rint(7 / grid.spacing).clip(min=1).astype(int)
    density = scipy.ndimage.uniform_filter(uncertainty_map, kernel_size, mode="constant") * (
        uncertainty_map > 0.3
    )
    peaks: list[Point] = []
    while len(peaks) < max_count and density.max() > 0.15:
        peak = np.unravel_index(density.argmax(), density.shape)
        peaks.append(as_point(grid.to_world(peak)))
        density[
            *(
                slice(max(index - 2 * size, 0), index + 2 * size + 1)
                for index, size in zip(peak, kernel_size, strict=True)
            )
        ] = 0
    return peaks
