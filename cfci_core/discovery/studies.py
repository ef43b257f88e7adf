"""Grouping of DICOM files into one case per visit, named by a code that does not identify the patient."""

import datetime
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset

from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery.ranking import select_sources
from cfci_core.discovery.series import HeadersByPath, Series, read_headers
from cfci_core.modality import Modality

_PLACEHOLDER_ID_PATTERN = re.compile(r"(?i)|0+|anon\w*|none|unknown|removed|n/?a")
"""Matches the patient IDs that anonymisers assign to every patient."""


def _compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _parse_study_date(header: Dataset) -> datetime.date | None:
    with suppress(ValueError):
        return datetime.date.fromisoformat(str(header.get("StudyDate")))
    return None


def _parse_visit_date(header: Dataset) -> datetime.date | None:
    """Return the study date, or None if it is missing or an anonymiser's placeholder such as 19000101."""
    date = _parse_study_date(header)
    return date if date and date > datetime.date(1900, 1, 1) else None


def _group_by_tags(headers: HeadersByPath, *tags: str) -> list[HeadersByPath]:
    """Group `headers` by the values of `tags`, in sorted order of those values."""
    groups: dict[tuple[str, ...], HeadersByPath] = defaultdict(dict)
    for path, header in headers.items():
        groups[tuple(str(header.get(tag, "")) for tag in tags)][path] = header
    return [groups[key] for key in sorted(groups)]


@dataclass
class _Visit:
    """The series of one or more DICOM studies that form one examination."""

    header: Dataset
    """The header of one file of the visit's first study."""
    series: list[Series]

    @property
    def uid(self) -> str:
        return str(self.header.get("StudyInstanceUID"))

    @property
    def patient_key(self) -> tuple[str, ...] | None:
        """The patient ID and name, or None if the ID is a placeholder."""
        tags = tuple(str(self.header.get(tag) or "").strip() for tag in ("PatientID", "PatientName"))
        return None if _PLACEHOLDER_ID_PATTERN.fullmatch(tags[0]) else tags

    def can_merge(self, other: "_Visit") -> bool:
        """Return whether `other` is a single-series study of the same patient and day.

        Some archives store each series as a separate study. Two complete studies of one day remain separate
        visits.
        """
        frame_uids = [visit.header.get("FrameOfReferenceUID") for visit in (self, other)]
        is_same_patient = self.patient_key == other.patient_key and (
            self.patient_key or (frame_uids[0] and frame_uids[0] == frame_uids[1])
        )
        is_same_day = _parse_study_date(self.header) == _parse_study_date(other.header) and (
            _parse_study_date(self.header) or (frame_uids[0] and frame_uids[0] == frame_uids[1])
        )
        return bool(is_same_patient and is_same_day and len(other.series) == 1)


def _group_into_visits(headers: HeadersByPath) -> list[_Visit]:
    """Group `headers` into visits, sorted by study date and time."""
    studies = [
        _Visit(
            next(iter(study_headers.values())),
            [
                series
                for series_headers in _group_by_tags(study_headers, "SeriesInstanceUID")
                for series in Series.from_headers(series_headers)
            ],
        )
        for study_headers in _group_by_tags(headers, "StudyInstanceUID", "PatientID")
    ]
    visits: list[_Visit] = []
    for study in sorted(studies, key=lambda study: len(study.series) == 1):
        if target_visit := next((visit for visit in visits if visit.can_merge(study)), None):
            target_visit.series += study.series
        else:
            visits.append(study)
    return sorted(
        visits, key=lambda visit: f"{visit.header.get('StudyDate')} {visit.header.get('StudyTime')}"
    )


def sort_by_acquisition_order(series: Iterable[Series]) -> list[Series]:
    """Sort `series` by acquisition time, then by series number."""

    def get_sort_key(item: Series) -> tuple[datetime.time, int]:
        return item.acquisition.time or datetime.time.min, int(
            re.sub(r"\D", "", item.name.partition(":")[0]) or 0
        )

    return sorted(series, key=get_sort_key)


def _assign_modalities(series: list[Series]) -> tuple[dict[Modality, list[Series]], bool]:
    """Return the series of each modality, and whether the images must be classified to resolve them.

    A T1 series whose description does not mention contrast counts as T1ce if it was acquired after a T1ce
    series, or if there is no T1ce series and it has the contrast agent tag.
    """
    series_by_modality = {
        modality: [item for item in series if item.modality is modality] for modality in Modality
    }
    unspecified_t1_series = [item for item in series_by_modality[Modality.T1] if item.has_contrast is None]
    is_contrast_ambiguous = bool(unspecified_t1_series) and not series_by_modality[Modality.T1CE]
    first_contrast_time = min(
        filter(None, (item.acquisition.time for item in series_by_modality[Modality.T1CE])),
        default=datetime.time.max,
    )
    for t1_series in unspecified_t1_series:
        if (is_contrast_ambiguous and t1_series.has_agent_tag) or (
            t1_series.acquisition.time or datetime.time.min
        ) > first_contrast_time:
            series_by_modality[Modality.T1].remove(t1_series)
            series_by_modality[Modality.T1CE].append(t1_series)
    has_unknown_series = any(item.is_anatomical and item.modality is None for item in series)
    return series_by_modality, is_contrast_ambiguous or (
        has_unknown_series and not all(series_by_modality.values())
    )


def find_dicom_cases(paths: Iterable[Path], root: Path) -> list[CaseFiles]:
    """Build one case for each visit among DICOM files.

    A case's name depends only on its study UID, so it is the same whichever directory was searched.

    Args:
        paths: The files. Duplicates, corrupt files and images that are not MR are ignored.
        root: The searched directory, which becomes each case's `directory`.
    """
    headers = read_headers(paths)
    unique_headers = dict(next(iter(copies.items())) for copies in _group_by_tags(headers, "SOPInstanceUID"))
    visits_by_patient: dict[object, list[_Visit]] = defaultdict(list)
    for visit in _group_into_visits(unique_headers):
        visits_by_patient[visit.patient_key or visit.uid].append(visit)
    cases = []
    for visits in visits_by_patient.values():
        # Hash the study UID, because the hash of a patient ID could be reversed by brute force.
        subject = f"sub-{_compute_short_hash(visits[0].uid)}"
        dates = [_parse_visit_date(visit.header) for visit in visits]
        is_order_known = len(visits) == 1 or len(set(dates) - {None}) == len(visits)
        for visit_number, (visit, date) in enumerate(zip(visits, dates, strict=True), 1):
            series = sort_by_acquisition_order(visit.series)
            series_by_modality, needs_classification = _assign_modalities(series)
            candidates, reasons = select_sources(
                {
                    modality: sorted(matches, key=lambda item: not item.is_modality_from_description)
                    for modality, matches in series_by_modality.items()
                }
            )
            study_code = f"study-{_compute_short_hash(visit.uid)}"
            cases.append(
                CaseFiles(
                    name=study_code,
                    directory=root,
                    candidates=candidates,
                    other_sources=tuple(series),
                    selection_reasons=reasons,
                    needs_classification=needs_classification,
                    details={
                        "subject": subject,
                        "time_point": f"tp{visit_number}" if is_order_known else study_code,
                    },
                    date=date,
                    study_code=study_code,
                )
            )
    return cases
