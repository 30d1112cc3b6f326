"""Reproduce competitors' published blends and scores from their prediction files."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

SIX_MODELS = ["128_ef6_11", "192_ef6_11", "256_ef6_11", "384_ef6_11", "512_ef6_11", "768_ef5_11"]
TEN_MODELS = ["192_ef6_11", "256_ef6_11", "384_ef6_*", "512_ef5_0*", "512_ef6_11", "768_ef5_01", "768_ef5_11"]
MELANOMA_REGISTRY = {"test": "sub/submission_{name}.csv"}
RANK_OVER_MAX_PLUGIN = """
    from scipy.stats import rankdata
    from kensemble import normalizer

    @normalizer
    def rank_over_max(x):
        return rankdata(x) / rankdata(x).max()
"""


def assert_predictions_close(expected_path, actual_path="submission.csv", atol=0.0, rtol=0.0):
    """Compare the last columns of two CSV files, aligned by id."""
    actual = pd.read_csv(actual_path, index_col=0).iloc[:, -1]
    expected = pd.read_csv(expected_path, index_col=0).iloc[:, -1]
    assert len(actual) == len(expected)
    np.testing.assert_allclose(actual, expected.loc[actual.index], atol=atol, rtol=rtol)


@pytest.fixture
def run_comparison(workspace, real_data_directory):
    """A function that runs `compare` on a competition's files and returns the rows by candidate name."""

    def run_compare(competition, registry, only="mean"):
        path = workspace.write_file("r.yaml", registry | {"root": str(real_data_directory / competition)})
        return {row["name"]: row for row in workspace.run_json("compare", path, "--only", only)["rows"]}

    return run_compare


@pytest.mark.parametrize(("file_suffix", "sources"), [("1", SIX_MODELS), ("10m", TEN_MODELS)])
@pytest.mark.parametrize(("method", "steps"), [("avg", "max"), ("pow", ["power", "max"]), ("rank", "rank_over_max")])
def test_melanoma_subset_blends_match_published_files(
    workspace, real_data_directory, file_suffix, sources, method, steps
):
    workspace.write_file("p.py", RANK_OVER_MAX_PLUGIN)
    workspace.build(
        MELANOMA_REGISTRY
        | {"root": str(real_data_directory / "melanoma"), "sources": sources, "normalize": steps, "plugins": "p.py"}
    )
    assert_predictions_close(
        real_data_directory / f"melanoma/expected/submission_{method}_{file_suffix}.csv", atol=1e-12
    )


def test_melanoma_full_blend_matches_published_file(workspace, real_data_directory):
    workspace.build(
        MELANOMA_REGISTRY | {"root": str(real_data_directory / "melanoma"), "sources": "*_ef*", "normalize": "max"}
    )
    assert_predictions_close(real_data_directory / "melanoma/expected/submission_avg_all_models.csv", atol=1e-12)


def test_melanoma_scores_match_reference_values(run_comparison):
    registry = MELANOMA_REGISTRY | {"oof": "oof/oof_{name}.csv", "labels": "target", "metric": "auc", "sources": "*"}
    rows = run_comparison("melanoma", registry, "mean,rank mean")
    assert rows["best single"]["in_sample"] == approx(0.933236, abs=1e-6)
    assert rows["mean"]["held_out"] == approx(0.939367, abs=1e-6)
    assert rows["rank mean"]["held_out"] == approx(0.94060, abs=1e-5)


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("avg", {}),
        ("geomean", {"combine": "gmean"}),
    ],
)
def test_mlwave_means_match_published_files(workspace, real_data_directory, method, keys):
    workspace.build({"root": str(real_data_directory / "mlwave"), "sources": "sub/method*.csv"} | keys)
    assert_predictions_close(real_data_directory / f"mlwave/expected/kaggle_{method}.csv", atol=5e-7)


def test_pawpularity_score_and_oof_match_published_values(workspace, real_data_directory):
    registry = {
        "root": str(real_data_directory / "pawpularity"),
        "sample": "sample_submission.csv",
        "oof": {"path": "oof/{name}.csv.gz", "columns": "pred"},
        "test": {"path": "sub/{name}.csv", "draws": "pred_fold*"},
        "labels": "Pawpularity",
        "metric": "rmse",
        "sources": "v*",
        "normalize": {"use": "scale", "by": 100},
    }
    assert workspace.build(registry)["score"]["held_out"] == approx(17.195449, abs=1e-6)
    overrides = {"sources": {"v*": {}, "v65": {"enabled": False}}, "normalize": "none", "labels": "target"}
    workspace.build(registry | overrides, "--save-oof", "oof.csv")
    assert_predictions_close(real_data_directory / "pawpularity/expected/oof_amean.csv", "oof.csv", atol=1e-7)


def test_houseprices_ridge_stack_matches_published_file(workspace, real_data_directory):
    workspace.build(
        {
            "root": str(real_data_directory / "houseprices"),
            "sample": "sub/sample_submission.csv",
            "oof": "oof/{name}_oof_train.npy",
            "test": "oof/{name}_oof_test.npy",
            "labels": {"path": "train_process8.csv", "columns": "logSP"},
            "metric": "rmse",
            "sources": "*",
            "combine": {"use": "stacked", "model": "ridge", "params": {"alpha": 0.1}},
            "output": {"transform": "expm1"},
        }
    )
    assert_predictions_close(real_data_directory / "houseprices/expected/stacking_submission.csv", rtol=1e-8)


def test_houseprices_extreme_outliers_are_rejected(workspace, real_data_directory):
    error = workspace.build_expecting_error(
        {"root": str(real_data_directory / "houseprices/sub"), "sample": "sample_submission.csv", "sources": "*.csv"}
    )
    assert error.count("far outside") == 4
    assert "2.72e+195" in error


def test_hms_kl_divergence_matches_reference_value(run_comparison):
    registry = {
        "id": ["eeg_id", "eeg_sub_id"],
        "oof": {"path": "oof/{name}.csv", "columns": "*_prediction"},
        "labels": {"columns": "*_vote"},
        "cv": {"path": "folds.csv", "column": "fold*"},
        "metric": "kl",
        "sources": "*",
    }
    assert run_comparison("hms", registry)["mean"]["held_out"] == approx(0.606638, abs=1e-6)


def test_mallorn_thresholded_blend_matches_published_file(workspace, real_data_directory):
    record = workspace.build(
        {
            "root": str(real_data_directory / "mallorn"),
            "oof": "oof/oof_{name}.csv",
            "test": "sub/pred_{name}.csv",
            "labels": "target",
            "metric": "f1",
            "sources": {"catboost": 0.2, "lgbm": 0.1, "xgb": 0.7},
            "postprocess": {"use": "threshold", "at": 0.55},
        }
    )
    assert record["score"]["held_out"] == approx(0.44937, abs=1e-5)
    assert_predictions_close(real_data_directory / "mallorn/expected/submission_ensemble_optimized.csv")


def test_essays_auto_beats_best_single_and_mean(run_comparison):
    rows = run_comparison(
        "essays", {"oof": "oof/{name}/*.csv", "labels": "score", "metric": "qwk", "sources": "*"}, "mean,auto"
    )
    assert rows["auto"]["held_out"] > rows["best single"]["held_out"] > rows["mean"]["held_out"] > 0.75


def test_mayo_blends_beat_best_single(run_comparison):
    registry = {
        "oof": "oof/{name}.csv",
        "labels": {"path": "train.csv", "columns": "label", "positive": "LAA"},
        "cv": {"group": "patient_id"},
        "metric": "logloss",
        "sources": "*",
    }
    rows = run_comparison("mayo", registry, "mean,greedy")
    assert rows["greedy"]["in_sample"] < rows["mean"]["held_out"] < rows["best single"]["held_out"]
