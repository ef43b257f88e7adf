"""Painting of a slice with `QPainter`, on screen or into an image."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QLine, QLineF, QPointF, QRectF, QSize, QSizeF, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPainterPath, QPen, qRgba

from cfci_app.model.case_state import CaseState
from cfci_app.model.display import DisplaySettings, Plane
from cfci_app.model.result_item import ResultItem
from cfci_app.render import colours
from cfci_app.render.content import Outline, Ruler, SliceContent, Tint, build_slice_content
from cfci_app.render.frame import SliceFrame
from cfci_core.cases.annotations import compute_length_mm
from cfci_core.geometry import Box, crop_or_pad
from cfci_core.labels import Colour

ORIENTATION_LETTER_COLOUR = QColor(255, 205, 110)
SECONDARY_TEXT_COLOUR = QColor(190, 196, 208)
_TEXT_COLOUR = QColor(235, 238, 244)
_CROSSHAIR_COLOUR = QColor(120, 200, 255, 170)
_MIN_WIDTH_FOR_TITLE = 230
_Align, _Format = Qt.AlignmentFlag, QImage.Format


def _crop_to_nonzero(values: NDArray, margin: int = 0) -> tuple[NDArray, int, int] | None:
    """Crop a 2D array to its non-zero pixels plus `margin`.

    Returns:
        The crop and its start index along each axis, or None if all values are zero.
    """
    u_indices, v_indices = np.flatnonzero(values.any(1)), np.flatnonzero(values.any(0))
    if not u_indices.size:
        return None
    u, v = max(int(u_indices[0]) - margin, 0), max(int(v_indices[0]) - margin, 0)
    return values[u : u_indices[-1] + margin + 1, v : v_indices[-1] + margin + 1], u, v


def _to_qimage(
    values: NDArray,
    source_format: QImage.Format,
    target_format: QImage.Format,
    colour_table: Sequence[int] = (),
) -> QImage:
    """Convert uint8 `values`, indexed [horizontal, vertical], to an image in `target_format`."""
    rows = np.ascontiguousarray(values.T)
    image = QImage(rows.data, rows.shape[1], rows.shape[0], rows.strides[0], source_format)
    if colour_table:
        image.setColorTable(colour_table)
    return image.convertToFormat(target_format)


def _paint_grey(painter: QPainter, values: NDArray, window: tuple[float, float]) -> None:
    """Paint `values` in greyscale. Black borders are skipped, because the background is already black."""
    low, high = window
    grey = (values - np.float32(low)) * np.float32(255 / (high - low))
    if crop := _crop_to_nonzero(grey.clip(0, 255, out=grey).astype(np.uint8), 1):
        cropped, u, v = crop
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        painter.drawImage(u, v, _to_qimage(cropped, _Format.Format_Grayscale8, _Format.Format_RGB32))
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform, False)  # labels are not interpolated


def _paint_tint(painter: QPainter, tint: Tint) -> None:
    if crop := _crop_to_nonzero(tint.values):
        cropped, u, v = crop
        colour_table = [
            qRgba(*tint.colours[value]) if value in tint.colours else 0
            for value in range(int(cropped.max()) + 1)
        ]
        painter.drawImage(
            u,
            v,
            _to_qimage(cropped, _Format.Format_Indexed8, _Format.Format_ARGB32_Premultiplied, colour_table),
        )


def _find_runs(edges: NDArray) -> tuple[list[int], list[int], list[int]]:
    """Return the row, start and stop of each run of True in `edges`, whose rows begin and end with False."""
    transitions = np.flatnonzero(edges[:, 1:] != edges[:, :-1])
    rows, columns = np.divmod(transitions, edges.shape[1] - 1)
    return rows[::2].tolist(), columns[::2].tolist(), columns[1::2].tolist()


def _paint_dashed_outline(painter: QPainter, outline: Outline, line_width: float) -> None:
    """Paint the mask `outline` as closed paths, because a dash pattern restarts at every separate line."""
    path = QPainterPath()
    for u, v_start, v_stop in zip(*_find_runs(np.pad(outline.values, ((0, 0), (1, 1)))), strict=True):
        path.addRect(u, v_start, 1, v_stop - v_start)
    background_pen = QPen(QColor("black"), 2 * line_width)
    dashed_pen = QPen(QColor(*outline.colour), 2 * line_width, c=Qt.PenCapStyle.FlatCap)
    dashed_pen.setDashPattern([3, 1.5])
    for pen in (background_pen, dashed_pen):
        pen.setCosmetic(True)
        painter.strokePath(path.simplified(), pen)


def _paint_outline(painter: QPainter, outline: Outline, line_width: float) -> None:
    """Paint `outline` along pixel edges, `line_width` device pixels wide if faint and twice that if not."""
    if not (crop := _crop_to_nonzero(outline.values)):
        return
    cropped, left, bottom = crop
    values = crop_or_pad(cropped[None], (0, -1, -1), (1, cropped.shape[0] + 2, cropped.shape[1] + 2))[0]
    pen = QPen(
        QColor(*outline.colour, 190 if outline.faint else 255), line_width * (1 if outline.faint else 2)
    )
    pen.setCosmetic(True)
    painter.setPen(pen)
    painter.save()
    scale = np.abs([painter.transform().m11(), painter.transform().m22()])
    base_transform = painter.transform()
    comparisons = [(operator.gt, 1), (operator.lt, -1)] if outline.inset else [(operator.ne, 0)]
    for compare, inset_sign in comparisons:
        u, v_starts, v_stops = _find_runs(compare(values[1:], values[:-1]))
        v, u_starts, u_stops = _find_runs(compare(values.T[1:], values.T[:-1]))
        for lines, shift in (
            (map(QLine, u, v_starts, u, v_stops, strict=True), (1, 0)),
            (map(QLine, u_starts, v, u_stops, v, strict=True), (0, 1)),
        ):
            painter.setTransform(base_transform)
            painter.translate(*(np.multiply(shift, inset_sign) / scale + (left, bottom)))
            painter.drawLines(list(lines))
    painter.restore()


def paint_text(
    painter: QPainter, rect: QRectF, alignment: Qt.AlignmentFlag, text: str, colour: QColor
) -> None:
    """Paint `text` in `rect` with a black outline, so that it is legible over bright tissue."""
    painter.setPen(QColor("black"))
    for x, y in ((-1, -1), (1, -1), (-1, 1), (1, 1)):
        painter.drawText(rect.translated(x, y), alignment, text)
    painter.setPen(colour)
    painter.drawText(rect, alignment, text)


def _paint_tag(
    painter: QPainter, frame: SliceFrame, anchor: QPointF, direction: QPointF, text: str, colour: QColor
) -> None:
    """Paint `text` next to `anchor`, offset in `direction` and clear of the orientation letters."""
    rect = QRectF(QPointF(), QSizeF(painter.fontMetrics().size(0, text)))
    half_size, direction_xy = np.array(rect.size().toTuple()) / 2 + 4, np.array(direction.toTuple())
    centre = anchor.toTuple() + direction_xy / max((np.abs(direction_xy) / half_size).max(), 1e-9)
    inset = half_size + rect.height()
    rect.moveCenter(
        QPointF(*centre.clip(inset, np.maximum(frame.rect.bottomRight().toTuple() - inset, inset)))
    )
    paint_text(painter, rect, _Align.AlignCenter, text, colour)


def paint_ruler(painter: QPainter, frame: SliceFrame, ruler: Ruler) -> None:
    """Paint `ruler` and its length in millimetres, unless both endpoints are outside `frame`."""
    start, end, label_position = map(frame.to_screen, (*ruler.endpoints, ruler.label_position))
    near_end, far_end = sorted((start, end), key=lambda point: QLineF(point, label_position).length())
    if not (frame.rect.contains(start) or frame.rect.contains(end)):
        return
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    for colour, width in ((QColor("black"), 3), (QColor(*ruler.colour), 1.4)):
        painter.setPen(QPen(colour, width))
        painter.drawLine(start, end)
        for point in (start, end):
            painter.drawEllipse(point, 1.8, 1.8)
    painter.setPen(QPen(colour, 1, Qt.PenStyle.DotLine))
    painter.drawLine(near_end, label_position)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
    _paint_tag(
        painter, frame, label_position, near_end - far_end, f"{compute_length_mm(ruler.line):.1f} mm", colour
    )


def paint_mask_outline(
    painter: QPainter, frame: SliceFrame, box: Box, mask: NDArray, index: int, colour: Colour
) -> None:
    """Paint the outline of a cropped 3D mask on one slice.

    Args:
        painter: Active painter on the target device.
        frame: Mapping from the slice to the screen.
        box: Position of `mask` in the case's grid.
        mask: Array with the shape of `box`.
        index: Voxel index of the slice in the case's grid. Nothing is painted if it is outside `box`.
        colour: RGB colour of the outline.
    """
    if box[frame.plane].start <= index < box[frame.plane].stop:
        painter.save()
        painter.setTransform(frame.transform, combine=True)
        painter.translate(*(box[axis].start for axis in frame.plane.axes))
        _paint_outline(painter, Outline(mask.take(index - box[frame.plane].start, frame.plane), colour), 0.75)
        painter.restore()


def paint_content(painter: QPainter, frame: SliceFrame, content: SliceContent) -> None:
    """Paint the image, overlays, rulers and tags of `content` at the position that `frame` gives."""
    painter.save()
    painter.setTransform(frame.transform, combine=True)
    _paint_grey(painter, content.image, content.window)
    for tint in content.tints:
        _paint_tint(painter, tint)
    for outline in content.outlines:
        paint_outline = _paint_dashed_outline if outline.dashed else _paint_outline
        paint_outline(painter, outline, round(painter.device().devicePixelRatioF()))
    painter.restore()
    for ruler in content.rulers:
        paint_ruler(painter, frame, ruler)
    for position, text in content.tags:
        _paint_tag(
            painter, frame, frame.to_screen(position), QPointF(0, -1), text, QColor(*colours.LONG_DIAMETER)
        )


def render_face_texture(content: SliceContent, mask: NDArray) -> NDArray[np.uint8]:
    """Render a slice as a texture for the 3D cutaway.

    Args:
        content: Slice whose image and colour overlays are painted.
        mask: Boolean array indexed [horizontal, vertical]. Pixels outside it are transparent.

    Returns:
        RGBA pixels of shape (vertical, horizontal, 4).
    """
    image = QImage(QSize(*content.image.shape), _Format.Format_RGBA8888)
    image.fill(Qt.GlobalColor.black)
    with QPainter(image) as painter:
        _paint_grey(painter, content.image, content.window)
        for tint in content.tints:
            _paint_tint(painter, tint)
    pixels = np.array(image.constBits(), np.uint8).reshape(*mask.T.shape, 4)
    pixels[..., 3] = 255 * mask.T
    return pixels


def paint_crosshair(painter: QPainter, frame: SliceFrame, cursor: Sequence[int]) -> None:
    """Paint the crosshair at the 3D voxel index `cursor`, with a gap at its centre."""
    position, rect = frame.to_screen([cursor[axis] for axis in frame.plane.axes]), frame.rect
    x, y, gap, margin = position.x(), position.y(), 9, 22
    painter.setPen(_CROSSHAIR_COLOUR)
    for start, stop in ((rect.left() + margin, x - gap), (x + gap, rect.right() - margin)):
        if start < stop:
            painter.drawLine(QLineF(start, y, stop, y))
    for start, stop in ((rect.top() + margin, y - gap), (y + gap, rect.bottom() - margin)):
        if start < stop:
            painter.drawLine(QLineF(x, start, x, stop))


def paint_annotations(painter: QPainter, frame: SliceFrame, title: str = "", caption: str = "") -> None:
    """Paint the orientation letters, the scale bar and the corner texts.

    A view narrower than `_MIN_WIDTH_FOR_TITLE` pixels has no title and no scale bar.

    Args:
        painter: Active painter on the target device.
        frame: Mapping from the slice to the screen.
        title: Text of the top left corner.
        caption: Text of the bottom left corner. If it is too wide, the bottom letter is omitted.
    """
    inner_rect = frame.rect.adjusted(7, 4, -7, -4)
    alignments = (
        *(side | _Align.AlignVCenter for side in (_Align.AlignLeft, _Align.AlignRight)),
        *(side | _Align.AlignHCenter for side in (_Align.AlignTop, _Align.AlignBottom)),
    )
    is_caption_wide = painter.fontMetrics().horizontalAdvance(caption) > inner_rect.width() / 2 - 8
    for letter, alignment in list(zip(frame.orientation_letters, alignments, strict=True))[
        : 3 if is_caption_wide else 4
    ]:
        paint_text(painter, inner_rect, alignment, letter, ORIENTATION_LETTER_COLOUR)
    paint_text(painter, inner_rect, _Align.AlignLeft | _Align.AlignBottom, caption, _TEXT_COLOUR)
    if inner_rect.width() < _MIN_WIDTH_FOR_TITLE:
        return
    title = painter.fontMetrics().elidedText(
        title, Qt.TextElideMode.ElideRight, int(inner_rect.width() / 2 - 14)
    )
    paint_text(painter, inner_rect, _Align.AlignLeft | _Align.AlignTop, title, _TEXT_COLOUR)
    max_length_mm = 0.2 * inner_rect.width() / frame.pixels_per_mm
    bar_length_mm = max(
        (candidate_mm for candidate_mm in (1, 2, 5, 10, 20, 50, 100) if candidate_mm <= max_length_mm),
        default=1,
    )
    right, y = inner_rect.right(), inner_rect.bottom() - 3
    left = right - bar_length_mm * frame.pixels_per_mm
    painter.setPen(SECONDARY_TEXT_COLOUR)
    painter.drawLines(
        [QLineF(left, y, right, y), QLineF(left, y - 3, left, y), QLineF(right, y - 3, right, y)]
    )
    paint_text(
        painter,
        inner_rect.adjusted(0, 0, 0, -8),
        _Align.AlignRight | _Align.AlignBottom,
        f"{bar_length_mm} mm",
        SECONDARY_TEXT_COLOUR,
    )


def render_slice(
    case_state: CaseState,
    display: DisplaySettings,
    item: ResultItem | None,
    layer_name: str,
    plane: Plane,
    index: int,
    size: QSize,
    caption: str = "",
    *,
    focus: Box | None = None,
) -> QImage:
    """Render a slice with its overlays and annotations for print.

    Args:
        case_state: Case whose scans, results and reference are used.
        display: Settings that select the overlay, colours and orientation.
        item: Result to overlay, or None for no result.
        layer_name: Key of the greyscale image in `case_state.layers`.
        plane: Orientation of the slice.
        index: Voxel index of the slice along the axis normal to `plane`.
        size: Logical size. The image has twice as many pixels along each axis.
        caption: Text of the bottom left corner.
        focus: Box to frame, or None for the whole head.
    """
    image = QImage(size * 2, QImage.Format.Format_RGB32)
    image.setDevicePixelRatio(2)
    image.fill(Qt.GlobalColor.black)
    frame = SliceFrame(case_state.case, display, plane, QRectF(0, 0, size.width(), size.height()), focus)
    with QPainter(image) as painter:
        if content := build_slice_content(case_state, display, item, layer_name, plane, index):
            paint_content(painter, frame, content)
        paint_annotations(painter, frame, "", caption)
    image.setDevicePixelRatio(1)
    return image
