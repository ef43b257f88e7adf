"""Training of the scan-type network. Scans of the class "other" are synthesised, for lack of real ones."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, override

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from cfci_core.errors import CfciError
from cfci_core.geometry import crop_or_pad
from cfci_core.modality import Modality
from cfci_core.models.auxiliary_networks import SCAN_TYPES
from cfci_core.preprocess.check_metrics import CoarseCase, standardise_intensities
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

# In the order of SCAN_TYPES. T1 and T1ce are the hardest to distinguish.
_CLASS_PROBABILITIES = (0.28, 0.28, 0.14, 0.14, 0.16)


class ScanTypeBatch(NamedTuple):
    """Images of shape (batch, 1, x, y, z), and the index of each in `SCAN_TYPES`."""

    image: Tensor
    scan_type: Tensor


def _synthesize_other_scan(scans: Mapping[Modality, NDArray], generator: Generator) -> Tensor:
    """Synthesise an (x, y, z) image of another contrast from the z-scores of all four `scans`."""
    t1, t1ce, t2, flair = (torch.from_numpy(scans[modality]) for modality in Modality)
    fluid, vessels = torch.sigmoid(2 * (t2 - flair - 1.5)), (t1ce - t1 - 0.7).relu()
    noise = torch.from_numpy(generator.standard_normal(t1.shape, np.float32))
    uniform = generator.uniform
    variant = generator.integers(7)
    # ADC: equal grey and white matter, very bright fluid and edema, and noise.
    if variant == 0:
        return (
            uniform(0, 0.2) * t2 + 2 * (t2 - 0.8).relu() + uniform(1, 4) * fluid + uniform(0.3, 0.7) * noise
        )
    if variant == 1:  # T2*: fluid hardly brighter than tissue, with dark veins and blood
        dark_spots = (sample_smooth_noise(t1, 3, generator) - 1.5).relu()
        return (
            0.4 * t2.clamp(max=1.5) + 0.5 * flair.clamp(-0.7, 1) - uniform(0.8, 2) * vessels - 5 * dark_spots
        )
    if variant == 2:  # CT: little contrast and much noise; fluid and edema dark
        return (
            -uniform(2, 4) * fluid
            - uniform(0.1, 0.4) * t1
            - 0.5 * (flair - 1).relu()
            + uniform(0.3, 0.8) * noise
        )
    # CT, derived from T2 alone.
    if variant == 5:
        return -uniform(0.5, 1.5) * (t2 - uniform(-0.3, 0.5)).abs().clamp(max=3) + uniform(0.4, 1.2) * noise
    if variant == 3:  # a subtraction image
        return t1ce - uniform(0.9, 1.3) * t1
    # SWI or perfusion: only vessels have contrast.
    if variant == 4:
        return 0.2 * flair + int(generator.choice([-2, 2])) * vessels + 0.4 * noise
    return sample_smooth_noise(t1, int(generator.integers(2, 8)), generator)


class ScanTypeDataset(Dataset[ScanTypeBatch]):
    """Augmented batches of scans for one process, indexed by training step."""

    def __init__(
        self, cases: Sequence[CoarseCase], recipe: AuxiliaryRecipe, rank: int, process_count: int
    ) -> None:
        self.recipe, self.rank, self.process_count = recipe, rank, process_count
        requirements = [*({modality} for modality in Modality), set(Modality)]
        self.cases_by_class = [
            [case for case in cases if required <= case.scans.keys()] for required in requirements
        ]
        if not all(self.cases_by_class):
            raise CfciError("At least one case must have all four scans.")

    def __getitem__(self, step: int) -> ScanTypeBatch:
        sample_indices = get_sample_indices(step, self.recipe.batch, self.rank, self.process_count)
        samples = [
            self._build_sample(np.random.default_rng([self.recipe.seed, sample_index]))
            for sample_index in sample_indices
        ]
        return ScanTypeBatch(*map(torch.stack, zip(*samples, strict=True)))

    def _build_sample(self, generator: Generator) -> ScanTypeBatch:
        """Return one augmented scan of a random class, without a batch axis."""
        class_index = int(generator.choice(len(SCAN_TYPES), p=_CLASS_PROBABILITIES))
        case = self.cases_by_class[class_index][generator.integers(len(self.cases_by_class[class_index]))]
        modality = (*Modality, Modality.T2)[class_index]
        brain_mask = torch.from_numpy(case.masks[modality]).float()
        image = (
            torch.from_numpy(case.scans[modality])
            if class_index < len(Modality)
            else _synthesize_other_scan(case.scans, generator)
        )
        image_and_mask = torch.stack([image * brain_mask, brain_mask])
        if generator.random() < 0.35:
            voxel_size = np.maximum(
                sample_voxel_size(generator.uniform(1.3, 3.3), generator), generator.uniform(1, 1.5)
            )
            for channel in image_and_mask:
                simulate_low_resolution(channel, voxel_size)
        side = self.recipe.patch
        centre = np.array(brain_mask.shape) / 2 + generator.normal(0, 2.5, 3)
        if generator.random() < 0.5:
            matrix = sample_linear_transform(generator, 20, 0.15)
            image_and_mask = warp(image_and_mask, matrix, side, centre, padding="zeros")
        else:
            image_and_mask = torch.from_numpy(
                crop_or_pad(image_and_mask.numpy(), np.rint(centre - side / 2), (side,) * 3)
            )
        image_and_mask = image_and_mask.flip(1) if generator.random() < 0.5 else image_and_mask
        mask = image_and_mask[1] * sample_field_of_view(side, generator) > generator.uniform(0.4, 0.95)
        image = (image_and_mask[0] / image_and_mask[1].clamp(min=0.3) + 5).clamp(min=0)
        image *= (generator.uniform(0, 0.12) * sample_smooth_noise(image, 32, generator)).exp()
        if generator.random() < 0.4:
            image = 5 * (image / 5) ** float(np.exp(generator.uniform(-0.5, 0.5)))
        if generator.random() < 0.4:
            image += (
                0.6
                * generator.random() ** 2
                * torch.from_numpy(generator.standard_normal(image.shape, np.float32))
            )
        return ScanTypeBatch(
            torch.from_numpy(standardise_intensities(image.numpy(), mask.numpy()))[None],
            torch.tensor(class_index),
        )


class ScanTypeTask(AuxiliaryTask):
    """The training task of the scan-type network, on `cases` keyed by their digests."""

    def __init__(self, recipe: AuxiliaryRecipe, cases: Mapping[str, CoarseCase]) -> None:

        super().__init__(recipe, list(cases))
        self.cases = [cases[digest] for digest in sorted(cases)]

    @override
    def build_dataset(self, rank: int = 0, process_count: int = 1) -> ScanTypeDataset:
        return ScanTypeDataset(self.cases, self.recipe, rank, process_count)

    @override
    def compute_loss(self, output: Tensor, batch: ScanTypeBatch) -> Tensor:
        return F.cross_entropy(output.float(), batch.scan_type, label_smoothing=0.005)
