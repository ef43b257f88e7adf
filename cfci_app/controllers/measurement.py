"""Rulers, manually adjusted diameters, and the tumour's atlas location."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakSet

from numpy.typing import NDArray

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.results import ResultsController
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.case_state import CaseState
from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Subscription
from cfci_core.cases.annotations import DiameterKind, Line, ManualDiameters, compute_length_mm
from cfci_core.cases.options import as_matrix
from cfci_core.geometry import Point, Volume
from cfci_core.measure.atlas import Atlas, build_lobe_atlas, load_aal_atlas, read_atlas
from cfci_core.modality import has_sufficient_modalities

_MIN_LINE_LENGTH_MM = 1.5


class MeasurementController(Controller):
    """Controller of rulers, manual diameters and atlases."""

    def __init__(self, services: Services, results: ResultsController) -> None:
        super().__init__(services)
        self.results, self.tools = results, self.workspace.tools
        self._drag_state: tuple[CaseState, Line | None] | None = None
        """The case and the dragged line before the drag. The line is None for a new ruler."""
        self._location_requested: WeakSet[ResultItem] = WeakSet()
        self._location_subscription = Subscription(
            lambda: self.workspace.get_case_signals("displayed_item", "statistics"),
            self._request_mni_transform,
        )

    def _request_mni_transform(self) -> None:
        """Request the displayed result's transform to MNI space, once its volumes are displayed."""
        case_state, settings = self.workspace.current, self.workspace.segmentation
        item = case_state.session.displayed_item if case_state else None
        if not (case_state and item and item.statistics and (result := item.result) and result.box):
            return
        if (
            result.origin.to_mni
            or item in self._location_requested
            or not has_sufficient_modalities(case_state.case.scans)
        ):
            return

        def on_located(matrix: NDArray | None) -> None:
            if matrix is not None:
                self.results.annotate(case_state, item, to_mni=as_matrix(matrix))

        self._location_requested.add(item)
        options, case = self.workspace.build_options(case_state), case_state.case
        request = messages.Locate(
            case.files,
            settings.model,
            settings.device,
            options if item.request else replace(options, insist=True, allow_missing=True),
            case.digests,
            tumour=Volume(result.labels[result.box] > 0, result.grid.crop(result.box)),
        )
        self.worker.submit(Job(request, self, on_located))

    def show_atlas(self, name: str) -> None:
        """Display the outlines of an atlas.

        Args:
            name: "lobes", "regions" (the user's atlas if loaded, else AAL), or "" for no outlines.
        """
        display, user_atlas = self.workspace.display, self.workspace.user_atlas

        def load_atlas() -> Atlas | None:
            return build_lobe_atlas() if name == "lobes" else user_atlas or load_aal_atlas() if name else None

        self.tasks.run(load_atlas, partial(setattr, display, "atlas"))

    def load_user_atlas(self, path: Path) -> None:
        """Load the atlas at `path`, display it, and measure the current case's results with it."""

        def on_loaded(atlas: Atlas) -> None:
            self.workspace.user_atlas = self.workspace.display.atlas = atlas
            if case_state := self.workspace.current:
                for item in case_state.session.finished_items:
                    self.results.measure(case_state, item)

        self.tasks.run(lambda: read_atlas(path), on_loaded)

    def begin_drag(self, case_state: CaseState, fixed_point: Point, line: Line | None = None) -> None:
        """Start dragging one endpoint of a line, or start a new ruler.

        Args:
            case_state: The case on which the line is drawn.
            fixed_point: The endpoint that does not move, in RAS millimetres.
            line: The existing ruler or diameter, or None for a new ruler.
        """
        self._drag_state, self.tools.line = (
            (case_state, line),
            (fixed_point, fixed_point if line is None else line[line[0] == fixed_point]),
        )

    def update_drag(self, point: Point) -> None:
        """Move the dragged endpoint to `point`, in RAS millimetres."""
        if self.tools.line:
            self.tools.line = self.tools.line[0], point

    def end_drag(self) -> None:
        """End the drag, and store the line in the displayed result.

        A ruler shorter than `_MIN_LINE_LENGTH_MM` is deleted. A diameter that short reverts to the automatic
        measurement.
        """
        drag_state, line, self._drag_state, self.tools.line = self._drag_state, self.tools.line, None, None
        if drag_state is None or line is None or drag_state[0] is not self.workspace.current:
            return
        (case_state, old_line), new_lines = (
            drag_state,
            (line,) if compute_length_mm(line) >= _MIN_LINE_LENGTH_MM else (),
        )
        if set(line) == set(old_line or ()) or not (old_line or new_lines):
            return
        if case_state.result is None:
            self.results.add_empty_result(case_state)
        item = case_state.session.displayed_item
        assert item is not None and item.result is not None
        provenance = item.result.origin
        if old_line is None or old_line in provenance.rulers:
            self.results.annotate(
                case_state,
                item,
                rulers=(*(ruler for ruler in provenance.rulers if ruler != old_line), *new_lines),
            )
            return
        # The overall and RANO diameters of a solid lesion coincide, and then move together.
        dragged_pairs = [
            pair
            for lesion in item.lesions or ()
            for pair in lesion.displayed_diameters
            if old_line in (pair.long, pair.short)
        ]
        dragged_keys = {(pair.kind, pair.interior_point) for pair in dragged_pairs}
        unchanged_pairs = [
            pair for pair in provenance.own_diameters if (pair.kind, pair.within) not in dragged_keys
        ]
        moved_pairs = [
            ManualDiameters(
                enhancing=pair.kind is not DiameterKind.FLAIR,
                overall=pair.kind is DiameterKind.OVERALL,
                within=pair.interior_point,
                long=new_line,
                short=pair.short if old_line == pair.long else pair.long,
            )
            for pair in dragged_pairs
            for new_line in new_lines
        ]
        self.results.annotate(case_state, item, own_diameters=(*unchanged_pairs, *moved_pairs))

    def clear_lines(self) -> None:
        """Delete all rulers and manual diameters of the displayed result."""
        if (case_state := self.workspace.current) and (item := case_state.session.displayed_item):
            self.results.annotate(case_state, item, rulers=(), own_diameters=())
