"""Per-case landmarks and intensity levels that the lesion and surgery simulations need."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core import labels
from cfci_core.labels import Label, Region
from cfci_core.modality import CHANNELS, Modality

_STRIDE_MM = 2
_POINT_COUNT = 1500
_CSF_CONTRAST = {Modality.T1: -1, Modality.T1CE: -1, Modality.T2: 1, Modality.FLAIR: -1}
"""The sign of CSF's z-score in each modality."""


@dataclass(frozen=True, eq=False)
class Anatomy:
    """Measurements of one case. Points are (n, 3) voxel indices at 1 mm, and n may be 0.

    Attributes:
        csf_levels: The median z-score of deep CSF in each of `CHANNELS`; 0 for a missing scan.
        parenchyma_points: In solid brain, clear of the tumour, the ventricles and the brain's surface.
        surface_points: On the brain's surface.
        hyperintense_points: The brightest FLAIR outside the tumour, where false positives arise.
        volumes_ml: The reference volume of each region.
        has_cavity: Whether the reference labels a resection cavity.
    """

    csf_levels: NDArray[np.float32]
    parenchyma_points: NDArray[np.int64]
    surface_points: NDArray[np.int64]
    hyperintense_points: NDArray[np.int64]
    volumes_ml: dict[Region, float]
    has_cavity: bool


def measure_anatomy(image: NDArray, label_map: NDArray[np.uint8], brain: NDArray[np.bool_]) -> Anatomy:
    """Measure a case on a 2 mm subsample of its arrays. The result is deterministic.

    Args:
        image: (CHANNELS, x, y, z) z-scores at 1 mm.
        label_map: (x, y, z) `Label` values.
        brain: The (x, y, z) brain mask.
    """
    subsample = np.s_[..., ::_STRIDE_MM, ::_STRIDE_MM, ::_STRIDE_MM]
    image, label_map, brain = (
        image[subsample].astype(np.float32),
        np.array(label_map[subsample]),
        brain[subsample],
    )
    generator = np.random.default_rng(0)

    def compute_distance_mm(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Return each voxel's chessboard distance to the nearest voxel of `mask`."""
        return _STRIDE_MM * ndimage.distance_transform_cdt(~mask) if mask.any() else np.full(mask.shape, 255)

    def sample_points(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
        return _STRIDE_MM * generator.permutation(np.argwhere(mask))[:_POINT_COUNT]

    depth_mm, tumour_distance_mm = compute_distance_mm(~brain), compute_distance_mm(label_map > 0)
    healthy = brain & (tumour_distance_mm > 4)
    deep = healthy & (depth_mm > 8)
    deep = deep if deep.any() else brain
    csf_score = np.tensordot([_CSF_CONTRAST[modality] for modality in CHANNELS], image, 1)
    csf_threshold = np.quantile(csf_score[deep], 0.985)
    ventricles = ndimage.binary_opening(deep & (csf_score > 0.7 * csf_threshold))
    flair = ndimage.uniform_filter(image[CHANNELS.index(Modality.FLAIR)], 3)
    return Anatomy(
        csf_levels=np.median(image[:, deep & (csf_score >= csf_threshold)], axis=1),
        parenchyma_points=sample_points(
            (depth_mm > 6) & (tumour_distance_mm > 10) & (compute_distance_mm(ventricles) > 4)
        ),
        surface_points=sample_points(depth_mm == _STRIDE_MM),
        hyperintense_points=sample_points(healthy & (flair >= np.quantile(flair[deep], 0.98))),
        volumes_ml={
            region: np.count_nonzero(labels.compute_region_mask(label_map, region)) * _STRIDE_MM**3 / 1000
            for region in Region
        },
        has_cavity=bool((label_map == Label.CAVITY).any()),
    )
