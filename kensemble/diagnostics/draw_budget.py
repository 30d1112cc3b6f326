"""Allocate additional draws to rows so that the summed squared standard error is minimal."""

from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array

_BISECTION_STEP_COUNT = 64


@dataclass(frozen=True)
class AllocationSummary:
    """The effect of a draw allocation. Each error is the root mean square of the rows' standard errors."""

    rows_given: int  # rows that receive at least one draw
    most: int  # the largest allocation to one row
    error_now: float
    error_even: float  # with a uniform allocation
    error_shared: float  # with this allocation
    saved: float  # relative reduction from `error_even` to `error_shared`


def allocate_budget(
    variance: Array, draw_counts: Array, model_counts: Array, budget: int
) -> tuple[Array, AllocationSummary]:
    """Return each row's number of additional draws, and a summary. All arrays have shape (rows,)."""
    variance = shrink_variances(variance, np.maximum(draw_counts - model_counts, 0))
    row_count = len(draw_counts)
    allocation = allocate_draws(variance if variance.any() else np.ones(row_count), draw_counts, budget)

    def compute_error(inverse_counts: Array) -> float:
        return float(np.sqrt(np.mean(variance * inverse_counts)))

    # The remainder of a uniform allocation goes to arbitrary rows, so each has the same probability of one more draw.
    quotient, remainder = divmod(budget, row_count)
    probability = remainder / row_count
    uniform_counts = draw_counts + quotient
    uniform_error = compute_error((1 - probability) / uniform_counts + probability / (uniform_counts + 1))
    optimal_error = compute_error(1 / (draw_counts + allocation))
    return allocation, AllocationSummary(
        rows_given=int(np.count_nonzero(allocation)),
        most=int(allocation.max()),
        error_now=compute_error(1 / draw_counts),
        error_even=uniform_error,
        error_shared=optimal_error,
        saved=1 - optimal_error / uniform_error if uniform_error else 0,
    )


def shrink_variances(variance: Array, degrees_of_freedom: Array) -> Array:
    """Shrink each row's sample variance toward a prior, by Smyth's empirical Bayes estimator (as in limma).

    Without shrinkage, a row whose few draws agree by chance would receive none, and `saved` would be overstated.
    """
    from scipy.special import digamma, polygamma

    is_estimable = (variance > 0) & (degrees_of_freedom > 0)
    if np.count_nonzero(is_estimable) < 2:
        return variance
    shape = degrees_of_freedom[is_estimable] / 2
    log_variance = np.log(variance[is_estimable]) - digamma(shape) + np.log(shape)
    excess_variance = log_variance.var(ddof=1) - polygamma(1, shape).mean()
    shape_grid = np.geomspace(1e6, 1e-2, 400)
    prior_degrees = 2 * np.interp(excess_variance, polygamma(1, shape_grid), shape_grid)
    prior_variance = np.exp(log_variance.mean() + digamma(prior_degrees / 2) - np.log(prior_degrees / 2))
    return (prior_degrees * prior_variance + degrees_of_freedom * variance) / (prior_degrees + degrees_of_freedom)


def allocate_draws(variance: Array, draw_counts: Array, budget: int) -> Array:
    """Return the greedy allocation, where a draw added to a row with n draws gains `variance / (n (n + 1))`.

    It is computed by bisection on the marginal gain of the last draw allocated.
    """
    variance = variance / variance.max()

    def count_draws_above(min_gain: float) -> Array:
        total_counts = np.floor(np.sqrt(variance / min_gain + 0.25) + 0.5)
        return np.maximum(total_counts - draw_counts, 0).astype(np.int64)

    low = 1 / (float(draw_counts.max()) + budget + 2) ** 2
    high = 1.0
    for _ in range(_BISECTION_STEP_COUNT):
        midpoint = float(np.sqrt(low * high))
        if count_draws_above(midpoint).sum(dtype=float) > budget:
            low = midpoint
        else:
            high = midpoint
    allocation = count_draws_above(high)

    # The remainder goes to rows that tie at the threshold.
    marginal_gains = variance / (draw_counts + allocation) / (draw_counts + allocation + 1)
    remainder = budget - int(allocation.sum())
    allocation[np.argsort(-marginal_gains, kind="stable")[:remainder]] += 1
    return allocation
