"""Root of the model: all state of one window."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from psygnal import SignalInstance

from cfci_app.model.case_state import CaseState
from cfci_app.model.cohort import Cohort, CohortRow, CohortScores
from cfci_app.model.display import DisplaySettings
from cfci_app.model.figure import Figure
from cfci_app.model.follow_up import FollowUpState
from cfci_app.model.result_item import Draft
from cfci_app.model.series import SeriesBrowserState
from cfci_app.model.signals import Evented
from cfci_app.model.tools import EditTools
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cases.result import Result
from cfci_core.geometry import Point
from cfci_core.labels import Region
from cfci_core.measure.atlas import Atlas
from cfci_core.models import registry

if TYPE_CHECKING:
    from cfci_core.measure.before_after import BeforeAfterScores


@dataclass(eq=False)
class Cursor(Evented):
    """Crosshair position shared by all views."""

    world: Point = (0, 0, 0)
    """Position in RAS millimetres, so that views of different cases can share it."""


@dataclass(eq=False)
class SegmentationState(Evented):
    """Model, device and options of the Segment command, and its progress."""

    model: Path = field(default_factory=lambda: registry.locate_model(registry.DEFAULT_MODEL_NAME))
    user_models: tuple[Path, ...] = ()
    """Model files that the user has opened."""
    device: str = "auto"
    device_status: tuple[str, str] | None = None
    """Name of the device in use, and the reason for falling back to the CPU if a GPU is present."""
    options: Options = field(default_factory=Options)
    progress: tuple[str, float] | None = None
    """Stage name and completed fraction while a job runs on the open case, else None."""


@dataclass(eq=False)
class FineTuningState(Evented):
    """Progress and outcome of fine-tuning."""

    progress: tuple[str, float] | None = None
    outcome: str = ""
    """Message that describes how the last run ended."""
    scores: BeforeAfterScores | None = None


@dataclass(frozen=True, eq=False)
class BannerMessage:
    """Error or warning shown in the banner."""

    text: str
    actions: tuple[tuple[str, Callable[[], object]], ...] = ()
    """Buttons that can resolve the problem, as (label, callback) pairs."""


@dataclass(frozen=True, eq=False)
class StatusMessage:
    """Informational message shown in the status bar."""

    text: str


@dataclass(eq=False)
class Workspace(Evented):
    """All observable state of one window."""

    display: DisplaySettings = field(default_factory=DisplaySettings)
    cursor: Cursor = field(default_factory=Cursor)
    tools: EditTools = field(default_factory=EditTools)
    segmentation: SegmentationState = field(default_factory=SegmentationState)
    fine_tuning: FineTuningState = field(default_factory=FineTuningState)
    follow_up: FollowUpState = field(default_factory=FollowUpState)
    cohort: Cohort = field(default_factory=Cohort)
    cohort_scores: CohortScores = field(default_factory=CohortScores)
    series: SeriesBrowserState = field(default_factory=SeriesBrowserState)

    current: CaseState | None = None
    """Case that panels and commands act on."""
    loading: CaseFiles | None = None
    pair_dice: Mapping[frozenset[Result], Mapping[Region, float]] = field(default_factory=dict)
    """Dice by region for each pair of the current case's side-by-side results."""
    figure: Figure = field(default_factory=Figure)
    user_atlas: Atlas | None = None
    recent: tuple[Path, ...] = ()
    banner_message: BannerMessage | None = None
    status_message: StatusMessage | None = None

    @property
    def proposal(self) -> Draft | None:
        """Previewed edit that is waiting to be applied or discarded, if any."""
        item = self.current.edit_target if self.current else None
        return item.draft if item and item.draft and item.draft.proposal else None

    @property
    def visits(self) -> tuple[CohortRow, ...]:
        """Rows of all visits of the open case's subject."""
        return next((rows for rows in self.cohort.subjects if self.cohort.selected_row in rows), ())

    def build_options(self, case_state: CaseState) -> Options:
        """Return the options for segmenting `case_state`: its overrides plus the global protocol and flips.

        Missing scans are always allowed, because the Segment button lists them and clicking it confirms.
        """
        global_options = self.segmentation.options
        return replace(
            case_state.session.apply_preprocessing_overrides(case_state.options),
            protocol=global_options.protocol,
            flips=global_options.flips,
            allow_missing=case_state.options.allow_missing or bool(case_state.case.missing_modalities),
        )

    def get_case_signals(self, *fields: str) -> list[SignalInstance]:
        """Return the current case's signals for `fields`, plus the signal emitted when `current` changes.

        `fields` is interpreted as in `CaseState.get_signals`.
        """
        return [self.events.current, *(self.current.get_signals(*fields) if self.current else ())]
