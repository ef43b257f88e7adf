"""The average-brain template and its transform to MNI space."""

import shutil

import numpy as np
import pytest

from cfci_core.bundled import TEMPLATE_DIRECTORY
from cfci_core.errors import CfciError
from cfci_core.geometry import Volume, resample
from cfci_core.preprocess.template import Template, load_bundled_template, read_template, write_template
from cfci_core.transforms import build_rigid_transform, compute_max_displacement_mm
from cfci_core.workflows.template import derive_mni_transform

ORIGIN = np.zeros(3)


@pytest.mark.parametrize(("pitch_degrees", "scale"), [(0, 1), (12, 0.92)])
def test_mni_transform_follows_the_pose_and_size_of_a_new_template(tmp_path, pitch_degrees, scale):
    bundled = load_bundled_template()
    motion = build_rigid_transform(ORIGIN, (0, 3, -2), (pitch_degrees, 0, 0)) @ np.diag([scale] * 3 + [1])
    t1, brain = (
        Volume(resample(Volume(volume.data, volume.grid.apply_transform(motion)), volume.grid), volume.grid)
        for volume in (bundled.t1, bundled.brain)
    )
    write_template(Template(t1, brain, derive_mni_transform(t1, brain)), tmp_path)
    to_mni = read_template(tmp_path).to_mni
    assert compute_max_displacement_mm(to_mni @ motion, bundled.to_mni, ORIGIN) < 0.5
    assert not to_mni[0, 1:].any()


def test_average_that_is_no_brain_gets_no_mni_transform():
    brain = load_bundled_template().brain
    noise = np.random.default_rng(0).uniform(0, 255, brain.grid.shape)
    with pytest.raises(CfciError, match="does not fit the bundled template"):
        derive_mni_transform(Volume(noise, brain.grid), brain)


def test_transform_of_another_template_is_rejected(tmp_path):
    shutil.copytree(TEMPLATE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "brain.nii.gz", tmp_path / "t1.nii.gz")
    with pytest.raises(CfciError, match=r"derived for another t1\.nii\.gz"):
        read_template(tmp_path)
