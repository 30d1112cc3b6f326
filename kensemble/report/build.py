"""The report of a build."""

from rich.text import Text

from kensemble._utils.formatting import format_count, format_items
from kensemble.commands.build_report import BuildRecord, SegmentRecord
from kensemble.report.terminal import (
    Cell,
    Renderables,
    ReportTable,
    collapse_by_weight,
    format_byte_count,
    format_number,
    format_score,
    make_text,
    render_heading,
    render_notes,
    render_output_line,
)

_PREVIEW_COLUMN_COUNT = 4
_PREVIEW_CELL_WIDTH = 40


def render_build(record: BuildRecord, is_recorded: bool = True) -> Renderables:
    for segment in record.segments:
        yield from _render_segment(record, segment)
        yield Text()
    if record.left_out:
        yield make_text(f"Left out: {format_items(record.left_out, 10)}", "dim")
    if record.score:
        score = record.score
        yield Text.assemble(
            make_text(f"{score.metric} "),
            (f"{format_score(score.held_out)} held out", "bold"),
            (f", {format_score(score.in_sample)} in sample, on {format_count(score.rows, 'OOF row')}", "dim"),
        )
    if record.summary.header:
        yield from _render_output_summary(record)
    if record.oof_output:
        yield render_output_line(record.oof_output, ": the held-out predictions")
    yield from render_notes(record.notes)
    stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in record.seconds.items() if seconds)
    subject = f"Run {record.id}" if is_recorded and record.output is not None else "It"
    yield make_text(f"{subject} took {sum(record.seconds.values()):.2f} s ({stages})", "dim")


def _render_output_summary(record: BuildRecord) -> Renderables:
    summary = record.summary
    shape = f"{format_count(summary.rows, 'row')} x {format_count(len(summary.header), 'column')}"
    if record.output is None:
        yield Text.assemble(("In memory", "green"), f": {shape}")
    else:
        yield render_output_line(record.output, f": {shape}, {format_byte_count(summary.bytes)}")
    if summary.mean is not None:
        low, mean, high = map(format_number, (summary.low, summary.mean, summary.high))
        yield make_text(f"  min {low}, mean {mean}, max {high}")
    for row in (summary.header, *summary.preview):
        cells = [_truncate_cell(cell) for cell in row[:_PREVIEW_COLUMN_COUNT]]
        if len(row) > _PREVIEW_COLUMN_COUNT:
            cells.append("...")
        yield make_text("  " + ",".join(cells), "dim")


def _truncate_cell(cell: str) -> str:
    return cell if len(cell) <= _PREVIEW_CELL_WIDTH else f"{cell[:_PREVIEW_CELL_WIDTH]}..."


def _render_segment(record: BuildRecord, segment: SegmentRecord) -> Renderables:
    sources = sorted(segment.sources, key=lambda source: -abs(source.weight or 0))
    normalizers = [" > ".join(source.normalize) for source in sources]
    have_same_normalizers = len(set(normalizers)) == 1
    steps = [record.combine, *record.postprocess]
    if have_same_normalizers and normalizers[0]:
        steps.insert(0, normalizers[0])
    title = f"Segment {segment.name}" if len(record.segments) > 1 else record.variant or "Blend"
    yield render_heading(title, f"{format_count(segment.rows, 'row')}, {' > '.join(steps)}")
    if segment.learned:
        yield make_text(f"Learned: {segment.learned}")

    similarity_header = "agreement" if sources[0].low is None else "corr"
    rows: list[list[Cell]] = [
        [
            make_text(source.name, "dim" if source.weight == 0 else ""),
            format_number(source.weight, ".4f"),
            format_number(source.lb, ".6g"),
            format_number(source.low),
            format_number(source.high),
            format_number(source.correlation, ".4f"),
            "" if have_same_normalizers else source_normalizers,
            " ".join(filter(None, (source.note, source.url))),
        ]
        for source, source_normalizers in zip(sources, normalizers)
    ]
    header = ["source", "weight", "lb", "min", "max", similarity_header, "normalize", "note"]
    yield collapse_by_weight(ReportTable(header, rows, ("normalize", "note")), [source.weight for source in sources])
    column_weights = {source.name: source.column_weights for source in sources if source.column_weights}
    if column_weights:
        columns = list(next(iter(column_weights.values())))[:_PREVIEW_COLUMN_COUNT]
        rows = [
            [name, *(format_number(weights[column], ".4f") for column in columns)]
            for name, weights in column_weights.items()
        ]
        yield collapse_by_weight(
            ReportTable(["weight by column", *columns], rows), [source.weight for source in sources]
        )
    if segment.sampled < segment.rows:
        yield make_text(f"{similarity_header}: with the blend, on {segment.sampled:,} evenly spaced rows", "dim")
