"""Measure the detection of small lesions by size, and the false lesions per scan.

python -m tests.benchmark.lesions CASES...

Each case is segmented as it is, and again with three shrunken tumours of the case before it pasted in.
"""

import sys
from collections import Counter

import numpy as np

from cfci_core.cases.options import Options
from cfci_core.cli import console
from cfci_core.discovery.layout import search_cases
from cfci_core.inference.segmenter import Segmenter
from cfci_core.labels import Region, compute_region_mask
from cfci_core.measure.detection import is_real_lesion
from cfci_core.measure.predicted_lesions import list_predicted_lesions
from cfci_core.memory import enable_heap_reuse
from cfci_core.workflows.evaluation import load_labelled_case
from cfci_core.workflows.pasted_lesions import create_donor, paste_lesions

VOLUMES_ML = (0.5, 1, 2.5)
OPTIONS = Options(allow_missing=True)
_MIN_DETECTED_FRACTION = 0.25


def count_false_lesions(result, reference):
    box, tumour = result.probabilities.box, compute_region_mask(reference.labels, Region.WT)
    lesions = list_predicted_lesions(result.labels[box], result.probabilities[Region.WT], result.grid)
    false_volumes = [lesion.volume_ml for lesion in lesions if not is_real_lesion(lesion, tumour[box])]
    group = "with a tumour" if tumour.any() else "without a tumour"
    return {
        f"Scans {group}": 1,
        f"Scans {group}: false lesions": len(false_volumes),
        f"Scans {group}: over 0.5 mL of false lesions": int(sum(false_volumes) > 0.5),
        f"Scans {group}: candidates": len(result.candidates),
    }


def count_detections(result, masks):
    """Count a lesion as detected if a quarter of it is labelled; then again with all candidates accepted."""
    accepted, counts = result, {}
    for candidate in result.candidates:
        accepted = accepted.accept_candidate(candidate)
    for volume_ml, mask in zip(VOLUMES_ML, masks, strict=False):
        counts[f"{volume_ml} mL: pasted"] = 1
        for name, version in (("detected", result), ("detected or a candidate", accepted)):
            fraction = compute_region_mask(version.labels[mask], Region.WT).mean()
            counts[f"{volume_ml} mL: {name}"] = int(fraction >= _MIN_DETECTED_FRACTION)
    return counts


def measure_lesions(segmenter, labelled_cases):
    counts, donor, generator = Counter(), None, np.random.default_rng(0)
    for prepared, reference in labelled_cases:
        counts.update(count_false_lesions(segmenter.predict(prepared, OPTIONS), reference))
        next_donor = create_donor(prepared, reference)
        if donor and next_donor:
            lesions = [donor.shrink(generator, volume_ml) for volume_ml in VOLUMES_ML]
            pasted, masks = paste_lesions(prepared, reference, lesions, generator)
            counts.update(count_detections(segmenter.predict(pasted, OPTIONS), masks))
        donor = next_donor or donor
    return counts


if __name__ == "__main__":
    enable_heap_reuse()
    sources = search_cases(sys.argv[1:]).cases
    totals = measure_lesions(Segmenter(), (load_labelled_case(source, OPTIONS) for source in sources))
    console.print_table(("Measure", "Count"), [(name, str(count)) for name, count in totals.items()])
