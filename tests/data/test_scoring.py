"""Labels, folds and held_out-out scores, through the command line."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.linear_model import Ridge

REGISTRY = {"oof": "oof_{name}.csv", "test": "sub_{name}.csv", "labels": "y", "sources": ["a", "b"], "metric": "rmse"}


def write_sources(workspace, y, preds, **metadata):
    """Write an OOF file and a test file with the same predictions for each of `preds`."""
    for name, pred in zip("abcdefgh", preds):
        columns = pred if isinstance(pred, dict) else {"t": pred}
        workspace.write_table(f"oof_{name}.csv", id=range(len(y)), y=y, **columns, **metadata)
        workspace.write_table(f"sub_{name}.csv", id=range(len(y)), **columns)


def create_noisy_task(row_count=200, source_count=2, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.standard_normal(row_count)
    return y, y + rng.standard_normal((source_count, row_count))


def test_fixed_blend_is_scored(workspace):
    y, preds = create_noisy_task()
    write_sources(workspace, y, preds)
    score = workspace.build(REGISTRY)["score"]
    assert score["metric"] == "rmse"
    assert score["held_out"] == score["in_sample"] == approx(metrics.root_mean_squared_error(y, preds.mean(axis=0)))


def test_cv_column_defines_the_folds(workspace):
    y, preds = create_noisy_task()
    fold = np.arange(200) // 70
    write_sources(workspace, y, preds, kfold=fold)
    ridge = {"use": "stacked", "model": "ridge", "params": {"alpha": 3}}
    record = workspace.build(REGISTRY | {"cv": {"column": "kfold"}, "combine": ridge}, "--save-oof", "held.csv")
    held_out = np.concatenate(
        [Ridge(3).fit(preds.T[fold != k], y[fold != k]).predict(preds.T[fold == k]) for k in range(3)]
    )
    assert record["score"]["held_out"] == approx(metrics.root_mean_squared_error(y, held_out))
    assert workspace.read_values("t", "held.csv") == approx(held_out)
    assert workspace.read_values() == approx(Ridge(3).fit(preds.T, y).predict(preds.T))


def test_cv_group_prevents_group_leakage(workspace):
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(60), 10)
    write_sources(workspace, rng.integers(0, 2, 60)[patient], rng.random((2, 60))[:, patient], patient=patient)
    registry = REGISTRY | {"metric": "auc", "oof": {"path": "oof_{name}.csv", "columns": "t"}}
    registry["combine"] = {"use": "stacked", "model": "forest", "params": {"n_estimators": 10, "min_samples_leaf": 1}}
    assert workspace.build(registry)["score"]["held_out"] > 0.9
    assert workspace.build(registry | {"cv": {"group": "patient"}})["score"]["held_out"] < 0.7


def test_time_folds_use_only_earlier_rows(workspace):
    y, preds = create_noisy_task(60)
    days = pd.date_range("2024-01-01", periods=60).strftime("%Y-%m-%d")[::-1]
    write_sources(workspace, y, preds, day=days)
    score = workspace.build(REGISTRY | {"cv": {"time": "day", "folds": 2}, "combine": "linear"}, "--save-oof", "h.csv")[
        "score"
    ]
    assert score["rows"] == 40
    assert workspace.read_values("id", "h.csv") == list(range(40))
    write_sources(workspace, y, preds, day=["01/02/2024"] * 60)
    assert "2024-12-31" in workspace.build_expecting_error(REGISTRY | {"cv": {"time": "day"}})


def test_sample_weights_come_from_larger_labels_file(workspace):
    y, preds = create_noisy_task()
    weight = np.arange(200) % 3
    for name, pred in zip("ab", preds):
        workspace.write_table(f"oof_{name}.csv", id=range(150)[::-1], y=pred[:150][::-1])
        workspace.write_source(f"sub_{name}.csv", [1])
    workspace.write_table("train.csv", id=range(200), w=weight, y=y)
    record = workspace.build(REGISTRY | {"labels": {"path": "train.csv", "columns": "y", "weight": "w"}})
    expected = metrics.root_mean_squared_error(y[:150], preds.mean(axis=0)[:150], sample_weight=weight[:150])
    assert record["score"]["held_out"] == approx(expected)
    assert any(note.endswith("not scored: 50") for note in record["notes"])


def test_different_folds_are_noted_and_different_labels_rejected(workspace):
    write_sources(workspace, [0, 1, 0, 1], [[0.1, 0.6, 0.5, 0.4]] * 2, fold=[0, 0, 1, 1])
    workspace.write_table("oof_b.csv", id=range(4), y=[0.0, 1.0, 0.0, 1.0], t=[0.3, 0.2, 0.1, 0.9], fold=[0, 1, 1, 0])
    assert "oof_b.csv: folds differ" in workspace.build(REGISTRY | {"cv": {"column": "fold"}})["notes"][0]
    workspace.write_table("oof_b.csv", id=range(4), y=[0, 1, 1, 1], t=[0.5] * 4)
    error = workspace.build_expecting_error(REGISTRY)
    assert "oof_a.csv and oof_b.csv disagree" in error and "id '2'" in error


def test_label_column_is_never_a_prediction(workspace):
    write_sources(workspace, [0, 1], [[0.2, 0.7]] * 2, other=[5, 6])
    workspace.write_table("sub_a.csv", id=[0], y=[0.5])
    workspace.write_table("sub_b.csv", id=[0], y=[0.5])
    assert "2 prediction columns ('t', 'other')" in workspace.build_expecting_error(REGISTRY)
    assert "holds ids, labels or folds" in workspace.build_expecting_error(
        REGISTRY | {"oof": {"path": "oof_{name}.csv", "columns": "y"}}
    )


def test_text_labels_require_positive_label(workspace):
    write_sources(workspace, ["ok", "fraud", "ok", "fraud"], [[0.1, 0.8, 0.6, 0.5]] * 2)
    assert "positive:" in workspace.build_expecting_error(REGISTRY | {"metric": "auc"})
    registry = REGISTRY | {"metric": "auc", "labels": {"columns": "y", "positive": "fraud"}}
    assert workspace.build(registry)["score"]["held_out"] == 0.75
    workspace.build(registry | {"postprocess": {"use": "threshold", "at": 0.55}})
    assert workspace.read_cells("t") == ["ok", "fraud", "fraud", "ok"]


def test_classes_are_mapped_by_name(workspace):
    rng = np.random.default_rng(0)
    names = ["Class_2", "Class_10", "Class_1"]
    classes = rng.integers(0, 3, 90)
    p = softmax(np.eye(3)[classes] + rng.standard_normal((90, 3)), axis=1)
    write_sources(workspace, np.array(names)[classes], [dict(zip(names, p.T)), dict(zip(names[::-1], p.T[::-1]))])
    assert workspace.build(REGISTRY | {"metric": "logloss"})["score"]["held_out"] == approx(
        metrics.log_loss(classes, p)
    )
    workspace.write_table("sample.csv", id=range(90), y=["Class_1"] * 90)
    score = workspace.build(REGISTRY | {"metric": "accuracy", "sample": "sample.csv"})["score"]
    assert score["held_out"] == approx(np.mean(p.argmax(axis=1) == classes))
    assert workspace.read_cells("y") == [names[best] for best in p.argmax(axis=1)]


@pytest.mark.parametrize("float_format", ["{:.1f}", "{:.18e}"])
def test_classes_may_be_saved_as_floats(workspace, float_format):
    classes = [0, 1, 2, 1]
    p = np.array([[0.7, 0.2, 0.1], [0.3, 0.4, 0.3], [0.1, 0.3, 0.6], [0.5, 0.2, 0.3]])
    write_sources(workspace, list(map(float_format.format, classes)), [dict(zip("012", p.T))] * 2)
    assert workspace.build(REGISTRY | {"metric": "logloss"})["score"]["held_out"] == approx(
        metrics.log_loss(classes, p)
    )


def test_classes_differing_only_in_case_are_rejected(workspace):
    write_sources(workspace, ["cat", "CAT", "dog"], [{"cat": [0.8, 0.7, 0.1], "dog": [0.2, 0.3, 0.9]}] * 2)
    assert "'CAT', 'cat' of 'y' fit the same column" in workspace.build_expecting_error(
        REGISTRY | {"metric": "logloss"}
    )


def test_label_ids_may_be_saved_as_floats(workspace):
    workspace.write_table("train.csv", id=["3.0", "1.0", "2.0"], y=[3, 1, 2], w=[1, "1 234", 1])
    workspace.write_source("a.csv", [1.5, 2.5, 3.5], ids=[1, 2, 3])
    labels = {"path": "train.csv", "columns": "y"}
    keys = {"sources": "a", "oof": "a.csv", "test": "a.csv", "metric": "mae", "labels": labels}
    assert workspace.build(keys)["score"]["held_out"] == 0.5
    assert "id '1' has '1 234'" in workspace.build_expecting_error(keys | {"labels": labels | {"weight": "w"}})


def test_segments_are_fitted_separately_and_scored_per_group(workspace):
    y, preds = create_noisy_task(400)
    kind = np.repeat(["x", "z"], 200)
    cell = np.arange(400) // 20
    preds[0, 200:] = preds[1, :200] = np.random.default_rng(1).standard_normal(200) * 3
    write_sources(workspace, y, preds, kind=kind, cell=cell)
    workspace.write_table("index.csv", id=range(400), kind=kind)
    segments = {name: {"where": {"kind": name}} for name in "xz"}
    metric = {"use": "pearson", "per": "cell"}
    record = workspace.build(
        REGISTRY | {"segments": segments, "index": "index.csv", "metric": metric, "combine": "best"}
    )
    assert [segment["weights"] for segment in record["segments"]] == [{"a": 1, "b": 0}, {"a": 0, "b": 1}]
    chosen = np.r_[preds[0, :200], preds[1, 200:]]
    assert workspace.read_values() == approx(chosen)
    assert record["score"]["held_out"] == approx(
        np.mean([np.corrcoef(y[cell == c], chosen[cell == c])[0, 1] for c in range(20)])
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"metric": "auc", "normalize": "rank"}, False),
        ({"metric": "auc", "normalize": {"use": "rank", "per": "kind"}}, True),
    ],
)
def test_per_group_normalizer_under_pooled_metric_is_noted(workspace, keys, expected):
    y, preds = create_noisy_task()
    write_sources(workspace, (y > 0) * 1, expit(preds), **({"kind": "xz" * 100} if expected else {}))
    workspace.write_table("index.csv", id=range(200), kind="xz" * 100)
    notes = workspace.build(REGISTRY | keys | {"index": "index.csv"})["notes"]
    assert any("changes what" in note for note in notes) == expected


@pytest.mark.parametrize("noise", [0, 0.05])
def test_label_leak_is_noted_or_rejected(workspace, noise):
    y, preds = create_noisy_task()
    write_sources(workspace, y, [preds[0], y + noise * (preds[1] - y)])
    if noise:
        assert [note[:16] for note in workspace.build(REGISTRY)["notes"]] == ["b: a likely leak"]
    else:
        assert "equals the labels" in workspace.build_expecting_error(REGISTRY)


def test_plugin_metric_scores_plugin_combiner(workspace):
    code = """
        import numpy as np
        from kensemble import combiner, metric

        @metric(higher_is_better=False)
        def worst(y, pred):
            return np.abs(y - pred).max()

        @combiner(learned=True)
        def offset(training):
            shift = np.mean(training.truth.y - training.preds[0])
            return lambda preds: preds[0] + shift
    """
    workspace.write_file("mine.py", code)
    y, preds = create_noisy_task()
    write_sources(workspace, y, preds + 5)
    score = workspace.build(REGISTRY | {"plugins": "mine.py", "metric": "worst", "combine": "offset"})["score"]
    assert score["in_sample"] == approx(np.abs(y - preds[0] - np.mean(y - preds[0])).max())
    assert score["held_out"] != score["in_sample"]


def test_argmax_class_is_scored_by_its_value(workspace):
    write_sources(workspace, [1, 2, 5], [{"1": [0.8, 0.1, 0.6], "2": [0.1, 0.8, 0.3], "5": [0.1, 0.1, 0.1]}] * 2)
    assert workspace.build(REGISTRY | {"metric": "mae", "postprocess": "argmax"})["score"]["held_out"] == approx(4 / 3)


def test_array_columns_follow_the_sample_in_build_and_compare(workspace):
    workspace.write_table("train.csv", id=range(6), p=range(6), q=range(10, 16))
    workspace.write_table("sample.csv", id=range(6), q=[0] * 6, p=[0] * 6)
    np.save("a.npy", np.c_[np.arange(10, 16), np.arange(6)] + 0.5)
    labels = {"path": "train.csv", "columns": ["p", "q"]}
    registry = {"sources": "a", "oof": "a.npy", "test": "a.npy", "sample": "sample.csv", "labels": labels}
    assert workspace.build(registry | {"metric": "mae"})["score"]["held_out"] == 0.5
    assert {row["held_out"] for row in workspace.run_json("compare", "registry.yaml", "--only", "mean")["rows"]} == {
        0.5
    }


def test_oof_id_column_may_have_any_position(workspace):
    ids = list("abcdefghij")
    y = [0, 1] * 5
    pred = [0.1, 0.9, 0.2, 0.8, 0.3, 0.7, 0.65, 0.6, 0.4, 0.5]
    workspace.write_table("train.csv", image=ids, y=y)
    workspace.write_table("oof.csv", pred=pred[::-1], image=ids[::-1])
    keys = {"metric": "auc", "labels": {"path": "train.csv", "columns": "y"}, "oof": "oof.csv", "sources": ["a"]}
    record = workspace.run_json("compare", workspace.write_file("r.yaml", keys), "--only", "mean")
    assert record["rows"][0]["held_out"] == pytest.approx(23 / 25)
