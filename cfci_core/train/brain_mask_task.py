"""Training of the brain-mask network on whole heads with random pose, field of view and contrast."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from cfci_core.cases.case import Case
from cfci_core.cases.label_maps import read_reference
from cfci_core.errors import CfciError
from cfci_core.geometry import Volume, resample
from cfci_core.modality import Modality
from cfci_core.preprocess.brain_mask import scale_head_intensities
from cfci_core.preprocess.coarse import estimate_tissue_intensity, resample_isotropic, subtract_background
from cfci_core.train.augment import (
    sample_field_of_view,
    sample_linear_transform,
    sample_smooth_noise,
    sample_voxel_size,
    simulate_low_resolution,
    warp,
)
from cfci_core.train.patches import get_sample_indices
from cfci_core.train.recipe import AuxiliaryRecipe
from cfci_core.train.task import AuxiliaryTask

_SPACING_MM = 2.0
_TUMOUR_WEIGHT = 8  # tumour outside the mask cannot be recovered, whereas a little scalp is harmless
_WITH_SKULL_FRACTION = 0.75


@dataclass(frozen=True, eq=False)
class HeadCase:
    """One case with its brain and tumour masks, as (x, y, z) tensors on a 2 mm grid."""

    scans: dict[Modality, Tensor]
    """Intensities in units of `estimate_tissue_intensity`."""
    brain: Tensor
    tumour: Tensor
    """The tumour's fraction of each voxel, as `brain` is the brain's."""
    centre: NDArray
    """The brain's centroid in voxel coordinates."""
    has_skull: bool
    digest: str

    @classmethod
    def from_case(cls, case: Case, brain_mask: Volume | None) -> "HeadCase":
        """Downsample `case` and its masks.

        Args:
            case: Its scans must be aligned, and it must have a label file.
            brain_mask: The reference mask. With None the scans must be skull-stripped, and their foreground
                is the mask.
        """
        grid = case.anchor.cropped_volume.grid.with_spacing(_SPACING_MM)

        def downsample(volume: Volume) -> NDArray:
            return resample(resample_isotropic(volume, _SPACING_MM), grid)

        scans = {modality: downsample(subtract_background(scan)) for modality, scan in case.scans.items()}
        full_brain_mask = brain_mask or Volume(case.anchor.foreground.mask, case.anchor.cropped_volume.grid)
        brain, tumour = (
            downsample(full_brain_mask),
            downsample(Volume(read_reference(case.files, case).labels > 0, case.grid)),
        )
        return cls(
            {
                modality: torch.from_numpy(values / estimate_tissue_intensity(values)).half()
                for modality, values in scans.items()
            },
            torch.from_numpy(brain).half(),
            torch.from_numpy(tumour).half(),
            np.argwhere(brain > 0.5).mean(0),
            brain_mask is not None,
            full_brain_mask.compute_digest(),
        )


class HeadBatch(NamedTuple):
    """Images with their soft brain and tumour masks, each of shape (batch, 1, x, y, z)."""

    image: Tensor
    brain: Tensor
    tumour: Tensor


def _sample_tissue_texture(reference: Tensor, generator: Generator) -> Tensor:
    """Return an (x, y, z) texture that resembles muscle, fat and air."""
    noise = sample_smooth_noise(reference, int(generator.integers(2, 5)), generator) + sample_smooth_noise(
        reference, 9, generator
    )
    return (generator.uniform(0.3, 1.1) + generator.uniform(0, 0.5) * noise).clamp(min=0)


def _apply_box_filter(mask: Tensor, kernel_size: int) -> Tensor:
    """Return the mean of the (x, y, z) `mask` over a moving cube of odd side `kernel_size`."""
    for kernel in np.eye(3, dtype=int) * (kernel_size - 1) + 1:
        mask = F.avg_pool3d(mask[None], kernel.tolist(), 1, (kernel // 2).tolist())[0]
    return mask


def _synthesize_t2(t1_weighted: Tensor, flair: Tensor, brain: Tensor, generator: Generator) -> Tensor:
    """Synthesise a T2-like image from a T1-weighted scan and FLAIR.

    Voxels that are dark on both scans are fluid, and become bright. Outside the brain bone is dark on both
    too and must stay dark, so only random regions become bright there, like the eyes.
    """
    dark = torch.sigmoid((generator.uniform(0.5, 0.75) - torch.maximum(t1_weighted, 0.8 * flair)) * 9)
    soft_brain = (_apply_box_filter(brain, 3) * generator.uniform(1, 2.5)).clamp(max=1)
    fluid_pockets = torch.sigmoid(6 * (sample_smooth_noise(brain, 6, generator) - 1)) * (flair > 0.12)
    tissue = (flair + generator.uniform(0, 0.8) * (1 - t1_weighted).clamp(-0.4, 0.4)).clamp(min=0)
    scalp = t1_weighted * generator.uniform(0.2, 1.1)
    return torch.lerp(scalp, tissue, brain) + dark * torch.maximum(
        soft_brain, fluid_pockets
    ) * generator.uniform(1, 3)


def _add_synthetic_skull(image: Tensor, brain: Tensor, generator: Generator) -> Tensor:
    """Return the skull-stripped `image` with shells of CSF, bone and fat around `brain`.

    This makes the real T2 scans usable for training, although none of them has a skull.
    """
    brain_distance = ndimage.distance_transform_edt(brain[::2, ::2, ::2].numpy() < 0.5).astype(np.float32)
    depth = F.interpolate(torch.from_numpy(brain_distance)[None, None], scale_factor=2, mode="trilinear")[
        0, 0
    ]
    depth *= 1 + generator.uniform(0, 0.2) * sample_smooth_noise(brain, 12, generator)
    fluid_depth, bone_depth, scalp_depth = np.cumsum(generator.uniform((0.2, 0.6, 0.7), (0.7, 1.5, 1.8)))
    fat = torch.lerp(
        torch.tensor(1.0), _sample_tissue_texture(brain, generator), generator.random()
    ) * generator.uniform(0.5, 2.2)
    shells = fat * (depth < scalp_depth)
    shells[depth < bone_depth] = generator.uniform(0.03, 0.3)
    shells[depth < fluid_depth] = float(
        image.flatten()[brain.flatten() > 0.9].std() * generator.uniform(0.5, 5)
    )
    return image + (1 - brain) * _apply_box_filter(shells, 3).lerp(shells, generator.random())


def _add_neck(image: Tensor, brain: Tensor, generator: Generator) -> None:
    """Fill the empty space below `brain` with a synthetic neck, in place. Few training heads have one."""
    side = image.shape[0]
    x, y, z = torch.meshgrid(*[torch.linspace(-1, 1, side)] * 3, indexing="ij")
    shift, width = generator.uniform(-0.1, 0.3), generator.uniform(0.5, 0.9)
    neck = (torch.hypot(x, 0.8 * (y - shift)) < width) & (z < generator.uniform(-0.5, -0.2))
    is_empty = (_apply_box_filter(image, 5) < 0.08) & (_apply_box_filter(brain, 5) == 0)
    image += _sample_tissue_texture(image, generator) * _apply_box_filter((neck & is_empty).float(), 3)


class HeadDataset(Dataset[HeadBatch]):
    """Augmented batches of heads for one process, indexed by training step."""

    def __init__(
        self, heads: Sequence[HeadCase], recipe: AuxiliaryRecipe, rank: int, process_count: int
    ) -> None:
        self.recipe, self.rank, self.process_count = recipe, rank, process_count
        sorted_heads = sorted(heads, key=lambda head: head.digest)
        self.heads_with_skull = [head for head in sorted_heads if head.has_skull]
        self.stripped_heads = [head for head in sorted_heads if not head.has_skull] or self.heads_with_skull

    def __getitem__(self, step: int) -> HeadBatch:
        sample_indices = get_sample_indices(step, self.recipe.batch, self.rank, self.process_count)
        samples = [
            self._build_sample(np.random.default_rng([self.recipe.seed, sample_index]))
            for sample_index in sample_indices
        ]
        return HeadBatch(*(torch.stack(tensors)[:, None] for tensors in zip(*samples, strict=True)))

    def _warp_randomly(self, head: HeadCase, arrays: list[Tensor], generator: Generator) -> Tensor:
        """Stack `arrays`, and resample them to one patch with a random rotation, scale, flip and shift."""
        matrix = sample_linear_transform(generator, 40 if generator.random() < 0.3 else 12, 0.18)
        matrix = matrix * (generator.choice([-1, 1]), 1, 1) * self.recipe.network.spacing / _SPACING_MM
        centre = head.centre + generator.normal(0, 8, 3) / _SPACING_MM
        return warp(torch.stack(arrays).float(), matrix, self.recipe.patch, centre, padding="zeros")

    def _build_sample(self, generator: Generator) -> HeadBatch:
        """Return one augmented head, whose tensors have the shape (x, y, z)."""
        heads = self.heads_with_skull if generator.random() < _WITH_SKULL_FRACTION else self.stripped_heads
        head = heads[generator.integers(len(heads))]
        scans = list(head.scans.values())
        arrays = [head.brain, head.tumour, scans[generator.integers(len(scans))]]
        if head.has_skull and Modality.FLAIR in head.scans and generator.random() < 0.2:
            brain, tumour, *warped_scans = self._warp_randomly(
                head, [*arrays[:2], scans[0], head.scans[Modality.FLAIR]], generator
            )
            image = _synthesize_t2(warped_scans[0], warped_scans[1], brain, generator)
        else:
            brain, tumour, image = self._warp_randomly(head, arrays, generator)
        if head.has_skull and generator.random() < 0.05:
            image *= brain
        elif head.has_skull or generator.random() < 0.65:
            if not head.has_skull:
                image = _add_synthetic_skull(image, brain, generator)
            elif generator.random() < 0.3:  # fat may be suppressed, or bright near the coil
                image *= 1 + (1 - _apply_box_filter(brain, 5)) * generator.uniform(-0.7, 0.6)
            if generator.random() < 0.4:
                _add_neck(image, brain, generator)
            image += generator.uniform(0, 0.06) * _sample_white_noise(image.shape, generator).abs()
        if generator.random() < 0.02:  # a negative sample without a head
            image, brain, tumour = _sample_tissue_texture(image, generator), 0 * brain, 0 * tumour
        if generator.random() < 0.25:
            simulate_low_resolution(image, sample_voxel_size(generator.uniform(1.3, 3), generator))
        image = image ** float(np.exp(generator.uniform(-0.35, 0.35)))
        image *= (generator.uniform(0, 0.25) * sample_smooth_noise(image, 32, generator)).exp()
        view_mask = sample_field_of_view(self.recipe.patch, generator)
        gain = np.float32(generator.uniform(0.8, 1.25))
        scaled = scale_head_intensities(image.mul_(view_mask).numpy()) * gain
        return HeadBatch(torch.from_numpy(scaled), brain * view_mask, tumour * view_mask)


def _sample_white_noise(shape: torch.Size, generator: Generator) -> Tensor:
    return torch.from_numpy(generator.standard_normal(shape, np.float32))


class BrainMaskTask(AuxiliaryTask):
    """The training task of the brain-mask network. At least one of `heads` must have a skull."""

    def __init__(self, recipe: AuxiliaryRecipe, heads: Sequence[HeadCase]) -> None:
        if not any(head.has_skull for head in heads):
            raise CfciError("No case has a brain mask to train on. Provide masks with --brain-masks.")
        super().__init__(recipe, [head.digest for head in heads])
        self.heads = heads

    @override
    def build_dataset(self, rank: int = 0, process_count: int = 1) -> HeadDataset:
        return HeadDataset(self.heads, self.recipe, rank, process_count)

    @override
    def compute_loss(self, output: Tensor, batch: HeadBatch) -> Tensor:
        weight = 1 + _TUMOUR_WEIGHT * batch.tumour
        return 10 * F.binary_cross_entropy_with_logits(output.float(), batch.brain, weight)
