"""Held-out predictions: each fold is predicted by the whole recipe, fitted on the other rows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_sum
from kensemble._utils.notes import suppress_notes
from kensemble.exceptions import KensembleError
from kensemble.pipeline.fit import FittedPipeline, Recipe, fit_pipeline, predict_training
from kensemble.pipeline.missing_labels import must_remove_missing_labels
from kensemble.pipeline.parallel import has_joblib_backend, run_locally, run_on_joblib_backend
from kensemble.pipeline.split_fits import (
    create_postprocess_recipe,
    finish_split_fit,
    fit_combiner_ablations,
    fit_combiner_splits,
)
from kensemble.plugin.model import SplitFit, Training
from kensemble.plugin.step import is_rowwise
from kensemble.plugin.traits import MetricInput
from kensemble.plugin.truth import Truth

_MAX_REFERENCE_ROW_COUNT = 20_000
_MIN_THREADED_ROW_COUNT = 20_000  # on shorter arrays, threads mostly wait for the GIL
_MIN_SUBTRACTED_VALUE_COUNT = 1 << 24  # below this, a copy of the other sources is cheap
_MAX_SUBTRACTED_WEIGHT = 0.9  # subtracting nearly the whole mean would leave rounding error
_THREADED_COPY_BYTES = 1 << 30  # each concurrent fit may copy the predictions


@dataclass(frozen=True, eq=False)
class CrossValidationResult:
    """The final fit and its predictions of all rows. Outside `scored_rows`, held-out predictions repeat `in_sample`."""

    pipeline: FittedPipeline
    in_sample: Array
    held_out: Array
    scored_rows: Array  # ascending; the same for every recipe on one Truth
    seconds: dict[str, float]  # of the final "fit", and of the folds ("crossfit")
    repeated_held_out: tuple[Array, ...] = ()  # like `held_out`, for each repeat after the first

    def get_held_out(self, repeat: int) -> Array:
        return (self.held_out, *self.repeated_held_out)[repeat]


@dataclass(frozen=True, eq=False)
class _Fold:
    train_rows: Array
    held_out_rows: Array
    reference_rows: Array | None  # predicted by every fold's model, to put their predictions on one scale


@dataclass(frozen=True, eq=False)
class _FoldPredictions:
    held_out: Array
    reference: Array | None  # the sorted predictions of the reference rows; None if no rescaling applies


@dataclass(frozen=True, eq=False)
class _FinalFit:
    pipeline: FittedPipeline
    predictions: Array
    seconds: float


def cross_validate(recipe: Recipe, training: Training) -> CrossValidationResult:
    """Fit `recipe` on all rows of `training` and, if it learns anything, without each fold."""
    start_time = perf_counter()
    truth = training.truth
    folds_by_repeat = []
    if recipe.is_learned:
        folds_by_repeat = [_create_folds(truth, repeat) for repeat in range(truth.repeats)]
    folds = [fold for repeat_folds in folds_by_repeat for fold in repeat_folds]

    if folds and has_joblib_backend():
        final = _fit_final(recipe, training)
        predictions = _fit_folds_remotely(recipe, training, folds)
    elif folds and _can_fit_splits(recipe, training):
        final, predictions = _fit_together(recipe, training, folds)
    else:
        final, predictions = _fit_separately(recipe, training, folds)

    remaining = iter(predictions)
    held_out = [
        _pool_folds(repeat_folds, [next(remaining) for _ in repeat_folds], final.predictions)
        for repeat_folds in folds_by_repeat
    ]
    return CrossValidationResult(
        pipeline=final.pipeline,
        in_sample=final.predictions,
        held_out=held_out[0] if held_out else final.predictions,
        scored_rows=_get_scored_rows(truth),
        seconds={"fit": final.seconds, "crossfit": perf_counter() - start_time - final.seconds},
        repeated_held_out=tuple(held_out[1:]),
    )


def iter_ablated_predictions(
    recipe: Recipe, training: Training, baseline: CrossValidationResult, source_indices: Sequence[int], repeat: int = 0
) -> Iterator[Array | KensembleError]:
    """Yield, for each of `source_indices`, what `baseline.get_held_out(repeat)` becomes without that source.

    Where the recipe cannot be fitted without a source, its error is yielded. Sources whose removal changes no fit may
    yield one and the same array, so that the caller can reuse its score.
    """
    folds = _create_folds(training.truth, repeat) if recipe.is_learned else []
    splits = [(fold.train_rows, _get_rows_to_predict(recipe, training, fold)) for fold in folds]
    ablations = fit_combiner_ablations(recipe, training, splits, source_indices)
    if ablations is None:
        for reduced_recipe, reduced in _iter_reduced_trainings(recipe, training, baseline, source_indices):
            try:
                yield _predict_held_out(reduced_recipe, reduced, folds, baseline.in_sample)
            except KensembleError as error:
                yield error
        return

    # Split fits hash by identity. An entry lasts only while the combiner keeps its first fit to yield it again.
    pooled: WeakKeyDictionary[SplitFit, tuple[list[SplitFit], Array]] = WeakKeyDictionary()
    for fits in ablations:
        other_fits, held_out = pooled.get(fits[0], (None, baseline.held_out))
        if other_fits != fits[1:]:
            predictions = [
                _finish_fold(recipe, training, fold, fit, rows) for fold, fit, (_, rows) in zip(folds, fits, splits)
            ]
            held_out = _pool_folds(folds, predictions, baseline.in_sample)
            pooled[fits[0]] = (fits[1:], held_out)
        yield held_out


def _iter_reduced_trainings(
    recipe: Recipe, training: Training, baseline: CrossValidationResult, source_indices: Sequence[int]
) -> Iterator[tuple[Recipe, Training]]:
    """Yield the recipe and the training that lack each source. From a large mean, the source is only subtracted."""
    step = recipe.combine
    is_mean = step.traits.weighted_mean and not step.is_learned and not step.evaluate_trait(step.traits.weighted_sum)
    weights = baseline.pipeline.source_weights() if is_mean and not recipe.column_weights else None
    if weights is None or training.preds.size < _MIN_SUBTRACTED_VALUE_COUNT or weights.max() > _MAX_SUBTRACTED_WEIGHT:
        for index in source_indices:
            yield recipe, training.drop_source(index)
        return
    mean = compute_weighted_sum(training.preds, weights)
    for index in source_indices:
        blend = (mean - weights[index] * training.preds[index]) / (1 - weights[index])
        yield create_postprocess_recipe(recipe), Training(blend[None], np.ones(1), training.truth)


def predict_with_fold_sources(
    recipe: Recipe, training: Training, names_by_fold: Sequence[Collection[str]], fallback: Array
) -> Array:
    """Return held-out predictions for which each fold blends its own sources; `fallback` fills unscored rows."""

    def fit_subset(fold: _Fold, names: Collection[str]) -> _FoldPredictions:
        indices = [index for index, name in enumerate(training.names) if name in names]
        return _fit_fold(recipe, training.select_sources(indices), fold)

    folds = _create_folds(training.truth, repeat=0)
    jobs = [partial(fit_subset, fold, names) for fold, names in zip(folds, names_by_fold)]
    predictions = run_locally(jobs, _get_thread_limit(recipe, training), f"Refitting {recipe.combine.name}")
    return _pool_folds(folds, predictions, fallback)


def _predict_held_out(recipe: Recipe, training: Training, folds: Sequence[_Fold], fallback: Array) -> Array:
    """Return the pooled predictions of `folds` or, with no folds, those of the fixed recipe."""
    if not folds:
        with suppress_notes():
            return _fit_final(recipe, training).predictions
    if has_joblib_backend():
        return _pool_folds(folds, _fit_folds_remotely(recipe, training, folds), fallback)
    if _can_fit_splits(recipe, training):
        with suppress_notes():
            _, predictions = _fit_together(recipe, training, folds)
        return _pool_folds(folds, predictions, fallback)
    jobs = [partial(_fit_fold, recipe, training, fold) for fold in folds]
    predictions = run_locally(jobs, _get_thread_limit(recipe, training), f"Refitting {recipe.combine.name}")
    return _pool_folds(folds, predictions, fallback)


def _create_folds(truth: Truth, repeat: int) -> list[_Fold]:
    reference_rows = None
    if truth.metric.traits.takes is MetricInput.ORDER and truth.is_pooled:
        row_count = min(len(truth), _MAX_REFERENCE_ROW_COUNT)
        reference_rows = np.sort(np.random.default_rng(truth.seed).choice(len(truth), row_count, replace=False))
    if repeat > 0:
        truth = replace(truth, seed=truth.seed + repeat)
    return [_Fold(train_rows, held_out_rows, reference_rows) for train_rows, held_out_rows in truth.splits()]


def _get_scored_rows(truth: Truth) -> Array:
    """Return the rows that some fold holds out: all but the earliest period, if the folds follow time."""
    if truth.time is None:
        return np.arange(len(truth))
    return np.sort(np.concatenate([held_out_rows for _, held_out_rows in truth.splits()]))


# One fit at a time


def _fit_separately(
    recipe: Recipe, training: Training, folds: Sequence[_Fold]
) -> tuple[_FinalFit, list[_FoldPredictions]]:
    if not folds:
        return _fit_final(recipe, training), []
    jobs: list[Callable[[], Any]] = [partial(_fit_final, recipe, training)]
    jobs += [partial(_fit_fold, recipe, training, fold) for fold in folds]
    results = run_locally(jobs, _get_thread_limit(recipe, training), f"Fitting {recipe.combine.name}")
    return results[0], results[1:]


def _fit_folds_remotely(recipe: Recipe, training: Training, folds: Sequence[_Fold]) -> list[_FoldPredictions]:
    return run_on_joblib_backend(partial(_fit_fold, recipe, training.detach()), folds)


def _get_thread_limit(recipe: Recipe, training: Training) -> int:
    if any(step.is_learned and not step.traits.thread_safe for step in (recipe.combine, *recipe.postprocess)):
        return 1
    if len(training.truth) < _MIN_THREADED_ROW_COUNT:
        return 1
    return max(_THREADED_COPY_BYTES // training.origin.training.preds.nbytes, 1)


def _fit_final(recipe: Recipe, training: Training) -> _FinalFit:
    start_time = perf_counter()
    if _can_fit_splits(recipe, training):
        rows = np.arange(len(training.truth))
        (fit,) = fit_combiner_splits(recipe, training, [(rows, rows)])
        return _finish_final(recipe, training, fit, perf_counter() - start_time)
    pipeline = fit_pipeline(recipe, training)
    return _FinalFit(pipeline, predict_training(pipeline, training), perf_counter() - start_time)


def _fit_fold(recipe: Recipe, training: Training, fold: _Fold) -> _FoldPredictions:
    with suppress_notes():  # only the final fit's notes are reported
        if _can_fit_splits(recipe, training):
            rows = _get_rows_to_predict(recipe, training, fold)
            (fit,) = fit_combiner_splits(recipe, training, [(fold.train_rows, rows)])
            return _finish_fold(recipe, training, fold, fit, rows)
        pipeline = fit_pipeline(recipe, training.take(fold.train_rows))
        return _predict_fold(fold, lambda rows: predict_training(pipeline, training.take(rows)))


# All fits in one call of a combiner that declares `fit_splits`


def _can_fit_splits(recipe: Recipe, training: Training) -> bool:
    step = recipe.combine
    return step.is_learned and step.traits.fit_splits is not None and not must_remove_missing_labels(step, training)


def _fit_together(
    recipe: Recipe, training: Training, folds: Sequence[_Fold]
) -> tuple[_FinalFit, list[_FoldPredictions]]:
    start_time = perf_counter()
    all_rows = np.arange(len(training.truth))
    splits = [(fold.train_rows, _get_rows_to_predict(recipe, training, fold)) for fold in folds]
    final_fit, *fits = fit_combiner_splits(recipe, training, [(all_rows, all_rows), *splits])
    final = _finish_final(recipe, training, final_fit, (perf_counter() - start_time) / (len(folds) + 1))
    predictions = [_finish_fold(recipe, training, fold, fit, rows) for fold, fit, (_, rows) in zip(folds, fits, splits)]
    return final, predictions


def _get_rows_to_predict(recipe: Recipe, training: Training, fold: _Fold) -> Array:
    """Return the ascending rows whose blend the post-processors and `_predict_fold` need."""
    steps = (recipe.combine, *recipe.postprocess)
    if any(step.is_learned for step in recipe.postprocess) or not all(map(is_rowwise, steps)):
        return np.arange(len(training.truth))
    if fold.reference_rows is None:
        return fold.held_out_rows
    is_needed = np.zeros(len(training.truth), bool)
    is_needed[fold.held_out_rows] = True
    is_needed[fold.reference_rows] = True
    return np.flatnonzero(is_needed)


def _finish_final(recipe: Recipe, training: Training, fit: SplitFit, seconds: float) -> _FinalFit:
    rows = np.arange(len(training.truth))
    pipeline, predict_rows = finish_split_fit(recipe, training, fit, (rows, rows))
    return _FinalFit(pipeline, predict_rows(rows), seconds)


def _finish_fold(recipe: Recipe, training: Training, fold: _Fold, fit: SplitFit, rows: Array) -> _FoldPredictions:
    with suppress_notes():
        _, predict_rows = finish_split_fit(recipe, training, fit, (fold.train_rows, rows))
        return _predict_fold(fold, predict_rows)


# Pooling the folds' predictions


def _predict_fold(fold: _Fold, predict_rows: Callable[[Array], Array]) -> _FoldPredictions:
    held_out = predict_rows(fold.held_out_rows)
    are_labels = held_out.dtype.kind != "f" or np.array_equal(held_out, np.floor(held_out))
    if fold.reference_rows is None or are_labels:
        return _FoldPredictions(held_out, None)
    return _FoldPredictions(held_out, np.sort(predict_rows(fold.reference_rows), axis=0))


def _pool_folds(folds: Sequence[_Fold], predictions: Sequence[_FoldPredictions], fallback: Array) -> Array:
    """Return the predictions in row order, with `fallback`'s for the rows that no fold holds out."""
    parts = [fold.held_out for fold in predictions]
    references = [fold.reference for fold in predictions if fold.reference is not None]
    if len(references) == len(parts):
        parts = _map_to_common_scale(parts, references)
    values = np.concatenate(parts)
    if len(values) == len(fallback):
        pooled = np.empty_like(values)
    else:
        pooled = fallback.astype(np.result_type(fallback, values))
    pooled[np.concatenate([fold.held_out_rows for fold in folds])] = values
    return pooled


def _map_to_common_scale(parts: list[Array], references: list[Array]) -> list[Array]:
    """Map each fold's predictions monotonically to the mean of the fold models' quantiles.

    A pooled AUC compares rows of different folds, so an offset or a scale that differs between the folds' models
    would count as error, although one model predicts all test rows. The map reads no labels and is estimated on the
    same rows for every model, so it preserves real differences between folds.
    """
    if all(np.array_equal(reference, references[0]) for reference in references[1:]):
        return parts
    common_columns = np.atleast_2d(np.mean(references, axis=0).T)
    mapped = []
    for part, reference in zip(parts, references):
        columns = map(_map_quantiles, np.atleast_2d(part.T), np.atleast_2d(reference.T), common_columns)
        mapped.append(np.stack(list(columns), axis=1).reshape(part.shape))
    return mapped


def _map_quantiles(values: Array, source_quantiles: Array, target_quantiles: Array) -> Array:
    """Interpolate between quantiles, averaging the targets of tied ones, and extrapolate with slope 1."""
    levels, starts, counts = np.unique(source_quantiles, return_index=True, return_counts=True)
    mapped = values - np.clip(values, levels[0], levels[-1])
    order = np.argsort(values)  # `interp` is several times faster on sorted values
    mapped[order] += np.interp(values[order], levels, np.add.reduceat(target_quantiles, starts) / counts)
    return mapped
