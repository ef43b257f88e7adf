"""Label drafts. Every label edit is made in a draft, which is committed as one undo step or discarded."""

from dataclasses import replace
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.results import ResultsController
from cfci_app.controllers.viewing import ViewingController
from cfci_app.model.case_state import CaseState
from cfci_app.model.result_item import Draft, History, Patch, ResultItem, ReviewedVoxels
from cfci_app.model.signals import Subscription
from cfci_core.cases.options import as_transforms
from cfci_core.geometry import Box, Volume, compute_bounding_box, merge_boxes
from cfci_core.labels import Label

_MAX_UNDO_STEPS = 200


def _count_labels(labels: NDArray) -> NDArray:
    """Return the voxel count of each `Label` in the 1D array `labels`."""
    return np.bincount(labels, minlength=len(Label))


def _copy_marks(verified: ReviewedVoxels, labels: NDArray, box: Box | EllipsisType = ...) -> NDArray:
    """Copy the drawing marks within `box`, or return zeros with the memory layout of `labels`."""
    return np.zeros_like(labels[box]) if verified.marks is None else np.copy(verified.marks[box])


def _create_patch(item: ResultItem, box: Box) -> Patch:
    """Capture the item's labels and verification state within `box`, for undo or redo."""
    assert item.result is not None
    labels = item.result.labels
    return Patch(
        box, labels[box].copy(), replace(item.reviewed, marks=_copy_marks(item.reviewed, labels, box))
    )


def _find_changed_box(item: ResultItem, search_box: Box) -> Box | None:
    """Return the bounding box within `search_box` where the draft's labels or marks differ, or None."""
    assert item.result is not None and item.draft is not None
    labels, draft = item.result.labels, item.draft
    relative_box = compute_bounding_box(
        (draft.labels[search_box] != labels[search_box])
        | (_copy_marks(draft.reviewed, labels, search_box) != _copy_marks(item.reviewed, labels, search_box))
    )
    return relative_box and tuple(
        slice(outer.start + inner.start, outer.start + inner.stop)
        for outer, inner in zip(search_box, relative_box, strict=True)
    )


class DraftsController(Controller):
    """Controller of the active label draft and of the undo history."""

    def __init__(self, services: Services, results: ResultsController, viewing: ViewingController) -> None:
        super().__init__(services)
        self.results, self.viewing = results, viewing
        self._active: tuple[CaseState, ResultItem] | None = None
        self._dirty_box: Box | None = None
        """Bounding box of all voxels written to the active draft."""
        self._target_subscription = Subscription(
            lambda: self.workspace.get_case_signals("displayed_item", "editing_mask"),
            self._discard_hidden_preview,
        )

    @property
    def draft(self) -> Draft | None:
        """The active draft, or None."""
        return self._active[1].draft if self._active else None

    def _discard_hidden_preview(self) -> None:
        """Discard a preview whose result is no longer the editing target."""
        if self.draft and self.draft.proposal and self.workspace.proposal is None:
            self.discard()

    def begin_draft(self, case_state: CaseState, preview_title: str = "") -> ResultItem | None:
        """Start a draft on the editing target, unless one is already active.

        A pending preview is committed first. If the case has no result, an empty one is created.

        Args:
            case_state: The case to edit.
            preview_title: Name of the operation if the draft is a preview that the user must apply, else "".

        Returns:
            The item that holds the draft, or None if the case is not current, has no scans, or another case
            is loading.
        """
        if case_state is not self.workspace.current or not case_state.case.scans or self.workspace.loading:
            return None
        if self.workspace.proposal:
            self.commit()
        if self._active is None:
            if case_state.edit_target is None or case_state.edit_target.result is None:
                self.results.add_empty_result(case_state)
            item = case_state.edit_target
            assert item is not None and item.result is not None
            labels, self._dirty_box = np.copy(item.result.labels), None
            verified = replace(item.reviewed, marks=_copy_marks(item.reviewed, labels))
            self._active, item.draft = (
                (case_state, item),
                Draft(labels, verified, np.zeros(len(Label), int), preview_title),
            )
            self.viewing.update_settings(
                labels_on=True,
                hidden_labels=self.workspace.display.hidden_labels - {self.workspace.tools.label},
            )
        return self._active[1]

    def paint(self, box: Box, mask: NDArray, label: Label | NDArray, *, mark_verified: bool = False) -> bool:
        """Write `label` to the active draft, subject to the "Only over" filter.

        Every tool paints through this method, so that all of them respect the filter. A single foreground
        label becomes ED on a brain mask, or if the result does not define that label.

        Args:
            box: Voxel slices into the case grid, in RAS axis order.
            mask: Boolean array with the shape of `box` that selects the voxels to write.
            label: One label for all voxels, or a label array with the shape of `mask`.
            mark_verified: Whether the user drew on exactly these voxels, which then count as verified.

        Returns:
            Whether any voxel changed.
        """
        assert self._active is not None and self.draft is not None
        (case_state, item), label_filter = self._active, self.workspace.tools.only_over
        assert item.result is not None
        if label_filter is not None and not case_state.editing_mask:
            mask = mask & (self.draft.labels[box] == label_filter.value)
        if (
            isinstance(label, Label)
            and label
            and (case_state.editing_mask or label not in item.result.label_titles)
        ):
            label = Label.ED
        if mark_verified and (marks := self.draft.reviewed.marks) is not None:
            np.copyto(marks[box], self.draft.labels[box] + 1, where=mask & (marks[box] == 0))
        return self.write_labels(box, mask, label)

    def write_labels(self, box: Box, mask: NDArray, label: Label | NDArray) -> bool:
        """Write `label` to the active draft without the "Only over" filter, for edits not made by a tool.

        Args:
            box: Voxel slices into the case grid, in RAS axis order.
            mask: Boolean array with the shape of `box` that selects the voxels to write.
            label: One label for all voxels, or a label array with the shape of `mask`.

        Returns:
            Whether any voxel changed.
        """
        draft = self.draft
        assert self._active is not None and draft is not None
        target, self._dirty_box = draft.labels[box], merge_boxes([self._dirty_box, box])
        old_values = target[mask]
        new_values = target[mask] = np.broadcast_to(np.asarray(label, np.uint8), mask.shape)[mask]
        self._active[1].draft = replace(
            draft,
            voxel_count_changes=draft.voxel_count_changes
            + _count_labels(new_values)
            - _count_labels(old_values),
            dirty_box=box,
        )
        return bool((old_values != new_values).any())

    def update_verification(self, **changes: Any) -> None:
        """Replace the fields of the draft's verification state that `changes` names."""
        assert self._active is not None and self.draft is not None
        if "marks" in changes:
            self._dirty_box = merge_boxes(
                [self._dirty_box, compute_bounding_box(changes["marks"] != self.draft.reviewed.marks)]
            )
        self._active[1].draft = replace(
            self.draft, reviewed=replace(self.draft.reviewed, **changes), dirty_box=None
        )

    def discard(self) -> None:
        """Discard the active draft, if any."""
        if self._active:
            item, self._active = self._active[1], None
            item.draft = None

    def commit(self) -> None:
        """Apply the active draft, if any, as one undo step. An unchanged draft adds no step."""
        if self._active is None:
            return
        (case_state, item), self._active = self._active, None
        assert item.result is not None and item.draft is not None
        labels, new_state, old_state = item.draft.labels, item.draft.reviewed, item.reviewed
        box = self._dirty_box and _find_changed_box(item, self._dirty_box)
        if box or (new_state.slices, new_state.thresholds) != (old_state.slices, old_state.thresholds):
            patch = _create_patch(item, merge_boxes([box]))
            self._apply_labels(
                case_state,
                item,
                labels,
                new_state,
                History((*item.history.undo[-_MAX_UNDO_STEPS:], patch)),
                patch.box,
            )
        item.draft = None

    def _apply_labels(
        self,
        case_state: CaseState,
        item: ResultItem,
        labels: NDArray,
        verified: ReviewedVoxels,
        history: History,
        box: Box,
    ) -> None:
        """Store new labels, verification state and history in `item`. Labels differ only within `box`."""
        result = item.result
        assert result is not None
        item.reviewed, item.history = verified, history
        if np.array_equal(labels[box], result.labels[box]):
            return
        if item is case_state.mask_item:
            item.result = result.with_corrected_labels(labels)
            # The mask was drawn on the scans in their current alignment, so that alignment is fixed.
            identity_transforms = as_transforms(
                {
                    modality: np.eye(4)
                    for modality in case_state.case.scans
                    if modality is not case_state.case.anchor_modality
                }
            )
            case_state.session.review = case_state.session.copy_review(
                transforms=identity_transforms | case_state.transforms
            )
            case_state.brain_mask = case_state.session.user_brain_mask = Volume(labels > 0, result.grid)
        else:
            self.results.set_result(case_state, item, result.with_corrected_labels(labels))
            self.results.make_primary(case_state, item)

    def _step_history(self, *, backward: bool) -> None:
        """Undo one step if `backward`, else redo one. Does nothing while a draft is active."""
        case_state = self.workspace.current
        item = case_state.edit_target if case_state else None
        if case_state is None or item is None or item.result is None or self._active:
            return
        source_stack, target_stack = (item.history.undo, item.history.redo)[:: 1 if backward else -1]
        if source_stack:
            patch, labels = source_stack[-1], np.copy(item.result.labels)
            marks = _copy_marks(item.reviewed, labels)
            labels[patch.box], marks[patch.box] = patch.labels, patch.reviewed.marks
            history = History(
                *(source_stack[:-1], (*target_stack, _create_patch(item, patch.box)))[
                    :: 1 if backward else -1
                ]
            )
            self._apply_labels(
                case_state, item, labels, replace(patch.reviewed, marks=marks), history, patch.box
            )

    def undo(self) -> None:
        """Discard the pending preview or, if there is none, undo the last edit."""
        if self.workspace.proposal:
            self.discard()
        else:
            self._step_history(backward=True)

    def redo(self) -> None:
        """Reapply the last undone edit."""
        self._step_history(backward=False)
