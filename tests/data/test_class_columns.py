"""Class probabilities as other tools name them, and descriptive columns beside a prediction."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.metrics import log_loss

ROW_COUNT = 120
IDS = np.arange(ROW_COUNT)
REGISTRY = {
    "sources": ["a"],
    "oof": "{name}.csv",
    "test": "{name}.csv",
    "labels": {"path": "train.csv", "columns": "y"},
    "metric": "logloss",
}


def write_task(classes, columns, class_column=None):
    """Write the labels and a source with `columns` in reverse order. Return the class codes and the probabilities."""
    codes = IDS % len(classes)
    probabilities = 0.3 * np.eye(len(classes))[codes]
    probabilities += 0.7 * np.random.default_rng(0).dirichlet(np.ones(len(classes)), ROW_COUNT)
    pd.DataFrame({"id": IDS, "y": np.array(classes)[codes]}).to_csv("train.csv", index=False)
    frame = pd.DataFrame(probabilities, columns=columns)[columns[::-1]]
    if class_column:
        frame.insert(0, class_column, np.array(classes)[probabilities.argmax(axis=1)])
    frame.to_csv("a.csv", index_label="id")
    return codes, probabilities


@pytest.mark.parametrize("has_sample", [True, False])
@pytest.mark.parametrize(
    ("classes", "columns", "class_column"),
    [
        (["Not Remote", "On site", "Part-time"], ["Not.Remote", "On.site", "Part.time"], None),
        (["<=50K", "50K+", "none"], ["X..50K", "X50K.", "none"], None),
        ([-1, 0, 1], ["X.1", "X0", "X1"], None),
        ([-1, 0, 1], ["-1", "0", "1"], None),
        ([-1, 0, 1], ["p-1", "p0", "p1"], "predict"),
        ([1, 2, 11], ["1.0", "2.0", "11.0"], None),
        (["cat", "big cat", "dog"], ["cat", "big cat", "dog"], "predict"),
        ([0, 1, 2], ["prediction_score_0", "prediction_score_1", "prediction_score_2"], "prediction_label"),
        (["a", "b", "c"], ["prediction_a", "prediction_b", "prediction_c"], "label"),
        (["low", "very low", "high"], [".pred_low", ".pred_very low", ".pred_high"], ".pred_class"),
        (["Part-time", "Full time", "Other"], ["prob_part_time", "prob_full_time", "prob_other"], None),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else None,
)
def test_class_columns_match_labels_and_sample(workspace, classes, columns, class_column, has_sample):
    codes, probabilities = write_task(classes, columns, class_column)
    header = list(map(str, classes)) if has_sample else columns
    workspace.write_table("sample.csv", id=IDS, **dict.fromkeys(header, [0.25] * ROW_COUNT))
    record = workspace.build(REGISTRY | {"sample": "sample.csv"} if has_sample else REGISTRY)
    assert record["score"]["held_out"] == approx(log_loss(codes, probabilities))
    assert pd.read_csv("submission.csv", index_col="id")[header].to_numpy() == approx(probabilities)
    compared = workspace.run_json("compare", "registry.yaml", "--only", "mean")["rows"]
    assert compared[0]["held_out"] == approx(log_loss(codes, probabilities))


def test_columns_numbered_from_zero_do_not_match_classes_from_one(workspace):
    write_task([1, 2, 3], ["p0", "p1", "p2"])
    assert "no prediction column is named for the class '3'" in workspace.build_expecting_error(REGISTRY)


@pytest.mark.parametrize(
    ("classes", "columns", "class_column", "positive"),
    [
        ([0, 1], ["p0", "p1"], "predict", None),
        ([0, 1], ["0", "1"], None, None),
        ([False, True], ["FALSE.", "TRUE."], None, None),
        ([-1, 1], ["X.1", "X1"], None, 1),
        (["ok", "fraud"], [".pred_ok", ".pred_fraud"], ".pred_class", "fraud"),
    ],
)
def test_binary_sample_takes_the_positive_class(workspace, classes, columns, class_column, positive):
    codes, probabilities = write_task(classes, columns, class_column)
    workspace.write_source("sample.csv", [0.5] * ROW_COUNT)
    registry = REGISTRY | {"sample": "sample.csv", "labels": REGISTRY["labels"] | {"positive": positive}}
    assert workspace.build(registry)["score"]["held_out"] == approx(log_loss(codes, probabilities))
    assert workspace.read_values() == approx(probabilities[:, 1])


@pytest.mark.parametrize("postprocess", [None, "argmax", {"use": "threshold", "at": 0.5}], ids=str)
def test_binary_sample_of_labels_takes_the_likelier_class(workspace, postprocess):
    _, probabilities = write_task([0, 1], ["p0", "p1"])
    workspace.write_source("sample.csv", [0] * ROW_COUNT)
    workspace.build(REGISTRY | {"sample": "sample.csv", "metric": "accuracy", "postprocess": postprocess})
    assert workspace.read_values() == probabilities.argmax(axis=1).tolist()


def test_two_named_classes_need_the_positive_label(workspace):
    write_task(["ok", "fraud"], ["ok", "fraud"])
    workspace.write_source("sample.csv", [0.5] * ROW_COUNT)
    assert "the blend has 2 columns" in workspace.run_expecting_error("blend", "a.csv", "--sample", "sample.csv")


def test_confidence_in_the_predicted_class_is_rejected(workspace):
    confidence = np.random.default_rng(0).uniform(0.5, 1, ROW_COUNT)
    workspace.write_table("a.csv", id=IDS, prediction_label=["no", "yes"] * 60, prediction_score=confidence)
    workspace.write_source("sample.csv", [0.5] * ROW_COUNT)
    assert "may be the confidence" in workspace.run_expecting_error("blend", "a.csv", "--sample", "sample.csv")


@pytest.mark.parametrize("options", [(), ("--sample", "sample.csv")])
def test_descriptive_columns_are_copied_by_id(workspace, options):
    workspace.write_table("a.csv", game=[7, 8], home=["T0", "T1"], margin=[1.5, -4], day=["Mon", "Mon"])
    workspace.write_table("b.csv", game=[8, 7], home=["T1", "T0"], margin=[-2, 2.5], day=["Mon", "Mon"])
    workspace.write_table("sample.csv", game=[7, 8], home=["T0", "T1"], margin=["", ""], day=["Mon", "Mon"])
    workspace.run_successfully("blend", "a.csv", "b.csv", *options)
    assert (workspace.path / "submission.csv").read_text() == "game,home,margin,day\n7,T0,2.0,Mon\n8,T1,-3.0,Mon\n"


def test_text_column_that_differs_between_sources_is_rejected(workspace):
    workspace.write_table("a.csv", game=[7, 8], winner=["T0", "T1"], margin=[1.5, -4])
    workspace.write_table("b.csv", game=[7, 8], winner=["T0", "T2"], margin=[2.5, -2])
    assert "b.csv: column 'winner', id '8'" in workspace.run_expecting_error("blend", "a.csv", "b.csv")


@pytest.mark.parametrize("files", ["abc", "bac"])
def test_extra_column_of_one_source_is_ignored_in_any_order(workspace, files):
    workspace.write_table("a.csv", id=[1, 2], t=[0.1, 0.2], std=[0.5, 0.25])
    workspace.write_source("b.csv", [0.3, 0.5], ids=[1, 2])
    workspace.write_source("c.csv", [0.2, 0.2], ids=[1, 2])
    workspace.run_successfully("blend", *(f"{name}.csv" for name in files))
    assert pd.read_csv("submission.csv").columns.tolist() == ["id", "t"]
    assert workspace.read_values() == approx([0.2, 0.3])
