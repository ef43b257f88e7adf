"""The outcome of a failed input check."""

from dataclasses import dataclass

from cfci_core.cases.case import Case
from cfci_core.modality import Modality


@dataclass(frozen=True)
class Finding:
    """A failed input check."""

    text: str
    """The message for the user."""
    invalid_modalities: tuple[Modality, ...] = ()
    """The scans that must not be used as they are. If empty, the finding is only a warning."""
    is_swap: bool = False
    """Whether the two scans in `invalid_modalities` appear to be swapped."""


def format_scan_names(case: Case, *modalities: Modality) -> str:
    """Return `modalities` with their scans' names, as in "T1 (a.nii) and T2 (b.nii)"."""
    return " and ".join(f"{modality} ({case.scans[modality].name})" for modality in modalities)
