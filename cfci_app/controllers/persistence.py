"""Loading and saving of sessions, and merging of batch results into them. Runs on the file thread."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cfci_app.model.case_session import CaseSession
from cfci_app.model.cohort import BatchResults
from cfci_app.model.result_item import ResultItem
from cfci_app.storage.case_index import IndexRecord, read_index_record, write_index_record
from cfci_app.storage.case_store import CaseStore, Snapshot
from cfci_core.cases.case import Case, read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.errors import CfciError
from cfci_core.export.record import Status, StoredRecord
from cfci_core.export.result_lookup import find_result_name
from cfci_core.io.files import get_file_stamp

_FINGERPRINT_LENGTH = 16  # Hexadecimal digits of a label file's SHA-256.


@dataclass(frozen=True)
class RestoredCase:
    """A loaded case with its session and the store that persists the session."""

    case: Case
    session: CaseSession
    store: CaseStore | None
    """None in scripted runs, and for a case without scans."""


def _compute_batch_fingerprint(batch: BatchResults, case_name: str) -> str:
    """Compute a fingerprint that distinguishes the case's batch result from earlier and later ones."""
    content = batch.results_directory.get_label_path(case_name).read_bytes()
    return hashlib.sha256(content).hexdigest()[:_FINGERPRINT_LENGTH]


def _has_unseen_result(batch: BatchResults, case_name: str, seen_fingerprints: Collection[str]) -> bool:
    """Return whether `batch` has a result for the case that has not been merged into its session yet."""
    has_result = batch.results_directory.read_status(case_name) is not Status.UNSEGMENTED
    return (
        has_result
        and _compute_batch_fingerprint(batch, case_name) + batch.reload_token not in seen_fingerprints
    )


def _merge_batch_result(batch: BatchResults, case: Case, session: CaseSession, session_mtime_ns: int) -> None:
    """Add the case's unseen batch result to `session`, never replacing an edited or accepted primary."""
    stored_name = case.name
    with suppress(
        CfciError
    ):  # of several reviewed results, the window shows the one that has the case's name
        stored_name = find_result_name(batch.results_directory, case) or case.name
    result = (
        batch.results_directory.read_result(replace(case, files=case.files.with_name(stored_name)))
        if _has_unseen_result(batch, stored_name, session.review.batch_results_seen)
        else None
    )
    if result is None:
        return
    result = replace(result, case_name=case.name)
    fingerprint, settings = _compute_batch_fingerprint(batch, stored_name), result.origin.settings
    post_treatment = (
        settings.post_treatment if settings and settings.post_treatment != session.possibly_treated else None
    )
    if (
        post_treatment is False
        and (record := batch.results_directory.read_unverified_record(stored_name))
        and record.format == 1
    ):
        post_treatment = None  # In format 1, False was the default and not an explicit choice.
    session.review = session.copy_review(
        batch_results_seen=tuple(
            {*session.review.batch_results_seen, fingerprint, fingerprint + batch.reload_token}
        ),
        post_treatment=post_treatment
        if session.review.post_treatment is None
        else session.review.post_treatment,
    )
    identical_items = (
        item
        for item in session.result_items
        if item.result and np.array_equal(item.result.labels, result.labels)
    )
    if (item := next(identical_items, None)) is None:
        item = ResultItem(
            f"{result.origin.model.name} (batch)" if session.result_items else result.origin.model.name,
            result,
        )
        session.result_items = (*session.result_items, item)
    for session_item in session.result_items:
        session_item.result = session_item.result and session.apply_post_treatment_flag(session_item.result)
    is_newer = get_file_stamp(batch.results_directory.get_label_path(stored_name))[2] > session_mtime_ns
    if not session.is_reviewed and (session.primary is None or batch.is_explicit or is_newer):
        accepted = batch.results_directory.read_status(stored_name) is Status.ACCEPTED
        session.review = session.copy_review(primary=item.id, accepted=accepted)


def restore_case(source: CaseFiles, work_root: Path | None, batch: BatchResults | None) -> RestoredCase:
    """Read a case and its saved session, and merge in any unseen batch result.

    Args:
        source: Input files of the case.
        work_root: Root directory of saved sessions, or None to start an empty session.
        batch: The attached output of `cfci segment`, if any.

    Returns:
        The case, its session and its store. The displayed result is the primary one, else the latest.
    """
    case = read_case(source)
    store = CaseStore(work_root, case) if work_root and case.scans else None
    session = store.load() if store else CaseSession(possibly_treated=source.possibly_treated)
    edited_items = [item for item in session.result_items if item.edited]
    # Recover from a crash between writing a result and writing the review state.
    if edited_items and session.primary is None and not session.review.discarded:
        session.review = session.copy_review(primary=edited_items[-1].id, accepted=False)
    if batch and case.scans:
        _merge_batch_result(batch, case, session, store.modified_ns if store else 0)
    session.displayed_item = session.primary or next(reversed(session.result_items), None)
    return RestoredCase(case, session, store)


def _read_current_listing(source: CaseFiles, work_root: Path | None) -> IndexRecord:
    """Read the case's saved listing, or return an unsegmented one if it is missing or stale."""
    listing = read_index_record(work_root, source)
    is_current = listing is not None and listing.stamp == source.compute_stamp()
    return listing if listing and is_current else IndexRecord(stamp="", status=Status.UNSEGMENTED)


def read_case_status(
    source: CaseFiles, work_root: Path | None, batch: BatchResults | None
) -> tuple[Status, str, BatchResults | None, StoredRecord | None]:
    """Return the status that `restore_case` would produce, without reading any scans.

    Args:
        source: Input files of the case.
        work_root: Root directory of saved sessions, or None to ignore them.
        batch: The attached output of `cfci segment`, if any.

    Returns:
        The status, the error message, `batch` and the case's record in it. The last two are None if the case
        would not take the batch result. Only the record is None if another program modified the label file.
    """
    listing = _read_current_listing(source, work_root)
    if batch and listing.status not in (Status.EDITED, Status.ACCEPTED):
        seen_fingerprints = listing.batch_results_seen
        # The record holds the checksum, which avoids reading the label file repeatedly.
        if record := batch.results_directory.read_record(source.name):
            if record.labels.sha256[:_FINGERPRINT_LENGTH] + batch.reload_token not in seen_fingerprints:
                return record.status, "", batch, record
        elif _has_unseen_result(batch, source.name, seen_fingerprints):
            return batch.results_directory.read_status(source.name), "", batch, None
    return listing.status, listing.error, None, None


def save_session(
    work_root: Path, source: CaseFiles, store: CaseStore, snapshot: Snapshot, status: Status
) -> None:
    """Write a session snapshot and the case's listing.

    Args:
        work_root: Root directory of saved sessions.
        source: Input files of the case, which identify its listing.
        store: Destination of the snapshot.
        snapshot: Immutable copy of the session.
        status: Status to show in the case table.
    """
    store.save(snapshot)
    write_index_record(work_root, source, status, "", snapshot.review.batch_results_seen)
