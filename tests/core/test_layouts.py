import json
import os
import re
import shutil
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfci_core.cases.case import read_case
from cfci_core.cases.label_maps import read_reference
from cfci_core.discovery import names
from cfci_core.discovery.layout import find_case, search_cases
from cfci_core.errors import CfciError, Remedy
from cfci_core.io import nifti
from cfci_core.labels import CONVENTION_MAPPINGS, Convention, Label
from cfci_core.modality import Modality
from cfci_core.workflows.loading import find_cases, open_case
from cfci_core.workflows.series_selection import resolve_series
from tests.builders import SMALL_CASE, make_random_block, read_csv_rows, save_dummy_scans, save_nifti

pytestmark = pytest.mark.usefixtures("cached_forward_passes")
BRATS2020_VALUES, BRATS2023_VALUES = (
    CONVENTION_MAPPINGS[Convention.BRATS2020],
    CONVENTION_MAPPINGS[Convention.BRATS2023],
)


def list_selected_paths(case):
    return [
        case.selected_sources[modality].path.relative_to(case.directory).as_posix() for modality in Modality
    ]


# Layout name -> (T1, T1ce, T2 and FLAIR files; label file; its label values; files that must be ignored).
# Names are separated by spaces, and "~" encodes a space within a name.
LAYOUTS = {
    "brats20": ("c_t1 c_t1ce c_t2 c_flair", "c_seg", BRATS2020_VALUES, ""),
    "kaggle": ("c_t1 c_t1ce c_t2 c_flair", "W39_1998.09.19_Segm", BRATS2020_VALUES, ""),
    "brats23": ("c-t1n c-t1c c-t2w c-t2f", "c-seg", BRATS2023_VALUES, ""),
    "upenn": ("u_11_T1 u_11_T1GD u_11_T2 u_11_FLAIR", None, None, "u_11_T1_unstripped u_11_T2_unstripped"),
    "ucsf": (
        "p_T1 p_T1c p_T2 p_FLAIR",
        "p_tumor_segmentation",
        BRATS2020_VALUES,
        "p_T1_bias p_T1c_bias p_FLAIR_bias p_brain_segmentation p_brain_parenchyma_segmentation "
        "p_DWI p_ADC p_SWI",
    ),
    "tcga": (
        "T_1996.06.08_t1 T_1996.06.08_t1Gd T_1996.06.08_t2 T_1996.06.08_flair",
        "T_1996.06.08_GlistrBoost_ManuallyCorrected",
        BRATS2020_VALUES,
        "T_1996.06.08_GlistrBoost",
    ),
    "whole tumour": (
        "c_t1 c_t1ce c_t2 c_flair",
        "c_wt_mask",
        CONVENTION_MAPPINGS[Convention.WHOLE_TUMOUR],
        "c_brain_mask",
    ),
    "captk": (
        "T1_to_SRI_brain T1CE_to_SRI_brain T2_to_SRI_brain FL_to_SRI_brain",
        None,
        None,
        "T1_to_SRI T1CE_to_SRI T2_to_SRI FL_to_SRI",
    ),
    "xnat": ("1_T1/NIFTI/a 2_T1GD/NIFTI/a 3_T2/NIFTI/a 4_FLAIR/NIFTI/a", "5_MASK/NIFTI/a", None, ""),
    "philips, numbered": (
        "301_t1w_tfe 701_t1w_tfe_c 401_st2w_tse 501_sflair",
        None,
        None,
        "401_st2w_tse_ph 601_T2W_FFE",
    ),
    "children": (
        "BraTS-PED-1-t1n BraTS-PED-1-t1c BraTS-PED-1-t2w BraTS-PED-1-t2f",
        "BraTS-PED-1-seg",
        CONVENTION_MAPPINGS[Convention.BRATS_PED],
        "",
    ),
    "by hand": ("T1 CT1 T2 fla", "seg", None, ""),
    "post": ("T1_pre T1_post T2 t2_flair", None, None, "T2star"),
    "plus": ("Ax~T1 Ax~T1+C Ax~T2 Ax~T2~FLAIR", None, None, "Ax~T2*~GRE"),
    "scanner": ("3_t1_mprage 9_T1~AX~POST~GAD 5_t2_tse 6_t2_space_dark-fluid", None, None, "1_localizer"),
    "t1 flair": ("AX~T1~FLAIR AX~T1~FLAIR~POST AX~T2 AX~T2~FLAIR", None, None, ""),
    "3d and ax": ("3D~T1 3D~T1~GD AX~T2 AX~FLAIR", None, None, ""),
    "name holds t2": ("t2_study_t1 t2_study_t1ce t2_study_t2 t2_study_flair", None, None, ""),
    "time point t1": ("p_t1_T1 p_t1_T1c p_t1_T2 p_t1_FLAIR", None, None, ""),
    "name holds post": ("post_op_t1 post_op_t1ce post_op_t2 post_op_flair", None, None, ""),
    "name holds seg": ("seg_07_t1 seg_07_t1ce seg_07_t2 seg_07_flair", "seg_07_seg", BRATS2020_VALUES, ""),
    "no gaps": ("patient07T1 patient07T1Post patient07T2 patient07Flair", None, None, ""),
    "glued": ("case1t1 case1t1ce case1t2 case1flair", None, None, ""),
    "modality first": ("t1_müller t1ce_müller t2_müller flair_müller", None, None, ""),
    "registered": ("t1_to_t1ce t1ce t2_reg_t1ce flair_in_t1_space", None, None, ""),
    "registered to flair": (
        "T1_N4_regtoFLAIR_brain T1POST_N4_regtoFLAIR_brain T2_N4_regtoFLAIR_brain FLAIR_N4_brain",
        None,
        None,
        "EXPERT_N4_regtoFLAIR",
    ),
    "all registered to flair": (
        "T1_regtoFLAIR_regtoMNI T1POST_regtoFLAIR_regtoMNI T2_regtoFLAIR_regtoMNI FLAIR_regtoFLAIR_regtoMNI",
        None,
        None,
        "EXPERT_regtoFLAIR_regtoMNI",
    ),
    "sizes": ("T11mm T1post1mm T2TSE512 T2~FLAIR2MM", None, None, ""),
    "plus and minus": ("T1_C- T1_C+ T2 FL", None, None, ""),
    "before and after": ("t1_before_contrast t1_after_contrast t2 flr", None, None, ""),
    "an agent": ("t1_fl2d_tra t1_fl2d_multihance t2_tse flair", None, None, ""),
    "chinese": ("患者_T1 患者_T1增强 患者_T2 患者_FLAIR", None, None, ""),
    "all end in pre": ("t1_pre_op t1ce_pre_op t2_pre_op flair_pre_op", "seg_pre_op", None, ""),
    "all end in post": ("t1_post t1ce_post t2_post flair_post", None, None, ""),
    "all but one end in post": ("t1 t1_post t2_post flair_post", None, None, ""),
    "philips": ("sT1W_3D_TFE sT1W_3D_TFE_Gd T2W_TSE 3D_Brain_VIEW_FLAIR", None, None, ""),
    "one odd name": ("p1_t1 p1_t1ce p1_t2 flair", None, None, ""),
    "folders": ("T1/image T1CE/image T2/image FLAIR/image", "seg/image", None, ""),
    "series folders": ("3-T1/s3 7-T1~post/s7 4-T2/s4 5-FLAIR/s5", None, None, "9-DWI/s9"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_assigns_each_file_to_expected_modality(tmp_path, layout):
    scan_names, label_name, expected_label_values, ignored_names = LAYOUTS[layout]
    file_names = [
        f"{name.replace('~', ' ')}.nii.gz"
        for name in f"{scan_names} {label_name or ''} {ignored_names}".split()
    ]
    directory = save_dummy_scans(tmp_path / "Fall 7.b ü", file_names)
    save_dummy_scans(directory, [f"__MACOSX/{file_names[0]}", "._" + file_names[0].replace("/", "")])
    (directory / "survival.csv").write_text("a,b")
    case = find_case(directory)
    assert (case.name, list_selected_paths(case)) == ("Fall 7.b ü", file_names[:4])
    assert not case.needs_classification
    assert (case.label_path, case.label_mapping) == (
        label_name and directory / file_names[4],
        expected_label_values,
    )


def test_file_extensions_are_case_insensitive(tmp_path):
    for name in ("T1.NII", "t1CE.Nii.Gz", "T2.nii", "FLAIR.NII.GZ"):
        save_nifti(tmp_path / ("x.nii.gz" if "z" in name.lower() else "x.nii"), make_random_block()).rename(
            tmp_path / name
        )
    assert set(open_case(tmp_path).scans) == set(Modality)


def test_bids_cases_are_named_by_subject_and_session(tmp_path):
    suffixes = (
        "T1w",
        "ce-gad_T1w",
        "acq-t1_T2w",
        "FLAIR",
        "T2starw",
        "mod-T1w_defacemask",
        "inplaneT2",
        "part-phase_T1w",
    )
    save_dummy_scans(
        tmp_path,
        [
            f"sub-1/ses-{session}/anat/sub-1_ses-{session}_{suffix}.nii.gz"
            for session in ("t1", "t2")
            for suffix in suffixes
        ],
    )
    first_case, second_case = find_cases(tmp_path)
    assert (first_case.name, second_case.name) == ("sub-1_ses-t1", "sub-1_ses-t2")
    assert list_selected_paths(second_case) == [f"sub-1_ses-t2_{suffix}.nii.gz" for suffix in suffixes[:4]]
    assert (second_case.label_path, second_case.selection_reasons) == (None, {})
    assert second_case.details == {"subject": "sub-1", "time_point": "ses-t2"}


@pytest.mark.parametrize(
    "t1_suffixes",
    ["acq-pre_T1w acq-post_T1w", "ce-none_T1w ce-gad_T1w", "T1w T1ce", "T1w ce-gad_rec-NoNorm_T1w"],
)
def test_nonstandard_bids_contrast_names_are_recognised(tmp_path, t1_suffixes):
    file_names = [f"sub-1_ses-post_{suffix}.nii" for suffix in (*t1_suffixes.split(), "T2w", "FLAIR")]
    assert list_selected_paths(find_case(save_dummy_scans(tmp_path, file_names))) == file_names


def save_bids_dataset(directory, derivative_paths):
    suffixes = ("T1w", "ce-gad_T1w", "T2w", "FLAIR")
    scan_paths = [
        f"sub-1/ses-{session}/anat/sub-1_ses-{session}_{suffix}.nii"
        for session in "12"
        for suffix in suffixes
    ]
    copy_paths = [
        "derivatives/prep/sub-1/ses-1/anat/sub-1_ses-1_desc-preproc_T1w.nii",
        "derivatives/prep/sub-2/anat/sub-2_desc-preproc_T1w.nii",
        "sourcedata/p1/t1.nii",
    ]
    return save_dummy_scans(directory, [*scan_paths, *copy_paths, *derivative_paths])


@pytest.mark.parametrize(
    ("pipeline", "ending", "label_names", "is_tumour_mask"),
    [
        ("nnunet", "desc-tumor_dseg", "", True),
        ("tumor-segmentation", "space-T1w_dseg", "", True),
        ("manual", "dseg", "", True),
        ("masks", "label-lesion_mask", "", True),
        ("network", "dseg", "necrosis,edema,enhancing tumour", True),
        ("fmriprep", "dseg", "", False),
        ("manual", "dseg", "gray matter,white matter,lesion", False),
        ("brats", "desc-aseg_dseg", "", False),
        ("brats", "desc-brain_mask", "", False),
        ("masks", "label-tumorcore_mask", "", False),
        ("nnunet", "space-MNI152_desc-tumor_dseg", "", False),
    ],
)
def test_bids_derivatives_add_only_tumour_masks(tmp_path, pipeline, ending, label_names, is_tumour_mask):
    mask_path = f"derivatives/{pipeline}/sub-1/ses-2/anat/sub-1_ses-2_{ending}.nii"
    save_bids_dataset(tmp_path, [mask_path])
    if label_names:
        rows = "".join(
            f"{index}\t{name}\n" for index, name in enumerate(["background", *label_names.split(",")])
        )
        (tmp_path / "derivatives" / pipeline / "dseg.tsv").write_text(f"index\tname\n{rows}")
    for directory in (tmp_path, tmp_path / "sub-1"):
        cases = search_cases([directory]).cases
        assert [(case.name, case.label_path) for case in cases] == [
            ("sub-1_ses-1", None),
            ("sub-1_ses-2", tmp_path / mask_path if is_tumour_mask else None),
        ]
    expected_mapping = {1: Label.NCR, 2: Label.ED, 3: Label.ET} if is_tumour_mask and label_names else None
    assert cases[1].label_mapping == expected_mapping


def test_bids_derivatives_are_cases_without_raw_data_beside_them(tmp_path):
    save_bids_dataset(tmp_path, ["derivatives/manual/sub-2/anat/sub-2_dseg.nii"])
    assert "Passed over derivatives: " in search_cases([tmp_path]).skip_messages[0]
    for name in ("sub-1", "sourcedata"):
        shutil.rmtree(tmp_path / name)
    assert [(case.name, bool(case.label_path)) for case in search_cases([tmp_path]).cases] == [
        ("sub-1_ses-1", False),
        ("sub-2", True),
    ]


@pytest.mark.parametrize(
    ("names_by_modality", "expected_names"),
    [
        ("t1 t1ce t2_b t2_a", "t1 t1ce t2_b t2_a"),
        ("t1_b t1_a t2 flair", "t1_b t1_a t2 flair"),
        ("t1 t1ce t2_a,t2_b -", "t1 t1ce t2_a -"),
        ("t1_a,t1_b - t2 flair", "t1_a - t2 flair"),
    ],
)
def test_images_decide_between_files_of_one_name_if_a_scan_is_missing(
    tmp_path, demo_directory, names_by_modality, expected_names
):
    for modality, stems in zip(SCAN_NAMES, names_by_modality.split(), strict=True):
        for stem in re.findall(r"\w+", stems):
            shutil.copy(next(demo_directory.glob(f"*_{modality}.nii.gz")), tmp_path / f"{stem}.nii.gz")
    selected_sources = resolve_series(find_case(tmp_path)).selected_sources
    assert [
        selected_sources[modality].stem if modality in selected_sources else "-" for modality in Modality
    ] == expected_names.split()


def test_patient_id_as_file_name_suffix_is_recognised(tmp_path):
    prefixes = ("t1", "t1_post", "t2", "flair", "seg")
    save_dummy_scans(tmp_path, [f"{prefix}_{name}.nii" for name in ("P-01", "P-02") for prefix in prefixes])
    files_by_case = {
        case.name: [*list_selected_paths(case), case.label_path.name] for case in find_cases(tmp_path)
    }
    assert files_by_case == {
        name: [f"{prefix}_{name}.nii" for prefix in prefixes] for name in ("P-01", "P-02")
    }


def test_upenn_layout_selects_stripped_scans_and_labels_from_sibling_directories(tmp_path):
    for modality in ("T1", "T1GD", "T2", "FLAIR"):
        stem = f"U-1_11/U-1_11_{modality}"
        save_dummy_scans(
            tmp_path,
            [f"images_structural/{stem}.nii.gz", f"images_structural_unstripped/{stem}_unstripped.nii.gz"],
        )
    save_dummy_scans(tmp_path, ["images_segm/U-1_11_segm.nii.gz"])
    case = find_case(tmp_path)
    assert (case.directory.parent.name, case.label_path.parent.name, case.label_mapping) == (
        "images_structural",
        "images_segm",
        BRATS2020_VALUES,
    )


def test_patients_in_one_directory_form_separate_cases(tmp_path):
    save_dummy_scans(
        tmp_path,
        [
            f"P{patient_number}_{modality}.nii"
            for patient_number in (1, 10)
            for modality in ("t1", "t1ce", "t2", "flair")
        ],
    )
    (tmp_path / "P1_flair.nii").rename(tmp_path / "P2_flair.nii")
    scan_counts = {case.name: len(case.selected_sources) for case in find_cases(tmp_path)}
    assert scan_counts == {"P1": 3, "P10": 4, "P2": 1}


def test_directory_per_modality_layout_is_grouped_by_patient(tmp_path):
    save_dummy_scans(
        tmp_path,
        [
            f"{modality}/{patient_name}.nii"
            for patient_name in ("anna7", "ben8")
            for modality in ("T1", "T1c", "T2", "FLAIR")
        ],
    )
    assert [
        {source.path.stem for source in case.selected_sources.values()} for case in find_cases(tmp_path)
    ] == [{"anna7"}, {"ben8"}]


def test_time_point_directories_named_t1_and_t2_are_separate_cases(tmp_path):
    save_dummy_scans(
        tmp_path,
        [
            f"{patient_name}/{time_point}/{modality}.nii"
            for patient_name in "ab"
            for time_point in ("t1", "t2")
            for modality in ("t1", "t1c", "t2", "fla")
        ],
    )
    assert [case.name for case in search_cases([tmp_path, tmp_path / "a"]).cases] == [
        "a_t1",
        "a_t2",
        "b_t1",
        "b_t2",
    ]


DECATHLON_DESCRIPTION = {"modality": {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}}
DECATHLON_DESCRIPTION["labels"] = {
    "0": "background",
    "1": "edema",
    "2": "non-enhancing tumor",
    "3": "enhancing tumour",
}
REGION_BASED_DESCRIPTION = {"channel_names": DECATHLON_DESCRIPTION["modality"]}
REGION_BASED_DESCRIPTION["labels"] = {
    "background": 0,
    "whole tumor": [1, 2, 3],
    "tumor core": [2, 3],
    "enhancing tumor": [3],
}


@pytest.mark.parametrize("description", [DECATHLON_DESCRIPTION, REGION_BASED_DESCRIPTION])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_dataset_json_defines_channel_order_and_label_values(tmp_path, description, encoding):
    (tmp_path / "dataset.json").write_text(json.dumps(description), encoding)
    scans = [make_random_block(seed=index) for index in range(4)]
    if description is DECATHLON_DESCRIPTION:
        save_nifti(tmp_path / "imagesTr/BRATS_001.nii.gz", np.stack(scans, -1))
    for index, scan in enumerate(scans * (description is REGION_BASED_DESCRIPTION)):
        save_nifti(tmp_path / f"imagesTr/BRATS_001_000{index}.nii.gz", scan)
    save_nifti(tmp_path / "labelsTr/BRATS_001.nii.gz", np.full(scans[0].shape, 1, np.uint8))
    case = read_case(find_case(tmp_path))
    assert case.name == "BRATS_001"
    for modality, index in zip(Modality, (1, 2, 3, 0), strict=True):
        assert np.array_equal(case.scans[modality].volume.data, scans[index])
    assert (read_reference(case.files).labels == Label.ED).all()


def test_numbered_channel_files_are_unassigned_without_dataset_json(tmp_path):
    case = open_case(save_dummy_scans(tmp_path, [f"c_000{index}.nii" for index in range(4)]))
    with pytest.raises(CfciError, match=r"No T1 or T1ce.*c_0000"):
        case.require_scans()


def test_best_candidate_scan_is_selected_with_reason(tmp_path):
    save_nifti(tmp_path / "flair.nii", make_random_block(), np.diag([10, 10, 14, 1]))
    save_nifti(tmp_path / "flair_2.nii", make_random_block(), np.diag([10, 10, 11, 1]))
    save_nifti(tmp_path / "flair_slab.nii", make_random_block(), np.diag([10, 10, 2, 1]))
    case = find_case(save_dummy_scans(tmp_path, ["t1.nii", "t2.nii"]))
    assert case.selection_reasons == {
        "FLAIR": "FLAIR is flair_2.nii, and not flair.nii, flair_slab.nii: it has the thinnest slices."
    }


def test_case_with_ambiguous_and_missing_scans_opens_but_fails_require_scans(tmp_path):
    case = open_case(
        save_dummy_scans(tmp_path, ["t1.nii", "t2.nii", "flair_20190101.nii", "flair_20200101.nii"])
    )
    assert set(case.scans) == {Modality.T1, Modality.T2}
    with pytest.raises(CfciError, match=r"(?s)0101.nii and flair_20200101.nii .* different visits.*No T1ce"):
        case.require_scans()
    assert Modality.FLAIR in open_case(tmp_path, flair=tmp_path / "flair_20200101.nii").scans


SCAN_NAMES = ("t1", "t1ce", "t2", "flair")


def test_nested_cases_are_listed_and_skipped_paths_are_reported(tmp_path, cfci):
    for directory in ("", "a/", "a/b/", "a/HD-GLIO-segmentation/"):
        save_dummy_scans(tmp_path / "all", [f"{directory}{scan}.nii" for scan in SCAN_NAMES])
    (tmp_path / "all/old.zip").touch()
    (tmp_path / "all/loop").symlink_to("loop")
    (tmp_path / "all/a/up").symlink_to("..")
    with pytest.warns(UserWarning, match="Passed over"):
        assert [case.name for case in find_cases(tmp_path / "all")] == ["all", "a", "b"]
    output = cfci("cases", tmp_path / "all")
    assert ("old.zip: an archive" in output, "segmentation: it seems to be derived from a." in output) == (
        True,
        True,
    )
    assert find_case(tmp_path / "all/a").name == "a"


def test_unreadable_subdirectory_is_reported_and_siblings_are_listed(tmp_path, monkeypatch):
    def mock_scandir(directory):
        if directory.name == "locked":
            raise PermissionError(13, "Permission denied")
        return original_scandir(directory)

    save_dummy_scans(
        tmp_path, [f"{directory}/{scan}.nii" for directory in ("locked", "open") for scan in SCAN_NAMES]
    )
    original_scandir = os.scandir
    monkeypatch.setattr(os, "scandir", mock_scandir)
    search_result = search_cases([tmp_path])
    assert ([case.name for case in search_result.cases], search_result.skip_messages) == (
        ["open"],
        ["Passed over locked: Permission denied."],
    )


def test_zip_archive_opens_like_directory_without_path_traversal(tmp_path):
    with zipfile.ZipFile(tmp_path / "Fall 7.zip", "w") as archive:
        for path in SMALL_CASE.iterdir():
            archive.write(path, path.name)
        archive.writestr("../../outside.txt", "x")
    case = open_case(tmp_path / "Fall 7.zip")
    assert (case.name, case.digests) == ("Fall 7", open_case(SMALL_CASE).digests)
    assert [path.parent for path in tmp_path.rglob("outside.txt")] == [case.files.directory]
    (tmp_path / "cut.zip").write_bytes((tmp_path / "Fall 7.zip").read_bytes()[:5000])
    with pytest.raises(CfciError, match=r"Cannot open .*cut\.zip"):
        open_case(tmp_path / "cut.zip")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize(
    "name", [os.fsdecode(b"M\xfcller"), "n" * 250, "王" * 83], ids=["latin-1", "long", "long in bytes"]
)
def test_non_utf8_or_long_directory_name_yields_valid_output_name(tmp_path, cfci, name):
    shutil.copytree(SMALL_CASE, tmp_path / name)
    cfci(
        "segment",
        tmp_path / name,
        "-o",
        tmp_path / "out",
        "--model",
        "ablation-baseline",
        "--insist",
        "--prepared",
    )
    assert (tmp_path / "out" / f"{read_csv_rows(tmp_path / 'out/volumes.csv')[0]['case']}.nii.gz").exists()


def test_deeply_nested_dataset_json_raises_error(tmp_path):
    (tmp_path / "dataset.json").write_text("[" * 100_000)
    with pytest.raises(CfciError, match=r"dataset\.json"):
        find_case(save_dummy_scans(tmp_path, ["c_0000.nii"]))


SERIES_NAMES = {
    Modality.T1: (
        "BRAIN W/WO SAG T1",
        "t1fl2d cor",
        "T1 AX PRE GD",
        "T1prereg",
        "T1_regtoT1POST",
        "mprage0p8mm",
    ),
    Modality.T1CE: ("HEAD WWO T1 AX POST", "navigationT1W3DGAD", "T1 FFE CONT", "t1_mprage_POS", "T1_POST2"),
    Modality.T2: (
        "COR PDT2",
        "sT2W_TSE",
        "T2 GRASE",
        "t2tsetra512",
        "T2toFLAIR",
        "t22flair",
        "reg_to_T1ce_T2",
    ),
    Modality.FLAIR: (
        "eFLAIR long",
        "t2_spc_da-fl",
        "FLAIR POST GAD",
        "T2 xFLAIRhr",
        "t2_3dflair256",
        "flair2t1ce",
        "reg_flair",
    ),
    None: (
        "AX T2 GRE",
        "t2_fl2d_cor",
        "T1 MAPPING",
        "dT1",
        "mp2rage_INV2",
        "SAG T2 LUMBAR",
        "AX PD",
        "T1 ORBITS",
        "T2045",
        "FL07",
        "sub-01_space-T1w_dseg",
    ),
}


@pytest.mark.parametrize(
    ("modality", "name"),
    [
        (series_modality, name)
        for series_modality, series_names in SERIES_NAMES.items()
        for name in series_names
    ],
)
def test_series_name_maps_to_expected_modality(modality, name):
    assert names.infer_modality(names.tokenize_name(name)) is modality


def test_exported_label_files_are_ignored_as_scans_and_reference(tmp_path):
    directory = save_dummy_scans(
        tmp_path / "x_t1", [f"x_t1_{modality}.nii" for modality in ("t1", "t1ce", "t2", "flair")]
    )
    storage = nifti.read_image(directory / "x_t1_t1.nii").storage
    for name in ("x_t1.nii.gz", "x_t1_t2_labels.nii.gz"):
        (directory / name).write_bytes(nifti.to_bytes(make_random_block(), storage, tag="labels brats2020"))
    case = find_case(directory)
    assert (len(case.sources), case.label_path) == (4, None)


def test_labels_of_unknown_convention_require_explicit_convention(tmp_path):
    save_dummy_scans(tmp_path, ["t1.nii", "t1c.nii", "t2.nii", "flair.nii"])
    nib.save(
        nib.Nifti1Image(np.full(make_random_block().shape, 2.9999999, "f4"), np.eye(4)), tmp_path / "seg.nii"
    )
    case = open_case(tmp_path)
    with pytest.raises(CfciError, match="no label convention was given") as exc_info:
        read_reference(case.files, case)
    assert exc_info.value.remedies == (Remedy.SPECIFY_CONVENTION,)
    with pytest.raises(CfciError, match="value 3"):
        read_reference(case.files.with_convention(Convention.BRATS2020), case)
    assert (read_reference(case.files.with_convention(Convention.BRATS2023), case).labels == Label.ET).all()


NAME_TOKENS = st.sampled_from(
    ["t1", "T2", "flair", "post", "c", "seg", "mask", "07", "ü", "Pat", "ax", "adc", "pre"]
)


@given(st.lists(NAME_TOKENS, min_size=1, max_size=4), st.sampled_from("_- ."))
def test_brats_suffixes_are_recognised_for_any_patient_name(tmp_path_factory, tokens, separator):
    name = separator.join(tokens)
    file_names = [f"{name}_{suffix}.nii" for suffix in ("t1", "t1ce", "t2", "flair")]
    assert (
        list_selected_paths(find_case(save_dummy_scans(tmp_path_factory.mktemp("x") / name, file_names)))
        == file_names
    )


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["C"], exclude_characters="/\\"), max_size=12) | NAME_TOKENS,
        max_size=6,
    )
)
def test_arbitrary_file_names_yield_distinct_cases_or_cfci_error(tmp_path_factory, stems):
    directory = tmp_path_factory.mktemp("x")
    for index, stem in enumerate(stems):
        (directory / f"{stem}_{stems[index - 1]}.nii").touch()
    try:
        cases = find_cases(directory)
    except CfciError as error:
        assert "no MRI scans" in str(error)
    else:
        assert len({case.name for case in cases}) == len(cases)
        selected_files = [source for case in cases for source in case.selected_sources.values()]
        # No file is assigned to two modalities or to two cases.
        assert len(set(selected_files)) == len(selected_files)
