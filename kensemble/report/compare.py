"""The report of a comparison, and its export to CSV, Markdown or JSON."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from kensemble._utils.formatting import format_count
from kensemble._utils.serialization import to_json_data
from kensemble.commands.compare.report import BASELINE_NAME, Ablation, CompareRecord, ComparisonRow, describe_baseline
from kensemble.exceptions import KensembleError
from kensemble.report.terminal import (
    MAX_LISTED_SOURCES,
    Cell,
    Collapsible,
    Renderables,
    ReportTable,
    choose_score_format,
    escape_control_characters,
    format_number,
    format_score,
    make_text,
    render_notes,
)

_SCORE_HEADER = ["blend", "held out", "in sample", "gain", "95% interval", "folds won", "sources", "seconds"]
_COLLAPSED_ABLATION_COUNT = 12


def render_comparison(record: CompareRecord) -> Renderables:
    sources = format_count(record.sources, "source")
    row_count = format_count(record.scored_rows, "row")
    header, rows = _create_table(record)
    if record.metric:
        direction = "higher" if record.higher_is_better else "lower"
        description = f" ({direction} is better) of {sources}, on {row_count} in {record.folds} folds"
        yield Text.assemble(make_text(record.metric, "bold cyan"), description)
        if record.ablations:
            yield make_text(f"With all sources: {format_score(record.rows[0].held_out)} held out")
            if len(record.ablations) > 1:  # the final verdict describes a single one in full
                yield _collapse_ablations(ReportTable(header, rows, ["verdict"]), record.ablations)
        else:
            rows[0] = [make_text(cell, "bold") for cell in rows[0]]
            yield ReportTable(header, rows)
            yield make_text(f"gain, folds won: against {describe_baseline(record.baseline)}", "dim")
    else:
        yield Text.assemble(("Rank correlation", "bold cyan"), f" of blends of {sources}, on {row_count}")
        yield ReportTable(header, rows, ("most similar", "least similar"))
    for row in record.rows:
        if row.reason:
            yield make_text(f"{row.name}: does not apply: {row.reason}", "dim")
        elif row.learned and (row is record.rows[0] or row.name in ("auto", BASELINE_NAME)):
            yield make_text(f"{row.name}: {row.learned}", "dim")
    yield from render_notes(record.notes)
    yield Text()
    yield make_text(record.verdict, "bold")
    if record.adopt:
        yield make_text("To adopt it, set in the registry:")
        yield Text()
        # Wrapped lines would not be valid YAML when pasted.
        yield Text(escape_control_characters(record.adopt), "green", no_wrap=True, overflow="ignore")


def format_finished_row(row: ComparisonRow) -> str:
    """Return the line that announces a row while the others are still being fitted."""
    result = "does not apply" if row.reason else f"{format_score(row.held_out)} held out in {row.seconds:.1f} s"
    return escape_control_characters(f"{row.name}: {result}")


def _collapse_ablations(table: ReportTable, ablations: Sequence[Ablation]) -> ReportTable | Collapsible:
    if len(ablations) <= MAX_LISTED_SOURCES:
        return table
    hidden = ablations[_COLLAPSED_ABLATION_COUNT:]
    summary = f"{len(hidden):,} more sources, of which {sum(ablation.gain == 0 for ablation in hidden):,} add exactly 0"
    return table.collapse(_COLLAPSED_ABLATION_COUNT, summary)


def _create_table(record: CompareRecord) -> tuple[list[str], list[list[Cell]]]:
    """Return the header and the cells of the rows that apply."""
    if record.ablations:
        return ["source", "verdict"], [[ablation.name, ablation.verdict] for ablation in record.ablations]
    rows = [row for row in record.rows if row.reason is None]
    if record.metric:
        score_format = choose_score_format(row.held_out for row in rows)
        return _SCORE_HEADER, [_format_scored_row(record, row, score_format) for row in rows]
    header = ["blend", *(row.name for row in rows), f"distance from {rows[0].name}", "most similar", "least similar"]
    return header, [_format_similarity_row(row) for row in rows]


def _format_scored_row(record: CompareRecord, row: ComparisonRow, score_format: str) -> list[Cell]:
    gain = interval = folds_won = ""
    if row.name != record.baseline and row.interval is not None:
        gain = format_number(row.gain, f"+{score_format}")
        interval = " ".join(format_number(bound, f"+{score_format}") for bound in row.interval)
        folds_won = f"{row.folds_won}/{record.folds}"
    return [
        row.name,
        format_number(row.held_out, score_format),
        format_number(row.in_sample, score_format),
        gain,
        interval,
        folds_won,
        str(row.sources_used),
        format_number(row.seconds, ".1f"),
    ]


def _format_similarity_row(row: ComparisonRow) -> list[Cell]:
    cells: list[Cell] = [row.name]
    cells += [format_number(value, ".4f") for value in (row.likeness or {}).values()]
    cells.append(format_number(row.shift))
    for source in (row.nearest, row.furthest):
        cells.append(f"{source[0]} ({source[1]:.3f})" if source else "-")
    return cells


def check_export_path(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".md", ".json"):
        raise KensembleError(f"cannot export to {path}: the name must end in .csv, .md or .json")


def export_comparison(record: CompareRecord, suffix: str) -> str:
    """Return the text of the export file for `suffix`: ".json", ".csv" or ".md"."""
    if suffix == ".json":
        return json.dumps(to_json_data(record), indent=2) + "\n"
    return _export_csv(record) if suffix == ".csv" else _export_markdown(record)


def _export_csv(record: CompareRecord) -> str:
    fields = list(map(_get_ablation_fields, record.ablations)) or [_get_csv_fields(record, row) for row in record.rows]
    rows = [to_json_data(row_fields) for row_fields in fields]
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_escape_formula, rows[0]))
    writer.writerows(map(_escape_formula, row.values()) for row in rows)
    return buffer.getvalue()


def _get_ablation_fields(ablation: Ablation) -> dict[str, object]:
    low, high = ablation.interval or (None, None)
    return {"name": ablation.name, "gain": ablation.gain, "low": low, "high": high, "verdict": ablation.verdict}


def _get_csv_fields(record: CompareRecord, row: ComparisonRow) -> dict[str, object]:
    fields: dict[str, object] = {"name": row.name}
    if record.metric:
        low, high = row.interval or (None, None)
        fields.update(held_out=row.held_out, in_sample=row.in_sample, gain=row.gain, low=low, high=high)
        fields["folds_won"] = row.folds_won
    else:
        for other in record.rows:
            if other.likeness:
                fields[f"like {other.name}"] = (row.likeness or {}).get(other.name)
        fields["distance"] = row.shift
    return fields | {"sources_used": row.sources_used, "seconds": row.seconds, "reason": row.reason}


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    return re.sub(r"^(?=\s*[=+\-@])", "'", escape_control_characters(cell))


def _export_markdown(record: CompareRecord) -> str:
    header, rows = _create_table(record)
    lines = [[_escape_markdown(title) for title in header], ["---", *["---:"] * (len(header) - 1)]]
    lines += [[_escape_markdown(cell) for cell in row] for row in rows]
    paragraphs = ["\n".join(f"| {' | '.join(line)} |" for line in lines)]
    paragraphs += [_escape_markdown(f"{row.name} does not apply: {row.reason}") for row in record.rows if row.reason]
    paragraphs.append(_escape_markdown(record.verdict))
    if record.adopt:
        paragraphs.append(textwrap.indent(escape_control_characters(record.adopt), "    "))
    return "\n\n".join(paragraphs) + "\n"


def _escape_markdown(cell: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", escape_control_characters(str(cell))).replace("\n", " ")
