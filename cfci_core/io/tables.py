"""Reading of CSV files, and atomic writing of CSV and JSON files."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from cfci_core.errors import CfciError
from cfci_core.io import files

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


class VerbatimCell(str):
    """A cell read from a CSV file. It is written back unescaped, even if it is the user's formula."""


def read_csv(path: Path) -> list[dict[str, VerbatimCell]]:
    """Read a UTF-8 table that is delimited by commas, semicolons or tabs.

    Returns:
        The non-empty rows, keyed by column name. A repeated name gets its column number appended.

    Raises:
        CfciError: If `path` cannot be read or parsed.
    """
    try:
        text = re.sub(r"^sep=.\s*", "", path.read_text("utf-8-sig").lstrip())
        dialect = csv.Sniffer().sniff(text.partition("\n")[0], ",;\t")
        header, *rows = csv.reader(io.StringIO(text), delimiter=dialect.delimiter)
    except (OSError, ValueError, csv.Error) as error:
        raise CfciError(f"Cannot read {path}: {error}. Save it as CSV in UTF-8.") from error
    # Columns with duplicate or empty names must not overwrite each other.
    column_names = [
        f"{name} ({index + 1})" if name in header[:index] else name for index, name in enumerate(header)
    ]
    return [
        {
            VerbatimCell(name): VerbatimCell(cell)
            for name, cell in zip(column_names, chain(row, repeat("")), strict=False)
        }
        for row in rows
        if any(cell.strip() for cell in row)
    ]


def format_cell(value: Any) -> Any:
    """Format `value` for CSV: NaN becomes blank, and text is escaped against formula injection."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.8g}"
    if (
        isinstance(value, str)
        and not isinstance(value, VerbatimCell)
        and value.lstrip(" ").startswith(_FORMULA_PREFIXES)
    ):
        return f"'{value}"
    return value


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows` to `path`, with one column per key in order of first occurrence."""
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writerow({name: format_cell(name) for name in writer.fieldnames})
    writer.writerows({key: format_cell(value) for key, value in row.items()} for row in rows)
    # Excel decodes non-ASCII text incorrectly without a byte-order mark.
    content = stream.getvalue()
    files.write_atomically(path, content.encode("ascii" if content.isascii() else "utf-8-sig", "replace"))


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` as indented JSON. NaN and infinities, which JSON lacks, become null."""
    jsonable = json.loads(json.dumps(content, default=to_jsonable_python), parse_constant=lambda _: None)
    files.write_atomically(path, json.dumps(jsonable, indent=2) + "\n")
