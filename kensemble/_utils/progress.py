"""Report the progress of long tasks to a listener, so that commands need not print."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ProgressListener = Callable[[str, int, int], None]  # task description, completed amount, total amount

_listener: ContextVar[ProgressListener | None] = ContextVar("progress_listener", default=None)


def report_progress(task: str, completed: int, total: int) -> None:
    listener = _listener.get()
    if listener is not None:
        listener(task, completed, total)


@contextmanager
def listen_to_progress(listener: ProgressListener) -> Iterator[None]:
    """Send the progress reported inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
