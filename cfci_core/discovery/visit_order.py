"""The chronological order of one subject's visits, as far as the user, dates and names determine it."""

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, pairwise

from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery.visit_identity import get_case_directory, infer_subject_and_visit
from cfci_core.discovery.visit_names import Stage, VisitName, compare_visit_names, parse_visit_name

_PATH_DEPTH = 3
"""How many trailing path components may name a visit, as in `preop/P1/nifti`."""


def get_visit_label(case: CaseFiles) -> str:
    """Return the visit name of `case`, or its case name if it has none."""
    return infer_subject_and_visit(case)[1] or case.base_name or case.name


def format_visit_list(visits: Sequence[CaseFiles]) -> str:
    """Return the names of `visits`, separated by commas; their case names unless visit names differ."""
    labels = [get_visit_label(visit) for visit in visits]
    return ", ".join(labels if len(set(labels)) == len(labels) else [visit.name for visit in visits])


def _parse_labels(visits: Sequence[CaseFiles]) -> list[VisitName]:
    """Parse each visit's label. A case named after the subject of named visits is the initial visit."""
    subjects = {subject for (subject, _), visit in map(infer_subject_and_visit, visits) if visit}
    return [
        VisitName(stage=Stage.INITIAL) if label in subjects else parse_visit_name(label)
        for label in map(get_visit_label, visits)
    ]


def _compare_paths(first: CaseFiles, second: CaseFiles) -> int:
    """Compare the innermost directory names that differ and imply an order; 0 if there are none."""
    first_parts, second_parts = (
        (case.directory if case.study_code else get_case_directory(case)).parts[::-1][:_PATH_DEPTH]
        for case in (first, second)
    )
    comparisons = (
        compare_visit_names(parse_visit_name(first_part), parse_visit_name(second_part))
        for first_part, second_part in zip(first_parts, second_parts, strict=False)
    )
    return next(filter(None, comparisons), 0)


def _compare_metadata(first: CaseFiles, second: CaseFiles) -> int:
    """Return -1 or 1 if the user's order or the dates make `first` the earlier or later visit, else 0."""
    if first.assigned_visit and second.assigned_visit:
        difference = first.assigned_visit.index - second.assigned_visit.index
        return (difference > 0) - (difference < 0)
    if first.date and second.date and first.date != second.date:
        return -1 if first.date < second.date else 1
    return 0


@dataclass(frozen=True)
class VisitOrder:
    """A partial order of visits."""

    visits: tuple[CaseFiles, ...]
    predecessors: dict[int, set[int]]
    """For each index into `visits`, the indices of the visits that are known to be earlier."""

    @classmethod
    def infer(cls, visits: Sequence[CaseFiles], *, compare_paths: bool = False) -> "VisitOrder":
        """Compare every pair of `visits` by the user's order, else by date, else by name.

        Comparisons that contradict each other leave the whole order unknown.

        Args:
            visits: One subject's cases.
            compare_paths: Whether enclosing directories may order cases whose own names do not.
        """
        predecessors: dict[int, set[int]] = {index: set() for index in range(len(visits))}
        names = _parse_labels(visits)
        for (first_index, first), (second_index, second) in combinations(enumerate(visits), 2):
            comparison = (
                _compare_metadata(first, second)
                or compare_visit_names(names[first_index], names[second_index])
                or (compare_paths and _compare_paths(first, second))
            )
            if comparison < 0:
                predecessors[second_index].add(first_index)
            elif comparison > 0:
                predecessors[first_index].add(second_index)
        try:
            TopologicalSorter(predecessors).prepare()
        except CycleError:
            predecessors = {index: set() for index in predecessors}
        return cls(tuple(visits), predecessors)

    def _sort_indices(self) -> list[int]:
        """Return the indices in an order that agrees with `predecessors`, preferring the lowest index."""
        remaining, ordered = dict(self.predecessors), []
        while remaining:
            ordered.append(
                next(index for index in remaining if remaining.keys().isdisjoint(remaining[index]))
            )
            del remaining[ordered[-1]]
        return ordered

    def sort_visits(self) -> tuple[CaseFiles, ...]:
        """Return the visits in an order that agrees with what is known. It is arbitrary unless `is_total`."""
        return tuple(self.visits[index] for index in self._sort_indices())

    @property
    def is_total(self) -> bool:
        """Whether exactly one order agrees with what is known."""
        return all(first in self.predecessors[second] for first, second in pairwise(self._sort_indices()))

    @property
    def is_contradicted(self) -> bool:
        """Whether `visits` lists a visit before one that is known to be earlier."""
        return self._sort_indices() != list(self.predecessors)

    def describe_contradiction(self) -> str:
        """Return a message with both the given order and the one that dates or names imply."""
        return (
            f"The visits are given in the order {format_visit_list(self.visits)}, "
            f"but their dates or names imply the order {format_visit_list(self.sort_visits())}."
        )
