"""The report of a drafted registry."""

from kensemble._utils.formatting import format_count
from kensemble.commands.init import InitRecord
from kensemble.report.terminal import Renderables, make_text


def render_init(record: InitRecord) -> Renderables:
    for line in record.text.splitlines()[1:]:
        if line.startswith("# CHECK"):
            yield make_text(line, "yellow")
        else:
            yield make_text(line, "dim" if line.startswith("#") else "")
    yield make_text(f"\nWrote {record.output} with {format_count(len(record.sources), 'source')}.", "green")
    if record.doubts:
        yield make_text(f"Look at the {format_count(len(record.doubts), 'line')} marked CHECK.", "yellow")
    yield make_text("Next: " + ", then ".join(f"kensemble {command} {record.output}" for command in record.commands))
