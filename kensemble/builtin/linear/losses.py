"""Smooth training losses, and the choice of loss, labels and row weights for a metric.

The methods of a loss take labels `(columns, rows)` and scores `(..., columns, rows)`, and keep their dtype.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.spaces import Link, apply_link
from kensemble.plugin.truth import Truth

_MAX_EXPONENT = 30  # exp(-30) is negligible, and its square is still a normal float32


class Loss(Protocol):
    def compute_values(self, labels: Array, scores: Array) -> Array:
        """Return the loss of each score."""

    def compute_derivatives(self, labels: Array, scores: Array) -> tuple[Array, Array]:
        """Return the gradient and the Hessian diagonal with respect to the scores."""


class SquaredLoss:
    """Half the squared error."""

    def compute_values(self, labels: Array, scores: Array) -> Array:
        return (scores - labels) ** 2 / 2

    def compute_derivatives(self, labels: Array, scores: Array) -> tuple[Array, Array]:
        return scores - labels, np.ones_like(scores)


class LogisticLoss:
    """Binary cross-entropy of logits."""

    def compute_values(self, labels: Array, scores: Array) -> Array:
        tail = np.exp(-np.minimum(np.abs(scores), _MAX_EXPONENT))
        return np.maximum(scores, 0) - labels * scores + np.log(1 + tail)

    def compute_derivatives(self, labels: Array, scores: Array) -> tuple[Array, Array]:
        odds = np.exp(np.maximum(np.minimum(scores, _MAX_EXPONENT), -_MAX_EXPONENT))
        complement = 1 / (1 + odds)
        probabilities = odds * complement
        return probabilities - labels, probabilities * complement


class SoftmaxLoss:
    """Multiclass cross-entropy. Unlike the other losses, its Hessian couples the columns of a row."""

    def compute_values(self, labels: Array, scores: Array) -> Array:
        shifted = scores - scores.max(axis=-2, keepdims=True)
        totals = np.exp(np.maximum(shifted, -_MAX_EXPONENT)).sum(axis=-2, keepdims=True)
        return labels * (np.log(totals) - shifted)

    def compute_derivatives(self, labels: Array, scores: Array) -> tuple[Array, Array]:
        probabilities = self.compute_probabilities(scores)
        return probabilities * labels.sum(axis=0) - labels, probabilities * (1 - probabilities)

    def compute_probabilities(self, scores: Array) -> Array:
        odds = np.exp(np.maximum(scores - scores.max(axis=-2, keepdims=True), -_MAX_EXPONENT))
        return odds / odds.sum(axis=-2, keepdims=True)


@dataclass(frozen=True, eq=False)
class PinballLoss:
    """Quantile loss, smoothed over residuals of size `width`. With a large `width` it is a robust squared error."""

    quantile: Array  # (columns or 1, 1)
    width: Array  # (columns, 1)

    def compute_values(self, labels: Array, scores: Array) -> Array:
        return self.width * LogisticLoss().compute_values(self.quantile, (scores - labels) / self.width)

    def compute_derivatives(self, labels: Array, scores: Array) -> tuple[Array, Array]:
        residuals = (scores - labels) / self.width
        gradient, curvature = LogisticLoss().compute_derivatives(self.quantile, residuals)
        # The loss is linear for large residuals; a curvature floor keeps the Newton step finite there.
        return gradient, (curvature + 0.005 / (np.abs(residuals) + 1)) / self.width


def create_loss(link: Link) -> Loss:
    """Return the loss whose minimum is the mean of the labels."""
    if link == "logit":
        return LogisticLoss()
    if link == "log":
        return SoftmaxLoss()
    return SquaredLoss()


def get_metric_quantile(truth: Truth) -> Array | None:
    """Return the quantile of the label that minimizes the metric, `()` or `(columns,)`; None for the mean."""
    quantile = truth.metric.objective.quantile
    return None if quantile is None else np.asarray(quantile, float)


def transform_labels(truth: Truth, link: Link) -> Array:
    """Return the labels `(rows, columns)` that a loss on the scale of `link` is computed against."""
    labels = truth.y.reshape(len(truth), -1)
    return apply_link(link, labels) if link == "log1p" else labels


def compute_row_weights(truth: Truth) -> Array:
    """Return the sample weights times the metric's own row weights, `(rows,)`, scaled to mean 1."""
    weights = np.ones(len(truth)) if truth.weight is None else truth.weight.astype(float)
    if truth.metric.objective.row_weights is not None:
        weights = truth.metric.objective.row_weights(np.nan_to_num(truth.y.reshape(len(truth), -1)), weights)
    if truth.per is not None:
        weights = weights / np.bincount(truth.per)[truth.per]
    return weights / (weights.mean() or 1)


def compute_row_losses(truth: Truth, link: Link, scores: Array) -> Array:
    """Return the weighted training loss `(rows,)` of `scores`, which are on the scale of `link`."""
    labels = transform_labels(truth, link).T
    quantile = get_metric_quantile(truth)
    loss = create_loss(link)
    if quantile is not None and isinstance(loss, SquaredLoss):
        loss = PinballLoss(quantile.reshape(-1, 1), 1e-9 * (np.nanstd(labels, axis=1, keepdims=True) + 1e-9))
    values = loss.compute_values(labels, scores.reshape(len(truth), -1).T)
    return compute_row_weights(truth) * values.sum(axis=0, where=~np.isnan(labels))
