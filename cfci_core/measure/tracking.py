"""Tracking of lesions across visits, including merges and splits.

Here a lesion is an enhancing component of TC, since one area of edema may contain several. A component of WT
without one is itself a lesion. All points are in mm in the first visit's world space.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, groupby, islice
from string import ascii_lowercase

import numpy as np
import scipy  # submodules load lazily, which keeps them out of the viewer's start-up time
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.cases.annotations import DiameterKind
from cfci_core.cases.result import Result
from cfci_core.geometry import Grid, Point, Volume, merge_boxes
from cfci_core.labels import Label, Region, contains_subregions
from cfci_core.measure.assessment import MIN_DISEASE_ML
from cfci_core.measure.diameters import Diameters, measure_diameters
from cfci_core.measure.lesions import find_central_point, iter_components_by_size
from cfci_core.schema import Schema

MIN_LESION_ML = {Region.ET: MIN_DISEASE_ML, Region.WT: 1.0}
MATCH_DISTANCE_MM = 4
_MAX_INTERIOR_POINTS = 4000
_MAX_COMPONENT_COUNT = 200
_PROBE_STRIDE = 64


class TrackedLesion(Schema):
    """One lesion at one visit, with its identity across visits."""

    name: str
    """The lesion's number: `1+2` after a merge, `1a` and `1b` after a split."""
    numbers: tuple[int, ...]
    new: bool
    enhancing: bool
    volume_ml: float
    """The volume of its core if it enhances, else of the whole lesion."""
    centre: Point
    """In the first visit's world space, in mm."""
    long_mm: float
    short_mm: float
    measurable: bool
    enhancing_ml: float | None = None
    """The volume of ET in an enhancing lesion."""
    overall_diameters_mm: tuple[float, float] | None = None
    """The long and short diameter of an enhancing lesion with the necrosis that it encloses."""
    target: bool = False


@dataclass(frozen=True, eq=False)
class PointCloud:
    """Sampled points of a mask, of shape (N, 3)."""

    points: NDArray

    @classmethod
    def from_mask(cls, mask: NDArray, grid: Grid) -> "PointCloud":
        """Sample all surface voxels of `mask`, and a subset of all its voxels."""
        voxels = np.argwhere(mask)
        border = np.argwhere(mask & ~scipy.ndimage.binary_erosion(mask))
        indices = np.concatenate([border, voxels[:: len(voxels) // _MAX_INTERIOR_POINTS + 1]])
        return cls(grid.to_world(indices).astype(np.float32))

    @cached_property
    def bounds(self) -> NDArray:
        """The minimum and maximum coordinates, of shape (2, 3)."""
        return np.stack([self.points.min(0, initial=np.inf), self.points.max(0, initial=-np.inf)])

    def is_near(self, other: "PointCloud", distance_mm: float = MATCH_DISTANCE_MM) -> bool:
        """Return whether any of these points is within `distance_mm` of a point of `other`."""
        lower = np.maximum(self.bounds[0], other.bounds[0]) - distance_mm
        upper = np.minimum(self.bounds[1], other.bounds[1]) + distance_mm
        if (lower > upper).any():
            return False
        for stride in (_PROBE_STRIDE, 1):  # a subsample usually suffices for masks that overlap
            tree = scipy.spatial.KDTree(self.points[::stride], balanced_tree=False)
            if np.isfinite(tree.query(other.points[::stride], distance_upper_bound=distance_mm)[0]).any():
                return True
        return False


@dataclass(frozen=True, eq=False)
class Component:
    """The ET voxels of one component of TC, or one component of WT, of any size."""

    region: Region
    mask: Volume
    """On a crop of `result.grid`."""
    extent: Volume
    """The mask by which visits are matched. For ET it is the whole core, since a ring moves as it grows."""
    result: Result
    to_first_visit: NDArray

    @cached_property
    def volume_ml(self) -> float:
        """The volume of `mask`."""
        return round(np.count_nonzero(self.mask.data) * self.mask.grid.voxel_ml, 4)

    @cached_property
    def cloud(self) -> PointCloud:
        """The points of `extent`."""
        return PointCloud.from_mask(self.extent.data, self.extent.grid.apply_transform(self.to_first_visit))

    def measure_diameters(self, kind: DiameterKind | None = None) -> Diameters:
        """Return the diameters of `kind`; by default RANO's for ET and the FLAIR diameters for WT."""
        default_kind = DiameterKind.RANO if self.region is Region.ET else DiameterKind.FLAIR
        return measure_diameters(self.mask.data, self.mask.grid, self.result, kind or default_kind)


@dataclass(frozen=True, eq=False)
class LocatedLesion:
    """A lesion with its voxels."""

    record: TrackedLesion
    component: Component
    """Its ET voxels if it enhances, else `wt_component`."""
    wt_component: Component

    @property
    def cloud(self) -> PointCloud:
        """The points of its core if it enhances, else of the whole lesion."""
        return self.component.cloud


@dataclass(frozen=True, eq=False)
class TrackedVisit:
    """The lesions of one visit, and its components down to the smallest."""

    lesions: Sequence[LocatedLesion]
    components: Mapping[Region, Sequence[Component]]
    """For WT, and for ET if the labels define it."""
    tc_cloud: PointCloud | None
    """None if the labels define only WT."""

    def match_lesion(self, lesion: LocatedLesion) -> tuple[bool, set[int]]:
        """Return whether a later `lesion` existed at this visit, at any size, and its lesion numbers."""
        is_near = lesion.cloud.is_near
        if lesion.record.enhancing and self.tc_cloud is not None:
            if not is_near(self.tc_cloud):
                return False, set()
            matches = [candidate for candidate in self.lesions if is_near(candidate.cloud)]
        else:
            matches = [candidate for candidate in self.lesions if is_near(candidate.wt_component.cloud)]
            matches = [candidate for candidate in matches if is_near(candidate.cloud)] or matches
        existed = bool(matches) or any(is_near(component.cloud) for component in self.components[Region.WT])
        return existed, {number for candidate in matches for number in candidate.record.numbers}


def _build_lesion(component: Component, wt_component: Component) -> LocatedLesion:
    """Return an unnumbered lesion."""
    extent = component.extent
    is_enhancing, grid = component.region is Region.ET, extent.grid.apply_transform(component.to_first_visit)
    diameters = component.measure_diameters()
    overall = component.measure_diameters(DiameterKind.OVERALL) if is_enhancing else None
    record = TrackedLesion(
        name="",
        numbers=(),
        new=False,
        enhancing=is_enhancing,
        volume_ml=round(np.count_nonzero(extent.data) * extent.grid.voxel_ml, 4),
        centre=find_central_point(extent.data, grid),
        long_mm=round(diameters.long_mm, 1),
        short_mm=round(diameters.short_mm, 1),
        measurable=diameters.measurable,
        enhancing_ml=component.volume_ml if is_enhancing else None,
        overall_diameters_mm=(round(overall.long_mm, 1), round(overall.short_mm, 1)) if overall else None,
    )
    return LocatedLesion(record, component, wt_component)


def _iter_cores(label_volume: Volume) -> Iterator[tuple[Volume, Volume]]:
    """Yield the TC mask and the ET mask of each enhancing component of TC in `label_volume`."""
    core_mask, grid = labels.compute_region_mask(label_volume.data, Region.TC), label_volume.grid
    # Dilation merges the fragments of a discontinuous rim, a few millimetres apart, into one lesion.
    dilated_core = scipy.ndimage.maximum_filter(core_mask, 2 * (1.5 // grid.spacing).astype(int) + 1)
    for box, mask in islice(iter_components_by_size(dilated_core), _MAX_COMPONENT_COUNT):
        if (enhancing_mask := mask & (label_volume.data[box] == Label.ET.value)).any():
            yield Volume(mask & core_mask[box], grid.crop(box)), Volume(enhancing_mask, grid.crop(box))


def _locate_lesions(result: Result, to_first_visit: NDArray) -> TrackedVisit:
    """Return the unnumbered lesions of `result`, from the largest WT component to the smallest."""
    label_volume = Volume(result.labels, result.grid).crop(merge_boxes([result.box]))
    lesions, et_components, wt_components = [], [], list[Component]()
    wt_mask = labels.compute_region_mask(label_volume.data, Region.WT)
    for box, mask in islice(iter_components_by_size(wt_mask), _MAX_COMPONENT_COUNT):
        grid, has_enhancing_lesion = label_volume.grid.crop(box), False
        wt_component = Component(Region.WT, Volume(mask, grid), Volume(mask, grid), result, to_first_visit)
        for core, enhancing in _iter_cores(Volume(label_volume.data[box] * mask, grid)):
            et_components.append(
                et_component := Component(Region.ET, enhancing, core, result, to_first_visit)
            )
            if et_component.volume_ml >= MIN_LESION_ML[Region.ET]:
                has_enhancing_lesion = True
                lesions.append(_build_lesion(et_component, wt_component))
        min_volume_ml = MIN_LESION_ML[Region.WT] if wt_components else MIN_DISEASE_ML
        if not has_enhancing_lesion and wt_component.volume_ml >= min_volume_ml:
            lesions.append(_build_lesion(wt_component, wt_component))
        wt_components.append(wt_component)
    if not contains_subregions(result.regions):
        return TrackedVisit(lesions, {Region.WT: wt_components}, None)
    tc_mask = labels.compute_region_mask(label_volume.data, Region.TC)
    tc_cloud = PointCloud.from_mask(tc_mask, label_volume.grid.apply_transform(to_first_visit))
    return TrackedVisit(lesions, {Region.ET: et_components, Region.WT: wt_components}, tc_cloud)


def _update_record(lesion: LocatedLesion, **changes: object) -> LocatedLesion:
    return replace(lesion, record=lesion.record.model_copy(update=changes))


def _assign_names(lesions: Iterable[LocatedLesion]) -> list[LocatedLesion]:
    """Return `lesions` sorted by number and named, with letter suffixes for shared numbers."""
    named, lesions = [], sorted(lesions, key=lambda lesion: lesion.record.numbers)
    for numbers, group in groupby(lesions, lambda lesion: lesion.record.numbers):
        fragments = list(group)
        for letter, lesion in zip(cycle(ascii_lowercase), fragments):
            name = "+".join(map(str, numbers)) + (letter if len(fragments) > 1 else "")
            named.append(_update_record(lesion, name=name))
    return named


def track_lesions(results: Sequence[Result], transforms: Sequence[NDArray]) -> list[TrackedVisit]:
    """Number the lesions of each visit consistently across visits.

    Args:
        results: One result per visit, in chronological order.
        transforms: For each visit, the 4×4 matrix to the first visit's world space.

    Returns:
        One entry per visit, with its lesions sorted by number.
    """
    visits: list[TrackedVisit] = []
    initial_clouds: dict[int, PointCloud] = {}
    for result, transform in zip(results, transforms, strict=True):
        visit, numbered_lesions = _locate_lesions(result, transform), []
        for lesion in visit.lesions:
            existed_before, numbers = False, set[int]()
            for earlier_visit in reversed(visits):  # a lesion that disappears and recurs keeps its number
                is_match, numbers = earlier_visit.match_lesion(lesion)
                existed_before |= is_match
                if numbers:
                    break
            # A lesion that merged and splits again regains its original number.
            numbers = {
                number for number in numbers if lesion.cloud.is_near(initial_clouds[number])
            } or numbers
            if not numbers:
                numbers = {len(initial_clouds) + 1}
                initial_clouds[len(initial_clouds) + 1] = lesion.cloud
            is_new = bool(visits) and not existed_before
            numbered_lesions.append(_update_record(lesion, numbers=tuple(sorted(numbers)), new=is_new))
        visits.append(replace(visit, lesions=_assign_names(numbered_lesions)))
    return visits


def trace_component(component: Component, visits: Iterable[TrackedVisit]) -> Iterator[list[Component] | None]:
    """Yield, for each of `visits`, the components of the same region at the site of `component`.

    If a visit has none there, the components near the latest match are used, which follows a gradual shift.

    Args:
        component: The component whose site is traced.
        visits: Ordered by increasing distance in time from the visit of `component`.

    Yields:
        A possibly empty list, or None if the visit's labels do not define the region.
    """
    latest_matches: list[Component] = []
    for visit in visits:
        if (candidates := visit.components.get(component.region)) is None:
            yield None
            continue
        matches = [candidate for candidate in candidates if component.cloud.is_near(candidate.cloud)] or [
            candidate
            for candidate in candidates
            if any(match.cloud.is_near(candidate.cloud) for match in latest_matches)
        ]
        latest_matches = matches or latest_matches
        yield matches
