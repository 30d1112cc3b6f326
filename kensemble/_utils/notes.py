"""Collect the notes that plugins and the host add to a report, from any thread.

The collector is held in a context variable, like a logging handler, because the public `note()` has no other way to
reach the running command.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import SupportsInt

_MAX_LISTED_SUBJECTS = 4


class NoteCollector:
    """Accumulates notes. Counts with the same subject and text are summed, so many blocks produce one note."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], int | None] = {}
        self._lock = Lock()

    def add(self, subject: str, text: str, count: int | None) -> None:
        with self._lock:
            previous_count = self._counts.get((subject, text)) or 0
            self._counts[subject, text] = None if count is None else previous_count + count

    def format_lines(self) -> list[str]:
        """Return one line for each distinct text and count, prefixed by the subjects that it applies to."""
        subjects_by_message: dict[str, list[str]] = {}
        for (subject, text), count in sorted(self._counts.items()):
            message = text if count is None else f"{text}: {count:,}"
            subjects_by_message.setdefault(message, []).append(subject)
        return [
            f"{_format_subjects(subjects)}: {message}" if any(subjects) else message
            for message, subjects in subjects_by_message.items()
        ]


def _format_subjects(subjects: list[str]) -> str:
    text = ", ".join(subjects[:_MAX_LISTED_SUBJECTS])
    omitted_count = len(subjects) - _MAX_LISTED_SUBJECTS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


# The active collector, and the default subject of notes.
_note_context: ContextVar[tuple[NoteCollector | None, str]] = ContextVar("note_context", default=(None, ""))


def note(text: str, count: SupportsInt | None = None, subject: str | None = None) -> None:
    """Add a line to the report of the running command.

    Parameters
    ----------
    text : str
    count : int, optional
        Summed over calls with the same text, and printed after it. A count of 0 adds no note.
    subject : str, optional
        Printed before the text; by default the source that is being processed.
    """
    collector, default_subject = _note_context.get()
    if collector is not None and count != 0:
        collector.add(default_subject if subject is None else subject, text, None if count is None else int(count))


@contextmanager
def collect_notes(collector: NoteCollector | None = None) -> Iterator[NoteCollector]:
    """Collect the notes made inside the block. They do not reach an enclosing collector."""
    collector = collector or NoteCollector()
    with _set_note_context(collector, _note_context.get()[1]):
        yield collector


@contextmanager
def suppress_notes() -> Iterator[None]:
    """Discard the notes made inside the block."""
    with collect_notes():
        yield


@contextmanager
def set_note_subject(subject: str) -> Iterator[None]:
    """Make `subject` the default subject of the notes made inside the block."""
    with _set_note_context(_note_context.get()[0], subject):
        yield


@contextmanager
def _set_note_context(collector: NoteCollector | None, subject: str) -> Iterator[None]:
    token = _note_context.set((collector, subject))
    try:
        yield
    finally:
        _note_context.reset(token)
