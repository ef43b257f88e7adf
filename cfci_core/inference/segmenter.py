"""Segmentation of a case with a loaded model."""

__lazy_modules__ = ["cfci_core.preprocess.mni"]

import time
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from cfci_core.cases.case import Case
from cfci_core.cases.options import Options, as_transforms
from cfci_core.cases.protocol import Protocol
from cfci_core.cases.provenance import Provenance
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.geometry import Grid, Volume, compute_bounding_box, merge_boxes
from cfci_core.inference.cfci_predictor import CfciPredictor
from cfci_core.inference.postprocess import postprocess
from cfci_core.inference.predictor import Prediction, Predictor
from cfci_core.labels import Label, Region, compute_region_mask, contains_subregions, list_regions
from cfci_core.modality import Modality
from cfci_core.models import registry
from cfci_core.models.card import ModelCard
from cfci_core.models.description import ModelDescription
from cfci_core.models.device import choose_device, get_cpu_fallback_reason
from cfci_core.models.fingerprint import match_fingerprints
from cfci_core.models.weights import Model, load_model
from cfci_core.preprocess.case_warnings import list_case_warnings
from cfci_core.preprocess.coverage import check_coverage
from cfci_core.preprocess.mni import add_mni_location
from cfci_core.preprocess.prepare import (
    PreparedCase,
    ProgressCallback,
    apply_check_findings,
    ignore_progress,
    prepare,
)

_UNEXPECTED_CAVITY_WARNING = (
    "A resection cavity of {:.1f} mL was found, though the scan is not marked post-treatment. "
    "It is in no tumour volume; if there was no surgery, it may be a cyst."
)


def _find_tumour_site(label_map: NDArray[np.uint8], grid: Grid) -> NDArray[np.bool_]:
    """Return the mask that every scan must cover: WT, with the cavity if under 1 mL of tumour remains."""
    whole_tumour = compute_region_mask(label_map, Region.WT)
    return whole_tumour if np.count_nonzero(whole_tumour) * grid.voxel_ml >= 1 else label_map > 0


class Segmenter:
    """A model loaded on one device. Create it once, and segment any number of cases with it.

    Args:
        model: A bundled model's name, a model file, a training run's directory, or the authors' checkpoint.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.

    Raises:
        CfciError: The model cannot be loaded, or the device is not available.

    Example:
        >>> result = Segmenter().segment(open_case("BraTS20_Training_001"))
    """

    def __init__(
        self,
        model: str | Path | Model[ModelCard] | Predictor = registry.DEFAULT_MODEL_NAME,
        *,
        device: str = "auto",
    ) -> None:
        model = load_model(model) if isinstance(model, str | Path) else model
        self.predictor = CfciPredictor(model, choose_device(device)) if isinstance(model, Model) else model
        self.cpu_fallback_reason = get_cpu_fallback_reason() if device == "auto" else ""

    @property
    def description(self) -> ModelDescription:
        """The description of the model."""
        return self.predictor.description

    @property
    def device(self) -> torch.device:
        """The device that the model runs on."""
        return self.predictor.device

    def segment(
        self,
        case: Case | PreparedCase,
        options: Options | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Result:
        """Prepare the case if necessary, segment its tumour, and register it to MNI space.

        Args:
            case: From `open_case` or `read_case`.
            options: None selects the defaults.
            progress: Called with each stage's name and the completed fraction of the work.

        Returns:
            The labels on the case's grid, with their probabilities, warnings and provenance.

        Raises:
            CfciError: A scan is missing or fails the input checks.
        """
        options = options or Options()
        prepared = case if isinstance(case, PreparedCase) else prepare(case, options, progress, self.device)
        return add_mni_location(self.predict(prepared, options, progress), prepared)

    def predict(
        self, prepared: PreparedCase, options: Options, progress: ProgressCallback = ignore_progress
    ) -> Result:
        """Segment a prepared case as `segment` does, without the registration to MNI space.

        If the coverage check excludes a scan, the prediction is repeated without it.
        """
        start_time, original = time.perf_counter(), prepared.original
        resolved_options = options.resolve_defaults(
            self.description.protocol, possibly_treated=original.files.possibly_treated
        )
        protocol = resolved_options.protocol
        while True:
            regions = list_regions(with_subregions=Modality.T1CE not in prepared.missing_modalities)
            prediction = self._run_predictor(prepared, protocol, progress)
            progress("Cleaning up", 0.9)
            postprocessed = postprocess(
                prediction.logits,
                prediction.normalised,
                original.grid,
                protocol,
                self.description.calibration,
                regions,
                lesion_classifier=self.description.lesion_classifier,
                is_post_treatment=resolved_options.post_treatment,
            )
            box = merge_boxes([compute_bounding_box(postprocessed.labels)])
            tumour = Volume(
                _find_tumour_site(postprocessed.labels[box], original.grid), original.grid.crop(box)
            )
            coverage_findings, coverage_notes = check_coverage(prepared.normalised, prepared.stripped, tumour)
            previous, prepared = prepared, apply_check_findings(prepared, coverage_findings, options)
            if prepared.stripped is previous.stripped:  # no scan was excluded for insufficient coverage
                break
        uncalibrated_reason = prepared.uncalibrated_reason
        if protocol != self.description.protocol:
            uncalibrated_reason = (
                uncalibrated_reason or "they were measured with the model's own settings only"
            )
        cavity_ml = np.count_nonzero(postprocessed.labels[box] == Label.CAVITY.value) * original.grid.voxel_ml
        if cavity_ml and not uncalibrated_reason:
            uncalibrated_reason = "they were not measured on scans with a resection cavity"
        is_cavity_unexpected = cavity_ml and not resolved_options.post_treatment
        provenance = Provenance(
            model=self.description.info,
            inputs=original.digests,
            scans={modality: scan.name for modality, scan in original.scans.items()},
            details=dict(original.files.details),
            settings=resolved_options,
            device=str(prediction.device),
            precision=str(prediction.precision).removeprefix("torch."),
            warnings=(
                *list_case_warnings(prepared, postprocessed.labels),
                *prediction.warnings,
                *postprocessed.warnings,
                *([_UNEXPECTED_CAVITY_WARNING.format(cavity_ml)] if is_cavity_unexpected else []),
            ),
            notes=(*prepared.notes, *coverage_notes, *filter(None, [self.cpu_fallback_reason])),
            transforms=as_transforms(prepared.transforms),
            trained_on=self.is_trained_on(prepared),
            whole_tumour_only=not contains_subregions(regions),
            enhancement_in_doubt=postprocessed.enhancement_in_doubt,
            candidates=postprocessed.candidates,
            midline=prepared.midline,
            calibration=self.description.calibration,
            input_kind=prepared.input_kind,
            unmeasured_input=uncalibrated_reason,
            seconds=round(time.perf_counter() - start_time, 3),
        )
        return Result(
            original.name,
            postprocessed.labels,
            original.grid,
            original.anchor.storage,
            provenance,
            postprocessed.probabilities,
            input_paths=tuple(original.files.paths),
        )

    def _run_predictor(
        self, prepared: PreparedCase, protocol: Protocol, progress: ProgressCallback
    ) -> Prediction:
        """Run the model, unless more scans are missing than it was trained to do without."""
        max_missing_scans = self.description.max_missing_scans
        if len(prepared.missing_modalities) > max_missing_scans:
            raise CfciError(
                f"There is no usable {' or '.join(prepared.missing_modalities)} scan, "
                f"and the model {self.description.info.name} "
                f"was not trained to do without {'so many' if max_missing_scans else 'one'}."
            )
        return self.predictor.predict(
            prepared, protocol, lambda fraction: progress("Running the network", 0.1 + 0.8 * fraction)
        )

    def is_trained_on(self, prepared: PreparedCase) -> bool | None:
        """Return whether the case matches a training fingerprint; None if those are unknown."""
        fingerprints = self.description.training_fingerprints
        return (
            None
            if fingerprints is None
            else bool(match_fingerprints([prepared.fingerprint], fingerprints).any())
        )
