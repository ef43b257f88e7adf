"""The follow-up panel's selectors for the baseline, the surgery and the targets."""

from tests.core.test_follow_up_files import save_operated_subject


def test_baseline_and_targets_are_changed_in_the_panel_and_restored(driver, tmp_path):
    def show_visits():
        driver.open_directory(tmp_path / "P1")
        driver.run_command("batch", tmp_path / "out")
        driver.controllers.follow_up.show_visits(ignore_checks=True)
        driver.wait_until_idle()
        return driver.window.follow_up_panel

    save_operated_subject(tmp_path / "P1", tmp_path / "out")
    panel = show_visits()
    assert panel.baseline_label.text().startswith("Baseline: week-1, the first visit after surgery")
    assert panel.findings_label.text().startswith("week-12: Evidence of progression: ET volume +")
    assert panel.choice_bar.target_button.text() == "2"
    assert "Extent of resection, week-0 to week-1" in panel.findings_text.toPlainText()

    panel.choice_bar.baseline_selector.activated.emit(1)
    driver.wait_until_idle()
    assert panel.baseline_label.text().startswith("Baseline: week-0, chosen by the user. Target lesions: 1.")
    assert panel.target_table.get_cell_text(1, 3) == "absent"
    panel.choice_bar.target_menu.actions()[-1].trigger()
    driver.wait_until_idle()
    assert driver.workspace.follow_up.data.measurements.baseline.targets == ()

    driver.window.close()
    driver.start_window()
    panel = show_visits()
    assert panel.baseline_label.text().startswith(
        "Baseline: week-0, chosen by the user. Target lesions: none."
    )
    panel.choice_bar.target_menu.actions()[-1].trigger()
    driver.wait_until_idle()
    assert panel.choice_bar.target_button.text() == "1"
