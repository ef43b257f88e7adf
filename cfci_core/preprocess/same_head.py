"""The check that all scans of a case show the same head, aligned and unmirrored."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from scipy.sparse.csgraph import connected_components

from cfci_core.cases.case import Case
from cfci_core.cases.midline import Midline
from cfci_core.geometry import Volume, resample
from cfci_core.modality import Modality
from cfci_core.preprocess.check_metrics import (
    BlockDescriptorExtractor,
    CoarseCase,
    compute_similarity,
    read_check_thresholds,
    standardise_intensities,
)
from cfci_core.preprocess.finding import Finding, format_scan_names


def group_scans_by_head(coarse: CoarseCase, midline: Midline) -> tuple[list[list[Modality]], set[Modality]]:
    """Group a case's scans by the head that they show.

    Args:
        coarse: The aligned, skull-stripped scans.
        midline: The plane about which scans are mirrored for comparison.

    Returns:
        The groups of modalities, and the modalities that match another scan when mirrored.
    """
    modalities, extractor = list(coarse.scans), BlockDescriptorExtractor(coarse, midline)
    descriptors = [extractor.extract(coarse.scans[modality]) for modality in modalities]
    is_same_head, mirrored = np.eye(len(modalities), dtype=bool), set()
    for i, j in combinations(range(len(modalities)), 2):
        similarity = compute_similarity(descriptors[i], descriptors[j])
        is_same_head[i, j] = (
            similarity is None or read_check_thresholds().compute_same_head_logit(similarity) > 0
        )
        if similarity is not None and read_check_thresholds().compute_same_head_logit(similarity[::-1]) > 0:
            mirrored |= {modalities[i], modalities[j]}
    group_labels = connected_components(is_same_head)[1]
    return [
        [
            modality
            for modality, scan_group in zip(modalities, group_labels, strict=True)
            if scan_group == group_label
        ]
        for group_label in set(group_labels)
    ], mirrored


def compute_match_logit(
    image: Volume, coarse: CoarseCase, references: Sequence[Modality], midline: Midline
) -> float:
    """Return the highest logit that `image` shows the same head, in the same pose, as a reference scan.

    Args:
        image: Intensities with the background at 0, on any grid.
        coarse: The aligned, skull-stripped scans.
        references: The scans of `coarse` to compare with.
        midline: The plane about which `image` is mirrored for comparison.

    Returns:
        The logit, or -inf if `image` overlaps no reference enough to be compared.
    """
    values, extractor = resample(image, coarse.grid), BlockDescriptorExtractor(coarse, midline)
    descriptors = extractor.extract(standardise_intensities(values, coarse.brain & (values > 0)))
    similarities = (compute_similarity(extractor.extract(coarse.scans[m]), descriptors) for m in references)
    compute_logit = read_check_thresholds().compute_same_head_logit
    return max((compute_logit(value) for value in similarities if value is not None), default=-np.inf)


def check_same_head(coarse: CoarseCase, case: Case, midline: Midline) -> Iterator[Finding]:
    """Yield a finding for every group of scans that does not match the largest group."""
    groups, mirrored = group_scans_by_head(coarse, midline)
    anchor = case.anchor_modality
    # Registering the other scans to a mismatched anchor may have misaligned them with one another.
    if [anchor] in groups:
        groups = [[anchor], *filter(None, [[modality for modality in case.scans if modality is not anchor]])]
    main_group, *other_groups = sorted(groups, key=lambda group: (-len(group), anchor not in group))
    for group in other_groups:
        cause = "is mirrored" if mirrored & set(group) else "shows another head, or is mirrored or distorted"
        if len(group) < len(main_group):
            yield Finding(
                f"{format_scan_names(case, *group)} does not match the other scans: it {cause}.", tuple(group)
            )
        else:
            text = (
                f"{format_scan_names(case, *group)} and {format_scan_names(case, *main_group)} "
                f"do not match: one side {cause}."
            )
            yield Finding(text, (*group, *main_group))
