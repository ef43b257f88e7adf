"""The JSON record of a result."""

import json
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import numpy as np
from pydantic import Field, ValidationError, field_validator

from cfci_core import __version__
from cfci_core.cases.annotations import Line, compute_length_mm
from cfci_core.cases.provenance import Provenance
from cfci_core.cases.result import RegionStatistics, Result
from cfci_core.errors import CfciError
from cfci_core.geometry import Point
from cfci_core.labels import Convention, Region, contains_subregions
from cfci_core.measure.atlas import Atlas
from cfci_core.measure.candidates import compute_candidates_ml
from cfci_core.measure.diameters import Diameters
from cfci_core.measure.intensities import IntensityStatistics
from cfci_core.measure.lesions import MAX_MEASURED_LESIONS, Lesion, compute_sum_of_products, lesions
from cfci_core.measure.location import Location, location
from cfci_core.measure.statistics import Statistics, compute_cavity_ml, statistics
from cfci_core.schema import Schema

FORMAT = 3
NOTICE = "Research use only. Not for diagnosis or treatment."


class Status(StrEnum):
    """The segmentation and review status of a case."""

    UNSEGMENTED = "unsegmented"
    AUTOMATIC = "automatic"
    EDITED = "edited"
    ACCEPTED = "accepted"
    FAILED = "failed"

    @classmethod
    def from_flags(cls, *, edited: bool, accepted: bool) -> "Status":
        """Return the status of an existing result. `accepted` takes precedence over `edited`."""
        return cls.ACCEPTED if accepted else cls.EDITED if edited else cls.AUTOMATIC


class RecordedDiameters(Schema):
    """A pair of `Diameters`, rounded. Format 1 stored only the two lengths."""

    long_mm: float
    short_mm: float
    product_mm2: float | None = None
    measurable: bool | None = None
    moved: bool = False
    lines: tuple[Line, Line] | None = None
    """The end points of the long and the short diameter, in RAS millimetres."""


class RecordedLesion(Schema):
    """The measurements of one `Lesion`, under the same names."""

    volume_ml: float
    enhancing_ml: float
    side: str | None
    centre: Point
    foci: tuple[RecordedDiameters, ...] = ()
    flair_diameters: RecordedDiameters | None = None
    diameters: RecordedDiameters | None = None
    overall_diameters: RecordedDiameters | None = None
    location: Location | None = None


class RecordedLabelFile(Schema):
    """The label values and the checksum of the label file that a record describes."""

    convention: Convention | None = None
    """None only if the stored value is invalid."""
    values: dict[str, int] = {}
    """The voxel value of each label, by name."""
    sha256: Annotated[str, Field(min_length=1)]


class _Measurements(Schema):
    """The keys of a record that precede its provenance."""

    format: Annotated[int, Field(le=FORMAT)]
    software: str = ""
    notice: str = NOTICE
    case: str = ""
    edited: bool
    regions: Annotated[Statistics, Field(validate_default=True)] = {}
    """An entry for every `Region`."""
    estimates_withheld: str | None = None
    """The reason why there are no expected Dice and volume intervals."""
    interval_coverage: float | None = None
    cavity_ml: float | None = None
    candidate_count: int | None = None
    candidates_ml: float | None = None
    """With `candidate_count`, the pending candidates. `candidates` also lists the accepted ones."""
    lesion_count: int | None = None
    lesions: tuple[RecordedLesion, ...] = ()
    """The `MAX_MEASURED_LESIONS` largest lesions, largest first."""
    sum_of_products_mm2: int | float | None = None
    """0 if no focus is measurable; None if the labels define only WT."""
    location: Location | None = None
    images: dict[str, dict[Region, IntensityStatistics]] = {}
    """Intensity statistics of additional images, by image name and region."""
    ruler_lengths_mm: tuple[float, ...] = ()

    @field_validator("regions")
    @classmethod
    def _add_missing_regions(cls, regions: Statistics) -> Statistics:
        return {region: regions.get(region) or RegionStatistics() for region in Region}


class Record(Provenance, _Measurements):
    """A result's measurements, followed by its provenance.

    The JSON keys are the fields, in order; pydantic collects those of the last base class first. A new field
    needs a default, which stands for it in older records.
    """

    @property
    def defined_regions(self) -> list[Region]:
        """The regions that have a volume."""
        return [region for region, values in self.regions.items() if values.volume_ml is not None]


class StoredRecord(Record):
    """A record in a results directory, next to its label file."""

    labels: RecordedLabelFile
    accepted: bool
    invalid_keys: Annotated[tuple[str, ...], Field(exclude=True)] = ()
    """The top-level keys whose stored values `parse_record` replaced with defaults. It is never written."""

    @property
    def status(self) -> Status:
        """The status that the `edited` and `accepted` flags give."""
        return Status.from_flags(edited=self.edited, accepted=self.accepted)

    def describe_invalid_keys(self) -> str:
        """Return an error message that lists `invalid_keys`, or "" if there are none."""
        keys = ", ".join(self.invalid_keys)
        return keys and f"The JSON record of {self.case or 'the case'} has no valid value for: {keys}."

    def extract_provenance(self) -> Provenance:
        """Return the fields of `Provenance`.

        Raises:
            CfciError: If one of them is in `invalid_keys`, since its default could misdescribe the result.
        """
        if Provenance.model_fields.keys() & self.invalid_keys:
            raise CfciError(self.describe_invalid_keys())
        return Provenance(**{key: getattr(self, key) for key in Provenance.model_fields})


def _recover_record(values: dict, error: ValidationError) -> StoredRecord:
    """Validate `values` again, with defaults for the top-level keys that `error` rejects."""
    invalid_keys = tuple(dict.fromkeys(str(detail["loc"][0]) for detail in error.errors()))
    fallbacks = {
        "edited": bool(values["edited"]),
        "accepted": bool(values["accepted"]),
        "labels": {"sha256": values["labels"]["sha256"]},
        "model": {"name": ""},
        "inputs": {},
    }
    valid_values = {key: value for key, value in values.items() if key not in invalid_keys}
    return StoredRecord.model_validate(
        fallbacks | valid_values | {"invalid_keys": invalid_keys}, extra="ignore"
    )


def parse_record(content: bytes) -> StoredRecord | None:
    """Parse a stored record of any supported format.

    Unknown keys are ignored. An invalid value costs only its own top-level key, so that a mistake in editing
    the file cannot make accepted labels look replaceable.

    Returns:
        None if `content` is not a JSON object with a supported `format`, the `edited` and `accepted` flags
        and the label file's checksum.
    """
    with suppress(ValidationError):
        return StoredRecord.model_validate_json(content, extra="ignore")
    try:
        values = json.loads(content)  # slower, but it accepts UTF-16 and byte-order marks
        if not isinstance(values, dict):
            return None
        try:
            return StoredRecord.model_validate(values, extra="ignore")
        except ValidationError as error:
            return _recover_record(values, error)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _build_recorded_diameters(diameters: Diameters) -> RecordedDiameters:
    return RecordedDiameters(
        long_mm=round(diameters.long_mm, 1),
        short_mm=round(diameters.short_mm, 1),
        product_mm2=round(diameters.product_mm2, 1),
        measurable=diameters.measurable,
        moved=diameters.moved,
        lines=np.round([diameters.long, diameters.short], 2).tolist(),
    )


def _build_recorded_lesion(lesion: Lesion) -> RecordedLesion:
    foci = tuple(map(_build_recorded_diameters, lesion.foci))
    return RecordedLesion(
        volume_ml=lesion.volume_ml,
        enhancing_ml=lesion.enhancing_ml,
        side=lesion.side,
        centre=lesion.centre,
        foci=foci,
        flair_diameters=_build_recorded_diameters(lesion.flair_diameters) if lesion.flair_diameters else None,
        diameters=foci[0] if foci else None,
        overall_diameters=_build_recorded_diameters(lesion.overall_diameters)
        if lesion.overall_diameters
        else None,
        location=lesion.location,
    )


def build_record(
    result: Result,
    atlas: Atlas | None = None,
    images: Mapping[str, Mapping[Region, IntensityStatistics]] | None = None,
) -> Record:
    """Measure `result`, and return its record.

    Args:
        result: The segmentation to describe.
        atlas: The atlas for the location's regions. Defaults to AAL3.
        images: Intensity statistics of additional images, by image name and region.
    """
    lesion_list = lesions(result, atlas)
    return Record(
        format=FORMAT,
        software=f"CFCI Viewer {__version__}",
        case=result.case_name,
        edited=result.is_edited,
        regions=statistics(result),
        estimates_withheld=result.no_estimate_reason,
        interval_coverage=result.estimator.coverage if result.estimator else None,
        cavity_ml=compute_cavity_ml(result),
        candidate_count=len(result.candidates),
        candidates_ml=compute_candidates_ml(result),
        lesion_count=len(lesion_list),
        lesions=tuple(map(_build_recorded_lesion, lesion_list[:MAX_MEASURED_LESIONS])),
        sum_of_products_mm2=round(compute_sum_of_products(lesion_list), 1)
        if contains_subregions(result.regions)
        else None,
        location=location(result, atlas),
        images={name: dict(image_statistics) for name, image_statistics in (images or {}).items()},
        ruler_lengths_mm=tuple(round(compute_length_mm(line), 1) for line in result.origin.rulers),
        **dict(result.origin),
    )
