"""Typesetting of HTML and images as an A4 PDF with selectable text."""

from dataclasses import dataclass, field
from pathlib import Path

from PySide6.QtCore import QBuffer, QMarginsF, QRectF, QSizeF, Qt, QUrl
from PySide6.QtGui import (
    QAbstractTextDocumentLayout,
    QColor,
    QFont,
    QImage,
    QPageLayout,
    QPageSize,
    QPainter,
    QPalette,
    QPdfWriter,
    QTextDocument,
)

from cfci_core.io import files

TEXT_WIDTH = 680
"""Width of the text area in CSS pixels (1/96 inch), the unit of all sizes in the HTML."""
_FOOTER_HEIGHT = 26
_STYLE_SHEET = """
h1 { font-size: 17pt; margin: 0; } h2 { font-size: 11pt; margin: 12px 0 3px 0; color: #24458a; }
p { margin: 3px 0; } th { font-weight: normal; color: #555; background: #eef1f6; }
h3 { font-size: 9pt; margin: 6px 0 3px 0; color: #24458a; } .findings { font-size: 11pt; margin: 8px 0; }
.quiet { color: #555; } .warning { color: #9a4a00; }
"""


@dataclass
class Document:
    """HTML fragments of a PDF, with the images that they refer to."""

    title: str
    footer: str
    parts: list[str] = field(default_factory=list)
    images: list[QImage] = field(default_factory=list)

    def add_image(self, image: QImage, width: float) -> str:
        """Register `image` and return an `<img>` tag that shows it `width` CSS pixels wide."""
        self.images.append(image)
        height = width * image.height() / image.width()
        return f'<img src="picture{len(self.images)}" width="{width:.0f}" height="{height:.0f}">'


def write_pdf(document: Document, path: Path) -> None:
    """Write `document` to `path` as an A4 PDF. It is safe to call from any thread.

    Raises:
        CfciError: If the file cannot be written.
    """
    buffer = QBuffer()
    buffer.open(QBuffer.OpenModeFlag.WriteOnly)
    writer = QPdfWriter(buffer)
    writer.setTitle(document.title)
    writer.setCreator("CFCI Viewer")
    writer.setResolution(960)
    writer.setPageSize(QPageSize(QPageSize.PageSizeId.A4))
    writer.setPageMargins(QMarginsF(15, 13, 15, 10), QPageLayout.Unit.Millimeter)
    scale = writer.width() / TEXT_WIDTH
    page_height = writer.height() / scale - _FOOTER_HEIGHT

    layout_device = QImage(1, 1, QImage.Format.Format_RGB32)  # fixes the layout at 96 DPI on any screen
    layout_device.setDotsPerMeterX(3780)
    layout_device.setDotsPerMeterY(3780)
    font = QFont()
    font.setPointSizeF(8.5)
    font.setHintingPreference(QFont.HintingPreference.PreferNoHinting)
    text_document = QTextDocument(
        defaultStyleSheet=_STYLE_SHEET, defaultFont=font, documentMargin=0, useDesignMetrics=True
    )
    text_document.documentLayout().setPaintDevice(layout_device)
    for index, image in enumerate(document.images, 1):
        text_document.addResource(QTextDocument.ResourceType.ImageResource, QUrl(f"picture{index}"), image)
    text_document.setHtml("".join(document.parts))
    text_document.setPageSize(QSizeF(TEXT_WIDTH, page_height))

    context = QAbstractTextDocumentLayout.PaintContext()
    context.palette.setColor(QPalette.ColorRole.Text, QColor("black"))
    font.setPixelSize(10)
    with QPainter(writer) as painter:
        for index in range(text_document.pageCount()):
            if index:
                writer.newPage()
            painter.save()
            painter.scale(scale, scale)
            painter.setFont(font)
            painter.setPen(QColor("#555"))
            footer_rect = QRectF(0, page_height + 10, TEXT_WIDTH, _FOOTER_HEIGHT)
            footer = painter.fontMetrics().elidedText(
                document.footer, Qt.TextElideMode.ElideRight, TEXT_WIDTH - 80
            )
            painter.drawText(footer_rect, Qt.AlignmentFlag.AlignLeft, footer)
            painter.drawText(
                footer_rect, Qt.AlignmentFlag.AlignRight, f"{index + 1} of {text_document.pageCount()}"
            )
            context.clip = QRectF(0, index * page_height, TEXT_WIDTH, page_height)
            painter.translate(0, -index * page_height)
            painter.setClipRect(context.clip)
            text_document.documentLayout().draw(painter, context)
            painter.restore()
    files.write_atomically(path, bytes(buffer.data().data()))
