"""The interface between the training loop and a network with its data."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from cfci_core.models.auxiliary_networks import build_auxiliary_network
from cfci_core.models.card import ModelCard
from cfci_core.models.device import select_precision
from cfci_core.models.weights import Model
from cfci_core.network.cfci_net import CFCINet
from cfci_core.train.cache import CachedCase
from cfci_core.train.loss import Objective
from cfci_core.train.patches import Batch, PatchDataset
from cfci_core.train.recipe import AuxiliaryRecipe, BaseRecipe, Recipe
from cfci_core.train.runtime import RuntimeConfig
from cfci_core.train.state import TRAINING_CASES_KEY, State, add_default_settings, upgrade_from_format_1


class Task(ABC):
    """A network with its training data and loss.

    A batch is a named tuple of tensors whose first element is the network's input.
    """

    recipe: BaseRecipe
    network: nn.Module
    batch_size: int
    case_count: int

    @abstractmethod
    def build_dataset(self, rank: int = 0, process_count: int = 1) -> Dataset:
        """Return the batches of the process `rank`, indexed by step.

        Each batch must be a pure function of seed, rank and step, so that a run resumes exactly.
        """

    def build_loader(
        self, first_step: int, rank: int, process_count: int, runtime_config: RuntimeConfig
    ) -> Iterable[Any]:
        """Return an endless iterable of the batches of the process `rank`, starting at `first_step`."""
        return DataLoader(
            self.build_dataset(rank, process_count),
            batch_size=None,
            sampler=itertools.count(first_step),
            num_workers=runtime_config.worker_count,
            pin_memory=runtime_config.device.type == "cuda",
        )

    @abstractmethod
    def compute_loss(self, output: Any, batch: Any) -> Tensor:
        """Return the scalar loss of the `output` that `forward` gave for `batch`."""

    @abstractmethod
    def get_identity(self) -> dict[str, object]:
        """Return the settings that must not change when a run resumes.

        The keys are stored in training states, and appear in the error message for a mismatch.
        """

    def upgrade_state(self, state: State) -> State:
        """Return the saved `state` converted to the current format."""
        return state

    def forward(self, network: nn.Module, image: Tensor) -> Any:
        """Run `network`, which is this task's network or its distributed wrapper, on `image`."""
        return network(image)

    def get_precision(self, device: torch.device) -> torch.dtype:
        """Return the autocast dtype for training on `device`."""
        return select_precision(device)


class AuxiliaryTask(Task):
    """The base task of the auxiliary networks, whose training cases have the digests `case_digests`."""

    recipe: AuxiliaryRecipe

    def __init__(self, recipe: AuxiliaryRecipe, case_digests: Sequence[str]) -> None:
        self.recipe, self._digests = recipe, sorted(case_digests)
        self.batch_size, self.case_count = recipe.batch, len(case_digests)
        torch.manual_seed(recipe.seed)
        self.network = build_auxiliary_network(recipe.network)

    @override
    def get_identity(self) -> dict[str, object]:
        recipe = self.recipe.model_dump(mode="json", exclude={"description", "credit"})
        return recipe | {TRAINING_CASES_KEY: self._digests}


class TumourTask(Task):
    """The training task of CFCI-Net, on patches of cached cases.

    Args:
        recipe: The network and its training settings.
        cases: The training cases.
        parent: The model that provides the initial weights. None initialises them randomly.
        held_out: The validation fold of the same input cases, which upgrading a format-1 state requires.
    """

    recipe: Recipe

    def __init__(
        self,
        recipe: Recipe,
        cases: Sequence[CachedCase],
        parent: Model[ModelCard] | None = None,
        held_out: Sequence[CachedCase] = (),
    ) -> None:
        self.recipe, self.cases, self.parent, self.held_out = recipe, cases, parent, held_out
        self.batch_size, self.case_count = recipe.sampling.batch, len(cases)
        torch.manual_seed(recipe.seed)
        self.network = parent.build_network().train() if parent else CFCINet(recipe.network)
        self._objective = Objective(recipe.loss, recipe.network.output_channels)

    @override
    def build_dataset(self, rank: int = 0, process_count: int = 1) -> PatchDataset:
        return PatchDataset(self.cases, self.recipe, rank, process_count)

    @override
    def build_loader(
        self, first_step: int, rank: int, process_count: int, runtime_config: RuntimeConfig
    ) -> Iterable[Batch]:
        """Build the batches on a CUDA device itself, because CPU workers cannot keep up with it."""
        if runtime_config.device.type != "cuda":
            return super().build_loader(first_step, rank, process_count, runtime_config)
        patches = PatchDataset(self.cases, self.recipe, rank, process_count, runtime_config.device)
        return map(patches.__getitem__, itertools.count(first_step))

    @override
    def upgrade_state(self, state: State) -> State:
        state = add_default_settings(state)
        return upgrade_from_format_1(state, self.cases, self.held_out) if state["format"] == 1 else state

    @override
    def forward(self, network: nn.Module, image: Tensor) -> list[Tensor]:
        return network(image, supervise=True)

    @override
    def compute_loss(self, output: list[Tensor], batch: Batch) -> Tensor:
        return self._objective(output, batch.target, batch.is_known)

    @override
    def get_precision(self, device: torch.device) -> torch.dtype:
        if device.type == "cpu" and self.recipe.sampling.patch <= 2 * self.recipe.network.stride:
            return torch.float32  # oneDNN's bfloat16 weight gradients are wrong on a 2³ grid
        return super().get_precision(device)

    @override
    def get_identity(self) -> dict[str, object]:
        recipe_keys = {"seed", "network", "sampling", "augmentation", "optimiser", "loss", "budget"}
        return {
            **self.recipe.model_dump(mode="json", include=recipe_keys),
            **self.recipe.model_dump(mode="json", include={"protocol": {"orientation", "normalisation"}}),
            TRAINING_CASES_KEY: sorted(case.digest for case in self.cases),
            "starting weights": self.parent.card.weights_sha256 if self.parent else None,
        }
