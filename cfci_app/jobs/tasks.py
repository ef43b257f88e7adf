"""Thread pools whose callbacks run on the GUI thread."""

from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from PySide6.QtCore import QObject, Qt, Signal

from cfci_core.errors import CfciError


@dataclass(frozen=True)
class PendingTask[T]:
    """Awaitable operation for a coroutine that `TaskRunner.start` drives."""

    begin: Callable[[Callable[[T], object], Callable[[CfciError], object]], object]
    """Starts the operation. It takes a success and an error callback, one to be called on the GUI thread."""

    def __await__(self) -> Generator[PendingTask[T], T, T]:
        return (yield self)


class TaskRunner(QObject):
    """Runner of functions on a compute thread pool or on a single file thread."""

    failed = Signal(str)
    """Emitted for a `CfciError` that has no error callback. Any other exception is a bug, and is raised."""
    _finished = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self._compute_executor = ThreadPoolExecutor(3, "task")
        self._file_executor = ThreadPoolExecutor(1, "files")
        self._callbacks: dict[
            Future, tuple[Callable[[Any], object] | None, Callable[[CfciError], object] | None]
        ] = {}
        self._finished.connect(self._on_finished, Qt.ConnectionType.QueuedConnection)

    @property
    def is_busy(self) -> bool:
        """Whether any task has yet to deliver its outcome."""
        return bool(self._callbacks)

    def run[T](
        self,
        function: Callable[[], T],
        on_success: Callable[[T], object] | None = None,
        on_error: Callable[[CfciError], object] | None = None,
        *,
        in_order: bool = False,
    ) -> None:
        """Run `function` on a background thread, and deliver its outcome on the GUI thread.

        Args:
            function: Called without arguments. It must not access widgets or the live model.
            on_success: Called with the return value.
            on_error: Called with a `CfciError` if `function` raises. Defaults to emitting `failed`.
            in_order: Run on the file thread, whose tasks run in submission order and complete before `close`
                returns. Use it for file access.
        """
        future = (self._file_executor if in_order else self._compute_executor).submit(function)
        self._callbacks[future] = on_success, on_error
        future.add_done_callback(self._finished.emit)

    def run_async[T](self, function: Callable[[], T], *, in_order: bool = False) -> PendingTask[T]:
        """Return an awaitable that passes `function` and `in_order` to `run`, and yields the return value."""
        return PendingTask(partial(self.run, function, in_order=in_order))

    def start(self, coroutine: Coroutine[PendingTask, Any, None]) -> None:
        """Run `coroutine` on the GUI thread, returning to the event loop whenever it awaits."""

        def resume(send_or_throw: Callable[[Any], PendingTask], value: object) -> None:
            try:
                pending = send_or_throw(value)
            except StopIteration:
                return
            except CfciError as error:
                self.failed.emit(str(error))
            else:
                pending.begin(partial(resume, coroutine.send), partial(resume, coroutine.throw))

        resume(coroutine.send, None)

    def _on_finished(self, future: Future) -> None:
        """Pass the outcome of `future` to its callbacks, unless the runner has been closed."""
        if future not in self._callbacks:
            return
        on_success, on_error = self._callbacks.pop(future)
        try:
            value = future.result()
        except CfciError as error:
            on_error(error) if on_error else self.failed.emit(str(error))
        except Exception:
            if on_error:
                on_error(CfciError("The task failed with an unexpected error. See the log file for details."))
            raise
        else:
            if on_success:
                on_success(value)

    def wait_for_files(self) -> None:
        """Block until all tasks submitted to the file thread have finished."""
        self._file_executor.submit(lambda: None).result()

    def close(self) -> None:
        """Drop all callbacks, cancel queued compute tasks, and wait for the remaining tasks."""
        self._callbacks.clear()
        self._compute_executor.shutdown(cancel_futures=True)
        self._file_executor.shutdown()
