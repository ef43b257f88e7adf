"""The dialog in which the user selects a subject's visits and drags them into order."""

from dataclasses import replace

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QVBoxLayout,
    QWidget,
)

from cfci_app import dialogs
from cfci_app.controllers.application import Controllers
from cfci_app.controllers.cohort import CaseOpenedCallback
from cfci_app.widgets import (
    ValueComboBox,
    create_button,
    create_form,
    create_label,
    create_row,
    set_label_text,
)
from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery.visit_order import VisitOrder, get_visit_label

_Button = QDialogButtonBox.StandardButton
_SOURCE_INDEX_ROLE = Qt.ItemDataRole.UserRole


class VisitsDialog(QDialog):
    """An editable list of the current subject's visits, earliest first.

    Args:
        controllers: Supply the visits, and apply the new ones.
        parent: Owner of the dialog.
        on_applied: Called once the new order is applied and the case is displayed again.
    """

    def __init__(
        self, controllers: Controllers, parent: QWidget, on_applied: CaseOpenedCallback = None
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle("Visits")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.controllers, self._on_applied = controllers, on_applied
        self._sources: list[CaseFiles] = []
        """Every case that was added. List items store indices into it."""
        self._is_finished = False
        self.subject_edit = QLineEdit(controllers.visits.get_subject_key()[0])
        self.visit_list = QListWidget()
        self.visit_list.setDragDropMode(QListWidget.DragDropMode.InternalMove)
        self.visit_list.setSpacing(3)
        self.visit_list.setAccessibleName("Visits, earliest first")
        self.visit_list.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.visit_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.case_selector = ValueComboBox(lambda source: self._add_visits([source] if source else []))
        self.add_button = create_button("Add a directory…", self._add_directory)
        self.earlier_button = create_button("Earlier", lambda: self._move_selected_visit(-1))
        self.later_button = create_button("Later", lambda: self._move_selected_visit(1))
        self.remove_button = create_button("Remove", self._remove_selected_visit)
        self.warning_label = create_label("", "warning", wrap=True)
        self.button_box = QDialogButtonBox(_Button.Cancel)
        self.apply_button = self.button_box.addButton(
            "Use this order", QDialogButtonBox.ButtonRole.AcceptRole
        )
        self.button_box.accepted.connect(self._apply_order)
        self.button_box.rejected.connect(self.reject)
        instruction = "Drag the visits into order, with the earliest at the top."
        if not controllers.visits.is_order_known:
            instruction = f"Neither dates nor names determine the order of these visits. {instruction}"
        layout = QVBoxLayout(self)
        for widget in (
            create_form(("Subject", self.subject_edit)),
            create_label(instruction, wrap=True),
            self.visit_list,
            create_row(self.earlier_button, self.later_button, self.remove_button),
            create_row(self.case_selector, self.add_button),
            self.warning_label,
            self.button_box,
        ):
            layout.addWidget(widget)
        self.apply_button.setDefault(True)
        self.resize(560, 420)
        self.visit_list.model().rowsMoved.connect(self._refresh)
        self.subject_edit.textChanged.connect(self._refresh)
        self._add_visits([row.source for row in controllers.workspace.visits])

    def done(self, result: int) -> None:
        """Close the dialog, and ignore a directory search that finishes later."""
        self._is_finished = True
        super().done(result)

    def list_visits(self) -> list[CaseFiles]:
        """Return the listed cases, from top to bottom."""
        items = map(self.visit_list.item, range(self.visit_list.count()))
        return [self._sources[item.data(_SOURCE_INDEX_ROLE)] for item in items]

    def _add_visits(self, sources: list[CaseFiles]) -> None:
        """Append those of `sources` that are not listed yet, and select the last one."""
        if self._is_finished:
            return
        listed_keys = {source.key for source in self.list_visits()}
        for source in (source for source in sources if source.key not in listed_keys):
            item = QListWidgetItem(f"{get_visit_label(source)}\n{source.display_location}")
            item.setData(_SOURCE_INDEX_ROLE, len(self._sources))
            self._sources.append(source)
            self.visit_list.addItem(item)
            self.visit_list.setCurrentItem(item)
        self._refresh()

    def _add_directory(self) -> None:
        root = self.controllers.workspace.cohort.root
        if directory := dialogs.ask_directory(self, "Another visit of this subject", root and root.parent):
            self.controllers.visits.find_cases(directory, self._add_visits)

    def _move_selected_visit(self, offset: int) -> None:
        index = self.visit_list.currentRow()
        if index >= 0 and 0 <= index + offset < self.visit_list.count():
            self.visit_list.insertItem(index + offset, self.visit_list.takeItem(index))
            self.visit_list.setCurrentRow(index + offset)
            self._refresh()

    def _remove_selected_visit(self) -> None:
        self.visit_list.takeItem(self.visit_list.currentRow())
        self._refresh()

    def _describe_contradiction(self) -> str:
        """Return a message with both orders if dates or names contradict the listed one, else ""."""
        visits = [replace(source, assigned_visit=None) for source in self.list_visits()]
        order = VisitOrder.infer(visits, compare_paths=True)
        return order.describe_contradiction() if order.is_contradicted else ""

    def _refresh(self) -> None:
        listed_keys = {source.key for source in self.list_visits()}
        sources = [row.source for row in self.controllers.workspace.cohort.rows]
        options = [(source.name, source) for source in sources if source.key not in listed_keys]
        self.case_selector.set_options([("Add an open case…", None), *options])
        self.case_selector.select_value(None)
        self.case_selector.setEnabled(bool(options))
        self.apply_button.setEnabled(bool(listed_keys and self.subject_edit.text().strip()))
        set_label_text(self.warning_label, self._describe_contradiction())

    def _apply_order(self) -> None:
        message = self._describe_contradiction()
        if not message or dialogs.confirm(self, message, "Keep my order"):
            self.controllers.visits.assign_visits(
                self.subject_edit.text().strip(), self.list_visits(), self._on_applied
            )
            self.accept()
