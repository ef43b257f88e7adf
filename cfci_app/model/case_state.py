"""State of one open case.

A job keeps a reference to the `CaseState` that it was submitted for, so its result is never assigned to
another case.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from psygnal import SignalInstance

from cfci_app.model.case_session import CaseSession
from cfci_app.model.layers import Layer
from cfci_app.model.result_item import ResultItem, Surfaces
from cfci_app.model.signals import Evented
from cfci_core.cases.case import Case
from cfci_core.cases.options import Options, Transforms
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.geometry import Box, Volume
from cfci_core.measure.tracking import TrackedLesion

Index = tuple[int, int, int]
MAX_COLUMNS = 8


@dataclass(eq=False)
class CaseState(Evented):
    """Observable state of an open case: its scans, display layers, reference labels and session."""

    case: Case
    session: CaseSession = field(default_factory=CaseSession)
    reference: ResultItem | None = None
    reference_error: CfciError | None = None
    layers: Mapping[str, Layer] = field(default_factory=dict)
    windows: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Intensities displayed as black and white, for the layers whose contrast the user changed."""
    brain_mask: Volume | None = None
    """Mask used to skull-strip raw scans, on the case's grid."""
    mask_item: ResultItem | None = None
    """The brain mask as an editable label map, created when it is first edited."""
    editing_mask: bool = False
    transforms: Transforms = field(default_factory=dict)
    """Transforms applied to the scans in `layers`."""
    images: Mapping[str, Volume] = field(default_factory=dict)
    """Additional images in their original units, in the case's world space. Each also has a layer."""
    focus: Box | None = None
    """Bounding box of the tumour when first displayed. It stays fixed so that edits do not move the views."""
    tracked_lesions: tuple[TrackedLesion, ...] = ()
    """Tracked lesions of a follow-up visit, with centres in the world space of this case's grid."""
    brain_surface: Surfaces | None = None
    options: Options = field(default_factory=Options)
    """Options that the user enabled for this case only."""
    imported_paths: tuple[Path, ...] = ()
    """Files imported in addition to the case's files. Exports must not overwrite them."""

    @property
    def result(self) -> Result | None:
        """The displayed result, if any."""
        return self.session.displayed_item.result if self.session.displayed_item else None

    @property
    def edit_target(self) -> ResultItem | None:
        """Item that the editing tools modify: the brain mask or the displayed result."""
        return self.mask_item if self.editing_mask else self.session.displayed_item

    @property
    def columns(self) -> tuple[ResultItem, ...]:
        """Items shown in side-by-side layouts, with the reference first; at most `MAX_COLUMNS`."""
        return (*filter(None, [self.reference]), *self.session.side_by_side_items)[:MAX_COLUMNS]

    def find_nearest_voxel(self, world: ArrayLike) -> Index:
        """Return the index of the voxel nearest to `world` (RAS millimetres), clamped to the grid."""
        grid = self.case.grid
        x, y, z = np.rint(grid.to_index(world)).clip(0, np.subtract(grid.shape, 1)).astype(int).tolist()
        return x, y, z

    def get_signals(self, *fields: str) -> list[SignalInstance]:
        """Return the change signals of the named fields.

        Args:
            *fields: Field names of this class, `CaseSession` or `ResultItem`. A `ResultItem` field gives its
                signal on every item, plus the signals that fire when items are added or removed.
        """
        signals = []
        for name in fields:
            if name in ResultItem.__dataclass_fields__:
                items = filter(None, [*self.session.result_items, self.reference, self.mask_item])
                signals += [
                    self.session.events.result_items,
                    self.events.mask_item,
                    *(item.events[name] for item in items),
                ]
            else:
                signals.append(
                    (self.session if name in CaseSession.__dataclass_fields__ else self).events[name]
                )
        return signals
