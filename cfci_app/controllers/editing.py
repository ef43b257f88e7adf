"""Interactive tools that edit labels under the pointer."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.drafts import DraftsController
from cfci_app.controllers.shapes import compute_polygon_mask, compute_stroke_mask, grow_region
from cfci_app.model.case_state import CaseState
from cfci_app.model.display import Plane
from cfci_app.model.tools import BRUSH_RADIUS_RANGE_MM, Slice, Tool
from cfci_core import labels
from cfci_core.cases.result import Result
from cfci_core.editing.morphology import find_label_components
from cfci_core.geometry import Box, merge_boxes
from cfci_core.labels import Label, Region
from cfci_core.measure.lesions import label_components


def _to_volume_index(active_slice: Slice, position: ArrayLike) -> NDArray:
    """Convert a 2D `position` within `active_slice` to a continuous 3D voxel index."""
    return np.insert(np.asarray(position, float), active_slice.plane, active_slice.index)


def _get_slice_box(active_slice: Slice) -> Box:
    """Return the box, one voxel thick, that covers all of `active_slice`."""
    shape = active_slice.case_state.case.grid.shape
    return tuple(
        slice(active_slice.index, active_slice.index + 1)
        if axis == active_slice.plane
        else slice(0, shape[axis])
        for axis in range(3)
    )


@lru_cache(1)
def _label_components(result: Result) -> NDArray:
    """Number the connected components of each label within the result's bounding box."""
    return find_label_components(result.labels[merge_boxes([result.box])])


def _select_component(result: Result, voxel: Sequence[int], components: NDArray) -> NDArray:
    """Return the mask of the component at `voxel`. It and `components` cover the result's bounding box."""
    box = merge_boxes([result.box])
    return (
        components
        == components[*(index - axis_slice.start for index, axis_slice in zip(voxel, box, strict=True))]
    )


def _find_component_at(result: Result, voxel: Sequence[int]) -> tuple[Box, NDArray] | None:
    """Return the box and mask of the single-label component at `voxel`, or None on background."""
    if result.box is None or not result.labels[*voxel]:
        return None
    return result.box, _select_component(result, voxel, _label_components(result))


class EditingController(Controller):
    """Controller of the brush, polygon and connected-component tools."""

    def __init__(self, services: Services, drafts: DraftsController) -> None:
        super().__init__(services)
        self.drafts, self.tools = drafts, self.workspace.tools
        self._seed_intensity: float | None = None
        """Intensity at the start of the current smart brush stroke."""

    def update_settings(self, **changes: object) -> None:
        """End the current stroke or polygon, and set the `EditTools` fields that `changes` names."""
        self._end_drawing()
        for name, value in changes.items():
            setattr(self.tools, name, value)

    def scale_brush(self, factor: float) -> None:
        """Scale the brush radius by `factor`, in multiples of 0.5 mm and within the allowed range."""
        radius = self.tools.radius_mm
        step = max(round(2 * abs(radius * factor - radius)) / 2, 0.5)
        self.update_settings(
            radius_mm=float(np.clip(radius + (step if factor > 1 else -step), *BRUSH_RADIUS_RANGE_MM))
        )

    def cancel_tool(self) -> None:
        """Discard the pending preview or, if there is none, switch to the crosshair tool."""
        if self.workspace.proposal:
            self.drafts.discard()
        else:
            self.update_settings(tool=Tool.CROSSHAIR)

    def get_slice_at_cursor(self, case_state: CaseState, plane: Plane) -> Slice:
        """Return the slice of `case_state` in `plane` that contains the cursor."""
        return Slice(case_state, plane, case_state.find_nearest_voxel(self.workspace.cursor.world)[plane])

    def _sample_intensity(self, active_slice: Slice, layer: str, position: ArrayLike) -> float:
        """Return the median intensity of `layer` within 1.5 mm of `position`, in the slice plane."""
        grid = active_slice.case_state.case.grid
        voxel = active_slice.case_state.find_nearest_voxel(
            grid.to_world(_to_volume_index(active_slice, position))
        )
        box, mask = compute_stroke_mask(grid, voxel, voxel, 1.5, active_slice.plane)
        return float(np.median(active_slice.case_state.layers[layer].data[box][mask]))

    def compute_tool_mask(
        self, active_slice: Slice, layer: str, start: ArrayLike, end: ArrayLike
    ) -> tuple[Box, NDArray] | None:
        """Compute the voxels that the current tool covers along a line segment.

        Args:
            active_slice: Slice that contains the segment.
            layer: Name of the displayed layer, whose intensities the smart brush uses.
            start: Start point, as a continuous 2D voxel index along the plane's axes.
            end: End point, in the same coordinates.

        Returns:
            A box in the case grid and a boolean mask with its shape, or None if the tool has no target.
        """
        tools, grid, endpoints = (
            self.tools,
            active_slice.case_state.case.grid,
            (_to_volume_index(active_slice, start), _to_volume_index(active_slice, end)),
        )
        if tools.tool is Tool.PIECE:
            item, world = active_slice.case_state.edit_target, grid.to_world(endpoints[1])
            return (
                _find_component_at(item.result, active_slice.case_state.find_nearest_voxel(world))
                if item and item.result
                else None
            )
        box, mask = compute_stroke_mask(
            grid, *endpoints, tools.radius_mm, None if tools.tool is Tool.BALL else active_slice.plane
        )
        if tools.tool is not Tool.SMART:
            return box, mask
        if not mask.any() or (image_layer := active_slice.case_state.layers.get(layer)) is None:
            return None
        image = image_layer.data[box]
        if tools.intensity_range:
            return box, mask & (image >= tools.intensity_range[0]) & (image <= tools.intensity_range[1])
        seed_intensity = (
            self._sample_intensity(active_slice, layer, start)
            if self._seed_intensity is None
            else self._seed_intensity
        )
        self._seed_intensity = seed_intensity if tools.active_slice else None
        tolerance, seed_mask = tools.tolerance * float(np.ptp(image_layer.window)), np.zeros_like(mask)
        local_start, local_end = np.subtract(endpoints, [axis_slice.start for axis_slice in box])
        line_box, line_mask = compute_stroke_mask(
            grid.crop(box), local_start, local_end, 1, active_slice.plane
        )
        seed_mask[line_box] = line_mask
        return box, grow_region(
            image, mask, seed_mask, seed_intensity - tolerance, seed_intensity + tolerance
        )

    def _paint(self, active_slice: Slice, box: Box, mask: NDArray) -> None:
        """Paint `mask` with the current tool, and mark the slice as reviewed if the tool implies that."""
        tool = self.tools.tool
        if self.drafts.begin_draft(active_slice.case_state) is None:
            return
        label = Label.BACKGROUND if tool is Tool.ERASER else self.tools.label
        has_changed = self.drafts.paint(box, mask, label, mark_verified=tool is not Tool.PIECE)
        slice_key, draft = (int(active_slice.plane), active_slice.index), self.drafts.draft
        if has_changed and tool.marks_slice_reviewed and draft and slice_key not in draft.reviewed.slices:
            self.drafts.update_verification(slices=draft.reviewed.slices | {slice_key})

    def paint_stroke(
        self, case_state: CaseState, plane: Plane, layer: str, start: ArrayLike, end: ArrayLike
    ) -> None:
        """Paint one segment of a drag, on the slice where the drag started. `commit` ends the stroke.

        Args:
            case_state: The case to edit.
            plane: Plane of the view in which the user drags.
            layer: Name of the displayed layer, whose intensities the smart brush uses.
            start: Start point, as a continuous 2D voxel index along the plane's axes.
            end: End point, in the same coordinates.
        """
        active_slice = self.tools.active_slice = self.tools.active_slice or self.get_slice_at_cursor(
            case_state, plane
        )
        if self.tools.tool is Tool.PIECE and self.workspace.proposal:
            self.drafts.commit()
        if footprint := self.compute_tool_mask(active_slice, layer, start, end):
            self._paint(active_slice, *footprint)

    def add_vertex(self, case_state: CaseState, plane: Plane, position: NDArray) -> None:
        """Append a vertex to the current polygon, or start a new polygon if the slice has changed.

        Args:
            case_state: The case to edit.
            plane: Plane of the view in which the user draws.
            position: Continuous 2D voxel index along the plane's axes.
        """
        cursor_slice = self.get_slice_at_cursor(case_state, plane)
        previous_vertices = self.tools.vertices if self.tools.active_slice == cursor_slice else ()
        self.tools.active_slice, self.tools.vertices = (
            cursor_slice,
            (*previous_vertices, (float(position[0]), float(position[1]))),
        )

    def close_polygon(self) -> None:
        """Fill the current polygon if it has at least three vertices, and end it."""
        active_slice, vertices = self.tools.active_slice, self.tools.vertices
        if active_slice and len(vertices) > 2:
            shape = [active_slice.case_state.case.grid.shape[axis] for axis in active_slice.plane.axes]
            self._paint(
                active_slice,
                _get_slice_box(active_slice),
                np.expand_dims(compute_polygon_mask(shape, vertices), active_slice.plane),
            )
        self._end_drawing()

    def toggle_slice_reviewed(self) -> None:
        """Toggle whether the active view's slice is marked as reviewed."""
        case_state = self.workspace.current
        if case_state and self.tools.active_slice is None and (item := self.drafts.begin_draft(case_state)):
            active_slice = self.get_slice_at_cursor(case_state, self.workspace.display.plane)
            self.drafts.update_verification(
                slices=item.reviewed.slices ^ {(int(active_slice.plane), active_slice.index)}
            )
            self.drafts.commit()

    def relabel_lesion(self, label: Label) -> None:
        """Assign `label` to the lesion under the crosshair. The background label removes the lesion."""
        case_state = self.workspace.current
        if case_state is None or case_state.edit_target is None or self.drafts.draft:
            return
        result, cursor = (
            case_state.edit_target.result,
            case_state.find_nearest_voxel(self.workspace.cursor.world),
        )
        if result is None or result.box is None or not result.labels[cursor]:
            self.notifications.show_error("Put the crosshair on a lesion first, or click one in the list.")
            return
        cropped_labels = result.labels[result.box]
        is_cavity = result.labels[cursor] == Label.CAVITY
        components = label_components(
            cropped_labels == Label.CAVITY.value
            if is_cavity
            else labels.compute_region_mask(cropped_labels, Region.WT)
        )
        if self.drafts.begin_draft(case_state):
            has_changed = self.drafts.paint(result.box, _select_component(result, cursor, components), label)
            self.commit()
            if not has_changed and self.tools.only_over is not None:
                self.notifications.show_error(
                    "Nothing changed: the lesion has none of the label that Only over names."
                )

    def finish_editing(self) -> None:
        """Commit the stroke in progress, and discard any unfinished polygon or pending preview."""
        if self.workspace.proposal:
            self.drafts.discard()
        self._end_drawing()

    def _end_drawing(self) -> None:
        """Commit the stroke in progress, and discard the vertices of any unfinished polygon."""
        self.tools.vertices = ()
        self.commit()

    def commit(self) -> None:
        """Commit the drawn voxels as one undo step. A pending preview is not applied."""
        self._seed_intensity = None
        if not self.tools.vertices:
            self.tools.active_slice = None
        if not self.workspace.proposal:
            self.drafts.commit()
