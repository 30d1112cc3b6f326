"""The report of the differences between two runs."""

from collections.abc import Callable
from typing import Any

from rich.text import Text

from kensemble._utils.formatting import format_count
from kensemble.commands.diff import Change, DiffRecord
from kensemble.report.runs import format_recipe_value
from kensemble.report.terminal import Renderables, ReportTable, format_number, format_score, make_text, render_notes


def render_diff(record: DiffRecord) -> Renderables:
    sections: list[tuple[str, list[Change], Callable[[Any], str]]] = [
        ("scores", record.scores, format_score),
        ("recipe", record.recipe, format_recipe_value),
        ("changed files", record.inputs, lambda digest: digest[-8:]),
        ("weights", record.weights, lambda weight: format_number(weight, ".4f")),
    ]
    for title, changes, format_value in sections:
        if changes:
            rows = [[change.key, format_value(change.before), format_value(change.after)] for change in changes]
            yield ReportTable([title, record.before, record.after], rows, (record.before, record.after))
            yield Text()
    if not record.recipe:
        yield make_text("The recipes are the same.")
    difference = record.predictions
    if difference:
        yield make_text(f"Predictions: {difference.changed:,} of {format_count(difference.rows, 'row')} differ")
        if difference.changed and difference.mean is not None:
            yield make_text(
                f"  by {format_number(difference.mean)} on average and {format_number(difference.largest)} at most; "
                f"correlation {format_number(difference.correlation, '.5f')}, "
                f"of ranks {format_number(difference.rank_correlation, '.5f')}"
            )
    yield from render_notes(record.notes)
