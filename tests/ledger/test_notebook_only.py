"""`freeze` and `--save-oof` without test files, and `apply` with only the sources that the fit uses."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from ledger_cases import BLENDS, write_competition

import kensemble

PLUGIN = """
from dataclasses import dataclass
from kensemble import Model, combiner

@dataclass(frozen=True)
class Selected(Model):
    indices: tuple
    declared: tuple

    def predict(self, preds, spread):
        return preds[list(self.indices)].mean(axis=0)

    def get_used_sources(self):
        return set(self.declared)

@combiner(learned=True)
def select(training, *, indices: list[int], declared: list[int]):
    return Selected(tuple(indices), tuple(declared))
"""


def read_bytes(workspace, name):
    return (workspace.path / name).read_bytes()


def hide_test_files(workspace):
    (workspace.path / "test").rename(workspace.path / "hidden")


def write_library(workspace, row_count=400):
    """Write a regression in which `good` and `fair` are informative, and `noise1` and `noise2` are harmful."""
    rng = np.random.default_rng(0)
    labels = rng.normal(20, 3, row_count + 30)
    error = rng.normal(size=(2, len(labels)))
    predictions = {
        "noise1": labels + 3 * error[0],
        "good": labels + error[0],
        "noise2": labels + 3 * error[1],
        "fair": labels + 1.2 * error[1],
    }
    workspace.write_source("train.csv", labels[:row_count])
    for name, values in predictions.items():
        workspace.write_source(f"oof/{name}.csv", values[:row_count])
        workspace.write_source(f"test/{name}.csv", values[row_count:])
    return {
        "sources": list(predictions),
        "test": "test/{name}.csv",
        "oof": "oof/{name}.csv",
        "labels": {"path": "train.csv", "columns": "t"},
        "metric": "rmse",
        "combine": "greedy",
    }


def apply_without_unused_files(workspace, keys):
    """Build and freeze `keys`, delete the unused files, verify the bytes of `apply`, and return the used sources."""
    workspace.build(keys)
    frozen = workspace.run_json("freeze", "registry.yaml")
    listed = workspace.run_json("apply", "frozen.json", "--list-sources")
    assert listed == {key: frozen[key] for key in ("sources", "unused_sources")}
    used_files = {f"{name.rpartition('/')[2]}.csv" for name in listed["sources"]}
    for path in (workspace.path / "test").iterdir():
        if path.name not in used_files:
            path.unlink()
    workspace.run_successfully("apply", "frozen.json", "-o", "applied.csv")
    assert read_bytes(workspace, "applied.csv") == read_bytes(workspace, "submission.csv")
    return listed["sources"]


@pytest.mark.parametrize("name", BLENDS)
def test_blend_frozen_without_test_files_matches_build(workspace, name):
    task, metric, blend = BLENDS[name]
    workspace.build(write_competition(workspace, task, metric=metric) | blend)
    hide_test_files(workspace)
    workspace.run_successfully("freeze", "registry.yaml")
    workspace.run_successfully("apply", "frozen.json", "--test", "hidden/{name}.csv", "-o", "applied.csv")
    assert read_bytes(workspace, "applied.csv") == read_bytes(workspace, "submission.csv")


@pytest.mark.parametrize("has_test_key", [True, False])
def test_frozen_blend_without_test_files_has_probes_and_scale_profiles(workspace, has_test_key):
    keys = write_library(workspace) | {"sources": "*", "sample": "sample.csv"}
    if not has_test_key:
        del keys["test"]
    hide_test_files(workspace)
    workspace.run_successfully("freeze", workspace.write_file("registry.yaml", keys))
    assert json.loads(read_bytes(workspace, "frozen.json"))["blend"]["fit"]["probes"]["all"]["list"]
    workspace.write_table("sample.csv", id=range(29, -1, -1), price=[0] * 30)
    arguments = ("apply", "frozen.json", "--test", "hidden/{name}.csv")
    workspace.run_successfully(*arguments)
    assert workspace.read_values("id") == list(range(29, -1, -1))
    assert len(workspace.read_values("price")) == 30
    workspace.write_source("hidden/good.csv", np.log(workspace.read_values("t", "hidden/good.csv")))
    assert "OOF file at freeze time" in " ".join(workspace.run_expecting_error(*arguments).split())


def test_apply_finds_test_files_at_their_declared_paths(workspace):
    keys = write_library(workspace) | {"test": "test/{name}*.csv"}
    workspace.build(keys)
    hide_test_files(workspace)
    workspace.run_successfully("freeze", "registry.yaml")
    (workspace.path / "hidden").rename(workspace.path / "test")
    workspace.run_successfully("apply", "frozen.json", "-o", "applied.csv")
    assert read_bytes(workspace, "applied.csv") == read_bytes(workspace, "submission.csv")


@pytest.mark.parametrize("use_sample", [True, False])
@pytest.mark.parametrize("has_test_files", [True, False])
def test_apply_matches_reordered_columns_by_name(workspace, use_sample, has_test_files):
    combine = {"use": "linear", "per_target": True}
    workspace.build(write_competition(workspace, "multiclass") | {"combine": combine})
    expected = pd.read_csv("submission.csv")
    reordered_header = ["id", *expected.columns[:0:-1]]
    (workspace.path / "new").mkdir()
    for name in "abc":
        pd.read_csv(f"test/{name}.csv")[reordered_header].to_csv(f"new/{name}.csv", index=False)
    expected[reordered_header].to_csv("sample.csv", index=False)
    if not has_test_files:
        hide_test_files(workspace)
    workspace.run_successfully("freeze", "registry.yaml")
    sample_arguments = ["--sample", "sample.csv"] if use_sample else []
    workspace.run_successfully("apply", "frozen.json", "--test", "new/{name}.csv", *sample_arguments)
    pd.testing.assert_frame_equal(pd.read_csv("submission.csv"), expected[reordered_header])


def test_apply_rejects_another_number_of_columns(workspace):
    workspace.run_successfully("freeze", workspace.write_file("registry.yaml", write_library(workspace)))
    for name in ("good", "fair"):
        workspace.write_table(f"new/{name}.csv", id=[0, 1], u=[20.5, 21.5], v=[19.5, 22.5])
    message = workspace.run_expecting_error("apply", "frozen.json", "--test", "new/{name}.csv")
    assert "fitted on 1 prediction column" in message


def test_save_oof_without_test_files_writes_only_the_oof(workspace):
    keys = write_library(workspace)
    expected = workspace.build(keys, "--save-oof", "expected.csv")
    (workspace.path / "submission.csv").unlink()
    (workspace.path / "test/good.csv").unlink()
    assert "good.csv" in workspace.build_expecting_error(keys, "--save-oof", "actual.csv")
    shutil.rmtree(workspace.path / "test")
    assert "good.csv" in workspace.build_expecting_error(keys, "--save-oof", "actual.csv", "-o", "out.csv")
    assert "no submission is written" in workspace.run_successfully(
        "build", "registry.yaml", "--save-oof", "actual.csv"
    )
    assert workspace.build(keys, "--save-oof", "actual.csv")["score"] == expected["score"]
    assert read_bytes(workspace, "actual.csv") == read_bytes(workspace, "expected.csv")
    assert not (workspace.path / "submission.csv").exists()


def test_api_saves_oof_without_test_files(workspace):
    keys = write_library(workspace)
    hide_test_files(workspace)
    result = kensemble.build(keys, save_oof="held_out.csv")
    errors = np.subtract(workspace.read_values("t", "held_out.csv"), workspace.read_values("t", "train.csv"))
    assert result.score.held_out == pytest.approx(np.sqrt(np.mean(errors**2)))
    with pytest.raises(kensemble.KensembleError, match="no test files"):
        result.to_numpy()


def test_glob_skips_oof_saved_without_test_files(workspace):
    keys = write_library(workspace) | {"sources": "*"}
    hide_test_files(workspace)
    for _ in range(2):
        record = workspace.build(keys, "--save-oof", "oof/blend.csv")
        assert list(record["segments"][0]["weights"]) == ["fair", "good", "noise1", "noise2"]


@pytest.mark.parametrize(
    ("blend", "expected"),
    [
        ({"combine": "best"}, ["good"]),
        ({"combine": "greedy"}, ["good", "fair"]),
        ({"combine": "linear", "postprocess": "isotonic"}, ["good", "fair"]),
        ({"combine": {"use": "linear", "negative": True}}, ["noise1", "good", "noise2", "fair"]),
        ({"combine": "median"}, ["noise1", "good", "noise2", "fair"]),
    ],
)
def test_apply_needs_only_the_used_sources(workspace, blend, expected):
    assert apply_without_unused_files(workspace, write_library(workspace) | blend) == expected
    assert workspace.run_successfully("apply", "frozen.json", "--list-sources").splitlines() == expected


@pytest.mark.parametrize("name", BLENDS)
def test_built_in_models_declare_every_source_that_they_read(workspace, name):
    task, metric, blend = BLENDS[name]
    apply_without_unused_files(workspace, write_competition(workspace, task, metric=metric) | blend)
    assert "reads_all_sources" not in json.loads(read_bytes(workspace, "frozen.json"))["blend"]["fit"]


def test_source_used_in_one_segment_is_needed(workspace):
    keys = write_library(workspace) | {"combine": "best"}
    keys["segments"] = {"x": {"rows": [0, 10], "oof_rows": [0, 200]}, "y": {"rows": [10, 30], "oof_rows": [200, 400]}}
    keys["sources"] = {"noise1": {}, "good": {"segment": "x"}, "fair": {}}
    assert apply_without_unused_files(workspace, keys) == ["good", "fair"]


@pytest.mark.parametrize("has_labels", [True, False])
def test_leaderboard_weight_of_zero_is_not_needed(workspace, has_labels):
    keys = write_library(workspace) | {"combine": {"use": "leaderboard", "shrink": 0}}
    keys["sources"] = {"noise1": {"lb": 3.0}, "good": {"lb": 1.0}, "fair": {"lb": 1.2}}
    if not has_labels:
        del keys["labels"], keys["oof"]
    assert apply_without_unused_files(workspace, keys) == ["good", "fair"]


@pytest.mark.parametrize("has_test_files", [True, False])
def test_unused_sources_are_omitted_through_nested_blends(workspace, has_test_files):
    keys = write_library(workspace)
    workspace.write_file("used.yaml", keys | {"sources": ["noise1", "good"]})
    workspace.write_file("unused.yaml", keys | {"sources": ["noise2"]})
    keys["sources"] = {"first": {"registry": "unused.yaml"}, "second": {"registry": "used.yaml"}, "fair": {}}
    if has_test_files:
        assert apply_without_unused_files(workspace, keys) == ["second/good", "fair"]
        return
    workspace.build(keys)
    hide_test_files(workspace)
    assert workspace.run_json("freeze", "registry.yaml")["sources"] == ["second/good", "fair"]
    sources = ("--source", "second/good=hidden/good.csv", "--source", "fair=hidden/fair.csv")
    workspace.run_successfully("apply", "frozen.json", *sources, "-o", "applied.csv")
    assert read_bytes(workspace, "applied.csv") == read_bytes(workspace, "submission.csv")


@pytest.mark.parametrize(("declared", "source_count"), [([1, 3], 2), ([1], 4)])
def test_plugin_declaration_is_used_only_if_it_reproduces_the_output(workspace, declared, source_count):
    workspace.write_file("mine.py", PLUGIN)
    combine = {"use": "select", "indices": [1, 3], "declared": declared}
    workspace.build(write_library(workspace) | {"plugins": "mine.py", "combine": combine})
    assert len(workspace.run_json("freeze", "registry.yaml")["sources"]) == source_count
    workspace.run_successfully("apply", "frozen.json", "--plugins", "mine.py", "-o", "applied.csv")
    assert read_bytes(workspace, "applied.csv") == read_bytes(workspace, "submission.csv")


def test_unused_source_that_gives_the_header_is_needed(workspace):
    keys = write_library(workspace)
    workspace.write_table("test/noise1.csv", id=range(30), price=workspace.read_values("t", "test/noise1.csv"))
    assert "noise1" in apply_without_unused_files(workspace, keys)


def test_unused_source_that_gives_the_row_order_is_noted(workspace):
    keys = write_library(workspace)
    pd.read_csv("test/noise1.csv")[::-1].to_csv("test/noise1.csv", index=False)
    record = workspace.run_json("freeze", workspace.write_file("registry.yaml", keys))
    assert record["sources"] == ["good", "fair"]
    assert "orders the rows" in record["notes"][-1]


def test_apply_does_not_overwrite_an_unused_source(workspace):
    workspace.run_successfully("freeze", workspace.write_file("registry.yaml", write_library(workspace)))
    assert "also an input" in workspace.run_expecting_error("apply", "frozen.json", "-o", "test/noise1.csv")
