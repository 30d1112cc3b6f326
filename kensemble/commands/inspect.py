"""The `inspect` command: scores, similarity, ablations and findings for each source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.notes import collect_notes, note
from kensemble._utils.serialization import EXCLUDED_FROM_JSON
from kensemble.data.context import open_context
from kensemble.diagnostics.ablation import compute_ablation_changes, estimate_source_gains
from kensemble.diagnostics.drift import Drift, measure_drift
from kensemble.diagnostics.figure_sample import FigureSample, create_figure_sample
from kensemble.diagnostics.findings import Finding, detect_differing_folds, detect_findings
from kensemble.diagnostics.similarity import (
    compute_median_similarities,
    compute_similarity_matrices,
    get_robust_matrix,
    order_by_clustering,
)
from kensemble.diagnostics.source_scan import (
    SegmentScan,
    get_named_folds,
    load_available_sides,
    scan_segment,
    score_sources,
)
from kensemble.exceptions import KensembleError
from kensemble.pipeline.bootstrap import GainEstimate
from kensemble.pipeline.cross_validation import cross_validate
from kensemble.pipeline.running_statistics import RunningStatistics
from kensemble.pipeline.scale import resolve_scale
from kensemble.pipeline.transform import SegmentStream
from kensemble.pipeline.weights import resolve_column_weights
from kensemble.plugin.model import Training
from kensemble.registry.resolved import ResolvedRegistry

_MAX_REFITTED_VALUE_COUNT = 30_000_000  # sources times predictions; above this, plain refits take many minutes


@dataclass(frozen=True)
class SourceInspection:
    """One source on one segment. Scores are computed after normalizing, and `low` to `std` before it."""

    name: str
    lb: float | None
    score: float | None
    fold_scores: list[float]
    low: float | None  # this and the next three are None for text
    high: float | None
    mean: float | None
    std: float | None
    likeness: float  # the median rank correlation (for text, agreement) with the other sources
    loss_without: GainEstimate | None  # with labels: the held-out score lost by removing the source
    move_without: float | None  # without labels: the mean change of the blend on removing the source
    drift: Drift | None  # on the test side only


@dataclass(frozen=True)
class SegmentInspection:
    """One segment of the OOF or the test rows."""

    side: str
    segment: str
    rows: int
    sampled: int  # the row count for everything except scores, ranges and outliers
    folds: list[str]  # fold names; empty without labels
    sources: list[SourceInspection]
    blend: str | None  # the blend from which sources were removed
    blend_score: float | None
    correlation: dict[str, Array]  # see `compute_similarity_matrices`
    spread_correlation: dict[str, Array]  # the same for the draws' std; empty without draws
    order: list[int]  # source indices in clustering order
    findings: list[Finding]
    sample: FigureSample | None = field(repr=False, metadata=EXCLUDED_FROM_JSON)


@dataclass(frozen=True)
class InspectRecord:
    metric: str | None
    higher_is_better: bool | None
    parts: list[SegmentInspection]
    notes: list[str]


@dataclass(frozen=True)
class _AblationResult:
    blend_name: str | None = None
    blend_score: float | None = None
    gains: Mapping[str, GainEstimate] = field(default_factory=dict)
    changes: Mapping[str, float] = field(default_factory=dict)


def inspect(
    registry: ResolvedRegistry, refit: bool = False, cache: bool = True, figures: bool = False
) -> InspectRecord:
    """Inspect each segment of each side. `figures` keeps the samples that the HTML figures need."""
    inspections = []
    with collect_notes() as notes, open_context(registry, cache) as context:
        oof_statistics: dict[str, Mapping[str, RunningStatistics]] = {}
        for side_index, side in enumerate(load_available_sides(context, registry.blend)):
            is_first_side = side_index == 0
            for segment in side.dataset.segments:
                scan = scan_segment(side, segment, registry.blend)
                ablation = _ablate_sources(registry, scan, refit) if is_first_side else _AblationResult()
                sample = _create_sample(scan, with_embeddings=is_first_side) if figures else None
                inspections.append(_inspect_segment(scan, oof_statistics.get(segment, {}), ablation, sample))
                oof_statistics[segment] = scan.statistics.raw
        context.inputs.verify_unchanged()
    return InspectRecord(registry.metric_title, registry.higher_is_better, inspections, notes.format_lines())


def _inspect_segment(
    scan: SegmentScan,
    oof_statistics: Mapping[str, RunningStatistics],
    ablation: _AblationResult,
    sample: FigureSample | None,
) -> SegmentInspection:
    stream = scan.statistics.stream
    dataset = stream.dataset
    is_numeric = not is_text(scan.preds)
    matrices = compute_similarity_matrices(scan.preds, scan.ranks if is_numeric else None)
    similarity = get_robust_matrix(matrices)

    drifts = {}
    if is_numeric:
        drifts = {
            name: measure_drift(oof.sample, scan.statistics.raw[name].sample) for name, oof in oof_statistics.items()
        }
    findings = list(detect_findings(scan, similarity))
    if dataset.side == "oof":
        findings += detect_differing_folds(dataset, stream.sources)
    drifting_names = [name for name, drift in drifts.items() if drift.clear]
    if drifting_names:
        findings.append(Finding("drift", drifting_names, "test and OOF predictions are distributed differently"))

    folds: dict[str, Array] = {}
    scores: Sequence[tuple[float | None, list[float]]] = [(None, [])] * len(stream.sources)
    if scan.training:
        folds = get_named_folds(dataset, scan.training.truth)
        scores = score_sources(scan.training, folds, dataset.context.workers)

    sources = []
    for source, (score, fold_scores), median in zip(stream.sources, scores, compute_median_similarities(similarity)):
        statistics = scan.statistics.raw[source.name]
        mean, std = _compute_mean_and_std(statistics) if is_numeric else (None, None)
        sources.append(
            SourceInspection(
                name=source.name,
                lb=source.config.lb,
                score=score,
                fold_scores=fold_scores,
                low=statistics.low if is_numeric else None,
                high=statistics.high if is_numeric else None,
                mean=mean,
                std=std,
                likeness=median,
                loss_without=ablation.gains.get(source.name),
                move_without=ablation.changes.get(source.name),
                drift=drifts.get(source.name),
            )
        )
    return SegmentInspection(
        side=dataset.side,
        segment=stream.segment,
        rows=len(stream.rows),
        sampled=scan.preds.shape[1],
        folds=list(folds),
        sources=sources,
        blend=ablation.blend_name,
        blend_score=ablation.blend_score,
        correlation=matrices,
        spread_correlation={} if scan.draw_std is None else compute_similarity_matrices(scan.draw_std),
        order=order_by_clustering(similarity),
        findings=findings,
        sample=sample,
    )


def _create_sample(scan: SegmentScan, with_embeddings: bool) -> FigureSample | None:
    if is_text(scan.preds):
        return None
    stream = scan.statistics.stream
    spread = {} if scan.draw_std is None else {"std": scan.draw_std}
    return create_figure_sample(
        scan.names, len(stream.rows), stream.dataset.columns, scan.preds, spread, scan.truth, with_embeddings
    )


def _compute_mean_and_std(statistics: RunningStatistics) -> tuple[float, float]:
    magnitude = max(abs(statistics.low), abs(statistics.high)) or 1.0  # scaling prevents overflow in the squares
    scaled = statistics.sample / magnitude
    return float(scaled.mean() * magnitude), float(scaled.std() * magnitude)


def _ablate_sources(registry: ResolvedRegistry, scan: SegmentScan, refit: bool) -> _AblationResult:
    blend = registry.blend
    try:
        if scan.training:
            return _estimate_gains(registry, scan.statistics.stream, scan.training, refit)
        if blend.combine.is_learned:
            note(f"no source is left out, because {blend.combine.name} needs the OOF rows and their labels")
            return _AblationResult()
        weights = np.array([source.weight for source in scan.statistics.stream.sources])
        changes = compute_ablation_changes(blend.combine, scan.preds, weights, tuple(scan.names))
        return _AblationResult(str(blend.combine), changes=changes)
    except KensembleError as error:
        # The rest of the inspection is most useful when the sources cannot be blended.
        note(f"no source is left out, because the blend fails: {error}")
        return _AblationResult()


def _estimate_gains(
    registry: ResolvedRegistry, stream: SegmentStream, training: Training, refit: bool
) -> _AblationResult:
    blend = registry.blend
    needs_plain_refits = blend.combine.is_learned and blend.combine.traits.fit_ablations is None
    if needs_plain_refits and not refit and len(training.names) * training.preds.size > _MAX_REFITTED_VALUE_COUNT:
        note(
            f"no source is left out, because refitting {blend.combine.name} {len(training.names):,} times is slow; "
            "add --refit, or name a few sources in compare --ablate"
        )
        return _AblationResult()
    recipe = resolve_scale(registry, blend, {stream.segment: training}).make_recipe(blend.combine)
    column_weights = resolve_column_weights(stream.sources, stream.dataset.columns, training.truth.columns)
    recipe = replace(recipe, column_weights=column_weights)
    result = cross_validate(recipe, training)
    truth = training.truth.take(result.scored_rows)
    gains = {}
    names = training.names if len(training.names) > 1 else ()
    for name, gain in estimate_source_gains(recipe, [(training, result)], truth, names).items():
        if isinstance(gain, KensembleError):
            note(f"cannot be left out: {gain}", subject=name)
        else:
            gains[name] = gain
    scores = [truth.score(held_out[result.scored_rows]) for held_out in (result.held_out, *result.repeated_held_out)]
    return _AblationResult(" > ".join(map(str, (blend.combine, *blend.postprocess))), float(np.mean(scores)), gains)
