"""Cross-validate every candidate on the same folds, and measure each against the baseline."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_items
from kensemble._utils.notes import note, set_note_subject
from kensemble._utils.progress import report_progress
from kensemble.commands.compare.adoption import format_adoption
from kensemble.commands.compare.candidates import Candidate, RowSelection, select_source_files
from kensemble.commands.compare.report import BASELINE_NAME, CompareRecord, ComparisonRow
from kensemble.commands.compare.verdict import describe_scores
from kensemble.data.context import ExecutionContext
from kensemble.exceptions import KensembleError
from kensemble.pipeline.blend import train_blend
from kensemble.pipeline.bootstrap import GainEstimator, average_gains
from kensemble.pipeline.checks.draws import has_draws
from kensemble.pipeline.checks.labels import get_decision_step_name
from kensemble.pipeline.checks.sequence import check_oof_sources, note_step_mismatches
from kensemble.pipeline.training import BlendEvaluation, LabelledDataset, load_labelled_dataset
from kensemble.plugin.traits import LABEL_INPUTS
from kensemble.plugin.truth import Truth
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry

# From this size (2 GB as float64), the combiners that accept float32 get a matrix of their own. That costs a second
# read, but their memoized transforms are never in memory beside the float64 matrix.
_MIN_SEPARATE_FLOAT32_VALUE_COUNT = 1 << 28

_RowResult = tuple[ComparisonRow, BlendEvaluation | None]  # no evaluation if the row has a reason


def iter_scored_rows(
    context: ExecutionContext, selection: RowSelection
) -> Generator[ComparisonRow, None, CompareRecord]:
    """Yield each row when it is fitted, and return the record, in which the rows have their gains."""
    registry = context.registry
    labelled = load_labelled_dataset(context, registry.blends)
    fold_rows = labelled.get_fold_rows()
    any_draws = any(has_draws(labelled.oof, source) for source in registry.blend.sources)
    candidates, baseline_name = selection.select_candidates(registry, any_draws)
    note_step_mismatches(registry, registry.blend)
    if labelled.truth.metric.traits.takes in LABEL_INPUTS and not (
        registry.blend.postprocess or registry.blend.is_text
    ):
        step_name = get_decision_step_name(labelled.truth)
        note(f"only auto learns how to turn scores into labels; `postprocess: {step_name}` does that for every row")

    rows = {candidate.name: ComparisonRow(candidate.name) for candidate in candidates}
    evaluations = {}
    for row, evaluation in _iter_results(labelled, candidates):
        rows[row.name] = row
        if evaluation is not None:
            evaluations[row.name] = evaluation
        yield row
    if not evaluations:
        raise _explain_missing_scores(labelled.truth, list(rows.values()))
    if baseline_name in evaluations:
        rows |= _add_gains(rows, evaluations, evaluations[baseline_name], fold_rows)
    elif baseline_name != BASELINE_NAME:
        raise KensembleError(f"cannot compare against '{baseline_name}': {rows[baseline_name].reason}")

    # The sort is stable, so the simpler of two equal blends comes first.
    sign = labelled.truth.loss_sign
    ordered = sorted(rows.values(), key=lambda row: np.inf if row.held_out is None else sign * row.held_out)
    return CompareRecord(
        metric=registry.metric_title,
        higher_is_better=registry.higher_is_better,
        scored_rows=sum(map(len, fold_rows)),
        folds=len(fold_rows),
        sources=len(registry.blend.sources),
        rows=ordered,
        verdict=describe_scores(ordered, baseline_name, labelled.truth.metric, len(fold_rows)),
        adopt=ordered[0].adopt,
        baseline=baseline_name,
    )


def _explain_missing_scores(truth: Truth, rows: Sequence[ComparisonRow]) -> KensembleError:
    if np.isnan(truth.score(truth.y)):
        return KensembleError(
            f"{truth.metric.name} is undefined on these labels, whatever the predictions: "
            f"one of {format_items(truth.columns)} is the same in every row"
        )
    return KensembleError(*(f"{row.name}: {row.reason}" for row in rows))


def _add_gains(
    rows: Mapping[str, ComparisonRow],
    evaluations: Mapping[str, BlendEvaluation],
    baseline: BlendEvaluation,
    fold_rows: Sequence[Array],
) -> dict[str, ComparisonRow]:
    """Return the rows of `evaluations` with their gain over `baseline`, averaged over the repeats of the folds."""
    scored_rows = baseline.scored_rows
    truth = baseline.truth.take(scored_rows)
    repeat_count = 1 + max(len(evaluation.repeated_held_out) for evaluation in evaluations.values())

    def get_held_out(evaluation: BlendEvaluation, repeat: int) -> Array:
        predictions = (evaluation.held_out, *evaluation.repeated_held_out)  # a fixed blend is the same in each repeat
        return predictions[repeat % len(predictions)][scored_rows]

    estimators = [GainEstimator(truth, get_held_out(baseline, repeat)) for repeat in range(repeat_count)]
    baseline_losses = [truth.loss_sign * baseline.score_rows(fold) for fold in fold_rows]
    result: dict[str, ComparisonRow] = {}
    for name, evaluation in evaluations.items():
        report_progress("Estimating gains", len(result), len(evaluations))
        gain = average_gains(
            [estimator.estimate_gain(get_held_out(evaluation, repeat)) for repeat, estimator in enumerate(estimators)]
        )
        losses = [truth.loss_sign * evaluation.score_rows(fold) for fold in fold_rows]
        folds_won = int(np.less(losses, baseline_losses).sum())
        result[name] = replace(rows[name], gain=gain.value, interval=(gain.low, gain.high), folds_won=folds_won)
    return result


def _iter_results(labelled: LabelledDataset, candidates: Sequence[Candidate]) -> Iterator[_RowResult]:
    """Fit the candidates in batches that share one matrix of sources, so that only one is in memory at a time."""
    batches: dict[tuple[str, bool], list[Candidate]] = {}
    for candidate in candidates:
        if candidate.reason:
            yield ComparisonRow(candidate.name, reason=candidate.reason), None
            continue
        blend = candidate.blend
        is_large = len(blend.sources) * labelled.truth.y.size >= _MIN_SEPARATE_FLOAT32_VALUE_COUNT
        allow_float32 = is_large and blend.combine.traits.float32
        batches.setdefault((_get_matrix_key(blend), allow_float32), []).append(candidate)
    for (_, allow_float32), batch in batches.items():
        yield from _iter_batch_results(labelled, batch, allow_float32)


def _get_matrix_key(blend: BlendSpec) -> str:
    """Return a key that is equal for blends whose sources are read, reduced and normalized alike."""
    parts: list[object] = [blend.is_text]
    for source in blend.sources:
        steps = (*source.normalize, source.reduce_draws, source.reduce_models)
        # Two functions from a notebook may have the same name.
        step_keys = [(id(step.plugin.function), step.to_registry_value()) for step in steps]
        parts.append((source.name, source.weight, source.segments, source.files, step_keys))
    return repr(parts)


def _iter_batch_results(
    labelled: LabelledDataset, batch: Sequence[Candidate], allow_float32: bool
) -> Iterator[_RowResult]:
    registry = labelled.oof.context.registry
    blend = batch[0].blend
    has_registry_sources = _get_matrix_key(blend) == _get_matrix_key(registry.blend)
    if blend.is_text == registry.blend.is_text:  # the registry's combiner decides whether an outlier is an error
        blend = replace(blend, combine=registry.blend.combine)
    report_progress("Reading OOF", 0, 1)
    try:
        oof = select_source_files(labelled.oof, blend.sources)
        needs_spread = any(candidate.blend.needs_spread for candidate in batch)
        trainings = replace(labelled, oof=oof).load_training_data(blend, needs_spread, allow_float32)
        if has_registry_sources:
            check_oof_sources(oof, registry.blend, trainings)
    except KensembleError as error:
        if has_registry_sources:
            raise
        for candidate in batch:
            yield ComparisonRow(candidate.name, reason=_summarize_error(error)), None
        return

    # Rows get the same objects, and with them the transforms that a combiner has memoized.
    without_spread = {segment: replace(training, spread={}) for segment, training in trainings.items()}
    for candidate in batch:
        report_progress(f"Fitting {candidate.name}", 0, 1)
        candidate_trainings = trainings if candidate.blend.needs_spread else without_spread
        try:
            with set_note_subject(candidate.name):
                if not has_registry_sources:
                    note_step_mismatches(registry, candidate.blend)
                evaluation, _ = train_blend(labelled, candidate.blend, candidate_trainings)
                row = create_scored_row(registry, candidate, evaluation)
        except KensembleError as error:
            yield ComparisonRow(candidate.name, reason=_summarize_error(error)), None
        else:
            yield row, replace(evaluation, segments={})  # a plugin's model may hold on to the matrix


def create_scored_row(registry: ResolvedRegistry, candidate: Candidate, evaluation: BlendEvaluation) -> ComparisonRow:
    """Return the row of a fitted candidate, without its gain. Raise if its score is undefined."""
    held_out_score = evaluation.held_out_score
    if not np.isfinite(held_out_score):
        raise KensembleError(f"{evaluation.truth.metric.name} is undefined for its predictions")
    weights_by_segment = {}
    used_names = set()
    for segment, result in evaluation.segments.items():
        names = [source.name for source in candidate.blend.get_segment_sources(segment)]
        weights = result.pipeline.source_weights()
        if weights is not None:
            weights_by_segment[segment] = dict(zip(names, map(float, weights)))
            names = [name for name, weight in weights_by_segment[segment].items() if weight]
        used_names.update(names)
    return ComparisonRow(
        candidate.name,
        held_out_score,
        evaluation.in_sample_score,
        sources_used=len(used_names),
        seconds=evaluation.get_seconds("fit") + evaluation.get_seconds("crossfit"),
        weights=weights_by_segment or None,
        learned="; ".join(filter(None, (result.pipeline.describe() for result in evaluation.segments.values()))),
        adopt=format_adoption(registry, candidate.blend),
    )


def _summarize_error(error: KensembleError) -> str:
    return error.problems[0].partition("\n")[0]
