"""Fingerprints of a few hundred bytes that identify whether two cases are the same patient's scans.

Case names cannot do this, because BraTS renames its patients every year. A fingerprint is the mean z-score of
each scan in 4×5×4 cells around the brain's centroid. It is far too coarse to show anatomy, and is invariant
to storage order, padding, intensity scale and lossy compression.
"""

import base64
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cfci_core.modality import CHANNELS
from cfci_core.tensors import crop_or_pad

_CELL_COUNTS = np.array([4, 5, 4])
_CELL_MM = 32
_MATCH_THRESHOLD = 0.95  # no pair among 92 different patients exceeded 0.85


def compute_fingerprint(image: Tensor, brain_mask: NDArray) -> str:
    """Return the fingerprint of one case, as base64-encoded int8 cell means.

    Args:
        image: Z-scores from the default protocol, shape (channel, X, Y, Z), at 1 mm.
        brain_mask: Boolean mask of shape (X, Y, Z).
    """
    centre = np.argwhere(brain_mask[::2, ::2, ::2]).mean(0) * 2
    block = crop_or_pad(image, np.rint(centre - _CELL_COUNTS * _CELL_MM / 2), _CELL_COUNTS * _CELL_MM)
    for axis in (1, 2, 3):
        block = block.unflatten(axis, (-1, _CELL_MM)).mean(axis + 1)
    return base64.b64encode(
        (block.cpu().numpy() * 64).round().clip(-127, 127).astype(np.int8).tobytes()
    ).decode()


def _decode_fingerprints(fingerprints: Sequence[str]) -> NDArray:
    """Return the cell values of `fingerprints`, shape (fingerprint, channel, cell)."""
    raw = np.frombuffer(b"".join(map(base64.b64decode, fingerprints)), np.int8)
    return raw.reshape(len(fingerprints), len(CHANNELS), _CELL_COUNTS.prod()).astype(np.float32)


def deduplicate_fingerprints(fingerprints: Sequence[str]) -> tuple[str, ...]:
    """Return the first of each patient's `fingerprints`, sorted."""
    is_duplicate = np.tril(match_fingerprints(fingerprints, fingerprints), -1).any(1)
    return tuple(sorted(fingerprints[index] for index in np.flatnonzero(~is_duplicate).tolist()))


def match_fingerprints(first: Sequence[str], second: Sequence[str]) -> NDArray[np.bool_]:
    """Return whether each fingerprint of `first` matches each of `second`.

    A pair matches if its cosine similarity, over the scans that both have, exceeds `_MATCH_THRESHOLD`.

    Returns:
        A boolean array of shape (len(first), len(second)).
    """
    cells_a, cells_b = _decode_fingerprints(first), _decode_fingerprints(second)
    energy_a, energy_b = np.square(cells_a).sum(2), np.square(cells_b).sum(2)
    norm_products = np.sqrt((energy_a @ (energy_b > 0).T) * ((energy_a > 0) @ energy_b.T))
    return np.tensordot(cells_a, cells_b, ((1, 2), (1, 2))) > _MATCH_THRESHOLD * norm_products
