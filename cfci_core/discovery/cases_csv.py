"""`cases.csv`, in which the user overrides each DICOM study's name, subject, time point and series."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cfci_core.cases.case_files import CaseFiles
from cfci_core.errors import CfciError
from cfci_core.io import tables
from cfci_core.io.files import sanitize_file_name
from cfci_core.io.images import ImageSource
from cfci_core.modality import Modality

FILE_NAME = "cases.csv"
Row = dict[str, str]
_REQUIRED_COLUMNS = ("study", "subject", "time_point", *(modality.lower() for modality in Modality))
_NO_SERIES = "none"


def read_rows(path: Path) -> dict[str, Row]:
    """Read the table at `path`, with normalised column names.

    Error messages give only the file name, because the directory may be named after a patient.

    Returns:
        The rows, keyed by lower-case study code.

    Raises:
        CfciError: If the file is unreadable, lacks a required column, or lists a study twice.
    """
    try:
        raw_rows = tables.read_csv(path)
    except CfciError as error:
        raise CfciError(f"Cannot read {path.name}: {error.__cause__}. Save it as CSV in UTF-8.") from error
    rows: dict[str, Row] = {}
    for raw_row in raw_rows:
        column_names = (re.sub(r"[ -]", "_", name.strip().lower()) for name in raw_row)
        row = dict(
            zip(column_names, (cell.strip().removeprefix("'") for cell in raw_row.values()), strict=True)
        )
        if missing_columns := [column for column in _REQUIRED_COLUMNS if column not in row]:
            raise CfciError(f"The first line of {path.name} lacks the column {', '.join(missing_columns)}")
        if rows.setdefault(row["study"].lower(), row) is not row:
            raise CfciError(f"{path.name} lists {row['study'] or 'a row without a study'} twice")
    return rows


def _contains_study_codes(path: Path) -> bool:
    """Return whether `path` contains a study code, in any encoding.

    The test is on bytes so that an undecodable `cases.csv` raises an error later instead of being ignored.
    """
    with suppress(OSError):
        return bool(re.search(rb"study-[0-9a-f]{8}", path.read_bytes().replace(b"\0", b"")))
    return False


def find_table_path(directory: Path) -> Path:
    """Return the path of the nearest `cases.csv` in `directory` or up to three levels above it.

    Ancestors are searched so that opening a single study finds the table too. If there is no table, the
    returned path is in `directory` and does not exist.
    """
    local_path = directory / FILE_NAME
    ancestor_paths = (ancestor / FILE_NAME for ancestor in directory.parents[:3])
    return (
        local_path
        if local_path.is_file()
        else next(filter(_contains_study_codes, ancestor_paths), local_path)
    )


def _find_series(cell: str, case: CaseFiles, path: Path) -> ImageSource | None:
    """Return the series that `cell` identifies by full name or by number; None if it is empty or "none"."""
    if cell.lower() in ("", _NO_SERIES):
        return None
    series_number = re.split(r"[:.,]", cell)[0].strip().lstrip("0")
    matches = [source for source in case.sources if source.name == cell]
    matches = matches or [
        source for source in case.sources if source.name.partition(":")[0].lstrip("0") == series_number
    ]
    if len(matches) != 1:
        available_names = "; ".join(source.name for source in case.sources)
        raise CfciError(
            f"{path.name}: {cell!r} is not one series of {case.study_code}, which has: {available_names}"
        )
    return matches[0]


def _build_case_name(row: Row) -> str:
    """Build a case name from `row` alone, so that adding or removing other studies cannot change it."""
    if row["subject"] and row["time_point"]:
        parts = [row["subject"], row["time_point"]]
    else:
        parts = [row["subject"], row["study"].lower(), row["time_point"]]
    return sanitize_file_name(row.get("name", "")) or sanitize_file_name("_".join(filter(None, parts)))


def apply_overrides(cases: list[CaseFiles], path: Path) -> list[CaseFiles]:
    """Return `cases` with the names, subjects, time points and series that the table at `path` sets.

    An empty series cell omits that modality, unless it had several candidates, in which case the automatic
    selection stays. Studies that are not listed are unchanged, as are all if the file does not exist.

    Raises:
        CfciError: If the table is invalid, or a cell does not identify exactly one series.
    """
    rows = read_rows(path) if path.is_file() else {}
    updated_cases = []
    for case in cases:
        if row := rows.get(case.study_code):
            selection = {
                modality: _find_series(row[modality.lower()], case, path)
                for modality in Modality
                if row[modality.lower()] or modality not in case.selection_reasons
            }
            details = {key: row[key] or case.details[key] for key in ("subject", "time_point")}
            case = replace(case.with_selection(selection), name=_build_case_name(row), details=details)
        updated_cases.append(case)
    return updated_cases


def write_selections(cases: Sequence[CaseFiles], path: Path) -> None:
    """Write the names and selected series of `cases` to the table at `path`.

    Other studies' rows, and the other cells that the user filled in, are preserved.
    """
    rows = read_rows(path) if path.is_file() else {}
    for case in cases:
        row = rows.get(
            case.study_code, {"study": case.study_code, "name": "", "subject": "", "time_point": ""}
        )
        if _build_case_name(row) != case.name:
            row["name"] = case.name
        series_names = {
            modality.lower(): case.selected_sources[modality].name
            if modality in case.selected_sources
            else _NO_SERIES
            for modality in Modality
        }
        rows[case.study_code] = (
            row | series_names | {"available": " | ".join(source.name for source in case.sources)}
        )
    tables.write_csv(path, list(rows.values()))
