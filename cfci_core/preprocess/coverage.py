"""Checks that every scan's field of view covers the tumour."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core.cases.case import Case
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.modality import CHANNELS, Modality
from cfci_core.preprocess.finding import Finding
from cfci_core.preprocess.normalise import NormalisedCase

_SAMPLING_STEP_MM = 4  # smaller differences between the scans' outlines are ignored
_MIN_UNCOVERED_FRACTION = 0.02  # of the brain volume
_FACE_DEPTH_MM = 2
_MAX_NATURAL_FACE_MM2 = 4000  # a larger cross-section at the brain's end indicates truncation


def _find_uncovered_brain(normalised: NormalisedCase, modality: Modality) -> Volume:
    """Return a 4 mm mask of the brain that another scan covers and the `modality` scan does not."""
    strided = (slice(None, None, _SAMPLING_STEP_MM),) * 3
    uncovered = (
        normalised.brain[strided] & (normalised.image[CHANNELS.index(modality)][strided] == 0).cpu().numpy()
    )
    grid = Grid(uncovered.shape, normalised.grid.affine @ np.diag([_SAMPLING_STEP_MM] * 3 + [1]))
    return Volume(ndimage.binary_opening(uncovered, np.ones((2, 2, 2))), grid)


def _is_truncated_in_all_scans(brain: NDArray, tumour: NDArray) -> bool:
    """Return whether the brain has a truncated face, and the tumour touches it or is nearly absent.

    Args:
        brain: A boolean mask with 1 mm voxels.
        tumour: A boolean mask on the same grid.
    """
    for axis in range(3):
        other_axes = tuple(other for other in range(3) if other != axis)
        brain_areas, tumour_areas = (np.count_nonzero(mask, other_axes) for mask in (brain, tumour))
        for plane in np.flatnonzero(brain_areas)[[_FACE_DEPTH_MM, -1 - _FACE_DEPTH_MM]]:
            if brain_areas[plane] > _MAX_NATURAL_FACE_MM2 and (
                tumour_areas[plane] > 100 or tumour_areas.sum() < 1000
            ):
                return True
            if tumour_areas[plane] > max(400, 0.6 * tumour_areas.max()):
                return True
    return False


def check_coverage(normalised: NormalisedCase, case: Case, tumour: Volume) -> tuple[list[Finding], list[str]]:
    """Check whether the tumour reaches the end of any scan's field of view.

    Args:
        normalised: The network input for `case`.
        case: The aligned, skull-stripped case.
        tumour: The predicted boolean whole-tumour mask, on any grid.

    Returns:
        Findings for scans that may truncate the tumour, and notes on scans that are truncated elsewhere.
    """
    findings, notes = [], []
    tumour_mask = resample(tumour, normalised.grid)
    for modality, scan in case.scans.items():
        uncovered = _find_uncovered_brain(normalised, modality)
        uncovered_fraction = uncovered.data.sum() * _SAMPLING_STEP_MM**3 / np.count_nonzero(normalised.brain)
        if uncovered_fraction < _MIN_UNCOVERED_FRACTION:
            continue
        tumour_at_edge = ndimage.binary_dilation(uncovered.data) & resample(
            Volume(tumour_mask, normalised.grid), uncovered.grid
        )
        may_hide_tumour = uncovered_fraction > 0.15 and np.count_nonzero(tumour_mask) < 1000
        if may_hide_tumour or tumour_at_edge.sum() * _SAMPLING_STEP_MM**3 > max(
            500, 0.02 * np.count_nonzero(tumour_mask)
        ):
            text = f"{modality} ({scan.name}) " + (
                "ends before the tumour does, so the volumes would be too small."
                if tumour_mask.any()
                else f"lacks {uncovered_fraction:.0%} of the brain, where a tumour would be missed."
            )
            findings.append(Finding(text, (modality,)))
        else:
            position_text = ", away from the tumour" if tumour_mask.any() else ""
            notes.append(f"{modality} lacks {uncovered_fraction:.0%} of the brain{position_text}.")
    if _is_truncated_in_all_scans(normalised.brain, tumour_mask):
        text = (
            "The scans, or the brain mask that they were cut by, end part of the way through the brain, "
            "and may end before the tumour does."
        )
        findings.append(Finding(text, tuple(case.scans)))
    return findings, notes
