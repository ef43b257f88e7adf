"""The typed result record: its keys, and its tolerance of files that were edited by hand."""

import json
import shutil
from pathlib import Path

import pytest

from cfci_core.errors import CfciError
from cfci_core.export.record import FORMAT, parse_record
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import read_volumes_table, update_volumes_table

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
FORMAT_2_VALUES = json.loads((DATA_DIRECTORY / "format2/results/small.json").read_bytes())


def encode_edited_record(**changes):
    return json.dumps(FORMAT_2_VALUES | changes).encode()


@pytest.fixture
def results_directory(tmp_path):
    return ResultsDirectory(shutil.copytree(DATA_DIRECTORY / "format2/results", tmp_path / "results"))


def test_format_2_record_round_trips_with_keys_in_order():
    record = parse_record(encode_edited_record())
    assert json.dumps(record.model_dump(mode="json", exclude_unset=True)) == json.dumps(FORMAT_2_VALUES)


def test_format_1_record_keeps_every_value():
    content = (DATA_DIRECTORY / "format1/results/small.json").read_bytes()
    record, expected = parse_record(content), json.loads(content)
    assert record.calibration.estimators["curated"].cases == expected.pop("calibration")["cases"]
    assert record.model_dump(mode="json", exclude_unset=True, exclude={"calibration"}) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_unknown_keys_and_text_editor_encodings_are_accepted(encoding):
    content = encode_edited_record(comment="seen", location=FORMAT_2_VALUES["location"] | {"comment": "seen"})
    assert parse_record(content.decode().encode(encoding)) == parse_record(encode_edited_record())


@pytest.mark.parametrize(
    "key", ["edited", "regions", "lesions", "cavity_ml", "location", "model", "inputs", "to_mni", "accepted"]
)
def test_invalid_value_keeps_acceptance_and_is_named_in_volumes_table(results_directory, key):
    content = encode_edited_record(**{"accepted": True, key: "see notes"})
    results_directory.get_record_path("small").write_bytes(content)
    update_volumes_table(results_directory)
    row = read_volumes_table(results_directory.path)["small"]
    assert results_directory.has_user_work(results_directory.get_label_path("small"))
    assert (row["status"], row["WT_ml"]) == ("accepted", "" if key == "regions" else "104.448")
    assert row["error"] == f"The JSON record of small has no valid value for: {key}."


def test_invalid_provenance_is_refused_and_invalid_measurement_is_not():
    assert parse_record(encode_edited_record(cavity_ml="none")).extract_provenance().model.name == "default"
    with pytest.raises(CfciError, match="no valid value for: midline"):
        parse_record(encode_edited_record(midline={"point": [0, 0]})).extract_provenance()


def test_invalid_convention_keeps_checksum():
    labels = parse_record(encode_edited_record(labels={"convention": "mine", "sha256": "abc"})).labels
    assert (labels.convention, labels.sha256) == (None, "abc")


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"[]", id="array"),
        pytest.param(b"{}", id="empty"),
        pytest.param(encode_edited_record()[:-9], id="truncated"),
        pytest.param(encode_edited_record(format=FORMAT + 1), id="newer format"),
        pytest.param(encode_edited_record(labels=None), id="no labels"),
        pytest.param(encode_edited_record(labels={"sha256": ""}), id="no checksum"),
    ],
)
def test_other_content_is_not_a_record(content):
    assert parse_record(content) is None
