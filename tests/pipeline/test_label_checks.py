"""Inputs that would give a wrong submission are rejected by name; similar valid inputs build."""

import numpy as np
import pytest

ROW_COUNT = 200
LABELLED = {
    "sources": ["a", "b"],
    "test": "{name}.csv",
    "oof": "{name}.csv",
    "labels": {"path": "train.csv", "columns": "t"},
}


def write_sources(workspace, labels, *sources):
    workspace.write_source("train.csv", labels)
    for name, values in zip("ab", sources):
        workspace.write_source(f"{name}.csv", values)


def assert_rejected_unless_skipped(workspace, registry, check, *words):
    message = " ".join(workspace.build_expecting_error(registry).split())
    for word in (f"--skip-check {check}", *words):
        assert word in message
    workspace.build(registry | {"skip_checks": [check]})


@pytest.mark.parametrize("leak_noise", [0.001, 0.02])
def test_leaked_labels_are_rejected_for_learned_combiner(workspace, leak_noise):
    labels, error, other_error = np.random.default_rng(0).normal(size=(3, ROW_COUNT))
    write_sources(workspace, labels, labels + 0.5 * error, labels + leak_noise * other_error)
    assert_rejected_unless_skipped(workspace, LABELLED | {"metric": "rmse", "combine": "greedy"}, "label_leak", "b.csv")


@pytest.mark.parametrize("noises", [(0.001, 0.002), (0.001, 0.03), (0.15, 0.9)])
def test_accurate_sources_are_not_leaks(workspace, noises):
    labels, *errors = np.random.default_rng(0).normal(size=(3, ROW_COUNT))
    write_sources(workspace, labels, *(labels + noise * error for noise, error in zip(noises, errors)))
    assert workspace.build(LABELLED | {"metric": "rmse", "combine": "greedy"})["score"]["held_out"] < 1.2 * noises[0]


@pytest.mark.parametrize("metric", ["f1", "accuracy", "qwk"])
def test_fractions_are_rejected_under_label_metric(workspace, metric):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, 2, ROW_COUNT)
    write_sources(workspace, labels, *(0.3 * labels + 0.7 * rng.random((2, ROW_COUNT))))
    registry = LABELLED | {"metric": metric}
    assert_rejected_unless_skipped(workspace, registry, "fractional_labels", "threshold")
    workspace.build(registry | {"postprocess": {"use": "threshold", "at": 0.5}})
    assert set(workspace.read_values()) == {0, 1}


def test_sample_with_fractions_allows_fractions_under_label_metric(workspace):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, 2, ROW_COUNT)
    preds = 0.3 * labels + 0.7 * rng.random((2, ROW_COUNT))
    write_sources(workspace, labels, *preds)
    workspace.write_source("sample.csv", [0.5] * ROW_COUNT)
    workspace.build(LABELLED | {"metric": "f1", "sample": "sample.csv"})
    np.testing.assert_allclose(workspace.read_values(), preds.mean(axis=0))


@pytest.mark.parametrize("class_count", [2, 10])
def test_mean_of_class_labels_is_rejected(workspace, class_count):
    preds = np.random.default_rng(2).integers(0, class_count, (2, ROW_COUNT))
    write_sources(workspace, preds[0], *preds)
    registry = {"sources": ["a.csv", "b.csv"]}
    assert_rejected_unless_skipped(workspace, registry, "fractional_labels", "a.csv", "vote")
    workspace.build(registry | {"metric": "rmse"})
    np.testing.assert_allclose(workspace.read_values(), preds.mean(axis=0))


def test_mean_of_integer_counts_builds(workspace):
    preds = np.random.default_rng(2).integers(0, 500, (2, ROW_COUNT))
    write_sources(workspace, preds[0], *preds)
    workspace.build({"sources": ["a.csv", "b.csv"]})
    np.testing.assert_allclose(workspace.read_values(), preds.mean(axis=0))


def test_crossed_bounds_are_rejected(workspace):
    for name, values in zip("ab", np.sort(np.random.default_rng(3).normal(size=(2, ROW_COUNT, 2)))):
        workspace.write_table(f"{name}.csv", id=range(ROW_COUNT), pi_lower=values[:, 0], pi_upper=values[:, 1])
    registry = {"sources": {"a.csv": 3, "b.csv": -1}}
    assert_rejected_unless_skipped(workspace, registry, "crossed_quantiles", "pi_lower", "ordered")


def test_named_quantiles_are_scored_as_written(workspace):
    rng = np.random.default_rng(4)
    labels = rng.normal(size=ROW_COUNT)
    workspace.write_source("train.csv", labels)
    for name in "ab":
        values = np.sort(labels[:, None] + rng.normal(size=(ROW_COUNT, 2)))
        workspace.write_table(f"{name}.csv", id=range(ROW_COUNT), q10=values[:, 0], q90=values[:, 1])
    metric = {"use": "pinball", "quantile": [0.1, 0.9]}
    record = workspace.build(LABELLED | {"sources": {"a": 3, "b": -1}, "metric": metric})
    errors = labels[:, None] - np.transpose([workspace.read_values("q10"), workspace.read_values("q90")])
    expected = np.maximum(errors * [0.1, 0.9], errors * [-0.9, -0.1]).mean()
    assert record["score"]["in_sample"] == pytest.approx(expected)


def test_text_source_with_swapped_classes_is_rejected(workspace):
    rng = np.random.default_rng(0)
    is_cat = rng.random(ROW_COUNT) < 0.5
    first, second = is_cat ^ (rng.random((2, ROW_COUNT)) < 0.2)
    registry = LABELLED | {"metric": "accuracy", "combine": "vote"}
    write_sources(workspace, *np.where([is_cat, first, second], "cat", "dog"))
    workspace.build(registry)
    write_sources(workspace, *np.where([is_cat, first, ~second], "cat", "dog"))
    assert_rejected_unless_skipped(workspace, registry, "worse_than_chance", "b.csv")


def test_predicted_class_without_a_sample_is_named_after_the_label_column(workspace):
    rng = np.random.default_rng(0)
    is_cat = rng.random(ROW_COUNT) < 0.5
    probabilities = 0.3 * is_cat + 0.7 * rng.random(ROW_COUNT)
    workspace.write_table("train.csv", id=range(ROW_COUNT), y=np.where(is_cat, "cat", "dog"))
    workspace.write_table("a.csv", id=range(ROW_COUNT), cat=probabilities, dog=1 - probabilities)
    labels = {"path": "train.csv", "columns": "y"}
    record = workspace.build(
        LABELLED | {"sources": ["a"], "labels": labels, "metric": "accuracy", "postprocess": "argmax"}
    )
    assert record["summary"]["header"] == ["id", "y"]
    workspace.run_successfully("freeze", "registry.yaml")
    assert workspace.run_json("apply", "frozen.json")["summary"]["header"] == ["id", "y"]
