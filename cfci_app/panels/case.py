"""The Case tab: assignment of files to modalities, and the case's other inputs and notes."""

from collections.abc import Mapping
from functools import partial

from PySide6.QtCore import QSignalBlocker
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QLineEdit, QPlainTextEdit, QWidget

from cfci_app import dialogs
from cfci_app.controllers.application import Controllers
from cfci_app.model.signals import Subscription
from cfci_app.widgets import (
    ValueComboBox,
    create_button,
    create_form,
    create_label,
    create_row,
    stack_vertically,
)
from cfci_core.discovery.visit_identity import infer_subject_and_visit
from cfci_core.errors import Remedy
from cfci_core.io.images import ImageFile, ImageSource
from cfci_core.modality import Modality

_BROWSE = object()


class CasePanel(QWidget):
    """Editor for the current case's name, visit, scans, additional images and notes."""

    def __init__(self, controllers: Controllers, actions: Mapping[str, QAction]) -> None:
        super().__init__()
        self.controllers, self.workspace, self._browse_for_image = (
            controllers,
            controllers.workspace,
            actions["image"].trigger,
        )
        self.scan_selectors = {
            modality: ValueComboBox(partial(self._on_scan_selected, modality)) for modality in Modality
        }
        self.name_edit = QLineEdit(placeholderText="A name for files and tables")
        self.name_edit.returnPressed.connect(lambda: controllers.cohort.rename_study(self.name_edit.text()))
        self._name_row = create_form(("Name", self.name_edit))
        self.subject_edit, self.visit_edit = (
            QLineEdit(placeholderText="Subject"),
            QLineEdit(placeholderText="Visit"),
        )
        for field in (self.subject_edit, self.visit_edit):
            field.setToolTip(
                "Cases of one subject are its visits, such as preop and week 6. Return keeps it."
            )
            field.returnPressed.connect(
                lambda: controllers.cohort.set_visit(self.subject_edit.text(), self.visit_edit.text())
            )
        self._visit_row = create_form(("Visit of", create_row(self.subject_edit, self.visit_edit)))
        self.additional_image_selector = ValueComboBox(self._on_additional_image_selected)
        self.summary_label = create_label("", "quiet", wrap=True)
        self.warnings_label = create_label("", "warning", wrap=True)
        self.convention_button = create_button(
            "Say what the reference's values mean…", self._ask_reference_convention
        )
        self.notes_edit = QPlainTextEdit(placeholderText="Notes for the report")
        self.notes_edit.setMaximumHeight(110)
        self.notes_edit.textChanged.connect(self._on_notes_changed)
        self.pin_count_label = create_label("", "quiet")
        stack_vertically(
            self,
            self._name_row,
            self._visit_row,
            create_button("Add and order visits…", actions["order_visits"].trigger),
            create_form(*self.scan_selectors.items(), ("More", self.additional_image_selector)),
            create_button("See all series…", actions["series"].trigger),
            self.summary_label,
            self.warnings_label,
            self.convention_button,
            create_row(
                create_button("Open labels…", actions["import"].trigger),
                create_button("Brain mask…", actions["mask"].trigger),
            ),
            self.notes_edit,
            create_row(
                create_button("Pin the views", actions["pin"].trigger),
                create_button("Unpin all", actions["unpin"].trigger),
            ),
            self.pin_count_label,
        )
        self._case_subscription = Subscription(self.workspace.get_case_signals, self.refresh)
        self._pins_subscription = Subscription(
            lambda: self.workspace.get_case_signals("pins"), self._update_pin_count
        )

    def _on_scan_selected(self, modality: Modality, source: ImageSource | None) -> None:
        case_state = self.workspace.current
        assert case_state is not None
        if source is _BROWSE:
            path = dialogs.ask_open_path(
                self, f"The {modality} scan", dialogs.IMAGE_FILTER, case_state.case.files.directory
            )
            if path is None:
                self.refresh()
                return
            source = ImageFile(path)
        self.controllers.cohort.assign_scan(modality, source)

    def _on_additional_image_selected(self, source: ImageSource | None) -> None:
        self.additional_image_selector.select_value(None)
        if source is _BROWSE:
            self._browse_for_image()
        elif source and (case_state := self.workspace.current):
            self.controllers.images.add_image(case_state, source)

    def _ask_reference_convention(self) -> None:
        if convention := dialogs.ask_convention(self, "The reference's values are:"):
            self.controllers.cohort.set_label_convention(convention)

    def _on_notes_changed(self) -> None:
        if case_state := self.workspace.current:
            self.controllers.results.set_notes(case_state, self.notes_edit.toPlainText())

    def _update_pin_count(self) -> None:
        case_state = self.workspace.current
        self.pin_count_label.setText(
            f"Pinned for the report: {len(case_state.session.pins) if case_state else 0}"
        )

    def refresh(self) -> None:
        """Update all fields from the current case."""
        case_state = self.workspace.current
        assert case_state is not None
        case, files = case_state.case, case_state.case.files
        for modality, selector in self.scan_selectors.items():
            browse_options = [] if files.study_code else [("Another file…", _BROWSE)]
            selector.set_options(
                [("(none)", None), *((source.name, source) for source in files.sources), *browse_options]
            )
            selector.select_value(files.selected_sources.get(modality))
        unused_options = [
            (source.name, source) for source in files.sources if source not in files.selected_sources.values()
        ]
        self.additional_image_selector.set_options(
            [("Add ADC, perfusion, PET…", None), *unused_options, ("Another file…", _BROWSE)]
        )
        (subject, _), visit = infer_subject_and_visit(files)
        self.subject_edit.setText(subject)
        self.visit_edit.setText(visit)
        self._visit_row.setVisible(not files.study_code)
        summary_lines = [f"Reference: {files.label_path.name}"] if files.label_path else []
        if case.scans:
            shape, spacing = (
                "×".join(map(str, case.grid.shape)),
                "×".join(f"{spacing_mm:.3g}" for spacing_mm in case.grid.spacing),
            )
            summary_lines.insert(0, f"{shape} voxels of {spacing} mm")
        self.summary_label.setText("\n".join([*summary_lines, *files.selection_reasons.values()]))
        self.name_edit.setText(case.name)
        self._name_row.setVisible(bool(files.study_code))
        self.warnings_label.setText(
            "\n".join(
                filter(None, [*case.scan_errors.values(), *case.notes, str(case_state.reference_error or "")])
            )
        )
        self.warnings_label.setVisible(bool(self.warnings_label.text()))
        self.convention_button.setVisible(
            Remedy.SPECIFY_CONVENTION
            in (case_state.reference_error.remedies if case_state.reference_error else ())
        )
        with QSignalBlocker(self.notes_edit):
            self.notes_edit.setPlainText(case_state.session.review.notes)
