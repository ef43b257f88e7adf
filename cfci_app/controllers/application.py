"""Construction and wiring of one window's controllers around its workspace."""

from pathlib import Path

from cfci_app.controllers.autosave import AutosaveController
from cfci_app.controllers.base import Services
from cfci_app.controllers.candidates import CandidatesController
from cfci_app.controllers.case_table import CaseTableController
from cfci_app.controllers.cases import CasesController
from cfci_app.controllers.cohort import CohortController
from cfci_app.controllers.comparison import ComparisonController
from cfci_app.controllers.drafts import DraftsController
from cfci_app.controllers.edit_preview import EditPreviewController
from cfci_app.controllers.editing import EditingController
from cfci_app.controllers.export import ExportController
from cfci_app.controllers.figure import FigureController
from cfci_app.controllers.fine_tuning import FineTuningController
from cfci_app.controllers.follow_up import FollowUpController
from cfci_app.controllers.images import ImagesController
from cfci_app.controllers.measurement import MeasurementController
from cfci_app.controllers.notifications import Notifications
from cfci_app.controllers.post_treatment import PostTreatmentController
from cfci_app.controllers.preparation import PreparationController
from cfci_app.controllers.queue import QueueController
from cfci_app.controllers.reports import ReportsController
from cfci_app.controllers.results import ResultsController
from cfci_app.controllers.segmentation import SegmentationController
from cfci_app.controllers.series import SeriesController
from cfci_app.controllers.surfaces import SurfacesController
from cfci_app.controllers.viewing import ViewingController
from cfci_app.controllers.visits import VisitsController
from cfci_app.jobs.client import WorkerClient
from cfci_app.jobs.tasks import TaskRunner
from cfci_app.model.workspace import Workspace
from cfci_app.storage import paths
from cfci_app.storage.preferences import Preferences


class Controllers:
    """The controllers of one window. Views and panels read `workspace` and call the controllers.

    Args:
        use_persistence: Whether to read and write the user's preferences and saved sessions. False in
            scripted runs.
    """

    def __init__(self, *, use_persistence: bool = True) -> None:
        self.use_persistence, self.preferences = (
            use_persistence,
            Preferences.load() if use_persistence else Preferences(),
        )
        self.workspace, self.tasks, self.worker = Workspace(), TaskRunner(), WorkerClient()
        self.notifications = Notifications(self.workspace)
        self.tasks.failed.connect(self.notifications.show_error)
        work_root = paths.get_work_directory() if use_persistence else None
        services = Services(self.workspace, self.tasks, self.worker, self.notifications, work_root)

        self.viewing = ViewingController(services)
        self.results = ResultsController(services, self.viewing)
        self.drafts = DraftsController(services, self.results, self.viewing)
        self.editing = EditingController(services, self.drafts)
        self.edit_preview = EditPreviewController(services, self.drafts, self.viewing)
        self.candidates = CandidatesController(services, self.drafts)
        self.preparation = PreparationController(services, self.editing, self.viewing)
        self.measurement = MeasurementController(services, self.results)
        self.images = ImagesController(services, self.results, self.viewing)
        self.autosave = AutosaveController(services)
        self.segmentation = SegmentationController(services, self.results, self.viewing, self.preparation)
        self.post_treatment = PostTreatmentController(services, self.segmentation)
        self.cases = CasesController(
            services, self.viewing, self.results, self.editing, self.autosave, self.segmentation
        )
        self.cohort = CohortController(services, self.cases, self.segmentation)
        self.queue = QueueController(services, self.results, self.cohort)
        self.case_table = CaseTableController(services)
        self.follow_up = FollowUpController(services, self.viewing, self.autosave, self.queue)
        self.visits = VisitsController(services, self.cohort, self.follow_up)
        self.reports = ReportsController(services, self.preparation)
        self.figure = FigureController(services)
        self.comparison = ComparisonController(services, self.results)
        self.series = SeriesController(services, self.viewing)
        self.surfaces = SurfacesController(services)
        self.export = ExportController(services, self.autosave)
        self.fine_tuning = FineTuningController(services, self.autosave, self.add_model)

        self.viewing.update_settings(
            **self.preferences.model_dump(include={"layout", "neurological", "colour_blind"})
        )
        self._sync_preferences()
        self.workspace.cohort.events.root.connect(self._add_recent_directory)

    @property
    def is_busy(self) -> bool:
        """Whether a task, a worker job or an autosave is pending."""
        return self.tasks.is_busy or bool(self.worker.list_jobs()) or self.autosave.is_pending

    def _sync_preferences(self) -> None:
        """Copy the recent directories and the existing model files from the preferences to the workspace."""
        self.workspace.recent = tuple(map(Path, self.preferences.recent))
        self.workspace.segmentation.user_models = tuple(
            filter(Path.is_file, map(Path, self.preferences.models))
        )

    def _add_recent_directory(self, path: Path) -> None:
        if self.use_persistence:
            self.preferences.add_recent_item("recent", str(path), 10)
            self._sync_preferences()

    def add_model(self, path: Path) -> None:
        """Add the model file at `path` to the list of user models."""
        self.preferences.add_recent_item("models", str(path))
        self._sync_preferences()

    def open_model(self, path: Path) -> None:
        """Add the model file at `path` to the list of user models, and select it for segmentation."""
        self.add_model(path)
        self.segmentation.set_model(path)

    def close(self, window_geometry: str) -> None:
        """Save the preferences, then stop fine-tuning, the worker process and the task threads.

        Args:
            window_geometry: Serialised window geometry, restored at the next start.
        """
        display, preferences = self.workspace.display, self.preferences
        preferences.geometry = window_geometry
        preferences.neurological, preferences.colour_blind = display.neurological, display.colour_blind
        if display.layout.is_persistent:
            preferences.layout = display.layout
        if self.use_persistence:
            preferences.save()
        self.fine_tuning.cancel()
        self.worker.close()
        self.tasks.close()
