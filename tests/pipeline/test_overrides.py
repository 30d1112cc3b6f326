"""`overrides`: ids and values that replace the blend's."""

import numpy as np
import pandas as pd
import pytest

import kensemble

VALUES = np.linspace(0.1, 0.9, 60)
REGISTRY = {"sources": ["a.csv"], "overrides": "known.csv"}


@pytest.fixture(autouse=True)
def source(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "7")
    workspace.write_source("a.csv", VALUES)
    workspace.write_source("known.csv", [1, 0, ""], ids=[59, 7, 3])


def test_values_replace_the_transformed_blend(workspace):
    record = workspace.build(REGISTRY | {"output": {"transform": {"use": "scale", "by": 0.5}}})
    expected = VALUES / 2
    expected[[59, 7]] = [1, 0]
    assert workspace.read_values() == expected.tolist()
    assert (record["summary"]["low"], record["summary"]["high"]) == (0, 1)


def test_other_columns_keep_the_blend(workspace):
    workspace.write_table("a.csv", id=["x", "y"], u=[0.5, 0.25], v=[2.5, 3.5])
    workspace.write_table("known.csv", v=[9], id=["y"])
    workspace.build(REGISTRY)
    assert (workspace.read_values("u"), workspace.read_values("v")) == ([0.5, 0.25], [2.5, 9])


def test_python_api_takes_a_data_frame():
    known = pd.DataFrame({"id": [2, 0], "t": [1.0, np.nan]})
    assert kensemble.blend(["a.csv"], overrides=known).to_numpy().tolist() == [*VALUES[:2], 1, *VALUES[3:]]


def test_text_labels_are_replaced(workspace):
    workspace.write_table("a.csv", id=[1, 2, 3], cat=[0.9, 0.8, 0.1], dog=[0.1, 0.2, 0.9])
    workspace.write_source("sample.csv", ["cat"] * 3, ids=[1, 2, 3])
    workspace.write_source("known.csv", ["hamster"], ids=[2])
    workspace.build(REGISTRY | {"sample": "sample.csv", "postprocess": "argmax"})
    assert workspace.read_cells("t") == ["cat", "hamster", "dog"]


@pytest.mark.parametrize("known", ["True", "1"])
def test_boolean_labels_are_written_as_in_the_sample(workspace, known):
    workspace.write_source("sample.csv", [False] * len(VALUES))
    workspace.write_source("known.csv", [known], ids=[1])
    workspace.build(REGISTRY | {"sample": "sample.csv", "postprocess": {"use": "threshold", "at": 0.5}})
    assert workspace.read_cells("t")[:3] == ["False", "True", "False"]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("id,t\n60,1\n", {}, "1 extra id"),
        ("id,t\n1,1\n1,0\n", {}, "1 duplicate id"),
        ("id,target\n1,1\n", {}, "overrides has 'target'"),
        ("id,t\n", {}, "no rows"),
        ("id,t\n1,yes\n", {}, "needs a finite number"),
        ("id,t\n1,0.5\n", {"postprocess": {"use": "threshold", "at": 0.5}}, "needs a label"),
    ],
)
def test_invalid_file_is_rejected(workspace, content, keys, message):
    workspace.write_file("known.csv", content)
    error = workspace.build_expecting_error(REGISTRY | keys)
    assert "known.csv" in error and message in error


def test_values_must_suit_the_metric(workspace):
    workspace.write_source("known.csv", [100], ids=[1])
    assert "output_range" in workspace.build_expecting_error(REGISTRY | {"metric": "logloss"})


def test_file_is_protected_as_an_input(workspace):
    assert "also an input" in workspace.build_expecting_error(REGISTRY, "-o", "known.csv")


def test_glob_does_not_take_the_file_for_a_source(workspace):
    (segment,) = workspace.build(REGISTRY | {"sources": ["*.csv"]})["segments"]
    assert list(segment["weights"]) == ["a.csv"]


def test_restore_names_a_changed_file(workspace):
    workspace.build(REGISTRY)
    workspace.write_source("known.csv", [0.5], ids=[1])
    assert "known.csv has changed" in workspace.run_expecting_error("runs", "restore", "registry.yaml")


def test_apply_replaces_the_ids_that_the_new_test_rows_have(workspace):
    workspace.run_successfully("freeze", workspace.write_file("registry.yaml", REGISTRY))
    workspace.write_source("a.csv", VALUES, ids=range(50, 110))
    workspace.run_successfully("apply", "frozen.json")
    assert workspace.read_values() == [*VALUES[:9], 1, *VALUES[10:]]


def test_inner_blend_cannot_override_in_other_units_than_its_oof(workspace):
    workspace.write_source("train.csv", VALUES + np.resize([0.2, -0.2], len(VALUES)))
    scoring = {"labels": {"path": "train.csv", "columns": "t"}, "metric": "rmse"}
    inner = REGISTRY | scoring | {"oof": "a.csv", "test": "a.csv", "output": {"transform": {"use": "scale", "by": 9}}}
    workspace.write_file("inner.yaml", inner)
    outer = scoring | {"sources": {"inner": {"registry": "inner.yaml"}}}
    assert "move overrides to the outer registry" in workspace.build_expecting_error(outer)


def test_a_column_of_remarks_is_ignored(workspace):
    workspace.write_file("known.csv", "id,t,remarks\n1,0.125,duplicate of a training row\n")
    workspace.build(REGISTRY)
    assert workspace.read_values()[:2] == [VALUES[0], 0.125]
