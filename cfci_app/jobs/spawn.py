"""Entry point of the worker process.

It is a separate module so that neither process imports the other's libraries.
"""

__lazy_modules__ = ["cfci_app.jobs.worker"]

import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from cfci_app.jobs.worker import Worker
from cfci_core.memory import freeze_imported_objects


def _exit_with_parent() -> None:
    """Block until the parent process exits, then terminate this process."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def serve(connection: Connection) -> None:
    """Import the worker and handle requests from `connection` until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    with freeze_imported_objects():
        worker = Worker(connection)  # imports torch
    with suppress(EOFError, ConnectionError):
        worker.serve()
