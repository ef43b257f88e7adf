"""Preprocessing of raw scans: registration, brain mask and midline."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from cfci_core.cases.case import Case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.options import Options
from cfci_core.cases.scan import MAX_BRAIN_VOLUME_ML, Scan
from cfci_core.discovery.layout import find_case
from cfci_core.errors import CfciError, Remedy
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.io import nifti
from cfci_core.measure.scores import compute_dice
from cfci_core.modality import Modality
from cfci_core.preprocess import case_alignment
from cfci_core.preprocess.alignment import RegistrationImage, generate_alternative_transforms
from cfci_core.preprocess.brain_mask import build_brain_mask, estimate_brain
from cfci_core.preprocess.prepare import prepare
from cfci_core.preprocess.scan_analysis import ScanAnalysis
from cfci_core.preprocess.symmetry import find_symmetry_plane
from cfci_core.transforms import build_rigid_transform, compute_max_displacement_mm
from cfci_core.workflows.loading import open_case
from tests.builders import add_simulated_skull, save_case, simulate_raw_scans
from tests.conftest import find_shared_case

pytestmark = pytest.mark.usefixtures("cached_forward_passes")
T1, T1CE, T2, FLAIR = Modality
CH2_PATH = Path("/usr/share/mricron/templates/ch2.nii.gz")
ALLOW_MISSING_OPTIONS = Options(allow_missing=True)


@pytest.fixture(scope="module")
def demo_head(demo_case):
    return add_simulated_skull(demo_case)


def build_case(**volumes):
    scans = {
        Modality[name.upper()]: Scan.from_image(name, nifti.from_affine(volume.data, volume.grid.affine))
        for name, volume in volumes.items()
    }
    return Case(CaseFiles("case", Path("nowhere"), {}), scans)


def test_misaligned_stripped_scan_is_registered_and_transform_is_recorded(demo_case, segmenter):
    misalignment = build_rigid_transform(np.zeros(3), np.array([6, -9, 4]), (5, 0, 8))
    provenance = segmenter.segment(demo_case.apply_transforms({FLAIR: misalignment}), Options(flips=1)).origin
    assert list(provenance.transforms) == [FLAIR]
    assert (
        compute_max_displacement_mm(provenance.transforms[FLAIR] @ misalignment, np.eye(4), np.zeros(3)) < 1
    )
    assert ("FLAIR was moved" in provenance.notes[0], provenance.warnings) == (True, ())


def test_scan_that_registration_leaves_10_mm_off_is_searched_again(demo_case, monkeypatch):
    misalignment = build_rigid_transform(np.zeros(3), (-12, 15, 9), (14, -6, 10))
    wrong_transform = build_rigid_transform(np.zeros(3), (0, 6, 8)) @ np.linalg.inv(misalignment)
    monkeypatch.setattr(case_alignment, "register_to_anchor", lambda *_, **__: wrong_transform)
    prepared = prepare(demo_case.apply_transforms({T2: misalignment}))
    assert (list(prepared.transforms), prepared.failed_checks) == ([T2], ())
    assert compute_max_displacement_mm(prepared.transforms[T2] @ misalignment, np.eye(4), np.zeros(3)) < 1


def test_low_contrast_flair_tilted_by_25_degrees_is_registered_from_the_brain_shape():
    case = open_case(find_shared_case("TCGA_CS_4941"))  # its scans are aligned
    centre = case.grid.compute_corners().mean(0)
    misalignment = build_rigid_transform(centre, centre + np.array([10, -20, 20]), (-22, -2, -12))
    analysis = ScanAnalysis(case.apply_transforms({FLAIR: misalignment}))
    anchor, flair = (
        RegistrationImage.from_head(
            modality, analysis.get_image(modality), analysis.require_brain_mask(modality)
        )
        for modality in (T1CE, FLAIR)
    )
    transform = next(generate_alternative_transforms(anchor, flair))
    assert compute_max_displacement_mm(transform @ misalignment, np.eye(4), centre) < 3


def test_real_thick_t2_with_skull_is_masked_and_registered_from_25_degrees_and_30_mm():
    case = open_case(find_shared_case("MS_raw_04_1"))  # its scans are aligned as acquired
    t1, t2 = case.scans[T1].volume, case.scans[T2].volume.average_pool((2, 2, 2))
    centre = t1.grid.compute_corners().mean(0)
    misalignment = build_rigid_transform(centre, centre + np.array([10, -20, 20]), (20, -10, 12))
    moved_t2 = Volume(t2.data, t2.grid.apply_transform(misalignment))
    prepared = prepare(build_case(t1=t1, t2=moved_t2, flair=case.scans[FLAIR].volume), ALLOW_MISSING_OPTIONS)
    assert (prepared.missing_modalities, prepared.failed_checks) == ((T1CE,), ())
    assert compute_max_displacement_mm(prepared.transforms[T2] @ misalignment, np.eye(4), centre) < 2
    t2_mask = resample(estimate_brain(t2).filled_mask, prepared.brain.grid)
    assert compute_dice(t2_mask, prepared.brain.data) > 0.93


def test_raw_scans_are_registered_stripped_and_segmented(tmp_path, real_case, real_result, cfci):
    case = open_case(save_case(tmp_path / "raw", simulate_raw_scans(real_case), ["LAS", "PSL"]))
    output = cfci("segment", case.files.directory, "-o", tmp_path / "out", "--prepared", "--flips", 1)
    assert "brain-mask network" in output
    label_volume, mask = (
        nifti.read_image(tmp_path / f"out/raw{suffix}.nii.gz").volume for suffix in ("", "_brain_mask")
    )
    reference = read_reference(real_case.files, real_case).labels > 0
    assert label_volume.grid.matches(case.grid)
    assert mask.grid.matches(case.grid)
    assert (
        compute_dice(resample(label_volume, real_case.grid) > 0, reference)
        > compute_dice(real_result.labels > 0, reference) - 0.05
    )
    assert compute_dice(resample(mask, real_case.grid) > 0, real_case.anchor.volume.data > 0) > 0.95
    aligned_t2 = resample(nifti.read_image(tmp_path / "out/raw_t2_aligned.nii.gz").volume, real_case.grid)
    assert np.corrcoef(aligned_t2[reference], real_case.scans[T2].volume.data[reference])[0, 1] > 0.75
    assert (tmp_path / "out/raw_preparation.png").exists()


def test_clinical_case_without_t2_is_segmented_and_evaluated(tmp_path, clinical_directory, cfci):
    assert "--allow-missing" in cfci("segment", clinical_directory, "-o", tmp_path, fails=True)
    cfci("segment", clinical_directory, "-o", tmp_path, "--allow-missing", "--prepared")
    record = json.loads((tmp_path / f"{clinical_directory.name}.json").read_text())
    assert (record["warnings"], record["trained_on"]) == (["Segmented without T2."], False)
    assert [
        name for name, region_record in record["regions"].items() if region_record["volume_interval_ml"]
    ] == ["WT"]
    tumour_mask = read_reference(find_case(clinical_directory)).labels > 0
    assert (
        nifti.read_image(tmp_path / f"{clinical_directory.name}_brain_mask.nii.gz")
        .volume.data[tumour_mask]
        .mean()
        > 0.98
    )
    for extra_arguments in (("--predictions", tmp_path), ("--allow-missing",)):
        cfci("evaluate", clinical_directory, *extra_arguments, "-o", tmp_path / "scores")
        [row] = json.loads((tmp_path / "scores/scores.json").read_text())["cases"]
        assert (row["region"], row["dice"] > 0.7) == ("WT", True)


def test_user_brain_mask_overrides_estimated_mask(demo_case):
    mask = demo_case.anchor.volume.data > 0
    mask[:, :, :30] = False
    prepared = prepare(demo_case, Options(brain_mask=Volume(mask, demo_case.grid)))
    assert np.array_equal(resample(prepared.brain, demo_case.grid), mask)


@pytest.mark.parametrize("cut_x_mm", [None, -36])
def test_brain_mask_warning_is_given_only_if_mask_cuts_tumour(demo_case, segmenter, cut_x_mm):
    mask = demo_case.anchor.volume.data > 0
    if cut_x_mm:
        mask[: round(demo_case.grid.to_index((cut_x_mm, 0, 0))[0])] = False
    # A planar cut also fails an input check, hence `insist=True`.
    options = Options(brain_mask=Volume(mask, demo_case.grid), insist=True, flips=1)
    warnings = segmenter.segment(demo_case, options).origin.warnings
    assert any("edge of the brain mask" in warning for warning in warnings) == bool(cut_x_mm)


@pytest.mark.skipif(not CH2_PATH.exists(), reason="needs Debian's mricron-data")
@pytest.mark.parametrize("tilt_degrees", [(0, 0, 0), (30, 0, 0), (0, 30, 0), (0, 0, 30)])
def test_brain_mask_and_midline_are_accurate_on_tilted_real_head(tilt_degrees):
    head, brain = (
        nifti.read_image(CH2_PATH.with_name(name)).volume for name in ("ch2.nii.gz", "ch2bet.nii.gz")
    )
    grid, centre = head.grid.pad(15), head.grid.compute_corners().mean(0)
    rotation = build_rigid_transform(centre, centre, tilt_degrees)
    tilted_grid = head.grid.apply_transform(rotation)
    image = Volume(resample(Volume(head.data, tilted_grid), grid), grid)
    estimated_mask = build_brain_mask([estimate_brain(image)], grid)
    assert (
        compute_dice(resample(estimated_mask, grid), resample(Volume(brain.data > 0, tilted_grid), grid))
        >= 0.96
    )
    midline = find_symmetry_plane(image, estimated_mask)
    assert np.degrees(np.arccos(min(midline.rightwards @ rotation[:3, 0], 1))) < 3
    assert abs((midline.point - rotation[:3, 3]) @ rotation[:3, 0]) < 2


@pytest.mark.parametrize("scan_name", ["t1", "t1ce", "t2", "flair"])
def test_brain_mask_is_accurate_from_single_truncated_thick_slice_scan(demo_case, demo_head, scan_name):
    thick_slice_volume = demo_head[scan_name].average_pool((1, 1, 6))
    truncated_volume = thick_slice_volume.crop(
        (
            slice(0, thick_slice_volume.grid.shape[0]),
            slice(0, thick_slice_volume.grid.shape[1]),
            slice(16, 31),
        )
    )
    estimated_mask = resample(
        build_brain_mask([estimate_brain(truncated_volume)], truncated_volume.grid), truncated_volume.grid
    )
    assert (
        compute_dice(
            estimated_mask,
            resample(Volume(demo_case.anchor.volume.data > 0, demo_case.grid), truncated_volume.grid),
        )
        > 0.94
    )


def test_small_head_with_zeroed_background_is_skull_stripped(demo_case, demo_head):
    head = demo_head["flair"]
    brain = resample(Volume(demo_case.anchor.volume.data > 0, demo_case.grid), head.grid)
    masked_head = head.data * ndimage.binary_dilation(brain, iterations=18)
    case = build_case(flair=Volume(masked_head, head.grid.apply_transform(np.diag([0.9, 0.9, 0.9, 1]))))
    assert case.anchor.foreground_ml < MAX_BRAIN_VOLUME_ML
    assert prepare(case, ALLOW_MISSING_OPTIONS).is_masked


def test_volume_without_brain_raises_error():
    noise = np.random.default_rng(0).uniform(1, 100, (100, 110, 100)).astype("f4")
    with pytest.raises(CfciError, match="No brain was found") as exc_info:
        prepare(
            build_case(flair=Volume(noise, Grid(noise.shape, np.diag([2, 2, 2, 1])))), ALLOW_MISSING_OPTIONS
        )
    assert Remedy.PROVIDE_BRAIN_MASK in exc_info.value.remedies
