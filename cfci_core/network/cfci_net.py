"""The complete CFCI-Net (figure 1)."""

from torch import Tensor, nn

from cfci_core.modality import CHANNELS
from cfci_core.network.blocks import (
    SeparableUpsampler,
    SubVoxelHead,
    build_conv_norm,
    build_dense_block,
    build_instance_norm_block,
    build_separable_block,
    concatenate,
)
from cfci_core.network.config import NetworkConfig
from cfci_core.network.layers import PointwiseConv3d
from cfci_core.network.mfci import MFCI
from cfci_core.network.scff import SCFF


class Encoder(nn.Module):
    """A four-level convolutional encoder for `scan_count` input channels."""

    def __init__(self, scan_count: int, widths: list[int], config: NetworkConfig) -> None:
        super().__init__()
        self.levels = nn.ModuleList()
        for level, (width_in, width) in enumerate(zip([scan_count, *widths], widths, strict=False)):
            if config.blocks == "paper":
                self.levels.append(build_instance_norm_block(width_in, width, 2 if level else 1))
            else:  # a kernel of 4 is centred on the 2×2×2 cell that it replaces
                self.levels.append(build_dense_block(width_in, width, kernel=3 if level else 4, stride=2))

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return each level's feature map, finest first, for `x` of shape (batch, scan_count, x, y, z)."""
        outputs = []
        for level in self.levels:
            x = level(x)
            outputs.append(x)
        return outputs


def _build_decoder_block(width_in: int, width: int, config: NetworkConfig) -> nn.Module:
    if config.blocks == "paper":
        return build_separable_block(width_in, width)
    return build_dense_block(width_in, width, kernel=1)


def _build_upsampler(width_in: int, width: int, config: NetworkConfig) -> nn.Module:
    if config.blocks == "paper":
        return SeparableUpsampler(width_in, width)
    return nn.Sequential(build_conv_norm(width_in, width), nn.ReLU(True), nn.Upsample(scale_factor=2))


class CFCINet(nn.Module):
    """The tumour segmentation network.

    Its output channels are `config.output_channels`, each a logit for an independent sigmoid.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        is_paper = config.blocks == "paper"
        output_count = len(config.output_channels)
        widths = [width * (2 if config.encoders == 1 else 1) for width in config.widths]
        decoder_widths = [2 * width for width in config.widths]
        self.scans_per_encoder = len(CHANNELS) // config.encoders
        self.skip_levels = range(4 - config.skip_levels, 4)

        self.encoders = nn.ModuleList(
            Encoder(self.scans_per_encoder, widths, config) for _ in range(config.encoders)
        )
        self.scff = nn.ModuleDict(
            {str(level): SCFF(widths[level], config) for level in self.skip_levels if config.scff}
        )
        self.mfci = MFCI(config.encoders * widths[-1], config)
        self.bottom = (
            build_separable_block(self.mfci.width, decoder_widths[-1]) if is_paper else nn.Identity()
        )
        self.up = nn.ModuleList(
            _build_upsampler(decoder_widths[level + 1], decoder_widths[level], config) for level in range(3)
        )
        self.decoder = nn.ModuleList()
        head_width = config.widths[0] if is_paper else decoder_widths[0]
        for level, width in enumerate(decoder_widths):
            upsampled_width = self.mfci.width if level == 3 and not is_paper else width
            skip_width = width if config.scff else config.encoders * widths[level]
            width_in = upsampled_width + (skip_width if level in self.skip_levels else 0)
            self.decoder.append(_build_decoder_block(width_in, width if level else head_width, config))
        self.supervision = nn.ModuleList(PointwiseConv3d(width, output_count) for width in decoder_widths[1:])
        self.head = (
            PointwiseConv3d(head_width, output_count)
            if is_paper
            else SubVoxelHead(head_width, len(CHANNELS), output_count)
        )
        if not is_paper:  # a low prior probability of tumour saves the first few hundred steps
            for name, bias in self.named_parameters():
                if name.startswith(("supervision.", "head.out.")) and name.endswith("bias"):
                    nn.init.constant_(bias, -3)

    def forward(self, image: Tensor, *, supervise: bool = False) -> list[Tensor]:
        """Return a list of logits, each of shape (batch, output channels, x, y, z), finest first.

        Args:
            image: Z-scores of shape (batch, CHANNELS, x, y, z). Each side is a multiple of `config.stride`.
            supervise: Append the three coarser deep-supervision outputs to the full-resolution logits.
        """
        scans = image.split(self.scans_per_encoder, 1)
        encoder_outputs = [
            encoder(scan)[self.skip_levels.start :]
            for encoder, scan in zip(self.encoders, scans, strict=True)
        ]
        x = self.bottom(self.mfci([levels[-1] for levels in encoder_outputs]))
        coarse_logits: list[Tensor] = []
        for level in (3, 2, 1, 0):
            if level < 3:
                x = self.up[level](x)
            if level in self.skip_levels:
                features = [levels.pop() for levels in encoder_outputs]
                skip = [self.scff[str(level)](features)] if self.config.scff else features
                x = concatenate([x, *skip])
            x = self.decoder[level](x)
            if supervise and level:
                coarse_logits.insert(0, self.supervision[level - 1](x))
        logits = self.head(x, image) if isinstance(self.head, SubVoxelHead) else self.head(x)
        return [logits, *coarse_logits]
