from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from cfci_core.cases.calibration import InputKind
from cfci_core.cases.label_maps import LabelMap
from cfci_core.cases.midline import Midline
from cfci_core.cases.options import AppliedOptions
from cfci_core.cases.protocol import Protocol
from cfci_core.cases.provenance import ModelInfo, Provenance
from cfci_core.cases.result import Probabilities, Result
from cfci_core.export.record import build_record
from cfci_core.geometry import Grid
from cfci_core.io import nifti
from cfci_core.labels import Label, Region, build_labels_from_masks, nest_regions
from cfci_core.measure import calibrate, comparison, summary
from cfci_core.measure.lesions import find_tumour_centre, find_uncertainty_peaks, lesions
from cfci_core.measure.scores import compute_hd95, compute_lesion_dice, compute_scores
from cfci_core.measure.statistics import statistics
from tests.builders import name_regions

MIDLINE = Midline(point=(0, 0, 0), rightwards=(1, 0, 0))


def build_result(labels, spacing=(1, 1, 1), nested_probabilities=None, **provenance_fields):
    """Return a `Result` of `labels` on a grid that is centred on the world origin."""
    grid = Grid(labels.shape, np.diag([*spacing, 1.0])).crop_or_pad(
        -(np.array(labels.shape) - 1) / 2, labels.shape
    )
    probabilities = (
        None
        if nested_probabilities is None
        else Probabilities(
            tuple(slice(0, size) for size in labels.shape), name_regions(nested_probabilities.astype("f4"))
        )
    )
    provenance = Provenance(model=ModelInfo(name="m"), inputs={}, midline=MIDLINE, **provenance_fields)
    return Result(
        "case",
        labels.astype("u1"),
        grid,
        nifti.from_affine(labels, grid.affine).storage,
        provenance,
        probabilities,
    )


def build_world_coordinates(shape, spacing):
    """Return broadcastable x, y and z voxel coordinates in mm, centred on the world origin."""
    return np.ix_(
        *((np.arange(size) - (size - 1) / 2) * step_mm for size, step_mm in zip(shape, spacing, strict=True))
    )


def test_statistics_use_voxel_size_for_volume_and_midline_for_side():
    labels = np.zeros((20, 10, 10))
    labels[1:5, :5, :5], labels[15:17, :5, :5], labels[8:12, 6, 6], labels[0, 9, 9] = 2, 3, 1, 4
    statistics_by_region = statistics(build_result(labels, (0.5, 1, 4)))
    assert {
        region: (region_statistics.volume_ml, region_statistics.side)
        for region, region_statistics in statistics_by_region.items()
    } == {
        "NCR": (0.008, "both"),
        "ED": (0.2, "left"),
        "ET": (0.1, "right"),
        "TC": (0.108, "right"),
        "WT": (0.308, "both"),
    }


def test_confidence_is_mean_probability_of_unedited_voxels():
    nested_probabilities = np.zeros((3, 4, 4, 4))
    nested_probabilities[:, 0, 0, :2] = [[0.1, 0.3], [0.9, 0.7], [1.0, 0.9]]
    result = build_result(
        build_labels_from_masks(name_regions(nested_probabilities > 0.5)),
        nested_probabilities=nested_probabilities,
    )
    original_statistics = statistics(result)
    assert (
        original_statistics["NCR"].confidence,
        original_statistics["TC"].confidence,
        original_statistics["ET"].confidence,
    ) == (0.6, 0.8, None)
    assert original_statistics["TC"].uncertain_share == 0.5
    edited_labels = result.labels.copy()
    edited_labels[2:] = Label.NCR
    edited_statistics = statistics(replace(result, labels=edited_labels, original_labels=result.labels))
    assert (edited_statistics["NCR"].volume_ml, edited_statistics["NCR"].confidence) == (0.034, 0.6)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.5, 0.5, 5), (0.6, 1.2, 3)])
@pytest.mark.parametrize("degrees", [0, 35])
def test_rano_diameters_match_ellipsoid_axes(spacing, degrees):
    x, y, z = build_world_coordinates(tuple(int(60 / step_mm) | 1 for step_mm in spacing), spacing)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    radius = np.sqrt(((x * cos + y * sin) / 20) ** 2 + ((y * cos - x * sin) / 10) ** 2 + (z / 25) ** 2)
    [lesion] = lesions(build_result(np.where(radius <= 1, Label.ET, Label.ED * (radius < 1.15)), spacing))
    assert lesion.diameters.long_mm == pytest.approx(40, abs=1.3)
    assert lesion.diameters.short_mm == pytest.approx(20, abs=1.3)
    assert lesion.enhancing_ml == pytest.approx(4 / 3 * np.pi * 5, rel=0.04)


def test_rano_diameters_do_not_cross_necrosis():
    x, y, z = build_world_coordinates((61, 61, 3), (1, 1, 1))
    radius = np.hypot(x, y) + 0 * z
    [lesion] = lesions(build_result(np.select([radius < 16, radius <= 20], [Label.NCR, Label.ET])))
    assert lesion.diameters.long_mm == pytest.approx(2 * np.sqrt(20**2 - 16**2), abs=3)


def test_lesions_are_sorted_by_volume_and_centre_is_inside_tumour():
    labels = np.zeros((30, 30, 30))
    labels[2:6, 2:6, 2:6] = labels[10:28, 10:28, 10:28] = Label.ED
    labels[12:26, 12:26, 12:26] = 0
    result = build_result(labels)
    assert [(lesion.volume_ml, lesion.diameters) for lesion in lesions(result)] == [
        (3.088, None),
        (0.064, None),
    ]
    assert result.labels[*result.grid.to_index(find_tumour_centre(result)).round().astype(int)]


def test_scores_of_two_cubes_match_analytic_values():
    prediction, reference = np.zeros((2, 20, 20, 20), np.uint8)
    reference[2:12, 2:12, 2:12] = prediction[5:15, 2:12, 2:12] = Label.ED
    prediction[0, 0, 19] = Label.NCR
    scores = compute_scores(prediction, reference, Grid(prediction.shape, np.diag([2.0, 1, 1, 1])))
    wt_scores, tc_scores, et_scores = scores.values()
    assert (wt_scores.dice, wt_scores.sensitivity, wt_scores.precision) == (1400 / 2001, 0.7, 700 / 1001)
    assert (wt_scores.specificity, wt_scores.hd95, wt_scores.lesion_dice) == (6699 / 7000, 6, 0.35)
    assert (tc_scores.dice, tc_scores.hd95, tc_scores.lesion_dice) == (0, 373.13, 0)
    assert (et_scores.dice, et_scores.hd95, et_scores.lesion_dice) == (1, 0, 1)


def test_hd95_matches_monai():
    """The expected value is from `compute_hausdorff_distance` of MONAI 1.6.2 on these masks."""
    first_mask, second_mask = np.pad(
        np.random.default_rng(0).random((2, 9, 9, 9)) > [[[[0.4]]], [[[0.97]]]], [(0, 0)] + [(2, 2)] * 3
    )
    assert compute_hd95(first_mask, second_mask, np.array([1.1, 2.3, 0.7])) == pytest.approx(
        4.33013, rel=1e-5
    )


def test_lesion_wise_dice_handles_merged_missed_small_and_false_lesions():
    prediction, reference = np.zeros((2, 70, 12, 12), bool)
    reference[4:8, 4:8, 4:8] = reference[13:17, 4:8, 4:8] = True  # 5 voxels apart: merged into one lesion
    prediction[4:8, 4:8, 4:8] = True  # half of that lesion: Dice 2/3
    reference[26:30, 4:8, 4:8] = True  # false negative: Dice 0
    reference[40:42, 3:8, 3:8] = prediction[40:42, 3:8, 3:8] = True  # 50 mm³: ignored, not a false positive
    prediction[60, 5, 5] = True  # false positive: Dice 0
    assert compute_lesion_dice(prediction, reference, 0.001) == pytest.approx(2 / 9)


def test_bootstrap_interval_approximates_normal_interval():
    values = np.random.default_rng(1).normal(0.8, 0.1, 100)
    mean_estimate = summary.estimate_mean([*values, np.nan])
    assert mean_estimate.cases == 100
    assert (mean_estimate.high - mean_estimate.low) / 2 == pytest.approx(1.96 * values.std() / 10, rel=0.1)


def _build_overconfident_case(seed, calibration=None, regions=tuple(Region), kind=InputKind.CURATED):
    """Return a result whose logits are twice the true logits, and a reference sampled from the true ones."""
    rng = np.random.default_rng(seed)
    radius = np.sqrt(sum(axis**2 for axis in build_world_coordinates((30,) * 3, (1,) * 3)))
    sharpness = rng.uniform(0.7, 4)
    logits = np.stack([(size - radius) * sharpness for size in (5, 7, 10)]).clip(-6, 6)
    reference = build_labels_from_masks(name_regions(special.expit(logits) > rng.random(radius.shape)))
    temperature = calibration.temperatures if calibration else (1, 1, 1)
    nested_probabilities = np.stack(
        list(
            nest_regions(
                name_regions(special.expit(2 * logits / np.reshape(temperature, (3, 1, 1, 1))))
            ).values()
        )
    )
    provenance_fields = {
        "input_kind": kind,
        "calibration": calibration,
        "settings": AppliedOptions(protocol=Protocol()),
    }
    result = build_result(
        build_labels_from_masks(name_regions(logits > 0)),
        nested_probabilities=nested_probabilities,
        **provenance_fields,
    )
    return result, LabelMap(reference, result.grid, regions)


def _fit_calibration(case_count, kind=InputKind.CURATED, regions=tuple(Region), previous_calibration=None):
    evidence = [
        calibrate.collect_calibration_samples(*_build_overconfident_case(seed, None, regions))
        for seed in range(case_count)
    ]
    return calibrate.fit_calibration({kind: evidence}, "test", previous_calibration)


@pytest.mark.parametrize(("case_count", "expected_coverage"), [(10, 0.81), (14, 0.86), (19, 0.9), (40, 0.9)])
def test_interval_coverage_is_limited_by_sample_size(case_count, expected_coverage):
    assert (
        build_record(_build_overconfident_case(50, _fit_calibration(case_count))[0]).interval_coverage
        == expected_coverage
    )


def test_wt_only_references_calibrate_only_wt_for_their_input_kind():
    calibration = _fit_calibration(20, InputKind.CLINICAL, (Region.WT,))
    clinical_result, curated_result = (
        _build_overconfident_case(50, calibration, kind=kind)[0] for kind in ("clinical", InputKind.CURATED)
    )
    assert [
        region
        for region, region_statistics in statistics(clinical_result).items()
        if region_statistics.volume_interval_ml
    ] == ["WT"]
    assert (
        statistics(curated_result)["WT"].expected_dice,
        "curated" in curated_result.no_estimate_reason,
    ) == (None, True)


def test_clinical_calibration_preserves_curated_estimators_and_subregion_temperatures():
    curated_calibration = _fit_calibration(10)
    combined_calibration = _fit_calibration(
        12, InputKind.CLINICAL, (Region.WT,), previous_calibration=curated_calibration
    )
    assert (
        combined_calibration.estimators[InputKind.CURATED]
        == curated_calibration.estimators[InputKind.CURATED]
    )
    assert combined_calibration.estimators[InputKind.CLINICAL].cases == 12
    assert combined_calibration.temperatures[:2] == curated_calibration.temperatures[:2] != (1, 1)


def test_uncertain_enhancement_extends_et_interval_to_zero():
    confident_result = _build_overconfident_case(50, _fit_calibration(20))[0]
    uncertain_result = replace(
        confident_result, origin=confident_result.origin.model_copy(update={"enhancement_in_doubt": True})
    )
    low, high = statistics(confident_result)["ET"].volume_interval_ml
    assert (low > 0, statistics(uncertain_result)["ET"].volume_interval_ml) == (True, (0, high))


def test_calibration_recovers_temperature_and_generalises_to_held_out_cases():
    fitted_calibration = _fit_calibration(30)
    assert fitted_calibration.temperatures[1] == pytest.approx(2, abs=0.2)
    calibrated_quality, uncalibrated_quality = (
        summary.evaluate_confidence(
            [summary.score_result(*_build_overconfident_case(seed, calibration)) for seed in range(30, 45)]
        )
        for calibration in (fitted_calibration, None)
    )
    assert calibrated_quality["calibration_error"] < uncalibrated_quality["calibration_error"]
    assert calibrated_quality["expected_dice_spearman"] > 0.9
    assert calibrated_quality["expected_dice_error"] < calibrated_quality["best_constant_error"]
    assert calibrated_quality["interval_coverage"] >= 0.8
    assert "interval_coverage" not in uncalibrated_quality


def test_uncertain_locations_are_sorted_by_uncertainty():
    nested_probabilities = np.zeros((3, 40, 40, 40))
    nested_probabilities[2, 5:15, 5:15, 5:15], nested_probabilities[2, 25:35, 25:35, 25:35] = 0.8, 0.45
    result = build_result(
        build_labels_from_masks(name_regions(nested_probabilities > 0.5)),
        nested_probabilities=nested_probabilities,
    )
    first_index, *other_indices = result.grid.to_index(find_uncertainty_peaks(result))
    assert (first_index > 25).all()
    assert any((voxel_index < 15).all() for voxel_index in other_indices)


def test_consensus_difference_and_disagreement_match_overlapping_boxes():
    results = []
    for stop_index in (6, 8, 18):
        labels = np.zeros((20, 9, 9))
        labels[2:stop_index, 2:7, 2:7] = Label.ET
        results.append(build_result(labels))
    assert np.array_equal(comparison.compute_consensus(results).labels, results[1].labels)
    difference_map = comparison.compute_difference_map(results[1].labels, results[0].labels, Region.ET)
    assert np.bincount(difference_map.ravel())[1:].tolist() == [50, 0, 100]
    assert comparison.compute_dice_between(results[0], results[1], Region.WT) == 0.8
    assert 8 < results[0].grid.to_index(comparison.find_disagreements(results, Region.WT)[0])[0] < 17
