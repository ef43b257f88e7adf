"""The user's session on one case: its results, the primary result, notes and pinned images."""

import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path

from PySide6.QtGui import QImage

from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Evented
from cfci_core.cases.options import Matrix, Options, Transforms
from cfci_core.cases.result import POST_TREATMENT_REASON, Result
from cfci_core.export.record import Status
from cfci_core.geometry import Volume
from cfci_core.schema import Schema


class AdditionalImage(Schema):
    """Stored reference to an additional image that is registered to a case."""

    name: str
    path: Path | None
    """Path of the image, or None for the case's file or series called `name`."""
    transform: Matrix
    stamp: str
    """File stamp at registration time, which detects a file that no longer matches `transform`."""


class ReviewState(Schema):
    """The user's decisions about a case, as stored in `case.json`."""

    primary: str | None = None
    """ID of the case's primary result."""
    accepted: bool = False
    post_treatment: bool | None = None
    """Whether the scans are post-treatment. None infers it from the case's position among the visits."""
    notes: str = ""
    batch_results_seen: tuple[str, ...] = ()
    """Identifiers of the batch results already imported, so that a discarded one is not imported again."""
    discarded: bool = False
    """Whether the user removed the primary result."""
    images: tuple[AdditionalImage, ...] = ()
    transforms: Transforms = {}
    """Manual alignment of the scans, which overrides automatic registration."""


@dataclass(frozen=True, eq=False)
class PinnedImage:
    """Image that the user pinned for the report."""

    title: str
    image: QImage
    id: str = field(default_factory=lambda: secrets.token_hex(8))


@dataclass(eq=False)
class CaseSession(Evented):
    """Results, review state and pinned images of one case."""

    result_items: tuple[ResultItem, ...] = ()
    review: ReviewState = field(default_factory=ReviewState)
    pins: tuple[PinnedImage, ...] = ()
    user_brain_mask: Volume | None = None
    """Brain mask that the user drew or imported, which overrides automatic brain extraction."""
    possibly_treated: bool = False
    displayed_item: ResultItem | None = None
    """Result on screen. Displaying a result never makes it the `primary`."""
    compared_items: tuple[ResultItem, ...] = ()
    """Results selected for side-by-side comparison."""
    selected_diff_target: ResultItem | None = None
    """Result that the user selected for the difference overlay."""

    @property
    def finished_items(self) -> tuple[ResultItem, ...]:
        """Items that have a result, that is, neither pending nor failed."""
        return tuple(item for item in self.result_items if item.result)

    @property
    def side_by_side_items(self) -> tuple[ResultItem, ...]:
        """The compared items, or all finished items if no comparison is active."""
        return self.compared_items or self.finished_items

    @property
    def diff_target(self) -> ResultItem | None:
        """Item that the difference overlay compares with: the selected one, else the first other item."""
        return self.selected_diff_target or next(
            (item for item in self.finished_items if item is not self.displayed_item), None
        )

    @property
    def primary(self) -> ResultItem | None:
        """The primary result, which the case list shows and Export writes."""
        return next((item for item in self.finished_items if item.id == self.review.primary), None)

    @property
    def status(self) -> Status:
        """Review status of the primary result, or `UNSEGMENTED` if there is none."""
        return self.get_item_status(self.primary) if self.primary else Status.UNSEGMENTED

    @property
    def is_reviewed(self) -> bool:
        """Whether the primary result is edited or accepted, in which case only the user may replace it."""
        return self.status in (Status.EDITED, Status.ACCEPTED)

    @property
    def is_post_treatment(self) -> bool:
        """Whether the scans are post-treatment: the user's setting, else `possibly_treated`."""
        return self.possibly_treated if self.review.post_treatment is None else self.review.post_treatment

    def get_item_status(self, item: ResultItem) -> Status:
        """Return the review status of `item`. Only the primary result can be accepted."""
        return Status.from_flags(edited=item.edited, accepted=self.review.accepted and item is self.primary)

    def apply_preprocessing_overrides(self, options: Options) -> Options:
        """Return a copy of `options` with the user's brain mask, manual alignment and post-treatment flag."""
        return replace(
            options,
            brain_mask=self.user_brain_mask,
            transforms=self.review.transforms,
            post_treatment=self.is_post_treatment,
        )

    def copy_review(self, **changes: object) -> ReviewState:
        """Return a copy of `review` with the fields in `changes` replaced. The session is not modified."""
        return self.review.model_copy(update=changes)

    def has_other_post_treatment_flag(self, result: Result) -> bool:
        """Return whether the labels of `result` depend on a post-treatment flag that is not the session's."""
        provenance = result.origin
        return (
            provenance.model.has_cavity_output
            and provenance.settings is not None
            and provenance.settings.post_treatment != self.is_post_treatment
        )

    def apply_post_treatment_flag(self, result: Result) -> Result:
        """Return `result` with its accuracy estimates withheld or restored by the session's flag.

        Its settings take the flag only if its labels do not depend on it.
        """
        settings, reason = result.origin.settings, result.origin.unmeasured_input
        if settings is None:
            return result
        if not result.origin.model.has_cavity_output:
            new_settings = settings.model_copy(update={"post_treatment": self.is_post_treatment})
            return result if new_settings == settings else result.with_provenance(settings=new_settings)
        if reason not in (None, POST_TREATMENT_REASON):
            return result
        new_reason = POST_TREATMENT_REASON if self.is_post_treatment and not settings.post_treatment else None
        return result if new_reason == reason else result.with_provenance(unmeasured_input=new_reason)
