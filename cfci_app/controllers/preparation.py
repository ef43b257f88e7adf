"""Display and manual correction of a case's scan alignment and brain mask."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import scipy
from numpy.typing import NDArray

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.editing import EditingController
from cfci_app.controllers.viewing import ViewingController
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.case_state import CaseState
from cfci_app.model.display import Fusion
from cfci_app.model.layers import Layer, build_layers
from cfci_app.model.result_item import ResultItem
from cfci_core.cases.case import read_brain_mask
from cfci_core.cases.options import Transforms, as_transforms
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.geometry import Volume, resample
from cfci_core.labels import Label, Region
from cfci_core.modality import Modality
from cfci_core.transforms import build_rigid_transform


class PreparationController(Controller):
    """Controller of the scan alignment and the brain mask."""

    def __init__(self, services: Services, editing: EditingController, viewing: ViewingController) -> None:
        super().__init__(services)
        self.editing, self.viewing = editing, viewing

    def request_preparation(
        self,
        case_state: CaseState,
        on_success: Callable[[messages.PreprocessResponse], object],
        on_error: Callable[[CfciError], object] | None = None,
    ) -> None:
        """Request the alignment and brain mask that segmentation would use, even if input checks fail.

        Args:
            case_state: The case to preprocess.
            on_success: Called with the worker's response.
            on_error: Called with the error. By default the error is shown in the banner.
        """
        settings, case = self.workspace.segmentation, case_state.case
        options = replace(self.workspace.build_options(case_state), insist=True)
        request = messages.Preprocess(case.files, settings.model, settings.device, options, case.digests)
        self.worker.submit(Job(request, self, on_success, on_error or self.notifications.show_error))

    def apply_preparation(
        self, case_state: CaseState | None, preparation: messages.PreprocessResponse | None
    ) -> None:
        """Apply the alignment and brain mask of `preparation` to `case_state`, if their scans match.

        Labels would be misleading on a scan that is not yet aligned with them. The user's own transforms and
        brain mask take precedence.
        """
        if case_state and preparation and preparation.digests == case_state.case.digests:
            self._set_transforms(
                case_state, as_transforms(preparation.transforms) | case_state.session.review.transforms
            )
            self.show_mask(case_state, case_state.session.user_brain_mask or preparation.brain_mask)

    def show_mask(
        self, case_state: CaseState, mask: Volume, on_shown: Callable[[], object] = lambda: None
    ) -> None:
        """Resample `mask` to the case grid, display it as the brain mask, then call `on_shown`.

        The displayed mask is not replaced if the user has changed it in the meantime or is editing it.
        """
        grid, user_mask = case_state.case.grid, case_state.session.user_brain_mask

        def on_resampled(data: NDArray) -> None:
            if case_state.session.user_brain_mask is user_mask and not case_state.editing_mask:
                case_state.brain_mask = Volume(data, grid)
            on_shown()

        self.tasks.run(lambda: resample(mask, grid), on_resampled)

    def _set_transforms(self, case_state: CaseState, transforms: Transforms) -> None:
        """Set the scans' transforms, and rebuild their layers on a task thread."""

        def build_moved_layers() -> dict[str, Layer] | None:
            return (
                build_layers(case_state.case.apply_transforms(transforms))
                if case_state.transforms == transforms
                else None
            )

        def on_built(layers: dict[str, Layer] | None) -> None:
            if layers and case_state.transforms == transforms:
                case_state.layers = layers | {name: case_state.layers[name] for name in case_state.images}

        if case_state.transforms != transforms:
            case_state.transforms = transforms
            self.tasks.run(build_moved_layers, on_built)

    def load_brain_mask(self, case_state: CaseState, path: Path) -> None:
        """Load the brain mask at `path`, and use it for `case_state` instead of the automatic one."""

        def on_loaded(mask: Volume) -> None:
            self.editing.finish_editing()
            case_state.imported_paths, case_state.session.user_brain_mask = (
                (*case_state.imported_paths, path),
                mask,
            )
            case_state.editing_mask, case_state.mask_item = False, None
            self.show_mask(case_state, mask)
            self.notifications.show_status(
                f"Segment will cut the brain of {case_state.case.name} out by {path.name}."
            )

        self.tasks.run(lambda: read_brain_mask(path), on_loaded)

    def set_mask_editing(self, enabled: bool) -> None:
        """Make the tools edit the brain mask if `enabled`, else the labels."""
        if (case_state := self.workspace.current) is None:
            return
        self.editing.finish_editing()

        def start_editing() -> None:
            assert case_state.brain_mask is not None
            self.editing.finish_editing()
            if not (case_state.mask_item and case_state.session.user_brain_mask):
                labels = case_state.brain_mask.data * np.uint8(Label.ED)
                case_state.mask_item = ResultItem(
                    "brain mask", Result.from_labels(case_state.case, labels, "mask", [Region.WT])
                )
            case_state.editing_mask = True

        def on_prepared(preparation: messages.PreprocessResponse) -> None:
            self._set_transforms(
                case_state, as_transforms(preparation.transforms) | case_state.session.review.transforms
            )
            self.show_mask(case_state, preparation.brain_mask, start_editing)

        if not enabled:
            case_state.editing_mask = False
        elif case_state.brain_mask:
            start_editing()
        else:  # If brain extraction fails, the head mask is the starting point.
            self.request_preparation(
                case_state,
                on_prepared,
                lambda _: self.show_mask(case_state, case_state.case.anchor.tissue_mask, start_editing),
            )

    def _show_moving_scan(self, case_state: CaseState) -> Modality | None:
        """Display a scan other than the anchor, preferably the displayed one, and return its modality."""
        movable_modalities = [
            modality for modality in case_state.case.scans if modality is not case_state.case.anchor_modality
        ]
        if not movable_modalities:
            self.notifications.show_status("There is only one scan, so nothing to align.")
            return None
        modality = next(
            (candidate for candidate in movable_modalities if candidate == self.workspace.display.layer),
            movable_modalities[-1],
        )
        self.viewing.update_settings(layer=modality)
        return modality

    def set_fusion(self, fusion: Fusion) -> None:
        """Set the fusion mode to `fusion`, first displaying a non-anchor scan if the mode needs one."""
        case_state = self.workspace.current
        if fusion is Fusion.NONE or (
            case_state
            and (self.workspace.display.layer in case_state.images or self._show_moving_scan(case_state))
        ):
            self.viewing.update_settings(fusion=fusion)

    def adjust_alignment(self, right: float = 0, up: float = 0, clockwise: float = 0) -> None:
        """Apply a rigid adjustment to the displayed scan, relative to the active view.

        If the anchor scan is displayed, this only switches to a movable scan.

        Args:
            right: Translation to the right of the view, in mm.
            up: Translation to the top of the view, in mm.
            clockwise: Rotation about the crosshair, in degrees.
        """
        case_state, display = self.workspace.current, self.workspace.display
        if case_state is None or self._ensure_moving_scan_shown(case_state):
            return
        modality, grid, plane = Modality(display.layer), case_state.case.grid, display.plane
        right_direction, up_direction = (grid.affine[:3, axis] / grid.spacing[axis] for axis in plane.axes)
        right_direction = -right_direction if display.is_mirrored(plane) else right_direction
        rotation = scipy.spatial.transform.Rotation.from_rotvec(
            clockwise * np.cross(up_direction, right_direction), degrees=True
        )
        centre = np.array(self.workspace.cursor.world)
        increment = build_rigid_transform(
            centre,
            centre + right * right_direction + up * up_direction,
            rotation.as_euler("xyz", degrees=True),
        )
        updated_transforms = as_transforms(
            {modality: increment @ case_state.transforms.get(modality, np.eye(4))}
        )
        case_state.session.review = case_state.session.copy_review(
            transforms=case_state.session.review.transforms | updated_transforms
        )
        self._set_transforms(case_state, case_state.transforms | updated_transforms)
        self.notifications.show_status(f"Segment will use your alignment of {modality}.")

    def _ensure_moving_scan_shown(self, case_state: CaseState) -> bool:
        """Display a movable scan with fusion on, so that no scan is moved while it is hidden.

        Returns:
            True if no movable scan was displayed before the call, in which case nothing should be moved.
        """
        display, previous_layer = self.workspace.display, self.workspace.display.layer
        if display.fusion is Fusion.NONE:
            self.set_fusion(Fusion.BLEND)
        return self._show_moving_scan(case_state) != previous_layer

    def reset(self) -> None:
        """Discard the user's alignment and brain mask, and restore the automatic ones."""
        if case_state := self.workspace.current:
            self.editing.finish_editing()
            case_state.editing_mask, case_state.mask_item, case_state.brain_mask = False, None, None
            case_state.session.user_brain_mask, case_state.session.review = (
                None,
                case_state.session.copy_review(transforms={}),
            )
            self._set_transforms(case_state, {})
            self.request_preparation(case_state, partial(self.apply_preparation, case_state))
