"""The decision rule that turns a blend into the labels or grades that a metric takes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.auto.estimates import LossEstimator
from kensemble.builtin.decisions.classes import fit_multipliers
from kensemble.builtin.decisions.grades import MAX_GRADE_COUNT, fit_cuts
from kensemble.builtin.decisions.thresholds import Threshold, fit_threshold
from kensemble.builtin.linear.penalty import create_inner_splits
from kensemble.builtin.metrics.probability import logloss
from kensemble.builtin.metrics.regression import mse
from kensemble.plugin.decorators import create_step
from kensemble.plugin.model import Identity, Model, Training
from kensemble.plugin.traits import MetricInput
from kensemble.plugin.truth import Truth

RuleFitter = Callable[[Array, Truth], Model]
_MIN_Z_SCORE = 0.5  # by which a rule must beat a simpler one


def needs_decision_rule(truth: Truth) -> bool:
    """Return whether the metric takes labels or grades."""
    return truth.metric.traits.takes in (MetricInput.LABELS, MetricInput.GRADES)


def use_proper_metric(training: Training) -> Training:
    """Replace the metric with log loss or squared error, which rank blends with less noise than an error count."""
    origin, rows = training.origin
    replaced = origin.memoize(_replace_metric)
    return replaced if rows is None else replaced.take(rows)


def _replace_metric(training: Training) -> Training:
    truth = training.truth
    function = logloss if truth.task in ("binary", "multiclass", "multilabel") else mse
    metric = replace(create_step(function), column_weights=truth.metric.column_weights)
    return replace(training, truth=replace(truth, metric=metric, per=None, group=truth.resampling_groups))


def fit_decision_rule(blend: Array, truth: Truth) -> Model:
    """Choose a rule on inner folds, and fit it on all of `blend`, the calibrated held-out predictions."""
    fitters = _list_rule_fitters(truth)
    splits = create_inner_splits(truth) if len(fitters) > 1 else []
    if not splits:
        return fitters[0](blend, truth)
    estimator = LossEstimator(truth.take(np.concatenate([rows for _, rows in splits])))
    estimates = []
    for fit_rule in fitters:
        decisions = [
            fit_rule(blend[training_rows], truth.take(training_rows)).predict(blend[held_out_rows], {})
            for training_rows, held_out_rows in splits
        ]
        estimates.append(estimator.estimate_loss(np.concatenate(decisions).astype(float)))
    best = 0
    for index, estimate in enumerate(estimates):
        if estimate.compute_z_score(estimates[best]) < -_MIN_Z_SCORE:
            best = index
    return fitters[best](blend, truth)


def _list_rule_fitters(truth: Truth) -> list[RuleFitter]:
    """Return the rules that suit the task, simplest first."""
    if truth.task == "binary":
        return [_fit_binary_threshold]
    if truth.task == "multilabel":
        return [partial(fit_threshold, per_target=per_target, smooth=True) for per_target in (False, True)]
    if truth.task == "multiclass" and truth.metric.traits.takes is MetricInput.LABELS:
        return [_fit_identity if truth.metric.objective.mode else partial(fit_multipliers, smooth=True)]
    grade_count = max(len(np.unique(column)) for column in np.atleast_2d(truth.y.T))
    if grade_count > MAX_GRADE_COUNT and truth.task != "multiclass":
        return [_fit_identity]
    return [partial(fit_cuts, smooth=True)]


def _fit_identity(blend: Array, truth: Truth) -> Model:
    return Identity()


def _fit_binary_threshold(blend: Array, truth: Truth) -> Model:
    """Average the best threshold for the observed labels and the best one for the labels that `blend` implies.

    The first is unbiased but noisy. The second has little variance, and is right if `blend` is calibrated.
    """
    empirical = fit_threshold(blend, truth, per_target=False, smooth=True)
    if "weight" not in truth.metric.plugin.parameters or blend.min() < 0 or blend.max() > 1:
        return empirical
    rows = np.tile(np.arange(len(truth)), 2)
    weights = np.concatenate([1 - blend, blend]) * (1 if truth.weight is None else truth.weight[rows])
    implied = replace(truth.take(rows), y=np.repeat([0.0, 1.0], len(truth)), weight=weights)
    plug_in = fit_threshold(blend[rows], implied, per_target=False, smooth=True)
    return Threshold((empirical.at + plug_in.at) / 2)
