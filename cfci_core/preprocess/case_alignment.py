"""Selection of the scans of a case that need registration, and of the transforms to apply."""

__lazy_modules__ = ["cfci_core.preprocess.alignment"]

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.case import Case
from cfci_core.cases.midline import Midline
from cfci_core.geometry import Volume
from cfci_core.modality import Modality
from cfci_core.preprocess.alignment import (
    RegistrationImage,
    compute_brain_overlap,
    generate_alternative_transforms,
    register_to_anchor,
)
from cfci_core.preprocess.check_metrics import CoarseCase
from cfci_core.preprocess.normalise import NormalisedCase
from cfci_core.preprocess.prepared_case import PreparedCase
from cfci_core.preprocess.same_head import compute_match_logit, group_scans_by_head
from cfci_core.preprocess.scan_analysis import ScanAnalysis
from cfci_core.transforms import compute_max_displacement_mm

_MIN_DISPLACEMENT_MM = 1.5
_MIN_MASK_OVERLAP = 0.975
_MIN_RETRY_LOGIT = 1
"""Above the same-head check's 0, since trying several transforms gives a wrong scan several chances."""


def list_misaligned_scans(normalised: NormalisedCase, coarse: CoarseCase, case: Case) -> list[Modality]:
    """Return the skull-stripped scans whose texture or outline does not match the anchor scan's."""
    midline = Midline.from_brain_mask(Volume(normalised.brain, normalised.grid))
    anchor_mask = coarse.masks[case.anchor_modality]
    anchor_group = next(
        group for group in group_scans_by_head(coarse, midline)[0] if case.anchor_modality in group
    )
    return [
        modality
        for modality, mask in coarse.masks.items()
        if modality not in anchor_group
        or (mask & anchor_mask).sum() < _MIN_MASK_OVERLAP * min(mask.sum(), anchor_mask.sum())
    ]


class CaseAligner:
    """Registers the scans of one case to its anchor scan.

    Args:
        analysis: The cached analysis of the case.
        user_mask: A brain mask to use for all scans instead of the predicted ones.
        stripped: Whether all scans are skull-stripped.
    """

    def __init__(self, analysis: ScanAnalysis, user_mask: Volume | None, *, stripped: bool) -> None:
        self._case, self._user_mask, self._stripped = analysis.case, user_mask, stripped
        self._get_image = cache(
            lambda modality: RegistrationImage.from_head(
                analysis.case.scans[modality].name,
                analysis.get_image(modality),
                user_mask or analysis.require_brain_mask(modality),
            )
        )

    def _measure_displacement_mm(self, transform: NDArray) -> float:
        anchor = self._get_image(self._case.anchor_modality)
        return compute_max_displacement_mm(transform, np.eye(4), anchor.centre)

    def align(self, modalities: Sequence[Modality]) -> dict[Modality, NDArray]:
        """Register the `modalities` scans, and return the 4×4 world transforms of those that must move."""
        anchor = self._get_image(self._case.anchor_modality)
        moving = [self._get_image(modality) for modality in modalities]
        with ThreadPoolExecutor() as pool:
            estimated_transforms = list(
                pool.map(lambda scan: register_to_anchor(anchor, scan, stripped=self._stripped), moving)
            )
        transforms = {}
        for modality, scan, transform in zip(modalities, moving, estimated_transforms, strict=True):
            grid = self._case.scans[modality].volume.grid
            displacement_mm = self._measure_displacement_mm(transform)
            # Scans on one grid may already be aligned. A transform is then applied only if it moves the scan
            # by at least one slice and does not reduce the overlap of the brain masks.
            is_aligned = grid.matches(self._case.grid) and (
                displacement_mm < max(_MIN_DISPLACEMENT_MM, grid.spacing.max())
                or (
                    not (self._stripped or self._user_mask)
                    and compute_brain_overlap(anchor, scan, np.eye(4))
                    > compute_brain_overlap(anchor, scan, transform)
                )
            )
            if not is_aligned and (displacement_mm > _MIN_DISPLACEMENT_MM or not self._stripped):
                transforms[modality] = transform
        return transforms

    def realign(self, prepared: PreparedCase, modalities: Sequence[Modality]) -> dict[Modality, NDArray]:
        """Search again for every scan that would fail the same-head check.

        Args:
            prepared: The case under the transforms from `align`.
            modalities: The scans that may be moved.

        Returns:
            A new 4×4 world transform for every such scan that then matches. A scan that matches when
            mirrored is not searched, because no rigid transform can correct it.
        """
        coarse, midline = prepared.coarse, prepared.symmetry_plane
        groups, mirrored = group_scans_by_head(coarse, midline)
        references = next(group for group in groups if self._case.anchor_modality in group)
        anchor, transforms = self._get_image(self._case.anchor_modality), {}
        for modality in modalities:
            if modality in references or modality in mirrored:
                continue
            scan = self._get_image(modality)
            for transform in generate_alternative_transforms(anchor, scan):
                moved = Volume(scan.fine.data, scan.fine.grid.apply_transform(transform))
                if compute_match_logit(moved, coarse, references, midline) > _MIN_RETRY_LOGIT:
                    transforms[modality] = transform
                    break
        return transforms

    def list_notes(self, transforms: Mapping[Modality, NDArray]) -> list[str]:
        """Return a note for every transform that moves its scan by more than `_MIN_DISPLACEMENT_MM`."""
        return [
            f"{modality} was moved by up to {displacement_mm:.0f} mm onto {self._case.anchor_modality}."
            for modality, transform in transforms.items()
            if (displacement_mm := self._measure_displacement_mm(transform)) > _MIN_DISPLACEMENT_MM
        ]
