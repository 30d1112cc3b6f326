"""The data that a second-level model is fitted on, and the checks on a user's `params`."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import suggest_choice
from kensemble.builtin.spaces import Link
from kensemble.exceptions import KensembleError
from kensemble.plugin.model import Model

T = TypeVar("T")
_VERIFICATION_ROW_COUNT = 500
_RELATIVE_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Problem:
    name: str  # of the model, for messages
    inputs: Array  # (rows, inputs)
    labels: Array  # (rows, columns)
    weights: Array | None  # (rows,)
    link: Link  # "logit" or "log" for classification, else "raw"
    quantile: Array | None  # that the metric rewards; None for the mean
    params: Mapping[str, Any]
    seed: int

    @property
    def flat_labels(self) -> Array:
        """The labels as scikit-learn takes them: (rows,) for one column."""
        return self.labels[:, 0] if self.labels.shape[1] == 1 else self.labels

    @property
    def verification_inputs(self) -> Array:
        """The evenly spaced rows of `inputs` on which `verify_model` compares predictions."""
        return self.inputs[:: math.ceil(len(self.inputs) / _VERIFICATION_ROW_COUNT)]

    def check_param_names(self, known_names: Iterable[str]) -> None:
        choices = list(known_names)
        messages = [
            f"{self.name} has no parameter '{name}'. {suggest_choice(name, choices)}"
            for name in self.params
            if name not in choices
        ]
        if messages:
            raise KensembleError(*messages)

    def call_library(self, function: Callable[[], T]) -> T:
        """Call `function`, and report a library's rejection of a value in `params` as a user error."""
        try:
            return function()
        except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
            if not self.params:
                raise
            reason = str(error).partition("Stack trace")[0].strip()
            raise KensembleError(f"{self.name} cannot be fitted with these `params`: {reason}") from None

    def verify_model(self, model: Model, expected: Array) -> Model:
        """Return `model` if it predicts `expected`, the library's own result for `verification_inputs`."""
        actual = model.predict(self.verification_inputs, {})
        expected = expected.reshape(len(expected), -1)
        tolerance = _RELATIVE_TOLERANCE * (np.abs(expected).max() if self.link == "raw" else 1)
        if actual.shape != expected.shape or not (np.abs(actual - expected) <= tolerance).all():
            raise KensembleError(
                f"{self.name} with `params` {dict(self.params)} cannot be stored: the stored model's predictions "
                "differ from the library's own. Remove the parameter that changes the loss or the output function"
            )
        return model

    def fit_sklearn(self, estimator: Any, inputs: Array, labels: Array, weights: Array | None) -> Any:
        """Fit `estimator` with `params`. Every `random_state` that is not set gets the folds' seed."""
        from threadpoolctl import threadpool_limits

        defaults = estimator.get_params()
        self.check_param_names(defaults)
        seeds = {name: self.seed for name, value in defaults.items() if name.endswith("random_state") and value is None}
        estimator.set_params(**{**seeds, **self.params})
        keywords = {} if weights is None else {"sample_weight": weights}
        with threadpool_limits(1, "blas"):  # SciPy's BLAS may have been loaded after the host limited NumPy's
            return self.call_library(lambda: estimator.fit(inputs, labels, **keywords))

    def expand_soft_labels(self, labels: Array) -> tuple[Array, Array, Array]:
        """Return row indices, class indices and weights, with one entry for each class of each row of `labels`."""
        probabilities = labels if labels.shape[1] > 1 else np.hstack([1 - labels, labels])
        rows, classes = np.nonzero(probabilities > 0)
        return rows, classes, probabilities[rows, classes] * (1 if self.weights is None else self.weights[rows])

    def split_label_columns(self) -> list[Array]:
        """Return the labels of each independent classification: all classes together, or each column alone."""
        return [self.labels] if self.link == "log" else np.hsplit(self.labels, self.labels.shape[1])


def predict_all_classes(classifier: Any, inputs: Array, column_count: int) -> Array:
    """Return scikit-learn's probabilities as (rows, column_count), with 0 for classes absent from the labels."""
    probabilities = np.zeros((len(inputs), max(column_count, 2)))
    # An MLP that saw one class still returns two columns.
    is_single_class = len(classifier.classes_) == 1
    probabilities[:, classifier.classes_] = 1 if is_single_class else classifier.predict_proba(inputs)
    return probabilities[:, -column_count:]
