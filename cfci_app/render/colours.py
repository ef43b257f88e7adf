"""Colours and lookup tables of all overlays except the labels."""

from collections.abc import Sequence

import numpy as np

from cfci_core.labels import Colour, Region
from cfci_core.measure.comparison import Difference

Rgba = tuple[int, int, int, int]
REFERENCE: dict[Region, Colour] = {
    Region.WT: (255, 255, 255),
    Region.TC: (255, 170, 215),
    Region.ET: (130, 235, 255),
}
MASK = (255, 170, 60)
ATLAS = (200, 170, 255)
CANDIDATE = (255, 60, 255)
PREVIEW = (255, 240, 90)
LONG_DIAMETER, SHORT_DIAMETER, RULER = (255, 240, 90), (255, 175, 90), (255, 255, 255)
OVERALL_DIAMETER = (70, 255, 220)
DIFFERENCE: dict[int, Colour] = {
    Difference.ONLY_A: (255, 140, 0),
    Difference.ONLY_B: (0, 190, 255),
    Difference.BOTH: (150, 110, 235),
}
UNCERTAINTY_STOPS = ((120, 40, 200), (240, 80, 110), (255, 235, 90))
WEIGHT_STOPS = ((30, 120, 255), (225, 225, 225), (255, 110, 20))
INTENSITY_STOPS = ((40, 20, 130), (0, 160, 200), (90, 210, 80), (255, 220, 40), (230, 40, 30))
_VOTE_STOPS = ((230, 60, 120), (250, 190, 60), (70, 170, 160))


def interpolate_colour(stops: Sequence[Colour], fraction: float) -> Colour:
    """Interpolate linearly between the evenly spaced colour `stops` at `fraction`, from 0 to 1."""
    r, g, b = (
        int(np.interp(fraction, np.linspace(0, 1, len(stops)), channel))
        for channel in zip(*stops, strict=True)
    )
    return r, g, b


def build_vote_colours(voter_count: int) -> dict[int, Colour]:
    """Return a colour for each vote count from 1 to `voter_count`."""
    return {
        vote_count: interpolate_colour(_VOTE_STOPS, (vote_count - 1) / max(voter_count - 1, 1))
        for vote_count in range(1, voter_count + 1)
    }


UNCERTAINTY_LUT: dict[int, Rgba] = {
    n: (*interpolate_colour(UNCERTAINTY_STOPS, n / 31), min(9 * n, 215)) for n in range(3, 32)
}
WEIGHT_LUT: dict[int, Rgba] = {
    n: (*interpolate_colour(WEIGHT_STOPS, (n - 1) / 64), min(9 * abs(n - 33), 150)) for n in range(1, 66)
}
"""SCFF weights from 0 (index 1) to 1 (index 65). 0.5 favours neither scan and is transparent."""
INTENSITY_LUT: dict[int, Rgba] = {
    n: (*interpolate_colour(INTENSITY_STOPS, (n - 1) / 62), 140) for n in range(1, 64)
}
BLEND_LUT: dict[int, Rgba] = {n: (0, 7 * n, 8 * n, 128) for n in range(32)}
