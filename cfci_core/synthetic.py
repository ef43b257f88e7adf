"""A synthetic case with a known tumour, for the demo and for tests.

It is no person's anatomy: the outline is the brain template's, and the sulci and tumour are filtered noise.
"""

from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft, ndimage, special

from cfci_core import labels
from cfci_core.bundled import TEMPLATE_DIRECTORY
from cfci_core.cases.case import SYNTHETIC_MARKER_NAME
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.io import files, nifti
from cfci_core.labels import Convention, Region
from cfci_core.modality import Modality
from cfci_core.transforms import build_rigid_transform

_SHAPE = (160, 192, 160)
GRID = Grid(_SHAPE, np.eye(4)).crop_or_pad(-(np.array(_SHAPE) - 1) / 2, _SHAPE)
LEFT_FRONTAL = (-30.0, 22.0, 24.0)

# Mean intensities of white matter, grey matter, CSF, edema, enhancing rim, necrosis and vessels.
_INTENSITIES = {
    Modality.T1: (470, 365, 150, 350, 330, 235, 330),
    Modality.T1CE: (470, 390, 160, 365, 900, 250, 950),
    Modality.T2: (290, 400, 900, 640, 570, 850, 250),
    Modality.FLAIR: (290, 350, 90, 590, 520, 400, 240),
}


def _generate_bandpass_noise(rng: Generator, wavelength_mm: float) -> NDArray[np.float32]:
    """Return noise on `GRID` with unit standard deviation and wavelengths near `wavelength_mm`."""
    x, y, z = np.ix_(fft.fftfreq(_SHAPE[0]), fft.fftfreq(_SHAPE[1]), fft.rfftfreq(_SHAPE[2]))
    frequency_offset = np.sqrt((x * x + y * y + z * z).astype(np.float32)) * wavelength_mm - 1
    band = frequency_offset < 0.8
    spectrum = np.zeros(frequency_offset.shape, np.complex64)
    noise = rng.standard_normal((np.count_nonzero(band), 2)) @ [1, 1j]
    spectrum[band] = noise * np.exp(-12 * frequency_offset[band] ** 2)
    field = fft.irfftn(spectrum, _SHAPE)
    return field / field.std()


def _apply_soft_threshold(values: NDArray, threshold: NDArray | float, width: float) -> NDArray:
    """Return a sigmoid of scale `width` that rises from 0 to 1 as `values` passes `threshold`."""
    return special.expit((values - threshold) / np.float32(width))


def generate_case(
    seed: int = 0, centre: tuple[float, float, float] = LEFT_FRONTAL, *, is_follow_up: bool = False
) -> tuple[dict[Modality, NDArray[np.int16]], NDArray[np.uint8]]:
    """Generate four scans and their ground-truth labels on `GRID`.

    Args:
        seed: Seed of the anatomy and the noise.
        centre: World coordinates of the tumour's centre.
        is_follow_up: Generate the same head at a second visit, where the tumour has shrunk and a new lesion
            lies posterior to it.

    Returns:
        An int16 scan for each modality, and the `Label` values; all of shape `GRID.shape`.
    """
    rng = np.random.default_rng(seed)
    template_t1, brain_probability = (
        nifti.read_image(TEMPLATE_DIRECTORY / f"{name}.nii.gz").volume for name in ("t1", "brain")
    )
    coarse_depth = 2 * ndimage.distance_transform_edt(brain_probability.data > 127).astype(np.float32)
    depth = resample(Volume(ndimage.gaussian_filter(coarse_depth, 0.7), brain_probability.grid), GRID)
    template_intensity = resample(template_t1, GRID) / 255
    brain = resample(brain_probability, GRID) > 127
    x, y, z = np.ix_(*(np.arange(size, dtype=np.float32) - (size - 1) / 2 for size in _SHAPE))
    fold_noise, lobe_noise, texture_noise = (
        _generate_bandpass_noise(rng, 23),
        _generate_bandpass_noise(rng, 45),
        _generate_bandpass_noise(rng, 11),
    )

    # Approximate distance in mm to the nearest CSF: a sulcus, the midline fissure or the brain's surface.
    sulcus = 4.5 * np.abs(fold_noise) + 0.3 * np.maximum(depth - 19, 0) + 0.004 * depth**1.5
    fissure = np.abs(x + 0.4 * lobe_noise) + np.maximum(depth - 34, 0)
    csf_distance = np.minimum(sulcus, fissure).clip(max=depth - 1.5 + 0.4 * texture_noise)
    ventricles = (
        _apply_soft_threshold(-template_intensity, -0.7, 0.012)
        * _apply_soft_threshold(depth, 27, 1.5)
        * _apply_soft_threshold(z, -6, 2)
    )
    csf = np.maximum(_apply_soft_threshold(-csf_distance, -0.55, 0.22), ventricles)
    grey_matter = _apply_soft_threshold(-csf_distance, -2.9, 0.4)
    vessels = _apply_soft_threshold(-csf_distance, -0.9, 0.2) * _apply_soft_threshold(
        -np.abs(lobe_noise), -0.07, 0.02
    )

    dx, dy, dz = (
        axis - np.float32(centre_coordinate)
        for axis, centre_coordinate in zip((x, y, z), centre, strict=True)
    )
    core_distance = np.sqrt(dx * dx + (0.88 * dy) ** 2 + dz * dz) + 1.5 * lobe_noise
    new_lesion_distance = np.sqrt((dx + 2) ** 2 + (dy + 58) ** 2 + (dz + 2) ** 2) + lobe_noise
    if is_follow_up:
        core_distance = (core_distance + 3.5).clip(max=new_lesion_distance + 8)
    core = _apply_soft_threshold(-core_distance, -16 + 0.35 * texture_noise, 0.4)
    necrosis = _apply_soft_threshold(-core_distance, -10.5 + 1.2 * texture_noise, 0.6) * core
    edema_distance = np.sqrt(dx * dx + (0.75 * (dy + 5)) ** 2 + dz * dz) + 2 * lobe_noise
    if is_follow_up:
        edema_distance = (edema_distance + 4).clip(max=new_lesion_distance + 13)
    edema_extent = _apply_soft_threshold(-edema_distance, -22 - 1.3 * np.minimum(csf_distance, 4), 0.9)
    whole_tumour = np.maximum(edema_extent * (1 - ventricles) * _apply_soft_threshold(depth, 4, 0.6), core)

    scans = {}
    for modality, (white_intensity, *other_intensities) in _INTENSITIES.items():
        (
            grey_intensity,
            csf_intensity,
            edema_intensity,
            rim_intensity,
            necrosis_intensity,
            vessel_intensity,
        ) = other_intensities
        image = white_intensity + (grey_intensity - white_intensity) * grey_matter
        layers = (
            (csf, csf_intensity),
            (vessels, vessel_intensity),
            (whole_tumour, edema_intensity),
            (core, rim_intensity),
        )
        for weight, value in (*layers, (necrosis, necrosis_intensity)):
            image += (value - image) * weight
        image *= 1 + 0.012 * texture_noise + 0.035 * texture_noise * whole_tumour + 0.012 * lobe_noise
        image += 9 * rng.standard_normal(_SHAPE, np.float32)
        scans[modality] = (image.clip(1) * brain).astype(np.int16)
    et, tc, wt = (brain & (fraction > 0.5) for fraction in (core - necrosis, core, whole_tumour))
    return scans, labels.build_labels_from_masks({Region.ET: et, Region.TC: tc, Region.WT: wt})


def write_synthetic_case(
    case_directory: Path,
    seed: int = 0,
    centre: tuple[float, float, float] = LEFT_FRONTAL,
    *,
    is_follow_up: bool = False,
) -> Path:
    """Write a synthetic case in the BraTS 2020 layout, and return `case_directory`.

    The marker file is written last, so its presence also shows that the case is complete.

    Args:
        case_directory: Destination. Its name is the prefix of the file names.
        seed: Seed of the anatomy and the noise.
        centre: World coordinates of the tumour's centre.
        is_follow_up: Write the second visit, in which the head is also rotated and translated.
    """
    scans, reference_labels = generate_case(seed, centre, is_follow_up=is_follow_up)
    grid = (
        GRID.apply_transform(build_rigid_transform((0, 0, 0), (4, -6, 3), (5, 0, -4)))
        if is_follow_up
        else GRID
    )
    storage = nifti.from_affine(reference_labels, grid.affine).storage
    volumes: dict[str, NDArray] = {modality.lower(): scan for modality, scan in scans.items()}
    for name, data in {
        **volumes,
        "seg": labels.encode_labels(reference_labels, Convention.BRATS2020),
    }.items():
        files.write_atomically(
            case_directory / f"{case_directory.name}_{name}.nii.gz", nifti.to_bytes(data, storage)
        )
    files.write_atomically(
        case_directory / SYNTHETIC_MARKER_NAME, "Generated by CFCI Viewer. This is not a real patient.\n"
    )
    return case_directory
