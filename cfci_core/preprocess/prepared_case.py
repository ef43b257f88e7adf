"""A case that is ready for the network, with the record of how it was prepared."""

from dataclasses import dataclass
from functools import cached_property

import torch
from numpy.typing import NDArray

from cfci_core.cases.calibration import InputKind
from cfci_core.cases.case import Case
from cfci_core.cases.midline import Midline
from cfci_core.cases.protocol import Protocol
from cfci_core.geometry import Volume
from cfci_core.modality import Modality
from cfci_core.models.fingerprint import compute_fingerprint
from cfci_core.preprocess.check_metrics import CoarseCase
from cfci_core.preprocess.normalise import NormalisedCase, normalise

_MAX_CURATED_SPACING_MM = 1.5


@dataclass(frozen=True, eq=False)
class PreparedCase:
    """A case after alignment, skull stripping and normalisation."""

    original: Case
    """The case as read."""
    transforms: dict[Modality, NDArray]
    """For every scan that was moved, the 4×4 matrix from its world coordinates to the anchor scan's."""
    stripped: Case
    """The aligned, skull-stripped case, without excluded scans."""
    normalised: NormalisedCase
    """The network input under the default protocol."""
    coarse: CoarseCase
    """The 2 mm scans that the input checks use."""
    is_masked: bool
    """Whether preparation applied a brain mask, either predicted or user-supplied."""
    symmetry_plane: Midline
    notes: tuple[str, ...]
    """Messages about routine steps."""
    failed_checks: tuple[str, ...] = ()
    """The messages of the input checks that failed."""
    exclusion_reasons: tuple[str, ...] = ()
    """The reasons why scans of `original` are not in `stripped`."""

    @property
    def missing_modalities(self) -> tuple[Modality, ...]:
        """The modalities that are absent or were excluded."""
        return tuple(modality for modality in Modality if modality not in self.stripped.scans)

    @property
    def midline(self) -> Midline | None:
        """The symmetry plane, or None if the anchor scan's header does not define left and right."""
        return self.symmetry_plane if self.original.anchor.storage.has_orientation else None

    @property
    def is_modified(self) -> bool:
        """Whether preparation moved a scan or applied a brain mask."""
        return bool(self.transforms) or self.is_masked

    @property
    def aligned(self) -> Case:
        """The original case with `transforms` applied, not skull-stripped."""
        return self.original.apply_transforms(self.transforms)

    @property
    def brain(self) -> Volume:
        """The boolean brain mask, on the 1 mm grid of `normalised`."""
        return Volume(self.normalised.brain, self.normalised.grid)

    @cached_property
    def fingerprint(self) -> str:
        """The fingerprint of the normalised scans, which identifies cases that a model was trained on."""
        return compute_fingerprint(self.normalised.image, self.normalised.brain)

    def normalise_for(self, protocol: Protocol) -> NormalisedCase:
        """Return the network input under `protocol`, reusing `normalised` if it is equivalent."""
        input_keys = ("orientation", "normalisation", "cover")
        if all(getattr(protocol, key) == getattr(Protocol(), key) for key in input_keys):
            return self.normalised
        return normalise(self.stripped, protocol, self.normalised.image.device)

    @property
    def input_kind(self) -> InputKind:
        """The calibration category: curated if complete, unmodified and thin-sliced, otherwise clinical."""
        max_spacing_mm = max(scan.volume.grid.spacing.max() for scan in self.original.scans.values())
        is_clinical = self.is_modified or self.missing_modalities or max_spacing_mm > _MAX_CURATED_SPACING_MM
        return InputKind.CLINICAL if is_clinical else InputKind.CURATED

    @property
    def uncalibrated_reason(self) -> str | None:
        """The reason why a model's confidence calibration does not apply to this case, or None."""
        if self.original.is_synthetic:
            return "the case is synthetic"
        if Modality.FLAIR in self.missing_modalities:
            return "they were not measured without FLAIR"
        return "they were not measured on scans that fail the input checks" if self.failed_checks else None


def build_inputs(case: Case, device: torch.device) -> tuple[NormalisedCase, CoarseCase]:
    """Return the inputs of the network and of the checks, under the default protocol."""
    normalised = normalise(case, Protocol(), device)
    return normalised, CoarseCase.from_normalised(normalised, case.scans)
