"""The `derivatives` trait of metrics that depend only on the order of each column's predictions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.metrics.averages import sample_rows
from kensemble.plugin.truth import Truth

# With fewer distinct predictions, a blend gains by breaking ties, which no derivative describes.
_MIN_DISTINCT_PREDICTIONS = 100


class ColumnDerivatives(NamedTuple):
    """The derivatives of one column's loss by each row's prediction."""

    gradient: Array  # (rows,)
    curvature: Array  # (sample,), scaled so that the sampled rows stand for all rows


def compute_rank_derivatives(
    differentiate_column: Callable[[Array, Array, Array, Array], ColumnDerivatives | None],
    truth: Truth,
    blend: Array,
    take_rows: Callable[[Array], Array],
) -> tuple[Array, Array] | None:
    """Combine `differentiate_column(y, pred, weight, sampled_rows)` over the columns whose labels vary.

    The sampled rows are sorted by their prediction.
    """
    weight = np.ones(len(truth)) if truth.weight is None else truth.weight
    rows = sample_rows(len(truth))
    sample = take_rows(rows)
    sample = sample.reshape(*sample.shape[:2], -1)
    gradient = np.zeros((len(truth), sample.shape[2]))
    hessian = np.zeros((len(sample), len(sample)))
    for column, (y, pred) in enumerate(zip(np.atleast_2d(truth.y.T), np.atleast_2d(blend.T))):
        if y.min() == y.max():
            continue
        order = pred[rows].argsort()
        if np.count_nonzero(np.diff(pred[rows[order]])) < _MIN_DISTINCT_PREDICTIONS:
            return None
        derivatives = differentiate_column(y, pred, weight, rows[order])
        if derivatives is None:
            return None
        gradient[:, column] = derivatives.gradient
        # Rows that are adjacent in the blend's order differ only in what would reorder them, so a source that is a
        # monotone function of the blend has no curvature.
        directions = np.diff(sample[:, :, column].take(order, axis=1))
        directions *= np.sqrt(derivatives.curvature[1:] / 2)
        hessian += directions @ directions.T
    return gradient.reshape(blend.shape), hessian
