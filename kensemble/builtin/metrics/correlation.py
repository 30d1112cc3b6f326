"""Correlation coefficients. A constant prediction or label scores -1, as in Kaggle's single-cell competition."""

from functools import partial

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.metrics.averages import compute_weighted_ranks, transpose_columns
from kensemble.builtin.metrics.rank_derivatives import ColumnDerivatives, compute_rank_derivatives
from kensemble.plugin.decorators import metric
from kensemble.plugin.traits import Objective, ScoreModel, ScoreStatistic

_DENSITY_BIN_COUNT = 24


def _center_groups(values: Array, weight: Array | None) -> Array:
    """Subtract each group's mean from `values`, shaped (groups, size), and scale by the root of `weight`."""
    values = values - values[:, :1].astype(float)  # a constant group becomes exact zeros
    if weight is None:
        return values - values.mean(axis=1, keepdims=True)
    means = np.vecdot(values, weight) / weight.sum(axis=1)
    return (values - means[:, None]) * np.sqrt(weight)


def _compute_group_pearson(y: Array, pred: Array, weight: Array | None = None) -> Array:
    with np.errstate(invalid="ignore", divide="ignore"):
        y = _center_groups(y, weight)
        pred = _center_groups(pred, weight)
        scale = np.sqrt(np.vecdot(y, y)) * np.sqrt(np.vecdot(pred, pred))
        return np.where(scale == 0, -1.0, np.vecdot(y, pred) / scale)


def _compute_group_spearman(y: Array, pred: Array, weight: Array | None = None) -> Array:
    scores = _compute_group_pearson(compute_weighted_ranks(y, weight), compute_weighted_ranks(pred, weight), weight)
    return np.where(np.isnan(pred).any(axis=1), np.nan, scores)


def _differentiate_spearman(y: Array, pred: Array, weight: Array, rows: Array) -> ColumnDerivatives | None:
    """Differentiate minus the correlation. A row's rank moves with its prediction at the predictions' density."""
    weight = weight / weight.sum()
    rank_weight = None if np.ptp(weight) == 0 else weight
    # Ranks are scaled to the range -0.5 to 0.5.
    label_ranks, pred_ranks = (
        compute_weighted_ranks(values, rank_weight) / (len(y) if rank_weight is None else 1) - 0.5
        for values in (y, pred)
    )
    slope = (weight * label_ranks) @ pred_ranks / (weight @ pred_ranks**2)
    if not slope > 0:
        return None
    edges = np.unique(pred[rows[np.linspace(0, len(rows) - 1, _DENSITY_BIN_COUNT + 1).astype(int)]])
    bins = edges[1:-1].searchsorted(pred, "right")
    density = (np.bincount(bins, weight, len(edges) - 1) / np.diff(edges))[bins]
    label_std = np.sqrt(weight @ label_ranks**2)
    residuals = label_ranks - slope * pred_ranks
    gradient = -weight * density * residuals / label_std
    curvature = slope * weight[rows] * density[rows] ** 2 * (len(y) / len(rows)) / label_std
    return ColumnDerivatives(gradient, curvature)


@metric(
    higher_is_better=True,
    scale_invariant=True,
    objective=Objective(correlation=True),
    score_model=ScoreModel(ScoreStatistic.CORRELATION),
    score_groups=_compute_group_pearson,
)
def pearson(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Pearson's correlation."""
    return float(np.mean(_compute_group_pearson(*transpose_columns(y, pred, weight))))


@metric(
    higher_is_better=True,
    takes="order",
    objective=Objective(correlation=True),
    score_model=ScoreModel(ScoreStatistic.RANK_CORRELATION, to_score=None, normalizer="rank"),
    score_groups=_compute_group_spearman,
    derivatives=partial(compute_rank_derivatives, _differentiate_spearman),
)
def spearman(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Spearman's correlation: Pearson's, of ranks with ties averaged."""
    return float(np.mean(_compute_group_spearman(*transpose_columns(y, pred, weight))))
