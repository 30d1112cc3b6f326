"""Reduce a source's draws to one prediction for each row, and measure their spread."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from kensemble._utils.arrays import TILE_VALUE_COUNT, Array, apply_row_scalars, iter_row_slices, sum_rows
from kensemble.exceptions import KensembleError
from kensemble.pipeline.steps import apply_combiner, renormalize_rows
from kensemble.plugin.step import Step, is_rowwise

_QUARTILE_LEVELS = np.linspace(0, 1, 5)
# A product of this many factors within these bounds neither overflows nor underflows.
_FACTOR_COUNT = 10
_MIN_SAFE_FACTOR = 1e-30
_MAX_SAFE_FACTOR = 1e30
SPREAD_NAMES = ("std", "iqr", "range")


def reduce_each_model(draws: Array, model_count: int, step: Step) -> tuple[Array, Array]:
    """Reduce each fold model's draws, without renormalizing.

    `draws` is (draws, rows[, columns]), ordered by model, with NaN where a row lacks a draw. Return the predictions,
    (models, rows[, columns]), and a (models, rows) mask of those to renormalize if the draws are class probabilities.
    """
    by_model = np.split(draws, model_count)
    predictions = np.stack([reduce_ignoring_missing(step, model_draws, False) for model_draws in by_model])
    if draws.ndim < 3 or not step.traits.renormalize:
        return predictions, np.zeros(predictions.shape[:2], bool)
    draw_counts = np.stack([(~np.isnan(model_draws[:, :, 0])).sum(axis=0) for model_draws in by_model])
    return predictions, draw_counts > 1


def reduce_models(predictions: Array, renormalize_mask: Array, step: Step, probabilities: bool) -> Array:
    """Reduce the result of `reduce_each_model` to (rows[, columns]); `predictions` is modified in place."""
    if probabilities and renormalize_mask.any():
        predictions[renormalize_mask] = renormalize_rows(predictions[renormalize_mask])
    return reduce_ignoring_missing(step, predictions, probabilities)


def reduce_ignoring_missing(step: Step, draws: Array, probabilities: bool) -> Array:
    """Combine `draws`, (draws, rows[, columns]), along the first axis, omitting each row's NaN draws."""
    combine = partial(_combine_draws, step, probabilities)
    if draws.dtype.kind != "f" or not np.isnan(draws.min()):
        return combine(draws)
    is_missing = np.isnan(draws).reshape(*draws.shape[:2], -1).any(axis=2)
    draw_counts = len(draws) - is_missing.sum(axis=0)
    if len(draws) > 1 and not is_rowwise(step) and draw_counts.min() != draw_counts.max():
        raise KensembleError(
            f"{step.title} takes the whole segment as one array, but rows have from {draw_counts.min()} to "
            f"{draw_counts.max()} draws. Declare it with rowwise=True if rows are independent, or fill the blanks"
        )
    present_first = draws[np.argsort(is_missing, axis=0, kind="stable"), np.arange(draws.shape[1])]
    result = np.full(draws.shape[1:], np.nan)
    for draw_count in np.unique(draw_counts[draw_counts > 0]):
        rows = draw_counts == draw_count
        result[rows] = combine(present_first[:draw_count, rows])
    return result


def _combine_draws(step: Step, probabilities: bool, draws: Array) -> Array:
    return draws[0] if len(draws) == 1 else apply_combiner(step, draws, np.ones(len(draws)), (), probabilities)


@dataclass(frozen=True)
class DrawSummary:
    """Statistics of each fold model's draws, (models, rows[, columns]); NaN where a model has no draw of a row."""

    count: Array
    quartiles: Array  # with a last axis of 5, from the lowest draw to the highest
    mean: Array
    variance: Array
    fourth_moment: Array | None = None
    gmean: Array | None = None  # NaN for every row of a tile that has a negative draw

    @cached_property
    def std(self) -> Array:
        """The standard deviation with ddof 1, which does not shrink with fewer draws."""
        return np.sqrt(self.variance * self.count / np.maximum(self.count - 1, 1))

    def compute_spread(self) -> dict[str, Array]:
        """Average the models' spreads, so that test rows are comparable with OOF rows, which have one model each."""
        lowest, lower, _, upper, highest = np.moveaxis(self.quartiles, -1, 0)
        spreads = zip(SPREAD_NAMES, (self.std, upper - lower, highest - lowest))
        return {name: average_over_models(values, self.count > 1) for name, values in spreads}


def compute_spread(draws: Array, model_count: int) -> dict[str, Array]:
    """Return the std, IQR and range, each (rows[, columns]), of `draws`, (draws, rows[, columns])."""
    return summarize_draws(split_draws_by_model(draws, model_count)).compute_spread()


def split_draws_by_model(draws: Array, model_count: int) -> Array:
    """Return a view of `draws`, (draws, rows[, columns]), shaped (models, rows[, columns], draws)."""
    return np.moveaxis(draws.reshape(model_count, -1, *draws.shape[1:]), 1, -1)


def average_over_models(values: Array, mask: Array) -> Array:
    """Average `values`, (models, ...), over the models where `mask` is true; 0 where it is true for none."""
    return np.cumsum(np.where(mask, values, 0), axis=0)[-1] / np.maximum(mask.sum(axis=0), 1)


def summarize_draws(draws: Array, extended: bool = False) -> DrawSummary:
    """Summarize the result of `split_draws_by_model`. `fourth_moment` and `gmean` need `extended`."""
    row_slices = iter_row_slices(draws.shape[1], draws[:, 0].size, 4 * TILE_VALUE_COUNT)
    with np.errstate(all="ignore"):
        tiles = [_summarize_tile(draws[:, rows], extended) for rows in row_slices]
    return DrawSummary(*(np.concatenate(parts, axis=1) for parts in zip(*tiles)))


def _summarize_tile(draws: Array, extended: bool) -> list[Array]:
    """Return the fields of `DrawSummary`, working in place on one copy that fits the processor's cache."""
    # Sums run along the last axis of the copy; along another, NumPy's order of addition depends on the block size.
    table = np.array(draws, np.float64, order="C").reshape(-1, draws.shape[-1])
    table.sort()
    is_missing = None
    counts = np.full((1, 1), table.shape[1])
    if np.isnan(table[:, -1]).any():
        is_missing = np.isnan(table)
        counts = counts - is_missing.sum(axis=1, keepdims=True)

    def average_table(squared: bool = False) -> Array:
        if is_missing is not None:
            np.copyto(table, 0, where=is_missing)
        return sum_rows(table, squared) / counts

    quartiles = _interpolate_sorted(table, np.maximum(counts - 1, 0) * _QUARTILE_LEVELS)
    gmean = np.exp(_sum_logarithms(table) / counts) if extended else None
    # The computed mean of .1 .1 .1 is not exactly .1, which would give equal draws a spread.
    mean = np.where(quartiles[:, :1] == quartiles[:, -1:], quartiles[:, :1], average_table())
    np.square(apply_row_scalars(np.subtract, table, mean, out=table), out=table)
    moments = [mean, average_table()]
    if gmean is not None:
        moments += [average_table(squared=True), gmean]
    shape = draws.shape[:-1]
    return [
        np.broadcast_to(counts, mean.shape).reshape(shape),
        quartiles.reshape(*shape, -1),
        *(moment.reshape(shape) for moment in moments),
    ]


def _interpolate_sorted(table: Array, positions: Array) -> Array:
    """Interpolate each row of `table` at fractional `positions`, (rows, k), or (1, k) if all rows share them."""
    lower = np.floor(positions).astype(np.intp)
    upper = np.ceil(positions).astype(np.intp)
    if len(positions) == 1:
        low = table[:, lower[0]]
        high = table[:, upper[0]]
    else:
        low = np.take_along_axis(table, lower, axis=1)
        high = np.take_along_axis(table, upper, axis=1)
    return low + (high - low) * (positions % 1)


def _sum_logarithms(table: Array) -> Array:
    """Sum the logarithms of each sorted row, taking one logarithm for each product of `_FACTOR_COUNT` values."""
    if table[:, 0].min() < 0:
        return np.full((len(table), 1), np.nan)
    product_count = table.shape[1] // _FACTOR_COUNT
    end = product_count * _FACTOR_COUNT
    products = table[:, :end].reshape(len(table), _FACTOR_COUNT, product_count).prod(axis=1)
    sums = sum_rows(np.log(np.concatenate([products, table[:, end:]], axis=1)))
    is_unsafe = ~((table[:, 0] > _MIN_SAFE_FACTOR) & (table[:, -1] < _MAX_SAFE_FACTOR))
    if is_unsafe.any():
        sums[is_unsafe] = np.nansum(np.log(table[is_unsafe]), axis=1, keepdims=True)
    return sums
