import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from cfci_app import system
from cfci_core.cases.label_maps import read_reference
from cfci_core.cli.console import format_error
from cfci_core.cli.main import app
from cfci_core.errors import CfciError
from cfci_core.inference.segmenter import Segmenter
from cfci_core.memory import enable_heap_reuse
from cfci_core.synthetic import write_synthetic_case
from cfci_core.workflows.loading import open_case

# Triton, which torch's optimisers import, crashes a process that has loaded software OpenGL's copy of LLVM.
# Only the tests have torch and a window in one process, and they do not use torch.compile.
sys.modules["triton"] = None

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

_SLOWEST_FILES_FIRST = (
    *("core/test_training", "app/test_correcting", "app/test_jobs", "app/test_studies"),
    *("core/test_segmenting", "core/test_dicom", "core/test_commands", "core/test_input_checks"),
    *("core/test_raw_scans", "core/test_studies", "app/test_work", "app/test_faults"),
    *("app/test_main_job", "app/test_ownership"),
)


def pytest_configure(config):
    """Register the markers, and start Xvfb if there is no display: the 3D view needs an OpenGL context."""
    enable_heap_reuse()
    config.addinivalue_line("markers", "in_3d: the window renders its 3D view")
    config.addinivalue_line(
        "markers", "unpatched: the window and its worker run without memoization or stubs"
    )
    # With pytest-xdist, each worker process starts its own Xvfb.
    if system.has_display() or config.getoption("numprocesses", 0):
        return
    if install_command := system.build_install_command(xvfb=True):
        pytest.exit(f"The tests need: sudo {' '.join(install_command)}")
    xvfb_process = subprocess.Popen(
        [
            shutil.which("Xvfb"),
            "-displayfd",
            "1",
            "-screen",
            "0",
            "1920x1200x24",
            "-nolisten",
            "tcp",
            "-noreset",
        ],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    os.environ["DISPLAY"] = f":{xvfb_process.stdout.readline().strip()}"
    # Qt aborts if the X server exits first, so a watchdog stops Xvfb only after this process has exited.
    watchdog_script = f"while kill -0 {os.getpid()} 2>/dev/null; do sleep 1; done; kill {xvfb_process.pid}"
    null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    config.servers = xvfb_process, subprocess.Popen(["sh", "-c", watchdog_script], **null_streams)


def pytest_collection_modifyitems(items):
    """Order the slowest files first, so that xdist workers, which take whole files, finish together."""
    file_ranks = {
        Path(__file__).parent / f"{name}.py": rank for rank, name in enumerate(_SLOWEST_FILES_FIRST)
    }
    items.sort(key=lambda item: file_ranks.get(item.path, len(file_ranks)))


@pytest.fixture(autouse=True)
def _isolated_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CFCI_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    return write_synthetic_case(tmp_path_factory.mktemp("cases") / "demo")


@pytest.fixture(scope="session")
def other_directory(tmp_path_factory):
    """Directory of a second synthetic patient, whose tumour is in the right hemisphere."""
    return write_synthetic_case(tmp_path_factory.mktemp("cases") / "other", 1, (32, -25, 15))


@pytest.fixture(scope="session")
def demo_case(demo_directory):
    return open_case(demo_directory)


@pytest.fixture(scope="session")
def truth(demo_case):
    """Ground-truth label array of the synthetic case."""
    return read_reference(demo_case.files, demo_case).labels


@pytest.fixture(scope="session")
def segmenter():
    return Segmenter(device="cpu")


@pytest.fixture(scope="session")
def result(segmenter, demo_case):
    """The default model's result for the synthetic case."""
    return segmenter.segment(demo_case)


def find_shared_case(case_name):
    """Return the directory named `case_name` under CFCI_TEST_CASES, or skip the test if there is none."""
    roots = filter(None, os.environ.get("CFCI_TEST_CASES", "").split(os.pathsep))
    case_directory = next(
        (path for root in roots for path in Path(root).rglob(case_name) if path.is_dir()), None
    )
    return (
        case_directory.resolve()
        if case_directory
        else pytest.skip(f"CFCI_TEST_CASES lists no directory that contains {case_name}")
    )


@pytest.fixture(scope="session")
def real_directory():
    return find_shared_case("BraTS20_Training_001")


@pytest.fixture(scope="session")
def clinical_directory():
    """Directory of a raw validation case: with skull, thick slices, no T2 and a WT-only reference."""
    return find_shared_case("TCGA_CS_6665")


@pytest.fixture(params=["demo_case", "real_case"])
def patient(request):
    """Parametrise a test over the synthetic case and, if available, a real case."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def patient_result(request, patient):
    return request.getfixturevalue("result" if patient.is_synthetic else "real_result")


@pytest.fixture(scope="session")
def real_case(real_directory):
    return open_case(real_directory)


@pytest.fixture(scope="session")
def real_result(segmenter, real_case):
    return segmenter.segment(real_case)


@pytest.fixture(scope="session")
def cfci():
    """Return a function that runs a `cfci` command and returns its output and error message.

    The function asserts that the exit code is nonzero if and only if `fails` is true.
    """

    def run_command(*arguments, fails=False):
        invocation = CliRunner().invoke(app, list(map(str, arguments)))
        if not isinstance(invocation.exception, CfciError | SystemExit | None):
            raise invocation.exception
        output = invocation.output + (
            format_error(invocation.exception) if isinstance(invocation.exception, CfciError) else ""
        )
        assert bool(invocation.exit_code) == fails, output
        return output

    return run_command
