"""Distinguish OOF rows that kept the initial value of `np.zeros` from true predictions of zero."""

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble.data.roles import has_fractions, sums_to_one

_MIN_ROW_COUNT = 10
_MIN_FOLD_FRACTION = 0.02


def find_zero_rows(values: Array) -> Array:
    """Return the mask (rows,) of the rows of `values` (rows[, columns]) that are 0 in every column."""
    return np.asarray(~values.reshape(len(values), -1).any(axis=1))


def has_unfilled_rows(values: Array, labels: Array, folds: Array | None) -> bool:
    """Return whether the zero rows of `values` include rows that no model predicted.

    `values` and `labels` are (rows[, columns]); `folds` is (rows,). A true zero is informative: the labels of its rows
    are near 0, or resemble those of the smallest other predictions.
    """
    is_zero = find_zero_rows(values)
    if not is_zero.any() or is_zero.all():
        return False
    if np.isnan(labels).any():
        labels = np.where(np.isnan(labels), np.nanmean(labels), labels)
    filled = values[~is_zero]
    is_fractional = has_fractions(filled)
    if values.ndim == 2 and is_fractional and sums_to_one(filled) and sums_to_one(labels):
        return True
    label_sizes = _compute_magnitudes(labels)
    if _has_zero_block(is_zero, label_sizes, folds):
        return True
    if not is_fractional or len(filled) < _MIN_ROW_COUNT:
        return False
    sizes = _compute_magnitudes(filled)
    zero_labels = label_sizes[is_zero]
    other_labels = label_sizes[~is_zero]
    if values.shape == labels.shape:
        mean_error = np.abs(filled - labels[~is_zero]).mean()
        if min(sizes.min(), np.median(zero_labels)) > 4 * mean_error:
            return True
        # Beside true zeros: the source never mispredicts a zero label, yet many of its zeros have large labels.
        missed_count = np.count_nonzero(zero_labels > 4 * mean_error)
        is_separated = np.quantile(sizes, 0.05) > 4 * mean_error and other_labels.all()
        if is_separated and missed_count >= max(_MIN_ROW_COUNT, 0.15 * len(zero_labels)):
            return True
    if len(zero_labels) < _MIN_ROW_COUNT:
        return False
    # Ranks keep the standard error valid for skewed labels.
    ranks = pl.Series(label_sizes).rank().to_numpy()
    other_ranks = ranks[~is_zero]
    if _resembles_all_rows(ranks[is_zero], other_ranks[sizes <= np.quantile(sizes, 0.1)], other_ranks):
        return True
    has_typical_labels = zero_labels.mean() > 0.75 * other_labels.mean()
    return bool(is_zero.mean() >= _MIN_FOLD_FRACTION and has_typical_labels and _excludes_exact_zero(filled, sizes))


def _compute_magnitudes(values: Array) -> Array:
    return np.asarray(np.abs(values).reshape(len(values), -1).mean(axis=1))


def _has_zero_block(is_zero: Array, label_sizes: Array, folds: Array | None) -> bool:
    """Return whether a fold or a run of rows is all zero, beyond chance, although its labels are not small."""
    edges = np.flatnonzero(np.diff(is_zero, prepend=False, append=False)).reshape(-1, 2)
    longest_run = np.zeros(len(is_zero), bool)
    longest_run[slice(*edges[np.diff(edges).argmax()])] = True
    blocks = [longest_run]
    if folds is not None:
        blocks += [folds == fold for fold in np.setdiff1d(folds, folds[~is_zero])]
    for block in blocks:
        row_count = np.count_nonzero(block)
        if row_count < max(_MIN_ROW_COUNT, _MIN_FOLD_FRACTION * len(block)):
            continue
        probability = is_zero[~block].mean() ** row_count * len(block)
        if probability < 1e-9 and label_sizes[block].mean() > 0.5 * label_sizes[~block].mean():
            return True
    return False


def _resembles_all_rows(zero_labels: Array, nearest_labels: Array, other_labels: Array) -> bool:
    """Return whether `zero_labels` differ from `nearest_labels`, of the smallest predictions, toward `other_labels`."""
    trend = other_labels.mean() - nearest_labels.mean()
    difference = (zero_labels.mean() - nearest_labels.mean()) * np.sign(trend)
    standard_error = np.sqrt(zero_labels.var() / len(zero_labels) + nearest_labels.var() / len(nearest_labels))
    return bool(difference > max(4 * standard_error, 0.25 * abs(trend)))


def _excludes_exact_zero(filled: Array, sizes: Array) -> bool:
    """Return whether `filled` is continuous, and neither clipping nor a threshold around 0 explains exact zeros."""
    if len(np.unique(sizes)) < 0.5 * len(sizes):
        return False
    has_gap = sizes.min() > 0.25 * np.median(sizes)
    has_both_signs = 0.1 < (filled < 0).mean() < 0.9
    return bool(has_gap != has_both_signs)
