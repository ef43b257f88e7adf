"""Display tables and text of a follow-up, shared by the terminal, the window and the reports."""

import re
from collections.abc import Iterable
from pathlib import Path

from cfci_core.io.files import sanitize_file_name
from cfci_core.labels import SCORED_REGIONS, Region
from cfci_core.measure.assessment import format_percent, format_volume
from cfci_core.measure.comparison import Table
from cfci_core.measure.follow_up_record import FollowUp, TimePoint
from cfci_core.measure.tracking import TrackedLesion

DISCLAIMER = (
    "These are measurements, not a response assessment, which also weighs steroids, symptoms and a "
    "confirming scan. Check every mask: treatment effects resemble tumour. "
    "A change marked ≈ is within rescan noise."
)
VOLUME_CURVES_CAPTION = (
    "The dashed line marks the baseline, and the grey band is rescan noise around its volume. "
    "Open circles are visits before it."
)
_UNKNOWN = "–"


def _use_minus_signs(text: str) -> str:
    """Return `text` with a minus sign in place of each hyphen that starts a number."""
    return re.sub(r"(?<!\S)-(?=\d)|(?<=\()-(?=\d)", "\N{MINUS SIGN}", text)


def _format_change(point: TimePoint, prefix: str, region: Region) -> str:
    """Format the volume change in the fields that start with `prefix`, with "≈" if it is within noise."""
    change_ml, percent, is_beyond_noise = (
        getattr(point, prefix + key)[region] for key in ("change_ml", "change_percent", "beyond_noise")
    )
    if change_ml is None:
        return _UNKNOWN
    text = f"{change_ml:+z.1f} mL" + ("" if percent is None else f" ({format_percent(percent)})")
    return _use_minus_signs(text) + ("" if is_beyond_noise else " ≈")


def _format_diameters(pairs: Iterable[tuple[float, float]]) -> str:
    """Format (long, short) `pairs` in mm, or return "" if there are none."""
    text = ", ".join(f"{long_mm:.0f} × {short_mm:.0f}" for long_mm, short_mm in pairs)
    return text and f"{text} mm"


def format_visit_title(point: TimePoint) -> str:
    """Return the visit name of `point`, followed by its day if known."""
    return point.visit if point.day is None else f"{point.visit}, day {point.day}"


def format_change_table(follow_up: FollowUp) -> Table:
    """Return a table of volumes and their changes, with a row per visit and region."""
    baseline_index, rows = follow_up.baseline_index, []
    first_visit_titles = ["Against first visit"] if baseline_index else []
    header = [
        "Visit",
        "Region",
        "Volume",
        "Against baseline",
        "Against nadir",
        "Rescan noise",
        *first_visit_titles,
    ]
    for index, point in enumerate(follow_up.time_points):
        for region in SCORED_REGIONS:
            if (volume_ml := point.volume_ml[region]) is None:
                continue
            changes = ["baseline" if index == baseline_index else "", "", ""]
            if index > baseline_index:
                noise_ml = point.baseline_noise_ml[region]
                changes = [
                    _format_change(point, "baseline_", region),
                    _format_change(point, "baseline_nadir_", region),
                    _UNKNOWN if noise_ml is None else f"±{noise_ml:.1f} mL",
                ]
            if baseline_index:
                changes.append(_format_change(point, "", region) if index else "")
            title = format_visit_title(point) if region is Region.WT else ""
            rows.append([title, region, format_volume(volume_ml), *changes])
        if point.cavity_ml:
            rows.append(["", "Cavity", format_volume(point.cavity_ml), *[""] * (len(header) - 3)])
    return header, rows


def format_target_table(follow_up: FollowUp) -> Table:
    """Return a table with a row per visit and target. The sum is in the last row of each region."""
    rows = []
    for point in follow_up.time_points[follow_up.baseline_index :]:
        targets = sorted(point.targets, key=lambda target: (target.region, target.names))
        for index, target in enumerate(targets):
            region, sums = target.region, ["", "", ""]
            if all(other.region is not region for other in targets[index + 1 :]):
                percents = (
                    point.target_products_change_percent[region],
                    point.target_products_nadir_change_percent[region],
                )
                changes = [
                    "from 0" if value is None else _use_minus_signs(format_percent(value))
                    for value in percents
                ]
                sums = [
                    f"{point.target_products_mm2[region]:.0f} mm²",
                    *(["baseline", ""] if point is follow_up.baseline else changes),
                ]
            rows.append(
                [
                    "" if index else format_visit_title(point),
                    "+".join(target.names),
                    f"{region}, {target.method}",
                    _format_diameters(target.diameters_mm) or "absent",
                    *sums,
                ]
            )
    return [
        "Visit",
        "Target",
        "Measured",
        "Diameters",
        "Sum of products",
        "Against baseline",
        "Against nadir",
    ], rows


def format_lesion_name(lesion: TrackedLesion) -> str:
    """Return the name of `lesion`, followed by "(new)" or "(target)" where that applies."""
    return lesion.name + (" (new)" if lesion.new else " (target)" if lesion.target else "")


def format_lesion_size(lesion: TrackedLesion) -> str:
    """Return the volume and the diameters of `lesion`, with the region that they measure."""
    size = (
        f"{format_volume(lesion.enhancing_ml)} of ET"
        if lesion.enhancing_ml
        else f"{format_volume(lesion.volume_ml)} of WT"
    )
    diameters = (
        _format_diameters([(lesion.long_mm, lesion.short_mm)]) if lesion.measurable else "not measurable"
    )
    return f"{size}, {diameters}"


def format_lesion_table(follow_up: FollowUp) -> Table:
    """Return a table of tracked lesions, with a row per visit and lesion."""
    return ["Visit", "Lesion", "Volume", "ET volume", "RANO diameters", "Measurable", "Overall diameters"], [
        [
            "" if lesion_index else format_visit_title(point),
            format_lesion_name(lesion),
            f"{'TC' if lesion.enhancing else 'WT'} {format_volume(lesion.volume_ml)}",
            format_volume(lesion.enhancing_ml) if lesion.enhancing_ml else _UNKNOWN,
            f"{'ET' if lesion.enhancing else 'WT'} {_format_diameters([(lesion.long_mm, lesion.short_mm)])}",
            "yes" if lesion.measurable else "no",
            _format_diameters(filter(None, [lesion.overall_diameters_mm])) or _UNKNOWN,
        ]
        for point in follow_up.time_points
        for lesion_index, lesion in enumerate(point.lesions)
    ]


def format_headline(point: TimePoint) -> str:
    """Return the visit's title and its headline."""
    return f"{format_visit_title(point)}: {_use_minus_signs(point.headline)}"


def format_baseline(follow_up: FollowUp) -> str:
    """Return the baseline with the reason for it, and the targets."""
    names = ", ".join(name for target in follow_up.baseline.targets for name in target.names) or "none"
    return f"Baseline: {follow_up.baseline.visit}, {follow_up.baseline_reason}. Target lesions: {names}."


def format_resection(follow_up: FollowUp) -> str:
    """Return the extent of resection, or "" if no visit precedes a surgery."""
    if (resection := follow_up.resection) is None:
        return ""
    parts = [
        f"residual {title} {format_volume(volume_ml)}"
        + ("" if percent is None else f" ({percent:.0f}% of the volume before)")
        for title, volume_ml, percent in (
            ("ET", resection.residual_et_ml, resection.residual_et_percent),
            (
                "non-enhancing WT",
                resection.residual_non_enhancing_ml,
                resection.residual_non_enhancing_percent,
            ),
        )
        if volume_ml is not None
    ]
    parts.append(
        f"cavity {format_volume(resection.cavity_ml)}"
        if resection.cavity_ml
        else "no cavity is labelled, so the residual volumes may include it"
    )
    volumes = ", ".join(parts)
    classification = (
        f"The volumes are in RANO-resect class {resection.rano_resect_class}, which is defined for a scan "
        "within 72 hours of surgery."
        if resection.rano_resect_class
        else f"No RANO-resect class: {resection.no_class_reason}."
    )
    return f"Extent of resection, {resection.before} to {resection.after}: {volumes}. {classification}"


def format_visit_findings(point: TimePoint) -> str:
    """Return the headline of `point`, followed by the thresholds that it omits."""
    omitted = "; ".join(text for text in point.thresholds_reached if text not in point.headline)
    return format_headline(point) + (omitted and f" Also reached: {_use_minus_signs(omitted)}.")


def format_findings(follow_up: FollowUp) -> list[str]:
    """Return paragraphs on the last visit, the baseline, the resection, and then the other tested visits."""
    *earlier_points, last_point = follow_up.time_points
    earlier_findings = [
        format_visit_findings(point)
        for index, point in enumerate(earlier_points)
        if index > follow_up.baseline_index or point.thresholds_reached
    ]
    summary = format_visit_findings(last_point), format_baseline(follow_up), format_resection(follow_up)
    return [*filter(None, summary), *earlier_findings]


def format_visit_warnings(follow_up: FollowUp) -> list[str]:
    """Return the warnings of all visits, each prefixed with its visit name."""
    return [f"{point.visit}: {text}" for point in follow_up.time_points for text in point.warnings]


def get_follow_up_paths(output_directory: Path, subject: str) -> list[Path]:
    """Return the JSON, CSV and PDF paths for `subject` in `output_directory`, in that order."""
    return [
        output_directory / f"{sanitize_file_name(subject)}_follow-up.{extension}"
        for extension in ("json", "csv", "pdf")
    ]
