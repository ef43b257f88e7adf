"""Overall and RANO diameters in the window: the lesion table, dragging, saved work and the report."""

import numpy as np
import pytest

from cfci_core.api import Label, Result, open_case
from tests.app.conftest import to_view_position
from tests.app.test_studies import export_report_text
from tests.builders import SMALL_CASE


def test_overall_diameters_of_ring_are_dragged_independently_of_rano_diameters(ui_driver, tmp_path):
    case = open_case(SMALL_CASE)
    offsets_mm = (np.moveaxis(np.indices(case.grid.shape), 0, -1) - (20, 24, 20)) * case.grid.spacing
    radius_mm = np.linalg.norm(offsets_mm, axis=-1)
    labels = np.select([radius_mm < 19, radius_mm < 25], [Label.NCR, Label.ET]).astype(np.uint8)
    ui_driver.open_with_result(SMALL_CASE, Result.from_labels(case, labels, "ring"))
    table, axial = ui_driver.window.statistics_panel.lesion_table, ui_driver.window.view_grid.slice_views[0]
    [initial] = ui_driver.case_state.session.displayed_item.lesions
    assert [table.get_cell_text(row, 3).split()[0] for row in range(2)] == ["Overall", "RANO"]

    table.cellClicked.emit(0, 0)
    axial.grab()
    start, end = case.grid.to_index(initial.overall_diameters.long)[:, :2]
    ui_driver.drag(axial, to_view_position(axial, *end), to_view_position(axial, *(end + (end - start) / 2)))
    ui_driver.window.close()
    ui_driver.start_window()
    ui_driver.open_directory(SMALL_CASE)

    [lesion] = ui_driver.case_state.session.displayed_item.lesions
    overall = lesion.overall_diameters
    assert overall.long_mm == pytest.approx(1.5 * initial.overall_diameters.long_mm, abs=2)
    assert (overall.moved, lesion.diameters) == (True, initial.diameters)
    text = " ".join(export_report_text(ui_driver, tmp_path).split())
    assert f"Overall {overall.long_mm:.1f} × {overall.short_mm:.1f} ‡" in text
