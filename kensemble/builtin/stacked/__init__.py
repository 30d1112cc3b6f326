"""The `stacked` combiner: a second-level model that takes the sources' predictions as its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import WrapValidator

from kensemble._utils.arrays import Array, reduce_last_axis
from kensemble._utils.formatting import format_count
from kensemble._utils.threads import limit_blas_threads
from kensemble.builtin.boosted_blend import fit_boosted_blend
from kensemble.builtin.extrapolation import LinearExtrapolation
from kensemble.builtin.features import (
    ENCODED_FEATURES,
    WithFeatures,
    add_features_to_spread,
    attach_features,
    has_no_group_features,
    list_feature_columns,
    list_spread_features,
    split_features,
)
from kensemble.builtin.linear.library import fit_linear, predict_training_rows
from kensemble.builtin.linear.losses import compute_row_weights, get_metric_quantile, transform_labels
from kensemble.builtin.linear.model import (
    Terms,
    get_spread_feature,
    predict_in_blocks,
    require_numeric_predictions,
)
from kensemble.builtin.linear.penalty import create_inner_splits
from kensemble.builtin.mixture import Mixture
from kensemble.builtin.spaces import DEFAULT_LOG_OFFSET, Link, apply_inverse_link, get_metric_link
from kensemble.builtin.stacked.boosting import fit_xgboost
from kensemble.builtin.stacked.estimator import fit_estimator, is_estimator
from kensemble.builtin.stacked.forest import fit_forest
from kensemble.builtin.stacked.networks import fit_logistic, fit_mlp, fit_ridge
from kensemble.builtin.stacked.problem import Problem
from kensemble.plugin.decorators import combiner
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Model, Spread, Training, fit_per_target
from kensemble.plugin.traits import MetricInput, Scale
from kensemble.plugin.truth import Truth

_FITTERS = {"xgboost": fit_xgboost, "logistic": fit_logistic, "ridge": fit_ridge, "mlp": fit_mlp, "forest": fit_forest}
_TREE_MODELS = ("xgboost", "forest")
_LINKED_INPUT_MODELS = ("logistic", "mlp")
_LARGE_LIBRARY_VALUE_COUNT = 500_000


def _accept_estimator(value: Any, validate_name: Callable[[Any], Any]) -> Any:
    return value if is_estimator(value) else validate_name(value)


ModelOption = Annotated[Literal["xgboost", "logistic", "ridge", "mlp", "forest"], WrapValidator(_accept_estimator)]


@dataclass(frozen=True, eq=False)
class Stack(Model):
    """A second-level `model`, with the conversions to its inputs and from its outputs."""

    name: str
    terms: Terms
    spread_features: tuple[str, ...]
    model: Model  # maps (rows, inputs) to (rows, columns)
    link: Link
    returns_probabilities: bool
    extrapolation: LinearExtrapolation | None = None
    uses_features: bool = False

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        if self.uses_features:
            spread = add_features_to_spread(spread, metadata)
        return predict_in_blocks(self._predict_block, preds, spread)

    def _predict_block(self, preds: Array, spread: Spread) -> Array:
        sources = self.terms.predict(preds, {})
        result = self.model.predict(_build_inputs(sources, self.spread_features, spread), {})
        if self.returns_probabilities:
            result = np.clip(result, DEFAULT_LOG_OFFSET, 1 - DEFAULT_LOG_OFFSET)
            return result / reduce_last_axis(np.add, result) if self.link == "log" else result
        if self.extrapolation is not None:
            result = self.extrapolation.extend(result, sources.astype(np.float32))
        return apply_inverse_link("log1p", result) if self.link == "log1p" else result

    def describe(self) -> str:
        return " and ".join([f"{self.name} on the predictions", *self.spread_features])


@combiner(
    learned=True,
    thread_safe=True,
    weighted=False,
    float32=True,
    spread=list_spread_features,
    rowwise=has_no_group_features,
    metadata_columns=list_feature_columns,
    scale=Scale.LABEL,
)
def stacked(
    training: Training,
    *,
    model: ModelOption = "xgboost",
    params: dict[str, Any] | None = None,
    features: Sequence[str] = (),
    group_features: str | None = None,
    per_target: bool = False,
    average_folds: bool = False,
) -> Model:
    """Train a second model on the sources' predictions: xgboost, logistic, ridge, mlp or forest.

    From Python, `model` may be any scikit-learn estimator. `params` go to XGBoost or scikit-learn, over defaults that
    suit the number of rows. logistic and mlp see logits or log probabilities; the others see the predictions as they
    are. `features` adds metadata columns, or the std, iqr or range of each source's draws; `group_features` adds
    statistics of the predictions within each group of a column. `average_folds` predicts with the mean of one model
    for each fold, not with one model of all rows.
    """
    require_numeric_predictions(training, "stacked")
    spread_features, columns = split_features(features)
    training, encoder = attach_features(training, columns, group_features)
    truth = training.truth
    is_xgboost = model == "xgboost"
    is_large = training.origin.training.preds.size >= _LARGE_LIBRARY_VALUE_COUNT
    fit: Callable[[Training], Model]
    if is_xgboost and is_large and not params and not spread_features:
        fit = _fit_trees_from_linear
    else:
        fit = partial(_fit_stack, model=model, params=params or {}, spread_features=spread_features)
        has_column_quantiles = is_xgboost and not _targets_center(truth)
        per_target = per_target or has_column_quantiles

    if average_folds:
        models = tuple(fit_per_target(fit, training.take(rows), per_target) for rows, _ in truth.splits())
        description = f"{models[0].describe()}, mean of {format_count(len(models), 'fold model')}"
        fitted: Model = Mixture(models, np.ones(len(models)), description)
    else:
        fitted = fit_per_target(fit, training, per_target)
    return fitted if encoder is None else WithFeatures(encoder, fitted)


def _targets_center(truth: Truth) -> bool:
    """Return whether the metric rewards the mean or the median, and not another quantile."""
    quantile = get_metric_quantile(truth)
    return quantile is None or bool(np.all(quantile == 0.5))


def _fit_trees_from_linear(training: Training) -> Model:
    """Boost from a linear blend. Trees alone need many rounds, on every source, to approximate a weighted sum."""
    splits = create_inner_splits(replace(training.truth, folds=3))
    with limit_blas_threads():
        base = fit_linear(training, splits, negative=True, fit_folds=False)[0]
        base_predictions = predict_training_rows(base, training)
        uses_features = ENCODED_FEATURES in training.metadata
        importances = np.abs(base.source_weights())
        models = fit_boosted_blend(training, splits, base, base_predictions, importances, uses_features)
    return models[0] if models else base


def _fit_stack(training: Training, model: Any, params: Mapping[str, Any], spread_features: tuple[str, ...]) -> Stack:
    truth = training.truth
    name = type(model).__name__ if is_estimator(model) else model
    link = get_metric_link(truth)
    if name == "ridge" and link == "log1p":
        link = "raw"
    is_classification = link in ("logit", "log")
    terms = Terms.from_training(training, link if name in _LINKED_INPUT_MODELS else "raw")
    sources = terms.compute_for_training(training, np.float32 if name in _TREE_MODELS else np.float64)
    labels = transform_labels(truth, link)
    extrapolation = None
    if name in _TREE_MODELS and not is_classification and _targets_center(truth):
        extrapolation = LinearExtrapolation.from_rows(sources, labels, link)
    weights = compute_row_weights(truth) * (1 if truth.weight is None else truth.weight.mean())
    spread = training.spread if spread_features else {}
    uses_features = ENCODED_FEATURES in training.metadata
    if uses_features:
        spread = add_features_to_spread(spread, training.metadata)
    problem = Problem(
        name=name,
        inputs=_build_inputs(sources, spread_features, spread),
        labels=labels,
        weights=None if np.all(weights == 1) else weights,
        link=link if is_classification else "raw",
        quantile=get_metric_quantile(truth),
        params=params,
        seed=truth.seed,
    )
    del sources  # with several columns, the inputs are a copy
    with limit_blas_threads():
        fitted = fit_estimator(problem, model) if is_estimator(model) else _FITTERS[name](problem)
    # Clipping would create ties, so a regressor's scores are clipped only if the metric needs probabilities.
    is_unbounded = name == "ridge" or (is_estimator(model) and not hasattr(model, "predict_proba"))
    needs_probabilities = truth.metric.traits.takes is MetricInput.PROBABILITIES
    returns_probabilities = is_classification and (needs_probabilities or not is_unbounded)
    return Stack(name, terms, spread_features, fitted, link, returns_probabilities, extrapolation, uses_features)


def _build_inputs(sources: Array, spread_features: Sequence[str], spread: Spread) -> Array:
    """Return (rows, inputs): each column of `sources`, (sources, rows, columns), of their spread, then the features."""
    blocks = [sources, *(get_spread_feature(spread, name).reshape(sources.shape) for name in spread_features)]
    terms = np.concatenate(blocks, dtype=sources.dtype) if spread_features else sources
    inputs = terms.transpose(1, 0, 2).reshape(sources.shape[1], -1)
    if ENCODED_FEATURES not in spread:
        return inputs
    return np.hstack([inputs, spread[ENCODED_FEATURES][0]], dtype=inputs.dtype)
