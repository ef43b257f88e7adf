"""Commands that load files and directories selected by the user."""

from pathlib import Path

from PySide6.QtWidgets import QWidget

from cfci_app import dialogs
from cfci_app.controllers.application import Controllers
from cfci_app.views.series_dialog import SeriesDialog
from cfci_app.views.visits_dialog import VisitsDialog
from cfci_core.errors import CfciError, Remedy
from cfci_core.io.images import ImageFile
from cfci_core.labels import Convention
from cfci_core.models import registry

_MODEL_SUFFIXES = (registry.MODEL_SUFFIX, *registry.CHECKPOINT_SUFFIXES)


class LoadCommands:
    """Handlers of the commands that load input. `parent` owns their dialogs."""

    def __init__(self, controllers: Controllers, parent: QWidget) -> None:
        self.controllers, self.workspace, self.parent = controllers, controllers.workspace, parent

    def _get_initial_directory(self) -> Path | None:
        """Return the parent directory of the most recently opened path, if any."""
        return self.workspace.recent[0].parent if self.workspace.recent else None

    def open_dropped_path(self, path: Path) -> None:
        """Open `path` as a model if it has a model suffix, and otherwise as one or more cases."""
        if path.suffix.lower() in _MODEL_SUFFIXES:
            self.controllers.open_model(path)
        else:
            self.controllers.cohort.open_path(path)

    def open_directory(self) -> None:
        """Prompt for a case directory or a directory of cases, and open it."""
        if path := dialogs.ask_directory(
            self.parent, "A case, or a folder of cases", self._get_initial_directory()
        ):
            self.controllers.cohort.open_path(path)

    def open_archive(self) -> None:
        """Prompt for a zip archive of cases, and open it."""
        if path := dialogs.ask_open_path(
            self.parent, "A zip archive of cases", "Archives (*.zip)", self._get_initial_directory()
        ):
            self.controllers.cohort.open_path(path)

    def show_series_dialog(self) -> None:
        """Open the series selection dialog, if the selected case has any series."""
        if (selected_row := self.workspace.cohort.selected_row) and selected_row.source.sources:
            SeriesDialog(self.controllers, selected_row.source, self.parent).open()

    def show_visits_dialog(self) -> None:
        """Open the dialog that selects and orders the current subject's visits."""
        if self.workspace.visits:
            VisitsDialog(self.controllers, self.parent).open()

    def show_follow_up(self) -> None:
        """Show the follow-up, first asking for the order of the visits if it is unknown."""
        visits = self.controllers.visits
        if visits.is_order_known:
            visits.show_follow_up()
        else:
            VisitsDialog(self.controllers, self.parent, lambda _: visits.show_follow_up()).open()

    def load_batch_results(self) -> None:
        """Prompt for an output directory of `cfci segment`, and load its results."""
        if path := dialogs.ask_directory(
            self.parent, "The output folder of cfci segment", self._get_initial_directory()
        ):
            self.controllers.cohort.load_batch(path)

    def open_model(self) -> None:
        """Prompt for a model file or a checkpoint of the paper's authors, and open it."""
        name_filter = f"Models ({' '.join(f'*{suffix}' for suffix in _MODEL_SUFFIXES)})"
        if path := dialogs.ask_open_path(self.parent, "A model, or the authors' checkpoint", name_filter):
            self.controllers.open_model(path)

    def open_label_file(self) -> None:
        """Prompt for a label file, and import it as a result of the current case."""
        if path := dialogs.ask_open_path(
            self.parent, "A label file", dialogs.LABEL_FILE_FILTER, self._get_initial_directory()
        ):
            self.import_labels(path)

    def import_labels(self, path: Path, convention: Convention | None = None) -> None:
        """Import a label file as a result of the current case.

        Args:
            path: The label file.
            convention: Meaning of its label values. If None, the user is prompted when it cannot be inferred.
        """
        case_state = self.workspace.current
        assert case_state is not None

        def on_error(error: CfciError) -> None:
            if convention or Remedy.SPECIFY_CONVENTION not in error.remedies:
                self.controllers.notifications.show_error(error)
            elif case_state is self.workspace.current and (
                selected_convention := dialogs.ask_convention(self.parent, f"{error}\nIts values are:")
            ):
                self.import_labels(path, selected_convention)

        self.controllers.results.import_labels(case_state, path, convention, on_error)

    def load_brain_mask(self) -> None:
        """Prompt for a brain mask file, and use it for the current case."""
        case_state = self.workspace.current
        if case_state and (
            path := dialogs.ask_open_path(
                self.parent, "A brain mask", dialogs.IMAGE_FILTER, self._get_initial_directory()
            )
        ):
            self.controllers.preparation.load_brain_mask(case_state, path)

    def add_image(self) -> None:
        """Prompt for an additional image, such as ADC, perfusion or PET, and add it to the current case."""
        case_state = self.workspace.current
        if case_state and (
            path := dialogs.ask_open_path(
                self.parent, "A further image", dialogs.IMAGE_FILTER, case_state.case.files.directory
            )
        ):
            self.controllers.images.add_image(case_state, ImageFile(path))

    def load_atlas(self) -> None:
        """Prompt for a label image in MNI space, and use it as the custom atlas."""
        if path := dialogs.ask_open_path(self.parent, "A label image in MNI space", dialogs.IMAGE_FILTER):
            self.controllers.measurement.load_user_atlas(path)
