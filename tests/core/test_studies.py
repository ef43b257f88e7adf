"""Diameters, location, additional images and follow-up."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from cfci_core.api import follow_up, image_statistics, lesions, location, open_case, read_atlas
from cfci_core.cases.options import Options
from cfci_core.errors import CfciError
from cfci_core.geometry import Grid, Volume
from cfci_core.io import nifti
from cfci_core.labels import Label
from cfci_core.measure.follow_up import Visit, compute_follow_up
from cfci_core.measure.location import MNI_GRID
from cfci_core.measure.tracking import track_lesions
from cfci_core.preprocess.mni import register_to_mni
from cfci_core.preprocess.prepare import prepare_unchecked
from cfci_core.transforms import build_rigid_transform, compute_max_displacement_mm
from tests.builders import read_csv_rows, save_case, save_nifti, simulate_rescan
from tests.conftest import find_shared_case
from tests.core.test_measures import build_result, build_world_coordinates

pytestmark = pytest.mark.usefixtures("cached_forward_passes")


def build_ellipse_mask(x, y, centre, axis_lengths):
    return np.hypot((x - centre[0]) / axis_lengths[0], (y - centre[1]) / axis_lengths[1]) <= 0.5


def test_each_enhancing_focus_in_one_lesion_has_intersecting_diameters():
    x, y, z = build_world_coordinates((81, 81, 5), (1, 1, 1))
    foci_mask = build_ellipse_mask(x, y, (-10, -20), (28, 8)) | build_ellipse_mask(x, y, (20, 10), (8, 22))
    [lesion] = lesions(build_result(np.where(foci_mask & (abs(z) < 3), Label.ET, Label.ED)))
    assert [(focus.long_mm, focus.short_mm) for focus in lesion.foci] == [
        pytest.approx(expected_lengths, abs=1.6) for expected_lengths in ((28, 8), (22, 8))
    ]
    assert not any(focus.measurable for focus in lesion.foci)
    for focus in lesion.foci:
        (long_start, long_end), (short_start, short_end) = np.array([focus.long, focus.short])[..., :2]
        assert np.linalg.solve(
            np.column_stack([long_end - long_start, short_start - short_end]), short_start - long_start
        ) == pytest.approx([0.5, 0.5], abs=0.3)


@pytest.mark.parametrize("rim_mm", [2, 4, 6])
@pytest.mark.parametrize("inner_label", [Label.NCR, Label.CAVITY])
def test_thin_ring_is_measurable_only_at_nodule(rim_mm, inner_label):
    x, y, z = build_world_coordinates((71, 71, 7), (1, 1, 1))
    radius = np.hypot(x, y) + 0 * z
    ring = np.select([radius < 24 - rim_mm, radius <= 24], [inner_label, Label.ET])
    assert not lesions(build_result(ring))[0].diameters.measurable
    nodule_diameters = lesions(
        build_result(np.where(build_ellipse_mask(x, y, (17, 0), (14, 14)) & (abs(z) < 4), Label.ET, ring))
    )[0].diameters
    assert (nodule_diameters.measurable, nodule_diameters.short_mm) == (True, pytest.approx(15, abs=2))
    assert nodule_diameters.long_mm < 16 + 2 * rim_mm


@pytest.mark.parametrize(
    ("thickness_mm", "slice_count", "expect_measurable"), [(1, 1, False), (5, 2, True), (7, 3, False)]
)
def test_measurable_lesion_requires_two_slices_and_twice_slice_thickness(
    thickness_mm, slice_count, expect_measurable
):
    x, y, _ = build_world_coordinates((41, 41, 5), (1, 1, thickness_mm))
    et_mask = build_ellipse_mask(x, y, (0, 0), (20, 12)) & (np.arange(5) < slice_count)
    assert (
        lesions(build_result(et_mask * Label.ET, (1, 1, thickness_mm)))[0].diameters.measurable
        == expect_measurable
    )


@pytest.mark.parametrize(("rim_mm", "thickness_mm"), [(2, 1), (5, 1), (4, 5)])
def test_thin_shell_is_not_measurable_in_tangential_slices(rim_mm, thickness_mm):
    x, y, z = build_world_coordinates((61, 61, 61 // thickness_mm | 1), (1, 1, thickness_mm))
    radius = np.sqrt(x**2 + y**2 + z**2)
    shell = np.select([radius < 23 - rim_mm, radius <= 23], [Label.NCR, Label.ET])
    assert not lesions(build_result(shell, (1, 1, thickness_mm)))[0].diameters.measurable
    shell_with_nodule = np.where(np.sqrt(x**2 + y**2 + (z - 17) ** 2) <= 9, Label.ET, shell)
    nodule_diameters = lesions(build_result(shell_with_nodule, (1, 1, thickness_mm)))[0].diameters
    assert (nodule_diameters.measurable, nodule_diameters.short_mm) == (True, pytest.approx(18, abs=4))


def test_non_enhancing_tumour_has_flair_diameters():
    x, y, z = build_world_coordinates((61, 61, 3), (1, 1, 1))
    [lesion] = lesions(build_result(build_ellipse_mask(x, y + 0 * z, (0, 0), (40, 26)) * Label.ED))
    flair_diameters = lesion.flair_diameters
    assert (lesion.diameters, flair_diameters.long_mm, flair_diameters.short_mm) == (
        None,
        pytest.approx(40, abs=1.5),
        pytest.approx(26, abs=1.5),
    )


@pytest.mark.parametrize(
    ("centre_mni", "expected_name"),
    [
        ((-25, 45, 15), "left frontal"),
        ((50, -20, -18), "right temporal"),
        ((-32, -58, 42), "left parietal"),
        ((22, -85, 8), "right occipital"),
        ((-39, 6, 0), "left insular"),
        ((13, -19, 7), "right thalamic"),
        ((28, -62, -38), "right cerebellar"),
        ((0, -26, -32), "bilateral brainstem"),
    ],
)
def test_mni_coordinates_map_to_expected_anatomical_names(result, centre_mni, expected_name):
    grid = MNI_GRID.crop_or_pad(MNI_GRID.to_index(centre_mni) - 4, (9, 9, 9))
    cube_result = replace(result, labels=np.full(grid.shape, Label.ED, np.uint8), grid=grid)
    tumour_location = location(cube_result.with_provenance(to_mni=np.eye(4).tolist(), midline=None))
    assert (
        tumour_location.text.partition(",")[0],
        tumour_location.centre_mni,
        tumour_location.crosses_midline,
    ) == (expected_name, centre_mni, False)
    assert sum(tumour_location.lobes.values()) == pytest.approx(1, abs=0.001)


def test_tilted_real_head_is_registered_to_mni_space(tmp_path):
    path = Path("/usr/share/mricron/templates/ch2.nii.gz")
    if not path.exists():
        pytest.skip("needs mricron-data")
    head, tilt = nifti.read_image(path).volume, build_rigid_transform((0, 0, 0), (30, -12, 50), (-14, 8, 12))
    case = open_case(save_case(tmp_path / "c", {"flair": Volume(head.data, head.grid.apply_transform(tilt))}))
    estimated_transform = register_to_mni(
        prepare_unchecked(case, Options(allow_missing=True)), Volume(np.zeros((1, 1, 1), bool), case.grid)
    )
    assert compute_max_displacement_mm(estimated_transform @ tilt, np.eye(4), np.array([0, -20, 10])) < 4


def test_batch_writes_location_mni_labels_reports_and_frequency_map(
    cfci, tmp_path, demo_directory, other_directory, monkeypatch
):
    hemisphere_labels = (np.indices((50, 60, 50))[0] > 24) + np.uint8(1)
    atlas_path = save_nifti(
        tmp_path / "halves.nii.gz",
        hemisphere_labels,
        Grid(hemisphere_labels.shape, np.diag([4.0, 4, 4, 1]))
        .crop_or_pad((-24.5, -33, -20), hemisphere_labels.shape)
        .affine,
    )
    (tmp_path / "halves.csv").write_text('index;name\r\n1;"Left, all"\r\n2;Right\r\n', "utf-8-sig")
    monkeypatch.delenv("DISPLAY")
    output_directory = tmp_path / "out"
    cfci(
        "segment",
        demo_directory,
        other_directory,
        "-o",
        output_directory,
        "--mni",
        "--atlas",
        atlas_path,
        "--report",
        "--flips",
        1,
    )
    location_record = json.loads((output_directory / "demo.json").read_bytes())["location"]
    assert (max(location_record["lobes"], key=location_record["lobes"].get), location_record["regions"]) == (
        "frontal",
        {"Left, all": 1},
    )
    demo_row, other_row = read_csv_rows(output_directory / "volumes.csv")
    assert (demo_row["location"][:12], other_row["location"][:5], demo_row["lesion_count"]) == (
        "left frontal",
        "right",
        "1",
    )
    image = nib.load(output_directory / "demo_mni.nii.gz")
    centre = nib.affines.apply_affine(image.affine, np.argwhere(image.get_fdata()).mean(0))
    assert (image.shape, centre.tolist()) == (
        (182, 218, 182),
        pytest.approx(location_record["centre_mni"], abs=0.5),
    )
    report_text = subprocess.run(
        ["pdftotext", output_directory / "other_report.pdf", "-"], capture_output=True, text=True
    ).stdout
    assert f"Whole tumour: {float(other_row['WT_ml']):.1f} mL, right" in report_text
    cfci("frequency-map", output_directory, "-o", tmp_path / "map.nii.gz")
    assert np.array_equal(
        nib.load(tmp_path / "map.nii.gz").get_fdata()[91:] == 0.5, image.get_fdata()[91:] > 0
    )
    with pytest.raises(CfciError, match="is not an atlas"):
        read_atlas(save_nifti(tmp_path / "odd.nii", hemisphere_labels / 3))


def _build_atlas(directory, table_name, table_text):
    grid = MNI_GRID.downsample(30)
    (directory / table_name).write_text(table_text, "utf-8")
    return read_atlas(save_nifti(directory / "a.nii.gz", np.ones(grid.shape, np.uint8), grid.affine))


@pytest.mark.parametrize(
    ("table_name", "table_text"),
    [
        ("a.txt", "1 Pole, left\n12 Area 4\n"),
        ("a.nii.txt", "1 Pole, left 2001\r\n12 Area 4 2002\r\n\r\n"),
        ("a.txt", "# No. Name R G B A\n1   Pole, left   70 130 180 0\n12  Area 4   1 2 3 0\n"),
        ("a.txt", '# ITK-SNAP\n  1  255 0 0  0.5 1 1  "Pole, left"\n 12  0 9 0  1 1 1  "Area 4"\n'),
        ("a.tsv", "index\tabbreviation\tname\n1\tPL\tPole, left\n12\tA4\tArea 4\n"),
        ("A.CSV", "My atlas\nRegion;No.\nPole,\xa0left;1.0\nArea 4;12.0\n"),
        ("a.csv", ',id,name\n0,1,"Pole, left"\n1,12,Area 4\n'),
    ],
)
def test_atlas_region_names_are_parsed_from_each_table_format(tmp_path, table_name, table_text):
    assert _build_atlas(tmp_path, table_name, table_text).names == {1: "Pole, left", 12: "Area 4"}


def test_atlas_names_keep_distinguishing_numbers_and_table_without_indices_is_rejected(tmp_path):
    assert _build_atlas(tmp_path, "a.txt", "1 Area 1\n2 Area 2\n").names == {1: "Area 1", 2: "Area 2"}
    with pytest.raises(CfciError, match="names no region"):
        _build_atlas(tmp_path, "a.txt", "Left\nRight\n")


def test_additional_image_is_registered_and_measured_in_original_units(demo_case, result, truth, tmp_path):
    adc = demo_case.scans["T2"].volume.data * np.float32(2e-6)
    misalignment = build_rigid_transform((0, 0, 0), (9, -7, 5), (6, -4, 8))
    coarse_adc = Volume(adc, demo_case.grid.apply_transform(misalignment)).average_pool((2, 2, 3))
    statistics_by_region = image_statistics(
        demo_case,
        replace(result, labels=truth),
        save_nifti(tmp_path / "adc.nii", coarse_adc.data, coarse_adc.grid.affine),
    )
    for label in (Label.NCR, Label.ED):
        assert statistics_by_region[label.name].median == pytest.approx(
            np.median(adc[truth == label]), rel=0.03
        )
    assert sum(statistics_by_region["WT"].histogram_ml) == pytest.approx(
        np.count_nonzero(truth) / 1000, rel=0.001
    )


def test_lesion_ids_persist_through_merge_split_and_disappearance():
    x, y, z = build_world_coordinates((121, 41, 21), (1, 1, 1))

    def build_visit(*spheres):
        et_mask = np.logical_or.reduce(
            [np.sqrt((x - centre_x) ** 2 + y**2 + z**2) <= radius for centre_x, radius in spheres]
        )
        return build_result(et_mask * Label.ET)

    visits = [
        build_visit((-30, 9), (-5, 7)),
        build_visit((-28, 14), (-7, 12), (40, 6)),
        build_visit((-30, 6), (-5, 5)),
        build_visit((-37, 4), (-24, 3), (40, 7)),
    ]
    tracked_lesions = [
        [lesion.record for lesion in visit.lesions] for visit in track_lesions(visits, [np.eye(4)] * 4)
    ]
    assert [[(lesion.name, lesion.new) for lesion in visit_lesions] for visit_lesions in tracked_lesions] == [
        [("1", False), ("2", False)],
        [("1+2", False), ("3", True)],
        [("1", False), ("2", False)],
        [("1a", False), ("1b", False), ("3", False)],
    ]
    time_points = compute_follow_up(
        "s", [Visit(str(index), result, np.eye(4)) for index, result in enumerate(visits)]
    ).time_points
    voxel_counts = [np.count_nonzero(result.labels) for result in visits]
    assert time_points[3].change_percent["ET"] == pytest.approx(
        100 * (voxel_counts[3] / voxel_counts[0] - 1), abs=0.1
    )
    assert time_points[3].nadir_change_percent["ET"] == pytest.approx(
        100 * (voxel_counts[3] / voxel_counts[2] - 1), abs=0.1
    )
    assert "Lesion 3 is new and measurable" in time_points[1].thresholds_reached


@pytest.mark.parametrize(
    ("follow_up_half_height", "expected_suffix"),
    [(3, "volume fell"), (8, "within rescan noise"), (16, "+25%)")],
)
def test_diameter_product_increase_has_caveat_unless_volume_confirms_it(
    follow_up_half_height, expected_suffix
):
    x, y, z = build_world_coordinates((41, 41, 41), (1, 1, 1))
    cylinder_results = (
        build_result(((np.hypot(x, y) <= radius) & (abs(z) <= half_height)) * Label.ET)
        for radius, half_height in ((10, 12), (12, follow_up_half_height))
    )
    time_point = compute_follow_up(
        "s", [Visit(name, result, np.eye(4)) for name, result in zip("ab", cylinder_results, strict=True)]
    ).time_points[1]
    [message] = [text for text in time_point.thresholds_reached if text.startswith("Sum of products +")]
    assert message.endswith(expected_suffix)


def test_rescan_is_registered_within_one_millimetre_and_shows_no_change(
    real_case, real_result, segmenter, demo_case, tmp_path
):
    volumes, applied_transform = simulate_rescan(real_case, 3)
    rescan_case = open_case(save_case(tmp_path / "again", volumes))
    time_point = follow_up([real_case, rescan_case], [real_result, None], segmenter=segmenter).time_points[1]
    assert (
        compute_max_displacement_mm(
            time_point.to_baseline @ applied_transform,
            np.eye(4),
            real_case.anchor.cropped_volume.grid.compute_corners().mean(0),
        )
        < 1
    )
    assert (time_point.new_lesions, any(time_point.beyond_noise.values())) == (0, False)
    with pytest.raises(CfciError, match="different heads"):
        follow_up([real_case, demo_case], segmenter=segmenter)


def test_follow_up_detects_real_recurrence_and_uses_corrected_labels(cfci, tmp_path):
    subject_directory = find_shared_case("BraTSReg_002_00_0000").parent
    cfci("segment", max(subject_directory.iterdir()), "-o", tmp_path, "--untreated")
    cfci("follow-up", subject_directory, "-o", tmp_path)
    baseline, recurrence = json.loads((tmp_path / "BraTSReg_002_follow-up.json").read_bytes())["time_points"]
    posterior_lesions = [
        lesion
        for lesion in recurrence["lesions"]
        if lesion["centre"][1] < baseline["lesions"][0]["centre"][1] - 15
    ]
    assert (
        recurrence["new_lesions"] > 0,
        posterior_lesions[0]["new"],
        recurrence["change_percent"]["TC"] < -65,
    ) == (True, True, True)
    records = [
        json.loads((tmp_path / f"{time_point['case']}.json").read_bytes())
        for time_point in (baseline, recurrence)
    ]
    assert [record["regions"]["WT"]["expected_dice"] is None for record in records] == [False, True]
    report_text = subprocess.run(
        ["pdftotext", tmp_path / "BraTSReg_002_follow-up.pdf", "-"], capture_output=True, text=True
    ).stdout
    assert "not a response assessment" in report_text

    image = nib.load(path := tmp_path / f"{recurrence['case']}.nii.gz")
    nib.Nifti1Image(np.zeros(image.shape, np.uint8), image.affine, image.header).to_filename(path)
    cfci("follow-up", *sorted(subject_directory.iterdir()), "-o", tmp_path)
    row = read_csv_rows(tmp_path / "BraTSReg_002_follow-up.csv")[1]
    assert (row["WT_change_percent"], row["new_lesions"], row["edited"]) == ("-100", "0", "True")
