"""Distribution of a cohort over several processes started by torchrun or Slurm.

A process starts with its shard, and then takes any case that no other has claimed. No case is skipped, even
if a process dies or the processes were given different cases.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from filelock import FileLock, Timeout

from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.io.files import get_file_stamp


@dataclass(frozen=True)
class ProcessShard:
    """This process's position among the processes that work on one cohort."""

    rank: int
    process_count: int
    start_time: float = field(default_factory=time.time)
    """In seconds since the epoch. A record written later counts as another process's work."""

    @classmethod
    def from_environment(cls) -> "ProcessShard | None":
        """Return the shard set by torchrun's or Slurm's environment, or None for a single process."""
        for rank_variable, count_variable in (
            ("RANK", "WORLD_SIZE"),
            ("SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT"),
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ):
            if (process_count := int(os.environ.get(count_variable) or 1)) > 1:
                return cls(int(os.environ.get(rank_variable) or 0) % process_count, process_count)
        return None

    def rotate_items[T](self, items: Sequence[T]) -> list[T]:
        """Return all `items`, rotated so that this process's shard comes first."""
        start = self.rank * len(items) // self.process_count
        return [*items[start:], *items[:start]]

    @contextmanager
    def claim(self, results_directory: ResultsDirectory, case_name: str) -> Iterator[bool]:
        """Try to lock the case `case_name` in `results_directory` for the duration of the context.

        Yields:
            True if no other process holds the lock or has written the case's record since `start_time`.
        """
        with results_directory.acquire_lock():
            lock = FileLock(results_directory.path / ".claims" / case_name, blocking=False)
            (results_directory.path / ".claims").mkdir(exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            yield False
            return
        try:
            yield get_file_stamp(results_directory.get_record_path(case_name))[2] / 1e9 < self.start_time
        finally:
            lock.release()
