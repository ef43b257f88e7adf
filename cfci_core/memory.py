"""Allocator and garbage collector tuning for this process, and its peak memory use."""

import atexit
import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform == "win32":
    import psutil
else:
    import resource

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # mallopt parameters, from malloc.h
_TRIM_THRESHOLD_BYTES = 2**31 - 1


def enable_heap_reuse() -> None:
    """Configure glibc to retain and reuse large freed blocks.

    Mapping each activation anew costs a third of a forward pass on the CPU. The setting is process-wide, so
    only the project's executables call this, never library code. It does nothing without glibc.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Disable garbage collection during the block, then move all objects to the permanent generation.

    Objects that imports create live until exit, so the collector need not traverse them; each traversal would
    pause all threads for up to a third of a second. The effect is process-wide, so only the project's
    executables use this, never library code.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # otherwise Triton reports its frozen objects as leaks
        if was_enabled:
            gc.enable()


def get_peak_memory_gb() -> float:
    """Return this process's peak resident memory in GB (10⁹ bytes)."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9
