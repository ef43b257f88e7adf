"""`volumes.csv`: one row per case in a results directory. User-added columns are preserved."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cfci_core.cases.result import RegionStatistics
from cfci_core.errors import CfciError
from cfci_core.export.diameter_columns import (
    build_diameter_columns,
    upgrade_diameter_columns,
    upgrade_orphan_row,
)
from cfci_core.export.record import Record, Status
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.superseded import move_to_backup
from cfci_core.io import tables
from cfci_core.labels import SCORED_REGIONS, Region
from cfci_core.measure.atlas import LOBES
from cfci_core.measure.location import Location

VOLUMES_TABLE_NAME = "volumes.csv"
Row = dict[str, Any]


def build_table_row(
    case_name: str, details: Mapping[str, str], status: str, record: Record | None, error: str = ""
) -> Row:
    """Return the row of `volumes.csv` for one case.

    Args:
        case_name: The value of the `case` column.
        details: Supplies `subject` and `time_point`, if known.
        status: A `Status` value.
        record: The case's JSON record, or None to leave the measurements empty.
        error: The reason why the case failed, if it did.
    """
    row: Row = {"case": case_name}
    row |= {key: details.get(key, "") for key in ("subject", "time_point")}
    row["status"] = status
    regions = record.regions if record else dict.fromkeys(Region, RegionStatistics())
    row |= {f"{region}_ml": values.volume_ml for region, values in regions.items()}
    row |= {"cavity_ml": record and record.cavity_ml, "side": regions[Region.WT].side}
    row |= {f"{region}_confidence": values.confidence for region, values in regions.items()}
    for region, values in regions.items():
        low, high = values.volume_interval_ml or (None, None)
        row |= {f"{region}_low_ml": low, f"{region}_high_ml": high}
    row |= {f"{region}_expected_dice": regions[region].expected_dice for region in SCORED_REGIONS}
    row |= {"edited": record and record.edited, "model": record and record.model.name}
    row |= {"warnings": " ".join(record.warnings if record else ()), "error": error}
    return (
        row
        | build_diameter_columns(record)
        | _build_location_columns(record.location if record else None)
        | {key: record and getattr(record, key) for key in ("candidate_count", "candidates_ml")}
        | (_build_intensity_columns(record) if record else {})
    )


def _build_intensity_columns(record: Record) -> Row:
    return {
        f"{region}_{key} of {name}": value
        for name, regions in record.images.items()
        for region, summary in regions.items()
        for key, value in (
            {"mean": summary.mean, "sd": summary.sd}
            | {f"p{percentile}": intensity for percentile, intensity in summary.percentiles.items()}
        ).items()
    }


def _build_location_columns(location: Location | None) -> Row:
    row: Row = {
        "location": location and location.text,
        "crosses_midline": location and location.crosses_midline,
    }
    row |= dict(
        zip(("mni_x", "mni_y", "mni_z"), location.centre_mni if location else [None] * 3, strict=True)
    )
    return row | {f"{lobe}_share": location and location.lobes.get(lobe) for lobe in LOBES}


def read_volumes_table(directory: Path) -> dict[str, Row]:
    """Return the rows of `volumes.csv` in `directory` by case name, with cells as unparsed strings.

    The mapping is empty if the file does not exist.

    Raises:
        CfciError: If the file is unreadable or lacks the columns of a volumes table.
    """
    path = directory / VOLUMES_TABLE_NAME
    rows = tables.read_csv(path) if path.exists() else []
    if not all({"case", "status", "WT_ml"} <= row.keys() for row in rows):
        raise CfciError(
            f"{path} exists and is not a volumes table: expected the columns case, status and WT_ml."
        )
    return {row["case"].removeprefix("'"): row for row in rows}


def read_failures(directory: Path) -> dict[str, str]:
    """Return the error message of each failed case in the table in `directory`, by case name."""
    with suppress(CfciError):
        rows = read_volumes_table(directory).items()
        return {name: row.get("error", "") for name, row in rows if row["status"] == Status.FAILED}
    return {}


def _build_stored_row(results_directory: ResultsDirectory, case_name: str, previous_row: Row) -> Row | None:
    """Return the row of a stored result, measuring again labels that another program has modified."""
    if record := results_directory.read_record(case_name):
        return build_table_row(
            case_name, record.details, record.status, record, record.describe_invalid_keys()
        ) | upgrade_diameter_columns(results_directory, case_name, record, previous_row)
    record = results_directory.read_unverified_record(case_name)
    if record is None or results_directory.read_status(case_name) is not Status.EDITED:
        return None
    try:
        measurements, error_message = results_directory.measure_stored_labels(case_name, record), ""
    except CfciError as error:
        measurements, error_message = None, str(error)
    row = build_table_row(case_name, record.details, Status.EDITED, measurements, error_message)
    return row | dict.fromkeys(_build_intensity_columns(record))


def update_volumes_table(
    results_directory: ResultsDirectory, unwritten_rows: Iterable[Row] = ()
) -> Path | None:
    """Rewrite `volumes.csv` with a row for every stored result, keeping all other existing rows.

    Args:
        results_directory: The directory that contains the records and the table.
        unwritten_rows: Rows of cases that produced no result in this run. A case with an earlier result keeps
            its measurements and gains the error.

    Returns:
        The backup directory of an existing file that was unreadable or not a volumes table, or None.
    """
    with results_directory.acquire_lock():
        try:
            rows, backup_paths = read_volumes_table(results_directory.path), []
        except CfciError:
            rows, backup_paths = {}, [results_directory.path / VOLUMES_TABLE_NAME]
        stored_rows = {
            name: stored_row
            for name in results_directory.list_case_names()
            if (stored_row := _build_stored_row(results_directory, name, rows.get(name, {})))
        }
        rows = {name: row if name in stored_rows else upgrade_orphan_row(row) for name, row in rows.items()}
        rows |= {name: rows.get(name, {}) | row for name, row in stored_rows.items()}
        for row in unwritten_rows:
            name = row["case"]
            has_result = name in rows and results_directory.get_label_path(name).exists()
            rows[name] = rows.get(name, {}) | ({"error": row["error"]} if has_result else row)
        with move_to_backup(backup_paths) as backup_directory:
            tables.write_csv(results_directory.path / VOLUMES_TABLE_NAME, list(rows.values()))
    return backup_directory
