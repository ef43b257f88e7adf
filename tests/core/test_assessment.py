"""RANO thresholds, surgery and the extent of resection, on tables of measurements.

The thresholds' sources are listed in docs/follow-up.md.
"""

from dataclasses import replace

import pytest

from cfci_core.labels import Region
from cfci_core.measure.assessment import (
    LesionHistory,
    LesionState,
    Observation,
    assess_visit,
    summarise_findings,
)
from cfci_core.measure.surgery import (
    classify_resection,
    detect_surgery,
    measure_resection,
    select_default_baseline,
)

MAIN_LESION = LesionHistory("1", Region.ET, LesionState(10, True), {}, is_target=True)


def build_course(
    et=None,
    wt=None,
    et_products=None,
    wt_products=None,
    cavity=None,
    lesion=None,
    names=None,
    has_measurable_lesion=True,
):
    """Return an `Observation` for each index of the given series.

    `lesion` has the (volume, measurable) of a non-target lesion at each visit.
    """
    visit_count = len(et or wt or cavity)
    et, wt, cavity = et or [0] * visit_count, wt or [100] * visit_count, cavity or [0] * visit_count
    names, unknown = names or [f"v{index}" for index in range(visit_count)], [None] * visit_count
    course = [
        Observation(
            name,
            {Region.ET: et_ml, Region.WT: wt_ml},
            {Region.ET: a, Region.WT: b},
            [MAIN_LESION] * has_measurable_lesion,
            c,
        )
        for name, et_ml, wt_ml, a, b, c in zip(
            names, et, wt, et_products or unknown, wt_products or unknown, cavity, strict=True
        )
    ]
    if lesion:
        *earlier_states, state = [LesionState(*values) for values in lesion]
        is_new = not any(earlier.volume_ml for earlier in earlier_states)
        history = LesionHistory("2", Region.ET, state, dict(zip(names, earlier_states, strict=False)), is_new)
        course[-1] = replace(course[-1], lesions=[history])
    return course


ET_RESPONSE = "ET volume -80% against baseline (RANO: -65%)"
COURSES = {
    "stable just inside every threshold": (
        {"et": [100, 35.1], "wt": [200, 279], "et_products": [1000, 501]},
        None,
        [],
    ),
    "response exactly at the thresholds": (
        {"et": [20, 7], "et_products": [1000, 500]},
        "response",
        [
            "ET volume -65% against baseline (RANO: -65%)",
            "Sum of products -50% (ET targets) against baseline (RANO: -50%)",
        ],
    ),
    "progression exactly at the thresholds": (
        {"et": [20, 28], "et_products": [1000, 1250]},
        "progression",
        [
            "ET volume +40% against the nadir (RANO: +40%)",
            "Sum of products +25% (ET targets) against the nadir (RANO: +25%)",
        ],
    ),
    "regrowth from the nadir while below the baseline": (
        {"et": [50, 4, 10]},
        "progression",
        ["ET volume +150% against the nadir (RANO: +40%)", ET_RESPONSE],
    ),
    "recurrence after complete resection": (
        {"et": [0, 0, 30]},
        "progression",
        ["ET volume rose to 30.0 mL from a nadir of 0.0 mL"],
    ),
    "recurrence after complete response": (
        {"et": [10, 0, 2], "et_products": [700, 0, 200]},
        "progression",
        [
            "ET volume rose to 2.0 mL from a nadir of 0.0 mL",
            "Sum of products rose to 200 mm² (ET targets) from a nadir of 0",
            ET_RESPONSE,
            "Sum of products -71% (ET targets) against baseline (RANO: -50%)",
        ],
    ),
    "a few voxels of ET are no recurrence": ({"et": [0.01, 0, 0.05]}, None, []),
    "WT progresses while ET responds": (
        {"et": [10, 2], "wt": [50, 100]},
        "progression",
        ["WT volume +100% against the nadir (RANO: +40%)", ET_RESPONSE],
    ),
    "new measurable lesion beside a response": (
        {"et": [10, 2], "lesion": [(0, False), (1, True)]},
        "progression",
        ["Lesion 2 is new and measurable", ET_RESPONSE],
    ),
    "new lesion that is not measurable": (
        {"et": [10, 10], "lesion": [(0, False), (0.2, False)]},
        "progression",
        ["Lesion 2 is new (0.2 mL of ET, not measurable)"],
    ),
    "new lesion persists at the next visit": (
        {"et": [10, 2, 2], "lesion": [(0, False), (1, True), (1, True)]},
        "progression",
        ["Lesion 2 has 1.0 mL of ET where v0 had none", ET_RESPONSE],
    ),
    "lesion becomes measurable": (
        {"et": [30, 32], "lesion": [(0.02, False), (2.6, True)]},
        "progression",
        ["Lesion 2 has become measurable: from 0.02 mL to 2.6 mL of ET since v0"],
    ),
    "ring collapses into a measurable nodule": (
        {"et": [30, 27], "lesion": [(5, False), (2, True)]},
        None,
        [],
    ),
    "non-target grows while the total is stable": (
        {"et": [30, 30], "lesion": [(2, True), (6, True)]},
        "progression",
        ["Lesion 2, not a target, grew from 2.0 mL to 6.0 mL of ET since v0"],
    ),
    "diameters shrink while the volume grows": ({"et": [13, 17], "et_products": [400, 60]}, None, []),
    "enhancing tumour has no minor response": (
        {"et": [20, 11], "wt": [100, 55], "et_products": [1000, 700]},
        None,
        [],
    ),
    "cavity grows as ET falls": (
        {"et": [10, 2], "cavity": [20, 30]},
        "response",
        [f"{ET_RESPONSE}, though the cavity grew by 10.0 mL"],
    ),
    "rim disappears after a baseline without measurable disease": (
        {"et": [5, 0], "has_measurable_lesion": False},
        "response",
        [
            "ET volume -100% against baseline (RANO: -65%), "
            "though the baseline has no measurable enhancing lesion"
        ],
    ),
    "visit without ET is skipped as nadir": (
        {"et": [10, None, 15]},
        "progression",
        ["ET volume +50% against the nadir (RANO: +40%)"],
    ),
}
NON_ENHANCING_COURSES = {
    "just short of minor response": ({"wt": [100, 60.1], "wt_products": [1000, 751]}, None, []),
    "minor response": (
        {"wt": [100, 60], "wt_products": [1000, 750]},
        "minor response",
        [
            "WT volume -40% against baseline (RANO minor response: -40%)",
            "Sum of products -25% (WT targets) against baseline (RANO minor response: -25%)",
        ],
    ),
    "response": ({"wt": [100, 30]}, "response", ["WT volume -70% against baseline (RANO: -65%)"]),
    "begins to enhance while shrinking": (
        {"wt": [100, 55], "et": [0, 1.5]},
        "progression",
        [
            "ET volume rose to 1.5 mL from a nadir of 0.0 mL",
            "WT volume -45% against baseline (RANO minor response: -40%)",
        ],
    ),
}


@pytest.mark.parametrize(
    ("is_enhancing", "series", "expected_kind", "expected_texts"),
    [
        pytest.param(is_enhancing, *row, id=name)
        for is_enhancing, courses in ((True, COURSES), (False, NON_ENHANCING_COURSES))
        for name, row in courses.items()
    ],
)
def test_course_reaches_expected_thresholds(is_enhancing, series, expected_kind, expected_texts):
    findings = assess_visit(build_course(**series), is_enhancing=is_enhancing)
    kind, headline = summarise_findings(findings)
    assert (kind, [finding.text for finding in findings]) == (expected_kind, expected_texts)
    assert ("against baseline" in headline) == (expected_kind in ("response", "minor response"))


def test_decrease_across_surgery_is_listed_but_is_not_the_headline():
    findings = assess_visit(build_course(et=[10, 2]), is_enhancing=True, surgery_index=1)
    kind, headline = summarise_findings(findings, spans_surgery=True)
    assert [finding.text for finding in findings] == [
        f"{ET_RESPONSE}, though this includes the effect of surgery"
    ]
    assert (kind, "%" in headline) == (None, False)


def test_wt_increase_just_after_surgery_has_a_caveat():
    [finding] = assess_visit(build_course(wt=[30, 60]), is_enhancing=True, surgery_index=1)
    assert (
        finding.text
        == "WT volume +100% against the nadir (RANO: +40%), though this may be edema from surgery"
    )


@pytest.mark.parametrize(
    ("cavity", "names", "expected_surgery_index", "expected_baseline_index"),
    [
        ([0, 0, 0], None, None, 0),
        ([0, 0.4, 0], None, None, 0),
        ([0, 25, 30], None, 1, 1),
        ([0, 0, 25, 0], None, 2, 2),
        ([2, 25, 30], None, 1, 1),
        ([20, 25, 30], None, 0, 0),
        ([0, 0, 25], None, 2, 0),
        ([0, 0, 25], ["preop", "postop", "month-3"], 1, 1),
        ([0, 0, 25], ["postop", "month-3", "month-6"], 0, 0),
        ([0, 0, 0], ["baseline", "post-rt", "month-3"], None, 0),
    ],
)
def test_default_baseline_is_first_visit_after_surgery_that_has_a_successor(
    cavity, names, expected_surgery_index, expected_baseline_index
):
    course = build_course(cavity=cavity, names=names)
    surgery = detect_surgery(course)
    assert (surgery and surgery.index, select_default_baseline(course, surgery)[0]) == (
        expected_surgery_index,
        expected_baseline_index,
    )


@pytest.mark.parametrize(
    ("et_ml", "non_enhancing_ml", "expected_class"),
    [
        (0, 5, "1"),
        (0, 5.1, "2A"),
        (0.01, 0, "2B"),
        (1, 9, "2B"),
        (1.1, 9, "3A"),
        (5, 9, "3A"),
        (5.1, 9, "3B"),
    ],
)
def test_resection_class_boundaries(et_ml, non_enhancing_ml, expected_class):
    assert classify_resection(et_ml, non_enhancing_ml) == expected_class


def test_resection_reports_residual_volumes_and_percentages():
    resection = measure_resection(*build_course(et=[20, 2], wt=[100, 42], cavity=[0, 25]), "a cavity", 3)
    assert resection.model_dump(exclude={"before", "after", "evidence"}) == {
        "residual_et_ml": 2,
        "residual_et_percent": 10,
        "residual_non_enhancing_ml": 40,
        "residual_non_enhancing_percent": 50,
        "cavity_ml": 25,
        "rano_resect_class": "3A",
        "no_class_reason": None,
    }


@pytest.mark.parametrize(
    ("series", "interval_days", "expected_reason"),
    [
        ({"et": [0, 0]}, 2, "for enhancing tumours"),
        ({"et": [20, None]}, 2, "not measured"),
        ({"et": [20, 2]}, 200, "200 days apart"),
        ({"et": [20, 2], "lesion": [(0, False), (1, True)]}, None, "new enhancing lesion"),
        ({"et": [3, 4]}, 2, "did not decrease"),
    ],
)
def test_resection_class_is_withheld_where_it_does_not_apply(series, interval_days, expected_reason):
    resection = measure_resection(*build_course(**series), "a cavity", interval_days)
    assert (resection.rano_resect_class, expected_reason in resection.no_class_reason) == (None, True)
