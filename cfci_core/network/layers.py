"""Drop-in replacements for torch layers: the same weights and results, with less time and memory.

CPU inference is limited by memory bandwidth, so these layers work in place and on chunks that fit in the CPU
cache.
"""

import math
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_CHUNK_ELEMENT_COUNT = 2**17


def is_cpu_inference(x: Tensor) -> bool:
    """Return whether `x` is on the CPU and gradients are disabled."""
    return x.device.type == "cpu" and not torch.is_grad_enabled()


def _apply_group_norm(x: Tensor, group_count: int, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Apply group normalisation to `x` of shape (batch, width, x, y, z), which may be overwritten.

    torch's channels-last kernel accumulates in a single float32 sum, which gives an error of 0.01 at 128³.
    """
    if not is_cpu_inference(x):
        return F.group_norm(x, group_count, weight, bias)
    batch_size, width, *spatial_shape = x.shape
    rows = x.movedim(1, -1).reshape(batch_size, -1, spatial_shape[-1] * width)
    sums = torch.zeros(2, batch_size, rows.shape[2], dtype=torch.float64)
    for chunk in rows.split(max(_CHUNK_ELEMENT_COUNT // rows.shape[2], 1), 1):
        float_chunk = chunk.float()
        sums[0] += float_chunk.sum(1)
        sums[1] += (float_chunk * float_chunk).sum(1)
    grouped = sums.view(2, batch_size, spatial_shape[-1], group_count, -1) / rows.shape[1]
    mean, mean_square = grouped.mean((2, 4), keepdim=True).expand(grouped.shape).reshape(2, batch_size, 1, -1)
    scale = torch.rsqrt((mean_square - mean * mean).clamp(min=0) + 1e-5)
    shift = -mean * scale
    if weight is not None and bias is not None:
        scale, shift = (
            scale * weight.repeat(spatial_shape[-1]),
            shift * weight.repeat(spatial_shape[-1]) + bias.repeat(spatial_shape[-1]),
        )
    torch.addcmul(shift.to(x.dtype), rows, scale.to(x.dtype), out=rows)
    return rows.view(batch_size, *spatial_shape, width).movedim(-1, 1)


def compute_padded_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute scaled dot-product attention with the last axis zero-padded to a multiple of 8.

    The memory-efficient GPU kernels accept only such widths. Zero padding changes no attention score.
    """
    width = q.shape[-1]
    q, k, v = (F.pad(tensor, (0, -width % 8)) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=width**-0.5)[..., :width]


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute scaled dot-product attention for `q`, `k` and `v` of shape (..., tokens, width).

    CPU inference in bfloat16 has a separate implementation, because torch's gains nothing from bfloat16 with
    narrow heads.
    """
    if q.device.type != "cpu":
        return compute_padded_attention(q, k, v)
    if not is_cpu_inference(q) or q.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(q, k, v)
    # Centring the keys changes no attention weight, and keeps the scores small enough for bfloat16.
    k = ((k - k.mean(-2, keepdim=True, dtype=torch.float32)) / math.sqrt(k.shape[-1])).to(q.dtype)
    heads = zip(*(tensor.flatten(0, -3).contiguous() for tensor in (q, k, v.mT)), strict=True)
    chunks = [
        F.linear(values, F.linear(query_chunk, keys).softmax(-1)).T
        for queries, keys, values in heads
        for query_chunk in queries.split(256)
    ]
    return torch.cat(chunks).view(q.shape)


class InstanceNorm(nn.Module):
    """Instance normalisation without affine terms. Unlike torch's, it preserves the channels-last layout."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        return _apply_group_norm(x, x.shape[1], None, None)


class GroupNorm(nn.GroupNorm):
    """Group normalisation that works in place and accumulates in float64 during CPU inference."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        return _apply_group_norm(x, self.num_groups, self.weight, self.bias)


class PReLU(nn.PReLU):
    """A single-parameter PReLU that works in place during CPU inference."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu_(x, self.weight.item()) if is_cpu_inference(x) else super().forward(x)


class PointwiseConv3d(nn.Conv3d):
    """A 1³ convolution as a matrix product. On one thread, torch's loses the channels-last layout."""

    def __init__(self, width_in: int, width: int, *, bias: bool = True) -> None:
        super().__init__(width_in, width, 1, bias=bias)

    @override
    def forward(self, x: Tensor) -> Tensor:
        voxels = x.movedim(1, -1)
        rows = F.linear(voxels.reshape(-1, x.shape[1]), self.weight.flatten(1), self.bias)
        return rows.view(*voxels.shape[:-1], -1).movedim(-1, 1)


class Conv3d(nn.Conv3d):
    """A convolution that always uses oneDNN for float32 CPU inference.

    torch bypasses oneDNN for a single small volume, which is several times slower.
    """

    @override
    def forward(self, x: Tensor) -> Tensor:
        is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (is_cpu_inference(x) and is_float32 and torch.backends.mkldnn.is_available()):
            return super().forward(x)
        return torch.ops.aten.mkldnn_convolution(
            x, self.weight, self.bias, self.padding, self.stride, self.dilation, self.groups
        )


class SingleChannelConv3d(nn.Conv3d):
    """A convolution of one input channel, padded with a zero channel during CPU inference.

    torch dispatches single-channel input to its slowest kernel.
    """

    @override
    def forward(self, x: Tensor) -> Tensor:
        if not is_cpu_inference(x):
            return super().forward(x)
        x, weight = (F.pad(tensor.movedim(1, -1), (0, 1)).movedim(-1, 1) for tensor in (x, self.weight))
        return self._conv_forward(x, weight, self.bias)


def _to_cell_channels(x: Tensor) -> Tensor:
    """Rearrange (n, 1, 2x, 2y, 2z) to (n, 8, x, y, z) in the channels-last layout (space-to-depth)."""
    cells = x[:, 0].unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    return cells.permute(0, 1, 3, 5, 2, 4, 6).flatten(4).movedim(-1, 1)


class StridedStemConv3d(nn.Conv3d):
    """A convolution of one input channel with a kernel of 4 and a stride of 2.

    Tensor cores need eight channels, so on CUDA the eight voxels of each 2×2×2 cell become channels, and the
    kernel size becomes 2.
    """

    def __init__(self, width: int) -> None:
        super().__init__(1, width, 4, 2, 1, bias=False)

    def forward_space_to_depth(self, x: Tensor) -> Tensor:
        """Compute the convolution of `x`, of shape (batch, 1, x, y, z), in its eight-channel form."""
        return F.conv3d(_to_cell_channels(F.pad(x, (1,) * 6)), _to_cell_channels(self.weight), self.bias)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.forward_space_to_depth(x) if x.is_cuda else super().forward(x)
