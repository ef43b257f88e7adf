"""Thumbnails and previews of a case's series, whether or not they are selected."""

from collections.abc import Sequence

from PySide6.QtCore import QSize
from PySide6.QtGui import QImage

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.viewing import ViewingController
from cfci_app.model.case_state import CaseState
from cfci_app.model.display import DisplaySettings, Plane
from cfci_app.model.layers import build_layers
from cfci_app.render.painting import render_slice
from cfci_core.cases.case import Case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.scan import Scan
from cfci_core.errors import CfciError
from cfci_core.io.images import ImageSource
from cfci_core.modality import Modality

THUMBNAIL_SIZE = QSize(168, 150)


def get_acquisition_plane(source: ImageSource) -> Plane:
    """Return the acquisition plane of `source`, or the axial plane if it has none."""
    return Plane.AXIAL if source.acquisition.slice_axis is None else Plane(source.acquisition.slice_axis)


def _load_series_as_case(source: ImageSource, case_files: CaseFiles) -> CaseState:
    """Load `source` as a single-scan case for display."""
    case = Case(case_files, {Modality.T1: Scan.from_image(source.name, source.read())})
    return CaseState(case, layers={source.name: build_layers(case)[Modality.T1]})


def _render_thumbnail(source: ImageSource, case_files: CaseFiles, display: DisplaySettings) -> QImage:
    """Render the middle foreground slice of `source` in its acquisition plane."""
    case_state, plane = _load_series_as_case(source, case_files), get_acquisition_plane(source)
    axis_slice = case_state.case.anchor.foreground.box[plane]
    return render_slice(
        case_state,
        display,
        None,
        source.name,
        plane,
        (axis_slice.start + axis_slice.stop) // 2,
        THUMBNAIL_SIZE,
    )


class SeriesController(Controller):
    """Controller of the series browser."""

    def __init__(self, services: Services, viewing: ViewingController) -> None:
        super().__init__(services)
        self.viewing, self.state = viewing, self.workspace.series
        self._request_token: object = None
        self._previewed_source: ImageSource | None = None

    def load_thumbnails(self, case_files: CaseFiles) -> None:
        """Render the thumbnails of `case_files` sequentially, so that the first ones appear at once."""
        self._request_token = token = object()
        display = DisplaySettings(neurological=self.workspace.display.neurological)

        def load_next(sources: Sequence[ImageSource]) -> None:
            def on_rendered(outcome: QImage | CfciError) -> None:
                if self._request_token is token:
                    thumbnail = str(outcome) if isinstance(outcome, CfciError) else outcome
                    self.state.thumbnails = {**self.state.thumbnails, sources[0]: thumbnail}
                    load_next(sources[1:])

            if sources:
                self.tasks.run(
                    lambda: _render_thumbnail(sources[0], case_files, display), on_rendered, on_rendered
                )

        load_next(case_files.sources)

    def preview(self, source: ImageSource, case_files: CaseFiles) -> None:
        """Load the series `source` of `case_files` on a task thread, and show it as the preview."""
        self._previewed_source = source

        def on_loaded(case_state: CaseState) -> None:
            if self._previewed_source is source:
                if not case_state.case.grid.contains(self.workspace.cursor.world):
                    self.viewing.move_to_point(
                        case_state, case_state.case.anchor.cropped_volume.grid.compute_corners().mean(0)
                    )
                self.state.preview = case_state

        self.tasks.run(lambda: _load_series_as_case(source, case_files), on_loaded)

    def close(self) -> None:
        """Stop loading, and clear the thumbnails and the preview."""
        self._request_token = self._previewed_source = self.state.preview = None
        self.state.thumbnails = {}
