"""The diameter columns of `volumes.csv` in a results directory that an earlier release began."""

import json
import shutil
from pathlib import Path

import pytest

from cfci_core.api import lesions, open_case
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import read_volumes_table, update_volumes_table
from cfci_core.io import tables
from tests.builders import SMALL_CASE

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def copy_results(tmp_path, format_name):
    """Copy a released results directory, with a recorded diameter that no current measurement can equal."""
    results = ResultsDirectory(
        shutil.copytree(DATA_DIRECTORY / format_name / "results", tmp_path / "results")
    )
    record = json.loads(results.get_record_path("small").read_bytes())
    record["lesions"][0]["diameters"]["long_mm"] = 99.0
    tables.write_json(results.get_record_path("small"), record)
    return results


def update_row(results):
    update_volumes_table(results)
    return read_volumes_table(results.path)["small"]


@pytest.mark.parametrize("format_name", ["format1", "format2"])
def test_earlier_result_is_measured_again_once(tmp_path, monkeypatch, format_name):
    results = copy_results(tmp_path, format_name)
    record_bytes = results.get_record_path("small").read_bytes()
    lesion = lesions(results.read_result(open_case(SMALL_CASE)))[0]
    row = update_row(results)
    assert [float(row[name]) for name in ("ET_long_mm", "overall_long_mm")] == pytest.approx(
        [lesion.diameters.long_mm, lesion.overall_diameters.long_mm], abs=0.051
    )
    assert (row["status"], results.get_record_path("small").read_bytes()) == ("automatic", record_bytes)
    monkeypatch.delattr(ResultsDirectory, "measure_stored_labels")
    assert update_row(results) == row


def test_row_that_earlier_release_rewrote_is_measured_again(tmp_path):
    results = copy_results(tmp_path, "format2")
    earlier_row, row = read_volumes_table(results.path)["small"] | {"ET_long_mm": "99"}, update_row(results)
    tables.write_csv(results.path / "volumes.csv", [row | earlier_row])
    assert update_row(results) == row


def test_earlier_row_without_labels_keeps_its_diameters_in_separate_columns(tmp_path):
    results = copy_results(tmp_path, "format2")
    earlier_row = read_volumes_table(results.path)["small"]
    results.get_label_path("small").unlink()
    row = update_row(results)
    assert (row["ET_long_mm"], row["earlier_ET_long_mm"]) == ("", earlier_row["ET_long_mm"])
    assert update_row(results) == row
