"""Mean average precision at k, of ranked lists or of class scores."""

from typing import Literal, NamedTuple

import numpy as np

from kensemble._utils.arrays import Array, is_text, iter_row_slices, reduce_last_axis
from kensemble.builtin.metrics.averages import average_cells
from kensemble.builtin.ranked_lists import parse_ranked_lists
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import metric

_DEFAULT_K = 5


class _Hits(NamedTuple):
    """The relevant items within the first k predictions, sorted by row and then by rank."""

    rows: Array  # (hits,)
    ranks: Array  # (hits,), from 1
    max_counts: Array  # (rows,): the number of relevant items, at most k


@metric(higher_is_better=True, takes="text")
def mapk(
    y: Array,
    pred: Array,
    weight: Array | None = None,
    *,
    k: int | None = None,
    separator: str = " ",
    unlabelled: Literal["zero", "skip"] = "zero",
) -> float:
    """Mean average precision of the first `k` items, of ranked lists or of class probabilities.

    By default `k` is the longest list's length, or 5 for probabilities. A label may list several relevant items.
    A row with none scores 0, or is left out of the mean with `unlabelled: skip`.
    """
    if k is not None and k < 1:
        raise KensembleError(f"mapk needs `k` of 1 or more, not {k}.")
    if is_text(pred) != (y.ndim == 1):
        raise KensembleError("mapk needs one column of ranked lists (combine: fusion), or a column for each class.")
    if not is_text(pred) and np.isnan(pred).any():
        return np.nan
    hits = _find_list_hits(y, pred, k, separator) if is_text(pred) else _find_score_hits(y, pred, k)
    if unlabelled == "skip":
        weight = (hits.max_counts > 0) * (1.0 if weight is None else weight)
        if not weight.any():
            return np.nan
    return average_cells(_compute_average_precisions(hits), weight)


def _find_list_hits(y: Array, pred: Array, k: int | None, separator: str) -> _Hits:
    relevant = parse_ranked_lists(y, separator)
    predicted = parse_ranked_lists(pred, separator)
    k = k or int(predicted["rank"].to_numpy().max(initial=1))
    hits = predicted.filter(predicted["rank"] <= k).join(relevant, on=["row", "item"], how="semi").sort("row", "rank")
    relevant_counts = np.bincount(relevant["row"].to_numpy().astype(np.intp), minlength=len(y))
    return _Hits(hits["row"].to_numpy().astype(np.intp), hits["rank"].to_numpy(), np.minimum(relevant_counts, k))


def _find_score_hits(y: Array, pred: Array, k: int | None) -> _Hits:
    # Lists made by `topk` arrive as scores, with minus infinity for the classes that they omit.
    if k is None:
        k = _DEFAULT_K if pred.min() > -np.inf else int((pred > -np.inf).sum(axis=1).max())
    class_count = pred.shape[1]
    relevant_cells = np.flatnonzero(y >= reduce_last_axis(np.maximum, y).clip(min=np.finfo(float).tiny))
    rows, columns = np.divmod(relevant_cells, class_count)
    scores = pred.take(relevant_cells)
    ranks = np.empty(len(scores), np.intp)
    # Counting the classes ahead of each relevant one costs less than sorting every row. Ties go to the first column.
    for block in iter_row_slices(len(scores), class_count):
        row_scores = pred.take(rows[block], axis=0).T.copy()
        is_earlier_column = np.arange(class_count)[:, None] < columns[block]
        is_ahead = (row_scores > scores[block]) | ((row_scores == scores[block]) & is_earlier_column)
        ranks[block] = 1 + is_ahead.sum(axis=0, dtype=np.min_scalar_type(class_count))
    hits = np.flatnonzero((ranks <= k) & (scores > -np.inf))
    hits = hits[np.argsort(rows[hits] * class_count + ranks[hits], kind="stable")]
    return _Hits(rows[hits], ranks[hits], np.minimum(np.bincount(rows, minlength=len(y)), k))


def _compute_average_precisions(hits: _Hits) -> Array:
    row_count = len(hits.max_counts)
    hit_counts = np.bincount(hits.rows, minlength=row_count)
    cumulative_counts = np.arange(1, len(hits.rows) + 1) - (hit_counts.cumsum() - hit_counts)[hits.rows]
    return np.bincount(hits.rows, cumulative_counts / hits.ranks, row_count) / np.maximum(hits.max_counts, 1)
