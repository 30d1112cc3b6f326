"""Compare blends without labels: their similarity to each other and to the sources, on a sample of the rows."""

from collections import deque
from dataclasses import replace
from time import perf_counter

import numpy as np

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.notes import set_note_subject
from kensemble._utils.ranks import compute_similarity, rank_columns
from kensemble.commands.compare.adoption import format_adoption
from kensemble.commands.compare.candidates import Candidate, RowSelection, select_source_files
from kensemble.commands.compare.report import CompareRecord, ComparisonRow
from kensemble.commands.compare.verdict import describe_similarities
from kensemble.data.context import ExecutionContext
from kensemble.data.dataset import Dataset
from kensemble.data.oof import load_oof_dataset
from kensemble.data.submission import load_test_dataset
from kensemble.exceptions import KensembleError
from kensemble.pipeline.checks.sources import check_source_values
from kensemble.pipeline.predict import Predictor
from kensemble.pipeline.scale import resolve_scale
from kensemble.pipeline.transform import report_all_source_errors
from kensemble.registry.resolved import collect_sources


def compare_unlabelled(context: ExecutionContext, selection: RowSelection) -> CompareRecord:
    registry = context.registry
    sources = collect_sources(registry.blends)
    if registry.has_side("test"):
        dataset, _ = load_test_dataset(context, sources)
    else:
        dataset = load_oof_dataset(context, sources)

    candidates, _ = selection.select_candidates(registry)
    rows = {candidate.name: ComparisonRow(candidate.name, reason=candidate.reason) for candidate in candidates}
    samples = {}
    errors = []
    for candidate in candidates:
        if candidate.reason:
            continue
        try:
            rows[candidate.name], samples[candidate.name] = _sample_candidate(dataset, candidate, len(sources))
        except KensembleError as error:
            rows[candidate.name] = ComparisonRow(candidate.name, reason=error.problems[0])
            errors.append(error)
    if not samples:
        raise errors[0] if errors else KensembleError("every chosen row needs OOF predictions and labels")

    first_sample = next(iter(samples.values()))
    ranks = {name: _rank_values(sample) for name, sample in samples.items()}
    for name, sample in samples.items():
        shift = None
        if sample.shape == first_sample.shape and not is_text(sample) and not is_text(first_sample):
            shift = float(np.abs(sample - first_sample.astype(float)).mean())
        similarities = {other: compute_similarity(ranks[name], ranks[other]) for other in samples}
        rows[name] = replace(rows[name], likeness=similarities, shift=shift)
    ordered = sorted(rows.values(), key=lambda row: row.reason is not None)
    return CompareRecord(
        metric=None,
        higher_is_better=None,
        scored_rows=len(first_sample),
        folds=0,
        sources=len(registry.blend.sources),
        rows=ordered,
        verdict=describe_similarities(ordered),
    )


def _sample_candidate(dataset: Dataset, candidate: Candidate, source_count: int) -> tuple[ComparisonRow, Array]:
    """Blend all rows, and return the candidate's row and a sample of them, which `source_count` determines."""
    start_time = perf_counter()
    registry = dataset.context.registry
    blend = candidate.blend
    dataset = select_source_files(dataset, blend.sources)
    with set_note_subject(candidate.name):
        steps = resolve_scale(registry, blend).steps
        resolved_blend = replace(blend, postprocess=steps.postprocess)
        predictor = Predictor(dataset, resolved_blend, source_count=source_count, transform_start=steps.transform_start)
        with report_all_source_errors(dataset, blend):
            deque(predictor.iter_blocks(), maxlen=0)

    similarities = []
    for statistics in predictor.statistics.values():
        check_source_values(statistics, blend.combine)
        blend_ranks = _rank_values(statistics.blend.sample)
        for name, values in zip(statistics.stream.names, statistics.normalized):
            similarity = compute_similarity(_rank_values(values), blend_ranks)
            if np.isfinite(similarity):
                similarities.append((name, similarity))
    row = ComparisonRow(
        candidate.name,
        sources_used=len(blend.sources),
        seconds=perf_counter() - start_time,
        adopt=format_adoption(registry, blend),
        nearest=max(similarities, key=lambda pair: pair[1], default=None),
        furthest=min(similarities, key=lambda pair: pair[1], default=None),
    )
    return row, np.concatenate([predictor.statistics[segment].blend.sample for segment in registry.segments])


def _rank_values(values: Array) -> Array:
    """Rank each column of numbers, so that blends on different scales are comparable."""
    return values if is_text(values) else rank_columns(values).reshape(values.shape)
