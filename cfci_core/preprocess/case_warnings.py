"""The warnings that a result gets from the preparation of its case."""

from numpy.typing import NDArray

from cfci_core.geometry import Volume, compute_bounding_box
from cfci_core.labels import Region, compute_region_mask
from cfci_core.modality import Modality
from cfci_core.preprocess.brain_mask import measure_excluded_tumour_ml
from cfci_core.preprocess.prepared_case import PreparedCase

_MAX_EXCLUDED_TUMOUR_ML = 1.0


def list_case_warnings(prepared: PreparedCase, labels: NDArray) -> list[str]:
    """Return the warnings for a segmentation of a case.

    Args:
        prepared: The case that was segmented.
        labels: The predicted labels, on the grid of `prepared.original`.
    """
    messages = [*prepared.original.notes, *prepared.failed_checks, *prepared.exclusion_reasons]
    if missing := prepared.missing_modalities:
        whole_tumour_note = (
            " Only the whole tumour is marked, with ED's label." if Modality.T1CE in missing else ""
        )
        messages.append(f"Segmented without {' or '.join(missing)}.{whole_tumour_note}")
    if prepared.is_masked and (box := compute_bounding_box(labels)):
        scans = prepared.aligned.scans
        tumour = Volume(compute_region_mask(labels[box], Region.WT), prepared.original.grid.crop(box))
        outline_scan = scans[
            Modality.T1CE if Modality.FLAIR in prepared.missing_modalities else Modality.FLAIR
        ]
        if (
            tumour.data.any()
            and measure_excluded_tumour_ml(tumour, prepared.brain, outline_scan.volume)
            > _MAX_EXCLUDED_TUMOUR_ML
        ):
            messages.append("Tumour reaches the edge of the brain mask and seems to go on beyond it.")
    return messages
