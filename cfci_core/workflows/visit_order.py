"""Resolution of the visits that a user names into subjects, in chronological order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cfci_core.cases.case import Case
from cfci_core.cases.case_files import AssignedVisit, CaseFiles
from cfci_core.cases.subject import Subject
from cfci_core.discovery.subjects import group_by_subject, infer_subject_name, mark_subject_visits
from cfci_core.discovery.visit_order import VisitOrder, format_visit_list
from cfci_core.errors import CfciError, Remedy
from cfci_core.measure.comparison import deduplicate_names


def create_unknown_order_error(visits: Sequence[CaseFiles]) -> CfciError:
    """Return the error for `visits` whose order neither dates nor names determine."""
    return CfciError(
        f"Neither dates nor names determine the order of the visits {format_visit_list(visits)}.",
        Remedy.SPECIFY_ORDER,
    )


def verify_given_order(visits: Sequence[CaseFiles], *, keep_order: bool = False) -> list[CaseFiles]:
    """Check the order in which a user gave one patient's `visits` against their dates and names.

    Args:
        visits: The cases, earliest first.
        keep_order: Whether the given order takes precedence over dates and names.

    Returns:
        The cases, with `possibly_treated` set where dates, names or `keep_order` confirm an earlier visit.
        The given order alone does not set it, because it may be a shell's alphabetical one.

    Raises:
        CfciError: Dates or names contradict the order, and `keep_order` is not set.
    """
    order = VisitOrder.infer(visits, compare_paths=True)
    if not order.is_contradicted:
        return [
            replace(
                visit,
                possibly_treated=visit.possibly_treated
                or bool(index if keep_order else order.predecessors[index]),
            )
            for index, visit in enumerate(visits)
        ]
    if not keep_order:
        raise CfciError(order.describe_contradiction(), Remedy.KEEP_ORDER)
    subject_key = infer_subject_name(visits), ""
    return mark_subject_visits(
        [
            replace(visit, assigned_visit=AssignedVisit(subject_key, index))
            for index, visit in enumerate(visits)
        ]
    )


def sort_visits(cases: Sequence[Case]) -> list[Case]:
    """Sort one patient's visits by their dates, else by durations and well-known words in their names.

    Args:
        cases: The visits, in any order.

    Returns:
        The same cases, earliest first.

    Raises:
        CfciError: Dates and names do not determine the order.

    Example:
        >>> follow_up(sort_visits([read_case(files) for files in find_cases("P1")]))
    """
    order = VisitOrder.infer([case.files for case in cases], compare_paths=True)
    if not order.is_total:
        raise create_unknown_order_error(order.visits)
    case_by_source_id = {id(case.files): case for case in cases}
    return [case_by_source_id[id(source)] for source in order.sort_visits()]


def resolve_subjects(
    paths: Sequence[Path], sources: Sequence[CaseFiles], *, keep_order: bool = False
) -> list[Subject]:
    """Group cases into subjects with unique names.

    Args:
        paths: The paths that the user gave. If there are several, and as many as cases, the cases are one
            patient's visits in that order.
        sources: The cases discovered under `paths`.
        keep_order: Whether the order of `paths` takes precedence over dates and names.

    Raises:
        CfciError: Dates or names contradict the order of `paths`, and `keep_order` is not set; or it is set,
            and `paths` are not one case each.
    """
    if len(paths) == len(sources) > 1:
        return [
            Subject(infer_subject_name(sources), tuple(verify_given_order(sources, keep_order=keep_order)))
        ]
    if keep_order:
        raise CfciError(
            f"An order needs one path for each visit, but got {len(paths)} for {len(sources)} cases."
        )
    subjects = group_by_subject(sources)
    names = deduplicate_names([subject.name for subject in subjects])
    return [replace(subject, name=name) for subject, name in zip(subjects, names, strict=True)]
