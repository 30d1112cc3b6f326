"""The last checks of a build: the output suits the sample, the metric and the labels."""

import numpy as np
import pytest

ROW_COUNT = 200
VALUES = np.linspace(0.01, 0.9, ROW_COUNT) ** 2
PLAIN = {"sources": ["a.csv"]}
WITH_SAMPLE = PLAIN | {"sample": "sample.csv"}
LABELED = {"sources": {"a": {"test": "a.csv", "oof": "oof.csv"}}, "labels": {"path": "train.csv", "columns": "t"}}


def write_sample(workspace, cells):
    workspace.write_source("sample.csv", np.resize(cells, ROW_COUNT))


@pytest.mark.parametrize(
    ("cells", "keys"),
    [(["False"], {}), (["cat", "dog"], {}), ([0], {"metric": "accuracy"}), ([1, 3], {"metric": "qwk"})],
)
def test_fractions_are_rejected_where_labels_are_needed(workspace, cells, keys):
    workspace.write_source("a.csv", VALUES)
    write_sample(workspace, cells)
    message = workspace.build_expecting_error(WITH_SAMPLE | keys)
    assert "sample.csv" in message and message.rstrip().endswith("output_format")


@pytest.mark.parametrize(
    ("cells", "keys"),
    [([0, 1], {"metric": "auc"}), ([0], {}), ([""], {}), (["False"], {"postprocess": {"use": "threshold", "at": 0.5}})],
)
def test_accepted_output_passes_check_file(workspace, cells, keys):
    workspace.write_source("a.csv", VALUES)
    write_sample(workspace, cells)
    workspace.build(WITH_SAMPLE | keys)
    assert workspace.run_json("check", "submission.csv", "--sample", "sample.csv")["ok"]


def test_text_is_rejected_for_a_numeric_sample_at_any_block_size(workspace, monkeypatch):
    workspace.write_source("a.csv", ["1"] * 150 + ["cat"] * 50)
    write_sample(workspace, [0])
    message = workspace.build_expecting_error(WITH_SAMPLE | {"combine": "vote"})
    assert "150" in message and "'cat': not a number" in message
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "7")
    assert workspace.build_expecting_error(WITH_SAMPLE | {"combine": "vote"}) == message


def test_check_file_reports_fractions(workspace):
    workspace.write_source("a.csv", VALUES)
    write_sample(workspace, [0, 1])
    (note,) = workspace.run_json("check", "a.csv", "--sample", "sample.csv")["notes"]
    assert "fractions" in note and note.endswith("200")
    write_sample(workspace, [0])
    assert workspace.run_json("check", "a.csv", "--sample", "sample.csv")["notes"] == []
    write_sample(workspace, ["cat"])
    assert "text labels" in workspace.run_expecting_error("check", "a.csv", "--sample", "sample.csv")


@pytest.mark.parametrize("values", [VALUES - 0.7, VALUES * 100])
def test_probability_metric_needs_values_from_0_to_1(workspace, values):
    workspace.write_source("a.csv", values)
    message = workspace.build_expecting_error(PLAIN | {"metric": "logloss"})
    assert "a.csv" in message and "output_range" in message
    workspace.build(PLAIN | {"metric": "auc"})


def test_transform_may_write_probabilities_as_percentages(workspace):
    workspace.write_source("a.csv", VALUES)
    workspace.build(PLAIN | {"metric": "logloss", "output": {"transform": {"use": "scale", "by": 100}}})
    np.testing.assert_allclose(workspace.read_values(), 100 * VALUES)


def test_exponentiated_prices_are_rejected(workspace):
    workspace.write_source("a.csv", 100 + 50 * VALUES)
    assert "output_range" in workspace.build_expecting_error(PLAIN | {"postprocess": "expm1"})


def test_value_far_outside_the_labels_is_rejected(workspace):
    workspace.write_source("train.csv", 20 * VALUES)
    workspace.write_source("oof.csv", 20 * VALUES + np.resize([1, -0.001, 0.5], ROW_COUNT))
    workspace.write_source("a.csv", np.append(20 * VALUES[1:], 5432.1))
    assert "output_range" in workspace.build_expecting_error(LABELED | {"metric": "rmse"})
    workspace.build(LABELED | {"metric": "spearman"})


def test_logarithms_are_not_written_for_labels_in_prices(workspace):
    prices = 1e5 * (1 + VALUES)
    workspace.write_source("train.csv", prices)
    for name in ("a.csv", "oof.csv"):
        workspace.write_source(name, np.log1p(prices))
    assert "output_range" in workspace.build_expecting_error(LABELED | {"metric": "rmse"})
    workspace.build(LABELED | {"metric": "rmse", "postprocess": "expm1"})
    np.testing.assert_allclose(workspace.read_values(), prices)


@pytest.mark.parametrize(
    "keys",
    [
        {"sources": ["a.csv", "complement.csv"]},
        {"postprocess": {"use": "threshold", "at": 50}},
        {"postprocess": {"use": "clip", "low": 2}},
        {"postprocess": {"use": "scale", "by": 0.001}, "output": {"digits": 2}},
    ],
)
def test_constant_blend_of_varying_sources_is_rejected(workspace, keys):
    workspace.write_source("a.csv", VALUES)
    workspace.write_source("complement.csv", 1 - VALUES)
    assert "constant_blend" in workspace.build_expecting_error(PLAIN | keys)


def test_constant_source_and_single_positive_are_accepted(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "7")
    workspace.write_source("a.csv", np.full(ROW_COUNT, 0.5))
    workspace.build(PLAIN)
    workspace.write_source("a.csv", VALUES)
    workspace.build(PLAIN | {"postprocess": {"use": "threshold", "at": 0.805}})
    assert sum(workspace.read_values()) == 1


def test_values_just_outside_0_to_1_are_clipped_as_the_metric_clips_them(workspace):
    workspace.write_source("a.csv", VALUES - 0.1)
    workspace.build(PLAIN | {"metric": "logloss"})
    np.testing.assert_allclose(workspace.read_values(), (VALUES - 0.1).clip(0, 1))
