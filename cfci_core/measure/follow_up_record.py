"""The stored form of a follow-up. docs/follow-up.md defines each field.

Fields with a default are absent from files of format 1.
"""

from cfci_core.cases.options import Matrix
from cfci_core.labels import Region
from cfci_core.measure.assessment import ThresholdKind
from cfci_core.measure.surgery import Resection
from cfci_core.measure.targets import TargetMeasurement
from cfci_core.measure.tracking import TrackedLesion
from cfci_core.schema import Schema

FOLLOW_UP_FORMAT = 2
RegionValues = dict[Region, float | None]
RegionFlags = dict[Region, bool | None]


class TimePoint(Schema):
    """The measurements of one visit. Unknown values are None."""

    visit: str
    case: str
    day: int | None
    edited: bool
    to_baseline: Matrix
    """To the first visit's world space, whichever visit is the baseline."""
    volume_ml: RegionValues
    change_ml: RegionValues
    change_percent: RegionValues
    noise_ml: RegionValues
    beyond_noise: RegionFlags
    nadir_change_ml: RegionValues
    nadir_change_percent: RegionValues
    nadir_noise_ml: RegionValues
    nadir_beyond_noise: RegionFlags
    sum_of_products_mm2: float | None
    products_change_percent: float | None
    products_nadir_change_percent: float | None
    new_lesions: int
    new_measurable_lesions: int
    thresholds_reached: tuple[str, ...]
    lesions: tuple[TrackedLesion, ...]
    warnings: tuple[str, ...]
    headline: str = ""
    headline_kind: ThresholdKind | None = None
    cavity_ml: float | None = None
    baseline_change_ml: RegionValues = {}
    baseline_change_percent: RegionValues = {}
    baseline_noise_ml: RegionValues = {}
    baseline_beyond_noise: RegionFlags = {}
    baseline_nadir_change_ml: RegionValues = {}
    baseline_nadir_change_percent: RegionValues = {}
    baseline_nadir_noise_ml: RegionValues = {}
    baseline_nadir_beyond_noise: RegionFlags = {}
    targets: tuple[TargetMeasurement, ...] = ()
    target_products_mm2: RegionValues = {}
    target_products_change_percent: RegionValues = {}
    target_products_nadir_change_percent: RegionValues = {}


class FollowUp(Schema):
    """The measurements of all visits of one subject, in chronological order."""

    subject: str
    products_of: str
    """The source of `sum_of_products_mm2`: "ET", or "FLAIR" if the tumour enhances at no visit."""
    baseline_index: int = 0
    baseline_reason: str = "the first visit"
    resection: Resection | None = None
    time_points: tuple[TimePoint, ...]

    @property
    def baseline(self) -> TimePoint:
        """The time point against which responses are tested."""
        return self.time_points[self.baseline_index]
