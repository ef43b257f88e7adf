"""A complete training run: train and log, then score, calibrate and write the model file."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from cfci_core.cases.calibration import InputKind
from cfci_core.cases.options import Options
from cfci_core.inference.segmenter import Segmenter
from cfci_core.io import tables
from cfci_core.labels import Region
from cfci_core.measure.calibrate import MIN_CASE_COUNT
from cfci_core.measure.summary import CaseScores, compute_card_scores
from cfci_core.modality import Modality, list_missing_modality_sets
from cfci_core.models import registry
from cfci_core.models.card import POST_TREATMENT_SCOPE, UNTREATED_SCOPE, ModelCard, read_card
from cfci_core.models.fingerprint import deduplicate_fingerprints, match_fingerprints
from cfci_core.models.weights import Model, save_model, to_storage_dtype
from cfci_core.network.size import count_parameters
from cfci_core.network.widening import widen_weights
from cfci_core.train.cache import CachedCase
from cfci_core.train.data import Split
from cfci_core.train.loop import Step, Trainer
from cfci_core.train.recipe import Recipe
from cfci_core.train.runs import build_training_metadata, run_training
from cfci_core.train.runtime import RuntimeConfig
from cfci_core.train.task import TumourTask
from cfci_core.workflows.calibration import calibrate_confidence
from cfci_core.workflows.evaluation import score_case

VALIDATION_FILE_NAME = "validation.json"


@dataclass(frozen=True)
class TrainingCallbacks:
    """Progress callbacks of a training run.

    Attributes:
        on_step: Called with the log row of each step.
        on_case_scored: Called with the number of scored cases and the total.
    """

    on_step: Callable[[Step], None] = lambda step: None
    on_case_scored: Callable[[int, int], None] = lambda done, total: None


def adapt_recipe_to_parent(recipe: Recipe, parent: Model[ModelCard]) -> Recipe:
    """Return `recipe` with the network and protocol of `parent`, and with `recipe.widen` applied."""
    overrides = parent.card.model_dump(include={"network", "protocol"})
    overrides["network"] |= recipe.widen
    if side := parent.card.network.fixed_input_size:
        overrides["sampling"] = {"patch": side}
    return recipe.with_overrides(overrides)


def _compute_final_weights(trainer: Trainer, task: TumourTask) -> dict[str, Tensor]:
    """Return the averaged weights, interpolated towards the parent's by the recipe's `keep_start`."""
    trained_weights, parent = trainer.averaged_network.state_dict(), task.parent
    if parent is None:
        return trained_weights
    return {
        name: value.lerp(parent.weights[name].to(value), task.recipe.keep_start)
        if value.is_floating_point()
        else value
        for name, value in trained_weights.items()
    }


def _build_card(name: str, trainer: Trainer, task: TumourTask) -> ModelCard:
    """Return the card of the trained model, without scores or calibration."""
    recipe, parent, training = task.recipe, task.parent, build_training_metadata(trainer)
    parent_training = parent.card.training if parent else None
    fingerprints = [case.fingerprint for case in task.cases]
    fingerprints += [
        *trainer.additional_fingerprints,
        *(parent_training.fingerprints if parent_training else ()),
    ]
    augmentation = recipe.augmentation
    max_missing_count = max(len(Modality) - len(case.modalities) for case in task.cases)
    lineage = {
        "started_from": parent.card.name if parent else None,
        "credit": recipe.credit or (parent_training.credit if parent_training else ""),
        "fingerprints": deduplicate_fingerprints(fingerprints),
    }
    return ModelCard(
        name=name,
        description=recipe.description,
        network=recipe.network,
        protocol=recipe.protocol,
        parameters=count_parameters(recipe.network),
        most_missing_scans=3
        if augmentation.missing_scans
        else max(max_missing_count, int(augmentation.missing_scan > 0)),
        training=training.model_copy(update=lineage),
        scope=POST_TREATMENT_SCOPE if recipe.network.cavity else UNTREATED_SCOPE,
        lesion_classifier=parent.card.lesion_classifier if parent else None,
    )


def add_validation_scores(
    model: Model[ModelCard],
    split: Split,
    recipe: Recipe,
    device: str,
    run_directory: Path,
    callbacks: TrainingCallbacks,
) -> Model[ModelCard]:
    """Return `model` with validation scores in its card, and a calibration if there are enough cases.

    Validation cases that match a training fingerprint are excluded. If none remains, `model` is returned
    unchanged.

    Args:
        model: Its card must have training metadata.
        split: Provides the validation cases.
        recipe: Selects the calibration and the scores for missing scans.
        device: The device for inference.
        run_directory: Receives the per-case scores as `validation.json`.
        callbacks: Receives the scoring progress.
    """
    assert model.card.training is not None
    fingerprint_matches = match_fingerprints(
        [case.fingerprint for case in split.validation], model.card.training.fingerprints
    )
    unseen_cases = [
        case for case, row in zip(split.validation, fingerprint_matches, strict=True) if not row.any()
    ]
    if not unseen_cases:
        return model
    options = Options(insist=True, allow_missing=True)  # the cache already ran the input checks
    segmenter = Segmenter(model, device=device)

    def score_cases(
        cases: list[CachedCase], excluded_modalities: Collection[Modality] = ()
    ) -> list[CaseScores]:
        scores = []
        for case in cases:
            scores.append(score_case(segmenter, case.source, options, excluded_modalities))
            callbacks.on_case_scored(len(scores), len(cases))
        return scores

    curated_cases, clinical_cases = (
        [case for case in unseen_cases if case.input_kind == kind] for kind in InputKind
    )
    main_scores, clinical_scores = (
        score_cases(curated_cases or clinical_cases),
        score_cases(clinical_cases if curated_cases else []),
    )
    tables.write_json(
        run_directory / VALIDATION_FILE_NAME,
        [row for case in (*main_scores, *clinical_scores) for row in case.to_rows()],
    )
    missing_modality_sets = (
        list_missing_modality_sets(model.card.most_missing_scans)
        if recipe.score_missing_scans and curated_cases
        else []
    )
    extra_scores = {
        "dice_without": {
            "+".join(missing): {
                region: dice.mean
                for region, dice in compute_card_scores(score_cases(curated_cases, missing)).dice.items()
            }
            for missing in missing_modality_sets
        },
        "clinical_dice": compute_card_scores(clinical_scores).dice.get(Region.WT),
    }
    card_updates: dict[str, object] = {
        "scores": compute_card_scores(main_scores, split.description).model_copy(update=extra_scores)
    }
    if recipe.calibrate and max(len(curated_cases), len(clinical_cases)) >= MIN_CASE_COUNT:
        sources, method = [case.source for case in unseen_cases], "fitted on the validation cases"
        card_updates["calibration"] = calibrate_confidence(
            [model], sources, method, device, options, callbacks.on_case_scored
        )
    return replace(model, card=model.card.model_copy(update=card_updates))


def read_validation_rows(run_directory: Path) -> list[dict]:
    """Return the per-case validation scores of the run in `run_directory`."""
    return json.loads((run_directory / VALIDATION_FILE_NAME).read_bytes())


def _is_finished(run_directory: Path, card: ModelCard, split: Split) -> bool:
    """Return whether the model file in `run_directory` matches `card` and is scored on `split`."""
    if not (run_directory / registry.RUN_MODEL_FILE_NAME).exists():
        return False
    saved_card = read_card(run_directory / registry.RUN_MODEL_FILE_NAME)
    scored_names = (
        {row["case"] for row in read_validation_rows(run_directory)} if saved_card.scores else set()
    )
    compared_fields = ("name", "weights_sha256", "protocol")
    return all(
        getattr(saved_card, key) == getattr(card, key) for key in compared_fields
    ) and scored_names == {case.source.name for case in split.validation}


def train(
    recipe: Recipe,
    split: Split,
    run_directory: Path,
    runtime_config: RuntimeConfig,
    *,
    name: str = "",
    parent: Model[ModelCard] | None = None,
    callbacks: TrainingCallbacks = TrainingCallbacks(),
) -> Path:
    """Start or resume the run in `run_directory`, and return the path of its model file.

    Args:
        recipe: With a `parent`, it must come from `adapt_recipe_to_parent`.
        split: The training and validation cases.
        run_directory: Receives the state, the log, the scores and the model file.
        runtime_config: The hardware settings.
        name: The name in the model's card. If empty, the directory's name is used.
        parent: A model to fine-tune. Its weights are widened if the recipe's network differs.
        callbacks: Receives the progress.

    Raises:
        CfciError: The directory contains a different run, or training diverges.
    """
    if parent and parent.card.network != recipe.network:
        parent = Model(
            parent.card.model_copy(update={"network": recipe.network}),
            widen_weights(parent.weights, parent.card.network, recipe.network),
        )
    task = TumourTask(recipe, split.training, parent, split.validation if split.is_fold else ())
    trainer = Trainer(task, runtime_config)
    model_path = run_training(run_directory, trainer, callbacks.on_step)
    if trainer.rank == 0:
        model = to_storage_dtype(
            _build_card(name or run_directory.absolute().name, trainer, task),
            _compute_final_weights(trainer, task),
        )
        if not _is_finished(run_directory, model.card, split):
            save_model(model, model_path)  # remains usable if scoring fails
            save_model(
                add_validation_scores(
                    model, split, recipe, str(runtime_config.device), run_directory, callbacks
                ),
                model_path,
            )
    return model_path
