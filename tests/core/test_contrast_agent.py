"""The contrast-agent check: enhancement of veins against T1, and its combination with the network."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from cfci_core.geometry import Grid
from cfci_core.modality import Modality
from cfci_core.models.auxiliary_networks import SCAN_TYPES
from cfci_core.preprocess.check_metrics import CoarseCase
from cfci_core.preprocess.enhancement import measure_enhancement
from cfci_core.preprocess.scan_types import list_type_findings

T1, T1CE, T2, FLAIR = Modality
SHAPE = (70, 84, 64)
BRAIN = np.linalg.norm((np.indices(SHAPE).T - np.divide(SHAPE, 2)) / (33, 40, 30), axis=-1).T < 1
STRAIGHT_SINUS, BASAL_ARTERY, SCALP_FAT = np.s_[34:36, 16:36, 28:30], np.s_[20:50, 52:54, 14:16], np.s_[:, :5]


def simulate_scan(seed, bright_region=None):
    """Return one head's standardised T1 with the noise, shift and bias field of acquisition `seed`."""
    anatomy = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 12, SHAPE), 1.5)
    if bright_region:
        anatomy[bright_region] += 5
    bias_field = np.linspace(-1, 1, SHAPE[1])[:, None] * (-1) ** seed
    noise = np.random.default_rng(seed).normal(0, 0.2, SHAPE)
    return ((np.roll(anatomy, seed % 2, 2) + bias_field + noise) * BRAIN).astype(np.float32)


def build_coarse_case(t1_region, t1ce_region, t1_mask=BRAIN):
    scans = {T1: simulate_scan(1, t1_region), T1CE: simulate_scan(2, t1ce_region)}
    return CoarseCase(scans, {T1: t1_mask, T1CE: BRAIN}, Grid(SHAPE, np.diag([2, 2, 2, 1])))


@pytest.mark.parametrize(
    ("t1_region", "t1ce_region", "expected"),
    [
        (None, STRAIGHT_SINUS, 4),
        (BASAL_ARTERY, STRAIGHT_SINUS, 4),
        (STRAIGHT_SINUS, None, -4),
        (None, None, 0),
        (None, BASAL_ARTERY, 0),
        (None, SCALP_FAT, 0),
    ],
)
def test_enhancement_counts_deep_veins_but_not_arteries_or_fat(t1_region, t1ce_region, expected):
    enhancement = measure_enhancement(build_coarse_case(t1_region, t1ce_region))
    assert enhancement == pytest.approx(expected, abs=0.7)


def test_enhancement_is_unknown_if_t1_does_not_cover_the_veins():
    upper_brain = BRAIN & (np.arange(SHAPE[2]) > 42)
    assert measure_enhancement(build_coarse_case(None, STRAIGHT_SINUS, upper_brain)) is None


@pytest.mark.parametrize(
    ("t1_looks_like", "t1ce_looks_like", "enhancement", "expected_invalid_modalities"),
    [
        (T1, T1CE, 0.2, []),  # the network alone suffices to accept
        (T1, T1, 4, []),
        (T1, T1, 1.5, [()]),  # a warning
        (T1, T1, 0.2, [(T1CE,)]),
        (T1, T1, None, [(T1CE,)]),
        (T1CE, T1CE, 6, []),  # bright arteries on T1
        (T1CE, T1CE, 2, [(T1,)]),
        (T1CE, T1, -4, [(T1, T1CE)]),
        (T1CE, T1, 4, []),
        (T1, T2, 6, [(T1CE,)]),  # bright CSF is no contrast agent
        ("other", T1CE, 6, [(T1,)]),
    ],
)
def test_scan_is_rejected_only_if_enhancement_does_not_refute_the_network(
    t1_looks_like, t1ce_looks_like, enhancement, expected_invalid_modalities
):
    log_probabilities = {
        modality: {scan_type: 0 if scan_type == predicted_type else -7 for scan_type in SCAN_TYPES}
        for modality, predicted_type in ((T1, t1_looks_like), (T1CE, t1ce_looks_like))
    }
    case = SimpleNamespace(scans=dict.fromkeys(Modality, SimpleNamespace(name="scan.nii")))
    findings = list_type_findings(case, log_probabilities, enhancement)
    assert [finding.invalid_modalities for finding in findings] == expected_invalid_modalities
