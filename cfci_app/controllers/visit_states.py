"""Display states of a follow-up's visits, resampled to the open case's grid."""

from collections.abc import Sequence
from dataclasses import replace
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cfci_app.model.case_session import CaseSession
from cfci_app.model.case_state import CaseState
from cfci_app.model.layers import build_layers
from cfci_app.model.result_item import ResultItem
from cfci_core.cases.case import Case, read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.errors import CfciError
from cfci_core.export.follow_up_tables import format_visit_title
from cfci_core.geometry import Volume, as_point, merge_boxes, resample
from cfci_core.measure.follow_up import Visit
from cfci_core.measure.follow_up_record import FollowUp, TimePoint
from cfci_core.measure.lesions import find_tumour_box
from cfci_core.measure.profiles import compute_slice_profiles


def _map_to_temporary_file(arrays: Sequence[NDArray], dtype: DTypeLike) -> list[NDArray]:
    """Return read-only copies of equally shaped 3D `arrays` that are backed by an unnamed temporary file.

    Only the slices that are viewed then take memory, however many visits there are. Axial slices are
    contiguous.

    Raises:
        CfciError: The temporary file cannot be written.
    """
    try:
        with TemporaryFile() as stream:
            for array in arrays:
                stream.write(np.ascontiguousarray(array.T, dtype))
            stream.flush()
            mapped = np.memmap(stream, dtype, "r", shape=(len(arrays), *arrays[0].shape[::-1]))
    except OSError as error:
        raise CfciError(f"Cannot write a visit's images to the temporary directory: {error}") from error
    return [array.T for array in np.asarray(mapped)]


def _resample_visit(
    case_state: CaseState, case: Case, visit: Visit, time_point: TimePoint, from_first_visit: NDArray
) -> CaseState:
    """Resample a visit's scans, labels and lesion centres onto the grid of `case_state`.

    Args:
        case_state: The current case, which defines the target grid.
        case: The visit's scans.
        visit: The visit's result and its transform to the first visit.
        time_point: The visit's measurements.
        from_first_visit: 4×4 transform from the first visit's world space to the current case's, in mm.

    Returns:
        A display-only case state for the visit.
    """
    grid, transform, result = case_state.case.grid, from_first_visit @ visit.to_first_visit, visit.result
    scan_transforms = {
        modality: transform @ result.origin.transforms.get(modality, np.eye(4)) for modality in case.scans
    }
    box = merge_boxes([result.box])
    labels = resample(
        Volume(result.labels[box], result.grid.crop(box).apply_transform(transform)), grid, nearest=True
    )
    [labels] = _map_to_temporary_file([labels], np.uint8)
    layers = build_layers(case.apply_transforms(scan_transforms), grid)
    arrays = _map_to_temporary_file([layer.data for layer in layers.values()], np.float32)
    item = ResultItem(
        format_visit_title(time_point),
        replace(
            result.with_provenance(candidates=()),
            labels=labels,
            grid=grid,
            probabilities=None,
            original_labels=None,
        ),
    )
    item.profiles = compute_slice_profiles(item.result) if item.result else None
    tracked_lesions = tuple(
        lesion.model_copy(update={"centre": as_point((from_first_visit @ [*lesion.centre, 1])[:3])})
        for lesion in time_point.lesions
    )
    return CaseState(
        case_state.case,
        CaseSession((item,), displayed_item=item),
        layers={name: replace(layers[name], data=data) for name, data in zip(layers, arrays, strict=True)},
        tracked_lesions=tracked_lesions,
    )


def build_visit_states(
    case_state: CaseState,
    follow_up: FollowUp,
    sources: Sequence[CaseFiles],
    visits: Sequence[Visit],
    current_index: int,
) -> tuple[CaseState, ...]:
    """Read one visit at a time, and resample it onto `case_state`, the visit at `current_index`."""
    from_first_visit = np.linalg.inv(visits[current_index].to_first_visit)
    states = tuple(
        _resample_visit(
            case_state,
            case_state.case if index == current_index else read_case(sources[index]),
            visits[index],
            time_point,
            from_first_visit,
        )
        for index, time_point in enumerate(follow_up.time_points)
    )
    focus_box = merge_boxes(find_tumour_box(state.result) for state in states if state.result)
    for previous_state, state in zip((states[0], *states), states, strict=False):
        state.session.selected_diff_target = previous_state.session.displayed_item
        state.focus = focus_box if any(visit.result.box for visit in visits) else None
    return states
