"""The float32 solver of large libraries, and fits of several splits at once."""

from dataclasses import replace

import numpy as np
import pytest
from blending_cases import create_training, generate_training
from scipy import optimize, special
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss

from kensemble._utils import threads
from kensemble.builtin import metrics
from kensemble.builtin.linear import _fit_ablations as fit_ablations
from kensemble.builtin.linear import _fit_splits as fit_splits
from kensemble.builtin.linear import design, linear

ROW_COUNT = 24_000
NOISE = np.linspace(0.5, 2, 24)
TASKS = {
    "logistic": ("binary", None, {}),
    "softmax": ("multiclass", None, {}),
    "balanced": ("binary", metrics.balanced_logloss, {}),
    "squared": ("regression", None, {}),
    "absolute": ("regression", metrics.mae, {}),
    "robust": ("regression", None, {"robust": True}),
    "per_target": ("multitarget", None, {"per_target": True}),
    "features": ("regression", None, {"features": ["std"]}),
}


def create_large_training(task, metric=None, **truth):
    return generate_training(task, ROW_COUNT, metric, noise=NOISE, **truth)


def create_logits(kind, rng):
    """Return the logits (sources, rows) and labels of a library that is hard for a sampled float32 Hessian."""
    signal = 2 * rng.normal(size=ROW_COUNT) - 7 * (kind in ("rare", "sorted"))
    logits = signal + rng.normal(size=(len(NOISE), ROW_COUNT)) * NOISE[:, None]
    labels = rng.random(ROW_COUNT) < special.expit(signal)
    if kind == "sorted":
        return logits[:, labels.argsort()], np.sort(labels)
    if kind == "duplicates":
        logits[1] = logits[0]
        logits[2] = logits[0] + 1e-2 * rng.normal(size=ROW_COUNT)
        logits[3] = 1.0
    if kind == "outliers":
        logits[:8] *= np.where(rng.random((8, ROW_COUNT)) < 5e-4, 100, 1)
    return logits, labels


@pytest.mark.parametrize("kind", ["ordinary", "rare", "sorted", "duplicates", "outliers"])
def test_large_logistic_fit_reaches_the_loss_of_scikit_learn(kind):
    logits, labels = create_logits(kind, np.random.default_rng(0))
    model = linear(create_training(logits, labels, "binary"), penalty=0, negative=True)
    reference = LogisticRegression(C=1e8, solver="newton-cg", tol=1e-9).fit(logits.T, labels)
    expected = log_loss(labels, reference.predict_proba(logits.T))
    assert log_loss(labels, model.predict(logits, {})) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e-30), (0, 1e30)])
def test_large_least_squares_fit_is_accurate_in_any_units(offset, scale):
    training = create_large_training("regression")
    weight = np.random.default_rng(0).exponential(size=ROW_COUNT)
    expected = LinearRegression(positive=True).fit(training.preds.T, training.truth.y, weight).coef_
    training = create_training(
        training.preds * scale + offset, training.truth.y * scale + offset, "regression", weight=weight
    )
    np.testing.assert_allclose(linear(training, penalty=0).source_weights(), expected, atol=2e-4)


def test_large_least_squares_fit_separates_nearly_identical_sources():
    rng = np.random.default_rng(0)
    preds = rng.normal(size=ROW_COUNT) + 3e-3 * rng.normal(size=(24, ROW_COUNT))
    labels = preds[:3].mean(axis=0) + 1e-3 * rng.normal(size=ROW_COUNT)
    expected = optimize.nnls((preds - preds.mean(axis=1, keepdims=True)).T, labels - labels.mean())[0]
    weights = linear(create_training(preds, labels, "regression"), penalty=0).source_weights()
    np.testing.assert_allclose(weights, expected, atol=2e-3)


@pytest.mark.parametrize("name", TASKS)
def test_float32_fit_matches_float64_fit(name, monkeypatch):
    task, metric, options = TASKS[name]
    training = create_large_training(task, metric)
    actual = linear(training, **options).predict(training.preds, training.spread)
    monkeypatch.setattr(design, "_MAX_FLOAT64_VALUE_COUNT", np.inf)
    expected = linear(replace(training), **options).predict(training.preds, training.spread)
    assert training.truth.score(actual) == pytest.approx(training.truth.score(expected), rel=2e-4)


@pytest.mark.parametrize("row_count", [600, ROW_COUNT])
@pytest.mark.parametrize("name", TASKS)
def test_split_fit_does_not_depend_on_held_out_labels(name, row_count):
    task, metric, options = TASKS[name]
    training = generate_training(task, row_count, metric, noise=NOISE, fold=np.arange(row_count) % 5)
    splits = training.truth.splits()
    labels = training.truth.y.copy()
    labels[splits[0][1]] = labels[0]
    changed = replace(training, truth=replace(training.truth, y=labels))
    before = fit_splits(training, splits[:2], **options)
    after = fit_splits(changed, splits[:2], **options)
    np.testing.assert_array_equal(after[0].predictions, before[0].predictions)
    assert not np.array_equal(after[1].predictions, before[1].predictions)


@pytest.mark.parametrize("time", [None, np.arange(ROW_COUNT)], ids=["stratified", "time"])
def test_split_fits_match_separate_fits(time):
    training = create_large_training("regression", time=time)
    splits = training.truth.splits()
    for fit, (train_rows, rows) in zip(fit_splits(training, splits, penalty=0), splits, strict=True):
        expected = LinearRegression(positive=True).fit(training.preds.T[train_rows], training.truth.y[train_rows])
        np.testing.assert_allclose(fit.predictions, expected.predict(training.preds.T[rows]), atol=2e-3)
        np.testing.assert_allclose(fit.predictions, fit.model.predict(training.preds[:, rows], {}), atol=1e-5)


def test_final_fit_is_identical_alone_and_beside_folds_for_any_thread_count(monkeypatch):
    monkeypatch.setattr(design, "_TILE_SCORE_COUNT", 2048)
    training = create_large_training("binary")
    rows = np.arange(ROW_COUNT)
    monkeypatch.setattr(threads, "get_cpu_count", lambda: 1)
    expected = linear(training).source_weights()
    monkeypatch.setattr(threads, "get_cpu_count", lambda: 3)
    fits = fit_splits(replace(training), [(rows, rows), *training.truth.splits()])
    np.testing.assert_array_equal(fits[0].model.source_weights(), expected)


@pytest.mark.parametrize("options", [{"penalty": 0}, {"penalty": 0.1, "negative": True}])
def test_ablation_matches_a_refit_without_the_source(options):
    training = generate_training("binary", ROW_COUNT, noise=[0.1, *NOISE])
    splits = training.truth.splits()[:2]
    source_indices = [24, 0, 3]
    for index, fits in zip(source_indices, fit_ablations(training, splits, source_indices, **options), strict=True):
        reduced = create_training(np.delete(training.preds, index, axis=0), training.truth.y, "binary")
        for fit, expected in zip(fits, fit_splits(reduced, splits, **options), strict=True):
            assert fit.model.source_weights()[index] == 0
            np.testing.assert_allclose(fit.predictions, expected.predictions, atol=3e-3)
