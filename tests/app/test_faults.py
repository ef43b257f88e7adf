import errno
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cfci_app.jobs import messages
from cfci_app.jobs.worker import Worker
from cfci_core.cases.label_maps import read_labels
from cfci_core.discovery.layout import find_case
from cfci_core.geometry import Grid, Volume
from cfci_core.models import registry
from tests.builders import get_scan_volumes, save_case

SOAK_ITERATIONS = int(os.environ.get("CFCI_TEST_SOAK_ROUNDS", 16))


@pytest.fixture(scope="module")
def small_cases(tmp_path_factory, demo_case):
    """Directories of two mirror-image cases whose brain volume is under 400 mL."""
    root = tmp_path_factory.mktemp("small")
    for name, step in (("left", 2), ("right", -2)):
        arrays = {
            modality: volume.data[::step, ::2, ::2]
            for modality, volume in get_scan_volumes(demo_case).items()
        }
        affine = np.diag([1.25, 1.25, 1.25, 1])
        save_case(
            root / name,
            {modality: Volume(array, Grid(array.shape, affine)) for modality, array in arrays.items()},
        )
    return root / "left", root / "right"


def test_background_import_creates_no_qt_class_during_painting():
    process = subprocess.run(
        [sys.executable, Path(__file__).with_name("qt_enum_race.py")], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (0, ""), process.stderr[-2000:]


def test_worker_cancels_at_every_stage(small_cases):
    request = messages.Segment(find_case(small_cases[0]), registry.locate_model("default"), "cpu")
    stages = set()
    for cancel_after_count in range(20):
        sent_messages, pending_requests = [], [request]

        def receive(pending_requests=pending_requests):
            if not pending_requests:
                raise EOFError
            return pending_requests.pop()

        connection = SimpleNamespace(
            recv=receive,
            send=sent_messages.append,
            poll=lambda sent=sent_messages, count=cancel_after_count: len(sent) == count,
        )
        with pytest.raises(EOFError):
            Worker(connection).serve()
        *progress_messages, response = sent_messages
        stages |= {message.stage for message in progress_messages}
        assert response.error is None
        if response.value:
            break
        assert len(progress_messages) == cancel_after_count
    assert response.value.result.labels.any()
    assert {"Reading the scans", "Checking the scans", "Running the network", "Cleaning up"} <= stages


@pytest.mark.parametrize("error_code", [errno.ENOSPC, errno.EROFS])
def test_failed_export_is_reported_and_preserves_existing_file(
    ui_driver, tmp_path, demo_directory, result, monkeypatch, error_code
):
    def raise_os_error(descriptor):
        raise OSError(error_code, os.strerror(error_code))

    ui_driver.open_with_result(demo_directory, result)
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(os, "fsync", raise_os_error)
    for command, name in (("export_labels", "a.nii.gz"), ("report", "a.pdf"), ("numbers", "a.csv")):
        (path := tmp_path / "out" / name).write_text("older")
        ui_driver.run_command(command, path)
        assert (name in ui_driver.banner_text, os.strerror(error_code) in ui_driver.banner_text) == (
            True,
            True,
        )
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["older"] * 3


def measure_resource_usage(pid):
    """Return the resident memory of process `pid` in MB, and its count of open files plus threads."""
    proc_directory = Path(f"/proc/{pid}")
    resident_mb = int((proc_directory / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    return resident_mb, sum(
        len(list((proc_directory / subdirectory).iterdir())) for subdirectory in ("fd", "task")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.timeout(20 * SOAK_ITERATIONS)
@pytest.mark.unpatched
def test_repeated_segmentation_leaks_no_memory_or_handles(driver, tmp_path, small_cases):
    usage_samples = []
    driver.controllers.segmentation.set_model(registry.locate_model("ablation-baseline"))  # the fastest model
    for iteration in range(SOAK_ITERATIONS):
        driver.open_directory(small_cases[iteration % 2])
        assert driver.case_state.result is None
        driver.click(driver.window.segment_panel.segment_button)
        driver.run_command("export_labels", tmp_path / "labels.nii.gz")
        assert np.array_equal(read_labels(tmp_path / "labels.nii.gz").labels, driver.case_state.result.labels)
        assert (
            driver.case_state.session.displayed_item.statistics["WT"].side == small_cases[iteration % 2].name
        )
        driver.run_command("discard")
        usage_samples.append(
            [measure_resource_usage(pid) for pid in (os.getpid(), driver.controllers.worker.process.pid)]
        )
    memory_growth_mb, handle_growth = (np.median(usage_samples[-4:], 0) - np.median(usage_samples[4:8], 0)).T
    assert memory_growth_mb.max() < 60  # leaking a case would add 15 MB per iteration
    assert handle_growth.max() <= 2
