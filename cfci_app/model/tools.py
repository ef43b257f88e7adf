"""The active editing tool and its settings."""

from dataclasses import dataclass
from enum import StrEnum

from cfci_app.model.case_state import CaseState
from cfci_app.model.display import Plane
from cfci_app.model.signals import Evented
from cfci_core.cases.annotations import Line
from cfci_core.labels import Label


class Tool(StrEnum):
    """Mouse tool of the slice views. The value is its label."""

    CROSSHAIR = "Crosshair"
    BRUSH = "Brush"
    ERASER = "Eraser"
    SMART = "Smart brush"
    BALL = "Ball"
    SCRIBBLE = "Scribble"
    POLYGON = "Polygon"
    CONTOUR = "Contour"
    PIECE = "Piece"
    RULER = "Ruler"

    @property
    def is_round(self) -> bool:
        """Whether the tool paints with a circular or spherical brush of `EditTools.radius_mm`."""
        return self in (Tool.BRUSH, Tool.ERASER, Tool.SMART, Tool.BALL, Tool.SCRIBBLE)

    @property
    def marks_slice_reviewed(self) -> bool:
        """Whether an edit with this tool marks the whole slice as reviewed."""
        return self not in (Tool.BALL, Tool.SCRIBBLE, Tool.PIECE)


BRUSH_RADIUS_RANGE_MM = (0.5, 30.0)


@dataclass(frozen=True)
class Slice:
    """One slice of an open case."""

    case_state: CaseState
    plane: Plane
    index: int


@dataclass(eq=False)
class EditTools(Evented):
    """Observable settings of the editing tools, and the state of the gesture in progress."""

    tool: Tool = Tool.CROSSHAIR
    label: Label = Label.ED
    only_over: Label | None = None
    radius_mm: float = 3.0
    tolerance: float = 0.1
    """Smart brush's maximum intensity difference from its centre, as a fraction of the automatic window."""
    intensity_range: tuple[float, float] | None = None
    """Intensity range of the smart brush. If set, it overrides `tolerance`."""
    label_to_replace: Label = Label.ET
    min_component_ml: float = 0.1
    line: Line | None = None
    """Ruler or diameter whose second endpoint is being dragged."""
    preview_status: str = ""
    """Status text of the preview being computed, or ""."""
    active_slice: Slice | None = None
    """Slice of the stroke or polygon in progress. While it is set, only the user may move the cursor."""
    vertices: tuple[tuple[float, float], ...] = ()
    """Vertices of the polygon or contour in progress, as in-plane voxel coordinates."""
