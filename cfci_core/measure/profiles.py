"""Per-slice totals of tumour and uncertainty, and selection of the next slice to review."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.result import Result
from cfci_core.geometry import Box
from cfci_core.labels import Label
from cfci_core.measure.lesions import compute_uncertainty_map

_REVIEW_RADIUS_MM = 8  # the distance over which a reviewed slice lowers its neighbours' priority
_BASE_UNCERTAINTY = 0.1  # of every labelled voxel, since a confident prediction can be wrong


@dataclass(frozen=True, eq=False)
class SliceProfile:
    """Per-slice totals along one axis. Each array has one element per slice."""

    voxel_counts: dict[Label, NDArray]
    summed_uncertainty: NDArray
    spacing: float
    """The distance between slices, in mm."""

    def suggest_review_slice(self, reviewed_indices: Collection[int]) -> int | None:
        """Return the index of the slice with the most expected error, down-weighted near reviewed slices.

        Returns:
            None if no unreviewed slice has tumour or uncertainty.
        """
        priority = self.summed_uncertainty + _BASE_UNCERTAINTY * sum(self.voxel_counts.values())
        if reviewed_indices:
            distance_mm = (
                np.abs(np.arange(len(priority))[:, None] - list(reviewed_indices)).min(1) * self.spacing
            )
            priority = priority * -np.expm1(-np.square(distance_mm / _REVIEW_RADIUS_MM))
        return int(priority.argmax()) if priority.any() else None


def compute_slice_profiles(result: Result) -> tuple[SliceProfile, ...]:
    """Return a profile for each of the three axes of `result.grid`."""

    def sum_per_slice(values: NDArray, box: Box) -> list[NDArray]:
        z_projection = values.sum(2)
        sums = z_projection.sum(1), z_projection.sum(0), values.sum((0, 1))
        return [
            np.pad(axis_sums, (extent.start, size - extent.stop))
            for axis_sums, extent, size in zip(sums, box, result.grid.shape, strict=True)
        ]

    box = result.box or (slice(0, 1),) * 3
    voxel_counts = {label: sum_per_slice(result.labels[box] == label.value, box) for label in Label if label}
    uncertainty_map = compute_uncertainty_map(result)
    uncertainty_sums = (
        sum_per_slice(uncertainty_map, result.probabilities.box)
        if uncertainty_map is not None and result.probabilities
        else None
    )
    return tuple(
        SliceProfile(
            {label: counts[axis] for label, counts in voxel_counts.items()},
            uncertainty_sums[axis] if uncertainty_sums else np.zeros(size),
            float(spacing_mm),
        )
        for axis, (size, spacing_mm) in enumerate(zip(result.grid.shape, result.grid.spacing, strict=True))
    )
