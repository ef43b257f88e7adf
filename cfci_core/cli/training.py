"""`cfci train`, `ablate` and `calibrate`."""

__lazy_modules__ = [
    "cfci_core.cases.case_files",
    "cfci_core.cases.options",
    "cfci_core.export.results_directory",
    "cfci_core.io",
    "cfci_core.measure.calibrate",
    "cfci_core.memory",
    "cfci_core.models.card",
    "cfci_core.models.device",
    "cfci_core.models.registry",
    "cfci_core.models.weights",
    "cfci_core.train.data",
    "cfci_core.train.recipe",
    "cfci_core.train.runtime",
    "cfci_core.workflows",
    "cfci_core.workflows.calibration",
    "cfci_core.workflows.series_selection",
    "cfci_core.workflows.training",
]

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cli import console, formatting, options
from cfci_core.errors import CfciError, Remedy
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.io import tables
from cfci_core.measure.calibrate import MIN_CASE_COUNT
from cfci_core.memory import enable_heap_reuse
from cfci_core.models.card import read_card
from cfci_core.models.device import describe_hardware
from cfci_core.models.registry import DEFAULT_MODEL_NAME
from cfci_core.models.weights import average_models, load_model, save_model
from cfci_core.train.data import Split, TrainingData
from cfci_core.train.recipe import Recipe, load_auxiliary_recipe, load_recipe
from cfci_core.train.runtime import configure_runtime
from cfci_core.workflows import ablation, auxiliary_networks, fine_tuning
from cfci_core.workflows import training as runs
from cfci_core.workflows.calibration import calibrate_confidence, calibrate_lesions, update_card
from cfci_core.workflows.series_selection import resolve_series
from cfci_core.workflows.training import TrainingCallbacks


def load_recipe_with_overrides(
    recipe: str, settings: list[str] | None, steps: int | None, minutes: float | None = None
) -> Recipe:
    """Load a recipe and apply command-line overrides.

    Args:
        recipe: A bundled recipe's name, or the path of a TOML file.
        settings: Overrides of the form `key=value`, from `--set`.
        steps: Replaces the recipe's budget with this step count.
        minutes: Replaces the recipe's budget with this duration.

    Raises:
        CfciError: The recipe cannot be loaded, or an override is invalid.
    """
    budget = [f"budget.{key} = {value}" for key, value in (("steps", steps), ("minutes", minutes)) if value]
    return load_recipe(recipe, [*(settings or ()), *budget])


def discover_resolved_cases(paths: list[Path] | None) -> list[CaseFiles]:
    """Return the cases under `paths` with their DICOM series resolved, or [] if there are no paths."""
    return [resolve_series(source) for source in console.discover_cases(paths)] if paths else []


def build_split(data: TrainingData, recipe: Recipe) -> Split:
    """Read and split `data` under the protocol of `recipe`, showing progress and the sizes of both sets."""
    with console.show_progress("Reading cases") as report:
        split = data.split(recipe.protocol, report)
    console.err.print(
        f"{len(split.training)} training and {len(split.validation)} validation cases ({split.description})"
    )
    return split


@contextmanager
def show_training_progress(title: str) -> Iterator[TrainingCallbacks]:
    """Yield training callbacks that update a progress bar named `title`."""
    with console.show_progress(title) as report:
        yield TrainingCallbacks(
            on_step=lambda step: report(step.progress, 1, f"step {step.step}, loss {step.loss:.3f}"),
            on_case_scored=lambda completed, total: report(completed, total, "on the validation cases"),
        )


def train(
    cases: options.Cases,
    out: options.Out,
    references: Annotated[
        Path | None, Option(help="Fine-tune on the corrected and accepted results in this folder.")
    ] = None,
    recipe: Annotated[
        str | None,
        Option(help="A bundled recipe or a TOML file. Default: compact; with --references, fine-tune."),
    ] = None,
    settings: options.Set = None,
    steps: options.Steps = None,
    minutes: Annotated[float | None, Option(min=0, help="Replaces the recipe's budget.")] = None,
    validation: options.Validation = None,
    fold: options.Fold = 0,
    folds: options.Folds = 5,
    same_patients: options.SamePatients = None,
    start: Annotated[
        list[str] | None,
        Option("--from", help="A model to fine-tune. Several runs from one model are averaged."),
    ] = None,
    keep_seen: Annotated[
        bool, Option("--keep-seen", help="Hold out no patient that the starting model has learnt from.")
    ] = False,
    brain_masks: options.BrainMasks = None,
    name: Annotated[str, Option(help="The model's name. Default: the folder's.")] = "",
    labels: options.ReferenceLabels = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    cache: options.Cache = None,
    insist: options.Insist = False,
    compiled: options.Compile = False,
    save_every: Annotated[float, Option(min=0, help="Seconds between saves of the state.")] = 60,
) -> None:
    """Train a model on labelled cases. Repeat the command to resume the run."""
    if references and not recipe:
        recipe, start = fine_tuning.RECIPE_NAME, start or [DEFAULT_MODEL_NAME]
    resolved_recipe = load_recipe_with_overrides(recipe or "compact", settings, steps, minutes)
    parent = average_models([load_model(model_name) for model_name in start]) if start else None
    if parent:
        resolved_recipe = runs.adapt_recipe_to_parent(resolved_recipe, parent)
    data = TrainingData(
        discover_resolved_cases(cases),
        discover_resolved_cases(validation),
        fold,
        folds,
        labels,
        cache,
        insist,
        same_patients,
        brain_masks,
    )
    if references:
        data, note = fine_tuning.attach_references(data, ResultsDirectory(references))
        console.err.print(note)
    if parent and (keep_seen or references):
        data = fine_tuning.restrict_validation_to_unseen(data, parent)
    split = build_split(data, resolved_recipe)
    with (
        configure_runtime(device, workers, save_every, compiled=compiled) as machine,
        show_training_progress("Training") as callbacks,
    ):
        model_path = runs.train(
            resolved_recipe, split, out, machine, name=name, parent=parent, callbacks=callbacks
        )
        if int(os.environ.get("RANK", 0)):
            return
        console.out.print(f"{model_path}\n{formatting.format_model_card(read_card(model_path))}")
        if references and parent and split.validation:
            comparison = fine_tuning.compare_with_parent(
                parent, model_path, data, split, str(machine.device), callbacks.on_case_scored
            )
            console.print_table(*comparison.format_table(), comparison.caption)


def train_helper(
    recipe: Annotated[str, Argument(help="brain-mask, scan-type, or a TOML file based on one.")],
    cases: options.Cases,
    out: options.Out,
    brain_masks: options.BrainMasks = None,
    settings: options.Set = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
) -> None:
    """Train one of the small networks that prepare and check scans. Resumes."""
    resolved_recipe, sources = load_auxiliary_recipe(recipe, settings or ()), console.discover_cases(cases)
    with configure_runtime(device, workers) as machine, show_training_progress("Training") as callbacks:
        model_path = auxiliary_networks.train_auxiliary_network(
            resolved_recipe, sources, out, machine, brain_masks=brain_masks, on_step=callbacks.on_step
        )
    console.out.print(str(model_path))


def ablate(
    cases: options.Cases,
    out: options.Out,
    table: Annotated[list[str] | None, Option(help="3, 4, 5 or 6; may be repeated. Default: 3.")] = None,
    recipe: options.Recipe = "ablation",
    settings: options.Set = None,
    steps: options.Steps = None,
    seeds: Annotated[int, Option(min=1, help="Train every variant this many times.")] = 1,
    repeat: Annotated[list[str] | None, Option(help="Give only these variants more seeds.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate hours and memory.")] = False,
    validation: options.Validation = None,
    fold: options.Fold = 0,
    folds: options.Folds = 5,
    same_patients: options.SamePatients = None,
    labels: options.ReferenceLabels = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    cache: options.Cache = None,
    insist: options.Insist = False,
    compiled: options.Compile = False,
) -> None:
    """Train and score the ablation variants of the paper. Resumes; several processes can divide the runs."""
    resolved_recipe = load_recipe_with_overrides(recipe, settings, steps)
    planned_runs = ablation.plan_runs(resolved_recipe, table or ["3"], seeds, repeat)
    split = build_split(
        TrainingData(
            discover_resolved_cases(cases),
            discover_resolved_cases(validation),
            fold,
            folds,
            labels,
            cache,
            insist,
            same_patients,
        ),
        resolved_recipe,
    )
    if not split.validation:
        raise CfciError("An ablation needs validation cases: give --val, or --folds of 2 or more.")
    with configure_runtime(device, workers, compiled=compiled) as machine:
        if dry_run:
            costs = {
                run.variant: ablation.estimate_run_cost(run, split, machine)
                for run in planned_runs
                if not run.repeat_index
            }
            hours = [costs[run.variant][0] for run in planned_runs]
            console.print_table(
                ("Run", "Hours"),
                [
                    (run.directory_name, f"{run_hours:.2f}")
                    for run, run_hours in zip(planned_runs, hours, strict=True)
                ],
                f"About {sum(hours):.2f} hours of training on {describe_hardware(machine.device)}, "
                f"with a peak memory of {max(memory_gb for _, memory_gb in costs.values()):.1f} GB.",
            )
            return
        for run in ablation.claim_runs(planned_runs, out):
            name = run.directory_name
            with show_training_progress(
                f"{name} ({planned_runs.index(run) + 1} of {len(planned_runs)})"
            ) as callbacks:
                runs.train(
                    run.recipe, split, out / name, machine, name=f"ablation-{name}", callbacks=callbacks
                )
    if int(os.environ.get("RANK", 0)):
        return
    rows, caption = (
        ablation.summarise_runs(planned_runs, out),
        ablation.format_caption(planned_runs, split, out),
    )
    stem = f"table-{'-'.join(table or ['3'])}"
    tables.write_csv(out / f"{stem}.csv", rows)
    tables.write_json(out / f"{stem}.json", {"caption": caption, "rows": rows})
    console.print_table(
        ("Variant", "Params (M)", "GFLOPs", "WT", "TC", "ET", "Mean", "HD95", "Gap to full (95%)"),
        [
            (
                row["variant"],
                f"{row['parameters_m']:.2f}",
                f"{row['gflops']:.1f}",
                *(f"{row[f'dice_{key}']:.3f}" for key in ("WT", "TC", "ET", "mean")),
                f"{row['hd95_mean']:.1f}",
                f"{row['gap_to_full']:+.3f} ({row['gap_low']:+.3f}, {row['gap_high']:+.3f})",
            )
            for row in rows
        ],
        caption,
    )


def calibrate(
    model: Annotated[str, Argument(help="The model to calibrate.")],
    cases: options.Cases,
    out: Annotated[Path, Option("--out", "-o", help="The new model file.")],
    using: Annotated[
        list[str] | None, Option(help="Models trained on folds of CASE, to predict in its place.")
    ] = None,
    lesions: Annotated[
        bool, Option("--lesions", help="First fit the classifier that tells real lesions from false ones.")
    ] = False,
    labels: options.ReferenceLabels = None,
    device: options.Device = "auto",
    insist: options.Insist = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit a model's confidence on patients that the predicting models were not trained on."""
    if out.exists() and not overwrite:
        raise CfciError(f"{out} exists.", Remedy.OVERWRITE)
    enable_heap_reuse()
    target = load_model(model)
    predictors = [load_model(name) for name in using or ()] or [target]
    sources = [source.with_convention(labels) for source in console.discover_cases(cases)]
    method = (
        f"fitted on out-of-fold predictions of {len(predictors)} other runs"
        if using
        else "fitted on held-out cases"
    )
    segment_options = Options(insist=insist, allow_missing=True)
    if lesions:
        with console.show_progress("Classifying lesions") as report:
            classifier = calibrate_lesions(predictors, sources, method, device, segment_options, report)
        target, *predictors = (
            update_card(model, lesion_classifier=classifier) for model in (target, *predictors)
        )
    with console.show_progress("Calibrating") as report:
        calibration = calibrate_confidence(
            predictors,
            sources,
            method,
            device,
            segment_options,
            report,
            previous_calibration=target.card.calibration,
        )
    if calibration is None:
        raise CfciError(
            f"Calibration needs {MIN_CASE_COUNT} curated or clinical cases that are new to the model."
        )
    calibrated = update_card(target, calibration=calibration)
    save_model(calibrated, out)
    console.out.print(f"{out}\n{formatting.format_model_card(calibrated.card)}")
