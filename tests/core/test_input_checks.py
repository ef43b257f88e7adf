"""Input checks: an invalid input never yields a volume without an error or a warning."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from cfci_core.api import open_case
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.options import Options
from cfci_core.errors import CfciError, Remedy, SwapRemedy
from cfci_core.geometry import Volume
from cfci_core.inference.segmenter import Segmenter
from cfci_core.labels import Region
from cfci_core.measure.statistics import statistics
from cfci_core.modality import Modality
from cfci_core.models.weights import load_model
from cfci_core.preprocess.prepare import prepare
from tests.builders import get_scan_volumes
from tests.conftest import find_shared_case
from tests.invalid_inputs import (
    crop_at_tumour,
    find_named_modalities,
    generate_invalid_cases,
    perturb_scan,
    replace_scans,
)

pytestmark = pytest.mark.usefixtures("cached_forward_passes")
T1, T1CE, T2, FLAIR = Modality
NO_TTA_OPTIONS = Options(flips=1)


@pytest.mark.parametrize(("first_modality", "second_modality"), list(combinations(Modality, 2)))
def test_swapped_scans_are_rejected_unless_insist_is_set(patient, first_modality, second_modality):
    swapped_case = replace(
        patient,
        scans={
            **patient.scans,
            first_modality: patient.scans[second_modality],
            second_modality: patient.scans[first_modality],
        },
    )
    with pytest.raises(CfciError, match="exchanged") as exc_info:
        prepare(swapped_case)
    assert exc_info.value.remedies == (SwapRemedy(((first_modality, second_modality),)), Remedy.INSIST)
    assert "exchanged" in prepare(swapped_case, Options(insist=True)).failed_checks[0]


def test_duplicate_scan_is_rejected(demo_case):
    with pytest.raises(CfciError, match=r"T1ce .* the same scan as T1"):
        prepare(replace(demo_case, scans={**demo_case.scans, T1CE: demo_case.scans[T1]}))


def test_every_invalid_input_kind_is_rejected_and_names_affected_scans(real_case, segmenter):
    other_case, tumour_mask = (
        open_case(find_shared_case("BraTS-SSA-00007-000")),
        read_reference(real_case.files, real_case).labels > 0,
    )
    for kind, case, invalid_modalities in generate_invalid_cases(
        real_case, other_case, tumour_mask, np.random.default_rng(0)
    ):
        with pytest.raises(CfciError) as exc_info:
            segmenter.segment(case, NO_TTA_OPTIONS)
        assert (kind, find_named_modalities(str(exc_info.value)), exc_info.value.remedies[-1]) == (
            kind,
            invalid_modalities,
            Remedy.INSIST,
        )


def test_ambiguous_t1_given_as_t1ce_is_rejected_by_comparison_with_t1():
    case = open_case(find_shared_case("BraTS-SSA-00007-000"))
    with pytest.raises(CfciError, match=r"T1ce .* without contrast agent"):
        prepare(replace_scans(case, t1ce=perturb_scan(case.scans[T1], np.random.default_rng(0))))


def test_invalid_scan_is_excluded_with_allow_missing_and_used_with_insist(demo_case, segmenter):
    case = replace_scans(demo_case, t1ce=perturb_scan(demo_case.scans[T1], np.random.default_rng(0)))
    with pytest.raises(CfciError) as exc_info:
        segmenter.segment(case, NO_TTA_OPTIONS)
    assert Remedy.OMIT_SCAN in exc_info.value.remedies
    excluded_result = segmenter.segment(case, replace(NO_TTA_OPTIONS, allow_missing=True))
    assert (excluded_result.regions, excluded_result.grid.matches(case.grid)) == ((Region.WT,), True)
    assert "It was left out" in excluded_result.origin.warnings[0]
    forced_result = segmenter.segment(case, replace(NO_TTA_OPTIONS, insist=True))
    assert (len(forced_result.regions), "you insisted" in forced_result.origin.warnings[-1]) == (5, True)


def test_mirrored_scan_and_other_patient_scan_are_rejected(demo_case, other_directory):
    flair = demo_case.scans[FLAIR].volume
    for volume in (Volume(flair.data[::-1], flair.grid), open_case(other_directory).scans[FLAIR].volume):
        with pytest.raises(CfciError, match=r"FLAIR .* does not match the other scans"):
            prepare(replace_scans(demo_case, flair=volume))


def test_truncated_scan_is_rejected_only_if_it_cuts_tumour(demo_case, truth, segmenter):
    with pytest.raises(CfciError, match=r"T1ce .* ends before the tumour does"):
        segmenter.segment(
            replace_scans(demo_case, t1ce=crop_at_tumour(demo_case.scans[T1CE], truth > 0)), NO_TTA_OPTIONS
        )
    x, y, z = demo_case.grid.shape
    truncated_volume = demo_case.scans[T2].volume.crop((slice(0, x), slice(0, y), slice(50, z)))
    provenance = segmenter.segment(replace_scans(demo_case, t2=truncated_volume), NO_TTA_OPTIONS).origin
    assert (provenance.warnings, provenance.notes[-1].startswith("T2 lacks")) == ((), True)


def test_treated_visit_whose_flair_is_cut_short_near_the_tumour_is_segmented(segmenter):
    provenance = segmenter.segment(open_case(find_shared_case("LUMIERE_002_week-047")), NO_TTA_OPTIONS).origin
    assert any(note.startswith("FLAIR lacks") for note in provenance.notes)


def _clip_flair(name, volume):
    return (
        Volume(volume.data.clip(max=np.quantile(volume.data[volume.data > 0], 0.9)), volume.grid)
        if name == "flair"
        else volume
    )


def _add_t1_bias_field(name, volume):
    bias_field = np.exp(np.linspace(-1.5, 1.5, volume.grid.shape[1], dtype="f4"))[:, None]
    return Volume(volume.data * bias_field, volume.grid) if name == "t1" else volume


def _scale_slice_spacing(name, volume):
    return Volume(volume.data, volume.grid.apply_transform(np.diag([1, 1, 1.34, 1])))


@pytest.fixture(scope="module")
def single_pass_segmenter():
    """A segmenter with `flips=1` in its model card, so that a valid case still gets calibrated estimates."""
    model = load_model()
    protocol = model.card.protocol.model_copy(update={"flips": 1})
    return Segmenter(replace(model, card=model.card.model_copy(update={"protocol": protocol})), device="cpu")


@pytest.mark.parametrize(
    ("degrade_scan", "expected_warning"),
    [(_clip_flair, "clipped"), (_add_t1_bias_field, "bias field"), (_scale_slice_spacing, "voxel size")],
)
def test_degraded_scans_get_warning_and_no_volume_interval(
    real_case, single_pass_segmenter, degrade_scan, expected_warning
):
    result = single_pass_segmenter.segment(
        replace_scans(
            real_case,
            **{name: degrade_scan(name, volume) for name, volume in get_scan_volumes(real_case).items()},
        )
    )
    assert expected_warning in result.origin.warnings[0]
    assert statistics(result)[Region.WT].volume_interval_ml is None
