"""Errors that the user can correct.

An error holds its cause as text and its remedies as values. The command line presents a remedy as a flag and
the window as a button, so a message never names either.
"""

from dataclasses import dataclass
from enum import Enum, auto

from pydantic import ValidationError

from cfci_core.modality import Modality


class Remedy(Enum):
    """An action that the user can take to resolve a `CfciError`."""

    ALLOW_MISSING = auto()
    CHOOSE_SCANS = auto()
    PROVIDE_BRAIN_MASK = auto()
    SPECIFY_CONVENTION = auto()
    SPECIFY_PREDICTION_CONVENTION = auto()
    INSIST = auto()
    OMIT_SCAN = auto()
    OVERWRITE = auto()
    SPECIFY_ORDER = auto()
    KEEP_ORDER = auto()


@dataclass(frozen=True)
class SwapRemedy:
    """The remedy of exchanging the modalities assigned to each pair of scans."""

    pairs: tuple[tuple[Modality, Modality], ...]


AnyRemedy = Remedy | SwapRemedy


def sanitize_text(text: str) -> str:
    """Return `text` with each character that UTF-8 cannot encode replaced by "?".

    File names may contain undecodable bytes (surrogate escapes), which neither a CSV file nor a terminal
    accepts.
    """
    return text.encode(errors="replace").decode()


class CfciError(Exception):
    """Invalid input or a refused request.

    Args:
        cause: The error message.
        *remedies: Actions that may resolve the error, the most likely first. Stored as `remedies`.
    """

    def __init__(self, cause: str, *remedies: AnyRemedy) -> None:
        super().__init__(sanitize_text(cause))
        self.remedies = remedies

    def with_context(self, name: str) -> "CfciError":
        """Return a copy whose message is prefixed with `name`, the case or model that it concerns."""
        return CfciError(f"{name}: {self}", *self.remedies)


def format_validation_error(error: ValidationError) -> str:
    """Format a pydantic error as one line that lists each rejected key with its reason and value."""
    problems = []
    for detail in error.errors():
        key = ".".join(map(str, detail["loc"]))
        reason = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            reason = "unknown key"
        elif not isinstance(detail["input"], dict):
            reason += f" (got {detail['input']!r:.60})"
        problems.append(f"{key}: {reason}" if key else reason)
    return "; ".join(problems)
