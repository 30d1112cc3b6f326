"""Weighted means, ranks and row samples that the metrics share."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.ranks import rank_rows

_MAX_SAMPLE_ROW_COUNT = 10_000

# Maps the `y`, `pred` and `weight` of one column, each shaped (rows,), to a score.
ColumnMetric = Callable[[Array, Array, Array | None], float]


def are_classes(y: Array, task: str) -> bool:
    """Return whether the columns of `y` are the classes of one label."""
    return y.ndim == 2 and task == "multiclass"


def average_rows(values: Array, weight: Array | None) -> Array:
    """Return the weighted mean of each column of `values`, shaped (rows[, columns])."""
    return values.mean(axis=0) if weight is None else weight @ values / weight.sum()


def average_cells(values: Array, weight: Array | None) -> float:
    """Return the weighted mean of all of `values`, shaped (rows[, columns])."""
    return float(np.mean(average_rows(values, weight)))


def prepare_cell_average(values: Array) -> Callable[[Array], float]:
    """Return `average_cells(values, weight)` as a function of `weight`."""
    return partial(average_cells, values if values.ndim == 1 else values.mean(axis=1))


def score_columns(score_column: ColumnMetric, y: Array, pred: Array, weight: Array | None) -> Array:
    """Return the score of each column, shaped (columns,)."""
    columns = zip(np.atleast_2d(y.T), np.atleast_2d(pred.T))
    return np.array([score_column(labels, values, weight) for labels, values in columns])


def average_defined_scores(scores: Array, pred: Array) -> float:
    """Return the mean of the columns' `scores` that are not NaN; NaN if there is none, or if `pred` holds NaN."""
    is_defined = ~np.isnan(scores)
    if not is_defined.all() and (not is_defined.any() or np.isnan(pred).any()):
        return np.nan
    return float(scores[is_defined].mean())


def transpose_columns(y: Array, pred: Array, weight: Array | None) -> tuple[Array, Array, Array | None]:
    """Return a metric's arguments shaped (columns, rows), as its `score_groups` trait takes them."""
    y = np.atleast_2d(y.T)
    return y, np.atleast_2d(pred.T), None if weight is None else np.broadcast_to(weight, y.shape)


def divide_or_default(numerator: float, denominator: float, default: float = np.nan) -> float:
    return float(numerator / denominator) if denominator else default


def find_run_starts(sorted_values: Array) -> Array:
    """Return the index at which each run of equal values starts."""
    return np.flatnonzero(np.concatenate([[True], sorted_values[1:] != sorted_values[:-1]]))


def compute_weighted_ranks(values: Array, weight: Array | None) -> Array:
    """Return, along the last axis, the weight of the lower values plus half the weight of the equal ones."""
    size = values.shape[-1]
    table = values.reshape(-1, size)
    if weight is None:
        return rank_rows(table).reshape(values.shape) - 0.5
    order = (table.argsort(axis=1) + size * np.arange(len(table))[:, None]).ravel()
    sorted_values = table.ravel()[order]
    starts_run = np.concatenate([[True], sorted_values[1:] != sorted_values[:-1]])
    starts_run[::size] = True
    run_ids = np.cumsum(starts_run) - 1
    run_weights = np.bincount(run_ids, weight.ravel()[order])
    weight_before = np.cumsum(run_weights) - run_weights
    ranks = np.empty(values.size)
    ranks[order] = (weight_before + run_weights / 2)[run_ids] - np.repeat(weight_before[run_ids[::size]], size)
    return ranks.reshape(values.shape)


def sample_rows(row_count: int) -> Array:
    """Return evenly spaced row indices: enough to estimate a Hessian, which needs fewer rows than a gradient."""
    return np.arange(0, row_count, 1 + row_count // _MAX_SAMPLE_ROW_COUNT)


def estimate_hessian(directions: Array, curvature: Array, row_count: int) -> Array:
    """Return the Hessian of a sum of losses over `row_count` rows by the weights, shaped (sources, sources).

    For sampled rows, `directions` is each source minus the blend, shaped (sources, sample[, columns]), and
    `curvature` is the second derivative of each value's loss, shaped (sample[, columns]).
    """
    scaled = (directions * np.sqrt(curvature)).reshape(len(directions), -1)
    return scaled @ scaled.T * (row_count / len(curvature))
