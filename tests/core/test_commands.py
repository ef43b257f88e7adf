import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from cfci_core.api import write_labels
from cfci_core.cli import inventory
from cfci_core.errors import CfciError
from cfci_core.io import files, nifti
from cfci_core.io.tables import write_csv
from cfci_core.labels import Convention, encode_labels
from cfci_core.models import registry
from tests.builders import (
    SMALL_CASE,
    SMALL_VOLUMES,
    get_scan_volumes,
    read_csv_rows,
    save_case,
    save_nifti,
    save_study,
)

pytestmark = pytest.mark.usefixtures("cached_forward_passes")


def test_segment_writes_labels_in_t1ce_storage_order_and_refuses_conflicting_reruns(
    tmp_path, demo_case, other_directory, result, cfci
):
    case_directory, output_directory = (
        save_case(tmp_path / "my case", get_scan_volumes(demo_case), ["RAS", "SPL"]),
        tmp_path / "out",
    )
    cfci("segment", case_directory, "-o", output_directory, "--uncertainty", "--probabilities")
    t1ce_image, label_image = (
        nib.load(case_directory / "my case_t1ce.nii"),
        nib.load(output_directory / "my case.nii.gz"),
    )
    assert (label_image.shape, label_image.get_data_dtype()) == (t1ce_image.shape, np.uint8)
    assert np.array_equal(label_image.affine, t1ce_image.affine)
    label_values = np.asarray(nib.as_closest_canonical(label_image).dataobj)
    assert np.array_equal(label_values, encode_labels(result.labels, Convention.BRATS2020))
    record = json.loads((output_directory / "my case.json").read_text())
    expected_volumes_ml = {
        name: np.isin(label_values, region_values).sum() / 1000
        for name, region_values in {"NCR": 1, "ED": 2, "ET": 4, "TC": (1, 4), "WT": (1, 2, 4)}.items()
    }
    assert {
        name: region_record["volume_ml"] for name, region_record in record["regions"].items()
    } == pytest.approx(expected_volumes_ml)
    assert record["model"]["name"] == "default"
    assert 95 < nib.load(output_directory / "my case_unc_enhance.nii.gz").get_fdata().max() <= 100
    assert (
        nib.load(output_directory / "my case_prob_WT.nii.gz").get_fdata()[np.asarray(label_image.dataobj) > 0]
        > 0.5
    ).all()

    original_mtime_ns = (output_directory / "my case.nii.gz").stat().st_mtime_ns
    assert "kept" in cfci("segment", case_directory, "-o", output_directory)
    assert "other settings" in cfci(
        "segment", case_directory, "-o", output_directory, "--flips", 8, fails=True
    )
    assert "another model" in cfci(
        "segment", case_directory, "-o", output_directory, "--model", "ablation-full", fails=True
    )
    assert "other label values" in cfci(
        "segment", case_directory, "-o", output_directory, "--labels", "brats2023", fails=True
    )
    assert "other scans" in cfci(
        "segment",
        case_directory,
        "-o",
        output_directory,
        "--t2",
        other_directory / "other_t2.nii.gz",
        fails=True,
    )
    assert (output_directory / "my case.nii.gz").stat().st_mtime_ns == original_mtime_ns
    cfci("segment", case_directory, "-o", output_directory, "--labels", "brats2023", "--overwrite")
    assert np.unique(nib.load(output_directory / "my case.nii.gz").dataobj).tolist() == [0, 1, 2, 3]
    save_nifti(output_directory / "my case.nii.gz", label_values)
    assert "was edited" in cfci(
        "segment", case_directory, "-o", output_directory, "--labels", "brats2023", fails=True
    )


@pytest.mark.parametrize(
    "corrupt_file", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:9000])]
)
def test_missing_or_unreadable_scan_is_reported_and_no_output_is_written(
    tmp_path, demo_directory, cfci, corrupt_file
):
    case_directory = shutil.copytree(demo_directory, tmp_path / "c")
    corrupt_file(case_directory / "demo_flair.nii.gz")
    assert "flair" in cfci("segment", case_directory, "-o", tmp_path / "out", fails=True).lower()
    assert not (tmp_path / "out").exists()


def test_segment_refuses_to_overwrite_input_file(tmp_path, demo_directory, cfci):
    case_directory = shutil.copytree(demo_directory, tmp_path / "t1")
    (case_directory / "demo_t1.nii.gz").rename(case_directory / "t1.nii.gz")
    assert "is an input" in cfci("segment", case_directory, "-o", case_directory, "--overwrite", fails=True)


def test_write_labels_refuses_to_overwrite_input_file(result, demo_directory):
    with pytest.raises(CfciError, match="is an input"):
        write_labels(result, demo_directory / "demo_seg.nii.gz")


def test_batch_continues_after_failed_case_and_disambiguates_duplicate_names(
    tmp_path, demo_directory, other_directory, cfci
):
    for name, source in {"a/p": demo_directory, "b/p": other_directory, "a/=bad": demo_directory}.items():
        shutil.copytree(source, tmp_path / "all" / name)
    (tmp_path / "all/a/=bad/demo_t2.nii.gz").write_bytes(b"")
    output_directory = tmp_path / "out"
    command = ("segment", tmp_path / "all", "-o", output_directory, "--flips", 1)
    assert "1 of 3 cases failed: =bad" in cfci(*command, fails=True)
    rows = [
        (row["case"], row["status"], row["side"]) for row in read_csv_rows(output_directory / "volumes.csv")
    ]
    assert rows == [("a_p", "automatic", "left"), ("b_p", "automatic", "right"), ("'=bad", "failed", "")]
    assert cfci(*command, fails=True).count("kept") == 2
    output = cfci(
        "evaluate", tmp_path / "all", "--predictions", output_directory, "-o", tmp_path / "scores", fails=True
    )
    assert "missing from these figures: =bad" in output
    assert json.loads((tmp_path / "scores/scores.json").read_text())["summary"]["WT"]["dice"]["low"] > 0.8


def test_evaluate_matches_standalone_label_files_across_conventions(tmp_path, truth, demo_case, cfci):
    save_nifti(
        tmp_path / "ref/p1_seg.nii.gz",
        encode_labels(truth, Convention.BRATS2020),
        demo_case.grid.affine,
        "LPS",
    )
    save_nifti(tmp_path / "pred/p1.nii.gz", encode_labels(truth, Convention.DECATHLON), demo_case.grid.affine)
    command = ("evaluate", tmp_path / "ref", "--predictions", tmp_path / "pred", "--labels", "brats2020")
    assert "--prediction-labels" in cfci(*command, fails=True)
    cfci(*command, "--prediction-labels", "decathlon", "-o", tmp_path)
    first_scores_csv = (tmp_path / "scores.csv").read_bytes()
    assert "is kept in" in cfci(*command, "--prediction-labels", "decathlon", "-o", tmp_path)
    assert [path.read_bytes() for path in tmp_path.glob("superseded/*/scores.csv")] == [first_scores_csv]
    assert [(row["dice"], row["hd95"]) for row in read_csv_rows(tmp_path / "scores.csv")] == [("1", "0")] * 3


def test_compare_writes_scores_paired_differences_and_plot(tmp_path, demo_directory, cfci):
    cfci("compare", demo_directory, "--model", "default", "--model", "ablation-full", "-o", tmp_path)
    dice_scores = [float(row["dice"]) for row in read_csv_rows(tmp_path / "comparison.csv")]
    assert float(read_csv_rows(tmp_path / "paired.csv")[3]["gap"]) == pytest.approx(
        dice_scores[3] - dice_scores[0], abs=1e-4
    )
    assert (tmp_path / "comparison.png").exists()


def test_measure_reports_statistics_of_dataset_labels(tmp_path, demo_directory, truth, cfci):
    cfci("measure", demo_directory / "demo_seg.nii.gz", "--case", demo_directory, "-o", tmp_path / "m.json")
    et_record = json.loads((tmp_path / "m.json").read_text())["regions"]["ET"]
    assert (et_record["volume_ml"], et_record["side"], et_record["confidence"]) == (
        (truth == 3).sum() / 1000,
        "left",
        None,
    )


def test_readme_python_example_prints_volume_and_writes_labels(tmp_path, demo_directory, monkeypatch, capsys):
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S)[
        1
    ]
    shutil.copytree(demo_directory, tmp_path / "BraTS20_Training_001")
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert 50 < float(capsys.readouterr().out) < 150
    assert list(tmp_path.glob("out/*.nii.gz"))


def test_segment_subprocess_reads_dicom_flushes_output_and_sets_exit_code(tmp_path):
    """The `cfci` process has custom start-up and exit code, which in-process tests do not run."""
    save_study(tmp_path / "tiny", SMALL_VOLUMES)
    options = ("-o", tmp_path / "out", "--model", "ablation-baseline", "--insist")
    command = [sys.executable, "-m", "cfci_core", "segment", SMALL_CASE, tmp_path / "tiny", *options]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (
        process.returncode,
        "small: NCR" in process.stdout,
        "expected a brain" in " ".join(process.stderr.split()),
    ) == (1, True, True)
    assert process.stderr.splitlines()[-1].startswith("1 of 2 cases failed")


def test_models_lists_bundled_models_and_rejects_unknown_name(cfci):
    output = cfci("models")
    assert output.count("Knows") == 8
    assert "There is no model 'best'" in cfci("models", "best", fails=True)


def test_doctor_verifies_bundled_networks_and_detects_truncated_file(cfci, monkeypatch, tmp_path):
    monkeypatch.setattr(inventory, "_capture_output", lambda *command: "")
    output = cfci("doctor")
    assert (
        output.count("intact")
        == len(registry.list_bundled_models()) + len(registry.list_auxiliary_models())
        > 8
    )
    (tmp_path / "cut.safetensors").write_bytes(
        registry.list_auxiliary_models()["brain-mask"].read_bytes()[:-9]
    )
    monkeypatch.setattr(
        registry, "list_auxiliary_models", lambda: {"brain-mask": tmp_path / "cut.safetensors"}
    )
    assert "Install CFCI Viewer again" in cfci("doctor", fails=True)


def test_template_is_symmetric_and_preserves_brain_volume(
    tmp_path, demo_directory, other_directory, demo_case, cfci
):
    cfci("template", demo_directory, other_directory, "-o", tmp_path)
    brain_template = nifti.read_image(tmp_path / "brain.nii.gz").volume
    assert np.array_equal(brain_template.data, brain_template.data[::-1])
    assert (brain_template.data > 127).sum() * brain_template.grid.voxel_ml == pytest.approx(
        demo_case.anchor.foreground_ml, rel=0.05
    )


def test_calibrate_preserves_labels_and_segment_detects_changed_calibration(
    tmp_path, demo_directory, other_directory, cfci, monkeypatch
):
    command = (
        "calibrate",
        "ablation-full",
        demo_directory,
        other_directory,
        "-o",
        tmp_path / "m.safetensors",
    )
    assert "needs 10" in cfci(*command, fails=True)
    monkeypatch.setattr("cfci_core.measure.calibrate.MIN_CASE_COUNT", 2)
    assert "2 curated cases, 33% intervals" in cfci(*command)
    segment_command = ("segment", demo_directory, "-o", tmp_path / "out", "--model")
    cfci(*segment_command, "ablation-full")
    original_label_bytes = (tmp_path / "out/demo.nii.gz").read_bytes()
    assert "another calibration" in cfci(*segment_command, tmp_path / "m.safetensors", fails=True)
    cfci(*segment_command, tmp_path / "m.safetensors", "--overwrite")
    assert (tmp_path / "out/demo.nii.gz").read_bytes() == original_label_bytes
    assert json.loads((tmp_path / "out/demo.json").read_text())["calibration"]["method"].endswith(
        "held-out cases"
    )


def test_wt_only_reference_is_scored_on_wt_only(tmp_path, demo_directory, truth, demo_case, cfci):
    case_directory = shutil.copytree(demo_directory, tmp_path / "c", ignore=shutil.ignore_patterns("*seg*"))
    save_nifti(case_directory / "mask.nii.gz", (truth > 0) * np.uint8(255), demo_case.grid.affine)
    output = cfci("compare", case_directory, "--model", "default", "--model", "ablation-full", "-o", tmp_path)
    assert [row["region"] for row in read_csv_rows(tmp_path / "comparison.csv")] == ["WT", "WT"]
    assert " / – / –" in output


def test_write_on_full_disk_preserves_old_file_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    files.write_atomically(tmp_path / "a", "old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(CfciError, match="No space left"):
        files.write_atomically(tmp_path / "a", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_write_csv_escapes_spreadsheet_formulas_and_special_characters(tmp_path):
    write_csv(tmp_path / "a.csv", [{"a": "=1+1", "b": " @x", "c": -1.5, "d": 'ü,"\n', "e": float("nan")}])
    assert read_csv_rows(tmp_path / "a.csv") == [
        {"a": "'=1+1", "b": "' @x", "c": "-1.5", "d": 'ü,"\n', "e": ""}
    ]
