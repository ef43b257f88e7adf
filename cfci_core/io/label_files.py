"""Reading of a label file's raw values, and of the metadata that defines their labels."""

__lazy_modules__ = ["highdicom"]

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import highdicom
import numpy as np

from cfci_core.errors import CfciError
from cfci_core.geometry import Volume
from cfci_core.io import nifti
from cfci_core.io.images import ImageFile
from cfci_core.io.itk import read_header_fields, read_images
from cfci_core.labels import Convention, Label, Region, encode_labels, parse_segment_name

LABELS_TAG, EDITED_TAG, WHOLE_TUMOUR_ONLY_TAG = "labels", "edited", "WT-only"
"""Tags in the header of exported label files, stored next to the convention's name."""

_OUTERMOST_FIRST: dict[Region | Label, Label] = {
    Region.WT: Label.ED,
    Label.ED: Label.ED,
    Region.TC: Label.NCR,
    Label.NCR: Label.NCR,
    Label.ET: Label.ET,
    Label.CAVITY: Label.CAVITY,
}


@dataclass(frozen=True, eq=False)
class LabelFile:
    """The undecoded values of a label file, with the metadata that the file records."""

    values: Volume
    convention: Convention | None = None
    """Known from the header of one of this program's exports, or from the names of the segments."""
    has_subregions: bool = True
    """Whether the file distinguishes NCR, ED and ET."""
    is_edited: bool = False
    """Whether the file is marked as manually corrected."""


def _merge_segments(segments: Sequence[tuple[str, Volume]]) -> LabelFile:
    """Merge named boolean masks, which may overlap, into BraTS 2023 values.

    If the names do not identify the subregions, the union of the masks is the whole tumour.
    """
    segment_types = [parse_segment_name(name) for name, _ in segments]
    labels = np.zeros(segments[0][1].grid.shape, np.uint8)
    for current_type, label in _OUTERMOST_FIRST.items():
        for segment_type, (_, mask) in zip(segment_types, segments, strict=True):
            if (segment_type or Region.WT) is current_type:
                labels[mask.data] = label
    has_subregions = None not in segment_types and Label.ET in segment_types
    labels[(labels > 0) & (labels != Label.CAVITY) & (not has_subregions)] = Label.ED
    return LabelFile(
        Volume(encode_labels(labels, Convention.BRATS2023), segments[0][1].grid),
        Convention.BRATS2023,
        has_subregions,
    )


def _read_segmentation_nrrd(path: Path) -> LabelFile:
    """Read an NRRD label file, including 3D Slicer's, which stores overlapping segments in layers."""
    layers, fields = (
        [image.volume for image in read_images(path, allow_layers=True)],
        read_header_fields(path)[0],
    )
    segments = []
    for prefix in (key.removesuffix("name") for key in fields if re.fullmatch(r"segment\d+_name", key)):
        try:
            layer, value = (
                layers[int(fields.get(f"{prefix}layer", 0))],
                int(fields.get(f"{prefix}labelvalue", 1)),
            )
        except (ValueError, IndexError) as error:
            raise CfciError(
                f"Cannot read {path}: {prefix}layer or {prefix}labelvalue in its header is invalid"
            ) from error
        segments.append((fields[f"{prefix}name"], Volume(layer.data == value, layer.grid)))
    if segments and all(parse_segment_name(name) for name, _ in segments):
        return _merge_segments(segments)
    layer_values = [np.unique(layer.data[layer.data != 0]) for layer in layers]
    if len(np.unique(np.concatenate(layer_values))) < sum(
        map(len, layer_values)
    ):  # a value occurs in several layers, so the values follow no convention
        return _merge_segments([("", Volume(layer.data != 0, layer.grid)) for layer in layers])
    merged = np.zeros_like(layers[0].data)
    for layer in sorted(layers, key=lambda layer: -np.count_nonzero(layer.data)):
        np.copyto(merged, layer.data, where=layer.data != 0)
    return LabelFile(Volume(merged, layers[0].grid))


def _read_dicom_seg(path: Path) -> LabelFile:
    """Read a DICOM SEG file. It counts as edited unless its first segment's algorithm type is AUTOMATIC."""
    try:
        with warnings.catch_warnings(action="ignore"):
            segmentation = highdicom.seg.segread(path)
            volume = segmentation.get_volume()
    except Exception as error:  # highdicom and pydicom propagate any exception from a corrupt stream
        raise CfciError(f"Cannot read {path}: it is not a DICOM segmentation of one volume") from error
    affine = np.diag([-1, -1, 1, 1]) @ volume.affine
    masks = [nifti.from_affine(mask, affine).volume for mask in np.moveaxis(volume.array, -1, 0)]
    names = [segment.SegmentLabel for segment in segmentation.SegmentSequence]
    label_file = _merge_segments(
        [(name, Volume(mask.data > 0.5, mask.grid)) for name, mask in zip(names, masks, strict=True)]
    )
    return replace(label_file, is_edited=segmentation.SegmentSequence[0].SegmentAlgorithmType != "AUTOMATIC")


def read_label_file(path: Path) -> LabelFile:
    """Read the NIfTI, NRRD, MHA or DICOM SEG label file at `path`.

    Raises:
        CfciError: If the file is unreadable or invalid.
    """
    if path.suffix.lower() == ".dcm":
        return _read_dicom_seg(path)
    if path.suffix.lower() == ".nrrd":
        return _read_segmentation_nrrd(path)
    image = ImageFile(path).read()
    tags = nifti.get_export_tags(image.storage.header)
    convention = next((candidate for candidate in Convention if candidate in tags), None)
    return LabelFile(image.volume, convention, WHOLE_TUMOUR_ONLY_TAG not in tags, EDITED_TAG in tags)
