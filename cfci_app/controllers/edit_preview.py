"""Whole-result edits that are previewed before they are applied: propagation, clean-up and thresholds."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.drafts import DraftsController
from cfci_app.controllers.viewing import ViewingController
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.case_state import CaseState
from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Subscription
from cfci_core.cases.candidates import Candidate
from cfci_core.cases.result import Result
from cfci_core.editing import morphology
from cfci_core.editing.thresholds import apply_thresholds
from cfci_core.errors import CfciError
from cfci_core.geometry import Box, compute_bounding_box, merge_boxes
from cfci_core.labels import NESTED_REGIONS, Label, Region
from cfci_core.measure.candidates import find_candidate_growth

_LOWEST_THRESHOLDS = (0.01,) * len(NESTED_REGIONS)


def _get_labels_before_drawing(item: ResultItem) -> NDArray:
    """Return the item's labels without the strokes drawn since the last propagation."""
    assert item.result is not None
    labels, marks = item.result.labels, item.reviewed.marks
    return labels if marks is None else np.where(marks > 0, marks - 1, labels)


def _find_threshold_candidate_mask(result: Result, box: Box) -> NDArray:
    """Return the voxels within `box`, that of the probabilities, that a low threshold adds to a candidate."""
    grown_labels = np.copy(result.labels)
    grown_labels[box] = apply_thresholds(result, _LOWEST_THRESHOLDS)
    return find_candidate_growth(result, result.candidates, grown_labels)[box]


def _list_unpainted_candidates(result: Result) -> list[Candidate]:
    """Return the pending candidates in which the user has not drawn."""
    return [
        candidate
        for candidate in result.candidates
        if not result.labels[candidate.box][candidate.decode_labels() > 0].any()
    ]


class EditPreviewController(Controller):
    """Controller of the edits that the user previews and then applies or discards."""

    def __init__(self, services: Services, drafts: DraftsController, viewing: ViewingController) -> None:
        super().__init__(services)
        self.drafts, self.viewing, self.tools = drafts, viewing, self.workspace.tools
        self._request_token: object = None
        self._threshold_state: tuple[NDArray, NDArray] | None = None
        """During a threshold drag: the initial labels in the probability box, and the editable mask."""
        self._case_subscription = Subscription(self.workspace.get_case_signals, self._cancel_pending)

    def _cancel_pending(self) -> None:
        self.worker.cancel(self)
        self._request_token, self.tools.preview_status = None, ""

    def _acquire_edit_target(self) -> tuple[CaseState, ResultItem, Result] | None:
        """Commit any pending preview, and return the case, item and result to edit, or None."""
        case_state = self.workspace.current
        if case_state is None or self.tools.active_slice or self.workspace.loading:
            return None
        self.drafts.commit()
        item = case_state.edit_target
        return (case_state, item, item.result) if item and item.result else None

    def _create_preview_callbacks(
        self,
        case_state: CaseState,
        item: ResultItem,
        title: str,
        write_labels: Callable[[Box, NDArray, NDArray], bool],
    ) -> tuple[Callable[[NDArray], None], Callable[[CfciError], None]]:
        """Cancel any pending operation, and create the callbacks for a new one.

        Args:
            case_state: The case to edit.
            item: The result to edit. The preview is dropped if it changes in the meantime.
            title: Name of the operation, for display.
            write_labels: Writes a box, mask and labels to the draft, and returns whether any voxel changed.

        Returns:
            A callback that previews the computed labels, and one that reports an error.
        """
        self._cancel_pending()
        result, verified, token = item.result, item.reviewed, object()
        assert result is not None
        self._request_token, self.tools.preview_status = token, f"{title}…"

        def on_computed(labels: NDArray) -> None:
            if self._request_token is not token:
                return
            self.tools.preview_status = ""
            is_unchanged = (
                case_state.edit_target is item and item.labels is result.labels and item.reviewed is verified
            )
            if not is_unchanged or self.drafts.draft or self.tools.active_slice:
                self.notifications.show_status(
                    f"{title}: dropped, because the labels were changed meanwhile."
                )
            elif self.drafts.begin_draft(case_state, title):
                changed_mask = labels != result.labels
                changed_mask &= ~find_candidate_growth(result, _list_unpainted_candidates(result), labels)
                box = merge_boxes([compute_bounding_box(changed_mask)])
                if not write_labels(box, changed_mask[box], labels[box]):
                    self.drafts.discard()
                    filter_note = "" if self.tools.only_over is None else ", as far as Only over allows"
                    self.notifications.show_status(f"{title}: nothing would change{filter_note}.")

        def on_error(error: CfciError) -> None:
            if self._request_token is token:
                self.tools.preview_status = ""
                self.notifications.show_error(error)

        return on_computed, on_error

    def propagate(self) -> None:
        """Propagate the corrections drawn since the last propagation in 3D, and preview the result."""
        if not (target := self._acquire_edit_target()):
            return
        case_state, item, result = target
        initial_labels = _get_labels_before_drawing(item)
        if np.array_equal(initial_labels, result.labels):
            self.notifications.show_status("Nothing new to propagate: mend a slice or scribble first.")
            return

        def write_labels(box: Box, mask: NDArray, labels: NDArray) -> bool:
            assert item.reviewed.marks is not None
            self.drafts.update_verification(marks=(result.labels + 1) * (item.reviewed.marks > 0))
            return self.drafts.write_labels(box, mask, labels)

        initial_result = replace(
            result.with_provenance(transforms=case_state.transforms),
            labels=initial_labels,
            original_labels=None,
        )
        request = messages.Propagate(
            case_state.case.files, initial_result, result.labels, item.reviewed.to_mask(initial_labels.shape)
        )
        self.worker.submit(
            Job(request, self, *self._create_preview_callbacks(case_state, item, "Propagate", write_labels))
        )

    def go_to_next_review_slice(self) -> None:
        """Move to the unreviewed slice of the active plane that most needs review."""
        case_state, plane = self.workspace.current, self.workspace.display.plane
        if case_state and (item := case_state.session.displayed_item) and item.profiles:
            index = item.profiles[plane].suggest_review_slice(item.reviewed.list_slice_indices(plane))
            if index is None:
                self.notifications.show_status("Every slice with tumour or doubt is checked.")
            else:
                self.viewing.go_to_slice(case_state, plane, index)

    def _preview_operation(self, title: str, compute_labels: Callable[[Result], NDArray]) -> None:
        """Run `compute_labels` on a task thread, and preview its output under the name `title`."""
        if target := self._acquire_edit_target():
            case_state, item, result = target
            self.tasks.run(
                lambda: compute_labels(result),
                *self._create_preview_callbacks(case_state, item, title, self.drafts.paint),
            )

    def replace_label(self) -> None:
        """Preview replacing the label selected for replacement with the current paint label."""
        old_label, new_label = self.tools.label_to_replace, self.tools.label

        def compute_labels(result: Result) -> NDArray:
            supported_label = new_label if not new_label or new_label in result.label_titles else Label.ED
            return np.where(result.labels == old_label.value, np.uint8(supported_label), result.labels)

        self._preview_operation("Replace the label", compute_labels)

    def remove_small_components(self) -> None:
        """Preview removing the connected components below the volume set in the edit tools."""
        min_volume_ml = self.tools.min_component_ml
        self._preview_operation(
            "Remove small islands",
            lambda result: morphology.remove_islands(result.labels, result.grid, min_volume_ml),
        )

    def fill_holes(self) -> None:
        """Preview filling the holes in the labels."""
        self._preview_operation("Fill holes", lambda result: morphology.fill_holes(result.labels))

    def smooth_labels(self) -> None:
        """Preview smoothing the label boundaries."""
        self._preview_operation("Smooth", lambda result: morphology.smooth_labels(result.labels, result.grid))

    def set_threshold(self, region: Region, threshold: float) -> None:
        """Update the draft for a new probability threshold while a slider is dragged.

        Edited or verified voxels, and those around a candidate, do not change. `apply_preview` ends the drag.

        Args:
            region: The nested region whose threshold changes.
            threshold: Probability between 0 and 1.
        """
        case_state = self.workspace.current
        if (
            case_state is None
            or case_state.editing_mask
            or not (case_state.result and case_state.result.probabilities)
        ):
            return
        is_new_drag = self.drafts.draft is None or self.workspace.proposal is not None
        item = self.drafts.begin_draft(case_state)
        if not (item and item.draft and (result := item.result) and result.probabilities):
            return
        box = result.probabilities.box
        if is_new_drag or self._threshold_state is None:
            initial_labels = result.labels[box]
            unverified_mask = ~item.reviewed.to_mask(result.grid.shape)[box]
            if result.candidates:
                unverified_mask &= ~_find_threshold_candidate_mask(result, box)
            self._threshold_state = (
                initial_labels,
                unverified_mask & (initial_labels == apply_thresholds(result, item.reviewed.thresholds)),
            )
        thresholds = tuple(
            threshold if nested_region is region else old_threshold
            for nested_region, old_threshold in zip(
                NESTED_REGIONS, item.draft.reviewed.thresholds, strict=True
            )
        )
        labels = np.where(
            self._threshold_state[1], apply_thresholds(result, thresholds), self._threshold_state[0]
        )
        self.drafts.update_verification(thresholds=thresholds)
        self.drafts.write_labels(box, labels != item.draft.labels[box], labels)

    def apply_preview(self) -> None:
        """Commit the pending preview or threshold change, unless a stroke is in progress."""
        self._threshold_state = None
        if self.tools.active_slice is None:
            self.drafts.commit()
