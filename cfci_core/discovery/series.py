"""Classification and validation of one DICOM series from its headers."""

import datetime
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from cfci_core.discovery import names
from cfci_core.errors import CfciError, sanitize_text
from cfci_core.io import nifti
from cfci_core.io.dicom import get_frame_value, read_tags, read_volume
from cfci_core.io.images import Acquisition
from cfci_core.modality import Modality

HeadersByPath = dict[Path, Dataset]

_TAGS = (
    *(
        "PatientID",
        "PatientName",
        "PatientBirthDate",
        "StudyInstanceUID",
        "StudyDate",
        "StudyTime",
        "Modality",
    ),
    *(
        "SeriesInstanceUID",
        "SeriesNumber",
        "SeriesDescription",
        "ProtocolName",
        "ImageType",
        "BodyPartExamined",
    ),
    *("SOPInstanceUID", "InstanceNumber", "FrameOfReferenceUID", "SeriesTime", "AcquisitionTime"),
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns", "NumberOfFrames"),
    *("EchoTime", "RepetitionTime", "InversionTime", "ScanningSequence", "EchoPulseSequence"),
    *("ContrastBolusAgent", "ContrastBolusAgentSequence"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
)
_NON_ANATOMICAL_IMAGE_TYPES = {
    *("LOCALIZER", "DIFFUSION", "ADC", "TRACEW", "PERFUSION", "SUB", "SUBTRACTION", "SCREEN SAVE", "MIP"),
    *("P", "PHASE", "T1 MAP", "T2 MAP", "T1_MAP", "T2_MAP"),
}
_MIN_SLICE_COUNT = 10


def read_headers(paths: Iterable[Path]) -> HeadersByPath:
    """Read the headers of the MR images among `paths`.

    Corrupt files are skipped, and are later detected as missing slices.
    """
    return {
        path: header
        for path, header in read_tags(paths, _TAGS)
        if header.get("Modality") == "MR" and "SeriesInstanceUID" in header and "Rows" in header
    }


def redact_patient_identifiers(text: str, header: Dataset) -> str:
    """Replace the patient name and ID of `header` with "x" in `text`, such as a series description."""
    name_parts = re.findall(r"[^\W_]{2,}", str(header.get("PatientName", "")))
    for identifier in filter(None, [str(header.get("PatientID", "")), *name_parts]):
        word_pattern = rf"(?<![^\W_]){re.escape(identifier)}(?![^\W_])"
        text = re.sub(
            re.escape(identifier) if len(identifier) > 3 or not identifier.isascii() else word_pattern,
            "x",
            text,
            flags=re.I,
        )
    return text


def _parse_numbers(value: Any, count: int) -> NDArray | None:
    """Convert `value` to `count` finite floats, or return None if that is impossible."""
    with suppress(ValueError, TypeError):
        numbers = np.array(value, float).reshape(count)
        return numbers if np.isfinite(numbers).all() else None
    return None


@dataclass(frozen=True, eq=False)
class _Frame:
    """One 2D image of a classic or multi-frame DICOM file."""

    path: Path
    header: Dataset
    index: int

    def get_numbers(self, group_keyword: str, keyword: str, count: int = 1) -> NDArray | None:
        """Return an attribute of this frame as `count` floats, or None if it is absent or invalid."""
        return _parse_numbers(get_frame_value(self.header, self.index, group_keyword, keyword), count)

    def get_time_ms(self, *attributes: tuple[str, str]) -> float:
        """Return the first valid value among `attributes`, which are (group, keyword) pairs, else 0."""
        return next(
            (
                float(values[0])
                for attribute in attributes
                if (values := self.get_numbers(*attribute)) is not None
            ),
            0.0,
        )

    @cached_property
    def position(self) -> NDArray | None:
        return self.get_numbers("PlanePositionSequence", "ImagePositionPatient", 3)

    @cached_property
    def normal(self) -> NDArray | None:
        axes = self.get_numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        return None if axes is None else np.cross(axes[:3], axes[3:])

    @cached_property
    def echo_ms(self) -> float:
        return self.get_time_ms(("MREchoSequence", "EffectiveEchoTime"), ("", "EchoTime"))

    @cached_property
    def image_types(self) -> set[str]:
        image_types = self.header.get("ImageType") or ()
        return {image_types} if isinstance(image_types, str) else set(image_types)

    def can_stack_with(self, other: "_Frame") -> bool:
        """Return whether `other` has the same orientation, size, image type and echo time."""
        is_parallel = self.normal is None or other.normal is None or abs(self.normal @ other.normal) > 0.999
        has_same_size = all(self.header.get(tag) == other.header.get(tag) for tag in ("Rows", "Columns"))
        has_same_type = (
            self.image_types & _NON_ANATOMICAL_IMAGE_TYPES == other.image_types & _NON_ANATOMICAL_IMAGE_TYPES
        )
        return bool(is_parallel and has_same_size and has_same_type and abs(self.echo_ms - other.echo_ms) < 2)


def _list_frames(path: Path, header: Dataset) -> list[_Frame]:
    frame_count = len(header.get("PerFrameFunctionalGroupsSequence") or ()) or 1
    return [_Frame(path, header, index) for index in range(frame_count)]


def _group_into_stacks(headers: HeadersByPath) -> list[list[_Frame]]:
    """Group the frames of a series into volumes, dropping duplicate slices and short stacks.

    A series may contain two echoes, a planning image, or a slice that was transferred twice. If every stack
    is short, the longest is returned.
    """
    stacks: list[list[_Frame]] = []
    seen_keys = set()
    for path, header in headers.items():
        first_frame, *other_frames = _list_frames(path, header)
        position = None if first_frame.position is None else tuple(first_frame.position.round(2))
        frame_key = (
            position,
            str(header.get("InstanceNumber")),
            first_frame.echo_ms,
            frozenset(first_frame.image_types),
        )
        if position is None or frame_key not in seen_keys:
            seen_keys.add(frame_key)
            if (
                stack := next((stack for stack in stacks if first_frame.can_stack_with(stack[0])), None)
            ) is None:
                stacks.append(stack := [])
            stack += [first_frame, *other_frames]
    return [stack for stack in stacks if len(stack) >= _MIN_SLICE_COUNT] or [max(stacks, key=len)]


def _is_gradient_echo(frame: _Frame) -> bool:
    return "GR" in f"{frame.header.get('ScanningSequence')} {frame.header.get('EchoPulseSequence')}"


def _infer_modality_from_timing(frame: _Frame) -> Modality | None:
    """Return T1, T2 or FLAIR from the echo, repetition and inversion times, or None."""
    echo_ms = frame.echo_ms
    repetition_ms = frame.get_time_ms(("MRTimingAndRelatedParametersSequence", "RepetitionTime"))
    inversion_ms = frame.get_time_ms(("MRModifierSequence", "InversionTimes"), ("", "InversionTime"))
    if not echo_ms or "EP" in str(frame.header.get("ScanningSequence", "")):
        return None
    if echo_ms > 70:
        return Modality.FLAIR if inversion_ms > 1500 else Modality.T2 if repetition_ms > 1800 else None
    is_t1_weighted = (
        echo_ms < 10
        if _is_gradient_echo(frame)
        else echo_ms < 30 and (repetition_ms < 900 or inversion_ms > 400)
    )
    return Modality.T1 if is_t1_weighted else None


def _compute_slice_gaps(frames: list[_Frame]) -> NDArray | None:
    """Return the distances in mm between adjacent slices, or None if their geometry is missing."""
    positions, normal = [frame.position for frame in frames], frames[0].normal
    if normal is None or any(position is None for position in positions):
        return None
    return np.diff(np.sort(np.array(positions) @ normal))


def _describe_spacing_error(frames: list[_Frame], gaps: NDArray | None) -> str:
    """Return the reason why `frames` are not an evenly spaced volume, or "" if they are one."""
    if len(frames) < 3:
        return ""
    if gaps is None:
        return "some of its slices have no position"
    median_gap = float(np.median(gaps))
    if gaps.min() < 0.01:
        return "it has several images at one position, like a time series or several echoes"
    if gaps.max() > 1.5 * gaps.min():
        return f"a slice is missing: one gap is {gaps.max():.1f} mm, and the usual is {median_gap:.1f} mm"
    return "its slices are unevenly spaced" if np.ptp(gaps) > 0.1 * median_gap else ""


def _build_acquisition(frames: list[_Frame], gaps: NDArray | None) -> Acquisition:
    first_frame, time = frames[0], None
    with suppress(ValueError):
        text = str(first_frame.header.get("AcquisitionTime") or first_frame.header.get("SeriesTime") or "")
        time = datetime.time.fromisoformat(text.replace(":", "")[:6])
    pixel_spacing, is_derived = (
        first_frame.get_numbers("PixelMeasuresSequence", "PixelSpacing", 2),
        "DERIVED" in first_frame.image_types,
    )
    if gaps is None or not gaps.size or pixel_spacing is None or first_frame.normal is None:
        return Acquisition(time=time, is_derived=is_derived)
    slice_spacing_mm = float(np.median(gaps))
    in_plane_extents = pixel_spacing * [int(first_frame.header.get(tag) or 0) for tag in ("Rows", "Columns")]
    min_extent_mm = float(min(slice_spacing_mm * len(frames), *in_plane_extents))
    return Acquisition(
        int(np.abs(first_frame.normal).argmax()), slice_spacing_mm, min_extent_mm, time, is_derived
    )


def _has_agent_tag(frame: _Frame) -> bool:
    """Return whether the tags of `frame` state that contrast agent was administered."""
    administered = get_frame_value(
        frame.header, frame.index, "ContrastBolusUsageSequence", "ContrastBolusAgentAdministered"
    )
    agent = str(frame.header.get("ContrastBolusAgent") or "").strip().casefold()
    return (
        administered == "YES"
        if administered
        else agent not in ("", "no", "none") or bool(frame.header.get("ContrastBolusAgentSequence"))
    )


@dataclass(frozen=True)
class Series:
    """An `ImageSource` for one volume of a DICOM series."""

    name: str
    """The series number and redacted description."""
    paths: tuple[Path, ...]
    slice_count: int
    acquisition: Acquisition
    is_anatomical: bool
    """False if the headers indicate a localiser, a parameter map, a T2* or another body part."""
    modality: Modality | None
    is_modality_from_description: bool
    """Whether the description names a modality. If not, `modality` is inferred from the timing parameters."""
    has_contrast: bool | None
    """Whether the description states that contrast agent was used; None if it does not mention it."""
    has_agent_tag: bool
    """Only a hint, because some scanners set the contrast agent tag on every series of a study."""
    spacing_error: str
    """The reason why the slices are not an evenly spaced volume, or ""."""

    @classmethod
    def from_headers(cls, headers: HeadersByPath) -> list["Series"]:
        """Create one `Series` for each volume in `headers`, which belong to one DICOM series."""
        stacks = _group_into_stacks(headers)
        volumes = [cls._from_frames(stack) for stack in stacks]
        if len(volumes) == 1:
            return volumes
        has_distinct_echoes = len({round(stack[0].echo_ms) for stack in stacks}) == len(stacks)
        suffixes = [
            f"TE {stack[0].echo_ms:.0f} ms" if has_distinct_echoes else f"part {number}"
            for number, stack in enumerate(stacks, 1)
        ]
        return [
            replace(series, name=f"{series.name} ({suffix})")
            for series, suffix in zip(volumes, suffixes, strict=True)
        ]

    @classmethod
    def _from_frames(cls, frames: list[_Frame]) -> "Series":
        first_frame, header, gaps = frames[0], frames[0].header, _compute_slice_gaps(frames)
        description = str(header.get("SeriesDescription") or header.get("ProtocolName") or "")
        tokens = names.tokenize_name(description)
        description_modality, timing_modality = (
            names.infer_modality(tokens),
            _infer_modality_from_timing(first_frame),
        )
        if description_modality is Modality.T2 and timing_modality is Modality.FLAIR:
            description_modality = timing_modality
        is_false_t2 = description_modality is Modality.T2 and (
            0 < first_frame.echo_ms < 45 or _is_gradient_echo(first_frame)
        )
        is_other_body_part = names.is_spine_body_part(str(header.get("BodyPartExamined") or ""))
        is_other_scan = (
            first_frame.image_types & _NON_ANATOMICAL_IMAGE_TYPES
            or names.is_other_scan(tokens)
            or len(frames) < _MIN_SLICE_COUNT
        )
        is_anatomical = not (is_other_scan or is_false_t2 or is_other_body_part)
        redacted_description = redact_patient_identifiers(description, header)
        return cls(
            name=sanitize_text(f"{header.get('SeriesNumber') or 0}: {redacted_description}".strip()),
            paths=tuple(dict.fromkeys(frame.path for frame in frames)),
            slice_count=len(frames),
            acquisition=_build_acquisition(frames, gaps),
            is_anatomical=is_anatomical,
            modality=(description_modality or timing_modality) if is_anatomical else None,
            is_modality_from_description=description_modality is not None,
            has_contrast=names.infer_contrast(tokens),
            has_agent_tag=_has_agent_tag(first_frame),
            spacing_error=_describe_spacing_error(frames, gaps),
        )

    def read(self) -> nifti.Image:
        """Read the volume. Errors name no path, because exports are often named after the patient.

        Raises:
            CfciError: If the slices are unevenly spaced or corrupt, or do not form one 3D volume.
        """
        if self.spacing_error:  # dcm2niix would stretch the remaining slices over a gap and exit with 0
            raise CfciError(f"Cannot read series {self.name}: {self.spacing_error}")
        image = read_volume(self.paths)
        if image is None or self.slice_count not in image.volume.grid.shape:
            raise CfciError(
                f"Cannot read series {self.name}: its files are damaged, or are not one 3D volume"
            )
        return image
