"""The public Python API. Every other module may change between releases."""

from cfci_core.cases.case import Case
from cfci_core.cases.options import Options
from cfci_core.cases.result import Result
from cfci_core.editing.propagate import propagate
from cfci_core.errors import CfciError
from cfci_core.export.mni import write_in_mni
from cfci_core.export.results_directory import write_labels, write_result
from cfci_core.inference.segmenter import Segmenter
from cfci_core.labels import Convention, Label, Region
from cfci_core.measure.atlas import read_atlas
from cfci_core.measure.lesions import lesions
from cfci_core.measure.location import location
from cfci_core.measure.statistics import statistics
from cfci_core.workflows.additional_images import image_statistics
from cfci_core.workflows.follow_up import follow_up
from cfci_core.workflows.loading import find_cases, open_case, read_case
from cfci_core.workflows.visit_order import sort_visits

__all__ = [
    "Case",
    "CfciError",
    "Convention",
    "Label",
    "Options",
    "Region",
    "Result",
    "Segmenter",
    "find_cases",
    "follow_up",
    "image_statistics",
    "lesions",
    "location",
    "open_case",
    "propagate",
    "read_atlas",
    "read_case",
    "sort_visits",
    "statistics",
    "write_in_mni",
    "write_labels",
    "write_result",
]
