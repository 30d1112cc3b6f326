"""Cut points that convert a score to a grade."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array, reduce_last_axis
from kensemble.builtin.decisions.confusion import CutScorer, create_class_scorer, create_cut_scorer, get_decision_truth
from kensemble.builtin.decisions.line_search import find_minimum, find_smoothed_minimum, list_cut_points
from kensemble.builtin.rounding import cast_integral_to_int, get_class_grades
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import postprocessor
from kensemble.plugin.model import Model, Spread
from kensemble.plugin.truth import Truth

MAX_GRADE_COUNT = 100
_GRID_SIZE = 24
_PASS_COUNT = 3
_MIN_GRADES_TO_MATCH_VARIANCE = 4  # with fewer, rounding changes the variance too much


@dataclass(frozen=True, eq=False)
class Cuts(Model):
    at: Array  # (grades - 1,), ascending
    grades: Array

    def predict(self, preds: Array, spread: Spread) -> Array:
        return self.grades[self.at.searchsorted(preds, "right")]

    def describe(self) -> str:
        return f"cuts at {', '.join(f'{cut_point:.4g}' for cut_point in self.at)}"


@dataclass(frozen=True, eq=False)
class ColumnCuts(Model):
    columns: tuple[Cuts, ...]

    def predict(self, preds: Array, spread: Spread) -> Array:
        return np.stack([model.predict(column, {}) for model, column in zip(self.columns, preds.T)], axis=1)

    def describe(self) -> str:
        return f"cuts for each of {len(self.columns)} columns"


@dataclass(frozen=True, eq=False)
class ClassCuts(Model):
    """Cuts of the expected grade under class probabilities. The result is one-hot rows."""

    cuts: Cuts
    column_grades: Array

    def predict(self, preds: Array, spread: Spread) -> Array:
        grades = self.cuts.predict(_compute_expected_grades(preds, self.column_grades), {})
        return (grades[:, None] == self.column_grades).astype(float)

    def describe(self) -> str:
        return f"expected grade, {self.cuts.describe()}"


def _is_learned(options: Mapping[str, Any]) -> bool:
    return options.get("at") is None


@postprocessor(learned=_is_learned, thread_safe=True, rowwise=True, decides=True)
def cuts(
    pred: Array,
    truth: Truth | None = None,
    *,
    at: list[float] | None = None,
    grades: list[float] | None = None,
    smooth: bool = False,
) -> Model | Array:
    """Convert scores to grades at cut points, as QWK needs. `at` fixes them; otherwise they are the metric's best.

    `grades` goes with `at`, and by default is the consecutive integers that the cut points separate. `smooth` learns
    only a scale for the scores before rounding, which is all that a calibrated blend needs.
    """
    if at is not None:
        return _create_fixed_cuts(at, grades).predict(pred, {})
    if truth is None or grades is not None:
        raise KensembleError("postprocessor 'cuts' needs `at`, or labels to learn the cuts and the grades from.")
    return fit_cuts(pred, get_decision_truth(truth), smooth)


def _create_fixed_cuts(at: Sequence[float], grades: Sequence[float] | None) -> Cuts:
    if not at or np.any(np.diff(at) <= 0) or (grades is not None and len(grades) != len(at) + 1):
        raise KensembleError("postprocessor 'cuts' needs rising values in `at`, and one more than that in `grades`.")
    offsets = np.arange(len(at) + 1)
    values = offsets + np.round(np.mean(at - offsets[1:]) + 0.5) if grades is None else np.array(grades)
    return Cuts(np.array(at, float), cast_integral_to_int(values))


def fit_cuts(pred: Array, truth: Truth, smooth: bool) -> Model:
    """Fit cut points to each column of `pred`, shaped (rows[, columns]), or to the expected grade of its classes."""
    if truth.task == "multiclass":
        return _fit_class_cuts(pred, truth, smooth)
    if pred.ndim == 1:
        return _fit_column_cuts(pred, truth, smooth)
    return ColumnCuts(
        tuple(_fit_column_cuts(column, truth.select_column(index), smooth) for index, column in enumerate(pred.T))
    )


def _compute_expected_grades(probabilities: Array, grades: Array) -> Array:
    return reduce_last_axis(np.add, probabilities * grades)[:, 0]


def _list_grades(labels: Array) -> Array:
    grades = np.unique(labels)
    if len(grades) > MAX_GRADE_COUNT:
        raise KensembleError(f"postprocessor 'cuts' needs grades, but the labels take {len(grades):,} values.")
    return grades


def _fit_column_cuts(pred: Array, truth: Truth, smooth: bool) -> Cuts:
    return _search_cuts(pred, truth.y, truth, create_cut_scorer(pred, truth, _list_grades(truth.y)), smooth)


def _fit_class_cuts(pred: Array, truth: Truth, smooth: bool) -> ClassCuts:
    column_grades = get_class_grades(truth.columns, pred.shape[1])
    labels = column_grades[truth.y.argmax(axis=1)]
    grade_columns = (_list_grades(labels)[:, None] == column_grades).argmax(axis=1)
    expected_grades = _compute_expected_grades(pred, column_grades)
    score_classes = create_class_scorer(truth)

    def compute_loss(cut_points: Array) -> float:
        classes = grade_columns[cut_points.searchsorted(expected_grades, "right")]
        return truth.loss(np.eye(len(column_grades))[classes]) if score_classes is None else score_classes(classes)

    def score_cuts(cut_sets: Array) -> Array:
        return np.array(list(map(compute_loss, cut_sets)))

    return ClassCuts(_search_cuts(expected_grades, labels, truth, score_cuts, smooth), column_grades)


def _search_cuts(pred: Array, labels: Array, truth: Truth, score_cuts: CutScorer, smooth: bool) -> Cuts:
    """Fit cut points to `pred`, for the grades `labels`; both are shaped (rows,)."""
    grades = np.unique(labels)
    midpoints = (grades[1:] + grades[:-1]) / 2
    pred_mean = np.average(pred, weights=truth.weight)
    offsets = (midpoints - np.average(labels, weights=truth.weight)) * (pred.std() / (labels.std() or 1))

    def scale_cuts(log_scales: Array) -> Array:
        """Return cut sets that round the scores after a linear map; at 0 it matches the labels' mean and variance."""
        return pred_mean + np.exp(log_scales)[:, None] * offsets

    log_scale = 0.0
    if not truth.metric.objective.match_variance or len(grades) < _MIN_GRADES_TO_MATCH_VARIANCE:
        log_scales = np.linspace(-0.3, 0.8, 56)
        log_scale = find_smoothed_minimum(log_scales, lambda values: score_cuts(scale_cuts(values)), len(pred))
    cut_points = scale_cuts(np.array([log_scale]))[0]
    if not smooth:
        label_fractions = np.searchsorted(np.sort(labels), midpoints) / len(labels)
        starts = np.array([cut_points, midpoints, np.quantile(pred, label_fractions)])
        cut_points = _refine_cuts(starts[score_cuts(starts).argmin()], list_cut_points(pred), score_cuts)
    return Cuts(cut_points, cast_integral_to_int(grades))


def _refine_cuts(start: Array, candidates: Array, score_cuts: CutScorer) -> Array:
    """Improve the cut points `start` by coordinate descent: move each to the best candidate between its neighbors."""
    cut_points = start.copy()
    best_loss = score_cuts(cut_points[None])[0]

    def score_moves(index: int, values: Array) -> Array:
        cut_sets = np.tile(cut_points, (len(values), 1))
        cut_sets[:, index] = values
        return score_cuts(cut_sets)

    for index in _PASS_COUNT * list(range(len(cut_points))):
        low, high = np.r_[-np.inf, cut_points, np.inf][[index, index + 2]]
        allowed = candidates[candidates.searchsorted(low, "right") : candidates.searchsorted(high)]
        if len(allowed):
            value, loss = find_minimum(allowed, partial(score_moves, index), _GRID_SIZE)
            if loss < best_loss:
                best_loss = loss
                cut_points[index] = value
    return cut_points
