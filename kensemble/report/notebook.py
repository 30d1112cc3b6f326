"""Convert a report to plain text, or to an HTML fragment for a notebook cell."""

import io
from collections.abc import Iterable
from html import escape
from typing import Any

from rich.console import Console, Group

from kensemble.report.page import StyledSpans, convert_to_elements
from kensemble.report.terminal import flatten_report

_TEXT_WIDTH = 120
# Inline styles, because a style sheet would affect the whole notebook. The colours suit light and dark themes.
_CSS_BY_STYLE = {
    "bold": "font-weight:600",
    "dim": "opacity:.65",
    "cyan": "color:#1e88c7",
    "green": "color:#2a9d52",
    "yellow": "color:#b97a00",
    "red": "color:#d9453a",
}
_CSS_ALIGNMENT = {"text": "left", "number": "right"}


def render_text(renderables: Iterable[Any]) -> str:
    buffer = io.StringIO()
    console = Console(file=buffer, width=_TEXT_WIDTH, color_system=None, force_jupyter=False, markup=False)
    console.print(Group(*renderables), crop=False)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines()).rstrip()


def render_html(renderables: Iterable[Any]) -> str:
    fragments = []
    for element in convert_to_elements(flatten_report(renderables, show_all=False)):
        if element["kind"] == "table":
            fragments.append(_render_table(element))
        else:
            fragments.append(f'<div style="white-space:pre-wrap;margin:.3em 0">{_render_spans(element["spans"])}</div>')
    # These classes stop MathJax from typesetting a name that contains "$".
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(fragments)}</div>'


def _render_table(element: dict[str, Any]) -> str:
    def render_row(tag: str, cells: list[StyledSpans]) -> str:
        html_cells = [
            f'<{tag} style="text-align:{_CSS_ALIGNMENT[alignment]}">{_render_spans(cell)}</{tag}>'
            for alignment, cell in zip(element["align"], cells)
        ]
        return f"<tr>{''.join(html_cells)}</tr>"

    header = render_row("th", element["header"])
    body = "".join(render_row("td", cells) for cells in element["rows"])
    return f'<table style="margin-left:0"><thead>{header}</thead><tbody>{body}</tbody></table>'


def _render_spans(spans: StyledSpans) -> str:
    fragments = []
    for text, style in spans:
        css = ";".join(_CSS_BY_STYLE[name] for name in style.split() if name in _CSS_BY_STYLE)
        fragments.append(f'<span style="{css}">{escape(text)}</span>' if css else escape(text))
    return "".join(fragments)
