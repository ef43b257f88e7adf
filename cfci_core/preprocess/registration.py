"""Rigid and affine registration. Transforms are 4×4 matrices from fixed to moving RAS millimetres."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core.geometry import Volume
from cfci_core.transforms import build_rigid_transform, compute_max_displacement_mm, compute_nearest_rotation

_ITK_UNIT_MM = 50.0
"""Millimetres per ITK length unit.

ITK's optimiser measures one step length across all parameters. With this unit, rotation and translation have
similar weight at a brain's radius.
"""
_MAX_ITERATIONS, _MAX_STEP_MM, _CONVERGENCE_MM = 30, 8, 0.15
_TETRAHEDRON = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / 4


def _to_itk_image(volume: Volume, dtype: type = np.float32) -> sitk.Image:
    """Convert `volume` to a SimpleITK image whose coordinates are in units of `_ITK_UNIT_MM`.

    RAS coordinates are passed as if they were ITK's LPS, which is safe because no ITK object leaves this
    module.
    """
    image = sitk.GetImageFromArray(np.ascontiguousarray(volume.data.T, dtype))
    grid = volume.grid
    image.SetSpacing((grid.spacing / _ITK_UNIT_MM).tolist())
    image.SetOrigin((grid.affine[:3, 3] / _ITK_UNIT_MM).tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.spacing).ravel().tolist())
    return image


def _sample_values_and_gradients(volume: Volume, points: NDArray) -> tuple[NDArray, NDArray]:
    """Estimate intensities and gradients from four samples around every point.

    Args:
        volume: The image to sample.
        points: World coordinates, shape (n, 3).

    Returns:
        Intensities, shape (n,), and gradients per millimetre, shape (n, 3).
    """
    sample_indices = volume.grid.to_index(points).T[:, None] + _TETRAHEDRON.T[..., None]
    samples = ndimage.map_coordinates(volume.data, sample_indices, float, order=1)
    return samples.mean(0), samples.T @ np.linalg.pinv(volume.grid.affine[:3, :3] @ _TETRAHEDRON.T)


def _build_step_transform(parameters: NDArray, centre: NDArray) -> NDArray:
    """Convert an optimiser step to a 4×4 transform about `centre`.

    Args:
        parameters: A translation in mm, followed by three angles in radians (rigid) or by nine values to add
            to the 3×3 identity (affine).
        centre: The centre of rotation in RAS millimetres.
    """
    translation, linear = parameters[:3], parameters[3:]
    if len(linear) == 3:
        return build_rigid_transform(centre, centre + translation, np.degrees(linear))
    matrix = np.eye(4)
    matrix[:3] += np.column_stack([linear.reshape(3, 3), translation - linear.reshape(3, 3) @ centre])
    return matrix


def list_tilt_angles(degrees: float) -> list[NDArray]:
    """Return seven Euler angle triples: no rotation, and ±`degrees` about each axis."""
    return [np.zeros(3), *(sign * degrees * axis for axis in np.eye(3) for sign in (-1, 1))]


@dataclass(frozen=True, eq=False)
class RegistrationResult:
    """A transform found by registration, with its cost."""

    matrix: NDArray
    """A 4×4 matrix from fixed to moving RAS millimetres."""
    cost: float
    """The negated similarity, so lower is better. Infinite if the images do not overlap."""


@dataclass(frozen=True, eq=False)
class Registration:
    """The registration of a moving volume to a fixed one."""

    fixed: Volume
    moving: Volume
    region: NDArray[np.bool_]
    """The voxels of `fixed` on which the similarity metric is evaluated."""
    same_contrast: bool = False
    """Whether to use squared correlation as the metric instead of mutual information."""

    @cached_property
    def centre(self) -> NDArray:
        """The centroid of `region` in RAS millimetres, which is the centre of rotation."""
        return self.fixed.grid.to_world(ndimage.center_of_mass(self.region))

    def refine(
        self, initial_transform: NDArray, *, affine: bool = False, sample_count: int = 5000
    ) -> RegistrationResult:
        """Optimise a transform locally.

        Args:
            initial_transform: A 4×4 matrix from fixed to moving RAS millimetres.
            affine: Allow scaling and shearing in addition to rigid motion.
            sample_count: The number of voxels of `region` on which the metric is evaluated.

        Returns:
            The nearest local optimum, or `initial_transform` with infinite cost if the images stop
            overlapping.
        """
        if self.same_contrast:
            return self._optimise_correlation(initial_transform, affine, sample_count)
        return self._optimise_mutual_information(initial_transform, affine, sample_count)

    def _optimise_correlation(
        self, initial_transform: NDArray, affine: bool, sample_count: int
    ) -> RegistrationResult:
        """Maximise correlation by Gauss–Newton, in a tenth of the steps of ITK's gradient descent."""
        region_indices = np.flatnonzero(self.region)
        sampled_indices = np.sort(
            np.random.default_rng(0).choice(
                region_indices, min(sample_count, len(region_indices)), replace=False
            )
        )
        index = np.unravel_index(sampled_indices, self.region.shape)
        fixed_values, offsets = (
            self.fixed.data[index],
            self.fixed.grid.to_world(np.transpose(index)) - self.centre,
        )
        matrix, cost = initial_transform, np.inf
        for _ in range(_MAX_ITERATIONS):
            grid = self.moving.grid.apply_transform(np.linalg.inv(matrix))
            values, gradients = _sample_values_and_gradients(
                Volume(self.moving.data, grid), offsets + self.centre
            )
            if not values.any():  # the images no longer overlap
                return RegistrationResult(initial_transform, np.inf)
            cost = -float(np.corrcoef(values, fixed_values)[0, 1] ** 2)
            linear = gradients[:, :, None] * offsets[:, None] if affine else np.cross(offsets, gradients)
            terms = np.column_stack(
                [np.ones(len(values)), values, gradients, linear.reshape(len(values), -1)]
            )
            # einsum avoids BLAS, whose threads busy-wait for longer than the computation takes.
            weights = np.linalg.lstsq(
                np.einsum("ij,ik", terms, terms), np.einsum("ij,i", terms, fixed_values)
            )[0]
            step = weights[2:] / weights[1]
            step_mm = compute_max_displacement_mm(
                _build_step_transform(step, self.centre), np.eye(4), self.centre
            )
            matrix = matrix @ _build_step_transform(
                step * _MAX_STEP_MM / max(step_mm, _MAX_STEP_MM), self.centre
            )
            if step_mm < _CONVERGENCE_MM:
                break
        return RegistrationResult(matrix, cost)

    def _optimise_mutual_information(
        self, initial_transform: NDArray, affine: bool, sample_count: int
    ) -> RegistrationResult:
        """Maximise Mattes mutual information with ITK's regular-step gradient descent."""
        centre = self.centre
        transform = sitk.AffineTransform(3) if affine else sitk.Euler3DTransform()
        transform.SetCenter((centre / _ITK_UNIT_MM).tolist())
        transform.SetMatrix(
            (initial_transform[:3, :3] if affine else compute_nearest_rotation(initial_transform))
            .ravel()
            .tolist()
        )
        transform.SetTranslation(
            ((initial_transform[:3, :3] @ centre + initial_transform[:3, 3] - centre) / _ITK_UNIT_MM).tolist()
        )

        method = sitk.ImageRegistrationMethod()
        method.SetNumberOfWorkUnits(1)  # deterministic; `search` parallelises over starting points instead
        method.SetMetricAsMattesMutualInformation(32)
        method.SetMetricFixedMask(_to_itk_image(Volume(self.region, self.fixed.grid), np.uint8))
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(min(sample_count / np.count_nonzero(self.region), 1.0), 1)
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInterpolator(sitk.sitkLinear)
        voxel_size = float(self.fixed.grid.spacing[0]) / _ITK_UNIT_MM
        method.SetOptimizerAsRegularStepGradientDescent(voxel_size, voxel_size / 40, 80, 0.6, 1e-12)
        method.SetInitialTransform(transform)
        try:
            method.Execute(_to_itk_image(self.fixed), _to_itk_image(self.moving))
        except RuntimeError:  # the images no longer overlap
            return RegistrationResult(initial_transform, np.inf)
        matrix = np.eye(4)
        matrix[:3, :3] = np.reshape(transform.GetMatrix(), (3, 3))
        matrix[:3, 3] = np.multiply(transform.TransformPoint((0, 0, 0)), _ITK_UNIT_MM)
        return RegistrationResult(matrix, method.GetMetricValue())

    def _refine_with_restarts(self, best: RegistrationResult) -> RegistrationResult:
        """Restart the optimiser from `best` until the result stops improving or moving.

        The step size decays prematurely along directions of low curvature, such as the head's pitch.
        """
        for _ in range(6):
            candidate = self.refine(best.matrix, sample_count=3000)
            if candidate.cost >= best.cost:
                break
            best, displacement_mm = (
                candidate,
                compute_max_displacement_mm(candidate.matrix, best.matrix, self.centre),
            )
            if displacement_mm < 1.5:
                break
        return best

    def search(self, initial_transforms: list[NDArray]) -> list[RegistrationResult]:
        """Optimise from all `initial_transforms` in parallel, and return the results in the same order."""
        with ThreadPoolExecutor() as pool:
            return list(
                pool.map(
                    lambda transform: self._refine_with_restarts(self.refine(transform, sample_count=3000)),
                    initial_transforms,
                )
            )


sitk.ProcessObject.SetGlobalWarningDisplay(False)
