"""Selection of the torch build that supports this machine's NVIDIA GPU and driver.

The installer runs this file before any dependency is installed, so it imports only the standard library.
"""

import subprocess
import sys
from typing import NamedTuple

_INDEX_URL = "https://download.pytorch.org/whl"
# (build name, minimum driver version, minimum and maximum compute capability that it has kernels for)
_BUILDS = (("cu132", 580, 7.5, 99.0), ("cu126", 528 if sys.platform == "win32" else 525, 5.0, 9.0))


class GpuInfo(NamedTuple):
    """An NVIDIA GPU as nvidia-smi reports it."""

    name: str
    driver: int
    """Major version of the driver."""
    capability: float | None
    """CUDA compute capability, or None if the driver is too old to report it."""


def _query_nvidia_smi(field: str) -> str:
    """Return the value of `field` for the first GPU, or "" if nvidia-smi is missing or fails."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return (
            subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
            .stdout.split("\n")[0]
            .strip()
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def detect_first_gpu() -> GpuInfo | None:
    """Return the first NVIDIA GPU, or None if nvidia-smi reports none."""
    name, driver, capability = map(_query_nvidia_smi, ("name", "driver_version", "compute_cap"))
    if not (major_version := driver.partition(".")[0]).isdigit():
        return None
    return GpuInfo(name, int(major_version), float(capability) if capability[:1].isdigit() else None)


def select_torch_build(gpu: GpuInfo) -> str | None:
    """Return the newest torch build that supports `gpu`, such as "cu132", or None if none does."""
    compatible_builds = (
        name
        for name, min_driver, min_capability, max_capability in _BUILDS
        if gpu.driver >= min_driver and min_capability <= (gpu.capability or 0) <= max_capability
    )
    return next(compatible_builds, None)


def build_pip_options(gpu: GpuInfo | None) -> list[str]:
    """Return the pip arguments that select the torch build for `gpu`; none if PyPI's is to be used.

    PyPI's build is cu132 on Linux, and has no CUDA support on Windows.
    """
    build = gpu and select_torch_build(gpu)
    return (
        ["--index-url", f"{_INDEX_URL}/{build}"]
        if build and (build, sys.platform) != ("cu132", "linux")
        else []
    )


def format_gpu_advice(gpu: GpuInfo, installed_cuda_version: str | None) -> str:
    """Return instructions for the user about a GPU that torch does not use.

    Args:
        gpu: The detected GPU.
        installed_cuda_version: CUDA version of the installed torch build, or None for a CPU build.
    """
    build = select_torch_build(gpu)
    if build is None:
        min_drivers = [
            min_driver
            for _, min_driver, min_capability, max_capability in _BUILDS
            if min_capability <= (gpu.capability or min_capability) <= max_capability
        ]
        if not min_drivers:
            return f"Your {gpu.name} is too old for any build of torch."
        return (
            f"Your {gpu.name} has driver {gpu.driver}. Update it to {min(min_drivers)} or later, and run "
            f"this again."
        )
    if installed_cuda_version and build.startswith(f"cu{installed_cuda_version.partition('.')[0]}"):
        return (
            f"torch fits your {gpu.name} and its driver. Check CUDA_VISIBLE_DEVICES, and that the card "
            f"has free memory."
        )
    command = " ".join(
        [f'"{sys.executable}" -m pip install --force-reinstall torch', *build_pip_options(gpu)]
    )
    return f"Your {gpu.name}, with driver {gpu.driver}, needs the {build} build of torch. Run:\n  {command}"
