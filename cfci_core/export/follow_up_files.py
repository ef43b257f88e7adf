"""The JSON, CSV and PDF files of a follow-up. Earlier versions and user-added columns are preserved."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from cfci_core import __version__
from cfci_core.cases.case_files import CaseFiles
from cfci_core.errors import CfciError
from cfci_core.export.follow_up_pdf import write_follow_up_pdf
from cfci_core.export.follow_up_tables import get_follow_up_paths
from cfci_core.export.record import NOTICE
from cfci_core.export.superseded import move_to_backup
from cfci_core.export.volumes_table import Row
from cfci_core.io import files, tables
from cfci_core.measure.follow_up import Visit
from cfci_core.measure.follow_up_record import FOLLOW_UP_FORMAT, FollowUp
from cfci_core.measure.surgery import Resection

_RESECTION_COLUMNS = [key for key in Resection.model_fields if key.startswith(("residual_", "rano_"))]


def _iter_csv_rows(follow_up: FollowUp) -> Iterator[Row]:
    """Yield a CSV row for each time point, with a column per region for per-region fields."""
    resection = follow_up.resection
    for point in follow_up.time_points:
        row: Row = {"subject": follow_up.subject}
        for key, value in point.model_dump(exclude={"to_baseline", "lesions", "targets"}).items():
            if isinstance(value, dict):
                row |= {f"{region}_{key}": region_value for region, region_value in value.items()}
            else:
                row[key] = "; ".join(value) if isinstance(value, tuple) else value
        row |= {
            "targets": "; ".join(
                f"{'+'.join(item.names)} ({item.region}, {item.method})" for item in point.targets
            ),
            "products_of": follow_up.products_of,
            "baseline": follow_up.baseline.visit,
            "baseline_reason": follow_up.baseline_reason,
        }
        is_after_surgery = resection is not None and resection.after == point.visit
        yield row | {key: getattr(resection, key) if is_after_surgery else None for key in _RESECTION_COLUMNS}


def _add_user_columns(rows: Sequence[Row], csv_path: Path) -> list[Row]:
    """Return `rows` with the further columns of an existing `csv_path`, matched by visit or case name.

    An unreadable file contributes nothing. It differs from the new one, and is therefore kept as a backup.
    """
    old_rows: list[Row] = []
    with suppress(CfciError):
        old_rows = [row for row in tables.read_csv(csv_path) if {"visit", "case"} <= row.keys()]
    merged_rows = []
    for row in rows:
        matches = (
            old for key in ("visit", "case") for old in old_rows if old[key].removeprefix("'") == row[key]
        )
        merged_rows.append(row | {key: value for key, value in next(matches, {}).items() if key not in row})
    return merged_rows


def _has_other_content(path: Path, content: bytes) -> bool:
    """Return whether `path` exists and is unreadable or differs from `content`."""
    with suppress(OSError):
        return path.read_bytes() != content
    return path.exists()


def write_follow_up(
    follow_up: FollowUp, output_directory: Path, sources: Sequence[CaseFiles], visits: Sequence[Visit]
) -> Path | None:
    """Write `<subject>_follow-up.json`, `.csv` and `.pdf`.

    Args:
        follow_up: The measurements to write.
        output_directory: The directory for the files.
        sources: The scans of each time point. They are read one visit at a time, for the PDF.
        visits: The labels and the registration of each time point.

    Returns:
        The directory to which the earlier files were moved if any of them differs, else None.

    Raises:
        CfciError: A scan cannot be read again, or a file cannot be written.
    """
    paths = get_follow_up_paths(output_directory, follow_up.subject)
    with TemporaryDirectory() as staging_directory:
        json_path, csv_path, pdf_path = staged_paths = [Path(staging_directory, path.name) for path in paths]
        header = {"format": FOLLOW_UP_FORMAT, "software": f"CFCI Viewer {__version__}", "notice": NOTICE}
        tables.write_json(json_path, header | follow_up.model_dump(mode="json"))
        tables.write_csv(csv_path, _add_user_columns(list(_iter_csv_rows(follow_up)), paths[1]))
        write_follow_up_pdf(follow_up, sources, visits, pdf_path)
        contents = [path.read_bytes() for path in staged_paths]
    with move_to_backup(paths if any(map(_has_other_content, paths, contents)) else []) as backup_directory:
        for path, content in zip(paths, contents, strict=True):
            files.write_atomically(path, content)
    return backup_directory
