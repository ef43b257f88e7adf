"""The point and the box on which a view of a result opens."""

from cfci_core.cases.result import Result
from cfci_core.geometry import Box, Point, merge_boxes
from cfci_core.measure.lesions import find_component_centres, find_tumour_box, find_tumour_centre


def find_focus_point(result: Result) -> Point | None:
    """Return a world point, in mm, in the tumour, else in the first candidate, else in the cavity."""
    if result.has_tumour:
        return find_tumour_centre(result)
    if result.candidates:
        return result.candidates[0].centre
    if result.box is None:
        return None
    return find_component_centres(result.labels[result.box] > 0, result.grid.crop(result.box), 1)[0]


def find_focus_box(result: Result) -> Box | None:
    """Return the box around the main lesions and the cavity and, without a tumour, the candidates."""
    if result.has_tumour or not result.candidates:
        return find_tumour_box(result)
    return merge_boxes([find_tumour_box(result), *(candidate.box for candidate in result.candidates)])
