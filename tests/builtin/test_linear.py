"""Test the `linear` combiner against reference solvers."""

import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from blending_cases import compute_held_out_loss, create_training, generate_training
from scipy import optimize, special, stats
from sklearn.linear_model import LinearRegression, LogisticRegression, QuantileRegressor

from kensemble import KensembleError
from kensemble.builtin import metrics
from kensemble.builtin.linear import linear
from kensemble.builtin.linear.library import fit_linear
from kensemble.builtin.linear.penalty import create_inner_splits
from kensemble.builtin.linear.quadratic import minimize_quadratic
from kensemble.plugin.decorators import create_step

fit_unconstrained = partial(linear, penalty=0, negative=True)


def predict_in_sample(fit, training):
    return fit(training).predict(training.preds, training.spread)


@pytest.mark.parametrize("seed", range(5))
def test_bounded_quadratic_matches_scipy_nnls(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(40, 25)) + 3 * rng.normal(size=(40, 1))
    target = rng.normal(size=40)
    actual = minimize_quadratic(matrix.T @ matrix, matrix.T @ target, np.ones(25, bool), guess=rng.normal(size=25))
    np.testing.assert_allclose(actual, optimize.nnls(matrix, target)[0], atol=1e-8)


@pytest.mark.parametrize("negative", [False, True])
def test_zero_penalty_matches_weighted_least_squares(negative):
    rng = np.random.default_rng(0)
    x = 1e6 + rng.normal(size=(200, 4))
    weight = rng.uniform(0.1, 3, 200)
    y = x @ [1, -0.5, 0.3, 0] + rng.normal(size=200)
    model = linear(create_training(x.T, y, "regression", weight=weight), penalty=0, negative=negative)
    expected = LinearRegression(positive=not negative).fit(x, y, weight)
    np.testing.assert_allclose(model.source_weights(), expected.coef_, atol=1e-7)
    np.testing.assert_allclose(model.predict(x.T, {}), expected.predict(x), atol=1e-5, rtol=0)


def test_binary_is_logistic_regression_on_logits():
    training = generate_training("binary", 5000, shift=-1)
    x = special.logit(training.preds).T
    expected = LogisticRegression(C=1e9, tol=1e-8).fit(x, training.truth.y).predict_proba(x)[:, 1]
    np.testing.assert_allclose(predict_in_sample(fit_unconstrained, training), expected, atol=0.01)


def test_multiclass_reaches_the_optimum_of_shared_weights_and_class_intercepts():
    training = generate_training("multiclass", 2000, noise=(0.5, 1))
    training = replace(training, preds=special.softmax(0.5 * np.log(training.preds) + [1, 0, -1], axis=2))

    def compute_loss(x):
        scores = np.tensordot(x[:2], np.log(training.preds), 1) + x[2:]
        return -np.mean(np.sum(training.truth.y * special.log_softmax(scores, axis=1), axis=1))

    assert training.truth.score(predict_in_sample(fit_unconstrained, training)) == pytest.approx(
        optimize.minimize(compute_loss, np.zeros(5)).fun, 1e-4
    )


def test_rmsle_is_least_squares_on_log1p():
    logs = generate_training("regression", shift=10)
    training = create_training(np.expm1(logs.preds), np.expm1(logs.truth.y), "regression", metrics.rmsle)
    expected = LinearRegression().fit(logs.preds.T, logs.truth.y).predict(logs.preds.T)
    np.testing.assert_allclose(predict_in_sample(fit_unconstrained, training), np.expm1(expected), rtol=1e-8)


@pytest.mark.parametrize(
    ("metric", "quantile"), [(create_step(metrics.mae), 0.5), (create_step(metrics.pinball, quantile=0.9), 0.9)]
)
def test_absolute_errors_are_quantile_regression(metric, quantile):
    base = generate_training("regression")
    y = base.truth.y + np.random.default_rng(1).lognormal(sigma=2, size=600)
    training = create_training(base.preds, y, "regression", metric)
    expected = QuantileRegressor(quantile=quantile, alpha=0).fit(base.preds.T, y).predict(base.preds.T)
    assert training.truth.score(predict_in_sample(fit_unconstrained, training)) == pytest.approx(
        training.truth.score(expected), rel=2e-3
    )


def test_large_penalty_gives_the_registry_proportions():
    weights = linear(
        replace(generate_training("regression"), weights=np.array([1.0, 2, 5])), penalty=1e6
    ).source_weights()
    np.testing.assert_allclose(weights / weights.sum(), [1 / 8, 2 / 8, 5 / 8], atol=1e-4)


def test_chosen_penalty_is_strong_for_equal_sources_and_weak_for_unequal_ones():
    equal = generate_training("regression", 200, noise=[1] * 40)
    unequal = generate_training("regression", 200, noise=[0.01] + [3] * 5)
    assert compute_held_out_loss(partial(linear, negative=True), equal) < 0.9 * compute_held_out_loss(
        fit_unconstrained, equal
    )
    assert linear(unequal).source_weights()[0] > 0.9


@pytest.mark.parametrize("time", [None, np.arange(900)], ids=["stratified", "time"])
@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_inner_fold_model_approximates_a_refit_on_its_rows(task, time):
    training = generate_training(task, 900, time=time)
    splits = create_inner_splits(training.truth)
    all_rows_model, *fold_models = fit_linear(training, splits, penalty=0, negative=True)
    expected = fit_unconstrained(training.take(splits[1][0])).source_weights()
    fold_error = np.abs(fold_models[1].source_weights() - expected).max()
    assert fold_error < np.abs(all_rows_model.source_weights() - expected).max() / 3


@pytest.mark.parametrize("normalize", [stats.zscore, lambda p, axis: stats.rankdata(p, axis=axis) / p.shape[1]])
def test_ranks_and_zscores_are_calibrated_to_probabilities(normalize):
    training = generate_training("binary", 4000, shift=-1)
    normalized = replace(training, preds=normalize(training.preds, axis=1))
    assert compute_held_out_loss(linear, normalized) < 1.05 * compute_held_out_loss(linear, training)


def test_correlation_per_group_ignores_group_means():
    rng = np.random.default_rng(0)
    group_ids = np.arange(600) // 20
    deviations = rng.normal(size=600)
    group_means = 10 * rng.normal(size=30)[group_ids]
    preds = [deviations + 0.1 * rng.normal(size=600), group_means + rng.normal(size=600)]
    training = create_training(preds, deviations + group_means, "regression", metrics.pearson, per=group_ids)
    np.testing.assert_allclose(linear(training).source_weights(), [1, 0], atol=0.05)


def test_per_target_selects_a_source_for_each_column():
    y, noise = np.random.default_rng(0).normal(size=(2, 200, 2))
    training = create_training([np.c_[y[:, 0], noise[:, 1]], np.c_[noise[:, 0], y[:, 1]]], y, "multitarget")
    np.testing.assert_allclose(predict_in_sample(partial(linear, per_target=True), training), y, atol=0.01)


def test_spread_feature_that_predicts_the_label_lowers_the_loss():
    base = generate_training("regression")
    training = create_training(base.preds, base.truth.y + 50 * base.spread["std"][1], "regression", spread=base.spread)
    assert compute_held_out_loss(partial(linear, features=["std"]), training) < 0.6 * compute_held_out_loss(
        linear, training
    )


def test_robust_weights_ignore_outlying_labels():
    base = generate_training("regression", noise=(0.1, 3))
    y = base.truth.y + np.where(np.arange(600) < 10, 100 * (base.preds[1] - base.preds[0]), 0)
    training = create_training(base.preds, y, "regression")
    assert (
        fit_unconstrained(training).source_weights()[1]
        > 0.5
        > 0.05
        > abs(fit_unconstrained(training, robust=True).source_weights()[1])
    )


def test_negative_penalty_is_rejected():
    with pytest.raises(KensembleError, match="0 or more"):
        linear(generate_training("binary"), penalty=-1)


def test_column_weights_match_weighted_least_squares():
    training = generate_training("multitarget", columns=("a", "b", "c"))
    training.preds[0, :, 0] = training.truth.y[:, 0]
    metric = replace(create_step(metrics.mse), column_weights={"a": 10, "c": 0.5})
    features = np.hstack([training.preds.reshape(3, -1).T, np.tile(np.eye(3), (600, 1))])
    expected = LinearRegression(fit_intercept=False).fit(features, training.truth.y.ravel(), np.tile([10, 1, 0.5], 600))
    model = fit_unconstrained(replace(training, truth=replace(training.truth, metric=metric)))
    np.testing.assert_allclose(model.source_weights(), expected.coef_[:3], atol=1e-7)


def test_missing_labels_are_skipped_and_an_unlabelled_column_gets_the_weighted_sum():
    training = generate_training("multitarget", fold=np.arange(600) % 5)
    is_labelled = np.random.default_rng(0).random((600, 3)) < [0.9, 0.4, 0]
    features = np.hstack([training.preds[:, is_labelled].T, np.eye(2)[is_labelled.nonzero()[1]]])
    expected = np.linalg.lstsq(features, training.truth.y[is_labelled])[0][:3]
    truth = replace(training.truth, y=np.where(is_labelled, training.truth.y, np.nan))
    model = fit_unconstrained(replace(training, truth=truth))
    np.testing.assert_allclose(model.source_weights(), expected, atol=1e-7)
    np.testing.assert_allclose(model.predict(training.preds, {})[:, 2], expected @ training.preds[:, :, 2], atol=1e-6)


def test_fold_is_fitted_without_copying_its_sources():
    training = generate_training("regression", 20_000, noise=[1] * 100)
    linear(training, penalty=0)  # builds the design that the folds share
    fold = training.take(np.arange(16_000))
    tracemalloc.start()
    linear(fold, penalty=0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 0.75 * training.preds.nbytes
