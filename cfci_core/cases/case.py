"""One visit's scans, loaded into memory."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.scan import Scan
from cfci_core.errors import CfciError, Remedy
from cfci_core.geometry import Grid, Volume
from cfci_core.io.images import ImageFile, ImageSource
from cfci_core.modality import Modality, has_sufficient_modalities

SYNTHETIC_MARKER_NAME = "SYNTHETIC.txt"
"""Name of the file that marks a case directory as generated data rather than a real patient."""


@dataclass(frozen=True, eq=False)
class Case:
    """The scans of one visit that could be read."""

    files: CaseFiles
    scans: Mapping[Modality, Scan]
    scan_errors: Mapping[Modality, str] = field(default_factory=dict)
    """For each modality that exists but is unusable, the reason: it is unreadable or ambiguous."""

    @property
    def name(self) -> str:
        """The case's name, which output files are named after."""
        return self.files.name

    @property
    def is_synthetic(self) -> bool:
        """Whether the case is generated data rather than a real patient."""
        return (self.files.directory / SYNTHETIC_MARKER_NAME).exists()

    @property
    def anchor_modality(self) -> Modality:
        """The modality of `anchor`: T1ce if present, else that of the first scan."""
        return Modality.T1CE if Modality.T1CE in self.scans else next(iter(self.scans))

    @property
    def anchor(self) -> Scan:
        """The scan that defines the grid of results: T1ce, if present."""
        return self.scans[self.anchor_modality]

    @property
    def grid(self) -> Grid:
        """The anchor scan's grid."""
        return self.anchor.volume.grid

    @property
    def missing_modalities(self) -> tuple[Modality, ...]:
        """The modalities that have neither a scan nor an entry in `scan_errors`."""
        return tuple(
            modality
            for modality in Modality
            if modality not in self.scans and modality not in self.scan_errors
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages about input irregularities that did not prevent loading, with the modalities affected."""
        modalities_by_note: dict[str, list[str]] = {}
        for modality, scan in self.scans.items():
            for note in scan.notes:
                modalities_by_note.setdefault(note, []).append(modality)
        return tuple(f"{', '.join(modalities)}: {note}." for note, modalities in modalities_by_note.items())

    @property
    def digests(self) -> dict[str, str]:
        """Each scan's digest, keyed by modality name."""
        return {modality.value: scan.digest for modality, scan in self.scans.items()}

    def apply_transforms(self, transforms: Mapping[Modality, ArrayLike]) -> "Case":
        """Return a copy with scans moved in world space. Only affines change; nothing is resampled.

        Args:
            transforms: A 4×4 matrix on RAS millimetres for each modality to move.
        """
        scans = dict(self.scans)
        for modality, transform in transforms.items():
            volume = scans[modality].volume
            transformed = Volume(volume.data, volume.grid.apply_transform(np.asarray(transform)))
            scans[modality] = replace(scans[modality], volume=transformed)
        return replace(self, scans=scans)

    def require_scans(self, *, allow_missing: bool = False) -> None:
        """Check that the case has the scans that segmentation needs.

        Args:
            allow_missing: Accept any set that includes FLAIR, or all three other modalities.

        Raises:
            CfciError: If a scan is unreadable or ambiguous, or a required scan is missing.
        """
        problems, remedies = list(self.scan_errors.values()), [Remedy.CHOOSE_SCANS]
        is_sufficient = has_sufficient_modalities(self.scans.keys() | self.scan_errors.keys())
        if self.missing_modalities and not (allow_missing and is_sufficient):
            problems.append(
                f"No {' or '.join(self.missing_modalities)} scan was found in {self.files.display_location}."
            )
            if unused_names := [
                source.name
                for source in self.files.sources
                if source not in self.files.selected_sources.values()
            ]:
                problems[-1] += f" Not used: {', '.join(unused_names[:6])}."
            if not is_sufficient:
                problems[-1] += " Without FLAIR, all three other scans are needed."
            elif not self.scan_errors:
                remedies.insert(0, Remedy.ALLOW_MISSING)
        if problems:
            raise CfciError("\n".join(problems), *remedies)


def _read_scan(source: ImageSource) -> Scan | str:
    """Return the scan, or the error message if `source` cannot be read."""
    try:
        return Scan.from_image(source.name, source.read())
    except CfciError as error:
        return f"{error}."


def read_case(files: CaseFiles) -> Case:
    """Read the selected scans of `files` in parallel.

    Unreadable and ambiguous scans are recorded in `Case.scan_errors` instead of raising, so that the others
    can still be viewed. `Case.require_scans` checks whether the case can be segmented.
    """
    selected_sources = files.selected_sources
    with ThreadPoolExecutor() as pool:
        scans_or_errors = dict(
            zip(selected_sources, pool.map(_read_scan, selected_sources.values()), strict=True)
        )
    scan_errors = {
        modality: message for modality, message in scans_or_errors.items() if isinstance(message, str)
    }
    for modality, candidates in files.candidates.items():
        if len(candidates) > 1:
            candidate_names = " and ".join(source.name for source in candidates)
            scan_errors[modality] = f"{candidate_names} seem to be the {modality} scans of different visits."
    return Case(
        files,
        {modality: scan for modality, scan in scans_or_errors.items() if isinstance(scan, Scan)},
        scan_errors,
    )


def read_brain_mask(path: Path) -> Volume:
    """Read the image at `path` as a boolean volume that is true where the image is positive."""
    mask = ImageFile(path).read().volume
    return Volume(mask.data > 0, mask.grid)
