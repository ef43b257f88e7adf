"""Planning and comparison of the training runs for the paper's ablation tables."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from cfci_core.errors import CfciError
from cfci_core.labels import SCORED_REGIONS
from cfci_core.measure.summary import estimate_mean
from cfci_core.memory import get_peak_memory_gb
from cfci_core.models import registry
from cfci_core.models.card import read_card
from cfci_core.network.size import count_flops
from cfci_core.network.variants import ABLATION_TABLES, FULL_VARIANT
from cfci_core.train.data import Split
from cfci_core.train.loop import Trainer
from cfci_core.train.recipe import Recipe
from cfci_core.train.runtime import RuntimeConfig
from cfci_core.train.task import TumourTask
from cfci_core.workflows.training import read_validation_rows

_LOCK_FILE_NAME = ".claim"


@dataclass(frozen=True)
class AblationRun:
    """One training run of an ablation: a network variant with one seed."""

    variant: str
    repeat_index: int
    """The offset from the base recipe's seed; 0 for a variant's first run."""
    recipe: Recipe

    @property
    def directory_name(self) -> str:
        """The name of the run's directory: the variant, with the seed appended for a repeat."""
        return self.variant + (f"-seed{self.recipe.seed}" if self.repeat_index else "")


def plan_runs(
    recipe: Recipe, tables: list[str], seed_count: int, repeated_variants: list[str] | None = None
) -> list[AblationRun]:
    """List the runs of an ablation.

    Args:
        recipe: The base recipe, with a budget in steps.
        tables: The keys of `ABLATION_TABLES` whose variants are trained.
        seed_count: The number of seeds per variant.
        repeated_variants: If given, only these variants get more than one seed.

    Returns:
        The runs, ordered by seed, with the full network last within a seed.

    Raises:
        CfciError: A table or variant is unknown, or the recipe's budget is in minutes.
    """
    if unknown := set(tables) - set(ABLATION_TABLES):
        raise CfciError(f"There is no table {min(unknown)!r}. Choose from: {', '.join(ABLATION_TABLES)}")
    if recipe.budget.minutes:
        raise CfciError(
            f"budget.minutes is {recipe.budget.minutes:g}, but an ablation needs equal steps, "
            "not equal time: give --steps."
        )
    variants = {name: overrides for table in tables for name, overrides in ABLATION_TABLES[table].items()}
    variants[FULL_VARIANT] = variants.pop(FULL_VARIANT)
    if unknown := set(repeated_variants or ()) - set(variants):
        raise CfciError(f"There is no variant {min(unknown)!r}. Choose from: {', '.join(variants)}")
    return [
        AblationRun(
            name,
            repeat_index,
            recipe.with_overrides({"network": overrides, "seed": recipe.seed + repeat_index}),
        )
        for repeat_index in range(seed_count)
        for name, overrides in variants.items()
        if not (repeat_index and repeated_variants) or name in (repeated_variants or ())
    ]


def claim_runs(runs: list[AblationRun], output_directory: Path) -> Iterator[AblationRun]:
    """Yield every run while holding a file lock on its directory in `output_directory`.

    Unlocked runs come first, and then the runs that other processes had locked, as their locks are released.
    Under torchrun, all processes train every run together, without locks.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        yield from runs
        return
    locked_runs = []
    for run in runs:
        try:
            with FileLock(output_directory / run.directory_name / _LOCK_FILE_NAME, blocking=False):
                yield run
        except Timeout:
            locked_runs.append(run)
    for run in locked_runs:
        with FileLock(output_directory / run.directory_name / _LOCK_FILE_NAME):
            yield run


def estimate_run_cost(run: AblationRun, split: Split, machine: RuntimeConfig) -> tuple[float, float]:
    """Estimate a run's cost by timing three training steps after a warm-up.

    Args:
        run: The run to estimate.
        split: Supplies the training cases.
        machine: The device and data loader settings.

    Returns:
        The run's duration in hours, and the process's peak memory so far in GB (GPU memory on CUDA).
    """
    task = TumourTask(run.recipe, split.training)
    trainer, step_end_times = Trainer(task, machine), []
    for batch in islice(task.build_loader(0, 0, 1, machine), 7 if machine.device.type == "cuda" else 4):
        trainer.train_step(batch, 0)
        step_end_times.append(time.perf_counter())
    on_gpu = machine.device.type == "cuda"
    memory_gb = torch.cuda.max_memory_allocated(machine.device) / 1e9 if on_gpu else get_peak_memory_gb()
    return (step_end_times[-1] - step_end_times[-4]) / 3 / trainer.compute_progress(1, 0) / 3600, memory_gb


def _read_metric(run_directory: Path, metric: str) -> np.ndarray:
    """Return a run's validation `metric`, shape (cases, SCORED); NaN where a reference lacks the region."""
    values = {(row["case"], row["region"]): row[metric] for row in read_validation_rows(run_directory)}
    cases = sorted({case for case, _ in values})
    return np.array([[values.get((case, region), np.nan) for region in SCORED_REGIONS] for case in cases])


def summarise_runs(runs: list[AblationRun], output_directory: Path) -> list[dict[str, Any]]:
    """Compare the variants of a finished ablation.

    Args:
        runs: The runs from `plan_runs`.
        output_directory: The parent of the runs' directories.

    Returns:
        One row per variant, with its Dice difference from `full`, paired by case. Then one row per additional
        seed of `full` against its first seed, which shows the difference due to chance.
    """
    common_seed_count = min(sum(run.variant == other.variant for other in runs) for run in runs)
    groups: dict[str, list[AblationRun]] = defaultdict(list)
    for run in runs:
        if run.repeat_index < common_seed_count:
            groups[run.variant].append(run)
    first_full_run = groups[FULL_VARIANT][:1]
    baselines = dict.fromkeys(groups, groups[FULL_VARIANT])
    for run in runs:
        if run.repeat_index and run.variant == FULL_VARIANT:
            groups[run.directory_name], baselines[run.directory_name] = [run], first_full_run

    def average_metric(group: list[AblationRun], metric: str) -> np.ndarray:
        return np.mean([_read_metric(output_directory / run.directory_name, metric) for run in group], 0)

    rows = []
    for name, group in groups.items():
        dice = average_metric(group, "dice")
        gap = estimate_mean(np.nanmean(dice - average_metric(baselines[name], "dice"), 1))
        assert gap is not None
        card = read_card(output_directory / group[0].directory_name / registry.RUN_MODEL_FILE_NAME)
        rows.append(
            {
                "variant": name,
                "parameters_m": card.parameters / 1e6,
                "gflops": count_flops(card.network) / 1e9,
                **{
                    f"dice_{region}": float(value)
                    for region, value in zip(SCORED_REGIONS, np.nanmean(dice, 0), strict=True)
                },
                "dice_mean": float(np.nanmean(dice)),
                "hd95_mean": float(np.nanmean(average_metric(group, "hd95"))),
                "gap_to_full": gap.mean,
                "gap_low": gap.low,
                "gap_high": gap.high,
            }
        )
    return rows


def format_caption(runs: list[AblationRun], split: Split, output_directory: Path) -> str:
    """Return the table caption for `runs` in `output_directory`: preset, `split`, step count and seeds."""
    card = read_card(output_directory / FULL_VARIANT / registry.RUN_MODEL_FILE_NAME)
    assert card.training is not None
    seeds = sorted({run.recipe.seed for run in runs})
    return (
        f"Preset {card.network.blocks}, widths {'/'.join(map(str, card.network.widths))}. "
        f"Split: {split.description}; {len(split.training)} training and {len(split.validation)} "
        f"validation cases. {card.training.steps:,} steps a run; seeds {', '.join(map(str, seeds))}. "
        f"Gaps are in mean Dice against full, paired by case, with 95% bootstrap intervals. "
        f"FLOPs are for one 128³ window."
    )
