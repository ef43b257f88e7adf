"""The brain-mask network: a small residual U-Net, modelled on MONAI's `UNet`.

It is built from this package's blocks, because importing MONAI takes longer than predicting a brain mask.
"""

from itertools import pairwise

from torch import Tensor, nn

from cfci_core.network.blocks import SubVoxelHead, build_conv_norm, build_dense_block, concatenate
from cfci_core.network.classifier import build_encoder_levels
from cfci_core.network.config import AuxiliaryConfig


class UNet(nn.Module):
    """A U-Net with one input and one output channel."""

    def __init__(self, config: AuxiliaryConfig) -> None:
        super().__init__()
        widths = config.widths
        self.down = build_encoder_levels(config)
        self.up = nn.ModuleList(
            nn.Sequential(build_conv_norm(deeper_width, width), nn.ReLU(True), nn.Upsample(scale_factor=2))
            for width, deeper_width in pairwise(widths)
        )
        self.merge = nn.ModuleList(build_dense_block(2 * width, width, kernel=1) for width in widths[:-1])
        self.head = SubVoxelHead(widths[0], 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` of shape (batch, 1, x, y, z) to logits of the same shape.

        Each side must be a multiple of the configuration's `stride`.
        """
        x, skips = image, []
        for down in self.down:
            x = down(x)
            skips.append(x)
        for up, merge, skip in reversed(list(zip(self.up, self.merge, skips, strict=False))):
            x = merge(concatenate([up(x), skip]))
        return self.head(x, image)
