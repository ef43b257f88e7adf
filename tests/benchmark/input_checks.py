"""Measure how often the input checks reject valid cases, and invalid cases derived from them.

python -m tests.benchmark.input_checks CASES...
"""

import sys
from collections import Counter, defaultdict

import numpy as np

from cfci_core.cases.case import read_case
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.options import Options
from cfci_core.cli import console
from cfci_core.discovery.layout import search_cases
from cfci_core.errors import CfciError, SwapRemedy
from cfci_core.inference.segmenter import Segmenter
from cfci_core.memory import enable_heap_reuse
from cfci_core.preprocess.checks import check_inputs
from cfci_core.preprocess.prepare import apply_check_findings, prepare_unchecked
from tests.invalid_inputs import find_named_modalities, generate_invalid_cases


def run_input_checks(segmenter, case):
    """Return `(error, is_flagged)` for `case`.

    `error` is the `CfciError` if the case was rejected or a scan was excluded, else None. `is_flagged` is
    whether an accepted case has a failed check.
    """
    try:
        prepared = prepare_unchecked(case, Options(allow_missing=True))
        check_findings = check_inputs(prepared.coarse, prepared.stripped, prepared.symmetry_plane)
        prepared = apply_check_findings(prepared, check_findings, Options())
        segmenter.segment(prepared, Options(flips=1))
    except CfciError as error:
        return error, False
    return None, bool(prepared.failed_checks)


def main(*directories):
    enable_heap_reuse()
    segmenter, rng, counts = Segmenter(), np.random.default_rng(0), defaultdict(Counter)
    for directory in directories:
        sources = search_cases([directory]).cases
        for source, other_source in zip(sources, [*sources[1:], sources[0]], strict=True):
            case = read_case(source)
            error, is_flagged = run_input_checks(segmenter, case)
            counts["Sound"].update(cases=1, stopped=int(error is not None), flagged=int(is_flagged))
            if error:
                print(source.name, "is sound:", error, file=sys.stderr)
            tumour_mask = read_reference(source, case).labels > 0
            for kind, invalid_case, invalid_modalities in generate_invalid_cases(
                case, read_case(other_source), tumour_mask, rng
            ):
                error = run_input_checks(segmenter, invalid_case)[0]
                offers_swap = error is not None and any(
                    isinstance(remedy, SwapRemedy) for remedy in error.remedies
                )
                is_diagnosis_correct = (
                    error is not None
                    and find_named_modalities(str(error)) == invalid_modalities
                    and offers_swap == (len(invalid_modalities) == 2)
                )
                for row in (kind, "All wrong inputs"):
                    counts[row].update(
                        cases=1, stopped=int(error is not None), rightly=int(is_diagnosis_correct)
                    )
                if not is_diagnosis_correct:
                    print(source.name, kind, *invalid_modalities, error, file=sys.stderr)
    columns = ("cases", "stopped", "rightly", "flagged")
    console.print_table(
        ("Input", *columns),
        [(kind, *(str(row_counts[column]) for column in columns)) for kind, row_counts in counts.items()],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
