"""Test the Python forms of `cv` and `groups`. A least-squares blend must match `cross_val_predict`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    RepeatedKFold,
    ShuffleSplit,
    StratifiedGroupKFold,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_predict,
)

import kensemble
from kensemble import KensembleError, combiner

pytestmark = pytest.mark.usefixtures("workspace")

ROW_COUNT = 120
RNG = np.random.default_rng(0)
IDS = pd.Index(RNG.permutation(ROW_COUNT) + 1000, name="id")
LABELS = pd.Series(RNG.integers(0, 3, ROW_COUNT), IDS, name="y")
GROUPS = pd.Series(RNG.integers(0, 15, ROW_COUNT), IDS, name="patient")
FOLDS = (GROUPS % 3).rename("my_fold")
FEATURES = pd.DataFrame({name: LABELS + RNG.normal(size=ROW_COUNT) for name in ("a", "b")})
SPLITS = [(np.flatnonzero(fold != FOLDS), np.flatnonzero(fold == FOLDS)) for fold in range(3)]
# The OOF rows are in another order than the labels, so that matching by the wrong one changes the folds.
OOF = {name: FEATURES[name].sort_index().rename("y") for name in FEATURES}
TEST = {name: pd.Series([0.0, 1.0, 2.0], pd.Index([1, 2, 3], name="id"), name="y") for name in FEATURES}


@combiner(learned=True)
def least_squares(training):
    coefficients = np.linalg.lstsq(training.preds.T, training.truth.y)[0]
    return lambda preds: coefficients @ preds


def blend_with_cv(**arguments):
    defaults = {"oof": OOF, "labels": LABELS, "metric": "rmse", "combine": least_squares}
    return kensemble.blend(TEST, **defaults | arguments)


def assert_matches_scikit_learn(result, cv, groups=None):
    expected = cross_val_predict(LinearRegression(fit_intercept=False), FEATURES, LABELS, groups=groups, cv=cv)
    assert result.oof.to_pandas(index=True).loc[IDS, "y"].to_numpy() == pytest.approx(expected)


FOLD_FACTORIES = {
    "array": FOLDS.to_numpy,
    "list": FOLDS.tolist,
    "text": lambda: [f"fold {fold}" for fold in FOLDS],
    "shuffled series": lambda: FOLDS.sample(frac=1, random_state=0),
    "polars": lambda: pl.Series(FOLDS.to_numpy()),
    "pairs": lambda: SPLITS,
    "pairs of lists": lambda: [[train.tolist(), validation.tolist()] for train, validation in SPLITS],
    "generator": lambda: iter(SPLITS),
}


@pytest.mark.parametrize("fold_type", FOLD_FACTORIES)
@pytest.mark.parametrize("groups", [None, GROUPS.to_numpy(), GROUPS.sort_values()], ids=["none", "array", "series"])
def test_given_folds_match_scikit_learn(fold_type, groups):
    assert_matches_scikit_learn(blend_with_cv(cv=FOLD_FACTORIES[fold_type](), groups=groups), SPLITS)


@pytest.mark.parametrize("splitter", [KFold(4), StratifiedKFold(4, shuffle=True, random_state=1)], ids=str)
def test_splitter_matches_scikit_learn(splitter):
    assert_matches_scikit_learn(blend_with_cv(cv=splitter), splitter)


def test_splitter_accepts_arrays_without_ids():
    splitter = StratifiedKFold(3)
    arrays = list(FEATURES.to_numpy().T)
    result = kensemble.blend(
        arrays, oof=arrays, labels=LABELS.to_numpy(), metric="rmse", combine=least_squares, cv=splitter
    )
    expected = cross_val_predict(LinearRegression(fit_intercept=False), FEATURES, LABELS, cv=splitter)
    assert result.oof.to_numpy() == pytest.approx(expected)


@pytest.mark.parametrize("splitter", [GroupKFold(4), StratifiedGroupKFold(3), LeaveOneGroupOut()], ids=str)
@pytest.mark.parametrize(
    "groups", [GROUPS.to_numpy(), GROUPS.sort_values(), "patient"], ids=["array", "series", "name"]
)
def test_group_splitter_matches_scikit_learn(splitter, groups):
    pd.concat([LABELS, GROUPS], axis="columns").to_csv("train.csv")
    result = blend_with_cv(cv=splitter, groups=groups, labels={"path": "train.csv", "columns": "y"})
    assert_matches_scikit_learn(result, splitter, GROUPS)


@pytest.mark.parametrize(("cv", "keys"), [(None, {}), (3, {"folds": 3}), ({"seed": 4}, {"seed": 4})])
def test_group_array_matches_group_column(cv, keys):
    labels = {"path": pd.concat([LABELS, GROUPS], axis="columns"), "columns": "y"}
    expected = blend_with_cv(cv=keys | {"group": "patient"}, labels=labels)
    assert blend_with_cv(cv=cv, groups=GROUPS.to_numpy()).oof.to_numpy() == pytest.approx(expected.oof.to_numpy())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cv": TimeSeriesSplit(3)}, "each of the 120 rows once.*'time'"),
        ({"cv": list(TimeSeriesSplit(3).split(FEATURES))}, "each of the 120 rows once"),
        ({"cv": ShuffleSplit(3, random_state=0)}, "each of the 120 rows once"),
        ({"cv": RepeatedKFold(n_splits=2, n_repeats=2, random_state=0)}, "'repeats'"),
        ({"cv": [(train[5:], validation) for train, validation in SPLITS]}, "training set of split 0"),
        ({"cv": [(fold != FOLDS, fold == FOLDS) for fold in range(3)]}, "integer row indices"),
        ({"cv": list(KFold(3).split(FEATURES[:100]))}, "100 rows"),
        ({"cv": FOLDS.to_numpy()[:100]}, "100 rows"),
        ({"cv": FOLDS[:100]}, "20 ids"),
        ({"cv": FOLDS.where(GROUPS != 1)}, "fold"),
        ({"cv": np.zeros(ROW_COUNT)}, "one fold"),
        ({"cv": np.zeros((ROW_COUNT, 2))}, "shape"),
        ({"cv": []}, "shape"),
        ({"cv": GroupKFold(3)}, "Pass groups="),
        ({"cv": KFold(3), "groups": GROUPS}, "the given folds split"),
        ({"cv": {"folds": FOLDS, "time": "day"}}, "`time` cannot be combined"),
        ({"cv": {"group": "patient"}, "groups": GROUPS}, "both given"),
        ({"cv": KFold(3), "labels": None}, "need oof and labels"),
    ],
)
def test_invalid_folds_are_rejected(arguments, message):
    with pytest.raises(KensembleError, match=message):
        blend_with_cv(**arguments)


@pytest.fixture
def registry(workspace):
    """A dict registry whose sources and labels are files."""
    for name in FEATURES:
        OOF[name].to_csv(f"{name}_oof.csv")
        TEST[name].to_csv(f"{name}.csv")
    pd.concat([LABELS, FOLDS], axis="columns").to_csv("train.csv")
    return {
        "sources": ["a", "b"],
        "test": "{name}.csv",
        "oof": "{name}_oof.csv",
        "labels": {"path": "train.csv", "columns": "y"},
        "metric": "rmse",
        "combine": "linear",
    }


def test_run_with_splitter_is_restored(workspace, registry):
    result = kensemble.build(registry | {"cv": {"folds": GroupKFold(3), "group": GROUPS}})
    workspace.run_successfully("runs", "restore", ".", result.id, "-o", "restored.csv")
    assert (workspace.path / "restored.csv").read_bytes() == (workspace.path / "submission.csv").read_bytes()


def test_generator_of_splits_matches_fold_column_with_html(registry):
    expected = kensemble.compare(registry | {"cv": {"column": "my_fold"}}, only="linear")
    actual = kensemble.compare(registry | {"cv": iter(SPLITS)}, only="linear", html="page.html")
    assert actual.folds == 3
    assert [row.held_out for row in actual.rows] == [row.held_out for row in expected.rows]
