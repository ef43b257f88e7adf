"""`cfci models` and `doctor`: the installed models and diagnostics."""

__lazy_modules__ = ["cfci_core.models.device", "cfci_core.models.weights", "torch"]

import platform
import subprocess
from typing import Annotated

import torch
from typer import Argument, Exit

from cfci_core import __version__, nvidia
from cfci_core.cli import console, formatting, viewer
from cfci_core.errors import CfciError
from cfci_core.models import registry
from cfci_core.models.card import read_card
from cfci_core.models.device import (
    choose_device,
    describe_hardware,
    get_cpu_fallback_reason,
    select_precision,
)
from cfci_core.models.weights import load_auxiliary_model, load_model


def models(
    names: Annotated[list[str] | None, Argument(help="Names or files. Default: all bundled.")] = None,
) -> None:
    """List models with their cards."""
    for path in registry.locate_models(names or registry.list_bundled_models()):
        card = load_model(path).card if registry.is_authors_checkpoint(path) else read_card(path)
        console.out.print(formatting.format_model_card(card) + "\n")


def _capture_output(*command: str) -> str:
    """Run `command` and return its stripped stdout, or "" if it fails or exceeds a 60-second timeout."""
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return process.stdout.strip() if process.returncode == 0 else ""


def doctor() -> None:
    """Report the device, OpenGL and the models, and what to do about any problem."""
    device = choose_device()
    print_line = console.out.print
    print_line(f"CFCI Viewer {__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    print_line(
        f"Device: {describe_hardware(device)}, in {str(select_precision(device)).removeprefix('torch.')}"
    )
    if fallback_reason := get_cpu_fallback_reason():
        print_line(fallback_reason)
    if device.type == "cpu" and (gpu := nvidia.detect_first_gpu()):
        print_line(nvidia.format_gpu_advice(gpu, torch.version.cuda))
    opengl_status = (
        _capture_output(*viewer.build_launch_command(), "--graphics")
        or "the viewer could not start; run cfci-viewer to see why"
    )
    print_line(f"OpenGL: {opengl_status}")
    is_healthy = registry.DEFAULT_MODEL_NAME in registry.list_bundled_models()
    for name, path in (registry.list_bundled_models() | registry.list_auxiliary_models()).items():
        try:
            load_auxiliary_model(path) if name in registry.list_auxiliary_models() else load_model(
                path
            ).build_network()
            print_line(f"Model {name}: intact")
        except CfciError as error:
            is_healthy = False
            print_line(f"Model {name}: {error}")
    if not is_healthy:
        print_line("A bundled model is missing or damaged. Install CFCI Viewer again.")
        raise Exit(1)
