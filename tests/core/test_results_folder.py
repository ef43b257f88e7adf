"""Writing to a results directory loses no user data and leaves no stale files next to a result."""

import csv
import json
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from cfci_core.api import write_labels, write_result
from cfci_core.cases.options import Options
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.inference.segmenter import Segmenter
from cfci_core.labels import Convention
from cfci_core.workflows.loading import open_case
from tests.builders import SMALL_CASE, read_csv_rows

pytestmark = pytest.mark.usefixtures("cached_forward_passes")
FAST_ARGUMENTS = ("--model", "ablation-baseline", "--insist")


@pytest.fixture(scope="module")
def automatic_result():
    return Segmenter("ablation-baseline", device="cpu").segment(open_case(SMALL_CASE), Options(insist=True))


@pytest.fixture
def run_segment(cfci, tmp_path):
    return lambda *arguments, **kwargs: cfci(
        "segment", SMALL_CASE, "-o", tmp_path, *FAST_ARGUMENTS, *arguments, **kwargs
    )


def _write_corrected_result(result, output_directory):
    write_result(replace(result, labels=result.labels[::-1], original_labels=result.labels), output_directory)


def _write_accepted_result(result, output_directory):
    ResultsDirectory(output_directory).write(result, Convention.BRATS2020, accepted=True)


def _write_externally_edited_result(result, output_directory):
    """Write `result`, then change its labels like an external editor that preserves the header tags."""
    write_result(result, output_directory)
    image = nib.load(output_directory / "small.nii.gz")
    nib.save(
        nib.Nifti1Image(np.asarray(image.dataobj)[::-1].copy(), image.affine, image.header),
        output_directory / "small.nii.gz",
    )


USER_WORK_WRITERS = [_write_corrected_result, _write_accepted_result, _write_externally_edited_result]


@pytest.mark.parametrize("write_user_work", USER_WORK_WRITERS)
def test_overwrite_backs_up_user_work_and_prints_backup_path(
    tmp_path, automatic_result, run_segment, write_user_work
):
    write_user_work(automatic_result, tmp_path)
    original_files = {path.name: path.read_bytes() for path in tmp_path.glob("small.*")}
    output = run_segment("--overwrite", "--labels", "brats2023")
    [backup_directory] = (tmp_path / "superseded").iterdir()
    assert str(backup_directory) in output
    assert {path.name: path.read_bytes() for path in backup_directory.iterdir()} == original_files
    assert ResultsDirectory(tmp_path).read_status("small") == "automatic"


@pytest.mark.parametrize("write_user_work", USER_WORK_WRITERS)
@pytest.mark.parametrize(
    "writer",
    [write_result, lambda result, output_directory: write_labels(result, output_directory / "small.nii.gz")],
)
def test_api_writers_back_up_user_work(tmp_path, automatic_result, write_user_work, writer):
    write_user_work(automatic_result, tmp_path)
    original_label_bytes = (tmp_path / "small.nii.gz").read_bytes()
    with pytest.warns(UserWarning, match="superseded"):
        writer(replace(automatic_result, labels=automatic_result.labels[:, ::-1]), tmp_path)
    assert [path.read_bytes() for path in tmp_path.glob("superseded/*/small.nii.gz")] == [
        original_label_bytes
    ]


def test_automatic_result_is_overwritten_without_backup(tmp_path, automatic_result):
    for labels in (automatic_result.labels, automatic_result.labels[::-1]):
        write_result(replace(automatic_result, labels=labels), tmp_path)
        write_labels(replace(automatic_result, labels=labels), tmp_path / "bare.nii")
    assert not (tmp_path / "superseded").exists()


def test_externally_modified_labels_load_as_edited(tmp_path, automatic_result):
    _write_externally_edited_result(automatic_result, tmp_path)
    loaded_result = ResultsDirectory(tmp_path).read_result(open_case(SMALL_CASE))
    assert (loaded_result.is_edited, np.array_equal(loaded_result.labels, automatic_result.labels[::-1])) == (
        True,
        True,
    )


@pytest.fixture(scope="module")
def two_case_batch_directory(tmp_path_factory, cfci):
    batch_directory = tmp_path_factory.mktemp("batch")
    for name in ("small", "second"):
        shutil.copytree(SMALL_CASE, batch_directory / "cases" / name)
    cfci("segment", batch_directory / "cases", "-o", batch_directory / "out", *FAST_ARGUMENTS)
    return batch_directory


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("write_user_work", USER_WORK_WRITERS)
def test_refused_rerun_preserves_table_rows_and_user_columns(
    tmp_path, two_case_batch_directory, automatic_result, cfci, write_user_work, delimiter
):
    output_directory = shutil.copytree(two_case_batch_directory, tmp_path, dirs_exist_ok=True) / "out"
    write_user_work(automatic_result, output_directory)
    rows = [
        row | {"Größe": "=E2*2", "shift": "-1.5"} for row in read_csv_rows(output_directory / "volumes.csv")
    ]
    with (output_directory / "volumes.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    cfci("segment", tmp_path / "cases", "-o", output_directory, *FAST_ARGUMENTS, "--flips", 2, fails=True)
    rows_after = read_csv_rows(output_directory / "volumes.csv")
    assert [(row["WT_ml"], row["Größe"], row["shift"]) for row in rows_after] == [
        (row["WT_ml"], "=E2*2", "-1.5") for row in rows
    ]
    assert all("exists and" in row["error"] and row["status"] != "failed" for row in rows_after)


def test_unrecognised_volumes_csv_is_refused_or_backed_up(tmp_path, run_segment):
    (tmp_path / "volumes.csv").write_text("name,age\nA,3\n")
    assert "not a volumes table" in run_segment(fails=True)
    run_segment("--overwrite")
    assert next(tmp_path.glob("superseded/*/volumes.csv")).read_text() == "name,age\nA,3\n"


def test_overwrite_removes_optional_outputs_of_previous_result(tmp_path, run_segment):
    run_segment("--probabilities", "--prepared")
    run_segment("--uncertainty")
    assert len(list(tmp_path.glob("small_*"))) == 3 + 5 + 3
    run_segment("--overwrite", "--flips", 2)
    assert not list(tmp_path.glob("small_*"))
    assert "kept" not in run_segment("--flips", 2, "--probabilities")


def test_probability_maps_of_format_1_record_are_not_reused(tmp_path, run_segment):
    run_segment("--probabilities")
    record = json.loads((tmp_path / "small.json").read_text())
    (tmp_path / "small.json").write_text(json.dumps(record | {"format": 1}))
    assert "kept from" not in run_segment("--probabilities")


def test_failed_optional_output_does_not_affect_other_outputs(tmp_path, run_segment):
    assert "is not DICOM" in run_segment("--dicom-seg", "--probabilities", fails=True)
    assert (tmp_path / "small_prob_WT.nii.gz").exists()
    assert read_csv_rows(tmp_path / "volumes.csv")[0]["status"] == "automatic"


def test_concurrent_run_does_not_overwrite_result_written_first(
    tmp_path, automatic_result, run_segment, monkeypatch
):
    def segment_after_concurrent_write(*args):
        write_result(automatic_result, tmp_path)
        return original_segment(*args)

    original_segment = Segmenter.segment
    monkeypatch.setattr(Segmenter, "segment", segment_after_concurrent_write)
    assert "another model" in run_segment("--model", "ablation-full", fails=True)
    assert ResultsDirectory(tmp_path).read_record("small").model.name == "ablation-baseline"


def test_run_killed_between_label_and_record_writes_resumes(tmp_path, run_segment):
    run_segment()
    (tmp_path / "small.json").unlink()
    run_segment()
    assert ResultsDirectory(tmp_path).read_status("small") == "automatic"
    assert not (tmp_path / "superseded").exists()
