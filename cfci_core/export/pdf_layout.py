"""A top-to-bottom page layout for matplotlib's PDF backend."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure, FigureBase

from cfci_core import __version__
from cfci_core.export.plots import escape_mathtext
from cfci_core.export.record import NOTICE
from cfci_core.measure.comparison import Table

PAGE_SIZE_INCHES = (8.27, 11.69)
MARGIN, LINE_HEIGHT = 0.07, 0.0145  # as fractions of the page's width and height
_TOP, _BOTTOM = 0.95, 0.06
_FONT_SIZE, _TABLE_FONT_SIZE = 8, 7
_LINE_LENGTH, _BOLD_LINE_LENGTH = 116, 102  # in characters, at `_FONT_SIZE`
_MAX_CELL_LENGTH = 28


def shorten_text(text: str, max_length: int) -> str:
    """Return `text`, or its end after an ellipsis if it is longer than `max_length`."""
    return text if len(text) <= max_length else f"…{text[1 - max_length :]}"


class PdfLayout:
    """Text, tables and figures on A4 pages, with automatic page breaks."""

    def __init__(self, pdf: PdfPages) -> None:
        self.pdf, self.page, self.y = pdf, Figure(PAGE_SIZE_INCHES), _TOP

    def has_room(self, height: float) -> bool:
        """Return whether `height`, a fraction of the page height, fits on the current page."""
        return self.y - height >= _BOTTOM

    def reserve_height(self, height: float) -> None:
        """Start a new page unless `height` fits on the current one."""
        if not self.has_room(height):
            self.finish_page()

    def add_line(self, cells: Sequence[str], x_positions: Sequence[float] = (MARGIN,), **style: Any) -> None:
        """Add one line, with each of `cells` at its entry of `x_positions`."""
        style = {"fontsize": _FONT_SIZE} | style
        self.reserve_height(height := LINE_HEIGHT * style["fontsize"] / _FONT_SIZE)
        self.y -= height
        for text, x in zip(cells, x_positions, strict=False):
            self.page.text(x, self.y, escape_mathtext(text), style)

    def add_paragraphs(self, texts: Iterable[str], **style: Any) -> None:
        """Add each of `texts` as a wrapped paragraph."""
        line_length = _BOLD_LINE_LENGTH if style.get("weight") == "bold" else _LINE_LENGTH
        for text in texts:
            for line in textwrap.wrap(text, line_length * _FONT_SIZE // style.get("fontsize", _FONT_SIZE)):
                self.add_line([line], **style)
            self.y -= LINE_HEIGHT / 2

    def add_table(self, title: str, table: Table) -> None:
        """Add `table` under `title`, repeating its header on each page. A table without rows is omitted."""
        header, rows = table[0], [[shorten_text(cell, _MAX_CELL_LENGTH) for cell in row] for row in table[1]]
        if not rows:
            return
        widths = [
            max(1.15 * len(name), *map(len, cells)) + 2 for name, *cells in zip(header, *rows, strict=True)
        ]
        x_positions = [
            MARGIN + (1 - 2 * MARGIN) * start / sum(widths) for start in accumulate(widths, initial=0)
        ]
        self.reserve_height(6 * LINE_HEIGHT)
        self.add_paragraphs([title], fontsize=10, weight="bold")
        for index, cells in enumerate(rows):
            if not index or not self.has_room(LINE_HEIGHT):
                self.reserve_height(2 * LINE_HEIGHT)
                self.add_line(header, x_positions, fontsize=_TABLE_FONT_SIZE, weight="bold")
            self.add_line(cells, x_positions, fontsize=_TABLE_FONT_SIZE)
        self.y -= LINE_HEIGHT

    def add_subfigure(self, height: float) -> FigureBase:
        """Return a new full-width subfigure whose `height` is a fraction of the page height."""
        self.reserve_height(height)
        grid_spec = self.page.add_gridspec(
            3,
            3,
            height_ratios=(1 - self.y, height, self.y - height),
            width_ratios=(MARGIN, 1 - 2 * MARGIN, MARGIN),
        )
        self.y -= height
        return self.page.add_subfigure(grid_spec[1, 1])

    def finish_page(self) -> None:
        """Add the footer, save the page and start a new one."""
        self.page.text(MARGIN, 0.03, f"{NOTICE}  CFCI Viewer {__version__}", fontsize=7, color="0.35")
        self.page.text(
            1 - MARGIN, 0.03, str(self.pdf.get_pagecount() + 1), fontsize=7, color="0.35", ha="right"
        )
        self.pdf.savefig(self.page)
        self.page.clear()
        self.y = _TOP
