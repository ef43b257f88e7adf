"""Editing of the comparison figure's rows and columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cfci_app.controllers.base import Controller
from cfci_app.model.figure import Figure, FigureRow


def _move_item[T](items: Sequence[T], index: int, offset: int) -> tuple[T, ...]:
    """Return `items` with the element at `index` moved by `offset` positions."""
    reordered = list(items)
    reordered.insert(max(index + offset, 0), reordered.pop(index))
    return tuple(reordered)


class FigureController(Controller):
    """Controller of the comparison figure."""

    def _update_figure(self, **changes: Any) -> None:
        self.workspace.figure = replace(self.workspace.figure, **changes)

    def add_row(self, row: FigureRow) -> None:
        """Append `row` to the figure."""
        self._update_figure(rows=(*self.workspace.figure.rows, row))
        self.notifications.show_status(
            f"Rows in the figure: {len(self.workspace.figure.rows)}. Add more from any case."
        )

    def clear(self) -> None:
        """Reset the figure to an empty one."""
        self.workspace.figure = Figure()

    def remove_row(self, index: int) -> None:
        """Remove the row at `index`."""
        self._update_figure(
            rows=tuple(row for row_index, row in enumerate(self.workspace.figure.rows) if row_index != index)
        )

    def move_row(self, index: int, offset: int) -> None:
        """Move the row at `index` by `offset` positions."""
        self._update_figure(rows=_move_item(self.workspace.figure.rows, index, offset))

    def move_column(self, index: int, offset: int) -> None:
        """Move the column at `index` by `offset` positions."""
        self._update_figure(column_order=_move_item(list(self.workspace.figure.columns), index, offset))

    def rename_row(self, index: int, title: str) -> None:
        """Set the title of the row at `index` to `title`."""
        rows = enumerate(self.workspace.figure.rows)
        self._update_figure(
            rows=tuple(replace(row, title=title) if row_index == index else row for row_index, row in rows)
        )

    def rename_column(self, index: int, heading: str) -> None:
        """Set the heading of the column at `index` to `heading`."""
        figure = self.workspace.figure
        self._update_figure(custom_headings={**figure.custom_headings, list(figure.columns)[index]: heading})
