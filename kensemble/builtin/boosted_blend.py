"""Gradient-boosted trees that correct a blend, trained on a few summary inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean, reduce_last_axis
from kensemble.builtin.extrapolation import compute_correction_range, extend_linearly
from kensemble.builtin.features import ENCODED_FEATURES, add_features_to_spread
from kensemble.builtin.linear.losses import (
    Loss,
    PinballLoss,
    SoftmaxLoss,
    compute_row_weights,
    create_loss,
    get_metric_quantile,
    transform_labels,
)
from kensemble.builtin.linear.model import predict_in_blocks
from kensemble.builtin.spaces import Link, apply_inverse_link, apply_link, choose_input_link, get_metric_link
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Model, Spread, Training
from kensemble.plugin.truth import Split, Truth

_PARAMS = {
    "max_depth": 3,
    "subsample": 0.6,
    "colsample_bynode": 0.4,
    "min_child_weight": 3,
    "reg_lambda": 10,
    "max_bin": 32,
    "base_score": 0,
    "nthread": 1,  # threads add up histograms in an order that depends on their number
}
_MAX_SOURCE_COUNT = 16
_MAX_SOURCE_COLUMN_COUNT = 36  # sources times prediction columns
_DEVIATION_COUNT = 6  # sources whose deviation from the mean is an input too
_MAX_SAMPLE_SIZE = 60_000
_MIN_SAMPLING_PROBABILITY = 0.02
_PINBALL_WIDTH = np.array(0.3)  # in median absolute residuals
_INPUT_LOG_OFFSET = 1e-4
_MARGIN_LOG_OFFSET = 1e-12


@dataclass(frozen=True)
class _Budget:
    learning_rate: float
    max_round_count: int
    early_stopping_rounds: int
    min_sample_size: int


_DEFAULT_BUDGET = _Budget(learning_rate=0.15, max_round_count=40, early_stopping_rounds=3, min_sample_size=6_000)
# The sources leave small corrections to learn; metadata may leave large ones.
_FEATURES_BUDGET = _Budget(learning_rate=0.2, max_round_count=120, early_stopping_rounds=6, min_sample_size=30_000)


@lru_cache(maxsize=32)
def load_booster(json: str) -> Any:
    """Return the `xgboost.Booster` that `json` describes."""
    import xgboost

    return xgboost.Booster({"nthread": 1}, model_file=bytearray(json, "utf-8"))


@dataclass(frozen=True, eq=False)
class BoostedBlend(Model):
    """A base blend plus trees, added on the `link` scale.

    The booster has an output for each inner split and prediction column. The outputs of the splits are averaged with
    `split_weights`.
    """

    base: Model
    link: Link
    input_link: Link
    source_indices: Array  # the sources that the trees see, most important first
    booster_json: str
    output_scale: float  # the unit of the booster's outputs
    split_weights: Array
    uses_features: bool
    label_range: tuple[float, float] = (-np.inf, np.inf)  # on the link scale; outside it the base is not flattened

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        if self.uses_features:
            spread = add_features_to_spread(spread, metadata)
        return predict_in_blocks(self._predict_block, preds, spread)

    def _predict_block(self, preds: Array, spread: Spread) -> Array:
        margins = _compute_margins(self.link, self.base.predict(preds, spread))
        inputs = _build_inputs(margins, preds[self.source_indices], self.input_link)
        if self.uses_features:
            inputs = np.hstack([inputs, spread[ENCODED_FEATURES][0]], dtype=np.float32)
        outputs = load_booster(self.booster_json).inplace_predict(inputs, predict_type="margin")
        corrections = outputs.reshape(len(margins), len(self.split_weights), -1).swapaxes(0, 1)
        correction = compute_weighted_mean(corrections.astype(float), self.split_weights)
        corrected = extend_linearly(margins + self.output_scale * correction, margins, *self.label_range)
        return apply_inverse_link(self.link, corrected)

    def source_weights(self) -> Array | None:
        return self.base.source_weights()

    def get_used_sources(self) -> set[int] | None:
        base_sources = self.base.get_used_sources()
        return None if base_sources is None else base_sources | set(self.source_indices.tolist())

    def describe(self) -> str:
        return f"xgboost on {len(self.source_indices)} sources, starting from {self.base.describe() or 'a blend'}"


def fit_boosted_blend(
    training: Training,
    splits: Sequence[Split],
    base: Model,
    base_predictions: Array,
    importances: Array,
    uses_features: bool,
) -> list[BoostedBlend]:
    """Boost from `base`, with the number of rounds chosen on `splits`.

    `base_predictions` are shaped like the labels; `importances`, (sources,), rank the sources as inputs. With
    `uses_features`, the training's encoded features are inputs too. Return the mean of the splits' models, then each
    split's model; or an empty list if no round lowers the held-out loss.
    """
    if not splits:
        return []
    budget = _FEATURES_BUDGET if uses_features else _DEFAULT_BUDGET
    truth = training.truth
    link = get_metric_link(truth)
    margins = _compute_margins(link, base_predictions)
    objective = _Objective.from_truth(truth, link, margins.T, splits)
    rows, objective = objective.sample_rows(budget.min_sample_size, truth.seed)

    source_count = np.clip(_MAX_SOURCE_COLUMN_COUNT // margins.shape[1], 1, _MAX_SOURCE_COUNT)
    source_indices = np.argsort(-importances, kind="stable")[:source_count]
    origin, origin_rows = training.origin
    sources = origin.preds[np.ix_(source_indices, rows if origin_rows is None else origin_rows[rows])]
    input_link = choose_input_link(sources, link)

    inputs = _build_inputs(margins[rows], sources, input_link)
    if uses_features:
        inputs = np.hstack([inputs, training.metadata[ENCODED_FEATURES][rows]], dtype=np.float32)
    booster_json = _train_booster(inputs, objective, budget, truth.seed)
    if booster_json is None:
        return []
    split_weights = np.ones(len(splits))
    model = BoostedBlend(
        base, link, input_link, source_indices, booster_json, objective.unit, split_weights, uses_features
    )
    quantile = get_metric_quantile(truth)
    if quantile is None or np.all(
        quantile == 0.5
    ):  # for other quantiles the correction is an offset, needed everywhere
        model = replace(model, label_range=compute_correction_range(truth, link, margins))
    return [model, *(replace(model, split_weights=one_hot) for one_hot in np.eye(len(splits)))]


def _compute_margins(link: Link, predictions: Array) -> Array:
    """Return `predictions` on the `link` scale, as (rows, columns)."""
    return apply_link(link, predictions.reshape(len(predictions), -1), _MARGIN_LOG_OFFSET)


def _build_inputs(margins: Array, sources: Array, input_link: Link) -> Array:
    """Return the trees' float32 inputs, (rows, inputs), from `sources`, (sources, rows) or (sources, rows, columns)."""
    sources = apply_link(input_link, sources.reshape(len(sources), *margins.shape), _INPUT_LOG_OFFSET)
    equal_weights = np.ones(len(sources))
    deviations = sources - compute_weighted_mean(sources, equal_weights)
    disagreement = reduce_last_axis(np.add, np.sqrt(compute_weighted_mean(deviations**2, equal_weights)))
    inputs = [margins, disagreement, *sources]
    if margins.shape[1] == 1:
        inputs += [deviations.min(axis=0), deviations.max(axis=0), *deviations[:_DEVIATION_COUNT]]
    return np.concatenate(inputs, axis=1, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class _Objective:
    """The losses of all splits' models at once. Their corrections to `margins` are (splits, columns, rows)."""

    loss: Loss
    is_classification: bool
    unit: float  # of `labels` and `margins`
    labels: Array  # (columns, rows)
    margins: Array  # (columns, rows)
    weights: Array  # (columns, rows)
    is_training: Array  # (splits, rows)
    is_held_out: Array  # (splits, rows)

    @classmethod
    def from_truth(cls, truth: Truth, link: Link, margins: Array, splits: Sequence[Split]) -> "_Objective":
        labels = transform_labels(truth, link).T
        weights = np.broadcast_to(compute_row_weights(truth), labels.shape)
        if truth.column_weights is not None and link != "log":
            weights = weights * (truth.column_weights / truth.column_weights.mean())[:, None]
        is_training = np.zeros((len(splits), len(truth)), bool)
        is_held_out = np.zeros_like(is_training)
        for index, (training_rows, held_out_rows) in enumerate(splits):
            is_training[index, training_rows] = True
            is_held_out[index, held_out_rows] = True
        loss = create_loss(link)
        is_classification = link in ("logit", "log")
        unit = 1.0
        if not is_classification:
            # XGBoost ignores gains under an absolute threshold, so a regression is boosted in units of its residuals.
            residuals = labels - margins
            unit = float(np.median(np.abs(residuals)) or np.abs(residuals).mean() or 1)
            labels = residuals / unit
            margins = np.zeros_like(labels)
            quantile = get_metric_quantile(truth)
            if quantile is not None:
                loss = PinballLoss(quantile.reshape(-1, 1), _PINBALL_WIDTH)
        return cls(loss, is_classification, unit, labels, margins, weights, is_training, is_held_out)

    def sample_rows(self, min_sample_size: int, seed: int) -> tuple[Array, "_Objective"]:
        """Return the row indices to train on, and their objective with inverse-probability weights.

        Classification rows are sampled in proportion to their gradient and Hessian, which keeps a rare class complete.
        """
        row_count = self.labels.shape[1]
        sample_size = float(np.clip(row_count / 4, min_sample_size, _MAX_SAMPLE_SIZE))
        if self.is_classification and row_count > sample_size:
            gradient, hessian = self.loss.compute_derivatives(self.labels, self.margins)
            importances = np.linalg.norm(gradient * self.weights, axis=0) + (hessian * self.weights).sum(axis=0)
            probabilities = np.minimum(sample_size * importances / importances.sum() + _MIN_SAMPLING_PROBABILITY, 1)
        else:
            probabilities = np.full(row_count, min(2 * sample_size / row_count, 1))
        rows = np.flatnonzero(np.random.default_rng(seed).random(row_count) < probabilities)
        return rows, replace(
            self,
            labels=self.labels.take(rows, axis=1).astype(np.float32),
            margins=self.margins.take(rows, axis=1).astype(np.float32),
            weights=(self.weights.take(rows, axis=1) / probabilities[rows]).astype(np.float32),
            is_training=self.is_training.take(rows, axis=1),
            is_held_out=self.is_held_out.take(rows, axis=1),
        )

    def compute_held_out_loss(self, corrections: Array) -> float:
        """Return the total loss of the rows that a split holds out, each predicted by that split's model."""
        held_out_corrections = (corrections * self.is_held_out[:, None]).sum(axis=0)
        losses = self.loss.compute_values(self.labels, self.margins + held_out_corrections)
        return float(np.sum(losses * self.weights, dtype=np.float64, where=self.is_held_out.any(axis=0)))

    def compute_derivatives(self, corrections: Array) -> tuple[Array, Array]:
        """Return the weighted gradient and Hessian in XGBoost's layout, (rows, splits * columns)."""
        gradient, hessian = self.loss.compute_derivatives(self.labels, self.margins + corrections)
        weights = self.weights * self.is_training[:, None]
        if not self.is_classification:
            weights = weights / hessian.mean()  # so that `min_child_weight` counts rows
        if isinstance(self.loss, SoftmaxLoss):
            hessian = 1.5 * hessian  # damps the step, which the trees of all classes take at once
        row_count = weights.shape[-1]
        return (gradient * weights).reshape(-1, row_count).T, (hessian * weights).reshape(-1, row_count).T


def _train_booster(inputs: Array, objective: _Objective, budget: _Budget, seed: int) -> str | None:
    """Return the booster's JSON at the round with the lowest held-out loss, or None if that is round 0."""
    import xgboost

    corrections = np.zeros((len(objective.is_training), *objective.labels.shape), np.float32)
    # XGBoost takes the number of outputs from the labels' shape, and never reads their values.
    placeholder_labels = corrections.reshape(-1, len(inputs)).T
    matrix = xgboost.QuantileDMatrix(inputs, placeholder_labels, max_bin=_PARAMS["max_bin"], nthread=1)
    booster = xgboost.Booster({**_PARAMS, "learning_rate": budget.learning_rate, "seed": seed}, [matrix])
    best_loss = objective.compute_held_out_loss(corrections)
    best_round_count = 0
    for index in range(budget.max_round_count):
        gradient, hessian = objective.compute_derivatives(corrections)
        booster.boost(matrix, index, grad=gradient, hess=hessian)
        outputs = booster.predict(matrix, output_margin=True)
        corrections = np.ascontiguousarray(outputs.T).reshape(corrections.shape)
        held_out_loss = objective.compute_held_out_loss(corrections)
        if held_out_loss < best_loss:
            best_loss = held_out_loss
            best_round_count = index + 1
        elif index + 1 - best_round_count >= budget.early_stopping_rounds:
            break
    if not best_round_count:
        return None
    return str(booster[:best_round_count].save_raw("json").decode())
