"""Decathlon and nnU-Net data sets, whose channels and labels are defined only in `dataset.json`."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery import names
from cfci_core.errors import CfciError
from cfci_core.io.images import ImageFile, ImageSource
from cfci_core.labels import Label, LabelMapping, Region, parse_segment_name
from cfci_core.modality import Modality

CHANNEL_STEM_PATTERN = re.compile(r"(.+)_(0\d{3})")


def find_dataset_json(directory: Path) -> Path | None:
    """Return the nearest `dataset.json` in `directory` or up to two levels above it, or None."""
    search_directories = [directory, directory.parent] + (
        [directory.parents[1]] if len(directory.parents) > 1 else []
    )
    return next(
        (parent / "dataset.json" for parent in search_directories if (parent / "dataset.json").is_file()),
        None,
    )


def parse_label_mapping(labels: dict[str, Any]) -> LabelMapping | None:
    """Parse the "labels" entry; return None unless it defines NCR, ED and ET.

    Accepts {value: name}, {name: value}, and nnU-Net's region format, {name: [values]}.
    """
    values_by_label = {}
    for key, value in labels.items():
        name, values = (value, key) if key.strip().isdigit() else (key, value)
        numbers = values if isinstance(values, list) else [values]
        values_by_label[parse_segment_name(str(name))] = {int(number) for number in numbers}
    if {Region.WT, Region.TC, Label.ET} <= values_by_label.keys():
        values_by_label[Label.ED], values_by_label[Label.NCR] = (
            values_by_label[Region.WT] - values_by_label[Region.TC],
            values_by_label[Region.TC] - values_by_label[Label.ET],
        )
    label_mapping = {
        min(label_values): label
        for label, label_values in values_by_label.items()
        if isinstance(label, Label) and len(label_values) == 1
    }
    return label_mapping if {Label.NCR, Label.ED, Label.ET} <= set(label_mapping.values()) else None


def _read_dataset_json(path: Path) -> tuple[dict[int, Modality | None], LabelMapping | None]:
    """Return the modality of each channel index, and the label mapping."""
    try:
        content = json.loads(path.read_bytes())
        channels = content.get("channel_names") or content.get("modality") or {}
        channel_modalities = {
            int(index): names.infer_modality(names.tokenize_name(name)) for index, name in channels.items()
        }
        return channel_modalities, parse_label_mapping(
            content.get("labels", {})
        ) if channel_modalities else None
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CfciError(f"Cannot read {path}: {error}") from error


def find_dataset_cases(directory: Path, images: list[ImageFile], json_path: Path) -> list[CaseFiles]:
    """Group the images of a Decathlon or nnU-Net directory into cases.

    Args:
        directory: The directory that contains `images`, such as `imagesTr`.
        images: 4D files, or one file per channel with a suffix such as `_0000`.
        json_path: The data set's `dataset.json`.

    Returns:
        The cases; an empty list if the images do not follow this layout.

    Raises:
        CfciError: If `json_path` is unreadable or malformed.
    """
    has_channels = any(
        CHANNEL_STEM_PATTERN.fullmatch(image.stem) or (image.volume_count or 1) > 1 for image in images
    )
    if not has_channels or directory.name.startswith("labels"):
        return []
    channel_modalities, label_mapping = _read_dataset_json(json_path)
    if not any(channel_modalities.values()):
        return []
    all_have_channel_suffix = all(
        stem_match and int(stem_match[2]) in channel_modalities
        for stem_match in (CHANNEL_STEM_PATTERN.fullmatch(image.stem) for image in images)
    )
    channels_by_case: dict[str, dict[int, ImageFile]] = defaultdict(dict)
    for image in images:
        match = CHANNEL_STEM_PATTERN.fullmatch(image.stem)
        if match and (all_have_channel_suffix or image.volume_count == 1):
            channels_by_case[match[1]][int(match[2])] = image
        elif image.volume_count != 1:
            channels_by_case[image.stem] = {
                index: ImageFile(image.path, index) for index in channel_modalities
            }
    label_directory = json_path.parent / directory.name.replace("images", "labels")
    label_paths = (
        {ImageFile(label_path).stem: label_path for label_path in label_directory.glob("[!.]*")}
        if label_directory != directory
        else {}
    )
    cases = []
    for name, sources in channels_by_case.items():
        candidates: dict[Modality, tuple[ImageSource, ...]] = {}
        for channel_index, source in sources.items():
            if modality := channel_modalities.get(channel_index):
                candidates[modality] = (*candidates.get(modality, ()), source)
        other_sources = tuple(sources.values())
        cases.append(
            CaseFiles(name, directory, candidates, other_sources, label_paths.get(name), label_mapping)
        )
    return cases
