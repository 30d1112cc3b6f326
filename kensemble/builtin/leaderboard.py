"""Derive weights from public scores and the sources' test predictions, without labels.

For weights that sum to 1, MSE(blend) = w.m - w'Dw / 2, where m holds the sources' MSEs and D their mean squared
differences. For standardized sources r(blend) = w.r / sqrt(w'Cw), where C holds their correlations. In both cases a
blend's statistic is linear in those of the sources, so the scores of past blends are evidence about the sources too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

import numpy as np
from pydantic import Field

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_items
from kensemble.builtin.linear.quadratic import minimize_quadratic
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import combiner
from kensemble.plugin.leaderboard import Leaderboard, LeaderboardFit, PublicScore
from kensemble.plugin.traits import ScoreStatistic

# A rank statistic does not give the fraction of the labels' variance that a source explains. This value is typical
# of a rare class.
_RANK_EXPLAINED_VARIANCE = 0.02
_WEIGHT_DECIMALS = 6  # rounding keeps the last bits of a sum over blocks out of the output
_SUM_PENALTY = 1e6  # constrains the weights to sum to 1


@combiner(public_scores=True)
def leaderboard(
    board: Leaderboard,
    *,
    public: Annotated[float, Field(gt=0, le=1)] = 0.3,
    digits: Annotated[int, Field(ge=0, le=15)] | None = None,
    shrink: Annotated[float, Field(ge=0, le=1e9)] = 1.0,
    negative: bool = False,
    past_runs: bool = True,
) -> LeaderboardFit:
    """Weights from each source's `lb` and the test predictions, with no OOF. This fits the public split.

    `public` is the share of test rows that are scored, and `digits` the scores' decimals (by default, as typed).
    `shrink` scales the penalty toward the registry's weights. `negative` allows weights below 0.
    With `past_runs`, the scores of earlier blends of the same files count too.
    """
    scores = [score for score in board.scores if past_runs or score.run_id is None]
    if not scores:
        raise KensembleError("leaderboard needs each source's public score, such as `a.csv: {lb: 0.912}`")
    if digits is None:
        digits = max(-int(Decimal(repr(score.score)).as_tuple().exponent) for score in scores)
    settings = _Settings(max(public * board.row_count, 1), shrink, np.full(len(board.names), not negative))
    is_squared_error = board.score_model.statistic is ScoreStatistic.SQUARED_ERROR
    problem = _SquaredErrorProblem(board, settings) if is_squared_error else _CorrelationProblem(board, settings)

    statistics, standard_error = _estimate_source_statistics(board, problem, scores, digits)
    weights = problem.optimize_weights(statistics, standard_error, board.weights / np.abs(board.weights).sum())
    if not weights.sum() > 0:
        raise KensembleError("by these scores no source is better than chance; check each lb, and the metric")
    weights = np.round(weights / weights.sum(), _WEIGHT_DECIMALS) + 0.0  # adding 0.0 turns -0.0 into 0.0

    coefficients, intercept = problem.linearize_statistic(weights)
    blend_statistic = problem.clip_statistic(float(coefficients @ statistics) + intercept)
    to_score = board.score_model.to_score
    return LeaderboardFit(weights, to_score(blend_statistic) if to_score else None, scores)


@dataclass(frozen=True)
class _Settings:
    public_row_count: float
    shrink: float
    nonnegative: Array  # (sources,), true where the weight is constrained


class _SquaredErrorProblem:
    def __init__(self, board: Leaderboard, settings: _Settings) -> None:
        self._settings = settings
        self._gram = board.gram
        self._distances = np.diag(board.gram)[:, None] + np.diag(board.gram) - 2 * board.gram

    def linearize_statistic(self, weights: Array) -> tuple[Array, float]:
        """Return `coefficients` and `intercept`: the blend's statistic is `coefficients @ statistics + intercept`."""
        weights = weights / weights.sum()
        return weights, -float(weights @ self._distances @ weights) / 2

    def estimate_linearization_error(self, weights: Array) -> float:
        """Return the error of `linearize_statistic` due to the public rows being a sample of the test rows."""
        _, intercept = self.linearize_statistic(weights)
        return 3 * abs(intercept) / self._settings.public_row_count**0.5

    def clip_statistic(self, value: float) -> float:
        return max(value, 0.0)

    def optimize_weights(self, statistics: Array, standard_error: float, prior: Array) -> Array:
        """Minimize the blend's squared error, with a ridge penalty toward `prior`."""
        count = len(statistics)
        # A normal prior on the weights with variance 1 / count, against the noise of sampling and of rounding.
        sampling_noise = count * max(statistics.min(), 0) / self._settings.public_row_count
        ridge = self._settings.shrink * (sampling_noise + count**0.5 * standard_error / 2)
        scale = max(self._gram.max(), ridge, np.ptp(statistics)) or 1.0
        hessian = (self._gram + ridge * np.eye(count)) / scale + _SUM_PENALTY
        linear_term = ((np.diag(self._gram) - statistics + statistics.min()) / 2 + ridge * prior) / scale + _SUM_PENALTY
        return minimize_quadratic(hessian, linear_term, self._settings.nonnegative, np.ones(count))


class _CorrelationProblem:
    def __init__(self, board: Leaderboard, settings: _Settings) -> None:
        self._settings = settings
        self._is_ranked = board.score_model.statistic is ScoreStatistic.RANK_CORRELATION
        self._deviations = np.sqrt(np.maximum(np.diag(board.gram), 0))
        constant_names = [name for name, deviation in zip(board.names, self._deviations) if not deviation]
        if constant_names:
            raise KensembleError(
                f"{format_items(constant_names)} predicts the same for every row, so it has no correlation; drop it"
            )
        self._correlations = board.gram / self._deviations / self._deviations[:, None]

    def linearize_statistic(self, weights: Array) -> tuple[Array, float]:
        standardized = weights * self._deviations
        variance = max(float(standardized @ self._correlations @ standardized), 1e-300)
        return standardized / variance**0.5, 0.0

    def estimate_linearization_error(self, weights: Array) -> float:
        # A rank metric ranks the blend again, which the linear form does not model.
        relative_error = 0.5 if self._is_ranked else 3 / self._settings.public_row_count**0.5
        coefficients, _ = self.linearize_statistic(weights)
        return abs(float(coefficients.sum()) - 1) * relative_error

    def clip_statistic(self, value: float) -> float:
        return min(value, 1.0)

    def optimize_weights(self, statistics: Array, standard_error: float, prior: Array) -> Array:
        """Maximize the blend's correlation, with a ridge penalty toward `prior`."""
        count = len(statistics)
        best = max(float(statistics.max()), 1e-6)
        explained = _RANK_EXPLAINED_VARIANCE if self._is_ranked else min(best**2, 1)
        sampling_noise = count * (1 - explained) / explained / self._settings.public_row_count
        ridge = self._settings.shrink * (sampling_noise + count**0.5 * standard_error / best)
        center, _ = self.linearize_statistic(prior)
        linear_term = statistics + ridge * center * max(float(center @ statistics), 0)
        hessian = self._correlations + ridge * np.eye(count)
        return minimize_quadratic(hessian, linear_term, self._settings.nonnegative, np.ones(count)) / self._deviations


def _estimate_source_statistics(
    board: Leaderboard, problem: _SquaredErrorProblem | _CorrelationProblem, scores: Sequence[PublicScore], digits: int
) -> tuple[Array, float]:
    """Return each source's statistic, by weighted least squares over `scores`, and the RMS of their standard errors."""
    to_statistic = board.score_model.to_statistic
    design = np.zeros((len(scores), len(board.names)))
    targets = np.zeros(len(scores))
    errors = np.zeros(len(scores))
    for row, public in enumerate(scores):
        design[row], intercept = problem.linearize_statistic(public.weights)
        targets[row] = to_statistic(public.score) - intercept
        rounding_error = (to_statistic(public.score + 10.0**-digits) - to_statistic(public.score)) / 12**0.5
        error = np.hypot(rounding_error, problem.estimate_linearization_error(public.weights))
        errors[row] = max(error, 1e-10 * abs(targets[row]))
    resolution = np.diag(np.linalg.pinv(design, 1e-6) @ design)  # 1 for each source that the scores determine
    undetermined_names = [name for name, value in zip(board.names, resolution) if value < 1 - 1e-6]
    if undetermined_names:
        raise KensembleError(
            f"leaderboard cannot tell how good {format_items(undetermined_names, 6)} is: give each an lb, "
            "or record the public scores of enough different blends of these files"
        )
    inverse = np.linalg.pinv(design / errors[:, None], 1e-14)
    return inverse @ (targets / errors), float(np.sqrt((inverse**2).sum(axis=1).mean()))
