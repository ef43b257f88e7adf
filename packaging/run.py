"""Install the project in .venv, then run a command. Requires only Python 3.15 or later.

python packaging/run.py demo [OPTION...]    the viewer on the synthetic case
python packaging/run.py test [OPTION...]    the tests
python packaging/run.py check               ruff, mypy and import-linter
python packaging/run.py bundle              the stand-alone bundle, in dist/cfci-viewer
"""

import hashlib
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV_DIRECTORY = ROOT / ".venv"
SCRIPTS_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
MIN_PYTHON_VERSION = (3, 15)  # as in pyproject.toml
TORCH_REQUIREMENT = "torch>=2.11,<2.16"  # as in pyproject.toml
COMMANDS = {
    "demo": [["python", "-m", "cfci_app", "--demo"]],
    "test": [["python", "-m", "pytest"]],
    "check": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    "bundle": [
        ["python", "-m", "pip", "install", "--quiet", "pyinstaller"],
        ["pyinstaller", "--noconfirm", "packaging/bundle.spec"],
    ],
}


def run_or_exit(*command: str | Path) -> None:
    """Run `command` in the project's root, and exit with its status if it fails."""
    if exit_status := subprocess.call(command, cwd=ROOT):
        sys.exit(exit_status)


def check_python_version(interpreter: str | Path, remedy: str) -> None:
    """Exit with a message that ends in `remedy` if `interpreter` is older than `MIN_PYTHON_VERSION`."""
    script = "import sys; print(*sys.version_info[:2], sep='.')"
    version = subprocess.check_output([interpreter, "-c", script], text=True).strip()
    if tuple(map(int, version.split("."))) < MIN_PYTHON_VERSION:
        minimum = ".".join(map(str, MIN_PYTHON_VERSION))
        sys.exit(f"CFCI Viewer needs Python {minimum} or later, but {interpreter} is {version}. {remedy}")


def install_system_libraries() -> None:
    """Install missing system libraries, or print the command and exit if sudo cannot prompt.

    `.ci/run` calls this function by name.
    """
    system = runpy.run_path(str(ROOT / "cfci_app" / "system.py"))
    command = system["build_install_command"](xvfb=not system["has_display"]())
    if not command:
        return
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    print(f"System libraries are missing. They are installed by:\n\n  {shlex.join(sudo + command)}\n")
    if sudo and not sys.stdin.isatty():
        sys.exit("Run that, then this command again.")
    if command[0] == "apt-get":
        run_or_exit(*sudo, "apt-get", "update", "-qq")
    run_or_exit(*sudo, *command)


def install_project() -> None:
    """Create .venv and install the project, unless pyproject.toml and the project's path are unchanged.

    `.ci/run` calls this function by name.
    """
    stamp_path = VENV_DIRECTORY / "installed"
    expected_digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if stamp_path.exists() and stamp_path.read_text() == expected_digest:
        return
    print("Installing into .venv. The first time takes a few minutes.", flush=True)
    if not shutil.which("pip", path=SCRIPTS_DIRECTORY):
        venv.create(VENV_DIRECTORY, with_pip=True, symlinks=os.name != "nt")
    check_python_version(SCRIPTS_DIRECTORY / "python", f"Delete {VENV_DIRECTORY} and run this command again.")
    pip = (SCRIPTS_DIRECTORY / "python", "-m", "pip", "install", "--quiet")
    if subprocess.call([SCRIPTS_DIRECTORY / "python", "-c", "import torch"], stderr=subprocess.DEVNULL):
        nvidia = runpy.run_path(str(ROOT / "cfci_core" / "nvidia.py"))
        # Install torch only if it is absent, so that a build that the user installed is not replaced.
        run_or_exit(*pip, TORCH_REQUIREMENT, *nvidia["build_pip_options"](nvidia["detect_first_gpu"]()))
    run_or_exit(*pip, "--editable", ".[dev]")
    stamp_path.write_text(expected_digest)


def main() -> None:
    """Install whatever is missing, then run the command that the first argument names."""
    check_python_version(sys.executable, "Run this command with a later Python.")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    install_system_libraries()
    install_project()
    for tool, *arguments in COMMANDS[sys.argv[1]]:
        run_or_exit(SCRIPTS_DIRECTORY / tool, *arguments, *sys.argv[2:])


if __name__ == "__main__":
    main()
