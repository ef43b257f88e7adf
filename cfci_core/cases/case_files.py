"""The locations of a case's scans, before any voxels are read."""

import datetime
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from cfci_core.io.files import get_file_stamp
from cfci_core.io.images import ImageSource
from cfci_core.labels import Convention, LabelMapping
from cfci_core.modality import Modality


@dataclass(frozen=True)
class AssignedVisit:
    """The subject and the position that the user gave a case. It takes precedence over dates and names."""

    subject_key: tuple[str, str]
    """The subject's name, and the scope that distinguishes it from other subjects of that name."""
    index: int


@dataclass(frozen=True)
class CaseFiles:
    """The image sources, label file and metadata that discovery assigned to one case."""

    name: str
    directory: Path
    candidates: Mapping[Modality, tuple[ImageSource, ...]]
    """The sources for each modality. More than one means that the user must select."""
    other_sources: tuple[ImageSource, ...] = ()
    """Further images that the user can select from, including those with no recognised modality."""
    label_path: Path | None = None
    """Path of the reference label file, if there is one."""
    label_mapping: LabelMapping | None = None
    """The label for each value in the label file, if the data set's layout implies it."""
    convention: Convention | None = None
    """The label file's convention as specified by the user. It takes precedence over `label_mapping`."""
    selection_reasons: Mapping[Modality, str] = field(default_factory=dict)
    """For each modality that had several candidates, why its source was selected."""
    needs_classification: bool = False
    """Whether names and DICOM tags left the modalities ambiguous. `workflows.series_selection` then
    classifies the images."""
    date: datetime.date | None = None
    """The visit's date, if known. It is used to order visits, and is never written to any output."""
    details: Mapping[str, str] = field(default_factory=dict)
    """The "subject" and "time_point", where known."""
    possibly_treated: bool = False
    """Whether this is known to be a later visit than the patient's first."""
    base_name: str = ""
    """The name before a prefix was added to make it unique."""
    study_code: str = ""
    """The pseudonymous code of the DICOM study; empty for other formats."""
    assigned_visit: AssignedVisit | None = None
    conflicting_sources: Mapping[Modality, tuple[ImageSource, ...]] = field(default_factory=dict)
    """The files of each modality whose name several files have, if another modality has none."""

    @property
    def display_location(self) -> str:
        """The case's location for messages; never a DICOM path, which may contain the patient's name."""
        return f"the DICOM study {self.name}" if self.study_code else str(self.directory)

    @property
    def key(self) -> tuple[str, str]:
        """An identifier that does not depend on which ancestor directory was searched."""
        if self.study_code:
            return self.study_code, ""
        return str(self.directory.resolve()), self.base_name or self.name

    @property
    def selected_sources(self) -> dict[Modality, ImageSource]:
        """The source of each modality that has exactly one candidate."""
        return {
            modality: sources[0]
            for modality in Modality
            if len(sources := self.candidates.get(modality, ())) == 1
        }

    @property
    def sources(self) -> list[ImageSource]:
        """All image sources without duplicates, the candidates first."""
        candidates = [source for modality in Modality for source in self.candidates.get(modality, ())]
        return list(dict.fromkeys([*candidates, *self.other_sources]))

    @property
    def paths(self) -> list[Path]:
        """The paths of all input files, which must never be overwritten."""
        paths = [path for source in self.sources for path in source.paths]
        return [*paths, self.label_path] if self.label_path else paths

    def compute_stamp(self) -> str:
        """Return a hash that changes when a selected file is modified or moved, or the selection changes."""
        source_stamps = [
            (modality.value, source.name, [get_file_stamp(path) for path in source.paths])
            for modality, source in self.selected_sources.items()
        ]
        return hashlib.sha256(repr(source_stamps).encode(errors="replace")).hexdigest()[:32]

    def with_selection(self, selection: Mapping[Modality, ImageSource | None]) -> "CaseFiles":
        """Return a copy with the user's assignment of sources to modalities.

        Args:
            selection: The source for each modality to change, or None to omit that modality. A selected
                source is removed from the candidates of every other modality.
        """
        candidates = {
            modality: tuple(source for source in sources if source not in selection.values())
            for modality, sources in self.candidates.items()
        }
        candidates |= {modality: (source,) if source else () for modality, source in selection.items()}
        reasons = {
            modality: reason
            for modality, reason in self.selection_reasons.items()
            if candidates[modality] == self.candidates[modality]
        }
        other_sources = tuple(dict.fromkeys([*self.other_sources, *self.sources]))
        return replace(
            self,
            candidates=candidates,
            other_sources=other_sources,
            selection_reasons=reasons,
            needs_classification=False,
        )

    @property
    def missing_modalities(self) -> tuple[Modality, ...]:
        """The modalities that have no candidate."""
        return tuple(modality for modality in Modality if not self.candidates.get(modality))

    def with_name(self, name: str) -> "CaseFiles":
        """Return a copy whose output files are called `name`. Its `key` stays the same."""
        return replace(self, name=name, base_name=self.base_name or self.name)

    def with_convention(self, convention: Convention | None) -> "CaseFiles":
        """Return a copy with the label `convention` set, or this object if `convention` is None."""
        return replace(self, convention=convention) if convention else self
