"""Import of a label file from any program as a result."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cfci_core.cases.case import Case
from cfci_core.cases.label_maps import read_labels
from cfci_core.cases.provenance import ModelInfo, Provenance
from cfci_core.cases.result import Result
from cfci_core.discovery.layout import search_cases
from cfci_core.errors import CfciError
from cfci_core.io import nifti
from cfci_core.io.images import ImageFile
from cfci_core.labels import Convention, contains_subregions


def import_labels(path: Path, case: Case | None, convention: Convention | None = None) -> Result:
    """Read a label file as a `Result`.

    Args:
        path: The label file.
        case: The case on whose grid the labels are returned. None keeps the file's grid.
        convention: The meaning of the label values. None infers it from the file's header or data set.

    Raises:
        CfciError: The file is unreadable, does not match `case`, or has an ambiguous convention.
    """
    dataset_meaning = None
    with suppress(CfciError):
        dataset_meaning = next(
            (
                source.label_mapping
                for source in search_cases([path]).cases
                if source.label_path == path.absolute()
            ),
            None,
        )
    label_map = read_labels(
        path, case.grid if case else None, convention=convention, proposed_mapping=dataset_meaning, case=case
    )
    if case:
        result = Result.from_labels(case, label_map.labels, path.name, label_map.regions)
    else:
        whole_tumour_only = not contains_subregions(label_map.regions)
        provenance = Provenance(
            model=ModelInfo(name=path.name), inputs={}, whole_tumour_only=whole_tumour_only
        )
        storage = nifti.from_affine(label_map.labels, label_map.grid.affine).storage
        result = Result(ImageFile(path).stem, label_map.labels, label_map.grid, storage, provenance)
    return replace(result, was_edited_before_loading=label_map.is_edited)
