"""Selective complementary feature fusion (section 3.1, eqs. 1 to 9)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfci_core.modality import CHANNELS, Modality
from cfci_core.network.config import NetworkConfig, Pairing
from cfci_core.network.layers import Conv3d, GroupNorm, PointwiseConv3d

MODALITY_PAIRS: dict[Pairing, tuple[tuple[Modality, Modality], ...]] = {
    "t1+t2": ((Modality.T1, Modality.T2), (Modality.T1CE, Modality.FLAIR)),
    "t1+t1ce": ((Modality.T1, Modality.T1CE), (Modality.T2, Modality.FLAIR)),
    "t1+flair": ((Modality.T1, Modality.FLAIR), (Modality.T1CE, Modality.T2)),
}


def compute_adaptive_kernel_size(width: int) -> int:
    """Return the kernel size of eq. 4 for `width`, with γ = 2 and b = 1; an even size is increased by one."""
    return int((math.log2(width) + 1) / 2) | 1


class SelectionGate(nn.Module):
    """The gate that weights the first feature map of a pair, per voxel and channel (eqs. 1 to 7)."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.spatial = PointwiseConv3d(width, width)
        self.norm = GroupNorm(2, width)
        self.channel = nn.Conv1d(1, 1, kernel, padding=kernel // 2)

    def forward(self, pair_sum: Tensor) -> Tensor:
        """Return weights from 0 to 1 in the shape of `pair_sum`: (batch, width, x, y, z)."""
        voxels = pair_sum.movedim(1, -1)
        plane_mean = voxels.mean(1, keepdim=True)
        profiles = (  # eqs. 1 to 3
            voxels.flatten(2, 3).mean(2)[:, :, None, None],
            plane_mean.mean(3, keepdim=True),
            plane_mean.mean(2, keepdim=True),
        )
        # The convolution is linear, so it can run on the profiles before they are broadcast.
        weight = self.spatial.weight.flatten(1)
        broadcast_profiles = F.linear(profiles[0], weight, self.spatial.bias).expand(
            -1, -1, 1, *voxels.shape[3:]
        ).contiguous() + (F.linear(profiles[1], weight) + F.linear(profiles[2], weight))
        spatial_logits = self.norm(
            self.spatial(F.leaky_relu(self.norm(broadcast_profiles.movedim(-1, 1)), inplace=True))
        )
        channel_logits = self.channel(plane_mean.mean((2, 3)))  # eqs. 5 and 6
        # Broadcast addition is faster over long contiguous rows.
        channel_rows = channel_logits[:, :, None, None].expand(-1, 1, 1, *voxels.shape[3:]).contiguous()
        return (spatial_logits + channel_rows.movedim(-1, 1)).sigmoid_()  # eq. 7


class SCFF(nn.Module):
    """Fuses four feature maps of equal width into one of twice that width."""

    def __init__(self, width: int, config: NetworkConfig) -> None:
        super().__init__()
        kernel = compute_adaptive_kernel_size(width) if config.scff_kernel == "adaptive" else 3
        self.pairs = [
            (CHANNELS.index(first), CHANNELS.index(second))
            for first, second in MODALITY_PAIRS[config.pairing]
        ]
        self.select = nn.ModuleList(SelectionGate(width, kernel) for _ in self.pairs)
        fused_width = 2 * width
        self.refine = nn.Sequential()
        for _ in range(config.scff_convs):  # eq. 9
            norm = GroupNorm(2, fused_width) if config.scff_norm == "group" else nn.BatchNorm3d(fused_width)
            conv = Conv3d(fused_width, fused_width, 3, padding=1)
            self.refine.append(nn.Sequential(conv, norm, nn.LeakyReLU(inplace=True)))

    def forward(self, features: list[Tensor]) -> Tensor:
        """Map one (batch, width, x, y, z) tensor for each of `CHANNELS` to (batch, 2 * width, x, y, z)."""
        fused = []
        for (first_index, second_index), gate in zip(self.pairs, self.select, strict=True):
            first, second = features[first_index], features[second_index]
            fused.append(torch.lerp(second, first, gate(first + second).to(first.dtype)))  # eq. 8
        return self.refine(torch.cat(fused, 1))
