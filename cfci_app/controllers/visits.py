"""Selection and ordering of the visits of the open case's subject."""

__lazy_modules__ = ["cfci_core.discovery"]

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.cohort import CaseOpenedCallback, CohortController
from cfci_app.controllers.follow_up import FollowUpController
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.cohort import CohortRow
from cfci_core.cases.case_files import AssignedVisit, CaseFiles
from cfci_core.discovery import layout
from cfci_core.discovery.subjects import group_by_subject_key
from cfci_core.discovery.visit_identity import SubjectKey, infer_subject_and_visit
from cfci_core.discovery.visit_order import VisitOrder


def _create_scope() -> str:
    """Return a scope that no other subject has."""
    return secrets.token_hex(8)


def _rename_if_used(source: CaseFiles, used_names: set[str]) -> CaseFiles:
    """Return `source` with its first possible name that is not in the case-folded `used_names`."""
    names = (source.name, *layout.list_possible_names(source), f"{source.name}_{_create_scope()}")
    name = next(name for name in names if name.casefold() not in used_names)
    used_names.add(name.casefold())
    return source.with_name(name)


class VisitsController(Controller):
    """Controller that decides which cases are the current subject's visits, and in which order."""

    def __init__(self, services: Services, cohort: CohortController, follow_up: FollowUpController) -> None:
        super().__init__(services)
        self.cohort, self.follow_up = cohort, follow_up

    @property
    def is_order_known(self) -> bool:
        """Whether the user, dates or names determine the order of the current subject's visits."""
        return VisitOrder.infer([row.source for row in self.workspace.visits]).is_total

    def get_subject_key(self) -> SubjectKey:
        """Return the name and scope of the current subject."""
        source = self.workspace.visits[0].source
        groups = group_by_subject_key(row.source for row in self.workspace.cohort.rows)
        return next(key for key, visits in groups.items() if any(visit is source for visit in visits))

    def find_cases(self, directory: Path, on_found: Callable[[list[CaseFiles]], object]) -> None:
        """Discover the cases in `directory` on a task thread, and pass them to `on_found`."""
        batch = self.workspace.cohort.batch
        self.tasks.run(
            lambda: self.cohort.restore_sources(layout.search_cases([directory]).cases, batch), on_found
        )

    def assign_visits(
        self, subject_name: str, visits: Sequence[CaseFiles], on_opened: CaseOpenedCallback = None
    ) -> None:
        """Make `visits` the current subject's visits, save that, and reopen the selected case.

        Args:
            subject_name: The subject's new name.
            visits: The cases, earliest first. Those that are not in the case list are added to it. A previous
                visit that is not among them becomes a subject of its own.
            on_opened: Called once the case is displayed again.
        """
        cohort, previous_sources = self.workspace.cohort, [row.source for row in self.workspace.visits]
        rows, scope = cohort.rows, self.get_subject_key()[1]
        # Without a visit name or a scope, the key is only a case's name, which another case may have too.
        is_identified = scope or any(infer_subject_and_visit(source)[1] for source in previous_sources)
        subject_key = subject_name, scope if is_identified else _create_scope()
        assignments = {
            source.key: AssignedVisit((source.name, _create_scope()), 0) for source in previous_sources
        } | {source.key: AssignedVisit(subject_key, index) for index, source in enumerate(visits)}
        used_keys, used_names = {row.source.key for row in rows}, {row.source.name.casefold() for row in rows}
        new_sources = [
            _rename_if_used(source, used_names) for source in visits if source.key not in used_keys
        ]

        def apply_assignments(new_rows: tuple[CohortRow, ...]) -> None:
            if cohort.rows is not rows:  # another directory was opened meanwhile
                return
            for row in new_rows:
                row.cohort = cohort
            if new_rows:
                cohort.rows = (*rows, *new_rows)
            self.cohort.regroup_visits(
                {
                    row: replace(row.source, assigned_visit=assignments[row.source.key])
                    for row in cohort.rows
                    if row.source.key in assignments
                }
            )
            if cohort.selected_row:
                self.cohort.select_row(cohort.selected_row, on_opened)

        self.tasks.run(partial(self.cohort.build_rows, new_sources, cohort.batch), apply_assignments)

    def show_follow_up(self) -> None:
        """Show the follow-up, once the worker has classified every visit's ambiguous series or files."""
        rows = self.workspace.visits
        row = next((row for row in rows if row.source.needs_classification), None)
        if row is None:
            self.follow_up.show_visits()
            return
        source = row.source

        def on_resolved(resolved_source: CaseFiles) -> None:
            row.source = resolved_source if row.source is source else row.source
            if self.workspace.visits is rows:
                self.show_follow_up()

        self.notifications.show_status(f"Choosing the series of {source.name} by their images…")
        self.worker.cancel(self)
        self.worker.submit(
            Job(messages.ResolveSeries(source), self, on_resolved, self.notifications.show_error)
        )
