"""Compute per-row statistics of a source's draws in one streaming pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise

import numpy as np

from kensemble._utils.arrays import Array, sum_rows
from kensemble._utils.notes import note
from kensemble._utils.progress import report_progress
from kensemble.data.source_reader import BlockIterator, SourceReader
from kensemble.pipeline.draws import average_over_models, reduce_ignoring_missing, split_draws_by_model, summarize_draws
from kensemble.pipeline.statistics import compute_prime_stride
from kensemble.pipeline.steps import are_class_probabilities
from kensemble.pipeline.transform import SegmentStream, move_draws_to_front
from kensemble.plugin.step import Step, is_rowwise
from kensemble.registry.resolved import ResolvedSource

REDUCER_NAMES = ("mean", "gmean", "median")
_DENSE_PREFIX_LIMIT = 100  # every prefix length up to this one is evaluated
_MAX_PREFIX_VALUES = 1 << 23
_MIN_PREFIX_ROWS = 500
_MAX_EXAMPLE_VALUES = 1 << 20
_MAX_EXAMPLE_ROWS = 200


@dataclass(frozen=True)
class DrawStatistics:
    """Per-row statistics of the draws. Arrays have shape (rows[, columns]) unless stated otherwise."""

    model_count: int
    prefix_lengths: list[int]  # ascending draw counts per model; the last is the total
    reduced: dict[str, Array]  # by reducer; "gmean" is absent if a draw is negative
    spread: dict[str, Array]  # std, iqr and range
    kurtosis: Array  # 0 where all draws are equal
    draw_counts: Array  # (rows,), summed over models
    prefix_rows: Array  # indices of the rows in `prefix_means`
    prefix_means: Array  # (prefix lengths, prefix rows[, columns]): the mean of each model's first draws
    example_rows: Array  # indices of the rows in `example_draws`
    example_draws: Array  # (example rows[, columns], draws)

    @property
    def variance(self) -> Array:
        """The variance of each row's draws, averaged over columns; shape (rows,)."""
        return (self.spread["std"] ** 2).reshape(len(self.draw_counts), -1).mean(axis=1)


@dataclass(frozen=True)
class _ScanState:
    model_count: int
    prefix_lengths: list[int]
    model_reducer: Step
    are_probabilities: bool
    example_stride: int
    prefix_stride: int
    prefix_means: Array  # shared output; each block writes its own rows

    def reduce_models(self, values: Array) -> Array:
        return reduce_ignoring_missing(self.model_reducer, values, self.are_probabilities)


def read_draw_statistics(stream: SegmentStream, source: ResolvedSource, with_prefixes: bool) -> DrawStatistics:
    """Return the statistics of `source`, from the cache if possible. `with_prefixes` fills `prefix_means`."""
    reader = stream.create_reader(source)
    arrays = reader.read_summary(("draw statistics", with_prefixes), partial(_scan_draws, reader, with_prefixes))
    model_count = int(arrays["model_count"])
    if model_count != reader.model_count:
        note("each model has one draw, so the models are analyzed as the draws", subject=source.name)
    return DrawStatistics(
        model_count=model_count,
        prefix_lengths=arrays["prefix_lengths"].tolist(),
        reduced={name: arrays[name] for name in REDUCER_NAMES if name in arrays},
        spread={name: arrays[name] for name in ("std", "iqr", "range")},
        kurtosis=arrays["kurtosis"],
        draw_counts=arrays["draw_counts"],
        prefix_rows=arrays["prefix_rows"],
        prefix_means=arrays["prefix_means"],
        example_rows=arrays["example_rows"],
        example_draws=arrays["example_draws"],
    )


def _scan_draws(
    reader: SourceReader, with_prefixes: bool, parsed_blocks: BlockIterator, may_be_probabilities: bool = True
) -> dict[str, Array]:
    source = reader.source
    row_count = len(reader.rows)
    column_count = len(reader.dataset.columns)
    blocks = (move_draws_to_front(source, block, reader.model_count) for block in parsed_blocks)
    first_block = next(blocks)
    if not is_rowwise(source.reduce_models):
        first_block = np.concatenate([first_block, *blocks], axis=1)
    draw_count = len(first_block)
    model_count = 1 if reader.model_count == draw_count else reader.model_count

    prefix_lengths = _list_prefix_lengths(draw_count // model_count)
    prefix_row_limit = max(_MAX_PREFIX_VALUES // (len(prefix_lengths) * column_count), _MIN_PREFIX_ROWS)
    prefix_stride = compute_prime_stride(row_count, prefix_row_limit)
    prefix_rows = np.arange(0, row_count if with_prefixes else 0, prefix_stride)
    example_row_limit = min(max(_MAX_EXAMPLE_VALUES // (draw_count * column_count), 10), _MAX_EXAMPLE_ROWS)
    state = _ScanState(
        model_count=model_count,
        prefix_lengths=prefix_lengths,
        model_reducer=source.reduce_models,
        are_probabilities=may_be_probabilities and are_class_probabilities(first_block),
        example_stride=compute_prime_stride(row_count, example_row_limit),
        prefix_stride=prefix_stride,
        prefix_means=np.empty((len(prefix_lengths), len(prefix_rows), *first_block.shape[2:])),
    )

    def iter_blocks_with_offsets() -> Iterator[tuple[int, Array]]:
        offset = 0
        for block in chain([first_block], blocks):
            yield offset, block
            offset += block.shape[1]
            report_progress(f"Reading {source.name}", offset, row_count)

    workers = reader.dataset.context.workers
    summaries = list(workers.map(lambda item: _summarize_block(state, *item), iter_blocks_with_offsets()))
    if not all(summary.pop("is_consistent") for summary in summaries):  # a later block is not class probabilities
        return _scan_draws(reader, with_prefixes, reader.iter_draws(store=False), may_be_probabilities=False)
    common_names = [name for name in summaries[0] if all(name in summary for summary in summaries)]
    arrays = {name: np.concatenate([summary[name] for summary in summaries]) for name in common_names}
    return arrays | {
        "model_count": np.array(model_count),
        "prefix_lengths": np.array(prefix_lengths),
        "prefix_rows": prefix_rows,
        "prefix_means": state.prefix_means,
        "example_rows": np.arange(0, row_count, state.example_stride),
    }


def _list_prefix_lengths(draw_count: int) -> list[int]:
    """Return 1 to 100, then multiples of 100 that grow by about half, ending at `draw_count`."""
    lengths = list(range(1, min(draw_count, _DENSE_PREFIX_LIMIT) + 1))
    while lengths[-1] < draw_count:
        lengths.append(min(lengths[-1] * 3 // 200 * 100 + 100, draw_count))
    return lengths


def _summarize_block(state: _ScanState, offset: int, draws: Array) -> dict[str, Array]:
    """Summarize `draws`, shaped (draws, rows[, columns]), whose first row is row `offset` of the segment."""
    row_count = draws.shape[1]
    draws_by_model = split_draws_by_model(draws, state.model_count)
    summary = summarize_draws(draws_by_model, extended=True)
    assert summary.fourth_moment is not None and summary.gmean is not None

    reduced = {"mean": summary.mean, "median": summary.quartiles[..., 2]}
    if not (summary.quartiles[..., 0] < 0).any():
        reduced["gmean"] = summary.gmean
    if state.are_probabilities:
        for name in reduced.keys() - {"mean"}:
            totals = reduced[name].sum(axis=-1, keepdims=True)
            uniform = np.full(reduced[name].shape, 1 / draws.shape[-1])
            reduced[name] = np.divide(reduced[name], totals, out=uniform, where=totals != 0)

    with np.errstate(all="ignore"):
        kurtosis = summary.fourth_moment / summary.variance**2
    arrays = {name: state.reduce_models(values) for name, values in reduced.items()} | summary.compute_spread()
    arrays["is_consistent"] = np.array(not state.are_probabilities or are_class_probabilities(draws))
    arrays["kurtosis"] = average_over_models(kurtosis, np.isfinite(kurtosis))
    arrays["draw_counts"] = summary.count.sum(axis=0).reshape(row_count, -1)[:, 0]
    example_rows = slice(-offset % state.example_stride, None, state.example_stride)
    arrays["example_draws"] = np.moveaxis(draws[:, example_rows], 0, -1).copy()

    prefix_rows = slice(-offset % state.prefix_stride, None, state.prefix_stride)
    if state.prefix_means.size and prefix_rows.start < row_count:
        means = _compute_prefix_means(
            draws_by_model[:, prefix_rows], summary.count[:, prefix_rows], state.prefix_lengths
        )
        means = np.moveaxis(means, -1, 0)
        start = (offset + prefix_rows.start) // state.prefix_stride
        destination = state.prefix_means[:, start : start + means.shape[2]]
        destination[:] = list(map(state.reduce_models, means)) if state.model_count > 1 else means[:, 0]
    return arrays


def _compute_prefix_means(draws: Array, draw_counts: Array, prefix_lengths: list[int]) -> Array:
    """Average the first n draws along the last axis, for each n; a row with fewer draws averages all that it has."""
    if (draw_counts < draws.shape[-1]).any():
        missing_last = np.argsort(np.isnan(draws), kind="stable")
        draws = np.nan_to_num(np.take_along_axis(draws, missing_last, axis=-1))
    if draws.strides[-1] != draws.itemsize:
        draws = draws.copy()
    matrix = draws.reshape(-1, draws.shape[-1])
    span_sums = [sum_rows(matrix[:, start:stop]) for start, stop in pairwise(prefix_lengths[_DENSE_PREFIX_LIMIT - 1 :])]
    sums = np.concatenate([matrix[:, :_DENSE_PREFIX_LIMIT], *span_sums], axis=1)
    sums = np.cumsum(sums, axis=1, out=sums).reshape(*draw_counts.shape, len(prefix_lengths))
    with np.errstate(invalid="ignore"):
        return np.divide(sums, np.minimum(prefix_lengths, draw_counts[..., None], dtype=float), out=sums)
