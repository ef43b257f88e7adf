"""Dates of visits, from file and directory names and from BIDS tables."""

import datetime
import re
from contextlib import suppress
from pathlib import Path

from cfci_core.errors import CfciError
from cfci_core.io import tables

DateRange = tuple[datetime.date, datetime.date]
"""The earliest and the latest date that a text can denote."""

_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_YEAR, _DAY = r"(?P<year>(?:19|20)\d\d)", r"(?P<day>\d\d?)"
_NAMED_MONTH = rf"(?<![a-z])(?P<month>{'|'.join(f'{name}|{name[:3]}' for name in _MONTH_NAMES)})"
_DATE_PATTERNS = tuple(
    re.compile(rf"(?<!\d){pattern}(?!\d)")
    for pattern in (
        rf"{_YEAR}[-.](?P<month>\d\d?)[-.]{_DAY}",
        rf"{_YEAR}[_ ](?P<month>\d\d)[_ ](?P<day>\d\d)",  # `Brats18_2013_11_1` has no date
        rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)(?:t?\d{{6}})?",
        rf"{_DAY}[-_. ](?P<month>\d\d?)[-_. ]{_YEAR}(?P<is_ambiguous>)",
        rf"(?P<day>\d\d)(?P<month>\d\d){_YEAR}(?P<is_ambiguous>)",
        rf"{_NAMED_MONTH}[-_. ]?{_DAY}[-_., ]+{_YEAR}",
        rf"{_YEAR}[-_. ]?{_NAMED_MONTH}(?![a-z])(?:[-_. ]?{_DAY})?",
        rf"(?:^{_DAY}[-_. ]?)?{_NAMED_MONTH}[-_. ]?{_YEAR}",
        rf"^{_YEAR}[-_. ](?P<month>\d\d)$",
    )
)


def _list_possible_dates(match: re.Match[str]) -> list[datetime.date]:
    """Return the valid readings of `match`: day-first and month-first, or the bounds of a month."""
    fields = match.groupdict()
    month_text = fields["month"]
    month = (
        int(month_text)
        if month_text.isdigit()
        else 1 + [name[:3] for name in _MONTH_NAMES].index(month_text[:3])
    )
    days = [int(fields["day"])] if fields.get("day") else [1, 28, 29, 30, 31]
    readings = [(month, day) for day in days] + ([(days[0], month)] if "is_ambiguous" in fields else [])
    dates = []
    for reading in readings:
        with suppress(ValueError):
            dates.append(datetime.date(int(fields["year"]), *reading))
    return dates


def extract_date(text: str) -> tuple[DateRange | None, str]:
    """Return the date in the lower-case `text`, or None, and `text` without that date."""
    for pattern in _DATE_PATTERNS:
        for match in pattern.finditer(text):
            if dates := _list_possible_dates(match):
                return (min(dates), max(dates)), f"{text[: match.start()]} {text[match.end() :]}"
    return None, text


def _read_acquisition_dates(path: Path, column: str, prefix: str) -> list[datetime.date]:
    """Return the valid `acq_time` dates of the rows whose `column`, up to a slash, equals `prefix`."""
    dates = []
    with suppress(CfciError):  # both tables are optional
        for row in tables.read_csv(path):
            if row.get(column, "").strip().partition("/")[0] == prefix:
                with suppress(ValueError):  # "n/a"
                    dates.append(datetime.date.fromisoformat(row.get("acq_time", "").strip()[:10]))
    return dates


def read_bids_date(directory: Path, subject: str, session: str) -> datetime.date | None:
    """Return a BIDS session's date from `_sessions.tsv`, else from `_scans.tsv`; None if neither has it.

    Args:
        directory: The directory of the scans, such as `sub-01/ses-1/anat`.
        subject: The subject entity, such as "sub-01".
        session: The session entity, such as "ses-1".
    """
    session_directory = directory if directory.name == session else directory.parent
    dates = _read_acquisition_dates(
        session_directory.parent / f"{subject}_sessions.tsv", "session_id", session
    ) or _read_acquisition_dates(session_directory / f"{subject}_{session}_scans.tsv", "filename", "anat")
    return min(dates, default=None)
