"""The written values are on the scale that the metric scores."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit
from scipy.stats import spearmanr
from sklearn import metrics

import kensemble

ROW_COUNT = 240
CASE_COUNT = int(os.environ.get("SCALE_CASE_COUNT", "60"))
PLUGINS = """
import numpy as np
from kensemble import Scale, combiner, normalizer, postprocessor

@normalizer
def own_log(x):
    return np.log(1 + x)

@postprocessor
def own_exp(pred):
    return np.exp(pred) - 1

@postprocessor
def own_clipped_exp(pred):
    return np.expm1(pred).clip(1, 1000)

@postprocessor
def own_sigmoid(pred):
    return 1 / (1 + np.exp(-pred))

@normalizer(form="values", scale=Scale.POWER, inverse="cube")
def cube_root(x):
    return np.cbrt(x)

@postprocessor
def cube(pred):
    return pred**3

@combiner(learned=True)
def own_best(training):
    index = np.argmin([training.truth.loss(source) for source in training.preds])
    return lambda preds: preds[index]

@combiner(learned=True)
def own_regression(training):
    slope, intercept = np.polyfit(training.preds.mean(axis=0), training.truth.y, 1)
    return lambda preds: slope * preds.mean(axis=0) + intercept
"""
ORACLES = {
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
    "rmsle": metrics.root_mean_squared_log_error,  # raises on a negative prediction
    "spearman": lambda labels, values: spearmanr(labels, values).statistic,
    "logloss": lambda labels, values: metrics.log_loss(labels, clip_probabilities(values)),
    "brier": lambda labels, values: np.mean((labels - values) ** 2),
    "auc": metrics.roc_auc_score,
    "f1": lambda labels, values: metrics.f1_score(labels, values >= 0.5),
}


def clip_probabilities(values):
    assert 0 <= values.min() <= values.max() <= 1
    return values.clip(1e-15, 1 - 1e-15)


def write_task(workspace, task, seed=0):
    """Write labels and two sources whose test rows equal their OOF rows; return the labels and the sources."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(0, 1, ROW_COUNT)
    noisy = signal + rng.normal(0, [[0.15], [0.3]], (2, ROW_COUNT))
    if task == "binary":
        labels = 1 * (rng.random(ROW_COUNT) < expit(2 * signal))
        sources = expit(2 * noisy)
    else:
        labels = np.exp(4 + signal / 2)
        sources = np.exp(4 + noisy / 2)
    write_files(workspace, labels, sources)
    return labels, sources


def write_files(workspace, labels, sources):
    workspace.write_table("train.csv", id=range(len(labels)), y=labels, kind=np.resize(["p", "q"], len(labels)))
    workspace.write_file("steps.py", PLUGINS)
    for name, values in zip("ab", sources):
        workspace.write_source(f"{name}_oof.csv", values)
        workspace.write_source(f"{name}_test.csv", values)


def make_registry(has_labels=True, **keys):
    registry = {"sources": ["a", "b"], "test": "{name}_test.csv", "plugins": "steps.py"}
    if has_labels:
        registry |= {"oof": "{name}_oof.csv", "labels": {"path": "train.csv", "columns": "y"}}
    return registry | keys


def draw_case(seed):
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    task = choose("price", "binary")
    if task == "price":
        metric = choose("rmse", "rmsle", "mae", "spearman")
        normalize, inverse = choose(
            ([], []),
            (["log1p"], ["expm1"]),
            (["log1p"], ["own_exp"]),
            (["own_log"], ["own_exp"]),
            (["own_log"], ["expm1"]),
            (["cube_root"], ["cube"]),
            ([{"use": "power", "p": 0.5}], [{"use": "power", "p": 2}]),
            ([{"use": "scale", "by": 0.01}], [{"use": "scale", "by": 100}]),
            (["log1p", {"use": "scale", "by": 4}], [{"use": "scale", "by": 0.25}, "expm1"]),
            ([choose("rank", "zscore", "minmax")], []),
        )
        other = choose([], [], [{"use": "clip", "low": 0}], [{"use": "round", "digits": 2}], ["isotonic"])
    else:
        metric = choose("logloss", "brier", "auc", "f1")
        normalize, inverse = choose(
            ([], []), (["logit"], ["sigmoid"]), (["logit"], ["own_sigmoid"]), ([choose("rank", "rankgauss")], [])
        )
        other = choose([], [], ["temperature"], ["isotonic"], ["threshold"] if metric == "f1" else [])
    postprocess, transform = choose(
        (other, []), (inverse + other, []), (other + inverse, []), (other, inverse), (inverse + other, inverse)
    )
    combine = choose("mean", "median", "best", "greedy", "linear", "auto", "own_best", "own_regression")
    output = {"transform": transform} | choose({}, {}, {"digits": 2})
    return task, make_registry(
        metric=metric, normalize=normalize, combine=combine, postprocess=postprocess, output=output
    )


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_written_file_has_the_in_sample_score(workspace, seed):
    task, registry = draw_case(seed)
    labels, sources = write_task(workspace, task, seed)
    try:
        result = kensemble.build(workspace.write_file("registry.yaml", registry))
    except kensemble.KensembleError:
        has_no_inverse = any(
            name in registry["normalize"] for name in ("rank", "rankgauss", "zscore", "minmax", "own_log")
        )
        is_undecided = registry["metric"] == "f1" and "threshold" not in registry["postprocess"]
        is_unbounded = registry["combine"] == "own_regression"  # its line leaves the range of the labels
        assert has_no_inverse or is_undecided or is_unbounded, json.dumps(registry)
        return
    written = np.array(workspace.read_values())
    score = ORACLES[registry["metric"]](labels, written)
    assert score == approx(result.score.in_sample, rel=1e-6), json.dumps(registry)
    if task == "price" and registry["metric"] != "spearman":
        assert np.median(written) == approx(np.median(sources), rel=0.25), json.dumps(registry)


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"postprocess": "expm1"},
        {"postprocess": "own_exp"},
        {"postprocess": "own_clipped_exp"},
        {"output": {"transform": "expm1"}},
        {"output": {"transform": "own_exp"}},
        {"postprocess": "expm1", "output": {"transform": "own_exp"}},
        {"normalize": [], "sources": {"a": {"normalize": "log1p"}, "b": {"normalize": "log1p"}}},
    ],
)
def test_inverse_runs_once_in_build_restore_and_apply(workspace, keys, has_labels):
    _, sources = write_task(workspace, "price")
    expected = np.expm1(np.log1p(sources).mean(axis=0))
    record = workspace.build(make_registry(has_labels, metric="rmsle", normalize="log1p") | keys)
    assert workspace.read_values() == approx(expected)
    workspace.run_successfully("runs", "restore", "registry.yaml", record["id"], "-o", "restored.csv")
    workspace.run_successfully("freeze", "registry.yaml", "-o", "frozen.json")
    workspace.run_successfully("apply", "frozen.json", "--plugins", "steps.py", "-o", "applied.csv")
    assert (
        workspace.read_values(name="restored.csv")
        == workspace.read_values(name="applied.csv")
        == workspace.read_values()
    )


@pytest.mark.parametrize(
    "keys", [{}, {"output": {"transform": "expm1"}}, {"normalize": "own_log", "output": {"transform": "own_exp"}}]
)
def test_nested_registry_is_in_label_units(workspace, keys):
    _, sources = write_task(workspace, "price")
    workspace.write_file("inner.yaml", make_registry(metric="rmsle", normalize="log1p") | keys)
    labels = {"path": "train.csv", "columns": "y"}
    workspace.build({"sources": {"inner": {"registry": "inner.yaml"}}, "labels": labels, "metric": "rmsle"})
    assert workspace.read_values() == approx(np.expm1(np.log1p(sources).mean(axis=0)))


def test_compare_scores_every_combiner_in_label_units(workspace):
    labels, sources = write_task(workspace, "price")
    path = workspace.write_file("registry.yaml", make_registry(metric="rmse", normalize="log1p"))
    record = workspace.run_json("compare", path, "--only", "mean", "--only", "greedy")
    scores = {row["name"]: row["held_out"] for row in record["rows"]}
    assert scores["mean"] == approx(ORACLES["rmse"](labels, np.expm1(np.log1p(sources).mean(axis=0))))
    assert scores["greedy"] < scores["mean"]


@pytest.mark.parametrize("combine", ["mean", "linear"])
def test_normalizer_into_label_units_is_not_inverted(workspace, combine):
    labels, sources = write_task(workspace, "price")
    write_files(workspace, np.log1p(labels), sources)
    keys = {"metric": "rmse", "normalize": "log1p", "combine": combine}
    assert workspace.build(make_registry(**keys))["score"]["held_out"] < 0.1
    assert np.mean(workspace.read_values()) == approx(np.log1p(labels).mean(), rel=0.01)
    assert workspace.build(make_registry(**keys, output={"transform": "expm1"}))["score"]["held_out"] < 0.1
    assert np.mean(workspace.read_values()) == approx(labels.mean(), rel=0.03)


def test_transform_out_of_small_log_labels_is_kept_after_ranks(workspace):
    labels, sources = write_task(workspace, "price")
    write_files(workspace, np.log(labels) / 3, np.log(sources) / 3)
    workspace.build(make_registry(metric="rmse", normalize="rank", combine="linear", output={"transform": "expm1"}))
    assert np.mean(workspace.read_values()) == approx(np.expm1(np.log(labels) / 3).mean(), rel=0.02)


def test_clip_before_the_inverse_keeps_its_scale_after_a_regression(workspace):
    write_task(workspace, "price")
    postprocess = [{"use": "clip", "high": 4.5}, "expm1"]
    workspace.build(make_registry(metric="rmsle", normalize="log1p", combine="linear", postprocess=postprocess))
    assert max(workspace.read_values()) == approx(np.expm1(4.5))


@pytest.mark.parametrize("combine", ["mean", "greedy", "own_best"])
@pytest.mark.parametrize("normalize", ["zscore", "minmax", "own_log"])
def test_normalizer_without_inverse_is_rejected(workspace, normalize, combine):
    write_task(workspace, "price")
    message = workspace.build_expecting_error(make_registry(metric="mae", normalize=normalize, combine=combine))
    assert normalize in message
    assert "label_units" in message


def test_ranks_are_rejected_under_log_loss(workspace):
    write_task(workspace, "binary")
    assert "rank has no inverse" in workspace.build_expecting_error(make_registry(metric="logloss", normalize="rank"))


@pytest.mark.parametrize("keys", [{"combine": "linear"}, {"combine": "own_regression"}, {"postprocess": "isotonic"}])
def test_normalizer_without_inverse_builds_with_a_regression(workspace, keys):
    labels, _ = write_task(workspace, "price")
    assert (
        workspace.build(make_registry(metric="rmse", normalize="zscore", **keys))["score"]["held_out"]
        < labels.std() / 2
    )


def test_probabilities_are_clipped_as_log_loss_clips_them(workspace):
    _, sources = write_task(workspace, "binary")
    workspace.build(make_registry(metric="logloss", sources={"a": 2, "b": -1}))
    unclipped = 2 * sources[0] - sources[1]
    assert unclipped.min() < 0
    assert workspace.read_values() == approx(unclipped.clip(0, 1))


def test_explicit_cuts_apply_to_the_scores_of_auto(workspace):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, ROW_COUNT)
    write_files(workspace, labels, labels + rng.normal(0, 0.6, (2, ROW_COUNT)))
    counts = []
    for cut in (1.1, 1.9):
        workspace.build(make_registry(metric="qwk", combine="auto", postprocess={"use": "cuts", "at": [0.5, cut]}))
        counts.append(workspace.read_values().count(2))
    assert counts[0] > 1.5 * counts[1]


def test_ranks_per_segment_are_calibrated_or_rejected(workspace):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, ROW_COUNT) + np.resize([-2, 2], ROW_COUNT)
    labels = 1 * (rng.random(ROW_COUNT) < expit(logits))
    write_files(workspace, labels, expit(logits + rng.normal(0, 0.2, (2, ROW_COUNT))))
    pd.read_csv("train.csv")[["id", "kind"]].to_csv("index.csv", index=False)
    segments = {name: {"where": {"kind": name}} for name in "pq"}
    keys = {"metric": "auc", "normalize": "rank", "index": "index.csv", "segments": segments}
    assert "each segment separately" in workspace.build_expecting_error(make_registry(has_labels=False, **keys))
    workspace.build(make_registry(**keys))
    assert metrics.roc_auc_score(labels, workspace.read_values()) > metrics.roc_auc_score(labels, logits) - 0.02


@pytest.mark.parametrize("direction", [1, -1])
def test_auto_keeps_the_slope_beyond_the_label_range(direction):
    rng = np.random.default_rng(1)
    labels = direction * np.linspace(10, 20, 1500)
    model = kensemble.BlendRegressor("auto").fit(labels[:, None] + rng.normal(0, 0.8, (1500, 3)), labels)
    assert model.predict(np.full((1, 3), direction * 30.0)) == approx([direction * 30], rel=0.03)


def test_builtin_inverse_is_not_replaced_by_a_plugin_of_its_name(workspace):
    _, sources = write_task(workspace, "price")
    workspace.write_file("steps.py", "import kensemble\n@kensemble.postprocessor\ndef expm1(pred): return 2 * pred")
    workspace.build(make_registry(metric="rmse", normalize="log1p"))
    workspace.run_successfully("freeze", "registry.yaml")
    workspace.run_successfully("apply", "frozen.json", "--plugins", "steps.py", "-o", "applied.csv")
    for name in ("submission.csv", "applied.csv"):
        assert workspace.read_values(name=name) == approx(np.expm1(np.log1p(sources).mean(axis=0)))
