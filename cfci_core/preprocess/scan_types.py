"""The checks that every scan has its declared modality, and that T1ce alone has contrast agent."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from cfci_core.cases.case import Case
from cfci_core.modality import Modality
from cfci_core.models.auxiliary_networks import SCAN_TYPES
from cfci_core.preprocess.check_metrics import CoarseCase, predict_scan_type
from cfci_core.preprocess.enhancement import measure_enhancement
from cfci_core.preprocess.finding import Finding, format_scan_names

LogProbabilities = Mapping[Modality, Mapping[str, float]]
"""For every scan, the scan-type network's log probability of each entry of `SCAN_TYPES`."""

_MIN_TYPE_LOG_PROBABILITY = math.log(0.02)
"""A scan is rejected if the log probability of its declared modality is lower."""
_SWAP_LOG_ODDS = math.log(50)
"""Two scans are reported as swapped if the log odds of a swap are higher."""
_DUPLICATE_CORRELATION = 0.99
_TYPE_DESCRIPTIONS: dict[str, str] = {
    "other": "another kind of scan",
    Modality.T1: "a T1 without contrast agent",
    Modality.T1CE: "a T1 with contrast agent",
}
_T1_PAIR = Modality.T1, Modality.T1CE
_MIN_FAINT_ENHANCEMENT = 0.8
"""Two acquisitions without contrast agent stay below this value of `measure_enhancement`."""
_MIN_CLEAR_ENHANCEMENT = 3.0
"""So do two acquisitions with contrast agent, in which the vessels differ by resolution and timing."""


def _compute_swap_log_odds(log_probabilities: LogProbabilities, first: Modality, second: Modality) -> float:
    """Return the log odds that the `first` and `second` scans are swapped rather than as declared."""
    swapped = log_probabilities[first][second] + log_probabilities[second][first]
    return swapped - log_probabilities[first][first] - log_probabilities[second][second]


def _get_predicted_type(log_probabilities: LogProbabilities, modality: Modality) -> str:
    return max(log_probabilities[modality], key=log_probabilities[modality].__getitem__)


def _build_type_finding(case: Case, modality: Modality, scan_type: str) -> Finding:
    """Return the blocking finding that the `modality` scan looks like a `scan_type` scan."""
    description = _TYPE_DESCRIPTIONS.get(scan_type, f"a {scan_type}")
    return Finding(f"{format_scan_names(case, modality)} looks like {description}.", (modality,))


def _check_contrast_agent(
    case: Case, log_probabilities: LogProbabilities, enhancement: float
) -> Iterator[Finding]:
    """Yield a finding if two T1-weighted scans do not differ by contrast agent as declared.

    A scan is rejected only if the network doubts it and `enhancement` does not refute the doubt.
    """
    if enhancement >= _MIN_CLEAR_ENHANCEMENT:
        return
    if log_probabilities[Modality.T1][Modality.T1] < _MIN_TYPE_LOG_PROBABILITY:
        yield _build_type_finding(case, Modality.T1, Modality.T1CE)
    # A non-contrast T1 with bright vessels is ambiguous alone, but not relative to the case's T1.
    elif (
        log_probabilities[Modality.T1CE][Modality.T1CE] < _MIN_TYPE_LOG_PROBABILITY
        or _compute_swap_log_odds(log_probabilities, *_T1_PAIR) > -_SWAP_LOG_ODDS
    ):
        if enhancement < _MIN_FAINT_ENHANCEMENT:
            yield _build_type_finding(case, Modality.T1CE, Modality.T1)
        else:
            yield Finding(
                "T1ce shows only faint contrast agent in its veins, so enhancing tumour may be missed."
            )


def list_type_findings(
    case: Case, log_probabilities: LogProbabilities, enhancement: float | None
) -> list[Finding]:
    """Return the findings for swapped scans and for scans of another type than declared.

    Args:
        case: Supplies the scans' names.
        log_probabilities: The network's predictions for the scans to check.
        enhancement: The result of `measure_enhancement`. With None, the network alone decides.
    """
    findings, remaining = [], list(log_probabilities)
    enhancement = enhancement or 0.0
    for first, second in sorted(
        combinations(remaining, 2), key=lambda pair: -_compute_swap_log_odds(log_probabilities, *pair)
    ):
        if (
            {first, second} <= set(remaining)
            and _compute_swap_log_odds(log_probabilities, first, second) > _SWAP_LOG_ODDS
            and min(log_probabilities[first][second], log_probabilities[second][first])
            > _MIN_TYPE_LOG_PROBABILITY
            and not ({first, second} == set(_T1_PAIR) and enhancement >= _MIN_FAINT_ENHANCEMENT)
        ):
            remaining = [modality for modality in remaining if modality not in (first, second)]
            text = f"{format_scan_names(case, first, second)} look exchanged."
            findings.append(Finding(text, (first, second), is_swap=True))
    predicted_types = {
        modality: _get_predicted_type(log_probabilities, modality)
        for modality in remaining
        if log_probabilities[modality][modality] < _MIN_TYPE_LOG_PROBABILITY
    }
    if all(
        modality in remaining and predicted_types.get(modality, modality) in _T1_PAIR for modality in _T1_PAIR
    ):
        findings += _check_contrast_agent(case, log_probabilities, enhancement)
        predicted_types = {m: scan_type for m, scan_type in predicted_types.items() if m not in _T1_PAIR}
    return findings + [_build_type_finding(case, *item) for item in predicted_types.items()]


def check_scan_types(coarse: CoarseCase, case: Case) -> Iterator[Finding]:
    """Yield findings for duplicated scans, swapped scans and scans of another type than declared."""
    log_probabilities = {
        modality: dict(zip(SCAN_TYPES, predict_scan_type(coarse, modality), strict=True))
        for modality in coarse.scans
    }
    for first, second in combinations(coarse.scans, 2):
        intersection = (coarse.masks[first] & coarse.masks[second])[::2, ::2, ::2]
        values = [coarse.scans[m][::2, ::2, ::2][intersection] for m in (first, second)]
        if (
            {first, second} <= log_probabilities.keys()
            and intersection.sum() > 100
            and np.corrcoef(values)[0, 1] > _DUPLICATE_CORRELATION
        ):
            duplicate = min(first, second, key=lambda m: log_probabilities[m][m])
            del log_probabilities[duplicate]
            yield Finding(
                f"{format_scan_names(case, duplicate)} looks like the same scan as "
                f"{first if duplicate is second else second}.",
                (duplicate,),
            )
    enhancement = measure_enhancement(coarse) if set(_T1_PAIR) <= coarse.scans.keys() else None
    yield from list_type_findings(case, log_probabilities, enhancement)
