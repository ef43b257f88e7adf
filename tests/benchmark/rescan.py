"""Measure test-retest noise in volumes and lesions, visit registration error and same-head similarity.

python -m tests.benchmark.rescan CASES...
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from cfci_core.cases.calibration import InputKind
from cfci_core.cases.options import Options
from cfci_core.inference.segmenter import Segmenter
from cfci_core.labels import list_scored_regions
from cfci_core.measure.rescan_noise import compute_surface_term
from cfci_core.measure.statistics import statistics
from cfci_core.measure.tracking import track_lesions
from cfci_core.memory import enable_heap_reuse
from cfci_core.preprocess.prepare import prepare
from cfci_core.preprocess.visits import VisitAnatomy, compute_similarity_ratio, register_visit
from cfci_core.transforms import compute_max_displacement_mm
from cfci_core.workflows.loading import find_cases, open_case, read_case
from tests.builders import save_case, simulate_rescan


def main(directories):
    enable_heap_reuse()
    segmenter, options = Segmenter(), Options(allow_missing=True, insist=True)
    (noise_ratios, errors_mm, same_head_scores, other_head_scores, new_lesion_flags, recent_anatomies) = (
        defaultdict(list),
        [],
        [],
        [],
        [],
        [],
    )

    def segment_visit(case):
        prepared = prepare(case, options)
        return segmenter.predict(prepared, options), VisitAnatomy.from_prepared(prepared)

    for seed, source in enumerate(source for directory in directories for source in find_cases(directory)):
        case = read_case(source)
        baseline_result, anatomy = segment_visit(case)
        other_head_scores += [
            compute_similarity_ratio(previous_anatomy, anatomy, register_visit(previous_anatomy, anatomy))
            for previous_anatomy in recent_anatomies[-2:]
        ]
        recent_anatomies = [*recent_anatomies[-1:], anatomy]
        for thickness in (None, 5) if baseline_result.origin.input_kind is InputKind.CURATED else (None,):
            volumes, applied_transform = simulate_rescan(case, 10 * seed + (thickness or 0), thickness)
            with tempfile.TemporaryDirectory() as scratch_directory:
                rescan_result, rescan_anatomy = segment_visit(
                    open_case(save_case(Path(scratch_directory, "again"), volumes))
                )
            transform = register_visit(anatomy, rescan_anatomy)
            errors_mm.append(
                compute_max_displacement_mm(
                    transform @ applied_transform, np.eye(4), anatomy.coarse.grid.compute_corners().mean(0)
                )
            )
            same_head_scores.append(compute_similarity_ratio(anatomy, rescan_anatomy, transform))
            _, tracked_rescan = track_lesions([baseline_result, rescan_result], [np.eye(4), transform])
            new_lesion_flags.append(any(lesion.record.new for lesion in tracked_rescan.lesions))
            baseline_statistics, rescan_statistics = statistics(baseline_result), statistics(rescan_result)
            input_kind = InputKind.CLINICAL if thickness else baseline_result.origin.input_kind
            for region in list_scored_regions(baseline_result.regions, rescan_result.regions):
                baseline_ml, rescan_ml = (
                    baseline_statistics[region].volume_ml,
                    rescan_statistics[region].volume_ml,
                )
                noise_ratios[input_kind, region].append(
                    abs(baseline_ml - rescan_ml) / compute_surface_term(baseline_ml, rescan_ml)
                )
    for (input_kind, region), ratios in sorted(noise_ratios.items()):
        slope, median = np.quantile(ratios, (0.95, 0.5))
        print(f"{input_kind} {region}: slope {slope:.2f}, median {median:.2f}, over {len(ratios)} rescans")
    print(f"Registration error: median {np.median(errors_mm):.2f} mm, most {max(errors_mm):.2f} mm")
    print(f"Rescans with a false new lesion: {sum(new_lesion_flags)} of {len(new_lesion_flags)}")
    print(f"Resemblance of one head: {min(same_head_scores):.2f} or more")
    print(
        f"Resemblance of two heads: {max(other_head_scores):.2f} or less, over {len(other_head_scores)} pairs"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
