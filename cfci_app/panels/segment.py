"""The model selector, the Segment button, and the model's scope."""

from pathlib import Path

from PySide6.QtWidgets import QProgressBar, QSizePolicy, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.signals import Subscription
from cfci_app.model.workspace import SegmentationState
from cfci_app.widgets import (
    ValueComboBox,
    create_button,
    create_checkbox,
    create_label,
    create_row,
    stack_vertically,
)
from cfci_core.modality import has_sufficient_modalities
from cfci_core.models import registry


def list_known_models(segmentation: SegmentationState) -> list[tuple[str, Path]]:
    """Return (name, path) of the bundled, user-opened and selected models, without duplicates."""
    paths = dict.fromkeys(
        [*registry.list_bundled_models().values(), *segmentation.user_models, segmentation.model]
    )
    return [(registry.read_model_name(path), path) for path in paths]


class SegmentPanel(QWidget):
    """Controls that select a model, start or cancel segmentation, and show its progress."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.workspace, self.segmentation = controllers.workspace, controllers.workspace.segmentation
        self.model_selector = ValueComboBox(controllers.segmentation.set_model)
        self.model_selector.setAccessibleName("Model")
        self.model_selector.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.segment_button = create_button("Segment", controllers.segmentation.segment, "primary")
        self.progress_bar = QProgressBar(maximum=100)
        self.cancel_button = create_button("Cancel", controllers.segmentation.cancel)
        self.scope_label = create_label("", "quiet", wrap=True)
        self.post_treatment_checkbox = create_checkbox(
            "Post-treatment scan", controllers.post_treatment.set_flag
        )
        self.post_treatment_checkbox.setToolTip(
            "Favours a resection cavity over necrosis, and withholds expected Dice and intervals"
        )
        self._start_row, self._progress_row = (
            create_row(create_label("Model"), self.model_selector, self.segment_button),
            create_row(self.progress_bar, self.cancel_button),
        )
        self._progress_row.setMinimumHeight(self._start_row.sizeHint().height())
        stack_vertically(
            self, self._start_row, self._progress_row, self.scope_label, self.post_treatment_checkbox
        )
        self._model_subscription = Subscription(
            lambda: self.segmentation.get_signals("model", "user_models"), self._update_model_selector
        )
        self._state_subscription = Subscription(
            lambda: [self.segmentation.events.progress, *self.workspace.get_case_signals("review")],
            self.refresh,
        )
        self._update_model_selector()
        self.refresh()

    def _update_model_selector(self) -> None:
        self.model_selector.set_options(list_known_models(self.segmentation))
        self.model_selector.select_value(self.segmentation.model)
        model_description = registry.try_read_description(self.segmentation.model)
        scope = (
            f"Made for {model_description.info.scope}."
            if model_description
            else "A checkpoint with no card, not calibrated."
        )
        self.scope_label.setText(f"{scope} For research only.")

    def refresh(self) -> None:
        """Update the progress bar, the Segment button and the post-treatment checkbox."""
        case_state, progress = self.workspace.current, self.segmentation.progress
        if progress:
            self.progress_bar.setFormat(progress[0])
            self.progress_bar.setValue(round(100 * progress[1]))
        self._start_row.setVisible(not progress)
        self._progress_row.setVisible(bool(progress))
        missing_modalities = (
            case_state.case.missing_modalities
            if case_state and has_sufficient_modalities(case_state.case.scans)
            else ()
        )
        self.segment_button.setText(
            f"Segment without {', '.join(missing_modalities)}" if missing_modalities else "Segment"
        )
        self.segment_button.setEnabled(case_state is not None)
        self.post_treatment_checkbox.setChecked(bool(case_state and case_state.session.is_post_treatment))
