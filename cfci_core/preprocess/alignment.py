"""Rigid registration of a patient's scans to one another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core.geometry import Volume, resample
from cfci_core.preprocess.coarse import estimate_tissue_intensity, resample_isotropic
from cfci_core.preprocess.registration import Registration, RegistrationResult, list_tilt_angles
from cfci_core.transforms import build_rigid_transform, compute_max_displacement_mm

_FINE_SPACING_MM, _COARSE_SPACING_MM = 2, 4
_MAX_DISAGREEMENT_MM = 2
_MIN_BRAIN_OVERLAP = 0.88  # a registration result with less brain mask overlap is rejected
_BIAS_FIELD_SIGMA_MM = 16
_RETRY_SHIFT_MM, _RETRY_TILT_DEGREES = 15, 25
_RETRY_CANDIDATE_COUNT = 2  # of each set of starts


@dataclass(frozen=True, eq=False)
class RegistrationImage:
    """A scan resampled to the two resolutions that registration uses."""

    name: str
    fine: Volume
    """Intensities on a padded 2 mm grid, clipped at their 99.5th percentile."""
    coarse: Volume
    """The same image on a 4 mm grid."""
    brain: Volume
    """A boolean brain mask, on any grid."""

    @classmethod
    def from_head(cls, name: str, head: Volume, brain: Volume) -> "RegistrationImage":
        """Build both resolutions of a scan.

        Args:
            name: The scan's display name.
            head: Intensities with the background at 0.
            brain: A boolean brain mask, on any grid.
        """
        resampled = resample_isotropic(head, _FINE_SPACING_MM)
        grid = resampled.grid.pad(4)
        values = resample(resampled, grid)
        fine = Volume(values.clip(max=np.quantile(values, 0.995)), grid)
        return cls(name, fine, resample_isotropic(fine, _COARSE_SPACING_MM), brain)

    @property
    def centre(self) -> NDArray:
        """The brain mask's centroid in RAS millimetres, shape (3,)."""
        return self.brain.grid.to_world(np.argwhere(self.brain.data).mean(0))


def compute_brain_overlap(anchor: RegistrationImage, scan: RegistrationImage, transform: NDArray) -> float:
    """Return the fraction of the smaller brain mask that lies inside the other.

    Args:
        anchor: The fixed image.
        scan: The moving image.
        transform: A 4×4 matrix from the world coordinates of `scan` to those of `anchor`.
    """
    resampled_mask = resample(
        Volume(scan.brain.data, scan.brain.grid.apply_transform(transform)), anchor.brain.grid
    )
    min_brain_ml = min(
        np.count_nonzero(mask.data) * mask.grid.voxel_ml for mask in (anchor.brain, scan.brain)
    )
    return np.count_nonzero(resampled_mask & anchor.brain.data) * anchor.brain.grid.voxel_ml / min_brain_ml


def register_to_anchor(anchor: RegistrationImage, scan: RegistrationImage, *, stripped: bool) -> NDArray:
    """Register `scan` rigidly to `anchor` by mutual information.

    Args:
        anchor: The fixed image.
        scan: The moving image.
        stripped: Both images are skull-stripped. They may then share one mask, whose edge would bias the
            result towards the identity, so the final refinement excludes the edge.

    Returns:
        A 4×4 matrix from the world coordinates of `scan` to those of `anchor`. If no candidate is acceptable,
        the translation between the brain centroids.
    """
    brain_region = resample(anchor.brain, anchor.coarse.grid)
    coarse_registration = Registration(
        anchor.coarse, scan.coarse, ndimage.binary_dilation(brain_region, iterations=3)
    )
    centres = anchor.centre, scan.centre

    def select_best(candidates: list[RegistrationResult]) -> RegistrationResult | None:
        """Return the lowest-cost candidate under which the brain masks overlap, or None.

        Cost alone is insufficient: mutual information can peak far from the true alignment.
        """
        ranked = sorted(
            (candidate for candidate in candidates if np.isfinite(candidate.cost)),
            key=lambda candidate: candidate.cost,
        )
        if anchor.brain is scan.brain:  # one user-supplied mask for both scans cannot validate a result
            return next(iter(ranked), None)
        return next(
            (
                candidate
                for candidate in ranked
                if compute_brain_overlap(anchor, scan, np.linalg.inv(candidate.matrix)) > _MIN_BRAIN_OVERLAP
            ),
            None,
        )

    # The header geometry is nearly always close, so the slow multi-start search is only a fallback.
    candidates = [
        coarse_registration.refine(start, sample_count=3000)
        for start in (np.eye(4), build_rigid_transform(*centres))
    ]
    candidates_agree = (
        compute_max_displacement_mm(candidates[0].matrix, candidates[1].matrix, centres[0])
        < _MAX_DISAGREEMENT_MM
    )
    best = select_best(candidates) if candidates_agree else None
    best = best or select_best(
        candidates
        + coarse_registration.search([build_rigid_transform(*centres, tilt) for tilt in list_tilt_angles(12)])
    )
    if best is None:  # possibly a different head, which the input checks will report
        return np.linalg.inv(build_rigid_transform(*centres))
    region = ndimage.binary_erosion(brain_region, iterations=2) if stripped else coarse_registration.region
    fine_registration = Registration(
        anchor.fine, scan.fine, resample(Volume(region, anchor.coarse.grid), anchor.fine.grid)
    )
    return np.linalg.inv(fine_registration.refine(best.matrix, sample_count=20000).matrix)


def _remove_bias_field(image: Volume) -> Volume:
    """Divide `image`, whose background is 0, by the local mean of its tissue."""
    is_tissue = image.data > 0.2 * estimate_tissue_intensity(image.data)
    tissue_sum, tissue_fraction = (
        ndimage.gaussian_filter(values, _BIAS_FIELD_SIGMA_MM / image.grid.spacing, truncate=2)
        for values in (image.data * is_tissue, is_tissue.astype(np.float32))
    )
    values = np.divide(
        image.data * tissue_fraction, tissue_sum, out=np.zeros_like(image.data), where=tissue_sum > 0
    )
    return Volume(values.clip(max=2.5), image.grid)


def _register_from_brain_shape(anchor: RegistrationImage, scan: RegistrationImage) -> NDArray:
    """Register the two brain masks, and refine that by mutual information at the fine resolution.

    The masks' shapes fix the rotation even where the scans have too little contrast in common at 4 mm.
    """
    anchor_mask, scan_mask = (resample(image.brain, image.coarse.grid) for image in (anchor, scan))
    region = ndimage.binary_dilation(anchor_mask, iterations=3)
    shape_registration = Registration(
        Volume(ndimage.gaussian_filter(anchor_mask.astype(np.float32), 1), anchor.coarse.grid),
        Volume(ndimage.gaussian_filter(scan_mask.astype(np.float32), 1), scan.coarse.grid),
        region,
        same_contrast=True,
    )
    start = shape_registration.refine(build_rigid_transform(anchor.centre, scan.centre)).matrix
    fine_region = resample(Volume(region, anchor.coarse.grid), anchor.fine.grid)
    return np.linalg.inv(
        Registration(anchor.fine, scan.fine, fine_region).refine(start, sample_count=20000).matrix
    )


def generate_alternative_transforms(anchor: RegistrationImage, scan: RegistrationImage) -> Iterator[NDArray]:
    """Search in other ways than `register_to_anchor`, for a scan that it did not align.

    The first attempt relies on the brain masks' shapes. The others do not: they use more starting points, and
    a metric that sees neither scalp nor bias field. The search is lazy, so the caller can stop at the first
    transform that it verifies.

    Args:
        anchor: The fixed image.
        scan: The moving image.

    Yields:
        Unverified 4×4 matrices from the world coordinates of `scan` to those of `anchor`.
    """
    yield _register_from_brain_shape(anchor, scan)
    coarse_registration, fine_registration = (
        Registration(
            _remove_bias_field(fixed), _remove_bias_field(moving), resample(anchor.brain, fixed.grid)
        )
        for fixed, moving in ((anchor.coarse, scan.coarse), (anchor.fine, scan.fine))
    )
    centre, target_centre = anchor.centre, scan.centre
    # The centroid of a partly covered or poorly masked brain is displaced, hence the shifted starts.
    shifts = _RETRY_SHIFT_MM * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
    start_sets = (
        [np.eye(4), *(build_rigid_transform(centre, target_centre + shift) for shift in shifts)],
        [
            build_rigid_transform(centre, target_centre, tilt)
            for tilt in list_tilt_angles(_RETRY_TILT_DEGREES)[1:]
        ],
    )
    tried: list[NDArray] = []
    for starts in start_sets:
        ranked = sorted(coarse_registration.search(starts), key=lambda candidate: candidate.cost)
        for candidate in ranked[:_RETRY_CANDIDATE_COUNT]:
            if all(
                compute_max_displacement_mm(candidate.matrix, matrix, centre) > _MAX_DISAGREEMENT_MM
                for matrix in tried
            ):
                tried.append(candidate.matrix)
                yield np.linalg.inv(fine_registration.refine(candidate.matrix, sample_count=20000).matrix)
