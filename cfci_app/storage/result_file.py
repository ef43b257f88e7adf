"""Serialisation of one result and its undo history as a gzipped .npz archive."""

import io
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import NDArray

from cfci_app.model.result_item import History, Patch, ReviewedVoxels
from cfci_core.cases.case import Case
from cfci_core.cases.provenance import Provenance
from cfci_core.cases.result import Probabilities, RegionStatistics, Result
from cfci_core.editing.thresholds import DEFAULT_THRESHOLDS, Thresholds
from cfci_core.errors import CfciError
from cfci_core.geometry import Box, compute_bounding_box, merge_boxes
from cfci_core.labels import NESTED_REGIONS, Region
from cfci_core.schema import Schema

FORMAT_VERSION = 3
"""Format version of all saved-work files."""
_MAX_HISTORY_BYTES = 2**25


_MARK_MULTIPLIER = 8  # a voxel is stored as label + _MARK_MULTIPLIER * mark


class _StoredReview(Schema):
    """The fields of `ReviewedVoxels` that are stored as JSON."""

    slices: frozenset[tuple[int, int]] = frozenset()
    thresholds: Thresholds = DEFAULT_THRESHOLDS

    @classmethod
    def from_reviewed(cls, reviewed: ReviewedVoxels) -> _StoredReview:
        return cls(slices=reviewed.slices, thresholds=reviewed.thresholds)


class _Metadata(Schema):
    """JSON metadata of a result file, stored in the array "about"."""

    format: int = FORMAT_VERSION
    origin: Provenance
    recorded: dict[Region, RegionStatistics] | None
    edited_earlier: bool
    checks: _StoredReview = _StoredReview()
    history: dict[str, list[_StoredReview]] = {}
    """Review state of each step, under the keys "undo" and "redo"."""


def parse_versioned_json(text: bytes) -> dict[str, Any]:
    """Parse the JSON `text` of a saved-work file, and check its format version.

    Raises:
        CfciError: If the format version is greater than `FORMAT_VERSION`.
    """
    content = json.loads(text)
    if content["format"] > FORMAT_VERSION:
        raise CfciError(
            f"it was saved by a newer version of CFCI Viewer (format {content['format']}, "
            f"expected at most {FORMAT_VERSION})"
        )
    return content


def _to_bounds(box: Box) -> NDArray:
    """Convert `box` to an array of shape (3, 2) with the start and stop of each axis."""
    return np.array([(axis_slice.start, axis_slice.stop) for axis_slice in box])


def _truncate_history(patches: tuple[Patch, ...]) -> tuple[Patch, ...]:
    """Return the newest patches that fit in `_MAX_HISTORY_BYTES`, so that saving each stroke is fast."""
    cumulative_sizes = np.cumsum([patch.labels.size for patch in reversed(patches)])
    return patches[len(patches) - np.count_nonzero(cumulative_sizes <= _MAX_HISTORY_BYTES) :]


def _pack_labels(labels: NDArray, marks: NDArray | None) -> NDArray:
    """Combine `labels` and review `marks` into one uint8 array."""
    return labels if marks is None else labels + _MARK_MULTIPLIER * marks


def _unpack_labels(values: NDArray, stored_review: _StoredReview) -> tuple[NDArray, ReviewedVoxels]:
    """Split the output of `_pack_labels` into the labels and the review state."""
    return values % _MARK_MULTIPLIER, ReviewedVoxels(
        stored_review.slices, values // _MARK_MULTIPLIER, stored_review.thresholds
    )


def serialize_result(result: Result, history: History, reviewed: ReviewedVoxels) -> bytes:
    """Serialise a result to a gzipped .npz archive.

    Label arrays are cropped to their joint bounding box, and probabilities are quantised to 16 bits.

    Args:
        result: Labels, probabilities and provenance to store.
        history: Undo and redo stacks. Each is truncated to its newest `_MAX_HISTORY_BYTES`.
        reviewed: Slices and voxels that the user has reviewed.
    """
    stacks = {"undo": _truncate_history(history.undo), "redo": _truncate_history(history.redo)}
    metadata = _Metadata(
        origin=result.origin,
        recorded=result.recorded_statistics,
        edited_earlier=result.was_edited_before_loading,
        checks=_StoredReview.from_reviewed(reviewed),
        history={
            name: [_StoredReview.from_reviewed(patch.reviewed) for patch in patches]
            for name, patches in stacks.items()
        },
    )
    box = merge_boxes(
        [
            result.box,
            *(
                compute_bounding_box(array)
                for array in (result.original_labels, reviewed.marks)
                if array is not None
            ),
        ]
    )
    arrays = {
        "about": np.frombuffer(metadata.model_dump_json().encode(), np.uint8),
        "box": _to_bounds(box),
        "labels": _pack_labels(result.labels[box], None if reviewed.marks is None else reviewed.marks[box]),
    }
    if result.original_labels is not None:
        arrays["original"] = result.original_labels[box]
    if result.probabilities:
        arrays["probabilities_box"] = _to_bounds(result.probabilities.box)
        stacked = np.stack([result.probabilities[region] for region in NESTED_REGIONS])
        arrays["probabilities"] = (stacked * 65535 + 0.5).astype(np.uint16)
    for name, patches in stacks.items():
        if patches:
            arrays[f"{name}_boxes"] = np.stack([_to_bounds(patch.box) for patch in patches])
            arrays[name] = np.concatenate(
                [_pack_labels(patch.labels, patch.reviewed.marks).ravel() for patch in patches]
            )
    stream = io.BytesIO()
    np.savez(stream, allow_pickle=False, **arrays)
    return igzip.compress(stream.getbuffer(), 1)


def _to_box(bounds: NDArray) -> Box:
    """Convert `bounds` of shape (3, 2) to a tuple of slices."""
    return tuple(slice(*axis_bounds) for axis_bounds in bounds.tolist())


def _read_patches(arrays: Mapping[str, NDArray], metadata: _Metadata, stack_name: str) -> tuple[Patch, ...]:
    """Rebuild the patches of the stack `stack_name`, which is "undo" or "redo"."""
    if stack_name not in arrays:
        return ()
    boxes = arrays[f"{stack_name}_boxes"]
    shapes = np.diff(boxes)[..., 0]
    flat_patches = np.split(arrays[stack_name], np.cumsum(shapes.prod(1))[:-1])
    stored_reviews = metadata.history.get(stack_name, [_StoredReview()] * len(boxes))  # format 1 has none
    return tuple(
        Patch(_to_box(box), *_unpack_labels(flat_patch.reshape(shape), stored_review))
        for box, flat_patch, shape, stored_review in zip(
            boxes, flat_patches, shapes, stored_reviews, strict=True
        )
    )


def deserialize_result(data: bytes, case: Case) -> tuple[Result, History, ReviewedVoxels]:
    """Deserialise a result file of the current or an earlier format.

    Args:
        data: Output of `serialize_result`.
        case: Case that the result belongs to, which supplies the grid, name and input paths.

    Returns:
        The result, its undo history and its review state.

    Raises:
        CfciError: If the file has a newer format version.
    """
    archive = np.load(io.BytesIO(igzip.decompress(data)), allow_pickle=False)
    arrays = {name.replace("belief", "probabilities"): archive[name] for name in archive}  # format 1's key
    metadata = _Metadata.model_validate(parse_versioned_json(arrays["about"].tobytes()))

    def pad_to_grid(values: NDArray) -> NDArray:
        padded = np.zeros(case.grid.shape, np.uint8)
        padded[_to_box(arrays["box"])] = values
        return padded

    labels, reviewed = _unpack_labels(arrays["labels"], metadata.checks)
    marks = pad_to_grid(reviewed.marks) if reviewed.marks is not None and reviewed.marks.any() else None
    probabilities = None
    if "probabilities" in arrays:
        probabilities = Probabilities(
            _to_box(arrays["probabilities_box"]),
            dict(zip(NESTED_REGIONS, arrays["probabilities"] / np.float32(65535), strict=True)),
        )
    result = Result(
        case.name,
        pad_to_grid(labels),
        case.grid,
        case.anchor.storage,
        metadata.origin.model_copy(update={"details": dict(case.files.details)}),
        probabilities,
        pad_to_grid(arrays["original"]) if "original" in arrays else None,
        metadata.recorded,
        metadata.edited_earlier,
        tuple(case.files.paths),
    )
    return (
        result,
        History(*(_read_patches(arrays, metadata, name) for name in ("undo", "redo"))),
        replace(reviewed, marks=marks),
    )
