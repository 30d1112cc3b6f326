"""Metrics of the predictions' order. A column whose labels are all equal is left out of the mean over columns."""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from kensemble._utils.arrays import Array
from kensemble.builtin.metrics.averages import (
    average_defined_scores,
    compute_weighted_ranks,
    divide_or_default,
    find_run_starts,
    score_columns,
    transpose_columns,
)
from kensemble.builtin.metrics.roc import (
    compute_auc_derivatives,
    compute_auc_influence,
    compute_group_auc,
    prepare_auc,
    prepare_auc_bounds,
)
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import metric
from kensemble.plugin.traits import ScoreModel, ScoreStatistic

_DEFAULT_MIN_RECALL = 0.8


def _center_auc(score: float) -> float:
    return score - 0.5


def _center_gini(score: float) -> float:
    """Return the AUC minus 0.5 that a Gini coefficient corresponds to."""
    return score / 2


@metric(
    higher_is_better=True,
    takes="order",
    score_model=ScoreModel(ScoreStatistic.RANK_CORRELATION, _center_auc, None, "rank"),
    score_groups=compute_group_auc,
    reweighted=prepare_auc,
    influence=compute_auc_influence,
    score_bounds=prepare_auc_bounds,
    derivatives=compute_auc_derivatives,
    binary_labels=True,
)
def auc(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Area under the ROC curve; for several columns or classes, the mean over those with both labels."""
    return average_defined_scores(compute_group_auc(*transpose_columns(y, pred, weight)), pred)


def _compute_gini(y: Array, pred: Array, weight: Array | None) -> float:
    if np.isnan(pred).any() or y.min() == y.max():
        return np.nan
    centered = (y - np.average(y, weights=weight)) * (1 if weight is None else weight)
    return divide_or_default(
        centered @ compute_weighted_ranks(pred, weight), centered @ compute_weighted_ranks(y, weight)
    )


@metric(
    higher_is_better=True,
    takes="order",
    score_model=ScoreModel(ScoreStatistic.RANK_CORRELATION, _center_gini, None, "rank"),
    derivatives=compute_auc_derivatives,
)
def gini(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Normalized Gini coefficient; for two classes it is 2 AUC - 1."""
    return average_defined_scores(score_columns(_compute_gini, y, pred, weight), pred)


def _count_by_threshold(y: Array, pred: Array, weight: Array | None) -> tuple[Array, Array]:
    """Return the weight of the positives and of the negatives at each distinct prediction, in descending order."""
    order = pred.argsort()[::-1]
    starts = find_run_starts(pred[order])
    sorted_weight = np.ones(len(y)) if weight is None else weight[order]
    positive_weight = sorted_weight * (y >= 0.5)[order]
    return np.add.reduceat(positive_weight, starts), np.add.reduceat(sorted_weight - positive_weight, starts)


def _compute_average_precision(y: Array, pred: Array, weight: Array | None) -> float:
    if np.isnan(pred).any():
        return np.nan
    positives, negatives = _count_by_threshold(y, pred, weight)
    predicted_totals = (positives + negatives).cumsum()
    precision = positives.cumsum() / np.where(predicted_totals > 0, predicted_totals, 1)
    return divide_or_default(positives @ precision, positives.sum())


@metric(higher_is_better=True, takes="order")
def average_precision(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Area under the precision-recall curve, as a sum of steps."""
    return average_defined_scores(score_columns(_compute_average_precision, y, pred, weight), pred)


def _compute_area_below_fpr(y: Array, pred: Array, weight: Array | None, max_fpr: float) -> float:
    """Return the area under the ROC curve for false positive rates from 0 to `max_fpr`."""
    positives, negatives = _count_by_threshold(y, pred, weight)
    if np.isnan(pred).any() or not positives.any() or not negatives.any():
        return np.nan
    tpr = np.r_[0, positives.cumsum() / positives.sum()]
    fpr = np.r_[0, negatives.cumsum() / negatives.sum()]
    stop = fpr.searchsorted(max_fpr)
    last_tpr = np.interp(max_fpr, fpr[stop - 1 : stop + 1], tpr[stop - 1 : stop + 1])
    return float(np.trapezoid(np.r_[tpr[:stop], last_tpr], np.r_[fpr[:stop], max_fpr]))


@metric(higher_is_better=True, takes="order")
def partial_auc(
    y: Array,
    pred: Array,
    weight: Array | None = None,
    *,
    recall: Annotated[float, Field(ge=0, lt=1)] | None = None,
    max_fpr: Annotated[float, Field(gt=0, le=1)] | None = None,
) -> float:
    """The area under the ROC curve and above a true positive rate of `recall` (0.8); at best 1 - `recall`.

    With `max_fpr` instead, the area up to that false positive rate, standardized from 0.5 to 1 as in scikit-learn.
    """
    if max_fpr is None:
        # Swapping the classes and reversing the order mirrors the curve.
        width = 1 - (_DEFAULT_MIN_RECALL if recall is None else recall)
        areas = score_columns(partial(_compute_area_below_fpr, max_fpr=width), y < 0.5, -pred, weight)
        return average_defined_scores(areas, pred)
    if recall is not None:
        raise KensembleError("partial_auc takes either `recall` or `max_fpr`, not both.")
    areas = score_columns(partial(_compute_area_below_fpr, max_fpr=max_fpr), y, pred, weight)
    chance_area = max_fpr**2 / 2
    return (1 + (average_defined_scores(areas, pred) - chance_area) / (max_fpr - chance_area)) / 2
