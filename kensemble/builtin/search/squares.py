"""Search on squared-error metrics, which depend on the rows only through the Gram matrix of the sources' errors."""

from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.plugin.model import Training

_CHUNK_VALUE_COUNT = 1 << 17  # a chunk of errors stays in the processor's cache
_MAX_GRAM_VALUE_COUNT = 1 << 22
_MAX_FOLD_GRAM_VALUE_COUNT = 1 << 25
_OVERFLOW = 1e300  # replaces infinity, which would give NaN when multiplied by a weight of 0


@dataclass(frozen=True, eq=False)
class GramLoss:
    """A loss that is a monotone function of the metric's, for weights that sum to 1."""

    grams: Array  # (columns, sources, sources)
    root: bool
    column_weights: Array  # (columns,)

    def compute_loss(self, weights: Array) -> float:
        return float(self._sum_columns(self.grams @ weights @ weights))

    def compute_step_losses(self, weights: Array, step: float) -> Array:
        """Return the loss of `(1 - step) * weights + step * source` for each source, shaped (sources,)."""
        remaining = (1 - step) * weights
        products = self.grams @ remaining
        source_errors = self.grams.diagonal(axis1=1, axis2=2)
        return self._sum_columns((products @ remaining)[:, None] + 2 * step * products + step**2 * source_errors)

    def _sum_columns(self, errors: Array) -> Array:
        return self.column_weights @ (np.sqrt(np.maximum(errors, 0)) if self.root else errors)


def create_gram_loss(training: Training) -> GramLoss | None:
    """Return None unless the metric declares `squared_error` and is computed on all rows and labels at once."""
    truth = training.truth
    trait = truth.metric.traits.squared_error
    if trait is None or not truth.is_pooled or truth.has_missing_labels:
        return None
    column_count = truth.y[0].size
    if column_count * len(training.weights) ** 2 > _MAX_GRAM_VALUE_COUNT:
        return None
    squared_error = trait(truth.metric.options) if callable(trait) else trait
    origin, rows = training.origin
    grams = origin.memoize(_compute_total_grams) if rows is None else _compute_subset_grams(origin, rows)
    if squared_error.divisor is not None:
        divisors = np.atleast_1d(squared_error.divisor(truth.y, truth.weight))
        grams = grams / np.where(divisors > 0, divisors, np.inf)[:, None, None]
    column_weights = np.ones(column_count) if truth.column_weights is None else truth.column_weights
    grams = np.nan_to_num(grams, nan=_OVERFLOW, posinf=_OVERFLOW, neginf=-_OVERFLOW)
    return GramLoss(grams, squared_error.root, column_weights)


def _compute_subset_grams(origin: Training, rows: Array) -> Array:
    """If `rows` are whole folds, sum the folds' Gram matrices, so that one pass over the sources serves every fold."""
    fold_ids = origin.truth.fold_ids
    is_used_fold = np.zeros(int(fold_ids.max()) + 1, bool)
    is_used_fold[fold_ids[rows]] = True
    value_count = len(is_used_fold) * origin.truth.y[0].size * len(origin.weights) ** 2
    are_whole_folds = np.array_equal(np.bincount(rows, minlength=len(fold_ids)), is_used_fold.take(fold_ids))
    if are_whole_folds and value_count <= _MAX_FOLD_GRAM_VALUE_COUNT:
        return origin.memoize(_compute_fold_grams)[is_used_fold].sum(axis=0)
    return _compute_grams(origin, [np.sort(rows)])[0]


def _compute_total_grams(origin: Training) -> Array:
    return _compute_grams(origin, [None])[0]


def _compute_fold_grams(origin: Training) -> Array:
    fold_ids = origin.truth.fold_ids
    return _compute_grams(origin, [np.flatnonzero(fold_ids == fold) for fold in range(int(fold_ids.max()) + 1)])


def _compute_grams(origin: Training, subsets: list[Array | None]) -> Array:
    """Return (subsets, columns, sources, sources). A subset is ascending row indices, or None for all rows."""
    truth = origin.truth
    source_count = len(origin.preds)
    preds = origin.preds.reshape(source_count, len(truth), -1)
    y = truth.y.reshape(len(truth), -1)
    chunk_size = max(_CHUNK_VALUE_COUNT // preds[:, 0].size, 2 * source_count)
    grams = np.zeros((len(subsets), y.shape[1], source_count, source_count))
    for start in range(0, len(truth), chunk_size):
        chunk = slice(start, start + chunk_size)
        errors = np.subtract(preds[:, chunk].transpose(2, 0, 1), y[chunk].T[:, None], order="C")
        if truth.weight is not None:
            errors *= np.sqrt(truth.weight[chunk])
        for rows, gram in zip(subsets, grams):
            subset_errors = errors
            if rows is not None:
                first, last = rows.searchsorted([chunk.start, chunk.stop])
                subset_errors = errors.take(rows[first:last] - start, axis=2)
            gram += subset_errors @ subset_errors.transpose(0, 2, 1)
    return grams
