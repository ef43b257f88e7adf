"""The brain mask of a whole case, either predicted or user-supplied."""

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.case import Case
from cfci_core.errors import CfciError
from cfci_core.geometry import Volume, compute_bounding_box, merge_boxes, resample
from cfci_core.modality import Modality
from cfci_core.preprocess.brain_mask import build_brain_mask
from cfci_core.preprocess.scan_analysis import ScanAnalysis


def predict_brain_mask(analysis: ScanAnalysis, aligned: Case, transforms: dict[Modality, NDArray]) -> Volume:
    """Predict one brain mask from all scans except T2.

    The network's training data contains no real T2 scan with a skull.
    """
    modalities = [modality for modality in aligned.scans if modality is not Modality.T2]
    for modality in modalities:
        analysis.require_brain_mask(modality)
    return build_brain_mask(
        [analysis.get_estimate(m).apply_transform(transforms.get(m, np.eye(4))) for m in modalities],
        aligned.grid,
    )


def resample_mask_to_1_mm(mask: Volume, case: Case) -> Volume:
    """Validate a user-supplied brain mask against `case`, and resample it to 1 mm."""
    if not mask.data.any() or not mask.grid.overlaps(case.grid):
        raise CfciError(f"The brain mask is empty or does not overlap {case.anchor.name}")
    cropped = mask.crop(merge_boxes([compute_bounding_box(mask.data, 1)]))
    grid = mask.grid.with_spacing(1).fit_to_points(cropped.grid.compute_corners())
    return Volume(resample(Volume(cropped.data.astype(np.float32), cropped.grid), grid) > 0.5, grid)
