"""The scan-type network: a small residual encoder, modelled on MONAI's `Classifier`."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from cfci_core.network.blocks import build_dense_block
from cfci_core.network.config import AuxiliaryConfig


def build_encoder_levels(config: AuxiliaryConfig) -> nn.ModuleList:
    """Return one block per width of `config`, each of which halves the resolution.

    The first block's kernel of 4 is centred on the 2×2×2 cell that it replaces.
    """
    return nn.ModuleList(
        build_dense_block(width_in, width, kernel=3 if level else 4, stride=2)
        for level, (width_in, width) in enumerate(pairwise((1, *config.widths)))
    )


class Classifier(nn.Module):
    """A network that assigns a single scan to one of `class_count` classes."""

    def __init__(self, config: AuxiliaryConfig, class_count: int) -> None:
        super().__init__()
        self.down = build_encoder_levels(config)
        self.head = nn.Linear(2 * sum(config.widths[1:]), class_count)

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` of shape (batch, 1, x, y, z) to logits of shape (batch, class_count).

        Every level but the first is pooled by mean and also by maximum, because an enhancing vessel is small.
        """
        x, pooled = image, []
        for down in self.down:
            x = down(x)
            voxels = x.movedim(1, -1).flatten(1, 3)
            pooled.append(torch.cat([voxels.mean(1), 0.2 * voxels.amax(1)], 1))
        return self.head(torch.cat(pooled[1:], 1))
