"""Line measurements on a case. All points are in world coordinates (RAS millimetres)."""

from enum import StrEnum

import numpy as np

from cfci_core.geometry import Point
from cfci_core.schema import Schema

Line = tuple[Point, Point]


def compute_length_mm(line: Line) -> float:
    """Return the distance in mm between the end points of `line`."""
    return float(np.linalg.norm(np.subtract(*line)))


class DiameterKind(StrEnum):
    """The definition of a pair of diameters. docs/measuring.md describes each."""

    RANO = "ET"
    """Across the largest solid nodule of ET."""
    OVERALL = "overall"
    """Across the largest enhancing component and the necrosis that it encloses."""
    FLAIR = "FLAIR"
    """Across the solid part of a whole lesion."""


class ManualDiameters(Schema):
    """A pair of perpendicular diameters that the user has adjusted."""

    enhancing: bool
    """Whether they measure an enhancing component rather than a whole lesion."""
    within: Point
    """A point in the component whose automatic diameters these replace, or in a hole of that component."""
    long: Line
    short: Line
    overall: bool = False
    """Whether they replace the overall diameters rather than RANO's."""

    @property
    def kind(self) -> DiameterKind:
        """The kind of the automatic diameters that these replace."""
        if self.overall:
            return DiameterKind.OVERALL
        return DiameterKind.RANO if self.enhancing else DiameterKind.FLAIR
