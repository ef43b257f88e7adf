"""Content of one slice as arrays and colours, shared by the window and the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy
from numpy.typing import NDArray

from cfci_app.model.case_state import CaseState
from cfci_app.model.display import DisplaySettings, Fusion, Overlay, Plane
from cfci_app.model.result_item import ResultItem
from cfci_app.render import colours
from cfci_app.render.colours import Rgba
from cfci_core.cases.annotations import Line
from cfci_core.cases.candidates import Candidate
from cfci_core.cases.options import Matrix
from cfci_core.geometry import Grid, Volume
from cfci_core.labels import Colour, Label, Region, compute_region_mask
from cfci_core.measure.atlas import Atlas
from cfci_core.measure.comparison import compute_difference_map, count_votes
from cfci_core.measure.confidence import compute_max_uncertainty

_CHECKERBOARD_SQUARE_MM = 24


@dataclass(frozen=True, eq=False)
class Tint:
    """Indexed-colour overlay. Values that are missing from `colours` are transparent."""

    values: NDArray[np.uint8]
    colours: dict[int, Rgba]


@dataclass(frozen=True, eq=False)
class Outline:
    """Contour overlay of a mask or label map."""

    values: NDArray
    """2D array. Lines are drawn around non-zero pixels and between pixels of different values."""
    colour: Colour
    faint: bool = False
    inset: bool = False
    """Whether to draw just inside the mask, so that the outlines of adjacent masks are both visible."""
    dashed: bool = False
    """Whether to draw dashes over a black line, which shows on any background. `values` must be a mask."""


@dataclass(frozen=True, eq=False)
class Ruler:
    """Ruler or diameter that lies in the slice."""

    line: Line
    endpoints: NDArray
    """Endpoints as in-plane voxel coordinates, shape (2, 2)."""
    colour: Colour
    label_position: NDArray
    """In-plane position of the length label: on the line's extension, outside the tumour."""


@dataclass(eq=False)
class SliceContent:
    """Image and overlays of one slice. Arrays are indexed [horizontal, vertical], as in `Plane.axes`."""

    image: NDArray
    window: tuple[float, float]
    tints: list[Tint] = field(default_factory=list)
    outlines: list[Outline] = field(default_factory=list)
    rulers: list[Ruler] = field(default_factory=list)
    tags: list[tuple[NDArray, str]] = field(default_factory=list)


def _extract_slice(data: NDArray, plane: Plane, index: int) -> NDArray:
    """Return a copy of slice `index` of `data`, whose last three axes are (X, Y, Z).

    It copies because every pass over a view that is strided across the storage order would miss the CPU
    cache.
    """
    return np.copy(data[..., *(index if axis == plane else slice(None) for axis in range(3))])


def _add_alpha(rgb_colours: dict[int, Colour], display: DisplaySettings) -> dict[int, Rgba]:
    """Convert `rgb_colours` to RGBA with an alpha derived from the label opacity."""
    alpha = round(255 * min(1.5 * display.opacity[Label.ED], 1))
    return {value: (*colour, alpha) for value, colour in rgb_colours.items()}


def list_agreement_items(case_state: CaseState) -> list[ResultItem]:
    """Return the items that the agreement overlay counts: the compared models, else all finished items."""
    return [item for item in case_state.session.compared_items if item.result and item.model] or [
        *case_state.session.finished_items
    ]


def get_overlay_target(case_state: CaseState, display: DisplaySettings) -> ResultItem | None:
    """Return the item that the overlay compares with: the reference for errors, else `diff_target`."""
    return case_state.reference if display.overlay is Overlay.ERRORS else case_state.session.diff_target


def get_overlay_region(case_state: CaseState, display: DisplaySettings) -> Region:
    """Return the region of the difference overlay: the selected one if both results define it, else WT."""
    items = filter(None, [case_state.session.displayed_item, get_overlay_target(case_state, display)])
    return display.resolve_region(item.result for item in items if item.result)


def _compute_uncertainty_levels(
    item: ResultItem, plane: Plane, index: int, shape: tuple[int, ...]
) -> NDArray:
    """Return one slice's uncertainty as levels from 0 to 31. Edited voxels are 0."""
    levels, result = np.zeros(shape, np.uint8), item.result
    if result and result.probabilities and item.labels is not None:
        box = result.probabilities.box
        if box[plane].start <= index < box[plane].stop:
            probabilities = (
                _extract_slice(values, plane, index - box[plane].start)
                for values in result.probabilities.nested.values()
            )
            levels[*(box[axis] for axis in plane.axes)] = 31.9 * compute_max_uncertainty(probabilities)
        if result.original_labels is not None:
            levels *= _extract_slice(item.labels, plane, index) == _extract_slice(
                result.original_labels, plane, index
            )
    return levels


def _compute_weight_levels(weight: Volume, grid: Grid, plane: Plane, index: int) -> NDArray:
    """Resample `weight` on one slice of `grid`, and quantise it to levels from 1 to 65."""
    index_transform = np.linalg.solve(weight.grid.affine, grid.affine)[:3]
    horizontal, vertical = plane.axes
    matrix = index_transform[:, [horizontal, vertical, plane]]
    shape = (grid.shape[horizontal], grid.shape[vertical], 1)
    offset = index_transform[:, 3] + index * index_transform[:, plane]
    values = scipy.ndimage.affine_transform(weight.data, matrix, offset, shape, order=1, mode="nearest")
    return (1.5 + 64 * values[..., 0]).astype(np.uint8)


def _compute_brain_slice_mask(
    content: SliceContent, case_state: CaseState, plane: Plane, index: int
) -> NDArray:
    """Return the slice of the brain mask or, if there is none, the pixels above the black level."""
    return (
        _extract_slice(case_state.brain_mask.data, plane, index)
        if case_state.brain_mask
        else content.image > content.window[0]
    )


def _add_atlas(
    content: SliceContent, case_state: CaseState, atlas: Atlas, to_mni: Matrix, plane: Plane, index: int
) -> None:
    """Add the outlines of the regions of `atlas` within the brain."""
    brain_mask, region_ids = (
        _compute_brain_slice_mask(content, case_state, plane, index),
        np.zeros(content.image.shape, atlas.regions.data.dtype),
    )
    voxels = np.insert(np.argwhere(brain_mask), plane, index, 1)
    region_ids[brain_mask] = atlas.lookup_region_ids(
        case_state.case.grid.apply_transform(np.array(to_mni)).to_world(voxels)
    )
    content.outlines.append(Outline(region_ids, colours.ATLAS, faint=True))


def _find_label_position(endpoints: NDArray, tumour_mask: NDArray) -> NDArray:
    """Return the nearest point beyond either endpoint where the line's extension leaves the tumour.

    The point starts a run of 7 pixels outside `tumour_mask`.
    """
    direction = np.diff(endpoints, axis=0)[0] / max(float(np.linalg.norm(np.diff(endpoints, axis=0))), 1e-6)
    steps = np.arange(2, max(tumour_mask.shape))[:, None]
    candidates = np.array([endpoints[0] - steps * direction, endpoints[1] + steps * direction])
    in_tumour = scipy.ndimage.map_coordinates(tumour_mask, np.moveaxis(candidates, -1, 0), order=0)
    first_clear_step = (~scipy.ndimage.maximum_filter1d(in_tumour, 7, origin=-3)).argmax(1)
    return candidates[first_clear_step.argmin(), first_clear_step.min()]


def _add_rulers(
    content: SliceContent,
    case_state: CaseState,
    display: DisplaySettings,
    item: ResultItem,
    plane: Plane,
    index: int,
) -> None:
    """Add the rulers and, on axial slices, the lesion diameters that lie in the slice."""
    assert item.result is not None and item.labels is not None
    line_colours = dict.fromkeys(item.result.origin.rulers, colours.RULER)
    for lesion in item.lesions or () if display.diameters else ():
        for diameters in lesion.displayed_diameters:  # a RANO line replaces an identical overall line
            is_overall = diameters is lesion.overall_diameters
            line_colours[diameters.long] = colours.OVERALL_DIAMETER if is_overall else colours.LONG_DIAMETER
            line_colours[diameters.short] = colours.OVERALL_DIAMETER if is_overall else colours.SHORT_DIAMETER
    for line, colour in line_colours.items():
        endpoints = case_state.case.grid.to_index(line)
        if (np.abs(endpoints[:, plane] - index) < 0.01).all() and (
            colour is colours.RULER or plane is Plane.AXIAL
        ):
            endpoints = endpoints[:, plane.axes]
            content.rulers.append(
                Ruler(
                    line,
                    endpoints,
                    colour,
                    _find_label_position(endpoints, _extract_slice(item.labels, plane, index) > 0),
                )
            )


def _add_labels(content: SliceContent, labels: NDArray, display: DisplaySettings) -> None:
    """Add each visible label as a filled overlay or as an outline."""
    visible_colours = {
        label: colour for label, colour in display.colours.items() if label not in display.hidden_labels
    }
    fill_colours = {
        label.value: (*colour, round(255 * display.opacity[label]))
        for label, colour in visible_colours.items()
        if label not in display.outlined_labels
    }
    content.tints.append(Tint(labels, fill_colours))
    content.outlines += [
        Outline(labels == label.value, colour, inset=True)
        for label, colour in visible_colours.items()
        if label in display.outlined_labels
    ]


def _add_candidates(content: SliceContent, candidates: Sequence[Candidate], plane: Plane, index: int) -> None:
    """Add a dashed outline for each of `candidates` that the slice intersects."""
    for candidate in candidates:
        if (box := candidate.box)[plane].start <= index < box[plane].stop:
            mask = np.zeros(content.image.shape, bool)
            mask[*(box[axis] for axis in plane.axes)] = _extract_slice(
                candidate.decode_labels(), plane, index - box[plane].start
            )
            content.outlines.append(Outline(mask, colours.CANDIDATE, dashed=True))


def _add_overlay(
    content: SliceContent,
    case_state: CaseState,
    item: ResultItem,
    display: DisplaySettings,
    plane: Plane,
    index: int,
) -> None:
    """Add the overlay that `display.overlay` selects. The reference is always drawn as labels."""
    assert item.labels is not None
    labels, other_item = _extract_slice(item.labels, plane, index), get_overlay_target(case_state, display)
    overlay = Overlay.LABELS if item is case_state.reference else display.overlay
    if overlay is Overlay.UNCERTAINTY:
        content.tints.append(
            Tint(_compute_uncertainty_levels(item, plane, index, labels.shape), colours.UNCERTAINTY_LUT)
        )
    elif overlay is Overlay.AGREEMENT:
        label_slices = [
            _extract_slice(voter.labels, plane, index)
            for voter in list_agreement_items(case_state)
            if voter.labels is not None
        ]
        content.tints.append(
            Tint(
                count_votes(label_slices, display.region),
                _add_alpha(colours.build_vote_colours(len(label_slices)), display),
            )
        )
    elif overlay is Overlay.SELECTION:
        if weight := (item.selection_weights or {}).get(display.selection):
            values = _compute_weight_levels(
                weight, case_state.case.grid, plane, index
            ) * _compute_brain_slice_mask(content, case_state, plane, index)
            content.tints.append(Tint(values, colours.WEIGHT_LUT))
        content.outlines.append(Outline(compute_region_mask(labels, Region.WT), (20, 20, 20)))
    elif overlay is not Overlay.LABELS and other_item and other_item.labels is not None:
        values = compute_difference_map(
            labels, _extract_slice(other_item.labels, plane, index), get_overlay_region(case_state, display)
        )
        content.tints.append(Tint(values, _add_alpha(colours.DIFFERENCE, display)))
    else:
        _add_labels(content, labels, display)
        _add_candidates(content, item.result.candidates if item.result else (), plane, index)


def _add_preview_outline(content: SliceContent, item: ResultItem, plane: Plane, index: int) -> bool:
    """Outline the voxels that the previewed edit would change. Return whether there is a preview."""
    if not (item.draft and item.draft.proposal and item.result):
        return False
    changed = _extract_slice(item.draft.labels, plane, index) != _extract_slice(
        item.result.labels, plane, index
    )
    content.outlines.append(Outline(changed, colours.PREVIEW, faint=True))
    return True


def _fuse_with_anchor(
    content: SliceContent, case_state: CaseState, fusion: Fusion, plane: Plane, index: int
) -> None:
    """Combine the slice with the anchor scan, to which the other scans are registered."""
    anchor_name = case_state.case.anchor_modality
    black, white = case_state.windows.get(anchor_name, case_state.layers[anchor_name].window)
    anchor = (
        (_extract_slice(case_state.layers[anchor_name].data, plane, index) - np.float32(black))
        / (white - black)
    ).clip(0, 1)
    if fusion is Fusion.BLEND:
        content.tints.append(Tint((anchor * 31.9).astype(np.uint8), colours.BLEND_LUT))
    else:
        spacing = case_state.case.grid.spacing[list(plane.axes)]
        u, v = np.ix_(
            *(
                np.arange(size) * spacing_mm // _CHECKERBOARD_SQUARE_MM
                for size, spacing_mm in zip(anchor.shape, spacing, strict=True)
            )
        )
        low, high = content.window
        content.image = np.where((u + v) % 2, content.image, low + anchor * (high - low))


def build_slice_content(
    case_state: CaseState,
    display: DisplaySettings,
    item: ResultItem | None,
    layer_name: str,
    plane: Plane,
    index: int,
) -> SliceContent | None:
    """Build the image and all overlays of one slice.

    Args:
        case_state: Case whose scans, results and reference are used.
        display: Settings that select the overlay, colours and orientation.
        item: Result to overlay, or None for no result.
        layer_name: Key of the greyscale image in `case_state.layers`.
        plane: Orientation of the slice.
        index: Voxel index of the slice along the axis normal to `plane`.

    Returns:
        The content, or None if the case has no layer called `layer_name`.
    """
    if layer_name not in case_state.layers:
        return None
    base_layer = case_state.layers[layer_name]
    content = SliceContent(
        _extract_slice(base_layer.data, plane, index), case_state.windows.get(layer_name, base_layer.window)
    )
    if display.fusion is not Fusion.NONE:
        _fuse_with_anchor(content, case_state, display.fusion, plane, index)
    if colour_layer := case_state.layers.get(display.colour_layer):
        window, values = (
            case_state.windows.get(display.colour_layer, colour_layer.window),
            _extract_slice(colour_layer.data, plane, index),
        )
        levels = (
            np.interp(values, window, (0.99, 63)).astype(np.uint8)
            * (values != 0)
            * _compute_brain_slice_mask(content, case_state, plane, index)
        )
        content.tints.append(Tint(levels, colours.INTENSITY_LUT))
    if not display.labels_on:
        return content
    if case_state.editing_mask and (mask_item := case_state.mask_item) and mask_item.labels is not None:
        values = _extract_slice(mask_item.labels, plane, index)
        content.tints.append(Tint(values, {Label.ED: (*colours.MASK, 45)}))
        content.outlines.append(Outline(values, colours.MASK))
        _add_preview_outline(content, mask_item, plane, index)
        return content
    if item and item.result:
        _add_overlay(content, case_state, item, display, plane, index)
        if _add_preview_outline(content, item, plane, index):
            return content
    if display.brain_mask and case_state.brain_mask is not None:
        content.outlines.append(
            Outline(_extract_slice(case_state.brain_mask.data, plane, index), colours.MASK, faint=True)
        )
    if display.atlas and item and item.result and item.result.origin.to_mni:
        _add_atlas(content, case_state, display.atlas, item.result.origin.to_mni, plane, index)
    if display.layout.is_comparison:
        return content
    if display.reference and (reference := case_state.reference) and reference.result:
        values = _extract_slice(reference.result.labels, plane, index)
        content.outlines += [
            Outline(compute_region_mask(values, region), colour, faint=True)
            for region, colour in colours.REFERENCE.items()
            if region in reference.result.regions
        ]
    if item and item.result and not item.draft:
        _add_rulers(content, case_state, display, item, plane, index)
    for lesion in case_state.tracked_lesions:
        centre, grid = case_state.case.grid.to_index(lesion.centre), case_state.case.grid
        radius_mm = max(lesion.short_mm, 12 * lesion.volume_ml ** (1 / 3)) / 2
        if abs(centre[plane] - index) * grid.spacing[plane] <= radius_mm + grid.spacing[plane] / 2:
            tag_position = centre[list(plane.axes)] + (0, (radius_mm + 4) / grid.spacing[plane.axes[1]])
            content.tags.append((tag_position, f"{lesion.name} · new" if lesion.new else lesion.name))
    return content
