"""The report of a check that found no problem."""

from kensemble.commands.check import CheckRecord
from kensemble.report.terminal import Renderables, make_text, render_notes


def render_check(record: CheckRecord) -> Renderables:
    yield from map(make_text, record.checked)
    yield from render_notes(record.notes)
    yield make_text("No problems found.", "green")
