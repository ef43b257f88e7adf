"""Backups in `superseded/`, so that no output ever overwrites a user's work."""

import datetime
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cfci_core.errors import CfciError

BACKUP_DIRECTORY_NAME = "superseded"


def _choose_backup_directory(paths: Sequence[Path]) -> Path:
    """Return a backup directory that contains none of the file names in `paths`.

    Its name is the current minute, so that the files of one run usually share a directory.
    """
    timestamp = datetime.datetime.now().strftime("%Y-%m-%d_%H%M")
    names = itertools.chain([timestamp], (f"{timestamp}_{number}" for number in itertools.count(2)))
    candidates = (paths[0].parent / BACKUP_DIRECTORY_NAME / name for name in names)
    return next(
        directory for directory in candidates if not any((directory / path.name).exists() for path in paths)
    )


@contextmanager
def move_to_backup(paths: Iterable[Path]) -> Iterator[Path | None]:
    """Move the existing `paths` to a directory under `superseded/` before the block overwrites them.

    The files keep their names. They are restored if the block raises before it has rewritten any of them.

    Args:
        paths: Files in one directory. Those that do not exist are ignored.

    Yields:
        The backup directory, or None if no path exists.

    Raises:
        CfciError: If a file cannot be moved.
    """
    existing_paths = [path for path in paths if path.exists()]
    if not existing_paths:
        yield None
        return
    backup_directory, moved_paths = _choose_backup_directory(existing_paths), []
    try:
        try:
            backup_directory.mkdir(parents=True, exist_ok=True)
            for path in existing_paths:
                path.rename(backup_directory / path.name)
                moved_paths.append(path)
        except OSError as error:
            raise CfciError(
                f"Cannot move {existing_paths[0]} to {backup_directory}: {error.strerror}"
            ) from error
        yield backup_directory
    except BaseException:
        if not any(path.exists() for path in moved_paths):
            with suppress(OSError):
                for path in moved_paths:
                    (backup_directory / path.name).rename(path)
                backup_directory.rmdir()
                backup_directory.parent.rmdir()
        raise


def format_backup_note(backup_directory: Path) -> str:
    """Return the note that tells the user that earlier files were moved to `backup_directory`."""
    return f"What was there before is kept in {backup_directory}."
