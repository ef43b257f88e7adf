"""Comparison figure in the style of the paper's Figures 5 and 6.

Each row is a case. The columns are the scan without labels, the reference, and the models.
"""

from dataclasses import replace
from pathlib import Path

from PySide6.QtCore import QBuffer, QMarginsF, QRectF, QSize, QSizeF, Qt
from PySide6.QtGui import QColor, QFont, QFontMetricsF, QImage, QPageSize, QPainter, QPdfWriter

from cfci_app.model.case_state import CaseState
from cfci_app.model.display import DisplaySettings, Layout
from cfci_app.model.figure import Figure, FigureRow
from cfci_app.model.result_item import ResultItem
from cfci_app.model.workspace import Workspace
from cfci_app.render.comparison import assign_unique_titles, format_column_title
from cfci_app.render.legend import build_legend
from cfci_app.render.painting import render_slice
from cfci_app.storage.image_files import write_png
from cfci_core.export.record import NOTICE
from cfci_core.io import files

DPI = 300
_CELL_SIZE = QSize(225, 235)
_GAP, _LEFT_MARGIN, _TOP_MARGIN, _FONT_SIZE = 8, 60, 100, 32  # pixels at DPI
_Align = Qt.AlignmentFlag


def _format_caption(item: ResultItem) -> str:
    assert item.result is not None
    provenance = item.result.origin
    traits = ", ".join(item.model_description.ablation.settings.values()) if item.model_description else ""
    return "; ".join(filter(None, (traits, provenance.model.provenance or "labels from a file")))


def _format_dice(item: ResultItem | None) -> str:
    scores = item.scores if item else None
    return "Dice " + " / ".join(f"{score.dice:.2f}" for score in scores.values()) if scores else ""


def build_figure_row(
    workspace: Workspace, case_state: CaseState, display: DisplaySettings | None = None
) -> FigureRow:
    """Render one figure row from the slice under the crosshair, on the displayed layer.

    Args:
        workspace: Source of the crosshair position and the default display settings.
        case_state: Case whose reference and side-by-side results are the columns.
        display: Settings to use instead of `workspace.display`.
    """
    display = replace(
        display or workspace.display, layout=Layout.COMPARE_ONE, labels_on=True, brain_mask=False
    )
    layer_name = display.layer if display.layer in case_state.layers else case_state.case.anchor_modality
    finished_items = [item for item in case_state.session.side_by_side_items if item.result]
    titles = assign_unique_titles(list(filter(None, [case_state.reference, *finished_items])))
    columns = {"": None, **{title: item for item, title in titles.items()}}
    index, name = case_state.find_nearest_voxel(workspace.cursor.world)[display.plane], case_state.case.name
    if any(item.result and item.result.origin.trained_on for item in finished_items):
        name += " (training case)"
    if case_state.case.is_synthetic:
        name += " (synthetic)"
    focus = case_state.focus if display.frame_tumour else None
    return FigureRow(
        name,
        {
            key: render_slice(
                case_state,
                display,
                item,
                layer_name,
                display.plane,
                index,
                _CELL_SIZE,
                _format_dice(item),
                focus=focus,
            )
            for key, item in columns.items()
        },
        {
            key: format_column_title(item, finished_items) if item else layer_name
            for key, item in columns.items()
        },
        {titles[item]: _format_caption(item) for item in finished_items},
        tuple(build_legend(case_state, display, list(filter(None, [case_state.reference, *finished_items])))),
    )


class _FigureLayout:
    """Page layout of a `Figure`, in pixels at `DPI`."""

    def __init__(self, figure: Figure) -> None:
        rows = self.rows = figure.rows
        self.cell_size, self.headings = _CELL_SIZE * 2, figure.columns
        self.font = QFont()
        self.font.setPixelSize(_FONT_SIZE)
        captions = {
            self.headings[key]: text
            for row in rows
            for key, text in row.captions.items()
            if key in self.headings
        }
        notice = (
            f"Dice is against the reference, for WT / TC / ET. {NOTICE}"
            if "reference" in self.headings
            else NOTICE
        )
        self.caption = "\n".join([*(f"{name}: {text}." for name, text in captions.items()), notice])
        width = _LEFT_MARGIN + len(self.headings) * (self.cell_size.width() + _GAP)
        self.grid_bottom = _TOP_MARGIN + len(rows) * (self.cell_size.height() + _GAP)
        self.caption_rect = QRectF(
            _LEFT_MARGIN, self.grid_bottom + 2 * _FONT_SIZE, width - _LEFT_MARGIN - _GAP, 1e5
        )
        caption_bounds = QFontMetricsF(self.font).boundingRect(
            self.caption_rect, Qt.TextFlag.TextWordWrap, self.caption
        )
        self.size = QSize(width, round(self.caption_rect.top() + caption_bounds.height() * 1.05 + _FONT_SIZE))

    def paint(self, painter: QPainter) -> None:
        """Paint the headings, images, row titles, legend and caption."""
        painter.setFont(self.font)
        painter.setPen(QColor("black"))
        width, height = self.cell_size.width(), self.cell_size.height()
        for column_index, (key, heading) in enumerate(self.headings.items()):
            left = _LEFT_MARGIN + column_index * (width + _GAP)
            flags = _Align.AlignHCenter | _Align.AlignBottom | Qt.TextFlag.TextWordWrap
            painter.drawText(QRectF(left, 0, width, _TOP_MARGIN - _GAP), flags, heading)
            for row_index, row in enumerate(self.rows):
                painter.drawImage(
                    QRectF(left, _TOP_MARGIN + row_index * (height + _GAP), width, height), row.images[key]
                )
        for row_index, row in enumerate(self.rows):
            painter.save()
            painter.translate(0, _TOP_MARGIN + row_index * (height + _GAP) + height)
            painter.rotate(-90)
            name = painter.fontMetrics().elidedText(row.title, Qt.TextElideMode.ElideMiddle, height)
            painter.drawText(QRectF(0, 0, height, _LEFT_MARGIN), _Align.AlignCenter, name)
            painter.restore()
        left = _LEFT_MARGIN
        for colour, text in dict.fromkeys(legend_item for row in self.rows for legend_item in row.legend):
            painter.fillRect(
                left, self.grid_bottom + _FONT_SIZE // 2, _FONT_SIZE, _FONT_SIZE, QColor(*colour)
            )
            painter.drawText(left + _FONT_SIZE + _GAP, self.grid_bottom + _FONT_SIZE * 4 // 3, text)
            left += painter.fontMetrics().horizontalAdvance(text) + 3 * _FONT_SIZE
        painter.drawText(self.caption_rect, Qt.TextFlag.TextWordWrap, self.caption)


def render_figure(figure: Figure) -> QImage:
    """Render `figure` to an image at `DPI`."""
    layout = _FigureLayout(figure)
    image = QImage(layout.size, QImage.Format.Format_RGB32)
    image.fill(QColor("white"))
    with QPainter(image) as painter:
        layout.paint(painter)
    image.setDotsPerMeterX(round(DPI / 0.0254))
    image.setDotsPerMeterY(round(DPI / 0.0254))
    return image


def write_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path`: as PNG if the suffix is ".png", else as PDF.

    Raises:
        CfciError: If the file cannot be written.
    """
    if path.suffix.lower() == ".png":
        write_png(render_figure(figure), path)
        return
    layout = _FigureLayout(figure)
    buffer = QBuffer()
    buffer.open(QBuffer.OpenModeFlag.WriteOnly)
    writer = QPdfWriter(buffer)
    writer.setResolution(DPI)
    writer.setPageSize(
        QPageSize(QSizeF(layout.size) / DPI, QPageSize.Unit.Inch, "", QPageSize.SizeMatchPolicy.ExactMatch)
    )
    writer.setPageMargins(QMarginsF())
    with QPainter(writer) as painter:
        painter.setRenderHint(QPainter.RenderHint.LosslessImageRendering)
        layout.paint(painter)
    files.write_atomically(path, bytes(buffer.data().data()))
