"""Augmentations of the tumour alone, which derive rare faint or non-enhancing tumours from common ones.

`image` is a (CHANNELS, x, y, z) tensor of z-scores at 1 mm. `enhancing`, `core` and `whole` are the (x, y, z)
masks of ET, TC and WT.
"""

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from cfci_core.modality import CHANNELS, Modality
from cfci_core.tensors import to_tensor_like
from cfci_core.train.augment import sample_smooth_noise
from cfci_core.train.targets import Masks

_T1, _T1CE, _FLAIR = (CHANNELS.index(m) for m in (Modality.T1, Modality.T1CE, Modality.FLAIR))


def smooth_mask(mask: Tensor) -> Tensor:
    """Blur `mask` over about 10 mm, so that an augmentation leaves no edge that reveals the label."""
    coarse = F.avg_pool3d(F.avg_pool3d(mask[None], 4, ceil_mode=True), 3, 1, 1, count_include_pad=False)
    return F.interpolate(coarse[None], mask.shape, mode="trilinear")[0, 0]


def scale_tumour_contrast(image: Tensor, whole: Tensor, generator: Generator) -> None:
    """Scale the tumour's intensities by a random factor per scan, in place.

    FLAIR has the narrowest range, because it defines the tumour's outline.
    """
    gains = generator.uniform(-0.55, 0.25, len(image))
    gains[_FLAIR] = generator.uniform(-0.2, 0.25)
    image.addcmul_(image * smooth_mask(whole), to_tensor_like(image, gains).view(-1, 1, 1, 1))


def add_cyst(image: Tensor, whole: Tensor, generator: Generator) -> None:
    """Replace the centre of the tumour with fluid intensities, in place."""
    depth = smooth_mask(whole) + 0.1 * sample_smooth_noise(whole, 16, generator)
    fluid = torch.sigmoid(25 * (depth - generator.uniform(0.55, 0.9))) * whole
    t1_level = generator.uniform(-3.2, -1.8)
    levels = [
        2.5
        if modality is Modality.T2
        else generator.uniform(-3, 0)
        if modality is Modality.FLAIR
        else t1_level
        for modality in CHANNELS
    ]
    image.lerp_(to_tensor_like(image, levels).view(-1, 1, 1, 1), fluid * (image != 0))


def measure_enhancement(image: Tensor, enhancing: Tensor) -> Tensor:
    """Return the mean of T1ce minus T1 in the mask `enhancing`, in z-scores."""
    return ((image[_T1CE] - image[_T1]) * enhancing).sum() / enhancing.sum().clamp(min=1)


def fade_enhancement(image: Tensor, core: Tensor, remaining_fraction: float | Tensor) -> None:
    """Scale the excess of T1ce over T1 in and around `core` by `remaining_fraction`, in place."""
    weights = torch.maximum((4 * smooth_mask(core)).clamp(max=1), core)
    image[_T1CE] -= (1 - remaining_fraction) * weights * (image[_T1CE] - image[_T1]).clamp(min=0)


def blend_core(image: Tensor, core: Tensor, whole: Tensor, fraction: float) -> None:
    """Move the core's intensities by `fraction` towards the edema's mean, in place.

    This resembles an infiltrating tumour. A patch with 100 voxels of edema or fewer does not change.
    """
    edema = whole - core
    edema_voxel_count = edema.sum()
    edema_means = (image * edema).sum((1, 2, 3), keepdim=True) / edema_voxel_count.clamp(min=1)
    weights = (2 * smooth_mask(core)).clamp(max=1) * whole
    image.lerp_(edema_means, fraction * (edema_voxel_count > 100) * weights)


def fill_necrosis(image: Tensor, masks: Masks) -> None:
    """Give the necrosis the T1ce intensity of bright ET, and the ET label, in place. `masks` may be soft."""
    weights = masks.enhancing**2
    level = (image[_T1CE] * weights).sum() / weights.sum().clamp(min=1e-3)
    image[_T1CE].lerp_(level.maximum(image[_T1CE]), masks.core)
    masks.enhancing.copy_(masks.core)
