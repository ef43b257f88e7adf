"""Exception hook that logs unhandled exceptions and reports them to the user."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from types import TracebackType

from cfci_app.storage import paths
from cfci_core.errors import CfciError


def install_exception_hook(show_message: Callable[[str], object]) -> None:
    """Install a `sys.excepthook` that displays unhandled exceptions.

    A `CfciError` is only displayed. Any other exception is also written, with its traceback, to the
    rotating log file.

    Args:
        show_message: Called with the text to display.
    """
    logger, log_path = logging.getLogger("cfci"), paths.get_log_path()
    with suppress(OSError):
        log_path.parent.mkdir(parents=True, exist_ok=True)
        handler = RotatingFileHandler(log_path, maxBytes=2**20, backupCount=1, encoding="utf-8", delay=True)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger.addHandler(handler)

    def handle_exception(
        exc_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, CfciError):
            show_message(str(error))
            return
        logger.error("Unexpected error", exc_info=(exc_type, error, traceback))
        summary = (str(error).strip().splitlines() or [""])[-1]
        show_message(
            f"Something unexpected went wrong: {exc_type.__name__}: {summary}\n\n"
            f"The details are in {log_path}"
        )

    sys.excepthook = handle_exception
