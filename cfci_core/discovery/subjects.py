"""Grouping of cases into subjects, and marking of the visits that may follow treatment."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.subject import Subject
from cfci_core.discovery.visit_dates import read_bids_date
from cfci_core.discovery.visit_identity import SubjectKey, get_case_directory, infer_subject_and_visit
from cfci_core.discovery.visit_names import parse_visit_name
from cfci_core.discovery.visit_order import VisitOrder, get_visit_label

_NUMBERED_FOLLOW_UP_PATTERN = re.compile(
    r"(?i)BraTS-[A-Z]+-\d{5}-(?!000)\d{3}|UPENN-GBM-\d+_[2-9]\d|BraTSReg_\d+_(?!00)\d+_\d+"
)


def _find_related_subject(case: CaseFiles, key: SubjectKey, scoped_keys: set[SubjectKey]) -> SubjectKey:
    """Return the one of `scoped_keys` that `case` belongs to, or else its own unscoped `key`.

    A subject that the user named joins the only one of that name. `P1` joins its sibling `P1_week-6`, and
    `P1/M3` its sibling `P1/baseline`.
    """
    if case.details.get("subject"):
        matches = [scoped_key for scoped_key in scoped_keys if scoped_key[0] == key[0]]
        return matches[0] if len(matches) == 1 else key
    directory, name = get_case_directory(case), case.base_name or case.name
    candidates = [(name, str(directory)), (name, str(directory.parent))]
    if (visit := parse_visit_name(name)).duration or visit.stage or visit.date_range:
        candidates.append((directory.parent.name, str(directory.parent)))
    return next((candidate for candidate in candidates if candidate in scoped_keys), key)


def group_by_subject_key(cases: Iterable[CaseFiles]) -> dict[SubjectKey, list[CaseFiles]]:
    """Group `cases` by subject, without ordering each subject's visits."""
    keyed_cases = [(case, infer_subject_and_visit(case)[0]) for case in cases]
    scoped_keys = {key for _, key in keyed_cases if key[1]}
    visits_by_subject: dict[SubjectKey, list[CaseFiles]] = defaultdict(list)
    for case, key in keyed_cases:
        is_final = key[1] or case.assigned_visit
        visits_by_subject[key if is_final else _find_related_subject(case, key, scoped_keys)].append(case)
    return visits_by_subject


def group_by_subject(cases: Iterable[CaseFiles]) -> list[Subject]:
    """Group `cases` by DICOM tags, BIDS sessions, a data set's numbering, or the names of the visits."""
    orders = [(name, VisitOrder.infer(visits)) for (name, _), visits in group_by_subject_key(cases).items()]
    return [Subject(name, order.sort_visits(), order.is_total) for name, order in orders]


def _has_follow_up_name(case: CaseFiles, *, precedes_another_visit: bool) -> bool:
    """Return whether the name of `case` denotes a later visit even if no earlier one is present.

    Args:
        case: The visit.
        precedes_another_visit: Whether it is known to be earlier than a visit with a lower sequence number,
            in which case its own number means nothing.
    """
    case_name = case.base_name or case.name
    stem = re.sub(r"[-_ \d]+$", "", case_name)  # `postop_001` is a patient, not a visit, but is treated
    name = parse_visit_name(
        infer_subject_and_visit(case)[1] or (stem if parse_visit_name(stem).is_unambiguous else "")
    )
    if precedes_another_visit and name.stage is None:
        return False
    return name.implies_treatment or bool(_NUMBERED_FOLLOW_UP_PATTERN.fullmatch(case_name))


def mark_subject_visits(visits: Sequence[CaseFiles]) -> list[CaseFiles]:
    """Return one subject's `visits` with `possibly_treated` set on those that are known to be later ones."""
    predecessors = VisitOrder.infer(visits).predecessors
    numbers = [(parse_visit_name(get_visit_label(visit)).counter or ("", 0))[1] for visit in visits]

    def is_later_visit(index: int) -> bool:
        is_misnumbered = any(
            index in earlier_indices and numbers[later_index] < numbers[index]
            for later_index, earlier_indices in predecessors.items()
        )
        return bool(predecessors[index]) or _has_follow_up_name(
            visits[index], precedes_another_visit=is_misnumbered
        )

    return [replace(visit, possibly_treated=is_later_visit(index)) for index, visit in enumerate(visits)]


def mark_follow_up_visits(cases: list[CaseFiles]) -> list[CaseFiles]:
    """Return `cases` with `possibly_treated` set on later visits, by their known order or by their names."""
    marked_by_id = {
        id(visit): marked_visit
        for visits in group_by_subject_key(cases).values()
        for visit, marked_visit in zip(visits, mark_subject_visits(visits), strict=True)
    }
    return [marked_by_id[id(case)] for case in cases]


def add_visit_date(case: CaseFiles) -> CaseFiles:
    """Return `case` with the date that BIDS tables or its visit name give, unless it is a DICOM study."""
    if case.study_code:
        return case
    session, date = case.details.get("time_point"), None
    if session:
        date = read_bids_date(case.directory, case.details["subject"], session)
    earliest, latest = parse_visit_name(get_visit_label(case)).date_range or (None, None)
    return replace(case, date=date or (earliest if earliest == latest else None))


def infer_subject_name(visits: Sequence[CaseFiles]) -> str:
    """Return the subject name that one patient's `visits` share, or else the first visit's name."""
    (name, _), *other_keys = group_by_subject_key(visits)
    return visits[0].name if other_keys else name
