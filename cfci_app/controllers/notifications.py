"""User notifications: errors in the banner, and other messages in the status bar."""

from collections.abc import Callable

from cfci_app.model.workspace import BannerMessage, StatusMessage, Workspace
from cfci_core.errors import CfciError

RecoveryAction = tuple[str, Callable[[], object]]
"""Label and callback of a banner button that resolves an error."""


class Notifications:
    """Publisher of banner and status bar messages to the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def show_error(self, error: str | CfciError, *actions: RecoveryAction) -> None:
        """Show `error` in the banner, with one button for each of `actions`."""
        self.workspace.banner_message = BannerMessage(str(error), actions)

    def dismiss_error(self) -> None:
        """Hide the banner."""
        self.workspace.banner_message = None

    def show_status(self, message: str) -> None:
        """Show `message` in the status bar."""
        self.workspace.status_message = StatusMessage(message)
