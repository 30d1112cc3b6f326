"""Test the fixed and learned post-processors."""

import numpy as np
import pytest
from blending_cases import create_training, generate_training, split_in_half
from scipy import special
from sklearn import metrics as sk
from sklearn.isotonic import IsotonicRegression

from kensemble import KensembleError
from kensemble.builtin import metrics
from kensemble.builtin.calibration import isotonic, temperature
from kensemble.builtin.decisions import threshold
from kensemble.builtin.decisions.classes import multipliers
from kensemble.builtin.decisions.grades import cuts
from kensemble.builtin.postprocessors import argmax, normalize_rows, round_values, snap
from kensemble.plugin.decorators import create_step


def create_truth(y, task, metric=None, **truth):
    return create_training([y], y, task, metric, **truth).truth


def fit_and_predict(fit_step, pred, truth, **options):
    return fit_step(pred, truth, **options).predict(pred, {})


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, np.array(expected), strict=True)


def test_round_returns_integers_or_given_digits():
    assert_identical(round_values(np.array([-0.2, 1.6, 2.5])), [0, 2, 2])
    assert_identical(round_values(np.array([1.26, 2.0]), digits=1), [1.3, 2.0])
    assert_identical(round_values(np.array([1e30])), [1e30])


def test_normalize_rows_makes_rows_sum_to_one():
    assert_identical(normalize_rows(np.array([[1.0, 3], [0, 0]])), [[0.25, 0.75], [0.5, 0.5]])


def test_argmax_names_the_column():
    assert argmax(np.array([[0.1, 0.9], [0.5, 0.5]]), ("Class_2", "Class_10")).tolist() == ["Class_10", "Class_2"]


def test_snap_keeps_to_each_columns_values():
    model = snap(np.zeros((3, 2)), create_truth([[1, 0.5], [4, 0.5], [10, 0.7]], "multitarget"))
    assert_identical(model.predict(np.array([[-5, 0.61], [6.9, 0.59], [7.1, 9]]), {}), [[1, 0.7], [4, 0.5], [10, 0.7]])


def test_threshold_and_cuts_with_at_are_not_learned():
    assert (
        not create_step(threshold, at=0.5).is_learned
        and not create_step(cuts, at=[0.5]).is_learned
        and create_step(threshold).is_learned
    )
    assert_identical(threshold(np.array([0.54, 0.55, 0.56]), at=0.55), [0, 1, 1])
    assert_identical(threshold(np.array([[0.3, 0.3]]), at=[0.2, 0.4]), [[1, 0]])
    assert_identical(cuts(np.array([0, 2.0, 2.2, 9]), at=[1.7, 2.1, 3.6]), [1, 2, 3, 4])
    assert_identical(cuts(np.array([0, 2.0]), at=[1], grades=[0.5, 7]), [0.5, 7])


@pytest.mark.parametrize("rows", [300, 20_000])
def test_threshold_reaches_the_best_f1(rows):
    training = generate_training("binary", rows, metrics.f1, shift=-3)
    pred = training.preds[0]
    y = training.truth.y
    precision, recall, _ = sk.precision_recall_curve(y, pred)
    best = np.max(2 * precision * recall / (precision + recall + 1e-300))
    assert sk.f1_score(y, fit_and_predict(threshold, pred, training.truth)) == pytest.approx(best, abs=5e-4)


@pytest.mark.parametrize("smooth", [False, True])
def test_threshold_separates_each_separable_column(smooth):
    pred = np.random.default_rng(0).random((200, 2))
    y = (pred > [0.2, 0.9]).astype(int)
    decided = fit_and_predict(threshold, pred, create_truth(y, "multilabel", metrics.f1), smooth=smooth)
    assert_identical(decided, y)


def test_multipliers_undo_a_bias():
    training = generate_training("multiclass", 4000, metrics.accuracy, noise=[0.01])
    biased = training.preds[0] * [5, 1, 0.4]
    model = multipliers(biased / biased.sum(axis=1, keepdims=True), training.truth)
    factors = model.predict(np.full((1, 3), 1 / 3), {})[0]
    np.testing.assert_allclose(factors / factors[1], [0.2, 1, 2.5], rtol=0.3)


def test_cuts_find_uneven_grades():
    pred = np.random.default_rng(0).uniform(0, 10, 500)
    y = np.array([1, 2, 4, 5])[np.digitize(pred, [1, 2, 7])]
    assert_identical(fit_and_predict(cuts, pred, create_truth(y, "regression", metrics.qwk)), y)
    two_columns = np.c_[y, 6 - y]
    assert_identical(
        fit_and_predict(cuts, np.c_[pred, -pred], create_truth(two_columns, "multitarget", metrics.qwk)), two_columns
    )


@pytest.mark.parametrize("smooth", [False, True])
def test_cuts_beat_rounding_on_new_rows(smooth):
    base = generate_training("regression", 4000, noise=[1.5])
    y = np.clip(base.truth.y.round(), -2, 2)
    fit, held_out = split_in_half(create_training(0.35 * base.preds, y, "regression", metrics.qwk))
    graded = cuts(fit.preds[0], fit.truth, smooth=smooth).predict(held_out.preds[0], {})
    rounded = held_out.preds[0].round().clip(-2, 2)
    kappas = [sk.cohen_kappa_score(held_out.truth.y, decisions, weights="quadratic") for decisions in (graded, rounded)]
    assert kappas[0] > kappas[1] + 0.03


def test_cuts_of_class_probabilities_follow_the_columns_names():
    y = np.eye(3)[np.arange(30) % 3]
    truth = create_truth(y, "multiclass", metrics.qwk, columns=("3", "1", "2"))
    assert_identical(cuts(y, truth).predict(np.array([[0.5, 0.45, 0.05]]), {}), [[0.0, 0, 1]])


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_temperature_undoes_overconfidence(task):
    training = generate_training(task, 20_000, noise=[0])
    true = training.preds[0]
    sharp = special.expit(3 * special.logit(true)) if task == "binary" else special.softmax(3 * np.log(true), axis=1)
    np.testing.assert_allclose(fit_and_predict(temperature, sharp, training.truth), true, atol=0.02)


def test_isotonic_equals_scikit_learn_on_new_rows():
    fit, held_out = split_in_half(generate_training("regression", weight=np.linspace(1, 5, 600)))
    expected = IsotonicRegression(out_of_bounds="clip").fit(fit.preds[0], fit.truth.y, fit.truth.weight)
    np.testing.assert_allclose(
        isotonic(fit.preds[0], fit.truth).predict(held_out.preds[0], {}), expected.predict(held_out.preds[0])
    )


def test_isotonic_pools_ties_and_ignores_zero_weights():
    fit, held_out = split_in_half(generate_training("regression", weight=np.arange(600) % 3.0))
    tied = fit.preds[0].round(1) + 1e-16 * (np.arange(len(fit.truth)) % 2)
    expected = (
        IsotonicRegression(out_of_bounds="clip").fit(tied, fit.truth.y, fit.truth.weight).predict(held_out.preds[0])
    )
    np.testing.assert_allclose(isotonic(tied, fit.truth).predict(held_out.preds[0], {}), expected)


def test_isotonic_class_probabilities_sum_to_one_and_are_never_zero():
    training = generate_training("multiclass")
    result = fit_and_predict(isotonic, training.preds[0], training.truth)
    assert np.allclose(result.sum(axis=1), 1) and result.min() > 1e-4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, truth: argmax(x, ["t"]), "a column for each class"),
        (lambda x, truth: normalize_rows(np.c_[x, x]), "negative values"),
        (lambda x, truth: threshold(x, at=[0.1, 0.2]), "2 values in `at` for 1 column"),
        (lambda x, truth: cuts(x, at=[2, 1]), "rising values"),
        (threshold, "labels of 0 and 1"),
        (multipliers, "a column for each class"),
        (temperature, "labels that are classes"),
        (cuts, "the labels take 600 values"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    training = generate_training("regression")
    with pytest.raises(KensembleError, match=message):
        call(training.preds[0], training.truth)


def test_threshold_by_positive_rate_keeps_ties_together():
    pred = np.array([0.1, 0.9, 0.5, 0.5, 0.5, 0.3, 0.2, 0.8, 0.0, 0.4])
    assert_identical(threshold(pred, positive_rate=0.3), (pred >= 0.8) * 1)
    assert_identical(threshold(pred, positive_rate=0.4), (pred >= 0.5) * 1)
    assert_identical(threshold(np.c_[pred, pred], positive_rate=[0, 1]), [[0, 1]] * 10)


def test_threshold_by_positive_rate_counts_the_rows_of_all_blocks(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "100")
    values = np.arange(3000) / 3000
    workspace.write_source("a.csv", values)
    registry = {"sources": ["a.csv"], "postprocess": {"use": "threshold", "positive_rate": 0.1}}
    workspace.build(registry)
    assert workspace.read_values() == [0] * 2700 + [1] * 300


def test_threshold_fits_each_column_on_its_labelled_rows():
    rng = np.random.default_rng(0)
    pred = rng.random((400, 2))
    y = np.where(rng.random(pred.shape) < 0.4, np.nan, pred > [0.2, 0.9])
    decisions = fit_and_predict(threshold, pred, create_truth(y, "multilabel", metrics.f1))
    np.testing.assert_array_equal(decisions[~np.isnan(y)], y[~np.isnan(y)])
