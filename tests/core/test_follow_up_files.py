"""The follow-up command's choices, its files, and its memory use."""

import gc
import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from cfci_core.api import CfciError, Label, Options, Result, open_case, write_result
from cfci_core.export.follow_up_pdf import find_tag_positions
from cfci_core.export.follow_up_slices import VisitSlice, extract_levels
from cfci_core.geometry import Volume
from cfci_core.io import tables
from cfci_core.measure.follow_up import Visit
from cfci_core.preprocess.prepare import PreparedCase
from cfci_core.transforms import build_rigid_transform
from cfci_core.workflows import visit_results
from cfci_core.workflows.follow_up import resolve_choices
from tests.builders import SMALL_CASE, get_scan_volumes, read_csv_rows, save_case

VISIT_SPHERES = {
    "week-0": [(Label.ET, (-30, 20, 20), 18)],
    "week-1": [(Label.CAVITY, (-30, 20, 20), 18), (Label.ET, (30, -30, 20), 10)],
    "week-12": [(Label.CAVITY, (-30, 20, 20), 18), (Label.ET, (30, -30, 20), 15)],
}
"""Each visit's (label, centre, radius) in mm."""


def build_sphere_result(case, spheres):
    points = case.grid.to_world(np.moveaxis(np.indices(case.grid.shape), 0, -1))
    labels = np.zeros(case.grid.shape, np.uint8)
    for label, centre, radius in spheres:
        labels[np.linalg.norm(points - centre, axis=-1) <= radius] = label
    return replace(Result.from_labels(case, labels, "reader"), was_edited_before_loading=True)


def save_operated_subject(subject_directory, output_directory):
    """Write the scans of `VISIT_SPHERES` to `subject_directory`, and their labels to `output_directory`."""
    volumes = get_scan_volumes(open_case(SMALL_CASE))
    for scale, (name, spheres) in enumerate(VISIT_SPHERES.items(), 1):
        scaled = {
            key: Volume(volume.data * np.float32(scale), volume.grid) for key, volume in volumes.items()
        }
        write_result(
            build_sphere_result(open_case(save_case(subject_directory / name, scaled)), spheres),
            output_directory,
        )


@pytest.fixture
def identity_registration(monkeypatch):
    monkeypatch.setattr(visit_results, "register_visit", lambda *_: np.eye(4))


@pytest.mark.usefixtures("identity_registration")
def test_command_applies_choices_and_keeps_earlier_files_and_user_columns(cfci, tmp_path):
    output_directory = tmp_path / "out"
    save_operated_subject(tmp_path / "P1", output_directory)
    arguments = "follow-up", tmp_path / "P1", "-o", output_directory, "--insist"
    json_path, csv_path, pdf_path = (
        output_directory / f"P1_follow-up.{end}" for end in ("json", "csv", "pdf")
    )
    assert "Baseline: week-1, the first visit after surgery" in cfci(*arguments)
    rows, default_json = read_csv_rows(csv_path), json_path.read_bytes()
    assert [row["headline_kind"] for row in rows] == ["", "progression", "progression"]
    assert [bool(row["residual_et_ml"]) for row in rows] == [False, True, False]
    assert float(rows[2]["ET_baseline_change_percent"]) == pytest.approx(100 * 1.5**3 - 100, rel=0.25)
    text = " ".join(subprocess.check_output(["pdftotext", pdf_path, "-"], text=True).split())
    assert (text.count("FLAIR with labels"), "Resection cavity" in text, "2 new" in text) == (3, True, True)

    tables.write_csv(
        csv_path, [row | {"steroid_mg": index} for index, row in enumerate(tables.read_csv(csv_path))]
    )
    cfci(*arguments)
    assert not (output_directory / "superseded").exists()
    cfci(*arguments, "--baseline", tmp_path / "P1/week-0", "--targets", "none", "--after-surgery", "none")
    record = json.loads(json_path.read_bytes())
    assert (record["format"], record["baseline_index"], record["resection"]) == (2, 0, None)
    assert [(row["steroid_mg"], row["targets"]) for row in read_csv_rows(csv_path)] == [
        ("0", ""),
        ("1", ""),
        ("2", ""),
    ]
    assert [path.read_bytes() for path in output_directory.glob("superseded/*/*.json")] == [default_json]


def test_baseline_is_resolved_from_name_index_or_directory():
    sources = [replace(open_case(SMALL_CASE).files, name=name, directory=SMALL_CASE / name) for name in "abc"]
    keys = "b", 1, -2, SMALL_CASE / "b"
    assert [resolve_choices(sources, key, None, None).baseline_index for key in keys] == [1] * 4
    for key in ("d", 3, "1"):
        with pytest.raises(CfciError, match=f"baseline must be one of the visits a, b, c, but got {key}"):
            resolve_choices(sources, key, None, None)


def test_slices_of_a_moved_visit_are_registered_and_keep_their_side(tmp_path):
    first_case, motion = open_case(SMALL_CASE), build_rigid_transform((0, 0, 0), (24, -16, 12), (0, 0, 20))
    moved_volumes = {
        key: Volume(volume.data, volume.grid.apply_transform(motion))
        for key, volume in get_scan_volumes(first_case).items()
    }
    moved_case = open_case(save_case(tmp_path / "moved", moved_volumes))
    result = build_sphere_result(first_case, [(Label.ET, (35, -30, 20), 12)])
    visits = [
        Visit("a", result, np.eye(4)),
        Visit("b", Result.from_labels(moved_case, result.labels, "reader"), np.linalg.inv(motion)),
    ]
    [level] = extract_levels([first_case.files, moved_case.files], visits)
    first, moved = level.slices
    assert level.z_mm == pytest.approx(20, abs=6)
    assert np.abs(first.images["FLAIR"] - moved.images["FLAIR"].astype(int)).mean() < 1
    assert first.lesion_pixels["1"].mean(0) == pytest.approx(moved.lesion_pixels["1"].mean(0), abs=0.5)
    assert first.lesion_pixels["1"][:, 0].min() > first.labels.shape[0] / 2
    with pytest.raises(CfciError, match="has changed"):
        extract_levels([first_case.files] * 2, visits)


def test_lesion_tags_cover_neither_labels_nor_each_other():
    labels = np.zeros((160, 190), np.uint8)
    labels[30:110, 40:120] = Label.ED
    pixels = {"1": np.array([[70, 80]]), "2": np.array([[72, 80]])}
    positions = find_tag_positions(VisitSlice({}, labels, pixels), {"1": "1", "2": "2 new"})
    (first, _), (second, _) = positions.values()
    assert not any(labels[x - 5 : x + 6, y - 5 : y + 6].any() for x, y in (first, second))
    assert np.abs(first - second).max() > 12


@pytest.mark.usefixtures("identity_registration")
def test_number_of_prepared_visits_in_memory_is_bounded():
    case, live_counts = open_case(SMALL_CASE), []
    result = build_sphere_result(case, VISIT_SPHERES["week-0"])

    class CountingSegmenter:
        def segment(self, prepared, options):
            live_counts.append(
                sum(type(item) is PreparedCase and item.original is case for item in gc.get_objects())
            )
            return result

    results, _ = visit_results.register_and_segment_visits(
        lambda index: (case, result if index % 2 else None, Options(insist=True)), 5, CountingSegmenter
    )
    assert (len(live_counts), max(live_counts) <= 2) == (3, True)
    assert [item.labels.shape for item in results] == [result.labels[result.box].shape] * 5
