"""Conversion of logits to probabilities and cleaned labels on the case's grid."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import cc3d
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cfci_core import labels
from cfci_core.cases.calibration import Calibration
from cfci_core.cases.candidates import Candidate
from cfci_core.cases.lesion_classifier import LesionClassifier
from cfci_core.cases.protocol import Protocol
from cfci_core.cases.result import Probabilities
from cfci_core.geometry import Box, Grid, compute_bounding_box, merge_boxes
from cfci_core.inference.cavity import find_cavities
from cfci_core.inference.lesion_filter import extract_candidates, remove_low_probability_lesions
from cfci_core.labels import NESTED_REGIONS, Channel, Label, Region
from cfci_core.measure.confidence import undo_temperature_scaling
from cfci_core.modality import CHANNELS, Modality
from cfci_core.preprocess.normalise import NormalisedCase
from cfci_core.tensors import resample

_MIN_LOGIT = -5.3  # the logit of 0.5%; probabilities are stored only in the bounding box of higher values
_MIN_CAVITY_LOGIT = -2.5
_MIN_CYST_PROBABILITY = 0.55  # labelled, and shown as uncertain
_FAINT_ENHANCEMENT = 1.2  # in z-scores; most real ET enhances more
# ET below the first volume may be a vessel; ET above the second is never relabelled as non-enhancing.
_MIN_RELIABLE_ET_ML, _MAX_RELABELLED_ET_ML = 1, 5
_NEIGHBOUR_OFFSETS = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])


def _find_covered_box(grid: Grid, subgrid: Grid) -> Box:
    """Return the box of the voxels of `grid` that `subgrid` overlaps; it contains at least one voxel."""
    enclosing_grid = grid.fit_to_points(subgrid.compute_corners())
    start = np.rint(grid.to_index(enclosing_grid.to_world((0, 0, 0)))).astype(int)
    low = start.clip(0, np.subtract(grid.shape, 1))
    high = (start + enclosing_grid.shape).clip(low + 1, grid.shape)
    return tuple(map(slice, low.tolist(), high.tolist()))


def _remove_small_components(mask: NDArray, min_voxel_count: float) -> NDArray:
    """Return `mask` without its 6-connected components of fewer than `min_voxel_count` voxels."""
    components = cc3d.connected_components(mask, connectivity=6)
    sizes = np.bincount(components[mask], minlength=1)
    cleaned = mask.copy()
    cleaned[mask] = sizes[components[mask]] >= min_voxel_count
    return cleaned


def _relabel_small_components(
    label_map: NDArray, label: Label, min_voxel_count: float, connectivity: Literal[6, 26]
) -> None:
    """Give each small component of `label` the majority tumour label of its neighbours, in place.

    WT does not change.
    """
    components = cc3d.connected_components(label_map == label.value, connectivity=connectivity)
    is_small = np.bincount(components.ravel()) < min_voxel_count
    is_small[0] = False
    coordinates = np.argwhere(is_small[components])
    neighbours = (coordinates[:, None] + _NEIGHBOUR_OFFSETS).clip(0, np.subtract(label_map.shape, 1))
    votes = np.zeros((len(is_small), len(Label)), int)
    np.add.at(votes, (components[*coordinates.T][:, None], label_map[*np.moveaxis(neighbours, -1, 0)]), 1)
    votes[:, [Label.BACKGROUND, Label.CAVITY, label]] = 0
    label_map[*coordinates.T] = np.where(votes.any(1), votes.argmax(1), Label.ED)[components[*coordinates.T]]


def _find_finding_box(logits: Mapping[Channel, Tensor], brain: Tensor | None) -> Box:
    """Return the bounding box of the non-negligible probabilities.

    Args:
        logits: The model's output.
        brain: Restricts the box to WT and the cavity inside this mask. None uses every channel everywhere.
    """
    if brain is None:
        is_possible = reduce(torch.maximum, logits.values()) > _MIN_LOGIT
    else:
        is_possible = logits[Channel.WT] > _MIN_LOGIT
        if Channel.CAVITY in logits:
            is_possible |= logits[Channel.CAVITY] > _MIN_CAVITY_LOGIT
        is_possible &= brain
    return merge_boxes([compute_bounding_box(is_possible.cpu().numpy(), 1)])


def _measure_enhancement(logits: Mapping[Channel, Tensor], image: Tensor) -> float:
    """Return the median of T1ce minus T1 in the predicted ET, less that in the rest of the tumour.

    This z-score is evidence from the image, independent of the network's confidence. It is infinite if either
    region or the T1 scan is absent.
    """
    masks = labels.nest_regions(
        {region: (logits[Channel(region)] > 0).cpu().numpy() for region in NESTED_REGIONS}
    )
    enhancing, whole = masks[Region.ET], masks[Region.WT]
    t1, t1ce = (image[CHANNELS.index(modality)].cpu().numpy() for modality in (Modality.T1, Modality.T1CE))
    if not (enhancing.any() and (whole & ~enhancing).any() and t1[enhancing].any()):
        return math.inf
    differences: list[NDArray] = [t1ce[mask] - t1[mask] for mask in (enhancing, whole & ~enhancing)]
    et_median, non_et_median = np.median(differences[0]), np.median(differences[1])
    return float(et_median - non_et_median)


@dataclass(frozen=True, eq=False)
class PostprocessedLabels:
    """The output of `postprocess`.

    Attributes:
        labels: `Label` values on the case's grid.
        probabilities: The calibrated, nested probabilities around the tumour.
        warnings: Messages about ET that was relabelled.
        enhancement_in_doubt: Whether the predicted ET is very small or faint.
        candidates: The doubtful lesions that were left out of `labels`.
    """

    labels: NDArray[np.uint8]
    probabilities: Probabilities
    warnings: tuple[str, ...] = ()
    enhancement_in_doubt: bool = False
    candidates: tuple[Candidate, ...] = ()


def postprocess(
    logits: Mapping[Channel, Tensor],
    normalised: NormalisedCase,
    grid: Grid,
    protocol: Protocol,
    calibration: Calibration | None,
    regions: Collection[Region] = tuple(Region),
    *,
    lesion_classifier: LesionClassifier | None = None,
    is_post_treatment: bool = False,
) -> PostprocessedLabels:
    """Convert `logits` to labels and probabilities on `grid`.

    Only the tumour's bounding box is copied from the device for the clean-up.

    Args:
        logits: An (x, y, z) tensor on `normalised.grid` for each channel.
        normalised: The network's input.
        grid: The case's grid.
        protocol: Provides the clean-up thresholds.
        calibration: Provides the temperatures. None applies no temperature scaling.
        regions: The regions that the available scans can show. The others get a probability of 0.
        lesion_classifier: Decides which lesions stay. None leaves that to `protocol.min_certainty`.
        is_post_treatment: Whether surgery is expected, which favours a cavity over necrosis.
    """
    is_authors_protocol = protocol.cover == "volume"
    temperatures = {
        region: calibration.get_temperature(region) if calibration else 1 for region in NESTED_REGIONS
    }
    brain = torch.from_numpy(normalised.brain).to(logits[Channel.WT].device)
    tumour_box = _find_finding_box(logits, None if is_authors_protocol else brain)
    logits = {channel: values[tumour_box] for channel, values in logits.items()}
    source_grid = normalised.grid.crop(tumour_box)
    box = _find_covered_box(grid, source_grid)

    def compute_probability(channel: Channel, temperature: float) -> NDArray[np.float32]:
        probability = torch.sigmoid(logits[channel] / temperature)
        probability = probability if is_authors_protocol else probability * brain[tumour_box]
        return resample(probability, source_grid, grid.crop(box)).cpu().numpy()

    unnested = {
        region: compute_probability(Channel(region), temperatures[region])
        if region in regions
        else np.zeros(grid.crop(box).shape, np.float32)
        for region in NESTED_REGIONS
    }
    nested = labels.nest_regions(unnested)
    cavities = None
    if Channel.CAVITY in logits:
        cavity_probability = compute_probability(Channel.CAVITY, 1)
        uncalibrated = {
            region: undo_temperature_scaling(nested[region], temperatures[region])
            for region in NESTED_REGIONS
        }
        cavities, cysts = find_cavities(
            cavity_probability, uncalibrated, grid, is_post_treatment=is_post_treatment
        )
        for region in {Region.TC, Region.WT}.intersection(regions):  # a cyst's fluid is tumour
            nested[region][cysts] = np.maximum(
                nested[region][cysts], cavity_probability[cysts].clip(_MIN_CYST_PROBABILITY)
            )
        for probability in nested.values():
            probability[cavities] = 0
    voxel_mm3 = 1000 * grid.voxel_ml
    min_voxel_count = protocol.min_piece / voxel_mm3 - 1e-3
    masks = {
        region: _remove_small_components(probability > 0.5, min_voxel_count)
        for region, probability in (unnested if is_authors_protocol else nested).items()
    }
    label_map = labels.build_labels_from_masks(
        masks if is_authors_protocol else labels.nest_regions(masks), cavities
    )
    candidates: tuple[Candidate, ...] = ()
    if not is_authors_protocol and (lesion_classifier or protocol.min_certainty):
        # Without the temperature, so that fitting one changes no label.
        wt_probability = undo_temperature_scaling(nested[Region.WT], temperatures[Region.WT])
        if lesion_classifier:
            candidates = extract_candidates(label_map, wt_probability, box, grid, lesion_classifier)
        else:
            remove_low_probability_lesions(label_map, wt_probability, grid, protocol.min_certainty)
    if not is_authors_protocol and masks[Region.TC].any():
        tumour = label_map[merge_boxes([compute_bounding_box(label_map, 1)])]
        _relabel_small_components(tumour, Label.NCR, min_voxel_count, 6)
        # Edema is often a thin layer whose voxels touch only at their corners.
        _relabel_small_components(tumour, Label.ED, min_voxel_count, 26)

    enhancing_ml, warnings = np.count_nonzero(label_map == Label.ET.value) * grid.voxel_ml, []
    is_measurable = protocol.normalisation == "brain" and 0 < enhancing_ml < 2 * _MAX_RELABELLED_ET_ML
    enhancement = (
        _measure_enhancement(logits, normalised.image[:, *tumour_box]) if is_measurable else math.inf
    )
    if (
        protocol.min_enhancement
        and enhancement < protocol.min_enhancement
        and enhancing_ml < _MAX_RELABELLED_ET_ML
    ):
        warnings.append(
            f"{enhancing_ml:.1f} mL of ET became NCR, because T1ce is hardly brighter than T1 there."
        )
    elif 0 < 1000 * enhancing_ml < protocol.min_et:
        warnings.append(
            f"{1000 * enhancing_ml:.0f} mm³ of ET became NCR, by the rule for under {protocol.min_et} mm³."
        )
    if warnings:
        label_map[label_map == Label.ET] = Label.NCR
    full_label_map = np.zeros(grid.shape, np.uint8)
    full_label_map[box] = label_map
    is_enhancement_uncertain = 0 < enhancing_ml < _MIN_RELIABLE_ET_ML or enhancement < _FAINT_ENHANCEMENT
    return PostprocessedLabels(
        full_label_map,
        Probabilities(box, nested),
        tuple(warnings),
        bool(is_enhancement_uncertain),
        candidates,
    )
