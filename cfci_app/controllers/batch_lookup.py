"""Matching of the open cases to the results of `cfci segment`. Runs on a task thread."""

from collections.abc import Sequence
from pathlib import Path

from cfci_app.model.cohort import BatchResults
from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery.layout import list_possible_names
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import VOLUMES_TABLE_NAME
from cfci_core.modality import Modality


def find_nearby_batch(root: Path, cases: Sequence[CaseFiles]) -> BatchResults | None:
    """Find the most recent `cfci segment` output for `cases` in `root`, a subdirectory or a sibling.

    A sibling of the parent of `root` counts if it has a result under a longer name, such as `P1_preop`,
    because `root` may be one subject of a cohort.
    """
    names = {case.name for case in cases}
    longer_names = {
        name for case in cases for name in list_possible_names(case) if len(name) > len(case.name)
    }
    searches = (
        ([root / VOLUMES_TABLE_NAME, *root.glob(f"*/{VOLUMES_TABLE_NAME}")], names | longer_names),
        (root.parent.glob(f"*/{VOLUMES_TABLE_NAME}"), names | longer_names),
        (root.parent.parent.glob(f"*/{VOLUMES_TABLE_NAME}"), longer_names),
    )
    matching_paths = [
        path
        for table_paths, case_names in searches
        for path in table_paths
        if path.exists() and not case_names.isdisjoint(ResultsDirectory(path.parent).list_case_names())
    ]
    latest_path = max(matching_paths, key=lambda path: path.stat().st_mtime, default=None)
    return BatchResults(ResultsDirectory(latest_path.parent)) if latest_path else None


def apply_batch_scan_selection(source: CaseFiles, batch: BatchResults | None) -> CaseFiles:
    """Apply the batch's selection to a case whose series or files cannot be identified from metadata."""
    record = (
        batch.results_directory.read_record(source.name) if batch and source.needs_classification else None
    )
    series_by_name = {series.name: series for series in source.sources}
    if not (record and record.scans) or len(series_by_name) < len(source.sources):
        return source
    return source.with_selection(
        {modality: series_by_name.get(record.scans.get(modality, "")) for modality in Modality}
    )
