"""Initialising a wider compact CFCI-Net from a trained one, after Net2Net (Chen et al. 2016)."""

import torch
from torch import Tensor

from cfci_core.errors import CfciError
from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.config import NetworkConfig

_OUTPUT_LAYERS = ("supervision.", "head.out.", "head.coarse.")
_INTERLEAVED_OUTPUTS = {".qkvs.": 3, ".qk.": 2}
"""Layers whose output axis interleaves this many projections."""
_NEW_OUTPUT_BIAS = -3.0
"""Much lower, and the Dice of patches without the region pushes the output down before it learns anything."""


def _map_channels(source_count: int, count: int, interleave: int = 1) -> Tensor:
    """Return the source index of each of `count` channels.

    The copies are spread evenly and in order, so concatenated tensors and normalisation groups stay aligned.
    """
    indices = torch.arange(count)
    return indices // interleave * source_count // count * interleave + indices % interleave


def _widen_tensor(name: str, tensor: Tensor, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Return the state-dict entry `name` expanded to `shape` by duplicating input and output channels."""
    if tensor.ndim > 1 and tensor.shape[1] != shape[1]:
        source_indices = _map_channels(tensor.shape[1], shape[1])
        # Copies of an input split its weight unevenly. The sum is kept, and their gradients differ.
        fractions = 0.05 + torch.rand(len(tensor), shape[1], *tensor.shape[2:], generator=generator)
        totals = torch.zeros_like(tensor).index_add_(1, source_indices, fractions)
        tensor = tensor[:, source_indices] * fractions / totals[:, source_indices]
    if tensor.shape == shape:
        return tensor
    if name.startswith(_OUTPUT_LAYERS):
        fill = _NEW_OUTPUT_BIAS if name.endswith("bias") else 0
        return torch.cat([tensor, tensor.new_full((shape[0] - len(tensor), *shape[1:]), fill)])
    interleave = next(
        (count for name_fragment, count in _INTERLEAVED_OUTPUTS.items() if name_fragment in name), 1
    )
    return tensor[_map_channels(len(tensor), shape[0], interleave)]


def widen_weights(
    weights: dict[str, Tensor], source: NetworkConfig, target: NetworkConfig
) -> dict[str, Tensor]:
    """Return weights for `target` that compute nearly the same function as `weights` do for `source`.

    Channels are duplicated. Convolutions keep their function exactly; attention, layer and group
    normalisation, and SCFF's convolution across channels keep it approximately.
    A new output starts at 5% everywhere.

    Args:
        weights: The state dict of a network built from `source`.
        source: The trained network's configuration.
        target: It may have greater `widths`, other `heads`, and a `cavity` output in addition.

    Raises:
        CfciError: `target` is narrower than `source`, or differs from it in another way.
    """
    overrides = target.model_dump(include={"widths", "heads", "cavity"})
    is_narrower = any(new < old for old, new in zip(source.widths, target.widths, strict=True))
    has_fixed_widths = source.widths != target.widths and (
        source.blocks == "paper" or source.fixed_input_size
    )
    if (
        source.model_copy(update=overrides) != target
        or is_narrower
        or has_fixed_widths
        or source.cavity > target.cavity
    ):
        raise CfciError(
            f"Cannot widen a {source.blocks} network of widths {source.widths} to {overrides}: "
            f"expected widths that are no smaller, no output removed, and for new widths a compact "
            f"network with token_grid = 0."
        )
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in CFCINet(target).state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    return {
        name: _widen_tensor(name, tensor.float(), shapes[name], generator)
        if tensor.is_floating_point()
        else tensor
        for name, tensor in weights.items()
    }
