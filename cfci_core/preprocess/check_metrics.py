"""Metrics for the input checks. Their thresholds are fitted on valid cases and applied in `checks`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from cfci_core.cases.midline import Midline
from cfci_core.cases.scan import Scan
from cfci_core.geometry import Grid, crop_or_pad
from cfci_core.modality import CHANNELS, Modality
from cfci_core.models.auxiliary_networks import load_bundled_network, read_bundled_card
from cfci_core.models.card import CheckThresholds
from cfci_core.preprocess.normalise import NormalisedCase
from cfci_core.tensors import downsample_by_two

_BLOCK_SIZE = 6  # voxels
_SPACING_MM = 2


@dataclass(frozen=True, eq=False)
class CoarseCase:
    """The standardised brain of every scan of a case, on one 2 mm grid."""

    scans: dict[Modality, NDArray]
    """Shape (x, y, z), as returned by `standardise_intensities`."""
    masks: dict[Modality, NDArray[np.bool_]]
    """The brain voxels that each scan covers."""
    grid: Grid

    @classmethod
    def from_normalised(cls, normalised: NormalisedCase, modalities: Iterable[Modality]) -> "CoarseCase":
        """Downsample the `modalities` channels of `normalised` from 1 mm to 2 mm, and standardise them."""
        scans, masks = {}, {}
        for modality in modalities:
            z_scores = normalised.image[CHANNELS.index(modality)]
            brain_fraction = downsample_by_two(z_scores.bool())
            masks[modality] = (brain_fraction > 0.5).cpu().numpy()
            values = (downsample_by_two(z_scores) / brain_fraction.clamp(min=0.1)).cpu().numpy()
            scans[modality] = standardise_intensities(values, masks[modality])
        return cls(scans, masks, normalised.grid.downsample(_SPACING_MM))

    @cached_property
    def brain(self) -> NDArray[np.bool_]:
        """The union of the scans' masks."""
        return np.logical_or.reduce(list(self.masks.values()))

    @cached_property
    def centroid_index(self) -> NDArray:
        """The centroid of `brain` in voxel coordinates, shape (3,)."""
        return np.argwhere(self.brain[::2, ::2, ::2]).mean(0) * 2


def standardise_intensities(values: NDArray, brain: NDArray) -> NDArray:
    """Standardise intensities by the brain's median and its 10th to 90th percentile range.

    Args:
        values: Intensities, shape (x, y, z).
        brain: A boolean mask of the same shape.

    Returns:
        Robust z-scores as float32, clipped to [-6, 10], and 0 outside `brain`.
    """
    if not brain.any():
        return np.zeros(values.shape, np.float32)
    low, median, high = np.quantile(values[brain][::5], [0.1, 0.5, 0.9]).tolist()
    return ((values - median) * (2.5 / max(high - low, 1e-6))).clip(-6, 10).astype(np.float32) * brain


def predict_scan_type(case: CoarseCase, modality: Modality) -> NDArray:
    """Return the log probability of every entry of `SCAN_TYPES` for the `modality` scan of `case`."""
    network, config = load_bundled_network("scan-type")
    crop_size = 5 * config.stride
    start = np.rint(case.centroid_index - crop_size / 2)
    with torch.inference_mode():
        image = torch.from_numpy(crop_or_pad(case.scans[modality], start, (crop_size,) * 3))
        return network(image[None, None])[0].log_softmax(0).numpy()


class BlockDescriptorExtractor:
    """Extracts texture descriptors from 6³-voxel blocks of brain and from their mirror images.

    Two scans of one head have edges at the same positions, whatever their contrasts.

    Args:
        case: The case whose brain mask and grid define the blocks.
        midline: The plane about which the blocks are mirrored.
    """

    def __init__(self, case: CoarseCase, midline: Midline) -> None:
        offsets = np.indices((_BLOCK_SIZE,) * 3).reshape(3, -1).T
        corners = (
            np.argwhere(
                case.brain[:-_BLOCK_SIZE:_BLOCK_SIZE, :-_BLOCK_SIZE:_BLOCK_SIZE, :-_BLOCK_SIZE:_BLOCK_SIZE]
            )
            * _BLOCK_SIZE
        )
        indices = corners[:, None] + offsets
        reflection = np.eye(4)
        reflection[:3, :3] -= 2 * np.outer(midline.rightwards, midline.rightwards)
        reflection[:3, 3] = 2 * np.dot(midline.point, midline.rightwards) * np.array(midline.rightwards)
        mapping = np.linalg.solve(case.grid.affine, reflection @ case.grid.affine)
        mirrored_indices = np.rint(
            (corners @ mapping[:3, :3].T + mapping[:3, 3])[:, None] + offsets @ mapping[:3, :3].T
        ).astype(int)
        self._flat_indices = [
            np.ravel_multi_index(tuple(voxel_indices.T), case.grid.shape, mode="clip").T
            for voxel_indices in (indices, mirrored_indices)
        ]
        self._linear_basis = np.linalg.qr(np.column_stack([np.ones(len(offsets)), offsets]))[0].T.astype(
            np.float32, order="C"
        )

    def extract(self, scan: NDArray) -> tuple[NDArray, NDArray]:
        """Compute one descriptor per block: its intensities, linearly detrended and scaled to unit norm.

        Args:
            scan: Standardised intensities on the case's grid, shape (x, y, z).

        Returns:
            The descriptors of the blocks and of their mirror images, both of shape (blocks, 216). The row of
            a block that extends outside the brain is NaN.
        """
        descriptors = []
        for flat_indices in self._flat_indices:
            blocks = scan.ravel()[flat_indices].clip(-3, 3)
            outside = np.count_nonzero(blocks == 0, axis=1) > 8
            # Here and in `measure_bias_field`, einsum avoids BLAS, whose threads busy-wait for longer
            # than the computation takes.
            blocks -= np.einsum("ij,jk", np.einsum("ij,kj", blocks, self._linear_basis), self._linear_basis)
            blocks /= np.linalg.norm(blocks, axis=1, keepdims=True) + 1e-6
            blocks[outside] = np.nan
            descriptors.append(blocks)
        return descriptors[0], descriptors[1]


def compute_similarity(first: tuple[NDArray, NDArray], second: tuple[NDArray, NDArray]) -> NDArray | None:
    """Compare two scans by the mean absolute correlation of their blocks.

    Args:
        first: One scan's descriptors, from `BlockDescriptorExtractor.extract`.
        second: The other scan's descriptors, from the same extractor.

    Returns:
        The log of the mean correlation, directly and with `second` mirrored, shape (2,). None if the scans
        have fewer than 20 brain blocks in common.
    """
    mean_correlations = []
    for descriptors in second:
        correlations = np.abs(np.einsum("ij,ij->i", first[0], descriptors))
        if np.count_nonzero(np.isfinite(correlations)) < 20:
            return None
        mean_correlations.append(np.nanmean(correlations) + 1e-3)
    return np.log(mean_correlations)


def measure_bias_field(case: CoarseCase, modality: Modality) -> float:
    """Return the fraction of the `modality` scan's variance that a quadratic field explains."""
    strided = (slice(None, None, 3),) * 3
    inside = case.masks[modality][strided]
    coordinates, values = np.argwhere(inside) / 10.0, case.scans[modality][strided][inside].clip(-2, 2)
    terms = np.column_stack(
        [np.ones(len(coordinates)), coordinates, coordinates**2, coordinates * np.roll(coordinates, 1, 1)]
    )
    weights = np.linalg.lstsq(np.einsum("ij,ik", terms, terms), np.einsum("ij,i", terms, values))[0]
    residuals = values - np.einsum("ij,j", terms, weights)
    return float(1 - residuals.var() / max(values.var(), 1e-9))


def measure_saturation(scan: Scan) -> float:
    """Return the fraction of the foreground voxels of `scan` that have its maximum value."""
    values = scan.sorted_intensities
    return float(1 - np.searchsorted(values, values[-1] - 1e-4 * (values[-1] - values[0])) / len(values))


def measure_brain_size(case: CoarseCase) -> NDArray:
    """Return the log of the standard deviation, in mm, of the brain's voxel coordinates along each axis."""
    return np.log(np.argwhere(case.brain[::2, ::2, ::2]).std(0) * 2 * _SPACING_MM + 1e-3)


def read_check_thresholds() -> CheckThresholds:
    """Return the check thresholds stored in the card of the bundled scan-type network."""
    thresholds = read_bundled_card("scan-type").norms
    assert thresholds is not None
    return thresholds
