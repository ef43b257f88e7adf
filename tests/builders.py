"""Builders of small test inputs: NIfTI files, DICOM series, and simulated raw and repeated scans."""

import csv
import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel import orientations
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from scipy import ndimage

from cfci_core.geometry import Grid, Volume, resample
from cfci_core.io.images import ImageFile
from cfci_core.labels import NESTED_REGIONS
from cfci_core.modality import Modality
from cfci_core.models.device import select_precision
from cfci_core.transforms import build_rigid_transform

needs_bfloat16 = pytest.mark.skipif(
    select_precision(torch.device("cpu")) != torch.bfloat16 and not os.environ.get("CFCI_TEST_EMULATE_BF16"),
    reason="emulating bfloat16 takes minutes; set CFCI_TEST_EMULATE_BF16=1",
)


SMALL_CASE = Path(__file__).parent / "data/format1/small"
"""The synthetic case at 4 mm, with its labels."""


def save_nifti(path, data, affine=None, order=None, image_class=nib.Nifti1Image):
    """Write `data` to `path` in the axis order `order` (such as "LPS"), preserving world coordinates."""
    image = image_class(np.asarray(data), np.eye(4) if affine is None else affine)
    if order:
        current_orientation = orientations.io_orientation(image.affine)
        image = image.as_reoriented(
            orientations.ornt_transform(current_orientation, orientations.axcodes2ornt(order))
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return path


def save_case(directory, volumes, orders=None):
    """Write a case from `volumes`, which maps t1, t1ce, t2, flair or seg to a `Volume`."""
    for index, (name, volume) in enumerate(volumes.items()):
        order = orders and orders[index % len(orders)]
        save_nifti(directory / f"{directory.name}_{name}.nii", volume.data, volume.grid.affine, order)
    return directory


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_scan_volumes(case):
    return {modality.lower(): scan.volume for modality, scan in case.scans.items()}


def make_random_block(shape=(12, 14, 10), seed=0):
    """Return an int16 array of random intensities with a zero border of two voxels."""
    data = np.zeros(shape, np.int16)
    data[2:-2, 2:-2, 2:-2] = np.random.default_rng(seed).integers(50, 900, np.subtract(shape, 4))
    return data


def save_dummy_scans(root, names):
    for name in names:
        save_nifti(root / name, make_random_block())
    return root


def add_simulated_skull(case, seed=0):
    """Return the case's volumes on a larger grid, with simulated CSF, skull, fat, neck and noise."""
    rng = np.random.default_rng(seed)
    head_grid = case.anchor.cropped_volume.grid
    grid = head_grid.crop_or_pad((-24, -24, -60), np.add(head_grid.shape, (48, 48, 84)))
    brain = resample(Volume(case.anchor.foreground.mask, head_grid), grid)
    distance = ndimage.zoom(ndimage.distance_transform_edt(~brain[::2, ::2, ::2], 2), 2, order=1)
    distance = distance[*map(slice, grid.shape)]
    x, y, z = np.ix_(*(np.arange(n) - n / 2 for n in grid.shape))
    neck = (np.hypot(x, 0.8 * (y - 10)) < 55) & (z < -25) & (distance > 9)
    # Fluid, bone, fat and muscle, as multiples of the brain's median intensity.
    relative_intensities = {"t1": (0.35, 0.15, 1.9, 0.8), "t1ce": (0.45, 0.15, 1.8, 0.9)}
    relative_intensities |= {"t2": (2.0, 0.15, 1.6, 0.5), "flair": (0.25, 0.12, 1.5, 0.6)}
    volumes = {}
    for modality, scan in case.scans.items():
        fluid, bone, fat, muscle = relative_intensities[modality.lower()]
        extracranial = np.select(
            [distance < 2.5, distance < 9, distance < 15, neck], [fluid, bone, fat, muscle]
        )
        extracranial = (extracranial + rng.normal(0, 0.04, grid.shape)) * scan.compute_quantile(0.5)
        data = np.where(brain, resample(scan.volume, grid), np.abs(extracranial))
        volumes[modality.lower()] = Volume(data.astype(np.float32), grid)
    return volumes


def simulate_raw_scans(case, seed=0, rotation_degrees=20, shift_mm=20):
    """Return volumes with a skull. All but T1ce are rigidly misaligned and have 5 mm slices."""
    rng, volumes = np.random.default_rng(seed), add_simulated_skull(case, seed)
    for name in ("t1", "t2", "flair"):
        data, grid = volumes[name].data, volumes[name].grid
        rotation_axis, shift_direction = (v / np.linalg.norm(v) for v in rng.normal(size=(2, 3)))
        centre = grid.compute_corners().mean(0)
        transform = build_rigid_transform(
            centre, centre + shift_mm * shift_direction, rotation_degrees * rotation_axis
        )
        data = resample(Volume(data, grid.apply_transform(transform)), grid)
        volumes[name] = Volume(data, grid).average_pool((1, 1, 5))
    return volumes


_SMALL_SHAPE = (16, 20, 12)
_SMALL_GRID = Grid(
    _SMALL_SHAPE,
    build_rigid_transform(np.zeros(3), np.array([-9, -20, 5]), (8, 0, 5)) @ np.diag([1, 1.5, 3, 1]),
)
SMALL_VOLUMES = {
    modality.lower(): Volume(make_random_block(_SMALL_SHAPE, seed), _SMALL_GRID)
    for seed, modality in enumerate(Modality)
}
SERIES_DESCRIPTIONS = {
    Modality.T1: "t1_mprage_tra",
    Modality.T1CE: "T1 AX POST GAD",
    Modality.T2: "AX T2 FSE",
    Modality.FLAIR: "t2_tirm_tra_dark-fluid",
}


def save_series(directory: Path, volume, series_number, description, study_uid, *, sagittal=False, **tags):
    """Write the RAS `volume` as a DICOM series whose instance numbers descend, as on some scanners."""
    data, affine = volume.data, np.diag([-1, -1, 1, 1]) @ volume.grid.affine
    flipped_grid = Grid(data.shape, affine).flip((1, 2) if sagittal else (0, 1))
    data = np.flip(data, (1, 2) if sagittal else (0, 1))
    column_axis, row_axis, slice_axis = (1, 2, 0) if sagittal else (0, 1, 2)
    directory.mkdir(parents=True, exist_ok=True)
    series_uid, spacing = generate_uid(), flipped_grid.spacing
    direction_cosines = flipped_grid.affine[:3, :3] / spacing
    for index in range(data.shape[slice_axis]):
        pixels = np.moveaxis(data, slice_axis, 0)[index].T.astype("<i2")
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.update(
            {
                "SOPClassUID": MRImageStorage,
                "SOPInstanceUID": generate_uid(),
                "Modality": "MR",
                "PatientName": "Testname^Given",
                "PatientID": "ID778899",
                "StudyInstanceUID": study_uid,
                "FrameOfReferenceUID": study_uid + ".1",
                "StudyDate": "20240102",
                "SeriesInstanceUID": series_uid,
                "SeriesNumber": series_number,
                "SeriesDescription": description,
                "InstanceNumber": data.shape[slice_axis] - index,
                "ImageType": ["ORIGINAL", "PRIMARY"],
                "ImageOrientationPatient": [
                    *direction_cosines[:, column_axis].round(6),
                    *direction_cosines[:, row_axis].round(6),
                ],
                "ImagePositionPatient": [*flipped_grid.to_world(index * np.eye(3)[slice_axis]).round(4)],
                "PixelSpacing": [round(spacing[row_axis], 6), round(spacing[column_axis], 6)],
                "SliceThickness": round(spacing[slice_axis], 6),
                **tags,
            }
        )
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.save_as(directory / f"IM{series_number}_{index:04}", enforce_file_format=True)


def save_study(directory, volumes, **tags):
    """Write one DICOM series per modality, and return the study's UID."""
    study_uid = generate_uid()[:50].rstrip(".")
    for series_number, (modality, description) in enumerate(SERIES_DESCRIPTIONS.items(), 2):
        save_series(
            directory / f"SE{series_number}",
            volumes[modality.lower()],
            series_number,
            description,
            study_uid,
            **tags,
        )
    return study_uid


def save_cases_with_skull(root, cases):
    """Write `cases` under `root` at 2 mm, with simulated skulls and their labels."""
    for case in cases:
        volumes = {name: volume.average_pool(2) for name, volume in add_simulated_skull(case).items()}
        grid = volumes["t1"].grid
        labels = resample(ImageFile(case.files.label_path).read().volume, grid, nearest=True)
        save_case(root / case.name, volumes | {"seg": Volume(labels, grid)})
    return root


def simulate_rescan(case, seed, thickness=None):
    """Simulate a rescan: rigid motion of up to 10° and 10 mm, a bias field and new noise.

    Returns the volumes and the rigid transform.
    """
    rng, head_grid = np.random.default_rng(seed), case.anchor.cropped_volume.grid
    centre = head_grid.compute_corners().mean(0)
    transform = build_rigid_transform(centre, centre + rng.uniform(-6, 6, 3), rng.uniform(-6, 6, 3))
    grid, volumes = head_grid.pad(np.ceil(14 / head_grid.spacing).astype(int)), {}
    x, y, z = np.ix_(*(np.linspace(-1, 1, n, dtype=np.float32) for n in grid.shape))
    for modality, scan in case.scans.items():
        resampled, foreground = (
            resample(Volume(data, scan.cropped_volume.grid.apply_transform(transform)), grid)
            for data in (scan.cropped_volume.data, scan.foreground.mask)
        )
        a, b, c, d = rng.uniform(-0.12, 0.12, 4).astype(np.float32)
        noise = 0.02 * scan.compute_tissue_quantile(0.5) * rng.standard_normal(grid.shape, np.float32)
        volume = Volume(
            np.abs(resampled * np.exp(a * x + b * y + c * z + d * (x * x + y * y)) + noise) * foreground, grid
        )
        volumes[modality.lower()] = volume.average_pool((1, 1, thickness)) if thickness else volume
    return volumes, transform


def name_regions(arrays):
    """Return three arrays in the order ET, TC, WT as a mapping by region."""
    return dict(zip(NESTED_REGIONS, arrays, strict=True))


def stack_probabilities(result):
    return np.stack([result.probabilities[region] for region in NESTED_REGIONS])
