"""The bundled auxiliary networks: the brain-mask U-Net and the scan-type classifier.

They run on the CPU in float32, so that results agree across machines.
"""

from functools import cache
from pathlib import Path

import torch
from torch import nn

from cfci_core.bundled import AUXILIARY_NETWORKS_DIRECTORY
from cfci_core.modality import Modality
from cfci_core.models import registry
from cfci_core.models.card import AuxiliaryCard, read_card_as
from cfci_core.models.weights import load_auxiliary_model
from cfci_core.network.blocks import fold_batch_norms
from cfci_core.network.classifier import Classifier
from cfci_core.network.config import AuxiliaryConfig
from cfci_core.network.unet import UNet

SCAN_TYPES = (*Modality, "other")
"""The classes of the scan-type network, in output order."""


def build_auxiliary_network(config: AuxiliaryConfig) -> nn.Module:
    """Return an untrained network of the kind and size that `config` specifies."""
    return UNet(config) if config.kind == "brain-mask" else Classifier(config, len(SCAN_TYPES))


def _get_model_path(kind: str) -> Path:
    return AUXILIARY_NETWORKS_DIRECTORY / f"{kind}{registry.MODEL_SUFFIX}"


@cache
def read_bundled_card(kind: str) -> AuxiliaryCard:
    """Return the card of the bundled network `kind`: "brain-mask" or "scan-type" (cached)."""
    return read_card_as(_get_model_path(kind), AuxiliaryCard)


@cache
def load_bundled_network(kind: str) -> tuple[nn.Module, AuxiliaryConfig]:
    """Return the bundled network `kind`, ready for inference, and its configuration (cached).

    Args:
        kind: "brain-mask" or "scan-type".
    """
    model = load_auxiliary_model(_get_model_path(kind))
    network = model.load_into(build_auxiliary_network(model.card.network))
    fold_batch_norms(network)
    return network.to(memory_format=torch.channels_last_3d), model.card.network
