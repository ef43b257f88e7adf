"""One item of the result list, with its edit history and derived measurements."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cfci_app.model.signals import Evented
from cfci_core.cases.result import Result
from cfci_core.editing.thresholds import DEFAULT_THRESHOLDS, Thresholds
from cfci_core.geometry import Box, Volume
from cfci_core.labels import Region
from cfci_core.measure.intensities import IntensityStatistics
from cfci_core.measure.lesions import Lesion
from cfci_core.measure.location import Location
from cfci_core.measure.profiles import SliceProfile
from cfci_core.measure.scores import Score
from cfci_core.measure.statistics import Statistics
from cfci_core.models.description import ModelDescription


@dataclass(frozen=True, eq=False)
class ReviewedVoxels:
    """Slices and voxels that the user has reviewed. Propagation and thresholds leave them unchanged."""

    slices: frozenset[tuple[int, int]] = frozenset()
    """Reviewed slices as (axis, index) pairs."""
    marks: NDArray[np.uint8] | None = None
    """For each painted voxel, its label after the last propagation plus 1; elsewhere 0. Shape (X, Y, Z)."""
    thresholds: Thresholds = DEFAULT_THRESHOLDS

    def list_slice_indices(self, axis: int) -> list[int]:
        """Return the sorted indices of the reviewed slices along `axis`."""
        return sorted(index for slice_axis, index in self.slices if slice_axis == axis)

    def to_mask(self, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Return a mask of the painted voxels and reviewed slices in a volume of `shape` (X, Y, Z)."""
        reviewed = np.zeros(shape, bool) if self.marks is None else self.marks > 0
        for axis, index in self.slices:
            np.moveaxis(reviewed, axis, 0)[index] = True
        return reviewed


@dataclass(frozen=True, eq=False)
class Patch:
    """Labels and review state inside a bounding box before an edit: one undo or redo step."""

    box: Box
    labels: NDArray[np.uint8]
    reviewed: ReviewedVoxels
    """Review state, with `marks` cropped to `box`."""


@dataclass(frozen=True)
class History:
    """Undo and redo stacks, with the next step of each last."""

    undo: tuple[Patch, ...] = ()
    redo: tuple[Patch, ...] = ()


@dataclass(frozen=True, eq=False)
class Draft:
    """Uncommitted edit of a result's labels.

    Each segment of a stroke creates a new `Draft` that shares the arrays of the previous one.
    """

    labels: NDArray[np.uint8]
    reviewed: ReviewedVoxels
    voxel_count_changes: NDArray
    """Net change in voxel count, indexed by `Label`."""
    proposal: str = ""
    """Description of the operation if the draft is a preview that awaits confirmation, else ""."""
    dirty_box: Box | None = None
    """Bounding box of the changes since the previous draft. None means that any voxel may differ."""


@dataclass(frozen=True, eq=False)
class Surfaces:
    """Meshes for the 3D view, with the `source` object that they were built from to detect stale ones."""

    source: object
    meshes: Any


@dataclass(eq=False)
class ResultItem(Evented):
    """Observable list item that holds a result, its edit state and its measurements."""

    name: str
    result: Result | None = None
    """None while the result is being computed, or if the computation failed."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    history: History = field(default_factory=History)
    reviewed: ReviewedVoxels = field(default_factory=ReviewedVoxels)
    draft: Draft | None = None
    error: str = ""

    model: Path | None = None
    model_description: ModelDescription | None = None
    occlusion_baseline: ResultItem | None = None
    """The unmodified model's item, if this item is an occlusion experiment."""
    request: object = None
    """Cache key of the model file's stamp and the options, which prevents recomputing a result."""

    statistics: Statistics | None = None
    cavity_ml: float = 0
    lesions: tuple[Lesion, ...] | None = None
    profiles: tuple[SliceProfile, ...] | None = None
    location: Location | None = None
    intensities: Mapping[str, Mapping[Region, IntensityStatistics]] = field(default_factory=dict)
    """Intensity statistics keyed by the name of the additional image, then by region."""
    scores: Mapping[Region, Score] | None = None
    surfaces: Surfaces | None = None
    selection_weights: Mapping[str, Volume] | None = None

    @property
    def labels(self) -> NDArray | None:
        """Label map (X, Y, Z) of the draft if there is one, else of the result, else None."""
        source = self.draft or self.result
        return source.labels if source else None

    @property
    def edited(self) -> bool:
        """Whether the result has manual edits."""
        return self.result is not None and self.result.is_edited

    @property
    def title(self) -> str:
        """Display name, with an "(edited)" suffix where it applies."""
        return f"{self.name} (edited)" if self.edited else self.name
