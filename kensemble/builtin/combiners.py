"""The fixed numeric combiners. `preds` has shape (sources, rows[, columns]), and no weight is 0."""

from collections.abc import Callable

import numpy as np

from kensemble._utils.arrays import Array, SourceArrays, compute_weighted_mean, compute_weighted_sum, iter_row_slices
from kensemble._utils.notes import note
from kensemble.exceptions import KensembleError, SourceError
from kensemble.plugin.decorators import combiner

_WEIGHT_TOLERANCE = 1e-12  # makes 0.1 + 0.2 equal to 0.3


@combiner(weighted=False, listed=True, elementwise=True, weighted_mean=True)
def mean(preds: SourceArrays, weights: Array) -> Array:
    """The arithmetic mean; weights are ignored."""
    return compute_weighted_mean(preds, np.ones(len(preds)))


@combiner(
    listed=True, elementwise=True, weighted_mean=True, weighted_sum=lambda options: not options.get("rescale", True)
)
def weighted(preds: SourceArrays, weights: Array, *, rescale: bool = True) -> Array:
    """The weighted mean, or with `rescale: false` the weighted sum. Weights may be negative."""
    if not rescale:
        return compute_weighted_sum(preds, weights)
    if weights.sum() <= _WEIGHT_TOLERANCE * np.abs(weights).sum():
        raise KensembleError(f"the weights sum to {weights.sum():.3g}; make it positive, or set rescale: false")
    return compute_weighted_mean(preds, weights)


@combiner(renormalize=True, elementwise=True)
def gmean(preds: Array, weights: Array, *, floor: float = 0.0) -> Array:
    """The geometric mean. One zero makes it zero, unless `floor` sets a lower bound on the values."""
    preds = _apply_floor(preds, floor, "gmean")
    _check_nonnegative_weights(weights)

    def combine_tile(tile: Array) -> Array:
        # Working relative to the maximum returns the exact value where all sources agree.
        maximum = tile.max(axis=0).astype(np.float64, copy=False)
        ratios = tile / np.where(maximum == 0, 1, maximum)
        return maximum * np.exp(compute_weighted_mean(np.log(ratios, out=ratios), weights))

    return _map_tiles(combine_tile, preds)


@combiner(renormalize=True, elementwise=True)
def hmean(preds: Array, weights: Array, *, floor: float = 0.0) -> Array:
    """The harmonic mean. One zero makes it zero, unless `floor` sets a lower bound on the values."""
    preds = _apply_floor(preds, floor, "hmean")
    _check_nonnegative_weights(weights)
    return 1 / compute_weighted_mean(1 / preds, weights)


@combiner(renormalize=True, elementwise=True)
def power(preds: Array, weights: Array, *, p: float = 2.0, root: bool = True) -> Array:
    """The power mean: the mean of x to the `p`, then its `p`-th root unless `root` is false."""
    if p == 0:
        return gmean(preds, weights)
    if p < 0:
        preds = _apply_floor(preds, 0, "power")
    else:
        _check_nonnegative_values(preds)
    _check_nonnegative_weights(weights)
    mean_power = compute_weighted_mean(preds**p, weights)
    return mean_power ** (1 / p) if root else mean_power


@combiner(robust=True, renormalize=True, elementwise=True)
def median(preds: Array, weights: Array) -> Array:
    """The weighted median, which equals numpy's median when the weights are equal."""
    _check_nonnegative_weights(weights)
    source_count = len(preds)
    has_equal_weights = (weights == weights[0]).all()

    def combine_tile(tile: Array) -> Array:
        values, fractions = _sort_with_weights(tile, weights / weights.sum())
        if has_equal_weights:
            return np.add(values[(source_count - 1) // 2], values[source_count // 2], dtype=np.float64) / 2
        cumulative = np.cumsum(fractions, axis=0)
        lower = (cumulative < 0.5 - _WEIGHT_TOLERANCE).sum(axis=0)
        upper = (cumulative < 0.5 + _WEIGHT_TOLERANCE).sum(axis=0)
        return np.take_along_axis(values, np.stack([lower, upper]), axis=0).mean(axis=0, dtype=np.float64)

    return _map_tiles(combine_tile, preds)


@combiner(robust=True, renormalize=True, elementwise=True)
def trimmed(preds: Array, weights: Array, *, cut: float = 0.2) -> Array:
    """The weighted mean without each row's extremes: the fraction `cut` of the sources at each end, at least one."""
    if not 0 < cut < 0.5 or len(preds) < 3:
        raise KensembleError("trimmed needs three sources or more, and a cut above 0 and below 0.5")
    _check_nonnegative_weights(weights)
    trim_count = max(1, int(cut * len(preds)))

    def combine_tile(tile: Array) -> Array:
        values, sorted_weights = _sort_with_weights(tile, weights)
        return compute_weighted_mean(values[trim_count:-trim_count], sorted_weights[trim_count:-trim_count])

    return _map_tiles(combine_tile, preds)


@combiner(name="min", weighted=False, renormalize=True, elementwise=True)
def take_minimum(preds: Array, weights: Array) -> Array:
    """The minimum over the sources."""
    return preds.min(axis=0)


@combiner(name="max", weighted=False, renormalize=True, elementwise=True)
def take_maximum(preds: Array, weights: Array) -> Array:
    """The maximum over the sources."""
    return preds.max(axis=0)


@combiner(name="sorted", renormalize=True, elementwise=True)
def weight_by_rank(preds: Array, weights: Array, *, places: list[float], add: bool = False) -> Array:
    """Weights on each row's sorted values ("h-blend"). `places` has one for each rank, from the lowest value.

    A value's weight is its rank's times its source's or, with `add`, its rank's plus its source's normalized weight.
    """
    if len(places) != len(preds):
        raise KensembleError(f"sorted has {len(places)} places for {len(preds)} sources; give one for each")
    _check_nonnegative_weights(weights)

    def combine_tile(tile: Array) -> Array:
        values, source_weights = _sort_with_weights(tile, weights / weights.sum())
        rank_weights = np.reshape(places, (-1,) + (1,) * (source_weights.ndim - 1))
        value_weights = source_weights + rank_weights if add else source_weights * rank_weights
        if (value_weights.sum(axis=0) <= 0).any():
            raise KensembleError("sorted needs places that leave each row a positive total weight")
        return compute_weighted_mean(values, value_weights)

    return _map_tiles(combine_tile, preds)


def _map_tiles(combine_tile: Callable[[Array], Array], preds: Array) -> Array:
    """Apply `combine_tile` to slices of rows that are small enough for its temporaries to stay in the CPU cache."""
    result = np.empty(preds.shape[1:])
    for rows in iter_row_slices(len(result), max(len(preds) // 4, 4) * result[:1].size):
        result[rows] = combine_tile(preds[:, rows])
    return result


def _sort_with_weights(preds: Array, weights: Array) -> tuple[Array, Array]:
    """Sort along the source axis. The weights are permuted to the shape of `preds`, unless they are all equal."""
    if (weights == weights[0]).all():
        return np.sort(preds, axis=0), weights
    order = np.argsort(preds, axis=0, kind="stable")
    return np.take_along_axis(preds, order, axis=0), weights[order]


def _check_nonnegative_weights(weights: Array) -> None:
    if weights.min() < 0:
        raise SourceError(int(weights.argmin()), "its weight is negative, which only 'weighted' allows")


def _check_nonnegative_values(preds: Array) -> float:
    """Reject a source with a negative value, and return the overall minimum."""
    minima = preds.min(axis=tuple(range(1, preds.ndim)))
    if minima.min() < 0:
        raise SourceError(int(np.argmax(minima < 0)), "it has negative values; try another normalizer or combiner")
    return float(minima.min())


def _apply_floor(preds: Array, floor: float, combiner_name: str) -> Array:
    """Raise the values to `floor`; without one, count the cells that a zero forces to 0."""
    minimum = _check_nonnegative_values(preds)
    if floor > 0:
        return np.maximum(preds, floor)
    if minimum == 0:
        note(f"values that {combiner_name} set to 0 because a source has a zero", (preds == 0).any(axis=0).sum())
    return preds
