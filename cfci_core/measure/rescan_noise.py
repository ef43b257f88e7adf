"""Test-retest variability of volumes: the same head, scanned and segmented again."""

from collections.abc import Collection

from cfci_core.cases.calibration import InputKind
from cfci_core.labels import Region

_FLOOR_ML = 1.0
SLOPES = {
    InputKind.CURATED: {Region.WT: 0.58, Region.TC: 0.39, Region.ET: 0.22},
    InputKind.CLINICAL: {Region.WT: 0.68, Region.TC: 0.94, Region.ET: 0.92},
}
"""mL per unit of `compute_surface_term`, as measured by `tests.benchmark.rescan` for the default model."""


def compute_surface_term(first_ml: float, second_ml: float) -> float:
    """Return a term proportional to the surface area of a region with the mean of the two volumes.

    Rescan noise arises at a region's boundary, so it scales with this term.
    """
    return ((first_ml + second_ml) / 2 + _FLOOR_ML) ** (2 / 3)


def compute_noise_ml(
    region: Region, first_ml: float, second_ml: float, input_kinds: Collection[InputKind]
) -> float:
    """Return the volume difference, in mL, that 95% of rescans stay under.

    Args:
        region: WT, TC or ET.
        first_ml: The region's volume at one visit.
        second_ml: Its volume at the other visit.
        input_kinds: The input kinds of the two visits. The noisier one applies.
    """
    return max(SLOPES[kind][region] for kind in input_kinds) * compute_surface_term(first_ml, second_ml)
