"""log_predictions, the registry's `library` key, and the `sources` command."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_log_error
from sklearn.model_selection import KFold, PredefinedSplit, cross_val_predict

import kensemble
from kensemble import KensembleError, log_predictions

ROW_COUNT = 300
IDS = [f"{index:04}" for index in range(ROW_COUNT)]
TEST_IDS = [f"t{index}" for index in range(ROW_COUNT)]
REGISTRY = {"library": "predictions", "labels": {"path": "train.csv", "columns": "y"}, "metric": "auc"}


@pytest.fixture
def task(workspace):
    """Return binary labels and three models' probabilities, from best to worst."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, ROW_COUNT)
    y = (rng.random(ROW_COUNT) < expit(logits)).astype(int)
    workspace.write_table("train.csv", id=IDS, y=y)
    workspace.write_table("sample.csv", id=TEST_IDS, y=[0.5] * ROW_COUNT)
    return y, expit(logits + rng.normal(size=(3, ROW_COUNT)) * [[0.5], [1.5], [3]])


def list_rows(workspace, *flags, **keys):
    return workspace.run_json("sources", workspace.write_file("r.yaml", REGISTRY | keys), *flags)["rows"]


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock"}


def test_frames_series_and_arrays_are_blended(workspace, task):
    y, preds = task
    log_predictions(
        "frame", pd.DataFrame({"id": IDS, "p": preds[0]})[::-1], pd.DataFrame({"id": TEST_IDS, "p": preds[0]})
    )
    log_predictions(
        "series", pd.Series(preds[1], pd.Index(IDS, name="id")), pd.Series(preds[1], pd.Index(TEST_IDS, name="id"))
    )
    log_predictions("array", preds[2], pd.Series(preds[2]))
    record = workspace.build(REGISTRY | {"sample": "sample.csv"})
    assert record["score"]["held_out"] == pytest.approx(roc_auc_score(y, preds.mean(axis=0)))
    assert workspace.read_values("y") == pytest.approx(preds.mean(axis=0))


def test_class_probability_arrays_follow_the_sorted_classes(workspace):
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=ROW_COUNT)
    probabilities = softmax(2 * np.eye(3)[classes] + rng.normal(size=(ROW_COUNT, 3)), axis=1)
    workspace.write_table("train.csv", id=IDS, y=classes + 1)
    log_predictions("model", probabilities)
    assert list_rows(workspace, metric="logloss")[0]["score"] == pytest.approx(log_loss(classes, probabilities))


def test_sources_are_sorted_and_filtered(workspace, task):
    y, preds = task
    for name, pred, depth in zip(["z", "a", "m"], preds, [4, 6, 6]):
        log_predictions(
            name, pred, params={"depth": np.int64(depth), "loss": print}, tags=["gbdt", name], cost=10 / depth
        )
    log_predictions("test_only", test=preds[0])
    rows = list_rows(workspace)
    assert [row["name"] for row in rows] == ["z", "a", "m", "test_only"]
    assert [row["score"] for row in rows[:3]] == pytest.approx([roc_auc_score(y, pred) for pred in preds])
    assert rows[0]["params"] == {"depth": 4, "loss": "<built-in function print>"}
    for flags, expected in [
        (["--param", "depth=6"], "am"),
        (["--tag", "gbdt", "--tag", "m"], "m"),
        (["--max-cost", "2", "-n", "1"], "a"),
        (["--name", "?", "--sort", "name"], "amz"),
    ]:
        assert [row["name"] for row in list_rows(workspace, *flags)] == list(expected)
    assert kensemble.sources("r.yaml", params={"depth": 4}).to_pandas()["params.depth"].tolist() == [4]


def test_sources_are_scored_in_label_units(workspace):
    rng = np.random.default_rng(0)
    y = rng.lognormal(3, 0.5, ROW_COUNT)
    pred = y * rng.lognormal(0, 0.2, ROW_COUNT)
    workspace.write_table("train.csv", id=IDS, y=y)
    log_predictions("model", pred)
    for normalizer in ("log1p", "rank"):
        [row] = list_rows(workspace, metric="rmsle", normalize=normalizer)
        assert row["score"] == pytest.approx(root_mean_squared_log_error(y, pred))


def test_prefixes_and_globs_select_teammates_models(workspace, task):
    _, preds = task
    for library, name, pred in zip(["mine", "mine", "ana"], ["lgbm", "net", "lgbm"], preds):
        log_predictions(name, pred, pred, library=library)
    keys = REGISTRY | {"library": {"me": "mine", "ana": "ana"}, "sample": "sample.csv"}
    assert list(workspace.build(keys)["segments"][0]["weights"]) == ["me/lgbm", "me/net", "ana/lgbm"]
    workspace.build(keys | {"sources": {"*/lgbm": 1, "me/lgbm": 3}})
    assert workspace.read_values("y") == pytest.approx((3 * preds[0] + preds[2]) / 4)
    assert "Did you mean 'me/net'?" in workspace.build_expecting_error(keys | {"sources": ["me/nett"]})
    assert "input" in workspace.run_expecting_error(
        "build", workspace.write_file("r.yaml", keys), "-o", "ana/lgbm/test.parquet"
    )


def test_logged_folds_are_the_default_folds(workspace, task):
    y, preds = task
    splits = list(KFold(3).split(y))
    log_predictions("a", preds[0], preds[0], folds=splits)
    log_predictions("b", preds[1], preds[1], folds=2 - np.arange(ROW_COUNT) // 100)
    ridge = {"use": "stacked", "model": "ridge", "params": {"alpha": 3}}
    record = workspace.build(REGISTRY | {"metric": "rmse", "sample": "sample.csv", "combine": ridge})
    expected = cross_val_predict(Ridge(3), preds[:2].T, y, cv=PredefinedSplit(np.arange(ROW_COUNT) // 100))
    assert record["score"]["held_out"] == pytest.approx(np.sqrt(np.mean((expected.clip(0, 1) - y) ** 2)), abs=1e-3)
    assert not any("folds differ" in note for note in record["notes"])
    log_predictions("c", preds[2], preds[2], folds=np.arange(ROW_COUNT) % 3)
    assert "c: folds differ" in " ".join(workspace.build(REGISTRY | {"sample": "sample.csv"})["notes"])


def test_different_model_of_the_same_name_needs_overwrite(workspace, task, monkeypatch, tmp_path):
    y, preds = task
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    log_predictions("model", preds[0], tags="first")
    before = read_tree("predictions")
    log_predictions("model", preds[0], tags="first")
    with pytest.raises(KensembleError, match="overwrite=True") as error:
        log_predictions("model", preds[1])
    assert read_tree("predictions") == before
    saved_directory = error.value.problems[-1].rpartition(" in ")[2]
    assert pd.read_parquet(Path(saved_directory, "oof.parquet")).iloc[:, 0].tolist() == preds[1].tolist()

    log_predictions("model", test=preds[0])
    assert list_rows(workspace)[0]["sides"] == ["oof", "test"]
    log_predictions("model", preds[1], overwrite=True)
    [row] = list_rows(workspace)
    assert (row["sides"], row["tags"], row["score"]) == (["oof"], [], pytest.approx(roc_auc_score(y, preds[1])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "../escape", "oof": [0.1, 0.2]}, "cannot name a model"),
        ({"name": "EXISTING", "oof": [0.1, 0.2]}, "differs only in case"),
        ({}, "give oof, test or both"),
        ({"oof": pd.DataFrame({"id": [1, 1], "p": [0.1, 0.2]})}, "1 duplicate id"),
        ({"oof": pd.DataFrame({"id": [1, 3], "p": [0.1, 0.2]})}, "other ids than 'existing'"),
        ({"oof": [0.1, 0.2, 0.3]}, "3 rows, against 2"),
        ({"oof": [0.1, np.inf]}, "NaN or infinite"),
        ({"test": [0.1, np.nan]}, "NaN or infinite"),
        ({"oof": np.ones((2, 3)), "test": np.ones((5, 2))}, "oof has 3 prediction columns and test has 2"),
        ({"oof": np.ones((2, 2, 2))}, "needs numbers shaped"),
        ({"oof": [0.1, 0.2], "folds": [0, 1, 0]}, "one fold for each of the 2"),
        ({"oof": [0.1, 0.2], "cost": -1}, "cost must be"),
    ],
)
def test_invalid_model_leaves_the_library_unchanged(workspace, monkeypatch, tmp_path, arguments, message):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    log_predictions("existing", pd.DataFrame({"id": [1, 2], "p": [0.5, 0.6]}))
    before = read_tree(".")
    with pytest.raises(KensembleError, match=message):
        log_predictions(**{"name": "model", **arguments})
    assert read_tree(".") == before


def test_parallel_jobs_keep_every_model_and_one_of_a_contested_name(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = (
        "import sys, kensemble; value = int(sys.argv[1])\n"
        "for index in range(5): kensemble.log_predictions(f'job{value}_{index}', [value, 0.5])\n"
        "kensemble.log_predictions('contested', [value, 0.5], [value, 0.5])"
    )
    jobs = [
        subprocess.Popen([sys.executable, "-c", script, str(value)], stderr=subprocess.DEVNULL) for value in range(3)
    ]
    statuses = [job.wait(120) for job in jobs]
    assert sorted(statuses) == [0, 1, 1]
    assert len(list(Path("predictions").glob("[!.]*"))) == 16
    for side in ("oof", "test"):
        assert pd.read_parquet(f"predictions/contested/{side}.parquet").iloc[0, 0] == statuses.index(0)


def test_model_survives_an_interrupted_overwrite(workspace, task, monkeypatch):
    y, preds = task
    log_predictions("model", preds[0])
    rename = Path.rename

    def interrupt_second_rename(path, target):
        if ".staging-" in str(path):
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupt_second_rename)
        log_predictions("model", preds[1], overwrite=True)
    assert list_rows(workspace)[0]["score"] == pytest.approx(roc_auc_score(y, preds[0]))


def test_format_1_fixture_opens_and_a_newer_format_is_refused(workspace, project_directory):
    shutil.copytree(project_directory / "tests/fixtures/library-1", "predictions")
    workspace.write_table("train.csv", id=["007", "008", "009", "010"], y=[0, 1, 1, 0])
    record = workspace.build(REGISTRY)
    assert record["score"]["held_out"] == 1
    assert (workspace.read_cells("id"), workspace.read_values("prediction")) == (["011", "012"], [0.375, 0.625])
    row = list_rows(workspace, "--tag", "gbdt")[0]
    assert (row["name"], row["params"], row["cost"]) == ("frame", {"depth": 6}, 42)

    manifest = Path("predictions/frame/model.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    assert "upgrade kensemble" in workspace.build_expecting_error(REGISTRY)
