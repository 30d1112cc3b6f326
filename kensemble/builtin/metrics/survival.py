"""The concordance index, for labels that may be censored and predictions that may be risks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.ranks import rank_rows
from kensemble.builtin.metrics.averages import (
    average_defined_scores,
    compute_weighted_ranks,
    divide_or_default,
    find_run_starts,
)
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import metric
from kensemble.plugin.folds import renumber_codes
from kensemble.plugin.traits import Objective


def _decode_censoring(
    y: Array, metadata: Mapping[str, Array] | None, censored: bool, event: str | None
) -> tuple[Array, Array]:
    """Return the times, and whether each is censored; both are shaped like `y`."""
    if event is None:
        return (np.abs(y), y < 0) if censored else (y, np.zeros(y.shape, bool))
    if censored:
        raise KensembleError("concordance takes either `event` or `censored`, not both.")
    if metadata is None:
        raise KensembleError(f"concordance needs the column '{event}' beside the labels.")
    events = metadata[event]
    invalid = events[~((events == 0) | (events == 1))]
    if len(invalid):
        raise KensembleError(
            f"concordance: the event column '{event}' holds '{invalid[0]}'; use 1 for an event and 0 for censored."
        )
    return y, np.broadcast_to(events == 0, y.T.shape).T


def _compute_targets(
    y: Array, metadata: Mapping[str, Array], *, censored: bool = False, event: str | None = None, risk: bool = False
) -> Array:
    """Return what a good prediction rises with. Each row's value depends on its own label alone."""
    targets = y
    if censored or event is not None:
        times, is_censored = _decode_censoring(y, metadata, censored, event)
        # arcsinh is a logarithm that accepts 0. The log of a censored time understates that of the true time; the
        # correction of 1 is exact for a hazard of 1 / time.
        targets = np.arcsinh(times) + is_censored
    return -targets if risk else targets


def _get_objective(options: Mapping[str, Any]) -> Objective:
    return Objective(targets=partial(_compute_targets, **options)) if any(options.values()) else Objective()


def _get_metadata_columns(options: Mapping[str, Any]) -> list[str]:
    return [options["event"]] if options.get("event") else []


@metric(higher_is_better=True, takes="order", objective=_get_objective, metadata_columns=_get_metadata_columns)
def concordance(
    y: Array,
    pred: Array,
    weight: Array | None = None,
    metadata: Mapping[str, Array] | None = None,
    *,
    censored: bool = False,
    event: str | None = None,
    risk: bool = False,
) -> float:
    """C-index: the fraction of comparable pairs that are predicted in the labels' order; a tie counts as half.

    `event` names a column that is 0 where the label is censored; with `censored`, a label -t means "at least t".
    With `risk`, a higher prediction means a lower label, such as an earlier event.
    """
    if np.isnan(pred).any():
        return np.nan
    times, is_censored = _decode_censoring(y, metadata, censored, event)
    columns = zip(*(np.atleast_2d(values.T) for values in (times, is_censored, -pred if risk else pred)))
    scores = [_score_column(column_times, mask, values, weight) for column_times, mask, values in columns]
    return average_defined_scores(np.array(scores), pred)


def _score_column(times: Array, is_censored: Array, pred: Array, weight: Array | None) -> float:
    if weight is None and not is_censored.any():
        return _score_uncensored_column(times, pred)
    if weight is None:
        weight = np.ones(len(times))
    levels = renumber_codes(2 * renumber_codes(times) + is_censored)  # a censored time follows an equal event time
    event_weight = weight * ~is_censored  # only an event can be the earlier row of a pair
    ranks = renumber_codes(pred)
    concordant_weight = 0.0
    pair_weight = 0.0
    # Each pair is counted at the highest bit in which its levels differ, which needs no loop over the rows.
    for bit in range(int(levels.max()).bit_length()):
        blocks = levels >> (bit + 1)
        is_later = (levels >> bit) & 1
        earlier_weight = event_weight * (1 - is_later)
        later_weight = weight * is_later
        block_totals = np.bincount(blocks, earlier_weight)
        block_offsets = (block_totals.cumsum() - block_totals)[blocks]
        ranks_in_block = compute_weighted_ranks(blocks * len(times) + ranks, earlier_weight) - block_offsets
        concordant_weight += later_weight @ ranks_in_block
        pair_weight += later_weight @ block_totals[blocks]
    return divide_or_default(concordant_weight, pair_weight)


def _score_uncensored_column(y: Array, pred: Array) -> float:
    """Score unweighted rows by counting inversions, which is several times faster than the general method."""
    label_ranks, pred_ranks = ((2 * rank_rows(values[None])[0]).astype(np.int64) for values in (y, pred))
    keys = np.sort(label_ranks << 32 | pred_ranks)
    pred_ranks = keys.astype(np.uint32)
    pair_count = len(y) * (len(y) - 1) // 2 - _count_tied_pairs(keys >> 32)
    tie_count = _count_tied_pairs(np.sort(pred_ranks)) - _count_tied_pairs(keys)
    return divide_or_default(pair_count - _count_inversions(pred_ranks) - tie_count / 2, pair_count)


def _count_tied_pairs(sorted_values: Array) -> int:
    run_lengths = np.diff(find_run_starts(sorted_values), append=len(sorted_values))
    return int(run_lengths @ (run_lengths - 1)) // 2


def _count_inversions(ranks: Array) -> int:
    """Merge sort `ranks`: in each merge, a value of the right half moves left by one position per inversion."""
    keys = ranks << 1  # the lowest bit marks the right half of a block
    positions = np.arange(len(ranks), dtype=np.uint32)
    # At each position, the number of right-half values before the merges minus the number after them.
    net_departures = np.zeros(len(ranks), np.int8)
    for bit in range((len(keys) - 1).bit_length()):
        is_right_half = (positions >> bit).astype(np.int8) & 1
        block_size = 2 << bit
        keys |= is_right_half.view(np.uint8)
        tail_start = len(keys) - len(keys) % block_size
        keys[:tail_start].reshape(-1, block_size).sort()
        keys[tail_start:].sort()
        net_departures += is_right_half - (keys.astype(np.int8) & 1)
        keys &= ~np.uint32(1)
    return int(net_departures @ positions.astype(np.int64))
