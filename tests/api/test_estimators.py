"""Test the scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.estimator_checks import parametrize_with_checks

import kensemble
from kensemble import BlendClassifier, BlendRegressor, KensembleError

ROW_COUNT = 300


@pytest.fixture
def regression_data():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 3)), columns=["a", "b", "c"])
    return X, X @ [0.7, 0.3, 0]


@pytest.fixture(params=[2, 3], ids=["binary", "multiclass"])
def classification_data(request):
    """The class probabilities of a random source and of an informative one, and the labels."""
    class_count = request.param
    rng = np.random.default_rng(1)
    codes = np.arange(ROW_COUNT) % class_count
    informative = np.eye(class_count)[codes] * 0.4 + rng.dirichlet([1] * class_count, ROW_COUNT) * 0.6
    noise = rng.dirichlet([1] * class_count, ROW_COUNT)
    return noise, informative, np.array(["cat", "dog", "eel"])[codes]


@parametrize_with_checks([BlendClassifier(), BlendRegressor()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_regressor_recovers_true_weights(regression_data):
    X, y = regression_data
    model = BlendRegressor({"use": "linear", "penalty": 0}).fit(X, y, groups=np.arange(ROW_COUNT) // 10)
    assert model.weights_ == pytest.approx([0.7, 0.3, 0], abs=1e-4)


def test_regressor_matches_blend(workspace, regression_data):
    X, y = regression_data
    expected = kensemble.blend(dict(X), oof=X, labels=y, metric="rmse", combine="greedy").to_numpy()
    assert BlendRegressor("greedy").fit(X, y).predict(X) == pytest.approx(expected)


def test_regressor_rejects_different_indexes(regression_data):
    X, y = regression_data
    with pytest.raises(ValueError, match="different indexes"):
        BlendRegressor().fit(X, y[::-1])


def test_pickled_classifier_averages_concatenated_probabilities(classification_data):
    noise, informative, y = classification_data
    X = np.hstack([noise, informative])
    model = pickle.loads(pickle.dumps(BlendClassifier("mean").fit(X, y)))
    assert model.predict_proba(X) == pytest.approx((noise + informative) / 2)


def test_classifier_beats_best_source_on_log_loss(classification_data):
    noise, informative, y = classification_data
    X = np.hstack([noise, informative])
    assert log_loss(y, BlendClassifier().fit(X, y).predict_proba(X)) < log_loss(y, informative)


@pytest.mark.parametrize("metric", ["f1", "accuracy", "auc"])
def test_classifier_keeps_accuracy_of_best_source(classification_data, metric):
    noise, informative, y = classification_data
    X = np.hstack([noise, informative])
    source_accuracy = np.mean(np.unique(y)[informative.argmax(axis=1)] == y)
    assert BlendClassifier(metric=metric).fit(X, y).score(X, y) >= source_accuracy - 0.03


def test_classifier_works_as_final_estimator(classification_data):
    noise, informative, y = classification_data
    base_estimators = [("logistic", LogisticRegression()), ("bayes", GaussianNB())]
    stack = StackingClassifier(base_estimators, BlendClassifier("linear")).fit(np.hstack([noise, informative]), y)
    assert stack.final_estimator_.weights_.shape == (2,)


def test_classifier_rejects_label_combiner():
    with pytest.raises(KensembleError, match="'vote' takes labels"):
        BlendClassifier("vote").fit(np.eye(4), [1, 1, 0, 0])
