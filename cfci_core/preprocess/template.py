"""The files of an average-brain template, which is stored together with its transform to MNI space."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cfci_core.bundled import TEMPLATE_DIRECTORY
from cfci_core.cases.options import Matrix, as_matrix
from cfci_core.errors import CfciError
from cfci_core.geometry import Volume
from cfci_core.io import files, nifti
from cfci_core.schema import Schema

_T1_NAME, _BRAIN_NAME, _TRANSFORM_NAME = "t1.nii.gz", "brain.nii.gz", "to_mni.json"


@dataclass(frozen=True, eq=False)
class Template:
    """An average brain at 2 mm, with the midline at x = 0."""

    t1: Volume
    """Mean T1 intensities, scaled to 0–255."""
    brain: Volume
    """The fraction of patients with brain at every voxel, scaled to 0–255."""
    to_mni: NDArray
    """The affine 4×4 transform from the template's world coordinates to MNI152 (sixth generation)."""


class _TransformFile(Schema):
    """The content of `to_mni.json`."""

    to_mni: Matrix
    t1_sha256: str
    """The checksum of the T1 file for which `to_mni` was derived."""


def _compute_t1_checksum(directory: Path) -> str:
    return hashlib.sha256((directory / _T1_NAME).read_bytes()).hexdigest()


def write_template(template: Template, output_directory: Path) -> None:
    """Write `t1.nii.gz`, `brain.nii.gz` and `to_mni.json` to `output_directory`."""
    for name, volume in ((_T1_NAME, template.t1), (_BRAIN_NAME, template.brain)):
        storage = nifti.from_affine(volume.data, volume.grid.affine).storage
        files.write_atomically(output_directory / name, nifti.to_bytes(volume.data, storage))
    transform_file = _TransformFile(
        to_mni=as_matrix(template.to_mni), t1_sha256=_compute_t1_checksum(output_directory)
    )
    files.write_atomically(output_directory / _TRANSFORM_NAME, transform_file.model_dump_json() + "\n")


def read_template(directory: Path) -> Template:
    """Read the template that `write_template` wrote to `directory`.

    Raises:
        CfciError: The transform was derived for another T1 file.
    """
    transform_file = _TransformFile.model_validate_json((directory / _TRANSFORM_NAME).read_bytes())
    if transform_file.t1_sha256 != _compute_t1_checksum(directory):
        raise CfciError(
            f"{directory / _TRANSFORM_NAME} was derived for another {_T1_NAME}. "
            f"Replace all three files of a template together."
        )
    t1, brain = (nifti.read_image(directory / name).volume for name in (_T1_NAME, _BRAIN_NAME))
    return Template(t1, brain, np.array(transform_file.to_mni))


@cache
def load_bundled_template() -> Template:
    """Return the template in `resources/template`."""
    return read_template(TEMPLATE_DIRECTORY)
