"""Fitting a model's confidence and its lesion classifier on held-out patients."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from cfci_core.cases.calibration import Calibration
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.label_maps import LabelMap
from cfci_core.cases.lesion_classifier import LesionClassifier
from cfci_core.cases.options import Options
from cfci_core.errors import CfciError
from cfci_core.inference.segmenter import Segmenter
from cfci_core.labels import Region, compute_region_mask
from cfci_core.measure import calibrate
from cfci_core.measure.detection import (
    MIN_SAMPLES_PER_CLASS,
    LesionSample,
    fit_lesion_classifier,
    is_real_lesion,
)
from cfci_core.measure.predicted_lesions import list_predicted_lesions
from cfci_core.models.card import ModelCard
from cfci_core.models.weights import Model
from cfci_core.preprocess.prepare import PreparedCase
from cfci_core.train.pasting import Donor
from cfci_core.workflows.evaluation import load_labelled_case
from cfci_core.workflows.pasted_lesions import create_donor, paste_lesions

_PASTED_LESION_COUNT = 3
_DONOR_COUNT = 8


def collect_lesion_samples(
    segmenter: Segmenter,
    prepared: PreparedCase,
    reference: LabelMap,
    options: Options,
    donors: Sequence[Donor],
) -> list[LesionSample]:
    """Segment a case with three small lesions pasted in, and return each lesion as a sample.

    Args:
        segmenter: An uncalibrated model that keeps every lesion.
        prepared: A case that it was not trained on.
        reference: The case's labels.
        options: Segmentation options.
        donors: Other patients' tumours. Without any, the case is segmented as it is.
    """
    generator = np.random.default_rng(list(prepared.fingerprint.encode()))
    lesions = [
        donors[int(generator.integers(len(donors)))].shrink(generator)
        for _ in range(_PASTED_LESION_COUNT if donors else 0)
    ]
    pasted, masks = paste_lesions(prepared, reference, lesions, generator)
    tumour = np.logical_or.reduce([compute_region_mask(reference.labels, Region.WT), *masks])
    result = segmenter.predict(pasted, options)
    assert result.probabilities is not None
    box = result.probabilities.box
    return [
        LesionSample(lesion.features, is_real_lesion(lesion, tumour[box]))
        for lesion in list_predicted_lesions(result.labels[box], result.probabilities[Region.WT], result.grid)
    ]


def update_card(model: Model[ModelCard], **changes: object) -> Model[ModelCard]:
    """Return `model` with `changes` applied to the fields of its card."""
    return replace(model, card=model.card.model_copy(update=changes))


def _iterate_held_out(
    models: Sequence[Model[ModelCard]],
    sources: Sequence[CaseFiles],
    device: str,
    options: Options,
    progress: Callable[[int, int], None],
) -> Iterator[tuple[Segmenter, PreparedCase, LabelMap]]:
    """Yield each case with the first of `models` that was not trained on it. Other cases are skipped."""
    segmenters = [Segmenter(update_card(model, calibration=None), device=device) for model in models]
    for completed_count, source in enumerate(sources, 1):
        prepared, reference = load_labelled_case(source, options)
        if segmenter := next(
            (segmenter for segmenter in segmenters if not segmenter.is_trained_on(prepared)), None
        ):
            yield segmenter, prepared, reference
        progress(completed_count, len(sources))


def calibrate_confidence(
    models: Sequence[Model[ModelCard]],
    sources: Sequence[CaseFiles],
    method: str,
    device: str,
    options: Options,
    progress: Callable[[int, int], None] = lambda done, total: None,
    *,
    previous_calibration: Calibration | None = None,
) -> Calibration | None:
    """Fit a confidence calibration on held-out predictions.

    A case is predicted by the first model that was not trained on it, and skipped if there is none. So is a
    case without a tumour, whose Dice tells nothing.

    Args:
        models: The models that predict the cases.
        sources: Cases with label files.
        method: A description of the procedure, stored in the calibration.
        device: The name of the device to run the models on.
        options: Segmentation options.
        progress: Called with the completed and total case counts.
        previous_calibration: Supplies the parts that these cases are insufficient to fit.

    Returns:
        The calibration, or None if too few cases remain.
    """
    samples_by_kind = defaultdict(list)
    for segmenter, prepared, reference in _iterate_held_out(models, sources, device, options, progress):
        if compute_region_mask(reference.labels, Region.WT).any():
            result = segmenter.predict(prepared, options)
            samples_by_kind[prepared.input_kind].append(
                calibrate.collect_calibration_samples(result, reference)
            )
    return calibrate.fit_calibration(samples_by_kind, method, previous_calibration)


def calibrate_lesions(
    models: Sequence[Model[ModelCard]],
    sources: Sequence[CaseFiles],
    method: str,
    device: str,
    options: Options,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> LesionClassifier:
    """Fit a lesion classifier on held-out predictions. The arguments are those of `calibrate_confidence`.

    Each case gets small lesions from the cases before it. Cases without a tumour count too.

    Raises:
        CfciError: A model does not read the default normalisation, into which lesions are pasted; or there
            are too few real or false lesions.
    """
    unfiltered = []
    for model in models:
        protocol = model.card.protocol
        if (protocol.orientation, protocol.normalisation, protocol.cover) != ("RAS", "brain", "brain"):
            raise CfciError(
                f"A lesion classifier needs a model with the default orientation and normalisation, "
                f"but {model.card.name} has {protocol.orientation} and {protocol.normalisation}."
            )
        unfiltered.append(
            update_card(
                model, lesion_classifier=None, protocol=protocol.model_copy(update={"min_certainty": 0})
            )
        )
    samples: list[LesionSample] = []
    donors: deque[Donor] = deque(maxlen=_DONOR_COUNT)
    for segmenter, prepared, reference in _iterate_held_out(unfiltered, sources, device, options, progress):
        samples += collect_lesion_samples(segmenter, prepared, reference, options, donors)
        donors.extend(filter(None, [create_donor(prepared, reference)]))
    classifier = fit_lesion_classifier(samples, method)
    if classifier is None:
        real_count = sum(sample.is_real for sample in samples)
        raise CfciError(
            f"The held-out cases gave {real_count} real and {len(samples) - real_count} false lesions, "
            f"but a lesion classifier needs {MIN_SAMPLES_PER_CLASS} of each. Give more cases."
        )
    return classifier
