"""Modal feature compression and interaction (section 3.2, eqs. 10 to 19)."""

import torch
from torch import Tensor, nn

from cfci_core.network.blocks import build_batch_norm_block, concatenate
from cfci_core.network.config import NetworkConfig
from cfci_core.network.layers import compute_attention

QKV = tuple[Tensor, Tensor, Tensor]


def _to_tokens(feature_map: Tensor) -> Tensor:
    """Reshape (batch, width, x, y, z) to (batch, tokens, width)."""
    return feature_map.flatten(2).transpose(1, 2)


def _add_token_mean(tokens: Tensor) -> Tensor:
    """Add the mean over all tokens to each token: the paper's Channel_avg."""
    return tokens + tokens.mean(1, keepdim=True)


def _compute_multi_head_attention(qkv: QKV, head_count: int) -> Tensor:
    """Return (batch, tokens, width) attention outputs for Q, K and V of that shape."""
    q, k, v = (tensor.unflatten(-1, (head_count, -1)).transpose(1, 2).contiguous() for tensor in qkv)
    return compute_attention(q, k, v).transpose(1, 2).flatten(2)


def _build_mlp(width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(dropout), nn.Linear(2 * width, width)
    )


def _get_dropout_rates(config: NetworkConfig) -> tuple[float, float]:
    """Return the low and the high dropout rate."""
    return (0.1, 0.3) if config.dropout else (0.0, 0.0)


class MFC(nn.Module):
    """Modal feature compression: reduces the concatenated modalities (eq. 10) to the decoder's width."""

    def __init__(self, width_in: int, width: int, config: NetworkConfig) -> None:
        super().__init__()
        self.spatial = build_batch_norm_block(width_in, width, 3 if config.blocks == "paper" else 1)
        self.position = None
        if config.token_grid:
            self.position = nn.Parameter(torch.zeros(1, width_in, config.token_grid**3))
        self.sequence = nn.Sequential(
            nn.Dropout(_get_dropout_rates(config)[0]), nn.LayerNorm(width_in), nn.Linear(width_in, width)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, feature_map: Tensor) -> Tensor:
        """Map `feature_map` of shape (batch, width_in, x, y, z) to tokens of shape (batch, tokens, width)."""
        sequence = _add_token_mean(_to_tokens(feature_map))  # eq. 11
        if self.position is not None:
            sequence = sequence + self.position.transpose(1, 2)
        return self.norm(self.sequence(sequence) + _to_tokens(self.spatial(feature_map)))  # eq. 12


class ModalityTransformer(nn.Module):
    """Self-attention within one modality. Its output is the Q, K and V of its last layer.

    The authors' network also has that layer's attention and a final norm. They cannot affect the output and
    are not built.
    """

    def __init__(self, width: int, config: NetworkConfig) -> None:
        super().__init__()
        self.head_count = config.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(config.l1))
        self.qkvs = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(config.l1))
        self.outs = nn.ModuleList(nn.Linear(width, width) for _ in range(config.l1 - 1))
        self.dropout = nn.Dropout(_get_dropout_rates(config)[1])

    def _compute_qkv(self, x: Tensor, layer_index: int) -> QKV:
        return self.qkvs[layer_index](self.norms[layer_index](x)).unflatten(-1, (-1, 3)).unbind(-1)

    def forward(self, x: Tensor) -> QKV:
        """Return the last layer's Q, K and V, each of the shape of `x`: (batch, tokens, width)."""
        for layer_index, output_projection in enumerate(self.outs):
            x = x + self.dropout(
                output_projection(
                    _compute_multi_head_attention(self._compute_qkv(x, layer_index), self.head_count)
                )
            )
        return self._compute_qkv(x, -1)


class InteractionLayer(nn.Module):
    """An MFI transformer layer, which blends incoming Q, K and V with its projections (eqs. 16 to 19)."""

    def __init__(self, width: int, config: NetworkConfig) -> None:
        super().__init__()
        self.head_count, self.alpha, self.beta = config.heads, config.alpha, config.beta
        low_rate, high_rate = _get_dropout_rates(config)
        self.norm = nn.LayerNorm(width)
        self.qk = nn.Linear(width, 2 * width)
        self.v = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.dropout = nn.Dropout(low_rate)
        self.mlp = _build_mlp(width, high_rate)

    def forward(self, x: Tensor, incoming_qkv: QKV) -> tuple[Tensor, QKV]:
        """Return the updated tokens and the blended Q, K and V, all of shape (batch, tokens, width)."""
        normalised = self.norm(x)
        projected_qkv = (*self.qk(normalised).unflatten(-1, (-1, 2)).unbind(-1), self.v(normalised))
        q, k, v = (
            self.alpha * incoming + self.beta * projected
            for incoming, projected in zip(incoming_qkv, projected_qkv, strict=True)
        )
        x = x + self.dropout(self.out(_compute_multi_head_attention((q, k, v), self.head_count)))  # eq. 19
        return x + self.mlp(self.norm(x)), (q, k, v)


class MFI(nn.Module):
    """Modal feature interaction: attention over the fused tokens, guided by each modality's Q, K and V."""

    def __init__(self, modality_width: int, width: int, config: NetworkConfig) -> None:
        super().__init__()
        self.modalities = nn.ModuleList(ModalityTransformer(modality_width, config) for _ in range(4))
        self.to_q, self.to_k, self.to_v = (
            nn.Sequential(
                nn.LayerNorm(width_in),
                nn.Linear(width_in, width),
                _build_mlp(width, _get_dropout_rates(config)[0]),
            )
            for width_in in (4 * modality_width, 4 * modality_width, modality_width)
        )
        self.layers = nn.ModuleList(InteractionLayer(width, config) for _ in range(config.l2))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, features: list[Tensor]) -> Tensor:
        """Return the updated tokens.

        Args:
            x: Fused tokens of shape (batch, tokens, width).
            features: One (batch, modality_width, x, y, z) feature map per modality.
        """
        modality_qkvs = (
            transformer(_to_tokens(feature_map))
            for transformer, feature_map in zip(self.modalities, features, strict=True)
        )
        queries, keys, values = zip(*modality_qkvs, strict=True)
        qkv = (
            self.to_q(_add_token_mean(torch.cat(queries, -1))),  # eqs. 13 and 16
            self.to_k(_add_token_mean(torch.cat(keys, -1))),  # eqs. 14 and 17
            self.to_v(torch.stack(values).sum(0)),  # eqs. 15 and 18
        )
        for layer in self.layers:
            x, qkv = layer(x, qkv)
        return self.norm(x)


class MFCI(nn.Module):
    """The bottleneck. With neither MFC nor MFI it only concatenates its inputs."""

    def __init__(self, width_in: int, config: NetworkConfig) -> None:
        super().__init__()
        self.width = 2 * config.widths[-1] if config.mfc else width_in
        self.mfc = MFC(width_in, self.width, config) if config.mfc else None
        self.mfi = MFI(config.widths[-1], self.width, config) if config.mfi else None

    def forward(self, features: list[Tensor]) -> Tensor:
        """Fuse the deepest feature map of each encoder into one of shape (batch, `self.width`, x, y, z)."""
        feature_map = concatenate(features)
        x = _to_tokens(feature_map) if self.mfc is None else self.mfc(feature_map)
        if self.mfi is not None:
            x = self.mfi(x, features)
        return x.transpose(1, 2).unflatten(2, feature_map.shape[2:])
