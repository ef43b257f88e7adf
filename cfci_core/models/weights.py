"""Model files: safetensors files of float16 weights, with the model card in their metadata."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from cfci_core.errors import CfciError
from cfci_core.io import files
from cfci_core.models import authors_checkpoint, registry
from cfci_core.models.card import AuxiliaryCard, BaseCard, ModelCard, read_card_as
from cfci_core.network.cfci_net import CFCINet


@dataclass(frozen=True, eq=False)
class Model[CardT: BaseCard]:
    """A model card with its state dict."""

    card: CardT
    weights: dict[str, Tensor]

    def load_into[NetworkT: torch.nn.Module](self, network: NetworkT) -> NetworkT:
        """Load the weights into `network`, and return it in evaluation mode.

        Raises:
            CfciError: If a tensor is missing, unexpected or of the wrong shape.
        """
        expected_shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        actual_shapes = {name: tensor.shape for name, tensor in self.weights.items()}
        if mismatched := sorted(
            name
            for name in expected_shapes | actual_shapes
            if expected_shapes.get(name) != actual_shapes.get(name)
        ):
            raise CfciError(
                f"Model {self.card.name}: tensor {mismatched[0]} is "
                f"{actual_shapes.get(mismatched[0], 'missing')}, but its configuration expects "
                f"{expected_shapes.get(mismatched[0], 'no such tensor')}"
            )
        network.load_state_dict(self.weights)
        return network.eval()

    def build_network(self: "Model[ModelCard]") -> CFCINet:
        """Return a new float32 CFCI-Net with these weights, in evaluation mode."""
        return self.load_into(CFCINet(self.card.network))


def _attach_checksum[CardT: BaseCard](card: CardT, weights: dict[str, Tensor]) -> Model[CardT]:
    """Return a model whose card has the SHA-256 of `weights`, which must all be finite."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if not tensor.isfinite().all():
            raise CfciError(f"Model {card.name}: tensor {name} has values that are not finite")
        digest.update(name.encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return Model(card.model_copy(update={"weights_sha256": digest.hexdigest()}), weights)


def to_storage_dtype[CardT: BaseCard](card: CardT, weights: dict[str, Tensor]) -> Model[CardT]:
    """Return a model with `weights` as its file stores them: on the CPU, in float16, with a checksum.

    BatchNorm statistics keep their type, because the variances exceed the range of float16.

    Raises:
        CfciError: If a converted tensor is not finite.
    """
    converted = {
        name: (tensor.half() if tensor.is_floating_point() and ".running_" not in name else tensor)
        for name, tensor in weights.items()
    }
    return _attach_checksum(
        card, {name: tensor.detach().cpu().contiguous() for name, tensor in converted.items()}
    )


def save_model(model: Model, path: Path) -> None:
    """Write `model` to the safetensors file `path`, after converting it with `to_storage_dtype`."""
    model = to_storage_dtype(model.card, model.weights)
    files.write_atomically(
        path, safetensors.torch.save(model.weights, {"card": model.card.model_dump_json()})
    )


def _read_model[CardT: BaseCard](path: Path, card_type: type[CardT]) -> Model[CardT]:
    """Read a model file, and verify the checksum of its weights."""
    card = read_card_as(path, card_type)
    model = _attach_checksum(card, safetensors.torch.load(path.read_bytes()))
    if model.card.weights_sha256 != card.weights_sha256:
        raise CfciError(f"Cannot load {path}: its weights are damaged (their checksum differs)")
    return model


def load_model(name_or_file: str | Path = registry.DEFAULT_MODEL_NAME) -> Model[ModelCard]:
    """Load a segmentation model on the CPU.

    Args:
        name_or_file: A bundled model's name, a model file, a training run's directory, or the authors'
            checkpoint.

    Raises:
        CfciError: If the model does not exist, is corrupt, or has a newer format.
    """
    path = registry.locate_model(name_or_file)
    return (
        _attach_checksum(*authors_checkpoint.read_checkpoint(path))
        if registry.is_authors_checkpoint(path)
        else _read_model(path, ModelCard)
    )


def average_models(models: Sequence[Model[ModelCard]]) -> Model[ModelCard]:
    """Return a model with the mean of the weights of `models`, and all of their fingerprints.

    The mean is a working model only if all of them were trained from the same initial model.

    Raises:
        CfciError: If their network configurations differ.
    """
    first, *others = models
    if not others:
        return first
    if any(other.card.network != first.card.network for other in others):
        raise CfciError(
            f"Cannot average {', '.join(model.card.name for model in models)}: "
            "their network configurations differ."
        )
    weights = {
        name: torch.stack([model.weights[name].float() for model in models]).mean(0).to(tensor.dtype)
        for name, tensor in first.weights.items()
    }
    fingerprints = [
        fingerprint
        for model in models
        if model.card.training
        for fingerprint in model.card.training.fingerprints
    ]
    training = first.card.training and first.card.training.model_copy(
        update={"fingerprints": tuple(fingerprints)}
    )
    name = f"the mean of {', '.join(model.card.name for model in models)}"
    return _attach_checksum(first.card.model_copy(update={"name": name, "training": training}), weights)


def load_auxiliary_model(path: Path) -> Model[AuxiliaryCard]:
    """Load the auxiliary network's model file at `path`.

    Raises:
        CfciError: If the file is unreadable or corrupt.
    """
    return _read_model(path, AuxiliaryCard)
