"""Benchmark groups for propagation, location, follow-up and DICOM, each at 1× and 10× the usual size."""

import json
import sys
from pathlib import Path

import numpy as np

from cfci_core.api import Segmenter, find_cases, open_case, read_case
from cfci_core.cases.label_maps import read_reference
from cfci_core.editing.propagate import propagate
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.io.images import ImageFile
from cfci_core.measure.location import location
from cfci_core.measure.simulated_user import simulate_corrections
from cfci_core.memory import enable_heap_reuse
from cfci_core.preprocess.mni import add_mni_location
from cfci_core.preprocess.prepare import prepare
from tests.benchmark.__main__ import run_timed
from tests.benchmark.core import measure_seconds
from tests.builders import get_scan_volumes, save_case, save_series, save_study, simulate_rescan

_EXTRA_SERIES_DESCRIPTIONS = (
    "Localizer",
    "DWI b1000",
    "ADC",
    "SWI",
    "DSC perfusion",
    "COR T2",
    "SAG T1",
    "TOF MRA",
)


def _segment_at_both_sizes(case_directory, scratch_directory):
    """Yield `(prepared, result, row_suffix)` for the case at its original size, then at 512×512×340."""
    enable_heap_reuse()
    case, segmenter = open_case(case_directory), Segmenter(device="cpu")
    shape = (512, 512, 340)
    fine_grid = Grid(shape, case.grid.downsample(np.divide(case.grid.shape, shape)).affine)
    volumes = get_scan_volumes(case) | {"seg": ImageFile(case.files.label_path).read().volume}
    for name, volume in volumes.items():
        save_case(
            scratch_directory / "big", {name: Volume(resample(volume, fine_grid, nearest=True), fine_grid)}
        )
    for input_directory, row_suffix in (
        (case_directory, ""),
        (scratch_directory / "big", ", ten times the voxels"),
    ):
        prepared = prepare(open_case(input_directory))
        yield prepared, segmenter.segment(prepared), row_suffix


def measure_propagation(case_directory, scratch_directory):
    def time_propagation(case, result):
        corrections = simulate_corrections(result, read_reference(case.files, case), 5)
        return measure_seconds(lambda: propagate(case, result, *corrections), 3)

    return {
        f"Propagating five slices{row_suffix}": time_propagation(prepared.original, result)
        for prepared, result, row_suffix in _segment_at_both_sizes(case_directory, scratch_directory)
    }


def measure_locating(case_directory, scratch_directory):
    def time_location(prepared, result):
        return measure_seconds(lambda: location(add_mni_location(result, prepared)), 3)

    return {
        f"Location{row_suffix}": time_location(prepared, result)
        for prepared, result, row_suffix in _segment_at_both_sizes(case_directory, scratch_directory)
    }


def measure_follow_up(case_directory, scratch_directory):
    case = open_case(case_directory)
    rescan_directories = [
        save_case(scratch_directory / f"rescan{seed}", simulate_rescan(case, seed)[0]) for seed in range(3)
    ]
    visit_directories = [case_directory, *(scratch_directory / f"visit{index}" for index in range(1, 20))]
    for index, visit_directory in enumerate(visit_directories[1:]):
        visit_directory.mkdir()
        for file in rescan_directories[index % len(rescan_directories)].iterdir():
            (visit_directory / file.name).symlink_to(file)
    command = [sys.executable, "-m", "cfci_core", "follow-up"]
    return {
        f"cfci follow-up, {count_label} visits, whole process": run_timed(
            [*command, *visit_directories[:visit_count], "-o", scratch_directory / count_label]
        )[1]
        for visit_count, count_label in ((2, "two"), (20, "twenty"))
    }


def measure_dicom(case_directory, scratch_directory):
    """Time opening one DICOM study of 1,116 files, and listing ten such studies (11,160 files).

    Each study has the four scans at 1 mm, and 16 other series of 31 slices.
    """
    volumes, timings = get_scan_volumes(open_case(case_directory)), {}
    for patient_index in range(10):
        patient_directory, tags = (
            scratch_directory / f"patient{patient_index}",
            {"PatientID": f"ID{patient_index}"},
        )
        study_uid = save_study(patient_directory, volumes, **tags)
        for series_number, description in enumerate(2 * _EXTRA_SERIES_DESCRIPTIONS, 10):
            thick_slice_volume = volumes["t1" if "T1" in description else "t2"].average_pool((1, 1, 5))
            save_series(
                patient_directory / f"SE{series_number}",
                thick_slice_volume,
                series_number,
                description,
                study_uid,
                **tags,
            )
    timings["Opening a DICOM study of 20 series"] = measure_seconds(
        lambda: open_case(scratch_directory / "patient0")
    )
    timings["Listing ten such studies, and opening one"] = measure_seconds(
        lambda: read_case(find_cases(scratch_directory)[0])
    )
    return timings


if __name__ == "__main__":
    print(json.dumps(globals()[f"measure_{sys.argv[1]}"](*map(Path, sys.argv[2:]))))
