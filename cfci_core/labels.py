"""Tumour labels and regions, their colours, and the label conventions of files."""

import re
from collections.abc import Collection, Mapping
from enum import IntEnum, StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cfci_core.errors import CfciError


class Label(IntEnum):
    """The values of every label array in memory. Files use the values of a `Convention`."""

    BACKGROUND = 0
    NCR = 1
    ED = 2
    ET = 3
    CAVITY = 4


class Region(StrEnum):
    """A tumour region: a single subregion (NCR, ED, ET) or a union of subregions (TC, WT)."""

    NCR = "NCR"
    ED = "ED"
    ET = "ET"
    TC = "TC"
    WT = "WT"


REGION_LABELS = {
    Region.NCR: (Label.NCR,),
    Region.ED: (Label.ED,),
    Region.ET: (Label.ET,),
    Region.TC: (Label.NCR, Label.ET),
    Region.WT: (Label.NCR, Label.ED, Label.ET),
}
"""The labels that make up each region."""
NESTED_REGIONS = (Region.ET, Region.TC, Region.WT)
"""The regions that models predict, innermost first. Stored sequences use this order."""
SCORED_REGIONS = (Region.WT, Region.TC, Region.ET)
"""The same three regions in the order that tables list them."""


class Channel(StrEnum):
    """A model output, with a separate probability at each voxel."""

    BACKGROUND = "background"
    ET = "ET"
    TC = "TC"
    WT = "WT"
    CAVITY = "cavity"


CHANNEL_LABELS = {
    Channel.BACKGROUND: (Label.BACKGROUND, Label.CAVITY),
    **{Channel(region): REGION_LABELS[region] for region in NESTED_REGIONS},
    Channel.CAVITY: (Label.CAVITY,),
}
"""The labels that make up each channel. The background is the complement of WT."""

DISPLAY_NAMES = {
    "NCR": "Necrotic or non-enhancing core",
    "ED": "Edema",
    "ET": "Enhancing tumour",
    "TC": "Tumour core",
    "WT": "Whole tumour",
    "CAVITY": "Resection cavity",
}

Colour = tuple[int, int, int]
PAPER_COLOURS: dict[Label, Colour] = {
    Label.NCR: (240, 50, 50),
    Label.ED: (50, 205, 80),
    Label.ET: (50, 110, 255),
    Label.CAVITY: (240, 215, 60),
}
COLOUR_BLIND_COLOURS: dict[Label, Colour] = {  # palette of Okabe and Ito
    Label.NCR: (213, 94, 0),
    Label.ED: (240, 228, 66),
    Label.ET: (0, 114, 178),
    Label.CAVITY: (204, 121, 167),
}


class Convention(StrEnum):
    """A named mapping between the values in a label file and `Label`."""

    BRATS2020 = "brats2020"
    BRATS2023 = "brats2023"
    BRATS_PED = "brats-ped"
    DECATHLON = "decathlon"
    WHOLE_TUMOUR = "whole-tumour"


LabelMapping = Mapping[int, Label]
"""The label of each value in a file."""

# Only BraTS 2024 defines a cavity: value 4, in addition to the values of 2023. Other conventions get a value
# that no convention uses, so that no tool interprets it as tumour.
CONVENTION_MAPPINGS: dict[Convention, LabelMapping] = {
    Convention.BRATS2020: {1: Label.NCR, 2: Label.ED, 4: Label.ET, 5: Label.CAVITY},
    Convention.BRATS2023: {1: Label.NCR, 2: Label.ED, 3: Label.ET, 4: Label.CAVITY},
    Convention.BRATS_PED: {
        1: Label.ET,
        2: Label.NCR,
        3: Label.NCR,  # cyst
        4: Label.ED,
        5: Label.CAVITY,
    },
    Convention.DECATHLON: {1: Label.ED, 2: Label.NCR, 3: Label.ET, 5: Label.CAVITY},
    Convention.WHOLE_TUMOUR: {1: Label.ED},
}


def get_file_values(convention: Convention) -> dict[Label, int]:
    """Return the file value of each label in `convention`; the lower one where a label has two values."""
    return {label: value for value, label in sorted(CONVENTION_MAPPINGS[convention].items(), reverse=True)}


def parse_segment_name(name: str) -> Label | Region | None:
    """Return the label, TC or WT that the segment name `name` denotes, or None if it is not recognised."""
    letters = re.sub(r"[^a-z]", "", name.casefold())
    patterns = (
        (Label.CAVITY, "cavity|^rc$"),
        (Label.ED, "edema|^ed$|snfh|flair"),
        (Label.NCR, "necro|nonenh|^ncr|^net"),
        (Label.ET, "enhanc|^et$"),
        (Region.TC, "core|^tc$"),
        (Region.WT, "whole|^wt$"),
    )
    return next((segment_type for segment_type, pattern in patterns if re.search(pattern, letters)), None)


def list_regions(*, with_subregions: bool) -> tuple[Region, ...]:
    """Return the regions that a label map defines: all of them, or WT alone without subregions.

    In a label map without subregions, every tumour voxel has the label ED.
    """
    return tuple(Region) if with_subregions else (Region.WT,)


def contains_subregions(regions: Collection[Region]) -> bool:
    """Return whether a label map that defines `regions` distinguishes NCR, ED and ET."""
    return Region.ET in regions


def list_scored_regions(*region_sets: Collection[Region]) -> tuple[Region, ...]:
    """Return the `SCORED_REGIONS` that are in every one of `region_sets`."""
    return tuple(region for region in SCORED_REGIONS if all(region in regions for regions in region_sets))


def compute_region_mask(labels: NDArray, region: Region) -> NDArray[np.bool_]:
    """Return the boolean mask of `region` in the `Label` array `labels`."""
    first_label, *other_labels = REGION_LABELS[region]
    region_mask = labels == first_label.value
    for label in other_labels:
        region_mask |= labels == label.value
    return region_mask


def encode_labels(labels: NDArray, convention: Convention) -> NDArray[np.uint8]:
    """Convert the `Label` array `labels` to the file values of `convention`."""
    if convention == Convention.WHOLE_TUMOUR:
        return compute_region_mask(labels, Region.WT).view(np.uint8)
    values = np.zeros_like(labels, np.uint8)
    for label, value in get_file_values(convention).items():
        values[labels == label.value] = value
    return values


def decode_labels(values: NDArray, label_mapping: LabelMapping) -> NDArray[np.uint8]:
    """Convert the `values` of a label file to a `Label` array of the same shape.

    Raises:
        CfciError: A nonzero value is not in `label_mapping`. The message is a clause, to which the caller
            adds the file's path.
    """
    if label_mapping == CONVENTION_MAPPINGS[Convention.WHOLE_TUMOUR]:  # some tools write 255
        return (values > 0) * np.uint8(Label.ED)
    labels = np.zeros_like(values, np.uint8)
    for value, label in label_mapping.items():
        labels[values == value] = label
    if np.count_nonzero(labels) != np.count_nonzero(values):
        unknown_values = ", ".join(
            f"{value:g}" for value in np.unique(values[(labels == 0) & (values != 0)])[:5]
        )
        known_values = ", ".join(f"{value} = {label.name}" for value, label in label_mapping.items())
        raise CfciError(
            f"it contains the value {unknown_values}, but its label convention defines only {known_values}"
        )
    return labels


def nest_regions(arrays: Mapping[Region, NDArray]) -> dict[Region, NDArray]:
    """Enforce ET ⊂ TC ⊂ WT by limiting each region's probability to that of the enclosing region.

    Args:
        arrays: Probabilities or boolean masks of one shape, for each of `NESTED_REGIONS`.
    """
    core = np.minimum(arrays[Region.TC], arrays[Region.WT])
    return {Region.ET: np.minimum(arrays[Region.ET], core), Region.TC: core, Region.WT: arrays[Region.WT]}


def derive_region_values(nested_values: Mapping[Region, Any], region: Region) -> Any:
    """Return the probability or volume of any `region`: NCR is TC minus ET, and ED is WT minus TC.

    Args:
        nested_values: A number or an array for each of `NESTED_REGIONS`.
        region: The region whose value is returned.
    """
    if region is Region.NCR:
        return nested_values[Region.TC] - nested_values[Region.ET]
    if region is Region.ED:
        return nested_values[Region.WT] - nested_values[Region.TC]
    return nested_values[region]


def compute_nested_masks(labels: NDArray) -> dict[Region, NDArray[np.bool_]]:
    """Return the boolean mask of each of `NESTED_REGIONS` in the `Label` array `labels`."""
    return {region: compute_region_mask(labels, region) for region in NESTED_REGIONS}


def build_labels_from_masks(
    masks: Mapping[Region, NDArray], cavity: NDArray | None = None
) -> NDArray[np.uint8]:
    """Return the `Label` array for boolean masks of one shape.

    Args:
        masks: One for each of `NESTED_REGIONS`. Where they are not nested, the assignment order of the
            authors' code applies: ED overwrites ET.
        cavity: The resection cavity, which overwrites tumour.
    """
    et, tc, wt = masks[Region.ET], masks[Region.TC], masks[Region.WT]
    labels = np.zeros(et.shape, np.uint8)
    labels[et] = Label.ET
    labels[tc & ~et] = Label.NCR
    labels[wt & ~tc] = Label.ED
    if cavity is not None:
        labels[cavity] = Label.CAVITY
    return labels
