"""The provenance of a result, which is stored with every saved copy of it."""

from cfci_core.cases.annotations import Line, ManualDiameters
from cfci_core.cases.calibration import Calibration, InputKind
from cfci_core.cases.candidates import Candidate
from cfci_core.cases.midline import Midline
from cfci_core.cases.options import AppliedOptions, Matrix, Transforms
from cfci_core.modality import Modality
from cfci_core.schema import Schema


class ModelInfo(Schema):
    """The identity of the model that produced a result, or only the name of another source of labels."""

    name: str
    sha256: str = ""
    provenance: str = ""
    scope: str = ""
    credit: str = ""
    has_cavity_output: bool = False
    """Whether the model marks resection cavities, so that its labels depend on the post-treatment flag."""


class Provenance(Schema):
    """The model, inputs, settings and messages of a result, and the user's measurements on it."""

    model: ModelInfo
    inputs: dict[str, str]
    """Each scan's digest."""
    scans: dict[Modality, str] = {}
    """Each scan's file name or series name."""
    details: dict[str, str] = {}
    """The "subject" and "time_point", where known."""
    settings: AppliedOptions | None = None
    """None unless a single model produced the result."""
    device: str = ""
    precision: str = ""
    seconds: float | None = None
    warnings: tuple[str, ...] = ()
    """Conditions that may make the result wrong."""
    notes: tuple[str, ...] = ()
    """Routine processing steps that were applied."""
    transforms: Transforms = {}
    """For each registered scan, the matrix from its world coordinates to the result's, in RAS millimetres."""
    trained_on: bool | None = None
    """Whether these exact scans were in the model's training set. None if the model card does not record
    it."""
    whole_tumour_only: bool = False
    """Whether subregions were not distinguished, for example without T1ce. Read it through
    `Result.regions`."""
    enhancement_in_doubt: bool = False
    """Whether the tumour may be non-enhancing, in which case ET's volume interval extends to 0."""
    candidates: tuple[Candidate, ...] = ()
    """The doubtful findings that the model left out of the labels. Read them through `Result.candidates`."""
    midline: Midline | None = None
    calibration: Calibration | None = None
    input_kind: InputKind = InputKind.CURATED
    unmeasured_input: str | None = None
    """The reason why no estimate applies to these scans, regardless of the calibration."""
    to_mni: Matrix | None = None
    """Affine registration from the result's RAS millimetres to MNI152 coordinates."""
    own_diameters: tuple[ManualDiameters, ...] = ()
    rulers: tuple[Line, ...] = ()
