"""Benchmark groups that run on the CPU without the window."""

__lazy_modules__ = ["monai.networks.nets"]

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from monai.networks.nets import SegResNet

from cfci_core.api import Options, Result, Segmenter, find_cases, open_case, write_result
from cfci_core.cases.protocol import AUTHORS_PROTOCOL
from cfci_core.discovery.layout import search_cases
from cfci_core.export.record import build_record
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.memory import enable_heap_reuse
from cfci_core.models.card import ModelCard
from cfci_core.models.device import autocast, select_memory_format
from cfci_core.models.weights import Model
from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.config import PRESETS
from cfci_core.train.data import TrainingData
from cfci_core.train.loop import Trainer
from cfci_core.train.recipe import load_recipe
from cfci_core.train.runtime import configure_runtime
from cfci_core.train.task import TumourTask
from tests.benchmark.__main__ import FLOAT32_BASELINE, SEGRESNET_BASELINE, link_case_copies, run_timed
from tests.builders import get_scan_volumes, save_case, simulate_raw_scans

_ADDITIONAL_CASE_COUNT = 29


def measure_seconds(function, run_count=1):
    """Return the median wall time in seconds of `run_count` calls to `function`."""
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


@torch.inference_mode()
def measure_segresnet(case_directory, scratch_directory):
    network = SegResNet(init_filters=16, in_channels=4, out_channels=3, blocks_down=(1, 2, 2, 4)).eval()
    image = torch.randn(1, 4, 240, 240, 160)
    return {SEGRESNET_BASELINE: measure_seconds(lambda: network(image))}


@torch.inference_mode()
def measure_paper_plain(case_directory, scratch_directory):
    network, image = CFCINet(PRESETS["paper"]).eval(), torch.randn(1, 4, 128, 128, 128)
    return {FLOAT32_BASELINE: measure_seconds(lambda: network(image))}


def ensure_raw_case(case_directory, scratch_directory):
    """Return the directory of the `--raw` case. If none was given, synthesise one from `case_directory`."""
    raw_directory = scratch_directory / "raw"
    return (
        raw_directory
        if raw_directory.exists()
        else save_case(raw_directory, simulate_raw_scans(open_case(case_directory)))
    )


def build_paper_model():
    """Return the paper preset with random weights, which take as long to run as trained weights."""
    network = CFCINet(PRESETS["paper"])
    torch.nn.init.constant_(network.head.bias, -9)
    card = ModelCard(name="paper", network=network.config, protocol=AUTHORS_PROTOCOL, parameters=0)
    return Model(card, network.state_dict())


def measure_paper(case_directory, scratch_directory):
    enable_heap_reuse()
    segmenter, case = Segmenter(build_paper_model(), device="cpu"), open_case(case_directory)
    case_seconds = measure_seconds(lambda: segmenter.segment(case))
    image = torch.randn(1, 4, 128, 128, 128)
    segmenter.predictor.network.to(memory_format=select_memory_format(segmenter.device))
    with torch.inference_mode(), autocast(segmenter.device, segmenter.predictor.precision):
        return {
            "paper preset, one window": measure_seconds(lambda: segmenter.predictor.network(image)),
            "paper preset, one case": case_seconds,
        }


def measure_api(case_directory, scratch_directory):
    segmenter = Segmenter(device="cpu")

    def segment_and_write(input_directory=case_directory):
        write_result(
            segmenter.segment(open_case(input_directory), Options(allow_missing=True)),
            scratch_directory / "out",
        )

    timings = {"Python API, one case": measure_seconds(segment_and_write, 3)}
    if segmenter.predictor.precision != torch.float32:
        segmenter.predictor.precision = torch.float32
        timings["Python API, one case, float32"] = measure_seconds(segment_and_write, 3)
        segmenter = Segmenter(device="cpu")
    raw_directory = ensure_raw_case(case_directory, scratch_directory)
    return timings | {"Python API, raw scans": measure_seconds(lambda: segment_and_write(raw_directory), 3)}


def measure_command(case_directory, scratch_directory):
    def time_segment_command(input_directory, run_count):
        command = [
            sys.executable,
            "-m",
            "cfci_core",
            "segment",
            input_directory,
            "--device",
            "cpu",
            "--allow-missing",
            "-o",
        ]
        return measure_seconds(
            lambda: run_timed([*command, tempfile.mkdtemp(dir=scratch_directory)]), run_count
        )

    single_case_seconds, batch_seconds = (
        time_segment_command(case_directory, 3),
        time_segment_command(
            link_case_copies(case_directory, scratch_directory / "cases", _ADDITIONAL_CASE_COUNT + 1), 1
        ),
    )
    return {
        "cfci segment, one case, whole process": single_case_seconds,
        "cfci segment, raw scans, whole process": time_segment_command(
            ensure_raw_case(case_directory, scratch_directory), 3
        ),
        "cfci segment, each further case in a batch": (batch_seconds - single_case_seconds)
        / _ADDITIONAL_CASE_COUNT,
    }


def measure_training(case_directory, scratch_directory):
    recipe = load_recipe("default", ["budget.steps = 33"])
    cases = (
        TrainingData(search_cases([case_directory]).cases, fold_count=1, cache_directory=scratch_directory)
        .split(recipe.protocol)
        .training
    )
    with configure_runtime("cpu", None) as runtime_config:
        trainer = Trainer(TumourTask(recipe, cases), runtime_config)
        trainer.run(scratch_directory / "state.pt", lambda step: None, lambda: None)
    last_warmup_step, *steps = trainer.log[2:]
    return {
        "Training, one step": (steps[-1].seconds - last_warmup_step.seconds) / len(steps),
        "  of which waiting for data": np.mean([step.waited for step in steps]),
    }


def measure_large(case_directory, scratch_directory):
    case, segmenter = open_case(case_directory), Segmenter(device="cpu")
    shape = (512, 512, 340)
    fine_grid = Grid(shape, case.grid.affine @ np.diag([*np.divide(case.grid.shape, shape), 1]))
    for name, volume in get_scan_volumes(case).items():
        save_case(
            scratch_directory / "big", {name: Volume(resample(volume, fine_grid, nearest=True), fine_grid)}
        )
    link_case_copies(case_directory, scratch_directory / "many", 1000)
    fragmented_labels = np.zeros(case.grid.shape, np.uint8)
    fragmented_labels[60:180:6, 60:180:6, 30:130:8] = 3
    return {
        "One case of 512×512×340": measure_seconds(
            lambda: write_result(segmenter.segment(open_case(scratch_directory / "big")), scratch_directory)
        ),
        "Listing 1,000 case folders": measure_seconds(lambda: find_cases(scratch_directory / "many")),
        "Measuring 5,200 specks": measure_seconds(
            lambda: build_record(Result.from_labels(case, fragmented_labels, "specks"))
        ),
    }


if __name__ == "__main__":
    print(json.dumps(globals()[f"measure_{sys.argv[1]}"](*map(Path, sys.argv[2:]))))
