"""Sources on different scales, sentinels and inverted sources are rejected; their valid near misses build."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import rankdata

ROW_COUNT = 600
RNG = np.random.default_rng(3)
SIGNAL, NOISE, OTHER_NOISE, UNIFORM = *RNG.normal(size=(3, ROW_COUNT)), RNG.random(ROW_COUNT)
LOGITS = 2 * SIGNAL + NOISE
OTHER_LOGITS = 2 * SIGNAL + OTHER_NOISE
PROBABILITIES = expit(LOGITS)
OTHER_PROBABILITIES = expit(OTHER_LOGITS)
LABELS = 1 * (expit(2 * SIGNAL) > UNIFORM)
COUNTS = np.exp(1.7 + 0.3 * LOGITS)
OTHER_COUNTS = np.exp(1.7 + 0.3 * OTHER_LOGITS)
RANKS = rankdata(LOGITS) / ROW_COUNT
UNLABELED = {"sources": ["a", "b"], "test": "{name}.csv"}
LABELED = UNLABELED | {"oof": "{name}_oof.csv", "labels": {"path": "train.csv", "columns": "t"}, "metric": "auc"}
RANK_PLUGINS = """
    from scipy.stats import rankdata
    from kensemble import combiner, metric, normalizer

    @normalizer
    def own_rank(x):
        return rankdata(x)

    @combiner(scale_invariant=True)
    def rank_mean(preds, weights):
        return rankdata(preds, axis=1).mean(axis=0)

    @metric(higher_is_better=True, takes="order")
    def risk(y, pred):
        return pred[y == 0].mean() - pred[y == 1].mean()
"""


def write_sources(workspace, a, b, labels=LABELS):
    workspace.write_source("train.csv", labels)
    for name, values in {"a": a, "b": b}.items():
        workspace.write_source(f"{name}.csv", values)
        workspace.write_source(f"{name}_oof.csv", values)


def replace_row(values, value):
    return np.where(np.arange(len(values)) == 77, value, values)


DIFFERENT_SCALES = {
    "percent": (PROBABILITIES, 100 * OTHER_PROBABILITIES),
    "rare percent": (expit(LOGITS - 6), 100 * expit(OTHER_LOGITS - 6)),
    "logits": (PROBABILITIES, OTHER_LOGITS),
    "positive logits": (expit(LOGITS / 3 + 3), OTHER_LOGITS / 3 + 3),
    "log probabilities": (PROBABILITIES, np.log(OTHER_PROBABILITIES)),
    "log counts": (COUNTS, np.log1p(OTHER_COUNTS)),
    "log prices": (1e4 * COUNTS, np.log(1e4 * OTHER_COUNTS)),
    "ranks and rare probabilities": (RANKS, expit(OTHER_LOGITS - 5)),
    "ranks and grades": (RANKS, 3 + OTHER_LOGITS / 3),
    "integer ranks": (rankdata(LOGITS), OTHER_PROBABILITIES),
    "thousands": (COUNTS, 1000 * OTHER_COUNTS),
    "returns in percent": (LOGITS / 100, OTHER_LOGITS),
}


@pytest.mark.parametrize("case", DIFFERENT_SCALES)
def test_sources_on_different_scales_are_rejected(workspace, case):
    write_sources(workspace, *DIFFERENT_SCALES[case])
    message = workspace.build_expecting_error(UNLABELED)
    assert "a.csv" in message and "b.csv" in message
    assert message.rstrip().endswith("--skip-check source_scale")


@pytest.mark.parametrize("case", DIFFERENT_SCALES)
def test_test_file_on_another_scale_than_oof_is_rejected(workspace, case):
    oof, test = DIFFERENT_SCALES[case]
    write_sources(workspace, oof, oof + oof.std() * NOISE / 100)
    workspace.write_source("a.csv", test)
    message = workspace.build_expecting_error(LABELED | {"combine": "linear"})
    assert "a.csv" in message and "a_oof.csv" in message
    assert message.rstrip().endswith("test_scale")


SAME_SCALES = {
    "weak classifier": (PROBABILITIES, 0.5 + NOISE / 100),
    "class weights": (expit(LOGITS / 2 - 7), OTHER_PROBABILITIES),
    "hard labels": (LABELS, OTHER_PROBABILITIES),
    "ridge on binary labels": (PROBABILITIES, 0.5 + OTHER_LOGITS / 7),
    "random beside rare": (UNIFORM, expit(LOGITS - 5)),
    "shrunk regressor": (LOGITS, OTHER_LOGITS / 20),
    "shrunk into the unit interval": (LOGITS + 0.5, 0.5 + OTHER_LOGITS / 50),
    "noise around zero": (LOGITS, OTHER_NOISE / 1000),
    "nearly constant baseline": (COUNTS, 6.5 + NOISE / 1000),
    "median beside mean": (COUNTS, OTHER_COUNTS * (LOGITS > 1) / 1.5),
    "signed labels": (2 * LABELS - 1, np.tanh(LOGITS).round(2)),
}


@pytest.mark.parametrize("case", SAME_SCALES)
def test_different_calibration_is_not_a_different_scale(workspace, case):
    a, b = SAME_SCALES[case]
    write_sources(workspace, a, b)
    workspace.build(UNLABELED)
    np.testing.assert_allclose(workspace.read_values(), (a + b) / 2, atol=1e-12)


@pytest.mark.parametrize(
    "keys",
    [
        {"normalize": "zscore"},
        {"normalize": "own_rank"},
        {"combine": "rank_mean"},
        {"combine": "linear"},
        {"sources": {"a": {}, "b": {"normalize": "sigmoid"}}},
    ],
)
def test_step_that_removes_the_scale_is_accepted(workspace, keys):
    write_sources(workspace, PROBABILITIES, OTHER_LOGITS)
    workspace.write_file("steps.py", RANK_PLUGINS)
    assert workspace.build(LABELED | {"plugins": "steps.py"} | keys)["score"]["held_out"] > 0.8


@pytest.mark.parametrize(
    "keys", [{"normalize": "sigmoid"}, {"combine": "greedy"}, {"sources": {"a": {"normalize": "rank"}, "b": {}}}]
)
def test_step_that_keeps_the_scale_is_rejected(workspace, keys):
    write_sources(workspace, PROBABILITIES, OTHER_LOGITS)
    assert "source_scale" in workspace.build_expecting_error(LABELED | keys)


@pytest.mark.parametrize(("oof", "test"), [(COUNTS, 4 * COUNTS), (0.5 + LOGITS / 20, 1.5 + LOGITS / 20)])
def test_growth_from_oof_to_test_is_accepted(workspace, oof, test):
    write_sources(workspace, oof, oof, labels=oof * (1 + NOISE / 20))
    workspace.write_source("a.csv", test)
    workspace.write_source("b.csv", test)
    workspace.build(LABELED | {"metric": "rmse"})
    np.testing.assert_allclose(workspace.read_values(), test)


def test_rejection_does_not_depend_on_block_size_or_cache(workspace, monkeypatch):
    write_sources(workspace, np.tile(PROBABILITIES, 20), np.tile(100 * OTHER_PROBABILITIES, 20))
    registry = UNLABELED | {"normalize": "power"}
    monkeypatch.setenv("KENSEMBLE_CACHE_MIN_MB", "0")
    messages = {workspace.build_expecting_error(registry), workspace.build_expecting_error(registry)}
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "700")
    assert messages == {workspace.build_expecting_error(registry, "--no-cache")}


@pytest.mark.parametrize("registry", [UNLABELED, LABELED])
def test_apply_rejects_files_on_another_scale_than_at_freeze_time(workspace, registry):
    write_sources(workspace, PROBABILITIES, OTHER_PROBABILITIES)
    workspace.run_successfully("freeze", workspace.write_file("registry.yaml", registry))
    write_sources(workspace, OTHER_PROBABILITIES, PROBABILITIES)
    workspace.run_successfully("apply", "frozen.json")
    write_sources(workspace, LOGITS, OTHER_LOGITS)
    assert "test_scale" in workspace.run_expecting_error("apply", "frozen.json")
    workspace.run_successfully("apply", "frozen.json", "--skip-check", "test_scale")


@pytest.mark.parametrize(
    ("values", "sentinel"), [(PROBABILITIES, -1), (PROBABILITIES, 99), (1000 * COUNTS, -9999), (LOGITS, -999)]
)
def test_sentinel_is_rejected_unless_the_combiner_is_robust(workspace, values, sentinel):
    write_sources(workspace, values, replace_row(values, sentinel))
    message = workspace.build_expecting_error(UNLABELED | {"normalize": "rank"})
    assert f"(b.csv) holds {sentinel}," in message and "sentinel_values" in message
    workspace.build(UNLABELED | {"combine": "median"})


@pytest.mark.parametrize(("values", "value"), [(PROBABILITIES, -0.02), (LOGITS.clip(-1, 1), -1), (10 * COUNTS, 999)])
def test_plausible_extreme_is_not_a_sentinel(workspace, values, value):
    write_sources(workspace, values, replace_row(values, value))
    workspace.build(UNLABELED)
    assert workspace.read_values()[77] == pytest.approx((values[77] + value) / 2)


@pytest.mark.parametrize("command", ["build", "check", "compare", "freeze"])
def test_inverted_source_is_rejected(workspace, command):
    write_sources(workspace, PROBABILITIES, 1 - OTHER_PROBABILITIES)
    message = workspace.run_expecting_error(command, workspace.write_file("registry.yaml", LABELED))
    assert "b_oof.csv" in message and "worse_than_chance" in message


def test_inverted_source_is_rejected_with_rare_positives(workspace):
    write_sources(workspace, PROBABILITIES, 1 - OTHER_PROBABILITIES, labels=1 * (SIGNAL > 2))
    assert "worse_than_chance" in workspace.build_expecting_error(LABELED)


@pytest.mark.parametrize(
    "keys",
    [{"normalize": {"use": "scale", "by": -1}}, {"postprocess": {"use": "scale", "by": -1}}, {"metric": "risk"}],
)
def test_deliberately_inverted_sources_are_accepted(workspace, keys):
    write_sources(workspace, -LOGITS, -OTHER_LOGITS)
    workspace.write_file("steps.py", RANK_PLUGINS)
    assert workspace.build(LABELED | {"plugins": "steps.py"} | keys)["score"]["held_out"] > 0.8


@pytest.mark.parametrize("combine", ["mean", "auto"])
@pytest.mark.parametrize("metric", ["auc", "logloss", "rmse"])
def test_uninformative_sources_are_accepted(workspace, combine, metric):
    write_sources(workspace, expit(NOISE), expit(OTHER_NOISE))
    assert workspace.build(LABELED | {"combine": combine, "metric": metric})["summary"]["rows"] == ROW_COUNT
