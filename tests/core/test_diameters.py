"""Overall, RANO and moved diameters; the minimum lesion; the location of separate lesions."""

from dataclasses import replace

import numpy as np
import pytest

from cfci_core.api import lesions, location
from cfci_core.cases.annotations import DiameterKind, ManualDiameters
from cfci_core.cases.label_maps import read_labels
from cfci_core.labels import Convention, Label
from cfci_core.measure.diameters import measure_diameters
from cfci_core.measure.location import MNI_GRID
from tests.benchmark.diameters import measure_overall_product, rotate_labels
from tests.core.test_measures import build_result, build_world_coordinates

SHAPE = (85, 61, 55)
X, Y, Z = build_world_coordinates(SHAPE, (1, 1, 1))


def build_ellipsoid(axis_lengths, centre=(0, 0, 0)):
    return (
        sum(
            ((axis - offset) / length) ** 2
            for axis, offset, length in zip((X, Y, Z), centre, axis_lengths, strict=True)
        )
        <= 0.25
    )


def build_shell(diameter_mm=40, rim_mm=3, inner_label=Label.NCR):
    inner_mask, outer_mask = (build_ellipsoid([size] * 3) for size in (diameter_mm - 2 * rim_mm, diameter_mm))
    return np.select([inner_mask, outer_mask], [inner_label, Label.ET])


def measure_labels(labels, kind):
    result = build_result(labels)
    return measure_diameters(labels == Label.ET, result.grid, result, kind)


def get_lengths(diameters):
    return diameters.long_mm, diameters.short_mm


@pytest.mark.parametrize("diameter_mm", [29, 39])  # 13 and 31 mL
def test_thin_ring_has_overall_diameters_but_is_not_measurable(diameter_mm):
    [lesion] = lesions(build_result(build_shell(diameter_mm)))
    assert get_lengths(lesion.overall_diameters) == pytest.approx([diameter_mm] * 2, abs=1.3)
    assert (lesion.diameters.measurable, lesion.diameters.short_mm < 5) == (False, True)


def test_overall_diameters_span_incomplete_ring_but_not_adjacent_non_enhancing_core():
    labels = np.where(build_ellipsoid((40, 30, 30), (20, 0, 0)), Label.NCR, 0)
    labels = np.where(build_shell() > 0, build_shell(), labels)
    labels[(labels == Label.ET) & (X > 0) & (abs(Y) < 4)] = Label.NCR
    assert get_lengths(measure_labels(labels, DiameterKind.OVERALL)) == pytest.approx((40, 40), abs=1.5)


@pytest.mark.parametrize("cavity_label", [Label.CAVITY, Label.BACKGROUND])
def test_overall_diameters_never_cross_large_cavity(cavity_label):
    labels = build_shell(inner_label=cavity_label)
    diameters = measure_labels(labels, DiameterKind.OVERALL)
    points = np.linspace(*np.swapaxes([diameters.long, diameters.short], 0, 1), 50)
    assert np.linalg.norm(points, axis=-1).min() > 16
    assert (diameters.measurable, diameters.short_mm < 5) == (False, True)


@pytest.mark.parametrize("kind", DiameterKind)
def test_diameters_never_cross_small_cavity(kind):
    labels = np.where(build_ellipsoid((40, 40, 12)), Label.ET, 0)
    labels[np.hypot(X, Y) + 0 * Z < 4] = Label.CAVITY
    diameters = measure_labels(labels, kind)
    points = np.linspace(*np.swapaxes([diameters.long, diameters.short], 0, 1), 100)
    assert np.linalg.norm(points[..., :2], axis=-1).min() > 3


def test_overall_product_is_stable_under_rotation():
    labels = np.where(build_ellipsoid((24, 12, 12), (22, 5, 0)), Label.ET, build_shell(rim_mm=2))
    original_product, rotated_product = map(measure_overall_product, (labels, rotate_labels(labels, "x")))
    assert rotated_product == pytest.approx(original_product, rel=0.05)


@pytest.mark.parametrize(
    ("axis_lengths", "centre"),
    [
        pytest.param((14, 29, 14), (24, 0, 0), id="tangential"),
        pytest.param((29, 14, 6), (27, 0, 0), id="flat and radial"),
        pytest.param((29, 14, 14), (22, 0, 17), id="oblique"),
    ],
)
def test_rano_diameters_find_nodule_attached_to_ring(axis_lengths, centre):
    diameter_mm = 30 if axis_lengths[2] < 8 else 40
    labels = np.where(build_ellipsoid(axis_lengths, centre), Label.ET, build_shell(diameter_mm))
    [lesion] = lesions(build_result(labels))
    assert lesion.diameters.measurable
    assert get_lengths(lesion.diameters) == pytest.approx((29, 14), abs=3)


def test_necrotic_voxels_in_nodule_attached_to_ring_do_not_change_its_diameters():
    nodule = build_ellipsoid((14, 29, 14), (24, 0, 0))
    labels = np.where(nodule, Label.ET, build_shell())
    perforated = np.where(nodule & (X == 24) & (Y % 5 == 0) & (abs(Y) < 8) & (abs(Z) < 4), Label.NCR, labels)
    expected, actual = (
        get_lengths(measure_labels(values, DiameterKind.RANO)) for values in (labels, perforated)
    )
    assert actual == pytest.approx(expected)


def test_ring_with_thin_spur_is_measured_on_its_rim():
    labels = np.where((X > 18) & (Y == 0) & (Z == 0), Label.ET, build_shell())
    assert measure_labels(labels, DiameterKind.RANO).short_mm > 2


@pytest.mark.parametrize("has_nodule", [False, True])
def test_rano_diameters_do_not_depend_on_ncr_or_edema(has_nodule):
    nodule = build_ellipsoid((16, 16, 16), (20, 0, 0)) & has_nodule
    diameters = {
        measure_labels(np.where(nodule, Label.ET, build_shell(inner_label=label)), DiameterKind.RANO)
        for label in (Label.NCR, Label.ED, Label.BACKGROUND)
    }
    assert [pair.measurable for pair in diameters] == [has_nodule]


def test_flat_rim_under_cavity_is_not_measurable():
    labels = np.select(
        [build_ellipsoid((30, 30, 5)), build_ellipsoid((36, 36, 24), (0, 0, 12))], [Label.ET, Label.CAVITY]
    )
    assert not measure_labels(labels, DiameterKind.RANO).measurable


@pytest.mark.parametrize("kind", DiameterKind)
@pytest.mark.parametrize(("lengths", "is_measurable"), [((41, 11), True), ((39, 9), False), ((5, 3), False)])
def test_shrinking_target_beside_cavity_keeps_its_size(kind, lengths, is_measurable):
    target = build_ellipsoid((*lengths, 11))
    labels = np.select([target, build_ellipsoid((30, 24, 24), (0, 16, 0))], [Label.ET, Label.CAVITY])
    diameters = measure_labels(labels, kind)
    assert (get_lengths(diameters), diameters.measurable) == (pytest.approx(lengths, abs=1.2), is_measurable)


def test_empty_mask_is_rejected():
    with pytest.raises(ValueError, match="mask is empty"):
        measure_labels(np.zeros(SHAPE), DiameterKind.RANO)


def build_moved_pair(within, *, enhancing=True, overall=False):
    return ManualDiameters(
        enhancing=enhancing,
        overall=overall,
        within=within,
        long=((-24, 0, 0), (24, 0, 0)),
        short=((0, -15, 0), (0, 15, 0)),
    )


@pytest.mark.parametrize("centre_label", [Label.NCR, Label.ET])
def test_moved_diameters_apply_when_their_point_is_in_necrotic_centre(centre_label):
    labels = build_shell(30, 11)
    labels[build_ellipsoid((2, 2, 2))] = centre_label
    [lesion] = lesions(build_result(labels, own_diameters=(build_moved_pair((0, 0, 0)),)))
    assert (get_lengths(lesion.diameters), lesion.diameters.moved) == ((48, 30), True)
    assert not lesion.overall_diameters.moved


def test_moved_diameters_apply_only_to_their_kind_and_lesion():
    labels = np.where(build_ellipsoid((10, 10, 10), (20, 0, 0)), Label.ET, build_shell(20))
    pairs = (build_moved_pair((20, 0, 0), overall=True), build_moved_pair((0, 0, 0), enhancing=False))
    moved_kinds = [
        [pair.kind for pair in lesion.displayed_diameters if pair.moved]
        for lesion in lesions(build_result(labels, own_diameters=pairs))
    ]
    assert moved_kinds == [[DiameterKind.FLAIR], [DiameterKind.OVERALL]]


@pytest.mark.parametrize(
    ("spacing_mm", "voxel_count", "label", "lesion_count"),
    [
        (1, 1, Label.ET, 0),
        (5, 1, Label.ET, 0),
        (5, 2, Label.ED, 1),
        (1, 49, Label.ED, 0),
        (1, 50, Label.ED, 1),
        (1, 9, Label.ET, 0),
        (1, 10, Label.ET, 1),
    ],
)
def test_minimum_lesion_size(spacing_mm, voxel_count, label, lesion_count):
    labels = np.where(np.arange(64).reshape(4, 4, 4) < voxel_count, label, 0)
    assert len(lesions(build_result(labels, [spacing_mm] * 3))) == lesion_count


def test_separate_lesions_are_each_located():
    grid = MNI_GRID.downsample(2)
    labels = np.zeros(grid.shape, np.uint8)
    for centre_mni, radius in (((-25, 45, 15), 5), ((28, -62, -38), 3), ((50, -20, -18), 1)):
        labels[
            *(slice(index - radius, index + radius) for index in grid.to_index(centre_mni).astype(int))
        ] = Label.ED
    result = replace(build_result(labels, to_mni=np.eye(4).tolist()), grid=grid)
    assert [lesion.location.text for lesion in lesions(result)] == [
        "left frontal",
        "right cerebellar",
        "right temporal",
    ]
    assert (location(result).text, location(result).crosses_midline) == (
        "left frontal; right cerebellar",
        False,
    )


def test_real_ring_enhancing_lesion_has_same_rano_diameters_without_ncr(real_directory):
    labels = read_labels(next(real_directory.glob("*_seg.nii*")), convention=Convention.BRATS2020).labels
    [original], [relabelled] = (
        lesions(build_result(values)) for values in (labels, np.where(labels == Label.NCR, Label.ED, labels))
    )
    assert (original.foci, original.diameters.measurable) == (relabelled.foci, True)
    assert get_lengths(original.overall_diameters) == pytest.approx((53, 48), abs=2)
