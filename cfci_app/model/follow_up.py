"""Follow-up state: all visits of the open case's subject."""

from dataclasses import dataclass

from PySide6.QtGui import QImage

from cfci_app.model.case_state import CaseState
from cfci_app.model.signals import Evented
from cfci_core.measure.follow_up import FollowUpChoices
from cfci_core.measure.follow_up_record import FollowUp


@dataclass(frozen=True, eq=False)
class FollowUpData:
    """Follow-up measurements of a subject, with each visit's images and the volume plot."""

    measurements: FollowUp
    visits: tuple[CaseState, ...]
    """Read-only visits, resampled to the open case's grid so that they share one crosshair."""
    volume_plot: QImage
    choices: FollowUpChoices
    """The user's baseline, targets and surgery, from which `measurements` were computed."""


@dataclass(eq=False)
class FollowUpState(Evented):
    """Observable state of the follow-up analysis."""

    data: FollowUpData | None = None
    progress: str = ""
    flicker_index: int = 0
    """Index of the displayed visit in flicker mode."""
