"""The combiners as scikit-learn estimators. `X` holds the sources' predictions, concatenated along the columns."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from kensemble._utils.arrays import Array
from kensemble.api.arguments import Paths, as_paths
from kensemble.exceptions import KensembleError
from kensemble.pipeline.fit import Recipe, fit_pipeline
from kensemble.pipeline.steps import are_class_probabilities
from kensemble.plugin.folds import renumber_codes
from kensemble.plugin.model import Training
from kensemble.plugin.truth import Task, Truth, encode_like_labels
from kensemble.registry.catalog import load_catalog
from kensemble.registry.steps import parse_step

_TARGET_COLUMNS = ("target",)


class _BaseBlender(BaseEstimator):  # type: ignore[misc]
    """The parameters, validation and fit that both estimators share."""

    def __init__(self, combine: Any, metric: Any, folds: int, seed: int, plugins: Paths) -> None:
        self.combine = combine
        self.metric = metric
        self.folds = folds
        self.seed = seed
        self.plugins = plugins

    def _validate_training_data(self, X: Any, y: Any, **options: Any) -> tuple[Array, Array]:
        if hasattr(X, "iloc") and hasattr(y, "iloc") and len(X) == len(y) and not X.index.equals(y.index):
            raise ValueError("X and y have different indexes; pass y.loc[X.index], or an array to match by position")
        return validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2, **options)

    def _validate_test_data(self, X: Any) -> Array:
        check_is_fitted(self, "model_")
        return validate_data(self, X, dtype=np.float64, reset=False)

    def _fit_combiner(self, preds: Array, y: Array, task: Task, columns: tuple[str, ...], groups: Any) -> Self:
        """Fit on `preds`, shaped (sources, rows[, classes]), and `y`, shaped like one source."""
        if groups is not None:
            groups = renumber_codes(column_or_1d(groups))
            check_consistent_length(y, groups)
        catalog = load_catalog(as_paths(self.plugins))
        metric = parse_step(self.metric, "metric", catalog)
        if metric.per not in (None, "row"):
            raise KensembleError(f"an estimator has no column '{metric.per}' to score by; use kensemble.blend")
        recipe = Recipe(parse_step(self.combine, "combiner", catalog))
        if recipe.combine.takes_text:
            raise KensembleError(f"{recipe.combine.title} takes labels, and an estimator numbers; use kensemble.blend")
        truth = Truth(y.astype(np.float64), task, metric, columns, group=groups, folds=self.folds, seed=self.seed)
        source_names = self._get_source_names(len(preds))
        training = Training(preds, np.ones(len(preds)), truth.apply_objective_targets(), source_names)
        self.model_ = fit_pipeline(recipe, training)
        self.weights_ = self.model_.source_weights()
        return self

    def _get_source_names(self, source_count: int) -> tuple[str, ...]:
        """Return the name of each source's first column of `X`."""
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)])
        return tuple(names[:: len(names) // source_count])


class BlendRegressor(RegressorMixin, _BaseBlender):  # type: ignore[misc]
    """Blend one column of predictions for each source.

    Parameters
    ----------
    combine : str, dict or callable, default "auto"
    metric : str, dict or callable, default "rmse"
        Steps, as in a registry.
    folds : int, default 5
    seed : int, default 0
        The number of the combiner's inner folds, and their random seed.
    plugins : path or list of paths, optional

    Attributes
    ----------
    weights_ : ndarray of shape (sources,) or None
        None for a combiner that has no weights.
    """

    def __init__(
        self, combine: Any = "auto", *, metric: Any = "rmse", folds: int = 5, seed: int = 0, plugins: Paths = ()
    ) -> None:
        super().__init__(combine, metric, folds, seed, plugins)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the combiner.

        Parameters
        ----------
        X : array-like of shape (rows, sources)
            Out-of-fold predictions.
        y : array-like of shape (rows,)
        groups : array-like of shape (rows,), optional
            Rows with the same value stay in one inner fold.

        Returns
        -------
        self
        """
        X, y = self._validate_training_data(X, y, y_numeric=True)
        return self._fit_combiner(np.ascontiguousarray(X.T), y, "regression", _TARGET_COLUMNS, groups)

    def predict(self, X: Any) -> Array:
        """Blend the sources' predictions.

        Parameters
        ----------
        X : array-like of shape (rows, sources)

        Returns
        -------
        ndarray of shape (rows,)
        """
        X = self._validate_test_data(X)
        return self.model_.predict(np.ascontiguousarray(X.T), {})


class BlendClassifier(ClassifierMixin, _BaseBlender):  # type: ignore[misc]
    """Blend class probabilities.

    `X` is the sources' `predict_proba` concatenated or, for two classes, each one's probability of the second. In any
    other `X`, each column is one source's score, such as a margin, and is calibrated by its own logistic regression.

    Parameters
    ----------
    combine : str, dict or callable, default "auto"
    metric : str, dict or callable, default "logloss"
        Steps, as in a registry.
    folds : int, default 5
    seed : int, default 0
        The number of the combiner's inner folds, and their random seed.
    plugins : path or list of paths, optional

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    weights_ : ndarray of shape (sources,) or None
        None for a combiner that has no weights.
    calibrators_ : list of Pipeline
        One for each source if `X` holds scores; otherwise empty.
    """

    def __init__(
        self, combine: Any = "auto", *, metric: Any = "logloss", folds: int = 5, seed: int = 0, plugins: Paths = ()
    ) -> None:
        super().__init__(combine, metric, folds, seed, plugins)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the combiner.

        Parameters
        ----------
        X : array-like of shape (rows, sources * classes) or (rows, sources)
            Out-of-fold predictions.
        y : array-like of shape (rows,)
        groups : array-like of shape (rows,), optional
            Rows with the same value stay in one inner fold.

        Returns
        -------
        self
        """
        X, y = self._validate_training_data(X, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        class_count = len(self.classes_)
        if class_count < 2:
            raise ValueError("y holds one class; a blend needs two or more")

        is_divisible = X.shape[1] % class_count == 0
        self._has_class_columns = is_divisible and are_class_probabilities(_split_by_source(X, class_count))
        has_binary_probabilities = class_count == 2 and X.min() >= 0 and X.max() <= 1
        self.calibrators_ = []
        if not self._has_class_columns and not has_binary_probabilities:
            for scores in X.T:
                calibrator = make_pipeline(StandardScaler(), LogisticRegression())
                self.calibrators_.append(calibrator.fit(scores[:, None], codes))

        preds = self._convert_to_probabilities(X)
        if class_count == 2:
            return self._fit_combiner(preds, codes, "binary", _TARGET_COLUMNS, groups)
        return self._fit_combiner(preds, np.eye(class_count)[codes], "multiclass", self._class_columns, groups)

    def predict_proba(self, X: Any) -> Array:
        """Blend the sources' class probabilities.

        Parameters
        ----------
        X : array-like of shape (rows, sources * classes) or (rows, sources)

        Returns
        -------
        ndarray of shape (rows, classes)
            Only 0 and 1 if `auto` was fitted for a metric of labels, such as f1.
        """
        preds = self._convert_to_probabilities(self._validate_test_data(X))
        blend = encode_like_labels(self.model_.predict(preds, {}), preds[0], self._class_columns)
        if blend.ndim == 1:
            blend = np.column_stack([1.0 - blend, blend])
        blend = np.clip(blend, 0.0, None)
        row_sums = blend.sum(axis=1, keepdims=True)
        uniform = np.full(blend.shape, 1 / blend.shape[1])
        return np.divide(blend, row_sums, out=uniform, where=row_sums > 0)

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row.

        Parameters
        ----------
        X : array-like of shape (rows, sources * classes) or (rows, sources)

        Returns
        -------
        ndarray of shape (rows,)
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    @property
    def _class_columns(self) -> tuple[str, ...]:
        return tuple(str(index) for index in range(len(self.classes_)))

    def _convert_to_probabilities(self, X: Array) -> Array:
        """Return `X` shaped (sources, rows, classes); for two classes, (sources, rows) of the second one."""
        if self.calibrators_:
            preds = np.stack(
                [calibrator.predict_proba(scores[:, None]) for calibrator, scores in zip(self.calibrators_, X.T)]
            )
        elif self._has_class_columns:
            preds = _split_by_source(X, len(self.classes_))
        else:
            preds = X.T
        if preds.shape[2:] == (2,):
            preds = preds[:, :, 1]
        return np.ascontiguousarray(preds)


def _split_by_source(X: Array, class_count: int) -> Array:
    """Reshape `X` from (rows, sources * classes) to (sources, rows, classes)."""
    return X.reshape(len(X), -1, class_count).swapaxes(0, 1)
