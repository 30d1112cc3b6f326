"""A progress bar on stderr, which appears only after a delay so that quick commands do not flicker."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock, Timer
from typing import Any

from kensemble._utils.progress import listen_to_progress
from kensemble.report.terminal import create_console, escape_control_characters

_DISPLAY_DELAY_SECONDS = 0.7


class _DelayedProgressBar:
    def __init__(self) -> None:
        self._state = ("Reading", 0, 1)
        self._display: Any = None
        self._lock = Lock()

    def update(self, task: str, completed: int, total: int) -> None:
        with self._lock:
            self._state = (task, completed, total)
            if self._display:
                description = escape_control_characters(task)
                self._display.reset(0, description=description, completed=completed, total=total if total > 1 else None)

    def start(self) -> None:
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        columns = [TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()]
        display = Progress(*columns, console=create_console(sys.stderr), transient=True, refresh_per_second=5)
        display.add_task("")
        with self._lock:
            self._display = display
        self.update(*self._state)
        display.start()

    def stop(self) -> None:
        if self._display:
            self._display.stop()


@contextmanager
def show_progress_bar() -> Iterator[None]:
    """Display the progress reported inside the block, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    bar = _DelayedProgressBar()
    timer = Timer(_DISPLAY_DELAY_SECONDS, bar.start)
    timer.start()
    try:
        with listen_to_progress(bar.update):
            yield
    finally:
        timer.cancel()
        timer.join()
        bar.stop()
