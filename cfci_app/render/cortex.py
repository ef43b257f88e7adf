"""Surface reconstruction of the patient's cortex. The import is slow: run it on a background thread."""

from dataclasses import dataclass
from functools import cached_property

import cc3d
import numpy as np
import pyvista as pv
from numpy.typing import NDArray
from scipy import ndimage

from cfci_app.render.surfaces import extract_isosurface
from cfci_core.cases.case import Case
from cfci_core.geometry import Box, Grid, Volume, compute_bounding_box, merge_boxes, resample
from cfci_core.modality import Modality
from cfci_core.preprocess.coarse import resample_isotropic, subtract_background

_FINE_SPACING_MM, _COARSE_SPACING_MM = 1.4, 3.5
_MAX_SULCUS_DEPTH_MM = 9
_TISSUE_COLOUR = np.array([226, 208, 200])


@dataclass(frozen=True, eq=False)
class Cortex:
    """Cortical surface meshes in RAS millimetres, with the volume that they enclose."""

    fine_mesh: pv.PolyData
    coarse_mesh: pv.PolyData
    """Low-resolution mesh, drawn while the camera moves."""
    interior_mask: NDArray[np.bool_]
    """Mask of the enclosed voxels on the case's grid, shape (X, Y, Z)."""

    @cached_property
    def box(self) -> Box:
        """Bounding box of `interior_mask`."""
        return merge_boxes([compute_bounding_box(self.interior_mask)])


def _build_shaded_mesh(field: Volume, exposure: Volume) -> pv.PolyData:
    """Extract the 0.5 isosurface of `field`, darkened where `exposure` is low, as it is inside sulci."""
    mesh = extract_isosurface(field.data, field.grid, 0.5)
    if not mesh.n_cells:
        return mesh
    mesh = mesh.compute_normals(cell_normals=False, consistent_normals=False)
    vertex_exposure = ndimage.map_coordinates(exposure.data, exposure.grid.to_index(mesh.points).T, order=1)
    mesh.point_data["colours"] = (
        np.interp(vertex_exposure, (0.15, 0.55), (0.22, 1))[:, None] * _TISSUE_COLOUR
    ).astype(np.uint8)
    return mesh


def build_cortex(aligned_case: Case, brain_mask: Volume | None) -> Cortex:
    """Reconstruct the cortical surface from the thinnest-sliced scan on which CSF is dark.

    Args:
        aligned_case: Case whose scans are registered to each other.
        brain_mask: Brain mask. None uses the tissue mask of the anchor scan.
    """
    scans = [
        aligned_case.scans[modality]
        for modality in (Modality.T1, Modality.T1CE, Modality.FLAIR)
        if modality in aligned_case.scans
    ]
    scan = min(
        scans or [aligned_case.anchor], key=lambda candidate: round(candidate.volume.grid.spacing.max())
    )
    brain = brain_mask or aligned_case.anchor.tissue_mask
    brain = brain.crop(merge_boxes([compute_bounding_box(brain.data)]))
    grid = brain.grid.with_spacing(_FINE_SPACING_MM).pad(3)
    sigma = (0.4 * brain.grid.spacing / _FINE_SPACING_MM).clip(1.2)
    smoothed_mask = ndimage.gaussian_filter(
        resample(Volume(brain.data.astype(np.float32), brain.grid), grid), sigma
    )
    depth = ndimage.distance_transform_edt(
        ndimage.binary_fill_holes(smoothed_mask[::2, ::2, ::2] > 0.5), 2 * _FINE_SPACING_MM
    )
    half_resolution_grid = Grid(depth.shape, grid.affine @ np.diag([2, 2, 2, 1]))
    depth = resample(
        Volume(ndimage.gaussian_filter(depth, 0.6).astype(np.float32), half_resolution_grid), grid
    )
    # Smooth more along the axis of thick slices, to avoid staircase artefacts.
    relative_voxel_size = np.abs(np.linalg.solve(grid.affine[:3, :3], scan.volume.grid.affine[:3, :3])).max(1)
    values = ndimage.gaussian_filter(
        resample(subtract_background(scan), grid), 0.45 * np.sqrt(relative_voxel_size.clip(1))
    )

    # Divide by the local mean, which removes a bias field and stops a dark tumour from denting the surface.
    weight = (depth > 3).astype(np.float32)
    local_mean = ndimage.uniform_filter(values * weight, 15) / (ndimage.uniform_filter(weight, 15) + 1e-3)
    ratio, shell = values / (local_mean + 1e-6), (depth > 3) & (depth < _MAX_SULCUS_DEPTH_MM)
    low, sulcus_level, high = np.quantile(ratio[shell], (0.1, 0.3, 0.7)) if shell.any() else (0, 0, 1)
    tissue = (0.5 + (ratio - sulcus_level) / max(high - low, 0.1)).clip(0, 1)
    lower_bound, upper_bound = (depth - _MAX_SULCUS_DEPTH_MM) / 3 + 0.5, (depth - 3.2) / 2 + 0.5
    field = tissue.clip(lower_bound, upper_bound).clip(0, 1)
    filled_mask = ~cc3d.largest_k(
        ~(cc3d.largest_k(field > 0.5, 1, connectivity=6) > 0), 1, connectivity=6
    ).astype(bool)
    fine = Volume(np.where(filled_mask, field.clip(0.51), field.clip(max=0.49)).astype(np.float32), grid)
    exposure = Volume(1 - ndimage.gaussian_filter(filled_mask.astype(np.float32), 2), grid)
    coarse = resample_isotropic(fine, _COARSE_SPACING_MM)
    interior_mask = resample(Volume(depth > 3.2, grid), aligned_case.grid)
    return Cortex(
        _build_shaded_mesh(fine, exposure),
        _build_shaded_mesh(Volume(resample(coarse, coarse.grid.pad(1)), coarse.grid.pad(1)), exposure),
        interior_mask,
    )
