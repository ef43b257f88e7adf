"""The device, threads and processes of a training run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch

from cfci_core.memory import enable_heap_reuse
from cfci_core.models.device import choose_device, set_cudnn_benchmark

# Between two runs, the other processes wait while rank 0 scores the model.
PROCESS_GROUP_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class RuntimeConfig:
    """Hardware settings of a run. They may change when the run resumes."""

    device: torch.device
    worker_count: int = 0
    """The number of data-loader processes."""
    save_interval_seconds: float = 60
    is_compiled: bool = False
    """Use `torch.compile`, which starts slowly, and on a single GPU replay each step as a CUDA graph."""


@contextmanager
def configure_runtime(
    device_name: str, worker_count: int | None, save_interval_seconds: float = 60, *, compiled: bool = False
) -> Iterator[RuntimeConfig]:
    """Set up the device, threads and process group of a run, and release them on exit.

    Under torchrun, each process selects a separate GPU and joins the process group.

    Args:
        device_name: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.
        worker_count: The number of data-loader processes. None derives it from the free cores.
        save_interval_seconds: The minimum time between two saves of the training state.
        compiled: See `RuntimeConfig.is_compiled`.
    """
    enable_heap_reuse()
    device = choose_device(device_name)
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if device.type == "cuda":
        torch.cuda.set_device(device)
    thread_count = torch.get_num_threads()
    if worker_count is None:
        # process_cpu_count, which respects the CPU affinity, is new in Python 3.13.
        count_cores = getattr(os, "process_cpu_count", os.cpu_count)
        core_count = (count_cores() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # On Windows, each worker loads a separate copy of the CUDA libraries.
        busy_core_count, max_worker_count = (
            (thread_count, 2) if device.type == "cpu" else (1, 4 if sys.platform == "win32" else 16)
        )
        worker_count = min(max(core_count - busy_core_count, 0), max_worker_count)
        if not worker_count and thread_count > 1:  # one core is as useful for loading as for the network
            worker_count = 1
            torch.set_num_threads(thread_count - 1)
    if is_distributed:
        torch.distributed.init_process_group(
            "nccl" if device.type == "cuda" and torch.distributed.is_nccl_available() else "gloo",
            timeout=PROCESS_GROUP_TIMEOUT,
        )
    try:
        with set_cudnn_benchmark(True):
            yield RuntimeConfig(device, worker_count, save_interval_seconds, compiled)
    finally:
        torch.set_num_threads(thread_count)
        if is_distributed:
            torch.distributed.destroy_process_group()
