"""The volume bar chart, which stays visible on every tab."""

from typing import override

from PySide6.QtCore import QRectF
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from cfci_app import theme
from cfci_app.controllers.application import Controllers
from cfci_app.model.signals import Subscription
from cfci_app.render import formatting
from cfci_app.render.bars import Bar, build_bars, paint_bars


class VolumeBars(QWidget):
    """A bar chart of the displayed result's volumes, with their calibrated intervals."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.workspace = controllers.workspace
        self.bars: list[Bar] = []
        self.setAccessibleName("Volumes")
        self.setAutoFillBackground(True)
        self.setFixedHeight(0)
        case_fields, palette_signal = (
            ("displayed_item", "statistics", "draft"),
            self.workspace.display.events.colour_blind,
        )
        self._subscription = Subscription(
            lambda: [palette_signal, *self.workspace.get_case_signals(*case_fields)], self.refresh
        )

    def refresh(self) -> None:
        """Rebuild the bars from the displayed result, and fit the height to them."""
        result_item = self.workspace.current.session.displayed_item if self.workspace.current else None
        if result_item and result_item.result and result_item.statistics is None:
            return  # the statistics are being computed; keep the height so that the layout does not shift
        self.bars = build_bars(result_item, self.workspace.display.colours) if result_item else []
        self.setFixedHeight(len(self.bars) * (self.fontMetrics().height() + 3) + 6 * bool(self.bars))
        if result_item and result_item.result:
            coverage_text = formatting.format_coverage(result_item.result)
            self.setToolTip(
                f"A line is an interval that held the experts' volume for {coverage_text} of unseen patients."
            )
        self.update()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            rect = QRectF(self.rect()).adjusted(10, 0, -10, -6)
            paint_bars(painter, rect, self.bars, QColor(theme.TEXT), QColor(theme.MUTED))
