"""Convolutional building blocks."""

from itertools import pairwise
from typing import Any, cast, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from cfci_core.network.layers import (
    Conv3d,
    InstanceNorm,
    PointwiseConv3d,
    PReLU,
    SingleChannelConv3d,
    StridedStemConv3d,
    is_cpu_inference,
)


def _build_conv(width_in: int, width: int, kernel: int = 3, stride: int = 1) -> nn.Conv3d:
    """Return the fastest implementation of a size-preserving or strided convolution without bias."""
    if kernel == stride == 1:
        return PointwiseConv3d(width_in, width, bias=False)
    if (width_in, kernel, stride) == (1, 4, 2):
        return StridedStemConv3d(width)
    conv_class = SingleChannelConv3d if width_in == 1 and kernel == 3 else Conv3d
    return conv_class(width_in, width, kernel, stride, (kernel - 1) // 2, bias=False)


def _build_separable_conv(width_in: int, width: int) -> nn.Sequential:
    """Return a depthwise-separable 3³ convolution with InstanceNorm and PReLU."""
    depthwise = nn.Conv3d(width_in, width_in, 3, padding=1, groups=width_in, bias=False)
    return nn.Sequential(depthwise, PointwiseConv3d(width_in, width), InstanceNorm(), PReLU())


class Residual(nn.Module):
    """A residual block that computes `act(body(x) + shortcut(x))`."""

    def __init__(self, body: nn.Module, shortcut: nn.Module, act: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut, self.act = body, shortcut, act

    @override
    def forward(self, x: Tensor) -> Tensor:
        y, shortcut = self.body(x), self.shortcut(x)
        return self.act(y + shortcut if torch.is_grad_enabled() else y.add_(shortcut))


def _wrap_in_residual(body: nn.Module, width_in: int, width: int, stride: int) -> Residual:
    """Add a shortcut to `body`: the identity, or a 1³ projection if the width or resolution changes."""
    if width_in == width and stride == 1:
        return Residual(body, nn.Identity(), PReLU())
    shortcut = nn.Sequential(_build_conv(width_in, width, 1, stride), InstanceNorm())
    return Residual(body, shortcut, PReLU())


def build_instance_norm_block(width_in: int, width: int, stride: int) -> Residual:
    """Return the published encoder's block: two 3³ convolutions with InstanceNorm, and a shortcut."""
    body = nn.Sequential(
        _build_conv(width_in, width, 3, stride),
        InstanceNorm(),
        PReLU(),
        _build_conv(width, width),
        InstanceNorm(),
    )
    return _wrap_in_residual(body, width_in, width, stride)


def build_separable_block(width_in: int, width: int) -> Residual:
    """Return the published decoder's block: two depthwise-separable convolutions, and a shortcut."""
    body = nn.Sequential(_build_separable_conv(width_in, width), _build_separable_conv(width, width))
    return _wrap_in_residual(body, width_in, width, 1)


class SeparableUpsampler(nn.Sequential):
    """The published decoder's upsampling: trilinear interpolation by 2, then a separable block."""

    def __init__(self, width_in: int, width: int) -> None:
        super().__init__(
            nn.Upsample(scale_factor=2, mode="trilinear"), build_separable_block(width_in, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, width_in, x, y, z) to (batch, width, 2x, 2y, 2z).

        The upsampled input would be the network's largest tensor, so CPU inference computes it in slabs.
        """
        if not is_cpu_inference(x):
            return super().forward(x)
        upsample, block = cast(tuple[nn.Module, Any], tuple(self))
        (depthwise, pointwise, *norm_and_activation), second_conv = block.body
        channels_last = None
        for start in range(0, x.shape[2], 8):
            halo_start = max(start - 1, 0)
            slab = pointwise(depthwise(upsample(x[:, :, halo_start : start + 9]))).movedim(1, -1)
            if channels_last is None:
                channels_last = slab.new_empty(len(x), 2 * x.shape[2], *slab.shape[2:])
            channels_last[:, 2 * start : 2 * start + 16] = slab[:, 2 * (start - halo_start) :][:, :16]
        assert channels_last is not None
        y = second_conv(nn.Sequential(*norm_and_activation)(channels_last.movedim(-1, 1)))
        del channels_last
        projection, norm = block.shortcut  # a 1³ convolution commutes with upsampling
        return block.act(y.add_(norm(upsample(projection(x)))))


def build_conv_norm(width_in: int, width: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """Return a convolution without bias, followed by BatchNorm."""
    return nn.Sequential(_build_conv(width_in, width, kernel, stride), nn.BatchNorm3d(width))


def build_batch_norm_block(width_in: int, width: int, kernel: int = 3) -> Residual:
    """Return MFC's ResBlock (eq. 12)."""
    body = nn.Sequential(
        build_conv_norm(width_in, width, kernel), nn.ReLU(True), build_conv_norm(width, width)
    )
    return Residual(body, build_conv_norm(width_in, width, 1), nn.ReLU(True))


def build_dense_block(width_in: int, width: int, *, kernel: int, stride: int = 1) -> nn.Sequential:
    """Return the compact preset's block: a convolution that changes width and size, then a residual one."""
    refine = Residual(build_conv_norm(width, width), nn.Identity(), nn.ReLU(True))
    return nn.Sequential(build_conv_norm(width_in, width, kernel, stride), nn.ReLU(True), refine)


class SubVoxelHead(nn.Module):
    """An output head that maps half-resolution features to full-resolution logits.

    The features of each 2×2×2 cell are projected to a few hidden units for each of its eight voxels. A
    projection of the voxel's intensities is added, so that a boundary can follow the image inside a cell.

    Args:
        width: Number of feature channels.
        scan_count: Number of image channels.
        output_count: Number of logit channels.
    """

    HIDDEN_WIDTH = 8

    def __init__(self, width: int, scan_count: int, output_count: int) -> None:
        super().__init__()
        self.context = nn.Linear(width, 8 * self.HIDDEN_WIDTH)
        self.detail = nn.Linear(scan_count, self.HIDDEN_WIDTH, bias=False)
        self.out = nn.Linear(self.HIDDEN_WIDTH, output_count)
        self.coarse = nn.Linear(width, output_count, bias=False)

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        """Return (batch, output_count, 2x, 2y, 2z) logits.

        Args:
            features: Shape (batch, width, x, y, z).
            image: Shape (batch, scan_count, 2x, 2y, 2z).
        """
        if not is_cpu_inference(features):
            return self._compute_logits(features, image)
        slabs = zip(features.split(2, 2), image.split(4, 2), strict=True)  # a slab fits in the CPU cache
        return torch.cat([self._compute_logits(*slab) for slab in slabs], 2)

    def _compute_logits(self, features: Tensor, image: Tensor) -> Tensor:
        batch_size, _, x, y, z = features.shape
        cells = features.movedim(1, -1).reshape(batch_size * x * y * z, -1)
        voxels = image.reshape(batch_size, -1, x, 2, y, 2, z, 2).permute(0, 2, 4, 6, 3, 5, 7, 1)
        # Block-diagonal weights process a cell's eight voxels in one matrix product; narrow products are
        # slow.
        detail_weight = torch.block_diag(*[self.detail.weight] * 8)
        output_weight = torch.block_diag(*[self.out.weight] * 8)
        hidden = self.context(cells)
        hidden.addmm_(voxels.reshape(len(cells), -1).to(hidden), detail_weight.T.to(hidden)).relu_()
        coarse_logits = F.linear(cells, self.coarse.weight.repeat(8, 1), self.out.bias.repeat(8))
        logits = (coarse_logits + F.linear(hidden, output_weight)).view(batch_size, x, y, z, 2, 2, 2, -1)
        return logits.permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(batch_size, -1, 2 * x, 2 * y, 2 * z)


def fold_batch_norms(network: nn.Module) -> None:
    """Fuse each BatchNorm of `network` into the preceding convolution, in place, for inference."""
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index, (conv, norm) in enumerate(pairwise(list(layers))):
            if isinstance(conv, nn.Conv3d) and isinstance(norm, nn.BatchNorm3d):
                layers[index], layers[index + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()


def concatenate(tensors: list[Tensor], axis: int = 1) -> Tensor:
    """Concatenate `tensors` along `axis`. A single tensor is returned without a copy."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)
