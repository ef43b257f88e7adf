"""Saved work, keyed by the content of the scans and not by the case name.

<root>/<digest of the scans>/case.json     the `ReviewState`
<root>/<digest of the scans>/<id>.result   a result with its undo history
<root>/<digest of the scans>/<id>.png      a pinned image
<root>/<digest of the scans>/brain.npz     the user's brain mask
"""

import io
import json
import secrets
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PySide6.QtGui import QImage

from cfci_app.model.case_session import CaseSession, PinnedImage, ReviewState
from cfci_app.model.result_item import History, ResultItem, ReviewedVoxels
from cfci_app.storage.case_index import compute_json_digest
from cfci_app.storage.image_files import write_png
from cfci_app.storage.result_file import (
    FORMAT_VERSION,
    deserialize_result,
    parse_versioned_json,
    serialize_result,
)
from cfci_core.cases.case import Case
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.geometry import Grid, Volume
from cfci_core.io import files
from cfci_core.io.nifti import INFLATE_ERROR

_READ_ERRORS = (
    CfciError,
    OSError,
    EOFError,
    ValueError,
    KeyError,
    TypeError,
    zipfile.BadZipFile,
    INFLATE_ERROR,
)


@dataclass(frozen=True)
class Snapshot:
    """Immutable copy of a `CaseSession`, which another thread can write."""

    results: Mapping[str, tuple[Result, History, ReviewedVoxels]] = field(default_factory=dict)
    review: ReviewState = field(default_factory=ReviewState)
    pins: tuple[PinnedImage, ...] = ()
    user_brain_mask: Volume | None = None

    @classmethod
    def from_session(cls, session: CaseSession) -> Snapshot:
        """Capture the state of `session` that must be saved.

        An unmodified consensus or imported result is omitted unless it is the primary result, because it is
        cheap to recreate.
        """
        results = {
            item.id: (item.result, item.history, item.reviewed)
            for item in session.result_items
            if item.result
            and (
                item.result.origin.settings
                or item.result.original_labels is not None
                or item.edited
                or item.result.origin.rulers
                or item.result.origin.own_diameters
                or item is session.primary
            )
        }
        return cls(results, session.review, session.pins, session.user_brain_mask)


class CaseStore:
    """Reader and writer of one case's saved work.

    It never overwrites a file that it could not read, or a result that another window has written since; it
    writes a new file in the same directory instead.

    Args:
        root: Directory that holds the saved work of all cases.
        case: Case whose scan digests name the subdirectory.
    """

    def __init__(self, root: Path, case: Case) -> None:
        self.case, self.directory = case, root / compute_json_digest(case.digests)
        self.read_errors: list[str] = []
        self.saved_snapshot = Snapshot()
        self._review_path = self.directory / "case.json"
        self._mask_path = self.directory / "brain.npz"
        self._result_stamps: dict[str, tuple[Path, int, int]] = {}

    @property
    def modified_ns(self) -> int:
        """Modification time of the review file, in nanoseconds."""
        return files.get_file_stamp(self._review_path)[2]

    def _record_read_error(self, path: Path, error: Exception) -> None:
        cause = error if isinstance(error, CfciError) else "it is damaged"
        self.read_errors.append(f"Saved work in {path} could not be opened: {cause}. It is left as it is.")

    def _read_review(self) -> ReviewState:
        """Read the review state. If the file is unreadable, switch to a sibling with the suffix "-new"."""
        if not self._review_path.exists():
            return ReviewState()
        try:
            content = parse_versioned_json(self._review_path.read_bytes())
            if content.pop("format") == 1:
                content["primary"] = content.pop("chosen")
                content["post_treatment"] = (
                    content.get("post_treatment") or None
                )  # in format 1, False was the default and not a user's choice
            return ReviewState.model_validate(content)
        except _READ_ERRORS as error:
            self._record_read_error(self._review_path, error)
            self._review_path = self._review_path.with_stem(f"{self._review_path.stem}-new")
            return self._read_review()

    def _read_mask(self) -> Volume | None:
        """Read the brain mask. If the file is unreadable, switch to a sibling with the suffix "-new"."""
        if not self._mask_path.exists():
            return None
        try:
            with np.load(self._mask_path) as arrays:
                mask = arrays["mask"]
                return Volume(mask, Grid(mask.shape, arrays["affine"]))
        except _READ_ERRORS as error:
            self._record_read_error(self._mask_path, error)
            self._mask_path = self._mask_path.with_stem(f"{self._mask_path.stem}-new")
            return self._read_mask()

    def _save_mask(self, mask: Volume | None) -> None:
        """Write `mask`, or delete the mask file if `mask` is None."""
        if mask is None:
            with suppress(OSError):
                self._mask_path.unlink()
            return
        stream = io.BytesIO()
        np.savez_compressed(stream, mask=mask.data, affine=mask.grid.affine)
        files.write_atomically(self._mask_path, stream.getvalue())

    def _list_files_oldest_first(self, suffix: str) -> list[Path]:
        return sorted(self.directory.glob(f"[!.]*{suffix}"), key=lambda path: files.get_file_stamp(path)[2])

    def load(self) -> CaseSession:
        """Read the saved session. Unreadable results are skipped and reported in `read_errors`."""
        review_session, items = (
            CaseSession(review=self._read_review(), possibly_treated=self.case.files.possibly_treated),
            [],
        )
        for path in self._list_files_oldest_first(".result"):
            try:
                stamp = files.get_file_stamp(path)
                result, history, reviewed = deserialize_result(path.read_bytes(), self.case)
            except _READ_ERRORS as error:
                self._record_read_error(path, error)
                continue
            self._result_stamps[path.stem] = stamp
            items.append(
                ResultItem(
                    result.origin.model.name,
                    review_session.apply_post_treatment_flag(result),
                    path.stem,
                    history,
                    reviewed,
                )
            )
        images = {path.stem: QImage(str(path)) for path in self._list_files_oldest_first(".png")}
        pins = tuple(
            PinnedImage(image.text("Title"), image, pin_id)
            for pin_id, image in images.items()
            if not image.isNull()
        )
        session = CaseSession(
            tuple(items), review_session.review, pins, self._read_mask(), review_session.possibly_treated
        )
        self.saved_snapshot = Snapshot.from_session(session)
        return session

    def _is_file_unchanged(self, result_id: str) -> bool:
        """Return whether the file of `result_id` is unchanged since this store last read or wrote it."""
        return result_id in self._result_stamps and self._result_stamps[result_id] == files.get_file_stamp(
            self._result_stamps[result_id][0]
        )

    def _save_result(
        self, result_id: str, result: Result, history: History, reviewed: ReviewedVoxels
    ) -> None:
        """Write a result, under a new random ID if its file exists and was written by someone else."""
        path = (
            self._result_stamps[result_id][0]
            if self._is_file_unchanged(result_id)
            else self.directory / f"{result_id}.result"
        )
        if path.exists() and not self._is_file_unchanged(result_id):
            path = path.with_stem(secrets.token_hex(8))
        files.write_atomically(path, serialize_result(result, history, reviewed))
        self._result_stamps[result_id] = files.get_file_stamp(path)

    def _save_review(self, review: ReviewState) -> None:
        """Write `review`, merging its notes with any that another window has saved since."""
        stored_notes, notes, last_saved_notes = (
            self._read_review().notes,
            review.notes,
            self.saved_snapshot.review.notes,
        )
        if stored_notes != last_saved_notes and stored_notes not in notes:
            notes = stored_notes if notes == last_saved_notes else f"{stored_notes}\n{notes}"
        primary_id = (
            self._result_stamps[review.primary][0].stem
            if review.primary in self._result_stamps
            else review.primary
        )
        content = review.model_dump(mode="json") | {"notes": notes, "primary": primary_id}
        files.write_atomically(self._review_path, json.dumps({"format": FORMAT_VERSION, **content}))

    def save(self, snapshot: Snapshot) -> None:
        """Write what has changed since the last save, and delete removed results and pinned images.

        Raises:
            CfciError: If a file cannot be written.
        """
        for result_id, result_state in snapshot.results.items():
            if self.saved_snapshot.results.get(result_id) != result_state or not self._is_file_unchanged(
                result_id
            ):
                self._save_result(result_id, *result_state)
        for pin in snapshot.pins:
            if pin not in self.saved_snapshot.pins:
                image = QImage(pin.image)
                image.setText("Title", pin.title)
                write_png(image, self.directory / f"{pin.id}.png")
        if snapshot.user_brain_mask is not self.saved_snapshot.user_brain_mask:
            self._save_mask(snapshot.user_brain_mask)
        self._save_review(snapshot.review)
        removed_paths = [
            self._result_stamps.pop(result_id)[0]
            for result_id in self.saved_snapshot.results.keys() - snapshot.results
            if self._is_file_unchanged(result_id)
        ]
        for path in removed_paths + [
            self.directory / f"{pin.id}.png" for pin in self.saved_snapshot.pins if pin not in snapshot.pins
        ]:
            with suppress(OSError):
                path.unlink()
        self.saved_snapshot = snapshot
