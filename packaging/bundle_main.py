"""Entry point of both programs of the stand-alone bundle. The executable's name selects the program."""

__lazy_modules__ = ["cfci_app.main", "cfci_core.cli.main"]

import multiprocessing
import sys
from pathlib import Path

from cfci_app.main import main as run_viewer
from cfci_core.cli.main import main as run_cli

if __name__ == "__main__":
    multiprocessing.freeze_support()
    (run_cli if Path(sys.executable).stem == "cfci" else run_viewer)()
