"""Image sources, and image files in any supported format other than DICOM."""

import datetime
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from cfci_core.errors import sanitize_text
from cfci_core.geometry import Grid
from cfci_core.io import itk, nifti

IMAGE_SUFFIX_PATTERN = re.compile(r"(?i)\.(nii|nii\.gz|nrrd|mha)$")


@dataclass(frozen=True)
class Acquisition:
    """Acquisition parameters from an image's header; None where the header lacks them."""

    slice_axis: int | None = None
    """The RAS axis (0, 1 or 2) closest to the slice normal."""
    slice_spacing_mm: float | None = None
    min_extent_mm: float | None = None
    """The shortest side of the field of view."""
    time: datetime.time | None = None
    is_derived: bool = False
    """Whether the DICOM image type is DERIVED, as for a reformatted series."""


class ImageSource(Protocol):
    """A file or DICOM series that can be read as one 3D image."""

    @property
    def name(self) -> str:
        """The name shown to the user."""
        ...

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that contain the image."""
        ...

    @property
    def acquisition(self) -> Acquisition:
        """The acquisition parameters, obtained without reading voxels."""
        ...

    def read(self) -> nifti.Image:
        """Read the image, raising `CfciError` if that fails."""
        ...


@dataclass(frozen=True)
class ImageFile:
    """An `ImageSource` for a NIfTI, NRRD or MHA file."""

    path: Path
    channel: int | None = None
    """Index of the volume in a 4D NIfTI file; None for a 3D file."""

    @property
    def name(self) -> str:
        """The printable file name, followed by the channel index if there is one."""
        return sanitize_text(self.path.name) + ("" if self.channel is None else f" [{self.channel}]")

    @property
    def stem(self) -> str:
        """The file name without its image suffix, such as ".nii.gz"."""
        return IMAGE_SUFFIX_PATTERN.sub("", self.path.name)

    @property
    def paths(self) -> tuple[Path, ...]:
        """A tuple that contains only `path`."""
        return (self.path,)

    @cached_property
    def _header(self) -> nifti.Header | None:
        return nifti.read_header(self.path)

    @property
    def volume_count(self) -> int | None:
        """The number of 3D volumes in the file, or None if its header is unreadable."""
        if self.path.suffix.lower() in itk.SUFFIXES:
            return 1
        return None if self._header is None else math.prod(self._header.get_data_shape()[3:])

    @property
    def acquisition(self) -> Acquisition:
        """The slice geometry from the NIfTI header; empty for other formats and invalid headers."""
        if self._header is None or len(self._header.get_data_shape()) < 3:
            return Acquisition()
        with suppress(ValueError):
            grid = Grid(self._header.get_data_shape()[:3], self._header.get_best_affine())
            slice_axis = 2 - int(grid.spacing[::-1].round(2).argmax())
            if np.isfinite(grid.affine).all():
                world_axis = int(np.abs(grid.affine[:3, slice_axis]).argmax())
                return Acquisition(world_axis, float(grid.spacing[slice_axis]), float(grid.extent.min()))
        return Acquisition()

    @property
    def is_cfci_export(self) -> bool:
        """Whether the header marks the file as exported by this program."""
        return bool(nifti.get_export_tags(self._header))

    def read(self) -> nifti.Image:
        """Read the image, raising `CfciError` if the file is unreadable or invalid."""
        if self.path.suffix.lower() in itk.SUFFIXES:
            return itk.read_images(self.path)[0]
        return nifti.read_image(self.path, self.channel)
