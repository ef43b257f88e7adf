"""Measure how much the overall diameter product changes when a label map is rotated by 3° about each axis.

python -m tests.benchmark.diameters LABEL_FILES...

The files have BraTS values at 1 mm, with ET as 3 or 4.
"""

import sys

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cfci_core.cases.annotations import DiameterKind
from cfci_core.geometry import compute_bounding_box
from cfci_core.labels import Label
from cfci_core.measure.diameters import measure_diameters
from tests.core.test_measures import build_result

MIN_ET_VOXEL_COUNT = 10
MAX_CHANGE = 0.15


def rotate_labels(labels, axis):
    """Return `labels` rotated by 3° about `axis` ("x", "y" or "z"), by nearest-neighbour interpolation."""
    matrix, centre = Rotation.from_euler(axis, 3, degrees=True).as_matrix(), (np.array(labels.shape) - 1) / 2
    return ndimage.affine_transform(labels, matrix, centre - matrix @ centre, order=0)


def measure_overall_product(labels):
    result = build_result(labels)
    return measure_diameters(labels == Label.ET, result.grid, result, DiameterKind.OVERALL).product_mm2


def main(paths):
    changes = []
    for path in paths:
        labels = np.minimum(nib.as_closest_canonical(nib.load(path)).dataobj, Label.ET).astype(np.uint8)
        if np.count_nonzero(labels == Label.ET) < MIN_ET_VOXEL_COUNT:
            continue
        labels = np.pad(labels[compute_bounding_box(labels == Label.ET)], 5)
        product_mm2 = measure_overall_product(labels)
        changes.append(
            [measure_overall_product(rotate_labels(labels, axis)) / product_mm2 - 1 for axis in "xyz"]
        )
        print(path, f"{product_mm2:.0f} mm²", *(f"{change:+.1%}" for change in changes[-1]))
    magnitudes = np.abs(changes)
    for name, values in zip(("x", "y", "z", "worst axis"), (*magnitudes.T, magnitudes.max(1)), strict=True):
        stable_count = np.count_nonzero(values < MAX_CHANGE)
        print(
            f"{name}: {stable_count} of {len(values)} under {MAX_CHANGE:.0%}, median {np.median(values):.1%}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
