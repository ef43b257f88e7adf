"""Patient-level splitting of cases into training and validation sets."""

from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from cfci_core.discovery.subjects import group_by_subject
from cfci_core.io import tables
from cfci_core.models.fingerprint import match_fingerprints
from cfci_core.train.cache import CachedCase


def read_same_patients(path: Path) -> list[set[str]]:
    """Read a table with a header in which each row names cases of one patient, and return a set per row."""
    return [{name.strip() for name in row.values()} - {""} for row in tables.read_csv(path)]


def assign_patient_ids(
    cases: Sequence[CachedCase], same_patient_groups: Iterable[Collection[str]] = ()
) -> NDArray:
    """Return an integer patient ID for each of `cases`.

    An ID is shared by the visits of one subject, by renamed copies of a case, and by the case names in each
    of `same_patient_groups`.
    """
    fingerprints = [case.fingerprint for case in cases]
    adjacency = match_fingerprints(fingerprints, fingerprints)
    names = np.array([case.source.name for case in cases])
    subjects = [
        {visit.name for visit in subject.visits}
        for subject in group_by_subject(case.source for case in cases)
    ]
    for group in (*subjects, *same_patient_groups):
        members = np.flatnonzero(np.isin(names, list(group)))
        adjacency[np.ix_(members, members)] = True
    return connected_components(adjacency)[1]


def split_fold(
    cases: Sequence[CachedCase],
    fold_index: int,
    fold_count: int,
    same_patient_groups: Iterable[Collection[str]] = (),
    training_only_fingerprints: Sequence[str] = (),
) -> tuple[list[CachedCase], list[CachedCase]]:
    """Return the training and the validation cases of one cross-validation fold.

    The split does not depend on the cases' names or order, nor on the recipe's seed.

    Args:
        cases: All cases.
        fold_index: The fold to hold out, from 0.
        fold_count: The number of folds.
        same_patient_groups: Sets of case names that each belong to one patient.
        training_only_fingerprints: Patients with these fingerprints are always in the training set.
    """
    cases = sorted(cases, key=lambda case: case.digest)
    patient_ids = assign_patient_ids(cases, same_patient_groups)
    is_training_only = match_fingerprints(
        [case.fingerprint for case in cases], training_only_fingerprints
    ).any(1)
    is_validation = np.isin(
        patient_ids, np.setdiff1d(patient_ids, patient_ids[is_training_only])[fold_index::fold_count]
    )
    return list(compress(cases, ~is_validation)), list(compress(cases, is_validation))
