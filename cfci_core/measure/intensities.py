"""Intensity statistics of an image within each region."""

from collections.abc import Mapping

import numpy as np

from cfci_core import labels
from cfci_core.cases.result import Result
from cfci_core.geometry import Volume, merge_boxes, resample
from cfci_core.labels import Region
from cfci_core.measure.comparison import Table
from cfci_core.schema import Schema

_PERCENTILES = (5, 25, 50, 75, 95)
_BIN_COUNT = 40


class IntensityStatistics(Schema):
    """Statistics in the image's units, over the voxels of one region that the image covers."""

    covered: float
    """The fraction of the region that the image covers."""
    mean: float
    sd: float
    median: float
    percentiles: dict[int, float]
    histogram_edges: tuple[float, ...]
    """Shared by all regions. Values outside the range count towards the first or last bin."""
    histogram_ml: tuple[float, ...]


def compute_intensity_statistics(result: Result, image: Volume) -> dict[Region, IntensityStatistics]:
    """Compute the statistics of `image` within each region of `result`.

    Resampling is nearest-neighbour, so that no value is mixed with a neighbour or with the background.

    Args:
        result: Supplies the regions.
        image: A volume in the world space of `result`. Non-finite values count as not covered.

    Returns:
        An entry for each region that has at least one covered voxel.
    """
    box = merge_boxes([result.box])
    cropped_labels, grid = result.labels[box], result.grid.crop(box)
    values = resample(
        Volume(image.data.astype(np.float32, copy=False), image.grid), grid, nearest=True, fill=np.nan
    )
    is_finite = np.isfinite(values)
    if not (tumour_values := values[is_finite & labels.compute_region_mask(cropped_labels, Region.WT)]).size:
        return {}
    low, high = np.percentile(tumour_values, (0.5, 99.5)).tolist()
    edges, region_statistics = np.histogram_bin_edges([], _BIN_COUNT, (low, high)), {}
    for region in result.regions:
        mask = labels.compute_region_mask(cropped_labels, region)
        if (region_values := values[mask & is_finite].astype(float)).size:
            region_statistics[region] = IntensityStatistics(
                covered=round(region_values.size / np.count_nonzero(mask), 4),
                mean=region_values.mean(),
                sd=region_values.std(),
                median=np.median(region_values),
                percentiles=dict(
                    zip(_PERCENTILES, np.percentile(region_values, _PERCENTILES).tolist(), strict=True)
                ),
                histogram_edges=tuple(edges.tolist()),
                histogram_ml=tuple(
                    (np.histogram(region_values.clip(edges[0], edges[-1]), edges)[0] * grid.voxel_ml)
                    .round(4)
                    .tolist()
                ),
            )
    return region_statistics


def format_intensity_table(region_statistics: Mapping[Region, IntensityStatistics]) -> Table:
    """Return a table with a row per region, which states the coverage where it is incomplete."""
    return ["", "Mean", "SD", "5%", "25%", "Median", "75%", "95%"], [
        [
            region if summary.covered > 0.995 else f"{region} ({summary.covered:.0%})",
            *(f"{value:.4g}" for value in (summary.mean, summary.sd, *summary.percentiles.values())),
        ]
        for region, summary in region_statistics.items()
    ]
