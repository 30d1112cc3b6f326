"""The report of a frozen blend."""

from kensemble._utils.formatting import format_items
from kensemble.commands.frozen import FreezeRecord, SourceListRecord
from kensemble.report.terminal import (
    Renderables,
    format_byte_count,
    format_score,
    make_text,
    render_notes,
    render_output_line,
)


def render_freeze(record: FreezeRecord) -> Renderables:
    yield render_output_line(record.output, f": {record.combine}, {format_byte_count(record.bytes)}")
    if record.score:
        yield make_text(f"{record.score.metric} {format_score(record.score.held_out)} held out")
    yield make_text(f"`kensemble apply` needs the test predictions of: {', '.join(record.sources)}")
    if record.unused_sources:
        yield make_text(f"Not needed, with weight 0: {format_items(record.unused_sources, 10)}", "dim")
    if record.plugins:
        plugin_names = ", ".join(record.plugins)
        yield make_text(f"It runs only the plugins that you name with --plugins. Loaded here: {plugin_names}")
    yield from render_notes(record.notes)


def render_source_list(record: SourceListRecord) -> Renderables:
    """Yield one name on each line, for a shell loop to read."""
    for name in record.sources:
        text = make_text(name)
        text.no_wrap = True
        text.overflow = "ignore"
        yield text
