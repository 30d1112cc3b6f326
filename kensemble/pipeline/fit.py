"""Fit a combiner and its post-processors on one `Training`, and predict with the result.

A `FittedPipeline` holds one `Model` for each step: `FixedCombiner` or `FixedPostprocessor` for a step that learns
nothing, and `LearnedModel` around whatever a learned plugin returned.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kensemble._utils.arrays import Array, SourceArrays, is_text, make_read_only
from kensemble._utils.groups import RowGroups
from kensemble._utils.notes import suppress_notes
from kensemble.exceptions import KensembleError, PluginError, SourceError
from kensemble.pipeline.missing_labels import fit_on_labelled_rows, must_remove_missing_labels
from kensemble.pipeline.steps import (
    apply_combiner,
    apply_postprocessor,
    are_class_probabilities,
    needs_renormalizing,
    sort_crossed_quantiles,
    validate_step_output,
)
from kensemble.pipeline.weights import ColumnWeights, stack_weights
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Identity, Model, Spread, Training, WeightedMean, predict_model
from kensemble.plugin.step import Step, call_plugin, is_rowwise
from kensemble.plugin.truth import Truth


@dataclass(frozen=True, eq=False)
class Recipe:
    """The steps to fit."""

    combine: Step
    postprocess: tuple[Step, ...] = ()
    adapt_truth: Callable[[Truth], Truth] | None = None  # changes the objective of a learned combiner
    column_weights: ColumnWeights = field(default_factory=dict)  # for a fixed combiner

    @property
    def is_learned(self) -> bool:
        return any(step.is_learned for step in (self.combine, *self.postprocess))

    def adapt_training(self, training: Training) -> Training:
        """Return `training` as a learned combiner receives it."""
        if self.adapt_truth is None:
            return training
        return replace(training, truth=self.adapt_truth(training.truth))


@dataclass(frozen=True, eq=False)
class FixedCombiner(Model):
    """A fixed combiner with the registry's weights, shaped (sources,) or (sources, columns)."""

    step: Step
    weights: Array
    names: tuple[str, ...]
    probabilities: bool  # the sources' rows are class probabilities

    def predict(self, preds: SourceArrays, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        return apply_combiner(self.step, preds, self.weights, self.names, self.probabilities, metadata)

    def get_effective_weights(self) -> Array:
        """Return the weights as the step applies them, in the shape of `weights`."""
        weights = self.weights if self.step.traits.weighted else (self.weights != 0).astype(float)
        return weights if self.step.evaluate_trait(self.step.traits.weighted_sum) else weights / weights.sum(axis=0)

    def source_weights(self) -> Array:
        return self.get_effective_weights().reshape(len(self.weights), -1).mean(axis=1)


@dataclass(frozen=True, eq=False)
class FixedPostprocessor(Model):
    """A fixed post-processor, or a normalizer in that role."""

    step: Step
    columns: tuple[str, ...]

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        return self.postprocess(preds, None, metadata)

    def postprocess(self, blend: Array, groups: RowGroups | None, metadata: Metadata = NO_METADATA) -> Array:
        """Apply the step to `blend`, (rows[, columns]), with the rows' `groups` for the column that its `per` names."""
        if groups is None and self.step.per is not None and not is_rowwise(self.step):
            raise KensembleError(f"{self.step.title} works per '{self.step.per}', which these rows do not have.")
        return apply_postprocessor(self.step, blend, self.columns, groups, metadata)


@dataclass(frozen=True, eq=False)
class PlainFunction(Model):
    """A function that a learned plugin returned instead of a `Model`. It cannot be frozen."""

    function: Callable[..., Array]

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        return self.function(preds, metadata=metadata) if self._takes_metadata else self.function(preds)

    @cached_property
    def _takes_metadata(self) -> bool:
        try:
            return "metadata" in inspect.signature(self.function).parameters
        except ValueError:  # some compiled functions have no signature
            return False


@dataclass(frozen=True, eq=False)
class LearnedModel(Model):
    """A learned plugin's model. This wrapper validates its results and attributes its errors to the step."""

    title: str
    model: Model
    combines: bool  # false for a post-processor
    rowwise: bool = True  # models stored without this field were required to be row-wise

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        result = call_plugin(self.title, predict_model, self.model, make_read_only(preds), spread, metadata)
        shape = preds.shape[1:] if self.combines else preds.shape
        has_class_names = np.ndim(result) == 1 and is_text(np.asarray(result))
        return validate_step_output(self.title, result, shape[:1] if has_class_names else shape, text=True)

    def is_cheap(self) -> bool:
        return self.model.is_cheap()

    def source_weights(self) -> Array | None:
        return call_plugin(self.title, self.model.source_weights)

    def get_used_sources(self) -> set[int] | None:
        return call_plugin(self.title, self.model.get_used_sources)

    def describe(self) -> str:
        return call_plugin(self.title, self.model.describe)


@dataclass(frozen=True, eq=False)
class FittedPipeline(Model):
    """A fitted `Recipe`."""

    combiner: Model
    postprocessors: tuple[Model, ...] = ()

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        return self.postprocess(predict_model(self.combiner, preds, spread, metadata), {}, metadata)

    def postprocess(self, blend: Array, groups: Mapping[str, RowGroups], metadata: Metadata) -> Array:
        """Apply the post-processors; `groups` has the rows' groups for each column that a step's `per` names."""
        for model in self.postprocessors:
            if isinstance(model, FixedPostprocessor):
                blend = model.postprocess(blend, groups.get(str(model.step.per)), metadata)
            else:
                blend = predict_model(model, blend, {}, metadata)
        return blend

    def source_weights(self) -> Array | None:
        return self.combiner.source_weights()

    def describe(self) -> str:
        return "; ".join(filter(None, (model.describe() for model in (self.combiner, *self.postprocessors))))


def needs_whole_segment(model: Model) -> bool:
    """Return whether `model` is a combiner or post-processor that is declared neither `rowwise` nor `elementwise`."""
    if isinstance(model, FixedCombiner | FixedPostprocessor):
        return model.step.plugin.kind != "normalizer" and not is_rowwise(model.step)
    return isinstance(model, LearnedModel) and not model.rowwise


def fit_pipeline(recipe: Recipe, training: Training) -> FittedPipeline:
    """Fit each step on all of `training`. A post-processor is fitted on the output of the steps before it."""
    pipeline = FittedPipeline(_fit_combiner(recipe, training))
    for step in recipe.postprocess:
        model: Model = FixedPostprocessor(step, training.truth.columns)
        if step.is_learned:
            blend = predict_training(pipeline, training)
            model = _fit_learned_step(step, Training(blend[None], np.ones(1), training.truth), training)
        pipeline = replace(pipeline, postprocessors=(*pipeline.postprocessors, model))
    return pipeline


def _fit_combiner(recipe: Recipe, training: Training) -> Model:
    step = recipe.combine
    if not step.is_learned:
        weights = stack_weights(training.names, training.weights, recipe.column_weights)
        probabilities = needs_renormalizing(step, weights) and training.origin.training.memoize(_has_probability_rows)
        return FixedCombiner(step, weights, training.names, probabilities)
    training = recipe.adapt_training(training)
    with name_rejected_source(step, training):
        return _fit_learned_step(step, training, training)


def _fit_learned_step(step: Step, inputs: Training, training: Training) -> Model:
    """Fit `step` on `inputs`: `training` for a combiner, and its blend as the only source for a post-processor."""
    is_combiner = step.plugin.kind == "combiner"

    def fit(subset: Training) -> Model:
        arguments = (subset,) if is_combiner else (make_read_only(subset.preds[0]), subset.truth)
        return wrap_learned_model(step, step(*arguments, metadata=subset.metadata))

    if not must_remove_missing_labels(step, training):
        return fit(inputs)
    unfitted = WeightedMean(training.weights) if is_combiner else Identity()
    return wrap_learned_model(step, fit_on_labelled_rows(fit, inputs, unfitted))


def _has_probability_rows(training: Training) -> bool:
    return are_class_probabilities(training.preds)


@contextmanager
def name_rejected_source(step: Step, training: Training) -> Iterator[None]:
    """Convert a `SourceError` from the learned combiner `step` to an error that names the source."""
    try:
        yield
    except SourceError as error:
        raise KensembleError(
            f"{step.title} cannot learn from source '{error.get_source_name(training.names)}': {error}"
        ) from None


def wrap_learned_model(step: Step, result: object) -> LearnedModel:
    """Wrap what the learned `step` returned, which must be a `Model` or a function."""
    if not isinstance(result, Model):
        if not callable(result):
            raise PluginError(f"{step.title} must return a Model or a function, not {type(result).__name__}.")
        result = PlainFunction(result)
    return LearnedModel(step.title, result, step.plugin.kind == "combiner", is_rowwise(step))


def predict_training(pipeline: FittedPipeline, training: Training) -> Array:
    """Predict the rows of `training`. Notes are dropped, or the report would add them to the test rows' counts."""
    origin, rows = training.origin
    if rows is not None and any(map(needs_whole_segment, (pipeline.combiner, *pipeline.postprocessors))):
        return predict_training(pipeline, origin)[rows]
    groups = {name: RowGroups.from_codes(codes) for name, codes in training.truth.groupings.items()}
    with suppress_notes():
        if rows is not None and (pipeline.combiner.is_cheap() or 2 * len(rows) > len(origin.truth)):
            # Predicting the other rows too costs less than copying these out of the matrix.
            blend = _combine_training(pipeline.combiner, origin)[rows]
        else:
            blend = _combine_training(pipeline.combiner, training)
        return pipeline.postprocess(blend, groups, training.metadata)


def _combine_training(combiner: Model, training: Training) -> Array:
    blend = predict_model(combiner, training.preds, training.spread, training.metadata)
    return sort_crossed_quantiles(blend, training.preds, training.truth.columns)
