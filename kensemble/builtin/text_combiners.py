"""Combiners of text: a weighted vote among class labels, and rank fusion of top-k lists."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.labels import encode_labels
from kensemble._utils.notes import note
from kensemble.builtin.ranked_lists import compute_rank_in_row, group_equal_items, parse_ranked_lists
from kensemble.exceptions import KensembleError, SourceError
from kensemble.plugin.decorators import combiner

_PROBABILITY_PATTERN = re.compile(r"-?(\d*\.\d{4,}|\d(\.\d+)?e-\d+)")
_TIE_TOLERANCE = 1e-12  # makes 0.1 + 0.2 tie with 0.3
# Fusion scores are fixed-point integers, whose sum does not depend on the order of addition.
# Totals are rounded to _SCORE_RESOLUTION so that 1/3 + 1/6 ties with 1/2.
_SCORE_SCALE = 1 << 56
_SCORE_RESOLUTION = 1 << 16


@combiner(text=True, robust=True, elementwise=True)
def vote(preds: Array, weights: Array, *, fractions: bool = False) -> Array:
    """The label with the most weight. A tie goes to the source with the largest weight, then to the first listed.

    `1`, `1.0`, `True` and `TRUE` are one label. Long decimals are rejected as probabilities, unless `fractions`.
    """
    priority = _order_by_priority(weights)
    codes, labels = encode_labels(preds.reshape(len(preds), -1))
    if not fractions:
        _reject_probabilities(codes, labels)
    support = _compute_support(codes, weights / weights.sum(), len(labels))[priority]
    is_maximal = support >= support.max(axis=0) - _TIE_TOLERANCE
    winning_sources = priority[is_maximal.argmax(axis=0)]
    cells = np.arange(codes.shape[1])
    winning_codes = codes[winning_sources, cells]
    is_tied = (is_maximal & (codes[priority] != winning_codes)).any(axis=0)
    note("tied votes that went to the source with the largest weight, or the first listed", is_tied.sum())
    if labels[0] == "":
        note("votes that an empty cell won", (winning_codes == 0).sum())
    return preds.reshape(codes.shape)[winning_sources, cells].reshape(preds.shape[1:])


def _reject_probabilities(codes: Array, labels: Sequence[str]) -> None:
    for code, label in enumerate(labels):
        if _PROBABILITY_PATTERN.fullmatch(label):
            raise SourceError(
                int((codes == code).any(axis=1).argmax()),
                f"it holds {label}, which is not a class label. Average probabilities with `weighted` and then use "
                "`postprocess: threshold`; or set `fractions: true` to vote on such values",
            )


def _compute_support(codes: Array, weights: Array, label_count: int) -> Array:
    """Return the total weight of each source's label, shaped (sources, cells) like `codes`.

    Both branches add in source order, so their results are bitwise equal.
    """
    source_count, cell_count = codes.shape
    if label_count > 4 * source_count:  # a (labels, cells) table would be too large
        support = np.zeros(codes.shape)
        for source_codes, weight in zip(codes, weights):
            support += (codes == source_codes) * weight
        return support
    bins = codes * cell_count + np.arange(cell_count)
    return np.bincount(bins.ravel(), np.repeat(weights, cell_count))[bins]


@combiner(text=True, robust=True, ranked_lists=True, elementwise=True)
def fusion(preds: Array, weights: Array, *, k: int | None = None, offset: float = 0.0, separator: str = " ") -> Array:
    """Weighted rank fusion of top-k lists: an item scores weight / (offset + rank) in each source that lists it.

    `k` items are kept; by default as many as the row's longest list. Ties follow the order of the source with the
    largest weight, then of the first listed. A large `offset`, such as 60, favours agreement over rank.
    """
    if offset < 0 or (k is not None and k < 1):
        raise KensembleError("fusion needs `k` of 1 or more, and `offset` of 0 or more")
    priority = _order_by_priority(weights)
    cell_count = preds[0].size
    items = parse_ranked_lists(preds[priority], separator)
    sources, cells = np.divmod(items["row"].to_numpy(), cell_count)
    ranks = items["rank"].to_numpy()

    scaled_weights = (weights / weights.sum() * (offset + 1) * _SCORE_SCALE)[priority]
    scores = (scaled_weights[sources] / (ranks + offset)).astype(np.int64)
    order, group_starts = group_equal_items(cells, items["code"].to_numpy())
    totals = np.add.reduceat(scores[order], group_starts)
    first_occurrences = order[group_starts]
    max_lengths = np.zeros(cell_count, ranks.dtype)
    np.maximum.at(max_lengths, cells, ranks)

    candidates = pl.DataFrame(
        {
            "row": cells[first_occurrences],
            "score": (totals + _SCORE_RESOLUTION // 2) // _SCORE_RESOLUTION,
            "first_occurrence": first_occurrences,
            "item": items["item"].gather(first_occurrences),
            "max_length": max_lengths[cells[first_occurrences]],
        }
    )
    top_items = (
        candidates.sort("row", -pl.col("score"), "first_occurrence")
        .with_row_index("index")
        .filter(compute_rank_in_row() <= (k or pl.col("max_length")))
        .group_by("row", maintain_order=True)
        .agg("item")
    )
    fused = np.full(cell_count, "", object)
    fused[top_items["row"].to_numpy()] = top_items["item"].list.join(separator).to_numpy()
    return fused.reshape(preds.shape[1:])


def _order_by_priority(weights: Array) -> Array:
    """Return the source indices in tie-breaking order: by descending weight, then as listed."""
    if weights.min() < 0:
        raise SourceError(int(weights.argmin()), "its weight is negative, and text cannot be subtracted")
    return np.argsort(-weights, kind="stable")
