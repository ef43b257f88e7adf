"""Window tests of selecting and ordering a subject's visits."""

import shutil
from dataclasses import replace

import pytest
from PySide6.QtCore import QModelIndex

from cfci_app.views.visits_dialog import VisitsDialog
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.result import Result
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import update_volumes_table
from cfci_core.labels import Convention
from cfci_core.workflows.loading import open_case
from tests.builders import SMALL_CASE


@pytest.fixture
def shown_orders(ui_driver, monkeypatch):
    """The case names of each follow-up that the window has started."""
    orders = []
    monkeypatch.setattr(
        "cfci_app.controllers.follow_up.FollowUpController.show_visits",
        lambda self: orders.append([row.source.name for row in self.workspace.visits]),
    )
    return orders


def copy_small_case(root, *relative_paths):
    return [shutil.copytree(SMALL_CASE, root / path) for path in relative_paths]


def get_open_dialog(driver):
    [dialog] = [dialog for dialog in driver.window.findChildren(VisitsDialog) if dialog.isVisible()]
    return dialog


def list_treated_flags(driver):
    return [(row.source.name, row.source.possibly_treated) for row in driver.workspace.visits]


def test_unknown_order_is_asked_for_and_saved(ui_driver, shown_orders, tmp_path):
    copy_small_case(tmp_path, "P1/month-1", "P1/week-4")
    ui_driver.open_directory(tmp_path / "P1")
    assert list_treated_flags(ui_driver) == [("month-1", False), ("week-4", False)]
    ui_driver.run_command("visits")
    dialog = get_open_dialog(ui_driver)
    assert shown_orders == []
    dialog.visit_list.model().moveRow(QModelIndex(), 1, QModelIndex(), 0)  # what a drop does
    ui_driver.click(dialog.apply_button)
    assert (shown_orders, ui_driver.case_state.session.is_post_treatment) == ([["week-4", "month-1"]], True)
    ui_driver.open_directory(tmp_path / "P1")
    assert list_treated_flags(ui_driver) == [("week-4", False), ("month-1", True)]


def test_any_directory_can_be_added_and_a_contradicted_order_needs_confirmation(ui_driver, tmp_path):
    directories = copy_small_case(tmp_path, "postop/a", "preop/a")
    ui_driver.open_directory(directories[0])
    ui_driver.run_command("order_visits", directories[1])
    dialog, ui_driver.confirm_response = get_open_dialog(ui_driver), False
    ui_driver.click(dialog.add_button)
    ui_driver.click(dialog.apply_button)
    assert ("imply the order" in ui_driver.confirm_prompts[0], len(ui_driver.workspace.visits)) == (True, 1)
    ui_driver.click(dialog.earlier_button)
    assert not dialog.warning_label.isVisible()
    ui_driver.click(dialog.apply_button)
    assert list_treated_flags(ui_driver) == [("preop_a", False), ("a", True)]

    ui_driver.run_command("order_visits")
    dialog = get_open_dialog(ui_driver)
    ui_driver.click(dialog.remove_button)
    ui_driver.click(dialog.apply_button)
    assert (list_treated_flags(ui_driver), len(ui_driver.workspace.cohort.subjects)) == ([("a", False)], 2)


def test_subject_opened_alone_has_the_results_of_its_cohort(ui_driver, tmp_path):
    directories = copy_small_case(tmp_path, "cohort/P1/preop", "cohort/P1/postop")
    case, results_directory = open_case(directories[0]), ResultsDirectory(tmp_path / "results")
    result = Result.from_labels(case, read_reference(case.files, case).labels, "reader")
    for name in ("P1_preop", "P1_postop"):
        results_directory.write(replace(result, case_name=name), Convention.BRATS2020, accepted=True)
    update_volumes_table(results_directory)
    ui_driver.open_directory(tmp_path / "cohort/P1")
    assert (ui_driver.case_state.result.case_name, ui_driver.statuses) == ("P1_preop", ["accepted"] * 2)
