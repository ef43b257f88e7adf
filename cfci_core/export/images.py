"""The NIfTI files of a result. Each uses the grid and voxel order of the anchor scan's file."""

from collections.abc import Collection, Iterable
from enum import StrEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.cases.case import Case
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.export.superseded import move_to_backup
from cfci_core.geometry import Volume, resample
from cfci_core.io import files, nifti
from cfci_core.io.label_files import EDITED_TAG, LABELS_TAG, WHOLE_TUMOUR_ONLY_TAG
from cfci_core.io.nifti import StorageLayout
from cfci_core.labels import SCORED_REGIONS, Convention, Region, contains_subregions, list_scored_regions
from cfci_core.measure.confidence import compute_uncertainty
from cfci_core.modality import Modality


class MapKind(StrEnum):
    """The kind of a voxel-wise map. Its value appears in the file name."""

    PROBABILITY = "prob"
    UNCERTAINTY = "unc"


_UNCERTAINTY_NAMES = {Region.WT: "whole", Region.TC: "core", Region.ET: "enhance"}  # QU-BraTS naming


def _build_nifti_path(stem: Path, suffix: str) -> Path:
    return stem.with_name(f"{stem.name}_{suffix}.nii.gz")


def encode_nifti(data: NDArray, storage: StorageLayout, path: Path, tag: str) -> bytes:
    """Return `data` as the bytes of a NIfTI file.

    Args:
        data: A 3D array in RAS order.
        storage: The header and voxel order to write.
        path: The destination. Its extension selects compression; nothing is written.
        tag: Text for the header that identifies the content.

    Raises:
        CfciError: If `path` does not end in `.nii` or `.nii.gz`.
    """
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        raise CfciError(f"{path.name} must end in .nii or .nii.gz")
    return nifti.to_bytes(data, storage, compress=path.suffix.lower() == ".gz", tag=tag)


def encode_label_file(result: Result, path: Path, convention: Convention) -> bytes:
    """Return the labels of `result` as NIfTI bytes for `path`, with the values of `convention`.

    The header records the convention, whether the labels were edited, and whether they define only WT.
    """
    values = np.zeros(result.grid.shape, np.uint8, order="F")
    if result.box:
        values[result.box] = labels.encode_labels(result.labels[result.box], convention)
    tags = [LABELS_TAG, convention]
    if result.is_edited:
        tags.append(EDITED_TAG)
    if not contains_subregions(result.regions):
        tags.append(WHOLE_TUMOUR_ONLY_TAG)
    return encode_nifti(values, result.storage, path, " ".join(tags))


def get_map_paths(
    stem: Path, kind: MapKind, regions: Collection[Region] = SCORED_REGIONS
) -> dict[Region, Path]:
    """Return the path of the `kind` map for each scored region in `regions`, with `stem` as prefix."""
    names = (
        _UNCERTAINTY_NAMES
        if kind is MapKind.UNCERTAINTY
        else {region: region.value for region in SCORED_REGIONS}
    )
    return {
        region: _build_nifti_path(stem, f"{kind}_{names[region]}") for region in list_scored_regions(regions)
    }


def write_maps(result: Result, stem: Path, kind: MapKind) -> None:
    """Write a map for each scored region. The maps are the model's output, regardless of later edits.

    Args:
        result: A result with probabilities.
        stem: The directory and file name prefix.
        kind: Probabilities from 0 to 1, or uncertainties from 0 to 100.

    Raises:
        CfciError: If `result` has no probabilities, or an output path is one of its inputs.
    """
    if result.probabilities is None:
        raise CfciError(f"This result of {result.case_name} has no probabilities. Segment it again.")
    paths = get_map_paths(stem, kind, result.regions)
    files.check_inputs_not_overwritten(paths.values(), result.input_paths)
    for region, path in paths.items():
        values = result.probabilities[region]
        if kind is MapKind.UNCERTAINTY:
            values = np.rint(100 * compute_uncertainty(values)).astype(np.uint8)
        full_map = np.zeros(result.grid.shape, values.dtype, order="F")
        full_map[result.probabilities.box] = values
        files.write_atomically(path, encode_nifti(full_map, result.storage, path, kind))


def get_prepared_paths(stem: Path, modalities: Iterable[Modality] = Modality) -> list[Path]:
    """Return the path of the brain mask, then of each registered scan, with `stem` as prefix."""
    return [
        _build_nifti_path(stem, "brain_mask"),
        *(_build_nifti_path(stem, f"{modality.lower()}_aligned") for modality in modalities),
    ]


def write_brain_mask(result: Result, brain_mask: Volume, stem: Path) -> None:
    """Write `brain_mask`, resampled to the grid of `result`, to `<stem>_brain_mask.nii.gz`."""
    path = get_prepared_paths(stem)[0]
    files.write_atomically(
        path,
        encode_nifti(resample(brain_mask, result.grid).view(np.uint8), result.storage, path, "brain-mask"),
    )


def write_prepared(aligned: Case, brain_mask: Volume, stem: Path) -> Path | None:
    """Write the brain mask and each registered scan, not skull-stripped, on the label file's grid.

    Args:
        aligned: The case after registration.
        brain_mask: A boolean volume in the world space of `aligned`.
        stem: The directory and file name prefix.

    Returns:
        The backup directory of existing files that another program had modified, or None.

    Raises:
        CfciError: If an output path is one of the case's inputs.
    """
    paths, grid = get_prepared_paths(stem, aligned.scans), aligned.grid
    files.check_inputs_not_overwritten(paths, aligned.files.paths)
    volumes = [("brain-mask", resample(brain_mask, grid).view(np.uint8))]
    for scan in aligned.scans.values():
        volumes.append(("aligned", resample(scan.volume, grid, fill=scan.foreground.background or 0)))
    with move_to_backup(path for path in paths if not nifti.is_unmodified_export(path)) as backup_directory:
        for path, (tag, data) in zip(paths, volumes, strict=True):
            files.write_atomically(path, encode_nifti(data, aligned.anchor.storage, path, tag))
    return backup_directory
