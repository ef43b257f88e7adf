"""`cfci job`: training, evaluation and timing within a time limit, such as on a rented GPU."""

__lazy_modules__ = [
    "cfci_core.inference.segmenter",
    "cfci_core.train.data",
    "cfci_core.train.runtime",
    "cfci_core.workflows.timed_job",
    "cfci_core.workflows.training",
]

import time
from functools import partial
from typing import Annotated

from typer import Option

from cfci_core.cli import console, options, scoring, training
from cfci_core.inference.segmenter import Segmenter
from cfci_core.train.data import TrainingData
from cfci_core.train.runtime import configure_runtime
from cfci_core.workflows.timed_job import TimedJob
from cfci_core.workflows.training import train


def job(
    cases: options.Cases,
    out: options.Out,
    minutes: Annotated[float, Option(min=0, help="For everything, reading the cases included.")],
    recipe: options.Recipe = "compact",
    settings: options.Set = None,
    validation: options.Validation = None,
    fold: options.Fold = 0,
    folds: options.Folds = 5,
    labels: options.ReferenceLabels = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    cache: options.Cache = None,
) -> None:
    """Train, evaluate and time a model within a number of minutes. Resumes."""
    start_time = time.monotonic()
    resolved_recipe = training.load_recipe_with_overrides(recipe, settings, None)
    split = training.build_split(
        TrainingData(
            training.discover_resolved_cases(cases),
            training.discover_resolved_cases(validation),
            fold,
            folds,
            labels,
            cache,
        ),
        resolved_recipe,
    )
    timed_job = TimedJob(resolved_recipe, split, out, minutes, start_time)
    with configure_runtime(device, workers) as runtime_config:
        budgeted_recipe = timed_job.build_budgeted_recipe(device)
        with training.show_training_progress("Training") as callbacks:
            model_path = train(budgeted_recipe, split, out, runtime_config, callbacks=callbacks)
    segmenter = Segmenter(model_path, device=device)
    scoring.report_scores(
        *scoring.map_cases(timed_job.validation_sources, partial(timed_job.score_case, segmenter)), out
    )
    summary = timed_job.write_summary(segmenter)
    console.out.print("\n".join([str(model_path), *(f"{key}: {value}" for key, value in summary.items())]))
