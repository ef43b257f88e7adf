"""Architecture rules of cfci_app that import-linter cannot check."""

import ast
from pathlib import Path

import numpy as np

import cfci_app
from cfci_app.model.display import Plane
from cfci_app.views.slice_view import SliceView
from tests.app.conftest import to_rgb_array, to_view_position
from tests.builders import SMALL_CASE

APP_ROOT = Path(cfci_app.__file__).parent
READ_ONLY_MODULES = ("commands", "panels", "views", "window.py", "script.py", "launch.py")


def find_layering_violations(source):
    """Return the numbers of lines that assign another object's attribute or access `tasks` or `worker`."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and (
            node.attr in ("tasks", "worker")
            or (isinstance(node.ctx, ast.Store) and ast.unparse(node.value) != "self")
        )
    ]


def test_only_controllers_mutate_model_or_submit_jobs():
    assert find_layering_violations("self.a = 1\nself.opened.work.shown = 2\ncontrol.tasks.run(f)") == [2, 3]
    paths = [
        path for path in APP_ROOT.rglob("*.py") if path.relative_to(APP_ROOT).parts[0] in READ_ONLY_MODULES
    ]
    assert len(paths) > 15
    assert {
        path.name: line_numbers
        for path in paths
        if (line_numbers := find_layering_violations(path.read_text("utf-8")))
    } == {}


def test_views_of_two_cases_share_one_cursor(ui_driver, demo_directory):
    ui_driver.open_directory(SMALL_CASE)
    coarse_view = SliceView(ui_driver.controllers, ui_driver.case_state, Plane.AXIAL)
    ui_driver.qtbot.addWidget(coarse_view)
    coarse_view.resize(300, 300)
    coarse_view.show()
    ui_driver.open_directory(demo_directory)
    fine_view = ui_driver.window.view_grid.slice_views[0]
    ui_driver.click(coarse_view, to_view_position(coarse_view, 12, 30))
    assert (coarse_view.voxel[:2], fine_view.voxel[:2]) == ((12, 30), (50, 122))
    initial_pixels = to_rgb_array(coarse_view.grab().toImage())
    ui_driver.controllers.viewing.step_cursor(fine_view.case_state, Plane.AXIAL, 12)
    assert not np.array_equal(to_rgb_array(coarse_view.grab().toImage()), initial_pixels)
    coarse_view.release()
