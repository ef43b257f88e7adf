"""Detection of surgery, the default baseline and the extent of resection, as pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass

from cfci_core.discovery.visit_names import Stage, parse_visit_name
from cfci_core.labels import Region
from cfci_core.measure.assessment import Observation, format_volume
from cfci_core.schema import Schema

MIN_CAVITY_ML = 1.0
MIN_ENHANCING_TUMOUR_ML = 1.0
"""A tumour with less ET and no measurable enhancing lesion is non-enhancing."""
_MIN_CAVITY_GROWTH_FACTOR = 4
_MAX_CLASSIFIED_INTERVAL_DAYS = 30


@dataclass(frozen=True)
class Surgery:
    """The first visit after a surgery. An `index` of 0 means that no visit precedes it."""

    index: int
    evidence: str


class Resection(Schema):
    """The extent of resection, as defined in docs/follow-up.md. Unknown values are None."""

    before: str
    after: str
    evidence: str
    residual_et_ml: float | None
    residual_et_percent: float | None
    residual_non_enhancing_ml: float | None
    residual_non_enhancing_percent: float | None
    cavity_ml: float
    rano_resect_class: str | None
    no_class_reason: str | None


def detect_surgery(visits: Sequence[Observation]) -> Surgery | None:
    """Return the first visit at which a cavity appears or whose name says post-operative, or None.

    A cavity also appears if it is several times larger than before, since necrosis can be mislabelled as a
    small cavity. Otherwise a cavity at the first visit means that the surgery preceded all visits.
    """
    for index, visit in enumerate(visits):
        if parse_visit_name(visit.name).stage is Stage.POSTOPERATIVE:
            return Surgery(index, "its name says so")
        if index and visit.cavity_ml >= max(
            MIN_CAVITY_ML, _MIN_CAVITY_GROWTH_FACTOR * max(earlier.cavity_ml for earlier in visits[:index])
        ):
            return Surgery(index, f"a cavity of {format_volume(visit.cavity_ml)} appears")
    if visits[0].cavity_ml >= MIN_CAVITY_ML:
        return Surgery(0, f"it has a cavity of {format_volume(visits[0].cavity_ml)}")
    return None


def select_default_baseline(visits: Sequence[Observation], surgery: Surgery | None) -> tuple[int, str]:
    """Return the index of the default baseline, and the reason for it as a clause."""
    if surgery is None:
        return 0, "the first visit, since no surgery is known"
    if surgery.index == len(visits) - 1:
        return 0, f"the first visit, since only the last one is after surgery ({surgery.evidence})"
    return surgery.index, f"the first visit after surgery ({surgery.evidence})"


def classify_resection(residual_et_ml: float, residual_non_enhancing_ml: float) -> str:
    """Return the RANO-resect class, from "1" to "3B", for the residual volumes of a resection."""
    if not residual_et_ml:
        return "1" if residual_non_enhancing_ml <= 5 else "2A"
    return "2B" if residual_et_ml <= 1 else "3A" if residual_et_ml <= 5 else "3B"


def _get_non_enhancing_ml(visit: Observation) -> float | None:
    """Return the volume of WT without ET, or None if the labels do not define ET."""
    wt_ml, et_ml = visit.volume_ml[Region.WT], visit.volume_ml[Region.ET]
    return None if wt_ml is None or et_ml is None else round(wt_ml - et_ml, 4)


def _compute_residual_percent(after_ml: float | None, before_ml: float | None) -> float | None:
    return round(100 * after_ml / before_ml, 1) if after_ml is not None and before_ml else None


def _get_no_class_reason(before: Observation, after: Observation, interval_days: int | None) -> str | None:
    """Return the reason why RANO-resect's classes do not apply to these visits, or None if they do."""
    before_ml, after_ml = before.volume_ml[Region.ET], after.volume_ml[Region.ET]
    if before_ml is None or after_ml is None:
        return "ET was not measured at both visits"
    if before_ml < MIN_ENHANCING_TUMOUR_ML:
        return "the classes are for enhancing tumours"
    if interval_days is not None and interval_days > _MAX_CLASSIFIED_INTERVAL_DAYS:
        return f"the visits are {interval_days} days apart, so the volumes may include regrowth"
    if any(lesion.is_new and lesion.region is Region.ET for lesion in after.lesions):
        return "there is a new enhancing lesion, so the volumes may include regrowth"
    return "ET did not decrease" if after_ml >= before_ml else None


def measure_resection(
    before: Observation, after: Observation, evidence: str, interval_days: int | None = None
) -> Resection:
    """Return the residual volumes at `after`, also as percentages of the volumes at `before`.

    Args:
        before: The last visit before surgery.
        after: The first visit after surgery.
        evidence: Why `after` counts as post-operative.
        interval_days: The time between the two visits, or None if it is unknown.
    """
    et_ml, non_enhancing_ml = after.volume_ml[Region.ET], _get_non_enhancing_ml(after)
    no_class_reason = _get_no_class_reason(before, after, interval_days)
    return Resection(
        before=before.name,
        after=after.name,
        evidence=evidence,
        residual_et_ml=et_ml,
        residual_et_percent=_compute_residual_percent(et_ml, before.volume_ml[Region.ET]),
        residual_non_enhancing_ml=non_enhancing_ml,
        residual_non_enhancing_percent=_compute_residual_percent(
            non_enhancing_ml, _get_non_enhancing_ml(before)
        ),
        cavity_ml=after.cavity_ml,
        rano_resect_class=None if no_class_reason else classify_resection(et_ml or 0, non_enhancing_ml or 0),
        no_class_reason=no_class_reason,
    )
