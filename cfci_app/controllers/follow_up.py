"""Longitudinal comparison of the current case with its subject's other visits."""

__lazy_modules__ = ["cfci_core.export.follow_up_files", "cfci_core.export.plots", "matplotlib.figure"]

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PySide6.QtCore import QTimer
from PySide6.QtGui import QImage

from cfci_app.controllers.autosave import AutosaveController
from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.primary_results import PrimaryResult, create_primary_result_loader
from cfci_app.controllers.queue import QueueController
from cfci_app.controllers.viewing import ViewingController
from cfci_app.controllers.visit_states import build_visit_states
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.display import Layout
from cfci_app.model.follow_up import FollowUpData
from cfci_app.model.signals import Subscription
from cfci_app.storage.case_index import compute_json_digest
from cfci_app.storage.follow_up_choices import load_choices, save_choices
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cases.result import Result
from cfci_core.discovery.subjects import infer_subject_name
from cfci_core.errors import CfciError, Remedy
from cfci_core.export.follow_up_files import write_follow_up
from cfci_core.export.plots import plot_volume_curves
from cfci_core.measure.follow_up import FollowUpChoices, Visit, build_visits, compute_follow_up, crop_result
from cfci_core.measure.follow_up_record import FollowUp

_FLICKER_INTERVAL_MS = 700


def _plot_volume_curves(follow_up: FollowUp) -> QImage:
    """Render the volume curves of `follow_up` with a transparent background."""
    stream = io.BytesIO()
    figure = Figure((7, 2), layout="constrained")
    plot_volume_curves(figure, follow_up, "#8a93a5")
    figure.savefig(stream, dpi=200, transparent=True, format="png")
    return QImage.fromData(stream.getvalue())


def _measure_follow_up(
    subject: str, visits: Sequence[Visit], choices: FollowUpChoices
) -> tuple[FollowUpData, str]:
    """Return the follow-up's data without its visit states, and a message if the targets had to be reset.

    A chosen target ceases to exist if its labels are erased, or if the default baseline moves.
    """
    try:
        follow_up, message = compute_follow_up(subject, visits, choices), ""
    except CfciError as error:
        if choices.targets is None:
            raise
        choices, message = replace(choices, targets=None), f"{error} The targets were selected automatically."
        follow_up = compute_follow_up(subject, visits, choices)
    return FollowUpData(follow_up, (), _plot_volume_curves(follow_up), choices), message


class FollowUpController(Controller):
    """Controller that registers, measures and displays a subject's visits."""

    def __init__(
        self,
        services: Services,
        viewing: ViewingController,
        autosave: AutosaveController,
        queue: QueueController,
    ) -> None:
        super().__init__(services)
        self.viewing, self.autosave, self.queue, self.state = (
            viewing,
            autosave,
            queue,
            self.workspace.follow_up,
        )
        self._request_token: object = None
        self._transform_cache: dict[tuple[str, ...], list[NDArray]] = {}
        """Transforms to the first visit, keyed by the digests of the visits' scans."""
        self._measured_visits: tuple[list[CaseFiles], list[Visit]] = ([], [])
        self._timer = QTimer(interval=_FLICKER_INTERVAL_MS)
        self._timer.timeout.connect(self._show_next_visit)
        self.worker.progressed.connect(self._on_progress)
        self._subscriptions = (
            Subscription(
                lambda: [*self.workspace.get_case_signals(), self.workspace.cohort.events.subjects],
                self._reset,
            ),
            Subscription(
                lambda: self.workspace.get_case_signals("result", "review"), self._invalidate_if_changed
            ),
            Subscription(lambda: self.workspace.display.get_signals("flicker"), self._sync_flicker_timer),
        )

    def _on_progress(self, stage: str, fraction: float) -> None:
        if self.worker.list_jobs(self) and self.state.progress:
            self.state.progress = f"{stage}…"

    def _sync_flicker_timer(self) -> None:
        self._timer.start() if self.workspace.display.flicker else self._timer.stop()

    def _show_next_visit(self) -> None:
        if self.state.data:
            self.state.flicker_index = (self.state.flicker_index + 1) % len(self.state.data.visits)

    def _reset(self) -> None:
        """Cancel pending jobs and clear the follow-up state."""
        self.worker.cancel(self)
        self._request_token, self._measured_visits = None, ([], [])
        self.state.data, self.state.progress, self.state.flicker_index = None, "", 0

    def _invalidate_if_changed(self) -> None:
        """Invalidate the follow-up if the primary result's labels or manual diameters have changed.

        Stale measurements must not stay on screen or reach a report.
        """
        case_state, (sources, visits) = self.workspace.current, self._measured_visits
        measured_result = next(
            (
                visit.result
                for source, visit in zip(sources, visits, strict=True)
                if case_state and source is case_state.case.files
            ),
            None,
        )
        current_result = (
            case_state.session.primary.result if case_state and case_state.session.primary else None
        )
        current_result = current_result and crop_result(current_result) if measured_result else None
        if measured_result and not (
            current_result
            and current_result.grid.matches(measured_result.grid)
            and np.array_equal(current_result.labels, measured_result.labels)
            and current_result.origin.own_diameters == measured_result.origin.own_diameters
        ):
            self._reset()
            if self.workspace.display.layout is Layout.VISITS:
                self.show_visits()

    def show_visits(self, *, ignore_checks: bool = False) -> None:
        """Register and measure the subject's visits, and show them in the follow-up layout.

        Each visit uses its primary result. A visit without one is segmented first.

        Args:
            ignore_checks: Whether to continue even if a visit fails the input checks, or the visits appear to
                be of different subjects.
        """
        workspace, case_state, rows = self.workspace, self.workspace.current, self.workspace.visits
        if case_state is None or workspace.loading or len(rows) < 2:
            return
        self._reset()
        self.notifications.dismiss_error()
        self._request_token = token = object()
        self.state.progress = "Reading the visits…"
        self.viewing.set_layout(Layout.VISITS)
        sources, settings = [row.source for row in rows], workspace.segmentation
        current_index, load_primary = (
            sources.index(case_state.case.files),
            create_primary_result_loader(workspace, self.autosave),
        )

        def guard_callback(callback: Callable[[Any], object]) -> Callable[[Any], object]:
            return lambda value: callback(value) if self._request_token is token else None

        def build_options(source: CaseFiles, primary: PrimaryResult) -> Options:
            options = replace(
                settings.options, brain_mask=primary.user_brain_mask, transforms=primary.review.transforms
            )
            return replace(
                options,
                insist=ignore_checks,
                allow_missing=bool(source.missing_modalities),
                post_treatment=primary.review.post_treatment,
            )

        def register_visits(primaries: list[PrimaryResult]) -> None:
            cache_key, results = (
                tuple(compute_json_digest(primary.digests) for primary in primaries),
                [primary.result for primary in primaries],
            )
            visits = tuple(
                (source, primary.result, build_options(source, primary))
                for source, primary in zip(sources, primaries, strict=True)
            )

            def on_registered(response: tuple[list[Result], list[NDArray]]) -> None:
                self._transform_cache[cache_key] = response[1]
                for row, (source, existing_result, options), result in zip(
                    rows, visits, response[0], strict=True
                ):
                    if existing_result is None:
                        self.queue.store_result(
                            row,
                            messages.SegmentAndLocate(source, settings.model, settings.device, options),
                            result,
                        )
                measure_visits(*response)

            if cache_key in self._transform_cache and all(results):
                measure_visits(list(filter(None, results)), self._transform_cache[cache_key])
            else:
                request = messages.RegisterVisits(visits, settings.model, settings.device)
                self.worker.submit(
                    Job(request, self, guard_callback(on_registered), guard_callback(on_error))
                )

        def measure_visits(results: list[Result], transforms: list[NDArray]) -> None:
            visits = build_visits(sources, list(map(crop_result, results)), transforms)
            self._measured_visits, self.state.progress = (sources, visits), "Measuring…"

            def build_data() -> tuple[FollowUpData, str]:
                choices = load_choices(self.work_root, visits) if self.work_root else FollowUpChoices()
                data, message = _measure_follow_up(infer_subject_name(sources), visits, choices)
                states = build_visit_states(case_state, data.measurements, sources, visits, current_index)
                return replace(data, visits=states), message

            self.tasks.run(build_data, guard_callback(self._on_measured), guard_callback(on_error))

        def load_cropped_primary(source: CaseFiles) -> PrimaryResult:
            primary = load_primary(source)
            return replace(primary, result=primary.result and crop_result(primary.result))

        def on_error(error: CfciError) -> None:
            self._reset()
            self.viewing.set_layout(Layout.FOUR)
            actions = (
                [("Go on anyway", partial(self.show_visits, ignore_checks=True))]
                if Remedy.INSIST in error.remedies
                else []
            )
            self.notifications.show_error(error, *actions)

        self.tasks.run(
            lambda: list(map(load_cropped_primary, sources)),
            guard_callback(register_visits),
            guard_callback(on_error),
            in_order=True,
        )

    def _on_measured(self, response: tuple[FollowUpData, str]) -> None:
        self.state.data, self.state.progress = response[0], ""
        if response[1]:
            self.notifications.show_error(response[1])

    def update_choices(self, **changes: Any) -> None:
        """Replace fields of the `FollowUpChoices`, save them, and assess the displayed visits again.

        Targets belong to a baseline, so they are reset when the baseline may change.
        """
        if (data := self.state.data) is None or (choices := replace(data.choices, **changes)) == data.choices:
            return
        if "baseline_index" in changes or ("targets" not in changes and choices.baseline_index is None):
            choices = replace(choices, targets=None)
        self._request_token = token = object()
        self.state.progress, visits = "Measuring…", self._measured_visits[1]

        def on_measured(response: tuple[FollowUpData, str]) -> None:
            if self._request_token is token:
                self._on_measured((replace(response[0], visits=data.visits), response[1]))

        def on_error(error: CfciError) -> None:
            if self._request_token is token:
                self._on_measured((data, str(error)))

        if self.work_root:
            save = partial(save_choices, self.work_root, visits, choices)
            self.tasks.run(save, lambda _: None, self.notifications.show_error, in_order=True)
        self.tasks.run(
            partial(_measure_follow_up, data.measurements.subject, visits, choices), on_measured, on_error
        )

    def create_writer(self, output_directory: Path) -> Callable[[], Path | None]:
        """Return a function for a task thread that writes the three files of `cfci follow-up`.

        It returns the directory to which it moved earlier files, if any.

        Args:
            output_directory: Destination of the files, which describe the follow-up at the time of this call.
        """
        assert self.state.data is not None
        follow_up, (sources, visits) = self.state.data.measurements, self._measured_visits
        return lambda: write_follow_up(follow_up, output_directory, sources, visits)
