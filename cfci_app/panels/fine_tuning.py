"""The dialog for fine-tuning on the accepted cases. Training continues after it is closed."""

from PySide6.QtWidgets import QDialog, QDoubleSpinBox, QProgressBar, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.controllers.fine_tuning import MIN_ACCEPTED_CASES
from cfci_app.model.signals import Subscription
from cfci_app.widgets import TextTable, create_button, create_label, create_row, stack_vertically
from cfci_core.models import registry


class FineTuningDialog(QDialog):
    """Controls, progress and validation scores of a fine-tuning run."""

    def __init__(self, controllers: Controllers, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Fine-tune on accepted cases")
        self.workspace, self.state = controllers.workspace, controllers.workspace.fine_tuning
        self.description_label = create_label("", wrap=True)
        self.minutes_spin_box = QDoubleSpinBox(minimum=0.1, maximum=1440, decimals=1, suffix=" min")
        self.minutes_spin_box.setValue(10)
        self.start_button = create_button(
            "Start", lambda: controllers.fine_tuning.start(self.minutes_spin_box.value()), "primary"
        )
        self.progress_bar, self.cancel_button = (
            QProgressBar(maximum=100),
            create_button("Cancel", controllers.fine_tuning.cancel),
        )
        self._start_row = create_row(create_label("Train for"), self.minutes_spin_box, self.start_button)
        self._progress_row = create_row(self.progress_bar, self.cancel_button)
        self.outcome_label, self.score_table, self.caption_label = (
            create_label("", wrap=True),
            TextTable(10),
            create_label("", "quiet", wrap=True),
        )
        stack_vertically(
            self,
            self.description_label,
            self._start_row,
            self._progress_row,
            self.outcome_label,
            self.score_table,
            self.caption_label,
        )
        self.resize(720, 380)
        cohort = self.workspace.cohort
        self._subscription = Subscription(
            lambda: [
                *self.state.get_signals("progress", "outcome", "scores"),
                self.workspace.segmentation.events.model,
                cohort.events.rows,
                cohort.row_changed,
            ],
            self.refresh,
        )
        self.refresh()

    def refresh(self) -> None:
        """Update the widgets from the fine-tuning state and the number of accepted cases."""
        state, accepted_count = self.state, len(self.workspace.cohort.accepted_rows)
        if state.progress:
            self.progress_bar.setFormat(state.progress[0])
            self.progress_bar.setValue(round(100 * state.progress[1]))
        elif accepted_count < MIN_ACCEPTED_CASES:
            self.description_label.setText(
                f"Accept the results of {MIN_ACCEPTED_CASES} or more patients first (Ctrl+K)."
            )
        else:
            self.description_label.setText(
                f"A copy of {registry.read_model_name(self.workspace.segmentation.model)} learns from the "
                f"{accepted_count} accepted cases. "
                f"About a quarter of the patients are held out, and scored before and after. "
                f"No model is replaced, and you can go on working meanwhile."
            )
        self._start_row.setVisible(not state.progress)
        self._progress_row.setVisible(bool(state.progress))
        self.start_button.setEnabled(accepted_count >= MIN_ACCEPTED_CASES)
        self.outcome_label.setText(state.outcome)
        self.score_table.set_contents(*(state.scores.format_table() if state.scores else ((), ())))
        self.caption_label.setText(
            f"Held-out patients, against your accepted labels. {state.scores.caption}" if state.scores else ""
        )


def show_fine_tuning_dialog(controllers: Controllers, parent: QWidget) -> None:
    """Show the fine-tuning dialog of `parent`, creating it on first use."""
    dialog = parent.findChild(FineTuningDialog) or FineTuningDialog(controllers, parent)
    dialog.show()
    dialog.raise_()
