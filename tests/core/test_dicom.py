import itertools
import json
import re
import shutil
import subprocess

import numpy as np
import pydicom
import pytest

from cfci_core.cases.case import read_case
from cfci_core.cases.result import Result
from cfci_core.discovery.layout import find_case
from cfci_core.errors import CfciError
from cfci_core.export.dicom_seg import write_dicom_seg
from cfci_core.geometry import Grid, Volume
from cfci_core.labels import Label, contains_subregions, list_regions
from cfci_core.modality import Modality
from cfci_core.workflows.label_import import import_labels
from cfci_core.workflows.loading import find_cases, open_case
from tests.builders import SERIES_DESCRIPTIONS, SMALL_VOLUMES, get_scan_volumes, save_series, save_study

pytestmark = pytest.mark.usefixtures("cached_forward_passes")
GRID = SMALL_VOLUMES["t1"].grid


def test_four_scans_are_selected_among_unrelated_series(tmp_path):
    study_uid = save_study(tmp_path, SMALL_VOLUMES)
    extra_series = {
        "localizer": {},
        "ep2d_diff_ADC": {},
        "T2* GRE": {},
        "AX T2 MPR": {"ImageType": ["DERIVED", "PRIMARY"]},
    }
    for series_number, (description, tags) in enumerate(extra_series.items(), 10):
        save_series(tmp_path, SMALL_VOLUMES["t1"], series_number, description, study_uid, **tags)
    case = open_case(tmp_path)
    for modality, scan in case.scans.items():
        assert scan.name.endswith(SERIES_DESCRIPTIONS[modality])
        assert np.array_equal(scan.volume.data, SMALL_VOLUMES[modality.lower()].data)
        assert scan.volume.grid.matches(GRID)
    assert not case.missing_modalities


def test_series_without_description_are_classified_by_tags(tmp_path):
    timings = [(10, 500, 0, ""), (10, 500, 0, "Gadovist"), (100, 4000, 0, ""), (120, 9000, 2500, "")]
    for series_number, (echo_time, repetition_time, inversion_time, contrast_agent) in enumerate(timings, 1):
        tags = {
            "EchoTime": echo_time,
            "RepetitionTime": repetition_time,
            "InversionTime": inversion_time,
            "ContrastBolusAgent": contrast_agent,
        }
        save_series(tmp_path, SMALL_VOLUMES["t1"], series_number, "", "1.2.3", **tags)
    assert [source.name for source in find_case(tmp_path).selected_sources.values()] == [
        "1:",
        "2:",
        "3:",
        "4:",
    ]


def list_series_names(case):
    return [case.selected_sources[modality].name for modality in Modality]


def test_best_series_per_modality_is_selected_in_routine_study(tmp_path):
    study_uid = save_study(tmp_path, SMALL_VOLUMES, SeriesTime="100000", BodyPartExamined="ORBIT")
    thin_slice_volume = Volume(
        SMALL_VOLUMES["t1"].data, Grid(GRID.shape, GRID.affine @ np.diag([1, 1, 0.5, 1]))
    )
    save_series(tmp_path, thin_slice_volume, 6, "AX T1 POST thin", study_uid, SeriesTime="101000")
    save_series(tmp_path, thin_slice_volume, 7, "AX T2 MPR", study_uid, ImageType=["DERIVED", "PRIMARY"])
    save_series(tmp_path, thin_slice_volume, 8, "AX T2", study_uid, ScanningSequence="GR", EchoTime=20)
    # Series 9 is acquired after contrast injection.
    save_series(tmp_path, thin_slice_volume, 9, "COR T1", study_uid, SeriesTime="102000")
    save_series(tmp_path, thin_slice_volume, 10, "SAG T2", study_uid, BodyPartExamined="CSPINE")
    case = find_case(tmp_path)
    assert list_series_names(case) == [
        "2: t1_mprage_tra",
        "6: AX T1 POST thin",
        "4: AX T2 FSE",
        f"5: {SERIES_DESCRIPTIONS['FLAIR']}",
    ]
    assert (
        case.selection_reasons["T1ce"].startswith("T1ce is 6"),
        case.selection_reasons["T2"].endswith("it is original."),
    ) == (True, True)


@pytest.mark.parametrize("tags", [{}, {"ContrastBolusAgent": "Gd", "EchoTime": 9, "RepetitionTime": 500}])
def test_series_without_description_are_classified_by_image_content(tmp_path, patient, cfci, tags):
    for series_number, name in enumerate(("flair", "t1", "t2", "t1ce"), 1):
        volume = get_scan_volumes(patient)[name]
        thick_slice_volume = Volume(volume.data[:, :, 1::3], volume.grid.downsample((1, 1, 3)))
        save_series(
            tmp_path,
            thick_slice_volume,
            series_number,
            "",
            "1.2.3",
            SeriesTime=f"10{series_number}000",
            **(tags if "t1" in name else {}),
        )
    case = open_case(tmp_path)
    assert list_series_names(case.files) == ["2:", "4:", "3:", "1:"]
    assert "T1ce is 4:. Its images show" in cfci("cases", tmp_path)


def _add_duplicate_slice(series_directory):
    duplicate = pydicom.dcmread(series_directory / "IM3_0004")
    duplicate.SOPInstanceUID = "1.9.9"
    duplicate.save_as(series_directory / "again")


def _add_localiser_image(series_directory):
    localiser = pydicom.dcmread(series_directory / "IM3_0004")
    localiser.update({"SOPInstanceUID": "1.9.9", "ImageOrientationPatient": [0, 1, 0, 0, 0, -1]})
    localiser.save_as(series_directory / "A0")


def _add_philips_raw_data(series_directory):
    raw_dataset = pydicom.dcmread(series_directory / "IM3_0004")
    del raw_dataset.PixelData, raw_dataset.Rows, raw_dataset.Columns, raw_dataset.ImagePositionPatient
    raw_dataset.SOPInstanceUID = "1.9.9"
    raw_dataset.save_as(series_directory / "XX_0001")


def _add_second_echo(series_directory):
    for index, path in enumerate(list(series_directory.iterdir())):
        image = pydicom.dcmread(path)
        image.update({"SOPInstanceUID": f"1.9.{index}", "EchoTime": 15, "SeriesDescription": "PD"})
        image.save_as(series_directory / f"PD{index}")


def _remove_preamble(series_directory):
    for path in series_directory.iterdir():
        image = pydicom.dcmread(path)
        image.preamble = None
        del image.file_meta
        image.save_as(path, implicit_vr=True, little_endian=True, force_encoding=True)


def _convert_to_deflated(series_directory):
    for path in series_directory.iterdir():
        image = pydicom.dcmread(path)
        image.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
        image.save_as(path)


def _build_sequence(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


def _convert_to_enhanced(series_directory, skip_index=None):
    """Replace the series with one enhanced multi-frame file that stores its geometry per frame."""
    paths = sorted(series_directory.iterdir())
    slices = [pydicom.dcmread(path) for index, path in enumerate(paths) if index != skip_index]
    functional_groups = {
        "PixelMeasuresSequence": ("PixelSpacing", "SliceThickness"),
        "PlaneOrientationSequence": ("ImageOrientationPatient",),
        "PlanePositionSequence": ("ImagePositionPatient",),
    }
    frames = []
    for frame_number, slice_dataset in enumerate(slices, 1):
        frame_content = _build_sequence(
            StackID="1", InStackPositionNumber=frame_number, DimensionIndexValues=[1, frame_number]
        )
        frame_groups = {
            group: _build_sequence(**{key: slice_dataset.get(key) for key in keys})
            for group, keys in functional_groups.items()
        }
        frames += _build_sequence(FrameContentSequence=frame_content, **frame_groups)
    multiframe = slices[0]
    multiframe.PixelData, multiframe.NumberOfFrames = (
        b"".join(slice_dataset.PixelData for slice_dataset in slices),
        len(slices),
    )
    multiframe.PerFrameFunctionalGroupsSequence, multiframe.SharedFunctionalGroupsSequence = (
        frames,
        _build_sequence(),
    )
    multiframe.SOPClassUID = multiframe.file_meta.MediaStorageSOPClassUID = pydicom.uid.EnhancedMRImageStorage
    for key in itertools.chain(*functional_groups.values()):
        delattr(multiframe, key)
    for path in paths:
        path.unlink()
    multiframe.save_as(paths[0])


@pytest.mark.parametrize(
    "modify_series",
    [
        _add_duplicate_slice,
        _add_localiser_image,
        _add_philips_raw_data,
        _add_second_echo,
        _remove_preamble,
        _convert_to_deflated,
        _convert_to_enhanced,
    ],
)
def test_series_with_archive_variations_matches_original_volume(tmp_path, modify_series):
    save_study(tmp_path, SMALL_VOLUMES)
    modify_series(tmp_path / "SE3")
    (tmp_path / "DICOMDIR").touch()
    volume = open_case(tmp_path / "DICOMDIR").anchor.volume
    assert (np.array_equal(volume.data, SMALL_VOLUMES["t1ce"].data), volume.grid.matches(GRID)) == (
        True,
        True,
    )


@pytest.mark.skipif(not shutil.which("dcmcjpeg"), reason="needs dcmtk")
def test_12_bit_jpeg_series_is_decoded(tmp_path):
    save_study(tmp_path, SMALL_VOLUMES)
    for path in (tmp_path / "SE3").iterdir():
        image = pydicom.dcmread(path)
        image.BitsStored, image.HighBit, image.PixelRepresentation = 12, 11, 0
        image.save_as(path)
        subprocess.run(["dcmcjpeg", "+ee", "+un", "+q", "100", path, path], check=True)
    assert (
        np.corrcoef(open_case(tmp_path).anchor.volume.data.ravel(), SMALL_VOLUMES["t1ce"].data.ravel())[0, 1]
        > 0.999
    )


def test_missing_frame_in_enhanced_series_raises_error(tmp_path):
    save_study(tmp_path, SMALL_VOLUMES)
    _convert_to_enhanced(tmp_path / "SE3", skip_index=5)
    with pytest.raises(CfciError, match="a slice is missing"):
        open_case(tmp_path).require_scans()


def test_series_of_one_visit_with_distinct_study_uids_form_one_case(tmp_path):
    for series_number, (modality, description) in enumerate(SERIES_DESCRIPTIONS.items()):
        save_series(
            tmp_path, SMALL_VOLUMES[modality.lower()], series_number, description, f"1.2.{series_number}"
        )
    assert len(find_case(tmp_path).selected_sources) == 4


def test_same_patient_name_without_id_yields_separate_subjects(tmp_path):
    for directory_name in "ab":
        save_study(tmp_path / directory_name, SMALL_VOLUMES, PatientName="Anonymous", PatientID="")
    assert len({case.details["subject"] for case in find_cases(tmp_path)}) == 2


@pytest.mark.parametrize("directory_name", ["Li_Na", "王伟", "Mueller_Joerg", "19700101"])
def test_study_name_is_independent_of_directory_name_and_other_studies(tmp_path, directory_name):
    save_study(tmp_path / directory_name, SMALL_VOLUMES)
    name = find_case(tmp_path / directory_name).name
    save_study(tmp_path / "earlier", SMALL_VOLUMES, StudyDate="20100101")
    assert re.fullmatch(r"study-[0-9a-f]{8}", name)
    assert name == find_cases(tmp_path)[1].name


@pytest.mark.parametrize(("prefix", "encoding"), [("sep=;\r\n", "utf-8"), ("", "utf-16"), ("", "cp1252")])
def test_excel_cases_csv_is_parsed_or_rejected_by_encoding(tmp_path, cfci, prefix, encoding):
    save_study(tmp_path / "Li_Na", SMALL_VOLUMES)
    (tmp_path / "cases.csv").write_text("a stranger's, table")
    cfci("cases", tmp_path / "Li_Na", "--write")
    table_path = tmp_path / "Li_Na/cases.csv"
    table_path.write_text(
        prefix + table_path.read_text().replace(",,,,", ",Größe 1,,,").replace(",", ";"), encoding
    )
    if prefix:
        assert find_case(tmp_path / "Li_Na").name == "Größe-1"
    else:
        output = cfci("cases", tmp_path / "Li_Na", fails=True)
        assert ("Save it as CSV in UTF-8" in output, "Li_Na" in output) == (True, False)


NONCONFORMING_TAGS = {
    "PatientSex": "ANON",
    "PatientBirthDate": "00000000",
    "PatientAge": "NA",
    "SliceThickness": None,
}


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["plain", "anonymised", "enhanced", "whole tumour"])
def test_dicom_seg_passes_validation_and_round_trips_labels(tmp_path, kind):
    save_study(tmp_path / "in", SMALL_VOLUMES, **(NONCONFORMING_TAGS if kind == "anonymised" else {}))
    for index, path in enumerate((tmp_path / "in/SE3").iterdir() if kind == "anonymised" else ()):
        image = pydicom.dcmread(path)
        del image.FrameOfReferenceUID
        image.ImageOrientationPatient[0] = round(image.ImageOrientationPatient[0] + index % 2 * 1e-6, 7)
        image.save_as(path)
    if kind == "enhanced":
        _convert_to_enhanced(tmp_path / "in/SE3")
    case, regions = open_case(tmp_path / "in"), list_regions(with_subregions=kind != "whole tumour")
    labels = np.zeros(case.grid.shape, np.uint8)
    labels[3:9, 4:12, 3:8] = Label.ED
    if contains_subregions(regions):
        labels[4:6, 5:8, 4], labels[6, 6, 5:7] = Label.ET, Label.NCR
    write_dicom_seg(Result.from_labels(case, labels, "test", regions), case, tmp_path / "seg.dcm")
    validator_output = subprocess.run(
        ["dciodvfy", tmp_path / "seg.dcm"], capture_output=True, text=True
    ).stderr
    assert (
        "Segmentation" in validator_output,
        [line for line in validator_output.splitlines() if line.startswith("Error")],
    ) == (True, [])
    imported_result = import_labels(tmp_path / "seg.dcm", case)
    assert (np.array_equal(imported_result.labels, labels), imported_result.regions) == (True, regions)


def test_missing_slice_raises_error(tmp_path):
    save_study(tmp_path, SMALL_VOLUMES)
    (tmp_path / "SE4/IM4_0005").unlink()
    with pytest.raises(CfciError, match="AX T2 FSE: a slice is missing"):
        open_case(tmp_path).require_scans()


@pytest.mark.parametrize("delimiter", ",;")
def test_studies_are_split_by_patient_and_date_and_cases_csv_overrides(tmp_path, cfci, delimiter):
    for patient_id, date in (("A1", "20240601"), ("A1", "20230101"), ("B2", "20230101")):
        save_study(tmp_path / f"{patient_id}_{date}", SMALL_VOLUMES, PatientID=patient_id, StudyDate=date)
    cases = find_cases(tmp_path)
    later_case = next(case for case in cases if case.details["time_point"] == "tp2")
    assert len({case.details["subject"] for case in cases}) == 2
    assert {path.parents[1].name for path in later_case.paths} == {"A1_20240601"}

    cfci("cases", tmp_path, "--write")
    lines = (tmp_path / "cases.csv").read_text().splitlines()
    lines = [
        f"{later_case.study_code},,P 07,month 6,3,2,4,5" if later_case.study_code in line else line
        for line in lines
    ]
    (tmp_path / "cases.csv").write_text("\r\n".join(lines).replace(",", delimiter), "utf-8-sig")
    overridden_case = find_case(tmp_path / "A1_20240601")
    assert (overridden_case.name, overridden_case.details) == (
        "P-07_month-6",
        {"subject": "P 07", "time_point": "month 6"},
    )
    assert overridden_case.selected_sources[Modality.T1].name == "3: T1 AX POST GAD"


@pytest.mark.parametrize("sagittal", [False, True])
def test_dicom_seg_frames_align_with_source_pixels(tmp_path, sagittal):
    intensities = SMALL_VOLUMES["t1ce"].data.copy()
    intensities[3:5, 12:17, 4:6] = 5000
    save_series(tmp_path / "in", Volume(intensities, GRID), 1, "T1 post", "1.2.3", sagittal=sagittal)
    case = read_case(find_case(tmp_path / "in"))
    labels = (case.anchor.volume.data == 5000).astype("u1") * np.uint8(Label.ET)
    write_dicom_seg(Result.from_labels(case, labels, "test"), case, tmp_path / "seg.dcm")

    seg = pydicom.dcmread(tmp_path / "seg.dcm")
    sources = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, (tmp_path / "in").iterdir())}
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == next(iter(sources.values())).SeriesInstanceUID
    assert seg.pixel_array.sum() == 20
    for frame, frame_groups in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        source = sources[
            frame_groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        ]
        assert np.array_equal(frame > 0, source.pixel_array == 5000)
        assert frame_groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber == Label.ET


def test_dicom_segmentation_matches_nifti_and_omits_patient_identifiers(tmp_path, demo_case, result, cfci):
    save_study(tmp_path / "Testname_ID778899", get_scan_volumes(demo_case))
    output = cfci("segment", tmp_path / "Testname_ID778899", "-o", tmp_path / "out", "--dicom-seg")
    [record_path] = (tmp_path / "out").glob("*.json")
    table_text = (tmp_path / "out/volumes.csv").read_text()
    assert (
        json.loads(record_path.read_text())["regions"]["WT"]["volume_ml"]
        == np.count_nonzero(result.labels) / 1000
    )
    assert ",tp1,automatic" in table_text
    assert record_path.with_suffix(".dcm").exists()
    for text in (output, record_path.name, record_path.read_text(), table_text):
        assert "Testname" not in text
        assert "778899" not in text
