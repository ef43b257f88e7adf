"""Atomic writes, which leave no partial file after a crash or on a full disk, and file name utilities."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cfci_core.errors import CfciError, sanitize_text

_MAX_NAME_BYTES = 220


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is deleted otherwise.

    The temporary file is hidden and has the same directory and extension as `path`. Missing parent
    directories are created.

    Raises:
        CfciError: If an `OSError` occurs in the block or during the replacement.
    """
    temporary_path = path.with_name(f".{secrets.token_hex(4)}-{path.name[-50:]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise CfciError(f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write `content` to `path` atomically, encoding text as UTF-8.

    Raises:
        CfciError: If the file cannot be written.
    """
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def check_inputs_not_overwritten(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Check that none of `output_paths` is the same file as one of `input_paths`.

    Files are compared by device and inode, so links and case-insensitive names are detected.

    Raises:
        CfciError: If an output would overwrite an input.
    """

    def get_file_id(path: Path) -> tuple[int, int]:
        return path.stat().st_dev, path.stat().st_ino

    output_ids = {get_file_id(output_path) for output_path in output_paths if output_path.exists()}
    for input_path in input_paths if output_ids else ():
        if input_path.exists() and get_file_id(input_path) in output_ids:
            raise CfciError(f"{input_path} is an input, and is never replaced. Choose another name.")


def get_file_stamp(path: Path) -> tuple[Path, int, int]:
    """Return the resolved path, size in bytes and mtime in ns, to detect changes without reading a file.

    If the file is inaccessible, return `(path, 0, 0)`.
    """
    try:
        status = path.stat()
    except OSError:
        return path, 0, 0
    return path.resolve(), status.st_size, status.st_mtime_ns


def sanitize_file_name(text: str) -> str:
    """Convert user-supplied `text` to a file name component that is valid on every platform."""
    return shorten_name(re.sub(r"[^\w.+-]+", "-", text).strip(".-"))


def shorten_name(name: str) -> str:
    """Return `name`, made printable and short enough for a file name with the longest output suffix.

    A name that has to change gets a hash suffix, so that distinct names stay distinct.
    """
    encoded_name = os.fsencode(name)
    if len(encoded_name) <= _MAX_NAME_BYTES and sanitize_text(name) == name:
        return name
    prefix = encoded_name[: _MAX_NAME_BYTES - 9].decode(errors="ignore")
    return f"{prefix}-{hashlib.sha256(encoded_name).hexdigest()[:8]}"
