"""Discovery and loading of cases for the Python API."""

import warnings
from pathlib import Path

from cfci_core.cases import case
from cfci_core.cases.case import Case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery import layout
from cfci_core.io.images import ImageFile
from cfci_core.modality import Modality
from cfci_core.workflows.series_selection import resolve_series


def find_cases(path: str | Path) -> list[CaseFiles]:
    """Find every case in or below a directory, without loading its scans.

    A `UserWarning` is issued for every directory or archive that is skipped.

    Args:
        path: A directory or a zip archive; or a file, to find the case that it belongs to.

    Returns:
        The cases; at least one.

    Raises:
        CfciError: No case is found.
    """
    search_result = layout.search_cases([path])
    for message in search_result.skip_messages:
        warnings.warn(message, stacklevel=2)
    return search_result.cases


def read_case(files: CaseFiles) -> Case:
    """Read the readable scans of a case. Segmentation reports whether they are sufficient.

    Args:
        files: One of the cases returned by `find_cases`.

    Returns:
        The case, with its scans in memory.
    """
    return case.read_case(resolve_series(files))


def open_case(
    path: str | Path,
    *,
    t1: str | Path | None = None,
    t1ce: str | Path | None = None,
    t2: str | Path | None = None,
    flair: str | Path | None = None,
) -> Case:
    """Find and read the single case in a directory.

    Args:
        path: The directory or zip archive, or any one of the case's files.
        t1: A file to use as the T1 scan instead of the one found by name.
        t1ce: The same for the contrast-enhanced T1 scan.
        t2: The same for the T2 scan.
        flair: The same for the FLAIR scan.

    Returns:
        The case, with its scans in memory.

    Raises:
        CfciError: `path` contains no case, or more than one.
    """
    scan_paths = dict(zip(Modality, (t1, t1ce, t2, flair), strict=True))
    overrides = {modality: ImageFile(Path(file).absolute()) for modality, file in scan_paths.items() if file}
    source = resolve_series(layout.find_case(path))
    return read_case(source.with_selection(overrides))
