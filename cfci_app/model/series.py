"""State of the series browser."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from PySide6.QtGui import QImage

from cfci_app.model.case_state import CaseState
from cfci_app.model.signals import Evented
from cfci_core.io.images import ImageSource


@dataclass(eq=False)
class SeriesBrowserState(Evented):
    """Thumbnails and preview of a case's series."""

    thumbnails: Mapping[ImageSource, QImage | str] = field(default_factory=dict)
    """Thumbnail of each series read so far, or the error message if it is unreadable."""
    preview: CaseState | None = None
    """One series opened as a separate case, with a single layer named after the series."""
