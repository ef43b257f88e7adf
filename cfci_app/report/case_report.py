"""Content and layout of a case's PDF report."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from html import escape

import numpy as np
from PySide6.QtCore import QPointF, QRectF, QSize, QSizeF
from PySide6.QtGui import QColor, QFont, QImage, QPainter

from cfci_app.model.case_state import CaseState
from cfci_app.model.display import DisplaySettings, Plane
from cfci_app.model.follow_up import FollowUpData
from cfci_app.model.result_item import ResultItem
from cfci_app.model.workspace import Workspace
from cfci_app.render import formatting
from cfci_app.render.bars import build_bars, build_histogram_curves, paint_bars, paint_histogram
from cfci_app.render.comparison import format_comparison_caption, format_comparison_table
from cfci_app.render.findings import CANDIDATE_HEADER, format_candidate_rows, list_warnings
from cfci_app.render.legend import build_legend
from cfci_app.render.painting import render_slice
from cfci_app.report.figure import build_figure_row
from cfci_app.report.methods import format_findings, format_methods
from cfci_app.report.pdf import TEXT_WIDTH, Document
from cfci_app.widgets import format_legend_html
from cfci_core.cases.result import Result
from cfci_core.export import follow_up_tables
from cfci_core.export.record import NOTICE, Status
from cfci_core.labels import DISPLAY_NAMES, SCORED_REGIONS, Region
from cfci_core.measure.focus import find_focus_point
from cfci_core.measure.intensities import format_intensity_table
from cfci_core.modality import Modality

CUTAWAY_SIZE = QSize(336, 275)
_KEY_SLICE_SIZE = QSize(224, 215)
_MONTAGE_SLICE_COUNT = 6
_MAX_LESION_COUNT = 10
_CANDIDATE_COLUMN_COUNT = 5
_EXPLANATION = (
    "Confidence is the mean probability of a region's voxels, and Uncertain the share of them under 0.8. "
    "Expected Dice and the interval say how close an expert's labels are likely to be."
)
_PAGE_BREAK_STYLE = ' style="page-break-before: always"'


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format an HTML table whose first column is left-aligned and whose others are right-aligned."""

    def format_cells(cells: Sequence[str], tag: str) -> str:
        alignments = ["left", *["right"] * (len(cells) - 1)]
        return "".join(
            f'<{tag} align="{alignment}">{escape(cell)}</{tag}>'
            for cell, alignment in zip(cells, alignments, strict=True)
        )

    body = "".join(f"<tr>{format_cells(cells, 'td')}</tr>" for cells in rows)
    head = f"<thead><tr>{format_cells(header, 'th')}</tr></thead>"
    return f'<table width="100%" cellspacing="0" cellpadding="2">{head}{body}</table>'


def _build_image_grid(
    document: Document,
    images: Sequence[QImage],
    column_count: int,
    titles: Sequence[str] = (),
    cell_width: int = 0,
) -> str:
    """Add `images` to `document`, and return an HTML table of them with `column_count` columns."""
    cells = [
        f"<td>{document.add_image(image, (cell_width or TEXT_WIDTH // column_count) - 3)}</td>"
        for image in images
    ]
    header_cells = "".join(f'<td align="center"><small>{escape(title)}</small></td>' for title in titles)
    rows = filter(
        None,
        [
            header_cells,
            *("".join(cells[start : start + column_count]) for start in range(0, len(cells), column_count)),
        ],
    )
    return f'<table cellspacing="0" cellpadding="1">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'


def _format_paragraphs(lines: Iterable[str], css_class: str = "") -> str:
    return "".join(
        f'<p class="{css_class}" style="white-space: pre-wrap">{escape(line)}</p>' for line in lines
    )


def _format_case_details(case_state: CaseState, item: ResultItem, result: Result) -> str:
    """Format the line under the title: case details, review status, model and date."""
    model = result.origin.model
    status = "Corrected by hand" if result.is_edited else "Automatic" if model.provenance else "Imported"
    parts = [
        *case_state.case.files.details.values(),
        f"{status}, accepted" if case_state.session.get_item_status(item) is Status.ACCEPTED else status,
        f"model {model.name}" + (f", for {model.scope}" if model.scope else "")
        if model.provenance
        else model.name,
        "post-treatment scan" if case_state.session.is_post_treatment else "",
        str(date.today()),
    ]
    return _format_paragraphs([" · ".join(filter(None, parts))], "quiet")


def _render_chart(size: QSize, paint: Callable[[QPainter, QRectF], None]) -> QImage:
    """Call `paint` on a white image of logical `size`, at three times that resolution."""
    image = QImage(size * 3, QImage.Format.Format_RGB32)
    image.setDevicePixelRatio(3)
    image.fill(QColor("white"))
    font = QFont()
    font.setPixelSize(11)
    with QPainter(image) as painter:
        painter.setFont(font)
        paint(painter, QRectF(QPointF(), QSizeF(size)))
    image.setDevicePixelRatio(1)
    return image


def _find_key_voxel(case_state: CaseState, item: ResultItem, result: Result) -> list[int]:
    """Return a voxel index on the slice of the tumour's first diameters, else at `find_focus_point`."""
    diameters = (
        item.lesions[0].displayed_diameters[0]
        if item.lesions and item.lesions[0].displayed_diameters
        else None
    )
    return list(
        case_state.find_nearest_voxel(
            diameters.interior_point
            if diameters
            else find_focus_point(result)
            or case_state.case.anchor.cropped_volume.grid.compute_corners().mean(0)
        )
    )


def _build_overview_section(
    document: Document, item: ResultItem, display: DisplaySettings, cutaway_image: QImage | None
) -> str:
    """Return HTML with the 3D cutaway next to the volume chart and the location."""
    bars = build_bars(item, display.colours)
    chart = _render_chart(
        QSize(330, 20 * len(bars)),
        lambda painter, rect: paint_bars(painter, rect, bars, QColor("black"), QColor("#555")),
    )
    heading = (
        f"Volumes, with {formatting.format_coverage(item.result)} intervals"
        if item.result and item.result.estimator
        else "Volumes"
    )
    right_cell = f"<h3>{heading}</h3><p>{document.add_image(chart, 330)}</p>"
    if location := item.location:
        right_cell += (
            "<h3>Location</h3>"
            + _format_paragraphs([formatting.format_location(location)])
            + _format_paragraphs(
                [f"{location.atlas}: {formatting.format_fractions(location.regions, 5)}"], "quiet"
            )
        )
    left_cell = (
        f'<td width="{CUTAWAY_SIZE.width() + 10}">'
        f"{document.add_image(cutaway_image, CUTAWAY_SIZE.width())}</td>"
        if cutaway_image
        else ""
    )
    return f'<table cellspacing="0" cellpadding="1"><tr>{left_cell}<td>{right_cell}</td></tr></table>'


def _render_key_slices(
    case_state: CaseState, display: DisplaySettings, item: ResultItem, voxel: Sequence[int]
) -> list[QImage]:
    """Render the three orthogonal slices through `voxel`."""
    use_flair = not item.lesions or item.lesions[0].flair_diameters
    layer_name = (
        Modality.FLAIR
        if use_flair and Modality.FLAIR in case_state.layers
        else case_state.case.anchor_modality
    )
    return [
        render_slice(
            case_state,
            display,
            item,
            layer_name,
            plane,
            voxel[plane],
            _KEY_SLICE_SIZE,
            f"{plane.name.capitalize()} · {layer_name}",
            focus=case_state.focus,
        )
        for plane in Plane
    ]


def _build_modalities_section(
    document: Document, case_state: CaseState, display: DisplaySettings, item: ResultItem, axial_index: int
) -> str:
    """Return HTML with one axial slice of every modality, without and with labels."""
    scan_display, modalities = (
        replace(display, diameters=False, brain_mask=False),
        list(case_state.case.scans),
    )
    images = [
        render_slice(
            case_state,
            replace(scan_display, labels_on=show_labels),
            item,
            modality,
            Plane.AXIAL,
            axial_index,
            QSize(190, 215),
        )
        for show_labels in (False, True)
        for modality in modalities
    ]
    scan_names = "; ".join(f"{modality}: {scan.name}" for modality, scan in case_state.case.scans.items())
    image_grid = _build_image_grid(document, images, len(modalities), modalities, TEXT_WIDTH // len(Modality))
    return (
        f"<h2{_PAGE_BREAK_STYLE}>Each scan, without and with labels</h2>{image_grid}"
        f"{_format_paragraphs([scan_names], 'quiet')}"
    )


def _format_region_table(item: ResultItem, result: Result) -> str:
    assert item.statistics is not None
    rows = [
        (f"{DISPLAY_NAMES[region]} ({region})", *formatting.format_region_row(item.statistics[region]))
        for region in result.regions
    ]
    if cavity_ml := item.cavity_ml:
        rows.append((DISPLAY_NAMES["CAVITY"], formatting.format_millilitres(cavity_ml)))
    return _format_table(("Region", *formatting.format_region_header(result)), rows)


def _build_lesions_section(item: ResultItem, result: Result) -> str:
    lesions = item.lesions or ()
    rows = [cells for _, cells in formatting.format_lesion_rows(lesions[:_MAX_LESION_COUNT], result)]
    notes = _format_paragraphs([formatting.format_lesion_notes(lesions)], "quiet")
    return (
        f"<h2>Lesions: {len(lesions)}</h2>{_format_table(formatting.LESION_HEADER, rows)}{notes}"
        if rows
        else ""
    )


def _build_candidates_section(
    document: Document, case_state: CaseState, display: DisplaySettings, item: ResultItem, result: Result
) -> str:
    """Return HTML with a table of the pending candidates, and an axial slice through each."""
    if not (rows := format_candidate_rows(result)):
        return ""
    images = []
    for candidate, (name, *_) in zip(result.candidates, rows, strict=True):
        preferred_layer = (
            Modality.T1CE if 2 * candidate.enhancing_ml > candidate.volume_ml else Modality.FLAIR
        )
        layer_name = (
            preferred_layer if preferred_layer in case_state.layers else case_state.case.anchor_modality
        )
        images.append(
            render_slice(
                case_state,
                replace(display, diameters=False),
                item,
                layer_name,
                Plane.AXIAL,
                case_state.find_nearest_voxel(candidate.centre)[Plane.AXIAL],
                QSize(170, 170),
                f"{name} · {layer_name}",
                focus=candidate.box,
            )
        )
    return (
        f"<h2>Candidates, not accepted: {len(rows)}</h2>{_format_table(CANDIDATE_HEADER, rows)}"
        + _build_image_grid(document, images, _CANDIDATE_COLUMN_COUNT)
    )


def _build_scores_and_intensities_section(
    document: Document, item: ResultItem, display: DisplaySettings
) -> str:
    """Return HTML with the scores against the reference and the statistics of additional images."""
    html = ""
    if scores := formatting.format_score_rows(item):
        rows = [(name, *cells) for name, cells in zip(("Dice", "HD95 (mm)"), scores, strict=True)]
        html += "<h2>Against the reference labels</h2>" + _format_table(("", *SCORED_REGIONS), rows)
    for name, intensities in item.intensities.items():
        if intensities:
            curves, value_range = build_histogram_curves(intensities, display.colours)
            chart = _render_chart(
                QSize(TEXT_WIDTH // 2, 80), partial(paint_histogram, curves=curves, value_range=value_range)
            )
            html += f"<h2>{escape(name)}, in its own units</h2>"
            html += _format_table(*format_intensity_table(intensities))
            html += f"<p>{document.add_image(chart, TEXT_WIDTH // 2)}</p>"
    return html


def _build_visit_grid(
    document: Document, follow_up: FollowUpData, display: DisplaySettings, axial_index: int
) -> str:
    """Return an HTML image grid with the same axial slice of every visit."""
    visit_display, visits = replace(display, diameters=False), follow_up.visits
    layer_name = next(
        (
            modality
            for modality in (Modality.T1CE, Modality.FLAIR)
            if all(modality in visit.layers for visit in visits)
        ),
        Modality.T1,
    )
    images = [
        render_slice(
            visit,
            visit_display,
            displayed_item,
            layer_name,
            Plane.AXIAL,
            axial_index,
            _KEY_SLICE_SIZE,
            f"{displayed_item.name} · {layer_name}",
            focus=visits[0].focus,
        )
        for visit in visits
        if (displayed_item := visit.session.displayed_item)
    ]
    return _build_image_grid(document, images, min(max(len(images), 3), _MONTAGE_SLICE_COUNT))


def _build_follow_up_section(
    document: Document, follow_up: FollowUpData, display: DisplaySettings, axial_index: int
) -> str:
    return (
        f"<h2{_PAGE_BREAK_STYLE}>Follow-up</h2>{_format_paragraphs(follow_up_tables.format_findings(follow_up.measurements))}"
        f"{_build_visit_grid(document, follow_up, display, axial_index)}"
        f"<p>{document.add_image(follow_up.volume_plot, TEXT_WIDTH - 4)}</p>"
        f"{_format_table(*follow_up_tables.format_change_table(follow_up.measurements))}"
        f"<p></p>{_format_table(*follow_up_tables.format_lesion_table(follow_up.measurements))}"
        + _format_paragraphs(follow_up_tables.format_visit_warnings(follow_up.measurements), "warning")
        + _format_paragraphs([follow_up_tables.DISCLAIMER], "quiet")
    )


def _build_montage_section(
    document: Document, case_state: CaseState, display: DisplaySettings, item: ResultItem, result: Result
) -> str:
    """Return HTML with evenly spaced axial slices through the labels, or the brain without any."""
    axial_range = (result.box or case_state.case.anchor.foreground.box)[Plane.AXIAL]
    axial_indices = np.unique(
        np.linspace(axial_range.start, axial_range.stop - 1, _MONTAGE_SLICE_COUNT + 2)[1:-1]
        .round()
        .astype(int)
    )
    layer_name = Modality.FLAIR if Modality.FLAIR in case_state.layers else next(iter(case_state.layers))
    montage_display = replace(display, diameters=False, brain_mask=False)
    images = [
        render_slice(
            case_state,
            montage_display,
            item,
            layer_name,
            Plane.AXIAL,
            axial_index,
            QSize(170, 200),
            str(axial_index + 1),
            focus=case_state.focus if result.box else None,
        )
        for axial_index in axial_indices
    ]
    subject = "tumour" if result.has_tumour else "cavity" if result.box else "brain"
    return f"<h2>Through the {subject}, on {layer_name}</h2>" + _build_image_grid(
        document, images, _MONTAGE_SLICE_COUNT
    )


def _build_comparison_section(
    document: Document, workspace: Workspace, case_state: CaseState, display: DisplaySettings
) -> str:
    row = build_figure_row(workspace, case_state, display)
    return (
        "<h2>Comparison of models</h2>"
        + _build_image_grid(document, list(row.images.values()), len(row.images), list(row.headings.values()))
        + _format_table(*format_comparison_table(workspace, case_state, Region.WT))
        + _format_paragraphs(
            [
                format_comparison_caption(case_state),
                *(f"{row.headings[key]}: {text}" for key, text in row.captions.items()),
            ],
            "quiet",
        )
    )


def _build_pinned_section(document: Document, title: str, image: QImage) -> str:
    image_tag = document.add_image(image, min(TEXT_WIDTH - 4, 400 * image.width() / image.height()))
    return f"<h2>Pinned: {escape(title)}</h2><p>{image_tag}</p>"


def build_case_report(workspace: Workspace, case_state: CaseState, cutaway_image: QImage | None) -> Document:
    """Build the report of a case's displayed result.

    Args:
        workspace: Source of the display preferences, the follow-up and the comparison. The last two are
            included only for the current case.
        case_state: Case whose displayed result has already been measured.
        cutaway_image: 3D rendering of the result, or None to omit it.
    """
    assert case_state.session.displayed_item is not None and case_state.result is not None
    item, result, case, is_current_case = (
        case_state.session.displayed_item,
        case_state.result,
        case_state.case,
        case_state is workspace.current,
    )
    # The report shows every label, regardless of the visibility and zoom settings on screen.
    inherited_settings = ("plane", "layer", "outlined_labels", "colour_blind", "neurological")
    display = DisplaySettings(
        reference=False,
        brain_mask=False,
        **{name: getattr(workspace.display, name) for name in inherited_settings},
    )
    document = Document(f"Tumour segmentation: {case.name}", f"{NOTICE}  {case.name}")
    orientation_note = f"(The patient's left is on the {'left' if display.neurological else 'right'}.)"
    voxel, follow_up = _find_key_voxel(case_state, item, result), workspace.follow_up.data
    methods_paragraph, *citations = format_methods(
        result, item, skull_stripped=case_state.brain_mask is not None
    )
    document.parts = [
        f"<h1>{escape(case.name)}</h1>",
        _format_case_details(case_state, item, result),
        _format_paragraphs(["Synthetic case: not a real patient."], "warning") if case.is_synthetic else "",
        _format_paragraphs([format_findings(item)], "findings"),
        _format_paragraphs(
            (f"Warning: {text}" for text in list_warnings(case_state.session, result)), "warning"
        ),
        _build_overview_section(document, item, display, cutaway_image) if result.box else "",
        _build_image_grid(document, _render_key_slices(case_state, display, item, voxel), 3),
        f"<p>{format_legend_html(build_legend(case_state, display))} &nbsp; {orientation_note}</p>",
        _format_region_table(item, result) if result.has_tumour else "",
        _format_paragraphs(
            [" ".join([*formatting.list_caveats(result), _EXPLANATION * result.has_tumour])], "quiet"
        ),
        _build_lesions_section(item, result),
        _build_candidates_section(document, case_state, display, item, result),
        "<h2>Notes</h2>" + _format_paragraphs([notes])
        if (notes := case_state.session.review.notes).strip()
        else "",
        _build_modalities_section(document, case_state, display, item, voxel[Plane.AXIAL]),
        _build_montage_section(document, case_state, display, item, result),
        _build_scores_and_intensities_section(document, item, display),
        _build_follow_up_section(document, follow_up, display, voxel[Plane.AXIAL])
        if follow_up and is_current_case and item is case_state.session.primary
        else "",
        _build_comparison_section(document, workspace, case_state, display)
        if case_state.session.compared_items and is_current_case
        else "",
        *(_build_pinned_section(document, pin.title, pin.image) for pin in case_state.session.pins),
        "<h2>Methods</h2>" + _format_paragraphs([methods_paragraph]) + _format_paragraphs(citations, "quiet"),
    ]
    return document
