"""Selection and loading of the training and validation cases of a run."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch
from platformdirs import user_cache_path

from cfci_core.cases.case import read_brain_mask
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options, Transforms
from cfci_core.cases.protocol import Protocol
from cfci_core.errors import CfciError
from cfci_core.export.images import get_prepared_paths
from cfci_core.labels import Convention
from cfci_core.train.cache import CachedCase, load_cached_case
from cfci_core.train.split import assign_patient_ids, read_same_patients, split_fold


def find_brain_mask_file(directory: Path | None, case_name: str) -> Path | None:
    """Return the mask that `cfci segment --prepared` wrote for `case_name` in `directory`, or None."""
    path = directory and get_prepared_paths(directory / case_name)[0]
    return path if path and path.is_file() else None


@dataclass(frozen=True)
class Split:
    """The cached training and validation cases of a run, with a description for the model's card."""

    training: list[CachedCase]
    validation: list[CachedCase]
    description: str
    is_fold: bool = False
    """Whether the validation cases are a fold of the input cases rather than a separate set."""


@dataclass(frozen=True)
class TrainingData:
    """The cases of a training run, and the settings for loading and splitting them."""

    cases: Sequence[CaseFiles]
    validation: Sequence[CaseFiles] = ()
    """A separate validation set. If it is empty, one fold of `cases` is held out."""
    fold_index: int = 0
    fold_count: int = 5
    """A value of 1 holds out nothing."""
    convention: Convention | None = None
    cache_directory: Path | None = None
    insist: bool = False
    same_patients_path: Path | None = None
    """A table of cases that belong to one patient, where neither their names nor their scans show it."""
    brain_mask_directory: Path | None = None
    """A directory of masks that replace the predicted brain masks."""
    training_only_fingerprints: Sequence[str] = ()
    """Fingerprints of patients that no fold holds out, unless the fold would otherwise be empty."""
    transforms: Mapping[str, Transforms] = field(default_factory=dict)
    """Transforms by case name, which replace the automatic registration."""

    def build_options(self, case_name: str) -> Options:
        """Return the preparation options of the case `case_name`."""
        mask_path = find_brain_mask_file(self.brain_mask_directory, case_name)
        return Options(
            insist=self.insist,
            allow_missing=True,
            brain_mask=read_brain_mask(mask_path) if mask_path else None,
            transforms=self.transforms.get(case_name, {}),
        )

    def _load_cases(
        self, sources: Sequence[CaseFiles], protocol: Protocol, progress: Callable[[int, int], None]
    ) -> list[CachedCase]:
        """Return the cache entries of `sources` in order, building the missing ones in parallel."""
        sources = [source.with_convention(self.convention) for source in sources]
        if unlabelled_names := [source.name for source in sources if source.label_path is None]:
            raise CfciError(
                f"{len(unlabelled_names)} cases have no label file: {', '.join(unlabelled_names[:5])}"
            )
        cache_directory = self.cache_directory or user_cache_path("cfci-viewer") / "training"
        cases: list[CachedCase] = []

        def load_entry(source: CaseFiles) -> CachedCase:
            return load_cached_case(source, protocol, cache_directory, self.build_options(source.name))

        pool = ThreadPoolExecutor(min(torch.get_num_threads(), 16))
        try:
            for case in pool.map(load_entry, sources):
                cases.append(case)
                progress(len(cases), len(sources))
        finally:
            pool.shutdown(cancel_futures=True)
        return cases

    def split(
        self, protocol: Protocol, progress: Callable[[int, int], None] = lambda done, total: None
    ) -> Split:
        """Load the cases through the cache, and split them into training and validation sets.

        Args:
            protocol: Provides the orientation and the normalisation.
            progress: Called with the number of loaded cases and the total.

        Raises:
            CfciError: The fold index is out of range, a case has no label file, a patient is in both sets, or
                there are too few cases for the fold.
        """
        if not 0 <= self.fold_index < self.fold_count:
            raise CfciError(
                f"fold is {self.fold_index}; with {self.fold_count} folds, "
                f"expected 0 to {self.fold_count - 1}"
            )
        same_patient_groups = read_same_patients(self.same_patients_path) if self.same_patients_path else []
        cases = self._load_cases(self.cases, protocol, progress)
        if self.validation:
            validation_cases = self._load_cases(self.validation, protocol, progress)
            patient_ids = assign_patient_ids([*cases, *validation_cases], same_patient_groups)
            for case, patient_id in zip(validation_cases, patient_ids[len(cases) :], strict=True):
                if patient_id in patient_ids[: len(cases)]:
                    training_source = cases[patient_ids.tolist().index(patient_id)].source
                    raise CfciError(
                        f"The validation case {case.source.name} is the same patient as the "
                        f"training case {training_source.name} in {training_source.directory}. Remove one."
                    )
            return Split(cases, validation_cases, "a separate validation folder")
        if self.fold_count == 1:
            return Split(cases, [], "no validation")
        training_cases, validation_cases = split_fold(
            cases, self.fold_index, self.fold_count, same_patient_groups, self.training_only_fingerprints
        )
        if self.training_only_fingerprints and not validation_cases:
            training_cases, validation_cases = split_fold(
                cases, self.fold_index, self.fold_count, same_patient_groups
            )
        if not training_cases or not validation_cases:
            raise CfciError(
                f"{len(cases)} cases are too few for fold {self.fold_index} of {self.fold_count}. "
                f"Use --folds 1 to train on them all."
            )
        return Split(
            training_cases,
            validation_cases,
            f"fold {self.fold_index} of {self.fold_count}, by patient",
            is_fold=True,
        )
