"""Registered axial slices of a follow-up's visits. Only one visit's scans are in memory at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.case import read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.scan import Scan
from cfci_core.errors import CfciError
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.measure.follow_up import Visit
from cfci_core.measure.tracking import LocatedLesion, TrackedVisit, track_lesions
from cfci_core.modality import Modality
from cfci_core.preprocess.coarse import estimate_tissue_intensity, subtract_background

DISPLAYED_MODALITIES = (Modality.T1CE, Modality.FLAIR)
_MAX_LEVEL_COUNT = 4
_MARGIN_MM = 8
_MIN_SECTION_FRACTION = 0.3  # of a lesion's largest section, for a level to count as showing it
_WHITE_LEVEL_FACTOR = 2.7  # times the typical tissue intensity


@dataclass(frozen=True, eq=False)
class VisitSlice:
    """One visit at one level, in 1 mm pixels of shape (X, Y) that increase rightwards and anteriorly."""

    images: Mapping[Modality, NDArray[np.uint8]]
    labels: NDArray[np.uint8]
    lesion_pixels: Mapping[str, NDArray]
    """For each lesion that the level crosses, by name: pixel coordinates of shape (N, 2)."""


@dataclass(frozen=True, eq=False)
class Level:
    """One axial plane of the first visit, with the slice of every visit."""

    z_mm: float
    slices: list[VisitSlice]
    has_orientation: bool
    """Whether the first visit's header defines left and right."""


def _read_displayed_scans(source: CaseFiles, visit: Visit) -> dict[Modality, Scan]:
    """Read the T1ce and FLAIR scans of `source`, where it has them.

    Raises:
        CfciError: A scan is unreadable, or is not the one that the labels of `visit` belong to.
    """
    case = read_case(source.with_selection({m: None for m in Modality if m not in DISPLAYED_MODALITIES}))
    for modality in DISPLAYED_MODALITIES:
        if visit.result.origin.inputs.get(modality) not in (None, case.digests.get(modality)):
            raise CfciError(f"The {modality} scan of {source.name} has changed since it was measured.")
    return dict(case.scans)


def _get_slice_indices(lesion: LocatedLesion, grid: Grid) -> NDArray:
    """Return the indices along z, in `grid`, of the lesion's ET voxels, or of all if it does not enhance."""
    component = lesion.component
    voxels = np.argwhere(component.mask.data)
    return np.rint(
        grid.to_index(component.mask.grid.apply_transform(component.to_first_visit).to_world(voxels))[:, 2]
    )


def _select_levels(tracked_visits: Sequence[TrackedVisit], grid: Grid) -> list[int]:
    """Return indices along z in `grid` of levels that show the most important lesions.

    The order of importance is the last visit's largest lesion, new lesions, and the rest; within each group,
    enhancing lesions by volume come first.
    """

    def rank_by_size(lesion: LocatedLesion) -> tuple[bool, float]:
        return not lesion.record.enhancing, -lesion.component.volume_ml

    all_lesions = [lesion for visit in tracked_visits for lesion in visit.lesions]
    levels: list[int] = []
    for lesion in (
        *sorted(tracked_visits[-1].lesions, key=rank_by_size)[:1],
        *sorted(all_lesions, key=lambda lesion: (not lesion.record.new, rank_by_size(lesion))),
    ):
        if len(levels) == _MAX_LEVEL_COUNT:
            break
        indices, counts = np.unique(_get_slice_indices(lesion, grid), return_counts=True)
        offsets_mm = np.abs(indices[counts >= _MIN_SECTION_FRACTION * counts.max(), None] - levels)
        if not (offsets_mm <= lesion.component.mask.grid.spacing[2] / 2).any():
            levels.append(int(indices[counts.argmax()]))
    return levels or [grid.shape[2] // 2]


def _iter_lesion_pixels(
    tracked_visit: TrackedVisit, visit: Visit, plane: Grid
) -> Iterator[tuple[str, NDArray]]:
    """Yield the name and the pixel coordinates of each lesion that `plane` crosses."""
    for lesion in tracked_visit.lesions:
        mask = lesion.component.mask
        moved_mask = Volume(mask.data.view(np.uint8), mask.grid.apply_transform(visit.to_first_visit))
        if len(pixels := np.argwhere(resample(moved_mask, plane, nearest=True)[..., 0])):
            yield lesion.record.name, pixels.astype(np.int16)


def _render_scan(scan: Scan, transform: NDArray, planes: Sequence[Grid]) -> list[NDArray[np.uint8]]:
    """Return the grey values of `scan`, moved by the 4×4 `transform`, on each of `planes`."""
    head = subtract_background(scan)
    scale = 255 / (_WHITE_LEVEL_FACTOR * estimate_tissue_intensity(head.data[::3, ::3, ::3]))
    moved_head = Volume(head.data, head.grid.apply_transform(transform))
    return [(resample(moved_head, plane)[..., 0] * scale).clip(0, 255).astype(np.uint8) for plane in planes]


def extract_levels(sources: Sequence[CaseFiles], visits: Sequence[Visit]) -> list[Level]:
    """Select axial levels through the lesions, and resample every visit's scans and labels to them.

    Raises:
        CfciError: A scan cannot be read again, or has changed.
    """
    tracked_visits = track_lesions(
        [visit.result for visit in visits], [visit.to_first_visit for visit in visits]
    )
    levels: list[Level] = []
    planes: list[Grid] = []
    for source, visit, tracked_visit in zip(sources, visits, tracked_visits, strict=True):
        scans, result = _read_displayed_scans(source, visit), visit.result
        transforms = {m: visit.to_first_visit @ result.origin.transforms.get(m, np.eye(4)) for m in scans}
        if not planes:
            modality, scan = next(iter(scans.items()))
            tissue_grid = scan.volume.grid.crop(scan.tissue_box).apply_transform(transforms[modality])
            grid = tissue_grid.with_spacing(1).pad((_MARGIN_MM, _MARGIN_MM, 0))
            planes = [
                grid.crop_or_pad((0, 0, z), (*grid.shape[:2], 1))
                for z in _select_levels(tracked_visits, grid)
            ]
            levels = [
                Level(float(plane.compute_corners()[:, 2].mean()), [], scan.storage.has_orientation)
                for plane in planes
            ]
        images = {
            modality: _render_scan(scan, transforms[modality], planes) for modality, scan in scans.items()
        }
        label_volume = Volume(result.labels, result.grid.apply_transform(visit.to_first_visit))
        for index, (level, plane) in enumerate(zip(levels, planes, strict=True)):
            level.slices.append(
                VisitSlice(
                    {modality: slices[index] for modality, slices in images.items()},
                    resample(label_volume, plane, nearest=True)[..., 0],
                    dict(_iter_lesion_pixels(tracked_visit, visit, plane)),
                )
            )
    return levels
