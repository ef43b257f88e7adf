"""The figure dialog: a preview, and lists for reordering and renaming its rows and columns."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QDialog, QHBoxLayout, QListWidget, QListWidgetItem, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.signals import Subscription
from cfci_app.report.figure import render_figure
from cfci_app.widgets import ImageWidget, create_button, create_label, create_row, stack_vertically


class _TitleList(QWidget):
    """An editable list of titles, with buttons that move the selected one.

    Args:
        title: Heading above the list.
        move: Called with an index and an offset of -1 or +1.
        rename: Called with an index and the new title.
    """

    def __init__(
        self, title: str, move: Callable[[int, int], object], rename: Callable[[int, str], object]
    ) -> None:
        super().__init__()
        self.list_widget, self._move = QListWidget(), move
        self.list_widget.itemChanged.connect(lambda item: rename(self.list_widget.row(item), item.text()))
        self.move_earlier_button, self.move_later_button = (
            create_button("Earlier", partial(self._move_selected, -1)),
            create_button("Later", partial(self._move_selected, 1)),
        )
        stack_vertically(
            self,
            create_label(title, "headline"),
            self.list_widget,
            create_row(self.move_earlier_button, self.move_later_button),
        )

    def _move_selected(self, offset: int) -> None:
        if (index := self.list_widget.currentRow()) >= 0 and 0 <= index + offset < self.list_widget.count():
            self._move(index, offset)
            self.list_widget.setCurrentRow(index + offset)

    def set_titles(self, titles: Sequence[str]) -> None:
        """Replace the items with `titles`, without emitting signals."""
        with QSignalBlocker(self.list_widget):
            while self.list_widget.count() > len(titles):
                self.list_widget.takeItem(0)
            for index, title in enumerate(titles):
                item = self.list_widget.item(index) or QListWidgetItem(self.list_widget)
                item.setText(title)
                item.setFlags(item.flags() | Qt.ItemFlag.ItemIsEditable)


class FigureDialog(QDialog):
    """Preview and editor of the comparison figure."""

    def __init__(self, controllers: Controllers, actions: Mapping[str, QAction], parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Figure")
        self.workspace, figure = controllers.workspace, controllers.figure
        self.preview, self.note_label = ImageWidget(), create_label("", "quiet", wrap=True)
        self.row_titles = _TitleList("Rows", figure.move_row, figure.rename_row)
        self.column_titles = _TitleList("Columns", figure.move_column, figure.rename_column)
        sidebar = QWidget()
        sidebar.setFixedWidth(280)
        stack_vertically(
            sidebar,
            self.row_titles,
            create_row(
                create_button("Add this slice", actions["figure_row"].trigger),
                create_button("Remove", lambda: figure.remove_row(self.row_titles.list_widget.currentRow())),
            ),
            self.column_titles,
            self.note_label,
            create_button("Export…", actions["figure"].trigger, "primary"),
        )
        layout = QHBoxLayout(self)
        layout.addWidget(self.preview, 1)
        layout.addWidget(sidebar)
        self.resize(1250, 620)
        self._subscription = Subscription(lambda: self.workspace.get_signals("figure"), self.refresh)
        self.refresh()

    def refresh(self) -> None:
        """Update the preview and the title lists from the workspace's figure."""
        figure = self.workspace.figure
        self.preview.set_image(render_figure(figure) if figure.rows else None)
        self.row_titles.set_titles([figure_row.title for figure_row in figure.rows])
        self.column_titles.set_titles(list(figure.columns.values()))
        omitted_columns = ", ".join(key for key in figure.column_keys if key not in figure.columns)
        self.note_label.setText(
            "Double-click a name to change it."
            + (f" Left out, since not every row has them: {omitted_columns}." if omitted_columns else "")
        )
