"""Analysis of single scans before alignment: head size, brain estimate and presence of a skull."""

from functools import cache

import numpy as np

from cfci_core.cases.case import Case
from cfci_core.cases.scan import MAX_BRAIN_VOLUME_ML
from cfci_core.errors import CfciError, Remedy
from cfci_core.geometry import Volume
from cfci_core.modality import Modality
from cfci_core.preprocess.brain_mask import estimate_brain, has_skull
from cfci_core.preprocess.coarse import subtract_background

_MIN_BRAIN_ML = 250


class ScanAnalysis:
    """Lazily computed, cached background-subtracted images and brain estimates, by modality."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.get_image = get_image = cache(lambda modality: subtract_background(case.scans[modality]))
        self.get_estimate = cache(lambda modality: estimate_brain(get_image(modality)))

    def list_scans_with_skull(self) -> list[Modality]:
        """Return the modalities whose scans are not skull-stripped.

        A scan with the same foreground volume as the anchor scan was processed like it, so the anchor scan's
        brain estimate is reused.
        """
        anchor, modalities = self.case.anchor, []
        for modality, scan in self.case.scans.items():
            matches_anchor = abs(scan.foreground_ml / anchor.foreground_ml - 1) < 0.05
            tested_modality = self.case.anchor_modality if matches_anchor else modality
            is_clearly_unstripped = (
                scan.foreground.background is None or scan.foreground_ml > MAX_BRAIN_VOLUME_ML
            )
            if is_clearly_unstripped or has_skull(
                self.case.scans[tested_modality], self.get_estimate(tested_modality)
            ):
                modalities.append(modality)
        return modalities

    def require_brain_mask(self, modality: Modality) -> Volume:
        """Return the predicted brain mask of the `modality` scan.

        Raises:
            CfciError: The mask is smaller than `_MIN_BRAIN_ML`.
        """
        brain = self.get_estimate(modality).filled_mask
        if np.count_nonzero(brain.data) * brain.grid.voxel_ml < _MIN_BRAIN_ML:
            name = self.case.scans[modality].name
            raise CfciError(f"No brain was found in {name}.", Remedy.CHOOSE_SCANS, Remedy.PROVIDE_BRAIN_MASK)
        return brain


def validate_head_sizes(case: Case) -> None:
    """Raise `CfciError` if a scan's foreground is too small or too large for a brain or head."""
    for scan in case.scans.values():
        if scan.foreground_ml < _MIN_BRAIN_ML or scan.cropped_volume.grid.extent.max() > 600:
            size = "×".join(f"{length_mm:.4g}" for length_mm in scan.cropped_volume.grid.extent)
            raise CfciError(
                f"The foreground of {scan.name} measures {size} mm and {scan.foreground_ml:.0f} mL; "
                f"expected a brain or head of at least {_MIN_BRAIN_ML} mL and at most 600 mm across. "
                f"Check the voxel size and units in its header."
            )
