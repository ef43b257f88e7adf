"""Image-based checks for inputs that would give a plausible but wrong segmentation."""

from collections.abc import Iterator

import numpy as np

from cfci_core.cases.case import Case
from cfci_core.cases.midline import Midline
from cfci_core.preprocess.check_metrics import (
    CoarseCase,
    measure_bias_field,
    measure_brain_size,
    measure_saturation,
    read_check_thresholds,
)
from cfci_core.preprocess.finding import Finding
from cfci_core.preprocess.same_head import check_same_head
from cfci_core.preprocess.scan_types import check_scan_types


def _check_image_quality(coarse: CoarseCase, case: Case) -> Iterator[Finding]:
    """Yield non-blocking findings for clipping, a strong bias field and an abnormal brain size."""
    for modality, scan in case.scans.items():
        if (saturated_fraction := measure_saturation(scan)) > read_check_thresholds().saturation:
            yield Finding(
                f"{modality} is clipped: {saturated_fraction:.0%} of the brain has its highest value."
            )
        if measure_bias_field(coarse, modality) > read_check_thresholds().shading:
            yield Finding(
                f"{modality} is much brighter on one side than another, as from a strong bias field."
            )
    low, high = np.array(read_check_thresholds().brain_size).T
    size = measure_brain_size(coarse)
    if abnormal_dimensions := [
        dimension
        for dimension, is_abnormal in zip(("wide", "long", "tall"), (size < low) | (size > high), strict=True)
        if is_abnormal
    ]:
        yield Finding(
            f"The brain is not as {' or as '.join(abnormal_dimensions)} as an adult's: "
            f"part of it may be missing, or the voxel size may be wrong."
        )


def check_inputs(coarse: CoarseCase, case: Case, midline: Midline) -> list[Finding]:
    """Run the scan-type, same-head and image-quality checks.

    A scan that fails the scan-type check is not also reported as a different head.

    Args:
        coarse: The scans of `case` at 2 mm.
        case: The aligned, skull-stripped case.
        midline: The head's symmetry plane.

    Returns:
        One finding per failed check.
    """
    failures = list(check_scan_types(coarse, case))
    invalid_modalities = {modality for finding in failures for modality in finding.invalid_modalities}
    failures += [
        finding
        for finding in check_same_head(coarse, case, midline)
        if not invalid_modalities & set(finding.invalid_modalities)
    ]
    return failures + list(_check_image_quality(coarse, case))
