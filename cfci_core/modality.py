"""The four MRI contrasts."""

from collections.abc import Collection
from enum import StrEnum
from itertools import combinations


class Modality(StrEnum):
    """An MRI contrast. `T1CE` is T1-weighted with contrast agent."""

    T1 = "T1"
    T1CE = "T1ce"
    T2 = "T2"
    FLAIR = "FLAIR"


CHANNELS = (Modality.T1, Modality.T2, Modality.T1CE, Modality.FLAIR)
"""The order of the network's input channels."""


def list_missing_modality_sets(max_missing_count: int) -> list[tuple[Modality, ...]]:
    """List the sets of 1 to `max_missing_count` modalities whose absence still allows segmentation."""
    candidate_sets = (
        subset for count in range(1, max_missing_count + 1) for subset in combinations(Modality, count)
    )
    return [missing for missing in candidate_sets if has_sufficient_modalities(set(Modality) - set(missing))]


def has_sufficient_modalities(present: Collection[Modality]) -> bool:
    """Return whether a tumour can be segmented from `present`: FLAIR, or all three other modalities."""
    return Modality.FLAIR in present or len(present) == len(Modality) - 1
