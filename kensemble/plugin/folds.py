"""Assign rows to cross-validation folds: stratified, grouped or in time order."""

import numpy as np

from kensemble._utils.arrays import Array

_MAX_QUANTILE_COUNT = 20
_MIN_ROWS_PER_QUANTILE = 20
_QUANTILE_SAMPLE_SIZE = 20_000
_MAX_STRATUM_COUNT = 50
_MAX_BALANCED_GROUP_COUNT = 1000


def sample_groups(codes: Array, fraction: float, seed: int, min_group_count: int = 0) -> Array:
    """Return the ascending rows of a random `fraction` of the groups, whose `codes` count from 0 without gaps."""
    ranks = np.random.default_rng(seed).permutation(codes.max() + 1)
    return np.flatnonzero(ranks[codes] < max(fraction * len(ranks), min_group_count))


def renumber_codes(codes: Array) -> Array:
    """Return the index of each value among the sorted distinct values, shaped (values,)."""
    if (
        codes.dtype.kind in "iu"
        and codes.ndim == 1
        and len(codes)
        and codes.min() >= 0
        and codes.max() < 4 * len(codes)
    ):
        codes = codes.astype(np.intp, copy=False)
        return (np.cumsum(np.bincount(codes) > 0) - 1).take(codes)  # needs no sort
    return np.unique(codes, return_inverse=True)[1].reshape(-1)


def merge_groupings(first: Array, second: Array) -> Array:
    """Return the codes of the smallest groups that split no group of `first` or `second`, all shaped (rows,)."""
    groupings = (renumber_codes(first), renumber_codes(second))
    representatives = np.arange(len(first))  # for each row, the lowest row that is known to be in its merged group
    while True:
        previous = representatives
        for codes in groupings:
            group_minimums = np.full(codes.max() + 1, len(representatives))
            np.minimum.at(group_minimums, codes, representatives)
            representatives = group_minimums[codes]
        representatives = representatives[representatives]  # path halving, so that long chains converge quickly
        if np.array_equal(representatives, previous):
            return representatives


def compute_strata(y: Array, task: str) -> Array:
    """Return the stratum of each row: its class, its rarest positive label, or the quantile of its target."""
    if task == "text":
        return renumber_codes(y.reshape(len(y), -1)[:, 0])
    if task == "multiclass":
        return y.argmax(axis=1)
    if task == "multilabel":
        rarest_first = np.argsort(np.nansum(y, axis=0), kind="stable")
        return np.column_stack([y[:, rarest_first] >= 0.5, np.ones(len(y), bool)]).argmax(axis=1)
    if task == "binary":
        return (y.reshape(len(y), -1).mean(axis=1) >= 0.5).astype(np.intp)
    if y.ndim > 1:
        y = np.nansum(y, axis=1) / np.maximum(np.count_nonzero(~np.isnan(y), axis=1), 1)
    return _compute_quantile_strata(y)


def _compute_quantile_strata(values: Array) -> Array:
    sample = np.sort(values[:: 1 + len(values) // _QUANTILE_SAMPLE_SIZE])
    quantile_count = min(max(len(values) // _MIN_ROWS_PER_QUANTILE, 2), _MAX_QUANTILE_COUNT)
    strata = np.zeros(len(values), np.uint8)
    for edge in np.unique(sample[np.arange(1, quantile_count) * len(sample) // quantile_count]):
        strata += values >= edge
        if sample.searchsorted(edge, "right") - sample.searchsorted(edge) > 1:
            strata += values > edge  # a repeated value, such as a grade, is a stratum of its own
    return strata


def assign_stratified_folds(strata: Array, fold_count: int, seed: int) -> Array:
    """Return the fold of each row: the shuffled rows of each stratum are assigned round-robin."""
    row_count = len(strata)
    shuffled = np.random.default_rng(seed).permutation(row_count)
    narrow_strata = strata.astype(np.min_scalar_type(int(strata.max())))  # numpy radix-sorts narrow integers
    fold_ids = np.empty(row_count, np.min_scalar_type(fold_count))
    round_robin = np.tile(np.arange(fold_count, dtype=fold_ids.dtype), row_count // fold_count + 1)
    fold_ids[shuffled[np.argsort(narrow_strata[shuffled], kind="stable")]] = round_robin[:row_count]
    return fold_ids


def assign_group_folds(groups: Array, strata: Array, fold_count: int, seed: int) -> Array:
    """Return the fold of each row: each group, largest first, joins the fold that has the least of its strata."""
    groups = renumber_codes(groups)
    strata = np.minimum(renumber_codes(strata), _MAX_STRATUM_COUNT - 1)
    group_count = int(groups.max()) + 1
    stratum_count = int(strata.max()) + 1
    counts = np.bincount(groups * stratum_count + strata, minlength=group_count * stratum_count)
    fractions = counts.reshape(group_count, stratum_count) / np.bincount(strata)
    shuffled = np.random.default_rng(seed).permutation(group_count)
    largest_first = shuffled[np.argsort(-(fractions**2).sum(axis=1)[shuffled], kind="stable")]
    large_groups, small_groups = np.split(largest_first, [_MAX_BALANCED_GROUP_COUNT])
    fold_ids = np.empty(group_count, np.intp)
    fold_fractions = np.zeros((fold_count, stratum_count))
    if len(small_groups):  # so many small groups balance out when they are assigned round-robin
        fold_ids[small_groups] = assign_stratified_folds(fractions[small_groups].argmax(axis=1), fold_count, seed)
        np.add.at(fold_fractions, fold_ids[small_groups], fractions[small_groups])
    for group in large_groups:
        fold_ids[group] = np.lexsort((fold_fractions.sum(axis=1), fold_fractions @ fractions[group]))[0]
        fold_fractions[fold_ids[group]] += fractions[group]
    return fold_ids[groups]


def do_groups_span_time(groups: Array, time: Array) -> bool:
    """Return whether most rows are in a group that covers over half of the distinct times; both are (rows,)."""
    groups = renumber_codes(groups)
    time = renumber_codes(time)
    first_times = np.full(groups.max() + 1, time.max())
    last_times = np.zeros(groups.max() + 1, np.intp)
    np.minimum.at(first_times, groups, time)
    np.maximum.at(last_times, groups, time)
    return bool(np.median((last_times - first_times)[groups]) > time.max() / 2)


def assign_time_folds(time: Array, groups: Array | None, period_count: int) -> Array:
    """Return the period of each row, among at most `period_count` of similar size. Equal times stay together."""
    time = renumber_codes(time)
    if groups is not None:  # a group goes with its last row, so that no fit sees later rows
        groups = renumber_codes(groups)
        last_times = np.zeros(groups.max() + 1, np.intp)
        np.maximum.at(last_times, groups, time)
        time = renumber_codes(last_times[groups])
    row_counts = np.bincount(time)
    if len(row_counts) <= period_count:
        return time
    midpoints = np.cumsum(row_counts) - row_counts / 2
    return renumber_codes((midpoints * period_count / len(time)).astype(np.intp))[time]
