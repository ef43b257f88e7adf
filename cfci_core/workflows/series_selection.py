"""Image-based selection of a case's DICOM series or files, where names and tags are ambiguous."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from cfci_core.cases.case import Case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cases.scan import Scan
from cfci_core.discovery.ranking import select_sources
from cfci_core.errors import CfciError
from cfci_core.io.images import ImageSource
from cfci_core.modality import Modality
from cfci_core.models.auxiliary_networks import SCAN_TYPES
from cfci_core.preprocess.check_metrics import predict_scan_type
from cfci_core.preprocess.prepare import prepare_unchecked

if TYPE_CHECKING:
    from cfci_core.discovery.series import Series

_MIN_LOG_PROBABILITY = math.log(0.8)
# What the series description and the contrast agent tag add to the post-contrast logit.
_DESCRIPTION_LOGIT, _AGENT_TAG_LOGIT = 6.0, 1.0
_MIN_CONTRAST_LOG_ODDS = math.log(50)
"""How much likelier contrast agent must be in a T1ce file than in the T1 file that has the same name."""


def _classify_series(series: ImageSource, source: CaseFiles) -> dict[str, float] | None:
    """Return the log probability of every scan type, or None if `series` is unreadable or has no brain."""
    try:
        single_scan_case = Case(source, {Modality.FLAIR: Scan.from_image(series.name, series.read())})
        coarse = prepare_unchecked(single_scan_case, Options(allow_missing=True)).coarse
    except CfciError:
        return None
    logits = predict_scan_type(coarse, Modality.FLAIR)
    return dict(zip(SCAN_TYPES, logits.tolist(), strict=True))


def _classify_post_contrast(contrast_logits: dict["Series", float]) -> list[bool]:
    """Return, for every T1-weighted series, whether it was acquired after contrast injection.

    If acquisition times order the series, they are split at the most likely injection point. Otherwise the
    sign of a series' logit decides.
    """
    logits, times = list(contrast_logits.values()), {series.acquisition.time for series in contrast_logits}
    if None in times or len(times) < len(contrast_logits):
        return [logit > 0 for logit in logits]
    injection_index = max(range(len(logits) + 1), key=lambda start: sum(logits[start:]))
    return [index >= injection_index for index in range(len(logits))]


def _select_misnamed_files(
    log_probabilities: Mapping[ImageSource, Mapping[str, float]], named: Modality, missing: Modality
) -> list[ImageSource]:
    """Return the files, all named as the `named` modality, whose images show the `missing` one.

    T1 and T1ce differ too little for a fixed limit, so each file is also compared with the others.
    """
    logits = {file: values[missing] - values[named] for file, values in log_probabilities.items()}
    is_contrast_conflict = {named, missing} == {Modality.T1, Modality.T1CE}
    return [
        file
        for file, values in log_probabilities.items()
        if values[missing] > _MIN_LOG_PROBABILITY
        and (not is_contrast_conflict or logits[file] - min(logits.values()) > _MIN_CONTRAST_LOG_ODDS)
    ]


def _resolve_files(source: CaseFiles) -> CaseFiles:
    """Assign to each missing modality the files of `conflicting_sources` whose images show it."""
    files_by_modality = {modality: list(files) for modality, files in source.conflicting_sources.items()}
    named_modalities: dict[ImageSource, Modality] = {}
    for named, files in source.conflicting_sources.items():
        log_probabilities = {file: values for file in files if (values := _classify_series(file, source))}
        for missing in source.missing_modalities:
            misnamed_files = _select_misnamed_files(log_probabilities, named, missing)
            if len(misnamed_files) < len(files_by_modality[named]):  # else they are twins of one scan
                for file in misnamed_files:
                    files_by_modality[named].remove(file)
                    files_by_modality.setdefault(missing, []).append(file)
                    named_modalities[file] = named
    candidates, reasons = select_sources(files_by_modality)
    for modality, (best,) in candidates.items():
        if best in named_modalities:
            reasons[modality] = (
                f"{reasons.get(modality, f'{modality} is {best.name}.')} "
                f"Its name suggests {named_modalities[best]}, but its images show {modality}."
            )
    return replace(
        source,
        candidates={**source.candidates, **candidates},
        selection_reasons=reasons,
        needs_classification=False,
    )


def resolve_series(source: CaseFiles) -> CaseFiles:
    """Assign a case's ambiguous DICOM series or files to modalities with the scan-type network.

    This takes about half a second per ambiguous series.

    Args:
        source: A discovered case. It is returned unchanged unless its `needs_classification` is set.

    Returns:
        The case with its series selected, and the reasons for the selection.
    """
    if not source.needs_classification:
        return source
    if source.conflicting_sources:
        return _resolve_files(source)
    series_by_modality: dict[Modality, list[Series]] = {modality: [] for modality in Modality}
    contrast_logits: dict[Series, float] = {}
    for series in cast("tuple[Series, ...]", source.other_sources):
        if series.modality in (Modality.T2, Modality.FLAIR):
            series_by_modality[series.modality].append(series)
        elif series.is_anatomical and (logits := _classify_series(series, source)):
            if (
                series.modality
                or np.logaddexp(logits[Modality.T1], logits[Modality.T1CE]) > _MIN_LOG_PROBABILITY
            ):
                description_logit = (
                    0
                    if series.has_contrast is None
                    else _DESCRIPTION_LOGIT
                    if series.has_contrast
                    else -_DESCRIPTION_LOGIT
                )
                contrast_logits[series] = (
                    logits[Modality.T1CE]
                    - logits[Modality.T1]
                    + description_logit
                    + _AGENT_TAG_LOGIT * series.has_agent_tag
                )
            for modality in (Modality.T2, Modality.FLAIR):
                if series not in contrast_logits and logits[modality] > _MIN_LOG_PROBABILITY:
                    series_by_modality[modality].append(series)
    if not contrast_logits:  # no series was classified as T1-weighted
        series_by_modality |= {
            m: cast("list[Series]", list(source.candidates.get(m, ()))) for m in (Modality.T1, Modality.T1CE)
        }
    for series, is_post_contrast in zip(
        contrast_logits, _classify_post_contrast(contrast_logits), strict=True
    ):
        series_by_modality[Modality.T1CE if is_post_contrast else Modality.T1].append(series)
    candidates, reasons = select_sources(series_by_modality)
    for modality, (best,) in candidates.items():
        if best in contrast_logits or cast("Series", best).modality is None:
            reasons[modality] = (
                f"{reasons.get(modality, f'{modality} is {best.name}.')} Its images show that it is one."
            )
    return replace(source, candidates=candidates, selection_reasons=reasons, needs_classification=False)
