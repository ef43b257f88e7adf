"""Simulated rough corrections of a few axial slices, used to measure the benefit of propagation."""

import numpy as np
import scipy
from numpy.typing import NDArray

from cfci_core.cases.label_maps import LabelMap
from cfci_core.cases.result import Result
from cfci_core.labels import Label, Region, compute_region_mask, contains_subregions

_STRUCTURE_3X3 = np.ones((3, 3), bool)


def simulate_corrections(result: Result, reference: LabelMap, slice_count: int) -> tuple[NDArray, NDArray]:
    """Correct a few axial slices of `result` towards `reference`, as a user roughly would.

    On each slice, only errors that contain a 3×3 square are corrected, dilated by one pixel.

    Args:
        result: The prediction to correct.
        reference: Reference labels on the same grid.
        slice_count: How many slices to correct. They are evenly spaced over the slices with predicted tumour,
            or with reference tumour if the prediction is empty.

    Returns:
        The corrected labels and a boolean mask of the reviewed voxels, both on `result.grid`.
    """
    corrected, reviewed = result.labels.copy(), np.zeros(result.grid.shape, bool)
    tumour_mask = compute_region_mask(result.labels if result.has_tumour else reference.labels, Region.WT)
    tumour_slices = np.flatnonzero(tumour_mask.any((0, 1)))
    indices = ((np.arange(slice_count) + 0.5) / slice_count * len(tumour_slices)).astype(int)
    for z in np.unique(tumour_slices[indices]) if tumour_slices.size else ():
        predicted, target = result.labels[..., z], reference.labels[..., z]
        if not (contains_subregions(result.regions) and contains_subregions(reference.regions)):
            tumour_labels = np.where(compute_region_mask(predicted, Region.WT), predicted, Label.ED)
            target = np.where(compute_region_mask(target, Region.WT), tumour_labels, target)
        # Most references leave a cavity unlabelled, which is no reason to erase it.
        target = np.where((target == 0) & (predicted == Label.CAVITY.value), predicted, target)
        large_errors = scipy.ndimage.binary_opening(predicted != target, _STRUCTURE_3X3)
        corrected[..., z] = np.where(
            scipy.ndimage.binary_dilation(large_errors, _STRUCTURE_3X3), target, predicted
        )
        reviewed[..., z] = True
    return corrected, reviewed
