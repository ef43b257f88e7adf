"""Decoding of label files, with their assumed convention validated against the scans."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy
from numpy.typing import NDArray

from cfci_core.cases.case import Case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.scan import Scan
from cfci_core.errors import CfciError, Remedy
from cfci_core.geometry import Grid, Volume, compute_bounding_box, merge_boxes, resample
from cfci_core.io.label_files import read_label_file
from cfci_core.labels import (
    CONVENTION_MAPPINGS,
    Convention,
    Label,
    LabelMapping,
    Region,
    decode_labels,
    list_regions,
)
from cfci_core.modality import Modality

_MIN_SCORE_MARGIN = 1.0
"""The score by which another label mapping must exceed the proposed one for that to be rejected."""
_MIN_VOXEL_COUNT = 50


@dataclass(frozen=True, eq=False)
class LabelMap:
    """The decoded contents of a label file."""

    labels: NDArray[np.uint8]
    """`Label` values, of shape `grid.shape`."""
    grid: Grid
    regions: tuple[Region, ...] = tuple(Region)
    """The regions that the file defines: all five, or WT only."""
    is_edited: bool = False
    """Whether the file is one of this program's exports and is tagged as manually corrected."""


def _compute_z_scores(scan: Scan, grid: Grid) -> NDArray:
    """Resample `scan` onto `grid` and standardise it by the median and quantile range of its tissue."""
    lower, median, upper = (scan.compute_tissue_quantile(fraction) for fraction in (0.16, 0.5, 0.84))
    return (resample(scan.volume, grid, fill=median) - median) / max((upper - lower) / 2, 1e-9)


def _build_mapping_scorer(values: Volume, case: Case) -> Callable[[LabelMapping], float]:
    """Return a function that scores how consistent a label mapping is with the scans; higher is better.

    The score assumes that ET enhances most, a cavity is dark on T1ce, and edema is outermost.
    """
    cropped = values.crop(merge_boxes([compute_bounding_box(values.data, 2)]))
    post_contrast = enhancement = _compute_z_scores(case.scans[Modality.T1CE], cropped.grid)
    if Modality.T1 in case.scans:
        enhancement = post_contrast - _compute_z_scores(case.scans[Modality.T1], cropped.grid)
    rim = (cropped.data > 0) & scipy.ndimage.binary_dilation(cropped.data == 0)
    masks = {int(value): cropped.data == value for value in np.unique(cropped.data) if value}
    masks = {value: mask for value, mask in masks.items() if np.count_nonzero(mask) >= _MIN_VOXEL_COUNT}
    median_enhancement = {value: float(np.median(enhancement[mask])) for value, mask in masks.items()}
    scores_by_value: dict[int, dict[Label, float]] = {}
    for value, mask in masks.items():
        margin = median_enhancement[value] - max(
            (
                other_enhancement
                for other_value, other_enhancement in median_enhancement.items()
                if other_value != value
            ),
            default=0,
        )
        scores_by_value[value] = {
            Label.ET: float(np.clip(margin, -2, 2)),
            Label.CAVITY: -float(np.clip(margin, 0, 2) + np.clip(np.median(post_contrast[mask]) + 1, 0, 0.9)),
            Label.ED: 2 * np.count_nonzero(mask & rim) / (int(rim.sum()) or 1),
        }
    return lambda label_mapping: sum(
        scores.get(label_mapping[value], 0) for value, scores in scores_by_value.items()
    )


def _format_values(values: set[float]) -> str:
    """Format the ten lowest of `values` for an error message."""
    text = ", ".join(f"{value:g}" for value in sorted(values)[:10])
    return f"{{{text}, ...}}" if len(values) > 10 else f"{{{text}}}"


def _resolve_label_mapping(
    values: Volume, proposed_mapping: LabelMapping | None, case: Case | None, *, is_prediction: bool
) -> LabelMapping:
    """Determine which label each value of a label file denotes.

    Args:
        values: The file's integer values.
        proposed_mapping: The mapping implied by the file's header or the data set's layout.
        case: Scans to validate `proposed_mapping` against.
        is_prediction: Allow a mapping that clearly fits the scans best to replace the proposed one.

    Raises:
        CfciError: If the mapping is unknown, ambiguous or inconsistent with the scans, so that the user must
            specify the convention.
    """
    binary_mapping = CONVENTION_MAPPINGS[Convention.WHOLE_TUMOUR]
    present_values = set(np.unique(values.data[values.data != 0]).tolist())
    if (proposed_mapping is None or present_values == {255}) and present_values in ({1}, {255}):
        return binary_mapping
    if proposed_mapping is None and not present_values:  # no tumour, which every convention writes alike
        return CONVENTION_MAPPINGS[Convention.BRATS2023]
    if proposed_mapping is None:
        raise CfciError(
            f"it has label values {_format_values(present_values)}, and no label convention was given"
        )
    candidate_mappings = [
        mapping
        for mapping in CONVENTION_MAPPINGS.values()
        if mapping != binary_mapping and present_values <= mapping.keys()
    ]
    covers_values = present_values <= proposed_mapping.keys()
    if proposed_mapping == binary_mapping or not candidate_mappings or not present_values:
        return proposed_mapping
    if case is None or Modality.T1CE not in case.scans:
        labels = {proposed_mapping[value] for value in present_values} if covers_values else set()
        if Label.CAVITY in labels and Label.ET not in labels:
            raise CfciError(
                f"its label values {_format_values(present_values)} fit more than one convention, "
                "and there is no T1ce scan to check them against"
            )
        return proposed_mapping
    score_mapping = _build_mapping_scorer(values, case)
    best_mapping, *other_mappings = sorted(candidate_mappings, key=score_mapping, reverse=True)
    if covers_values and score_mapping(best_mapping) - score_mapping(proposed_mapping) < _MIN_SCORE_MARGIN:
        return proposed_mapping
    if is_prediction and all(
        score_mapping(best_mapping) - score_mapping(other_mapping) >= _MIN_SCORE_MARGIN
        or all(other_mapping[value] is best_mapping[value] for value in present_values)
        for other_mapping in other_mappings
    ):
        return best_mapping
    if not covers_values:
        return proposed_mapping
    description = ", ".join(f"{value} = {proposed_mapping[value].name}" for value in sorted(present_values))
    raise CfciError(f"the scans are inconsistent with the assumed label values {description}")


def read_labels(
    path: Path,
    grid: Grid | None = None,
    *,
    convention: Convention | None = None,
    proposed_mapping: LabelMapping | None = None,
    case: Case | None = None,
    is_prediction: bool = False,
) -> LabelMap:
    """Read a NIfTI, NRRD, MHA or DICOM SEG label file and decode its values.

    Args:
        path: The label file.
        grid: The grid to resample the labels onto. None keeps the file's grid.
        convention: The convention that the user specified. It takes precedence over everything except named
            segments.
        proposed_mapping: The mapping that the data set's layout implies. A convention recorded in the file
            takes precedence over it.
        case: Scans to validate a proposed or recorded mapping against.
        is_prediction: `proposed_mapping` is only that of the prediction's reference, so the scans may select
            another.

    Raises:
        CfciError: If the file is unreadable, does not overlap `grid`, or has values whose labels cannot be
            determined.
    """
    label_file = read_label_file(path)
    grid = grid or label_file.values.grid
    if not label_file.values.grid.overlaps(grid):
        raise CfciError(f"{path} does not overlap the image that it should label, in world coordinates")
    data = resample(label_file.values, grid, nearest=True)
    values = Volume(np.rint(np.nan_to_num(data)) if data.dtype.kind == "f" else data, grid)
    if convention and label_file.convention and path.suffix.lower() in (".dcm", ".nrrd"):
        convention = None  # segments are identified by name, so a convention does not apply
    try:
        if convention or (label_file.convention and case is None):
            label_mapping = CONVENTION_MAPPINGS[convention or label_file.convention]  # type: ignore[index]
        else:
            proposed_mapping = (
                CONVENTION_MAPPINGS[label_file.convention] if label_file.convention else proposed_mapping
            )
            label_mapping = _resolve_label_mapping(
                values, proposed_mapping, case, is_prediction=is_prediction
            )
        labels = decode_labels(values.data, label_mapping)
    except CfciError as error:
        remedy = Remedy.SPECIFY_PREDICTION_CONVENTION if is_prediction else Remedy.SPECIFY_CONVENTION
        raise CfciError(f"Cannot use {path}: {error}.", remedy) from error
    return LabelMap(
        labels,
        grid,
        list_regions(with_subregions=label_file.has_subregions and Label.ET in label_mapping.values()),
        label_file.is_edited,
    )


def read_reference(files: CaseFiles, case: Case | None = None) -> LabelMap:
    """Read a case's reference labels.

    Args:
        files: The case's files.
        case: If given, the labels are resampled onto its grid and validated against its scans.

    Raises:
        CfciError: If the case has no label file, or `read_labels` rejects it.
    """
    if files.label_path is None:
        raise CfciError(f"There is no label file for {files.name} in {files.display_location}")
    grid = case.grid if case else None
    return read_labels(
        files.label_path, grid, convention=files.convention, proposed_mapping=files.label_mapping, case=case
    )
