"""The connected components of a predicted tumour, with the features that tell real ones from false."""

import math
from dataclasses import dataclass

import cc3d
import numpy as np
import scipy
from numpy.typing import NDArray

from cfci_core.cases.lesion_classifier import LesionFeature
from cfci_core.geometry import Box, Grid
from cfci_core.labels import Label, Region, compute_region_mask

_PROXIMITY_SCALE_MM = 8
_MIN_ANCHOR_CORE_ML = 1
_MAX_POINT_COUNT = 4000


@dataclass(frozen=True, eq=False)
class PredictedLesion:
    """One 26-connected component of WT.

    Attributes:
        box: Its bounding box in the label array.
        labels: Its `Label` values within `box`, with 0 elsewhere.
        volume_ml: Its volume.
        mean_probability: The mean uncalibrated WT probability of its voxels.
        features: The input of a `LesionClassifier`.
    """

    box: Box
    labels: NDArray[np.uint8]
    volume_ml: float
    mean_probability: float
    features: dict[LesionFeature, float]


def _sample_points(mask: NDArray[np.bool_], box: Box, grid: Grid) -> NDArray:
    """Return (n, 3) positions in mm of evenly subsampled voxels of `mask`, which covers `box`."""
    indices = np.argwhere(mask) + [axis_slice.start for axis_slice in box]
    return indices[:: len(indices) // _MAX_POINT_COUNT + 1] * grid.spacing


def list_predicted_lesions(
    label_map: NDArray[np.uint8], probability: NDArray, grid: Grid
) -> list[PredictedLesion]:
    """Return the components of the whole tumour in `label_map`, largest first.

    Args:
        label_map: `Label` values.
        probability: The uncalibrated WT probability, in the shape of `label_map`.
        grid: Gives the voxel size.
    """
    components = cc3d.connected_components(compute_region_mask(label_map, Region.WT), connectivity=26)
    boxes = scipy.ndimage.find_objects(components)
    masks = [components[box] == component_id for component_id, box in enumerate(boxes, 1)]
    anchor_points = _sample_points(label_map == Label.CAVITY.value, (slice(0, None),) * 3, grid)
    lesions = []
    for box, mask in sorted(zip(boxes, masks, strict=True), key=lambda pair: -np.count_nonzero(pair[1])):
        labels, points = label_map[box] * mask, _sample_points(mask, box, grid)
        volume_ml, core_ml, enhancing_ml = (
            np.count_nonzero(compute_region_mask(labels, region)) * grid.voxel_ml
            for region in (Region.WT, Region.TC, Region.ET)
        )
        mean_probability = float(probability[box][mask].mean(dtype=float))
        distance_mm = (
            scipy.spatial.distance.cdist(points[:: len(points) // 200 + 1], anchor_points).min()
            if len(anchor_points)
            else math.inf
        )
        features = {
            LesionFeature.MEAN_PROBABILITY: float(
                scipy.special.logit(np.clip(mean_probability, 1e-3, 0.999))
            ),
            LesionFeature.VOLUME: math.log(volume_ml),
            LesionFeature.ENHANCING_VOLUME: math.log1p(100 * enhancing_ml),
            LesionFeature.PROXIMITY: math.exp(-distance_mm / _PROXIMITY_SCALE_MM),
        }
        lesions.append(PredictedLesion(box, labels, volume_ml, mean_probability, features))
        if core_ml >= _MIN_ANCHOR_CORE_ML:
            anchor_points = np.concatenate([anchor_points, points])
    return lesions
