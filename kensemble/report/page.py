"""Render a report as one self-contained HTML page: its terminal tables, then its figures."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from kensemble import __version__
from kensemble._utils.progress import report_progress
from kensemble.commands.outputs import get_registry_directory, iter_registry_inputs
from kensemble.exceptions import KensembleError
from kensemble.ledger.backups import check_output_path, open_output
from kensemble.registry.resolver import RegistryLike
from kensemble.report.terminal import Cell, ReportTable, escape_control_characters, flatten_report, make_text

StyledSpans = list[tuple[str, str]]  # text fragments, each with its CSS classes


def check_page_path(path: Path, registry: RegistryLike) -> None:
    """Require an .html name, also at a symlink's target, so that a typo cannot overwrite predictions."""
    if any(candidate.suffix.lower() not in (".html", ".htm") for candidate in (path, path.resolve())):
        raise KensembleError(f"cannot write {path}: a page's name must end in .html")
    if path.is_dir():
        raise KensembleError(f"cannot write {path}: it is a directory")
    check_output_path(path, iter_registry_inputs(registry))


def render_page(record: Any, render: Callable[[Any], Iterable[Any]]) -> str:
    """Return the HTML page of `record`, whose terminal report is `render(record)`."""
    from jinja2 import Environment, StrictUndefined

    from kensemble.report.figures.catalog import create_figures
    from kensemble.report.figures.style import apply_figure_style, encode_data_url

    report_progress("Drawing figures", 0, 1)
    with apply_figure_style():
        figures = [
            {
                "title": escape_control_characters(figure.title),
                "caption": escape_control_characters(figure.caption),
                "url": encode_data_url(figure.figure),
            }
            for figure in create_figures(record)
        ]
    source = resources.files("kensemble.report").joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    return template.render(
        kind=type(record).__name__.removesuffix("Record").lower(),
        version=__version__,
        elements=list(convert_to_elements(flatten_report(render(record), show_all=True))),
        figures=figures,
    )


def write_page(record: Any, path: Path, render: Callable[[Any], Iterable[Any]], registry: RegistryLike) -> Any:
    """Write the page; return `record`, with a note if the file at `path` was backed up."""
    check_page_path(path, registry)
    with open_output(path, iter_registry_inputs(registry), get_registry_directory(registry)) as output:
        output.file.write(render_page(record, render).encode())
    return replace(record, notes=[*record.notes, *output.back_up_target()])


def convert_to_elements(renderables: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Convert tables and lines of text to template data. Other renderables are terminal plots, and are skipped."""
    console = Console()  # only resolves style names

    def convert_to_spans(cell: Cell) -> StyledSpans:
        text = cell if isinstance(cell, Text) else make_text(cell)
        segments = Text().append_text(text).render(console)  # appending turns the base style into a span
        return [(segment.text, str(segment.style or "").replace("none", "")) for segment in segments if segment.text]

    for renderable in renderables:
        if isinstance(renderable, ReportTable):
            columns = [0, *renderable.find_populated_columns()]
            yield {
                "kind": "table",
                "align": ["text" if renderable.is_text_column(index) else "number" for index in columns],
                "header": [convert_to_spans(renderable.header[index]) for index in columns],
                "rows": [[convert_to_spans(row[index]) for index in columns] for row in renderable.rows],
            }
        elif isinstance(renderable, Text | str):
            spans = convert_to_spans(renderable)
            if spans:
                yield {"kind": "heading" if spans[0][1] == "bold cyan" else "line", "spans": spans}
