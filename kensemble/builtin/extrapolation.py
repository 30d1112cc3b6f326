"""Keep a flexible regression model from flattening predictions that lie beyond its training range."""

from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean
from kensemble.builtin.spaces import Link, apply_link
from kensemble.plugin.model import Model
from kensemble.plugin.truth import Truth

_HARD_LIMIT_FRACTION = 0.02


def _find_open_label_range(labels: Array) -> tuple[float, float]:
    """Return the minimum and maximum label. An extreme that over 2% of the labels equal is a hard limit: infinite."""
    max_tie_count = max(1, _HARD_LIMIT_FRACTION * labels.size)
    low = float(np.nanmin(labels))
    high = float(np.nanmax(labels))
    if np.count_nonzero(labels == low) > max_tie_count:
        low = -np.inf
    if np.count_nonzero(labels == high) > max_tie_count:
        high = np.inf
    return low, high


def compute_correction_range(truth: Truth, link: Link, scores: Array) -> tuple[float, float]:
    """Return the range of `scores`, (rows, columns), outside which a correction may not flatten them."""
    if link not in ("raw", "log1p"):
        return -np.inf, np.inf
    labels = apply_link(link, truth.y)
    low, high = _find_open_label_range(labels)
    # A curve fitted on labels that end abruptly starts to flatten about one residual before their end.
    residual = np.nanstd(scores.reshape(labels.shape) - labels)
    inner_low, inner_high = np.nanquantile(labels, [0.02, 0.98])
    return float(min(low + residual, inner_low)), float(max(high - residual, inner_high))


def extend_linearly(predictions: Array, line: Array, low: float | Array, high: float | Array) -> Array:
    """Return `predictions`, made at least as extreme as the linear predictions `line` where those leave low..high."""
    predictions = np.where(line > high, np.maximum(predictions, line), predictions)
    return np.where(line < low, np.minimum(predictions, line), predictions)


@dataclass(frozen=True, eq=False)
class LinearExtrapolation(Model):
    """A regression of each label column on the sources' mean, used beyond its training range. Arrays are (columns,)."""

    link: Link
    slope: Array
    intercept: Array
    low: Array
    high: Array

    @classmethod
    def from_rows(cls, sources: Array, labels: Array, link: Link) -> "LinearExtrapolation":
        """Fit `labels`, (rows, columns) on the `link` scale, on `sources`, (sources, rows, columns)."""
        means = _compute_linked_mean(sources, link)
        deviations = means - means.mean(axis=0)
        variances = (deviations**2).sum(axis=0)
        slope = (deviations * (labels - labels.mean(axis=0))).sum(axis=0) / np.where(variances > 0, variances, 1)
        intercept = labels.mean(axis=0) - slope * means.mean(axis=0)
        line = slope * means + intercept
        is_open = np.isfinite([_find_open_label_range(column) for column in labels.T])
        low = np.where(is_open[:, 0], line.min(axis=0), -np.inf)
        high = np.where(is_open[:, 1], line.max(axis=0), np.inf)
        return cls(link, slope, intercept, low, high)

    def extend(self, predictions: Array, sources: Array) -> Array:
        """Correct `predictions`, (rows, columns) on the `link` scale, of `sources`, (sources, rows, columns)."""
        line = self.slope * _compute_linked_mean(sources, self.link) + self.intercept
        return extend_linearly(predictions, line, self.low, self.high)


def _compute_linked_mean(sources: Array, link: Link) -> Array:
    return apply_link(link, compute_weighted_mean(sources, np.ones(len(sources))))
