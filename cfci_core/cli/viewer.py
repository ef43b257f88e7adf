"""Invocation of the viewer as a subprocess, because `cfci_core` does not import Qt."""

__lazy_modules__ = ["cfci_core.cases.case_files"]

import pickle
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from cfci_core.cases.case_files import CaseFiles


def build_launch_command() -> list[str]:
    """Return the command line that starts the viewer, from a frozen bundle or from source."""
    if getattr(sys, "frozen", False):
        return [str(Path(sys.executable).with_stem("cfci-viewer"))]
    return [sys.executable, "-m", "cfci_app"]


def write_reports(sources: Sequence[CaseFiles], results_directory: Path) -> bool:
    """Run the viewer to write one PDF report per case.

    Args:
        sources: The cases. They are piped to the viewer, so that it uses exactly the same scans.
        results_directory: The directory that contains their results.

    Returns:
        Whether all reports were written.
    """
    arguments = ["--results", str(results_directory), "--reports-of-piped-cases"]
    return (
        not sources
        or not subprocess.run(
            [*build_launch_command(), *arguments], input=pickle.dumps(list(sources)), check=False
        ).returncode
    )
