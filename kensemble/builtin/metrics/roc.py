"""The area under the ROC curve: its value for many groups at once or under new row weights, bounds and derivatives."""

from collections.abc import Callable

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.metrics.averages import (
    average_defined_scores,
    compute_weighted_ranks,
    divide_or_default,
    sample_rows,
)
from kensemble.builtin.metrics.rank_derivatives import ColumnDerivatives, compute_rank_derivatives
from kensemble.plugin.truth import Truth

_MIN_BIN_EDGE_COUNT = 5
_HISTOGRAM_SIZE = 40_000  # bins times parts times classes; it stays in the processor's cache
_ROUNDING_MARGIN = 1e-9


def compute_group_auc(y: Array, pred: Array, weight: Array | None = None) -> Array:
    """Return the AUC of each group, for arrays shaped (groups, size); NaN for a group with one class."""
    is_positive = y >= 0.5
    lowest = pred.min(axis=1)  # NaN if a prediction is NaN
    if weight is None:
        positive_total = np.array([np.count_nonzero(is_positive)]) if len(y) == 1 else is_positive.sum(axis=1)
        negative_total = y.shape[1] - positive_total
        rank_sums = _sum_positive_ranks(is_positive, pred, lowest.min() >= 0)
    else:
        positive_weight = weight * is_positive
        positive_total = positive_weight.sum(axis=1)
        negative_total = (weight - positive_weight).sum(axis=1)
        rank_sums = np.vecdot(positive_weight, compute_weighted_ranks(pred, weight))
    pair_totals = positive_total * negative_total
    return (rank_sums - positive_total**2 / 2) / np.where((pair_totals > 0) & ~np.isnan(lowest), pair_totals, np.nan)


def _sum_positive_ranks(is_positive: Array, pred: Array, is_non_negative: bool) -> Array:
    """Return each group's sum of `compute_weighted_ranks(pred, None)` over its positives.

    Sorting values is several times faster than finding their order, so neither fast branch calls `argsort`.
    """
    if is_non_negative and pred.dtype.kind == "f":
        return _sum_ranks_of_packed_keys(is_positive, pred)
    if len(pred) > 1:
        return np.vecdot(compute_weighted_ranks(pred, None), is_positive)
    sorted_values = np.sort(pred[0])
    positives = np.sort(pred[0].compress(is_positive[0]))
    lower_counts = sorted_values.searchsorted(positives)
    is_tied = sorted_values.take(lower_counts + 1, mode="clip") == positives
    tie_counts = sorted_values.searchsorted(positives[is_tied], "right") - lower_counts[is_tied] - 1
    return np.array([lower_counts.sum() + (len(positives) + tie_counts.sum()) / 2])


def _sum_ranks_of_packed_keys(is_positive: Array, pred: Array) -> Array:
    # Non-negative floats sort like their bit patterns, and their unused sign bit makes room for the label.
    keys = np.left_shift(pred.view(f"u{pred.itemsize}"), 1, order="C")
    keys |= is_positive
    keys.sort(axis=1)
    sorted_labels = keys.astype(np.uint8)
    sorted_labels &= 1
    rank_sums = np.einsum("gs,s->g", sorted_labels, np.arange(0.5, pred.shape[1]))
    # A positive sorts after the negatives that it ties with, so each such pair is half a rank too high.
    ends_tied_negatives = (keys[:, 1:] ^ keys[:, :-1]) == 1
    for group in np.flatnonzero(ends_tied_negatives.any(axis=1)):
        first_positives = np.flatnonzero(ends_tied_negatives[group]) + 1
        tied_keys = keys[group, first_positives]
        negative_counts = first_positives - keys[group].searchsorted(tied_keys - 1)
        positive_counts = keys[group].searchsorted(tied_keys, "right") - first_positives
        rank_sums[group] -= negative_counts @ positive_counts / 2
    return rank_sums


def prepare_auc(y: Array, pred: Array) -> Callable[[Array], float]:
    """Sort `pred` once, and return the mean AUC of its columns as a function of the row weights."""
    if np.isnan(pred).any():
        return lambda weight: np.nan
    columns = [_prepare_column_auc(*column) for column in zip(np.atleast_2d(y.T), np.atleast_2d(pred.T))]
    if len(columns) == 1:
        return columns[0]
    return lambda weight: average_defined_scores(np.array([score(weight) for score in columns]), pred)


def _prepare_column_auc(y: Array, pred: Array) -> Callable[[Array], float]:
    order = pred.argsort()
    is_positive = (y >= 0.5)[order]
    positive_rows = order[is_positive]
    negative_rows = order[~is_positive]
    lower_counts = pred[negative_rows].searchsorted(pred[positive_rows], "left")
    lower_or_equal_counts = pred[negative_rows].searchsorted(pred[positive_rows], "right")

    def compute_auc(weight: Array) -> float:
        cumulative_weight = np.zeros(len(negative_rows) + 1, np.result_type(weight, np.int64))
        np.cumsum(weight.take(negative_rows), out=cumulative_weight[1:])
        positive_weight = weight.take(positive_rows)
        doubled_wins = cumulative_weight.take(lower_counts) + cumulative_weight.take(lower_or_equal_counts)
        return divide_or_default(positive_weight @ doubled_wins, 2 * positive_weight.sum() * cumulative_weight[-1])

    return compute_auc


def compute_auc_influence(y: Array, pred: Array) -> Array:
    """Implement the `influence` trait with the placement values of DeLong et al. (1988), averaged over the columns."""
    influences = []
    for is_positive, values in zip(np.atleast_2d(y.T) >= 0.5, np.atleast_2d(pred.T)):
        if is_positive.all() or not is_positive.any():
            continue
        ranks = compute_weighted_ranks(values, None)
        influence = np.empty(len(values))
        for rows, sign in [(np.flatnonzero(is_positive), 1), (np.flatnonzero(~is_positive), -1)]:
            lower_counts = ranks[rows] - compute_weighted_ranks(values[rows], None)  # of rows of the other class
            influence[rows] = sign * (lower_counts - lower_counts.mean()) / (len(rows) * (len(values) - len(rows)))
        influences.append(influence)
    return np.mean(influences, axis=0) if influences else np.full(len(y), np.nan)


def prepare_auc_bounds(y: Array, weight: Array | None, parts: Array, subsets: Array) -> Callable[[Array], Array]:
    """Implement the `score_bounds` trait with one histogram: only the order of a pair within a bin is unknown."""
    part_count = subsets.shape[1]
    bin_count = max(_HISTOGRAM_SIZE // (2 * part_count), 1)
    column_offsets = [(2 * parts + (labels >= 0.5)) * bin_count for labels in np.atleast_2d(y.T)]

    def bound_column(offsets: Array, pred: Array) -> Array:
        scaled = pred - pred.min()
        scaled *= (bin_count - 1) / (scaled.max() or 1)
        if not np.isfinite(scaled.sum()):
            return np.tile([-np.inf, np.inf], (len(subsets), 1))
        cells = scaled.astype(np.intp)
        cells += offsets
        histograms = np.bincount(cells, weight, 2 * part_count * bin_count).reshape(part_count, -1)
        negatives, positives = np.split(subsets.astype(float) @ histograms, 2, axis=1)
        upper_wins = np.vecdot(positives, negatives.cumsum(axis=1))
        lower_wins = upper_wins - np.vecdot(positives, negatives)
        return (np.array([lower_wins, upper_wins]) / (positives.sum(axis=1) * negatives.sum(axis=1))).T

    def compute_bounds(pred: Array) -> Array:
        bounds = np.array(list(map(bound_column, column_offsets, np.atleast_2d(pred.T))))
        means = np.nansum(bounds, axis=0) / np.count_nonzero(~np.isnan(bounds), axis=0)
        return means + np.array([-_ROUNDING_MARGIN, _ROUNDING_MARGIN])

    return compute_bounds


def compute_auc_derivatives(
    truth: Truth, blend: Array, take_rows: Callable[[Array], Array]
) -> tuple[Array, Array] | None:
    """Implement the `derivatives` trait for `1 - AUC`, smoothed with histograms of the two classes."""
    if not np.all((truth.y == 0) | (truth.y == 1)):
        return None
    return compute_rank_derivatives(_differentiate_column, truth, blend, take_rows)


def _differentiate_column(y: Array, pred: Array, weight: Array, rows: Array) -> ColumnDerivatives | None:
    """Differentiate `1 - AUC` by each row's prediction; the curvature is computed for the sampled `rows` only.

    Moving a row swaps it with rows of the other class at a rate given by that class's density. Noise costs in
    proportion to both densities and to the slope of the log odds.
    """
    is_positive = y == 1
    classes = [pred.compress(is_positive), pred.compress(~is_positive)]
    levels = np.linspace(0, 1, int(np.clip(np.sqrt(min(map(len, classes))), 4, 64)))
    edges = np.unique([np.quantile(values[sample_rows(len(values))], levels, method="nearest") for values in classes])
    if len(edges) < _MIN_BIN_EDGE_COUNT:
        return None
    edges = np.r_[edges[:-2:2], edges[-1]]
    bins = edges[1:-1].searchsorted(pred, "right")
    cells = 2 * bins + is_positive
    histogram = np.bincount(cells, weight, 2 * len(edges) - 2).reshape(-1, 2)  # (bins, classes)
    class_totals = histogram.sum(axis=0)
    widths = np.diff(edges)
    density = histogram / class_totals / widths[:, None]
    gradient = (density[:, ::-1] * [1, -1] / class_totals).ravel().take(cells) * weight
    smoothed = histogram + weight.mean() / 2
    log_odds = np.sort(np.log(smoothed[:, 1] / smoothed[:, 0]))
    bin_curvature = density.prod(axis=1) * widths * np.gradient(log_odds, (edges[1:] + edges[:-1]) / 2)
    sample_bins = bins[rows]
    curvature = np.maximum(bin_curvature, 0)[sample_bins] / np.bincount(sample_bins)[sample_bins]
    return ColumnDerivatives(gradient, curvature)
