"""One MRI volume in memory."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases import foreground
from cfci_core.cases.foreground import Foreground
from cfci_core.errors import CfciError
from cfci_core.geometry import Box, Volume
from cfci_core.io.nifti import Image, StorageLayout

MAX_BRAIN_VOLUME_ML = 2250
"""A larger foreground is assumed to include the skull or background noise."""


@dataclass(frozen=True, eq=False)
class Scan:
    """One MRI volume with its foreground and its file's voxel layout."""

    name: str
    """The name shown to the user: a file name or a series description."""
    volume: Volume
    storage: StorageLayout
    foreground: Foreground
    notes: tuple[str, ...] = ()

    @classmethod
    def from_image(cls, name: str, image: Image) -> "Scan":
        """Create a scan, replacing non-finite voxels with the background value.

        Args:
            name: The file name or series description, also used in error messages.
            image: The image as read from disk.

        Raises:
            CfciError: If the image has no foreground, as with a constant image or a mask.
        """
        data, notes = image.volume.data, image.notes
        scan_foreground = foreground.find_foreground(data)
        if scan_foreground is None:
            raise CfciError(f"Cannot use {name}: it is constant or a mask, and shows no anatomy")
        if data.dtype.kind == "f" and (nonfinite_count := data.size - np.count_nonzero(np.isfinite(data))):
            fill = scan_foreground.background or 0
            data = np.nan_to_num(data, nan=fill, posinf=fill, neginf=fill)
            notes += (f"{nonfinite_count:,} voxels are NaN or infinite and count as background",)
        return cls(name, Volume(data, image.volume.grid), image.storage, scan_foreground, notes)

    @property
    def cropped_volume(self) -> Volume:
        """The volume cropped to the foreground's bounding box."""
        return self.volume.crop(self.foreground.box)

    @cached_property
    def foreground_ml(self) -> float:
        """The foreground's volume in mL."""
        return np.count_nonzero(self.foreground.mask) * self.volume.grid.voxel_ml

    @cached_property
    def sorted_intensities(self) -> NDArray:
        """The sorted foreground intensities of every second voxel along each axis, in float32."""
        subsampling_index = (slice(None, None, 2),) * 3
        values = self.cropped_volume.data[subsampling_index][self.foreground.mask[subsampling_index]]
        return np.sort(values.astype(np.float32))

    def compute_quantile(self, fraction: float) -> float:
        """Return the quantile of the foreground intensities at `fraction`, from 0 to 1."""
        return float(self.sorted_intensities[round(fraction * (self.sorted_intensities.size - 1))])

    @cached_property
    def air_threshold(self) -> float:
        """The intensity below which a raw scan contains only noise; -inf for a skull-stripped scan."""
        if self.foreground_ml <= MAX_BRAIN_VOLUME_ML:
            return -np.inf
        return self.compute_quantile(0.01) + 0.1 * (
            self.compute_quantile(0.995) - self.compute_quantile(0.01)
        )

    @property
    def tissue_mask(self) -> Volume:
        """The mask of the brain, or of the head if not skull-stripped, on the grid of `cropped_volume`."""
        cropped, foreground_mask = self.cropped_volume, self.foreground.mask
        return Volume(
            foreground_mask & (cropped.data > self.air_threshold)
            if self.air_threshold > -np.inf
            else foreground_mask,
            cropped.grid,
        )

    @cached_property
    def tissue_box(self) -> Box:
        """The head's bounding box, excluding background noise that the foreground may contain."""
        if self.air_threshold == -np.inf:
            return self.foreground.box
        projection = (tissue := self.tissue_mask.data).sum(2)
        profiles = projection.sum(1), projection.sum(0), tissue.sum((0, 1))
        occupied_indices = (
            np.flatnonzero(profile >= 0.03 * profile.max()) + axis_slice.start
            for profile, axis_slice in zip(profiles, self.foreground.box, strict=True)
        )
        return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in occupied_indices)

    def compute_tissue_quantile(self, fraction: float) -> float:
        """Return the quantile at `fraction`, from 0 to 1, of the intensities above `air_threshold`."""
        air_fraction = (
            np.searchsorted(self.sorted_intensities, self.air_threshold) / self.sorted_intensities.size
        )
        return self.compute_quantile(air_fraction + fraction * (1 - air_fraction))

    @cached_property
    def digest(self) -> str:
        """A hash of the voxels and their geometry, which renaming or recompressing the file preserves."""
        grid = self.volume.grid
        hasher = hashlib.sha256(self.cropped_volume.data.tobytes("F"))
        hasher.update(f"{grid.shape}{self.foreground.box}{grid.affine.round(4) + 0}".encode())
        return hasher.hexdigest()[:32]
