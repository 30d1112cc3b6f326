"""Metrics of predicted probabilities. Labels may be soft."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.metrics.averages import (
    are_classes,
    average_cells,
    average_rows,
    estimate_hessian,
    prepare_cell_average,
    sample_rows,
)
from kensemble.plugin.decorators import metric
from kensemble.plugin.traits import Objective, ScoreModel, ScoreStatistic, SquaredError
from kensemble.plugin.truth import Truth

_MIN_PROBABILITY = 1e-15  # Kaggle's bound
_NEGLIGIBLE_PROBABILITY = 1e-7
_MAX_CHECKED_ROW_COUNT = 10_000
_ROUNDING_MARGIN = 1e-9


def _compute_negative_log(probability: Array) -> Array:
    result = np.clip(probability, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.negative(np.log(result, out=result), out=result)


def _compute_class_negative_log(pred: Array) -> Array:
    """Return the negative log of class probabilities, after rescaling each row to sum to 1 as Kaggle does."""
    pred = np.maximum(pred, _MIN_PROBABILITY)
    pred /= (pred @ np.ones(pred.shape[1]))[:, None]
    return _compute_negative_log(pred)


def _compute_log_losses(y: Array, pred: Array, task: str) -> Array:
    """Return the log loss of each row of a multiclass task, shaped (rows,), and otherwise of each cell."""
    if are_classes(y, task):
        return np.einsum("rc,rc->r", y, _compute_class_negative_log(pred))
    if not np.all((y == 0) | (y == 1)):
        return y * _compute_negative_log(pred) + (1 - y) * _compute_negative_log(1 - pred)
    # Hard labels need one logarithm for each cell: of `pred` where y is 1, and of `1 - pred` where it is 0.
    label_probability = np.subtract(y, 1, dtype=float)
    label_probability += pred
    label_probability *= 2 * (y == 1).view(np.int8) - 1
    return _compute_negative_log(label_probability)


def _prepare_logloss(y: Array, pred: Array, task: str) -> Callable[[Array], float]:
    return prepare_cell_average(_compute_log_losses(y, pred, task))


def _prepare_logloss_bounds(
    y: Array, weight: Array | None, parts: Array, subsets: Array, task: str
) -> Callable[[Array], Array]:
    """Implement the `score_bounds` trait from the total loss of each part."""
    subset_weights = subsets @ np.bincount(parts, weight, subsets.shape[1])

    def compute_bounds(pred: Array) -> Array:
        losses = _compute_log_losses(y, pred, task).reshape(len(y), -1).mean(axis=1)
        totals = subsets @ np.bincount(parts, losses if weight is None else losses * weight, subsets.shape[1])
        return np.outer(totals / subset_weights, [1 - _ROUNDING_MARGIN, 1 + _ROUNDING_MARGIN])

    return compute_bounds


def _has_avoidable_singularity(y: Array, blend: Array, take_rows: Callable[[Array], Array]) -> bool:
    """Return whether `blend` gives a true label a probability near 0 where a source does not.

    A small step toward that source then lowers the loss by far more than a quadratic approximation predicts.
    """
    is_singular = ((blend < _NEGLIGIBLE_PROBABILITY) & (y > 0)) | ((blend > 1 - _NEGLIGIBLE_PROBABILITY) & (y < 1))
    rows = np.flatnonzero(is_singular.reshape(len(y), -1).any(axis=1))[:_MAX_CHECKED_ROW_COUNT]
    differs = np.abs(take_rows(rows) - blend[rows]) > 1000 * _NEGLIGIBLE_PROBABILITY
    return bool(np.any(is_singular[rows] & differs))


def _compute_logloss_derivatives(
    truth: Truth, blend: Array, take_rows: Callable[[Array], Array], balanced: bool = False
) -> tuple[Array, Array] | None:
    """Implement the `derivatives` trait for the log loss."""

    def apply_weights(labels: Array) -> Array:
        if balanced:
            labels = labels / np.maximum(average_rows(labels, truth.weight), _MIN_PROBABILITY)
        return labels if truth.weight is None else (labels.T * truth.weight).T

    if _has_avoidable_singularity(truth.y, blend, take_rows):
        return None
    probability = np.clip(blend, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    positive = apply_weights(truth.y)
    rows = sample_rows(len(truth))
    gradient = -positive / probability
    curvature = positive[rows] / probability[rows] ** 2
    if are_classes(truth.y, truth.task):  # this term comes from rescaling each row to sum to 1
        gradient += positive.sum(axis=1, keepdims=True) / probability.sum(axis=1, keepdims=True)
    else:
        negative = apply_weights(1 - truth.y)
        gradient += negative / (1 - probability)
        curvature += negative[rows] / (1 - probability[rows]) ** 2
    gradient[probability != blend] = 0  # the loss is flat where the probability is clipped
    return gradient, estimate_hessian(take_rows(rows) - blend[rows], curvature, len(truth))


@metric(
    higher_is_better=False,
    takes="probabilities",
    bounds=(0, 1),
    reweighted=_prepare_logloss,
    score_bounds=_prepare_logloss_bounds,
    derivatives=_compute_logloss_derivatives,
)
def logloss(y: Array, pred: Array, weight: Array | None = None, task: str = "multiclass") -> float:
    """Cross-entropy, in nats."""
    return average_cells(_compute_log_losses(y, pred, task), weight)


def _balance_classes(y: Array, weight: Array) -> Array:
    """Rescale `weight` so that every class of `y`, shaped (rows, columns), has the same total."""
    classes = y if y.shape[1] > 1 else np.hstack([1 - y, y])
    return weight * (classes / np.maximum((classes * weight[:, None]).sum(axis=0), 1e-12)).sum(axis=1)


@metric(
    higher_is_better=False,
    takes="probabilities",
    bounds=(0, 1),
    objective=Objective(row_weights=_balance_classes),
    derivatives=partial(_compute_logloss_derivatives, balanced=True),
)
def balanced_logloss(y: Array, pred: Array, weight: Array | None = None, task: str = "multiclass") -> float:
    """Log loss in which every class that occurs has the same weight."""
    # `losses` and `frequencies` are shaped (classes[, columns]).
    if are_classes(y, task):
        losses = average_rows(y * _compute_class_negative_log(pred), weight)
        frequencies = average_rows(y, weight)
    else:
        classes = [(y, pred), (1 - y, 1 - pred)]
        losses = np.array([average_rows(labels * _compute_negative_log(values), weight) for labels, values in classes])
        frequencies = np.array([average_rows(labels, weight) for labels, _ in classes])
    occurs = frequencies > 0
    return float(np.mean((losses / np.where(occurs, frequencies, 1)).sum(axis=0) / occurs.sum(axis=0)))


def _prepare_kl(y: Array, pred: Array, task: str) -> Callable[[Array], float]:
    return prepare_cell_average(_compute_log_losses(y, pred, task) - _compute_log_losses(y, y, task))


@metric(
    higher_is_better=False,
    takes="probabilities",
    bounds=(0, 1),
    reweighted=_prepare_kl,
    derivatives=_compute_logloss_derivatives,
)
def kl(y: Array, pred: Array, weight: Array | None = None, task: str = "multiclass") -> float:
    """Kullback-Leibler divergence of the prediction from the labels."""
    return logloss(y, pred, weight, task) - logloss(y, y, weight, task)


@metric(
    higher_is_better=False,
    takes="probabilities",
    squared_error=SquaredError(),
    score_model=ScoreModel(ScoreStatistic.SQUARED_ERROR),
)
def brier(y: Array, pred: Array, weight: Array | None = None, task: str = "multiclass") -> float:
    """Squared error of the probability, summed over classes where there is a column for each."""
    return average_cells((y - pred) ** 2, weight) * (y.shape[1] if are_classes(y, task) else 1)
