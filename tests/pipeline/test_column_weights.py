"""A source's weight as a mapping of prediction column to weight."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

COLUMNS = ["liver", "kidney", "spleen"]
WEIGHTS = np.array([[3, 0, 1], [2, 2, 2], [1, 1, 5]])  # (sources, columns)
REGISTRY = {
    "sources": {"a": {"weight": {"kidney": 0, "liver": 3}}, "b": 2, "c": {"weight": {"spleen": 5}}},
    "test": "{name}.csv",
}
LABELLED = REGISTRY | {"oof": "{name}.csv", "labels": {"path": "train.csv", "columns": COLUMNS}, "metric": "mse"}


def write_matrix(name, values):
    pd.DataFrame(values, columns=COLUMNS).rename_axis("id").to_csv(f"{name}.csv")


def read_output(workspace):
    return np.transpose([workspace.read_values(column) for column in COLUMNS])


def compute_weighted_mean(preds):
    return (preds * WEIGHTS[:, None]).sum(axis=0) / WEIGHTS.sum(axis=0)


@pytest.fixture
def labels():
    return np.random.default_rng(0).random((120, 3))


@pytest.fixture
def preds(workspace, monkeypatch, labels):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "17")
    preds = (labels + np.random.default_rng(1).random((3, *labels.shape))) / 2
    write_matrix("train", labels)
    for name, values in zip("abc", preds):
        write_matrix(name, values)
    return preds


def test_each_column_uses_its_weights(workspace, preds):
    (segment,) = workspace.build(REGISTRY)["segments"]
    assert_allclose(read_output(workspace), compute_weighted_mean(preds))
    assert segment["sources"][0]["column_weights"] == pytest.approx({"liver": 0.5, "kidney": 0, "spleen": 1 / 8})
    assert "0.1250" in workspace.run_successfully("build", "registry.yaml")


def test_weight_0_excludes_a_source_from_an_unweighted_combiner(workspace, preds):
    workspace.build(REGISTRY | {"combine": "mean"})
    assert_allclose(workspace.read_values("kidney"), preds[1:, :, 1].mean(axis=0))
    assert_allclose(workspace.read_values("liver"), preds[:, :, 0].mean(axis=0))


def test_score_is_that_of_the_weighted_blend(workspace, preds, labels):
    expected = np.mean((compute_weighted_mean(preds) - labels) ** 2)
    assert workspace.build(LABELLED)["score"]["held_out"] == pytest.approx(expected)
    scores = [row["held_out"] for row in workspace.run_json("compare", "registry.yaml")["rows"]]
    assert pytest.approx(expected) in scores


@pytest.mark.parametrize("registry", [REGISTRY, LABELLED])
def test_runs_and_frozen_blends_keep_the_weights(workspace, preds, registry):
    workspace.build(registry)
    expected = (workspace.path / "submission.csv").read_bytes()
    workspace.run_successfully("freeze", "registry.yaml")
    workspace.run_successfully("apply", "frozen.json", "-o", "applied.csv")
    workspace.run_successfully("runs", "restore", "registry.yaml", "-o", "restored.csv")
    assert (workspace.path / "applied.csv").read_bytes() == (workspace.path / "restored.csv").read_bytes() == expected


def test_class_probabilities_still_sum_to_1(workspace, preds):
    preds /= preds.sum(axis=2, keepdims=True)
    for name, values in zip("abc", preds):
        write_matrix(name, values)
    workspace.build(REGISTRY)
    expected = compute_weighted_mean(preds)
    assert_allclose(read_output(workspace), expected / expected.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ({"livr": 3}, "Did you mean 'liver'"),
        ({"liver": 0}, "every source has weight 0 for column 'liver'"),
        ({"liver": "much"}, "'liver' needs a number"),
        ({}, "'weight'"),
    ],
)
def test_invalid_weights_are_rejected(workspace, preds, weight, message):
    assert message in workspace.build_expecting_error(REGISTRY | {"sources": {"a": {"weight": weight}}})
