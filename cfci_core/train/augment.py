"""Random spatial and intensity augmentations that simulate other patients and scanners.

Each runs on its patch's device. None copies a value to the host, which would synchronise a GPU. Unless stated
otherwise, `image` is a (CHANNELS, x, y, z) tensor of z-scores at 1 mm that is 0 outside the brain.
"""

__lazy_modules__ = ["monai.transforms"]

import numpy as np
import torch
from monai.transforms import Rand3DElastic
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional as F

from cfci_core.modality import CHANNELS, Modality
from cfci_core.tensors import crop_or_pad, to_tensor_like
from cfci_core.train.recipe import Augmentation

_T1, _T1CE, _T2, _FLAIR = (
    CHANNELS.index(m) for m in (Modality.T1, Modality.T1CE, Modality.T2, Modality.FLAIR)
)
_ZERO_SIGNAL_OFFSET = 4.0  # zero signal lies about this many z-scores below the brain's mean


def sample_white_noise(reference: Tensor, generator: Generator) -> Tensor:
    """Return standard normal noise with the shape and device of `reference`."""
    torch_generator = torch.Generator(reference.device).manual_seed(int(generator.integers(2**31)))
    return torch.randn(reference.shape, generator=torch_generator, device=reference.device)


def sample_smooth_noise(reference: Tensor, cell_size: int, generator: Generator) -> Tensor:
    """Return (x, y, z) noise for the last three axes of `reference`, correlated over `cell_size` voxels."""
    shape = reference.shape[-3:]
    coarse_noise = to_tensor_like(
        reference, generator.standard_normal([1, 1, *(size // cell_size + 2 for size in shape)], np.float32)
    )
    return F.interpolate(coarse_noise, shape, mode="trilinear")[0, 0]


def sample_displacements(generator: Generator, side: int, max_std: float) -> NDArray:
    """Return (3, n, n, n) displacements for `warp`, with a standard deviation of up to `max_std` voxels.

    The control points are about 32 voxels apart in a cube of `side` voxels.
    """
    return generator.normal(0, generator.uniform(0, max_std), (3, *[side // 32 + 1] * 3))


def sample_linear_transform(generator: Generator, max_degrees: float, max_zoom: float) -> NDArray:
    """Return a random (3, 3) rotation and scaling matrix.

    Args:
        generator: Draws the angles and scale factors.
        max_degrees: The maximum rotation about each axis.
        max_zoom: The maximum relative change of the isotropic scale. Each axis varies by a further third of
            it.
    """
    rotation = Rotation.from_euler("xyz", generator.uniform(-max_degrees, max_degrees, 3), degrees=True)
    scale = generator.uniform(1 - max_zoom, 1 + max_zoom) * generator.uniform(
        1 - max_zoom / 3, 1 + max_zoom / 3, 3
    )
    return rotation.as_matrix() * scale


def warp(
    block: Tensor,
    matrix: NDArray,
    side: int,
    centre: NDArray | None = None,
    *,
    padding: str = "border",
    displacements: NDArray | None = None,
) -> Tensor:
    """Resample a cube from `block` by trilinear interpolation.

    Args:
        block: Shape (channels, x, y, z).
        matrix: The (3, 3) map from voxel offsets in the cube to voxel offsets in the block.
        side: The cube's side length in voxels.
        centre: The index in the block of the cube's centre. None selects the block's centre.
        padding: The values outside the block: `"border"` or `"zeros"`.
        displacements: Additional offsets in voxels, of shape (3, n, n, n), at evenly spaced control points
            from corner to corner of the cube.

    Returns:
        A tensor of shape (channels, side, side, side).
    """
    block_shape = np.array(block.shape[1:]).reshape(3, 1, 1, 1)
    displacements = np.zeros((3, 2, 2, 2)) if displacements is None else displacements
    offsets = (np.indices(displacements.shape[1:]) / (displacements.shape[1] - 1) - 0.5) * (side - 1)
    coordinates = 2 * (np.tensordot(matrix, offsets, 1) + displacements)
    if centre is not None:
        coordinates += 2 * centre.reshape(block_shape.shape) + 1 - block_shape
    control_points = to_tensor_like(block, (coordinates / block_shape)[None, ::-1])  # torch expects z, y, x
    grid = F.interpolate(control_points, (side,) * 3, mode="trilinear", align_corners=True).movedim(1, -1)
    return F.grid_sample(block[None], grid, padding_mode=padding, align_corners=False)[0]


def apply_elastic_deformation(block: Tensor, generator: Generator) -> Tensor:
    """Return the (channels, x, y, z) `block` after MONAI's random elastic deformation."""
    transform = Rand3DElastic((5, 7), (50, 150), prob=1, padding_mode="border", device=block.device)
    transform.set_random_state(int(generator.integers(2**31)))
    return torch.as_tensor(transform(block)).as_subclass(Tensor)


def add_scalp(image: Tensor, brain_distance_mm: Tensor, generator: Generator) -> None:
    """Add what an oversized brain mask leaves around the brain, in place.

    Dark CSF and bone are innermost, followed by patches of bright fat. `brain_distance_mm` is each voxel's
    distance from the brain, of shape (x, y, z).
    """
    thickness_mm = generator.uniform(1, 7) + 3 * sample_smooth_noise(brain_distance_mm, 24, generator)
    shell = (brain_distance_mm > 0) & (brain_distance_mm < thickness_mm.clamp(max=8))
    fat_fraction = torch.sigmoid(
        brain_distance_mm
        - generator.uniform(1, 5)
        + 1.5 * sample_smooth_noise(brain_distance_mm, 8, generator)
    )
    for channel in image:
        dark_level, bright_level = generator.uniform(-3.5, 0), generator.uniform(-1, 5)
        scalp = (
            dark_level
            + (bright_level - dark_level) * fat_fraction
            + 0.4 * sample_white_noise(fat_fraction, generator)
        )
        channel[:] = scalp.where(shell, channel)


def brighten_cortex(image: Tensor, tumour_mask: Tensor, generator: Generator) -> None:
    """Brighten the grey matter outside `tumour_mask` on FLAIR, in place, as the insula often appears.

    Grey matter is estimated as the tissue that is dark on T1 and is not CSF.
    """
    grey_matter = torch.sigmoid(-4 * image[_T1]) * torch.sigmoid(4 * image[_FLAIR] + 2) * (1 - tumour_mask)
    strength = generator.uniform(0.2, 0.9) * (
        1 + 0.6 * sample_smooth_noise(tumour_mask, 32, generator)
    ).clamp(min=0)
    image[_FLAIR] += grey_matter * strength * (image[_T1] != 0)


def add_white_matter_disease(image: Tensor, tumour_mask: Tensor, generator: Generator) -> None:
    """Add unlabelled FLAIR hyperintensities to deep white matter, away from the tumour, in place.

    They are scattered plaques, as in multiple sclerosis; confluent caps and bands along the ventricles, as in
    small-vessel disease; or both.
    """
    excluded = torch.maximum(tumour_mask, (image[_FLAIR] == 0).float())
    near_excluded = F.max_pool3d(F.max_pool3d(excluded[None], 4), 5, 1, 2)
    deep = 1 - F.interpolate(near_excluded[None], tumour_mask.shape, mode="trilinear")[0, 0]
    fluid = torch.sigmoid(-4 * image[_FLAIR] - 5) * torch.sigmoid(-4 * image[_T1] + 1) * deep
    ventricles = (F.avg_pool3d(fluid[None], 4) > 0.7).float()  # sulci are too narrow to fill a cell
    proximity = F.avg_pool3d(F.avg_pool3d(F.pad(ventricles, (2,) * 6), 3, 1), 3, 1)
    proximity = F.interpolate(proximity[None], tumour_mask.shape, mode="trilinear")[0, 0].sqrt()
    field = sample_smooth_noise(tumour_mask, int(generator.integers(4, 11)), generator) * generator.uniform(
        0.5, 1
    )
    field += 0.5 * sample_smooth_noise(tumour_mask, 32, generator)
    if generator.random() < 0.65:
        field += proximity * generator.uniform(1.5, 4.5) - 0.4
    white_matter = torch.sigmoid(4 * image[_T1] + 3) * torch.sigmoid(4 * image[_FLAIR] + 4)
    lesions = (
        torch.sigmoid(generator.uniform(3, 12) * (field - generator.uniform(0.6, 1.3))) * deep * white_matter
    )
    lesions *= generator.uniform(1, 3.8)
    t1_darkening = -generator.uniform(0.05, 0.6)
    contrasts = {_FLAIR: 1, _T2: generator.uniform(0.4, 0.9), _T1: t1_darkening, _T1CE: 0.7 * t1_darkening}
    for channel, contrast in contrasts.items():
        image[channel] += contrast * lesions * (image[channel] != 0)


def shift_scans(image: Tensor, generator: Generator) -> None:
    """Translate random scans by up to 2 mm per axis, in place. T1ce does not move.

    Within a patch, a small rotation is close to a translation.
    """
    for scan, modality in zip(image, CHANNELS, strict=True):
        if modality is not Modality.T1CE and generator.random() < 0.6:
            scan[:] = crop_or_pad(scan, generator.normal(0, 1, 3).round().clip(-2, 2), scan.shape)


def simulate_low_resolution(scan: Tensor, voxel_size: NDArray) -> None:
    """Blur the (x, y, z) `scan` in place, as if acquired with a (3,) `voxel_size` in current voxels."""
    coarse_shape = np.rint(scan.shape / voxel_size).astype(int).tolist()
    downsampled = F.interpolate(scan[None, None], coarse_shape, mode="area")
    scan[:] = F.interpolate(downsampled, scan.shape, mode="trilinear")[0, 0]


def sample_voxel_size(thickness: float, generator: Generator) -> NDArray:
    """Return a (3,) voxel size that is `thickness` on one random axis, usually the axial one, and else 1."""
    return np.where(np.arange(3) == generator.choice(3, p=[0.15, 0.15, 0.7]), thickness, 1.0)


def sample_field_of_view(side: int, generator: Generator) -> Tensor:
    """Return a (side, side, side) mask of ones in which up to half of an axis may be zeroed from one end.

    The superior-inferior axis is truncated most often.
    """
    mask = torch.ones(side, side, side)
    for axis, probability in enumerate((0.06, 0.08, 0.35)):
        if generator.random() < probability:
            slice_count = int(generator.uniform(0.08, 0.5) * side)
            mask.narrow(axis, int(generator.choice([0, side - slice_count])), slice_count).zero_()
    return mask


def simulate_thick_slices(image: Tensor, generator: Generator) -> None:
    """Average random scans over slices of 2 to 6 mm, in place."""
    thickness = generator.uniform(2, 6)
    for scan in image:
        if generator.random() < 0.7:
            simulate_low_resolution(scan, sample_voxel_size(thickness, generator))


def simulate_clinical_resolution(image: Tensor, generator: Generator) -> None:
    """Simulate thick, oblique slices in place, on most scans but rarely on T1ce.

    The brain's outline stays sharp.
    """
    for scan, modality in zip(image, CHANNELS, strict=True):
        if generator.random() < (0.25 if modality is Modality.T1CE else 0.9):
            brain = scan != 0
            simulate_low_resolution(
                scan,
                np.maximum(
                    sample_voxel_size(generator.uniform(3, 6.5), generator), generator.uniform(1, 2.6, 3)
                ),
            )
            scan *= brain * generator.uniform(1, 1.2)  # z-scoring restores the variance that blurring removes


def blur_volume(scan: Tensor, sigma: float) -> Tensor:
    """Blur the last three axes of `scan` with a three-voxel kernel of standard deviation `sigma` voxels."""
    for axis in (-3, -2, -1):
        scan = scan.lerp(scan.roll(1, axis).lerp_(scan.roll(-1, axis), 0.5), sigma**2)
    return scan


def apply_gamma(scan: Tensor, gamma: float) -> Tensor:
    """Return `scan` after a gamma correction that preserves its mean and standard deviation."""
    (std, mean), minimum = torch.std_mean(scan), scan.amin()
    corrected = (scan - minimum).pow_(gamma)
    new_std, new_mean = torch.std_mean(corrected)
    return torch.addcmul(mean, corrected - new_mean, std / (new_std + 1e-8))


def augment_intensity(scan: Tensor, settings: Augmentation, generator: Generator) -> Tensor:
    """Return the (1, x, y, z) `scan` with random blur, bias field, gamma, noise, scale and shift."""
    if generator.random() < settings.blur:
        scan = blur_volume(scan, generator.uniform(0.4, 0.8))
    if generator.random() < settings.bias_field:
        field = generator.uniform(0, settings.bias_strength) * sample_smooth_noise(scan, 64, generator)
        scan = (scan + _ZERO_SIGNAL_OFFSET) * field.exp() - _ZERO_SIGNAL_OFFSET
    if generator.random() < settings.gamma:
        scan = apply_gamma(scan, float(np.exp(generator.uniform(-0.5, 0.5))))
    if generator.random() < settings.noise:
        scan = scan + generator.uniform(0, 0.3) * sample_white_noise(scan, generator)
    scale, shift = generator.uniform(-settings.intensity, settings.intensity, 2)
    return scan * (1 + scale) + shift
