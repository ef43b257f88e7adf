"""Results with equal titles, and meshes that fail to build. No test here opens a window."""

from types import SimpleNamespace

import numpy as np
import pytest

from cfci_app.controllers import surfaces
from cfci_app.controllers.base import Services
from cfci_app.controllers.cases import load_case_state
from cfci_app.controllers.notifications import Notifications
from cfci_app.model.result_item import ResultItem
from cfci_app.model.workspace import Workspace
from cfci_app.render.comparison import build_comparison_rows, format_comparison_table
from cfci_app.report.figure import build_figure_row
from cfci_core.cases.result import Result
from cfci_core.discovery.layout import find_case
from cfci_core.errors import CfciError
from cfci_core.labels import Region
from cfci_core.measure.comparison import deduplicate_names
from cfci_core.measure.statistics import statistics
from tests.builders import SMALL_CASE

EXPECTED_TITLES = ["default (edited)", "default (edited) (2)", "default (edited) (3)"]


@pytest.fixture
def workspace(qapp):
    """Return a workspace whose case has three edited results of one model, with their pairwise Dice."""
    case_state = load_case_state(find_case(SMALL_CASE), None, None)[0]
    labels = case_state.reference.result.labels
    original = Result.from_labels(case_state.case, np.zeros_like(labels), "default")
    first, second, third = results = [
        original.with_corrected_labels(np.roll(labels, shift, 0)) for shift in range(3)
    ]
    case_state.session.result_items = tuple(
        ResultItem("default", result, statistics=statistics(result)) for result in results
    )
    pair_dice = {(first, second): 0.8, (first, third): 0.4, (second, third): 0.6}
    return Workspace(
        current=case_state, pair_dice={frozenset(pair): {Region.WT: dice} for pair, dice in pair_dice.items()}
    )


def test_results_with_equal_titles_keep_their_dice_cells(workspace):
    rows = build_comparison_rows(workspace, workspace.current)
    assert [row["model"] for row in rows] == EXPECTED_TITLES
    assert [rows[0][f"WT_dice_with_{title}"] for title in EXPECTED_TITLES] == [1, 0.8, 0.4]
    header, cells = format_comparison_table(workspace, workspace.current, Region.WT)
    assert [row[header.index("Model")] for row in cells] == EXPECTED_TITLES
    assert [row[header.index("WT vs others")] for row in cells] == ["0.60", "0.70", "0.50"]


def test_results_with_equal_titles_keep_their_figure_columns(workspace):
    row = build_figure_row(workspace, workspace.current)
    assert list(row.images) == ["", "reference", *EXPECTED_TITLES]
    assert [row.headings[key] for key in row.captions] == EXPECTED_TITLES


def test_deduplicated_name_skips_suffixes_in_use():
    assert deduplicate_names(["a", "a (2)", "a"]) == ["a", "a (2)", "a (3)"]


def test_failed_mesh_build_is_reported_and_retried(workspace):
    error_callbacks = []
    tasks = SimpleNamespace(run=lambda function, on_success, on_error=None: error_callbacks.append(on_error))
    controller = surfaces.SurfacesController(Services(workspace, tasks, None, Notifications(workspace), None))
    controller._update_meshes()
    controller._update_meshes()
    [on_error] = error_callbacks
    on_error(CfciError("Out of memory."))
    assert workspace.banner_message.text == "Cannot build the 3D surface. Out of memory."
    controller._update_meshes()
    assert len(error_callbacks) == 2
