"""Metrics of the distance between numeric predictions and labels."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_items
from kensemble.builtin.metrics.averages import (
    average_cells,
    average_defined_scores,
    average_rows,
    estimate_hessian,
    prepare_cell_average,
    sample_rows,
    score_columns,
)
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import metric
from kensemble.plugin.traits import Objective, ScoreModel, ScoreStatistic, SquaredError
from kensemble.plugin.truth import Truth

_BANDWIDTH_QUANTILE = 0.25
_SIGMA_COLUMN_PATTERN = re.compile(r"(?<![a-z])(sigma|std|sd)(?![a-z])", re.IGNORECASE)


def _prepare_mse(y: Array, pred: Array) -> Callable[[Array], float]:
    return prepare_cell_average((y - pred) ** 2)


@metric(
    higher_is_better=False,
    squared_error=SquaredError(),
    reweighted=_prepare_mse,
    score_model=ScoreModel(ScoreStatistic.SQUARED_ERROR, pools_columns=True),
)
def mse(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Mean squared error."""
    return average_cells((y - pred) ** 2, weight)


def _average_column_roots(squared_errors: Array, weight: Array | None) -> float:
    return float(np.mean(np.sqrt(average_rows(squared_errors, weight))))


def _prepare_rmse(y: Array, pred: Array) -> Callable[[Array], float]:
    return partial(_average_column_roots, (y - pred) ** 2)


@metric(
    higher_is_better=False,
    squared_error=SquaredError(root=True),
    reweighted=_prepare_rmse,
    score_model=ScoreModel(ScoreStatistic.SQUARED_ERROR, np.square, math.sqrt),
)
def rmse(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Root mean squared error; for several columns, the mean of theirs (MCRMSE)."""
    return _average_column_roots((y - pred) ** 2, weight)


def _prepare_rmsle(y: Array, pred: Array) -> Callable[[Array], float]:
    return _prepare_rmse(np.log1p(y), np.log1p(np.maximum(pred, 0)))


@metric(
    higher_is_better=False,
    bounds=(0, None),
    objective=Objective(log1p=True),
    score_model=ScoreModel(ScoreStatistic.SQUARED_ERROR, np.square, math.sqrt, "log1p"),
    reweighted=_prepare_rmsle,
)
def rmsle(y: Array, pred: Array, weight: Array | None = None) -> float:
    """RMSE of log(1 + x). A negative prediction counts as 0."""
    return rmse(np.log1p(y), np.log1p(np.maximum(pred, 0)), weight)


def _compute_baseline_error(y: Array, weight: Array | None, zero_mean: bool = False) -> Array:
    """Return each column's mean squared error of predicting the labels' mean, or 0 with `zero_mean`."""
    if zero_mean:
        return average_rows(y**2, weight)
    variance = average_rows((y - average_rows(y, weight)) ** 2, weight)
    return np.where(np.ptp(y, axis=0) > 0, variance, 0)


def _get_r2_squared_error(options: Mapping[str, Any]) -> SquaredError:
    return SquaredError(divisor=partial(_compute_baseline_error, **options))


@metric(higher_is_better=True, squared_error=_get_r2_squared_error)
def r2(y: Array, pred: Array, weight: Array | None = None, *, zero_mean: bool = False) -> float:
    """The fraction of the labels' variance that is explained; with `zero_mean`, of their mean square.

    A column with nothing to explain scores 1 if it is predicted exactly, and otherwise 0.
    """
    error = average_rows((y - pred) ** 2, weight)
    baseline = _compute_baseline_error(y, weight, zero_mean)
    is_defined = baseline > 0
    return float(np.mean(1 - np.where(is_defined, error / np.where(is_defined, baseline, 1), np.sign(error))))


def _compute_absolute_errors(y: Array, pred: Array) -> Array:
    errors = y - pred
    return np.abs(errors, out=errors)


def _prepare_mae(y: Array, pred: Array) -> Callable[[Array], float]:
    return prepare_cell_average(_compute_absolute_errors(y, pred))


def _compute_pinball_derivatives(
    truth: Truth, blend: Array, take_rows: Callable[[Array], Array], *, quantile: float | list[float] = 0.5
) -> tuple[Array, Array] | None:
    """Implement the `derivatives` trait for a quantile loss, whose curvature is the density of the errors at 0."""
    errors = blend - truth.y
    weight = np.ones(len(truth)) if truth.weight is None else truth.weight
    rows = sample_rows(len(truth))
    distances = np.abs(errors[rows])
    bandwidths = np.quantile(distances, _BANDWIDTH_QUANTILE, axis=0)
    if not np.all(bandwidths > 0):  # many labels are predicted exactly, so the density is infinite
        return None
    gradient = (((errors > 0) - np.asarray(quantile)).T * weight).T
    curvature = (((distances <= bandwidths) / (2 * bandwidths)).T * weight[rows]).T
    return gradient, estimate_hessian(take_rows(rows) - blend[rows], curvature, len(truth))


@metric(
    higher_is_better=False,
    objective=Objective(quantile=0.5),
    reweighted=_prepare_mae,
    derivatives=_compute_pinball_derivatives,
)
def mae(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Mean absolute error."""
    return average_cells(_compute_absolute_errors(y, pred), weight)


def _compute_median_error(y: Array, pred: Array, weight: Array | None) -> float:
    errors = _compute_absolute_errors(y, pred)
    if weight is None or np.isnan(errors).any():
        return float(np.median(errors))
    order = errors.argsort()
    cumulative_weight = weight[order].cumsum()
    half = cumulative_weight[-1] / 2
    # The two indices differ where the weight splits evenly between two rows, as for an even number of equal weights.
    middle = cumulative_weight.searchsorted([half * (1 - 1e-12), half * (1 + 1e-12)])
    return float(errors[order[middle]].mean()) if half else np.nan


@metric(higher_is_better=False, objective=Objective(quantile=0.5))
def median_absolute_error(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Median absolute error."""
    return float(score_columns(_compute_median_error, y, pred, weight).mean())


def _divide_by_label_magnitude(y: Array, weight: Array) -> Array:
    magnitudes = np.abs(y).mean(axis=1)
    return weight / np.maximum(magnitudes, 1e-3 * magnitudes.mean() or 1)


@metric(higher_is_better=False, objective=Objective(quantile=0.5, row_weights=_divide_by_label_magnitude))
def mape(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Mean absolute error relative to the label, as a fraction."""
    return average_cells(np.abs(y - pred) / np.maximum(np.abs(y), np.finfo(float).eps), weight)


def _compute_inverse_squares(y: Array) -> Array:
    """Return `1 / y**2`, and 0 where `y` is 0."""
    return np.divide(1, y**2, out=np.zeros(y.shape), where=y != 0)


def _divide_by_squared_label(y: Array, weight: Array) -> Array:
    return weight * _compute_inverse_squares(y).mean(axis=1)


@metric(higher_is_better=False, objective=Objective(row_weights=_divide_by_squared_label))
def rmspe(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Root mean squared error relative to the label, as a fraction. A label of 0 is not scored."""
    errors = np.atleast_1d(average_rows((y - pred) ** 2 * _compute_inverse_squares(y), weight))
    scored_fractions = np.atleast_1d(average_rows(y != 0, weight))
    return average_defined_scores(np.sqrt(errors / np.where(scored_fractions > 0, scored_fractions, np.nan)), pred)


@metric(higher_is_better=False, objective=Objective(quantile=0.5, log1p=True))
def smape(y: Array, pred: Array, weight: Array | None = None) -> float:
    """Symmetric mean absolute percentage error, from 0 to 200. Predicting 0 for 0 is no error."""
    magnitudes = np.abs(y) + np.abs(pred)
    return 200 * average_cells(np.abs(y - pred) / np.where(magnitudes == 0, 1, magnitudes), weight)


def _get_pinball_objective(options: Mapping[str, Any]) -> Objective:
    return Objective(quantile=options.get("quantile", 0.5))


@metric(
    higher_is_better=False,
    objective=_get_pinball_objective,
    repeats_labels=True,
    derivatives=_compute_pinball_derivatives,
)
def pinball(y: Array, pred: Array, weight: Array | None = None, *, quantile: float | list[float] = 0.5) -> float:
    """Quantile loss, for one `quantile` or one for each column."""
    levels = np.asarray(quantile, float)
    column_count = y[0].size
    if levels.size not in (1, column_count) or not np.all((levels >= 0) & (levels <= 1)):
        raise KensembleError(
            f"pinball needs one quantile from 0 to 1, or one for each of {column_count} columns; got {quantile}."
        )
    errors = y - pred
    return average_cells(np.maximum(levels * errors, (levels - 1) * errors), weight)


def _mask_sigma_columns(y: Array, metadata: Mapping[str, Array]) -> Array:
    """Return `y` with NaN in the sigma columns, which no learner may fit to the labels."""
    label_count = y[0].size // 2
    if not label_count or not np.array_equal(y[:, :label_count], y[:, label_count:], equal_nan=True):
        raise KensembleError(
            "gaussian_log_likelihood needs two prediction columns for each label: all the means, then all the sigmas."
        )
    targets = y.copy()
    targets[:, label_count:] = np.nan
    return targets


@metric(higher_is_better=True, objective=Objective(targets=_mask_sigma_columns), repeats_labels=True, columnwise=False)
def gaussian_log_likelihood(
    y: Array,
    pred: Array,
    weight: Array | None = None,
    columns: Sequence[str] = (),
    *,
    min_sigma: Annotated[float, Field(gt=0)] = 1e-15,
) -> float:
    """Mean log density of the labels. The prediction columns are all the means, then all the standard deviations.

    A standard deviation below `min_sigma` counts as `min_sigma`.
    """
    if pred.ndim == 1:  # a column of means is being fitted alone, so it gets the best constant sigma
        sigmas = np.sqrt(average_rows((y - pred) ** 2, weight))
        means = pred
    else:
        means, sigmas = np.split(pred, 2, axis=1)
        y = y[:, : means.shape[1]]
        misplaced = list(filter(_SIGMA_COLUMN_PATTERN.search, columns[: means.shape[1]]))
        if misplaced and not all(map(_SIGMA_COLUMN_PATTERN.search, columns[means.shape[1] :])):
            raise KensembleError(
                f"gaussian_log_likelihood would take {format_items(misplaced)} for a mean; order the prediction "
                "columns as all the means, then all the sigmas."
            )
    sigmas = np.maximum(sigmas, min_sigma)
    log_densities = -(((y - means) / sigmas) ** 2 + np.log(2 * np.pi)) / 2 - np.log(sigmas)
    is_labelled = ~np.isnan(y)
    totals = np.atleast_1d(average_rows(np.where(is_labelled, log_densities, 0), weight))
    labelled_fractions = np.atleast_1d(average_rows(is_labelled, weight))
    return float(np.mean(totals[labelled_fractions > 0] / labelled_fractions[labelled_fractions > 0]))
