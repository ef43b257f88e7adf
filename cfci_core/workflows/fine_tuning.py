"""Fine-tuning on user-corrected results, and comparison of the new model with its parent."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cfci_core.cases.case import read_case
from cfci_core.errors import CfciError
from cfci_core.export.record import Status
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.inference.segmenter import Segmenter
from cfci_core.io import tables
from cfci_core.labels import Convention
from cfci_core.measure.before_after import BeforeAfterScores
from cfci_core.models.card import ModelCard
from cfci_core.models.weights import Model
from cfci_core.train.data import Split, TrainingData
from cfci_core.workflows.evaluation import score_models

RECIPE_NAME = "fine-tune"
_TABLE_FILE_NAME = "before-after.csv"


def attach_references(data: TrainingData, results_directory: ResultsDirectory) -> tuple[TrainingData, str]:
    """Use stored results as the reference labels of the training cases.

    Only corrected and accepted results are used. If there are none, the automatic results are used.

    Args:
        data: The training data. Cases without a selected result are dropped.
        results_directory: The stored results, and the default source of brain masks.

    Returns:
        The updated data, and a note that states which results were selected.

    Raises:
        CfciError: No case has a result, or a result was computed from different scans.
    """
    segmented = [source for source in data.cases if results_directory.get_label_path(source.name).is_file()]
    if not segmented:
        raise CfciError(
            f"{results_directory.path} holds no result for any of these cases, "
            f"such as {data.cases[0].name}.nii.gz."
        )
    reviewed = [
        source for source in segmented if results_directory.read_status(source.name) is not Status.AUTOMATIC
    ]
    cases, transforms, was_insisted = [], {}, False
    for source in reviewed or segmented:
        source = replace(source, label_path=results_directory.get_label_path(source.name))
        if record := results_directory.read_unverified_record(source.name):  # other programs write no record
            provenance = record.extract_provenance()
            if provenance.inputs != read_case(source).digests:
                raise CfciError(
                    f"{source.label_path} was computed from other scans than those of {source.name}."
                )
            lost_whole_tumour_tag = (
                provenance.whole_tumour_only and results_directory.read_record(source.name) is None
            )
            source = source.with_convention(
                Convention.WHOLE_TUMOUR if lost_whole_tumour_tag else record.labels.convention
            )
            if provenance.settings:
                transforms[source.name] = provenance.settings.transforms
                was_insisted |= provenance.settings.insist
        cases.append(source)
    note = f"Learning from the {len(reviewed)} of {len(data.cases)} cases that were corrected or accepted."
    if not reviewed:
        note = (
            f"None of the {len(segmented)} results was corrected or accepted. They are model-labelled, "
            f"so scores against them tell only of agreement with that model."
        )
    mask_directory = data.brain_mask_directory or results_directory.path
    return replace(
        data,
        cases=cases,
        transforms=transforms,
        brain_mask_directory=mask_directory,
        insist=data.insist or was_insisted,
    ), note


def restrict_validation_to_unseen(data: TrainingData, parent: Model[ModelCard]) -> TrainingData:
    """Return `data` with the training patients of `parent` excluded from the validation fold."""
    return replace(
        data, training_only_fingerprints=parent.card.training.fingerprints if parent.card.training else ()
    )


def compare_with_parent(
    parent: Model[ModelCard],
    model_path: Path,
    data: TrainingData,
    split: Split,
    device: str,
    progress: Callable[[int, int], None],
) -> BeforeAfterScores:
    """Score a fine-tuned model and its parent on the validation cases.

    The scores are also written to `before-after.csv` next to `model_path`.

    Args:
        parent: The model before fine-tuning.
        model_path: The fine-tuned model's file.
        data: Supplies the segmentation options of every case.
        split: Supplies the validation cases.
        device: The name of the device to run the models on.
        progress: Called with the completed and total case counts.

    Returns:
        The paired scores. The parent's are None for a case that it cannot segment.
    """
    segmenters = [Segmenter(model, device=device) for model in (parent, model_path)]
    comparison = BeforeAfterScores([], [])
    for completed_count, case in enumerate(split.validation, 1):
        options = data.build_options(case.source.name)
        try:
            before, after = score_models(segmenters, case.source, options)
        except CfciError:  # the parent model may not support this set of modalities
            before, [after] = None, score_models(segmenters[1:], case.source, options)
        comparison.before.append(before)
        comparison.after.append(after)
        progress(completed_count, len(split.validation))
    if comparison.after:
        tables.write_csv(model_path.with_name(_TABLE_FILE_NAME), comparison.to_rows())
    return comparison
