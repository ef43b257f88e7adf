"""Requests to the worker process, and its responses."""

from dataclasses import dataclass, field
from pathlib import Path

from numpy.typing import NDArray

from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cases.result import Result
from cfci_core.geometry import Volume
from cfci_core.modality import Modality
from cfci_core.models.description import ModelDescription


@dataclass(frozen=True)
class WarmUp:
    """Request to load the model and preprocess the case in advance. The response is `WarmUpResponse`."""

    model: Path
    device: str
    source: CaseFiles | None = None
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class CaseRequest:
    """Base class of requests that need a preprocessed case and a model."""

    source: CaseFiles
    model: Path
    device: str
    options: Options = field(default_factory=Options)
    digests: dict[str, str] | None = None
    """Digests of the displayed scans. The worker rejects the request if the files no longer match."""


class Segment(CaseRequest):
    """Request to segment a case without MNI localisation. The response is `SegmentResponse`."""


class SegmentAndLocate(Segment):
    """Request to segment a case and locate it in MNI space, for cases that are not on screen."""


@dataclass(frozen=True, kw_only=True)
class Locate(CaseRequest):
    """Request to register a case to MNI space. The response is the transform, or None."""

    tumour: Volume


@dataclass(frozen=True, kw_only=True)
class SegmentOccluded(CaseRequest):
    """Request to segment with one modality or SCFF occluded. The response is `SegmentResponse`."""

    occluded_modality: Modality | None
    """Modality to occlude. None fixes SCFF's selection weights at 0.5 instead."""


class Preprocess(CaseRequest):
    """Request to preprocess a case. The response is `PreprocessResponse`."""


class ComputeSelectionWeights(CaseRequest):
    """Request for SCFF's selection weights. The response maps names to weight volumes."""


class Score(CaseRequest):
    """Request to segment a case and score it against its reference. The response is `CaseScores`."""


@dataclass(frozen=True)
class ResolveSeries:
    """Request to select a case's series from their image content. The response is `CaseFiles`."""

    source: CaseFiles


@dataclass(frozen=True)
class Propagate:
    """Request to propagate manual corrections. The response is the new label map."""

    source: CaseFiles
    result: Result
    corrected: NDArray
    checked: NDArray


@dataclass(frozen=True)
class RegisterVisits:
    """Request to register visits. The response is each visit's result and transform to the first visit."""

    visits: tuple[tuple[CaseFiles, Result | None, Options], ...]
    model: Path
    device: str


@dataclass(frozen=True)
class FineTune:
    """Request to fine-tune a model. The response is `BeforeAfterScores`."""

    sources: tuple[CaseFiles, ...]
    reference_directory: Path
    """Results directory that holds the reference labels."""
    model: Path
    device: str
    minutes: float
    output_directory: Path
    """Output directory of the run. Its name becomes the name of the new model."""
    cache_directory: Path


Request = WarmUp | ResolveSeries | Propagate | FineTune | RegisterVisits | CaseRequest


@dataclass(frozen=True)
class PreprocessResponse:
    """Registration transform of each scan, and the brain mask that preprocessing used."""

    digests: dict[str, str]
    transforms: dict[Modality, NDArray]
    brain_mask: Volume


@dataclass(frozen=True)
class WarmUpResponse:
    """Response to `WarmUp`."""

    device: str
    """Display name of the device."""
    cpu_fallback_reason: str
    preprocessing: PreprocessResponse | None
    """Set only if preprocessing changed the case, as it does for raw scans."""


@dataclass(frozen=True)
class SegmentResponse:
    """Response to a segmentation request."""

    result: Result
    model_description: ModelDescription
    preprocessing: PreprocessResponse | None


@dataclass(frozen=True)
class Stop:
    """Message that aborts the running request at its next stage."""


@dataclass(frozen=True)
class ProgressUpdate:
    """Progress of the running request: the stage name and the completed fraction, from 0 to 1."""

    stage: str
    fraction: float


@dataclass(frozen=True)
class Response:
    """Final message of a request: its value or its error. Both are None if the request was stopped."""

    value: object = None
    error: Exception | None = None
