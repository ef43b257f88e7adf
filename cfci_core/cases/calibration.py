"""Fitted parameters that convert network outputs to confidence estimates. See docs/confidence.md."""

from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field, model_validator

from cfci_core.labels import NESTED_REGIONS, Region
from cfci_core.schema import Schema

Positive = Annotated[float, Field(gt=0)]
TARGET_COVERAGE = 0.9


class InputKind(StrEnum):
    """The category of input scans, which selects the `Estimator`."""

    CURATED = "curated"
    """Four thin-slice scans that were supplied co-registered and skull-stripped, as in BraTS."""
    CLINICAL = "clinical"
    """Any other input."""

    @property
    def missing_estimator_reason(self) -> str:
        """The reason to show when a model has no estimator for this kind of input."""
        if self is InputKind.CURATED:
            return "they were not measured on curated scans"
        return "they were not measured on raw scans, on thick slices or with scans missing"


class Estimator(Schema):
    """Parameters of expected Dice and volume intervals for one `InputKind`.

    It covers only the regions that its calibration cases had labels for.
    """

    dice_powers: dict[Region, Positive]
    """Expected Dice is the Dice implied by the probabilities, raised to this power."""
    reach: dict[Region, tuple[Positive, Positive]]
    """How far each region's interval extends downwards and upwards, in multiples of its uncertain volume."""
    cases: Annotated[int, Field(gt=1)]
    """Number of calibration cases."""

    @property
    def coverage(self) -> float:
        """The nominal coverage of the volume intervals, as a fraction.

        The range of n calibration cases contains a new case with probability (n − 1)/(n + 1), which limits
        the coverage for small n.
        """
        return min(TARGET_COVERAGE, 100 * (self.cases - 1) // (self.cases + 1) / 100)


class Calibration(Schema):
    """A model's temperatures and its estimator for each kind of input."""

    temperatures: tuple[Positive, Positive, Positive]
    """Divisors of the ET, TC and WT logits. Temperature scaling changes no label."""
    estimators: dict[InputKind, Estimator]
    method: str

    def get_temperature(self, region: Region) -> float:
        """Return the temperature of `region`, which is ET, TC or WT."""
        return self.temperatures[NESTED_REGIONS.index(region)]

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, values: Any) -> Any:
        """Convert format 1, which stored a single estimator, for curated scans, at the top level."""
        if not isinstance(values, dict) or not isinstance(values.get("dice_powers"), list):
            return values
        migrated = dict(values)
        curated = {key: migrated.pop(key, None) for key in Estimator.model_fields}
        curated["dice_powers"] = dict(zip(NESTED_REGIONS, curated["dice_powers"], strict=True))
        return migrated | {"estimators": {InputKind.CURATED: curated}}
