"""Fine-tuning job that runs in a worker process."""

from collections.abc import Callable

from cfci_app.jobs import messages
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.measure.before_after import BeforeAfterScores
from cfci_core.models.weights import load_model
from cfci_core.preprocess.prepare import ProgressCallback
from cfci_core.train.data import TrainingData
from cfci_core.train.loop import Step
from cfci_core.train.recipe import load_recipe
from cfci_core.train.runtime import configure_runtime
from cfci_core.workflows import fine_tuning, training

_MAX_FOLD_COUNT = 4


def fine_tune(request: messages.FineTune, progress: ProgressCallback) -> BeforeAfterScores:
    """Fine-tune a model on the user's labels, and score it and its parent on held-out patients.

    Args:
        request: Cases, reference labels, parent model and time budget.
        progress: Called with the stage name and the completed fraction.

    Returns:
        The scores of the parent model and of the fine-tuned model.
    """
    parent = load_model(request.model)
    recipe = load_recipe(
        fine_tuning.RECIPE_NAME, [f"budget.minutes = {request.minutes}", "calibrate = false"]
    )
    recipe = training.adapt_recipe_to_parent(recipe, parent)
    data = TrainingData(
        request.sources,
        fold_count=min(_MAX_FOLD_COUNT, len(request.sources)),
        cache_directory=request.cache_directory,
    )
    data = fine_tuning.attach_references(data, ResultsDirectory(request.reference_directory))[0]
    data = fine_tuning.restrict_validation_to_unseen(data, parent)
    split = data.split(
        recipe.protocol, lambda completed, total: progress("Reading the cases", 0.1 * completed / total)
    )

    def make_scoring_callback(stage: str, start_fraction: float) -> Callable[[int, int], None]:
        return lambda completed, total: progress(stage, start_fraction + 0.05 * completed / total)

    def on_step(step: Step) -> None:
        remaining_minutes = max(round(request.minutes * (1 - step.progress)), 1)
        progress(f"Training, {remaining_minutes} min left", 0.1 + 0.8 * step.progress)

    callbacks = training.TrainingCallbacks(
        on_step, make_scoring_callback("Scoring the held-out patients", 0.9)
    )
    with configure_runtime(request.device, 0) as runtime_config:  # a daemon process cannot have children
        model_path = training.train(
            recipe, split, request.output_directory, runtime_config, parent=parent, callbacks=callbacks
        )
    on_parent_scored = make_scoring_callback("Scoring the starting model", 0.95)
    return fine_tuning.compare_with_parent(parent, model_path, data, split, request.device, on_parent_scored)
