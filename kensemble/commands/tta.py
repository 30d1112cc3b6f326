"""The `tta` command: analyze the sources' draws, and allocate a budget of additional ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array, RowIndices, to_index_array
from kensemble._utils.formatting import format_path
from kensemble._utils.notes import collect_notes, note, set_note_subject
from kensemble._utils.serialization import EXCLUDED_FROM_JSON
from kensemble.commands.outputs import check_output_table_path, iter_resolved_inputs
from kensemble.data.context import open_context
from kensemble.data.dataset import Dataset
from kensemble.diagnostics.draw_analysis import DrawAnalysis, ExampleRow, analyze_draws, select_example_rows
from kensemble.diagnostics.draw_budget import AllocationSummary, allocate_budget
from kensemble.diagnostics.draw_statistics import DrawStatistics, read_draw_statistics
from kensemble.diagnostics.figure_sample import FigureSample, create_figure_sample
from kensemble.diagnostics.source_scan import SideData, create_weighted_blend, load_available_sides
from kensemble.exceptions import KensembleError
from kensemble.io.writer import write_frames
from kensemble.ledger.backups import open_output
from kensemble.pipeline.checks.draws import has_draws
from kensemble.pipeline.transform import SegmentStream
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry, ResolvedSource

_MAX_BUDGET = 10**12


@dataclass(frozen=True)
class SegmentDrawAnalysis:
    """One segment of the OOF or the test rows."""

    side: str
    segment: str
    rows: int
    sources: list[DrawAnalysis]
    sample: FigureSample | None = field(repr=False, metadata=EXCLUDED_FROM_JSON)
    examples: dict[str, list[ExampleRow]] = field(repr=False, metadata=EXCLUDED_FROM_JSON)  # by source


@dataclass(frozen=True)
class BudgetRecord:
    output: str
    side: str
    draws: int  # per source
    sources: dict[str, AllocationSummary]


@dataclass(frozen=True)
class TtaRecord:
    metric: str | None
    higher_is_better: bool | None
    tolerance: float
    parts: list[SegmentDrawAnalysis]
    budget: BudgetRecord | None
    notes: list[str]


@dataclass(frozen=True)
class _BudgetInputs:
    """What the allocation needs from one side."""

    dataset: Dataset
    # By source, for each segment: row indices, variances, draw counts and model counts, shaped (4, rows).
    tables: dict[str, list[Array]] = field(default_factory=dict)

    def add(self, source_name: str, rows: RowIndices, statistics: DrawStatistics) -> None:
        model_counts = np.full(len(rows), statistics.model_count)
        table = np.stack([to_index_array(rows), statistics.variance, statistics.draw_counts, model_counts])
        self.tables.setdefault(source_name, []).append(table)


def tta(
    registry: ResolvedRegistry,
    budget: int | None = None,
    output: Path | None = None,
    tolerance: float = 0.05,
    cache: bool = True,
    figures: bool = False,
) -> TtaRecord:
    """Analyze each segment of each side. `budget` is allocated to the test rows if they have draws, else to the OOF."""
    budget_path = _resolve_budget_path(registry, budget, output)
    if not 1e-6 <= tolerance <= 1:
        raise KensembleError(f"the tolerance must be from 0.000001 to 1, not {tolerance}")
    blend = create_weighted_blend(registry)
    analyses: list[SegmentDrawAnalysis] = []
    with collect_notes() as notes, open_context(registry, cache) as context:
        budget_inputs = None
        for side in load_available_sides(context, blend):
            sources = _select_sources_with_draws(side.dataset, blend)
            if not sources:
                continue
            with_embeddings = budget_inputs is None
            budget_inputs = _BudgetInputs(side.dataset)
            for segment in side.dataset.segments:
                members = [source for source in sources if segment in source.segments]
                if members:
                    collector = budget_inputs if budget else None
                    analyses.append(
                        _analyze_segment(side, segment, members, tolerance, figures, with_embeddings, collector)
                    )
        if budget_inputs is None:
            raise KensembleError("no source has draws; name them, as in `test: {path: ..., draws: 0..10}`")
        context.inputs.verify_unchanged()
        budget_record = _write_budget(budget_inputs, budget, budget_path) if budget else None
    return TtaRecord(
        registry.metric_title, registry.higher_is_better, tolerance, analyses, budget_record, notes.format_lines()
    )


def _resolve_budget_path(registry: ResolvedRegistry, budget: int | None, output: Path | None) -> Path:
    path = output or Path("draw_budget.csv")
    if budget is None and output:
        raise KensembleError("the output is the file of a budget; add --budget N")
    if budget is not None:
        if not 0 < budget <= _MAX_BUDGET:
            raise KensembleError(f"the budget must be from 1 to {_MAX_BUDGET:,} draws, not {budget:,}")
        check_output_table_path(registry, path)
    return path


def _select_sources_with_draws(dataset: Dataset, blend: BlendSpec) -> list[ResolvedSource]:
    sources = []
    for source in blend.sources:
        if has_draws(dataset, source):
            sources.append(source)
        else:
            note(f"no {dataset.side} draws", subject=source.name)
    return sources


def _analyze_segment(
    side: SideData,
    segment: str,
    sources: Sequence[ResolvedSource],
    tolerance: float,
    with_figures: bool,
    with_embeddings: bool,
    budget_inputs: _BudgetInputs | None,
) -> SegmentDrawAnalysis:
    dataset = side.dataset
    truth = side.get_segment_truth(segment)
    analyses = []
    examples = {}
    means = []
    spreads = []
    for source in sources:
        stream = SegmentStream(dataset, segment, [source])
        with set_note_subject(source.name):
            statistics = read_draw_statistics(stream, source, with_prefixes=truth is not None)
            analyses.append(analyze_draws(stream, source, statistics, truth, tolerance))
        if budget_inputs:
            budget_inputs.add(source.name, stream.rows, statistics)
        if with_figures:
            examples[source.name] = select_example_rows(stream, statistics)
            means.append(statistics.reduced["mean"])
            spreads.append(statistics.spread)
    row_count = len(dataset.segments[segment])
    sample = None
    if with_figures:
        spread = {name: np.stack([source_spread[name] for source_spread in spreads]) for name in spreads[0]}
        sample = create_figure_sample(
            list(examples), row_count, dataset.columns, np.stack(means), spread, truth, with_embeddings
        )
    return SegmentDrawAnalysis(dataset.side, segment, row_count, analyses, sample, examples)


def _write_budget(inputs: _BudgetInputs, budget: int, path: Path) -> BudgetRecord:
    ids = inputs.dataset.ids
    frame = ids.slice(0, len(ids))
    summaries = {}
    for name, tables in inputs.tables.items():
        rows, variance, draw_counts, model_counts = np.concatenate(tables, axis=1)
        allocation = np.zeros(len(ids), np.int64)
        allocation[rows.astype(np.intp)], summaries[name] = allocate_budget(variance, draw_counts, model_counts, budget)
        column = "more_draws" if len(inputs.tables) == 1 else f"more_draws_{name}"
        frame = frame.with_columns(pl.Series(column, allocation))
    registry = inputs.dataset.context.registry
    with open_output(path, iter_resolved_inputs(registry), registry.directory) as output:
        output.digest = write_frames(output.file, path.name, [frame])
    for line in output.back_up_target():
        note(line)
    return BudgetRecord(format_path(path), inputs.dataset.side, budget, summaries)
