"""XGBoost as the second-level model, stored as its JSON text."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.boosted_blend import load_booster
from kensemble.builtin.spaces import apply_inverse_link
from kensemble.builtin.stacked.problem import Problem
from kensemble.exceptions import KensembleError
from kensemble.plugin.model import Model, Spread

_PARAM_ALIASES = {
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "seed": "random_state",
    "nthread": "n_jobs",
    "num_boost_round": "n_estimators",
}
_NATIVE_ONLY_PARAMS = {"quantile_alpha", "huber_slope", "tweedie_variance_power", "rate_drop", "skip_drop"}
_SKLEARN_ONLY_PARAMS = {"callbacks", "early_stopping_rounds", "enable_categorical", "importance_type", "missing"}
_BINNING_PARAMS = {"booster", "max_bin", "tree_method", "updater"}
_MARGIN_OBJECTIVES = ("rank:", "binary:logitraw")
_MIN_PREBINNED_VALUE_COUNT = 1 << 25


@dataclass(frozen=True, eq=False)
class Boosted(Model):
    json: str

    def predict(self, preds: Array, spread: Spread) -> Array:
        import xgboost

        predictions = load_booster(self.json).predict(xgboost.DMatrix(preds, nthread=1))
        return predictions.astype(float).reshape(len(preds), -1)


def fit_xgboost(problem: Problem) -> Model:
    import xgboost

    known_names = {*xgboost.XGBModel().get_params(), *_PARAM_ALIASES, *_NATIVE_ONLY_PARAMS} - _SKLEARN_ONLY_PARAMS
    problem.check_param_names(sorted(known_names))
    params = _get_default_params(problem)
    params |= {_PARAM_ALIASES.get(name, name): value for name, value in problem.params.items()}
    round_count = params.pop("n_estimators")

    is_multiclass = problem.link == "log"
    has_soft_classes = is_multiclass and problem.labels.max(axis=1).min() < 1
    objective = partial(_compute_soft_label_derivatives, problem) if has_soft_classes else None
    labels = problem.labels.argmax(axis=1) if is_multiclass else problem.flat_labels
    # Binning first is slower, but halves the memory and gives the same trees.
    is_prebinned = problem.inputs.size >= _MIN_PREBINNED_VALUE_COUNT and not _BINNING_PARAMS & params.keys()
    matrix_class = xgboost.QuantileDMatrix if is_prebinned else xgboost.DMatrix
    matrix = matrix_class(problem.inputs, labels, weight=problem.weights, nthread=1)
    booster = problem.call_library(lambda: xgboost.train(params, matrix, round_count, obj=objective))

    if problem.params:
        _check_output(problem, params["objective"], problem.call_library(lambda: booster.predict(matrix)))
    expected = booster.predict(xgboost.DMatrix(problem.verification_inputs, nthread=1))
    return problem.verify_model(Boosted(booster.save_raw("json").decode()), expected)


def _compute_soft_label_derivatives(problem: Problem, scores: Array, matrix: object) -> tuple[Array, Array]:
    """Return the gradient and Hessian, (rows, classes), of `multi:softprob` for labels that are probabilities."""
    probabilities = apply_inverse_link("log", scores)
    weights = 1 if problem.weights is None else problem.weights[:, None]
    hessian = np.maximum(2 * probabilities * (1 - probabilities), 1e-16)
    return (probabilities - problem.labels) * weights, hessian * weights


def _check_output(problem: Problem, objective: object, predictions: Array) -> None:
    """Refuse an objective whose `predictions` of the training rows do not have the labels' shape and range."""
    predictions = predictions.reshape(len(predictions), -1)
    returns_margins = str(objective).startswith(_MARGIN_OBJECTIVES)
    if predictions.shape != problem.labels.shape:
        cause = f"has shape {predictions.shape}, but the labels have shape {problem.labels.shape}"
    elif problem.link != "raw" and (returns_margins or predictions.min() < 0 or predictions.max() > 1):
        cause = f"is not probabilities (it runs from {predictions.min():.3g} to {predictions.max():.3g})"
    else:
        return
    default = _get_default_params(replace(problem, params={}))["objective"]
    raise KensembleError(
        f"xgboost cannot be used with these `params`: the output of objective '{objective}' {cause}. "
        f"Use the default objective, '{default}'"
    )


def _get_default_params(problem: Problem) -> dict[str, Any]:
    row_count, input_count = problem.inputs.shape
    params: dict[str, Any] = {
        "n_estimators": 100,
        "learning_rate": 0.04 if row_count < 2_000 else 0.06 if row_count < 100_000 else 0.1,
        "max_depth": 2 if row_count < 5_000 else 3 if row_count < 100_000 else 4,
        "subsample": 0.7,
        # Sources are highly correlated, so trees that must split on different ones average them.
        "colsample_bytree": float(np.clip(3 / np.sqrt(input_count), 0.1, 1)),
        "random_state": problem.seed,
        "n_jobs": 1,  # threads sum histograms in an order that depends on their number
    }
    if problem.link == "log":
        return params | {"objective": "multi:softprob", "num_class": problem.labels.shape[1]}
    if problem.link == "logit":
        return params | {"objective": "binary:logistic"}
    if problem.quantile is None or "objective" in problem.params:
        return params | {"objective": "reg:squarederror"}
    if np.all(problem.quantile == 0.5):
        return params | {"objective": "reg:absoluteerror"}
    return params | {"objective": "reg:quantileerror", "quantile_alpha": problem.quantile.item()}
