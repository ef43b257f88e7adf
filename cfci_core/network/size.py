"""Parameter and FLOP counts of a configuration, computed without allocating its weights."""

__lazy_modules__ = ["torch.utils.flop_counter"]

from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from cfci_core.modality import CHANNELS
from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.config import NetworkConfig


def count_parameters(config: NetworkConfig) -> int:
    """Return the number of parameters of `config`, counted as in the paper.

    The count excludes the position embedding. It includes the final layers of the published modality
    transformers, which cannot affect the output and are not built.
    """
    with torch.device("meta"):
        weights = CFCINet(config).named_parameters()
    built_count = sum(weight.numel() for name, weight in weights if not name.endswith("position"))
    width = config.widths[-1]
    omitted_count = 4 * (width * width + 3 * width) if config.mfi and config.blocks == "paper" else 0
    return built_count + omitted_count


@cache
def count_flops(config: NetworkConfig, side: int = 128) -> int:
    """Return the floating-point operations of one forward pass over a cube.

    Convolutions, matrix products and attention are counted, with a multiply-add as two operations.

    Args:
        config: The network to measure.
        side: The cube's side length in voxels, unless `config` fixes the input size.
    """
    with torch.device("meta"):
        network = CFCINet(config).eval()
        image = torch.empty(1, len(CHANNELS), *[config.fixed_input_size or side] * 3)
    with FlopCounterMode(display=False) as counter:
        network(image)
    return counter.get_total_flops()
