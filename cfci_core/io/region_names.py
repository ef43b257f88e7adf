"""Parsing of atlas label tables from MRIcron, FreeSurfer, ITK-SNAP, BIDS or a spreadsheet."""

import csv
import re
from itertools import dropwhile, takewhile
from pathlib import Path

from cfci_core.errors import CfciError

_INTEGER_PATTERN, _NUMBER_PATTERN = re.compile(r"\d+(\.0*)?"), re.compile(r"[-+]?[\d.]*\d")
_INDEX_COLUMN_NAMES = ("index", "id", "value", "number")


def _parse_space_separated_rows(rows: list[list[str]]) -> dict[int, str]:
    """Return region names by index from rows that were split at spaces.

    A name extends to the numeric columns that end every line, such as a colour or a code.
    """
    tokens_by_index = {
        int(float(first_token)): list(dropwhile(_NUMBER_PATTERN.fullmatch, filter(None, remaining_tokens)))
        for first_token, *remaining_tokens in rows
        if _INTEGER_PATTERN.fullmatch(first_token)
    }
    trailing_number_count = min(
        (
            len(list(takewhile(_NUMBER_PATTERN.fullmatch, tokens[::-1])))
            for tokens in tokens_by_index.values()
        ),
        default=0,
    )
    full_names = {index: " ".join(tokens) for index, tokens in tokens_by_index.items()}
    trimmed_names = {  # AAL3 repeats the index on some lines
        index: " ".join(tokens[: len(tokens) - trailing_number_count]).removesuffix(f" {index}")
        for index, tokens in tokens_by_index.items()
    }
    # Keep the trailing numbers if they distinguish names, as in "Area 4".
    return trimmed_names if len(set(trimmed_names.values())) == len(set(full_names.values())) else full_names


def _parse_delimited_rows(rows: list[list[str]]) -> dict[int, str]:
    """Return region names by index: by column name, else each row's first integer and first text cell."""
    for row in rows:
        column_names = [cell.casefold() for cell in row]
        if "name" in column_names and (
            index_column := next((name for name in _INDEX_COLUMN_NAMES if name in column_names), None)
        ):
            rows = [
                [*cells[column_names.index(index_column) :][:1], *cells[column_names.index("name") :][:1]]
                for cells in rows
            ]
            break
    return {
        int(float(index)): next((cell for cell in row if cell and not _NUMBER_PATTERN.fullmatch(cell)), "")
        for row in rows
        if (index := next(filter(_INTEGER_PATTERN.fullmatch, row), None))
    }


def _parse_lines(lines: list[str], delimiter: str) -> dict[int, str]:
    """Return the non-empty region names by index, splitting `lines` at `delimiter`."""
    rows = [
        [" ".join(cell.split()) for cell in row]
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        if row
    ]
    names = _parse_space_separated_rows(rows) if delimiter == " " else _parse_delimited_rows(rows)
    return {index: name for index, name in names.items() if name}


def read_region_names(path: Path) -> dict[int, str]:
    """Read an atlas's label table, using the delimiter that yields the most names.

    Returns:
        Each region's name, keyed by its value in the atlas image.

    Raises:
        CfciError: If `path` is not readable UTF-8 text or names no region.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [line for line in file if not line.startswith("#")]
        names = max((_parse_lines(lines, delimiter) for delimiter in "\t;, "), key=len)
    except (OSError, UnicodeError, csv.Error) as error:
        raise CfciError(f"Cannot read {path} as UTF-8 text: {error}") from error
    if not names:
        raise CfciError(f"{path} names no region. Give each a line with its number and its name.")
    return names
