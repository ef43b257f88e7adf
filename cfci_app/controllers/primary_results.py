"""Access to any case's primary result, whether it is in memory, saved, or in a batch output."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from cfci_app.controllers.autosave import AutosaveController
from cfci_app.controllers.persistence import restore_case
from cfci_app.model.case_session import CaseSession, ReviewState
from cfci_app.model.workspace import Workspace
from cfci_core.cases.case import Case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.cases.protocol import Protocol
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.geometry import Volume


@dataclass(frozen=True)
class PrimaryResult:
    """Snapshot of the data that a case exports.

    Attributes:
        result: The primary result, or None if the case has none.
        review: The session's review state.
        digests: Content digest of each input scan.
        user_brain_mask: Brain mask that the user drew or imported, if any.
    """

    result: Result | None
    review: ReviewState
    digests: dict[str, str]
    user_brain_mask: Volume | None

    @classmethod
    def from_session(cls, session: CaseSession, case: Case) -> PrimaryResult:
        """Create a snapshot of `session`, which belongs to `case`."""
        return cls(
            session.primary.result if session.primary else None,
            session.review,
            case.digests,
            session.user_brain_mask,
        )

    def with_user_alignment(self, result: Result) -> Result:
        """Return `result` with the user's latest alignment in its settings, which training must use."""
        settings = result.origin.settings or Options().resolve_defaults(Protocol())
        settings = settings.model_copy(update={"transforms": self.review.transforms})
        return replace(result, origin=result.origin.model_copy(update={"settings": settings}))


def create_primary_result_loader(
    workspace: Workspace, autosave: AutosaveController
) -> Callable[[CaseFiles], PrimaryResult]:
    """Save pending changes, and create a function that returns any case's primary result.

    Args:
        workspace: Provides the current case and the batch output.
        autosave: Provides the sessions not yet written, which take precedence over the saved ones.

    Returns:
        A function for the file thread that reflects the sessions at the time of this call. It raises
        `CfciError` if a case's scans or saved session cannot be read.
    """
    batch = workspace.cohort.batch
    autosave.save()
    primary_by_stamp = {
        case_state.case.files.compute_stamp(): PrimaryResult.from_session(case_state.session, case_state.case)
        for case_state in filter(None, [*autosave.list_unsaved_cases(), workspace.current])
    }

    def load_primary(source: CaseFiles) -> PrimaryResult:
        if primary := primary_by_stamp.get(source.compute_stamp()):
            return primary
        restored = restore_case(source, autosave.work_root, batch)
        if error_messages := [
            *restored.case.scan_errors.values(),
            *(restored.store.read_errors if restored.store else ()),
        ]:
            raise CfciError(error_messages[0])
        return PrimaryResult.from_session(restored.session, restored.case)

    return load_primary
