"""The report of the `sources` command."""

from collections.abc import Mapping
from typing import Any

from kensemble._utils.formatting import format_count
from kensemble.commands.sources import SourcesRecord
from kensemble.report.terminal import (
    MAX_LISTED_SOURCES,
    Cell,
    Renderables,
    ReportTable,
    choose_score_format,
    format_number,
    format_score,
    make_text,
    render_heading,
    render_notes,
)

_COLLAPSED_ROW_COUNT = 20
_MAX_PARAMS_WIDTH = 48


def render_sources(record: SourcesRecord) -> Renderables:
    source_count = len({row.name for row in record.rows})
    detail = format_count(record.total, "source")
    if source_count < record.total:
        detail = f"{source_count:,} of {detail}"
    if any(row.score is not None for row in record.rows):
        detail += f", by OOF {record.metric} ({'higher' if record.higher_is_better else 'lower'} is better)"
    yield render_heading("Sources", detail)
    if record.rows:
        table = _create_table(record)
        if len(record.rows) > MAX_LISTED_SOURCES:
            hidden = record.rows[_COLLAPSED_ROW_COUNT:]
            scores = [row.score for row in hidden if row.score is not None]
            score_range = f", scoring {format_score(min(scores))} to {format_score(max(scores))}" if scores else ""
            yield table.collapse(_COLLAPSED_ROW_COUNT, f"{len(hidden):,} more sources{score_range}")
        else:
            yield table
    yield from render_notes(record.notes)


def _create_table(record: SourcesRecord) -> ReportTable:
    score_format = choose_score_format(row.score for row in record.rows)
    has_segments = len({row.segment for row in record.rows}) > 1
    has_mixed_sides = len({tuple(row.sides) for row in record.rows}) > 1
    rows: list[list[Cell]] = [
        [
            row.name,
            row.segment if has_segments else "",
            make_text(format_number(row.score, score_format), "bold"),
            format_number(row.lb, ".6g"),
            format_number(row.cost, ".6g"),
            (row.date or "")[:10],
            "+".join(row.sides) if has_mixed_sides else "",
            ", ".join(row.tags),
            _format_params(row.params),
        ]
        for row in record.rows
    ]
    header = ["source", "segment", "score", "lb", "cost", "date", "files", "tags", "params"]
    return ReportTable(header, rows, ("segment", "files", "tags", "params"))


def _format_params(params: Mapping[str, Any]) -> str:
    text = " ".join(f"{name}={value}" for name, value in params.items())
    return text if len(text) <= _MAX_PARAMS_WIDTH else f"{text[: _MAX_PARAMS_WIDTH - 3]}..."
