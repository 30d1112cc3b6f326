"""A user's scikit-learn estimator as the second-level model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.stacked.problem import Problem, predict_all_classes
from kensemble.exceptions import KensembleError
from kensemble.plugin.model import Model, Spread


@dataclass(frozen=True, eq=False)
class FittedEstimators(Model):
    """Estimators whose outputs are concatenated. They are Python objects, so the model cannot be frozen."""

    estimators: tuple[Any, ...]
    column_count: int  # of each estimator
    are_classifiers: bool

    def predict(self, preds: Array, spread: Spread) -> Array:
        if self.are_classifiers:
            return np.hstack(
                [predict_all_classes(classifier, preds, self.column_count) for classifier in self.estimators]
            )
        return np.column_stack([estimator.predict(preds) for estimator in self.estimators]).astype(float)


def is_estimator(value: Any) -> bool:
    """Return whether `value` is an instance with scikit-learn's estimator interface."""
    return not isinstance(value, type) and hasattr(value, "fit") and hasattr(value, "get_params")


def fit_estimator(problem: Problem, estimator: Any) -> Model:
    """Fit clones of `estimator`: one for a multiclass classifier, and otherwise one for each column."""
    from sklearn.base import clone, is_classifier

    if not is_classifier(estimator):
        regressors = [_fit_clone(problem, clone(estimator), slice(None), y, problem.weights) for y in problem.labels.T]
        return FittedEstimators(tuple(regressors), 1, are_classifiers=False)
    if problem.link == "raw":
        raise KensembleError(f"{problem.name} is a classifier, but the labels are numbers. Use a regressor.")
    if not hasattr(estimator, "predict_proba"):
        raise KensembleError(f"{problem.name} has no `predict_proba`. Wrap it in sklearn's CalibratedClassifierCV.")
    label_blocks = problem.split_label_columns()
    classifiers = [_fit_classifier(problem, clone(estimator), labels) for labels in label_blocks]
    return FittedEstimators(tuple(classifiers), label_blocks[0].shape[1], are_classifiers=True)


def _fit_classifier(problem: Problem, estimator: Any, labels: Array) -> Any:
    from sklearn.dummy import DummyClassifier

    rows, classes, weights = problem.expand_soft_labels(labels)
    if len(np.unique(classes)) == 1:
        return DummyClassifier().fit(problem.inputs[rows], classes)
    return _fit_clone(problem, estimator, rows, classes, weights if np.ptp(weights) else None)


def _fit_clone(problem: Problem, estimator: Any, rows: Array | slice, labels: Array, weights: Array | None) -> Any:
    from sklearn.utils.validation import has_fit_parameter

    if weights is not None and not has_fit_parameter(estimator, "sample_weight"):
        raise KensembleError(
            f"{problem.name}.fit has no `sample_weight`, which sample weights, soft labels and metrics that weight "
            "rows need. Use an estimator that has it."
        )
    return problem.fit_sklearn(estimator, problem.inputs[rows], labels, weights)
