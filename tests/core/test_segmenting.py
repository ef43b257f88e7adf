import socket
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from cfci_core import labels
from cfci_core.api import CfciError, Options, Region, Segmenter, open_case, statistics, write_result
from cfci_core.cases.calibration import Calibration
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.protocol import AUTHORS_PROTOCOL, PAPER_PROTOCOL_OVERRIDES, Protocol
from cfci_core.cases.scan import Scan
from cfci_core.errors import Remedy
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.inference import cfci_predictor
from cfci_core.inference.postprocess import postprocess
from cfci_core.inference.scff_weights import compute_scff_weights
from cfci_core.inference.tta import Inferer
from cfci_core.io import nifti
from cfci_core.labels import Label
from cfci_core.measure.scores import compute_dice
from cfci_core.modality import CHANNELS, Modality, list_missing_modality_sets
from cfci_core.models.fingerprint import match_fingerprints
from cfci_core.network.config import PRESETS
from cfci_core.preprocess.normalise import NormalisedCase, normalise
from cfci_core.preprocess.prepare import prepare
from cfci_core.transforms import build_rigid_transform
from tests.builders import get_scan_volumes, name_regions, needs_bfloat16, save_case, stack_probabilities

T1, T1CE, T2, FLAIR = Modality


def compute_region_dice(result, reference_labels, grid):
    resampled_labels = resample(Volume(result.labels, result.grid), grid, nearest=True)
    return {
        region: compute_dice(
            labels.compute_region_mask(resampled_labels, region),
            labels.compute_region_mask(reference_labels, region),
        )
        for region in Region
    }


def test_bundled_model_segments_synthetic_tumour(result, truth):
    assert min(compute_region_dice(result, truth, result.grid).values()) > 0.75
    assert statistics(result)[Region.WT].side == "left"
    et, tc, wt = stack_probabilities(result)
    assert (et <= tc).all()
    assert (tc <= wt).all()


def test_bundled_model_segments_real_case_without_warnings(real_case, real_result):
    dice_by_region = compute_region_dice(
        real_result, read_reference(real_case.files, real_case).labels, real_case.grid
    )
    assert min(dice_by_region[region] for region in labels.SCORED_REGIONS) > 0.85
    assert statistics(real_result)[Region.WT].side == "right"
    assert (real_result.origin.trained_on, real_result.origin.warnings) == (False, ())


def _normalise_globally(volume):
    return Volume(((volume.data - volume.data.mean()) / volume.data.std()).astype("f4"), volume.grid)


def _normalise_within_brain(volume):
    brain_intensities = volume.data[volume.data != 0]
    return Volume(
        np.where(
            volume.data != 0, (volume.data - brain_intensities.mean()) / brain_intensities.std(), 0
        ).astype("f4"),
        volume.grid,
    )


def _resample_volume(volume, grid):
    return Volume(resample(volume, grid), grid)


def _pad_volume(volume):
    return _resample_volume(
        volume, volume.grid.crop_or_pad((-7, -3, -20), np.add(volume.grid.shape, (10, 31, 25)))
    )


EQUIVALENT_ENCODINGS = {
    "z-scored, then padded with zeros": lambda volume: _pad_volume(_normalise_globally(volume)),
    "NaN around the brain": lambda volume: Volume(
        np.where(volume.data != 0, volume.data, np.nan).astype("f4"), volume.grid
    ),
    "z-scored in the brain": _normalise_within_brain,
    "0 to 1, cropped": lambda volume: Volume(volume.data / np.float32(volume.data.max()), volume.grid).crop(
        find_foreground_box(volume)
    ),
    "half-millimetre rows": lambda volume: Volume(
        volume.data.repeat(2, 0),
        Grid(
            (2 * volume.grid.shape[0], *volume.grid.shape[1:]),
            volume.grid.affine @ [[0.5, 0, 0, -0.25], *np.eye(4)[1:]],
        ),
    ),
}


def find_foreground_box(volume):
    return Scan.from_image("", nifti.from_affine(volume.data, volume.grid.affine)).foreground.box


@cache
def compute_reference_fingerprint(case):
    return prepare(case).fingerprint


@pytest.mark.parametrize("kind", EQUIVALENT_ENCODINGS)
def test_result_is_invariant_to_intensity_scale_padding_and_grid(
    tmp_path, patient, patient_result, segmenter, kind
):
    volumes = {name: EQUIVALENT_ENCODINGS[kind](volume) for name, volume in get_scan_volumes(patient).items()}
    prepared = prepare(open_case(save_case(tmp_path / "c", volumes, ["LPS", "SAL", "PIR", "RAS"])))
    result = segmenter.segment(prepared)
    # On a finer grid, boundaries are interpolated, which shifts thin NCR structures by a quarter of a voxel.
    regions = labels.SCORED_REGIONS if "millimetre" in kind else Region
    assert (
        min(compute_region_dice(result, patient_result.labels, patient.grid)[region] for region in regions)
        >= 0.98
    )
    assert statistics(result)[Region.WT].volume_ml == pytest.approx(
        statistics(patient_result)[Region.WT].volume_ml, 0.01
    )
    assert match_fingerprints([prepared.fingerprint], [compute_reference_fingerprint(patient)]).all()


def test_oblique_affine_does_not_change_labels(tmp_path, demo_case, result, segmenter):
    transform = build_rigid_transform(np.zeros(3), np.full(3, 40), (12, -8, 15))
    volumes = {
        name: Volume(volume.data, Grid(volume.grid.shape, transform @ volume.grid.affine))
        for name, volume in get_scan_volumes(demo_case).items()
    }
    oblique_result = segmenter.segment(open_case(save_case(tmp_path / "c", volumes, ["LPS"])))
    assert np.array_equal(oblique_result.labels, result.labels)
    assert statistics(oblique_result)[Region.WT].side == "left"


@pytest.mark.parametrize("missing_modalities", list_missing_modality_sets(3), ids="+".join)
def test_supported_scan_subsets_are_segmented_with_allow_missing(
    demo_case, truth, segmenter, missing_modalities
):
    case = replace(
        demo_case,
        scans={
            modality: scan for modality, scan in demo_case.scans.items() if modality not in missing_modalities
        },
    )
    with pytest.raises(CfciError, match=f"No {' or '.join(missing_modalities)} scan") as exc_info:
        segmenter.segment(case)
    assert exc_info.value.remedies[0] is Remedy.ALLOW_MISSING
    result = segmenter.segment(case, Options(allow_missing=True, flips=1))
    reported_regions = [
        region
        for region, region_statistics in statistics(result).items()
        if region_statistics.volume_ml is not None
    ]
    assert reported_regions == ([Region.WT] if T1CE in missing_modalities else list(Region))
    assert compute_region_dice(result, truth, demo_case.grid)[Region.WT] > 0.75
    assert f"without {' or '.join(missing_modalities)}" in result.origin.warnings[0]


def test_unsupported_scan_subsets_are_rejected_with_allow_missing(demo_case, segmenter):
    options = Options(allow_missing=True)
    with pytest.raises(CfciError, match="Without FLAIR") as exc_info:
        segmenter.segment(
            replace(demo_case, scans={modality: demo_case.scans[modality] for modality in (T1, T1CE)}),
            options,
        )
    assert Remedy.ALLOW_MISSING not in exc_info.value.remedies
    with pytest.raises(CfciError, match="not trained to do without so many"):
        Segmenter("ablation-full").segment(replace(demo_case, scans={FLAIR: demo_case.scans[FLAIR]}), options)


def test_implausible_voxel_size_is_rejected(tmp_path, demo_case):
    tiny_grid = Grid(demo_case.grid.shape, np.diag([0.1, 0.1, 0.1, 1]))
    case = open_case(
        save_case(
            tmp_path / "c",
            {name: Volume(volume.data, tiny_grid) for name, volume in get_scan_volumes(demo_case).items()},
        )
    )
    with pytest.raises(CfciError, match="voxel size"):
        prepare(case)


def test_authors_normalisation_is_z_score_of_padded_volume(real_case):
    normalised = normalise(real_case, AUTHORS_PROTOCOL.model_copy(update=PAPER_PROTOCOL_OVERRIDES))
    padded_t2 = np.pad(real_case.scans[T2].volume.data[::-1, ::-1].astype(float), ((0, 0), (0, 0), (3, 2)))
    assert np.allclose(normalised.image[1], (padded_t2 - padded_t2.mean()) / padded_t2.std(), atol=1e-4)


class IdentityNetwork(torch.nn.Module):
    """A stub network that returns its first three input channels as logits, and counts input samples."""

    config = PRESETS["compact"]
    sample_count = 0

    def forward(self, image):
        self.sample_count += len(image)
        return [image[:, :3]]


@pytest.mark.parametrize(
    ("protocol_overrides", "expected_pass_count"), [(PAPER_PROTOCOL_OVERRIDES, 50), ({"flips": 2}, 16)]
)
def test_sliding_window_and_flip_tta_reconstruct_input(protocol_overrides, expected_pass_count):
    shape = (240, 240, 160) if expected_pass_count == 50 else (140, 170, 135)
    image = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    normalised = NormalisedCase(
        torch.from_numpy(image), image[0] > 0, Grid(shape, np.eye(4)), np.zeros((4, 1, 1, 1), "f4")
    )
    network, progress_fractions = IdentityNetwork(), []
    logits = Inferer(
        network, torch.device("cpu"), torch.float32, 1, progress_fractions.append
    ).compute_logits(normalised, AUTHORS_PROTOCOL.model_copy(update=protocol_overrides))
    assert np.allclose(logits, image[:3], atol=1e-4)
    assert (network.sample_count, progress_fractions[-1]) == (expected_pass_count, 1)


def build_zero_input(grid):
    return NormalisedCase(torch.zeros(4, *grid.shape), np.ones(grid.shape, bool), grid, np.zeros(1))


@pytest.mark.parametrize(
    ("enhancement", "expect_et", "expect_uncertain"),
    [(0.3, False, True), (0.9, True, True), (2, True, False)],
)
def test_et_requires_t1ce_enhancement_and_is_uncertain_when_faint(enhancement, expect_et, expect_uncertain):
    logits, grid = torch.full((3, 30, 30, 30), -9.0), Grid((30, 30, 30), np.eye(4))
    logits[2, 2:28, 2:28, 2:28] = logits[:2, 8:22, 8:22, 8:22] = 9
    normalised = build_zero_input(grid)
    normalised.image[:] = -1
    normalised.image[CHANNELS.index(T1CE)][logits[0] > 0] += enhancement
    postprocessed = postprocess(name_regions(logits), normalised, grid, Protocol(min_enhancement=0.6), None)
    assert (
        (postprocessed.labels == Label.ET).any(),
        not postprocessed.warnings,
        postprocessed.enhancement_in_doubt,
    ) == (expect_et, expect_et, expect_uncertain)


def test_small_et_is_relabelled_only_under_authors_protocol():
    logits, grid = torch.full((3, 20, 20, 20), -9.0), Grid((20, 20, 20), np.eye(4))
    logits[1:, 2:12, 2:12, 2:12] = logits[0, 4:8, 4:8, 4:8] = logits[2, 16:18, 16:18, 16:18] = 9
    normalised = build_zero_input(grid)
    postprocessed = postprocess(name_regions(logits), normalised, grid, Protocol(), None)
    assert (np.bincount(postprocessed.labels.ravel()).tolist(), postprocessed.warnings) == (
        [7000, 936, 0, 64],
        (),
    )
    postprocessed = postprocess(
        name_regions(logits), normalised, grid, Protocol(**PAPER_PROTOCOL_OVERRIDES), None
    )
    assert np.count_nonzero(postprocessed.labels == Label.NCR) == 1000
    assert "64 mm³ of ET became NCR" in postprocessed.warnings[0]


@pytest.mark.parametrize("temperature", [1, 2.5])
def test_low_probability_components_are_removed_except_largest_at_any_temperature(temperature):
    logits, grid = torch.full((3, 30, 9, 9), -9.0), Grid((30, 9, 9), np.eye(4))
    logits[2, 1:10, 2:7, 2:7], logits[2, 14:17, 2:7, 2:7], logits[2, 22:25, 2:7, 2:7] = 0.3, 0.7, 1.0
    normalised = build_zero_input(grid)
    calibration = Calibration.model_construct(temperatures=(temperature,) * 3)
    output_labels = postprocess(
        name_regions(logits), normalised, grid, Protocol(min_certainty=0.7), calibration
    ).labels
    assert output_labels[[5, 15, 23], 4, 4].tolist() == [Label.ED, 0, Label.ED]


def test_small_core_components_take_surrounding_label():
    logits, grid = torch.full((3, 24, 24, 24), -9.0), Grid((24, 24, 24), np.eye(4))
    logits[2, 1:23, 1:23, 1:23] = logits[:2, 4:14, 4:14, 4:14] = 9
    logits[0, 7:11, 7:11, 7:11] = logits[0, 5, 5, 5] = -9  # NCR, and one NCR voxel in the ET rim
    logits[1, 14, 8, 8] = 9  # one NCR voxel on the outer surface of the ET rim
    output_labels = postprocess(name_regions(logits), build_zero_input(grid), grid, Protocol(), None).labels
    assert (
        output_labels[5, 5, 5],
        output_labels[14, 8, 8],
        np.count_nonzero(output_labels == Label.NCR),
    ) == (Label.ET, Label.ED, 64)


def _patch_inferer_logits(monkeypatch, inject_fault):
    """Make the inferer return constant logits: `inject_fault(inferer)`, which may raise, or -9 for None."""

    def mock_logits(inferer, normalised, protocol):
        return torch.full(
            (len(inferer.network.config.output_channels), *normalised.grid.shape),
            inject_fault(inferer) or -9.0,
        )

    monkeypatch.setattr(Inferer, "compute_logits", mock_logits)


def test_nan_logits_retry_in_float32_and_raise_if_still_nonfinite(monkeypatch, demo_case):
    segmenter, prepared = Segmenter(device="cpu"), prepare(demo_case)
    segmenter.predictor.precision = torch.bfloat16
    _patch_inferer_logits(monkeypatch, lambda inferer: np.nan if inferer.precision != torch.float32 else None)
    provenance = segmenter.segment(prepared).origin
    assert provenance.precision == "float32"
    assert "not finite" in provenance.warnings[0]
    _patch_inferer_logits(monkeypatch, lambda inferer: np.nan)
    with pytest.raises(CfciError, match="not finite"):
        segmenter.segment(prepared)


def test_out_of_memory_halves_batch_size_then_falls_back_to_cpu(monkeypatch, demo_case):
    segmenter, attempts = Segmenter(device="cpu"), []
    segmenter.predictor.device = torch.device("cuda")
    monkeypatch.setattr(segmenter.predictor.network, "to", lambda *args, **kwargs: None)
    monkeypatch.setattr(cfci_predictor, "estimate_max_batch_size", lambda *args: 4)

    def raise_on_cuda(inferer):
        attempts.append((inferer.device.type, inferer.batch_size))
        if inferer.device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory")

    _patch_inferer_logits(monkeypatch, raise_on_cuda)
    provenance = segmenter.segment(prepare(demo_case)).origin
    assert attempts == [("cuda", 4), ("cuda", 2), ("cuda", 1), ("cpu", 1)]
    assert (provenance.device, provenance.warnings[-1]) == (
        "cpu",
        "The GPU ran out of memory, so the CPU was used.",
    )


def test_scff_weight_extraction_preserves_labels_and_opens_no_socket(
    monkeypatch, tmp_path, demo_directory, result
):
    def reject_network_access(*args, **kwargs):
        raise AssertionError("a socket was opened")

    monkeypatch.setattr(socket.socket, "__init__", reject_network_access)
    monkeypatch.setattr(socket, "getaddrinfo", reject_network_access)
    segmenter, prepared = Segmenter(device="cpu"), prepare(open_case(demo_directory))
    weights = compute_scff_weights(segmenter, prepared)
    assert len(weights) == 8 * 4
    assert 0 < weights["T1ce over FLAIR, level 0, second channel"].data.std() < 0.5
    repeated_result = segmenter.segment(prepared)
    write_result(repeated_result, tmp_path)
    assert np.array_equal(repeated_result.labels, result.labels)


@needs_bfloat16
def test_bfloat16_labels_match_float32_labels(real_case):
    prepared, segmenter, results = prepare(real_case), Segmenter(device="cpu"), []
    for segmenter.predictor.precision in (torch.float32, torch.bfloat16):
        results.append(segmenter.segment(prepared))
    assert results[1].origin.precision == "bfloat16"
    assert min(compute_region_dice(results[1], results[0].labels, real_case.grid).values()) >= 0.99
