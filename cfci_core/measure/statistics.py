"""Volume, confidence and laterality of each region."""

import numpy as np
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.cases.midline import Midline
from cfci_core.cases.result import RegionStatistics, Result
from cfci_core.geometry import Grid
from cfci_core.labels import Label, Region
from cfci_core.measure.confidence import ProbabilityMass, undo_temperature_scaling

CONFIDENCE_THRESHOLD = 0.8
"""A labelled voxel with a lower probability counts as uncertain."""
_MIN_UNILATERAL_FRACTION = 0.8

Statistics = dict[Region, RegionStatistics]


def compute_right_side_mask(grid: Grid, midline: Midline | None) -> NDArray[np.bool_] | None:
    """Return a mask of the voxels of `grid` on the patient's right of `midline`, or None without one."""
    if midline is None:
        return None
    slopes = (midline.rightwards @ grid.affine[:3, :3]).astype(np.float32)
    offset = np.float32((grid.affine[:3, 3] - midline.point) @ midline.rightwards)
    x, y, z = np.ix_(
        *(np.arange(size, dtype="f4") * slope for size, slope in zip(grid.shape, slopes, strict=True))
    )
    return z > -(x + y + offset)


def classify_side(right_fraction: float) -> str:
    """Return "right", "left" or "both", given the fraction of a region's voxels on the patient's right."""
    if right_fraction >= _MIN_UNILATERAL_FRACTION:
        return "right"
    return "left" if 1 - right_fraction >= _MIN_UNILATERAL_FRACTION else "both"


def _compute_confidence(result: Result, region: Region) -> dict[str, object]:
    """Return the confidence fields of `RegionStatistics`, computed over the unedited voxels of `region`.

    Without probabilities, an unedited result returns its recorded values, including the estimates.
    """
    if result.probabilities is None:
        recorded = result.recorded_statistics and not result.is_edited and result.recorded_statistics[region]
        field_names = {"confidence", "uncertain_share"}
        if result.no_estimate_reason is None:
            field_names |= {"expected_dice", "volume_interval_ml"}
        return recorded.model_dump(include=field_names) if recorded else {}
    box = result.probabilities.box
    probability = result.probabilities[region]
    mask = labels.compute_region_mask(result.labels[box], region)
    if result.original_labels is not None:
        mask &= result.labels[box] == result.original_labels[box]
    values: dict[str, object] = {}
    if (region_probabilities := probability[mask]).size:
        values["confidence"] = round(float(region_probabilities.mean(dtype=float)), 4)
        values["uncertain_share"] = round(float((region_probabilities < CONFIDENCE_THRESHOLD).mean()), 4)
    return values


def _compute_estimates(result: Result) -> dict[Region, dict[str, object]]:
    """Return each region's expected Dice and volume interval, where the model is calibrated for them."""
    estimates: dict[Region, dict[str, object]] = {region: {} for region in Region}
    estimator, calibration, probabilities = result.estimator, result.origin.calibration, result.probabilities
    if estimator is None or calibration is None or probabilities is None:
        return estimates
    cropped_labels = result.labels[probabilities.box]
    masses = {
        region: ProbabilityMass.from_probabilities(
            labels.compute_region_mask(cropped_labels, region),
            undo_temperature_scaling(probability, calibration.get_temperature(region)),
            result.grid.voxel_ml,
        )
        for region, probability in probabilities.nested.items()
    }
    uncertainties = {region: mass.volume_uncertainty for region, mass in masses.items()}
    for region, power in estimator.dice_powers.items():
        estimates[region]["expected_dice"] = round(masses[region].implied_dice ** power, 4)
    for region, interval_factors in estimator.reach.items():
        low, high = labels.derive_region_values(uncertainties, region).compute_interval(*interval_factors)
        if region is Region.ET and result.origin.enhancement_in_doubt:
            low = 0
        estimates[region]["volume_interval_ml"] = round(low, 4), round(high, 4)
    return estimates


def statistics(result: Result) -> Statistics:
    """Compute the volume, confidence and side of each region of `result`.

    Returns:
        An entry for every `Region`. All its fields are None if `result` does not define that region.

    Example:
        >>> statistics(result)["WT"].volume_ml
    """
    box = result.box or (slice(0, 1),) * 3
    cropped_labels = result.labels[box]
    right_mask = compute_right_side_mask(result.grid.crop(box), result.origin.midline)
    estimates = _compute_estimates(result)
    region_statistics: Statistics = {}
    for region in Region:
        if region not in result.regions:
            region_statistics[region] = RegionStatistics()
            continue
        mask = labels.compute_region_mask(cropped_labels, region)
        voxel_count = np.count_nonzero(mask)
        side = (
            classify_side(np.count_nonzero(mask & right_mask) / voxel_count)
            if voxel_count and right_mask is not None
            else None
        )
        values = {"volume_ml": round(voxel_count * result.grid.voxel_ml, 4), "side": side}
        region_statistics[region] = RegionStatistics.model_validate(
            values | _compute_confidence(result, region) | estimates[region]
        )
    return region_statistics


def compute_cavity_ml(result: Result) -> float:
    """Return the volume of the resection cavity label in `result`, in mL."""
    voxel_count = np.count_nonzero(result.labels[result.box] == Label.CAVITY.value) if result.box else 0
    return round(voxel_count * result.grid.voxel_ml, 4)
