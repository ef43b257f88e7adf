"""The types that the command table is built from."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from cfci_app.model.workspace import Workspace


class Precondition(Enum):
    """The workspace state that a command requires in order to be enabled."""

    NOTHING = auto()
    CASE = auto()
    RESULT = auto()
    LABELS = auto()
    """Labels that the tools can edit: a result or the brain mask."""
    EDIT_PREVIEW = auto()
    DICOM = auto()
    COHORT = auto()
    VISITS = auto()
    FOLLOW_UP = auto()

    def is_met(self, workspace: Workspace) -> bool:
        """Return whether `workspace` satisfies this precondition."""
        case_state = workspace.current
        # A pending edit preview is not yet part of the result.
        has_result = case_state and case_state.result and not workspace.proposal
        conditions = {
            Precondition.NOTHING: True,
            Precondition.CASE: case_state and case_state.layers,
            Precondition.RESULT: has_result,
            Precondition.LABELS: case_state and case_state.edit_target and case_state.edit_target.result,
            Precondition.EDIT_PREVIEW: workspace.proposal,
            Precondition.DICOM: case_state and has_result and case_state.case.files.study_code,
            Precondition.VISITS: case_state and len(workspace.visits) > 1,
            Precondition.FOLLOW_UP: workspace.follow_up.data,
            Precondition.COHORT: case_state and len(workspace.cohort.rows) > 1,
        }
        return bool(conditions[self])


@dataclass(frozen=True)
class Command:
    """One row of the command table.

    Attributes:
        name: Key by which buttons and tests look up the command's `QAction`.
        text: Menu text.
        run: Called when the action is triggered.
        keys: Shortcuts in Qt's notation, separated by `; `.
        icon: Stem of a file in `resources/icons`.
        precondition: The command is disabled until this is met.
        is_checked: If given, makes the action checkable and returns its state.
    """

    name: str
    text: str
    run: Callable[[], object]
    keys: str = ""
    icon: str = ""
    precondition: Precondition = Precondition.CASE
    is_checked: Callable[[], bool] | None = None


MenuTable = dict[str, list[Command | None]]
"""Commands by menu title. None is a separator, and the title `Parent/Child` denotes a submenu."""
