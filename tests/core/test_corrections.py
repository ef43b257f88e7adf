"""Correction propagation, label morphology, and fine-tuning from a results directory."""

import re

import cc3d
import numpy as np
import pytest
import torch

from cfci_core import labels
from cfci_core.cases.case import read_case
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.result import Result
from cfci_core.discovery.layout import find_case
from cfci_core.editing import morphology
from cfci_core.editing.propagate import propagate
from cfci_core.errors import CfciError
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.labels import Convention, Label, Region
from cfci_core.measure.simulated_user import simulate_corrections
from cfci_core.modality import Modality
from cfci_core.train.data import TrainingData
from cfci_core.workflows.fine_tuning import attach_references
from cfci_core.workflows.loading import open_case
from tests.builders import read_csv_rows, save_case

pytestmark = pytest.mark.usefixtures("cached_forward_passes")


def compute_mask_dice(first_mask, second_mask):
    return (
        2
        * np.count_nonzero(first_mask & second_mask)
        / (np.count_nonzero(first_mask) + np.count_nonzero(second_mask))
    )


def correct_slices(incorrect_labels, truth, label, axis, slice_count=3):
    """Copy `slice_count` slices through `label` from `truth`, and return `(labels, reviewed_mask)`."""
    slice_indices = np.flatnonzero((truth == label).any(tuple({0, 1, 2} - {axis})))
    reviewed_mask = np.zeros(truth.shape, bool)
    np.moveaxis(reviewed_mask, axis, 0)[
        slice_indices[(np.arange(1, slice_count + 1) * len(slice_indices)) // (slice_count + 1)]
    ] = True
    return np.where(reviewed_mask, truth, incorrect_labels), reviewed_mask


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize(
    ("label", "incorrect_label"), [(Label.ET, Label.NCR), (Label.CAVITY, Label.NCR), (Label.ED, 0)]
)
def test_propagation_recovers_each_label_along_each_axis(demo_case, truth, axis, label, incorrect_label):
    if label is Label.CAVITY:
        truth = np.where(truth == Label.NCR, np.uint8(label), truth)
    incorrect_labels = np.where(truth == label, np.uint8(incorrect_label), truth)
    corrected_labels, reviewed_mask = correct_slices(incorrect_labels, truth, label, axis)
    propagated = propagate(
        demo_case, Result.from_labels(demo_case, incorrect_labels, "wrong"), corrected_labels, reviewed_mask
    )
    assert compute_mask_dice(corrected_labels == label, truth == label) < 0.35
    assert compute_mask_dice(propagated.labels == label, truth == label) > 0.8
    assert np.array_equal(propagated.labels[reviewed_mask], corrected_labels[reviewed_mask])
    assert propagated.is_edited
    assert propagated.original_labels is incorrect_labels


def test_propagation_adds_no_lesion_and_preserves_existing_small_component(real_case, real_result):
    initial_labels = real_result.labels.copy()
    initial_labels[real_result.box][0, 0, 0] = Label.ED
    result = real_result.with_corrected_labels(initial_labels)
    corrected_labels, reviewed_mask = simulate_corrections(
        result, read_reference(real_case.files, real_case), 5
    )
    propagated_labels = propagate(real_case, result, corrected_labels, reviewed_mask).labels
    components = cc3d.connected_components(propagated_labels > 0)
    assert set(np.unique(components[corrected_labels > 0])) | {0} == set(np.unique(components))
    assert propagated_labels[real_result.box][0, 0, 0] == Label.ED


def test_propagation_from_scribble_recovers_missed_lesion_deterministically(demo_case, truth):
    empty_result = Result.from_labels(demo_case, np.zeros_like(truth), "empty", [Region.WT])
    et_mask, slice_index = truth == Label.ET, int((truth == Label.ET).sum((0, 1)).argmax())
    reviewed_mask = np.zeros(truth.shape, bool)
    reviewed_mask[..., slice_index] = et_mask[..., slice_index]
    rng_state = torch.get_rng_state()
    first_labels, second_labels = (
        propagate(demo_case, empty_result, reviewed_mask * np.uint8(Label.ED), reviewed_mask).labels
        for _ in range(2)
    )
    assert np.count_nonzero(first_labels) > 3 * reviewed_mask.sum()
    assert (truth[first_labels > 0] > 0).mean() > 0.95
    assert np.array_equal(first_labels, second_labels)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("downsample_factors", [(0.5, 0.5, 6), (2, 2, 2)])
def test_propagation_supports_other_voxel_sizes_and_missing_scans(
    demo_case, truth, tmp_path, downsample_factors
):
    grid = demo_case.grid.downsample(downsample_factors)
    flair = demo_case.scans[Modality.FLAIR].volume
    case_directory = save_case(tmp_path / "case", {"flair": Volume(resample(flair, grid), grid)})
    case, wt_labels = (
        read_case(find_case(case_directory)),
        resample(Volume(truth > 0, demo_case.grid), grid) * np.uint8(Label.ED),
    )
    incorrect_labels = resample(
        Volume(labels.compute_region_mask(truth, Region.TC), demo_case.grid), grid
    ) * np.uint8(Label.ED)
    propagated = propagate(
        case,
        Result.from_labels(case, incorrect_labels, "wrong", [Region.WT]),
        *correct_slices(incorrect_labels, wt_labels, Label.ED, 2),
    )
    assert compute_mask_dice(propagated.labels > 0, wt_labels > 0) > 0.9


def test_propagation_without_edits_is_noop_and_rejects_invalid_inputs(demo_case, result, other_directory):
    empty_mask = np.zeros(result.grid.shape, bool)
    assert propagate(demo_case, result, result.labels.copy(), ~empty_mask) is result
    with pytest.raises(CfciError, match="`checked` has the shape"):
        propagate(demo_case, result, result.labels, empty_mask[1:])
    with pytest.raises(CfciError, match="holds the value 7"):
        propagate(demo_case, result, np.where(result.labels == 3, 7, result.labels), empty_mask)
    with pytest.raises(CfciError, match="different scans"):
        propagate(open_case(other_directory), result, result.labels, empty_mask)


def test_five_simulated_slices_improve_dice_of_every_region_on_real_case(cfci, real_directory):
    output = cfci("evaluate", real_directory, "--corrections", 5)
    line = next(line for line in output.splitlines() if "Mean" in line)
    dice_before, dice_after = np.array(re.findall(r"\d\.\d{3}", line), float).reshape(3, 2).T
    assert (dice_after > dice_before).all()


def test_smoothing_preserves_volumes_and_hole_filling_preserves_necrosis():
    grid = Grid((48, 48, 48), np.eye(4))
    radius = np.linalg.norm(np.indices(grid.shape) - 23.7, axis=0)
    truth, noisy_labels = (
        np.select([distance < 8, distance < 13, distance < 20], [Label.NCR, Label.ET, Label.ED]).astype(
            np.uint8
        )
        for distance in (radius, radius + np.random.default_rng(0).normal(0, 0.7, grid.shape))
    )
    smoothed_labels = morphology.smooth_labels(noisy_labels, grid)
    assert np.count_nonzero(smoothed_labels != truth) < 0.7 * np.count_nonzero(noisy_labels != truth)
    assert np.bincount(smoothed_labels.ravel()) == pytest.approx(np.bincount(noisy_labels.ravel()), rel=0.02)
    assert np.array_equal(morphology.fill_holes(truth), truth)


def test_training_from_results_directory_uses_reviewed_cases(cfci, demo_directory, other_directory, tmp_path):
    results = ResultsDirectory(tmp_path / "results")
    with pytest.raises(CfciError, match="holds no result"):
        attach_references(TrainingData([find_case(demo_directory)]), results)
    for case_directory in (demo_directory, other_directory):
        case = open_case(case_directory)
        wt_labels = (read_reference(case.files, case).labels > 0) * np.uint8(Label.ED)
        results.write(
            Result.from_labels(case, wt_labels, "mine", [Region.WT]), Convention.BRATS2020, accepted=True
        )
    output = cfci(
        *("train", demo_directory, other_directory, "--references", results.path, "-o", tmp_path / "run"),
        *("--steps", 2, "--folds", 2, "--cache", tmp_path / "cache", "--workers", 0),
    )
    assert "the 2 of 2 cases that were corrected or accepted" in output
    [row] = read_csv_rows(tmp_path / "run" / "before-after.csv")
    assert (float(row["WT_dice_after"]) > 0.8, row["ET_dice_after"]) == (True, "")
