"""A results directory: for each case, a label file and a JSON record that holds its checksum.

Labels that were edited, accepted or written by another program are backed up, never overwritten.
"""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from cfci_core.cases.case import Case
from cfci_core.cases.label_maps import read_labels
from cfci_core.cases.result import Result
from cfci_core.cases.scan import Scan
from cfci_core.errors import CfciError
from cfci_core.export.images import MapKind, encode_label_file, get_map_paths, get_prepared_paths
from cfci_core.export.record import (
    Record,
    RecordedLabelFile,
    Status,
    StoredRecord,
    build_record,
    parse_record,
)
from cfci_core.export.superseded import format_backup_note, move_to_backup
from cfci_core.io import files, nifti, tables
from cfci_core.io.label_files import EDITED_TAG
from cfci_core.labels import Convention, contains_subregions, get_file_values
from cfci_core.measure.atlas import Atlas

_RUN_KEYS = ("inputs", "model", "settings", "calibration")
"""The record keys that identify an inference run."""


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


@dataclass(frozen=True)
class EncodedResult:
    """A result that is serialised but not yet written."""

    label_bytes: bytes
    record: StoredRecord


@dataclass(frozen=True)
class WriteOutcome:
    """The outcome of writing a result."""

    record: StoredRecord
    backup_directory: Path | None
    """The directory that earlier files were moved to, or None if none needed a backup."""


@dataclass(frozen=True)
class ResultsDirectory:
    """A directory of results, whose files are named after their cases."""

    path: Path

    def get_label_path(self, case_name: str) -> Path:
        """Return the path of the case's NIfTI label file."""
        return self.path / f"{case_name}.nii.gz"

    def get_record_path(self, case_name: str) -> Path:
        """Return the path of the case's JSON record."""
        return self.path / f"{case_name}.json"

    def get_seg_path(self, case_name: str) -> Path:
        """Return the path of the case's DICOM SEG."""
        return self.path / f"{case_name}.dcm"

    def get_preparation_image_path(self, case_name: str) -> Path:
        """Return the path of the case's preprocessing quality-control image."""
        return self.path / f"{case_name}_preparation.png"

    def get_mni_path(self, case_name: str) -> Path:
        """Return the path of the case's labels in MNI space."""
        return self.path / f"{case_name}_mni.nii.gz"

    def get_report_path(self, case_name: str) -> Path:
        """Return the path of the case's PDF report."""
        return self.path / f"{case_name}_report.pdf"

    def _list_label_dependent_paths(self, case_name: str) -> list[Path]:
        """Return the paths of the optional outputs that depend on the labels."""
        return [self.get_seg_path(case_name), self.get_mni_path(case_name), self.get_report_path(case_name)]

    def _list_run_dependent_paths(self, case_name: str) -> list[Path]:
        """Return the paths of the optional outputs that depend only on the scans, model and options."""
        maps = [path for kind in MapKind for path in get_map_paths(self.path / case_name, kind).values()]
        return [*maps, *get_prepared_paths(self.path / case_name), self.get_preparation_image_path(case_name)]

    def list_case_paths(self, case_name: str) -> list[Path]:
        """Return the path of every file that the case can have here, whether or not it exists."""
        return [
            self.get_label_path(case_name),
            self.get_record_path(case_name),
            *self._list_label_dependent_paths(case_name),
            *self._list_run_dependent_paths(case_name),
        ]

    def list_case_names(self) -> list[str]:
        """Return the sorted stems of the JSON files here, without checking that they are records."""
        return sorted(path.stem for path in self.path.glob("[!.]*.json"))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and lock it against other runs and windows. The lock is reentrant.

        Raises:
            CfciError: If the directory or its lock file cannot be written.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".cfci.lock", is_singleton=True)
            lock.acquire()
        except OSError as error:
            raise CfciError(f"Cannot write {self.path}: {error.strerror or error}") from error
        try:
            yield
        finally:
            lock.release()

    def read_unverified_record(self, case_name: str) -> StoredRecord | None:
        """Return the case's record, even if the label file has changed since it was written.

        Returns:
            None if the file is missing, is not a result record, or has a newer format.
        """
        try:
            return parse_record(self.get_record_path(case_name).read_bytes())
        except (OSError, ValueError):
            return None

    def read_record(self, case_name: str) -> StoredRecord | None:
        """Return the case's record if it is valid and its checksum matches the label file, else None."""
        record = self.read_unverified_record(case_name)
        with suppress(OSError):
            if record and record.labels.sha256 == _compute_sha256(
                self.get_label_path(case_name).read_bytes()
            ):
                return record
        return None

    def read_status(self, case_name: str) -> Status:
        """Return the case's status. Labels that another program modified count as edited."""
        if record := self.read_record(case_name):
            return record.status
        is_modified = self.read_unverified_record(case_name) and self.has_user_work(
            self.get_label_path(case_name)
        )
        return Status.EDITED if is_modified else Status.UNSEGMENTED

    def has_user_work(self, path: Path) -> bool:
        """Return whether the label file `path` exists and is not unedited, unaccepted model output."""
        if not path.exists():
            return False
        case_name = path.name.removesuffix(".nii.gz")
        if record := self.read_record(case_name):
            return record.status is not Status.AUTOMATIC
        return EDITED_TAG in nifti.get_export_tags(nifti.read_header(path)) or not nifti.is_unmodified_export(
            path
        )

    def read_result(self, case: Case) -> Result | None:
        """Return the stored result of `case`, without probabilities.

        Returns:
            None if there is no result, or if it was computed from other scans than those of `case`.

        Raises:
            CfciError: If the label file or the record's provenance is invalid.
        """
        record, status = self.read_unverified_record(case.name), self.read_status(case.name)
        if record is None or status is Status.UNSEGMENTED or record.inputs != case.digests:
            return None
        result = self._load_result(case.name, record, status, case.anchor)
        return replace(result, input_paths=tuple(case.files.paths))

    def measure_stored_labels(self, case_name: str, record: StoredRecord) -> Record:
        """Return a new record of the stored labels, for when they or the definitions differ from `record`'s.

        The labels count as edited, so it has no confidence or estimates.

        Raises:
            CfciError: If the label file or the record's provenance is invalid.
        """
        return build_record(self._load_result(case_name, record, Status.EDITED, None))

    def _load_result(
        self, case_name: str, record: StoredRecord, status: Status, anchor: Scan | None
    ) -> Result:
        """Read the case's labels onto the grid of the `anchor` scan, or onto their own if it is None."""
        provenance, convention = record.extract_provenance(), record.labels.convention
        label_map = read_labels(
            self.get_label_path(case_name), anchor.volume.grid if anchor else None, convention=convention
        )
        return Result(
            case_name,
            label_map.labels,
            label_map.grid,
            (anchor or nifti.from_affine(label_map.labels, label_map.grid.affine)).storage,
            provenance.model_copy(
                update={
                    "whole_tumour_only": provenance.whole_tumour_only
                    or not contains_subregions(label_map.regions)
                }
            ),
            recorded_statistics=record.regions,
            was_edited_before_loading=record.edited or status is Status.EDITED,
        )

    def _list_stale_paths(self, case_name: str, new_record: StoredRecord, *, same_labels: bool) -> list[Path]:
        """Return the paths of the optional outputs that would not match `new_record`.

        Format 1 left other runs' outputs in place, so its record never counts as the same run.
        """
        old_record = self.read_unverified_record(case_name)
        is_same_run = (
            old_record
            and old_record.format > 1
            and all(getattr(old_record, key) == getattr(new_record, key) for key in _RUN_KEYS)
        )
        stale_paths = [] if is_same_run else self._list_run_dependent_paths(case_name)
        return (
            stale_paths
            if same_labels and is_same_run
            else [*stale_paths, *self._list_label_dependent_paths(case_name)]
        )

    def write(
        self,
        result: Result,
        convention: Convention,
        *,
        accepted: bool | None = None,
        atlas: Atlas | None = None,
    ) -> WriteOutcome:
        """Write the label file and record of `result`. See `encode` and `store` for the parameters."""
        return self.store(self.encode(result, convention, atlas), accepted=accepted)

    def encode(self, result: Result, convention: Convention, atlas: Atlas | None = None) -> EncodedResult:
        """Serialise `result` for `store`. This is the slow part of writing, and needs no lock.

        Args:
            result: The result to serialise.
            convention: The label values for NCR, ED and ET.
            atlas: The atlas for the record's location. Defaults to AAL3.

        Raises:
            CfciError: If an output path is one of the case's inputs.
        """
        case_name, record = result.case_name, build_record(result, atlas)
        files.check_inputs_not_overwritten(self.list_case_paths(case_name), result.input_paths)
        label_bytes = encode_label_file(result, self.get_label_path(case_name), convention)
        label_file = RecordedLabelFile(
            convention=convention,
            values={label.name: value for label, value in sorted(get_file_values(convention).items())},
            sha256=_compute_sha256(label_bytes),
        )
        return EncodedResult(label_bytes, StoredRecord(**dict(record), labels=label_file, accepted=False))

    def store(self, encoded_result: EncodedResult, *, accepted: bool | None = None) -> WriteOutcome:
        """Write the label file and then its record, while holding the lock.

        Stale optional outputs of an earlier result are backed up with it. If it needs no backup, those that
        are unmodified and reproducible are deleted.

        Args:
            encoded_result: The output of `encode`.
            accepted: The review flag. None keeps the earlier flag if the labels are unchanged, and otherwise
                clears it.
        """
        case_name, label_bytes = encoded_result.record.case, encoded_result.label_bytes
        label_path, record_path = self.get_label_path(case_name), self.get_record_path(case_name)
        with self.acquire_lock():
            old_record, same_labels = self.read_record(case_name), _has_content(label_path, label_bytes)
            if accepted is None:
                accepted = bool(same_labels and old_record and old_record.accepted)
            record = encoded_result.record.model_copy(update={"accepted": accepted})
            stale_paths = [
                path
                for path in self._list_stale_paths(case_name, record, same_labels=same_labels)
                if path.exists()
            ]
            if (
                label_path.exists()
                and not same_labels
                and (old_record is None or self.has_user_work(label_path))
            ):
                backup_paths = [label_path, record_path, *stale_paths]
            else:
                backup_paths = [
                    path
                    for path in stale_paths
                    if path != self.get_preparation_image_path(case_name)
                    and not nifti.is_unmodified_export(path)
                ]
                backup_paths += [] if self.read_unverified_record(case_name) else [record_path]
            with move_to_backup(backup_paths) as backup_directory:
                for path in stale_paths:
                    path.unlink(missing_ok=True)
                files.write_atomically(label_path, label_bytes)
                tables.write_json(record_path, record)
        return WriteOutcome(record, backup_directory)


def replace_labels(result: Result, path: Path, convention: Convention) -> Path | None:
    """Write the labels of `result` to `path` with the values of `convention`, without a record.

    Returns:
        The backup directory of the previous file if it held a user's work, else None.

    Raises:
        CfciError: If `path` is one of the case's inputs or lacks a NIfTI extension.
    """
    files.check_inputs_not_overwritten([path], result.input_paths)
    label_bytes = encode_label_file(result, path, convention)
    needs_backup = ResultsDirectory(path.parent).has_user_work(path) and not _has_content(path, label_bytes)
    with move_to_backup([path] if needs_backup else []) as backup_directory:
        files.write_atomically(path, label_bytes)
    return backup_directory


def write_labels(result: Result, path: str | Path, convention: Convention = Convention.BRATS2020) -> None:
    """Write the label map as NIfTI, on the grid and in the voxel order of the T1ce file.

    A model's earlier output is replaced. Labels that were edited, accepted or written by another program are
    moved to `superseded/` in the same directory, and a `UserWarning` gives the location.

    Args:
        result: The segmentation to write.
        path: The output file, ending in `.nii` or `.nii.gz`.
        convention: The label values for NCR, ED and ET.

    Raises:
        CfciError: If `path` has another extension, is one of the case's inputs, or cannot be written.
    """
    if backup_directory := replace_labels(result, Path(path), Convention(convention)):
        warnings.warn(f"{path}: {format_backup_note(backup_directory)}", stacklevel=2)


def write_result(
    result: Result, folder: str | Path, convention: Convention = Convention.BRATS2020
) -> dict[str, Any]:
    """Write `<case>.nii.gz` and `<case>.json`, as `cfci segment` does.

    Earlier files are backed up or replaced as in `write_labels`.

    Args:
        result: The segmentation to write.
        folder: The output directory, which is created if necessary.
        convention: The label values for NCR, ED and ET.

    Returns:
        The content of the JSON file.

    Raises:
        CfciError: If an output path is one of the case's inputs or cannot be written.
    """
    outcome = ResultsDirectory(Path(folder)).write(result, Convention(convention))
    if outcome.backup_directory:
        warnings.warn(f"{result.case_name}: {format_backup_note(outcome.backup_directory)}", stacklevel=2)
    return outcome.record.model_dump(mode="json")
