"""Acceptance of the displayed result's candidates."""

import numpy as np

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.drafts import DraftsController
from cfci_core.cases.candidates import Candidate


class CandidatesController(Controller):
    """Controller that turns a candidate into labels, as one undo step."""

    def __init__(self, services: Services, drafts: DraftsController) -> None:
        super().__init__(services)
        self.drafts = drafts

    def accept(self, candidate: Candidate) -> None:
        """Label the unlabelled voxels of `candidate`, unless it is not pending or the user is drawing."""
        case_state = self.workspace.current
        if not (case_state and case_state.result and candidate in case_state.result.candidates):
            return
        if case_state.editing_mask or self.workspace.tools.active_slice:
            return
        item = self.drafts.begin_draft(case_state)
        if not (item and item.result and item.draft and item.draft.reviewed.marks is not None):
            return
        box, marks = candidate.box, np.copy(item.draft.reviewed.marks)
        labels = item.result.accept_candidate(candidate).labels[box]
        is_added = labels != item.result.labels[box]
        marks[box][is_added] = labels[is_added] + 1  # reviewed, and not a correction to propagate
        self.drafts.update_verification(marks=marks)
        self.drafts.write_labels(box, is_added, labels)
        self.drafts.commit()
