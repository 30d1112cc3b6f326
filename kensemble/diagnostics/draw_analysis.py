"""Analyze one source's draws: convergence with the draw count, and how the spread relates to the error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.notes import note, suppress_notes
from kensemble._utils.ranks import compute_pearson, rank_columns
from kensemble.diagnostics.draw_statistics import REDUCER_NAMES, DrawStatistics
from kensemble.diagnostics.figure_sample import choose_plotted_columns
from kensemble.pipeline.transform import SegmentStream, normalize_source
from kensemble.plugin.truth import Truth
from kensemble.registry.resolved import ResolvedSource

_MIN_GAIN_FRACTION = 0.9
_EXAMPLE_COUNT = 5
_ROWS_PER_BIN = 100
_MAX_BIN_COUNT = 50


@dataclass(frozen=True)
class ErrorSummary:
    """The distribution over rows of a relative standard error (RSE), as fractions."""

    mean: float
    spread: float  # standard deviation
    worst: float  # maximum

    @classmethod
    def from_errors(cls, errors: Array) -> "ErrorSummary":
        if not errors.size:
            return cls(np.nan, np.nan, np.nan)
        return cls(float(errors.mean()), float(errors.std()), float(errors.max()))

    def divide_by(self, divisor: float) -> "ErrorSummary":
        return ErrorSummary(self.mean / divisor, self.spread / divisor, self.worst / divisor)


@dataclass(frozen=True)
class ConvergencePoint:
    draws: int  # per fold model
    rse_mean: ErrorSummary
    rse_std: ErrorSummary | None  # None for a single draw
    score: float | None


@dataclass(frozen=True)
class SpreadCorrelation:
    """Rank correlations between a spread statistic and the absolute error."""

    alone: float  # marginal
    beyond_mean: float  # partial, controlling for the prediction
    interval: tuple[float, float]  # 95% interval of `beyond_mean`


@dataclass(frozen=True)
class DrawAnalysis:
    source: str
    models: int
    draws: int  # the maximum per fold model
    fewest_draws: int  # the minimum per row, summed over fold models
    spread: dict[str, float]  # std, iqr and range, averaged over rows
    scores: dict[str, float | None]  # by reducer (mean, gmean, median); empty without labels
    convergence: list[ConvergencePoint]
    enough: int | None  # see `estimate_required_draws`
    enough_for_score: int | None  # see `find_score_plateau`
    signal: dict[str, SpreadCorrelation]  # by spread statistic; empty without labels


@dataclass(frozen=True)
class ExampleRow:
    description: str
    draws: Array
    mean: float
    std: float


def analyze_draws(
    stream: SegmentStream, source: ResolvedSource, statistics: DrawStatistics, truth: Truth | None, tolerance: float
) -> DrawAnalysis:
    """Summarize the draws of `source` on one segment. Scores and spread correlations need `truth`."""
    scores: dict[str, float | None] = {}
    prefix_scores: Sequence[float | None] = [None] * len(statistics.prefix_lengths)
    correlations = {}
    if truth:
        normalized = {
            reducer: _apply_normalizers(stream, source, values) for reducer, values in statistics.reduced.items()
        }
        scores = dict.fromkeys(REDUCER_NAMES)
        scores |= {reducer: truth.score(values) for reducer, values in normalized.items()}
        correlations = correlate_spread_with_error(normalized["mean"], statistics.spread, truth.y)
        prefix_scores = _score_prefixes(stream, source, statistics, truth)
        if "gmean" not in statistics.reduced:
            note("some draws are negative, so they have no gmean", subject=source.name)
    curve = compute_convergence(statistics, prefix_scores)
    return DrawAnalysis(
        source=source.name,
        models=statistics.model_count,
        draws=statistics.prefix_lengths[-1],
        fewest_draws=int(statistics.draw_counts.min()),
        spread={name: float(values.mean()) for name, values in statistics.spread.items()},
        scores=scores,
        convergence=curve,
        enough=estimate_required_draws(statistics, tolerance),
        enough_for_score=find_score_plateau(curve, truth.loss_sign) if truth else None,
        signal=correlations,
    )


def _score_prefixes(
    stream: SegmentStream, source: ResolvedSource, statistics: DrawStatistics, truth: Truth
) -> list[float]:
    """Score the mean of the first n draws, for each n in `statistics.prefix_lengths`."""
    rows = statistics.prefix_rows
    sampled_truth = truth.take(rows)
    if len(sampled_truth) < len(truth):
        note(f"scores by number of draws are of {len(sampled_truth):,} evenly spaced rows", subject=source.name)
    with suppress_notes():  # each prefix would add to the counts in the report's notes
        return [
            sampled_truth.score(_apply_normalizers(stream, source, means, rows)) for means in statistics.prefix_means
        ]


def _apply_normalizers(
    stream: SegmentStream, source: ResolvedSource, values: Array, rows: Array | None = None
) -> Array:
    """Normalize `values`, which cover `rows` of the segment (default: all), as a build does."""
    values = np.ascontiguousarray(values)
    metadata = stream.metadata if rows is None else stream.metadata.take(rows)
    for step in source.normalize:
        groups = stream.get_step_groups(step)
        if groups and rows is not None:
            groups = groups.take(rows)
        values = normalize_source(source, step, values, groups, metadata)
    return values


def compute_convergence(statistics: DrawStatistics, scores: Sequence[float | None]) -> list[ConvergencePoint]:
    """Compute the expected RSE of the mean and of the std at each draw count.

    The moments come from all of a row's draws: moments of the first n would be as noisy as the quantity measured.
    """
    mean = np.abs(statistics.reduced["mean"])
    has_spread = (statistics.draw_counts > 1).reshape(-1, *[1] * (mean.ndim - 1))
    is_defined = (mean > 0) & has_spread
    single_draw_error = ErrorSummary.from_errors(statistics.spread["std"][is_defined] / mean[is_defined])
    kurtosis = statistics.kurtosis[statistics.kurtosis > 0]
    curve = []
    for draw_count, score in zip(statistics.prefix_lengths, scores):
        divisor = math.sqrt(draw_count * statistics.model_count)
        std_error = None
        if draw_count > 1:
            errors = np.sqrt(kurtosis - (draw_count - 3) / (draw_count - 1))
            std_error = ErrorSummary.from_errors(errors).divide_by(2 * divisor)
        curve.append(ConvergencePoint(draw_count, single_draw_error.divide_by(divisor), std_error, score))
    return curve


def estimate_required_draws(statistics: DrawStatistics, tolerance: float) -> int | None:
    """Return the draws per model at which a mean's standard error is `tolerance` times the between-row std.

    Return None if sampling noise explains all the variance between rows.
    """
    within_variance = statistics.variance
    between_variance = statistics.reduced["mean"].var(axis=0).mean() - (within_variance / statistics.draw_counts).mean()
    if not between_variance > 0:
        return None
    mean_variance = within_variance[statistics.draw_counts > 1].mean()
    return max(1, math.ceil(mean_variance / (between_variance * tolerance**2 * statistics.model_count)))


def find_score_plateau(curve: Sequence[ConvergencePoint], loss_sign: float) -> int | None:
    """Return the draw count from which the score keeps 90% of the total gain over one draw; None without a gain."""
    losses = loss_sign * np.array([point.score for point in curve], float)
    gains = losses[0] - losses
    if not gains[-1] > 0:
        return None
    below_plateau = np.flatnonzero(~(gains >= _MIN_GAIN_FRACTION * gains[-1]))
    return curve[int(below_plateau[-1]) + 1].draws


def correlate_spread_with_error(pred: Array, spread: Mapping[str, Array], y: Array) -> dict[str, SpreadCorrelation]:
    """Correlate each spread statistic with `|pred - y|`, before and after controlling for `pred`."""
    pred_ranks = _compute_unit_ranks(pred)
    error_ranks = _compute_unit_ranks(np.abs(pred - y))
    error_residuals = _compute_binned_residuals(error_ranks, pred_ranks)
    correlations = {}
    for name, values in spread.items():
        spread_ranks = _compute_unit_ranks(values)
        partial_correlation, margin = _correlate_residuals(
            _compute_binned_residuals(spread_ranks, pred_ranks), error_residuals
        )
        interval = (max(partial_correlation - margin, -1), min(partial_correlation + margin, 1))
        correlations[name] = SpreadCorrelation(
            compute_pearson(spread_ranks.T, error_ranks.T), partial_correlation, interval
        )
    return correlations


def _compute_unit_ranks(values: Array) -> Array:
    """Return ranks scaled to (0, 1), with shape (columns, rows)."""
    return (rank_columns(values).T - 0.5) / len(values)


def _compute_binned_residuals(values: Array, covariate: Array) -> Array:
    """Return the residuals of a linear fit in each bin of `covariate`; both arrays have shape (columns, rows).

    Subtracting only bin means would leave a common slope, which would appear as a correlation.
    """
    column_count, row_count = covariate.shape
    bin_count = min(max(row_count // _ROWS_PER_BIN, 1), _MAX_BIN_COUNT)
    bins = ((covariate * bin_count).astype(np.intp) + bin_count * np.arange(column_count)[:, None]).ravel()
    bin_sizes = np.maximum(np.bincount(bins), 1)

    def center_in_bins(matrix: Array) -> Array:
        return matrix.ravel() - (np.bincount(bins, matrix.ravel()) / bin_sizes)[bins]

    x = center_in_bins(covariate)
    y = center_in_bins(values)
    slopes = np.bincount(bins, x * y) / np.maximum(np.bincount(bins, x * x), 1e-18)
    return (y - slopes[bins] * x).reshape(values.shape)


def _correlate_residuals(first: Array, second: Array) -> tuple[float, float]:
    """Return the correlation of two (columns, rows) arrays and its 95% margin, with errors clustered by row."""
    if min(first.std(), second.std()) < 1e-9:
        return np.nan, np.nan
    first = first / first.std()
    second = second / second.std()
    correlation = float((first * second).mean())
    influence = (first * second - correlation * (first * first + second * second) / 2).mean(axis=0)
    return correlation, float(1.96 * influence.std() / np.sqrt(len(influence)))


def select_example_rows(stream: SegmentStream, statistics: DrawStatistics) -> list[ExampleRow]:
    """Select rows at evenly spaced quantiles of the std, in ascending order."""
    mean = statistics.reduced["mean"][statistics.example_rows]
    std = statistics.spread["std"][statistics.example_rows]
    draws = statistics.example_draws
    if mean.ndim > 1:
        column_indices, _ = choose_plotted_columns(mean[None], stream.dataset.columns)
        cells = (np.arange(len(mean)), column_indices)
        mean, std, draws = mean[cells], std[cells], draws[cells]
    order = np.argsort(std, kind="stable")
    examples = []
    for index in order[np.linspace(0, len(order) - 1, min(_EXAMPLE_COUNT, len(order))).astype(int)]:
        row = int(stream.rows[int(statistics.example_rows[index])])
        present_draws = draws[index][~np.isnan(draws[index])]
        examples.append(
            ExampleRow(stream.dataset.ids.describe_row(row), present_draws, float(mean[index]), float(std[index]))
        )
    return examples
