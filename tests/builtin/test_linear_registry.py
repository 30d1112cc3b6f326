"""`linear` and its cross-validation through the command line: metadata, repeats, float32 storage and Dask."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss

from kensemble.pipeline import transform

OOF_ROW_COUNT = 3000
TEST_ROW_COUNT = 600
ROW_COUNT = OOF_ROW_COUNT + TEST_ROW_COUNT
OOF = slice(OOF_ROW_COUNT)
TEST = slice(OOF_ROW_COUNT, None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def write_library(preds, labels, **metadata):
    """Write `preds`, (sources, OOF and test rows), in the working directory, and return their registry."""
    rows = pl.DataFrame({"id": np.arange(ROW_COUNT), **metadata})
    rows.with_columns(t=labels)[OOF].write_csv("train.csv")
    rows[TEST].write_csv("index.csv")
    for index, values in enumerate(preds):
        source = rows.select("id").with_columns(t=values)
        source[OOF].write_csv(f"oof_m{index}.csv")
        source[TEST].write_csv(f"test_m{index}.csv")
    return {
        "oof": "oof_{name}.csv",
        "test": "test_{name}.csv",
        "index": "index.csv",
        "labels": {"path": "train.csv", "columns": "t"},
        "metric": "rmse",
        "sources": [f"m{index}" for index in range(len(preds))],
        "combine": "linear",
    }


def build_predictions(workspace, registry, **options):
    workspace.build(registry | {"combine": {"use": "linear", **options}})
    return np.array(workspace.read_values())


def create_site_sources(rng, site_ids):
    """Return a signal, and two sources of which the first is accurate at even sites and the second at odd ones."""
    signal = 2 * rng.normal(size=ROW_COUNT)
    noise_scales = np.where([site_ids % 2 == 0, site_ids % 2 == 1], 0.2, 2)
    return signal, signal + noise_scales * rng.normal(size=(2, ROW_COUNT))


@pytest.mark.parametrize("format_site", [int, "site {}".format], ids=["numbers", "text"])
def test_per_fits_each_group_and_gives_unseen_groups_the_overall_weights(workspace, rng, format_site):
    site_ids = np.arange(ROW_COUNT) % 4
    site_ids[-100:] = 10
    signal, preds = create_site_sources(rng, site_ids)
    labels = signal + 0.3 * rng.normal(size=ROW_COUNT)
    sites = [*map(format_site, site_ids[:-50]), *[None] * 50]
    registry = write_library(preds, labels, site=sites)
    overall = build_predictions(workspace, registry)
    by_site = build_predictions(workspace, registry, per="site")

    np.testing.assert_allclose(by_site[-100:], overall[-100:], atol=1e-12)
    for site in range(4):
        is_site = site_ids == site
        expected = LinearRegression(positive=True).fit(preds.T[OOF][is_site[OOF]], labels[OOF][is_site[OOF]])
        np.testing.assert_allclose(by_site[is_site[TEST]], expected.predict(preds.T[TEST][is_site[TEST]]), atol=0.06)


def test_per_shrinks_small_groups_and_lowers_the_log_loss(workspace, rng):
    site_ids = np.arange(ROW_COUNT) % 60
    signal, logits = create_site_sources(rng, site_ids)
    labels = (rng.random(ROW_COUNT) < expit(signal + rng.normal(size=60)[site_ids])).astype(int)
    registry = write_library(expit(logits), labels, site=site_ids) | {"metric": "logloss"}
    overall_loss = log_loss(labels[TEST], build_predictions(workspace, registry))
    assert log_loss(labels[TEST], build_predictions(workspace, registry, per="site")) < 0.95 * overall_loss


def test_per_keeps_the_overall_weights_if_the_groups_do_not_differ(workspace, rng):
    signal, preds = create_site_sources(rng, np.arange(ROW_COUNT))
    site_ids = rng.integers(30, size=ROW_COUNT)
    registry = write_library(preds, signal + rng.normal(size=ROW_COUNT), site=site_ids)
    expected = build_predictions(workspace, registry)
    np.testing.assert_allclose(build_predictions(workspace, registry, per="site"), expected, atol=1e-12)


def test_metadata_features_match_least_squares(workspace, rng):
    signal, preds = create_site_sources(rng, np.arange(ROW_COUNT))
    age = rng.normal(50, 10, ROW_COUNT)
    is_urban = rng.random(ROW_COUNT) < 0.3
    labels = signal + 0.1 * age + is_urban + rng.normal(size=ROW_COUNT)
    registry = write_library(preds, labels, age=age, area=np.where(is_urban, "urban", "rural"))
    features = np.column_stack([preds.T, age, is_urban])
    expected = LinearRegression().fit(features[OOF], labels[OOF]).predict(features[TEST])
    actual = build_predictions(workspace, registry, features=["age", "area"], penalty=0)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_group_features_average_the_noise_within_a_group(workspace, rng):
    patient_ids = np.arange(ROW_COUNT) // 10
    signal = rng.normal(size=ROW_COUNT)[patient_ids]
    labels = signal + 0.3 * rng.normal(size=ROW_COUNT)
    registry = write_library(signal + rng.normal(size=(2, ROW_COUNT)), labels, patient=patient_ids)
    registry["cv"] = {"group": "patient"}
    plain_error = np.std(build_predictions(workspace, registry) - labels[TEST])
    assert np.std(build_predictions(workspace, registry, group_features="patient") - labels[TEST]) < 0.7 * plain_error


def test_frozen_groups_and_features_reproduce_the_build(workspace, rng):
    site_ids = np.arange(ROW_COUNT) % 4
    signal, preds = create_site_sources(rng, site_ids)
    age = rng.normal(size=ROW_COUNT)
    registry = write_library(preds, signal + age, site=[f"s{site}" for site in site_ids], age=age)
    build_predictions(workspace, registry, per="site", features=["age"], group_features="site")
    workspace.run_successfully("freeze", "registry.yaml")
    workspace.run_successfully("apply", "frozen.json", "-o", "applied.csv")
    assert workspace.read_cells("t", "applied.csv") == workspace.read_cells("t")


def test_plugin_metric_with_an_objective_gets_the_fit_of_the_builtin(workspace, rng):
    signal, preds = create_site_sources(rng, np.arange(ROW_COUNT))
    registry = write_library(preds, signal + rng.lognormal(size=ROW_COUNT))
    workspace.write_file(
        "my_metric.py",
        """
        from kensemble import Objective, metric

        @metric(higher_is_better=False, objective=Objective(quantile=0.5))
        def absolute_error(y, pred):
            return abs(y - pred).mean()
        """,
    )
    actual = build_predictions(workspace, registry | {"plugins": "my_metric.py", "metric": "absolute_error"})
    np.testing.assert_array_equal(actual, build_predictions(workspace, registry | {"metric": "mae"}))
    assert np.mean(build_predictions(workspace, registry) - actual) > 0.3


def test_repeats_average_the_scores_of_consecutive_seeds(workspace, rng):
    signal, preds = create_site_sources(rng, np.arange(ROW_COUNT))
    registry = write_library(preds, signal) | {"combine": {"use": "linear", "penalty": 0}}
    scores = [workspace.build(registry | {"cv": {"seed": seed}})["score"]["held_out"] for seed in (4, 5, 6)]
    repeated = workspace.build(registry | {"cv": {"seed": 4, "repeats": 3}})["score"]["held_out"]
    assert len(set(scores)) == 3
    assert repeated == pytest.approx(np.mean(scores), rel=1e-6)
    assert repeated != pytest.approx(scores[0], rel=1e-6)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_float32_storage_keeps_the_predictions(workspace, rng, monkeypatch, offset):
    signal, preds = create_site_sources(rng, np.arange(ROW_COUNT))
    registry = write_library(preds + np.array([[0], [offset]]), signal)
    registry |= {"keep_outliers": True}
    expected = build_predictions(workspace, registry)
    monkeypatch.setattr(transform, "_MIN_FLOAT32_VALUE_COUNT", 0)
    actual = build_predictions(workspace, registry)
    assert not np.array_equal(actual, expected)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_dask_workers_fit_the_folds_of_a_plugin_file_and_of_linear(workspace, rng):
    distributed = pytest.importorskip("distributed")
    signal, preds = create_site_sources(rng, np.arange(ROW_COUNT))
    registry = write_library(preds, signal) | {"plugins": "my_combiner.py"}
    workspace.write_file(
        "my_combiner.py",
        f"""
        import os
        import numpy as np
        from kensemble import combiner

        @combiner(learned=True)
        def least_squares(training):
            with open({str(workspace.path / "process_ids.txt")!r}, "a") as file:
                print(os.getpid(), file=file)
            weights = np.linalg.lstsq(training.preds.T, training.truth.y)[0]
            return lambda preds: weights @ preds
        """,
    )
    with distributed.LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        for combine in ("linear", "least_squares"):
            expected = workspace.build(registry | {"combine": combine})
            actual = workspace.build(registry | {"combine": combine}, "--dask", cluster.scheduler_address)
            assert actual["score"] == expected["score"]
        worker_process_id = str(cluster.workers[0].pid)
    assert (workspace.path / "process_ids.txt").read_text().split().count(worker_process_id) == 5


def test_malformed_dask_address_is_rejected(workspace):
    pytest.importorskip("distributed")
    assert "cannot connect to the Dask scheduler" in workspace.run_expecting_error("build", "r.yaml", "--dask", "x://:")
