"""Label maps in MNI space, and tumour frequency maps of a cohort."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cfci_core import labels
from cfci_core.cases.provenance import Provenance
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.export.images import encode_nifti
from cfci_core.geometry import Volume
from cfci_core.io import files, nifti
from cfci_core.labels import Convention, Region
from cfci_core.measure.location import MNI_GRID, resample_to_mni


def _write_mni_volume(data: NDArray, path: Path, tag: str) -> None:
    """Write `data`, an array on `MNI_GRID`, with x stored from right to left as in FSL's template."""
    storage = nifti.from_affine(data, MNI_GRID.flip((0,)).affine).storage
    storage.header["sform_code"] = storage.header["qform_code"] = 4  # MNI152
    files.write_atomically(path, encode_nifti(data, storage, path, tag))


def write_in_mni(result: Result, path: str | Path, convention: Convention = Convention.BRATS2020) -> None:
    """Write the labels on the grid of FSL's MNI152 template, at 1 mm.

    Args:
        result: A result that is registered to MNI space.
        path: The output file, ending in `.nii` or `.nii.gz`.
        convention: The label values for NCR, ED and ET.

    Raises:
        CfciError: If `result` is not registered to MNI space, or `path` has another extension or is one of
            the case's inputs.
    """
    path = Path(path)
    files.check_inputs_not_overwritten([path], result.input_paths)
    mni_labels = resample_to_mni(Volume(result.labels, result.grid), result.origin.to_mni, result.case_name)
    _write_mni_volume(labels.encode_labels(mni_labels, convention), path, f"mni {convention}")


class FrequencyMap:
    """An accumulator of how many cases have `region` at each voxel of `MNI_GRID`."""

    def __init__(self, region: Region) -> None:
        self.region, self.case_count, self._counts = region, 0, np.zeros(MNI_GRID.shape, np.int32)

    def add(self, label_volume: Volume, provenance: Provenance, case_name: str) -> None:
        """Add one case to the counts.

        Args:
            label_volume: Labels in the case's world space.
            provenance: Supplies the matrix to MNI space.
            case_name: Used in error messages.

        Raises:
            CfciError: If the case is not registered to MNI space, or does not define the region.
        """
        if provenance.whole_tumour_only and self.region is not Region.WT:
            raise CfciError(
                f"The result of {case_name} defines only WT, but the frequency map is of {self.region}."
            )
        self._counts += labels.compute_region_mask(
            resample_to_mni(label_volume, provenance.to_mni, case_name), self.region
        )
        self.case_count += 1

    def write(self, path: Path) -> None:
        """Write the fraction of cases at each voxel, from 0 to 1, to the NIfTI file `path`.

        Raises:
            CfciError: If no case was added.
        """
        if not self.case_count:
            raise CfciError("There is no result that is registered to MNI space.")
        _write_mni_volume((self._counts / self.case_count).astype(np.float32), path, "frequency")
