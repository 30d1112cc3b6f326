"""`pick` and `runs plot`: held-out against public scores, the finals, and the simulated shake-up."""

import numpy as np
import pandas as pd
import pytest
from ledger_cases import write_competition
from scipy.stats import norm, spearmanr

import kensemble

REGISTRY_PATH = "registry.yaml"
OOF_ROW_COUNT = 400
SOURCE_NAMES = ("a", "b", "c")


def build_runs(workspace, keys, sources):
    return [workspace.build(keys | {"sources": source_keys}) for source_keys in sources]


def record_public_scores(workspace, runs, scores):
    for run, score in zip(runs, scores):
        workspace.run_successfully("runs", "score", REGISTRY_PATH, run["id"], score)


def test_plot_reports_rank_correlation_and_outliers(workspace):
    runs = build_runs(workspace, write_competition(workspace), ["a", "b", "c", ["a", "b"], ["a", "c"], ["b", "c"]])
    cv = np.array([run["score"]["held_out"] for run in runs])
    public = cv + 0.01 - np.array([0, 0, 0.3, 0, 0, 0])
    record_public_scores(workspace, runs, public)
    record = workspace.run_json("runs", "plot", REGISTRY_PATH)
    assert record["rank_correlation"] == pytest.approx(spearmanr(cv, public)[0])
    assert [point["id"] for point in record["points"] if point["outlier"]] == [runs[2]["id"]]
    assert "Rank correlation" in workspace.run_successfully("runs", "plot", REGISTRY_PATH, "--html", "cv.html")
    report = workspace.run_successfully("pick", REGISTRY_PATH, "--public-fraction", 0.5, "--html", "pick.html")
    assert "Finals:" in report
    assert "P(first private)" in report
    assert all(b"image/svg+xml" in (workspace.path / name).read_bytes() for name in ("cv.html", "pick.html"))


@pytest.mark.parametrize(("metric", "sign"), [("auc", 1), ("rmse", -1)])
def test_different_file_is_preferred_to_a_near_copy(workspace, metric, sign):
    rng = np.random.default_rng(0)
    best, other, worst = rng.random((3, 200))
    sources = {"best": best, "copy": best + rng.normal(0, 0.001, 200), "other": (best + other) / 2, "worst": worst}
    for name, values in sources.items():
        workspace.write_source(f"{name}.csv", values)
    runs = build_runs(workspace, {"metric": metric}, [f"{name}.csv" for name in sources])
    record_public_scores(workspace, runs, 0.8 - sign * np.array([0, 0.0005, 0.002, 0.03]))
    record = workspace.run_json("pick", REGISTRY_PATH, "--public-fraction", 0.2)
    assert record["finals"] == [runs[0]["id"], runs[2]["id"]]
    assert "too like" in record["reasons"][1]
    assert record["shake_up"] is None
    assert ["no shake-up" in line for line in record["notes"]] == [True]


def test_errors_name_the_missing_information(workspace):
    workspace.write_source("a.csv", [1, 2, 4])
    workspace.write_source("b.csv", [3, 2, 8])
    runs = build_runs(workspace, {}, ["a.csv", "b.csv"])
    assert "two different files" in workspace.run_expecting_error("pick", REGISTRY_PATH)
    record_public_scores(workspace, runs, [1, 2])
    assert "--better" in workspace.run_expecting_error("pick", REGISTRY_PATH)
    assert workspace.run_json("pick", REGISTRY_PATH, "--better", "lower")["candidates"][0]["public"] == 1
    for fraction in (0, 1, 20, "nan"):
        assert "between 0 and 1" in workspace.run_expecting_error("pick", REGISTRY_PATH, "--public-fraction", fraction)


def build_regression_runs(workspace, test_row_count, group_size=1, rmse_step=0.03):
    """Build a run of each source, whose files have different row orders; return the ids and the squared errors."""
    rng = np.random.default_rng(0)
    y = 10 * rng.normal(size=OOF_ROW_COUNT)
    ids = np.arange(OOF_ROW_COUNT)
    errors = rng.normal(size=(3, OOF_ROW_COUNT // group_size)).repeat(group_size, axis=1)
    errors *= (1 + rmse_step * np.arange(3)[:, None]) / np.sqrt((errors**2).mean(axis=1, keepdims=True))
    for name, source_errors in zip(SOURCE_NAMES, errors):
        frame = pd.DataFrame({"id": ids, "t": y + source_errors, "y": y, "group": ids // group_size})
        frame.iloc[rng.permutation(OOF_ROW_COUNT)].to_csv(f"oof_{name}.csv", index=False)
        pd.DataFrame({"t": 10 * rng.normal(size=test_row_count)}).to_csv(f"test_{name}.csv", index_label="id")
    keys = {"test": "test_{name}.csv", "oof": {"path": "oof_{name}.csv", "columns": "t"}, "metric": "rmse"}
    keys["labels"] = {"columns": "y"}
    if group_size > 1:
        keys["cv"] = {"group": "group"}
    return [run["id"] for run in build_runs(workspace, keys, SOURCE_NAMES)], errors**2


@pytest.mark.parametrize("group_size", [1, 10])
def test_shake_up_matches_an_independent_simulation(workspace, group_size):
    run_ids, squared_errors = build_regression_runs(workspace, 1000, group_size)
    record = workspace.run_json("pick", REGISTRY_PATH, "--public-fraction", 0.2)
    assert [candidate["id"] for candidate in record["candidates"]] == run_ids

    rng = np.random.default_rng(1)
    group_errors = squared_errors[:, ::group_size]
    public, private = (
        np.sqrt(rng.choice(group_errors, (4000, row_count // group_size), axis=1).mean(axis=2))
        for row_count in (200, 800)
    )
    for key, scores in [("chance_first_public", public), ("chance_first", private)]:
        expected = np.bincount(scores.argmin(axis=0), minlength=3) / 4000
        assert [candidate[key] for candidate in record["candidates"]] == pytest.approx(expected, abs=0.04)
    expected_noise = 1.96 * (public[1:] - public[0]).std(axis=1)
    assert [candidate["public_noise"] for candidate in record["candidates"][1:]] == pytest.approx(expected_noise, 0.08)
    expected_chance = (public.argmin(axis=0) == private.argmin(axis=0)).mean()
    assert record["shake_up"]["chance_same_leader"] == pytest.approx(expected_chance, abs=0.04)


def test_large_test_set_matches_the_normal_approximation(workspace):
    _, squared_errors = build_regression_runs(workspace, 200_000, rmse_step=0.002)
    (workspace.path / "oof_c.csv").unlink()
    second = kensemble.pick(REGISTRY_PATH, public_fraction=0.1).candidates[1]
    differences = squared_errors[1] - squared_errors[0]
    assert second.chance_first == pytest.approx(
        norm.sf(differences.mean() / differences.std() * 180_000**0.5), abs=0.05
    )
    assert second.public_noise == pytest.approx(1.96 * differences.std() / 2 / 20_000**0.5, rel=0.1)


def test_run_with_a_changed_oof_file_is_left_out(workspace):
    run_ids, _ = build_regression_runs(workspace, 100)
    pd.read_csv("oof_a.csv").eval("t = t + 0.1").to_csv("oof_a.csv", index=False)
    (workspace.path / "test_b.csv").unlink()  # the shake-up needs no test file
    record = workspace.run_json("pick", REGISTRY_PATH, "--public-fraction", 0.2)
    chances = [candidate["chance_first"] for candidate in record["candidates"]]
    assert chances[0] is None
    assert sum(chances[1:]) == pytest.approx(1)
    assert record["shake_up"]["reference"] == run_ids[1]
    assert f"run {run_ids[0]} is left out of the shake-up: oof_a.csv has changed" in record["notes"]


@pytest.mark.parametrize(
    ("task", "metric", "keys"),
    [
        ("binary", "auc", {"combine": "linear"}),
        ("binary", "f1", {"postprocess": "threshold"}),
        ("multiclass", "logloss", {"combine": "greedy"}),
    ],
)
def test_learned_runs_are_refitted_from_their_snapshots(workspace, task, metric, keys):
    keys = write_competition(workspace, task, metric=metric) | keys
    build_runs(workspace, keys, [["a", "b"], ["c"]])
    (workspace.path / REGISTRY_PATH).unlink()
    record = workspace.run_json("pick", ".", "--public-fraction", 0.5)
    assert sum(candidate["chance_first"] for candidate in record["candidates"]) == pytest.approx(1)
    assert record["shake_up"]["held_out_rows"] == 120
