"""Base class and shared services of the controllers."""

from dataclasses import dataclass
from pathlib import Path

from cfci_app.controllers.notifications import Notifications
from cfci_app.jobs.client import WorkerClient
from cfci_app.jobs.tasks import TaskRunner
from cfci_app.model.workspace import Workspace


@dataclass(frozen=True)
class Services:
    """Dependencies that all controllers share."""

    workspace: Workspace
    tasks: TaskRunner
    worker: WorkerClient
    notifications: Notifications
    work_root: Path | None
    """Root directory of saved sessions. None in scripted runs, which must not read or modify them."""


class Controller:
    """Base class that exposes the fields of `Services` as attributes."""

    def __init__(self, services: Services) -> None:
        self.workspace, self.tasks, self.worker = services.workspace, services.tasks, services.worker
        self.notifications, self.work_root = services.notifications, services.work_root
