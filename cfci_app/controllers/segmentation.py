"""Segmentation requests for the current case."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from psygnal import Signal

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.notifications import RecoveryAction
from cfci_app.controllers.preparation import PreparationController
from cfci_app.controllers.results import ResultsController
from cfci_app.controllers.viewing import ViewingController
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.case_state import CaseState
from cfci_app.model.display import Layout, Overlay
from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Subscription
from cfci_core.cases.options import Options
from cfci_core.errors import CfciError, Remedy, SwapRemedy
from cfci_core.geometry import Volume
from cfci_core.io.files import get_file_stamp
from cfci_core.measure.comparison import deduplicate_names
from cfci_core.modality import Modality
from cfci_core.models import registry
from cfci_core.models.description import ModelDescription

MAX_COMPARED_MODELS = 6


class SegmentationController(Controller):
    """Controller that runs models on the current case in the worker process."""

    swap_requested = Signal(SwapRemedy)
    """Emitted when the user agrees to exchange scans that seem to have been mixed up."""

    def __init__(
        self,
        services: Services,
        results: ResultsController,
        viewing: ViewingController,
        preparation: PreparationController,
    ) -> None:
        super().__init__(services)
        self.preparation = preparation
        self.results, self.viewing, self.settings = results, viewing, self.workspace.segmentation
        self.worker.changed.connect(self._on_jobs_changed)
        self.worker.progressed.connect(self._on_progress)
        self._overlay_subscription = Subscription(
            lambda: [
                *self.workspace.get_case_signals("result", "model_description", "displayed_item"),
                self.workspace.display.events.overlay,
            ],
            self._fetch_scff_weights,
        )

    def _on_jobs_changed(self) -> None:
        self.settings.progress = (
            (self.settings.progress or ("Starting", 0)) if self.worker.list_jobs(self) else None
        )

    def _on_progress(self, stage: str, fraction: float) -> None:
        if self.settings.progress:
            self.settings.progress = stage, fraction

    def set_model(self, model: Path) -> None:
        """Select the model file `model` for segmentation."""
        self.settings.model = model

    def set_device(self, device: str) -> None:
        """Select the compute device named `device`, such as "auto" or "cpu"."""
        self.settings.device = device

    def set_options(self, **changes: Any) -> None:
        """Replace the fields that `changes` names in the `Options` that apply to every case."""
        self.settings.options = replace(self.settings.options, **changes)

    def warm_up(self) -> None:
        """Make the worker load the selected model and preprocess the current case, if any."""
        case_state = self.workspace.current
        request = messages.WarmUp(self.settings.model, self.settings.device)
        if case_state:
            request = replace(
                request, source=case_state.case.files, options=self.workspace.build_options(case_state)
            )
        self.worker.submit(Job(request, self, partial(self._on_warmed_up, case_state)))

    def _on_warmed_up(self, case_state: CaseState | None, response: messages.WarmUpResponse) -> None:
        self.settings.device_status = response.device, response.cpu_fallback_reason
        self.preparation.apply_preparation(case_state, response.preprocessing)

    def cancel(self) -> None:
        """Cancel this controller's jobs, and remove the items that were waiting for them."""
        self.worker.cancel(self)
        if case_state := self.workspace.current:
            for item in case_state.session.result_items:
                if item.result is None and not item.error:
                    self.results.remove_result(case_state, item)

    def _submit(
        self,
        request_type: type[messages.CaseRequest],
        case_state: CaseState,
        model: Path,
        on_success: Callable[[Any], object],
        on_error: Callable[[CfciError], object],
    ) -> None:
        """Submit a request of `request_type` for `model` on `case_state`."""
        request = request_type(
            case_state.case.files,
            model,
            self.settings.device,
            self.workspace.build_options(case_state),
            case_state.case.digests,
        )
        self.worker.submit(Job(request, self, on_success, on_error))

    def _get_or_submit_item(
        self,
        case_state: CaseState,
        model: Path,
        retry: Callable[[], None],
        *,
        select: bool,
        make_primary: bool,
    ) -> ResultItem:
        """Return the item that already has this model's result, or add one and submit its job.

        `select` and `make_primary` are passed to `ResultsController.set_result`. `retry` repeats the user's
        command after a recovery action.
        """
        options, model_description, session = (
            self.workspace.build_options(case_state),
            registry.try_read_description(model),
            case_state.session,
        )
        request_key = (get_file_stamp(model), replace(options, post_treatment=None))
        item = next(
            (
                item
                for item in session.result_items
                if _matches_request(item, request_key, model_description, options)
                and not (item.result and session.has_other_post_treatment_flag(item.result))
            ),
            None,
        )
        store_result = partial(self.results.set_result, case_state, select=select, make_primary=make_primary)
        if item is None:
            used_names = [other.name for other in session.result_items if not other.edited]
            item = ResultItem(deduplicate_names([*used_names, registry.read_model_name(model)])[-1])
            session.result_items = (*session.result_items, item)
            on_success, on_error = (
                partial(self._on_segmented, case_state, item, store_result),
                partial(self._on_error, case_state, item, retry),
            )
            self._submit(messages.Segment, case_state, model, on_success, on_error)
        elif item.result and (select or make_primary):
            store_result(item, item.result)
        item.model, item.model_description, item.request = (
            model,
            item.model_description or model_description,
            request_key,
        )
        return item

    def _prepare_current_case(self) -> CaseState | None:
        """Clear earlier errors and return the current case, or None if it cannot be segmented."""
        case_state = self.workspace.current
        if case_state is None or self.workspace.loading:
            return None
        self.notifications.dismiss_error()
        if case_state.editing_mask:
            self.preparation.set_mask_editing(False)
        for item in [item for item in case_state.session.result_items if item.error]:
            self.results.remove_result(case_state, item)
        try:
            case_state.case.require_scans(allow_missing=True)
        except CfciError as error:
            self.notifications.show_error(f"{error} The Case tab lets you choose the scans.")
            return None
        return case_state

    def segment(self) -> None:
        """Segment the current case with the selected model, and display the result.

        The result becomes primary unless the user has edited or accepted another.
        """
        if case_state := self._prepare_current_case():
            self._get_or_submit_item(
                case_state, self.settings.model, self.segment, select=True, make_primary=True
            )

    def compare_models(self, models: Sequence[Path]) -> None:
        """Run several models on the current case, and show their results side by side.

        Neither the primary result nor the selected result changes.

        Args:
            models: Paths of 2 to `MAX_COMPARED_MODELS` distinct model files.
        """
        retry, models = (
            partial(self.compare_models, models),
            sorted(dict.fromkeys(models), key=_get_paper_sort_key),
        )
        if not 2 <= len(models) <= MAX_COMPARED_MODELS:
            self.notifications.show_error(
                f"Pick two to {MAX_COMPARED_MODELS} models to compare, not {len(models)}."
            )
        elif case_state := self._prepare_current_case():
            case_state.session.compared_items = tuple(
                self._get_or_submit_item(case_state, model, retry, select=False, make_primary=False)
                for model in models
            )
            case_state.session.selected_diff_target = case_state.session.compared_items[-1]
            if not self.workspace.display.layout.is_comparison:
                self.viewing.set_layout(Layout.COMPARE_ONE)

    def run_occlusions(self) -> None:
        """Compare the selected model's result with modality and SCFF occlusions.

        Each scan is occluded in turn. If the model has SCFF, one more run fixes its selection weights at 0.5.
        """
        if (case_state := self._prepare_current_case()) is None:
            return
        session, settings, case = case_state.session, self.settings, case_state.case
        baseline_item = self._get_or_submit_item(
            case_state, settings.model, self.run_occlusions, select=False, make_primary=False
        )
        occlusions: dict[str, Modality | None] = {f"without {modality}": modality for modality in case.scans}
        if baseline_item.model_description is None or baseline_item.model_description.has_scff:
            occlusions["SCFF held at one half"] = None
        items, options = [], self.workspace.build_options(case_state)
        for name, occluded_modality in occlusions.items():
            request_key = (baseline_item.request, name, options.post_treatment)
            if (
                item := next(
                    (
                        other
                        for other in session.result_items
                        if other.request == request_key and not other.edited
                    ),
                    None,
                )
            ) is None:
                item = ResultItem(name, request=request_key, occlusion_baseline=baseline_item)
                session.result_items = (*session.result_items, item)
                request = messages.SegmentOccluded(
                    case.files,
                    settings.model,
                    settings.device,
                    options,
                    case.digests,
                    occluded_modality=occluded_modality,
                )
                on_success = partial(
                    self._on_segmented, case_state, item, partial(self.results.set_result, case_state)
                )
                self.worker.submit(
                    Job(
                        request,
                        self,
                        on_success,
                        partial(self._on_error, case_state, item, self.run_occlusions),
                    )
                )
            items.append(item)
        session.compared_items, session.selected_diff_target = (baseline_item, *items), baseline_item
        self.viewing.set_layout(Layout.COMPARE_ONE)
        self.viewing.update_settings(overlay=Overlay.LABELS)

    def _on_segmented(
        self,
        case_state: CaseState,
        item: ResultItem,
        store_result: Callable[..., None],
        response: messages.SegmentResponse,
    ) -> None:
        item.model_description = response.model_description
        if case_state.session.displayed_item is None:
            store_result = partial(store_result, select=True)
        store_result(item, response.result)
        self.preparation.apply_preparation(case_state, response.preprocessing)

    def _retry_with_options(self, case_state: CaseState, retry: Callable[[], None], **options: Any) -> None:
        """Override `options` for this case only, and call `retry`."""
        case_state.options = replace(case_state.options, **options)
        retry()

    def _on_error(
        self, case_state: CaseState, item: ResultItem, retry: Callable[[], None], error: CfciError
    ) -> None:
        """Record `error` in `item`, and show it with an action or a hint for each remedy."""
        item.error = str(error)
        message = str(error.with_context(item.name) if item in case_state.session.compared_items else error)
        actions: list[RecoveryAction] = []
        for remedy in error.remedies:
            if isinstance(remedy, SwapRemedy):
                actions.append(("Swap them", partial(self.swap_requested.emit, remedy)))
            elif remedy is Remedy.INSIST:
                actions.append(
                    ("Segment anyway", partial(self._retry_with_options, case_state, retry, insist=True))
                )
            elif remedy is Remedy.OMIT_SCAN:
                actions.append(
                    (
                        "Segment without it",
                        partial(self._retry_with_options, case_state, retry, allow_missing=True),
                    )
                )
            elif remedy is Remedy.CHOOSE_SCANS:
                message += " The Case tab lets you choose the scans."
            elif remedy is Remedy.PROVIDE_BRAIN_MASK:
                message += " File > Use a brain mask gives one of your own."
        self.notifications.show_error(message, *actions)

    def _fetch_scff_weights(self) -> None:
        """Request the SCFF selection weights of each displayed model while they are the overlay."""
        case_state = self.workspace.current
        if (
            case_state is None
            or self.workspace.display.overlay is not Overlay.SELECTION
            or self.workspace.loading
        ):
            return
        pending_models = {
            job.request.model
            for job in self.worker.list_jobs(self)
            if isinstance(job.request, messages.ComputeSelectionWeights)
        }
        for item in dict.fromkeys(
            filter(None, [case_state.session.displayed_item, *case_state.session.compared_items])
        ):
            has_scff = item.result and item.model_description and item.model_description.has_scff
            if (
                has_scff
                and item.model
                and item.model not in pending_models
                and item.selection_weights is None
            ):
                on_success = partial(self._on_scff_weights, item)
                self._submit(
                    messages.ComputeSelectionWeights,
                    case_state,
                    item.model,
                    on_success,
                    self.notifications.show_error,
                )

    def _on_scff_weights(self, item: ResultItem, weights: dict[str, Volume]) -> None:
        if not self.workspace.display.selection:
            self.viewing.update_settings(selection=next(iter(weights)))
        item.selection_weights = weights


def _get_paper_sort_key(model: Path) -> tuple[object, ...]:
    """Return a key that sorts models in the order of the paper's tables, with unknown models last."""
    model_description = registry.try_read_description(model)
    return (0, *model_description.ablation.sort_key) if model_description else (1,)


def _matches_request(
    item: ResultItem, request_key: object, model_description: ModelDescription | None, options: Options
) -> bool:
    """Return whether running the model with `options` would reproduce the result of `item`."""
    if item.error or item.edited:
        return False
    if item.request or not (model_description and item.result and item.result.probabilities):
        return item.request == request_key
    provenance = item.result.origin  # Restored from a saved session, so there is no request to compare.
    effective_options = replace(
        options, post_treatment=bool(provenance.settings and provenance.settings.post_treatment)
    )
    expected = (
        model_description.info.sha256,
        model_description.calibration,
        effective_options.resolve_defaults(model_description.protocol),
    )
    return (provenance.model.sha256, provenance.calibration, provenance.settings) == expected
