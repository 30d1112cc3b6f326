"""Call a combiner's `fit_splits` and `fit_ablations`, and post-process the predictions that they return."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.notes import suppress_notes
from kensemble.exceptions import PluginError
from kensemble.pipeline.fit import (
    FittedPipeline,
    Recipe,
    fit_pipeline,
    name_rejected_source,
    predict_training,
    wrap_learned_model,
)
from kensemble.pipeline.missing_labels import must_remove_missing_labels
from kensemble.pipeline.steps import sort_crossed_quantiles, validate_step_output
from kensemble.plugin.decorators import combiner, create_step
from kensemble.plugin.model import SplitFit, Training
from kensemble.plugin.step import Step, call_plugin, is_rowwise
from kensemble.plugin.truth import Split


def fit_combiner_splits(recipe: Recipe, training: Training, splits: Sequence[Split]) -> list[SplitFit]:
    """Fit the combiner of `recipe`, which declares `fit_splits`, on each `(train_rows, predict_rows)`."""
    step = recipe.combine
    assert step.traits.fit_splits is not None
    with name_rejected_source(step, training):
        fits = call_plugin(step.title, step.traits.fit_splits, recipe.adapt_training(training), splits, **step.options)
    return _validate_split_fits(step, fits, len(splits))


def fit_combiner_ablations(
    recipe: Recipe, training: Training, splits: Sequence[Split], source_indices: Sequence[int]
) -> Iterator[list[SplitFit]] | None:
    """Return the fits of `splits` without each of `source_indices`, or None if the combiner has no fast way to."""
    step = recipe.combine
    if not step.is_learned or step.traits.fit_ablations is None or must_remove_missing_labels(step, training):
        return None
    arguments = (recipe.adapt_training(training), splits, source_indices)
    ablations = call_plugin(step.title, step.traits.fit_ablations, *arguments, **step.options)
    if ablations is None:
        return None
    iterator = call_plugin(step.title, iter, ablations)

    def fit_next() -> list[SplitFit]:
        with name_rejected_source(step, training), suppress_notes():
            return _validate_split_fits(step, call_plugin(step.title, next, iterator, None), len(splits))

    return (fit_next() for _ in source_indices)


def finish_split_fit(
    recipe: Recipe, training: Training, fit: SplitFit, split: Split
) -> tuple[FittedPipeline, Callable[[Array], Array]]:
    """Fit the post-processors on `fit`. Return the pipeline, and a function that predicts any of the predicted rows.

    The predicted rows of `split` must be all rows if a post-processor is learned or is not row-wise.
    """
    step = recipe.combine
    train_rows, predicted_rows = split
    predicted = training if len(predicted_rows) == len(training.truth) else training.take(predicted_rows)
    shape = (len(predicted_rows), *training.origin.training.preds.shape[2:])
    blend = validate_step_output(step.title, fit.predictions, shape, text=True)
    if blend.ndim == 2:
        with suppress_notes():
            blend = sort_crossed_quantiles(blend, predicted.preds, training.truth.columns)
    # With the blend as its only source, a training needs no combiner, and the post-processors are fitted as usual.
    blended = Training(blend[None], np.ones(1), predicted.truth)
    postprocess_recipe = create_postprocess_recipe(recipe)
    is_fitted_on_subset = postprocess_recipe.is_learned and len(train_rows) < len(training.truth)
    pipeline = fit_pipeline(postprocess_recipe, blended.take(train_rows) if is_fitted_on_subset else blended)

    def predict_rows(rows: Array) -> Array:
        if len(rows) == len(predicted_rows):
            return predict_training(pipeline, blended)
        indices = predicted_rows.searchsorted(rows)
        if not is_rowwise(step):
            return predict_training(pipeline, blended)[indices]
        return predict_training(pipeline, blended.take(indices))

    return replace(pipeline, combiner=wrap_learned_model(step, fit.model)), predict_rows


def create_postprocess_recipe(recipe: Recipe) -> Recipe:
    """Return the post-processors of `recipe`, as a recipe for a training whose only source is the finished blend."""
    return Recipe(create_step(_select_blend), recipe.postprocess)


@combiner(elementwise=True)
def _select_blend(preds: Array, weights: Array) -> Array:
    return preds[0]


def _validate_split_fits(step: Step, fits: Any, split_count: int) -> list[SplitFit]:
    if not isinstance(fits, Sequence) or len(fits) != split_count or not all(isinstance(fit, SplitFit) for fit in fits):
        raise PluginError(f"{step.title} must return a list with one SplitFit for each of the {split_count} splits.")
    return list(fits)
