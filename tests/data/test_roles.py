"""Ids, keys, labels, samples and boxes are rejected as predictions; similar valid inputs build."""

import numpy as np
import pytest
from pytest import approx

ROW_COUNT = 300
IDS = np.arange(ROW_COUNT)
REGISTRY = {
    "oof": "{name}_oof.csv",
    "test": "{name}_test.csv",
    "labels": {"path": "train.csv", "columns": "sick"},
    "metric": "auc",
    "sources": ["a", "b"],
}


@pytest.fixture
def rng():
    return np.random.default_rng(3)


@pytest.mark.parametrize(
    ("column", "values"),
    [("Passenger", IDS + 900), ("kfold", IDS % 5), ("store_id", IDS // 7), ("sick", IDS % 2), ("sick", IDS % 2 * 1.0)],
)
def test_integer_column_beside_floats_is_rejected(workspace, rng, column, values):
    for name in "ab":
        workspace.write_table(f"{name}.csv", row=IDS, **{column: values}, t=rng.random(ROW_COUNT))
    error = workspace.build_expecting_error({"sources": ["a.csv", "b.csv"]})
    assert f"a.csv: column '{column}'" in error and "column_roles" in error
    workspace.build({"sources": ["a.csv", "b.csv"], "test": {"columns": "t"}})
    assert (workspace.path / "submission.csv").read_text().startswith("row,t\n")
    assert workspace.build({"sources": ["a.csv", "b.csv"], "skip_checks": ["column_roles"]})


def test_second_id_is_not_voted_on(workspace):
    workspace.write_table("a.csv", n=[0, 1], image_id=["x", "y"], t=["cat", "dog"])
    workspace.write_table("b.csv", n=[0, 1], image_id=["y", "x"], t=["dog", "cat"])
    assert "'image_id'" in workspace.run_expecting_error("blend", "a.csv", "b.csv", "--combine", "vote")


def test_key_in_the_sample_is_rejected(workspace, rng):
    workspace.write_table("s.csv", id=IDS, week=IDS % 9, t=[0] * ROW_COUNT)
    workspace.write_table("a.csv", id=IDS, week=IDS % 9, t=rng.random(ROW_COUNT))
    assert "'week'" in workspace.build_expecting_error({"sources": ["a.csv"], "sample": "s.csv"})
    assert workspace.build({"sources": ["a.csv"], "sample": "s.csv", "id": ["id", "week"]})


def test_file_with_only_folds_is_rejected(workspace, rng):
    workspace.write_source("a.csv", rng.random(ROW_COUNT))
    workspace.write_table("folds.csv", id=IDS, fold=IDS % 5)
    assert "folds.csv: column 'fold'" in workspace.run_expecting_error("blend", "a.csv", "folds.csv")


@pytest.mark.parametrize(
    ("first", "second"),
    [(IDS, IDS % 7), (IDS / 7, IDS * 0), (np.arange(1500) / 7, [1] * 1499 + [0.5])],
    ids=["integers", "zeros", "late_fraction"],
)
def test_ordinary_columns_build(workspace, first, second):
    workspace.write_table("a.csv", id=range(len(first)), casual=first, registered=second)
    workspace.run_successfully("blend", "a.csv")
    assert workspace.read_values("registered") == approx(list(second))


@pytest.mark.parametrize(
    ("name", "values"), [("template.csv", [0.5] * ROW_COUNT), ("SampleSubmission.csv", IDS / ROW_COUNT)]
)
def test_sample_among_sources_is_rejected(workspace, rng, name, values):
    workspace.write_source("a.csv", rng.random(ROW_COUNT))
    workspace.write_source(name, values)
    error = workspace.run_expecting_error("blend", "a.csv", name)
    assert name in error and "sample_as_source" in error


def test_source_that_is_also_the_sample_builds(workspace):
    workspace.write_source("a.csv", IDS / 2)
    workspace.write_source("b.csv", IDS / 4)
    workspace.run_successfully("blend", "a.csv", "b.csv", "--sample", "a.csv")
    assert workspace.read_values() == approx(IDS * 0.375)


def test_weighted_constant_prior_builds(workspace):
    workspace.write_source("a.csv", IDS / ROW_COUNT)
    workspace.write_source("prior.csv", [0.3] * ROW_COUNT)
    workspace.build({"sources": {"a.csv": 0.9, "prior.csv": 0.1}})
    assert workspace.read_values() == approx(0.9 * IDS / ROW_COUNT + 0.03)


@pytest.fixture
def labels(workspace, rng):
    labels = rng.integers(0, 2, ROW_COUNT)
    workspace.write_table("train.csv", id=IDS, sick=labels, fold=IDS % 3, patient=IDS // 2)
    for name in "ab":
        for side in ("oof", "test"):
            workspace.write_source(f"{name}_{side}.csv", 0.3 * labels + 0.7 * rng.random(ROW_COUNT))
    return labels


def test_label_column_under_the_prediction_name_is_rejected(workspace, rng, labels):
    workspace.write_table("b_oof.csv", id=IDS, t=labels, score=0.3 * labels + 0.7 * rng.random(ROW_COUNT))
    error = workspace.build_expecting_error(REGISTRY)
    assert "b_oof.csv: column 't' equals the labels" in error and "'score'" in error
    assert (
        workspace.build(REGISTRY | {"sources": {"a": {}, "b": {"oof": {"columns": "score"}}}})["score"]["held_out"] < 1
    )


def test_perfect_classifier_on_separable_labels_builds(workspace, labels):
    workspace.write_source("a_oof.csv", 0.1 + 0.8 * labels)
    workspace.write_source("b_oof.csv", labels)
    assert workspace.build(REGISTRY)["score"]["held_out"] == 1


def test_draws_are_not_read_as_classes(workspace, rng, labels):
    for side in ("oof", "test"):
        draws = {f"tta_{index}": 0.6 * labels + 0.4 * rng.random(ROW_COUNT) for index in range(3)}
        workspace.write_table(f"a_{side}.csv", id=IDS, **draws)
    assert "`draws`" in workspace.build_expecting_error(REGISTRY | {"sources": ["a"], "metric": "logloss"})


def test_folds_that_split_groups_are_rejected(workspace, labels):
    assert "split 150 groups of 'patient'" in workspace.build_expecting_error(
        REGISTRY | {"cv": {"column": "fold", "group": "patient"}}
    )


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("t", ["3 0.8 5 6 70 80 1 0.25 9 9 20 30", "-1"], "boxes"),
        ("t", ["opacity 0.5 1 2 30 40", "none 1 0 0 1 1"], "boxes"),
        ("t", ["1.0 15 25 35 45", ""], "boxes"),
        ("bbox", ["15 25 35 45", "7 8 20 10"], "boxes"),
        ("EncodedPixels", ["1 3 10 5", ""], "run-length masks"),
        ("t", ["4 2 20 3 36 5 52 7 70 1", "100 8 130 9 160 6 190 2"], "run-length masks"),
    ],
)
def test_boxes_and_masks_are_not_fused(workspace, column, cells, expected):
    workspace.write_table("a.csv", id=[1, 2], **{column: cells})
    assert f"a.csv: column '{column}' holds {expected}" in workspace.run_expecting_error(
        "blend", "a.csv", "--combine", "fusion"
    )


@pytest.mark.parametrize(
    "cells", [["0 7 3 9 4", "1 5 8 2 6"], ["1 2 3 4", "5 6 17 8"], ["250.01 401.9 428.1 38.9", "96.7 401.9 584.9 41.4"]]
)
def test_numeric_class_ids_are_fused(workspace, cells):
    workspace.write_source("a.csv", cells)
    workspace.run_successfully("blend", "a.csv", "--combine", "fusion")
    assert workspace.read_cells("t") == cells


def test_plugin_can_declare_ranked_lists(workspace):
    plugin = """
        from kensemble import combiner

        @combiner(text=True, ranked_lists=True)
        def first_list(preds, weights):
            return preds[0]
    """
    workspace.write_file("p.py", plugin)
    workspace.write_source("a.csv", ["0.4 1 2 30 40"])
    assert "'first_list'" in workspace.build_expecting_error(
        {"sources": ["a.csv"], "plugins": "p.py", "combine": "first_list"}
    )


def test_text_label_column_is_rejected(workspace, rng):
    labels, predictions = rng.choice(["cat", "dog"], (2, ROW_COUNT))
    workspace.write_table("train.csv", id=IDS, sick=labels)
    workspace.write_table("a_oof.csv", id=IDS, t=labels, prediction=predictions)
    workspace.write_source("a_test.csv", predictions)
    assert "equals the labels" in workspace.build_expecting_error(
        REGISTRY | {"sources": ["a"], "metric": "accuracy", "combine": "vote"}
    )
