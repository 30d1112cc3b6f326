"""Score decisions from their confusion matrix, which the metric gets as one weighted row for each entry."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.metrics.labels import accuracy
from kensemble.plugin.decorators import create_step
from kensemble.plugin.traits import MetricInput
from kensemble.plugin.truth import Truth

_MIN_ROWS_PER_ENTRY = 20  # with fewer, scoring the rows is as fast

# Maps sets of ascending cut points, shaped (candidates, grades - 1), to their losses, shaped (candidates,).
CutScorer = Callable[[Array], Array]


def get_decision_truth(truth: Truth) -> Truth:
    """Replace a metric of probabilities, which cannot score a decision, with accuracy."""
    if truth.metric.traits.takes is not MetricInput.PROBABILITIES:
        return truth
    return replace(truth, metric=replace(create_step(accuracy), column_weights=truth.metric.column_weights))


def depends_only_on_counts(truth: Truth) -> bool:
    """Return whether the score of hard decisions is a function of their confusion matrix."""
    parameters = truth.metric.plugin.parameters
    takes_decisions = truth.metric.traits.takes in (MetricInput.LABELS, MetricInput.GRADES)
    return takes_decisions and truth.is_pooled and "weight" in parameters and "metadata" not in parameters


def create_cut_scorer(pred: Array, truth: Truth, grades: Array) -> CutScorer:
    """Return the loss of grading `pred`, which is shaped like the labels, as a function of the cut points."""

    def score_rows(cut_sets: Array) -> Array:
        return np.array([truth.loss(grades[cut_points.searchsorted(pred, "right")]) for cut_points in cut_sets])

    is_large_column = pred.size == len(pred) > _MIN_ROWS_PER_ENTRY * len(grades) ** 2
    if not is_large_column or not depends_only_on_counts(truth) or not np.array_equal(np.unique(truth.y), grades):
        return score_rows
    weight = np.ones(len(pred)) if truth.weight is None else truth.weight
    first_rows = []
    distributions = []  # for each actual grade, its sorted predictions and their cumulative weight
    for grade in grades:
        rows = np.flatnonzero(truth.y == grade)
        rows = rows[pred.take(rows).argsort()]
        first_rows.append(rows[0])
        distributions.append((pred.take(rows).astype(float), np.r_[0, weight[rows].cumsum()]))
    entries = truth.take(np.repeat(first_rows, len(grades)))

    def score_matrices(cut_sets: Array) -> Array:
        boundaries = np.pad(cut_sets, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
        matrices = np.hstack([np.diff(totals[values.searchsorted(boundaries)]) for values, totals in distributions])
        actual, predicted, rows = (
            np.broadcast_to(values, matrices.shape)
            for values in (entries.y.ravel(), np.tile(grades, len(grades)), np.arange(len(entries)))
        )
        if truth.y.ndim == 2 and truth.metric.traits.score_groups is None:  # the metric gets the labels' usual shape
            actual = actual[..., None]
            predicted = predicted[..., None]
        scores = entries.scorer.score_table(actual, predicted, matrices, rows)
        return np.where(np.isfinite(scores), truth.loss_sign * scores, np.inf)

    return score_matrices


def create_class_scorer(truth: Truth) -> Callable[[Array], float] | None:
    """Return the loss as a function of each row's predicted class index; None if the metric needs more than that."""
    if not depends_only_on_counts(truth) or not np.all(truth.y.max(axis=1) == 1):
        return None
    class_count = truth.y.shape[1]
    one_hot = np.eye(class_count)
    offsets = truth.y.argmax(axis=1) * class_count

    def score_classes(predicted_classes: Array) -> float:
        matrix = np.bincount(offsets + predicted_classes, truth.weight)
        entries = np.flatnonzero(matrix)
        actual, predicted = np.divmod(entries, class_count)
        weighted = Truth(one_hot[actual], truth.task, truth.metric, truth.columns, matrix[entries].astype(float))
        return weighted.loss(one_hot[predicted])

    return score_classes
