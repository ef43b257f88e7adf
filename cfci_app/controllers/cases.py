"""Loading of one case together with its saved session."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cfci_app.controllers.autosave import AutosaveController
from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.editing import EditingController
from cfci_app.controllers.persistence import RestoredCase, restore_case
from cfci_app.controllers.results import ResultsController
from cfci_app.controllers.segmentation import SegmentationController
from cfci_app.controllers.viewing import ViewingController
from cfci_app.model.case_state import CaseState
from cfci_app.model.cohort import BatchResults
from cfci_app.model.layers import build_layers
from cfci_app.model.result_item import ResultItem
from cfci_app.storage.case_index import read_index_record
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.export.record import Status
from cfci_core.geometry import Volume, resample


def load_case_state(
    source: CaseFiles, work_root: Path | None, batch: BatchResults | None
) -> tuple[CaseState, RestoredCase, bool]:
    """Load a case with its saved session, display layers and reference labels.

    An unreadable reference is stored in the state's `reference_error` instead of being raised.

    Args:
        source: Input files of the case.
        work_root: Root directory of saved sessions, or None to ignore them.
        batch: Output of `cfci segment` whose result is merged into the session, if any.

    Returns:
        The case state, the restored session with its store, and whether the user edited or accepted a result
        on scans that have since changed.
    """
    listing, restored = read_index_record(work_root, source), restore_case(source, work_root, batch)
    case, case_state = restored.case, CaseState(restored.case, restored.session)
    if case.scans:
        case_state.transforms = (
            case_state.result.origin.transforms if case_state.result else {}
        ) | case_state.session.review.transforms
        case_state.layers, _ = (
            build_layers(case.apply_transforms(case_state.transforms)),
            case.anchor.tissue_box,
        )  # Accessing tissue_box fills its cache on this thread.
        if mask := case_state.session.user_brain_mask:
            case_state.brain_mask = Volume(resample(mask, case.grid), case.grid)
        if source.label_path:
            try:
                reference = read_reference(source, case)
                result = Result.from_labels(case, reference.labels, source.label_path.name, reference.regions)
                case_state.reference = ResultItem("reference", result)
            except CfciError as error:
                case_state.reference_error = error.with_traceback(None)
    was_reviewed = listing is not None and listing.status in (Status.EDITED, Status.ACCEPTED)
    has_stale_session = (
        was_reviewed
        and listing is not None
        and listing.stamp != source.compute_stamp()
        and not case_state.session.is_reviewed
    )
    return case_state, restored, has_stale_session


class CasesController(Controller):
    """Controller that loads a case and makes it the current one."""

    def __init__(
        self,
        services: Services,
        viewing: ViewingController,
        results: ResultsController,
        editing: EditingController,
        autosave: AutosaveController,
        segmentation: SegmentationController,
    ) -> None:
        super().__init__(services)
        self.viewing, self.results, self.editing = viewing, results, editing
        self.autosave, self.segmentation = autosave, segmentation
        self._request_token: object = None

    def _leave_current_case(self) -> None:
        """Finish editing, cancel segmentation and save the session of the current case."""
        self.editing.finish_editing()
        self.segmentation.cancel()
        self.autosave.save()

    def begin_loading(self, source: CaseFiles) -> None:
        """Mark `source` as loading. The current case is read-only until loading finishes."""
        self.notifications.dismiss_error()
        self._leave_current_case()
        self._request_token, self.workspace.loading = object(), source

    def open_case(
        self,
        source: CaseFiles,
        batch: BatchResults | None,
        on_opened: Callable[[CaseState], object] | None = None,
    ) -> None:
        """Load a case on the file thread and make it the current one.

        Args:
            source: Input files of the case.
            batch: Output of `cfci segment` whose result is merged into the session, if any.
            on_opened: Called once the case is displayed, unless another case was requested in the meantime.
        """
        workspace = self.workspace
        self.begin_loading(source)
        token = self._request_token

        def load() -> tuple[CaseState, RestoredCase, bool] | None:
            return load_case_state(source, self.work_root, batch) if self._request_token is token else None

        def on_loaded(loaded_case: tuple[CaseState, RestoredCase, bool] | None) -> None:
            if loaded_case and self._request_token is token:
                self._show_case(*loaded_case)
                if on_opened:
                    on_opened(loaded_case[0])

        def on_error(error: CfciError) -> None:
            if self._request_token is token:
                workspace.loading = None
                self.notifications.show_error(error)

        self.tasks.run(load, on_loaded, on_error, in_order=True)

    def _show_case(self, case_state: CaseState, restored: RestoredCase, has_stale_session: bool) -> None:
        """Make `case_state` current, start measuring its results and report loading problems."""
        self._leave_current_case()
        self.autosave.track_case(case_state, restored.store)
        self.viewing.reset_view(case_state)
        self.workspace.loading, self.workspace.current = None, case_state
        for item in filter(None, [*case_state.session.finished_items, case_state.reference]):
            self.results.measure(case_state, item, go_to_tumour=item is case_state.session.displayed_item)
        self.segmentation.warm_up()
        error_messages = list(restored.store.read_errors) if restored.store else []
        if has_stale_session:
            error_messages.append(
                f"Your work on {case_state.case.name} was done on other scans than these. "
                f"It is kept, and comes back with those scans."
            )
        cohort = self.workspace.cohort
        if len(cohort.rows) == 1:  # With several cases, the case table reports skipped paths.
            error_messages += cohort.skip_messages[:3]
        try:
            case_state.case.require_scans(allow_missing=True)
        except CfciError as error:
            error_messages.append(f"{error} The Case tab lets you choose the scans.")
        if error_messages:
            self.notifications.show_error("\n".join(error_messages))

    def transfer_labels(self, item: ResultItem, case_state: CaseState) -> None:
        """Resample labels made on other scans of a case, and add them as its edited primary result.

        Args:
            item: Result that was made on the previously selected scans.
            case_state: The case with its new scans. No result is added unless it is still the current case.
        """
        assert item.result is not None
        source_result = item.result
        self.notifications.dismiss_error()
        if case_state is self.workspace.current:
            resampled_labels = resample(
                Volume(source_result.labels, source_result.grid), case_state.case.grid, nearest=True
            )
            result = Result.from_labels(
                case_state.case, resampled_labels, f"{item.name}, from other scans", source_result.regions
            )
            self.results.add_result(
                case_state,
                result.origin.model.name,
                replace(result, was_edited_before_loading=True),
                make_primary=True,
            )
