"""Batch segmentation into one directory. A failed case does not stop the batch, and a rerun resumes it."""

__lazy_modules__ = ["cfci_core.export.dicom_seg", "cfci_core.export.preparation"]

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cfci_core.cases.case import Case, read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError, Remedy
from cfci_core.export.dicom_seg import write_dicom_seg
from cfci_core.export.images import MapKind, get_map_paths, get_prepared_paths, write_maps, write_prepared
from cfci_core.export.mni import write_in_mni
from cfci_core.export.preparation import write_preparation_image
from cfci_core.export.record import Status, StoredRecord
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import build_table_row, read_volumes_table, update_volumes_table
from cfci_core.inference.segmenter import Segmenter
from cfci_core.io import files
from cfci_core.labels import Convention
from cfci_core.measure.atlas import Atlas
from cfci_core.preprocess.prepare import PreparedCase, prepare
from cfci_core.workflows.distributed import ProcessShard
from cfci_core.workflows.series_selection import resolve_series
from cfci_core.workflows.thread_pool import create_case_pool


@dataclass(frozen=True)
class CaseOutcome:
    """The outcome of one case of a batch."""

    source: CaseFiles
    record: StoredRecord | None = None
    """The result's record, or None if the case has no result."""
    is_reused: bool = False
    """Whether a matching result from an earlier run was reused."""
    errors: tuple[CfciError, ...] = ()
    """The errors that prevented the result or, if there is a record, an extra file."""
    superseded_directories: tuple[Path, ...] = ()
    """The directories to which superseded files were moved."""


def _to_cfci_error(error: Exception) -> CfciError:
    """Wrap `error` in a `CfciError`, so that a bug or out-of-memory error fails only one case."""
    return error if isinstance(error, CfciError) else CfciError(f"Unexpected {type(error).__name__}: {error}")


@dataclass(frozen=True)
class ExtraOutputs:
    """The optional outputs to write in addition to the labels and their record."""

    maps: tuple[MapKind, ...] = ()
    dicom_seg: bool = False
    prepared: bool = False
    """Whether to write the brain mask and the aligned scans."""
    mni: bool = False
    """Whether to write the labels in MNI space."""
    atlas: Atlas | None = None
    """The atlas for the record's location. None selects the bundled atlas."""


@dataclass(frozen=True)
class BatchRunner:
    """Segments cases with one model and one set of options into a results directory."""

    segmenter: Segmenter
    results_directory: ResultsDirectory
    options: Options
    convention: Convention = Convention.BRATS2020
    overwrite: bool = False
    """Whether to segment again even if a result exists."""
    extras: ExtraOutputs = field(default_factory=ExtraOutputs)

    def _describe_mismatch(self, record: StoredRecord, case: Case) -> str:
        """Return the first reason why `record` does not match this batch's result for `case`, or ""."""
        provenance, description = record.extract_provenance(), self.segmenter.description
        differences = {
            "was edited": record.edited,
            "has a record without valid volumes": not record.defined_regions,
            "came from other scans": provenance.inputs != case.digests,
            f"came from another model ({provenance.model.name})": (
                provenance.model.name,
                provenance.model.sha256,
            )
            != (description.info.name, description.info.sha256),
            "came from another calibration of the model": provenance.calibration != description.calibration,
            "came from other settings": provenance.settings
            != self.options.resolve_defaults(
                description.protocol, possibly_treated=case.files.possibly_treated
            ),
            "has other label values": record.labels.convention != self.convention,
        }
        return next((text for text, differs in differences.items() if differs), "")

    def find_matching_record(self, case: Case) -> StoredRecord | None:
        """Return the stored record of `case` if this batch would reproduce its result.

        Unedited labels from this program that have no record are left over from a killed run, and may be
        replaced.

        Returns:
            The record, or None if there is none or `overwrite` is set.

        Raises:
            CfciError: A different or edited result exists, and `overwrite` is not set.
        """
        path, record = (
            self.results_directory.get_label_path(case.name),
            self.results_directory.read_record(case.name),
        )
        if self.overwrite:
            return None
        if record is None:
            mismatch = (
                "was edited, or written by another program"
                if self.results_directory.has_user_work(path)
                else ""
            )
        else:
            mismatch = self._describe_mismatch(record, case)
        if mismatch:
            raise CfciError(f"{path} exists and {mismatch}.", Remedy.OVERWRITE)
        return record

    def _has_extras(self, record: StoredRecord, case: Case) -> bool:
        """Return whether all requested extra files exist for `record`.

        Files next to a format 1 record do not count, because they may belong to another result.
        """
        stem, regions = self.results_directory.path / case.name, record.defined_regions
        paths = [path for kind in self.extras.maps for path in get_map_paths(stem, kind, regions).values()]
        paths += get_prepared_paths(stem, case.scans) if self.extras.prepared else []
        paths += [self.results_directory.get_seg_path(case.name)] if self.extras.dicom_seg else []
        paths += [self.results_directory.get_mni_path(case.name)] if self.extras.mni else []
        if self.extras.atlas and (record.location and record.location.atlas) != self.extras.atlas.name:
            return False
        return all(path.exists() and record.format > 1 for path in paths)

    def _prepare_or_skip(self, source: CaseFiles) -> PreparedCase | CaseOutcome:
        """Read and prepare a case, or return its outcome if it fails or its result can be reused."""
        try:
            case = read_case(resolve_series(source))
            case.require_scans(allow_missing=self.options.allow_missing)
            files.check_inputs_not_overwritten(
                self.results_directory.list_case_paths(case.name), source.paths
            )
            if (record := self.find_matching_record(case)) and self._has_extras(record, case):
                return CaseOutcome(source, record, is_reused=True)
            return prepare(case, self.options, device=self.segmenter.device)
        except Exception as error:
            return CaseOutcome(source, errors=(_to_cfci_error(error),))

    def _iter_extra_writers(
        self, prepared: PreparedCase, result: Result
    ) -> Iterator[Callable[[], Path | None]]:
        """Yield one function per extra output, which writes it and returns any superseded directory."""
        name, stem = result.case_name, self.results_directory.path / result.case_name
        for kind in self.extras.maps:
            yield partial(write_maps, result, stem, kind)
        if self.extras.prepared:
            yield partial(write_prepared, prepared.aligned, prepared.brain, stem)
        if self.extras.mni:
            yield partial(write_in_mni, result, self.results_directory.get_mni_path(name), self.convention)
        if self.extras.dicom_seg:
            yield partial(
                write_dicom_seg, result, prepared.original, self.results_directory.get_seg_path(name)
            )
        if prepared.is_modified:
            yield partial(
                write_preparation_image, prepared, self.results_directory.get_preparation_image_path(name)
            )

    def _segment_and_write(self, prepared: PreparedCase) -> CaseOutcome:
        """Segment a case and write its outputs, labels first so that a failed extra file cannot lose them."""
        record, errors, moved_to = None, [], []
        try:
            result = self.segmenter.segment(prepared, self.options)
            encoded = self.results_directory.encode(result, self.convention, self.extras.atlas)
            with self.results_directory.acquire_lock():
                self.find_matching_record(prepared.original)  # another process may have written a result
                written = self.results_directory.store(encoded)
                record, moved_to = written.record, [written.backup_directory]
                for write in self._iter_extra_writers(prepared, result):
                    try:
                        moved_to.append(write())
                    except Exception as error:
                        errors.append(_to_cfci_error(error))
        except Exception as error:
            errors.append(_to_cfci_error(error))
        superseded_directories = tuple(dict.fromkeys(filter(None, moved_to)))
        return CaseOutcome(
            prepared.original.files,
            record,
            errors=tuple(errors),
            superseded_directories=superseded_directories,
        )

    def _process_case(self, source: CaseFiles, shard: ProcessShard | None) -> CaseOutcome | None:
        """Process one case. Return None if another process has claimed it."""
        with shard.claim(self.results_directory, source.name) if shard else nullcontext(True) as is_claimed:
            prepared_or_outcome = self._prepare_or_skip(source) if is_claimed else None
            return (
                self._segment_and_write(prepared_or_outcome)
                if isinstance(prepared_or_outcome, PreparedCase)
                else prepared_or_outcome
            )

    def run(
        self, sources: Sequence[CaseFiles], shard: ProcessShard | None = None
    ) -> Iterator[CaseOutcome | None]:
        """Segment cases concurrently.

        Args:
            sources: The cases.
            shard: This process's position among several that work on the same results directory.

        Yields:
            One outcome per case, in the order of `sources`, rotated by `shard`. None for a case that another
            process claimed.

        Raises:
            CfciError: The existing volumes table is unreadable, and `overwrite` is not set.
        """
        try:
            read_volumes_table(self.results_directory.path)
        except CfciError as error:
            if not self.overwrite:
                raise CfciError(str(error), Remedy.OVERWRITE) from error
        with create_case_pool(len(sources)) as pool:
            yield from pool.map(
                partial(self._process_case, shard=shard), shard.rotate_items(sources) if shard else sources
            )

    def write_table(self, outcomes: Sequence[CaseOutcome]) -> Path | None:
        """Update the volumes table with the stored results and the errors in `outcomes`.

        Returns:
            The directory to which a foreign or unreadable table was moved, or None.
        """
        failure_rows = [
            build_table_row(
                outcome.source.name,
                outcome.source.details,
                Status.FAILED,
                None,
                " ".join(map(str, outcome.errors)),
            )
            for outcome in outcomes
            if outcome.errors
        ]
        return update_volumes_table(self.results_directory, failure_rows)
