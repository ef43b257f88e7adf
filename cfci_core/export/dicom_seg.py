"""DICOM SEG export. A SEG references its source series, and carries the same patient tags."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import highdicom
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset
from pydicom.datadict import dictionary_VR
from pydicom.sr.coding import Code
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

from cfci_core import __version__
from cfci_core.cases.case import Case
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.io import files
from cfci_core.io.dicom import get_frame_value, read_dataset
from cfci_core.labels import DISPLAY_NAMES, PAPER_COLOURS, Label, Region

_ABNORMAL = Code("49755003", "SCT", "Morphologically abnormal structure")
_MASS = Code("4147007", "SCT", "Mass")
_PROPERTY_TYPES = {
    Label.NCR: Code("6574001", "SCT", "Necrosis"),
    Label.ED: Code("79654002", "SCT", "Edema"),
    Label.ET: Code("C113842", "NCIt", "Enhancing Lesion"),
    Label.CAVITY: Code("2483006", "SCT", "Cavity"),
}
_OPTIONAL_TAG_PATTERNS = {
    **dict.fromkeys(
        ("PatientID", "PatientName", "AccessionNumber", "StudyID", "ReferringPhysicianName"), ".*"
    ),
    **dict.fromkeys(("PatientBirthDate", "StudyDate"), r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"),
    "StudyTime": r"([01]\d|2[0-3])([0-5]\d([0-6]\d(\.\d{1,6})?)?)?",
    "PatientSex": "[MFO]",
    "PatientAge": r"\d{3}[DWMY]",
}
"""Tags that may be empty, each with the pattern of its valid values. Anonymisers leave invalid ones."""


def _read_source_datasets(paths: Sequence[Path], slice_mm: float) -> list[Dataset]:
    """Read the source images, and repair in memory the tags that a SEG must copy from them.

    Args:
        paths: The DICOM files of the series.
        slice_mm: The slice thickness to use where a file has none.
    """
    sources = [read_dataset(path) for path in paths]
    if None in sources:
        raise CfciError(f"The source series can no longer be read: cannot read {paths[sources.index(None)]}.")
    datasets = cast(list[Dataset], sources)
    frame_of_reference_uid = datasets[0].get("FrameOfReferenceUID") or generate_uid(
        entropy_srcs=[datasets[0].SeriesInstanceUID]
    )
    for source in datasets:
        for keyword, pattern in _OPTIONAL_TAG_PATTERNS.items():
            if not re.fullmatch(pattern, str(source.get(keyword))) or not source.get(keyword):
                source.add_new(keyword, dictionary_VR(keyword), None)
        source.FrameOfReferenceUID = frame_of_reference_uid
        source.setdefault("PositionReferenceIndicator", None)
        source.file_meta = getattr(source, "file_meta", FileMetaDataset())
        source.file_meta.setdefault("TransferSyntaxUID", ExplicitVRLittleEndian)
        pixel_measures = Dataset()
        pixel_measures.PixelSpacing = get_frame_value(source, 0, "PixelMeasuresSequence", "PixelSpacing")
        pixel_measures.SliceThickness = get_frame_value(
            source, 0, "PixelMeasuresSequence", "SliceThickness"
        ) or round(slice_mm, 4)
        orientation = Dataset()  # one orientation for all slices, whose values differ by rounding
        orientation.ImageOrientationPatient = get_frame_value(
            datasets[0], 0, "PlaneOrientationSequence", "ImageOrientationPatient"
        )
        if "PerFrameFunctionalGroupsSequence" in source:  # highdicom reads only the shared group
            shared_group = (source.get("SharedFunctionalGroupsSequence") or [Dataset()])[0]
            shared_group.PixelMeasuresSequence, shared_group.PlaneOrientationSequence = (
                [pixel_measures],
                [orientation],
            )
            source.SharedFunctionalGroupsSequence = [shared_group]
            for frame_group in source.PerFrameFunctionalGroupsSequence:
                for keyword in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
                    frame_group.pop(keyword, None)
        else:
            source.update(pixel_measures)
            source.update(orientation)
    return datasets


def _sample_label_frames(result: Result, sources: Sequence[Dataset]) -> NDArray[np.uint8]:
    """Return the labels on the source frames, shape (frame, row, column).

    Each pixel is looked up by its patient coordinates, so no row or slice order is assumed.
    """
    frames = []
    for source in sources:
        pixels = np.indices((source.Rows, source.Columns)).reshape(2, -1)[::-1].T
        frame_count = int(source.get("NumberOfFrames") or 0)
        for frame_number in range(1, frame_count + 1) if frame_count else [None]:
            to_lps = highdicom.spatial.PixelToReferenceTransformer.for_image(source, frame_number)
            index = np.rint(result.grid.to_index(to_lps(pixels) * (-1, -1, 1))).astype(int)
            inside = ((index >= 0) & (index < result.grid.shape)).all(1)
            frame = np.zeros(len(pixels), np.uint8)
            frame[inside] = result.labels[*index[inside].T]
            frames.append(frame.reshape(source.Rows, source.Columns))
    return np.stack(frames)


def _describe_segment(segment_number: int, label: Label, result: Result) -> highdicom.seg.SegmentDescription:
    title = result.label_titles[label]
    algorithm = highdicom.AlgorithmIdentificationSequence(
        "CFCI Viewer", Code("123110", "DCM", "Artificial Intelligence"), __version__
    )
    return highdicom.seg.SegmentDescription(
        segment_number=segment_number,
        segment_label=title,
        segmented_property_category=_ABNORMAL,
        segmented_property_type=_MASS if title == DISPLAY_NAMES[Region.WT] else _PROPERTY_TYPES[label],
        algorithm_type="SEMIAUTOMATIC" if result.is_edited else "AUTOMATIC",
        algorithm_identification=algorithm,
        display_color=highdicom.color.CIELabColor.from_rgb(*PAPER_COLOURS[label]),
    )


def write_dicom_seg(result: Result, case: Case, path: Path) -> None:
    """Write `result` to `path` as a binary DICOM SEG that references the anchor series of `case`.

    Raises:
        CfciError: If `case` is not DICOM, or its source series can no longer be read.
    """
    if not case.files.study_code:
        raise CfciError(f"{case.name} is not DICOM, so there is no series for a SEG to refer to")
    series = case.files.selected_sources[case.anchor_modality]
    exported_labels = [
        label for label in result.label_titles if label is not Label.CAVITY or (result.labels == label).any()
    ]
    segment_numbers = np.zeros(len(Label), np.uint8)  # segment numbers are consecutive from 1
    segment_numbers[exported_labels] = range(1, len(exported_labels) + 1)
    with warnings.catch_warnings(action="ignore"):  # the warnings quote tag values, such as patient names
        sources = _read_source_datasets(series.paths, series.acquisition.slice_spacing_mm or 1)
        seg = highdicom.seg.Segmentation(
            source_images=sources,
            pixel_array=segment_numbers[_sample_label_frames(result, sources)],
            segmentation_type="BINARY",
            segment_descriptions=[
                _describe_segment(number, label, result) for number, label in enumerate(exported_labels, 1)
            ],
            series_instance_uid=highdicom.UID(),
            series_number=900,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer="CFCI Viewer",
            manufacturer_model_name="CFCI Viewer",
            software_versions=__version__,
            device_serial_number="0",
            series_description="Tumour segmentation, research use only",
            omit_empty_frames=result.box is not None,
        )
        with files.replace_atomically(path) as temporary_path:
            seg.save_as(temporary_path)
