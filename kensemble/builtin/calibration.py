"""Post-processors that calibrate a blend to the labels with a monotone map."""

from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array, reduce_last_axis
from kensemble._utils.formatting import format_count
from kensemble._utils.threads import limit_blas_threads
from kensemble.builtin.auto.candidates import Calibrated
from kensemble.builtin.linear.library import fit_linear
from kensemble.builtin.linear.losses import compute_row_weights, create_loss
from kensemble.builtin.spaces import Link, apply_inverse_link, apply_link, choose_input_link, get_metric_link
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import postprocessor
from kensemble.plugin.model import Identity, Model, Spread, Training
from kensemble.plugin.traits import Scale
from kensemble.plugin.truth import Truth

_MIN_PROBABILITY = 1e-15
_LOG_TEMPERATURE_BOUNDS = (-4, 6)
_TIE_TOLERANCE = 1e-15


@dataclass(frozen=True, eq=False)
class Temperature(Model):
    temperature: float
    input_link: Link  # "raw" if the blend is logits
    link: Link

    def predict(self, preds: Array, spread: Spread) -> Array:
        return apply_inverse_link(self.link, apply_link(self.input_link, preds, _MIN_PROBABILITY) / self.temperature)

    def describe(self) -> str:
        return f"temperature {self.temperature:.4g}"


@postprocessor(learned=True, thread_safe=True, rowwise=True, scale=Scale.PROBABILITY)
def temperature(pred: Array, truth: Truth) -> Model:
    """Divide the logits by the one number that gives the best log loss. Values outside 0 to 1 are taken as logits."""
    from scipy.optimize import minimize_scalar

    link = get_metric_link(truth)
    if link not in ("logit", "log"):
        raise KensembleError("postprocessor 'temperature' needs labels that are classes. Try `isotonic`.")
    input_link = choose_input_link(pred, link)
    loss = create_loss(link)
    y = np.atleast_2d(truth.y.T)  # the loss takes (columns, rows)
    logits = np.atleast_2d(apply_link(input_link, pred, _MIN_PROBABILITY).T)
    weight = compute_row_weights(truth)
    if truth.column_weights is not None and link == "logit":
        weight = np.outer(truth.column_weights, weight)

    def compute_loss(log_temperature: float) -> float:
        return float(np.sum(weight * loss.compute_values(y, logits / np.exp(log_temperature))))

    result = minimize_scalar(compute_loss, bounds=_LOG_TEMPERATURE_BOUNDS, method="bounded")
    return Temperature(float(np.exp(result.x)), input_link, link)


@postprocessor(learned=True, thread_safe=True, rowwise=True, scale=Scale.LABEL)
def calibrate(pred: Array, truth: Truth) -> Model:
    """Map the blend to the labels with a slope and an intercept on the metric's scale, which keeps the rows' order."""
    with limit_blas_threads():
        calibration = fit_linear(Training(pred[None], np.ones(1), truth), [], penalty=0)[0]
    return Calibrated(Identity(), calibration) if calibration.source_weights().any() else Identity()


@dataclass(frozen=True, eq=False)
class Isotonic(Model):
    """A piecewise linear map of each column, from its `knots` to its `levels`."""

    knots: tuple[Array, ...]
    levels: tuple[Array, ...]
    renormalize: bool  # the columns are class probabilities, so each row must sum to 1

    def predict(self, preds: Array, spread: Spread) -> Array:
        columns = list(map(np.interp, np.atleast_2d(preds.T), self.knots, self.levels))
        result = np.stack(columns, axis=1).reshape(preds.shape)
        return result / reduce_last_axis(np.add, result) if self.renormalize else result

    def describe(self) -> str:
        return f"isotonic calibration with {format_count(sum(map(len, self.knots)), 'knot')}"


@postprocessor(learned=True, thread_safe=True, rowwise=True, scale=Scale.LABEL)
def isotonic(pred: Array, truth: Truth) -> Model:
    """Map each column to its labels by isotonic regression. A probability stays 0.5 / rows away from 0 and 1."""
    margin = 0.5 / len(pred)
    bounds = (margin, 1 - margin) if get_metric_link(truth) in ("logit", "log") else (-np.inf, np.inf)
    weight = compute_row_weights(truth)
    curves = [_fit_isotonic_curve(x, y, weight) for x, y in zip(np.atleast_2d(pred.T), np.atleast_2d(truth.y.T))]
    return Isotonic(
        knots=tuple(knots for knots, _ in curves),
        levels=tuple(levels.clip(*bounds) for _, levels in curves),
        renormalize=truth.task == "multiclass",
    )


def _fit_isotonic_curve(x: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    """Return the knots and levels at both ends of each constant block. Values of `x` within rounding error are tied."""
    from scipy.optimize import isotonic_regression

    order = x.argsort()
    order = order[weight[order] > 0]
    sorted_x = x[order]
    tie_starts = np.flatnonzero(np.diff(sorted_x, prepend=-np.inf) >= _TIE_TOLERANCE)
    tie_weights = np.add.reduceat(weight[order], tie_starts)
    tie_means = np.add.reduceat((weight * y)[order], tie_starts) / tie_weights
    fit = isotonic_regression(tie_means, weights=tie_weights)
    block_ends = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
    return sorted_x[tie_starts[block_ends]], fit.x[block_ends]
