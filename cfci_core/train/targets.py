"""The target masks of a training patch, by channel."""

from typing import NamedTuple

from torch import Tensor

from cfci_core.labels import CHANNEL_LABELS, Channel, Label

TARGET_CHANNELS = (Channel.ET, Channel.TC, Channel.WT, Channel.CAVITY)
"""The order of a target tensor's channel axis."""

LABEL_MEMBERSHIP = [
    [label in CHANNEL_LABELS[channel] for label in sorted(Label)] for channel in TARGET_CHANNELS
]
"""A lookup table of shape (channel, label): whether the label belongs to the channel."""


class Masks(NamedTuple):
    """Named (x, y, z) views of a target tensor, with values 0 and 1. Writing to one changes the tensor."""

    enhancing: Tensor
    core: Tensor
    whole: Tensor
    cavity: Tensor
