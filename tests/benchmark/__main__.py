"""Run each benchmark group in a separate process, and print one table of timings. Linux only."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cfci_core.cli import console

SEGRESNET_BASELINE, FLOAT32_BASELINE = (
    "Baseline: SegResNet, one pass",
    "Baseline: paper preset, one window, plain float32",
)
# Row name -> (baseline row name, target speedup over that baseline).
SPEEDUP_TARGETS = {
    "Click on Segment to overlay and statistics": (SEGRESNET_BASELINE, 12),
    "Click on Segment to overlay, raw scans": (SEGRESNET_BASELINE, 6),
    "cfci segment, one case, whole process": (SEGRESNET_BASELINE, 5),
    "cfci segment, raw scans, whole process": (SEGRESNET_BASELINE, 3),
    "cfci segment, each further case in a batch": (SEGRESNET_BASELINE, 15),
    "Python API, one case": (SEGRESNET_BASELINE, 2),
    "Python API, one case, float32": (SEGRESNET_BASELINE, 2),
    "Python API, raw scans": (SEGRESNET_BASELINE, 2),
    "paper preset, one window": (FLOAT32_BASELINE, 2),
}
MAX_SECONDS = {
    "paper preset, one case": 35,
    "Launch to a usable window": 1,
    "Open a case to first slices": 0.5,
    **{f"Frame, {interaction}": 0.008 for interaction in ("scrolling", "crosshair", "contrast", "brush")},
    "Frame, five models": 0.016,
    "Five models on screen": 10,
    "Labels to 3D surfaces": 0.5,
    "Frame, rotating in 3D": 0.05,
    "Longest stall of the window": 0.1,
    "PDF report": 3,
    "Propagating five slices": 1.5,
    "cfci follow-up, two visits, whole process": 8,
    "GPU: checks, network, clean-up and location": 0.1,
    "GPU: network and clean-up": 0.1,
    "GPU: network and clean-up, paper preset": 0.5,
    "GPU: a case in a batch": 0.2,
}
# Group name -> the module that defines its `measure_<group>` function.
GROUP_MODULES = {
    **dict.fromkeys(("segresnet", "paper_plain", "paper", "api", "command", "training", "large"), "core"),
    **dict.fromkeys(("propagation", "locating", "follow_up", "dicom"), "studies"),
    "window": "window",
    "gpu": "gpu",
}


def run_timed(command):
    """Run `command`, and return its standard output, wall time in seconds and peak resident memory in GB."""
    start_time = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return output, time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9


def link_case_copies(case_directory, output_directory, copy_count):
    """Fill `output_directory` with `copy_count` symlinked copies of a case, and return it."""
    for index in range(copy_count):
        (output_directory / str(index)).mkdir(parents=True)
        for file in case_directory.iterdir():
            (output_directory / str(index) / file.name).symlink_to(file)
    return output_directory


def run_group(group, case_directory, raw_directory):
    """Run `group` in a subprocess, and return `(seconds, peak memory in GB)` by row name."""
    xvfb_prefix = ["xvfb-run", "-a", "-s", "-screen 0 1920x1200x24"] if group == "window" else []
    with tempfile.TemporaryDirectory() as scratch_directory:
        if raw_directory:
            Path(scratch_directory, "raw").symlink_to(raw_directory.resolve())
        output, _, peak_memory_gb = run_timed(
            [
                *xvfb_prefix,
                sys.executable,
                "-m",
                f"tests.benchmark.{GROUP_MODULES[group]}",
                group,
                case_directory,
                scratch_directory,
            ]
        )
    timings = json.loads(output.splitlines()[-1])
    return {
        name: (seconds, timings.get("memory", peak_memory_gb))
        for name, seconds in timings.items()
        if name != "memory"
    }


def format_target(target, is_met):
    return f"{target} {'met' if is_met else 'MISSED'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path, help="a 240×240×155 case")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=GROUP_MODULES,
        default=[group for group in GROUP_MODULES if group != "gpu"],
    )
    parser.add_argument(
        "--raw",
        type=Path,
        help="a clinical case; by default `case` with a synthetic head and misaligned scans",
    )
    arguments = parser.parse_args()
    measurements = {}
    for group in arguments.only:
        measurements |= run_group(group, arguments.case.resolve(), arguments.raw)
    rows = []
    for name, (seconds, peak_memory_gb) in measurements.items():
        (baseline, target_speedup), max_seconds, speedup_text = (
            SPEEDUP_TARGETS.get(name, (None, None)),
            MAX_SECONDS.get(name),
            "",
        )
        target_text = format_target(f"{max_seconds:g} s", seconds <= max_seconds) if max_seconds else ""
        if baseline in measurements:
            speedup = measurements[baseline][0] / seconds
            speedup_text, target_text = (
                f"{speedup:.1f}×",
                format_target(f"{target_speedup}×", speedup >= target_speedup),
            )
        rows.append((name, f"{seconds:.3g}", speedup_text, target_text, f"{peak_memory_gb:.2f}"))
    console.print_table(("Work", "Seconds", "Against baseline", "Target", "Group's peak GB"), rows)


if __name__ == "__main__":
    main()
