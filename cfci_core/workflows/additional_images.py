"""Loading and measurement of a case's additional images, such as ADC, perfusion or PET."""

__lazy_modules__ = ["cfci_core.preprocess.additional_images"]

from pathlib import Path

from numpy.typing import NDArray

from cfci_core.cases.case import Case
from cfci_core.cases.options import Transforms
from cfci_core.cases.result import Result
from cfci_core.cases.scan import Scan
from cfci_core.geometry import Volume
from cfci_core.io.images import ImageFile, ImageSource
from cfci_core.labels import Region
from cfci_core.measure.intensities import IntensityStatistics, compute_intensity_statistics
from cfci_core.preprocess.additional_images import register_additional_image


def read_aligned_image(
    case: Case, transforms: Transforms, source: ImageSource, transform: NDArray | None = None
) -> tuple[Volume, NDArray]:
    """Read an additional image and align it with the case's anchor scan.

    Args:
        case: The case as read, before alignment.
        transforms: The transforms of the scans that were aligned to the anchor scan.
        source: The image's file or DICOM series.
        transform: A transform from an earlier call. None runs registration.

    Returns:
        The image, with its voxels unchanged and its grid in the anchor scan's world coordinates, and the 4×4
        transform that was applied.

    Raises:
        CfciError: The image cannot be read or registered.
    """
    image = source.read()
    if transform is None:
        transform = register_additional_image(case, transforms, Scan.from_image(source.name, image))
    return Volume(image.volume.data, image.volume.grid.apply_transform(transform)), transform


def image_statistics(case: Case, result: Result, path: str | Path) -> dict[Region, IntensityStatistics]:
    """Register an additional image to a case, and measure its intensities in the result's regions.

    Args:
        case: The case that `result` was computed from.
        result: The segmentation that defines the regions.
        path: A NIfTI, NRRD or MHA file.

    Returns:
        The intensity statistics by region.

    Raises:
        CfciError: The image cannot be read or registered.

    Example:
        >>> image_statistics(case, result, "adc.nii.gz")["ET"].median
    """
    return compute_intensity_statistics(
        result, read_aligned_image(case, result.origin.transforms, ImageFile(Path(path)))[0]
    )
