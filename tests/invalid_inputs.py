"""Invalid cases derived from valid ones: mislabelled, mirrored, truncated or another patient's scans."""

from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy import ndimage

from cfci_core.cases.scan import Scan
from cfci_core.geometry import Volume
from cfci_core.io import nifti
from cfci_core.modality import Modality

T1, T1CE, T2, FLAIR = Modality


def replace_scans(case, **volumes):
    scans = dict(case.scans)
    for name, volume in volumes.items():
        scans[Modality[name.upper()]] = Scan.from_image(
            name, nifti.from_affine(volume.data, volume.grid.affine)
        )
    return replace(case, scans=scans)


def perturb_scan(scan, rng):
    """Return `scan` shifted by one voxel in x and y, with new noise and a weak bias field."""
    data = np.roll(scan.volume.data, (1, 1), (0, 1)) * rng.normal(1, 0.05, scan.volume.grid.shape).astype(
        "f4"
    )
    return Volume(data * np.linspace(0.95, 1.05, data.shape[1], dtype="f4")[:, None], scan.volume.grid)


def _normalise_by_median(case, modality):
    scan = case.scans[modality]
    return scan.volume.data.astype("f4") / scan.compute_quantile(0.5)


def simulate_adc(case, rng):
    """Simulate an ADC map: uniform tissue, with free water two to four times as bright."""
    t2 = ndimage.gaussian_filter(_normalise_by_median(case, T2), (1, 1, 2))
    adc = 0.8 + 2.5 * np.maximum(t2 - 1.2, 0) + ndimage.gaussian_filter(rng.normal(0, 0.5, t2.shape), 1)
    return Volume((adc.clip(0.05, 3.3) * (_normalise_by_median(case, T2) > 0)).astype("f4"), case.grid)


def simulate_ct(case, rng):
    """Simulate a CT in Hounsfield units: about 35 for tissue, and less for fluid."""
    t2 = _normalise_by_median(case, T2)
    ct = np.interp(t2, (0.7, 1.1, 1.6, 2.4), (30, 38, 22, 8)) + ndimage.gaussian_filter(
        rng.normal(0, 12, t2.shape), 0.8
    )
    return Volume((ct.clip(1) * (t2 > 0)).astype("f4"), case.grid)


def crop_at_tumour(scan, tumour_mask):
    """Crop `scan` along z at the tumour's centroid, keeping the larger part of the head."""
    centre_z, (x, y, z) = int(np.argwhere(tumour_mask)[:, 2].mean()), scan.volume.grid.shape
    return scan.volume.crop(
        (slice(0, x), slice(0, y), slice(0, centre_z) if centre_z > z / 2 else slice(centre_z, z))
    )


def generate_invalid_cases(case, other_case, tumour_mask, rng):
    """Yield (description, invalid case, invalid modalities). `other_case` is another patient's."""
    available_modalities = list(case.scans)

    def choose_random(options):
        return options[rng.integers(len(options))]

    def substitute_scan(modality, volume):
        return replace_scans(case, **{modality.lower(): volume}), {modality}

    if {T1, T1CE} <= set(available_modalities):
        yield "T1ce without contrast agent", *substitute_scan(T1CE, perturb_scan(case.scans[T1], rng))
        yield "T1 with contrast agent", *substitute_scan(T1, perturb_scan(case.scans[T1CE], rng))
    if T2 in available_modalities:
        yield (
            "T2 in another's place",
            *substitute_scan(choose_random([T1, T1CE, FLAIR, FLAIR]), perturb_scan(case.scans[T2], rng)),
        )
        yield (
            "ADC in a scan's place",
            *substitute_scan(choose_random(available_modalities), simulate_adc(case, rng)),
        )
        yield (
            "CT in a scan's place",
            *substitute_scan(choose_random(available_modalities), simulate_ct(case, rng)),
        )
    if len(available_modalities) > 2:
        first, second = choose_random(list(combinations(available_modalities, 2)))
        yield (
            "Two scans exchanged",
            replace(case, scans={**case.scans, first: case.scans[second], second: case.scans[first]}),
            {first, second},
        )
        modality = choose_random(
            [candidate for candidate in available_modalities if candidate in other_case.scans]
        )
        yield "Another patient's scan", *substitute_scan(modality, other_case.scans[modality].volume)
        volume = case.scans[modality := choose_random(available_modalities)].volume
        yield "A mirrored scan", *substitute_scan(modality, Volume(volume.data[::-1], volume.grid))
        modality = choose_random(available_modalities)
        yield (
            "One scan ends in the tumour",
            *substitute_scan(modality, crop_at_tumour(case.scans[modality], tumour_mask)),
        )
    truncated_volumes = {
        modality.lower(): crop_at_tumour(scan, tumour_mask) for modality, scan in case.scans.items()
    }
    yield "All scans end in the tumour", replace_scans(case, **truncated_volumes), set()


def find_named_modalities(text):
    """Return the modalities that the error or warning `text` names."""
    return {modality for modality in Modality if f"{modality} (" in text}
