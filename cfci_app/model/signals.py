"""Change notification for the model."""

from collections.abc import Callable, Iterable
from typing import ClassVar

from psygnal import SignalGroupDescriptor, SignalInstance


class Evented:
    """Base class for dataclasses with one signal per field: `events.<field>` emits the new value.

    Field values must be replaced, never mutated in place, because only assignment emits a signal.
    """

    events: ClassVar[SignalGroupDescriptor] = SignalGroupDescriptor()

    def get_signals(self, *fields: str) -> list[SignalInstance]:
        """Return the change signals of the named `fields`."""
        return [self.events[field] for field in fields]


class Subscription:
    """Connection of a callback to a changing set of signals, active while the subscription is referenced.

    Args:
        get_signals: Returns the signals to observe. It is called again after every emission, so the set can
            follow the open case.
        callback: Called without arguments whenever one of the signals is emitted.
    """

    def __init__(
        self, get_signals: Callable[[], Iterable[SignalInstance]], callback: Callable[[], object]
    ) -> None:
        self._get_signals, self._callback = get_signals, callback
        self._connected: set[SignalInstance] = set()
        self.reconnect()

    def reconnect(self) -> None:
        """Call `get_signals` again and update the connections to match."""
        current_signals = set(self._get_signals())
        for signal in self._connected - current_signals:
            signal.disconnect(self._on_signal)
        for signal in current_signals - self._connected:
            signal.connect(self._on_signal, check_nargs=False, max_args=0)
        self._connected = current_signals

    def cancel(self) -> None:
        """Disconnect from all signals permanently."""
        self._get_signals = list
        self.reconnect()

    def _on_signal(self) -> None:
        self.reconnect()
        self._callback()
