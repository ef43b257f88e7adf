"""The interface through which `Segmenter` runs any model."""

import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from cfci_core.cases.protocol import Protocol
from cfci_core.labels import Channel
from cfci_core.models.description import ModelDescription
from cfci_core.preprocess.normalise import NormalisedCase
from cfci_core.preprocess.prepare import PreparedCase


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's voxel probabilities for one case.

    Attributes:
        logits: An (x, y, z) tensor on `normalised.grid` for ET, TC, WT and, if the model has one, the cavity.
            They are the log-odds of the probabilities, so that postprocessing can apply a temperature, and
            needs the sigmoid only around the tumour.
        normalised: The case's z-scores and brain mask on the model's grid.
        device: Where the model ran.
        precision: The dtype that it ran in.
        warnings: One for each fallback that was needed.
    """

    logits: Mapping[Channel, Tensor]
    normalised: NormalisedCase
    device: torch.device
    precision: torch.dtype
    warnings: tuple[str, ...] = ()


@typing.runtime_checkable
class Predictor(typing.Protocol):
    """A model that is loaded on a device. Its architecture and channel order are its own concern."""

    description: ModelDescription
    device: torch.device

    def predict(
        self, prepared: PreparedCase, protocol: Protocol, progress: Callable[[float], None]
    ) -> Prediction:
        """Run the model on `prepared`.

        Args:
            prepared: Aligned, skull-stripped and checked scans.
            protocol: `description.protocol`, with the user's changes.
            progress: Called with the completed fraction of the forward passes.

        Raises:
            CfciError: There is too little memory, or the model's output is not finite.
        """
        ...

    def warm_up(self) -> None:
        """Do in advance whatever would make the first prediction slower than later ones."""
        ...
