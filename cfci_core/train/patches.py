"""Training batches. Each is a pure function of seed, rank and step, so that a run resumes exactly."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from cfci_core.geometry import compute_overlap_indices
from cfci_core.labels import Channel, Region
from cfci_core.modality import CHANNELS, Modality, has_sufficient_modalities
from cfci_core.models.device import CPU
from cfci_core.tensors import to_tensor_like
from cfci_core.train import augment, lesions, surgery
from cfci_core.train.anatomy import Anatomy, measure_anatomy
from cfci_core.train.cache import CachedCase, DeviceCache
from cfci_core.train.pasting import Donor, paste_lesion
from cfci_core.train.recipe import Recipe
from cfci_core.train.targets import LABEL_MEMBERSHIP, TARGET_CHANNELS, Masks

_SCAN_COUNT = len(CHANNELS)
_MIN_TUMOUR_POINTS = 300  # of the 1,000 that the cache holds for each label
# T1ce minus T1 in z-scores; 75% of real tumours exceed it.
_MIN_VISIBLE_ENHANCEMENT = 1.2
_FLAIR_COMPANION_SETS = ((), (Modality.T1,), (Modality.T1CE,), (Modality.T2,))


class Batch(NamedTuple):
    """A batch of training patches."""

    image: Tensor
    """(batch, CHANNELS, x, y, z) z-scores."""
    target: Tensor
    """(batch, TARGET_CHANNELS, x, y, z) masks."""
    is_known: Tensor
    """(batch, TARGET_CHANNELS): whether the patch supervises the channel."""


def get_sample_indices(step: int, batch_size: int, rank: int, process_count: int) -> range:
    """Return the run-wide indices of the samples that the process `rank` trains on at `step`."""
    first_index = (step * process_count + rank) * batch_size
    return range(first_index, first_index + batch_size)


class PatchDataset(Dataset[Batch]):
    """Augmented batches of patches for one process, indexed by training step.

    Args:
        cases: The training cases, whose order has no effect.
        recipe: Provides the seed and the sampling and augmentation settings.
        rank: The index of this process.
        process_count: The number of processes in the run.
        device: Where the patches are built.
    """

    def __init__(
        self,
        cases: Sequence[CachedCase],
        recipe: Recipe,
        rank: int = 0,
        process_count: int = 1,
        device: torch.device = CPU,
    ) -> None:
        self.recipe, self.rank, self.process_count = recipe, rank, process_count
        self.device_cache = DeviceCache(device)
        repeated_cases = [
            case
            for case in sorted(cases, key=lambda case: case.digest)
            for _ in range(recipe.sampling.low_grade_repeats if case.low_grade else 1)
        ]
        tumour_cases = [case for case in repeated_cases if case.has_tumour]
        self.tumour_free_cases = [case for case in repeated_cases if not case.has_tumour]
        self.subregion_cases = [case for case in tumour_cases if case.has_parts]
        self.whole_tumour_cases = [case for case in tumour_cases if not case.has_parts]
        self.donor_cases = [case for case in self.subregion_cases if len(case.modalities) == _SCAN_COUNT]
        self._anatomies: dict[str, Anatomy] = {}
        self._donors: dict[str, Donor] = {}

    def _get_anatomy(self, case: CachedCase) -> Anatomy:
        if case.digest not in self._anatomies:
            self._anatomies[case.digest] = measure_anatomy(
                case.load_array("image"), case.load_array("labels"), case.load_array("distance") == 0
            )
        return self._anatomies[case.digest]

    def _get_donor(self, case: CachedCase) -> Donor:
        if case.digest not in self._donors:
            self._donors[case.digest] = Donor(
                case.load_array("image"), case.load_array("labels"), self.device_cache.device
            )
        return self._donors[case.digest]

    def __getitem__(self, step: int) -> Batch:
        sample_indices = get_sample_indices(step, self.recipe.sampling.batch, self.rank, self.process_count)
        patches = [self._build_sample(sample_index) for sample_index in sample_indices]
        return Batch(*map(torch.stack, zip(*patches, strict=True)))

    def _select_case(self, sample_index: int) -> CachedCase:
        """Return the case of a sample. The three groups of cases are interleaved, with separate epochs."""
        sampling, draw_index = self.recipe.sampling, sample_index
        groups = [
            (cases, fraction)
            for cases, fraction in (
                (self.tumour_free_cases, sampling.tumour_free_fraction),
                (self.whole_tumour_cases, sampling.whole_tumour_share),
                (self.subregion_cases, 1),
            )
            if cases
        ]
        for cases, fraction in groups:
            drawn_count = math.floor(draw_index * fraction)
            if cases is groups[-1][0]:
                break
            if math.floor((draw_index + 1) * fraction) > drawn_count:
                draw_index = drawn_count
                break
            draw_index -= drawn_count
        epoch, position = divmod(draw_index, len(cases))
        return cases[np.random.default_rng([self.recipe.seed, 0, epoch]).permutation(len(cases))[position]]

    def _build_sample(self, sample_index: int) -> Batch:
        """Return one augmented patch, whose tensors have no batch axis."""
        case, settings = self._select_case(sample_index), self.recipe.augmentation
        generator = np.random.default_rng([self.recipe.seed, 1, sample_index])
        block, to_patch = self._extract_block(case, generator)
        image, target = block[:_SCAN_COUNT], (block[_SCAN_COUNT:] > 0.5).float()
        masks = Masks(*target)
        self._augment_tumour(image, masks, case, generator)
        if settings.resection and generator.random() < settings.resection:
            self._simulate_resection(image, masks, case, to_patch, generator)
        elif settings.cystic_necrosis and generator.random() < settings.cystic_necrosis and case.has_parts:
            surgery.liquefy_necrosis(image, masks, self._get_anatomy(case).csf_levels, generator)
        if settings.small_lesions and generator.random() < settings.small_lesions and self.donor_cases:
            for centre in self._list_free_points(case, to_patch, generator)[: generator.integers(1, 4)]:
                donor = self._get_donor(self.donor_cases[generator.integers(len(self.donor_cases))])
                paste_lesion(image, target, donor.shrink(generator), centre)
        if generator.random() < settings.bright_cortex:
            augment.brighten_cortex(image, masks.whole + masks.cavity, generator)
        if generator.random() < settings.white_matter_disease:
            augment.add_white_matter_disease(image, masks.whole + masks.cavity, generator)
        if settings.flip:
            axes = [axis for axis in (1, 2, 3) if generator.random() < 0.5]
            image, target = image.flip(axes), target.flip(axes)
        if generator.random() < settings.misalign:
            augment.shift_scans(image, generator)
        if not case.thick_slices:
            if generator.random() < settings.thick_slices:
                augment.simulate_thick_slices(image, generator)
            elif generator.random() < settings.coarse_scans:
                augment.simulate_clinical_resolution(image, generator)
        if self.recipe.sampling.renormalise:
            std, mean = torch.std_mean(image, (1, 2, 3), keepdim=True)
            image = (image - mean) / std.clamp(min=1e-3)
        modalities = self._sample_modalities(case, generator)
        for scan, modality in zip(image.split(1), CHANNELS, strict=True):
            if modality in modalities:
                scan[:] = augment.augment_intensity(scan, settings, generator).where(scan != 0, 0)
            else:
                scan.zero_()
        has_subregions = case.has_parts and Modality.T1CE in modalities
        # The reference of a later visit may leave its cavity unlabelled.
        has_cavity = not case.source.possibly_treated or self._get_anatomy(case).has_cavity
        flags = {
            Channel.ET: has_subregions,
            Channel.TC: has_subregions,
            Channel.WT: True,
            Channel.CAVITY: has_cavity,
        }
        return Batch(
            image, target, to_tensor_like(image, [flags[channel] for channel in TARGET_CHANNELS]).bool()
        )

    def _list_free_points(
        self, case: CachedCase, to_patch: Callable[[NDArray], NDArray], generator: Generator
    ) -> NDArray:
        """Return (n, 3) patch coordinates in healthy solid brain, in random order."""
        points = to_patch(self._get_anatomy(case).parenchyma_points)
        return generator.permutation(
            points[((points > 6) & (points < self.recipe.sampling.patch - 7)).all(1)]
        )

    def _simulate_resection(
        self,
        image: Tensor,
        masks: Masks,
        case: CachedCase,
        to_patch: Callable[[NDArray], NDArray],
        generator: Generator,
    ) -> None:
        """Simulate surgery on the tumour if it is in the patch, and else in healthy brain."""
        anatomy = self._get_anatomy(case)
        points = to_patch(case.load_array("points")[1:].reshape(-1, 3))
        points = points[((points > 0) & (points < self.recipe.sampling.patch)).all(1)]
        has_tumour = len(points) > _MIN_TUMOUR_POINTS
        points = points if has_tumour else self._list_free_points(case, to_patch, generator)
        if not len(points):
            return
        has_core = has_tumour and case.has_parts and anatomy.volumes_ml[Region.TC] > 2
        is_complete = (
            has_core and {Modality.T1, Modality.T1CE} <= set(case.modalities) and generator.random() < 0.65
        )
        centre = points.mean(0) if is_complete else generator.choice(points)
        surface = to_patch(anatomy.surface_points)
        entry = surface[np.linalg.norm(surface - centre, axis=1).argmin()]
        resect = surgery.resect_core if is_complete else surgery.resect_near_tumour
        resect(image, masks, surgery.SurgicalSite(centre, entry, anatomy.csf_levels), generator)

    def _sample_modalities(self, case: CachedCase, generator: Generator) -> set[Modality]:
        """Return the modalities of `case` that remain after random modality dropout."""
        settings = self.recipe.augmentation
        modalities = set(case.modalities)
        if generator.random() < settings.missing_scans * (1 if case.has_parts else 2):
            modalities &= {Modality.FLAIR, *_FLAIR_COMPANION_SETS[generator.integers(4)]}
        elif generator.random() < settings.missing_scan:
            modalities -= {CHANNELS[generator.integers(_SCAN_COUNT)]}
        elif generator.random() < settings.missing_t2:
            modalities -= {Modality.T2}
        return modalities if has_sufficient_modalities(modalities) else set(case.modalities)

    def _augment_tumour(self, image: Tensor, masks: Masks, case: CachedCase, generator: Generator) -> None:
        """Apply the random augmentations of the tumour's appearance, in place."""
        settings = self.recipe.augmentation
        enhancing, core, whole = masks.enhancing, masks.core, masks.whole
        if case.has_parts and not case.low_grade and {Modality.T1, Modality.T1CE} <= set(case.modalities):
            if generator.random() < settings.no_enhancement:
                lesions.fade_enhancement(image, core, generator.uniform(0, 0.08))
                lesions.blend_core(image, core, whole, generator.uniform(0, 0.6))
                enhancing.zero_()
            elif generator.random() < settings.faint_enhancement:
                min_fraction = _MIN_VISIBLE_ENHANCEMENT / lesions.measure_enhancement(image, enhancing).clamp(
                    min=_MIN_VISIBLE_ENHANCEMENT
                )
                lesions.fade_enhancement(image, core, min_fraction + (1 - min_fraction) * generator.random())
        if not case.has_parts and generator.random() < settings.cyst:
            lesions.add_cyst(image, whole, generator)
        if generator.random() < settings.tumour_contrast * (2 if case.low_grade else 1):
            lesions.scale_tumour_contrast(image, whole, generator)

    def _extract_block(
        self, case: CachedCase, generator: Generator
    ) -> tuple[Tensor, Callable[[NDArray], NDArray]]:
        """Return a random patch's stacked scans and masks, and the map from case to patch coordinates."""
        side, settings = self.recipe.sampling.patch, self.recipe.augmentation
        points = case.load_array("points")
        image, labels, distance = self.device_cache.load_tensors(case)
        is_near_tumour = len(points) > 1 and generator.random() < self.recipe.sampling.near_tumour
        centre = generator.choice(points[generator.integers(1, len(points)) if is_near_tumour else 0])
        sampling = self.recipe.sampling
        if (
            not is_near_tumour
            and sampling.near_hyperintensity
            and generator.random() < sampling.near_hyperintensity
        ):
            bright_points = self._get_anatomy(case).hyperintense_points
            centre = generator.choice(bright_points) if len(bright_points) else centre
        centre = centre + generator.integers(-side // 4, side // 4 + 1, 3)
        # Keep the patch inside the volume, because background carries little training signal.
        case_shape = np.array(labels.shape)
        inset = np.minimum(side // 2, case_shape // 2)
        centre = centre.clip(inset, case_shape - inset)

        matrix = displacements = None
        shape = np.full(3, side)
        if generator.random() < settings.warp:
            matrix = augment.sample_linear_transform(generator, settings.degrees, settings.zoom)
            displacements = (
                augment.sample_displacements(generator, side, settings.bend) if settings.bend else None
            )
            shape = np.ceil(np.abs(matrix).sum(1) * side + 2 * settings.bend).astype(int) + 2
        start = centre - shape // 2
        block_index, source_index = compute_overlap_indices(start, shape, case_shape)
        # A warp needs no padding: it repeats the border values, which are background in a cached case.
        block_shape = shape if matrix is None else labels[source_index].shape
        block = torch.empty(_SCAN_COUNT + len(TARGET_CHANNELS), *block_shape, device=self.device_cache.device)
        if matrix is None:
            block[:] = to_tensor_like(block, [*case.fill, *[0] * len(TARGET_CHANNELS)]).view(-1, 1, 1, 1)
        case_region = block[block_index] if matrix is None else block
        case_region[:_SCAN_COUNT] = image[source_index]
        case_region[_SCAN_COUNT:] = to_tensor_like(block, LABEL_MEMBERSHIP)[
            :, labels[source_index].to(block.device).int()
        ]
        if generator.random() < settings.scalp:
            augment.add_scalp(case_region[:_SCAN_COUNT], distance[source_index].to(block), generator)
        if matrix is not None:
            block = augment.warp(
                block, matrix, side, start + (shape - 1) / 2 - start.clip(0), displacements=displacements
            )
        inverse = np.eye(3) if matrix is None else np.linalg.inv(matrix)
        block = (
            augment.apply_elastic_deformation(block, generator)
            if generator.random() < settings.elastic
            else block
        )
        return block, lambda points: (points - start - (shape - 1) / 2) @ inverse.T + (side - 1) / 2
