"""Reading of DICOM headers with pydicom, and of a series' voxels with dcm2niix."""

__lazy_modules__ = ["SimpleITK"]

import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dcm2niix
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.filereader import read_file_meta_info
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, JPEGExtended12Bit

from cfci_core.errors import CfciError
from cfci_core.io import nifti


@contextmanager
def _suppress_pydicom_errors() -> Iterator[None]:
    """Suppress all exceptions and warnings.

    pydicom propagates any exception that a corrupt stream causes, and its warnings may quote patient names.
    """
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        yield


def read_dataset(path: Path, *, pixels: bool = False) -> Dataset | None:
    """Read a DICOM file, which may lack its preamble.

    Args:
        path: The file.
        pixels: Read the pixel data too.

    Returns:
        The decoded dataset, or None if the file is corrupt or is not DICOM.
    """
    with _suppress_pydicom_errors():
        dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
        dataset.decode()
        return dataset
    return None


def read_tags(paths: Iterable[Path], keywords: Sequence[str]) -> Iterator[tuple[Path, Dataset]]:
    """Yield the path and selected tags of each readable file, skipping the others.

    The slices of a series repeat nearly every value, so each distinct element is decoded once and shared
    between the datasets.

    Args:
        paths: The files to read.
        keywords: DICOM keywords of the tags to read, such as "SeriesNumber".
    """
    tags, element_cache = list(map(Tag, keywords)), dict[tuple, DataElement]()

    def decode_element(dataset: Dataset, raw_element: DataElement | RawDataElement) -> DataElement:
        cache_key = (
            (*raw_element._replace(value_tell=0), str(dataset.original_character_set))
            if isinstance(raw_element, RawDataElement)
            else ()
        )
        if element := element_cache.get(cache_key):
            return element
        element = dataset[raw_element.tag]
        if element.VR == "SQ":
            for item in element.value:
                list(item.iterall())
        elif cache_key:
            element_cache[cache_key] = element
        return element

    for path in paths:
        header = None
        with _suppress_pydicom_errors():
            dataset = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=tags, force=True)
            header = Dataset(
                {
                    raw_element.tag: decode_element(dataset, raw_element)
                    for raw_element in list(dataset.values())
                }
            )
        if header:
            yield path, header


def get_frame_value(dataset: Dataset, frame_index: int, group_keyword: str, keyword: str) -> Any:
    """Look up an attribute of one frame of a classic or multi-frame file.

    The per-frame functional group takes precedence, then the shared group, then the top-level attribute that
    classic files use.

    Args:
        dataset: The file's header.
        frame_index: Zero-based frame number.
        group_keyword: Keyword of the functional group sequence, such as "PlanePositionSequence".
        keyword: Keyword of the attribute.

    Returns:
        The value, or None if the attribute is absent.
    """
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    for functional_groups in (
        *per_frame[frame_index : frame_index + 1],
        *(dataset.get("SharedFunctionalGroupsSequence") or ()),
    ):
        for item in functional_groups.get(group_keyword) or ():
            if keyword in item:
                return item.get(keyword)
    return dataset.get(keyword)


def _stage_file(path: Path, target_path: Path) -> None:
    """Copy `path` to `target_path`, converting it if dcm2niix cannot read its transfer syntax."""
    transfer_syntax = None
    with _suppress_pydicom_errors():
        transfer_syntax = read_file_meta_info(path).get("TransferSyntaxUID")
    if (
        transfer_syntax
        and transfer_syntax != JPEGExtended12Bit
        and not (transfer_syntax.is_transfer_syntax and transfer_syntax.is_deflated)
    ):
        shutil.copyfile(path, target_path)
        return
    dataset = read_dataset(path, pixels=True)
    if dataset is None:
        raise ValueError("the file is corrupt or is not DICOM")
    if transfer_syntax == JPEGExtended12Bit:
        values = sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO"))
        stored_values = (values - float(dataset.get("RescaleIntercept") or 0)) / float(
            dataset.get("RescaleSlope") or 1
        )
        del dataset.PixelData
        dataset.add_new("PixelData", "OW", np.rint(stored_values).astype("<u2").tobytes())
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    pydicom.dcmwrite(target_path, dataset, enforce_file_format=True)


def read_volume(paths: Sequence[Path]) -> nifti.Image | None:
    """Convert the DICOM files at `paths` to an image; return None unless they form exactly one volume."""
    with (
        tempfile.TemporaryDirectory(prefix="cfci-") as temporary_directory,
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            for index, path in enumerate(paths):
                _stage_file(path, Path(temporary_directory, f"{index}.dcm"))
        except (OSError, ValueError, RuntimeError, AttributeError):
            return None
        options = (
            "-g",
            "i",
            "-b",
            "n",
            "-z",
            "n",
            "-f",
            "scan",
            "-o",
            temporary_directory,
            temporary_directory,
        )
        subprocess.run([dcm2niix.bin, *options], capture_output=True, check=False)
        output_paths = list(Path(temporary_directory).glob("*.nii"))
        with suppress(CfciError):
            return nifti.read_image(output_paths[0]) if len(output_paths) == 1 else None
    return None
