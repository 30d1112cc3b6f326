"""The blends that `auto` chooses among."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.auto.splines import fit_spline_stack
from kensemble.builtin.boosted_blend import fit_boosted_blend
from kensemble.builtin.confidence import fit_confidence
from kensemble.builtin.features import ENCODED_FEATURES
from kensemble.builtin.linear.library import LinearOptions, fit_linear, predict_training_rows
from kensemble.builtin.linear.losses import get_metric_quantile
from kensemble.builtin.linear.model import Linear
from kensemble.builtin.linear.penalty import create_inner_splits
from kensemble.builtin.metrics.regression import mse
from kensemble.builtin.search.selection import greedy
from kensemble.builtin.spaces import choose_input_link, get_metric_link
from kensemble.plugin.decorators import create_step
from kensemble.plugin.model import Model, PerTarget, Spread, Training, WeightedMean
from kensemble.plugin.scoring import is_scale_invariant
from kensemble.plugin.traits import MetricInput

FitFunction = Callable[["CandidateFitter"], Sequence[Model]]
_GREEDY_ROUND_COUNT = 12
_SHORT_GREEDY_ROUND_COUNT = 6  # for a search that scores every move on a large library
_LARGE_LIBRARY_VALUE_COUNT = 300_000
_MAX_LINEAR_COLUMN_COUNT = 1000  # a linear fit solves for an intercept in each column
_MAX_BOOSTED_COLUMN_COUNT = 16  # each round grows a tree for each column
_MAX_FEATURES_COLUMN_COUNT = 100
_MAX_TUNED_COLUMN_COUNT = 32  # with more, per-target fits share a penalty that is tuned on a sample of the columns
_PENALTY_SAMPLE_COLUMN_COUNT = 8
# From either of these sizes, three inner folds rank the candidates as well as five.
_THREE_FOLD_ROW_COUNT = 4_000
_THREE_FOLD_LABEL_COUNT = 20_000
# Effective sample sizes under which a candidate overfits in a way that the inner folds are too small to detect.
_MIN_SIZE_FOR_LINEAR = 40
_MIN_SIZE_FOR_SIGNED = 400


@dataclass(frozen=True, eq=False)
class Calibrated(Model):
    """A weighted mean mapped to the labels' scale, so that it can be mixed with fitted blends."""

    blend: Model
    calibration: Linear

    def predict(self, preds: Array, spread: Spread) -> Array:
        return self.calibration.predict(self.blend.predict(preds, spread)[None], {})

    def source_weights(self) -> Array | None:
        return self.blend.source_weights()

    def get_used_sources(self) -> set[int] | None:
        return self.blend.get_used_sources()


class Complexity(IntEnum):
    WEIGHTED_MEAN = 0
    LINEAR = 1
    NONLINEAR = 2
    METADATA = 3


@dataclass(frozen=True)
class Candidate:
    """`fit` returns a model of all rows, then one for each inner split; or no model if it learned nothing."""

    name: str
    fit: FitFunction
    complexity: Complexity
    linear_options: LinearOptions | None = None  # set if the candidate is `linear` with these options
    is_averaged_with_best: bool = False  # whether its mean with the best simpler candidate competes too
    needs_evidence: bool = False  # whether it competes only if it clearly beats every candidate before it


class CandidateFitter:
    """Fits candidates on one training, and shares the fits that several of them need."""

    def __init__(self, training: Training) -> None:
        self.training = training
        truth = training.truth
        if len(truth) >= _THREE_FOLD_ROW_COUNT or truth.y.size >= _THREE_FOLD_LABEL_COUNT:
            truth = replace(truth, folds=min(truth.folds, 3))
        self.splits = create_inner_splits(truth)
        self.link = get_metric_link(truth)
        self.is_classification = self.link in ("logit", "log")
        self._calibrated_mean: Sequence[Model] | None = None
        self._linear_models: dict[tuple[bool, bool, tuple[str, ...]], list[Linear]] = {}

    @cached_property
    def has_label_scale(self) -> bool:
        """Whether the predictions can be in the labels' units, unlike z-scores for a classification."""
        return choose_input_link(self.training.origin.training.preds, self.link) == self.link

    def fit_calibrated_mean(self) -> Sequence[Model]:
        if self._calibrated_mean is None:
            self._calibrated_mean = self.calibrate(self.fit_mean())
        return self._calibrated_mean

    def fit_mean(self) -> Sequence[Model]:
        return [WeightedMean(np.ones(len(self.training.weights)))] * (1 + len(self.splits))

    def fit_weighted_mean(self) -> Sequence[Model]:
        return [WeightedMean(self.training.weights)] * (1 + len(self.splits))

    def fit_greedy(self) -> Sequence[Model]:
        training = self.training
        takes_scores = training.truth.metric.traits.takes in (MetricInput.PROBABILITIES, MetricInput.ORDER)
        if self.is_classification and takes_scores and self.has_label_scale:
            # The Brier score is bounded, so a few confident errors do not decide it, and its search reads no rows.
            truth = replace(training.truth, metric=create_step(mse), per=None)
            training = replace(training, truth=truth)
        is_slow = not training.truth.metric.traits.squared_error and training.preds.size >= _LARGE_LIBRARY_VALUE_COUNT
        round_count = _SHORT_GREEDY_ROUND_COUNT if is_slow else _GREEDY_ROUND_COUNT
        models = [greedy(training.take(rows), rounds=round_count) for rows, _ in self.splits]
        # The splits' mean varies less than a search on all rows would, and costs nothing.
        return [WeightedMean(np.array([model.source_weights() for model in models]).mean(axis=0)), *models]

    def calibrate(self, models: Sequence[Model]) -> Sequence[Model]:
        """Fit a slope and intercepts to the first model's predictions. Return `models` if the slope is 0."""
        truth = self.training.truth
        if truth.y[0].size > _MAX_LINEAR_COLUMN_COUNT:
            return models
        blend = Training(self._predict_rows(models[0])[None], np.ones(1), truth)
        if is_scale_invariant(truth.metric):
            # A different calibration in each split would reorder the pooled held-out predictions.
            calibrations = fit_linear(blend, [], penalty=0) * len(models)
        else:
            calibrations = fit_linear(blend, self.splits, penalty=0)
        if not all(calibration.source_weights().any() for calibration in calibrations):
            return models
        return [Calibrated(model, calibration) for model, calibration in zip(models, calibrations)]

    def fit_linear(self, negative: bool = False, robust: bool = False, features: tuple[str, ...] = ()) -> list[Linear]:
        key = (negative, robust, features)
        if key not in self._linear_models:
            self._linear_models[key] = fit_linear(
                self.training, self.splits, negative=negative, robust=robust, features=features
            )
        return self._linear_models[key]

    def fit_per_target_linear(self) -> Sequence[Model]:
        column_count = self.training.truth.y.shape[1]
        penalty = None
        if column_count > _MAX_TUNED_COLUMN_COUNT:
            indices = np.linspace(0, column_count - 1, _PENALTY_SAMPLE_COLUMN_COUNT).astype(int)
            tuned = [fit_linear(self.training.select_column(index), self.splits, fit_folds=False) for index in indices]
            penalty = float(np.median([model.coefficients.penalty for (model,) in tuned]))
        columns = [
            fit_linear(self.training.select_column(index), self.splits, penalty=penalty)
            for index in range(column_count)
        ]
        return [PerTarget(models) for models in zip(*columns)]

    def fit_confidence(self) -> Sequence[Model]:
        return fit_confidence(self.training, self.fit_linear())

    def fit_spline_stack(self) -> Sequence[Model]:
        return fit_spline_stack(self.training, self.splits, self.fit_linear(negative=True))

    def fit_trees_from_mean(self, uses_features: bool = False) -> Sequence[Model]:
        """Boost from the mean, whose errors differ from a linear stack's, so that the two average well."""
        base = self.fit_calibrated_mean()[0]
        if isinstance(base, Calibrated) and self.has_label_scale:
            base = replace(base, calibration=_shrink_toward_identity(base.calibration))
        importances = self.fit_linear()[0].source_weights()
        return fit_boosted_blend(self.training, self.splits, base, self._predict_rows(base), importances, uses_features)

    def fit_feature_trees_from_linear(self) -> Sequence[Model]:
        bases = self.fit_linear()
        base = bases[0]
        predictions = predict_training_rows(base, self.training)
        models = fit_boosted_blend(self.training, self.splits, base, predictions, base.source_weights(), True)
        return [replace(model, base=split_base) for model, split_base in zip(models, bases)]

    def compute_effective_sample_size(self) -> float:
        """Return the number of labels, each classification label counted by its variance, 4p(1 - p), given the mean.

        It is small for a rare class, and for classes that the sources nearly separate.
        """
        if not self.is_classification:
            return float(self.training.truth.y.size)
        probabilities = np.clip(self._predict_rows(self.fit_calibrated_mean()[0]), 0, 1)
        return float(4 * np.sum(probabilities * (1 - probabilities)))

    def _predict_rows(self, model: Model) -> Array:
        """Predict the training's rows without copying them out of its origin."""
        origin, rows = self.training.origin
        predictions = model.predict(origin.preds, {})
        return predictions if rows is None else predictions[rows]


def _shrink_toward_identity(calibration: Linear) -> Linear:
    """Return the calibration halfway between `calibration` and none."""
    coefficients = calibration.coefficients
    shrunk = replace(coefficients, shared=(coefficients.shared + 1) / 2, intercept=coefficients.intercept / 2)
    return replace(calibration, coefficients=shrunk)


def list_candidates(
    fitter: CandidateFitter, must_calibrate: bool, sampling_fraction: float, spread_features: tuple[str, ...]
) -> list[Candidate]:
    """Return the candidates that suit the data, simplest first.

    `must_calibrate` leaves out uncalibrated means. `fitter` holds `sampling_fraction` of the rows of the final fit.
    """
    candidates = _list_weighted_means(fitter, must_calibrate)
    if not fitter.splits:
        return candidates[:1]
    sample_size = fitter.compute_effective_sample_size() / sampling_fraction
    column_count = fitter.training.truth.y[0].size
    if column_count > _MAX_LINEAR_COLUMN_COUNT or sample_size < _MIN_SIZE_FOR_LINEAR:
        return candidates
    candidates += _list_linear_stacks(fitter, spread_features)
    signed_linear = _create_linear_candidate("signed linear", negative=True)
    candidates.append(replace(signed_linear, needs_evidence=sample_size < _MIN_SIZE_FOR_SIGNED))
    if sample_size >= _MIN_SIZE_FOR_SIGNED:
        candidates.append(Candidate("spline stack", CandidateFitter.fit_spline_stack, Complexity.NONLINEAR))
    if column_count <= _MAX_BOOSTED_COLUMN_COUNT:
        fit_trees = CandidateFitter.fit_trees_from_mean
        candidates.append(Candidate("boosted trees", fit_trees, Complexity.NONLINEAR, is_averaged_with_best=True))
    if ENCODED_FEATURES in fitter.training.metadata and column_count <= _MAX_FEATURES_COLUMN_COUNT:
        fit_from_mean = partial(CandidateFitter.fit_trees_from_mean, uses_features=True)
        fit_from_linear = CandidateFitter.fit_feature_trees_from_linear
        candidates.append(Candidate("boosted trees with features", fit_from_mean, Complexity.METADATA))
        candidates.append(Candidate("boosted linear with features", fit_from_linear, Complexity.METADATA))
    return candidates


def _list_linear_stacks(fitter: CandidateFitter, spread_features: tuple[str, ...]) -> list[Candidate]:
    truth = fitter.training.truth
    candidates = [_create_linear_candidate("linear")]
    if not fitter.is_classification and get_metric_quantile(truth) is None:
        candidates.append(_create_linear_candidate("robust linear", robust=True))
    if truth.task in ("multilabel", "multitarget") and truth.metric.per != "row":
        candidates.append(Candidate("per-target linear", CandidateFitter.fit_per_target_linear, Complexity.LINEAR))
    if "std" in fitter.training.spread:
        candidates.append(Candidate("confidence", CandidateFitter.fit_confidence, Complexity.LINEAR))
        spread_features = spread_features or ("std",)
    if spread_features:
        name = f"linear with {', '.join(spread_features)}"
        candidates.append(_create_linear_candidate(name, features=spread_features))
    return candidates


def _create_linear_candidate(name: str, **options: Any) -> Candidate:
    return Candidate(name, partial(CandidateFitter.fit_linear, **options), Complexity.LINEAR, LinearOptions(**options))


def _fit_calibrated(fit: FitFunction, fitter: CandidateFitter) -> Sequence[Model]:
    return fitter.calibrate(fit(fitter))


def _list_weighted_means(fitter: CandidateFitter, must_calibrate: bool) -> list[Candidate]:
    weights = fitter.training.weights
    scores_probabilities = fitter.training.truth.metric.traits.takes is MetricInput.PROBABILITIES
    fits: dict[str, FitFunction] = {}
    fits["mean"] = CandidateFitter.fit_calibrated_mean if must_calibrate else CandidateFitter.fit_mean
    if np.ptp(weights):
        fit: FitFunction = CandidateFitter.fit_weighted_mean
        fits["weighted"] = partial(_fit_calibrated, fit) if must_calibrate else fit
    if not must_calibrate:
        fits["calibrated mean"] = CandidateFitter.fit_calibrated_mean
    if len(weights) > 1:
        fit = CandidateFitter.fit_greedy
        fits["greedy"] = partial(_fit_calibrated, fit) if must_calibrate or scores_probabilities else fit
    return [Candidate(name, fit, Complexity.WEIGHTED_MEAN) for name, fit in fits.items()]
