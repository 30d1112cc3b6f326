"""Rows and columns are matched by position only where no other input contradicts it."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import kensemble
from kensemble.exceptions import KensembleError

ROW_COUNT = 200
IDS = np.arange(ROW_COUNT)
ORDER = np.random.default_rng(0).permutation(ROW_COUNT)
VALUES = np.random.default_rng(1).normal(10, 2, ROW_COUNT)
NOISY = VALUES + np.random.default_rng(2).normal(0, 1, ROW_COUNT)
CLASSES = ["dog", "fox", "cat"]
SORTED_REGISTRY = {"sample": "s.csv", "sources": ["m"], "test": "m.npy"}


@pytest.mark.parametrize("ids", [IDS + 50, np.array([f"img{index}" for index in IDS])])
def test_labels_with_a_renamed_id_need_the_same_order(workspace, ids):
    workspace.write_source("a.csv", NOISY, ids)
    registry = {"sources": ["a.csv"], "oof": "{name}", "test": "{name}", "metric": "rmse"}
    registry["labels"] = {"path": "train.csv", "columns": "y"}
    workspace.write_table("train.csv", y=VALUES[ORDER], key=ids[ORDER])
    assert "column 'key' has the ids of a.csv in another order" in workspace.build_expecting_error(registry)
    workspace.write_table("train.csv", y=VALUES, key=ids)
    assert workspace.build(registry)["score"]["held_out"] == approx(np.sqrt(np.mean((NOISY - VALUES) ** 2)))


def test_array_beside_series_in_two_orders_is_rejected():
    series = pd.Series(NOISY)
    with pytest.raises(KensembleError, match="row_order"):
        kensemble.blend([series, series[ORDER], VALUES])
    assert kensemble.blend([series[ORDER], VALUES[ORDER]]).to_numpy() == approx((NOISY + VALUES)[ORDER] / 2)


def test_label_array_beside_oof_series_in_two_orders_is_rejected():
    series = pd.Series(NOISY)
    with pytest.raises(KensembleError, match="row_order"):
        kensemble.blend([series, series], oof=[series[ORDER], series], labels=VALUES, metric="rmse")


def test_array_must_follow_the_sample(workspace):
    workspace.write_source("s.csv", [0] * ROW_COUNT)
    workspace.write_source("a.csv", NOISY[ORDER], ORDER)
    np.save("b.npy", VALUES[ORDER])
    assert "b.npy: no ids" in workspace.run_expecting_error("blend", "a.csv", "b.npy", "--sample", "s.csv")
    np.save("b.npy", VALUES)
    workspace.run_successfully("blend", "a.csv", "b.npy", "--sample", "s.csv")
    assert workspace.read_values() == approx((NOISY + VALUES) / 2)


def test_oof_array_must_follow_the_labels():
    series = pd.Series(NOISY)
    with pytest.raises(KensembleError, match="row_order"):
        kensemble.blend([series, NOISY], oof=[series[ORDER], NOISY[ORDER]], labels=pd.Series(VALUES), metric="rmse")


@pytest.fixture
def probabilities(workspace):
    """Return class probabilities in the order of CLASSES; m.npy has them in sorted order."""
    values = 0.4 * np.eye(3)[IDS % 3] + 0.6 * np.random.default_rng(4).dirichlet([1, 1, 1], ROW_COUNT)
    workspace.write_table("s.csv", id=IDS, **dict.fromkeys(CLASSES, [0] * ROW_COUNT))
    workspace.write_table("train.csv", id=IDS, y=np.array(CLASSES)[IDS % 3])
    np.save("m.npy", values[:, np.argsort(CLASSES)])
    return values


@pytest.mark.parametrize(
    "keys", [{}, {"oof": "m.npy", "labels": {"path": "train.csv", "columns": "y"}, "metric": "logloss"}]
)
def test_sorted_class_columns_need_explicit_indices(workspace, probabilities, keys):
    assert "`columns: [1, 2, 0]`" in workspace.build_expecting_error(SORTED_REGISTRY | keys)
    files = {"path": "m.npy", "columns": [1, 2, 0]}
    workspace.build(SORTED_REGISTRY | keys | {"test": files} | ({"oof": files} if keys else {}))
    assert workspace.read_values("dog") == approx(probabilities[:, 0])


def test_listed_array_columns_are_the_sorted_classes(workspace, probabilities):
    np.save("m.npy", probabilities)
    registry = {"sources": ["m"], "oof": {"path": "m.npy", "columns": [2, 0, 1]}, "metric": "logloss"}
    workspace.write_file("r.yaml", registry | {"labels": {"path": "train.csv", "columns": "y"}})
    score = workspace.run_json("compare", "r.yaml", "--only", "mean")["rows"][0]["held_out"]
    assert score == approx(-np.log(probabilities[IDS, IDS % 3]).mean())


def test_labels_confirm_columns_in_the_sample_order(workspace, probabilities):
    np.save("m.npy", probabilities)
    workspace.build(
        SORTED_REGISTRY | {"oof": "m.npy", "labels": {"path": "train.csv", "columns": "y"}, "metric": "logloss"}
    )
    assert workspace.read_values("dog") == approx(probabilities[:, 0])


def test_array_columns_must_agree_with_a_data_frame(probabilities):
    frame = pd.DataFrame(probabilities, columns=CLASSES)
    with pytest.raises(KensembleError, match="column_order"):
        kensemble.blend([frame, probabilities[:, ::-1]])
    assert kensemble.blend([frame, probabilities]).to_numpy() == approx(probabilities)


@pytest.mark.parametrize("labels", [VALUES, np.where(VALUES > 10, "high", "low")])
def test_label_array_in_sorted_order_beside_concatenated_folds_is_rejected(labels):
    oof = pd.Series(NOISY)[ORDER]
    with pytest.raises(KensembleError, match="follow the sorted ids"):
        kensemble.blend([oof], oof=[oof], labels=labels, metric="rmse")


def test_label_array_in_the_order_of_unsorted_oof_builds():
    oof = pd.Series(NOISY)[ORDER]
    result = kensemble.blend([oof], oof=[oof], labels=VALUES[ORDER], metric="rmse")
    assert result.score.held_out == approx(np.sqrt(np.mean((NOISY - VALUES) ** 2)))
