"""The consequences of failed input checks: a warning, an excluded scan or a rejected case."""

from collections.abc import Sequence
from dataclasses import replace

from cfci_core.cases.options import Options
from cfci_core.errors import CfciError, Remedy, SwapRemedy
from cfci_core.modality import has_sufficient_modalities
from cfci_core.preprocess.finding import Finding
from cfci_core.preprocess.prepared_case import PreparedCase, build_inputs


def apply_check_findings(
    prepared: PreparedCase, findings: Sequence[Finding], options: Options
) -> PreparedCase:
    """Record failed checks as warnings, exclude the invalid scans, or reject the case.

    Args:
        prepared: The case that was checked.
        findings: Results of the input checks or of the coverage check.
        options: `insist` turns blocking findings into warnings; `allow_missing` permits excluding scans.

    Returns:
        A copy of `prepared` with the findings recorded, and normalised again if a scan was excluded.

    Raises:
        CfciError: A finding is blocking, `insist` is off, and the invalid scans cannot be excluded.
    """
    blocking_findings, messages = (
        [finding for finding in findings if finding.invalid_modalities],
        tuple(finding.text for finding in findings),
    )
    if not blocking_findings or options.insist:
        insist_warnings = ("Segmented all the same, because you insisted.",) if blocking_findings else ()
        return replace(prepared, failed_checks=(*prepared.failed_checks, *messages, *insist_warnings))
    invalid_modalities = {
        modality for finding in blocking_findings for modality in finding.invalid_modalities
    }
    valid_scans = {m: scan for m, scan in prepared.stripped.scans.items() if m not in invalid_modalities}
    swapped_pairs = tuple(
        (finding.invalid_modalities[0], finding.invalid_modalities[1])
        for finding in blocking_findings
        if finding.is_swap
    )
    can_exclude = has_sufficient_modalities(valid_scans) and not swapped_pairs
    if not (can_exclude and options.allow_missing):
        remedies = [
            SwapRemedy(swapped_pairs) if swapped_pairs else Remedy.CHOOSE_SCANS,
            *([Remedy.OMIT_SCAN] if can_exclude else []),
        ]
        raise CfciError(" ".join(finding.text for finding in blocking_findings), *remedies, Remedy.INSIST)
    stripped = replace(prepared.stripped, scans=valid_scans)
    normalised, coarse = build_inputs(stripped, prepared.normalised.image.device)
    return replace(
        prepared,
        stripped=stripped,
        normalised=normalised,
        coarse=coarse,
        failed_checks=(
            *prepared.failed_checks,
            *(finding.text for finding in findings if not finding.invalid_modalities),
        ),
        exclusion_reasons=(
            *prepared.exclusion_reasons,
            *(f"{finding.text} It was left out." for finding in blocking_findings),
        ),
    )
