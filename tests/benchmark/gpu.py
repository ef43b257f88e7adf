"""Benchmark group that needs a CUDA GPU."""

import json
import sys
import time
from pathlib import Path

import torch

from cfci_core.api import Options, Segmenter, find_cases, open_case
from cfci_core.cases.case import Case
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.memory import enable_heap_reuse
from cfci_core.preprocess.prepare import prepare
from cfci_core.workflows.batch import BatchRunner
from tests.benchmark.__main__ import link_case_copies
from tests.benchmark.core import build_paper_model, measure_seconds

_BATCH_CASE_COUNT = 48


def measure_gpu(case_directory, scratch_directory):
    enable_heap_reuse()
    default_segmenter, paper_segmenter = (
        Segmenter(device="cuda"),
        Segmenter(build_paper_model(), device="cuda"),
    )
    case, options = open_case(case_directory), Options()
    timings = {
        "GPU: warming up": measure_seconds(default_segmenter.predictor.warm_up),
        "GPU: the first case": measure_seconds(lambda: default_segmenter.segment(case)),
    }
    prepared = prepare(case, device=default_segmenter.device)
    paper_segmenter.predict(prepared, options)
    timings |= {
        "GPU: checks, network, clean-up and location": measure_seconds(
            lambda: default_segmenter.segment(Case(case.files, case.scans)), 5
        ),
        "GPU: network and clean-up": measure_seconds(lambda: default_segmenter.predict(prepared, options), 9),
        "GPU: network and clean-up, paper preset": measure_seconds(
            lambda: paper_segmenter.predict(prepared, options), 3
        ),
    }
    sources, start_time = (
        find_cases(link_case_copies(case_directory, scratch_directory / "cases", _BATCH_CASE_COUNT)),
        time.perf_counter(),
    )
    outcomes = list(
        BatchRunner(default_segmenter, ResultsDirectory(scratch_directory / "out"), options).run(sources)
    )
    timings["GPU: a case in a batch"] = (time.perf_counter() - start_time) / _BATCH_CASE_COUNT
    assert not any(outcome.errors for outcome in outcomes), outcomes[0].errors
    return timings | {"memory": torch.cuda.max_memory_allocated() / 1e9}


if __name__ == "__main__":
    print(json.dumps(measure_gpu(*map(Path, sys.argv[2:]))))
