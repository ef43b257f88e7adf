"""The `cfci-viewer` entry point. Qt is imported only after its system libraries have been checked."""

__lazy_modules__ = ["cfci_app"]

import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from cfci_app import launch, system
from cfci_core.memory import freeze_imported_objects


def _parse_arguments() -> Namespace:
    """Parse and validate the command line."""
    parser = ArgumentParser("cfci-viewer", description="Segment and read brain tumours. For research only.")
    add_argument = parser.add_argument
    add_argument("case", nargs="?", type=Path, metavar="CASE", help="a case, or a folder of cases")
    add_argument("--demo", action="store_true", help="open a synthetic case")
    add_argument("--segment", action="store_true", help="segment it at once")
    add_argument("--model", action="append", help="a name or file; give several to compare them")
    add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    add_argument("--results", type=Path, metavar="DIR", help="the output folder of cfci segment")
    add_argument("--screenshot", type=Path, metavar="FILE.png", help="save a picture of the window, and exit")
    add_argument("--report", type=Path, metavar="FILE.pdf", help="save the report, and exit")
    add_argument("--overwrite", action="store_true", help="let those two replace files")
    add_argument("--graphics", action="store_true", help="say whether 3D can work here, and exit")
    add_argument("--reports-of-piped-cases", action="store_true", help=SUPPRESS)
    arguments = parser.parse_args()
    if (arguments.segment or arguments.report) and not (arguments.case or arguments.demo):
        parser.error("--segment and --report require a CASE or --demo")
    for path, suffix in ((arguments.screenshot, ".png"), (arguments.report, ".pdf")):
        if path and path.suffix.lower() != suffix:
            parser.error(f"{path} must end in {suffix}")
        if path and path.exists() and not arguments.overwrite:
            parser.error(f"{path} exists; use --overwrite to replace it")
    return arguments


def _ensure_display(*, scripted: bool) -> None:
    """Ensure that Qt can start, or exit with instructions.

    A scripted run needs no display: the program is run again under Xvfb or, if Xvfb is unavailable, uses
    Qt's offscreen platform without the 3D view.
    """
    headless = not system.has_display()
    if headless and not scripted:
        sys.exit("There is no display. Use `cfci segment`, or add --screenshot or --report.")
    if (
        headless
        and not system.build_install_command(xvfb=True)
        and (xvfb_run_path := shutil.which("xvfb-run"))
    ):
        program = [sys.executable] if getattr(sys, "frozen", False) else [sys.executable, "-m", "cfci_app"]
        sys.exit(
            subprocess.call([xvfb_run_path, "-a", "-s", "-screen 0 1920x1200x24", *program, *sys.argv[1:]])
        )
    if headless:
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
    if command := system.build_install_command():
        sys.exit(f"System libraries are missing. Install them with:\n\n  sudo {shlex.join(command)}\n")


def main() -> None:
    """Run `cfci-viewer`, and exit with its status."""
    multiprocessing.freeze_support()
    arguments = _parse_arguments()
    scripted = bool(arguments.screenshot or arguments.report or arguments.reports_of_piped_cases)
    _ensure_display(scripted=scripted or arguments.graphics)
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    with freeze_imported_objects():
        run_application = launch.run_application  # imports Qt
    sys.exit(run_application(arguments, scripted=scripted))
