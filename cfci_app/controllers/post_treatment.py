"""The post-treatment flag of a case, and the renewal of the results whose labels depend on it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.segmentation import SegmentationController
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.case_session import CaseSession
from cfci_app.model.case_state import CaseState
from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Subscription
from cfci_core.cases.options import ProtocolName
from cfci_core.cases.provenance import ModelInfo
from cfci_core.export.record import Status
from cfci_core.models import registry


def _is_replaceable(session: CaseSession, item: ResultItem) -> bool:
    """Return whether `item` was made under the other flag, and holds none of the user's work."""
    if item.result is None or not session.has_other_post_treatment_flag(item.result):
        return False
    provenance = item.result.origin
    return session.get_item_status(item) is Status.AUTOMATIC and not any(
        (item.draft, item.history.undo, item.history.redo, provenance.rulers, provenance.own_diameters)
    )


class PostTreatmentController(Controller):
    """Controller that sets the flag, and segments again where the model has a cavity output.

    A result that cannot be replaced keeps the flag that it was made with, and is displayed with a warning.
    """

    def __init__(self, services: Services, segmentation: SegmentationController) -> None:
        super().__init__(services)
        self.segmentation, self.results = segmentation, segmentation.results
        self._unchecked_items: set[ResultItem] = set()
        """The items that existed when the flag last changed, until each has a result."""
        self._result_subscription = Subscription(
            lambda: self.workspace.get_case_signals("result"), self._renew_results
        )

    def set_flag(self, is_post_treatment: bool) -> None:
        """Set the current case's post-treatment flag to `is_post_treatment`, and update its results."""
        case_state = self.workspace.current
        if case_state is None or is_post_treatment == case_state.session.is_post_treatment:
            return
        session = case_state.session
        session.review = session.copy_review(post_treatment=is_post_treatment)
        for item in session.result_items:
            if item.result:
                self.results.set_result(case_state, item, item.result)
        self._unchecked_items = set(session.result_items)
        self._renew_results()

    def _renew_results(self) -> None:
        """Submit a job for each of `_unchecked_items` that has a replaceable result."""
        if case_state := self.workspace.current:
            finished_items = [
                item for item in case_state.session.finished_items if item in self._unchecked_items
            ]
            self._unchecked_items &= set(case_state.session.result_items) - set(finished_items)
            for item in finished_items:
                if _is_replaceable(case_state.session, item):
                    self._submit(case_state, item)

    def _find_model(self, item: ResultItem, model_info: ModelInfo) -> Path | None:
        """Return the file of the model that `model_info` identifies, if the window knows one."""
        settings = self.workspace.segmentation
        paths = [item.model, settings.model, *settings.user_models, *registry.list_bundled_models().values()]
        return next(
            (
                path
                for path in filter(None, paths)
                if (description := registry.try_read_description(path)) and description.info == model_info
            ),
            None,
        )

    def _submit(self, case_state: CaseState, item: ResultItem) -> None:
        """Request the result of `item` again, with its own model and settings and the session's flag."""
        assert item.result is not None and item.result.origin.settings is not None
        settings, case = item.result.origin.settings, case_state.case
        if (model := self._find_model(item, item.result.origin.model)) is None:
            return
        options = replace(
            self.workspace.build_options(case_state),
            protocol=ProtocolName.PAPER if settings.protocol.cover == "volume" else ProtocolName.DEFAULT,
            flips=settings.protocol.flips,
            allow_missing=settings.allow_missing,
            insist=settings.insist,
        )
        request = messages.SegmentAndLocate(
            case.files, model, self.workspace.segmentation.device, options, case.digests
        )
        # `segmentation` owns the job, so that its progress bar and its Cancel button apply.
        self.worker.submit(
            Job(
                request,
                self.segmentation,
                partial(self._on_segmented, case_state, item),
                self.notifications.show_error,
            )
        )

    def _on_segmented(
        self, case_state: CaseState, item: ResultItem, response: messages.SegmentResponse
    ) -> None:
        """Replace the item's result, unless the user has worked on it or changed the flag back meanwhile."""
        session = case_state.session
        if _is_replaceable(session, item) and not session.has_other_post_treatment_flag(response.result):
            self.results.set_result(case_state, item, response.result)
            self.notifications.show_status(f"{item.title} was segmented again.")
