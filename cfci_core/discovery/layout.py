"""Recursive search for cases, in the directory layouts of public data sets and of clinical exports."""

__lazy_modules__ = ["cfci_core.discovery"]

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery import cases_csv, dataset, derivatives, grouping, names, studies
from cfci_core.discovery.grouping import ParsedImageName
from cfci_core.discovery.subjects import add_visit_date, mark_follow_up_visits
from cfci_core.discovery.visit_identity import get_case_directory
from cfci_core.errors import CfciError, sanitize_text
from cfci_core.io import archives
from cfci_core.io.files import shorten_name
from cfci_core.io.images import IMAGE_SUFFIX_PATTERN, ImageFile
from cfci_core.modality import Modality, has_sufficient_modalities

_DERIVED_DIRECTORY_TOKENS = {
    *("seg", "segmentation", "segmentations", "derivatives", "registered", "reg", "coreg", "atlas"),
    *("preprocessed", "processed", "stripped", "strip", "bet", "normalized", "normalised", "resampled"),
}
_BIDS_COPY_DIRECTORY_NAMES = ("derivatives", "sourcedata")
"""Directories that are searched only if there is no BIDS case beside them."""


def _list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the sorted files and subdirectories of `directory`, without hidden ones."""
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise CfciError(f"Cannot open {directory}: {error.strerror}") from error
    visible_entries = [
        entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"
    ]
    # os.path.isdir returns False for a symlink loop instead of raising.
    is_directory = {entry: os.path.isdir(entry) for entry in visible_entries}  # noqa: PTH112
    return [Path(entry) for entry in visible_entries if not is_directory[entry]], [
        Path(entry) for entry in visible_entries if is_directory[entry]
    ]


def _filter_images(files: list[Path]) -> list[ImageFile]:
    """Return the image files among `files`, excluding this program's exports."""
    images = (
        ImageFile(path) for path in files if IMAGE_SUFFIX_PATTERN.search(path.name) and not path.is_fifo()
    )
    return [image for image in images if not image.is_cfci_export]


def _find_nested_images(directory: Path) -> list[ImageFile]:
    """Return the images in `directory` or, if it has none, in the subdirectories that XNAT adds."""
    try:
        files, subdirectories = _list_directory(directory)
    except CfciError:
        return []
    xnat_directories = [
        subdirectory
        for subdirectory in subdirectories
        if subdirectory.name.lower() in ("nifti", "resources", "files") and not subdirectory.is_symlink()
    ]
    return _filter_images(files) or [
        image for xnat_directory in xnat_directories for image in _find_nested_images(xnat_directory)
    ]


def _parse_modality_directories(directories: list[Path]) -> list[ParsedImageName]:
    """Parse the layout `T1/scan.nii`, `T2/scan.nii` and so on; return an empty list for any other.

    Directories of time points named t1 and t2, which contain several modalities each, do not match.
    """
    parsed_names: list[ParsedImageName] = []
    if (
        len({names.infer_modality(names.tokenize_name(directory.name)) for directory in directories} - {None})
        < 2
    ):
        return parsed_names
    for directory in directories:
        directory_tokens = names.tokenize_name(directory.name)
        if names.infer_modality(directory_tokens) or names.is_tumour_mask(directory_tokens):
            items = grouping.parse_image_names(_find_nested_images(directory), directory)
            if len({item.modality for item in items} - {None}) > 2:
                return []
            for item in items:
                subject_tokens = names.strip_acquisition_tokens(
                    names.get_subject_tokens(names.tokenize_name(item.image.stem))
                )
                parsed_names.append(ParsedImageName(item.image, subject_tokens, directory_tokens))
    return parsed_names


def _is_dicom(path: Path) -> bool:
    """Return whether `path` has a DICOM preamble, or begins with a tag of group 2 or 8."""
    try:
        with path.open("rb") as file:
            first_bytes = file.read(132)
    except OSError:
        return False
    return first_bytes[128:] == b"DICM" or first_bytes[:2] in (b"\x02\x00", b"\x08\x00")


def _find_dicom_cases(paths: list[Path], root: Path, table_path: Path | None) -> list[CaseFiles]:
    """Return the cases among the DICOM files `paths`, with the overrides in `cases.csv` applied."""
    return cases_csv.apply_overrides(
        studies.find_dicom_cases(paths, root), table_path or cases_csv.find_table_path(root)
    )


@dataclass
class SearchResult:
    """The cases that a search found, and the locations that it skipped."""

    cases: list[CaseFiles] = field(default_factory=list)
    skip_messages: list[str] = field(default_factory=list)
    """One message for each location that may contain scans but produced no case."""


class _DirectoryWalker:
    """The state of one search. DICOM files are only collected, because a study may span directories."""

    def __init__(self, root: Path) -> None:
        self.root, self.result = root, SearchResult()
        self.dicom_paths: list[Path] = []
        self._visited_paths: set[str] = set()

    def _record_skipped(self, path: Path, cause: str) -> None:
        self.result.skip_messages.append(
            sanitize_text(f"Passed over {path.relative_to(self.root)}: {cause}.")
        )

    def _find_cases_in_directory(
        self, directory: Path, files: list[Path], subdirectories: list[Path]
    ) -> list[CaseFiles]:
        """Return the cases in `directory`; remove their per-modality directories from `subdirectories`."""
        images = _filter_images(files)
        json_path = dataset.find_dataset_json(directory) if images else None
        if json_path and (cases := dataset.find_dataset_cases(directory, images, json_path)):
            return cases
        modality_images = _parse_modality_directories(subdirectories)
        subdirectories[:] = [
            subdirectory
            for subdirectory in subdirectories
            if all(subdirectory not in item.image.path.parents for item in modality_images)
        ]
        return grouping.group_into_cases(
            grouping.parse_image_names(images, directory) + modality_images, directory
        )

    def visit(self, directory: Path, enclosing_cases: Sequence[CaseFiles] = ()) -> None:
        """Search `directory` recursively. `enclosing_cases` are the cases of an ancestor directory."""
        if os.path.realpath(directory) in self._visited_paths:  # a symlink to a visited directory
            return
        self._visited_paths.add(os.path.realpath(directory))
        try:
            files, subdirectories = _list_directory(directory)
            cases = self._find_cases_in_directory(directory, files, subdirectories)
        except CfciError as error:
            if directory == self.root:
                raise
            self._record_skipped(directory, str(error).rpartition(": ")[2])
            return
        if (
            enclosing_cases
            and cases
            and not _are_independent_cases(cases, directory.relative_to(enclosing_cases[0].directory))
        ):
            self._record_skipped(directory, f"it seems to be derived from {enclosing_cases[0].name}")
            cases = []
        first_case_index = len(self.result.cases)
        self.result.cases += map(derivatives.add_derived_mask, cases)
        for path in files:
            if path.suffix.lower() == ".zip":
                self._record_skipped(path, "an archive is read only when it is opened itself")
            elif not IMAGE_SUFFIX_PATTERN.search(path.name) and path.is_file() and _is_dicom(path):
                self.dicom_paths.append(path)
        for subdirectory in sorted(subdirectories, key=lambda path: path.name in _BIDS_COPY_DIRECTORY_NAMES):
            if subdirectory.name in _BIDS_COPY_DIRECTORY_NAMES and any(
                "subject" in case.details for case in self.result.cases[first_case_index:]
            ):
                self._record_skipped(subdirectory, "its scans belong to the BIDS subjects beside it")
            else:
                self.visit(
                    subdirectory, [case for case in cases if len(case.candidates) > 1] or enclosing_cases
                )


def _are_independent_cases(cases: list[CaseFiles], relative_path: Path) -> bool:
    """Return whether `cases` inside another case's directory are not just derived copies of its scans."""
    tokens = {token for part in relative_path.parts for token in names.tokenize_name(part)}
    return not tokens & _DERIVED_DIRECTORY_TOKENS and any(
        has_sufficient_modalities(case.candidates) for case in cases
    )


def _is_variant_case(case: CaseFiles) -> bool:
    """Return whether every scan of `case` is an auxiliary variant, such as an unstripped copy."""
    sources = [source for candidates in case.candidates.values() for source in candidates]
    return bool(sources) and all(names.is_variant(names.tokenize_name(source.name)) for source in sources)


def _list_name_prefixes(case: CaseFiles) -> list[str]:
    """Return the prefixes that can make the name of `case` unique, the outermost first."""
    return [case.study_code] if case.study_code else [*get_case_directory(case).parent.parts[1:]]


def list_possible_names(case: CaseFiles) -> list[str]:
    """Return the names that `make_names_unique` can give `case`, the shortest first."""
    parts = [*_list_name_prefixes(case), case.base_name or case.name]
    return [shorten_name("_".join(parts[start:])) for start in reversed(range(len(parts)))]


def make_names_unique(cases: list[CaseFiles]) -> list[CaseFiles]:
    """Remove duplicate cases, and prefix equal names with ancestor directory names until they differ.

    DICOM cases are prefixed with their study code instead. The original name is kept in `base_name`.
    """
    unique_cases = {case.key: case for case in cases}.values()
    cases = [
        replace(case, name=case.base_name or case.name, base_name=case.base_name or case.name)
        for case in unique_cases
    ]
    available_prefixes = list(map(_list_name_prefixes, cases))
    while True:
        # File names are case-insensitive on Windows and macOS.
        counts = Counter(case.name.casefold() for case in cases)
        duplicate_indices = [index for index, case in enumerate(cases) if counts[case.name.casefold()] > 1]
        if not duplicate_indices:
            return [replace(case, name=shorten_name(case.name)) for case in cases]
        for index in duplicate_indices:
            prefix = available_prefixes[index].pop() if available_prefixes[index] else index
            cases[index] = replace(cases[index], name=f"{prefix}_{cases[index].name}")


def _search_path(path: Path) -> SearchResult:
    """Search one directory, zip archive, DICOMDIR, `cases.csv` or image file for cases."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 - a symlink must keep its own name
    if not os.path.exists(path):  # noqa: PTH110 - also False for a name that is too long
        raise CfciError(f"{path} does not exist")
    if path.is_file() and path.suffix.lower() == ".zip":
        path = archives.extract_archive(path)
    elif path.is_file() and path.name.upper() == "DICOMDIR":
        path = path.parent
    directory = path if path.is_dir() else path.parent
    table_path = path if path.suffix.lower() == ".csv" and path.is_file() else None
    walker = _DirectoryWalker(directory)
    walker.visit(directory)
    cases, skip_messages = walker.result.cases, walker.result.skip_messages
    if walker.dicom_paths:
        cases += _find_dicom_cases(walker.dicom_paths, directory, table_path)
    if any(case.study_code for case in cases) and skip_messages:  # the paths may contain patient names
        skip_messages = [f"Passed over {len(skip_messages)} archives, unreadable folders or derived copies."]
    if path.is_file() and not table_path:
        cases, skip_messages = [case for case in cases if path in case.paths], []
    primary_names = {case.name for case in cases if not _is_variant_case(case)}
    if cases := [case for case in cases if case.name not in primary_names or not _is_variant_case(case)]:
        return SearchResult(cases, skip_messages)
    # No modality was recognised. Return the images, so that the user can assign them.
    images = _filter_images([path] if path.is_file() else _list_directory(directory)[0])
    if not images:
        message = f"There are no MRI scans in {path}: no NIfTI, NRRD, MHA or DICOM files."
        raise CfciError(" ".join([message, *skip_messages[:3]]))
    if len(images) == 1 and images[0].volume_count == len(Modality):
        images = [ImageFile(images[0].path, channel) for channel in range(len(Modality))]
    return SearchResult([CaseFiles(directory.name, directory, {}, tuple(images))], skip_messages)


def search_cases(paths: Iterable[str | Path]) -> SearchResult:
    """Find all cases under `paths`, with unique names and with follow-up visits marked.

    Args:
        paths: Directories and zip archives, which are searched recursively, or files, which select the cases
            that they belong to.

    Returns:
        At least one case for each path, and messages about skipped locations.

    Raises:
        CfciError: If a path does not exist, is unreadable, or contains no images.
    """
    results = [_search_path(Path(path)) for path in paths]
    cases = make_names_unique([add_visit_date(case) for result in results for case in result.cases])
    return SearchResult(
        mark_follow_up_visits(cases), [message for result in results for message in result.skip_messages]
    )


def find_case(path: str | Path) -> CaseFiles:
    """Return the only case under `path`, or else the only case directly in that directory.

    Raises:
        CfciError: If there is no case, or more than one.
    """
    cases = search_cases([path]).cases
    top_level_cases = [
        case
        for case in cases
        if not case.study_code and case.directory == Path(os.path.abspath(path))  # noqa: PTH100
    ]
    first_case, *other_cases = (
        top_level_cases if len(top_level_cases) == 1 and len(top_level_cases[0].candidates) > 1 else cases
    )
    if other_cases:
        raise CfciError(
            f"{path} holds {len(other_cases) + 1} cases "
            f"({first_case.name}, {other_cases[0].name}, ...), not one"
        )
    return first_case
