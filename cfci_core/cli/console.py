"""Terminal output: tables, progress and errors. User-supplied text is never parsed as Rich markup."""

__lazy_modules__ = ["cfci_core.cases.case_files", "cfci_core.discovery.layout"]

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery.layout import search_cases
from cfci_core.errors import AnyRemedy, CfciError, Remedy, SwapRemedy
from cfci_core.export.superseded import format_backup_note
from cfci_core.labels import Convention

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_LOG_INTERVAL_SECONDS = 30
_REMEDY_MESSAGES = {
    Remedy.ALLOW_MISSING: "Use --allow-missing to segment with the scans that there are.",
    Remedy.CHOOSE_SCANS: "Name a file with --t1, --t1ce, --t2 or --flair, or a series in cases.csv.",
    Remedy.PROVIDE_BRAIN_MASK: "Give a mask with --brain-mask.",
    Remedy.SPECIFY_CONVENTION: f"Give its convention with --labels ({', '.join(Convention)}).",
    Remedy.SPECIFY_PREDICTION_CONVENTION: "Give its convention with --prediction-labels.",
    Remedy.INSIST: "If the scans are right as they are, use --insist.",
    Remedy.OMIT_SCAN: "Or use --allow-missing to segment without it.",
    Remedy.OVERWRITE: "Use --overwrite to replace it.",
    Remedy.SPECIFY_ORDER: "Name their directories in order, earliest first, or set time_point in cases.csv.",
    Remedy.KEEP_ORDER: "Name them earliest first. If the given order is the right one, use --keep-order.",
}


def _format_remedy(remedy: AnyRemedy) -> str:
    if isinstance(remedy, SwapRemedy):
        return f"Swap them: {'; '.join(f'--{a.lower()} with --{b.lower()}' for a, b in remedy.pairs)}."
    return _REMEDY_MESSAGES[remedy]


def format_error(error: CfciError) -> str:
    """Return the message of `error`, followed by its remedies as command-line flags."""
    return " ".join([str(error), *map(_format_remedy, error.remedies)])


def discover_cases(paths: Iterable[Path]) -> list[CaseFiles]:
    """Return the cases under `paths`, and print the skipped paths to stderr."""
    search_result = search_cases(paths)
    for message in search_result.skip_messages:
        err.print(message)
    return search_result.cases


def print_superseded_note(superseded_directory: Path | None, prefix: str) -> None:
    """Print to stderr, after `prefix`, that files were moved to `superseded_directory`, unless it is None."""
    if superseded_directory:
        err.print(f"{prefix}: {format_backup_note(superseded_directory)}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], caption: str = "") -> None:
    """Print `rows` under `header` to stdout, followed by `caption` if it is not empty."""
    rich_table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, title in enumerate(header):
        rich_table.add_column(Text(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        rich_table.add_row(*map(Text, row))
    Console(width=None if out.is_terminal else 200).print(rich_table)
    if caption:
        out.print(caption)


@contextmanager
def show_progress(title: str) -> Iterator[Callable[..., None]]:
    """Show a progress bar named `title` on stderr, or a line every 30 seconds if that is not a terminal.

    Yields:
        A callback `report(completed, total, status="")`.
    """
    columns = (TextColumn(title, markup=False), BarColumn(), TaskProgressColumn())
    status_column = TextColumn("{task.description}", markup=False)
    initial_sample: tuple[float, float] | None = None
    last_log_time, last_fraction = time.monotonic(), 0.0
    with Progress(*columns, status_column, console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task("", total=None)

        def report(completed: float, total: float, status: str = "") -> None:
            nonlocal initial_sample, last_log_time, last_fraction
            now, fraction = time.monotonic(), completed / total
            if initial_sample is None or fraction < last_fraction:
                initial_sample = now, fraction
            last_fraction = fraction
            if fraction > initial_sample[1]:
                remaining_seconds = (
                    (now - initial_sample[0]) * (1 - fraction) / (fraction - initial_sample[1])
                )
                status += f"  {timedelta(seconds=round(remaining_seconds))} left"
            bar.update(task, completed=completed, total=total, description=status)
            if bar.disable and now - last_log_time > _LOG_INTERVAL_SECONDS:
                err.print(f"{title} {fraction:.0%} {status}")
                last_log_time = now

        yield report
