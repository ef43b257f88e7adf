"""Selection of the compute device, precision and memory format."""

import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch

from cfci_core.errors import CfciError

CPU = torch.device("cpu")
_OUT_OF_MEMORY_PATTERN = re.compile(
    "out of memory|allocate|_ALLOC_FAILED|unable to find an engine|Invalid buffer size", re.I
)


def _list_gpus() -> list[str]:
    """Return the GPUs that the driver lists, working or not.

    Under torchrun or srun, the GPU of this process's local rank comes first.
    """
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    gpus = [f"{device_type}:{index}" for device_type, count in counts.items() for index in range(count)]
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0) % max(len(gpus), 1)
    return gpus[local_rank:] + gpus[:local_rank]


@cache
def _probe_device(name: str) -> str:
    """Run a test convolution on the GPU `name`, and return the reason for its failure, or "".

    Typical causes are an old driver, and a torch build without kernels for that GPU.
    """
    device = torch.device(name)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            if device.type == "cuda" and not torch.cuda.is_available():
                raise RuntimeError(caught_warnings[-1].message if caught_warnings else "CUDA could not start")
            ones = torch.ones(2, 2, 4, 4, 4, device=device)
            with autocast(device, select_precision(device)):
                is_correct = (torch.conv3d(ones, ones).float() == ones[0].numel()).all().item()
        except (RuntimeError, AssertionError) as error:
            return str(error).strip().partition("\n")[0].rstrip(".")
    return "" if is_correct else "a convolution gave a wrong result"


def choose_device(name: str = "auto") -> torch.device:
    """Return the torch device for `name`, after checking that it works.

    Args:
        name: "cpu", a GPU such as "cuda", "cuda:1" or "mps", or "auto" for the first working CUDA or MPS
            device, else the CPU.

    Raises:
        CfciError: If the named device does not exist or fails a test convolution.
    """
    gpus = [] if name == "cpu" else _list_gpus()
    if name in ("auto", "cpu"):
        return torch.device(next((gpu for gpu in gpus if not _probe_device(gpu)), "cpu"))
    chosen = next((gpu for gpu in gpus if name in (gpu, gpu.partition(":")[0])), None)
    if chosen is None:
        raise CfciError(f"There is no device {name!r} here. Choose from: {', '.join(['auto', *gpus, 'cpu'])}")
    if failure_reason := _probe_device(chosen):
        raise CfciError(f"The device {name} cannot be used: {failure_reason}.")
    return torch.device(chosen)


def get_cpu_fallback_reason() -> str:
    """Return why "auto" selects the CPU although a GPU is present, or "" if that is not the case."""
    gpus = _list_gpus()
    return (
        f"The CPU is used, because the GPU failed: {_probe_device(gpus[0])}."
        if gpus and all(map(_probe_device, gpus))
        else ""
    )


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether `error` reports that a device ran out of memory.

    Only torch's allocator has an exception type for this. cuBLAS, cuDNN, MPS and the CPU are recognised by
    their messages.
    """
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


@contextmanager
def set_cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """Set `torch.backends.cudnn.benchmark` to `enabled` within the block.

    cuDNN's search for the fastest kernel is worthwhile only when input shapes repeat.
    """
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def describe_hardware(device: torch.device) -> str:
    """Return the GPU name of `device`, or the CPU's architecture, instruction set and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    cpu_description = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    return f"{cpu_description}, threads: {torch.get_num_threads()}"


def select_precision(device: torch.device) -> torch.dtype:
    """Return the narrowest floating-point type that `device` computes natively."""
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_native_bfloat16 else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> AbstractContextManager:
    """Return a `torch.autocast` context for `precision` on `device`, which is disabled for float32."""
    is_reduced = precision != torch.float32
    return torch.autocast(device.type, precision if is_reduced else None, enabled=is_reduced)


def select_memory_format(device: torch.device) -> torch.memory_format:
    """Return the memory format for 5D tensors on `device`: channels-last, except on MPS."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last_3d
