"""The bar over the legend that shows a pending edit preview, or that the brain mask is being edited."""

from PySide6.QtWidgets import QFrame, QHBoxLayout, QSizePolicy, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.signals import Subscription
from cfci_app.render import formatting
from cfci_app.widgets import create_button, create_label


class EditPreviewBar(QFrame):
    """The progress or description of an edit preview, with buttons to apply or discard it."""

    def __init__(self, controllers: Controllers, parent: QWidget) -> None:
        super().__init__(parent)
        self.setObjectName("proposal")
        self.workspace = controllers.workspace
        self.text_label = create_label("")
        self.text_label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.apply_button = create_button("Apply (Enter)", controllers.edit_preview.apply_preview, "primary")
        self.discard_button = create_button("Discard (Esc)", controllers.drafts.discard)
        self.done_button = create_button("Done", lambda: controllers.preparation.set_mask_editing(False))
        layout = QHBoxLayout(self)
        layout.setContentsMargins(10, 2, 6, 2)
        for widget in (self.text_label, self.apply_button, self.discard_button, self.done_button):
            layout.addWidget(widget, widget is self.text_label)
        self.setFixedHeight(self.sizeHint().height())
        self.hide()
        self._subscription = Subscription(
            lambda: [
                self.workspace.tools.events.preview_status,
                *self.workspace.get_case_signals("draft", "editing_mask"),
            ],
            self.refresh,
        )

    def refresh(self) -> None:
        """Update the text and buttons, and hide the bar if there is no text."""
        case_state, preview = self.workspace.current, self.workspace.proposal
        is_editing_mask = case_state is not None and case_state.editing_mask
        mask_text = "The tools now change the brain mask. Segment will use it." if is_editing_mask else ""
        self.text_label.setText(
            formatting.format_proposal(preview, case_state)
            if preview and case_state
            else self.workspace.tools.preview_status or mask_text
        )
        self.apply_button.setVisible(preview is not None)
        self.discard_button.setVisible(preview is not None)
        self.done_button.setVisible(is_editing_mask and preview is None)
        self.setVisible(bool(self.text_label.text()))
        self.raise_()
