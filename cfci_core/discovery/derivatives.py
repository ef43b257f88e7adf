"""Tumour masks of BIDS cases, in the data set's `derivatives/` directory or beside the scans."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery.dataset import parse_label_mapping
from cfci_core.errors import CfciError
from cfci_core.io import tables
from cfci_core.io.images import IMAGE_SUFFIX_PATTERN, ImageFile
from cfci_core.labels import parse_segment_name

DIRECTORY_NAME = "derivatives"
_TUMOUR_PATTERN = re.compile(r"(?i)tumou?r|lesion|glio|gbm|brats|metasta|gtv")
_MANUAL_PATTERN = re.compile(r"(?i)manual|corrected|expert|truth|^labels?$")
_OTHER_STRUCTURE_PATTERN = re.compile(r"(?i)brain(?![-_]?tumou?r)|tissue|aseg|aparc|^(gm|wm|csf)$")
_SUBREGION_PATTERN = re.compile(r"(?i)core|enhanc|necro|edema")
_NATIVE_SPACES = {"orig", "native", "individual", "scanner", "t1w", "t2w", "flair"}


def _parse_entities(stem: str) -> dict[str, str]:
    """Return the lower-case `key-value` entities of a BIDS file stem."""
    return dict(re.findall(r"([a-z]+)-([^\W_]+)", stem.lower()))


def _read_label_names(mask: ImageFile, pipeline_directory: Path) -> dict[str, str]:
    """Return the name of each non-zero value from the nearest `dseg.tsv` that applies to `mask`, if any."""
    entities = _parse_entities(mask.stem).items()
    for directory in mask.path.parents[: len(mask.path.relative_to(pipeline_directory).parts)]:
        table_paths = [
            path for path in directory.glob("*dseg.tsv") if _parse_entities(path.stem).items() <= entities
        ]
        if table_paths:
            with suppress(CfciError):
                rows = tables.read_csv(max(table_paths, key=lambda path: len(path.name)))
                names = {row.get("index", "").strip(): row.get("name", "") for row in rows}
                return {index: name for index, name in names.items() if index.isdecimal() and int(index)}
    return {}


def _is_tumour_mask(mask: ImageFile, pipeline_directory: Path) -> bool:
    """Return whether the table, entities or pipeline of `mask` show that it labels the tumour alone."""
    entities = _parse_entities(mask.stem)
    descriptions = [entities[key] for key in ("desc", "label", "seg", "atlas") if key in entities]
    names_tumour = any(map(_TUMOUR_PATTERN.search, descriptions))
    if mask.stem.endswith(("_mask", "_roi")):
        return names_tumour and not any(map(_SUBREGION_PATTERN.search, descriptions))
    if not mask.stem.endswith(("_dseg", "_seg")):
        return False
    if names := _read_label_names(mask, pipeline_directory):
        return all(_TUMOUR_PATTERN.search(name) or parse_segment_name(name) for name in names.values())
    is_tumour_pipeline = any(
        pattern.search(pipeline_directory.name) for pattern in (_TUMOUR_PATTERN, _MANUAL_PATTERN)
    )
    return names_tumour or (
        is_tumour_pipeline and not any(map(_OTHER_STRUCTURE_PATTERN.search, descriptions))
    )


def _iter_pipeline_directories(dataset_directory: Path) -> Iterator[Path]:
    """Yield `dataset_directory` and the directories of its derivatives."""
    parent = dataset_directory.parent
    if parent.name == DIRECTORY_NAME:
        root = parent
    else:
        root = (parent if dataset_directory.name == "rawdata" else dataset_directory) / DIRECTORY_NAME
    yield from (dataset_directory, root)
    yield from sorted(path for path in root.glob("[!.]*") if not path.name.startswith("sub-"))


def add_derived_mask(case: CaseFiles) -> CaseFiles:
    """Return a BIDS `case` with the tumour mask of its subject and session; any other case unchanged.

    A mask in a template's space, or one that this program exported, does not count. Of several masks a manual
    one is taken, and none if that leaves a choice.
    """
    subject = case.details.get("subject")
    subject_directory = next(
        (directory for directory in (case.directory, *case.directory.parents) if directory.name == subject),
        None,
    )
    if case.label_path or case.study_code or subject_directory is None:
        return case
    session = case.details["time_point"].lower().removeprefix("ses-")
    scan_spaces = {_parse_entities(scan.name).get("space", "orig") for scan in case.selected_sources.values()}
    spaces = _NATIVE_SPACES if scan_spaces <= _NATIVE_SPACES else scan_spaces
    masks = {}
    for pipeline_directory in _iter_pipeline_directories(subject_directory.parent):
        for path in (pipeline_directory / subject_directory.name).rglob(f"{subject}_*"):
            mask, entities = ImageFile(path), _parse_entities(path.name)
            if (
                IMAGE_SUFFIX_PATTERN.search(path.name)
                and entities.get("ses", "") == session
                and entities.get("space", "orig") in spaces
                and _is_tumour_mask(mask, pipeline_directory)
                and not mask.is_cfci_export
            ):
                masks[mask] = pipeline_directory
    manual_masks = [
        mask
        for mask, pipeline_directory in masks.items()
        if _MANUAL_PATTERN.search(pipeline_directory.name) or _MANUAL_PATTERN.search(mask.stem)
    ]
    if len(candidates := manual_masks or list(masks)) != 1:
        return case
    [mask] = candidates
    label_mapping = parse_label_mapping(_read_label_names(mask, masks[mask]))
    return replace(case, label_path=mask.path, label_mapping=label_mapping)
