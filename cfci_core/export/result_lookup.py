"""Lookup of stored results by their scans' digests.

A case's name depends on which directory was searched: `week-12` alone is `P1_week-12` within its cohort.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from cfci_core.cases.case import Case, read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery.layout import list_possible_names
from cfci_core.errors import CfciError
from cfci_core.export.record import Status
from cfci_core.export.results_directory import ResultsDirectory


def _iter_matching_names(results_directory: ResultsDirectory, case: Case) -> Iterator[str]:
    """Yield the names of the records that were computed from exactly the scans of `case`."""
    digest = next(iter(case.digests.values()), "").encode()
    for name in results_directory.list_case_names():
        with suppress(OSError):
            # Searching the bytes is much faster than parsing every record. UTF-16 adds the null bytes.
            if digest in results_directory.get_record_path(name).read_bytes().replace(b"\0", b""):
                record = results_directory.read_unverified_record(name)
                if digest and record and record.inputs == case.digests:
                    yield name


def find_result_name(
    results_directory: ResultsDirectory, case: Case, excluded_names: Collection[str] = ()
) -> str | None:
    """Return the name under which the result of the scans of `case` is stored, or None if there is none.

    Edited and accepted results take precedence over automatic ones, and then the names that this directory of
    scans can have over those of its copies.

    Args:
        results_directory: The directory to search.
        case: The scans to match.
        excluded_names: Names that belong to other cases, even if their scans are identical.

    Raises:
        CfciError: Reviewed results of equal precedence have different labels.
    """
    statuses = {
        name: results_directory.read_status(name)
        for name in _iter_matching_names(results_directory, case)
        if name not in excluded_names
    }
    reviewed_names = [name for name, status in statuses.items() if status in (Status.EDITED, Status.ACCEPTED)]
    names = reviewed_names or [name for name, status in statuses.items() if status is Status.AUTOMATIC]
    own_names = {case.name, *list_possible_names(case.files)}
    names = [name for name in names if name in own_names] or names
    label_paths = [results_directory.get_label_path(name) for name in names]
    if reviewed_names and len({path.read_bytes() for path in label_paths}) > 1:
        raise CfciError(
            f"{' and '.join(map(str, label_paths))} are different reviewed results of the scans of "
            f"{case.name}. Move all but one, with their JSON records, out of that directory."
        )
    return case.name if case.name in names else next(iter(names), None)


def find_unused_name(results_directory: ResultsDirectory, case: Case) -> str:
    """Return the name of `case`, prefixed with its directories' while another case's result has that name.

    A record that shares a scan with `case` is its own, from before another scan was replaced.
    """
    for name in (
        case.name,
        *(name for name in list_possible_names(case.files) if len(name) > len(case.name)),
    ):
        record = results_directory.read_unverified_record(name)
        is_foreign = (
            record and record.inputs and set(record.inputs.values()).isdisjoint(case.digests.values())
        )
        if not is_foreign:
            return name
    return case.name


def adopt_stored_names(
    results_directory: ResultsDirectory, sources: Sequence[CaseFiles], *, include_shorter: bool = True
) -> list[CaseFiles]:
    """Rename the cases whose results were stored when another of their ancestor directories was searched.

    The scans of a case are read only if a record has another of its possible names.

    Args:
        results_directory: The directory to search.
        sources: Cases with unique names.
        include_shorter: Whether to consider names with fewer prefixes too. One such record may make every
            subject's visit of that name be read.

    Returns:
        The cases, with unique names. A renamed case is `possibly_treated` if its stored result is.
    """
    used_names, renamed_sources = {source.name for source in sources}, []
    for source in sources:
        records = {
            name: record
            for name in list_possible_names(source)
            if name not in used_names
            and (include_shorter or len(name) > len(source.name))
            and (record := results_directory.read_unverified_record(name))
        }
        digests = read_case(source).digests if records else {}
        own_record = records and results_directory.read_unverified_record(source.name)
        name = next((name for name, record in records.items() if record.inputs == digests), None)
        if name and not (own_record and own_record.inputs == digests):
            settings = records[name].settings
            is_treated = source.possibly_treated or bool(settings and settings.post_treatment)
            source = replace(source.with_name(name), possibly_treated=is_treated)
            used_names.add(name)
        renamed_sources.append(source)
    return renamed_sources
