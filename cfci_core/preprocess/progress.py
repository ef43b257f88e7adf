"""The callback through which preparation and segmentation report their progress."""

from collections.abc import Callable

ProgressCallback = Callable[[str, float], None]
"""A callback that takes the name of the current stage and the completed fraction, from 0 to 1."""


def ignore_progress(stage: str, fraction: float) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""
