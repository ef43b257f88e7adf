"""Candidates and the post-treatment flag in the window, on hand-made results."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PySide6.QtCore import QPoint

from cfci_app.jobs import messages
from cfci_app.render import colours
from cfci_app.report.case_report import build_case_report
from cfci_core.cases.protocol import Protocol
from cfci_core.cases.provenance import ModelInfo
from cfci_core.cases.result import Probabilities, Result
from cfci_core.labels import Label, Region
from cfci_core.models.description import ModelDescription
from tests.app.conftest import get_volume_ml, paint_stroke, to_rgb_array
from tests.builders import name_regions
from tests.core.test_cavity_and_candidates import add_candidate

CANDIDATE_BOX, CAVITY_BOX = np.s_[70:80, 90:100, 70:80], np.s_[100:110, 90:100, 70:90]


@pytest.fixture
def jobs(driver, monkeypatch):
    """The jobs that the window submits. None of them runs."""
    jobs = []
    monkeypatch.setattr(
        "cfci_app.jobs.client.WorkerClient.submit", lambda _, *new_jobs: jobs.extend(new_jobs)
    )
    return jobs


def count_candidate_pixels(driver):
    pixels = to_rgb_array(driver.window.view_grid.slice_views[0].grab().toImage())
    return int((pixels == colours.CANDIDATE).all(-1).sum())


def test_candidate_is_measured_only_after_its_accept_button(driver, jobs, demo_directory, demo_case):
    probabilities = np.zeros((3, 14, 14, 14), np.float32)
    probabilities[2], probabilities[2, 2:-2, 2:-2, 2:-2] = 0.3, 0.7
    result = replace(
        add_candidate(
            Result.from_labels(demo_case, np.zeros(demo_case.grid.shape, np.uint8), "m"), CANDIDATE_BOX
        ),
        probabilities=Probabilities(np.s_[68:82, 88:102, 68:82], name_regions(probabilities)),
    )
    driver.open_with_result(demo_directory, result)
    panel, edit_preview = driver.window.statistics_panel, driver.controllers.edit_preview
    assert (panel.headline_label.text(), driver.cursor_index) == ("No tumour found", (74, 94, 74))
    assert [panel.candidate_list.table.get_cell_text(0, column) for column in range(4)] == [
        "C1",
        "1.0",
        "left",
        "30%",
    ]
    assert count_candidate_pixels(driver) > 20 and "Candidate" in driver.window.view_grid.legend.text()
    report = "".join(build_case_report(driver.workspace, driver.case_state, None).parts)
    assert "No tumour found. 1 candidate of 1.0 mL" in report and "Candidates, not accepted: 1" in report
    assert not any(text in report for text in ("Diameters", "Location", "Through the tumour", "Dice and"))

    edit_preview.set_threshold(Region.WT, 0.1)
    edit_preview.apply_preview()
    assert not driver.case_state.result.labels.any()

    stroke_voxel_count = paint_stroke(driver)
    edit_preview.propagate()
    propagated_labels = driver.case_state.result.labels.copy()
    propagated_labels[CANDIDATE_BOX] = propagated_labels[110, 60, 75] = Label.ED
    next(job for job in jobs if isinstance(job.request, messages.Propagate)).on_success(propagated_labels)
    edit_preview.apply_preview()
    assert np.count_nonzero(driver.case_state.result.labels) == stroke_voxel_count + 1
    driver.controllers.drafts.undo()
    driver.controllers.drafts.undo()

    driver.click(driver.select_tab(panel).candidate_list.table.cellWidget(0, 4))
    assert (get_volume_ml(driver), panel.candidate_list.isVisible(), count_candidate_pixels(driver)) == (
        1,
        False,
        0,
    )
    driver.start_window()
    driver.open_directory(demo_directory)
    assert (get_volume_ml(driver), driver.case_state.session.status) == (1, "edited")
    driver.controllers.drafts.undo()
    driver.wait_until_idle()
    assert (get_volume_ml(driver), driver.case_state.result.candidates) == (0, result.candidates)


def test_post_treatment_checkbox_segments_again_and_keeps_edits(
    driver, jobs, monkeypatch, demo_directory, demo_case
):
    info = ModelInfo(name="course", sha256="0", has_cavity_output=True)
    description = ModelDescription(info=info, protocol=Protocol(), parameter_count=1)
    monkeypatch.setattr("cfci_core.models.registry.try_read_description", lambda path: description)

    def build_result(options):
        labels = np.zeros(demo_case.grid.shape, np.uint8)
        labels[CAVITY_BOX] = Label.CAVITY if options.post_treatment else Label.NCR
        settings = options.resolve_defaults(description.protocol)
        return Result.from_labels(demo_case, labels, "").with_provenance(model=info, settings=settings)

    def pop_segmentation_job():
        (job,) = [job for job in jobs if isinstance(job.request, messages.Segment)]
        jobs.clear()
        return job

    def finish_job(job):
        result = build_result(job.request.options)
        job.on_success(SimpleNamespace(result=result, model_description=description, preprocessing=None))
        driver.wait_until_idle()

    def get_state():
        item = driver.case_state.session.primary
        is_warned = "was segmented as" in driver.window.statistics_panel.warnings_label.text()
        return item.result.origin.settings.post_treatment, item.cavity_ml, is_warned

    driver.open_directory(demo_directory)
    checkbox, session = driver.window.segment_panel.post_treatment_checkbox, driver.case_state.session
    driver.controllers.segmentation.segment()
    first_job = pop_segmentation_job()
    driver.click(checkbox, QPoint(8, 10))
    finish_job(first_job)
    assert get_state() == (False, 0, True)
    finish_job(pop_segmentation_job())
    assert (get_state(), get_volume_ml(driver), len(session.result_items)) == ((True, 2, False), 0, 1)
    assert "Resection&nbsp;cavity" in driver.window.view_grid.legend.text()

    driver.click(checkbox, QPoint(8, 10))
    job, stroke_voxel_count = pop_segmentation_job(), paint_stroke(driver)
    finish_job(job)
    assert (get_state(), get_volume_ml(driver)) == ((True, 2, True), stroke_voxel_count / 1000)
    driver.controllers.segmentation.segment()
    finish_job(pop_segmentation_job())
    assert [item.result.origin.settings.post_treatment for item in session.result_items] == [True, False]
    assert session.primary.edited
