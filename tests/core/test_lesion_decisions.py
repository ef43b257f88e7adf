"""Cavities, cysts and candidates, from hand-made logits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from cfci_core.cases.candidates import Candidate
from cfci_core.cases.lesion_classifier import LesionClassifier, LesionFeature
from cfci_core.cases.protocol import Protocol
from cfci_core.geometry import Grid
from cfci_core.inference.postprocess import postprocess
from cfci_core.labels import Channel, Label
from cfci_core.measure.comparison import compute_consensus
from cfci_core.measure.detection import LesionSample, fit_lesion_classifier
from cfci_core.measure.follow_up import crop_result
from cfci_core.measure.statistics import compute_cavity_ml, statistics
from cfci_core.preprocess.normalise import NormalisedCase
from tests.core.test_measures import build_result

GRID = Grid((60, 40, 40), np.eye(4))
RADIUS = torch.from_numpy(np.linalg.norm(np.indices(GRID.shape).T - (20, 20, 20), axis=-1).T)
FLUID, WALL = RADIUS < 10, (RADIUS >= 10) & (RADIUS < 14)
CLASSIFIER = LesionClassifier(weights={LesionFeature.MEAN_PROBABILITY: 2}, bias=-4, method="")


def build_logits():
    return {channel: torch.full(GRID.shape, -9.0) for channel in Channel if channel != Channel.BACKGROUND}


def run_postprocess(logits, **options):
    normalised = NormalisedCase(torch.zeros(4, *GRID.shape), np.ones(GRID.shape, bool), GRID, np.zeros(1))
    return postprocess(logits, normalised, GRID, Protocol(), None, **options)


@pytest.mark.parametrize(
    ("cavity_probability", "wall_channels", "is_post_treatment", "expected_label"),
    [
        (0.95, [Channel.WT], False, Label.CAVITY),
        (0.95, [], False, Label.CAVITY),
        (0.95, [Channel.WT, Channel.TC, Channel.ET], False, Label.NCR),  # a cyst in an enhancing ring
        (0.95, [Channel.WT, Channel.TC, Channel.ET], True, Label.CAVITY),  # a recurrence around a cavity
        (0.3, [Channel.WT], False, Label.NCR),
        (0.3, [Channel.WT], True, Label.CAVITY),
        (0.15, [Channel.WT], True, Label.NCR),
    ],
)
def test_fluid_is_labelled_whole_as_cavity_or_necrosis(
    cavity_probability, wall_channels, is_post_treatment, expected_label
):
    logits, logit = build_logits(), float(np.log(cavity_probability / (1 - cavity_probability)))
    logits[Channel.CAVITY][FLUID], logits[Channel.TC][FLUID], logits[Channel.WT][FLUID] = (
        logit,
        -logit,
        -logit,
    )
    for channel in wall_channels:
        logits[channel][WALL] = 9
    labels = run_postprocess(logits, is_post_treatment=is_post_treatment).labels
    assert set(labels[FLUID.numpy()].tolist()) == {expected_label}
    assert Label.CAVITY not in labels[~FLUID.numpy()]


@pytest.mark.parametrize(("is_post_treatment", "expected_voxel_count"), [(False, 0), (True, 1000)])
def test_small_cavity_needs_post_treatment_flag(is_post_treatment, expected_voxel_count):
    logits = build_logits()
    logits[Channel.CAVITY][5:15, 5:15, 5:15] = 9
    assert (
        np.count_nonzero(run_postprocess(logits, is_post_treatment=is_post_treatment).labels)
        == expected_voxel_count
    )


@pytest.fixture
def postprocessed():
    """A doubtful large lesion, a sure small one, and an improbable tiny one."""
    logits = build_logits()
    logits[Channel.WT][2:22, 2:22, 2:12] = 1.5
    logits[Channel.WT][40:46, 10:16, 10:16] = 6
    logits[Channel.WT][50:53, 30:33, 30:33] = 0.2
    return run_postprocess(logits, lesion_classifier=CLASSIFIER)


def test_doubtful_largest_lesion_becomes_candidate(postprocessed):
    (candidate,) = postprocessed.candidates
    assert (candidate.volume_ml, candidate.start, candidate.probability) == (4, (2, 2, 2), 0.269)
    assert np.count_nonzero(postprocessed.labels) == 216


def test_candidate_is_measured_only_after_acceptance(postprocessed):
    stored = Candidate.model_validate_json(postprocessed.candidates[0].model_dump_json())
    result = replace(build_result(postprocessed.labels, candidates=(stored,)), grid=GRID)
    accepted = result.accept_candidate(result.candidates[0])
    assert [statistics(version)["WT"].volume_ml for version in (result, accepted)] == [0.216, 4.216]
    assert (accepted.candidates, accepted.is_edited) == ((), True)


def test_follow_up_warns_of_pending_candidates(postprocessed):
    result = replace(build_result(postprocessed.labels, candidates=postprocessed.candidates), grid=GRID)
    (warning,) = crop_result(result).origin.warnings
    assert warning.startswith("Candidates awaiting review: 1, with 4.0 mL")
    assert crop_result(result.accept_candidate(result.candidates[0])).origin.warnings == ()


@pytest.mark.parametrize("changes", [{"voxels": "AAAA"}, {"shape": (2, 2, 2)}])
def test_damaged_candidate_fails_validation(postprocessed, changes):
    with pytest.raises(ValidationError):
        Candidate.model_validate(postprocessed.candidates[0].model_dump() | changes)


def test_lesion_classifier_recovers_probabilities_with_non_negative_weights():
    generator = np.random.default_rng(0)
    features = [dict(zip(LesionFeature, row, strict=True)) for row in generator.normal(size=(4000, 4))]
    logits = np.array(
        [2 * row[LesionFeature.VOLUME] - 0.2 * row[LesionFeature.PROXIMITY] - 1 for row in features]
    )
    samples = list(map(LesionSample, features, generator.logistic(size=len(logits)) < logits))
    classifier = fit_lesion_classifier(samples, "")
    assert (classifier.weights[LesionFeature.VOLUME], classifier.bias) == pytest.approx((2, -1), abs=0.15)
    assert classifier.weights[LesionFeature.PROXIMITY] == 0
    assert fit_lesion_classifier(samples[:12], "") is None


def test_consensus_keeps_majority_cavity():
    labels = np.zeros((10, 10, 10), np.uint8)
    labels[:5] = Label.CAVITY
    results = [build_result(labels), build_result(labels), build_result(labels // 4)]
    assert compute_cavity_ml(compute_consensus(results)) == 0.5
