"""Weights from public scores alone."""

import numpy as np
import pandas as pd
import pytest
from ledger_cases import write_competition
from scipy.optimize import nnls
from sklearn.metrics import roc_auc_score

import kensemble

METRICS = {
    "mse": lambda y, p: np.mean((y - p) ** 2),
    "rmse": lambda y, p: np.sqrt(np.mean((y - p) ** 2)),
    "rmsle": lambda y, p: np.sqrt(np.mean((np.log1p(y) - np.log1p(p)) ** 2)),
    "pearson": lambda y, p: np.corrcoef(y, p)[0, 1],
    "auc": roc_auc_score,
}
EXACT = {"use": "leaderboard", "public": 1, "shrink": 0}
PLUGIN = """
import math
from kensemble import LeaderboardFit, ScoreModel, combiner, metric

@metric(higher_is_better=False, score_model=ScoreModel("squared_error", lambda score: score**2, math.sqrt))
def root_error(y, pred):
    return math.sqrt(((y - pred) ** 2).mean())

@combiner(public_scores=True)
def inverse_error(leaderboard):
    return LeaderboardFit([1 / public.score for public in leaderboard.scores])
"""


def write_sources(workspace, row_count=2000):
    rng = np.random.default_rng(0)
    y = 20 + rng.normal(size=row_count)
    preds = y + rng.normal(size=(3, row_count)) * [[0.5], [0.8], [2]]
    for index, values in enumerate(preds):
        workspace.write_source(f"{index}.csv", values)
    return y, preds


def create_registry(metric, scores, combine="leaderboard"):
    sources = {f"{index}.csv": {} if score is None else {"lb": float(score)} for index, score in enumerate(scores)}
    return {"metric": metric, "combine": combine, "sources": sources}


def get_weights(record):
    return np.array(list(record["segments"][0]["weights"].values()))


@pytest.mark.parametrize("metric", ["mse", "rmse", "rmsle", "pearson"])
def test_exact_scores_give_the_best_weights_and_an_exact_forecast(workspace, metric):
    y, preds = write_sources(workspace)
    record = workspace.build(create_registry(metric, [METRICS[metric](y, p) for p in preds], EXACT))
    assert record["forecast"] == pytest.approx(METRICS[metric](y, np.array(workspace.read_values())), rel=1e-5)
    if metric == "pearson":
        best = nnls((preds.T - preds.mean(axis=1)), y - y.mean())[0]
    else:
        errors = np.log1p(preds) - np.log1p(y) if metric == "rmsle" else preds - y
        best = np.linalg.solve(errors @ errors.T, np.ones(3))
    assert get_weights(record) == pytest.approx(best / best.sum(), abs=1e-4)
    assert "fits the public split" in record["notes"][-1]
    workspace.run_successfully("freeze", "registry.yaml")
    workspace.run_successfully("apply", "frozen.json", "-o", "applied.csv")
    assert workspace.read_cells("t", "applied.csv") == workspace.read_cells("t")


def test_auc_blends_ranks_and_makes_no_forecast(workspace):
    y, preds = write_sources(workspace)
    workspace.write_source("1.csv", np.exp(preds[1] - 20))
    scores = [round(roc_auc_score(y > 20, p), 4) for p in preds]
    record = workspace.build(create_registry("auc", scores))
    assert record["forecast"] is None
    assert roc_auc_score(y > 20, workspace.read_values()) > max(scores) + 0.005


def test_shrinkage_keeps_near_duplicates_whose_scores_differ_by_rounding(workspace):
    y, preds = write_sources(workspace)
    workspace.write_source("1.csv", preds[0] + np.random.default_rng(1).normal(0, 0.01, len(y)))
    assert get_weights(workspace.build(create_registry("rmse", [0.5, 0.501], EXACT))).tolist() == [1, 0]
    workspace.run_successfully("runs", "restore", "registry.yaml")
    assert get_weights(workspace.build(create_registry("rmse", [0.5, 0.501]))).min() > 0.2


def test_past_run_score_replaces_a_missing_lb(workspace):
    y, preds = write_sources(workspace)
    scores = [METRICS["rmse"](y, p) for p in preds]
    expected = get_weights(workspace.build(create_registry("rmse", scores, EXACT)))
    incomplete_registry = create_registry("rmse", [*scores[:2], None], EXACT)
    assert "how good '2.csv' is" in workspace.build_expecting_error(incomplete_registry)
    workspace.build({"sources": {"0.csv": 1, "2.csv": 3}})
    workspace.run_successfully(
        "runs", "score", "registry.yaml", "last", METRICS["rmse"](y, np.array(workspace.read_values()))
    )
    assert get_weights(workspace.build(incomplete_registry)) == pytest.approx(expected, abs=1e-4)
    workspace.write_source("2.csv", preds[2] + 1)
    assert "how good '2.csv' is" in workspace.build_expecting_error(incomplete_registry)


def test_unsupported_registry_is_rejected_with_the_cause(workspace):
    write_sources(workspace, 10)
    segmented = {"segments": {"x": {"rows": [0, 5]}, "y": {"rows": [5, 10]}}}
    segmented["sources"] = {f"{index}.csv": {"lb": 0.8, "segment": name} for index, name in enumerate("xxy")}
    assert "one number over all of 'x', 'y'" in workspace.build_expecting_error(
        create_registry("pearson", []) | segmented
    )
    assert "must be one of" in workspace.build_expecting_error(create_registry("mae", [1, 2]))
    assert "not possible" in workspace.build_expecting_error(create_registry("auc", [91, 92]))
    assert "before it" in workspace.build_expecting_error(create_registry("rmse", [1, 2]) | {"normalize": "rank"})


def test_user_metric_with_score_model_gets_the_built_in_weights(workspace):
    y, preds = write_sources(workspace)
    workspace.write_file("mine.py", PLUGIN)
    scores = [round(METRICS["rmse"](y, pred), 4) for pred in preds]
    expected = workspace.build(create_registry("rmse", scores))
    actual = workspace.build(create_registry("root_error", scores), "--plugins", "mine.py")
    assert get_weights(actual).tolist() == get_weights(expected).tolist()
    assert actual["forecast"] == pytest.approx(expected["forecast"])


def test_user_combiner_gets_public_scores_and_can_be_frozen(workspace):
    _, preds = write_sources(workspace)
    workspace.write_file("mine.py", PLUGIN)
    workspace.build(create_registry("rmse", [1, 2, 4], "inverse_error"), "--plugins", "mine.py")
    assert workspace.read_values() == pytest.approx(np.average(preds, axis=0, weights=[4, 2, 1]))
    workspace.run_successfully("freeze", "registry.yaml", "--plugins", "mine.py")
    workspace.run_successfully("apply", "frozen.json", "--plugins", "mine.py", "-o", "applied.csv")
    assert workspace.read_cells("t", "applied.csv") == workspace.read_cells("t")


def test_past_run_that_is_not_a_weighted_mean_is_ignored(workspace):
    write_sources(workspace)
    workspace.build({"sources": ["0.csv", "2.csv"], "combine": "max"})
    workspace.run_successfully("runs", "score", "registry.yaml", "last", 1.5)
    assert "how good '2.csv' is" in workspace.build_expecting_error(create_registry("rmse", [0.5, 0.8, None]))


def test_leaderboard_is_rejected_outside_a_test_blend(workspace):
    keys = write_competition(workspace, "regression", metric="rmse") | {"combine": "leaderboard"}
    assert "reduce needs a fixed combiner" in workspace.build_expecting_error(keys | {"reduce": "leaderboard"})
    preds = np.random.default_rng(0).normal(size=(20, 2))
    with pytest.raises(kensemble.KensembleError, match="works only as the `combine`"):
        kensemble.BlendRegressor(combine="leaderboard").fit(preds, preds[:, 0]).predict(preds)


def load_real_predictions(real_data_directory, name):
    if name == "houseprices":
        preds = [np.load(path) for path in sorted(real_data_directory.glob("houseprices/oof/*_train.npy"))]
        return (
            "rmse",
            pd.read_csv(real_data_directory / "houseprices/train_process8.csv")["logSP"].to_numpy(),
            np.stack(preds),
        )
    pattern, key, label, scale, metric = {
        "melanoma": ("melanoma/oof/*", "image_name", "target", 1, "auc"),
        "pawpularity": ("pawpularity/oof/*", "Id", "Pawpularity", 100, "rmse"),
    }[name]
    frames = [
        pd.read_csv(path, usecols=[key, label, "pred"]).sort_values(key)
        for path in sorted(real_data_directory.glob(pattern))
    ]
    return metric, frames[0][label].to_numpy(), scale * np.stack([frame["pred"] for frame in frames])


def simulate_leaderboard(workspace, real_data_directory, name):
    """Return the mean gain over the best source on the other rows, and the forecast's mean error, both in percent."""
    metric, y, preds = load_real_predictions(real_data_directory, name)
    score = METRICS[metric]
    gains = []
    forecast_errors = []
    for index, values in enumerate(preds):
        workspace.write_source(f"{index}.csv", values)
    for seed in range(10):
        public = np.random.default_rng(seed).permutation(len(y)) < 0.3 * len(y)
        scores = np.round([score(y[public], p[public]) for p in preds], 4 if metric == "auc" else 5)
        forecast = workspace.build(create_registry(metric, scores))["forecast"]
        blend = np.array(workspace.read_values())
        single = preds[scores.argmax() if metric == "auc" else scores.argmin()]
        blend_loss, single_loss = (abs((metric == "auc") - score(y[~public], p[~public])) for p in (blend, single))
        gains.append(100 * (1 - blend_loss / single_loss))
        forecast_errors.append(100 * abs((forecast or np.nan) / score(y[public], blend[public]) - 1))
    return np.mean(gains), np.mean(forecast_errors)


def test_gain_on_melanoma(workspace, real_data_directory):
    assert simulate_leaderboard(workspace, real_data_directory, "melanoma")[0] >= 19


def test_gain_on_houseprices_and_the_forecast_of_rmse(workspace, real_data_directory):
    (gain, forecast_error), (_, other_forecast_error) = (
        simulate_leaderboard(workspace, real_data_directory, name) for name in ("houseprices", "pawpularity")
    )
    assert gain >= 2
    assert (forecast_error + other_forecast_error) / 2 <= 0.3
