"""The reports of the `runs` command."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.text import Text

from kensemble._utils.formatting import format_count
from kensemble.commands.runs import RunRecord
from kensemble.ledger.runs import RunRow
from kensemble.ledger.submissions import SubmissionRow
from kensemble.report.terminal import (
    MAX_LISTED_SOURCES,
    Cell,
    Collapsible,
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

if TYPE_CHECKING:
    from kensemble.commands.restore import RestoreRecord


def format_recipe_value(value: Any) -> str:
    """Format a value from a stored recipe on one line."""
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _format_minute(timestamp: str) -> str:
    return timestamp[:16].replace("T", " ")


def render_run_list(runs: Sequence[RunRow]) -> Renderables:
    if not runs:
        yield make_text("No runs yet; `kensemble build` records one.")
        return
    has_several_registries = len({run.registry for run in runs}) > 1
    has_several_metrics = len({run.metric for run in runs} - {None}) > 1
    rows: list[list[Cell]] = [
        [
            make_text(run.id, "bold"),
            _format_minute(run.time),
            run.registry if has_several_registries else "",
            f"{run.variant}: {run.combine}" if run.variant else run.combine,
            str(run.sources),
            (run.metric or "") if has_several_metrics else "",
            format_score(run.score),
            format_number(run.public, ".8g"),
            format_number(run.private, ".8g"),
            run.note or "",
        ]
        for run in runs
    ]
    header = ["run", "time (UTC)", "registry", "blend", "sources", "metric", "held out", "public", "private", "note"]
    yield ReportTable(header, rows, ("registry", "blend", "metric", "note"))


def render_run(record: RunRecord) -> Renderables:
    report = record.report
    recipe = record.snapshot.recipe
    yield from render_run_list([record])
    row_count = format_count(report["summary"]["rows"], "row")
    yield make_text(f"Wrote {record.output}: {row_count}, {format_byte_count(record.bytes)}")
    yield make_text(f"Digest {record.digest}", "dim")
    for segment in report["segments"]:
        yield Text()
        yield render_heading(f"Segment {segment['name']}" if len(report["segments"]) > 1 else "Weights")
        if segment["learned"]:
            yield make_text(f"Learned: {segment['learned']}")
        sources = sorted(segment["sources"], key=lambda source: -abs(source["weight"] or 0))
        rows = [
            [source["name"], format_number(source["weight"], ".4f"), format_number(source["lb"], ".6g")]
            for source in sources
        ]
        yield collapse_by_weight(
            ReportTable(["source", "weight", "lb"], rows), [source["weight"] for source in sources]
        )

    step_rows = [[key, format_recipe_value(value)] for key, value in recipe.items() if key != "sources"]
    source_rows = [[f"source {name}", format_recipe_value(config)] for name, config in recipe["sources"].items()]
    recipe_table = ReportTable(["recipe", "as resolved"], step_rows + source_rows, ("as resolved",))
    digest_table = ReportTable(
        ["input or plugin", "digest"], list(record.snapshot.collect_digests().items()), ("digest",)
    )
    yield Text()
    if len(source_rows) > MAX_LISTED_SOURCES:
        yield recipe_table.collapse(len(step_rows), f"{len(source_rows):,} sources and their digests")
        yield Collapsible([Text(), digest_table], [])
    else:
        yield from (recipe_table, Text(), digest_table)
    if record.submissions:
        yield Text()
        yield create_submission_table(record.submissions)
    yield from render_notes(report["notes"])
    yield make_text(", ".join(f"{name} {version}" for name, version in report["versions"].items()), "dim")


def create_submission_table(submissions: Sequence[SubmissionRow]) -> ReportTable:
    rows = [
        [
            str(submission.ref or "-"),
            _format_minute(submission.time),
            submission.run or "-",
            submission.status,
            format_number(submission.public, ".8g"),
            format_number(submission.private, ".8g"),
            submission.error or submission.description.partition("[kensemble ")[0].strip(),
        ]
        for submission in submissions
    ]
    header = ["submission", "time (UTC)", "run", "status", "public", "private", "description"]
    return ReportTable(header, rows, ("description",))


def render_restored_run(record: "RestoreRecord") -> Renderables:
    yield render_output_line(record.output, f": the bytes of run {record.id}")
    yield from render_notes(record.notes)
