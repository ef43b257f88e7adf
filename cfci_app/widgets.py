"""Small reusable widgets and widget factories.

Labels show plain text unless rich text is requested, because names and notes are user input.
"""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any, override

from PySide6.QtCore import QPointF, QRectF, QSignalBlocker, Qt
from PySide6.QtGui import QAction, QColor, QIcon, QImage, QPainter, QPaintEvent, QPixmap, QResizeEvent
from PySide6.QtWidgets import (
    QAbstractItemView,
    QCheckBox,
    QComboBox,
    QDoubleSpinBox,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QPushButton,
    QSizePolicy,
    QSlider,
    QTableView,
    QTableWidget,
    QTableWidgetItem,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from cfci_app.render.bars import paint_histogram
from cfci_app.render.colours import interpolate_colour
from cfci_app.render.comparison import BEST_MARKER
from cfci_app.render.legend import ColourBar
from cfci_core.labels import Colour


def create_label(text: str, role: str = "", *, wrap: bool = False, rich: bool = False) -> QLabel:
    """Create a `QLabel`.

    Args:
        text: Initial text.
        role: Value of the `role` property, which selects a rule of the theme's style sheet.
        wrap: Wrap words, and make the text selectable with the mouse.
        rich: Interpret the text as HTML.
    """
    label_widget = QLabel(
        textFormat=Qt.TextFormat.RichText if rich else Qt.TextFormat.PlainText, wordWrap=wrap
    )
    label_widget.setText(text)
    label_widget.setProperty("role", role)
    if wrap:
        label_widget.setMinimumWidth(40)
        label_widget.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        label_widget.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    return label_widget


def set_label_text(label_widget: QLabel, text: str) -> None:
    """Set the text of `label_widget`, and hide it if `text` is empty so that it takes no space."""
    label_widget.setText(text)
    label_widget.setVisible(bool(text))


def create_button(text: str, on_clicked: Callable[[], object], role: str = "") -> QPushButton:
    """Create a `QPushButton` with the style sheet `role` that calls `on_clicked` without arguments."""
    push_button = QPushButton(text)
    push_button.setProperty("role", role)
    push_button.clicked.connect(lambda: on_clicked())
    return push_button


def create_checkbox(text: str, on_clicked: Callable[[bool], object]) -> QCheckBox:
    """Create a `QCheckBox` that passes its state to `on_clicked` on user clicks, but not on `setChecked`."""
    checkbox = QCheckBox(text)
    checkbox.clicked.connect(lambda: on_clicked(checkbox.isChecked()))
    return checkbox


def format_swatch_html(colour: Colour) -> str:
    """Return the HTML for a small square filled with `colour`."""
    return f'<span style="color: {QColor(*colour).name()}">■</span>'


def format_legend_html(items: Iterable[tuple[Colour, str]], colour_bars: Iterable[ColourBar] = ()) -> str:
    """Return a legend as HTML.

    Args:
        items: (colour, text) pairs, each shown as a swatch and its text. White is shown as an empty square.
        colour_bars: Gradients, each shown between its low and high labels.
    """

    def escape_non_breaking(text: str) -> str:
        return escape(text).replace(" ", "&nbsp;")

    fragments = [
        f"{format_swatch_html(colour) if min(colour) < 250 else '□'}&nbsp;{escape_non_breaking(text)}"
        for colour, text in items
    ]
    for bar in colour_bars:
        gradient_html = "".join(
            f'<span style="background: {QColor(*interpolate_colour(bar.stops, step / 32)).name()}">'
            "&nbsp;</span>"
            for step in range(33)
        )
        fragments.append(
            f"{escape_non_breaking(bar.low)}&nbsp;{gradient_html}&nbsp;{escape_non_breaking(bar.high)}"
        )
    return " &nbsp; ".join(fragments)


def create_slider(on_changed: Callable[[float], object], name: str) -> QSlider:
    """Create a horizontal slider from 0 to 100 percent.

    Args:
        on_changed: Called with the new value as a fraction in [0, 1].
        name: Tooltip and accessible name.
    """
    percent_slider = QSlider(Qt.Orientation.Horizontal)
    percent_slider.setMaximum(100)
    percent_slider.setToolTip(name)
    percent_slider.setAccessibleName(name)
    percent_slider.valueChanged.connect(lambda percent: on_changed(percent / 100))
    return percent_slider


def create_colour_icon(colour: Colour) -> QIcon:
    """Create a square icon filled with `colour`."""
    pixmap = QPixmap(22, 22)
    pixmap.fill(QColor(*colour))
    return QIcon(pixmap)


def create_row(*widgets: QWidget, spacing: int = 6) -> QWidget:
    """Create a container that lays `widgets` out from left to right, `spacing` pixels apart."""
    container = QWidget()
    layout = QHBoxLayout(container)
    layout.setSpacing(spacing)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)
    return container


def create_form(*rows: tuple[str, QWidget]) -> QWidget:
    """Create a container with a form layout, from (title, field) pairs in `rows`."""
    container = QWidget()
    layout = QFormLayout(container, fieldGrowthPolicy=QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    layout.setContentsMargins(0, 0, 0, 0)
    for title, field in rows:
        layout.addRow(title, field)
    return container


def stack_vertically(parent: QWidget, *widgets: QWidget) -> None:
    """Give `parent` a vertical layout that holds `widgets`, aligned to the top."""
    layout = QVBoxLayout(parent)
    layout.setSpacing(7)
    layout.setContentsMargins(10, 8, 10, 8)
    for widget in widgets:
        layout.addWidget(widget)
    layout.addStretch()


class ValueComboBox(QComboBox):
    """A combo box whose items carry Python values.

    Args:
        on_selected: Called with the value that the user selects; not called by `select_value`.
        options: Initial (text, value) pairs.
    """

    def __init__(self, on_selected: Callable[[Any], object], options: Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__(minimumContentsLength=8)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.options: list[tuple[str, Any]] = []
        self.set_options(options)
        self.activated.connect(lambda index: on_selected(self.options[index][1]))

    def set_options(self, options: Iterable[tuple[str, Any]]) -> None:
        """Replace the items with the (text, value) pairs in `options`, unless they are unchanged."""
        if self.options != (options := list(options)):
            self.options = options
            self.clear()
            self.addItems([text for text, _ in options])

    def select_value(self, value: object) -> None:
        """Select the item equal to `value`, or no item if there is none, without emitting signals."""
        with QSignalBlocker(self):
            self.setCurrentIndex(
                next(
                    (index for index, (_, option_value) in enumerate(self.options) if option_value == value),
                    -1,
                )
            )


def apply_table_style(table: QTableView) -> None:
    """Give `table` the application's style: read-only, without grid lines, with single-row selection."""
    table.setShowGrid(False)
    table.setWordWrap(False)
    table.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
    table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
    table.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
    table.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    table.verticalHeader().hide()
    table.verticalHeader().setDefaultSectionSize(table.fontMetrics().height() + 6)
    table.horizontalHeader().setHighlightSections(False)


class TextTable(QTableWidget):
    """A read-only table of text whose height fits its rows, up to `max_visible_rows`."""

    def __init__(self, max_visible_rows: int = 8) -> None:
        super().__init__()
        apply_table_style(self)
        self.max_visible_rows = max_visible_rows
        self._contents: object = None

    def set_contents(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """Show `rows` under `header`, or hide the table if `rows` is empty."""
        self.setVisible(bool(rows))
        if self._contents == (header, rows):
            return
        self._contents = header, rows
        self.setRowCount(0)
        self.setColumnCount(len(header))
        self.setHorizontalHeaderLabels(header)
        self.setRowCount(len(rows))
        for row_index, cells in enumerate(rows):
            for column, text in enumerate(cells):
                item = QTableWidgetItem(text)
                if column:
                    item.setTextAlignment(Qt.AlignmentFlag.AlignCenter)
                if text.startswith(BEST_MARKER):
                    item.setForeground(QColor("#7fe0a0"))
                self.setItem(row_index, column, item)
        rows_height = min(len(rows), self.max_visible_rows) * self.verticalHeader().defaultSectionSize()
        self.setFixedHeight(rows_height + self.horizontalHeader().sizeHint().height() + 14)
        self.fit_columns()

    def fit_columns(self) -> None:
        """Resize each column to its text, and distribute the remaining width evenly."""
        self.resizeColumnsToContents()
        spare_width = max(self.viewport().width() - self.horizontalHeader().length(), 0)
        for column in range(self.columnCount()):
            self.setColumnWidth(column, self.columnWidth(column) + spare_width // self.columnCount())

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self.fit_columns()

    def get_cell_text(self, row_index: int, column: int) -> str:
        """Return the text at (`row_index`, `column`), or "" if that cell has no item."""
        item = self.item(row_index, column)
        return item.text() if item else ""


def create_spin_box(
    on_changed: Callable[[float], object], minimum: float, maximum: float, step: float, suffix: str = ""
) -> QDoubleSpinBox:
    """Create a `QDoubleSpinBox` that releases the keyboard focus after Return, so that shortcuts work again.

    Args:
        on_changed: Called with each committed value, not on every keystroke.
        minimum: Smallest accepted value.
        maximum: Largest accepted value.
        step: Increment, which also determines the number of decimals shown.
        suffix: Unit shown after the value.
    """
    spin_box = QDoubleSpinBox(decimals=len(f"{step:g}".partition(".")[2]), suffix=suffix)
    spin_box.setKeyboardTracking(False)
    spin_box.setRange(minimum, maximum)
    spin_box.setSingleStep(step)
    spin_box.setMinimumWidth(60)
    spin_box.valueChanged.connect(on_changed)
    spin_box.editingFinished.connect(spin_box.clearFocus)
    return spin_box


def set_value_silently(field: QDoubleSpinBox | QSlider, value: float) -> None:
    """Set `field` to `value` without emitting signals, which are reserved for changes by the user."""
    with QSignalBlocker(field):
        field.setValue(value) if isinstance(field, QDoubleSpinBox) else field.setValue(round(value))


def set_row_visible(form_widget: QWidget, field: QWidget, visible: bool) -> None:
    """Show or hide the row that holds `field` in `form_widget`, a result of `create_form`."""
    layout = form_widget.layout()
    assert isinstance(layout, QFormLayout)
    layout.setRowVisible(field, visible)


def create_tool_button(action: QAction, text: str = "") -> QToolButton:
    """Create a button for `action` that shows `text` if given, and otherwise the action's icon."""
    action_button = QToolButton()
    action_button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    if text:
        action.setIconText(text)
        action_button.setProperty("role", "raised")
    action_button.setDefaultAction(action)
    action_button.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
    return action_button


class ImageWidget(QWidget):
    """An image, centred and scaled to fit with its aspect ratio preserved."""

    def __init__(self) -> None:
        super().__init__()
        self.image: QImage | None = None

    def set_image(self, image: QImage | None) -> None:
        """Display `image`, or nothing if it is None."""
        self.image = image
        self.update()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        if self.image:
            pixel_ratio = self.devicePixelRatioF()
            scaled_image = self.image.scaled(
                self.size() * pixel_ratio,
                Qt.AspectRatioMode.KeepAspectRatio,
                Qt.TransformationMode.SmoothTransformation,
            )
            scaled_image.setDevicePixelRatio(pixel_ratio)
            with QPainter(self) as painter:
                painter.drawImage(
                    QPointF(*((self.size() - scaled_image.size() / pixel_ratio) / 2).toTuple()), scaled_image
                )


class HistogramWidget(QWidget):
    """Histogram outlines over a common value range, each normalised to its own peak."""

    def __init__(self) -> None:
        super().__init__()
        self.setFixedHeight(4 * self.fontMetrics().height())
        self.curves: Sequence[tuple[Colour, Sequence[float]]] = ()
        self._value_range, self._highlighted_range = (0.0, 1.0), (0.0, 0.0)

    def set_curves(
        self,
        curves: Sequence[tuple[Colour, Sequence[float]]],
        value_range: tuple[float, float],
        highlighted_range: tuple[float, float] = (0, 0),
    ) -> None:
        """Replace the displayed histograms.

        Args:
            curves: (colour, bin counts) for each histogram.
            value_range: Values at the left edge of the first bin and the right edge of the last.
            highlighted_range: Interval to shade, in the same units.
        """
        self.curves, self._value_range, self._highlighted_range = curves, value_range, highlighted_range
        self.update()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            paint_histogram(
                painter, QRectF(self.rect()), self.curves, self._value_range, self._highlighted_range
            )
