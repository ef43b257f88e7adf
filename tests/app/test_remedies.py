"""The banner buttons that resolve a failed segmentation."""

from cfci_core.errors import CfciError, SwapRemedy
from cfci_core.modality import Modality
from tests.builders import SMALL_CASE


def test_swap_button_exchanges_scans(ui_driver, monkeypatch):
    ui_driver.open_directory(SMALL_CASE)
    jobs = []
    monkeypatch.setattr(ui_driver.controllers.worker, "submit", lambda job, **kwargs: jobs.append(job))
    ui_driver.controllers.segmentation.segment()
    jobs[-1].on_error(CfciError("The scans seem swapped.", SwapRemedy(((Modality.T1, Modality.T2),))))
    dict(ui_driver.workspace.banner_message.actions)["Swap them"]()
    ui_driver.qtbot.waitUntil(lambda: ui_driver.workspace.loading is None, timeout=30_000)
    scans = ui_driver.case_state.case.files.selected_sources
    assert (scans[Modality.T1].name, scans[Modality.T2].name) == ("small_t2.nii.gz", "small_t1.nii.gz")
