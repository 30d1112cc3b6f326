"""The report of the `prune` command."""

from kensemble._utils.formatting import format_count
from kensemble.commands.prune import PruneRecord
from kensemble.report.terminal import (
    Cell,
    Renderables,
    ReportTable,
    choose_score_format,
    format_number,
    make_text,
    render_heading,
    render_notes,
    render_output_line,
)

_MAX_LISTED_ADDITIONS = 3


def render_pruning(record: PruneRecord) -> Renderables:
    direction = "higher" if record.higher_is_better else "lower"
    detail = f"held-out {record.metric} ({direction} is better) of {record.combine} on {record.scored_rows:,} rows"
    yield render_heading("Prune", detail)
    yield _create_table(record)
    total_count = record.rows[-1].size
    yield make_text(f"Keep {len(record.sources):,} of {format_count(total_count, 'source')}: {record.reason}.", "bold")
    yield make_text(", ".join(record.sources))
    yield from render_notes(record.notes)
    if record.output:
        yield render_output_line(record.output)


def _create_table(record: PruneRecord) -> ReportTable:
    score_format = choose_score_format(row.score for row in record.rows)
    rows: list[list[Cell]] = []
    previous_size = 0
    for row in record.rows:
        is_complete = row is record.rows[-1]
        interval = None if is_complete else row.interval
        rows.append(
            [
                f"all {row.size:,}" if is_complete else str(row.size),
                make_text(format_number(row.score, score_format), "bold" if row.size == len(record.sources) else ""),
                "" if is_complete else format_number(row.gain, f"+{score_format}"),
                " to ".join(format_number(bound, f"+{score_format}") for bound in interval or ()),
                format_number(row.cost, ".6g"),
                _format_additions(row.sources[previous_size:]),
            ]
        )
        previous_size = row.size
    return ReportTable(["sources", "score", "vs all", "95% interval", "cost", "adds"], rows, ("adds",))


def _format_additions(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_LISTED_ADDITIONS else f"{len(names):,} more"
