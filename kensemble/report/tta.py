"""The report of the `tta` command."""

from rich.text import Text

from kensemble._utils.formatting import format_count
from kensemble.commands.tta import BudgetRecord, SegmentDrawAnalysis, TtaRecord
from kensemble.diagnostics.draw_analysis import DrawAnalysis, ErrorSummary
from kensemble.report.terminal import (
    Cell,
    Renderables,
    ReportTable,
    format_number,
    format_score,
    format_segment_name,
    make_text,
    render_heading,
    render_notes,
    render_output_line,
)

_LISTED_DRAW_COUNTS = (1, 2, 3, 5, 10, 20, 50, 100, 200, 400, 700)


def render_tta(record: TtaRecord) -> Renderables:
    for segment in record.parts:
        yield render_heading(format_segment_name(segment.side, segment.segment), format_count(segment.rows, "row"))
        yield _create_overview_table(record, segment)
        if segment.sources[0].scores:
            yield make_text(f"mean, gmean, median: {record.metric} with the draws reduced that way", "dim")
        tolerance = f"{100 * record.tolerance:g}%"
        yield make_text(f"required: draws per model for a standard error of {tolerance} of the std between rows", "dim")
        if any(analysis.enough_for_score for analysis in segment.sources):
            yield make_text("plateau: draws from which the score keeps 90% of the total gain over one draw", "dim")
        yield Text()
        yield make_text("Relative standard error (RSE) by draw count: its mean, std and max over rows", "bold")
        yield _create_convergence_table(segment)
        yield Text()
        if segment.sources[0].signal:
            yield make_text("Spread, and its rank correlation with the error", "bold")
            yield _create_correlation_table(segment)
        else:
            yield make_text("Spread", "bold")
            yield _create_spread_table(segment)
        yield Text()
    if record.budget:
        yield from _render_budget(record.budget)
    yield from render_notes(record.notes)


def _format_percent(value: float) -> str:
    if value >= 10:
        return format_number(value, ".0%")
    return format_number(value, ".1%" if value >= 0.01 else ".2%")


def _format_draw_count(analysis: DrawAnalysis) -> str:
    maximum = f"{analysis.models} x {analysis.draws:,}" if analysis.models > 1 else f"{analysis.draws:,}"
    if analysis.fewest_draws == analysis.models * analysis.draws:
        return maximum
    return f"{analysis.fewest_draws:,} to {maximum}"


def _create_overview_table(record: TtaRecord, segment: SegmentDrawAnalysis) -> ReportTable:
    select_best = max if record.higher_is_better else min
    rows = []
    for analysis in segment.sources:
        best_score = select_best((score for score in analysis.scores.values() if score is not None), default=None)
        has_enough_draws = analysis.enough is not None and analysis.enough <= analysis.draws
        cells: list[Cell] = [analysis.source, _format_draw_count(analysis)]
        for score in analysis.scores.values():
            cells.append(make_text(format_score(score), "bold" if score == best_score else ""))
        cells.append(make_text(format_number(analysis.enough, ","), "green" if has_enough_draws else "yellow"))
        cells.append(format_number(analysis.enough_for_score, ","))
        rows.append(cells)
    return ReportTable(["source", "draws", *segment.sources[0].scores, "required", "plateau"], rows)


def _format_error_summary(errors: ErrorSummary | None) -> list[Cell]:
    if errors is None:
        return ["-"] * 3
    return [
        _format_percent(errors.mean),
        make_text(_format_percent(errors.spread), "dim"),
        make_text(_format_percent(errors.worst), "dim"),
    ]


def _create_convergence_table(segment: SegmentDrawAnalysis) -> ReportTable:
    rows: list[list[Cell]] = [
        [
            Text.assemble(make_text(analysis.source, "dim" if point.draws > 1 else ""), f" x {point.draws:,}"),
            *_format_error_summary(point.rse_mean),
            *_format_error_summary(point.rse_std),
            format_score(point.score),
        ]
        for analysis in segment.sources
        for point in analysis.convergence
        if point.draws in (*_LISTED_DRAW_COUNTS, analysis.draws)
    ]
    return ReportTable(["source x draws", "RSE(mean)", "std", "max", "RSE(std)", "std", "max", "score"], rows)


def _create_spread_table(segment: SegmentDrawAnalysis) -> ReportTable:
    rows = [
        [analysis.source, *(format_number(value, "#.3g") for value in analysis.spread.values())]
        for analysis in segment.sources
    ]
    return ReportTable(["source", *segment.sources[0].spread], rows)


def _create_correlation_table(segment: SegmentDrawAnalysis) -> ReportTable:
    rows: list[list[Cell]] = []
    for analysis in segment.sources:
        for index, (name, correlation) in enumerate(analysis.signal.items()):
            low, high = correlation.interval
            if low > 0:
                verdict = make_text("more error", "green")
            else:
                verdict = make_text("less error" if high < 0 else "unclear", "dim")
            rows.append(
                [
                    Text.assemble(make_text(analysis.source, "dim" if index else ""), f" {name}"),
                    format_number(analysis.spread[name], "#.3g"),
                    format_number(correlation.alone, "+.3f"),
                    make_text(format_number(correlation.beyond_mean, "+.3f"), "bold"),
                    f"{low:+.3f} to {high:+.3f}" if low <= high else "-",
                    verdict,
                ]
            )
    return ReportTable(["spread", "mean", "corr", "partial corr", "95% interval", "predicts"], rows, ["predicts"])


def _render_budget(budget: BudgetRecord) -> Renderables:
    yield render_heading(
        "Budget", f"{format_count(budget.draws, 'more draw')} of each source, on the {budget.side} rows"
    )
    rows: list[list[Cell]] = [
        [
            name,
            f"{summary.rows_given:,}",
            f"{summary.most:,}",
            *(format_number(error, "#.4g") for error in (summary.error_now, summary.error_even, summary.error_shared)),
            make_text(format_number(summary.saved, ".1%"), "bold"),
        ]
        for name, summary in budget.sources.items()
    ]
    yield ReportTable(["source", "rows", "max draws", "error now", "uniform", "allocated", "saved"], rows)
    yield make_text("error: root mean square of the rows' standard errors; saved: against a uniform allocation", "dim")
    yield render_output_line(budget.output)
