"""One-dimensional searches over a loss that is a step function."""

from collections.abc import Callable

import numpy as np

from kensemble._utils.arrays import Array

# Maps candidate values to their losses, both shaped (candidates,).
LossFunction = Callable[[Array], Array]


def list_cut_points(values: Array) -> Array:
    """Return an ascending cut point for every way to split `values`, including those that leave one side empty."""
    levels = np.unique(values).astype(float)
    midpoints = np.maximum((levels[1:] + levels[:-1]) / 2, np.nextafter(levels[:-1], np.inf))
    return np.concatenate([levels[:1], midpoints, np.nextafter(levels[-1:], np.inf)])


def find_minimum(candidates: Array, compute_losses: LossFunction, grid_size: int) -> tuple[float, float]:
    """Return the best of the ascending `candidates` and its loss; of several that tie, the middle one.

    More than `grid_size` candidates are searched by refining a grid of that size around its best point.
    """
    while True:
        indices = np.unique(np.linspace(0, len(candidates) - 1, grid_size).round().astype(int))
        losses = compute_losses(candidates[indices])
        tied = np.flatnonzero(losses == losses.min())
        best = tied[len(tied) // 2]
        if len(indices) == len(candidates):
            return float(candidates[best]), float(losses[best])
        candidates = candidates[indices[max(best - 2, 0)] : indices[min(best + 2, len(indices) - 1)] + 1]


def find_smoothed_minimum(candidates: Array, compute_losses: LossFunction, row_count: float) -> float:
    """Return the center of the good `candidates`, which generalizes better than the best one.

    Near its optimum such a loss has noise of order `row_count ** (-2 / 3)`, so that is the softmin's temperature.
    """
    losses = compute_losses(candidates)
    finite_losses = losses[np.isfinite(losses)]
    if not len(finite_losses) or not np.ptp(finite_losses):
        return float(np.median(candidates))
    best_score = abs(finite_losses.min())
    # A score from 0 to 1 is taken to be a proportion, with a Bernoulli variable's standard deviation.
    noise = np.sqrt(best_score * (1 - best_score)) if best_score <= 1 else np.ptp(finite_losses)
    temperature = 0.3 * noise * max(row_count, 1) ** (-2 / 3) + 1e-12
    indices = np.arange(len(candidates))
    center = np.average(indices, weights=np.exp((finite_losses.min() - losses) / temperature))
    return float(np.interp(center, indices, candidates))
