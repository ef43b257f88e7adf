"""The midsagittal plane."""

import numpy as np

from cfci_core.geometry import Point, Volume
from cfci_core.schema import Schema


class Midline(Schema):
    """The plane that separates the patient's left from right, in world coordinates."""

    point: Point
    """A point on the plane."""
    rightwards: tuple[float, float, float]
    """The plane's unit normal, which points to the patient's right."""

    @classmethod
    def from_brain_mask(cls, brain_mask: Volume) -> "Midline":
        """Estimate the plane that contains the mask's centroid, the z axis and its longest axial axis."""
        points = brain_mask.grid.to_world(np.argwhere(brain_mask.data[::3, ::3, ::3]) * 3 + 0.0)
        normal = np.linalg.eigh(np.cov(points[:, :2].T))[1][:, 0]
        if abs(normal[0]) < 0.8:  # a round or partial brain has no reliable principal axis
            normal = np.array([1.0, 0.0])
        x, y = normal * np.sign(normal[0])
        return cls(point=tuple(points.mean(0)), rightwards=(x, y, 0))
