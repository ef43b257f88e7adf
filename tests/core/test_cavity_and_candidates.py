"""The cavity and the candidates in measurements, scores and exports."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cfci_core.cases.candidates import Candidate
from cfci_core.cases.label_maps import LabelMap, read_labels
from cfci_core.cases.options import as_matrix
from cfci_core.cli.formatting import format_other_findings, format_volumes
from cfci_core.cli.scoring import report_scores
from cfci_core.export.mni import write_in_mni
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import read_volumes_table, update_volumes_table
from cfci_core.labels import Convention, Label, Region
from cfci_core.measure.candidates import classify_candidate_side, find_candidate_growth
from cfci_core.measure.focus import find_focus_box, find_focus_point
from cfci_core.measure.simulated_user import simulate_corrections
from cfci_core.measure.summary import score_result
from tests.core.test_measures import build_result

CAVITY_BOX, TUMOUR_BOX = np.s_[2:12, 2:12, 2:12], np.s_[20:25, 5:10, 5:10]
CANDIDATE_BOX = np.s_[31:36, 5:10, 5:9]


def build_labels(*, cavity=False, tumour=False):
    labels = np.zeros((50, 16, 16), np.uint8)
    labels[CAVITY_BOX], labels[TUMOUR_BOX] = cavity * Label.CAVITY, tumour * Label.ED
    return labels


def add_candidate(result, box=CANDIDATE_BOX):
    candidate = Candidate.from_labels(np.full_like(result.labels[box], Label.ED), box, result.grid, 0.3)
    return result.with_provenance(candidates=(*result.origin.candidates, candidate))


def build_reference(labels, regions=tuple(Region)):
    return LabelMap(labels, build_result(labels).grid, regions, False)


def test_evaluation_scores_cavity_only_where_reference_labels_one(tmp_path, capsys):
    half_cavity = build_labels(cavity=True, tumour=True)
    half_cavity[:7] = 0
    cases = [
        score_result(replace(build_result(prediction), case_name=name), build_reference(reference))
        for name, prediction, reference in (
            ("half", half_cavity, build_labels(cavity=True, tumour=True)),
            ("missed", build_labels(tumour=True), build_labels(cavity=True, tumour=True)),
            ("unlabelled", build_labels(cavity=True, tumour=True), build_labels(tumour=True)),
            ("untreated", build_labels(tumour=True), build_labels(tumour=True)),
        )
    ]
    report_scores(cases, {}, tmp_path)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert [case.regions[Region.WT].dice for case in cases] == [1] * 4
    assert (scores["cavity"]["dice"]["mean"], scores["cavity"]["dice"]["cases"]) == (0.33333, 2)
    assert scores["cavity"]["unmatched_ml"] == {"unlabelled": 1}
    cavity_rows = {row["case"]: row["dice"] for row in scores["cases"] if row["region"] == "cavity"}
    assert cavity_rows == {"half": pytest.approx(2 / 3), "missed": 0, "unlabelled": None}
    output = " ".join(capsys.readouterr().out.split())
    assert "Resection cavity: Dice 0.333" in output
    assert "in 1 of the 2 cases whose reference labels none: unlabelled 1.0 mL" in output


def test_simulated_user_turns_cavity_into_tumour_where_reference_has_tumour():
    reference = build_labels(tumour=True)
    reference[2:7, 2:12, 2:12] = Label.ED
    result = build_result(build_labels(cavity=True, tumour=True))
    corrected, _ = simulate_corrections(result, build_reference(reference, (Region.WT,)), 1)
    assert corrected[[4, 10], 6, 7].tolist() == [Label.ED, Label.CAVITY]


@pytest.mark.parametrize(
    ("has_tumour", "has_candidate", "expected_box"),
    [(True, True, TUMOUR_BOX), (False, True, CANDIDATE_BOX), (False, False, CAVITY_BOX)],
)
def test_view_opens_on_tumour_then_candidate_then_cavity(has_tumour, has_candidate, expected_box):
    result = build_result(build_labels(cavity=True, tumour=has_tumour))
    result = add_candidate(result) if has_candidate else result
    assert result.has_tumour == has_tumour
    for box in (expected_box, find_focus_box(result)):
        assert result.grid.crop(box).contains(find_focus_point(result))


def test_candidate_side_follows_midline():
    result = add_candidate(add_candidate(build_result(build_labels())), CAVITY_BOX)
    assert [classify_candidate_side(result, candidate) for candidate in result.candidates] == [
        "right",
        "left",
    ]


def test_cropped_result_has_no_misplaced_candidates():
    result = add_candidate(build_result(build_labels(tumour=True)))
    assert (
        replace(result, labels=result.labels[TUMOUR_BOX], grid=result.grid.crop(TUMOUR_BOX)).candidates == ()
    )


def test_growth_is_divided_between_tumour_and_candidate():
    result = add_candidate(build_result(build_labels(tumour=True)))
    grown_labels = result.labels.copy()
    grown_labels[18:39, 7, 7] = grown_labels[45:, 7, 7] = Label.ED
    growth = find_candidate_growth(result, result.candidates, grown_labels)
    assert np.flatnonzero(growth.any((1, 2))).tolist() == list(range(28, 39))


@pytest.mark.parametrize("convention", [Convention.BRATS2020, Convention.BRATS2023])
def test_result_without_tumour_is_stored_with_cavity_and_pending_candidates(tmp_path, convention):
    result = add_candidate(build_result(build_labels(cavity=True), to_mni=as_matrix(np.eye(4))))
    directory = ResultsDirectory(tmp_path)
    record = directory.write(result, convention).record
    assert (record.lesion_count, record.location, format_volumes(record)) == (0, None, "No tumour found")
    assert format_other_findings(record) == [
        "Resection cavity: 1.0 mL, not counted as tumour",
        "Candidates: 1 (0.10 mL), doubtful and in no volume; review them in the viewer",
    ]
    reloaded = directory.measure_stored_labels("case", directory.read_record("case"))
    assert (reloaded.cavity_ml, reloaded.candidate_count, reloaded.candidates_ml) == (1, 1, 0.1)

    def read_cells():
        update_volumes_table(directory)
        row = read_volumes_table(tmp_path)["case"]
        return [row[key] for key in ("WT_ml", "cavity_ml", "candidate_count", "candidates_ml")]

    assert read_cells() == ["0", "1", "1", "0.1"]
    directory.write(result.accept_candidate(result.candidates[0]), convention)
    assert read_cells() == ["0.1", "1", "0", "0"]


def test_mni_export_keeps_cavity_label(tmp_path):
    to_mni = np.eye(4)
    to_mni[:3, 3] = 0.5  # onto the template's voxel centres
    write_in_mni(build_result(build_labels(cavity=True), to_mni=as_matrix(to_mni)), tmp_path / "mni.nii")
    assert np.bincount(read_labels(tmp_path / "mni.nii").labels.ravel())[1:].tolist() == [0, 0, 0, 1000]
