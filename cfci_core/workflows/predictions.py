"""Matching and scoring of predicted label files against their references."""

import re
from contextlib import suppress
from pathlib import Path

from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.label_maps import read_labels
from cfci_core.discovery.layout import search_cases
from cfci_core.errors import CfciError
from cfci_core.export import superseded
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.io.images import IMAGE_SUFFIX_PATTERN, ImageFile
from cfci_core.labels import CONVENTION_MAPPINGS, Convention, list_scored_regions
from cfci_core.measure.cavity_scores import score_cavity
from cfci_core.measure.scores import compute_scores
from cfci_core.measure.summary import CaseScores
from cfci_core.modality import Modality
from cfci_core.workflows.loading import read_case

_LABEL_SUFFIX = re.compile(r"(?i)(^|[-_. ])(seg\w*|pred\w*|labels?|mask|gt)$")


def _find_label_files(path: Path) -> dict[str, Path]:
    """Return the label files at or below `path` by case name, without superseded ones."""
    if not path.exists():
        raise CfciError(f"{path} does not exist")
    paths = [path] if path.is_file() else sorted(path.rglob("[!.]*"))
    files_by_case: dict[str, Path] = {}
    for file in paths:
        if (
            not IMAGE_SUFFIX_PATTERN.search(file.name)
            or superseded.BACKUP_DIRECTORY_NAME in file.relative_to(path).parts
        ):
            continue
        stem = ImageFile(file).stem
        name = _LABEL_SUFFIX.sub("", stem) or file.parent.name
        if name in files_by_case:
            raise CfciError(
                f"{files_by_case[name]} and {file} both match case {name}; expected one label file"
            )
        files_by_case[name] = file
    return files_by_case


def find_references(paths: list[Path]) -> list[CaseFiles]:
    """Return the cases under `paths`, or one case per label file if no discovered case has labels."""
    with suppress(CfciError):  # discovery does not treat this program's exports as cases
        sources = search_cases(paths).cases
        if any(case.label_path for case in sources):
            return sources
    return [
        CaseFiles(name, file.parent, {}, label_path=file)
        for path in paths
        for name, file in _find_label_files(path).items()
    ]


def find_predictions(sources: list[CaseFiles], path: Path) -> dict[str, Path]:
    """Return the prediction files at or below `path`, by case name.

    A single file is matched to a single entry of `sources`, whatever their names.

    Raises:
        CfciError: `path` does not exist, or two files match the same case.
    """
    if path.is_file() and len(sources) == 1:
        return {sources[0].name: path}
    return _find_label_files(path)


def score_file(source: CaseFiles, prediction: Path | None, convention: Convention | None) -> CaseScores:
    """Score a predicted label file against a case's reference labels.

    Args:
        source: The case, with its reference label file.
        prediction: The predicted label file, or None if none was found.
        convention: The prediction's label convention. None falls back to the reference's.

    Returns:
        The scores, with the confidence estimates from the prediction's record if it has one.

    Raises:
        CfciError: The prediction or the reference is missing or unreadable.
    """
    if source.label_path is None or prediction is None:
        raise CfciError(f"There is no {'prediction' if source.label_path else 'reference'} for {source.name}")
    case = read_case(source.with_selection({Modality.T2: None, Modality.FLAIR: None}))
    case_with_t1ce = case if Modality.T1CE in case.scans else None
    reference = read_labels(
        source.label_path,
        convention=source.convention,
        proposed_mapping=source.label_mapping,
        case=case_with_t1ce,
    )
    reference_meaning = CONVENTION_MAPPINGS[source.convention] if source.convention else source.label_mapping
    predicted = read_labels(
        prediction,
        reference.grid,
        convention=convention,
        proposed_mapping=reference_meaning,
        case=case_with_t1ce,
        is_prediction=True,
    )
    region_scores = compute_scores(
        predicted.labels,
        reference.labels,
        reference.grid,
        list_scored_regions(predicted.regions, reference.regions),
    )
    cavity = score_cavity(predicted.labels, reference.labels, reference.grid.voxel_ml)
    record = ResultsDirectory(prediction.parent).read_record(ImageFile(prediction).stem)
    if record is None:
        return CaseScores(source.name, region_scores, cavity=cavity)
    recorded_statistics = {region: record.regions[region] for region in region_scores}
    return CaseScores(source.name, region_scores, record.trained_on, recorded_statistics, cavity=cavity)
