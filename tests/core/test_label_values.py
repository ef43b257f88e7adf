"""Label conventions are validated against the scans."""

from functools import cache, partial

import numpy as np
import pytest
import SimpleITK as sitk

from cfci_core.api import write_labels
from cfci_core.cases.label_maps import read_labels, read_reference
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError, Remedy
from cfci_core.labels import (
    CONVENTION_MAPPINGS,
    Convention,
    Label,
    Region,
    compute_region_mask,
    encode_labels,
)
from tests.builders import read_csv_rows, save_nifti

SUBREGION_CONVENTIONS = [convention for convention in Convention if convention is not Convention.WHOLE_TUMOUR]


@cache
def _read_reference_labels(case):
    return read_reference(case.files, case).labels


@pytest.mark.parametrize("proposed_convention", SUBREGION_CONVENTIONS)
@pytest.mark.parametrize("file_convention", SUBREGION_CONVENTIONS)
def test_convention_mismatch_is_rejected_for_reference_and_resolved_for_prediction(
    tmp_path, patient, file_convention, proposed_convention
):
    truth = _read_reference_labels(patient)
    path = save_nifti(tmp_path / "a.nii", encode_labels(truth, file_convention), patient.grid.affine)
    read_file = partial(
        read_labels, path, proposed_mapping=CONVENTION_MAPPINGS[proposed_convention], case=patient
    )
    assert np.array_equal(read_file(is_prediction=True).labels, truth)
    if file_convention is proposed_convention:
        assert np.array_equal(read_file().labels, truth)
    else:
        with pytest.raises(CfciError) as exc_info:
            read_file()
        assert exc_info.value.remedies == (Remedy.SPECIFY_CONVENTION,)


def test_cavity_without_et_is_ambiguous_without_scans(tmp_path, demo_case, truth):
    path = save_nifti(tmp_path / "a.nii", encode_labels(truth, Convention.BRATS2020), demo_case.grid.affine)
    with pytest.raises(CfciError, match="more than one convention"):
        read_labels(path, proposed_mapping=CONVENTION_MAPPINGS[Convention.BRATS2023], is_prediction=True)


def test_stated_convention_overrides_header_tag(tmp_path, result):
    write_labels(result, tmp_path / "a.nii", Convention.BRATS2023)
    decoded_labels = read_labels(tmp_path / "a.nii", convention=Convention.DECATHLON).labels
    assert np.array_equal(decoded_labels == Label.ED, result.labels == Label.NCR)


def test_exported_wt_only_mask_is_recognised_without_record(tmp_path, demo_case, demo_directory, truth, cfci):
    write_labels(
        Result.from_labels(demo_case, (truth > 0) * np.uint8(Label.ED), "x", [Region.WT]),
        tmp_path / "demo.nii.gz",
    )
    cfci("evaluate", demo_directory, "--predictions", tmp_path, "-o", tmp_path / "scores")
    assert [(row["region"], row["dice"]) for row in read_csv_rows(tmp_path / "scores/scores.csv")] == [
        ("WT", "1")
    ]


@pytest.mark.parametrize("has_names", [True, False])
def test_slicer_layered_segmentation_is_decoded_by_segment_names(tmp_path, truth, has_names):
    regions = {"Whole tumor": Region.WT, "Enhancing": Region.ET, "Tumor core": Region.TC}
    image = sitk.Compose(
        [
            sitk.GetImageFromArray(compute_region_mask(truth, region).view("u1").T)
            for region in regions.values()
        ]
    )
    image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
    for index, name in enumerate(regions if has_names else ()):
        for key, value in (("Name", name), ("Layer", str(index)), ("LabelValue", "1")):
            image.SetMetaData(f"Segment{index}_{key}", value)
    sitk.WriteImage(image, tmp_path / "a.seg.nrrd", True)
    label_map = read_labels(tmp_path / "a.seg.nrrd", convention=Convention.BRATS2020)
    assert np.array_equal(label_map.labels, truth if has_names else (truth > 0) * Label.ED)
    assert len(label_map.regions) == (5 if has_names else 1)
