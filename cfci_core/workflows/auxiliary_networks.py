"""Training of the auxiliary networks: brain masking and scan-type classification."""

from collections.abc import Callable, Sequence
from pathlib import Path

from cfci_core.cases.case import read_brain_mask, read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cases.scan import MAX_BRAIN_VOLUME_ML
from cfci_core.models.card import AuxiliaryCard, CheckThresholds
from cfci_core.models.weights import Model, save_model
from cfci_core.preprocess.check_metrics import measure_saturation
from cfci_core.preprocess.prepare import prepare_unchecked
from cfci_core.train.brain_mask_task import BrainMaskTask, HeadCase
from cfci_core.train.check_thresholds import fit_check_thresholds
from cfci_core.train.data import find_brain_mask_file
from cfci_core.train.loop import Step, Trainer
from cfci_core.train.recipe import AuxiliaryRecipe
from cfci_core.train.runs import build_training_metadata, run_training
from cfci_core.train.runtime import RuntimeConfig
from cfci_core.train.scan_type_task import ScanTypeTask
from cfci_core.train.task import Task


def _load_head(source: CaseFiles, mask_directory: Path | None) -> HeadCase | None:
    """Return a brain-mask training sample, or None for a case that has a skull and no mask file."""
    case, mask_path = read_case(source), find_brain_mask_file(mask_directory, source.name)
    case.require_scans(allow_missing=True)
    if mask_path is None and case.anchor.foreground_ml > MAX_BRAIN_VOLUME_ML:
        return None
    return HeadCase.from_case(case, read_brain_mask(mask_path) if mask_path else None)


def _build_scan_type_task(
    recipe: AuxiliaryRecipe, sources: Sequence[CaseFiles]
) -> tuple[ScanTypeTask, CheckThresholds]:
    """Return the scan-type training task and the input-check thresholds fitted on `sources`."""
    cases_by_digest, cases_with_midlines = {}, []
    saturations: list[float] = []
    for source in sources:
        prepared = prepare_unchecked(read_case(source), Options(allow_missing=True), realign_stripped=False)
        coarse = cases_by_digest[prepared.original.anchor.digest] = prepared.coarse
        cases_with_midlines.append((coarse, prepared.symmetry_plane))
        saturations += map(measure_saturation, prepared.stripped.scans.values())
    return ScanTypeTask(recipe, cases_by_digest), fit_check_thresholds(cases_with_midlines, saturations)


def train_auxiliary_network(
    recipe: AuxiliaryRecipe,
    sources: Sequence[CaseFiles],
    run_directory: Path,
    machine: RuntimeConfig,
    *,
    brain_masks: Path | None = None,
    on_step: Callable[[Step], None] = lambda step: None,
) -> Path:
    """Start or resume the training of an auxiliary network.

    Args:
        recipe: Selects the network and its training settings.
        sources: Cases whose modalities are correctly assigned and, for the brain-mask network, aligned.
        run_directory: Receives the training state and the model file.
        machine: The device and data loader settings.
        brain_masks: For the brain-mask network, a directory with a mask for every case that has a skull.
        on_step: Called after every training step.

    Returns:
        The path of the model file.
    """
    task: Task
    thresholds = None
    if recipe.network.kind == "brain-mask":
        task = BrainMaskTask(
            recipe, [head for source in sources if (head := _load_head(source, brain_masks))]
        )
    else:
        task, thresholds = _build_scan_type_task(recipe, sources)
    trainer = Trainer(task, machine)
    model_path = run_training(run_directory, trainer, on_step)
    card = AuxiliaryCard(
        name=recipe.network.kind,
        description=recipe.description,
        network=recipe.network,
        norms=thresholds,
        parameters=sum(weight.numel() for weight in trainer.network.parameters()),
        training=build_training_metadata(trainer),
    )
    if trainer.rank == 0:
        save_model(Model(card, trainer.averaged_network.state_dict()), model_path)
    return model_path
