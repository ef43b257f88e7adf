"""The entry point of `cfci` and its command registry."""

import atexit
import os
import sys

import typer

from cfci_core.cli import console, inventory, job, scoring, segmentation, studies, training
from cfci_core.errors import CfciError
from cfci_core.memory import enable_heap_reuse

app = typer.Typer(
    help="Brain-tumour segmentation with CFCI-Net. For research, not diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(segmentation.segment, segmentation.measure, segmentation.cases),
    *(studies.follow_up, studies.frequency_map),
    *(scoring.evaluate, scoring.compare),
    *(training.train, training.ablate, training.calibrate, job.job),
    *(training.train_helper, segmentation.template),
    *(inventory.models, inventory.doctor),
):
    app.command()(command)


def _run_app() -> None:
    """Run the Typer application, and report a `CfciError` on stderr with exit code 1."""
    try:
        app()
    except CfciError as error:
        console.err.print(f"Error: {console.format_error(error)}")
        sys.exit(1)


def _run_app_with_fast_exit() -> None:
    """Run a command without the interpreter's finalisation, which adds a fifth to a segmentation."""
    exit_codes: list[int] = []

    @atexit.register  # registered before the libraries' handlers, so it runs after them
    def exit_immediately() -> None:
        """Exit without interpreter finalisation, which destroys torch's objects one by one."""
        if exit_codes:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_codes[0])

    enable_heap_reuse()
    try:
        _run_app()
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            exit_codes.append(system_exit.code)
        raise


def main() -> None:
    """Run `cfci` with the arguments in `sys.argv`."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if sys.argv[1:2] in (["segment"], ["follow-up"]):
        _run_app_with_fast_exit()
    else:
        _run_app()
