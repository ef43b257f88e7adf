"""The PDF of a follow-up: findings, curves and tables, then each visit's slices."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.patches import Patch
from numpy.typing import NDArray

from cfci_core.cases.case_files import CaseFiles
from cfci_core.export import follow_up_tables, plots
from cfci_core.export.follow_up_slices import DISPLAYED_MODALITIES, Level, VisitSlice, extract_levels
from cfci_core.export.pdf_layout import LINE_HEIGHT, MARGIN, PAGE_SIZE_INCHES, PdfLayout, shorten_text
from cfci_core.labels import DISPLAY_NAMES, PAPER_COLOURS, Label, Region
from cfci_core.measure.follow_up import Visit
from cfci_core.measure.follow_up_record import FollowUp, TimePoint

_LABEL_OPACITY = 0.45
_TAG_DISTANCE_MM = 9
_TAG_SIZE_MM = (7, 13)  # the width of a character, and the height of a line
_PANELS = [(modality, has_labels) for modality in DISPLAYED_MODALITIES for has_labels in (False, True)]


def _blend_labels(image: NDArray, labels: NDArray) -> NDArray[np.uint8]:
    """Return the grey `image` as RGB, tinted with the colours of `labels`."""
    colours = np.array([(0, 0, 0), *(PAPER_COLOURS[label] for label in Label if label)])
    opacity = _LABEL_OPACITY * (labels > 0)[..., None]
    return (image[..., None] * (1 - opacity) + colours[labels] * opacity).astype(np.uint8)


def find_tag_positions(
    visit_slice: VisitSlice, texts: Mapping[str, str]
) -> dict[str, tuple[NDArray, NDArray]]:
    """Return, by lesion name, the centre of its tag and the lesion's pixel nearest to it.

    A tag takes the position closest to its lesion at which it covers no label and no other tag.

    Args:
        visit_slice: The slice to annotate.
        texts: The tag's text, by lesion name.
    """
    is_occupied, positions = visit_slice.labels > 0, {}
    candidates = np.indices(is_occupied.shape)[:, ::4, ::4].reshape(2, -1).T
    for name, pixels in visit_slice.lesion_pixels.items():
        half_size = np.multiply(_TAG_SIZE_MM, (len(texts[name]) + 1, 1)) // 2
        samples = pixels[:: len(pixels) // 200 + 1]
        distances = np.linalg.norm(candidates[:, None] - samples, axis=2)
        for index in np.argsort(np.abs(distances.min(1) - _TAG_DISTANCE_MM), kind="stable"):
            start, stop = candidates[index] - half_size, candidates[index] + half_size + 1
            box = tuple(map(slice, start, stop))
            if (start >= 0).all() and (stop <= is_occupied.shape).all() and not is_occupied[box].any():
                is_occupied[box] = True
                positions[name] = candidates[index], samples[distances[index].argmin()]
                break
    return positions


def _draw_tags(
    axes: Axes, positions: Mapping[str, tuple[NDArray, NDArray]], texts: Mapping[str, str]
) -> None:
    """Draw each lesion's tag with a line to the lesion."""
    for name, (centre, anchor) in positions.items():
        axes.annotate(
            texts[name],
            tuple(anchor),
            tuple(centre),
            color="white",
            fontsize=6.5,
            ha="center",
            va="center",
            bbox={"boxstyle": "round,pad=0.15", "facecolor": "black", "linewidth": 0},
            arrowprops={"arrowstyle": "-", "color": "white", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 0},
        )


def _draw_visit(all_axes: Sequence[Axes], level: Level, visit_slice: VisitSlice, point: TimePoint) -> None:
    """Draw `_PANELS` for one visit, in radiological orientation."""
    texts = {lesion.name: f"{lesion.name} new" if lesion.new else lesion.name for lesion in point.lesions}
    positions = find_tag_positions(visit_slice, texts)
    for axes, (modality, has_labels) in zip(all_axes, _PANELS, strict=True):
        image = visit_slice.images.get(modality)
        pixels = _blend_labels(
            np.zeros_like(visit_slice.labels) if image is None else image,
            visit_slice.labels * (has_labels and image is not None),
        )
        axes.imshow(pixels.swapaxes(0, 1), origin="lower", interpolation="none")
        axes.invert_xaxis()
        axes.set_axis_off()
        title = (
            f"No {modality} scan" if image is None else f"{modality} with labels" if has_labels else modality
        )
        style: dict[str, Any] = {"color": "white", "fontsize": 6, "transform": axes.transAxes}
        axes.text(0.02, 0.98, title, va="top", **style)
        if image is not None and level.has_orientation:
            axes.text(0.02, 0.02, "R", va="bottom", **style)
            axes.text(0.98, 0.02, "L", va="bottom", ha="right", **style)
        if image is not None and has_labels:
            _draw_tags(axes, positions, texts)


def _add_legend(layout: PdfLayout, follow_up: FollowUp) -> None:
    """Add the colour of each label."""
    titles = {
        label: f"{DISPLAY_NAMES[label.name]} ({label.name})" for label in (Label.ET, Label.NCR, Label.ED)
    }
    if any(point.volume_ml[Region.ET] is None for point in follow_up.time_points):
        titles[Label.ED] += ", or WT if undivided"
    titles[Label.CAVITY] = DISPLAY_NAMES[Label.CAVITY.name]
    handles = [
        Patch(color=tuple(np.divide(PAPER_COLOURS[label], 255)), label=title)
        for label, title in titles.items()
    ]
    layout.add_subfigure(1.4 * LINE_HEIGHT).legend(
        handles=handles,
        loc="center left",
        ncols=len(handles),
        fontsize=7,
        frameon=False,
        borderaxespad=0,
        columnspacing=1.2,
    )


def _add_level(layout: PdfLayout, follow_up: FollowUp, level: Level, title: str) -> None:
    """Add a row of panels for each visit, with `title` and the legend above the first row on each page."""
    width_mm, height_mm = level.slices[0].labels.shape
    panel_width_inches = (1 - 2 * MARGIN) * PAGE_SIZE_INCHES[0] / len(_PANELS)
    row_height = panel_width_inches * min(height_mm / width_mm, 1.25) / PAGE_SIZE_INCHES[1]
    block_height = row_height + 1.5 * LINE_HEIGHT
    for index, (point, visit_slice) in enumerate(zip(follow_up.time_points, level.slices, strict=True)):
        if not index or not layout.has_room(block_height):
            row_count = min(len(level.slices) - index, 4)
            layout.reserve_height(row_count * block_height + 3.5 * LINE_HEIGHT)
            layout.add_paragraphs([title], fontsize=10, weight="bold")
            _add_legend(layout, follow_up)
        visit_title = shorten_text(follow_up_tables.format_visit_title(point), 80)
        layout.add_paragraphs([visit_title + (" (baseline)" if point is follow_up.baseline else "")])
        grid_options = {"wspace": 0.01, "left": 0, "right": 1, "bottom": 0, "top": 1}
        all_axes = layout.add_subfigure(row_height).subplots(1, len(_PANELS), gridspec_kw=grid_options)
        _draw_visit(all_axes, level, visit_slice, point)
    layout.y -= LINE_HEIGHT


def write_follow_up_pdf(
    follow_up: FollowUp, sources: Sequence[CaseFiles], visits: Sequence[Visit], path: Path
) -> None:
    """Write the report to `path`. The same inputs give the same bytes.

    Args:
        follow_up: The measurements.
        sources: The scans of each time point.
        visits: The labels and the registration of each time point.
        path: The PDF file to write.
    """
    levels, last_point = extract_levels(sources, visits), follow_up.time_points[-1]
    with PdfPages(path, metadata={"CreationDate": None}) as pdf:
        layout = PdfLayout(pdf)
        layout.add_paragraphs([f"Follow-up of {follow_up.subject}"], fontsize=14, weight="bold")
        layout.add_paragraphs([headline := follow_up_tables.format_headline(last_point)], weight="bold")
        paragraphs = follow_up_tables.format_findings(follow_up)
        layout.add_paragraphs(filter(None, (text.removeprefix(headline).strip() for text in paragraphs)))
        layout.add_paragraphs(follow_up_tables.format_visit_warnings(follow_up), color="#9a4a00")
        layout.add_paragraphs([follow_up_tables.DISCLAIMER], color="0.35")
        curves = layout.add_subfigure(0.18)
        plots.plot_volume_curves(curves, follow_up)
        curves.subplots_adjust(left=0.04, right=1, bottom=0.28, top=0.88, wspace=0.2)
        layout.add_paragraphs([follow_up_tables.VOLUME_CURVES_CAPTION], fontsize=7, color="0.35")
        layout.add_table("Volumes", follow_up_tables.format_change_table(follow_up))
        layout.add_table("Target lesions", follow_up_tables.format_target_table(follow_up))
        layout.add_table("All lesions", follow_up_tables.format_lesion_table(follow_up))
        for number, level in enumerate(levels, 1):
            title = f"Axial level {number} of {len(levels)}, at z = {level.z_mm:z.0f} mm in the first visit"
            _add_level(layout, follow_up, level, title.replace("-", "\N{MINUS SIGN}"))
        layout.finish_page()
