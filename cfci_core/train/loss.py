"""The training objective, with deep supervision."""

__lazy_modules__ = ["monai.losses"]

from collections.abc import Callable, Sequence
from functools import partial

import torch
from monai.losses import DiceCELoss, DiceLoss
from torch import Tensor
from torch.nn import functional as F

from cfci_core.labels import Channel
from cfci_core.train.recipe import Loss
from cfci_core.train.targets import TARGET_CHANNELS

# In a patch without the region, this many false-positive voxels halve the Dice.
_PER_PATCH_SMOOTHING_VOXELS = 200


def _compute_dice_bce_loss(logits: Tensor, target: Tensor, per_patch: float, recall: float) -> Tensor:
    """Return soft Dice loss plus binary cross-entropy for tensors of shape (batch, channels, x, y, z).

    `per_patch` interpolates from the Dice of the whole batch (0) to the mean Dice of its patches (1). Both
    use the same sums. MONAI's loss is not used because `torch.compile` cannot trace it.
    `recall` weights the cross-entropy of each patch's labelled voxels alone. Unlike the Dice's, its gradient
    does not vanish where a region is missed entirely.
    """
    probabilities = logits.sigmoid()
    numerator, denominator = (
        2 * (probabilities * target).sum((2, 3, 4)),
        (probabilities + target).sum((2, 3, 4)),
    )
    batch_dice, patch_dice = (
        (numerator.sum(0) + 1) / (denominator.sum(0) + 1),
        (numerator + _PER_PATCH_SMOOTHING_VOXELS) / (denominator + _PER_PATCH_SMOOTHING_VOXELS),
    )
    missed = (F.softplus(-logits) * target).sum((2, 3, 4)) / (
        target.sum((2, 3, 4)) + _PER_PATCH_SMOOTHING_VOXELS
    )
    return (
        recall * missed.mean()
        + 1
        - batch_dice.mean().lerp(patch_dice.mean(), per_patch)
        + F.binary_cross_entropy_with_logits(logits, target)
    )


class Objective:
    """The segmentation loss of a network whose logits have the channels `output_channels`."""

    def __init__(self, settings: Loss, output_channels: Sequence[Channel]) -> None:
        self.settings, self.output_channels = settings, output_channels
        self.head_loss: Callable[[Tensor, Tensor], Tensor] = partial(
            _compute_dice_bce_loss, per_patch=settings.per_patch, recall=settings.recall
        )
        if settings.kind != "dice+bce":
            self.head_loss = (DiceLoss if settings.kind == "dice" else DiceCELoss)(
                sigmoid=True, squared_pred=True
            )

    def __call__(self, heads: list[Tensor], target: Tensor, is_known: Tensor) -> Tensor:
        """Return the weighted sum of the heads' losses.

        Args:
            heads: Logits of shape (batch, output_channels, x, y, z), finest first.
            target: (batch, TARGET_CHANNELS, x, y, z) masks.
            is_known: (batch, TARGET_CHANNELS). A channel that is False contributes no gradient.
        """
        masks, flags = (
            dict(zip(TARGET_CHANNELS, tensor.unbind(1), strict=True)) for tensor in (target, is_known)
        )
        masks[Channel.BACKGROUND], flags[Channel.BACKGROUND] = 1 - masks[Channel.WT], flags[Channel.WT]
        known_mask = torch.stack([flags[channel] for channel in self.output_channels], 1).to(target)[
            ..., None, None, None
        ]
        target = torch.stack([masks[channel] for channel in self.output_channels], 1) * known_mask

        total = target.new_zeros(())
        for weight, head in zip(self.settings.heads, heads, strict=True):
            logits = head.float().contiguous()
            if factor := (target.shape[-1] // logits.shape[-1]) // 2 * 2:
                if self.settings.upsample_heads:
                    logits = F.interpolate(logits, target.shape[2:], mode="trilinear")
                else:
                    target = F.avg_pool3d(target, factor)
            # Unknown channels: -30, so no loss.
            logits = torch.addcmul(30 * (known_mask - 1), logits, known_mask)
            total = total + weight * self.head_loss(logits, target)
        return total
