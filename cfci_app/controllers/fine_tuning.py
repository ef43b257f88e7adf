"""Fine-tuning on the accepted cases, in a separate process so that segmentation stays available."""

__lazy_modules__ = ["cfci_core.measure.before_after"]

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from cfci_app.controllers.autosave import AutosaveController
from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.primary_results import create_primary_result_loader
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job, WorkerClient
from cfci_app.storage import paths
from cfci_core.cases.case_files import CaseFiles
from cfci_core.errors import CfciError
from cfci_core.export.images import write_brain_mask
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.io.files import sanitize_file_name
from cfci_core.labels import Convention
from cfci_core.measure.before_after import BeforeAfterScores
from cfci_core.models import registry

MIN_ACCEPTED_CASES = 2


def _choose_run_directory(base_model: Path) -> Path:
    """Return the first unused directory `<name>-tuned-<n>` for a model derived from `base_model`."""
    stem = sanitize_file_name(registry.read_model_name(base_model)).partition("-tuned-")[0]
    candidates = (paths.get_models_directory() / f"{stem}-tuned-{run_number}" for run_number in count(1))
    return next(directory for directory in candidates if not directory.exists())


class FineTuningController(Controller):
    """Controller of the fine-tuning run.

    Args:
        services: Dependencies that all controllers share.
        autosave: Provides the sessions not yet written.
        add_model: Called with the path of the model file that a successful run produces.
    """

    def __init__(
        self, services: Services, autosave: AutosaveController, add_model: Callable[[Path], object]
    ) -> None:
        super().__init__(services)
        self.autosave, self.add_model, self.state = autosave, add_model, self.workspace.fine_tuning
        self.training_worker = WorkerClient()
        self.training_worker.progressed.connect(self._on_progress)
        self._active_request: messages.FineTune | None = None

    def _on_progress(self, stage: str, fraction: float) -> None:
        if self._active_request:
            self.state.progress = stage, fraction

    def start(self, minutes: float) -> None:
        """Start fine-tuning the selected model on the accepted cases, for `minutes` minutes.

        Does nothing if a run is active or fewer than `MIN_ACCEPTED_CASES` cases are accepted.
        """
        settings, sources = (
            self.workspace.segmentation,
            tuple(row.source for row in self.workspace.cohort.accepted_rows),
        )
        if self._active_request or len(sources) < MIN_ACCEPTED_CASES:
            return
        temporary_directory = Path(tempfile.mkdtemp(prefix="cfci-"))
        request = self._active_request = messages.FineTune(
            sources,
            temporary_directory / "references",
            settings.model,
            settings.device,
            minutes,
            _choose_run_directory(settings.model),
            temporary_directory / "cache",
        )
        self.state.progress, self.state.outcome, self.state.scores = ("Collecting the labels", 0), "", None
        load_primary, reference_directory = (
            create_primary_result_loader(self.workspace, self.autosave),
            ResultsDirectory(request.reference_directory),
        )

        def write_reference(source: CaseFiles) -> None:
            primary = load_primary(source)
            if primary.result is None or not primary.review.accepted:
                raise CfciError(f"Case {source.name} no longer has an accepted primary result.")
            if self._active_request is request:
                reference_directory.write(
                    primary.with_user_alignment(primary.result), Convention.BRATS2020, accepted=True
                )
                if primary.user_brain_mask:
                    write_brain_mask(
                        primary.result, primary.user_brain_mask, request.reference_directory / source.name
                    )

        async def export_and_submit() -> None:
            try:
                for source in sources:
                    await self.tasks.run_async(partial(write_reference, source), in_order=True)
                    if self._active_request is not request:
                        return
            except CfciError as error:
                self._on_error(request, error)
            else:
                self.training_worker.submit(
                    Job(request, self, partial(self._on_finished, request), partial(self._on_error, request))
                )

        self.tasks.start(export_and_submit())

    def _on_finished(self, request: messages.FineTune, scores: BeforeAfterScores) -> None:
        self.state.scores = scores
        self._end_run(
            f"{request.output_directory.name} is now in the list of models. "
            f"Its files are in {request.output_directory}.",
            keep_output=True,
        )
        self.add_model(request.output_directory / registry.RUN_MODEL_FILE_NAME)
        self.notifications.show_status(
            f"Fine-tuning is done: {request.output_directory.name} is in the list of models."
        )

    def _on_error(self, request: messages.FineTune, error: CfciError) -> None:
        if self._active_request is request:
            self._end_run(f"It failed: {error}")
            self.notifications.show_error(f"Fine-tuning failed: {error}")

    def cancel(self) -> None:
        """Cancel the active run, if any, and delete its files."""
        if self._active_request:
            self._end_run("Cancelled. No model was added.")

    def _end_run(self, message: str, *, keep_output: bool = False) -> None:
        """Stop the training worker, and delete temporary files and, unless `keep_output`, the output."""
        request, self._active_request = self._active_request, None
        assert request is not None
        self.training_worker.close()
        self.state.progress, self.state.outcome = None, message
        for directory in (
            [request.reference_directory.parent]
            if keep_output
            else [request.reference_directory.parent, request.output_directory]
        ):
            self.tasks.run(partial(shutil.rmtree, directory, ignore_errors=True), in_order=True)
