"""Cursor navigation and display settings."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cfci_app.controllers.base import Controller, Services
from cfci_app.model.case_state import CaseState
from cfci_app.model.display import Fusion, Layout, Overlay, Plane
from cfci_app.model.result_item import ResultItem
from cfci_core.geometry import Point
from cfci_core.measure.comparison import find_disagreements
from cfci_core.measure.lesions import find_uncertainty_peaks


def get_cyclic_neighbour[T](items: Sequence[T], item: object, offset: int) -> T:
    """Return the element `offset` positions from `item` in `items`, cyclically; the first if absent."""
    return items[(items.index(item) + offset) % len(items)] if item in items else items[0]


class ViewingController(Controller):
    """Controller of the cursor and the display settings."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self.display = self.workspace.display
        self._navigation_points: tuple[object, list[Point]] = (None, [])
        self._navigation_index = 0

    def update_settings(self, **changes: object) -> None:
        """Set the `DisplaySettings` fields that `changes` names."""
        for name, value in changes.items():
            setattr(self.display, name, value)

    def set_item(self, field_name: str, key: object, value: object) -> None:
        """Set `key` to `value` in the mapping-valued `DisplaySettings` field `field_name`."""
        self.update_settings(**{field_name: {**getattr(self.display, field_name), key: value}})

    def zoom_by(self, factor: float, fixed_points: Mapping[Plane, ArrayLike]) -> None:
        """Zoom all planes at once.

        Args:
            factor: Multiplier of the zoom, which is clipped to between 0.3 and 40.
            fixed_points: For each plane, the 2D point that does not move on screen, in mm from the plane's
                centre.
        """
        zoom = float(np.clip(self.display.zoom * factor, 0.3, 40))
        factor, pans = zoom / self.display.zoom, self.display.pan
        new_pans = {}
        for plane, point in fixed_points.items():
            position = np.asarray(point)
            offset = (position - pans.get(plane, (0, 0))) / factor
            new_pans[plane] = tuple((position - offset).tolist())
        self.update_settings(zoom=zoom, pan=new_pans)

    def set_layout(self, layout: Layout) -> None:
        """Switch to `layout`, resetting zoom, pan, flicker and the follow-up change overlay."""
        if layout is not self.display.layout:
            overlay = Overlay.LABELS if self.display.overlay is Overlay.CHANGE else self.display.overlay
            self.update_settings(layout=layout, zoom=1, pan={}, overlay=overlay, flicker=False)

    def set_window(self, case_state: CaseState, layer: str, low: float, high: float) -> None:
        """Set the intensity window of `layer` in `case_state`, from `low` (black) to `high` (white)."""
        case_state.windows = {**case_state.windows, layer: (low, high)}

    def reset_windows(self) -> None:
        """Restore the automatic intensity windows of the current case."""
        if case_state := self.workspace.current:
            case_state.windows = {}

    def adjust_opacity(self, delta: float) -> None:
        """Add `delta` to the opacity of every label, clipped to [0, 1], and show the labels."""
        opacities = {
            label: round(min(max(opacity + delta, 0), 1), 2)
            for label, opacity in self.display.opacity.items()
        }
        self.update_settings(opacity=opacities, labels_on=True)

    def reset_view(self, case_state: CaseState) -> None:
        """Centre the cursor and reset the display settings for the newly opened `case_state`."""
        display, self._navigation_points = self.display, (None, [])
        if case_state.layers:
            self.move_to_voxel(
                case_state,
                [
                    (axis_slice.start + axis_slice.stop) // 2
                    for axis_slice in case_state.case.anchor.tissue_box
                ],
            )
        self.update_settings(
            layer=display.layer
            if display.layer in case_state.layers
            else next(iter(case_state.layers), display.layer),
            layout=display.layout if display.layout.is_persistent else Layout.FOUR,
            colour_layer="",
            overlay=Overlay.LABELS,
            fusion=Fusion.NONE,
            zoom=1,
            pan={},
        )

    def move_to_voxel(self, case_state: CaseState, index: ArrayLike) -> None:
        """Move the cursor to the voxel of `case_state` nearest to the continuous 3D `index`."""
        grid = case_state.case.grid
        x, y, z = grid.to_world(case_state.find_nearest_voxel(grid.to_world(index))).tolist()
        self.workspace.cursor.world = x, y, z

    def move_to_point(self, case_state: CaseState, world_point: ArrayLike) -> None:
        """Move the cursor to the centre of the voxel nearest to `world_point`, in RAS millimetres."""
        self.move_to_voxel(case_state, case_state.find_nearest_voxel(world_point))

    def jump_to_point(self, case_state: CaseState, world_point: ArrayLike) -> None:
        """Move the cursor to `world_point`, in RAS millimetres, on behalf of a finished job.

        Does nothing if the user has left `case_state` in the meantime, or is drawing.
        """
        if case_state is self.workspace.current and self.workspace.tools.active_slice is None:
            self.move_to_point(case_state, world_point)

    def step_cursor(self, case_state: CaseState, axis: int, voxel_count: int) -> None:
        """Move the cursor by the signed `voxel_count` along the RAS `axis` of `case_state`."""
        self.move_to_voxel(
            case_state,
            case_state.find_nearest_voxel(self.workspace.cursor.world)
            + voxel_count * np.eye(3, dtype=int)[axis],
        )

    def go_to_slice(self, case_state: CaseState, plane: Plane, index: int) -> None:
        """Make `plane` the active plane, and move the cursor to its slice `index`."""
        self.update_settings(plane=plane)
        self.step_cursor(
            case_state, plane, index - case_state.find_nearest_voxel(self.workspace.cursor.world)[plane]
        )

    def step_in_view(self, right: int = 0, up: int = 0, through: int = 0) -> None:
        """Move the cursor relative to the active view.

        Args:
            right: Voxels to the right on screen.
            up: Voxels upwards on screen.
            through: Slices along the axis normal to the plane.
        """
        if case_state := self.workspace.current:
            plane = self.display.plane
            steps = (-right if self.display.is_mirrored(plane) else right, up, through)
            for axis, voxel_count in zip((*plane.axes, plane), steps, strict=True):
                self.step_cursor(case_state, axis, voxel_count)

    def cycle_plane(self) -> None:
        """Make the next plane the active one, cyclically."""
        self.update_settings(plane=get_cyclic_neighbour(list(Plane), self.display.plane, 1))

    def step_layer(self, offset: int) -> None:
        """Display the layer `offset` positions from the displayed one, wrapping around."""
        if (case_state := self.workspace.current) and case_state.layers:
            self.update_settings(
                layer=get_cyclic_neighbour(list(case_state.layers), self.display.layer, offset)
            )

    def toggle_uncertainty(self) -> None:
        """Switch between the uncertainty overlay and the label overlay."""
        is_shown = self.display.overlay is Overlay.UNCERTAINTY
        self.update_settings(overlay=Overlay.LABELS if is_shown else Overlay.UNCERTAINTY, labels_on=True)

    def _go_to_next_point(
        self,
        case_state: CaseState,
        cache_key: object,
        find_points: Callable[[], list[Point]],
        empty_message: str,
    ) -> None:
        """Move the cursor to the next of a list of points, which is computed once per `cache_key`."""

        def go_to_point(points: list[Point], index: int = 0) -> None:
            self._navigation_points, self._navigation_index = (cache_key, points), index
            self.jump_to_point(
                case_state, points[index % len(points)]
            ) if points else self.notifications.show_status(empty_message)

        if self._navigation_points[0] == cache_key:
            go_to_point(self._navigation_points[1], self._navigation_index + 1)
        else:
            self.tasks.run(find_points, go_to_point)

    def go_to_next_uncertain_point(self) -> None:
        """Show the uncertainty overlay, and move the cursor to the next uncertain location."""
        if (case_state := self.workspace.current) and (result := case_state.result):
            self.update_settings(overlay=Overlay.UNCERTAINTY, labels_on=True)
            self._go_to_next_point(
                case_state, result, lambda: find_uncertainty_peaks(result), "No place stands out as doubtful."
            )

    def go_to_next_disagreement(self) -> None:
        """Move the cursor to the next location where the compared results disagree."""
        case_state, overlay = self.workspace.current, self.display.overlay
        if case_state is None:
            return
        items: Sequence[ResultItem | None] = case_state.session.side_by_side_items
        if overlay is Overlay.DIFFERENCE:
            items = [case_state.session.displayed_item, case_state.session.diff_target]
        elif overlay is Overlay.ERRORS or len(items) < 2:
            items = [case_state.session.displayed_item, case_state.reference]
        results = [item.result for item in items if item and item.result]
        if len(results) < 2:
            self.notifications.show_status("That needs two results, or a result and a reference.")
            return
        region = self.display.resolve_region(results)
        empty_message = f"They agree on every voxel of {region}."
        self._go_to_next_point(
            case_state, (*results, region), lambda: find_disagreements(results, region), empty_message
        )
