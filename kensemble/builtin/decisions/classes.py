"""Class multipliers, which change which class is the most probable."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.decisions.confusion import create_class_scorer
from kensemble.builtin.decisions.line_search import LossFunction, find_minimum, find_smoothed_minimum
from kensemble.builtin.spaces import Link, apply_inverse_link, apply_link, choose_input_link
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import postprocessor
from kensemble.plugin.model import Model, Spread
from kensemble.plugin.truth import Truth

_MIN_PROBABILITY = 1e-300
_MAX_DESCRIBED_CLASS_COUNT = 12
_GRID_SIZE = 13
_SEARCH_RADII = (1.5, 0.5, 0.15)  # of the log factors, in each pass over the classes


@dataclass(frozen=True, eq=False)
class Multipliers(Model):
    log_factors: Array  # (classes,)
    input_link: Link  # "raw" if the blend is logits

    def predict(self, preds: Array, spread: Spread) -> Array:
        return apply_inverse_link("log", apply_link(self.input_link, preds, _MIN_PROBABILITY) + self.log_factors)

    def describe(self) -> str:
        factors = [f"{factor:.3g}" for factor in np.exp(self.log_factors - self.log_factors.max())]
        if len(factors) > _MAX_DESCRIBED_CLASS_COUNT:
            factors[_MAX_DESCRIBED_CLASS_COUNT:] = ["..."]
        return f"class multipliers {', '.join(factors)}"


@postprocessor(learned=True, thread_safe=True, rowwise=True, decides=True)
def multipliers(pred: Array, truth: Truth, *, smooth: bool = False) -> Model:
    """Multiply each class's probability by the factor that is best for the metric; rows sum to 1 again.

    `smooth` learns one number only: the power of each class's inverse frequency that it is multiplied by.
    """
    if truth.task != "multiclass":
        raise KensembleError("postprocessor 'multipliers' needs a column for each class. For two, use `threshold`.")
    return fit_multipliers(pred, truth, smooth)


def fit_multipliers(pred: Array, truth: Truth, smooth: bool) -> Multipliers:
    """Fit multipliers to `pred`, shaped (rows, classes), by coordinate descent on their logarithms."""
    input_link = choose_input_link(pred, "log")
    scores = apply_link(input_link, pred.astype(float, copy=False), _MIN_PROBABILITY)
    class_counts = truth.y.sum(axis=0)
    class_count = len(class_counts)
    log_inverse_frequencies = -np.log(np.where(class_counts > 0, class_counts, class_counts.max()) / class_counts.max())
    create_line_loss = partial(_create_line_loss, truth, create_class_scorer(truth))
    if smooth:
        effective_row_count = class_count / np.mean(1 / (class_counts + 1))
        compute_losses = create_line_loss(scores, log_inverse_frequencies)
        power = find_smoothed_minimum(np.linspace(-1, 1.5, 26), compute_losses, effective_row_count)
        return Multipliers(log_inverse_frequencies * power, input_link)

    searches = [(_SEARCH_RADII[0], log_inverse_frequencies)]
    searches += [(radius, direction) for radius in _SEARCH_RADII for direction in np.eye(class_count)]
    log_factors = np.zeros(class_count)
    best_loss = create_line_loss(scores, log_factors)(np.zeros(1))[0]
    for radius, direction in searches:
        compute_losses = create_line_loss(scores + log_factors, direction)
        distance, loss = find_minimum(np.linspace(-radius, radius, _GRID_SIZE), compute_losses, _GRID_SIZE)
        if loss < best_loss:
            best_loss = loss
            log_factors = log_factors + distance * direction
    return Multipliers(log_factors, input_link)


def _create_line_loss(
    truth: Truth, score_classes: Callable[[Array], float] | None, scores: Array, direction: Array
) -> LossFunction:
    """Return the losses of the log probabilities `scores + distance * direction` as a function of the distances."""
    if score_classes is None:
        return lambda distances: np.array(
            [truth.loss(apply_inverse_link("log", scores + distance * direction)) for distance in distances]
        )
    predict_classes = _create_class_predictor(scores, direction)
    return lambda distances: np.array([score_classes(predict_classes(distance)) for distance in distances])


def _create_class_predictor(scores: Array, direction: Array) -> Callable[[float], Array]:
    """Return the argmax of each row of `scores + distance * direction` as a function of `distance`."""
    if np.count_nonzero(direction) != 1:
        return lambda distance: (scores + distance * direction).argmax(axis=1)
    # If one class moves, each row chooses between it and the best other class.
    moved_class = int(np.flatnonzero(direction)[0])
    other_scores = scores.copy()
    other_scores[:, moved_class] = -np.inf
    other_classes = other_scores.argmax(axis=1)
    margins = np.take_along_axis(scores, other_classes[:, None], axis=1)[:, 0] - scores[:, moved_class]
    margins = np.where(moved_class < other_classes, margins, np.nextafter(margins, np.inf))  # a tie goes to the first
    return lambda distance: np.where(distance * direction[moved_class] >= margins, moved_class, other_classes)
