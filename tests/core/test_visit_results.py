"""A visit's stored result is found by its scans, and is never rewritten from a wrong or unknown order."""

import json
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from cfci_core.api import CfciError, Options, Segmenter, find_cases, follow_up, open_case, sort_visits
from cfci_core.cases.case import read_case
from cfci_core.discovery.layout import search_cases
from cfci_core.errors import Remedy
from cfci_core.export.result_lookup import adopt_stored_names, find_result_name, find_unused_name
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import read_volumes_table, update_volumes_table
from cfci_core.geometry import Volume
from cfci_core.labels import Convention
from cfci_core.workflows import visit_results
from cfci_core.workflows.batch import BatchRunner
from cfci_core.workflows.follow_up import run_subject_follow_up
from cfci_core.workflows.visit_order import resolve_subjects
from tests.builders import SMALL_CASE, get_scan_volumes, save_case, save_study
from tests.core.test_dicom import SMALL_VOLUMES

pytestmark = pytest.mark.usefixtures("cached_forward_passes")
FAST_ARGUMENTS = ("--model", "ablation-baseline", "--insist")


@pytest.fixture(scope="module")
def fast_segmenter():
    return Segmenter("ablation-baseline", device="cpu")


@pytest.fixture(scope="module")
def small_result(fast_segmenter):
    return fast_segmenter.segment(open_case(SMALL_CASE), Options(insist=True))


@pytest.fixture
def results_directory(tmp_path):
    return ResultsDirectory(tmp_path / "out")


@pytest.fixture
def save_visits(tmp_path, small_result, results_directory):
    """Return a function that writes cases with distinct digests, each with an untreated automatic result."""

    def save(*relative_paths):
        volumes = get_scan_volumes(open_case(SMALL_CASE))
        for scale, relative_path in enumerate(relative_paths, 1):
            scaled = {
                name: Volume(volume.data * np.float32(scale), volume.grid) for name, volume in volumes.items()
            }
            save_case(tmp_path / "cohort" / relative_path, scaled)
        for source in find_cases(tmp_path / "cohort"):
            result = small_result.with_provenance(inputs=open_case(source.directory).digests)
            results_directory.write(replace(result, case_name=source.name), Convention.BRATS2020)
        update_volumes_table(results_directory)
        return [tmp_path / "cohort" / relative_path for relative_path in relative_paths]

    return save


def read_files(results_directory):
    return {path.name: path.read_bytes() for path in results_directory.path.glob("[!.]*.*")}


def erase_superior_half(label_path):
    """Modify the labels like an external editor, and return their new volume in mL."""
    image = nib.load(label_path)
    labels = np.asarray(image.dataobj).copy()
    labels[:, :, int(np.argwhere(labels)[:, 2].mean()) :] = 0
    nib.save(nib.Nifti1Image(labels, image.affine), label_path)
    return np.count_nonzero(labels) * abs(np.linalg.det(image.affine)) / 1000


def test_subject_opened_alone_uses_corrections_made_in_its_cohort(cfci, save_visits, results_directory):
    baseline_directory, *_ = save_visits("P1/week-6", "P1/month-3", "P2/week-6", "P2/month-3")
    expected_ml = erase_superior_half(results_directory.get_label_path("P1_month-3"))
    cfci("follow-up", baseline_directory.parent, "-o", results_directory.path, *FAST_ARGUMENTS)
    rows = read_volumes_table(results_directory.path)
    assert (len(rows), rows["P1_month-3"]["status"]) == (4, "edited")
    time_points = json.loads((results_directory.path / "P1_follow-up.json").read_bytes())["time_points"]
    assert [time_point["case"] for time_point in time_points] == ["P1_week-6", "P1_month-3"]
    assert [float(rows["P1_month-3"]["WT_ml"]), time_points[1]["volume_ml"]["WT"]] == pytest.approx(
        [expected_ml] * 2
    )
    output = cfci("segment", baseline_directory, "-o", results_directory.path, *FAST_ARGUMENTS)
    assert ("P1_week-6: " in output, "kept from an earlier run" in output) == (True, True)


@pytest.mark.parametrize(
    ("names", "is_directory_given", "expected_message"),
    [
        (("P1/postop", "P1/preop"), False, "imply the order preop, postop. Name them earliest first"),
        (("P1/week-4", "P1/month-1"), True, "Neither dates nor names determine the order"),
    ],
)
def test_contradicted_or_unknown_order_changes_no_file(
    cfci, save_visits, results_directory, names, is_directory_given, expected_message
):
    directories, contents = save_visits(*names), read_files(results_directory)
    paths = [directories[0].parent] if is_directory_given else directories
    output = cfci("follow-up", *paths, "-o", results_directory.path, *FAST_ARGUMENTS, fails=True)
    assert (expected_message in output, read_files(results_directory) == contents) == (True, True)


@pytest.mark.parametrize(
    ("names", "keep_order", "expected_flags"),
    [
        (("P1/week-6", "P1/month-3"), False, [False, True]),
        (("P1/month-3", "P1/week-6"), True, [False, True]),
        (("P1/a", "P1/b"), False, [False, False]),
    ],
)
def test_record_becomes_post_treatment_only_by_a_confirmed_order(
    save_visits, results_directory, fast_segmenter, names, keep_order, expected_flags
):
    directories = save_visits(*names)
    [subject] = resolve_subjects(directories, search_cases(directories).cases, keep_order=keep_order)
    visit_results.load_subject_visits(
        BatchRunner(fast_segmenter, results_directory, Options(insist=True)), subject
    )
    records = [results_directory.read_record(directory.name) for directory in directories]
    assert [record.settings.post_treatment for record in records] == expected_flags


def test_cavity_model_segments_newly_post_treatment_visit_again(
    save_visits, results_directory, fast_segmenter
):
    directories = save_visits("P1/week-6", "P1/month-3")
    [subject] = resolve_subjects(directories, search_cases(directories).cases)
    batch = BatchRunner(fast_segmenter, results_directory, Options(insist=True))
    is_reused = []
    for case in map(read_case, subject.visits):
        result = results_directory.read_result(case)
        model_info = result.origin.model.model_copy(update={"has_cavity_output": True})
        results_directory.write(result.with_provenance(model=model_info), Convention.BRATS2020)
        is_reused.append(visit_results._find_reusable_result(batch, case) is not None)
    assert is_reused == [True, False]


def test_visits_of_different_heads_change_no_file(
    save_visits, results_directory, fast_segmenter, monkeypatch
):
    def reject_visit(*_):
        raise CfciError("different heads")

    monkeypatch.setattr(visit_results, "register_visit", reject_visit)
    directories, contents = save_visits("P1/week-6", "P1/month-3"), read_files(results_directory)
    [subject] = resolve_subjects(directories, search_cases(directories).cases)
    with pytest.raises(CfciError, match="different heads"):
        run_subject_follow_up(BatchRunner(fast_segmenter, results_directory, Options(insist=True)), subject)
    assert read_files(results_directory) == contents


def test_api_refuses_contradicted_order_and_sorts_visits(save_visits):
    cases = [open_case(directory) for directory in save_visits("P1/followup", "P1/initial", "other")]
    with pytest.raises(CfciError, match="imply the order initial, followup") as exc_info:
        follow_up(cases[:2])
    assert (exc_info.value.remedies, sort_visits(cases[:2])) == ((Remedy.KEEP_ORDER,), cases[1::-1])
    with pytest.raises(CfciError, match="Neither dates nor names"):
        sort_visits(cases)


def test_reviewed_result_is_found_under_any_name_unless_two_differ(save_visits, results_directory):
    [directory] = save_visits("visit")
    case = open_case(directory)

    def copy_result(name):
        for get_path in (results_directory.get_label_path, results_directory.get_record_path):
            shutil.copy(get_path("visit"), get_path(name))
        return results_directory.get_label_path(name)

    label_paths = [copy_result("renamed"), copy_result("second reader")]
    assert find_result_name(results_directory, case) == "visit"
    erase_superior_half(label_paths[0])
    assert find_result_name(results_directory, case) == "renamed"
    erase_superior_half(label_paths[1])
    erase_superior_half(label_paths[1])
    with pytest.raises(
        CfciError, match=r"renamed\.nii\.gz and .*second reader\.nii\.gz are different reviewed"
    ):
        find_result_name(results_directory, case)


def test_names_are_adopted_only_for_equal_scans(save_visits, results_directory):
    directories = save_visits("P1/preop", "P2/preop")
    for get_path in (results_directory.get_label_path, results_directory.get_record_path):
        get_path("P2_preop").rename(get_path("preop"))
        get_path("P1_preop").unlink()
    sources = adopt_stored_names(results_directory, search_cases(directories).cases)
    assert [source.name for source in sources] == ["P1_preop", "preop"]
    assert find_unused_name(results_directory, open_case(directories[0])) == "P1_preop"


def test_table_has_no_volumes_of_labels_that_became_unreadable(save_visits, results_directory):
    save_visits("visit")
    results_directory.get_label_path("visit").write_bytes(b"truncated")
    update_volumes_table(results_directory)
    row = read_volumes_table(results_directory.path)["visit"]
    assert (row["status"], row["WT_ml"], "visit.nii.gz" in row["error"]) == ("edited", "", True)


@pytest.mark.parametrize("dates", [("", ""), ("20200101", "20200101"), ("19000101", "20200101")])
def test_dicom_studies_without_distinct_dates_are_unordered_and_untreated(tmp_path, dates):
    for index, date in enumerate(dates):
        save_study(tmp_path / str(index), SMALL_VOLUMES, PatientID="A1", StudyDate=date)
    [subject] = resolve_subjects([tmp_path], find_cases(tmp_path))
    assert (subject.is_order_known, [visit.possibly_treated for visit in subject.visits]) == (
        False,
        [False] * 2,
    )
