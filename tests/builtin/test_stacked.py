"""`stacked` predicts what its library predicts, or refuses the options with a message."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xgboost
from blending_cases import compute_held_out_loss, create_training, generate_training, split_in_half
from scipy import special
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.svm import SVC

import kensemble
from kensemble import KensembleError, Training, Truth
from kensemble.builtin import metrics
from kensemble.builtin.metrics.probability import logloss
from kensemble.builtin.metrics.regression import mse
from kensemble.builtin.stacked import stacked
from kensemble.plugin.decorators import create_step


def fit_and_predict(training, **options):
    return stacked(training, **options).predict(training.preds, training.spread)


@pytest.mark.parametrize("weight", [None, np.linspace(1, 9, 600)], ids=["plain", "weighted"])
def test_ridge_matches_sklearn(weight):
    training = generate_training("regression", weight=weight)
    expected = Ridge(alpha=30).fit(training.preds.T, training.truth.y, weight).predict(training.preds.T)
    np.testing.assert_allclose(fit_and_predict(training, model="ridge", params={"alpha": 30}), expected, atol=1e-12)


def test_xgboost_matches_library_with_spread_features():
    training = generate_training("binary")
    params = {
        "n_estimators": 30,
        "learning_rate": 0.1,
        "max_depth": 2,
        "subsample": 1,
        "colsample_bytree": 1,
        "gamma": 1,
    }
    x = np.vstack([training.preds, training.spread["std"]]).T
    expected = xgboost.XGBClassifier(**params, n_jobs=1).fit(x, training.truth.y).predict_proba(x)[:, 1]
    np.testing.assert_allclose(fit_and_predict(training, params=params, features=["std"]), expected, atol=1e-6)


def test_xgboost_native_param_names_override_defaults():
    training = generate_training("regression")
    native, sklearn_style, default = (
        fit_and_predict(training, params=params) for params in ({"eta": 0.5}, {"learning_rate": 0.5}, {})
    )
    assert np.array_equal(native, sklearn_style) and not np.allclose(native, default)


def test_xgboost_fits_quantile_of_each_column():
    training = generate_training("multitarget", 2000, create_step(metrics.pinball, quantile=[0.2, 0.5, 0.8]))
    np.testing.assert_allclose((training.truth.y < fit_and_predict(training)).mean(axis=0), [0.2, 0.5, 0.8], atol=0.05)


def test_forest_matches_sklearn():
    training = generate_training("regression")
    params = {"n_estimators": 7, "min_samples_leaf": 3, "max_features": 2}
    expected = RandomForestRegressor(**params, random_state=0).fit(training.preds.T, training.truth.y)
    np.testing.assert_allclose(
        fit_and_predict(training, model="forest", params=params), expected.predict(training.preds.T)
    )


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_logistic_matches_sklearn_on_logits(task):
    training = generate_training(task, 3000, noise=(0.3, 0.5))
    linked = np.log(training.preds) if task == "multiclass" else special.logit(training.preds)
    x = np.column_stack(list(linked))
    y = training.truth.y
    if task == "multiclass":
        expected = LogisticRegression().fit(x, y.argmax(axis=1)).predict_proba(x)
    else:
        expected = np.array(
            [LogisticRegression().fit(x, params).predict_proba(x)[:, 1] for params in np.atleast_2d(y.T)]
        ).T
    np.testing.assert_allclose(
        fit_and_predict(training, model="logistic", params={"C": 1}), expected.squeeze(), atol=0.02
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_mlp_matches_sklearn_on_standardized_inputs():
    base = generate_training("binary")
    training = replace(base, preds=special.logit(base.preds))
    params = {"hidden_layer_sizes": [5, 4], "activation": "tanh", "alpha": 0.1, "batch_size": 50, "max_iter": 5}
    params |= {"learning_rate_init": 0.01}
    x = scale(training.preds.T)
    expected = MLPClassifier(**params, random_state=0).fit(x, base.truth.y).predict_proba(x)[:, 1]
    np.testing.assert_allclose(fit_and_predict(training, model="mlp", params=params), expected, atol=1e-9)


def test_average_folds_averages_fold_models():
    fold = np.arange(600) % 20
    training = generate_training("regression", fold=fold)
    x = training.preds.T
    y = training.truth.y
    expected = np.mean([Ridge(alpha=50).fit(x[fold != k], y[fold != k]).predict(x) for k in range(20)], axis=0)
    np.testing.assert_allclose(
        fit_and_predict(training, model="ridge", params={"alpha": 50}, average_folds=True), expected
    )


def test_rmsle_is_learned_on_logs():
    logs = generate_training("regression", 2000, shift=10)
    training = create_training(np.expm1(logs.preds), np.expm1(logs.truth.y), "regression", metrics.rmsle)
    assert compute_held_out_loss(stacked, training) < 1.15 * compute_held_out_loss(
        partial(stacked, model="ridge"), logs
    )


@pytest.mark.parametrize(
    ("model", "params", "message"),
    [
        ("xgboost", {"max_dept": 2}, "xgboost has no parameter 'max_dept'. Did you mean 'max_depth'"),
        ("ridge", {"alfa": 2}, "ridge has no parameter 'alfa'. Did you mean 'alpha'"),
        ("xgboost", {"max_depth": "deep"}, "cannot be fitted with these `params`.*max_depth"),
        ("forest", {"max_depth": -1}, "cannot be fitted with these `params`.*max_depth"),
        ("logistic", {}, "needs labels that are classes"),
    ],
)
def test_invalid_options_are_refused(model, params, message):
    with pytest.raises(KensembleError, match=message):
        stacked(generate_training("regression"), model=model, params=params)


def create_small_training(task):
    rng = np.random.default_rng(2)
    if task == "regression":
        labels = rng.gamma(9, 2, 150)
        return Training(labels + rng.normal(size=(2, 150)), np.ones(2), Truth(labels, task, create_step(mse), ("t",)))
    labels = np.eye(3)[rng.integers(0, 3, 150)]
    preds = 0.3 * labels + 0.7 * rng.dirichlet([1, 1, 1], (2, 150))
    if task == "binary":
        return Training(preds[:, :, 0].copy(), np.ones(2), Truth(labels[:, 0], task, create_step(logloss), ("t",)))
    return Training(preds, np.ones(2), Truth(labels, task, create_step(logloss), tuple("xyz")))


@pytest.mark.parametrize(
    ("task", "model", "params"),
    [
        ("binary", "xgboost", {"objective": "rank:ndcg"}),
        ("binary", "xgboost", {"objective": "binary:logitraw"}),
        ("binary", "xgboost", {"objective": "multi:softprob"}),
        ("multiclass", "xgboost", {"objective": "multi:softmax"}),
        ("regression", "xgboost", {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8]}),
        ("regression", "xgboost", {"objective": ["reg:squarederror"]}),
        ("regression", "xgboost", {"max_depth": [2, 3]}),
        ("regression", "xgboost", {"n_estimators": [2, 3]}),
        ("regression", "xgboost", {"booster": {"a": 1}}),
        ("regression", "mlp", {"loss": "poisson"}),
        ("regression", "mlp", {"hidden_layer_sizes": [[2], 3]}),
        ("regression", "forest", {"bootstrap": [True]}),
        ("regression", "ridge", {"alpha": [1, 2]}),
        ("binary", "logistic", {"C": [1, 2]}),
    ],
)
def test_unusable_params_are_refused(task, model, params):
    with pytest.raises(KensembleError, match="param"):
        stacked(create_small_training(task), model=model, params=params)


@pytest.mark.parametrize("params", [{"objective": "count:poisson"}, {"booster": "dart", "rate_drop": 0.3}])
def test_xgboost_matches_library(params):
    training = create_small_training("regression")
    params = params | {"learning_rate": 0.3, "max_depth": 2, "subsample": 1, "colsample_bytree": 1, "random_state": 0}
    data = xgboost.DMatrix(training.preds.T, training.truth.y)
    expected = xgboost.train(params | {"n_jobs": 1}, data, 6).predict(xgboost.DMatrix(training.preds.T))
    model = stacked(training, params=params | {"n_estimators": 6})
    np.testing.assert_allclose(model.predict(training.preds, {}).ravel(), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("task", "model", "estimator", "method"),
    [
        ("regression", "ridge", Ridge, "predict"),
        ("regression", "forest", RandomForestRegressor, "predict"),
        ("regression", "mlp", MLPRegressor, "predict"),
        ("multiclass", "logistic", LogisticRegression, "predict_proba"),
    ],
)
def test_fit_is_refused_when_library_has_another_output_function(monkeypatch, task, model, estimator, method):
    predict = getattr(estimator, method)
    monkeypatch.setattr(estimator, method, lambda self, x: np.exp(predict(self, x)))
    with pytest.raises(KensembleError, match="differ from the library's"):
        stacked(create_small_training(task), model=model)


@pytest.mark.parametrize("model", ["xgboost", "forest"])
@pytest.mark.parametrize("direction", [-1, 1])
def test_trees_extrapolate_beyond_training_range(model, direction):
    training = generate_training("regression", noise=(0.1, 0.2))
    levels = direction * np.array([10.0, 20.0, 40.0])
    predictions = stacked(training, model=model).predict(np.stack([levels, levels]), {})
    np.testing.assert_allclose(predictions, levels, rtol=0.05)


def test_trees_do_not_extrapolate_beyond_hard_label_limit():
    base = generate_training("regression", noise=(0.1, 0.2))
    training = replace(base, truth=replace(base.truth, y=np.minimum(base.truth.y, 1)))
    assert stacked(training).predict(np.full((2, 1), 40.0), {}).item() == pytest.approx(1, abs=0.1)


def test_default_on_large_library_learns_nonlinearity_from_few_sources():
    base = generate_training("regression", 20_000, noise=np.linspace(0.3, 0.6, 30))
    training = replace(base, preds=np.exp(base.preds / 2))
    train, test = split_in_half(training)
    model = stacked(train)
    assert "16 sources" in model.describe()
    assert test.truth.loss(model.predict(test.preds, {})) < 0.9 * compute_held_out_loss(
        partial(stacked, model="ridge"), training
    )


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_sklearn_classifier_matches_direct_fit(task):
    train, test = split_in_half(generate_training(task))
    estimator = make_pipeline(StandardScaler(), KNeighborsClassifier(15))
    actual = stacked(train, model=estimator).predict(test.preds, {})
    assert not hasattr(estimator, "classes_"), "the caller's estimator is not fitted"

    def predict_probabilities(labels):
        return estimator.fit(np.column_stack(list(train.preds)), labels).predict_proba(
            np.column_stack(list(test.preds))
        )

    y = train.truth.y
    if task == "multiclass":
        expected = predict_probabilities(y.argmax(axis=1))
    else:
        expected = np.array([predict_probabilities(column)[:, 1] for column in np.atleast_2d(y.T)]).T.squeeze()
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_unseeded_sklearn_estimator_is_reproducible_and_takes_params():
    training = generate_training("regression")
    expected = ExtraTreesRegressor(3, max_depth=3, random_state=0).fit(training.preds.T, training.truth.y)
    actual = fit_and_predict(training, model=ExtraTreesRegressor(3), params={"max_depth": 3})
    np.testing.assert_allclose(actual, expected.predict(training.preds.T))


def test_blend_cross_fits_and_records_sklearn_estimator(workspace):
    training = generate_training("regression", 200)
    inputs = training.preds.T
    labels = training.truth.y
    folds = np.arange(200) % 4
    test = np.random.default_rng(1).normal(size=(3, 20))
    result = kensemble.blend(
        list(test),
        oof=list(training.preds),
        labels={"path": pd.DataFrame({"t": labels, "fold": folds}), "columns": "t"},
        cv={"column": "fold"},
        metric="rmse",
        combine={"use": "stacked", "model": KNeighborsRegressor(9)},
        output="submission.csv",
    )
    held_out = cross_val_predict(KNeighborsRegressor(9), inputs, labels, cv=PredefinedSplit(folds))
    assert result.score.held_out == pytest.approx(np.sqrt(np.mean((held_out - labels) ** 2)))
    expected = KNeighborsRegressor(9).fit(inputs, labels).predict(test.T)
    np.testing.assert_allclose(pd.read_csv("submission.csv").iloc[:, -1], expected)


@pytest.mark.parametrize(
    ("task", "estimator", "weight", "message"),
    [
        ("regression", LogisticRegression(), None, "is a classifier, but the labels are numbers"),
        ("binary", SVC(), None, CalibratedClassifierCV.__name__),
        ("regression", KNeighborsRegressor(), np.linspace(1, 2, 600), "has no `sample_weight`"),
    ],
)
def test_unsuitable_sklearn_estimator_is_refused(task, estimator, weight, message):
    with pytest.raises(KensembleError, match=message):
        stacked(generate_training(task, weight=weight), model=estimator)
