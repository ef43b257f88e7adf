"""Sequential generation of case reports, without displaying the cases."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.cases import load_case_state
from cfci_app.controllers.export import iter_with_progress
from cfci_app.controllers.images import restore_image
from cfci_app.controllers.preparation import PreparationController
from cfci_app.controllers.results import compute_detailed_measurements
from cfci_app.controllers.surfaces import build_surfaces
from cfci_app.jobs import messages
from cfci_app.jobs.tasks import PendingTask
from cfci_app.model.case_state import CaseState
from cfci_app.model.cohort import BatchResults
from cfci_core.cases.case_files import CaseFiles
from cfci_core.errors import CfciError
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.geometry import Volume, resample
from cfci_core.measure.atlas import Atlas
from cfci_core.measure.focus import find_focus_box
from cfci_core.measure.statistics import compute_cavity_ml, statistics

ReportWriter = Callable[[CaseState, Path], Callable[[], None]]
"""Lays out a report on the GUI thread, and returns a function that writes it on another thread."""


def measure_for_report(case_state: CaseState, atlas: Atlas | None) -> None:
    """Compute all measurements of the displayed result synchronously.

    Call this on a task thread, or for a case that no view displays.

    Args:
        case_state: The case, whose displayed item receives the measurements.
        atlas: The user's atlas for the tumour location, or None for the default.
    """
    item = case_state.session.displayed_item
    assert item is not None and item.result is not None
    item.statistics, item.cavity_ml = statistics(item.result), compute_cavity_ml(item.result)
    case_state.focus = case_state.focus or find_focus_box(item.result)
    for name, value in compute_detailed_measurements(case_state, item.result, atlas).items():
        setattr(item, name, value)


class ReportsController(Controller):
    """Controller that prepares cases for reports and writes them in bulk."""

    def __init__(self, services: Services, preparation: PreparationController) -> None:
        super().__init__(services)
        self.preparation = preparation

    def ensure_measured(self, case_state: CaseState) -> None:
        """Measure the displayed result of `case_state` now, if background measurement has not finished."""
        if (item := case_state.session.displayed_item) and item.lesions is None:
            measure_for_report(case_state, self.workspace.user_atlas)

    def write_reports(
        self, sources: Sequence[CaseFiles], output_directory: ResultsDirectory, report_writer: ReportWriter
    ) -> None:
        """Write one report per case, and show any failures in the banner.

        `output_directory` holds the results of `sources` and receives the reports. `report_writer` lays out
        one report, and returns the function that writes it.
        """

        async def write_reports() -> None:
            error_messages = []
            for source in iter_with_progress(self.workspace.cohort, sources, "Writing report"):
                try:
                    write_report = report_writer(
                        await self._load_measured_case(source, output_directory),
                        output_directory.get_report_path(source.name),
                    )
                    await self.tasks.run_async(write_report, in_order=True)
                except CfciError as error:
                    error_messages.append(str(error.with_context(source.name)))
            if error_messages:
                self.notifications.show_error(
                    f"{len(error_messages)} reports could not be written. {error_messages[0]}"
                )
            else:
                self.notifications.show_status(
                    f"Wrote {len(sources)} reports, with the masks and the table, to {output_directory.path}."
                )

        self.tasks.start(write_reports())

    async def _load_measured_case(self, source: CaseFiles, output_directory: ResultsDirectory) -> CaseState:
        """Load a case with the measurements, images and meshes that its report shows."""
        load = partial(
            load_case_state, source, self.work_root, BatchResults(output_directory, is_explicit=True)
        )
        case_state = (await self.tasks.run_async(load, in_order=True))[0]
        if case_state.session.primary is None:
            raise CfciError(f"no result was found in {output_directory.path} or in the saved session")
        prepared: messages.PreprocessResponse | None = None
        if not case_state.brain_mask and case_state.case.anchor.air_threshold != -np.inf:
            with suppress(CfciError):  # Without a brain mask, the 3D image shows the head.
                prepared = await PendingTask(partial(self.preparation.request_preparation, case_state))

        def compute_report_data() -> None:
            if prepared:
                case_state.brain_mask = Volume(
                    resample(prepared.brain_mask, case_state.case.grid), case_state.case.grid
                )
            for image_record in case_state.session.review.images:
                case_state.images = {
                    **case_state.images,
                    image_record.name: restore_image(case_state, image_record)[1],
                }
            measure_for_report(case_state, self.workspace.user_atlas)
            build_surfaces(case_state)

        await self.tasks.run_async(compute_report_data)
        return case_state
