"""Autosave of sessions, so that neither a crash nor closing the window loses changes."""

from dataclasses import replace
from functools import partial

from PySide6.QtCore import QTimer

from cfci_app.controllers import persistence
from cfci_app.controllers.base import Controller, Services
from cfci_app.model.case_state import CaseState
from cfci_app.model.signals import Subscription
from cfci_app.storage.case_store import CaseStore, Snapshot
from cfci_core.errors import CfciError

_AUTOSAVE_DELAY_MS = 300  # Changes within this interval are written together.


class AutosaveController(Controller):
    """Controller that saves each session shortly after it changes."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._stores: dict[CaseState, CaseStore] = {}
        """Stores of the current case, and of each closed case until its session has been written."""
        self._timer = QTimer(singleShot=True, interval=_AUTOSAVE_DELAY_MS)
        self._timer.timeout.connect(self.save)
        fields = ("result", "history", "review", "pins", "user_brain_mask")
        self._change_subscription = Subscription(
            lambda: self.workspace.get_case_signals(*fields), self._schedule_save
        )

    @property
    def is_pending(self) -> bool:
        """Whether a save is scheduled."""
        return self._timer.isActive()

    def _schedule_save(self) -> None:
        if not self._timer.isActive():
            self._timer.start()

    def _is_saved(self, case_state: CaseState) -> bool:
        return case_state not in self._stores or self._stores[
            case_state
        ].saved_snapshot == Snapshot.from_session(case_state.session)

    def list_unsaved_cases(self) -> list[CaseState]:
        """Return the cases whose sessions differ from their saved state."""
        return [case_state for case_state in self._stores if not self._is_saved(case_state)]

    def track_case(self, case_state: CaseState, store: CaseStore | None) -> None:
        """Start autosaving a case.

        An unsaved in-memory session for identical scans replaces the session that was read from disk.

        Args:
            case_state: The newly loaded case.
            store: Destination of its session, or None if it is not persisted.
        """
        for unsaved_state in self.list_unsaved_cases():
            if unsaved_state.case.digests == case_state.case.digests:
                case_state.session, store = unsaved_state.session, self._stores.pop(unsaved_state)
                for item in case_state.session.result_items:
                    item.result = item.result and replace(item.result, case_name=case_state.case.name)
        if store:
            self._stores[case_state] = store

    def save(self) -> None:
        """Queue a write of every unsaved session on the file thread."""
        self._timer.stop()
        self._release_saved_stores()
        for case_state in self.list_unsaved_cases():
            assert self.work_root is not None
            save_arguments = (
                self._stores[case_state],
                Snapshot.from_session(case_state.session),
                case_state.session.status,
            )
            write = partial(persistence.save_session, self.work_root, case_state.case.files, *save_arguments)
            self.tasks.run(
                write,
                lambda _: self._release_saved_stores(),
                partial(self._on_save_error, case_state.case.name),
                in_order=True,
            )

    def _release_saved_stores(self) -> None:
        """Drop the stores of cases that are neither current nor unsaved."""
        retained_states = [self.workspace.current, *self.list_unsaved_cases()]
        self._stores = {
            case_state: store for case_state, store in self._stores.items() if case_state in retained_states
        }

    def _on_save_error(self, name: str, error: CfciError) -> None:
        self.notifications.show_error(
            f"The work on {name} could not be saved. {error}. It is kept for as long as this window is open: "
            f"free some space, or export the labels elsewhere.",
            ("Try again", self._retry_save),
        )

    def _retry_save(self) -> None:
        self.notifications.dismiss_error()
        self.save()

    def flush(self) -> list[str]:
        """Save all sessions, and wait for the writes to finish.

        Returns:
            Names of the cases that could not be saved and whose edits, acceptance, notes, pinned images or
            brain mask would be lost by closing.
        """
        self.save()
        self.tasks.wait_for_files()
        return [
            case_state.case.name
            for case_state in self.list_unsaved_cases()
            for session in [case_state.session]
            if session.is_reviewed
            or session.review.notes
            or session.pins
            or session.user_brain_mask
            or any(item.edited for item in session.result_items)
        ]
