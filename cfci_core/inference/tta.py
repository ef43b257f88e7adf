"""Whole-volume and sliding-window inference, with flips as test-time augmentation."""

__lazy_modules__ = ["monai.inferers"]

import math
from collections.abc import Callable

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from numpy.typing import NDArray
from torch import Tensor

from cfci_core.cases.protocol import Protocol
from cfci_core.geometry import build_block_index
from cfci_core.models.device import autocast
from cfci_core.network.blocks import concatenate
from cfci_core.network.cfci_net import CFCINet
from cfci_core.preprocess.normalise import NormalisedCase

# Tensor axes to flip. The first two, four or eight entries flip each axis equally often.
FLIPS: tuple[tuple[int, ...], ...] = ((), (2, 3, 4), (2,), (3, 4), (3,), (2, 4), (4,), (2, 3))
_BYTES_PER_VOXEL = {"paper": 700, "compact": 150}  # for one half-precision pass, with a margin


def estimate_max_batch_size(network: CFCINet, device: torch.device, voxel_count: int) -> int:
    """Return how many inputs of `voxel_count` voxels fit in free CUDA memory, from 1 to 8; 1 without CUDA."""
    if device.type != "cuda":
        return 1
    try:
        free_bytes = torch.cuda.mem_get_info(device)[0]
    except RuntimeError:  # the query itself needs GPU memory
        return 1
    return int(np.clip(free_bytes // (voxel_count * _BYTES_PER_VOXEL[network.config.blocks]), 1, 8))


def pad_for_network(normalised: NormalisedCase, multiple: int, min_side: int = 0) -> tuple[Tensor, NDArray]:
    """Pad the image symmetrically to a size that the network accepts.

    Args:
        normalised: The case to pad.
        multiple: Each side becomes a multiple of this, and at least twice it.
        min_side: A further lower limit for each side, in voxels.

    Returns:
        The (CHANNELS, x, y, z) image, and the index of its first voxel on `normalised.grid`.
    """
    shape = np.maximum(
        -(-np.array(normalised.grid.shape) // multiple) * multiple, max(min_side, 2 * multiple)
    )
    start = (normalised.grid.shape - shape) // 2
    return normalised.extract_block(start, shape), start


class Inferer:
    """Runs a network over a normalised case, and averages its logits over flips and windows.

    Args:
        network: In evaluation mode, on `device`.
        device: Where the input and the logits are stored.
        precision: The autocast dtype.
        batch_size: The maximum number of flipped images or windows per forward pass.
        progress: Called with the completed fraction of the forward passes.
    """

    def __init__(
        self,
        network: CFCINet,
        device: torch.device,
        precision: torch.dtype,
        batch_size: int,
        progress: Callable[[float], None],
    ) -> None:
        self.network, self.device, self.precision = network, device, precision
        self.batch_size, self.progress = batch_size, progress
        self._completed_passes, self._total_passes = 0, 1

    def _predict_with_flips(self, image: Tensor, flip_count: int) -> Tensor:
        """Return (batch, channel, x, y, z) logits for `image`, averaged over `flip_count` flips."""
        channel_count = len(self.network.config.output_channels)
        logit_sum = torch.zeros(len(image), channel_count, *image.shape[2:], device=self.device)
        flips_per_batch = max(self.batch_size // len(image), 1)
        for start in range(0, flip_count, flips_per_batch):
            group = FLIPS[start : min(start + flips_per_batch, flip_count)]
            with autocast(self.device, self.precision):
                logits = self.network(
                    concatenate([image.flip(axes) if axes else image for axes in group], 0)
                )[0]
            for axes, flipped_logits in zip(group, logits.split(len(image)), strict=True):
                logit_sum += flipped_logits.flip(axes) if axes else flipped_logits
            self._completed_passes += len(group) * len(image)
            self.progress(self._completed_passes / self._total_passes)
        return logit_sum.div_(flip_count)

    def _predict_sliding_window(self, image: Tensor, protocol: Protocol) -> Tensor:
        """Return the logits of `image`, blended from overlapping windows."""
        window_side = protocol.window
        step = int(window_side * (1 - protocol.overlap))
        self._total_passes *= math.prod(-(-(size - window_side) // step) + 1 for size in image.shape[2:])
        return torch.as_tensor(
            sliding_window_inference(
                image,
                (window_side,) * 3,
                self.batch_size,
                lambda window: self._predict_with_flips(window, protocol.flips),
                protocol.overlap,
                "constant" if protocol.cover == "volume" else "gaussian",
                sigma_scale=0.25,
            )
        )

    @torch.inference_mode()
    def compute_logits(self, normalised: NormalisedCase, protocol: Protocol) -> Tensor:
        """Return the (output channel, x, y, z) logits on `normalised.grid`, on `self.device`."""
        multiple = 1 if protocol.window else self.network.config.stride
        block, start = pad_for_network(normalised, multiple, protocol.window)
        image = block[None].to(self.device)
        self._completed_passes, self._total_passes = 0, protocol.flips
        logits = (
            self._predict_sliding_window(image, protocol)
            if protocol.window
            else self._predict_with_flips(image, protocol.flips)
        )
        return logits[0][build_block_index(-start, normalised.grid.shape - start)]
