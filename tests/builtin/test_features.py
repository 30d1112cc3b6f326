"""`features` and `group_features` on `auto` and `stacked`, through the command line."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

TRAIN_ROW_COUNT = 1500
TEST_ROW_COUNT = 600


def write_competition(workspace):
    """Write two sources that miss an effect of `site` and of `age`, and that are noisy within each `patient`."""
    rng = np.random.default_rng(0)
    row_count = TRAIN_ROW_COUNT + TEST_ROW_COUNT
    rows = pd.DataFrame({"id": range(row_count), "patient": [f"p{index // 6}" for index in range(row_count)]})
    rows["site"] = rng.choice(["north", "south", None], row_count)
    rows["age"] = np.where(rng.random(row_count) < 0.1, np.nan, rng.uniform(20, 80, row_count))
    rows["noise"] = rng.normal(size=row_count)
    rows["noise_group"] = rng.integers(0, row_count // 4, row_count)
    signal = np.repeat(2 * rng.normal(size=row_count // 6), 6)
    effect = 2.0 * (rows["site"] == "north") + 1.5 * rows["age"].isna() + 1.0 * (rows["age"] > 50)
    rows["t"] = signal + effect + 0.2 * rng.normal(size=row_count)
    shared_error = rng.normal(size=row_count)
    is_train = rows["id"] < TRAIN_ROW_COUNT
    for name in "ab":
        rows[name] = signal + shared_error + 0.3 * rng.normal(size=row_count)
        source = rows[["id", name]].rename(columns={name: "t"})
        source[is_train].to_csv(f"oof_{name}.csv", index=False)
        source[~is_train].to_csv(f"test_{name}.csv", index=False)
    rows[is_train].drop(columns=["a", "b"]).to_csv("train.csv", index=False)
    rows[~is_train].drop(columns=["a", "b", "t"]).to_csv("index.csv", index=False)
    return rows[is_train], rows[~is_train]


def create_registry(**combine):
    return {
        "id": "id",
        "test": "test_{name}.csv",
        "oof": "oof_{name}.csv",
        "labels": {"path": "train.csv", "columns": "t"},
        "index": "index.csv",
        "cv": {"group": "patient", "folds": 2},
        "metric": "rmse",
        "sources": ["a", "b"],
        "combine": combine,
    }


def build_predictions(workspace, **combine):
    workspace.build(create_registry(**combine))
    return np.array(workspace.read_values())


@pytest.mark.parametrize("combiner", ["auto", "stacked"])
def test_informative_metadata_lowers_test_error(workspace, combiner):
    _, test = write_competition(workspace)
    columns = {"features": ["site", "age"]}
    errors = [
        np.sqrt(np.mean((build_predictions(workspace, use=combiner, **options) - test["t"]) ** 2))
        for options in ({}, columns, columns | {"group_features": "patient"})
    ]
    assert errors[1] < 0.8 * errors[0]
    assert errors[2] < 0.8 * errors[1]


def test_auto_ignores_noise_metadata(workspace):
    write_competition(workspace)
    expected = build_predictions(workspace, use="auto")
    actual = build_predictions(workspace, use="auto", features=["noise"], group_features="noise_group")
    np.testing.assert_array_equal(actual, expected)


def test_stacked_features_match_pandas_encoding(workspace):
    def encode(rows):
        mean = rows[["a", "b"]].mean(axis=1)
        groups = mean.groupby(rows["patient"])
        columns = [rows["a"], rows["b"], rows["site"] == "north", rows["site"] == "south"]
        columns += [rows["age"].fillna(0), rows["age"].isna(), groups.transform("mean"), groups.transform("max")]
        return np.column_stack(columns).astype(float)

    train, test = write_competition(workspace)
    # Without a penalty, any two encodings with the same span give the same predictions.
    expected = Ridge(alpha=1e-6).fit(encode(train), train["t"]).predict(encode(test))
    options = {"model": "ridge", "params": {"alpha": 1e-6}, "features": ["site", "age"], "group_features": "patient"}
    np.testing.assert_allclose(build_predictions(workspace, use="stacked", **options), expected, atol=1e-4)


@pytest.mark.parametrize("combiner", ["auto", "stacked"])
def test_frozen_blend_with_features_reproduces_build(workspace, combiner):
    write_competition(workspace)
    expected = build_predictions(workspace, use=combiner, features=["site", "age"], group_features="patient")
    workspace.run_successfully("freeze", "registry.yaml", "-o", "blend.json")
    (workspace.path / "train.csv").unlink()
    workspace.run_successfully("apply", "blend.json", "-o", "applied.csv")
    np.testing.assert_array_equal(workspace.read_values(name="applied.csv"), expected)
