"""The report of an inspection."""

import math
from collections import Counter

from rich.text import Text

from kensemble._utils.formatting import format_count
from kensemble.commands.inspect import InspectRecord, SegmentInspection, SourceInspection
from kensemble.diagnostics.drift import Drift
from kensemble.diagnostics.findings import Finding
from kensemble.pipeline.bootstrap import GainEstimate
from kensemble.report.matrix import CorrelationMatrix
from kensemble.report.terminal import (
    MAX_LISTED_SOURCES,
    Cell,
    Collapsible,
    Renderables,
    ReportTable,
    choose_score_format,
    format_number,
    format_score,
    format_segment_name,
    make_text,
    render_heading,
    render_notes,
)

_WARNING_KINDS = ("near-duplicates", "differing folds", "drift")  # findings that are not necessarily defects
_COLLAPSED_ROW_COUNT = 6
_COLLAPSED_NAME_COUNT = 4


def render_inspection(record: InspectRecord) -> Renderables:
    for segment in record.parts:
        is_long = len(segment.sources) > MAX_LISTED_SOURCES
        yield render_heading(format_segment_name(segment.side, segment.segment), format_count(segment.rows, "row"))
        yield from _render_sources(record, segment, is_long)
        yield Text()
        details = []
        if segment.sources[0].fold_scores:
            details += [make_text(f"{record.metric} in each fold", "bold"), _create_fold_table(record, segment), Text()]
        # The test side's matrices nearly repeat the OOF side's, so only the HTML page and the JSON have both.
        if len(segment.sources) > 1 and segment.side == record.parts[0].side:
            names = [source.name for source in segment.sources]
            details.append(CorrelationMatrix("Predictions", names, segment.correlation, segment.order))
            if segment.spread_correlation:
                details.append(CorrelationMatrix("Spreads (std)", names, segment.spread_correlation, segment.order))
        yield Collapsible(details, [] if is_long else details)
        yield from _render_ablations(segment, is_long)
    yield from _render_findings(record)
    yield from render_notes(record.notes)


def _sort_sources(record: InspectRecord, segment: SegmentInspection) -> list[SourceInspection]:
    """Sort by score, best first; sources without one by drift, largest first."""

    def get_sort_key(source: SourceInspection) -> float:
        if source.score is None:
            return -source.drift.distance if source.drift else 0.0
        if math.isnan(source.score):
            return math.inf
        return -source.score if record.higher_is_better else source.score

    return sorted(segment.sources, key=get_sort_key)


def _render_sources(record: InspectRecord, segment: SegmentInspection, is_long: bool) -> Renderables:
    sources = _sort_sources(record, segment)
    is_text = "agreement" in segment.correlation
    similarity_header = "agreement" if is_text else "corr"
    score_format = choose_score_format(source.score for source in sources)
    rows: list[list[Cell]] = [
        [
            source.name,
            make_text(format_number(source.score, score_format), "bold"),
            format_number(source.lb, ".6g"),
            *(format_number(value, "#.3g").rstrip(".") for value in (source.low, source.mean, source.high, source.std)),
            format_number(source.likeness, ".3f"),
            format_number(source.move_without, "#.3g"),
            *_format_drift(source.drift),
        ]
        for source in sources
    ]
    metric_name = str(record.metric).partition("(")[0].split()[0]
    header = ["source", metric_name, "lb", "min", "mean", "max", "std", similarity_header, "change"]
    table = ReportTable([*header, "drift", "shift", "scale"], rows)
    if is_long:
        hidden = sources[_COLLAPSED_ROW_COUNT:]
        summary = f"{len(hidden):,} more sources"
        if hidden[0].score is not None:
            summary += f", {metric_name} {format_score(hidden[0].score)} to {format_score(hidden[-1].score)}"
        elif hidden[0].drift:
            summary += f", drift {hidden[0].drift.distance:.3f} at most"
        yield table.collapse(_COLLAPSED_ROW_COUNT, summary)
    else:
        yield table

    legend = []
    if len(sources) > 1:
        measure = "fraction of equal cells" if is_text else "rank correlation"
        legend.append(f"{similarity_header}: the median {measure} with the other sources")
    if any(source.move_without is not None for source in sources):
        legend.append(f"change: the mean absolute change in the blend ({segment.blend}) without the source")
    if sources[0].drift:
        legend.append("drift: the KS distance from the OOF rows; shift, scale: in OOF standard deviations")
    if segment.sampled < segment.rows:
        legend.append(f"Scores, min, max and outliers use every row; the rest a sample of {segment.sampled:,} rows.")
    for line in legend:
        yield make_text(line, "dim")


def _format_drift(drift: Drift | None) -> list[Cell]:
    if drift is None:
        return ["-"] * 3
    format_spec = ".2f" if abs(drift.shift) + drift.scale < 1e3 else ".2g"
    return [
        make_text(f"{drift.distance:.3f}", "yellow" if drift.clear else ""),
        format_number(drift.shift, f"+{format_spec}"),
        format_number(drift.scale, format_spec),
    ]


def _create_fold_table(record: InspectRecord, segment: SegmentInspection) -> ReportTable:
    sources = _sort_sources(record, segment)
    select_best = max if record.higher_is_better else min
    best_scores = [select_best(scores) for scores in zip(*(source.fold_scores for source in sources))]
    score_format = choose_score_format(best_scores)
    rows = []
    for source in sources:
        cells: list[Cell] = [source.name]
        for score, best_score in zip(source.fold_scores, best_scores):
            cells.append(make_text(format_number(score, score_format), "bold green" if score == best_score else ""))
        rows.append(cells)
    return ReportTable(["source", *(f"fold {name}" for name in segment.folds)], rows)


def _render_ablations(segment: SegmentInspection, is_long: bool) -> Renderables:
    gains = {source.name: source.loss_without for source in segment.sources if source.loss_without}
    if not gains:
        return
    yield Text.assemble(
        ("Leaving out each source", "bold"),
        make_text(f"  of {segment.blend}: {format_score(segment.blend_score)} held out"),
    )
    ordered = sorted(gains.items(), key=lambda item: -item[1].value)
    gain_format = "+" + choose_score_format(bound for gain in gains.values() for bound in (gain.low, gain.high))
    rows: list[list[Cell]] = []
    for name, gain in ordered:
        interval = f"{format_number(gain.low, gain_format)} to {format_number(gain.high, gain_format)}"
        rows.append([name, format_number(gain.value, gain_format), interval, _format_verdict(gain)])
    table = ReportTable(["source", "adds", "95% interval", "verdict"], rows, ["verdict"])
    if is_long:
        counts = Counter(_format_verdict(gain).plain for _, gain in ordered[_COLLAPSED_ROW_COUNT:])
        verdicts = ", ".join(f"{verdict} {count:,}" for verdict, count in counts.items())
        yield table.collapse(_COLLAPSED_ROW_COUNT, f"{counts.total():,} more sources ({verdicts})")
    else:
        yield table
    yield Text()


def _format_verdict(gain: GainEstimate) -> Text:
    if gain.low > 0:
        return make_text("helps", "green")
    if gain.high < 0:
        return make_text("hurts", "red")
    return make_text("unclear", "dim")


def _render_findings(record: InspectRecord) -> Renderables:
    yield render_heading("Findings")
    findings = [(segment, finding) for segment in record.parts for finding in segment.findings]
    if not findings:
        yield make_text("Nothing looks wrong.", "green")
        return

    def render_finding(segment: SegmentInspection, finding: Finding, max_name_count: int | None = None) -> Text:
        location = f" ({format_segment_name(segment.side, segment.segment)})" if len(record.parts) > 1 else ""
        listed_names = finding.sources[:max_name_count]
        names = ", ".join(listed_names)
        if len(listed_names) < len(finding.sources):
            names += f" and {len(finding.sources) - len(listed_names):,} more"
        return Text.assemble(
            (finding.kind, "yellow" if finding.kind in _WARNING_KINDS else "bold red"),
            make_text(f"{location}: ", "dim"),
            make_text(names, "bold"),
            make_text(f": {finding.detail}"),
        )

    expanded = [render_finding(*item) for item in findings]
    if all(len(segment.sources) <= MAX_LISTED_SOURCES for segment in record.parts):
        yield from expanded
        return
    findings.sort(key=lambda item: item[1].kind in _WARNING_KINDS)
    collapsed = [render_finding(*item, _COLLAPSED_NAME_COUNT) for item in findings[:_COLLAPSED_ROW_COUNT]]
    hidden_counts = Counter(finding.kind for _, finding in findings[_COLLAPSED_ROW_COUNT:])
    if hidden_counts:
        kinds = ", ".join(f"{kind} {count:,}" for kind, count in hidden_counts.items())
        collapsed.append(make_text(f"... {hidden_counts.total():,} more findings ({kinds}); --all lists them", "dim"))
    yield Collapsible(expanded, collapsed)
