"""Test that each function of the Python API returns what its command does."""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import kensemble
from kensemble import KensembleError

REGISTRY = "registry.yaml"
SOURCE_NAMES = ["logistic", "forest", "neighbours", "bayes"]


@pytest.fixture
def tumours(workspace, project_directory):
    """A workspace with the example data and a registry for it."""
    shutil.copytree(project_directory / "registries/data/tumours", "data")
    registry = {
        "root": "data",
        "sample": "sample_submission.csv",
        "test": "{name}/submission.csv",
        "oof": "{name}/oof.csv",
        "labels": {"path": "train.csv", "columns": "malignant"},
        "metric": "logloss",
        "sources": SOURCE_NAMES,
        "combine": "linear",
        "variants": {"mean": {"combine": "mean"}, "best": {"combine": "best"}},
    }
    workspace.write_file(REGISTRY, registry)
    return workspace


@pytest.fixture
def run_ids(tumours):
    """The ids of three runs with public scores, oldest first."""
    ids = []
    for variant, public in [(None, 0.08), ("mean", 0.11), ("best", 0.09)]:
        ids.append(kensemble.build(REGISTRY, variant=variant).id)
        kensemble.score_run(REGISTRY, ids[-1], public)
    return ids


def assert_matches_command(result, workspace, *arguments):
    """Compare `result` with the command's JSON, and require its report to render as text and as HTML."""
    assert json.loads(json.dumps(result.to_dict())) == workspace.run_json(*arguments)
    assert repr(result).split()[0] in result._repr_html_()


def assert_same_bytes(first, second):
    assert Path(first).read_bytes() == Path(second).read_bytes()


def test_every_command_has_function(commands):
    names = {name.replace("-", "_") for name in commands if " " not in name} - {"schema"}
    assert [name for name in names if not inspect.isfunction(getattr(kensemble, name, None))] == []


def test_no_export_is_shadowed_by_submodule():
    module_names = {module.name for module in pkgutil.iter_modules(kensemble.__path__)}
    assert module_names & set(kensemble.__all__) == {"testing"}


def test_build_matches_command(tumours):
    result = kensemble.build(REGISTRY, "api.csv", variant="best", html="page.html")
    tumours.run_successfully("build", REGISTRY, "--variant", "best", "--save-oof", "oof.csv")
    assert_same_bytes("api.csv", "submission.csv")
    pd.testing.assert_frame_equal(result.to_pandas(), pd.read_csv("submission.csv"))
    pd.testing.assert_frame_equal(result.oof.to_pandas(), pd.read_csv("oof.csv"))
    assert "<img" in Path("page.html").read_text(encoding="utf-8")
    assert kensemble.check("api.csv", sample="data/sample_submission.csv").ok


def test_build_without_test_files_returns_only_oof(tumours):
    for name in SOURCE_NAMES:
        Path(f"data/{name}/submission.csv").unlink()
    result = kensemble.build(REGISTRY, save_oof="oof.csv")
    pd.testing.assert_frame_equal(result.oof.to_pandas(index=True), pd.read_csv("oof.csv", index_col=0))
    with pytest.raises(KensembleError, match="no test files"):
        result.to_numpy()


def test_compare_matches_command(tumours):
    table = kensemble.compare(REGISTRY, only=["mean", "greedy"]).to_pandas()
    rows = tumours.run_json("compare", REGISTRY, "--only", "mean,greedy")["rows"]
    assert table[["name", "held_out"]].to_numpy().tolist() == [[row["name"], row["held_out"]] for row in rows]


@pytest.mark.parametrize("command", ["inspect", "tta", "check"])
def test_report_matches_command(workspace, project_directory, command):
    registry = project_directory / "registries/digits/registry.yaml"
    result = getattr(kensemble, command)(registry)
    assert_matches_command(result, workspace, command, registry)
    assert len(result.to_pandas()) >= 2
    assert "notes" in dir(result)


def test_init_matches_command(tumours):
    result = kensemble.init("data", "draft.yaml")
    assert sorted(result.sources) == sorted(SOURCE_NAMES)
    Path("draft.yaml").unlink()
    assert_matches_command(result, tumours, "init", "data", "-o", "draft.yaml")


def test_plugins_matches_command(workspace):
    result = kensemble.plugins("combiner")
    assert_matches_command(result, workspace, "plugins", "combiner")
    assert "greedy" in result.to_pandas()["name"].tolist()


def test_freeze_matches_command(tumours):
    result = kensemble.freeze(REGISTRY, variant="best")
    Path("frozen.json").rename("api.json")
    assert_matches_command(result, tumours, "freeze", REGISTRY, "--variant", "best")
    assert_same_bytes("api.json", "frozen.json")
    expected_sources = tumours.run_json("apply", "frozen.json", "--list-sources")["sources"]
    assert kensemble.list_frozen_sources("api.json") == expected_sources
    assert len(expected_sources) == 1


def read_exactly(path):
    return pl.read_csv(path).to_pandas()


PREDICTION_READERS = {
    "path": Path,
    "frame": lambda path: read_exactly(path)[::-1],
    "series": lambda path: read_exactly(path).set_index("id").iloc[::-1, 0],
    "polars": pl.read_csv,
    "array": lambda path: read_exactly(path).iloc[:, 1].to_numpy(),
}


@pytest.mark.parametrize("input_type", PREDICTION_READERS)
def test_apply_matches_command(tumours, input_type):
    tumours.run_successfully("freeze", REGISTRY)
    tumours.run_successfully("apply", "frozen.json", "-o", "expected.csv")
    Path("data").rename("moved")
    sources = {name: PREDICTION_READERS[input_type](f"moved/{name}/submission.csv") for name in SOURCE_NAMES}
    result = kensemble.apply("frozen.json", sources, sample=pd.read_csv("moved/sample_submission.csv"))
    assert_same_bytes("submission.csv", "expected.csv")
    pd.testing.assert_frame_equal(result.to_pandas(), pd.read_csv("expected.csv"))


def test_apply_reads_template_without_writing(tumours):
    expected = kensemble.build(REGISTRY, write=False).to_numpy()
    kensemble.freeze(REGISTRY)
    Path("data").rename("moved")
    result = kensemble.apply(
        "frozen.json", root="moved", test="{name}/submission.csv", sample="moved/sample_submission.csv", write=False
    )
    assert result.to_numpy() == pytest.approx(expected)
    assert not Path("submission.csv").exists()


def test_blend_frozen_from_memory_applies_to_new_rows(workspace):
    first, second = np.random.default_rng(0).normal(size=(2, 200))
    registry = {
        "sources": {"a": {"oof": first}, "b": {"oof": second}},
        "labels": 0.75 * first + 0.25 * second,
        "metric": "rmse",
        "combine": {"use": "linear", "penalty": 0},
    }
    kensemble.freeze(registry)
    result = kensemble.apply("frozen.json", {"b": [1.0, -1.0, 0.0], "a": [0.0, 1.0, -1.0]}, write=False)
    assert result.to_numpy() == pytest.approx([0.25, 0.5, -0.75], abs=1e-4)


def test_runs_matches_command(tumours, run_ids):
    result = kensemble.runs(REGISTRY)
    assert_matches_command(result, tumours, "runs", REGISTRY)
    assert [run.id for run in result] == run_ids[::-1]
    assert result.to_pandas()["public"].tolist() == [0.09, 0.11, 0.08]
    assert len(kensemble.runs(limit=2)) == 2


def test_empty_run_list_has_columns(workspace):
    assert kensemble.runs().to_pandas()["id"].tolist() == []


def test_run_reports_match_commands(tumours, run_ids):
    assert_matches_command(kensemble.show_run(REGISTRY, run_ids[0]), tumours, "runs", "show", REGISTRY, run_ids[0])
    assert_matches_command(kensemble.diff_runs(REGISTRY, run_ids[0]), tumours, "runs", "diff", REGISTRY, run_ids[0])
    plot = kensemble.plot_runs(REGISTRY)
    assert_matches_command(plot, tumours, "runs", "plot", REGISTRY)
    assert set(plot.to_pandas()["id"]) == set(run_ids)


def test_scores_and_notes_are_stored(tumours, run_ids):
    kensemble.score_run(REGISTRY, run_ids[0], private=np.float32(0.5), clear=True)
    kensemble.note_run(REGISTRY, run_ids[0], "more folds")
    run = tumours.run_json("runs", "show", REGISTRY, run_ids[0])
    assert (run["public"], run["private"], run["note"]) == (None, 0.5, "more folds")


def test_restore_run_reproduces_file(tumours, run_ids):
    result = kensemble.restore_run(REGISTRY, run_ids[1], "restored.csv")
    tumours.run_successfully("build", REGISTRY, "--variant", "mean")
    assert_same_bytes(result.output, "submission.csv")


def test_pick_matches_command(tumours, run_ids):
    result = kensemble.pick(REGISTRY, html="page.html")
    assert_matches_command(result, tumours, "pick", REGISTRY)
    assert set(result.to_pandas()["id"]) == set(run_ids)
    assert "<img" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kensemble.runs({"sources": ["a.csv"]}), "not by a dict"),
        (lambda: kensemble.runs(limit=0), "limit must be 1 or more"),
        (lambda: kensemble.pick(better="high"), "'higher' or 'lower'"),
        (lambda: kensemble.apply("frozen.json", ["a.csv"]), "dict of predictions"),
        (lambda: kensemble.apply("frozen.json", {"forrest": "a.csv"}), "Did you mean 'forest'"),
        (lambda: kensemble.apply("frozen.json", output="a.csv", write=False), "only one of them"),
        (lambda: kensemble.apply("frozen.json", output="data/forest/submission.csv"), "input"),
    ],
)
def test_invalid_call_is_rejected(tumours, call, message):
    kensemble.freeze(REGISTRY, variant="mean")
    with pytest.raises(KensembleError, match=message):
        call()
