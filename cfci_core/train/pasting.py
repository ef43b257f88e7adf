"""Small lesions, made by shrinking other patients' tumours and pasting them into a patch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from cfci_core.geometry import compute_bounding_box, compute_overlap_indices
from cfci_core.labels import Region
from cfci_core.modality import CHANNELS
from cfci_core.tensors import downsample_by_two, to_tensor_like
from cfci_core.train import augment, lesions
from cfci_core.train.targets import LABEL_MEMBERSHIP, Masks

_DONOR_SPACING_MM = 2
_WHOLE_TUMOUR_ML = (0.2, 8)
_CORE_ML = (0.06, 3)
_MIN_NON_ENHANCING_ML = 1.2
"""Below this volume, a lesion that does not enhance cannot be told from white-matter disease."""
_MAX_SIDE = 48


class Donor:
    """One case's tumour, cropped and averaged down to 2 mm, so that shrinking it does not alias.

    Args:
        image: (CHANNELS, x, y, z) z-scores at 1 mm, with all four scans.
        label_map: Its `Label` values, which tell NCR, ED and ET apart.
        device: Where the crop is kept.
    """

    def __init__(self, image: NDArray, label_map: NDArray[np.uint8], device: torch.device) -> None:
        box = compute_bounding_box(label_map, 8)
        assert box is not None
        scans = torch.from_numpy(image[:, *box].astype(np.float32))
        masks = to_tensor_like(scans, LABEL_MEMBERSHIP)[:, torch.from_numpy(label_map[box].astype(np.int32))]
        crop = downsample_by_two(torch.cat([scans, masks]))
        crop_masks = Masks(*crop[len(CHANNELS) :])
        regions = {Region.ET: crop_masks.enhancing, Region.TC: crop_masks.core, Region.WT: crop_masks.whole}
        self.volumes_ml = {
            region: float(mask.sum()) * _DONOR_SPACING_MM**3 / 1000 for region, mask in regions.items()
        }
        self.points = {region: np.argwhere(mask.numpy() > 0.5)[::7] for region, mask in regions.items()}
        self.crop = crop.to(device, torch.float16)

    @property
    def is_enhancing(self) -> bool:
        """Whether enough of the tumour enhances to show after shrinking."""
        return self.volumes_ml[Region.ET] > max(1, 0.05 * self.volumes_ml[Region.WT])

    def shrink(self, generator: Generator, volume_ml: float | None = None) -> Tensor:
        """Return a small rotated copy at 1 mm, of shape (scans + target channels, side, side, side).

        Its masks are soft. A third of the enhancing copies keep only the core and a thin margin of edema, as
        a new nodule does.

        Args:
            generator: Chooses the rotation, and the size unless it is given.
            volume_ml: The copy's WT volume.
        """
        is_nodule = volume_ml is None and self.is_enhancing and generator.random() < 0.35
        region, (low, high) = (Region.TC, _CORE_ML) if is_nodule else (Region.WT, _WHOLE_TUMOUR_ML)
        low = low if self.is_enhancing else _MIN_NON_ENHANCING_ML
        volume_ml = volume_ml or math.exp(generator.uniform(math.log(low), math.log(high)))
        scale = min((volume_ml / self.volumes_ml[region]) ** (1 / 3), 1)
        centre = self.points[region].mean(0)
        radius_mm = scale * _DONOR_SPACING_MM * np.linalg.norm(self.points[region] - centre, axis=1).max()
        matrix = augment.sample_linear_transform(generator, 180, 0.15)
        matrix /= np.cbrt(np.linalg.det(matrix)) * scale * _DONOR_SPACING_MM
        side = min(2 * math.ceil(1.2 * radius_mm) + 6, _MAX_SIDE)
        lesion = augment.warp(self.crop.float(), matrix, side, centre, padding="zeros")
        if is_nodule:
            masks = Masks(*lesion[len(CHANNELS) :])
            margin = augment.blur_volume(augment.blur_volume(masks.core, 0.8), 0.8) * generator.uniform(1, 6)
            masks.whole.clamp_(max=margin.maximum(masks.core))
            if generator.random() < 0.5:  # small nodules are mostly solid
                lesions.fill_necrosis(lesion[: len(CHANNELS)], masks)
        return lesion


def paste_lesion(image: Tensor, target: Tensor, lesion: Tensor, centre: Sequence[float] | NDArray) -> None:
    """Blend `lesion` into a patch in place, outside the patch's tumour and cavity.

    Args:
        image: (CHANNELS, x, y, z) z-scores, 0 outside the brain.
        target: (TARGET_CHANNELS, x, y, z) masks.
        lesion: From `Donor.shrink`.
        centre: Voxel coordinates in the patch.
    """
    shape = np.array(lesion.shape[1:])
    lesion_index, patch_index = compute_overlap_indices(
        np.rint(centre).astype(int) - shape // 2, shape, image.shape[1:]
    )
    lesion_image, lesion_target = lesion[: len(CHANNELS)], lesion[len(CHANNELS) :]
    opacity = (1.5 * augment.blur_volume(Masks(*lesion_target).whole, 0.6)).clamp(max=1)[lesion_index]
    image, target = image[patch_index], target[patch_index]
    patch_masks = Masks(*target)
    is_free = (patch_masks.whole + patch_masks.cavity == 0) & (image != 0).any(0)
    image.lerp_(lesion_image[lesion_index], opacity * is_free * (image != 0))
    target.clamp_(min=((lesion_target[lesion_index] > 0.5) & is_free).float())
