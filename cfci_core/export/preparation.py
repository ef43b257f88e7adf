"""A quality-control image of the registration and brain mask of raw scans.

It is drawn with Pillow, because matplotlib would take as long as inference and block the other threads.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from cfci_core.cases.scan import Scan
from cfci_core.geometry import Grid, resample
from cfci_core.io import files
from cfci_core.preprocess.prepare import PreparedCase

_TILE_SIZE_PX, _LINE_HEIGHT_PX = 260, 22
_ORANGE = (255, 165, 0)


def _load_font() -> ImageFont.FreeTypeFont:
    """Load the font that the charts use, without importing matplotlib."""
    package_path = Path(str(getattr(find_spec("matplotlib"), "origin", "")))
    return ImageFont.truetype(package_path.with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf", 15)


def _build_slice_grid(brain_grid: Grid, axis: int) -> Grid:
    """Return a square, one-voxel-thick grid perpendicular to `axis` that covers the brain.

    The sagittal slice is offset from the midline.
    """
    shape = np.where(np.arange(3) == axis, 1, _TILE_SIZE_PX)
    pixel_grid = brain_grid.with_spacing((brain_grid.extent.max() + 32) / _TILE_SIZE_PX)
    return pixel_grid.crop_or_pad((pixel_grid.shape - shape) // 2 + (0 if axis else (8, 0, 0)), shape)


def _reorient_for_display(plane: NDArray) -> NDArray:
    """Convert a one-voxel-thick RAS array to (row, column) order, in radiological convention."""
    return plane.squeeze()[::-1, ::-1].T


def _render_greyscale(scan: Scan, plane: Grid) -> NDArray:
    """Resample `scan` onto `plane` as an 8-bit image, windowed to its 1% and 99.5% quantiles."""
    low, high, volume = scan.compute_quantile(0.01), scan.compute_quantile(0.995), scan.volume
    plane_to_volume = np.linalg.solve(volume.grid.affine, plane.affine)
    values = ndimage.affine_transform(
        volume.data, plane_to_volume, 0, plane.shape, np.float32, order=1, mode="grid-constant", cval=low
    )
    return np.interp(_reorient_for_display(values), (low, high), (0, 255)).astype(np.uint8)


def write_preparation_image(prepared: PreparedCase, path: Path) -> None:
    """Write a PNG to `path` that shows each registered scan in three planes, with the brain mask outlined."""
    scans, font = prepared.aligned.scans, _load_font()
    image = Image.new("RGB", (_TILE_SIZE_PX * len(scans), 3 * _TILE_SIZE_PX + 2 * _LINE_HEIGHT_PX))
    draw = ImageDraw.Draw(image)
    draw.text((image.width / 2, _LINE_HEIGHT_PX / 2), prepared.original.name, "white", font, "mm")
    for column, modality in enumerate(scans):
        draw.text(((column + 0.5) * _TILE_SIZE_PX, 1.5 * _LINE_HEIGHT_PX), modality, "white", font, "mm")
    for row, axis in enumerate((2, 1, 0)):
        plane = _build_slice_grid(prepared.brain.grid, axis)
        mask = _reorient_for_display(resample(prepared.brain, plane))
        outline = Image.fromarray(mask & ~ndimage.binary_erosion(mask))
        for column, scan in enumerate(scans.values()):
            left, top = column * _TILE_SIZE_PX, row * _TILE_SIZE_PX + 2 * _LINE_HEIGHT_PX
            image.paste(Image.fromarray(_render_greyscale(scan, plane)), (left, top))
            image.paste(_ORANGE, (left, top), outline)
            draw.text((left + 3, top + _TILE_SIZE_PX / 2), "R" if axis else "A", _ORANGE, font, "lm")
    with files.replace_atomically(path) as temporary_path:
        image.save(temporary_path, compress_level=1)
