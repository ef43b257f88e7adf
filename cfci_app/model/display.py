"""Display settings. All views observe one `DisplaySettings` instance, which keeps them in sync."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum

from cfci_app.model.signals import Evented
from cfci_core.cases.result import Result
from cfci_core.labels import COLOUR_BLIND_COLOURS, PAPER_COLOURS, Colour, Label, Region
from cfci_core.measure.atlas import Atlas
from cfci_core.modality import Modality


class Plane(IntEnum):
    """Anatomical slice plane. The value is the index of the RAS axis normal to the plane."""

    AXIAL = 2
    CORONAL = 1
    SAGITTAL = 0

    @property
    def axes(self) -> tuple[int, int]:
        """Indices of the RAS axes that are horizontal and vertical on screen."""
        horizontal, vertical = (axis for axis in range(3) if axis != self)
        return horizontal, vertical


class Layout(StrEnum):
    """Arrangement of the views. The value is its label, and is stored in the preferences."""

    FOUR = "Four views"
    MODALITIES = "All modalities"
    LIGHT_BOX = "Light box"
    VISITS = "Follow-up"
    COMPARE_ONE = "One plane"
    COMPARE_THREE = "Three planes"
    COMPARE_3D = "3D"

    @property
    def is_comparison(self) -> bool:
        """Whether the layout shows several results side by side."""
        return self.name.startswith("COMPARE")

    @property
    def is_persistent(self) -> bool:
        """Whether the layout is valid for any case, and therefore persists when another case is opened."""
        return not self.is_comparison and self is not Layout.VISITS


class Overlay(StrEnum):
    """Quantity drawn over the scans. The value is its label."""

    LABELS = "Labels"
    UNCERTAINTY = "Uncertainty"
    ERRORS = "Errors against the reference"
    DIFFERENCE = "Difference to another result"
    AGREEMENT = "How many models agree"
    CHANGE = "Change since the last visit"
    SELECTION = "SCFF selection weight"


class Fusion(StrEnum):
    """Method of combining a scan with the anchor scan that it was registered to."""

    NONE = "Off"
    CHECKERBOARD = "Checkerboard"
    BLEND = "Blend"


@dataclass(eq=False)
class DisplaySettings(Evented):
    """Display settings shared by all views."""

    layer: str = Modality.T1CE
    colour_layer: str = ""
    """Name of the layer drawn with a colour map over `layer`, or "" for none."""
    zoom: float = 1
    frame_tumour: bool = True
    """Whether layouts with many views zoom to the tumour instead of the whole head."""
    pan: Mapping[Plane, tuple[float, float]] = field(default_factory=dict)
    """Pan offset in millimetres along each plane's (horizontal, vertical) axes."""
    layout: Layout = Layout.FOUR
    plane: Plane = Plane.AXIAL
    """Active plane: the target of keyboard commands, and the plane of single-plane layouts."""
    fusion: Fusion = Fusion.NONE
    overlay: Overlay = Overlay.LABELS
    region: Region = Region.WT
    """Region shown by the difference, error and agreement overlays."""
    selection: str = ""
    """Name of the SCFF weight map shown by `Overlay.SELECTION`."""
    labels_on: bool = True
    hidden_labels: frozenset[Label] = frozenset()
    outlined_labels: frozenset[Label] = frozenset()
    opacity: Mapping[Label, float] = field(default_factory=lambda: dict.fromkeys(PAPER_COLOURS, 0.4))
    colour_blind: bool = False
    neurological: bool = False
    crosshair: bool = True
    reference: bool = True
    brain_mask: bool = True
    diameters: bool = True
    atlas: Atlas | None = None
    """Atlas whose region outlines are drawn, if any."""
    flicker: bool = False
    cutaway: bool = True
    cortex: bool = True
    cortex_opacity: float = 1
    surface_opacity: Mapping[Label, float] = field(
        default_factory=lambda: dict.fromkeys(PAPER_COLOURS, 1.0) | {Label.ET: 0.8, Label.ED: 0.35}
    )

    def is_mirrored(self, plane: Plane) -> bool:
        """Return whether the horizontal axis of `plane` increases towards the left of the screen.

        Radiological views show the patient's right on the left. The sagittal view always shows anterior on
        the left.
        """
        return plane is Plane.SAGITTAL or not self.neurological

    def resolve_region(self, results: Iterable[Result]) -> Region:
        """Return `region` if all `results` define it, else WT."""
        return self.region if all(self.region in result.regions for result in results) else Region.WT

    @property
    def colours(self) -> dict[Label, Colour]:
        """RGB colour of each label in the active palette."""
        return COLOUR_BLIND_COLOURS if self.colour_blind else PAPER_COLOURS
