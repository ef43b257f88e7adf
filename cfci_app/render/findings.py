"""Text about a result's candidates and warnings, shared by the window and the report."""

from cfci_app.model.case_session import CaseSession
from cfci_app.render.formatting import UNKNOWN, Row, format_millilitres
from cfci_core.cases.result import Result
from cfci_core.measure.candidates import classify_candidate_side, compute_candidates_ml

CANDIDATE_HEADER = ("Candidate", "mL", "Side", "Probability")


def format_candidate_summary(result: Result) -> str:
    """Return a sentence with the count and volume of the pending candidates of `result`, or "" if none."""
    if not (count := len(result.candidates)):
        return ""
    volume_text = format_millilitres(compute_candidates_ml(result))
    subject = (
        f"1 candidate of {volume_text} mL is"
        if count == 1
        else f"{count} candidates, {volume_text} mL in all, are"
    )
    return f"{subject} doubtful, and in no measurement until accepted."


def format_candidate_rows(result: Result) -> list[Row]:
    """Format the cells under `CANDIDATE_HEADER` for each pending candidate. Acceptance renumbers none."""
    return [
        (
            f"C{result.origin.candidates.index(candidate) + 1}",
            format_millilitres(candidate.volume_ml),
            classify_candidate_side(result, candidate) or UNKNOWN,
            "<1%" if candidate.probability < 0.01 else f"{candidate.probability:.0%}",
        )
        for candidate in result.candidates
    ]


def list_warnings(session: CaseSession, result: Result) -> list[str]:
    """Return the warnings of `result`, and one more if its post-treatment flag is not that of `session`."""
    if not session.has_other_post_treatment_flag(result):
        return list(result.origin.warnings)
    scan_kind = "an untreated" if session.is_post_treatment else "a post-treatment"
    return [
        f"This result was segmented as {scan_kind} scan, unlike the case's setting, so cavity and necrosis "
        "may be confused. Segmenting again adds a new result.",
        *result.origin.warnings,
    ]
