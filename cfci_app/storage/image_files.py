"""Writing of `QImage` objects to image files."""

__lazy_modules__ = ["PIL"]

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from PySide6.QtCore import QBuffer
from PySide6.QtGui import QImage

from cfci_core.errors import CfciError
from cfci_core.io import files


def write_png(image: QImage, path: Path) -> None:
    """Write `image` to `path` as a PNG file.

    Raises:
        CfciError: If the image cannot be encoded or the file cannot be written.
    """
    buffer = QBuffer()
    if not image.save(buffer, "PNG"):  # type: ignore[call-overload]
        raise CfciError(f"Cannot write {path}: the image could not be encoded as PNG")
    files.write_atomically(path, bytes(buffer.data().data()))


def write_gif(frames: Sequence[QImage], path: Path) -> None:
    """Write RGB32 `frames` to `path` as a looping GIF at 80 ms per frame.

    All frames share one palette, which prevents colour flicker.
    """
    images = [
        Image.frombytes("RGB", frame.size().toTuple(), bytes(frame.constBits()), "raw", "BGRX")
        for frame in frames
    ]
    palette = Image.fromarray(np.vstack([np.asarray(image)[::3, ::3] for image in images[::4]])).quantize(255)
    first_frame, *other_frames = (
        image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images
    )
    with files.replace_atomically(path) as temporary_path:
        first_frame.save(temporary_path, save_all=True, append_images=other_frames, duration=80, loop=0)
