"""Files that releases 0.2.0 (format 1) and 0.3.0 (format 2) stored must load without loss."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from cfci_app.controllers.persistence import restore_case
from cfci_app.storage.case_index import IndexRecord
from cfci_app.storage.preferences import Preferences
from cfci_core.api import Segmenter, follow_up, open_case, statistics
from cfci_core.discovery.layout import find_case
from cfci_core.export.record import build_record
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.measure.follow_up_record import FollowUp
from cfci_core.models.weights import load_model
from tests.builders import SMALL_CASE, read_csv_rows, save_cases_with_skull, stack_probabilities

FORMAT_1 = Path(__file__).parent / "data/format1"
FORMAT_2 = Path(__file__).parent / "data/format2"


@pytest.fixture
def format1(tmp_path):
    """Copy the format 1 files so that their `home` directory is the test's CFCI_HOME."""
    return shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def format2(tmp_path):
    """Copy the format 2 files and the `small` case that they were computed from."""
    shutil.copytree(SMALL_CASE, tmp_path / "small")
    return shutil.copytree(FORMAT_2, tmp_path, dirs_exist_ok=True)


def read_json(path):
    return json.loads(path.read_bytes())


def assert_contains(actual, expected, key_path=""):
    """Assert that the JSON value `actual` has every value of `expected`. Keys added later are allowed."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{key_path}/{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{key_path}/{index}")
    else:
        assert actual == (pytest.approx(expected) if isinstance(expected, float) else expected), key_path


def assert_record_matches(result, stored_record, ignored_keys):
    """Assert that the record computed from `result` reproduces `stored_record`, except for `ignored_keys`."""
    ignored_keys = {"format", "software", *ignored_keys}
    expected = {key: value for key, value in stored_record.items() if key not in ignored_keys}
    assert_contains(build_record(result).model_dump(mode="json"), expected)


def test_format1_settings_load(format1):
    settings = Preferences.load()
    assert (settings.layout, settings.neurological, settings.recent) == (
        "All modalities",
        True,
        ["/data/study"],
    )


def test_format1_saved_work_loads(format1):
    session = restore_case(find_case(format1 / "small"), format1 / "home/work", None).session
    result = session.primary.result
    assert (session.status, session.review.notes) == ("accepted", "Checked on FLAIR")
    assert stack_probabilities(result).sum() == pytest.approx(2428.75, abs=0.1)
    assert result.origin.calibration.estimators["curated"].reach["WT"] == (6.284, 5.382)
    assert np.bincount(result.labels.ravel()).tolist() == [75144, 95, 1277, 284]
    assert np.bincount(result.original_labels.ravel()).tolist() == [75180, 95, 1241, 284]


def test_format1_result_record_loads(format1):
    result = ResultsDirectory(format1 / "results").read_result(open_case(format1 / "small"))
    recorded = json.loads((format1 / "results/small.json").read_text())["regions"]
    assert {region: values.model_dump() for region, values in statistics(result).items()} == recorded


def test_format1_model_segments(format1):
    result = Segmenter(format1 / "tiny.safetensors", device="cpu").segment(open_case(format1 / "small"))
    assert (result.origin.model.name, result.origin.trained_on) == ("tiny", True)


def test_format1_training_state_resumes(format1, cfci):
    (format1 / "run").mkdir()
    (format1 / "run/state.pt").write_bytes(gzip.decompress((format1 / "state.pt.gz").read_bytes()))
    stored_log = torch.load(format1 / "run/state.pt")["log"]
    options = ("--recipe", format1 / "tiny.toml", "--folds", 1, "--cache", format1 / "cache")
    cfci("train", format1 / "small", *options, "-o", format1 / "run")
    assert torch.equal(torch.load(format1 / "run/state.pt")["log"][:2], stored_log)
    assert load_model(format1 / "run").card.training.steps == 4


def test_format1_training_state_of_raw_cases_resumes_and_scores_no_possibly_seen_case(
    format1, cfci, demo_case, other_directory
):
    raw_cases, run_directory = (
        save_cases_with_skull(format1 / "heads", [demo_case, open_case(other_directory)]),
        format1 / "run",
    )
    run_directory.mkdir()
    (run_directory / "state.pt").write_bytes(gzip.decompress((format1 / "raw-state.pt.gz").read_bytes()))
    stored_log = torch.load(run_directory / "state.pt")["log"]
    options = (
        "--recipe",
        format1 / "tiny.toml",
        "--cache",
        format1 / "cache",
        "--insist",
        "-o",
        run_directory,
    )
    assert "training cases" in cfci("train", format1 / "small", *options, "--folds", 1, fails=True)
    for _ in range(2):  # the second run reads the state in the current format
        cfci("train", raw_cases, *options, "--folds", 2)
        card = load_model(run_directory).card
        assert (card.training.steps, len(card.training.fingerprints), card.scores) == (4, 2, None)
    assert torch.equal(torch.load(run_directory / "state.pt")["log"][:2], stored_log)


def test_format2_model_card_and_weights_load(format2):
    model = load_model(format2 / "tiny.safetensors")
    card = model.card
    with safe_open(format2 / "tiny.safetensors", "numpy") as file:
        stored_card = json.loads(file.metadata()["card"])
    assert stored_card.pop("format") == 2
    assert_contains(card.model_dump(mode="json"), stored_card)
    assert (card.name, card.parameters, card.training.steps) == ("tiny", 10416, 300)
    assert card.calibration.temperatures == (0.759, 0.718, 1.249)
    assert card.calibration.estimators["clinical"].reach["WT"] == (1.302, 0.1)
    assert (card.scores.dice["TC"].mean, card.scores.clinical_dice.low) == (0.9641, 0.94716)
    assert card.scores.dice_without["FLAIR"] == {"WT": 0.40177, "TC": 0.92741, "ET": 0.94202}
    assert len(model.weights) == 424
    assert sum(tensor.double().abs().sum().item() for tensor in model.weights.values()) == pytest.approx(
        2889.8948
    )


def test_format2_model_reproduces_its_segmentation(format2):
    result = Segmenter(format2 / "tiny.safetensors", device="cpu").segment(open_case(format2 / "small"))
    assert (result.origin.model.name, result.origin.trained_on) == ("tiny", True)
    # The expected values are from float32. The tolerances allow for CPUs that infer in bfloat16.
    assert np.bincount(result.labels.ravel()).tolist() == pytest.approx([75321, 121, 1155, 203], abs=15)
    assert stack_probabilities(result).sum((1, 2, 3)) == pytest.approx([205.4, 354.8, 1715.1], rel=0.05)
    assert statistics(result)["WT"].expected_dice == pytest.approx(0.977, abs=0.005)


def test_format2_training_state_resumes(format2, cfci):
    (run_directory := format2 / "run").mkdir()
    (run_directory / "state.pt").write_bytes(gzip.decompress((format2 / "state.pt.gz").read_bytes()))
    stored_state = torch.load(run_directory / "state.pt")
    assert stored_state["format"] == 2
    options = ("--recipe", FORMAT_1 / "tiny.toml", "--folds", 1, "--cache", format2 / "cache")
    cfci("train", format2 / "small", *options, "-o", run_directory)
    state = torch.load(run_directory / "state.pt")
    assert torch.equal(state["log"][:2], stored_state["log"])
    steps, _, _, learning_rates, losses, _ = state["log"].T.tolist()
    assert steps == [1, 2, 3, 4]
    assert learning_rates == pytest.approx([0.00014, 0.00541237, 0.00360825, 0.00180412], abs=1e-8)
    assert losses[:2] == pytest.approx([1.600075, 1.599685])
    # AdamW's step counts would be 2 if its state had been reinitialised.
    assert {int(moments["step"]) for moments in state["optimisers"][1]["state"].values()} == {4}
    assert load_model(run_directory).card.training.steps == 4


def test_format2_result_record_loads(format2):
    results = ResultsDirectory(format2 / "results")
    result = results.read_result(open_case(format2 / "small"))
    assert results.read_status("small") == "automatic"
    assert np.bincount(result.labels.ravel()).tolist() == [75168, 89, 1244, 299]
    whole_tumour = statistics(result)["WT"]
    assert (whole_tumour.volume_ml, whole_tumour.expected_dice) == (104.448, 0.9522)
    assert whole_tumour.volume_interval_ml == (86.6634, 120.5761)
    assert result.origin.to_mni[1] == (0.001893, 1.077554, 0.20186, -21.343906)
    assert result.origin.calibration.estimators["clinical"].reach["WT"] == (7.424, 6.204)
    stored_record = read_json(format2 / "results/small.json")
    assert_contains(results.read_record("small").model_dump(mode="json"), stored_record)
    for lesion in stored_record["lesions"]:  # format 3 redefined these
        del lesion["foci"], lesion["diameters"]
    assert_record_matches(result, stored_record, {"labels", "accepted", "sum_of_products_mm2"})


def test_format2_volumes_table_keeps_its_rows_when_a_case_is_added(format2, cfci):
    [stored_row] = read_csv_rows(format2 / "results/volumes.csv")
    cfci("segment", format2 / "later", "--model", format2 / "tiny.safetensors", "-o", format2 / "results")
    rows = {row["case"]: row for row in read_csv_rows(format2 / "results/volumes.csv")}
    assert (rows.keys(), rows["small"]["WT_ml"]) == ({"small", "later"}, "104.448")
    # The diameters are measured again, by the definition that the new row has.
    assert_contains(
        rows["small"],
        stored_row | {"ET_long_mm": "34.7", "ET_short_mm": "28", "sum_of_products_mm2": "970.7"},
    )


def test_format2_saved_work_loads(format2):
    restored = restore_case(find_case(format2 / "small"), format2 / "home/work", None)
    session = restored.session
    [item] = session.result_items
    result = item.result
    assert (restored.store.read_errors, session.primary) == ([], item)
    assert (session.status, session.review.notes) == ("accepted", "Checked on FLAIR")
    assert np.bincount(result.labels.ravel()).tolist() == [75118, 89, 1294, 299]
    assert np.bincount(result.original_labels.ravel()).tolist() == [75168, 89, 1244, 299]
    assert result.probabilities.box == np.s_[5:20, 17:39, 18:34]
    assert stack_probabilities(result).sum((1, 2, 3)) == pytest.approx([310.71, 424.62, 1691.58], abs=0.01)

    assert (item.reviewed.slices, item.reviewed.thresholds) == ({(2, 28)}, (0.5, 0.5, 0.45))
    assert np.count_nonzero(item.reviewed.marks) == 22
    assert [
        (patch.labels.shape, np.count_nonzero(patch.labels), patch.reviewed.slices, patch.reviewed.thresholds)
        for patch in item.history.undo
    ] == [
        ((13, 20, 12), 1602, set(), (0.5, 0.5, 0.5)),
        ((7, 3, 1), 0, set(), (0.5, 0.5, 0.45)),
        ((3, 3, 1), 0, {(2, 28)}, (0.5, 0.5, 0.45)),
    ]
    assert [np.count_nonzero(patch.labels) for patch in item.history.redo] == [17]

    assert np.round(result.origin.rulers, 2).tolist() == [[[18.74, -33.69, 34.5], [42.56, -1.54, 34.5]]]
    [diameters] = result.origin.own_diameters
    assert np.round(diameters.long, 2).tolist() == [[-30.86, 5.18, 34.5], [-22.34, 52.64, 34.5]]

    [pin] = session.pins
    assert (pin.title, pin.image.size().toTuple()) == ("T1ce, default (edited), labels", (922, 640))
    assert np.count_nonzero(session.user_brain_mask.data) == 20747
    assert np.array_equal(session.user_brain_mask.grid.affine, result.grid.affine)
    assert session.review.transforms["FLAIR"][0] == (1, 0, 0, -1)
    assert [(image.name, image.path) for image in session.review.images] == [
        ("adc.nii.gz", Path("/tmp/cfci/adc.nii.gz"))
    ]


def test_format2_saved_work_reproduces_its_exported_statistics(format2):
    result = restore_case(find_case(format2 / "small"), format2 / "home/work", None).session.primary.result
    exported = read_json(format2 / "statistics.json")
    assert (exported["edited"], exported["ruler_lengths_mm"], exported["lesion_count"]) == (True, [40], 3)
    # The additional image's file is absent. Release 0.3.0 ignored the moved diameters of a ring-enhancing
    # lesion, so the exported diameters are not a reference.
    exported["location"]["text"] += "; right parietal"  # separate lesions are now each described
    assert_record_matches(result, exported, {"images", "lesions", "sum_of_products_mm2"})
    record = build_record(result)
    moved_diameters = record.lesions[0].diameters
    assert (moved_diameters.long_mm, moved_diameters.short_mm, moved_diameters.moved) == (48.2, 29.3, True)
    assert record.sum_of_products_mm2 == moved_diameters.product_mm2


def test_format2_settings_and_case_index_load(format2):
    settings = Preferences.load()
    assert (settings.layout, settings.recent) == ("Four views", ["/tmp/cfci/small"])
    # An index file's name depends on the case's path, so a copied case cannot look it up.
    [index_path] = (format2 / "home/work/index").glob("*.json")
    listing = IndexRecord.model_validate_json(index_path.read_bytes())
    assert (listing.status, listing.scans["FLAIR"]) == ("accepted", "small_flair.nii.gz")


def test_format2_follow_up_loads_and_is_reproduced_from_its_results(format2):
    stored = read_json(format2 / "follow-up/small_follow-up.json")
    assert (stored.pop("format"), stored.pop("software")) == (1, "CFCI Viewer 0.3.0")
    del stored["notice"]
    loaded = FollowUp.model_validate(stored)
    assert_contains(loaded.model_dump(mode="json"), stored)

    cases = [open_case(format2 / name) for name in ("small", "later")]
    recomputed = follow_up(
        cases, [ResultsDirectory(format2 / "follow-up").read_result(case) for case in cases]
    )
    # Format 3 redefined the diameters, which changed those of the first visit.
    for measurements, products_change_percent in ((loaded, 55.9), (recomputed, 50.7)):
        _, visit = measurements.time_points
        assert (measurements.subject, measurements.products_of, visit.case) == ("small", "ET", "later")
        assert visit.change_ml == {"WT": -12.032, "TC": -5.184, "ET": -1.216}
        assert (visit.sum_of_products_mm2, visit.products_change_percent) == (1463.1, products_change_percent)
        assert [(lesion.name, lesion.new, lesion.volume_ml) for lesion in visit.lesions] == [
            ("1", False, 16),
            ("2", True, 3.648),
        ]
    rows = read_csv_rows(format2 / "follow-up/small_follow-up.csv")
    assert [float(row["WT_volume_ml"]) for row in rows] == [
        point.volume_ml["WT"] for point in recomputed.time_points
    ]
