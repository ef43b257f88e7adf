"""One patient and their visits."""

from dataclasses import dataclass

from cfci_core.cases.case_files import CaseFiles


@dataclass(frozen=True)
class Subject:
    """The cases that belong to one patient."""

    name: str
    visits: tuple[CaseFiles, ...]
    """In chronological order, if `is_order_known`."""
    is_order_known: bool = True
    """Whether the user, dates or names determine the order of all visits."""
