"""The output directory of a training run: its state, log and model file."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cfci_core.errors import CfciError
from cfci_core.export import plots
from cfci_core.io import tables
from cfci_core.models import registry
from cfci_core.models.card import TrainingMetadata
from cfci_core.models.device import describe_hardware
from cfci_core.train.loop import Step, Trainer

STATE_FILE_NAME = "state.pt"


def run_training(run_directory: Path, trainer: Trainer, on_step: Callable[[Step], None]) -> Path:
    """Train until the budget is used, resuming from the state in `run_directory` if there is one.

    Args:
        run_directory: Receives the state, `log.csv` and `curves.png`.
        trainer: The trainer to run.
        on_step: Called with the log row of each step.

    Returns:
        The path to which the caller should write the model file.

    Raises:
        CfciError: `run_directory` has a model file but no state, or `Trainer.run` fails.
    """
    model_path = run_directory / registry.RUN_MODEL_FILE_NAME
    if model_path.exists() and not (run_directory / STATE_FILE_NAME).exists():
        raise CfciError(f"{model_path} exists, and would be replaced. Choose another output folder.")

    def write_log() -> None:
        """Write the log and its plot, ignoring write errors.

        Windows locks a file that Excel or a viewer has open, and the state also contains the log.
        """
        with suppress(CfciError):
            tables.write_csv(run_directory / "log.csv", [step._asdict() for step in trainer.log])
        losses, learning_rates = [step.loss for step in trainer.log], [step.rate for step in trainer.log]
        with suppress(CfciError):
            plots.write_training_curves(losses, learning_rates, run_directory / "curves.png")

    trainer.run(run_directory / STATE_FILE_NAME, on_step, write_log)
    return model_path


def build_training_metadata(trainer: Trainer) -> TrainingMetadata:
    """Return the summary of the run of `trainer` for the model's card."""
    return TrainingMetadata(
        cases=trainer.task.case_count,
        steps=len(trainer.log),
        minutes=round(trainer.log[-1].seconds / 60, 1),
        hardware=describe_hardware(trainer.runtime_config.device),
        recipe=trainer.recipe.model_dump(mode="json", exclude={"network", "protocol", "credit"}),
        credit=trainer.recipe.credit,
    )
