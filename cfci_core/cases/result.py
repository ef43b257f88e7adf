"""The segmentation of one case: predicted, manual or both. This module must not import torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.calibration import Estimator
from cfci_core.cases.candidates import Candidate
from cfci_core.cases.case import Case
from cfci_core.cases.midline import Midline
from cfci_core.cases.provenance import ModelInfo, Provenance
from cfci_core.geometry import Box, Grid, compute_bounding_box, crop_or_pad
from cfci_core.io.nifti import StorageLayout
from cfci_core.labels import (
    DISPLAY_NAMES,
    Label,
    Region,
    compute_region_mask,
    contains_subregions,
    derive_region_values,
    list_regions,
)
from cfci_core.schema import Schema

POST_TREATMENT_REASON = "the tumour may have been treated"


class RegionStatistics(Schema):
    """One region's measurements; None where unknown. docs/confidence.md defines each field."""

    volume_ml: float | None = None
    confidence: float | None = None
    uncertain_share: float | None = None
    side: str | None = None
    expected_dice: float | None = None
    volume_interval_ml: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Probabilities:
    """The probabilities of the `NESTED_REGIONS` regions within `box`. They are 0 outside it."""

    box: Box
    nested: Mapping[Region, NDArray[np.float32]]
    """An array with the shape of `box` for each of ET, TC and WT."""

    def __getitem__(self, region: Region) -> NDArray[np.float32]:
        """Return the probability of any region, including NCR and ED."""
        return derive_region_values(self.nested, region)

    def crop(self, box: Box) -> "Probabilities":
        """Return the probabilities within another `box` of the same grid."""
        start = [new.start - old.start for new, old in zip(box, self.box, strict=True)]
        shape = [axis_slice.stop - axis_slice.start for axis_slice in box]
        return Probabilities(
            box, {region: crop_or_pad(values, start, shape) for region, values in self.nested.items()}
        )


@dataclass(frozen=True, eq=False)
class Result:
    """Labels on a case's grid, with their provenance. `statistics` and `lesions` measure them."""

    case_name: str
    labels: NDArray[np.uint8]
    """`Label` values on `grid`, which is the anchor scan's (normally T1ce) reoriented to RAS."""
    grid: Grid
    storage: StorageLayout
    """The anchor file's voxel order and header geometry, which exported label files reproduce."""
    origin: Provenance
    probabilities: Probabilities | None = None
    original_labels: NDArray[np.uint8] | None = None
    """The labels before any manual correction; None if no correction has been applied."""
    recorded_statistics: dict[Region, RegionStatistics] | None = None
    """Stored statistics of the uncorrected labels, for results whose probabilities were not saved."""
    was_edited_before_loading: bool = False
    """Whether the labels were read from a file that had already been corrected."""
    input_paths: tuple[Path, ...] = ()
    """The case's input files, which writing this result must never overwrite."""

    @cached_property
    def is_edited(self) -> bool:
        """Whether the labels were corrected manually, either since or before they were loaded."""
        is_changed = self.original_labels is not None and not np.array_equal(
            self.labels, self.original_labels
        )
        return is_changed or self.was_edited_before_loading

    @classmethod
    def from_labels(
        cls, case: Case, labels: NDArray[np.uint8], name: str, regions: Collection[Region] = tuple(Region)
    ) -> "Result":
        """Create a result from labels that none of this program's models produced.

        Args:
            case: The case that the labels belong to.
            labels: `Label` values of shape `case.grid.shape`.
            name: The labels' source, such as a file name.
            regions: The regions that the labels define.
        """
        anchor = case.anchor
        provenance = Provenance(
            model=ModelInfo(name=name),
            inputs=case.digests,
            details=dict(case.files.details),
            warnings=case.notes,
            whole_tumour_only=not contains_subregions(regions),
            midline=Midline.from_brain_mask(anchor.tissue_mask) if anchor.storage.has_orientation else None,
        )
        return cls(
            case.name, labels, case.grid, anchor.storage, provenance, input_paths=tuple(case.files.paths)
        )

    def with_provenance(self, **changes: object) -> "Result":
        """Return a copy in which `changes` replace fields of `origin`."""
        return replace(self, origin=self.origin.model_copy(update=changes))

    def with_corrected_labels(self, labels: NDArray[np.uint8]) -> "Result":
        """Return a copy with new `labels`, keeping the uncorrected ones in `original_labels`."""
        return replace(
            self,
            labels=labels,
            original_labels=self.labels if self.original_labels is None else self.original_labels,
        )

    @cached_property
    def box(self) -> Box | None:
        """The bounding box of all non-zero labels, or None if there are none."""
        return compute_bounding_box(self.labels)

    @cached_property
    def has_tumour(self) -> bool:
        """Whether any voxel is labelled as tumour. A resection cavity is not tumour."""
        return self.box is not None and bool(compute_region_mask(self.labels[self.box], Region.WT).any())

    @cached_property
    def candidates(self) -> tuple[Candidate, ...]:
        """The doubtful findings that await review: those of which less than half has been labelled since."""
        return tuple(
            candidate
            for candidate in self.origin.candidates
            if candidate.is_on_grid(self.grid)
            and (self.labels[candidate.box][candidate.decode_labels() > 0] > 0).mean() < 0.5
        )

    def accept_candidate(self, candidate: Candidate) -> "Result":
        """Return a corrected copy in which the unlabelled voxels of `candidate` have its labels."""
        labels = self.labels.copy()
        np.copyto(labels[candidate.box], candidate.decode_labels(), where=labels[candidate.box] == 0)
        return self.with_corrected_labels(labels)

    @property
    def regions(self) -> tuple[Region, ...]:
        """The regions that the labels define: all five, or WT only."""
        return list_regions(with_subregions=not self.origin.whole_tumour_only)

    @property
    def label_titles(self) -> dict[Label, str]:
        """The display name of each label that this result can contain."""
        if contains_subregions(self.regions):
            return {label: DISPLAY_NAMES[label.name] for label in Label if label}
        return {Label.ED: DISPLAY_NAMES[Region.WT], Label.CAVITY: DISPLAY_NAMES[Label.CAVITY.name]}

    @property
    def estimator(self) -> Estimator | None:
        """The estimator of expected Dice and volume intervals, or None if there is a `no_estimate_reason`."""
        calibration = self.origin.calibration
        return (
            None
            if self.no_estimate_reason or not calibration
            else calibration.estimators[self.origin.input_kind]
        )

    @property
    def no_estimate_reason(self) -> str | None:
        """The reason why expected Dice and volume intervals are unavailable, if they are."""
        if self.is_edited:
            return "the labels were edited"
        if self.origin.calibration is None:
            return "the model is not calibrated" if self.origin.settings else "no single model made it"
        if self.origin.settings and self.origin.settings.post_treatment:
            return POST_TREATMENT_REASON
        input_kind = self.origin.input_kind
        missing_estimator_reason = (
            None if input_kind in self.origin.calibration.estimators else input_kind.missing_estimator_reason
        )
        return (
            self.origin.unmeasured_input
            or missing_estimator_reason
            or (None if self.has_tumour else "no tumour was found")
        )
