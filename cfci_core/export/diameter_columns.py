"""The lesion and diameter columns of `volumes.csv`, which hold only the current definitions."""

from collections.abc import Mapping
from typing import Any

from cfci_core.errors import CfciError
from cfci_core.export.record import Record, StoredRecord
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.io import tables

_DEFINITION_FORMAT = 3
"""The first record format with the current definitions of a lesion and its diameters."""
_MARKER_COLUMN = "overall_long_mm"
"""A column that only tables with the current definitions have."""


def build_diameter_columns(record: Record | None) -> dict[str, Any]:
    """Return the lesion count, the largest diameters of each kind, and the sum of RANO products."""
    lesions = record.lesions if record else ()
    columns: dict[str, Any] = {"lesion_count": record and record.lesion_count}
    for name, pairs in (
        ("ET", [lesion.diameters for lesion in lesions if lesion.diameters]),
        ("FLAIR", [lesion.flair_diameters for lesion in lesions if lesion.flair_diameters]),
    ):
        largest = max(
            pairs, key=lambda pair: (bool(pair.measurable), pair.long_mm * pair.short_mm), default=None
        )
        columns |= {
            f"{name}_{field}": largest and getattr(largest, field)
            for field in ("long_mm", "short_mm", "measurable")
        }
    overall_pairs = [lesion.overall_diameters for lesion in lesions if lesion.overall_diameters]
    overall = max(overall_pairs, key=lambda pair: pair.long_mm * pair.short_mm, default=None)
    return columns | {
        "sum_of_products_mm2": record and record.sum_of_products_mm2,
        _MARKER_COLUMN: overall and overall.long_mm,
        "overall_short_mm": overall and overall.short_mm,
    }


def _move_to_earlier_columns(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return empty diameter columns, and their values in `cells` under the prefix `earlier_`."""
    columns = build_diameter_columns(None)
    return columns | {f"earlier_{name}": cells[name] for name in columns if cells.get(name) not in (None, "")}


def upgrade_orphan_row(row: dict[str, Any]) -> dict[str, Any]:
    """Return a table `row` whose result no longer exists, without earlier definitions in current columns."""
    return row if _MARKER_COLUMN in row else row | _move_to_earlier_columns(row)


def upgrade_diameter_columns(
    results_directory: ResultsDirectory, case_name: str, record: StoredRecord, previous_row: Mapping[str, str]
) -> dict[str, Any]:
    """Return the cells that replace the diameter columns of an earlier release's `record`; none otherwise.

    The case's labels are measured again, and its files are not modified.

    Args:
        results_directory: The directory that contains the labels.
        case_name: The case that `record` describes.
        record: The stored record.
        previous_row: The case's row in the existing table. It is reused if it was already measured again.
    """
    if record.format >= _DEFINITION_FORMAT:
        return {}
    recorded = build_diameter_columns(record)
    volumes = {f"{region}_ml": values.volume_ml for region, values in record.regions.items()}

    def has_cells(cells: Mapping[str, Any]) -> bool:
        return all(
            previous_row.get(name) == str(tables.format_cell(value))
            for name, value in cells.items()
            if value is not None
        )

    # An earlier release that updates the table keeps the marker column, but restores the recorded values.
    if _MARKER_COLUMN in previous_row and has_cells(volumes) and not has_cells(recorded):
        return {name: previous_row.get(name) for name in recorded}
    try:
        return build_diameter_columns(results_directory.measure_stored_labels(case_name, record))
    except CfciError:
        return _move_to_earlier_columns(recorded)
