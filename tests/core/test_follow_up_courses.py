"""Follow-ups of synthetic label volumes: targets, lesion histories and the baseline."""

import numpy as np
import pytest

from cfci_core.errors import CfciError
from cfci_core.labels import Label
from cfci_core.measure.follow_up import FollowUpChoices, Visit, compute_follow_up, crop_result
from tests.core.test_measures import build_result, build_world_coordinates

SHAPE, SPACING = (141, 61, 31), (1, 1, 2)
X, Y, Z = build_world_coordinates(SHAPE, SPACING)


def build_labels(*ellipsoids):
    """Return labels with each (label, centre x, diameter or three diameters) painted in order, in mm."""
    labels = np.zeros(SHAPE, np.uint8)
    for label, centre_x, diameters_mm in ellipsoids:
        a, b, c = np.broadcast_to(diameters_mm, 3) / 2
        labels[((X - centre_x) / a) ** 2 + (Y / b) ** 2 + (Z / c) ** 2 <= 1] = label
    return labels


def compute_course(*visits, **choices):
    """Return the follow-up of `visits`, each a list of arguments for `build_labels`."""
    results = [crop_result(build_result(build_labels(*ellipsoids), SPACING)) for ellipsoids in visits]
    return compute_follow_up(
        "s",
        [Visit(f"v{index}", result, np.eye(4)) for index, result in enumerate(results)],
        FollowUpChoices(**choices),
    )


def list_target_names(time_point):
    return [target.names for target in time_point.targets]


def test_target_is_measured_below_measurable_size_until_it_disappears():
    sizes_mm = [(41, 11.5, 11.5), (39, 9, 9), 4]
    _, narrow, tiny, absent = compute_course(*([(Label.ET, 0, size)] for size in sizes_mm), []).time_points
    assert (narrow.lesions[0].measurable, narrow.targets[0].diameters_mm) == (
        False,
        (pytest.approx((39, 9), abs=1.5),),
    )
    assert (
        narrow.products_change_percent
        == narrow.target_products_change_percent["ET"]
        == pytest.approx(-24, abs=10)
    )
    assert narrow.thresholds_reached == ()
    assert (tiny.volume_ml["ET"] < 0.1, tiny.targets[0].diameters_mm) == (
        True,
        (pytest.approx((4, 4), abs=1.5),),
    )
    assert (absent.target_products_mm2["ET"], absent.headline_kind) == (0, "response")


def test_target_that_becomes_a_larger_thin_ring_is_progression():
    before, after = compute_course([(Label.ET, 0, 29)], [(Label.ET, 0, 56), (Label.NCR, 0, 49)]).time_points
    assert (before.volume_ml["ET"], after.volume_ml["ET"]) == pytest.approx((13, 31), abs=1)
    assert [point.targets[0].method for point in (before, after)] == ["overall"] * 2
    assert after.target_products_change_percent["ET"] == pytest.approx(100 * (56 / 29) ** 2 - 100, rel=0.1)
    assert after.products_change_percent is None
    assert after.thresholds_reached[0].startswith("ET volume +")
    assert not any("against baseline" in text for text in after.thresholds_reached)


def test_small_component_that_becomes_measurable_is_flagged():
    main_lesion = (Label.ET, -30, 40)
    _, later = compute_course([main_lesion, (Label.ET, 40, 3)], [main_lesion, (Label.ET, 40, 17)]).time_points
    [statement] = later.thresholds_reached
    assert (later.new_lesions, statement.startswith("Lesion 2 has become measurable")) == (0, True)


def test_recurrence_after_complete_resection_is_assessed_against_postoperative_visit():
    cavity = (Label.CAVITY, 0, 32)
    follow_up = compute_course(
        [(Label.ED, 0, 44), (Label.ET, 0, 30)],
        [(Label.ED, 0, 56), cavity],
        [(Label.ED, 0, 40), (Label.ET, 22, 28), cavity],
    )
    _, postoperative, recurrence = follow_up.time_points
    assert (follow_up.baseline_index, "after surgery" in follow_up.baseline_reason) == (1, True)
    assert (follow_up.resection.residual_et_ml, follow_up.resection.rano_resect_class) == (0, "2A")
    assert follow_up.resection.cavity_ml == pytest.approx(np.pi / 6 * 3.2**3, rel=0.02)
    assert (postoperative.thresholds_reached, postoperative.change_percent["ET"]) == ((), -100)
    assert (recurrence.change_percent["ET"] < 0, recurrence.baseline_change_ml["ET"]) == (
        True,
        recurrence.volume_ml["ET"],
    )
    assert recurrence.headline.startswith("Evidence of progression: ET volume rose to")


def test_growth_is_flagged_even_if_a_mislabelled_cavity_moves_the_baseline():
    grown = [(Label.ET, 0, 36), (Label.CAVITY, 0, 16)]
    follow_up = compute_course([(Label.ET, 0, 20)], grown, grown)
    assert (follow_up.baseline_index, follow_up.baseline.headline_kind) == (1, "progression")
    assert (
        compute_course([(Label.ET, 0, 20)], grown, grown, no_surgery=True).time_points[2].headline_kind
        == "progression"
    )


def test_chosen_baseline_resets_the_nadir_and_keeps_change_from_first_visit():
    follow_up = compute_course(*([(Label.ET, 0, size)] for size in (14, 30, 19)), baseline_index=1)
    first, baseline, last = follow_up.time_points
    assert (first.baseline_change_ml["ET"], first.targets, baseline.thresholds_reached) == (None, (), ())
    assert (last.change_percent["ET"] > 100, last.nadir_change_percent["ET"] > 100) == (True, True)
    assert last.baseline_nadir_change_percent["ET"] == pytest.approx(100 * (19 / 30) ** 3 - 100, abs=2)
    assert last.headline_kind == "response"


def test_merged_targets_are_counted_once():
    _, merged = compute_course(
        [(Label.ET, -11, 16), (Label.ET, 11, 15)], [(Label.ET, 0, (32, 15, 15))]
    ).time_points
    assert (list_target_names(merged), merged.new_lesions) == ([("1", "2")], 0)
    assert merged.target_products_change_percent["ET"] == pytest.approx(0, abs=12)
    assert merged.headline_kind is None


def test_three_largest_lesions_are_targets_unless_the_user_chooses_others():
    lesions = [(Label.ET, x, size) for x, size in ((-50, 22), (-15, 19), (15, 16), (50, 13))]
    visits = lesions, [*lesions[:3], (Label.ET, 50, 18)]
    _, default = compute_course(*visits).time_points
    assert (list_target_names(default), default.target_products_change_percent["ET"]) == (
        [("1",), ("2",), ("3",)],
        0,
    )
    assert default.thresholds_reached[0].startswith("Lesion 4, not a target, grew")
    for target in ("4", (50, 0, 0)):
        _, chosen = compute_course(*visits, targets=(target,)).time_points
        assert [lesion.target for lesion in chosen.lesions] == [False, False, False, True]
        assert chosen.target_products_change_percent["ET"] == pytest.approx(
            100 * (18 / 13) ** 2 - 100, abs=20
        )
    with pytest.raises(CfciError, match=r"no lesion 7 .* 1, 2, 3, 4"):
        compute_course(*visits, targets=("7",))
    with pytest.raises(CfciError, match="At most 3"):
        compute_course(*visits, targets=("1", "2", "3", "4"))


def test_non_enhancing_target_is_still_measured_after_it_begins_to_enhance():
    smaller = (Label.ED, 0, 40)
    follow_up = compute_course([(Label.ED, 0, 50)], [smaller], [smaller, (Label.ET, 5, 12)])
    _, responding, enhancing = follow_up.time_points
    assert (responding.headline_kind, enhancing.headline_kind) == ("minor response", "progression")
    assert enhancing.target_products_mm2 == {"ET": None, "WT": responding.target_products_mm2["WT"]}
    assert (follow_up.products_of, responding.sum_of_products_mm2) == ("ET", 0)


def test_enhancing_tumour_without_measurable_lesion_has_no_flair_products():
    follow_up = compute_course(
        *([(Label.ED, 0, size + 10), (Label.ET, 0, size), (Label.NCR, 0, size - 4)] for size in (40, 22))
    )
    later = follow_up.time_points[1]
    assert (follow_up.products_of, later.sum_of_products_mm2, later.targets) == ("ET", 0, ())
    assert [text[:11] for text in sorted(later.thresholds_reached)] == ["ET volume -", "WT volume -"]
