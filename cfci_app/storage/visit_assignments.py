"""The subject and the position among its visits that the user gave a case, in one small file per case."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from cfci_app.storage.case_index import compute_json_digest
from cfci_core.cases.case_files import AssignedVisit, CaseFiles
from cfci_core.io import files
from cfci_core.schema import Schema


class _StoredAssignment(Schema):
    format: Literal[1] = 1
    visit: AssignedVisit | None


def _get_assignment_path(root: Path, source: CaseFiles) -> Path:
    return root / "visits" / f"{compute_json_digest(source.key)}.json"


def write_visit_assignment(root: Path, source: CaseFiles) -> None:
    """Store the `assigned_visit` of `source` under `root`, the directory of saved work.

    Raises:
        CfciError: If the file cannot be written.
    """
    content = _StoredAssignment(visit=source.assigned_visit).model_dump_json()
    files.write_atomically(_get_assignment_path(root, source), content)


def restore_visit_assignment(source: CaseFiles, root: Path | None) -> CaseFiles:
    """Return `source` with the `assigned_visit` stored under `root`; unchanged if there is no valid one."""
    with suppress(OSError, ValidationError):
        if root:
            stored = _StoredAssignment.model_validate_json(_get_assignment_path(root, source).read_bytes())
            return replace(source, assigned_visit=stored.visit)
    return source
