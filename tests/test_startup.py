"""Start-up of the programs: which libraries they import, and where they find their resources."""

import subprocess
import sys
from pathlib import Path

import pytest

_SLOW_LIBRARIES = {"torch", "monai", "SimpleITK", "pydicom", "highdicom", "matplotlib", "vtkmodules"}


def list_imported_packages(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


@pytest.mark.parametrize("argument", ["--help", "models"])
def test_quick_commands_import_no_slow_library(argument):
    packages = list_imported_packages("-m", "cfci_core", argument)
    assert "typer" in packages
    assert not packages & {*_SLOW_LIBRARIES, "PySide6"}


def test_viewer_start_imports_no_slow_library():
    packages = list_imported_packages("-c", "import cfci_app.launch")
    assert "PySide6" in packages
    assert not packages & _SLOW_LIBRARIES


def test_clone_finds_its_models_without_installation():
    root = Path(__file__).parents[1]
    script = "from cfci_core.bundled import MODELS_DIRECTORY; print(MODELS_DIRECTORY)"
    command = [sys.executable, "-E", "-S", "-c", script]  # -S omits site-packages
    assert Path(subprocess.check_output(command, cwd=root, text=True).strip()).samefile(
        root / "resources" / "models"
    )
