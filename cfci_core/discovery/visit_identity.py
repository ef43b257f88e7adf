"""The subject and the visit name that one case's metadata, name or directory implies."""

import re
from pathlib import Path

from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery.visit_names import parse_visit_name, split_visit_suffix

SubjectKey = tuple[str, str]
"""A subject's name and scope. The scope, usually a directory, distinguishes subjects of equal name, and is ""
where the name alone identifies the subject."""

_NUMBERED_VISIT_PATTERN = re.compile(
    r"(?i)(BraTS-[A-Z]+-\d{5})-(\d{3})|(UPENN-GBM-\d+)_(\d+)|(BraTSReg_\d+)_(\d+_\d+)|(.+?)_(FU\d+d.*)"
)
_CONTAINER_DIRECTORY_NAMES = {"anat", "images", "mr", "mri", "nifti", "nii", "scans"}


def get_case_directory(case: CaseFiles) -> Path:
    """Return the path that `case` is named after, which need not exist if its files lie beside others'."""
    name = case.base_name or case.name
    return case.directory if case.directory.name == name else case.directory / name


def _infer_from_names(case: CaseFiles) -> tuple[SubjectKey, str]:
    if subject := case.details.get("subject"):
        # Every BIDS data set has a `sub-01`.
        is_bids = subject.startswith("sub-") and not case.study_code
        directories = (case.directory, *case.directory.parents) if is_bids else ()
        scope = next((str(directory) for directory in directories if directory.name == subject), "")
        return (subject, scope), case.details.get("time_point", "")
    if match := _NUMBERED_VISIT_PATTERN.fullmatch(case.base_name or case.name):
        subject, visit = filter(None, match.groups())
        return (subject, ""), visit
    directory = get_case_directory(case)
    if directory.name.lower() in _CONTAINER_DIRECTORY_NAMES:
        directory = directory.parent
    if parse_visit_name(directory.name).is_unambiguous:
        return (directory.parent.name, str(directory.parent)), directory.name
    if parts := split_visit_suffix(directory.name):
        return (parts[0], str(directory.parent)), parts[1]
    return (case.name, ""), ""


def infer_subject_and_visit(case: CaseFiles) -> tuple[SubjectKey, str]:
    """Return the subject of `case` and its visit name, which is "" if unknown."""
    subject_key, visit = _infer_from_names(case)
    return (case.assigned_visit.subject_key if case.assigned_visit else subject_key), visit
