import datetime
import itertools
from pathlib import Path

import pytest

from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.subject import Subject
from cfci_core.discovery.layout import search_cases
from cfci_core.discovery.subjects import group_by_subject, mark_follow_up_visits
from cfci_core.discovery.visit_order import VisitOrder
from cfci_core.errors import CfciError, Remedy
from cfci_core.workflows.visit_order import resolve_subjects, verify_given_order
from tests.builders import save_dummy_scans


def build_sources(*paths):
    return [CaseFiles(Path(path).name, Path("/data", path), {}) for path in paths]


def build_sessions(names):
    return [
        CaseFiles(str(index), Path("/data"), {}, details={"subject": "s", "time_point": name})
        for index, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    "ordered_paths",
    [
        ("BraTS-GLI-00005-000", "BraTS-GLI-00005-001", "BraTS-GLI-00005-100"),
        ("UPENN-GBM-00045_11", "UPENN-GBM-00045_21"),
        ("BraTSReg_002_00_0000", "BraTSReg_002_01_0262"),
        ("Patient-001/week-9", "Patient-001/week-10"),
        ("P1/preop", "P1/postop", "P1/follow-up 1"),
        ("P1/2019-12-01", "P1/2020-03-01"),
        ("P1/week-6", "P1/month-3"),
        ("P1/initial", "P1/followup"),
        ("P1/baseline", "P1/M3", "P1/1y"),
        ("P1/preop/nifti", "P1/postop/nifti"),
        ("LUMIERE_002_week-000", "LUMIERE_002_week-003", "LUMIERE_002_week-021"),
        ("P_01_pre-op", "P_01_post-op", "P_01_3_months"),
        ("smith", "smith_followup"),
        ("UCSF-PDGM-0429", "UCSF-PDGM-0429_FU007d"),
    ],
)
def test_visits_are_grouped_by_subject_and_sorted_chronologically(ordered_paths):
    directories = [
        Path("/data", path) for path in (*ordered_paths[::-1], "1", "2", "P2/week-9", "BraTS-GLI-00006-000")
    ]
    first_subject, *other_subjects = group_by_subject(
        CaseFiles(directory.name, directory, {}) for directory in directories
    )
    assert [visit.directory for visit in first_subject.visits] == [
        Path("/data", path) for path in ordered_paths
    ]
    assert first_subject.is_order_known
    assert [len(subject.visits) for subject in other_subjects] == [1] * 4


def test_visit_dates_take_precedence_over_names_for_ordering():
    visits = [
        CaseFiles(
            name, Path(name), {}, details={"subject": "s", "time_point": name}, date=datetime.date(year, 1, 1)
        )
        for name, year in (("a", 2021), ("b", 2020))
    ]
    assert group_by_subject(visits) == [Subject("s", tuple(visits[::-1]))]


def test_later_visit_is_possibly_treated_with_or_without_baseline():
    follow_up_paths = (
        "BraTS-GLI-00005-100",
        "BraTS-GLI-00007-001",
        "UPENN-GBM-00045_21",
        "P1/week-10",
        "P2/postop",
        "postop_001",
    )
    baseline_paths = (
        "BraTS-GLI-00006-000",
        "UPENN-GBM-00046_11",
        "P1/week-9",
        "BraTS20_Training_100",
        "P3/tp1",
    )
    cases = [
        CaseFiles(Path(path).name, Path("/data", path), {}) for path in (*follow_up_paths, *baseline_paths)
    ]
    assert [case.possibly_treated for case in mark_follow_up_visits(cases)] == [True] * 6 + [False] * 5


@pytest.mark.parametrize(
    "ordered_names",
    [
        "day-10, week-6, month-3, 1 year, 1y6m, 2.5 years",
        "ses-6weeks, ses-3months",
        "month-11, month-12, 13 months, 2yr",
        "day -1, day 0, day 2",
        "FU90d, FU 6 months, month-9",
        "week-000-1, week-000-2, week-044",
        "ses-initial, ses-followup",
        "ses-preop, ses-intraop, ses-postop, ses-preRT, ses-postRT, ses-followup",
        "Pre-operative MRI, early post-op, recurrence",
        "preop-3d, postop-48h, postop 3 months",
        "preop, postop, week-12",
        "baseline, week-2",
        "pre, post",
        "before, after",
        "pretreatment, post_treatment, fu1, fu2, fu10",
        "baseline, tp1, tp2, Timepoint_10",
        "first, second, third",
        "scan2, scan10",
        "1_surgery, 2_radiation, 10_chemo",
        "20191201, 2020-01-15, 2020.03.01",
        "15-11-2019, 01-03-2020",
        "Nov 2019, 3 Feb 2020, 2020-Mar-01, 2020-04",
        "2019-01-05_postop, 2020-01-05_preop",
    ],
)
def test_visit_names_determine_order(ordered_names):
    visits = build_sessions(ordered_names.split(", "))
    for permutation in itertools.islice(itertools.permutations(visits[::-1]), 6):
        assert group_by_subject(permutation) == [Subject("s", tuple(visits))]


@pytest.mark.parametrize(
    "names",
    [
        "alpha, beta",
        "week-4, month-1",
        "week-6, followup",
        "baseline, postop",
        "baseline, preop",
        "postop, day-2",
        "postop-6months, postRT-1month",
        "preop-3d, preop-1d",
        "preop week 40, postop week 1",
        "followup, recurrence",
        "1_postop, 2_preop",
        "baseline_01, baseline_02",
        "01-03-2020, 02-02-2020",
        "ses-3T, ses-7T",
        "ses-4711081, ses-4711082",
        "week-6, week-6",
    ],
)
def test_order_is_unknown_if_names_are_ambiguous(names):
    visits = build_sessions(names.split(", "))
    [subject] = group_by_subject(visits)
    assert (subject.is_order_known, VisitOrder.infer(visits).predecessors) == (False, {0: set(), 1: set()})


@pytest.mark.parametrize(
    "paths",
    [
        ("M1", "M2"),
        ("subject_D1", "subject_D12"),
        ("scan_20190101", "scan_20200101"),
        ("case_01", "case_02"),
        ("site1_2019-01-01", "site1_2020-01-01"),
        ("Brats18_2013_11_1", "Brats18_2013_3_1"),
        ("glioma_preop_01", "glioma_preop_02"),
        ("preop_001", "preop_002"),
        ("baseline_4711", "baseline_4712"),
        ("study1", "study2"),
        ("a/P1_preop", "b/P1_week-6"),
        ("a/P1", "b/P1/week-6"),
        ("TCGA_CS_4941", "TCGA_CS_5396"),
    ],
)
def test_different_patients_are_neither_grouped_nor_marked(paths):
    cases = mark_follow_up_visits(build_sources(*paths))
    assert (len(group_by_subject(cases)), [case.possibly_treated for case in cases]) == (2, [False, False])


def test_only_visits_with_a_known_predecessor_are_marked():
    cases = mark_follow_up_visits(build_sessions(["week-4", "month-1", "month-6"]))
    assert [case.possibly_treated for case in cases] == [False, False, True]


def save_bids_sessions(directory, sessions):
    suffixes = ("T1w", "ce-gad_T1w", "T2w", "FLAIR")
    save_dummy_scans(
        directory,
        [f"sub-01/{name}/anat/sub-01_{name}_{suffix}.nii" for name in sessions for suffix in suffixes],
    )


@pytest.mark.parametrize("table_kind", ["sessions", "scans"])
def test_bids_acquisition_times_take_precedence_over_session_numbers(tmp_path, table_kind):
    times = {"ses-1": "2020-02-24T10:00:00.5Z", "ses-2": "2020-01-06T10:00:00"}
    save_bids_sessions(tmp_path, times)
    if table_kind == "sessions":
        rows = "".join(f"{session}\t{time}\n" for session, time in times.items())
        (tmp_path / "sub-01/sub-01_sessions.tsv").write_text(f"session_id\tacq_time\n{rows}ses-3\tn/a\n")
    else:
        for session, time in times.items():
            (tmp_path / f"sub-01/{session}/sub-01_{session}_scans.tsv").write_text(
                f"filename\tacq_time\nanat/a.nii\tn/a\nanat/b.nii\t{time}\n"
            )
    [subject] = group_by_subject(search_cases([tmp_path]).cases)
    assert [(visit.name, visit.date.month, visit.possibly_treated) for visit in subject.visits] == [
        ("sub-01_ses-2", 1, False),
        ("sub-01_ses-1", 2, True),
    ]


def test_equal_subject_labels_of_two_bids_data_sets_are_two_subjects(tmp_path):
    save_bids_sessions(tmp_path / "a", ["ses-6weeks"])
    save_bids_sessions(tmp_path / "b", ["ses-3months"])
    cases = search_cases([tmp_path]).cases
    assert (len(group_by_subject(cases)), [case.possibly_treated for case in cases]) == (2, [False, False])


@pytest.mark.parametrize(
    ("paths", "expected_message"),
    [
        (("P1/postop", "P1/preop"), "order postop, preop, but .* order preop, postop"),
        (("P1/month-3", "P1/week-6"), "order month-3, week-6, but .* order week-6, month-3"),
        (("a/MRI followup 3T", "b/MRI initial"), "order MRI initial, MRI followup 3T.$"),
        (("postop/a", "preop/b"), "order a, b, but .* order b, a"),
        (("P1/week-6", "P1/other", "P1/week-2"), "order other, week-2, week-6.$"),
    ],
)
def test_contradicted_order_is_refused_with_both_orders(paths, expected_message):
    with pytest.raises(CfciError, match=expected_message) as exc_info:
        resolve_subjects(paths, build_sources(*paths))
    assert exc_info.value.remedies == (Remedy.KEEP_ORDER,)


def test_keep_order_overrides_names_and_unmarks_the_first_visit():
    sources = mark_follow_up_visits(build_sources("P1/month-3", "P1/week-6"))
    assert [visit.possibly_treated for visit in sources] == [True, False]
    assert [visit.possibly_treated for visit in verify_given_order(sources, keep_order=True)] == [False, True]


def test_any_two_directories_are_visits_in_the_given_order():
    paths = ("x/beta", "y/alpha")
    [subject] = resolve_subjects(paths, build_sources(*paths))
    assert (subject.is_order_known, [visit.name for visit in subject.visits]) == (True, ["beta", "alpha"])
