"""Run the tests and the benchmark on a CUDA GPU, and train replacements for the bundled models.

The runs share the GPU, because a single run does not saturate it. Each writes OUT/<name>.log, and the same
command resumes them. The files for resources/models are written to OUT/models.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGES = ("tests", "benchmark", "default", "ablations")
FOLD_COUNT = 3
MAX_CONCURRENT_ABLATIONS = 3


class GpuJob:
    """The stages of this script, each of which runs in a subprocess."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.output_directory = arguments, arguments.out.resolve()
        (
            self.train_directory,
            self.validation_directory,
            self.clinical_train_directory,
            self.clinical_validation_directory,
        ) = (arguments.cases.resolve() / name for name in ("train", "val", "clinical-train", "clinical-val"))
        self.models_directory, self.fold_directories = (
            self.output_directory / "models",
            [self.output_directory / f"fold{fold_index}" for fold_index in range(FOLD_COUNT)],
        )
        self.models_directory.mkdir(parents=True, exist_ok=True)
        self.common_options = [
            f"--same-patients={arguments.same_patients.resolve()}",
            f"--cache={self.output_directory / 'cache'}",
            *arguments.options,
        ]

    def run_module(self, log_name: str, *arguments: object, **environment: str) -> None:
        """Run `python -m` with `arguments`, append its output to OUT/<log_name>.log, and exit if it fails."""
        with (log_path := self.output_directory / f"{log_name}.log").open("a") as file:
            command = [sys.executable, "-m", *map(str, arguments)]
            exit_status = subprocess.call(
                command, stdout=file, stderr=file, cwd=ROOT, env=os.environ | environment
            )
        if exit_status:
            sys.exit(f"Failed: see {log_path}")
        print(f"Done: {log_path}", flush=True)

    def run_cfci(self, log_name: str, *arguments: object) -> None:
        """Run `cfci` with `arguments` on three threads, logging to OUT/<log_name>.log."""
        self.run_module(log_name, "cfci_core", *arguments, OMP_NUM_THREADS="3")

    def run_tests(self) -> None:
        """Run the tests of the core package, none of which opens a window."""
        self.run_module(
            "tests",
            "pytest",
            "-q",
            "-n",
            6,
            "tests/core",
            OMP_NUM_THREADS="2",
            QT_QPA_PLATFORM="offscreen",
            CFCI_TEST_CASES=str(self.train_directory.parent),
        )

    def run_benchmark(self) -> None:
        """Run the GPU benchmark on the first validation case."""
        self.run_module(
            "benchmark", "tests.benchmark", min(self.validation_directory.iterdir()), "--only", "gpu"
        )

    def run_training(self, output_directory: Path, minutes: float, *extra_options: object) -> None:
        """Train for `minutes` on both training sets, passing `extra_options` to `cfci train`."""
        self.run_cfci(
            output_directory.name,
            "train",
            self.train_directory,
            self.clinical_train_directory,
            "--recipe=gpu",
            f"--minutes={minutes}",
            "-o",
            output_directory,
            *extra_options,
            *self.common_options,
        )

    def train_default_model(self) -> None:
        """Train the default model, and score it on both validation sets."""
        self.run_training(
            self.output_directory / "default",
            self.arguments.minutes,
            "--val",
            self.validation_directory,
            "--val",
            self.clinical_validation_directory,
        )

    def train_fold(self, fold_index: int) -> None:
        """Train the cross-validation model that holds out the fold `fold_index`."""
        self.run_training(
            self.fold_directories[fold_index],
            self.arguments.fold_minutes,
            f"--folds={FOLD_COUNT}",
            f"--fold={fold_index}",
            "--set=score_missing_scans=false",
        )

    def calibrate_default_model(self) -> None:
        """Calibrate the default model with the fold models, and write it to OUT/models."""
        fold_options = [f"--using={directory}" for directory in self.fold_directories]
        self.run_cfci(
            "calibrate",
            "calibrate",
            self.output_directory / "default",
            self.train_directory,
            self.clinical_train_directory,
            *fold_options,
            "--overwrite",
            "-o",
            self.models_directory / "default.safetensors",
        )

    def run_ablations(self, worker_index: int) -> None:
        """Run one `cfci ablate` process. Concurrent processes divide the ablation runs between them."""
        table_options, output_directory = (
            ("--table=3", "--table=4", *self.arguments.ablate.split()),
            self.output_directory / "ablations",
        )
        self.run_cfci(
            f"ablations{worker_index}",
            "ablate",
            self.train_directory,
            "--val",
            self.validation_directory,
            "--recipe=gpu-ablation",
            *table_options,
            "-o",
            output_directory,
            *self.common_options,
        )

    def run(self, stages: list[str]) -> None:
        """Run the `stages`, a subset of `STAGES`, and copy the ablation models to OUT/models."""
        if "tests" in stages:
            self.run_tests()
        if "benchmark" in stages:
            self.run_benchmark()
        with ThreadPoolExecutor(2 + MAX_CONCURRENT_ABLATIONS) as pool:
            default_future = pool.submit(self.train_default_model) if "default" in stages else None
            list(pool.map(self.train_fold, range(FOLD_COUNT if default_future else 0)))
            ablation_results = pool.map(
                self.run_ablations, range(MAX_CONCURRENT_ABLATIONS if "ablations" in stages else 0)
            )
            if default_future:
                default_future.result()
                self.calibrate_default_model()
            list(ablation_results)
        for model_path in self.output_directory.glob("ablations/*/model.safetensors"):
            if "-seed" not in model_path.parent.name:
                shutil.copyfile(
                    model_path, self.models_directory / f"ablation-{model_path.parent.name}.safetensors"
                )


def main() -> None:
    """Parse the command line and run the selected stages."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Any other option, such as --compile or --set=KEY=VALUE, goes to every run.",
    )
    parser.add_argument("cases", type=Path, help="holds train, val, clinical-train and clinical-val")
    parser.add_argument("out", type=Path)
    parser.add_argument("--same-patients", type=Path, required=True, help="as for cfci train")
    parser.add_argument("--minutes", type=float, default=18, help="for the default model")
    parser.add_argument("--fold-minutes", type=float, default=7, help="for its folds, which calibrate it")
    parser.add_argument("--ablate", default="--seeds=3", help="further options for cfci ablate")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    arguments, extra_options = parser.parse_known_args()
    arguments.options = extra_options
    GpuJob(arguments).run(arguments.only)


if __name__ == "__main__":
    main()
