"""The list of the displayed result's pending candidates."""

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QVBoxLayout, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.signals import Subscription
from cfci_app.render import colours
from cfci_app.render.findings import CANDIDATE_HEADER, format_candidate_rows, format_candidate_summary
from cfci_app.widgets import TextTable, create_button, create_colour_icon, create_label
from cfci_core.cases.candidates import Candidate

_MAX_VISIBLE_ROWS = 5


class CandidateList(QWidget):
    """One row for each candidate. Clicking the row moves the crosshair there, and its button accepts it."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.controllers, self.workspace = controllers, controllers.workspace
        self._candidates: tuple[Candidate, ...] = ()
        self.summary_label, self.table = create_label("", wrap=True), TextTable(_MAX_VISIBLE_ROWS)
        self.table.cellClicked.connect(self._go_to_candidate)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.summary_label)
        layout.addWidget(self.table)
        self._subscription = Subscription(
            lambda: self.workspace.get_case_signals("displayed_item", "result", "editing_mask"), self.refresh
        )
        self.refresh()

    def _go_to_candidate(self, row_index: int) -> None:
        if case_state := self.workspace.current:
            self.controllers.viewing.move_to_point(case_state, self._candidates[row_index].centre)

    def _accept_candidate(self, row_index: int) -> None:
        self._go_to_candidate(row_index)
        self.controllers.candidates.accept(self._candidates[row_index])

    def refresh(self) -> None:
        """List the pending candidates, or hide the widget if there are none or the brain mask is edited."""
        case_state = self.workspace.current
        result = case_state.result if case_state and not case_state.editing_mask else None
        self._candidates = result.candidates if result else ()
        self.setVisible(bool(self._candidates))
        if result is None:
            return
        self.summary_label.setText(format_candidate_summary(result))
        rows = format_candidate_rows(result)
        self.table.set_contents((*CANDIDATE_HEADER, " " * 12), rows)
        for row_index, (name, *_) in enumerate(rows):
            if name_item := self.table.item(row_index, 0):
                name_item.setIcon(create_colour_icon(colours.CANDIDATE))
            button = create_button("Accept", partial(self._accept_candidate, row_index))
            button.setAccessibleName(f"Accept candidate {name}")
            button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
            button.setStyleSheet("padding: 0")
            self.table.setCellWidget(row_index, len(CANDIDATE_HEADER), button)
