"""Scoring of models on labelled cases."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cfci_core.cases.case import read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.label_maps import LabelMap, read_reference
from cfci_core.cases.options import Options
from cfci_core.editing.propagate import propagate
from cfci_core.inference.segmenter import Segmenter
from cfci_core.measure.simulated_user import simulate_corrections
from cfci_core.measure.summary import CaseScores, score_result
from cfci_core.modality import Modality
from cfci_core.preprocess.prepare import PreparedCase, prepare
from cfci_core.workflows.series_selection import resolve_series


def load_labelled_case(source: CaseFiles, options: Options) -> tuple[PreparedCase, LabelMap]:
    """Read `source`, and return it prepared under `options` together with its reference labels."""
    prepared = prepare(read_case(resolve_series(source)), options)
    return prepared, read_reference(source, prepared.original)


def score_models(segmenters: Sequence[Segmenter], source: CaseFiles, options: Options) -> list[CaseScores]:
    """Prepare `source` once under `options`, and return the scores of all `segmenters` in order."""
    prepared, reference = load_labelled_case(source, options)
    return [score_result(segmenter.predict(prepared, options), reference) for segmenter in segmenters]


def exclude_modalities(
    modalities: Collection[Modality], source: CaseFiles, options: Options
) -> tuple[CaseFiles, Options]:
    """Return `source` without the scans in `modalities`, and `options` adjusted to allow that."""
    if not modalities:
        return source, options
    return resolve_series(source).with_selection(dict.fromkeys(modalities)), replace(
        options, allow_missing=True
    )


def score_case(
    segmenter: Segmenter, source: CaseFiles, options: Options, excluded_modalities: Collection[Modality] = ()
) -> CaseScores:
    """Segment one case and score the result against its reference labels.

    Args:
        segmenter: The model to score.
        source: A case with a label file.
        options: Segmentation options.
        excluded_modalities: Scans to withhold from the model.
    """
    return score_models([segmenter], *exclude_modalities(excluded_modalities, source, options))[0]


def score_with_corrections(
    segmenter: Segmenter, source: CaseFiles, options: Options, slice_count: int
) -> tuple[CaseScores, CaseScores]:
    """Score one case before and after simulated corrections are propagated.

    Args:
        segmenter: The model to score.
        source: A case with a label file.
        options: Segmentation options.
        slice_count: The number of slices that the simulated user corrects.

    Returns:
        The scores of the automatic result and of the corrected result.
    """
    prepared, reference = load_labelled_case(source, options)
    result = segmenter.predict(prepared, options)
    corrected = propagate(prepared.original, result, *simulate_corrections(result, reference, slice_count))
    return score_result(result, reference), score_result(corrected, reference)
