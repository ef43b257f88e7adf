"""The baseline, targets and surgery that the user chose for a subject.

Visits are identified by their scans' digests, so a choice survives renamed directories and added visits.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from cfci_app.storage.case_index import compute_json_digest
from cfci_core.geometry import Point
from cfci_core.io import files
from cfci_core.measure.follow_up import FollowUpChoices, Visit


class _StoredChoices(BaseModel):
    """`FollowUpChoices` with visit digests in place of indices."""

    format: int = 1
    baseline: str | None = None
    targets: tuple[str | Point, ...] | None = None
    after_surgery: str | None = None
    no_surgery: bool = False


def _list_digests(visits: Sequence[Visit]) -> list[str]:
    return [compute_json_digest(visit.result.origin.inputs) for visit in visits]


def _get_path(work_root: Path, digests: Sequence[str]) -> Path:
    """Return the file for the first visit, whose world space the targets' points are in."""
    return work_root / "follow-up" / f"{digests[0]}.json"


def load_choices(work_root: Path, visits: Sequence[Visit]) -> FollowUpChoices:
    """Return the choices saved under `work_root` for `visits`, or the defaults if there are none."""
    digests, stored = _list_digests(visits), _StoredChoices()
    with suppress(OSError, ValidationError):
        stored = _StoredChoices.model_validate_json(_get_path(work_root, digests).read_bytes())
    indices: dict[str | None, int] = {digest: index for index, digest in enumerate(digests)}
    return FollowUpChoices(
        indices.get(stored.baseline), stored.targets, indices.get(stored.after_surgery), stored.no_surgery
    )


def save_choices(work_root: Path, visits: Sequence[Visit], choices: FollowUpChoices) -> None:
    """Save `choices` for `visits` under `work_root`.

    Raises:
        CfciError: The file cannot be written.
    """
    digests = _list_digests(visits)
    baseline, after_surgery = (
        None if index is None else digests[index]
        for index in (choices.baseline_index, choices.after_surgery_index)
    )
    stored = _StoredChoices(
        baseline=baseline, targets=choices.targets, after_surgery=after_surgery, no_surgery=choices.no_surgery
    )
    files.write_atomically(_get_path(work_root, digests), stored.model_dump_json(indent=2))
