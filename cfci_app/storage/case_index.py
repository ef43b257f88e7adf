"""Small index files for each case that has been opened, so that the case list reads no scans."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from cfci_app.model.cohort import ResultSummary
from cfci_app.storage.result_file import FORMAT_VERSION
from cfci_core.cases.case_files import CaseFiles
from cfci_core.errors import CfciError
from cfci_core.export.record import Status
from cfci_core.io import files
from cfci_core.io.images import ImageFile
from cfci_core.modality import Modality
from cfci_core.schema import Schema


class IndexRecord(Schema):
    """Stored status and scan selection of one case."""

    format: int = FORMAT_VERSION
    stamp: str
    status: Status
    error: str = ""
    scans: dict[str, str] = {}
    """File or series name of each modality, which the user may have selected."""
    other_files: dict[Modality, Path] = {}
    """Scans that the user selected from outside the case directory."""
    batch_results_seen: tuple[str, ...] = ()
    details: dict[str, str] = {}
    """Subject and time point, which the user may have entered."""


def compute_json_digest(value: object) -> str:
    """Return the first 32 hex digits of the SHA-256 of `value` serialised as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _get_index_path(root: Path, source: CaseFiles) -> Path:
    return root / "index" / f"{compute_json_digest(source.key)}.json"


def read_index_record(root: Path | None, source: CaseFiles) -> IndexRecord | None:
    """Read the index record of `source` under `root`. Return None if it is missing or invalid."""
    with suppress(OSError, ValidationError):
        return IndexRecord.model_validate_json(_get_index_path(root, source).read_bytes()) if root else None
    return None


def write_index_record(
    root: Path, source: CaseFiles, status: Status, error: str = "", batch_results_seen: tuple[str, ...] = ()
) -> None:
    """Write the index record of a case.

    Args:
        root: Directory that holds the saved work of all cases.
        source: Case whose file stamp, scan selection and details are recorded.
        status: Review status of the primary result.
        error: Error message to show in the case list, or "".
        batch_results_seen: Identifiers of the batch results already imported.

    Raises:
        CfciError: If the file cannot be written.
    """
    scan_paths = {
        modality: scan.path
        for modality, scan in source.selected_sources.items()
        if isinstance(scan, ImageFile) and scan.channel is None
    }
    record = IndexRecord(
        stamp=source.compute_stamp(),
        status=status,
        error=error,
        scans={modality.value: scan.name for modality, scan in source.selected_sources.items()},
        other_files={
            modality: path for modality, path in scan_paths.items() if path.parent != source.directory
        },
        batch_results_seen=batch_results_seen,
        details=dict(source.details),
    )
    files.write_atomically(_get_index_path(root, source), record.model_dump_json())


def restore_scan_selection(source: CaseFiles, root: Path | None) -> CaseFiles:
    """Return `source` with the scan selection and details stored under `root`.

    The selection is the user's or, for DICOM, the one derived from image content. It is not applied if the
    selected files have changed since it was stored.
    """
    record = (
        None if source.study_code and not source.needs_classification else read_index_record(root, source)
    )
    if record is None:
        return source
    if record.details and not source.study_code:
        source = replace(source, details=record.details)
    scans_by_name = {scan.name: scan for scan in source.sources}
    selection = {modality: scans_by_name.get(record.scans.get(modality, "")) for modality in Modality}
    restored = source.with_selection(
        selection | {modality: ImageFile(path) for modality, path in record.other_files.items()}
    )
    is_changed = source.needs_classification or restored.selected_sources != source.selected_sources
    return restored if is_changed and restored.compute_stamp() == record.stamp else source


def _get_summary_path(root: Path, source: CaseFiles) -> Path:
    return _get_index_path(root, source).with_suffix(".summary")


class _StoredSummary(Schema):
    format: int = FORMAT_VERSION
    stamp: str
    summary: ResultSummary


def read_summary(root: Path | None, source: CaseFiles, stamp: str) -> ResultSummary | None:
    """Read the cached summary of a case.

    Args:
        root: Directory that holds the saved work of all cases. None disables the cache.
        source: Case to look up.
        stamp: Identifier of the result that the summary must describe.

    Returns:
        The summary, or None if it is missing, invalid or stored under another stamp.
    """
    with suppress(OSError, ValidationError):
        stored = (
            _StoredSummary.model_validate_json(_get_summary_path(root, source).read_bytes()) if root else None
        )
        return stored.summary if stored and stored.stamp == stamp else None
    return None


def write_summary(root: Path | None, source: CaseFiles, stamp: str, summary: ResultSummary) -> None:
    """Cache `summary` for the result of `source` that `stamp` identifies. Write errors are ignored."""
    with suppress(CfciError):  # the summary can be recomputed
        if root:
            files.write_atomically(
                _get_summary_path(root, source),
                _StoredSummary(stamp=stamp, summary=summary).model_dump_json(),
            )


def delete_summary(root: Path | None, source: CaseFiles) -> None:
    """Delete the cached summary of `source` under `root`, if there is one."""
    with suppress(OSError):
        if root:
            _get_summary_path(root, source).unlink()
