"""Thresholds that convert a score to 0 or 1."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from kensemble._utils.arrays import Array
from kensemble.builtin.decisions.confusion import create_cut_scorer, get_decision_truth
from kensemble.builtin.decisions.line_search import find_minimum, find_smoothed_minimum, list_cut_points
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import postprocessor
from kensemble.plugin.model import Model, Spread
from kensemble.plugin.truth import Truth

_GRID_SIZE = 384
_QUANTILES_PER_CLASS = 48
_DEFAULT_THRESHOLD = 0.5

_Rate = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, eq=False)
class Threshold(Model):
    at: Array  # (1,) or (columns,)

    def predict(self, preds: Array, spread: Spread) -> Array:
        return (preds >= self.at).astype(np.int64)

    def describe(self) -> str:
        if len(self.at) == 1:
            return f"threshold {self.at[0]:.4g}"
        return f"{len(self.at)} thresholds from {self.at.min():.4g} to {self.at.max():.4g}"


def _is_learned(options: Mapping[str, Any]) -> bool:
    return options.get("at") is None and options.get("positive_rate") is None


def _is_rowwise(options: Mapping[str, Any]) -> bool:
    return options.get("positive_rate") is None


@postprocessor(
    learned=_is_learned, thread_safe=True, rowwise=_is_rowwise, decides=True, keeps_columns=True, missing_labels=True
)
def threshold(
    pred: Array,
    truth: Truth | None = None,
    *,
    at: float | list[float] | None = None,
    positive_rate: _Rate | list[_Rate] | None = None,
    per_target: bool = True,
    smooth: bool = False,
) -> Model | Array:
    """1 from a threshold up, else 0. It is fixed by `at` or by `positive_rate`, or else is the best for the metric.

    `positive_rate` is the fraction of the rows that get 1, as nearly as ties allow. `per_target: false` learns one
    threshold for all columns, as does a metric that scores them together (micro F1). `smooth` takes the center of the
    good thresholds rather than the best one.
    """
    if at is not None and positive_rate is not None:
        raise KensembleError("postprocessor 'threshold' takes either `at` or `positive_rate`, not both.")
    if positive_rate is not None:
        rates = _broadcast_option("positive_rate", positive_rate, pred)
        at = list(map(_find_rate_threshold, np.atleast_2d(pred.T), rates))
    if at is not None:
        return Threshold(_broadcast_option("at", at, pred)).predict(pred, {})
    if truth is None or truth.task not in ("binary", "multilabel"):
        raise KensembleError("postprocessor 'threshold' needs `at`, or labels of 0 and 1 to learn it from.")
    return fit_threshold(pred, get_decision_truth(truth), per_target, smooth)


def _broadcast_option(name: str, value: float | list[float], pred: Array) -> Array:
    column_count = pred.shape[1] if pred.ndim > 1 else 1
    if np.size(value) not in (1, column_count):
        raise KensembleError(
            f"postprocessor 'threshold' has {np.size(value)} values in `{name}` for {column_count} columns."
        )
    return np.broadcast_to(value, column_count)


def _find_rate_threshold(values: Array, rate: float) -> float:
    """Return the threshold that the nearest achievable number to `rate * len(values)` of `values` reach."""
    levels, counts = np.unique(values, return_counts=True)
    positive_counts = len(values) - np.r_[0, counts.cumsum()]
    return float(np.r_[levels, np.inf][np.abs(positive_counts - rate * len(values)).argmin()])


def fit_threshold(pred: Array, truth: Truth, per_target: bool, smooth: bool) -> Threshold:
    """Fit one threshold for each column of `pred`, shaped (rows[, columns]), or one for all of them."""
    if not per_target or not truth.scorer.is_columnwise:
        return Threshold(np.array([_search_threshold(pred, truth, smooth)]))
    thresholds = np.full(pred.shape[1], _DEFAULT_THRESHOLD)
    for index in range(pred.shape[1]):
        # A column stays a multi-label problem: as a binary one, a macro average would also score its zeros.
        column = truth.select_column(index)
        rows = np.flatnonzero(~np.isnan(column.y))
        if len(rows):
            column = replace(column, y=column.y[:, None], task=truth.task).take(rows)
            thresholds[index] = _search_threshold(pred[rows, index, None], column, smooth)
    return Threshold(thresholds)


def _search_threshold(pred: Array, truth: Truth, smooth: bool) -> float:
    score_cuts = create_cut_scorer(pred, truth, np.array([0.0, 1.0]))

    def compute_losses(thresholds: Array) -> Array:
        return score_cuts(thresholds[:, None])

    cut_points = list_cut_points(pred)
    classes = [pred[truth.y >= 0.5], pred[truth.y < 0.5]]
    rarest_count = min(map(len, classes))
    if not smooth or not rarest_count:
        return find_minimum(cut_points, compute_losses, _GRID_SIZE)[0]
    # Each class gives half of the candidates, so that a rare one is still split finely.
    levels = np.linspace(0, 1, _QUANTILES_PER_CLASS)
    quantiles = np.concatenate([np.quantile(values, levels, method="nearest") for values in classes])
    indices = np.unique(np.r_[cut_points.searchsorted(quantiles, "right") - 1, len(cut_points) - 1])
    return find_smoothed_minimum(cut_points[indices], compute_losses, rarest_count)
