"""Extraction of zip archives into the user's cache directory."""

import hashlib
import os
import shutil
import tempfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from cfci_core.errors import CfciError
from cfci_core.io.files import get_file_stamp

_MAX_COMPRESSION_RATIO = 200  # an uncompressed NIfTI mask can exceed this, but a whole study cannot
_RATIO_EXEMPT_BYTES = 2**28  # the ratio is not enforced up to this extracted size


def extract_archive(path: Path) -> Path:
    """Extract the zip archive at `path` into the cache, unless it has been extracted before.

    Returns:
        The directory of extracted files, which has the archive's stem as its name.

    Raises:
        CfciError: If the archive is unreadable, has an implausible compression ratio, or does not fit on the
            disk.
    """
    home_directory = os.environ.get("CFCI_HOME")
    cache_directory = Path(home_directory, "cache") if home_directory else user_cache_path("cfci-viewer")
    output_directory = (
        cache_directory
        / "archives"
        / hashlib.sha256(repr(get_file_stamp(path)).encode(errors="replace")).hexdigest()[:16]
    )
    if not output_directory.exists():
        try:
            output_directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (
                zipfile.ZipFile(path) as archive,
                tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory,
            ):
                extracted_bytes = sum(member.file_size for member in archive.infolist())
                if extracted_bytes > min(
                    max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size),
                    shutil.disk_usage(temporary_directory).free,
                ):
                    raise CfciError(
                        f"Cannot open {path}: it would unpack to {extracted_bytes / 1e9:.1f} GB, "
                        f"which exceeds the free disk space "
                        f"or {_MAX_COMPRESSION_RATIO} times the archive's size."
                    )
                archive.extractall(Path(temporary_directory, "whole", path.stem))
                with suppress(OSError):  # another process extracted it first
                    Path(temporary_directory, "whole").rename(output_directory)
        except (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise CfciError(f"Cannot open {path}: {error}") from error
    return output_directory / path.stem
