"""Background work that must not block the GUI thread: thread pools and the worker process."""
