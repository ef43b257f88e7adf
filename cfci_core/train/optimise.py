"""Optimisers and the learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cfci_core.train.recipe import Optimiser


def _compute_inverse_sqrt(gram: Tensor) -> Tensor:
    """Approximate the inverse square roots of (batch, n, n) Gram matrices by five Newton-Schulz steps."""
    trace = gram.diagonal(0, 1, 2).sum(1).view(-1, 1, 1) + 1e-24
    gram = gram / trace
    product = torch.eye(gram.shape[1], device=gram.device).expand_as(gram)
    constant = 3.4445 * product
    for _ in range(5):
        factor = constant.add(gram, alpha=-4.7750).baddbmm_(gram, gram, alpha=2.0315)
        product, gram = factor.bmm(product), factor.bmm(gram).bmm(factor)
    return product * trace.rsqrt()


def orthogonalise_matrices(batches: Sequence[Tensor]) -> list[Tensor]:
    """Return the matrices of `batches` with every singular value moved close to 1.

    The iteration runs on the small Gram matrices, and is applied to the full matrices in one product.

    Args:
        batches: Tensors of shape (matrices, rows, columns). The smaller of rows and columns must be the same
            in all of them.
    """
    wide_batches = [
        matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices for matrices in batches
    ]
    inverse_roots = _compute_inverse_sqrt(
        torch.cat([matrices.bmm(matrices.mT) for matrices in wide_batches])
    ).split([len(matrices) for matrices in wide_batches])
    return [
        matrices.bmm(root.mT) if matrices.shape[1] > matrices.shape[2] else root.bmm(matrices)
        for matrices, root in zip(batches, inverse_roots, strict=True)
    ]


class Muon(torch.optim.Optimizer):
    """Momentum that is orthogonalised per layer and scaled like an Adam update (Jordan et al. 2024).

    torch's implementation accepts only matrices, and computes in bfloat16, which many CPUs must emulate.
    """

    MOMENTUM = 0.9

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the weights. Layers of equal size are batched, because GPU launches dominate the cost."""
        for group in self.param_groups:
            weights, learning_rate = group["params"], group["lr"]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            gradients, momenta = (
                [weight.grad for weight in weights],
                [self.state[weight]["momentum"] for weight in weights],
            )
            torch._foreach_mul_(weights, 1 - learning_rate * group["weight_decay"])
            torch._foreach_lerp_(momenta, gradients, 1 - self.MOMENTUM)
            nesterov_updates = torch._foreach_lerp(gradients, momenta, self.MOMENTUM)
            indices_by_rank: dict[int, dict[torch.Size, list[int]]] = defaultdict(lambda: defaultdict(list))
            for index, weight in enumerate(weights):
                indices_by_rank[min(len(weight), weight.shape[1:].numel())][weight.shape].append(index)
            for indices_by_shape in indices_by_rank.values():
                stacks = [
                    torch.stack([nesterov_updates[index].movedim(1, -1) for index in indices])
                    for indices in indices_by_shape.values()
                ]
                updates = orthogonalise_matrices([stack.flatten(2) for stack in stacks])
                for indices, stack, update in zip(indices_by_shape.values(), stacks, updates, strict=True):
                    torch._foreach_add_(
                        [weights[index] for index in indices],
                        update.view(stack.shape).movedim(-1, 2).unbind(),
                        alpha=-learning_rate * 0.2 * math.sqrt(max(update.shape[1:])),
                    )


def make_optimisers(network: nn.Module, settings: Optimiser) -> list[torch.optim.Optimizer]:
    """Return the optimisers that together update all parameters of `network`.

    Adam takes all parameters. Otherwise AdamW or Muon takes the weight matrices with at least 8 outputs, and
    an AdamW without weight decay takes the rest.
    """
    learning_rate, weight_decay = settings.rate, settings.weight_decay
    if settings.kind == "adam":
        return [torch.optim.Adam(network.parameters(), learning_rate, weight_decay=weight_decay)]
    matrix_weights: list[Tensor] = []
    other_weights: list[Tensor] = []
    for weight in network.parameters():
        (matrix_weights if weight.ndim > 1 and len(weight) >= 8 else other_weights).append(weight)
    optimiser_class = Muon if settings.kind == "muon" else torch.optim.AdamW
    return [
        optimiser_class(matrix_weights, lr=learning_rate, weight_decay=weight_decay),
        torch.optim.AdamW(other_weights, learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]


def get_learning_rate(progress: float, settings: Optimiser) -> float:
    """Return the learning rate at `progress`, from 0 to 1: a linear warm-up, a plateau, then a decay."""
    if progress < settings.warm_up:
        return settings.rate * max(progress / settings.warm_up, 0.02)
    decay_start = settings.warm_up + settings.flat
    decay_progress = min(max(progress - decay_start, 0) / max(1 - decay_start, 1e-9), 1)
    remaining_fraction = (
        1 - decay_progress if settings.decay == "linear" else (1 + math.cos(math.pi * decay_progress)) / 2
    )
    return settings.final_rate + (settings.rate - settings.final_rate) * remaining_fraction
