"""Label surfaces as meshes in RAS millimetres. The import is slow: run it on a background thread."""

from pathlib import Path

import numpy as np
import pyvista as pv
from numpy.typing import NDArray
from scipy import ndimage

from cfci_core import labels
from cfci_core.cases.result import Result
from cfci_core.geometry import Grid, Volume, compute_bounding_box
from cfci_core.io import files
from cfci_core.labels import Label, Region

_TARGET_TRIANGLE_COUNT = 16_000  # per surface; software OpenGL rotates about this many smoothly


def extract_isosurface(values: NDArray, grid: Grid, level: float) -> pv.PolyData:
    """Return the smoothed isosurface of `values` (X, Y, Z) at `level`, in the world space of `grid`."""
    image = pv.ImageData(dimensions=values.shape)
    image.point_data["values"] = values.ravel("F")
    mesh = image.contour([level], method="flying_edges", compute_scalars=False)
    if mesh.n_cells:
        mesh = mesh.smooth_taubin(n_iter=12, pass_band=0.05)
        mesh.points = grid.to_world(mesh.points).astype(np.float32)
    return mesh


def build_surface(
    mask: NDArray, grid: Grid, triangle_count: float = _TARGET_TRIANGLE_COUNT
) -> pv.PolyData | None:
    """Build the surface mesh of a mask.

    Args:
        mask: Boolean array of shape (X, Y, Z).
        grid: Grid of `mask`.
        triangle_count: Approximate target, which a large mask is block-averaged to meet. Infinity disables
            both the averaging and the blur.

    Returns:
        The mesh in RAS millimetres, or None if it would be empty.
    """
    if (box := compute_bounding_box(mask)) is None:
        return None
    values, grid = np.pad(mask[box], 1), grid.crop(box)
    face_count = sum(np.count_nonzero(np.diff(values, axis=axis)) for axis in range(3))
    cell_size_mm = np.sqrt(2 * face_count / triangle_count) * np.cbrt(grid.spacing.prod())
    block_shape = np.rint(cell_size_mm / grid.spacing).clip(min=1).astype(int)
    coarse = Volume(mask[box], grid).average_pool(block_shape)
    occupancy = np.pad(coarse.data, 1)
    if np.isfinite(triangle_count):  # the largest blur that keeps a single voxel visible
        occupancy = ndimage.gaussian_filter(occupancy, 0.45)
    mesh = extract_isosurface(
        occupancy.astype(np.float32), coarse.grid.pad(1), 0.5 if block_shape.max() == 1 else 0.42
    )
    return mesh.compute_normals(cell_normals=False, consistent_normals=False) if mesh.n_cells else None


def build_tumour_surfaces(result: Result) -> dict[Label, pv.PolyData]:
    """Build a mesh for each label present in `result`, innermost first.

    ED is represented by the surface of the whole tumour, so that it has no inner wall.
    """
    if result.box is None:
        return {}
    cropped_labels, grid = result.labels[result.box], result.grid.crop(result.box)
    masks = {label: cropped_labels == label.value for label in (Label.NCR, Label.CAVITY, Label.ET)}
    if (cropped_labels == Label.ED.value).any():
        masks[Label.ED] = labels.compute_region_mask(cropped_labels, Region.WT)
    return {label: mesh for label, mask in masks.items() if (mesh := build_surface(mask, grid)) is not None}


def list_stl_paths(result: Result, stem: Path) -> dict[Region, Path]:
    """Return the path `<stem>_<region>.stl` for each non-empty region of `result`."""
    cropped_labels = result.labels[result.box or (slice(0, 0),)]
    return {
        region: stem.with_name(f"{stem.name}_{region}.stl")
        for region in result.regions
        if labels.compute_region_mask(cropped_labels, region).any()
    }


def write_stl(result: Result, stem: Path) -> None:
    """Write a closed, full-resolution surface for each non-empty region to `<stem>_<region>.stl`.

    Coordinates are LPS millimetres, as 3D Slicer expects.
    """
    for region, path in list_stl_paths(result, stem).items():
        mesh = build_surface(labels.compute_region_mask(result.labels, region), result.grid, np.inf)
        assert mesh is not None
        mesh.points *= (-1, -1, 1)
        with files.replace_atomically(path) as temporary_path:
            mesh.save(temporary_path)
