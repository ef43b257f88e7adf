"""State of the comparison figure that the user is composing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from PySide6.QtGui import QImage

from cfci_core.labels import Colour


@dataclass(frozen=True, eq=False)
class FigureRow:
    """One case of the comparison figure: an image and a heading for each column."""

    title: str
    images: Mapping[str, QImage]
    """Images by column key."""
    headings: Mapping[str, str]
    captions: Mapping[str, str]
    legend: tuple[tuple[Colour, str], ...]


@dataclass(frozen=True, eq=False)
class Figure:
    """Rows of the comparison figure, with the user's column order and headings."""

    rows: tuple[FigureRow, ...] = ()
    column_order: tuple[str, ...] = ()
    """Column keys in the user's order. Empty until a column is moved."""
    custom_headings: Mapping[str, str] = field(default_factory=dict)
    """Headings that the user entered, by column key."""

    @property
    def column_keys(self) -> list[str]:
        """Column keys of all rows, in order of first appearance."""
        return list(dict.fromkeys(key for row in self.rows for key in row.images))

    @property
    def columns(self) -> dict[str, str]:
        """Headings by column key, limited to the columns that every row has so that no cell is blank."""
        common_keys = [key for key in self.column_keys if all(key in row.images for row in self.rows)]
        ordered_keys = [
            key for key in dict.fromkeys([*self.column_order, *common_keys]) if key in common_keys
        ]
        return {
            key: self.custom_headings.get(key)
            or " / ".join(dict.fromkeys(row.headings[key] for row in self.rows))
            for key in ordered_keys
        }
