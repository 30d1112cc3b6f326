"""The report of the `pseudo-label` command."""

from kensemble._utils.formatting import format_count
from kensemble.commands.pseudo_label import PseudoLabelRecord
from kensemble.report.terminal import (
    Renderables,
    ReportTable,
    make_text,
    render_heading,
    render_notes,
    render_output_line,
)


def render_pseudo_labels(record: PseudoLabelRecord) -> Renderables:
    yield render_heading("Pseudo-labels", f"{record.criterion}, of {format_count(record.test_rows, 'test row')}")
    if record.folds:
        yield ReportTable(["fold", "rows"], [[fold.fold, f"{fold.rows:,}"] for fold in record.folds])
    if record.counts:
        yield ReportTable(["class", "rows"], [[name, f"{count:,}"] for name, count in record.counts.items()])
    yield make_text(f"Selected {format_count(record.rows, 'row')}.", "bold")
    if record.folds:
        yield make_text("Add the rows of each fold to the training data of the model that is validated on that fold.")
    if record.held_out_accuracy is not None:
        yield make_text(f"Of the OOF rows with that confidence, {record.held_out_accuracy:.1%} get the correct label.")
    yield from render_notes(record.notes)
    yield render_output_line(record.output)
