"""Registration of a later visit to the baseline, and the check that both show the same head."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.midline import Midline
from cfci_core.errors import CfciError, Remedy
from cfci_core.geometry import Volume, resample
from cfci_core.modality import Modality
from cfci_core.preprocess.alignment import RegistrationImage, register_to_anchor
from cfci_core.preprocess.check_metrics import BlockDescriptorExtractor, CoarseCase, compute_similarity
from cfci_core.preprocess.prepare import PreparedCase

_MODALITY_PREFERENCE = (Modality.T1CE, Modality.T1, Modality.FLAIR, Modality.T2)  # sharpest first
_MIN_SIMILARITY_RATIO = 1.9
"""The value of `compute_similarity_ratio` below which two visits count as different heads."""


@dataclass(frozen=True, eq=False)
class VisitAnatomy:
    """The data of one visit that registration needs."""

    name: str
    coarse: CoarseCase
    thickness_mm: dict[Modality, int]
    """The largest voxel spacing of every usable scan, rounded."""
    midline: Midline

    @classmethod
    def from_prepared(cls, prepared: PreparedCase) -> "VisitAnatomy":
        """Extract the registration data from `prepared`."""
        original, usable_scans = prepared.original, prepared.stripped.scans
        thickness_mm = {m: round(float(original.scans[m].volume.grid.spacing.max())) for m in usable_scans}
        return cls(
            original.name,
            CoarseCase.from_normalised(prepared.normalised, usable_scans),
            thickness_mm,
            prepared.symmetry_plane,
        )

    def to_registration_image(self, modality: Modality) -> RegistrationImage:
        """Return the `modality` scan as registration input, with its z-scores shifted above 0."""
        coarse = self.coarse
        head = (coarse.scans[modality].clip(-3, 3) + 4) * coarse.masks[modality]
        return RegistrationImage.from_head(
            self.name, Volume(head, coarse.grid), Volume(coarse.brain, coarse.grid)
        )


def _rank_modality_pairs(baseline: VisitAnatomy, visit: VisitAnatomy) -> list[tuple[Modality, Modality]]:
    """Return the (baseline, visit) modality pairs to compare, thinnest slices first.

    Pairs of different modalities are returned only if the visits have no modality in common.
    """
    pairs = [
        (a, b)
        for a in _MODALITY_PREFERENCE
        for b in _MODALITY_PREFERENCE
        if a in baseline.thickness_mm and b in visit.thickness_mm
    ]
    same_modality_pairs = [(a, b) for a, b in pairs if a is b]
    return sorted(
        same_modality_pairs or pairs,
        key=lambda pair: max(baseline.thickness_mm[pair[0]], visit.thickness_mm[pair[1]]),
    )


def compute_similarity_ratio(baseline: VisitAnatomy, visit: VisitAnatomy, transform: NDArray) -> float:
    """Return how many times better a visit's texture matches the baseline than its mirror image does.

    The two hemispheres of a brain are about as similar as the brains of two people, so a different head gives
    about 1.

    Args:
        baseline: The first visit.
        visit: A later visit.
        transform: A 4×4 matrix from the world coordinates of `visit` to those of `baseline`.

    Returns:
        The highest ratio over the modality pairs, or 0 if the brains overlap too little to compare.
    """
    extractor, ratios = BlockDescriptorExtractor(baseline.coarse, baseline.midline), []
    for baseline_modality, visit_modality in _rank_modality_pairs(baseline, visit):
        resampled = resample(
            Volume(visit.coarse.scans[visit_modality], visit.coarse.grid.apply_transform(transform)),
            baseline.coarse.grid,
        )
        if (
            similarity := compute_similarity(
                extractor.extract(baseline.coarse.scans[baseline_modality]), extractor.extract(resampled)
            )
        ) is not None:
            ratios.append(float(np.exp(similarity[0] - similarity[1])))
    return max(ratios, default=0)


def register_visit(baseline: VisitAnatomy, visit: VisitAnatomy) -> NDArray:
    """Return the rigid 4×4 transform from the world coordinates of `visit` to those of `baseline`."""
    baseline_modality, visit_modality = _rank_modality_pairs(baseline, visit)[0]
    return register_to_anchor(
        baseline.to_registration_image(baseline_modality),
        visit.to_registration_image(visit_modality),
        stripped=True,
    )


def register_and_verify_visit(baseline: VisitAnatomy, visit: VisitAnatomy) -> NDArray:
    """Return the transform of `register_visit`, after verifying that both visits show the same head.

    Raises:
        CfciError: The visits show different heads, or one of them is mirrored.
    """
    transform = register_visit(baseline, visit)
    if compute_similarity_ratio(baseline, visit, transform) < _MIN_SIMILARITY_RATIO:
        raise CfciError(
            f"{visit.name} and {baseline.name} show different heads, or one of them is mirrored.",
            Remedy.INSIST,
        )
    return transform
