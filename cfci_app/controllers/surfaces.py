"""Mesh generation for the 3D view. VTK is imported and meshes are built off the GUI thread."""

__lazy_modules__ = [
    "cfci_app.render.cortex",
    "cfci_app.render.scene",
    "cfci_app.render.surfaces",
    "nibabel",
    "scipy",
]

from collections.abc import Callable
from typing import Any

import nibabel
from scipy import ndimage, spatial

from cfci_app.controllers.base import Controller, Services
from cfci_app.model.case_state import CaseState
from cfci_app.model.display import Layout
from cfci_app.model.result_item import ResultItem, Surfaces
from cfci_app.model.signals import Subscription
from cfci_app.render.cortex import build_cortex
from cfci_app.render.scene import Scene
from cfci_app.render.surfaces import build_tumour_surfaces
from cfci_core.errors import CfciError
from cfci_core.memory import freeze_imported_objects


def _import_libraries() -> tuple[object, ...]:
    """Resolve the lazy imports that a case needs. VTK takes a second, so call this on a task thread."""
    with freeze_imported_objects():
        return nibabel, ndimage, spatial, Scene, build_tumour_surfaces


def _build_cortex_mesh(case_state: CaseState) -> Any:
    """Build the cortex mesh from the aligned scans and the brain mask."""
    return build_cortex(case_state.case.apply_transforms(case_state.transforms), case_state.brain_mask)


def build_surfaces(case_state: CaseState) -> None:
    """Build the brain and tumour meshes synchronously, for a `case_state` that no view displays."""
    item = case_state.session.displayed_item
    case_state.brain_surface = Surfaces(case_state.brain_mask, _build_cortex_mesh(case_state))
    if item and item.result:
        item.surfaces = Surfaces(item.result.labels, build_tumour_surfaces(item.result))


class SurfacesController(Controller):
    """Controller that keeps the 3D meshes consistent with the current case."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._pending_source_ids: set[int] = set()
        fields = ("result", "displayed_item", "compared_items", "brain_mask", "editing_mask")
        self._change_subscription = Subscription(
            lambda: [*self.workspace.get_case_signals(*fields), self.workspace.display.events.layout],
            self._update_meshes,
        )

    def preload_libraries(self, on_loaded: Callable[[], object]) -> None:
        """Import the libraries that the first case needs while the user selects it, then call `on_loaded`."""
        self.tasks.run(_import_libraries, lambda _: on_loaded())

    def _update_meshes(self) -> None:
        """Request the meshes of the brain and of each result that a 3D view displays."""
        case_state = self.workspace.current
        if case_state is None or not case_state.layers or case_state.editing_mask:
            return
        mask, anchor = case_state.brain_mask, case_state.case.anchor

        def store_brain_surface(surfaces: Surfaces) -> None:
            if case_state.brain_mask is mask:
                case_state.brain_surface = surfaces

        self._request_meshes(
            mask or anchor,
            case_state.brain_surface,
            lambda: _build_cortex_mesh(case_state),
            store_brain_surface,
        )
        compared_items = case_state.columns if self.workspace.display.layout is Layout.COMPARE_3D else ()
        for item in filter(None, [case_state.session.displayed_item, *compared_items]):
            self._request_tumour_meshes(item)

    def _request_tumour_meshes(self, item: ResultItem) -> None:
        def store_surfaces(surfaces: Surfaces) -> None:
            if item.result and item.result.labels is surfaces.source:
                item.surfaces = surfaces

        if result := item.result:
            self._request_meshes(
                result.labels, item.surfaces, lambda: build_tumour_surfaces(result), store_surfaces
            )

    def _request_meshes(
        self,
        source: object,
        existing_surfaces: Surfaces | None,
        build_meshes: Callable[[], Any],
        store_surfaces: Callable[[Surfaces], None],
    ) -> None:
        """Run `build_meshes` on a task thread, unless meshes of `source` exist or are being built."""

        def build() -> Any:
            _ = Scene  # resolves the lazy import here, because the GUI thread needs it to show the meshes
            return build_meshes()

        def on_built(meshes: Any) -> None:
            self._pending_source_ids.discard(id(source))
            store_surfaces(Surfaces(source, meshes))

        def on_error(error: CfciError) -> None:
            self._pending_source_ids.discard(id(source))
            self.notifications.show_error(f"Cannot build the 3D surface. {error}")

        if id(source) not in self._pending_source_ids and not (
            existing_surfaces and existing_surfaces.source is source
        ):
            self._pending_source_ids.add(id(source))
            self.tasks.run(build, on_built, on_error)
