"""Volume bar charts and intensity histograms, shared by the window and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPen

from cfci_app.model.result_item import ResultItem
from cfci_app.render import formatting
from cfci_core.labels import REGION_LABELS, SCORED_REGIONS, Colour, Label, Region, contains_subregions
from cfci_core.measure.intensities import IntensityStatistics


@dataclass(frozen=True)
class Bar:
    """Stacked bar of one region's volume, with an optional interval in millilitres."""

    name: str
    segments: tuple[tuple[Colour, float], ...]
    """Colour and volume in millilitres of each label in the region."""
    annotation: str = ""
    interval: tuple[float, float] | None = None

    @property
    def volume_ml(self) -> float:
        """Total volume of the bar's segments."""
        return sum(segment_ml for _, segment_ml in self.segments)


def build_bars(item: ResultItem, colours: Mapping[Label, Colour]) -> list[Bar]:
    """Build one volume bar for each region of a result.

    While a draft changes the volumes, each bar is annotated with its change instead of its interval.

    Args:
        item: Result to chart.
        colours: RGB colour of each label.

    Returns:
        The bars, or an empty list if `item` has not been measured yet.
    """
    result, statistics = item.result, item.statistics
    if result is None or statistics is None:
        return []
    changes_ml = item.draft.voxel_count_changes * result.grid.voxel_ml if item.draft else np.zeros(len(Label))
    has_subregions = contains_subregions(result.regions)
    volumes_ml = (
        {label: statistics[Region[label.name]].volume_ml or 0 for label in REGION_LABELS[Region.WT]}
        if has_subregions
        else {Label.ED: statistics[Region.WT].volume_ml or 0}
    )
    volumes_ml[Label.CAVITY] = item.cavity_ml
    labels_by_region: dict[str, Sequence[Label]] = {
        region: [
            label
            for label in (Label.ET, Label.NCR, Label.ED)
            if label in REGION_LABELS[region] and label in volumes_ml
        ]
        for region in (*SCORED_REGIONS, Region.NCR, Region.ED)
        if region in result.regions
    }
    if volumes_ml[Label.CAVITY] or changes_ml[Label.CAVITY]:
        labels_by_region["Cavity"] = [Label.CAVITY]
    bars = []
    for name, region_labels in labels_by_region.items():
        interval = (
            statistics[Region(name)].volume_interval_ml
            if name in statistics and not changes_ml.any()
            else None
        )
        change_ml = changes_ml[list(region_labels)].sum()
        annotation = (
            formatting.format_interval(interval)
            if interval
            else formatting.format_signed(change_ml)
            if abs(change_ml) > 1e-9
            else ""
        )
        bars.append(
            Bar(
                name,
                tuple(
                    (colours[label], max(volumes_ml[label] + changes_ml[label], 0)) for label in region_labels
                ),
                annotation,
                interval,
            )
        )
    return bars


def paint_bars(
    painter: QPainter, rect: QRectF, bars: Sequence[Bar], text_colour: QColor, annotation_colour: QColor
) -> None:
    """Paint a horizontal bar chart with error bars.

    Args:
        painter: Active painter on the target device.
        rect: Area of the chart, divided equally among the bars.
        bars: Bars from top to bottom. They share one scale.
        text_colour: Colour of the names, volumes and error bars.
        annotation_colour: Colour of the text to the right of each bar.
    """
    digit_width, row_height = painter.fontMetrics().horizontalAdvance("0"), rect.height() / max(len(bars), 1)
    max_volume_ml = max([1e-9, *(max(bar.volume_ml, bar.interval[1] if bar.interval else 0) for bar in bars)])
    bar_left, bar_right = rect.left() + 15.5 * digit_width, rect.right() - 12 * digit_width
    pixels_per_ml, vertical_centre = (bar_right - bar_left) / max_volume_ml, Qt.AlignmentFlag.AlignVCenter
    for row_index, bar in enumerate(bars):
        row_rect = QRectF(rect.left(), rect.top() + row_index * row_height, rect.width(), row_height)
        painter.setPen(text_colour)
        painter.drawText(row_rect, vertical_centre, bar.name)
        volume_text = f"{formatting.format_millilitres(bar.volume_ml)} mL"
        painter.drawText(
            row_rect.adjusted(0, 0, bar_left - digit_width - row_rect.right(), 0),
            vertical_centre | Qt.AlignmentFlag.AlignRight,
            volume_text,
        )
        x, y = bar_left, row_rect.center().y()
        for colour, volume_ml in bar.segments:
            painter.fillRect(
                QRectF(x, y - 0.3 * row_height, volume_ml * pixels_per_ml, 0.6 * row_height), QColor(*colour)
            )
            x += volume_ml * pixels_per_ml
        if bar.interval:
            low_x, high_x = (bar_left + volume_ml * pixels_per_ml for volume_ml in bar.interval)
            painter.setPen(QPen(text_colour, row_height / 14))
            painter.drawLines(
                [
                    QLineF(low_x, y, high_x, y),
                    *(
                        QLineF(cap_x, y - row_height / 5, cap_x, y + row_height / 5)
                        for cap_x in (low_x, high_x)
                    ),
                ]
            )
        painter.setPen(annotation_colour)
        painter.drawText(row_rect, vertical_centre | Qt.AlignmentFlag.AlignRight, bar.annotation)


def paint_histogram(
    painter: QPainter,
    rect: QRectF,
    curves: Sequence[tuple[Colour, Sequence[float]]],
    value_range: tuple[float, float],
    highlighted_range: tuple[float, float] = (0, 0),
) -> None:
    """Paint histograms within `rect`, each normalised to the full plot height.

    `curves` holds a colour and the bin counts for each histogram, and `value_range` the intensities at the
    left and right edges. The intensities in `highlighted_range` get a shaded background.
    """
    plot_rect = rect.adjusted(0, 2, 0, -painter.fontMetrics().height())
    left, right = np.interp(highlighted_range, value_range, (plot_rect.left(), plot_rect.right()))
    painter.fillRect(
        QRectF(left, plot_rect.top(), right - left, plot_rect.height()), QColor(110, 160, 255, 45)
    )
    painter.setPen(QColor("#8a93a5"))
    for value, alignment in zip(
        value_range, (Qt.AlignmentFlag.AlignLeft, Qt.AlignmentFlag.AlignRight), strict=True
    ):
        painter.drawText(rect, alignment | Qt.AlignmentFlag.AlignBottom, formatting.format_intensity(value))
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    for colour, counts in curves:
        heights = plot_rect.bottom() - np.divide(counts, max(*counts, 1e-9)) * plot_rect.height()
        points = map(
            QPointF, np.linspace(plot_rect.left(), plot_rect.right(), len(counts)), heights, strict=True
        )
        painter.setPen(QPen(QColor(*colour), 1.3))
        painter.setBrush(QColor(*colour, 50))
        painter.drawPolygon([plot_rect.bottomLeft(), *points, plot_rect.bottomRight()])


def build_histogram_curves(
    intensities: Mapping[Region, IntensityStatistics], colours: Mapping[Label, Colour]
) -> tuple[list[tuple[Colour, Sequence[float]]], tuple[float, float]]:
    """Return the `curves` and `value_range` arguments of `paint_histogram` for per-region `intensities`.

    There is one curve for each label, or one for WT if the result has no subregions.
    """
    by_label = {
        Label[region]: statistics for region, statistics in intensities.items() if region in Label.__members__
    }
    edges = intensities[Region.WT].histogram_edges
    curves = (by_label or {Label.ED: intensities[Region.WT]}).items()
    return [(colours[label], statistics.histogram_ml) for label, statistics in curves], (edges[0], edges[-1])
