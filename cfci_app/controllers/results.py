"""A case's results: adding and measuring them, and selecting the primary result."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PySide6.QtGui import QImage

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.viewing import ViewingController, get_cyclic_neighbour
from cfci_app.model.case_session import PinnedImage
from cfci_app.model.case_state import CaseState
from cfci_app.model.result_item import ResultItem
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.geometry import Box, Point
from cfci_core.labels import Convention
from cfci_core.measure.atlas import Atlas
from cfci_core.measure.focus import find_focus_box, find_focus_point
from cfci_core.measure.intensities import compute_intensity_statistics
from cfci_core.measure.lesions import lesions
from cfci_core.measure.location import location
from cfci_core.measure.profiles import compute_slice_profiles
from cfci_core.measure.statistics import Statistics, compute_cavity_ml, statistics
from cfci_core.measure.summary import score_regions
from cfci_core.workflows.label_import import import_labels


def compute_detailed_measurements(
    case_state: CaseState, result: Result, atlas: Atlas | None
) -> dict[str, object]:
    """Compute the slower measurements of a result. Call this on a task thread.

    Args:
        case_state: Provides the reference labels and the additional images.
        result: The result to measure.
        atlas: The user's atlas for the tumour location, or None for the default.

    Returns:
        The measurements, keyed by the names of the `ResultItem` fields that store them.
    """
    reference = case_state.reference.result if case_state.reference else None
    return {
        "profiles": compute_slice_profiles(result),
        "lesions": tuple(lesions(result, atlas)),
        "location": location(result, atlas),
        "intensities": {
            name: compute_intensity_statistics(result, image) for name, image in case_state.images.items()
        },
        "scores": reference and score_regions(result, reference),
    }


class ResultsController(Controller):
    """Controller of a case's result list, review state and pinned images."""

    def __init__(self, services: Services, viewing: ViewingController) -> None:
        super().__init__(services)
        self.viewing = viewing

    def add_result(
        self, case_state: CaseState, name: str, result: Result, *, make_primary: bool = False
    ) -> ResultItem:
        """Add a computed result to a case, and display it.

        Args:
            case_state: The case that receives the result.
            name: Name in the result list.
            result: A result on the case's grid.
            make_primary: Whether to make it the primary result, unless the user has edited or accepted
                another.

        Returns:
            The new item.
        """
        item = ResultItem(name)
        case_state.session.result_items = (*case_state.session.result_items, item)
        self.set_result(case_state, item, result, select=True, make_primary=make_primary)
        return item

    def add_empty_result(self, case_state: CaseState) -> None:
        """Add an empty result to `case_state` for manual drawing, and display it."""
        empty_result = Result.from_labels(
            case_state.case, np.zeros(case_state.case.grid.shape, np.uint8), "drawing"
        )
        self.select(case_state, self.add_result(case_state, "drawing", empty_result))

    def set_result(
        self,
        case_state: CaseState,
        item: ResultItem,
        result: Result,
        *,
        select: bool = False,
        make_primary: bool = False,
    ) -> None:
        """Set or replace an item's result, and start measuring it.

        Args:
            case_state: The case that owns `item`.
            item: The item whose previous measurements are cleared.
            result: The new result, to which the session's post-treatment flag is applied.
            select: Whether to display it and move the cursor to its tumour, unless the user is drawing.
            make_primary: Whether to make it the primary result, unless the user has edited or accepted
                another.
        """
        session = case_state.session
        select = select and self.workspace.tools.active_slice is None and self.workspace.proposal is None
        item.statistics = item.lesions = item.scores = None
        item.result = session.apply_post_treatment_flag(result)
        if select:
            session.displayed_item = item
        if make_primary and not session.is_reviewed:
            session.review = session.copy_review(primary=item.id, accepted=False, discarded=False)
        self.measure(case_state, item, go_to_tumour=select)

    def annotate(self, case_state: CaseState, item: ResultItem, **changes: object) -> None:
        """Replace the provenance fields of the item's result that `changes` names. Labels are unchanged."""
        assert item.result is not None
        item.result = item.result.with_provenance(**changes)
        self.measure(case_state, item)

    def measure(self, case_state: CaseState, item: ResultItem, *, go_to_tumour: bool = False) -> None:
        """Measure an item's result on task threads: first the volumes, which the user waits for.

        The slower measurements follow. The reference gets only the profiles that the slice sliders show.

        Args:
            case_state: The case that owns `item`.
            item: The item that receives the measurements, unless its result changes in the meantime.
            go_to_tumour: Whether to move the cursor to `find_focus_point` once the volumes are known.
        """
        result, atlas = item.result, self.workspace.user_atlas
        assert result is not None

        def compute_volumes() -> tuple[Statistics, float, Point | None, Box | None]:
            centre_and_box = (
                (find_focus_point(result), find_focus_box(result)) if go_to_tumour else (None, None)
            )
            return statistics(result), compute_cavity_ml(result), *centre_and_box

        def on_volumes_computed(measurements: tuple[Statistics, float, Point | None, Box | None]) -> None:
            if case_state is self.workspace.current and item.result and item.result.labels is result.labels:
                if measurements[2]:
                    case_state.focus = measurements[3]
                    self.viewing.jump_to_point(case_state, measurements[2])
                if item.result is result:
                    item.cavity_ml, item.statistics = measurements[1], measurements[0]
                    if item is case_state.reference:
                        self.tasks.run(compute_slider_profiles, on_details_computed)
                    else:
                        self.tasks.run(
                            lambda: compute_detailed_measurements(case_state, result, atlas),
                            on_details_computed,
                        )

        def compute_slider_profiles() -> dict[str, object]:
            return {"profiles": compute_slice_profiles(result)}

        def on_details_computed(measurements: dict[str, object]) -> None:
            for name, value in measurements.items() if item.result is result else ():
                setattr(item, name, value)

        self.tasks.run(compute_volumes, on_volumes_computed)

    def select(self, case_state: CaseState, item: ResultItem) -> None:
        """Display `item`. If it was the comparison target, the previously displayed item becomes that."""
        session = case_state.session
        if item in session.finished_items and item is not session.displayed_item:
            if item is session.selected_diff_target:
                session.selected_diff_target = session.displayed_item
            session.displayed_item = item

    def step_result(self, offset: int) -> None:
        """Display the finished result `offset` positions from the displayed one, wrapping around."""
        if (case_state := self.workspace.current) and case_state.session.finished_items:
            self.select(
                case_state,
                get_cyclic_neighbour(
                    case_state.session.finished_items, case_state.session.displayed_item, offset
                ),
            )

    def set_comparison_target(self, case_state: CaseState, item: ResultItem) -> None:
        """Make `item` the result against which differences are shown."""
        case_state.session.selected_diff_target = item

    def make_primary(self, case_state: CaseState, item: ResultItem, *, accepted: bool = False) -> None:
        """Make `item` the primary result, with acceptance state `accepted`.

        This is an explicit user action, so it replaces even an edited or accepted primary result.
        """
        session = case_state.session
        if session.primary not in (None, item):
            self.notifications.show_status(f"{item.title} is now the result of {case_state.case.name}.")
        session.review = session.copy_review(primary=item.id, accepted=accepted, discarded=False)

    def set_accepted(self, accepted: bool) -> None:
        """Make the displayed result the primary result, with acceptance state `accepted`."""
        if (case_state := self.workspace.current) and (item := case_state.session.displayed_item):
            self.make_primary(case_state, item, accepted=accepted)

    def remove_result(self, case_state: CaseState, item: ResultItem) -> None:
        """Remove `item` from the session. If it was the primary result, no other is promoted."""
        session = case_state.session
        if item is session.primary:
            session.review = session.copy_review(primary=None, accepted=False, discarded=True)
        if session.displayed_item is item:
            session.displayed_item = session.primary or next(
                (other for other in reversed(session.finished_items) if other is not item), None
            )
        if session.selected_diff_target is item:
            session.selected_diff_target = None
        session.compared_items = tuple(other for other in session.compared_items if other is not item)
        session.result_items = tuple(other for other in session.result_items if other is not item)

    def set_notes(self, case_state: CaseState, notes: str) -> None:
        """Set the review notes of `case_state` to `notes`."""
        case_state.session.review = case_state.session.copy_review(notes=notes)

    def pin_image(self, case_state: CaseState, title: str, image: QImage) -> None:
        """Pin `image` to the report of `case_state`, under `title`."""
        case_state.session.pins = (*case_state.session.pins, PinnedImage(title, image))
        self.notifications.show_status(f"Pinned for the report: {len(case_state.session.pins)}")

    def unpin_all(self, case_state: CaseState) -> None:
        """Remove all pinned images from the report of `case_state`."""
        case_state.session.pins = ()

    def import_labels(
        self,
        case_state: CaseState,
        path: Path,
        convention: Convention | None,
        on_error: Callable[[CfciError], object],
    ) -> None:
        """Import a label file as a result, which becomes primary only if the case has no primary result.

        Args:
            case_state: The case that receives the result, if it is still current after reading.
            path: The label file.
            convention: Meaning of the file's label values, or None to infer it.
            on_error: Called if the file cannot be imported.
        """

        def on_imported(result: Result) -> None:
            if case_state is self.workspace.current:
                case_state.imported_paths = (*case_state.imported_paths, path)
                self.add_result(
                    case_state, path.name, result, make_primary=case_state.session.primary is None
                )

        self.tasks.run(lambda: import_labels(path, case_state.case, convention), on_imported, on_error)
