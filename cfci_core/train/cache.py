"""The on-disk cache of normalised cases. It is memory-mapped, so memory use is independent of its size."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from cfci_core import __version__
from cfci_core.cases.calibration import InputKind
from cfci_core.cases.case import read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.options import Options
from cfci_core.cases.protocol import Protocol
from cfci_core.errors import CfciError
from cfci_core.geometry import Volume, crop_or_pad, resample
from cfci_core.io import files
from cfci_core.labels import REGION_LABELS, Region, compute_region_mask, contains_subregions
from cfci_core.modality import Modality
from cfci_core.models import registry
from cfci_core.preprocess.prepare import prepare

_PREPROCESSING_SOURCE_PATTERNS = (
    "preprocess/*.py",
    "cases/*.py",
    "io/*.py",
    "geometry.py",
    "labels.py",
    "train/cache.py",
)
_ARRAY_NAMES = ("image", "labels", "distance", "points")
_MARGIN_VOXELS = 8  # space around the brain for simulated scalp
_POINT_COUNT = 1000


@dataclass(frozen=True)
class CachedCase:
    """A cache entry. The fields from `digest` on are the keys of its `case.json`."""

    source: CaseFiles
    directory: Path
    digest: str
    """A hash of the scans and the reference labels, which identifies the case in a training state."""
    fingerprint: str
    fill: tuple[float, ...]
    """The background value of each channel."""
    low_grade: bool
    """Whether the tumour appears low-grade: its core exceeds 5 mL, of which under 15% enhances."""
    has_parts: bool
    """Whether the reference distinguishes NCR, ED and ET."""
    modalities: tuple[Modality, ...]
    input_kind: InputKind
    thick_slices: bool
    """Whether every scan has a voxel spacing above 1.5 mm on some axis."""
    raw: bool
    """Whether the scans needed registration or skull stripping."""

    @cached_property
    def has_tumour(self) -> bool:
        """Whether the reference labels any tumour."""
        return len(self.load_array("points")) > 1

    def load_array(self, name: str) -> NDArray:
        """Memory-map one array of the entry, copy-on-write.

        Args:
            name: `"image"` is (CHANNELS, x, y, z) z-scores. `"labels"` is the (x, y, z) reference.
                `"distance"` is the (x, y, z) distance from the brain in mm. `"points"` is (groups, n, 3)
                voxel indices of patch centres: one group for the brain, then one for each tumour label that
                is present.
        """
        return np.load(self.directory / f"{name}.npy", mmap_mode="c")


class DeviceCache:
    """A cache of cases in up to a quarter of a GPU's memory. The rest are read from disk on each use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._free_bytes = (
            torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else 0
        )
        self._tensors_by_directory: dict[Path, list[Tensor]] = {}

    def load_tensors(self, case: CachedCase) -> list[Tensor]:
        """Return the image, labels and distance of `case`. The caller must not modify them."""
        if case.directory in self._tensors_by_directory:
            return self._tensors_by_directory[case.directory]
        arrays = [torch.from_numpy(case.load_array(name)) for name in ("image", "labels", "distance")]
        if (byte_count := sum(array.nbytes for array in arrays)) <= self._free_bytes:
            self._free_bytes -= byte_count
            self._tensors_by_directory[case.directory] = arrays = [array.to(self.device) for array in arrays]
        return arrays


@cache
def compute_preprocessing_digest() -> str:
    """Return a hash of the version, source code and auxiliary networks that produce a cache entry.

    A stand-alone bundle has no source files, so there the version represents the code.
    """
    package_directory = Path(__file__).parents[1]
    sources = [
        path for pattern in _PREPROCESSING_SOURCE_PATTERNS for path in sorted(package_directory.glob(pattern))
    ]
    content = b"".join(path.read_bytes() for path in (*sources, *registry.list_auxiliary_models().values()))
    return hashlib.sha256(__version__.encode() + content).hexdigest()


def load_cached_case(
    source: CaseFiles, protocol: Protocol, cache_directory: Path, options: Options
) -> CachedCase:
    """Return the cache entry of `source`, building it unless one exists for the same files and settings.

    Args:
        source: A case with a label file.
        protocol: Provides the orientation and the normalisation.
        cache_directory: Contains one subdirectory per entry.
        options: Controls the preparation of the case.

    Raises:
        CfciError: The case cannot be read or prepared. The message names the case.
    """
    label_stamp = source.label_path and files.get_file_stamp(source.label_path)
    settings = (
        compute_preprocessing_digest(),
        protocol.orientation,
        protocol.normalisation,
        source.label_mapping,
        source.convention,
        options.brain_mask and options.brain_mask.compute_digest(),
        options.transforms,
    )
    entry_directory = (
        cache_directory
        / hashlib.sha256(repr((source.compute_stamp(), label_stamp, settings)).encode()).hexdigest()[:24]
    )
    index_path = entry_directory / "case.json"
    if not (index_path.exists() and all((entry_directory / f"{name}.npy").exists() for name in _ARRAY_NAMES)):
        try:
            files.write_atomically(
                index_path, json.dumps(_build_entry(source, protocol, entry_directory, options))
            )
        except CfciError as error:
            raise error.with_context(source.name) from error
    return CachedCase(source, entry_directory, **json.loads(index_path.read_bytes()))


def _build_entry(
    source: CaseFiles, protocol: Protocol, entry_directory: Path, options: Options
) -> dict[str, object]:
    """Write the arrays of a cache entry to `entry_directory`, and return the content of its `case.json`."""
    case = read_case(source)
    prepared = prepare(case, options)
    normalised = prepared.normalise_for(protocol.model_copy(update={"cover": "brain"}))
    start, grid = np.full(3, -_MARGIN_VOXELS), normalised.grid.pad(_MARGIN_VOXELS)
    shape, reference = grid.shape, read_reference(source, case)
    labels = resample(Volume(reference.labels, case.grid), grid, nearest=True)
    brain = crop_or_pad(normalised.brain, start, shape)
    generator = np.random.default_rng(0)
    coordinate_groups = [
        np.argwhere(voxel_mask)
        for voxel_mask in (brain, *(labels == label for label in REGION_LABELS[Region.WT]))
    ]
    arrays = {
        "image": normalised.extract_block(start, shape).half().numpy(),
        "labels": labels,
        "distance": ndimage.distance_transform_cdt(~brain, "taxicab").clip(0, 255).astype(np.uint8),
        "points": np.stack(
            [
                generator.choice(coordinates, _POINT_COUNT)
                for coordinates in coordinate_groups
                if len(coordinates)
            ]
        ).astype(np.int16),
    }
    for name, array in arrays.items():
        with files.replace_atomically(entry_directory / f"{name}.npy") as temporary_path:
            np.save(temporary_path, array)
    # A raw case's working grid depends on its brain mask, which a later release may compute differently.
    digest = hashlib.sha256((reference.labels if prepared.is_modified else labels).tobytes())
    digest.update("".join(scan.digest for _, scan in sorted(case.scans.items())).encode())
    core_voxel_count, enhancing_voxel_count = (
        int(compute_region_mask(labels, region).sum()) for region in (Region.TC, Region.ET)
    )
    return {
        "low_grade": core_voxel_count > 5000 and enhancing_voxel_count < 0.15 * core_voxel_count,
        "has_parts": contains_subregions(reference.regions),
        "input_kind": prepared.input_kind,
        "modalities": list(prepared.stripped.scans),
        "thick_slices": bool(min(scan.volume.grid.spacing.max() for scan in case.scans.values()) > 1.5),
        "raw": prepared.is_modified,
        "digest": digest.hexdigest()[:32],
        "fingerprint": prepared.fingerprint,
        "fill": normalised.fill.ravel().tolist(),
    }
