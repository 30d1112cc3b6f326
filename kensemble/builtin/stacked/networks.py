"""Ridge, logistic regression and the MLP as second-level models, all stored as layers of weights."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.spaces import Link, apply_inverse_link
from kensemble.builtin.stacked.problem import Problem, predict_all_classes
from kensemble.exceptions import KensembleError
from kensemble.plugin.model import Model, Spread

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda values: values,
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
    "logistic": lambda values: apply_inverse_link("logit", values),
}
_ABSENT_CLASS_SCORE = -30.0


@dataclass(frozen=True, eq=False)
class Network(Model):
    weights: tuple[Array, ...]  # (inputs, outputs) for each layer
    biases: tuple[Array, ...]
    link: Link = "raw"
    activation: str = "identity"

    def predict(self, preds: Array, spread: Spread) -> Array:
        values = preds.T
        for layer, (weights, bias) in enumerate(zip(self.weights, self.biases)):
            inputs = _ACTIVATIONS[self.activation](values) if layer else np.ascontiguousarray(values)
            # A matrix product's rounding would depend on the number of rows.
            values = np.repeat(bias[:, None], len(preds), axis=1)
            for input_values, input_weights in zip(inputs, weights):
                values += input_weights[:, None] * input_values
        return apply_inverse_link(self.link, values.T)


def fit_ridge(problem: Problem) -> Model:
    from sklearn.linear_model import Ridge

    ridge = Ridge(alpha=10 * float(problem.inputs.var(axis=0).mean()) + 1e-12)  # the weight of ten rows, in any units
    problem.fit_sklearn(ridge, problem.inputs, problem.flat_labels, problem.weights)
    network = Network((np.atleast_2d(ridge.coef_).T,), (np.zeros(problem.labels.shape[1]) + ridge.intercept_,))
    return problem.verify_model(network, ridge.predict(problem.verification_inputs))


def fit_logistic(problem: Problem) -> Model:
    if problem.link == "raw":
        raise KensembleError("logistic needs labels that are classes. For numbers, use `model: ridge`.")
    weights, biases = zip(*(_fit_logistic_layer(problem, labels) for labels in problem.split_label_columns()))
    return Network((np.hstack(weights),), (np.concatenate(biases),), problem.link)


def _fit_logistic_layer(problem: Problem, labels: Array) -> tuple[Array, Array]:
    """Return the weights, (inputs, columns), and the bias, (columns,), for `labels`, (rows, columns)."""
    from sklearn.linear_model import LogisticRegression

    column_count = labels.shape[1]
    rows, classes, row_weights = problem.expand_soft_labels(labels)
    present_classes = np.unique(classes)
    if len(present_classes) == 1:
        return _expand_to_all_classes(
            np.zeros((problem.inputs.shape[1], 1)), np.zeros(1), present_classes, column_count
        )
    model = problem.fit_sklearn(LogisticRegression(C=0.1, max_iter=1000), problem.inputs[rows], classes, row_weights)
    intercept = np.zeros(len(model.coef_)) + model.intercept_
    weights, bias = _expand_to_all_classes(model.coef_.T, intercept, present_classes, column_count)
    expected = predict_all_classes(model, problem.verification_inputs, column_count)
    problem.verify_model(Network((weights,), (bias,), problem.link), expected)
    return weights, bias


def _expand_to_all_classes(weights: Array, bias: Array, classes: Array, column_count: int) -> tuple[Array, Array]:
    """Return an output layer for every column. scikit-learn's omits absent classes, and the first of two `classes`."""
    layer = np.zeros((len(weights) + 1, max(column_count, 2)))
    layer[-1] = _ABSENT_CLASS_SCORE
    layer[-1, classes] = 0
    if len(classes) > 1:
        layer[:, classes[-len(bias) :]] = np.vstack([weights, bias])
    if column_count == 1:
        layer = layer[:, 1:] - layer[:, :1]
    return layer[:-1], layer[-1]


def fit_mlp(problem: Problem) -> Model:
    """Fit an MLP on standardized inputs, and fold the standardization into its first and last layers."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    column_count = problem.labels.shape[1]
    is_regression = problem.link == "raw"
    is_multilabel = problem.link == "logit" and column_count > 1
    label_mean = problem.labels.mean(axis=0)
    label_scale = _compute_scale(problem.labels)
    rows = np.arange(len(problem.labels))
    row_weights = problem.weights
    if is_regression:
        labels = ((problem.labels - label_mean) / label_scale).reshape(problem.flat_labels.shape)
    elif is_multilabel:
        labels = problem.labels >= 0.5
    else:
        rows, labels, row_weights = problem.expand_soft_labels(problem.labels)
    if row_weights is not None and np.ptp(row_weights):
        # Before scikit-learn 1.7 an MLP takes no sample weights.
        resampled = _resample_systematically(row_weights, 2 * len(problem.labels))
        rows = rows[resampled]
        labels = labels[resampled]

    input_mean = problem.inputs.mean(axis=0)
    input_scale = _compute_scale(problem.inputs)
    inputs = problem.inputs[rows]
    inputs -= input_mean
    inputs /= input_scale
    mlp = (MLPRegressor if is_regression else MLPClassifier)(**_get_mlp_defaults(len(rows)))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # `max_iter` is the regularizer
        problem.fit_sklearn(mlp, inputs, labels, None)

    weights = list(mlp.coefs_)
    biases = list(mlp.intercepts_)
    weights[0] = weights[0] / input_scale[:, None]
    biases[0] = biases[0] - input_mean @ weights[0]
    verification_inputs = (problem.verification_inputs - input_mean) / input_scale
    if is_regression:
        weights[-1] = weights[-1] * label_scale
        biases[-1] = biases[-1] * label_scale + label_mean
        expected = mlp.predict(verification_inputs).reshape(-1, column_count) * label_scale + label_mean
    elif is_multilabel:
        expected = mlp.predict_proba(verification_inputs)
    else:
        weights[-1], biases[-1] = _expand_to_all_classes(weights[-1], biases[-1], mlp.classes_, column_count)
        expected = predict_all_classes(mlp, verification_inputs, column_count)
    return problem.verify_model(Network(tuple(weights), tuple(biases), problem.link, mlp.activation), expected)


def _resample_systematically(weights: Array, count: int) -> Array:
    """Return `count` indices, each repeated in proportion to its weight."""
    return np.cumsum(weights).searchsorted((np.arange(count) + 0.5) * weights.sum() / count)


def _get_mlp_defaults(row_count: int) -> dict[str, Any]:
    batch_size = int(np.clip(row_count // 50, min(row_count, 32), 1024))
    return {
        "hidden_layer_sizes": (16 if row_count < 5_000 else 32,),
        "alpha": 30 * batch_size / row_count,  # scikit-learn applies it to each batch
        "batch_size": batch_size,
        "learning_rate_init": 0.002,
        "max_iter": int(np.clip(1500 * batch_size // row_count, 5, 200)),
    }


def _compute_scale(values: Array) -> Array:
    """Return each column's standard deviation, or 1 for a constant column."""
    return np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
