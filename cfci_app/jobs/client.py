"""Client of the worker process: a queue of cancellable requests."""

import multiprocessing
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PySide6.QtCore import QObject, Qt, QTimer, Signal

from cfci_app.jobs import messages, spawn
from cfci_core.errors import CfciError

_START_METHOD = "spawn"  # the only method available on every platform and in a frozen bundle
_CANCEL_TIMEOUT_MS = 1000  # a worker that stops within it is not killed, and keeps its caches
_WORKER_DIED_MESSAGE = (
    "The segmentation process ended unexpectedly, most likely because memory ran out. "
    "Your work is intact. Close other programs, or choose a smaller model, and try again."
)


@dataclass(eq=False)
class Job:
    """Request to the worker, with the callbacks that receive its outcome on the GUI thread."""

    request: messages.Request
    owner: object
    """Object that identifies the job in `WorkerClient.cancel` and `WorkerClient.list_jobs`."""
    on_success: Callable[[Any], object] = lambda value: None
    on_error: Callable[[CfciError], object] = lambda error: None
    background: bool = False
    """Whether the job is queued behind all foreground jobs."""
    cancelled: bool = False


class WorkerClient(QObject):
    """Job queue that sends one request at a time to a worker process, which it starts on demand."""

    progressed = Signal(str, float)
    changed = Signal()
    """Emitted when a job is added, finished or cancelled."""
    _message_received = Signal(object, object)

    def __init__(self) -> None:
        super().__init__()
        self.process: Any = None
        self._connection: Any = None
        self._listener: threading.Thread | None = None
        self._queue: list[Job] = []
        self._running_job: Job | None = None
        self._cancel_timer = QTimer(self, singleShot=True, interval=_CANCEL_TIMEOUT_MS)
        self._cancel_timer.timeout.connect(self._restart_worker)
        self._message_received.connect(self._on_message, Qt.ConnectionType.QueuedConnection)

    @property
    def is_idle(self) -> bool:
        """Whether no request is running."""
        return self._running_job is None

    def list_jobs(self, owner: object = None) -> list[Job]:
        """Return the running and queued jobs, excluding cancelled jobs and warm-up requests.

        Args:
            owner: If not None, only the jobs of this owner are returned.
        """
        return [
            job
            for job in filter(None, [self._running_job, *self._queue])
            if not job.cancelled
            and not isinstance(job.request, messages.WarmUp)
            and (owner is None or job.owner is owner)
        ]

    def submit(self, *jobs: Job) -> None:
        """Queue `jobs`, and start the first one if the worker is idle."""
        self._queue = sorted([*self._queue, *jobs], key=lambda job: job.background)
        self._dispatch_next_job()

    def cancel(self, owner: object) -> None:
        """Cancel the queued and running jobs of `owner`. Their callbacks are not called.

        The worker is killed if the running request, other than a warm-up, does not stop within
        `_CANCEL_TIMEOUT_MS`.
        """
        self._queue = [job for job in self._queue if job.owner is not owner]
        running_job = self._running_job
        if running_job and running_job.owner is owner and not running_job.cancelled:
            running_job.cancelled = True
            self._send(messages.Stop())
            if not isinstance(running_job.request, messages.WarmUp):
                self._cancel_timer.start()
        self.changed.emit()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # the listener reports a dead worker
            self._connection.send(message)

    def _start_worker(self) -> None:
        context: Any = multiprocessing.get_context(_START_METHOD)
        self._connection, child_connection = context.Pipe()
        self.process = context.Process(target=spawn.serve, args=(child_connection,), daemon=True)
        self.process.start()
        child_connection.close()
        self._listener = threading.Thread(target=self._listen, args=(self._connection,), daemon=True)
        self._listener.start()

    def _listen(self, connection: Any) -> None:
        """Forward each message from `connection` to the GUI thread, then None when the worker exits."""
        with suppress(EOFError, OSError):
            while True:
                self._message_received.emit(connection, connection.recv())
        self._message_received.emit(connection, None)

    def _dispatch_next_job(self) -> None:
        if self._running_job is None and self._queue:
            if self.process is None:
                self._start_worker()
            self._running_job = self._queue.pop(0)
            self._send(self._running_job.request)
        self.changed.emit()

    def _on_message(self, connection: object, message: object) -> None:
        """Process a worker message on the GUI thread, ignoring those from a killed worker's connection."""
        if connection is not self._connection:
            return
        if isinstance(message, messages.ProgressUpdate):
            if self.list_jobs():
                self.progressed.emit(message.stage, message.fraction)
            return
        job, self._running_job = self._running_job, None
        self._cancel_timer.stop()
        if not isinstance(message, messages.Response):
            self._kill_worker()
            message = messages.Response(error=CfciError(_WORKER_DIED_MESSAGE))
        try:
            if job is None or job.cancelled:
                return
            if message.error is None:
                job.on_success(message.value)
            elif isinstance(message.error, CfciError):
                job.on_error(message.error)
            else:
                job.on_error(
                    CfciError("The job failed with an unexpected error. See the log file for details.")
                )
                raise message.error
        finally:
            self._dispatch_next_job()

    def _kill_worker(self) -> None:
        if self.process is not None and self._listener is not None:
            self.process.kill()
            self.process.join()
            self._listener.join()
            self._connection.close()
            self.process.close()
        self.process = self._connection = self._running_job = None

    def _restart_worker(self) -> None:
        self._kill_worker()
        self._dispatch_next_job()

    def close(self) -> None:
        """Discard all jobs and kill the worker process."""
        self._queue.clear()
        self._cancel_timer.stop()
        self._kill_worker()
