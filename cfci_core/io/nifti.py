"""Reading and writing of NIfTI files. In memory, volumes have the axis order closest to RAS."""

__lazy_modules__ = ["nibabel"]

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import NDArray

from cfci_core.errors import CfciError
from cfci_core.geometry import Grid, Volume

INFLATE_ERROR = cast(type[Exception], isal_zlib.error)  # the type stub declares it as an instance
_READ_ERRORS = (CfciError, OSError, EOFError, ValueError, INFLATE_ERROR)
MAX_AXIS_SIZE = 1024
MAX_VOXEL_COUNT = 2**29
_LARGE_VOXEL_COUNT = 2**27  # above this, the file size must be plausible for the voxel count
_CHUNK_VOXEL_COUNT = 2**24
_MAX_TRAILING_BYTES = 2**20
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # keyed by the NIfTI unit codes of metre and micron
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_DESCRIPTION_PREFIX = "CFCI Viewer "
_RAS_ORIENTATION = np.array([[0, 1], [1, 1], [2, 1]])

Header = Any  # nibabel's Nifti1Header or Nifti2Header, which are untyped


@dataclass(frozen=True, eq=False)
class StorageLayout:
    """A file's voxel order and header geometry, which are needed to write a matching file."""

    header: Header
    orientation: NDArray
    """The nibabel orientation array, shape (3, 2), that converts the file's voxel order to RAS."""

    @property
    def has_orientation(self) -> bool:
        """Whether the header has a qform or sform. Without one, left and right are unknown."""
        return bool(self.header["sform_code"] or self.header["qform_code"])


@dataclass(frozen=True, eq=False)
class Image:
    """A volume reoriented to RAS, with its file's layout and any notes about its header."""

    volume: Volume
    storage: StorageLayout
    notes: tuple[str, ...] = ()


def read_image(path: Path, channel: int | None = None) -> Image:
    """Read one 3D volume from a NIfTI file, which may be gzip-compressed.

    Args:
        path: The file.
        channel: Index of the volume in a 4D file. None requires a file with a single volume.

    Raises:
        CfciError: If the file is unreadable, corrupt or too large, or `channel` does not match it.
    """
    try:
        header, data = _load_header_and_data(path)
        if channel is None and data.shape[3] > 1:
            raise CfciError(f"it holds {data.shape[3]} volumes, like a time series, not one scan")
        if channel is not None and channel >= data.shape[3]:
            raise CfciError(f"it holds {data.shape[3]} volumes, so channel {channel} is out of range")
        return from_header(data[..., 0] if channel is None else data[..., channel].copy("F"), header)
    except EOFError as error:
        raise CfciError(f"Cannot read {path}: the file is truncated") from error
    except (igzip.BadGzipFile, INFLATE_ERROR) as error:
        raise CfciError(f"Cannot read {path}: its compressed data is corrupted") from error
    except OSError as error:
        raise CfciError(f"Cannot read {path}: {error.strerror}") from error
    except (CfciError, ValueError, nibabel.spatialimages.HeaderDataError) as error:
        raise CfciError(f"Cannot read {path}: {error}") from error


def read_header(path: Path) -> Header | None:
    """Read only the header of `path`; return None if that fails. `read_image` reports the cause."""
    try:
        with _open_stream(path) as stream:
            return _parse_header(stream.read(540))
    except _READ_ERRORS:
        return None


def get_export_tags(header: Header | None) -> list[str]:
    """Return the tags that `to_bytes` stored in `header`; an empty list for any other file."""
    text = "" if header is None else header["descrip"].item().decode("latin-1")
    return text.removeprefix(_DESCRIPTION_PREFIX).split() if text.startswith(_DESCRIPTION_PREFIX) else []


def is_unmodified_export(path: Path) -> bool:
    """Return whether `path` is an export of this program whose voxels match its recorded checksum.

    The tags alone are not sufficient, because label editors preserve them.
    """
    try:
        header, data = _load_header_and_data(path)
    except _READ_ERRORS:
        return False
    return _compute_checksum_tag(data.tobytes("F")) in get_export_tags(header)


def _compute_checksum_tag(voxel_bytes: bytes) -> str:
    return f"crc{isal_zlib.crc32(voxel_bytes):08x}"


@contextmanager
def _open_stream(path: Path) -> Iterator[BinaryIO]:
    """Open `path`, detecting gzip by content: browsers may decompress a download without renaming it."""
    with path.open("rb") as file:
        yield igzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def _load_header_and_data(path: Path) -> tuple[Header, NDArray]:
    """Return the header and the scaled voxels, of shape (X, Y, Z, volumes) in the file's voxel order."""
    with _open_stream(path) as stream:
        header, file_bytes = _parse_header(stream.read(540)), path.stat().st_size
        shape, dtype = check_shape(header.get_data_shape(), file_bytes), header.get_data_dtype()
        if dtype.kind not in "iuf":
            raise CfciError(f"its voxel type is {dtype}, expected integer or floating-point intensities")
        if not 0 <= float(header["vox_offset"]) < _MAX_TRAILING_BYTES * 64:
            raise CfciError(f"its header says that the voxels begin at byte {header['vox_offset']}")
        stream.seek(max(header.get_data_offset(), header.single_vox_offset))
        scaling, chunks = header.get_slope_inter(), []
        # Read in chunks, so that memory use follows the actual data rather than the header's shape.
        for voxel_offset in range(0, math.prod(shape), _CHUNK_VOXEL_COUNT):
            chunk_bytes = min(_CHUNK_VOXEL_COUNT, math.prod(shape) - voxel_offset) * dtype.itemsize
            if len(buffer := stream.read(chunk_bytes)) < chunk_bytes:
                raise EOFError
            chunk = nibabel.volumeutils.apply_read_scaling(np.frombuffer(buffer, dtype), *scaling)
            chunks.append(
                chunk.astype(np.float32 if chunk.itemsize > 4 else chunk.dtype.newbyteorder("="), copy=False)
            )
        # Read to the end of the stream, because gzip verifies its checksum only there.
        if len(stream.read(_MAX_TRAILING_BYTES)) == _MAX_TRAILING_BYTES:
            raise CfciError("it is much longer than its header says")
    return header, (chunks[0] if len(chunks) == 1 else np.concatenate(chunks)).reshape(shape, order="F")


def _parse_header(header_bytes: bytes) -> Header:
    """Parse the first bytes of a file as a NIfTI-2 or NIfTI-1 header."""
    if not header_bytes:
        raise CfciError("the file is empty")
    for header_class in (nibabel.Nifti2Header, nibabel.Nifti1Header):
        if header_class.may_contain_header(header_bytes):
            try:
                return header_class(header_bytes[: header_class.sizeof_hdr])
            except nibabel.spatialimages.HeaderDataError as error:
                raise CfciError(f"its header is not valid: {error}") from error
    raise CfciError("it is not a NIfTI file")


def check_shape(shape: tuple[int, ...], file_bytes: int) -> tuple[int, ...]:
    """Validate the shape that a header declares, before memory is allocated for it.

    Args:
        shape: The declared shape.
        file_bytes: The file's size on disk.

    Returns:
        The shape as (X, Y, Z, volumes).

    Raises:
        CfciError: If the shape is not at least 3D, exceeds the limits, or is implausibly large for
            `file_bytes`.
    """
    shape_text = "×".join(map(str, shape))
    if len(shape) < 3 or min(shape[:3]) < 2 or min(shape) < 1:
        raise CfciError(f"its shape is {shape_text}, which is not a 3D volume")
    if max(shape) > MAX_AXIS_SIZE or math.prod(shape) > MAX_VOXEL_COUNT:
        raise CfciError(
            f"its header claims {shape_text} voxels; the limit is 1024 per axis and 2^29 in total"
        )
    if math.prod(shape) > max(_LARGE_VOXEL_COUNT, 10 * file_bytes):
        raise CfciError(
            f"its header claims {shape_text} voxels, "
            f"far more than a head scan of {file_bytes:,} bytes can contain"
        )
    return (*shape[:3], math.prod(shape[3:]))


def from_header(data: NDArray, header: Header) -> Image:
    """Create an image in RAS order and millimetres from an array and its NIfTI header.

    Args:
        data: 3D array in the file's voxel order.
        header: The header that supplies the affine and its units.

    Raises:
        CfciError: If the header's affine is non-finite or singular.
    """
    notes, orientations = [], nibabel.orientations
    affine = header.get_best_affine()
    if header["sform_code"] and header["qform_code"]:
        qform_grid = Grid(data.shape, header.get_qform())
        max_difference = np.abs(
            qform_grid.compute_corners() - Grid(data.shape, affine).compute_corners()
        ).max()
        if max_difference > 0.5 * qform_grid.spacing.min():
            notes.append("its qform and sform disagree; the sform is used")
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < 1e-12:
        raise CfciError("the orientation matrix in its header is not valid: it is non-finite or singular")
    storage = StorageLayout(header, orientations.io_orientation(affine))
    if np.isnan(storage.orientation).any():
        raise CfciError("the orientation matrix in its header is not valid: its axes are degenerate")
    if not storage.has_orientation:
        notes.append("its header has no orientation, so left and right are unknown")
    reoriented = orientations.apply_orientation(data, storage.orientation)
    grid = Grid(reoriented.shape, affine @ orientations.inv_ornt_aff(storage.orientation, data.shape))
    return Image(Volume(reoriented, grid), storage, tuple(notes))


def from_affine(data: NDArray, affine: NDArray) -> Image:
    """Create an image, with a new NIfTI header, from an array that has none.

    Args:
        data: 3D array in any voxel order.
        affine: 4×4 matrix from the indices of `data` to RAS millimetres.
    """
    header = nibabel.Nifti1Header()
    header.set_data_shape(data.shape)
    header.set_xyzt_units("mm")
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    return from_header(data, header)


def to_bytes(data: NDArray, storage: StorageLayout, *, compress: bool = True, tag: str = "") -> bytes:
    """Serialise `data` as a NIfTI file.

    Args:
        data: 3D array in RAS order.
        storage: Supplies the voxel order, qform and sform. No other header field is copied.
        compress: Compress with gzip.
        tag: Space-separated tags for `get_export_tags`. They mark the file as an export, so that discovery
            never treats it as a scan.
    """
    orientations = nibabel.orientations
    stored_data = orientations.apply_orientation(
        data, orientations.ornt_transform(_RAS_ORIENTATION, storage.orientation)
    )
    header = type(storage.header)()
    header.set_data_shape(stored_data.shape)
    header.set_data_dtype(stored_data.dtype)
    for field in _GEOMETRY_FIELDS:
        header[field] = storage.header[field]
    voxel_bytes = stored_data.tobytes("F")
    header["descrip"] = (
        f"{_DESCRIPTION_PREFIX}{tag} {_compute_checksum_tag(voxel_bytes)}".encode() if tag else b""
    )
    stream = io.BytesIO()
    header.write_to(stream)
    stream.write(voxel_bytes)
    return igzip.compress(stream.getbuffer(), mtime=0) if compress else stream.getvalue()
