"""Reading of NRRD and MHA files.

SimpleITK decodes them, but it follows a header's reference to any other file and does not detect a corrupt
stream, so both are checked here first.
"""

__lazy_modules__ = ["SimpleITK"]

import math
import re
import zlib
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cfci_core.errors import CfciError
from cfci_core.io import nifti

SUFFIXES = (".nrrd", ".mha")
_MAX_HEADER_BYTES = 2**20
_FIELD_PATTERN = re.compile(r"\s*([^:=#]+?)\s*(?::=|:|=)\s*(.*?)\s*")


def read_header_fields(path: Path) -> tuple[dict[str, str], int]:
    """Parse and validate the text header of the NRRD or MHA file at `path`.

    Returns:
        The fields, keyed by lower-case name, and the byte offset of the voxel data.

    Raises:
        CfciError: If a field has conflicting values, the voxels are in a separate file, or an MHA file is not
            3D.
    """
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while file.tell() < _MAX_HEADER_BYTES and (
            line := file.readline(_MAX_HEADER_BYTES).decode("latin-1")
        ):
            if match := _FIELD_PATTERN.fullmatch(line):
                name, value = match.groups()
                if fields.setdefault(name.lower(), value) != value:
                    raise CfciError(f"its header gives {name} twice, with different values")
            if "elementdatafile" in fields or (not line.strip() and path.suffix.lower() == ".nrrd"):
                break
        data_offset = file.tell()
    if {"data file", "datafile"} & fields.keys() or fields.get("elementdatafile", "local").lower() != "local":
        raise CfciError("its header points to another file for the voxels")
    # With many more dimensions, ITK overflows its fixed-size arrays.
    if path.suffix.lower() == ".mha" and fields.get("ndims") != "3":
        raise CfciError(f"it is not a single 3D volume: NDims is {fields.get('ndims')!r:.20}, expected '3'")
    return fields, data_offset


def _check_stream(path: Path, data_offset: int, fields: dict[str, str], expected_bytes: int) -> None:
    """Check that the voxel data has `expected_bytes` and, if compressed, a valid checksum.

    Decompressed data is discarded.
    """
    encoding = fields.get(
        "encoding", "gzip" if fields.get("compresseddata", "").lower() == "true" else "raw"
    ).lower()
    byte_count = path.stat().st_size - data_offset
    if encoding in ("gz", "gzip"):
        decompressor, byte_count = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
        with path.open("rb") as file:
            file.seek(data_offset)
            while (
                not decompressor.eof
                and byte_count <= expected_bytes
                and (chunk := decompressor.unconsumed_tail or file.read(2**16))
            ):
                byte_count += len(decompressor.decompress(chunk, 2**22))
        if byte_count > expected_bytes:
            raise CfciError("its compressed data is corrupted, or longer than its header says")
        byte_count *= decompressor.eof
    if byte_count < expected_bytes and encoding in ("gz", "gzip", "raw"):
        raise CfciError("the file is truncated")


def read_images(path: Path, *, allow_layers: bool = False) -> list[nifti.Image]:
    """Read an NRRD or MHA file.

    Args:
        path: The file.
        allow_layers: Accept several components per voxel, as in a 3D Slicer segmentation.

    Returns:
        One image per component, reoriented to RAS.

    Raises:
        CfciError: If the file is unreadable, corrupt, or not a 3D volume of real numbers.
    """
    try:
        fields, data_offset = read_header_fields(path)
        reader = sitk.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if path.suffix.lower() == ".nrrd" else "MetaImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        layer_count = reader.GetNumberOfComponents()
        if reader.GetDimension() != 3 or (layer_count > 1 and not allow_layers):
            raise CfciError(
                f"it is not a single 3D volume: its size is {reader.GetSize()}, "
                f"and its component count is {layer_count}"
            )
        voxel_count = math.prod(nifti.check_shape((*reader.GetSize(), layer_count), path.stat().st_size))
        _check_stream(
            path,
            data_offset,
            fields,
            voxel_count * sitk.Image(1, 1, 1, reader.GetPixelID()).GetSizeOfPixelComponent(),
        )
        image = reader.Execute()
        lps_affine = np.eye(4)
        lps_affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
        lps_affine[:3, 3] = image.GetOrigin()
        data = sitk.GetArrayFromImage(image).T.reshape(layer_count, *image.GetSize())
        if data.dtype.kind not in "iuf":
            raise CfciError(f"its voxel type is {data.dtype}, expected integer or floating-point intensities")
        return [nifti.from_affine(layer, np.diag([-1, -1, 1, 1]) @ lps_affine) for layer in data]
    except zlib.error as error:
        raise CfciError(f"Cannot read {path}: its compressed data is corrupted") from error
    except (RuntimeError, OSError, CfciError) as error:
        raise CfciError(f"Cannot read {path}: {str(error).strip().splitlines()[-1]}") from error
