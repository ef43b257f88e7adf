"""Measurement of contrast enhancement in the deep veins and choroid plexus, against the case's own T1.

These structures have no blood-brain barrier or contain blood, so they enhance whether or not a tumour does.
"""

import numpy as np
from scipy import ndimage

from cfci_core.geometry import crop_or_pad
from cfci_core.modality import Modality
from cfci_core.preprocess.check_metrics import CoarseCase

# All lengths are in the 2 mm voxels of a `CoarseCase`, along its right, anterior and superior axes.
_REGION_OFFSET, _REGION_RADII = (0, -11, -3), (20, 22, 15)
"""An ellipsoid, relative to the brain's centroid, around the deep veins, straight sinus and choroid plexus.

It excludes the large arteries and the fat around the brain, which can be bright without contrast agent.
"""
_BIAS_KERNEL_SIZE, _MAX_BIAS = 9, 1.5
_EDGE_MARGIN = 2
_TAIL_VOXEL_COUNT = 30  # 0.24 mL
_MIN_REGION_VOXEL_COUNT = 5000


def measure_enhancement(case: CoarseCase) -> float | None:
    """Measure how much brighter the deep veins and choroid plexus are on T1ce than on T1.

    Noise, misregistration and unequal resolution widen both tails of the difference image, whereas contrast
    agent extends only the positive one. The measure is therefore the sum of the two tails' signed means.

    Args:
        case: Aligned scans that include T1 and T1ce.

    Returns:
        The enhancement in the units of `standardise_intensities`: about 4 in a valid case, about 0 if both
        scans or neither have contrast agent, and negative if they are swapped. None if the scans have too
        little of the region in common.
    """
    shape = 2 * np.array(_REGION_RADII) + _BIAS_KERNEL_SIZE
    start = np.rint(case.centroid_index + _REGION_OFFSET - shape // 2)
    difference = crop_or_pad(case.scans[Modality.T1CE] - case.scans[Modality.T1], start, shape)
    shared = crop_or_pad(case.masks[Modality.T1CE] & case.masks[Modality.T1], start, shape)
    in_ellipsoid = np.linalg.norm((np.indices(tuple(shape)).T - shape // 2) / _REGION_RADII, axis=-1).T < 1
    region = in_ellipsoid & ndimage.minimum_filter(shared, 2 * _EDGE_MARGIN + 1)
    if np.count_nonzero(region) < _MIN_REGION_VOXEL_COUNT:
        return None
    bias_sum, shared_fraction = (
        ndimage.uniform_filter(values, _BIAS_KERNEL_SIZE)[region]
        for values in (difference.clip(-_MAX_BIAS, _MAX_BIAS) * shared, shared.astype(np.float32))
    )
    residuals = np.sort(difference[region] - bias_sum / shared_fraction)
    return float(residuals[-_TAIL_VOXEL_COUNT:].mean() + residuals[:_TAIL_VOXEL_COUNT].mean())
