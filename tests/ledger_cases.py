"""Small seeded competitions on disk, and blends of them that use many kinds of model."""

import numpy as np
from blending_cases import generate_training

SOURCES = ("a", "b", "c")
_TEST_ROW_COUNT = 12


def write_competition(workspace, task="binary", row_count=120, metric="logloss", prefix=""):
    """Write each source's OOF and test files, and return the registry's keys."""
    training = generate_training(
        "regression" if task.endswith("grades") else task, row_count + _TEST_ROW_COUNT, noise=(0.5, 0.8, 1.1)
    )
    preds = training.preds.reshape(3, row_count + _TEST_ROW_COUNT, -1)
    y = training.truth.y.reshape(row_count + _TEST_ROW_COUNT, -1)
    if task.endswith("grades"):
        y = np.clip(np.rint(y), -1, 1) + 1
        preds = preds + 1
        if task == "two-grades":
            preds, y = np.concatenate([preds, 2 - preds], axis=2), np.c_[y, 2 - y]
    names = ["t"] if y.shape[1] == 1 else [str(index) for index in range(y.shape[1])]
    workspace.write_table(f"{prefix}train.csv", id=range(row_count), **dict(zip(names, y[:row_count].T.round(3))))
    jitter = np.random.default_rng(0).uniform(0.9, 1, preds.shape)
    for name, values, second_draw in zip(SOURCES, preds, preds * jitter):
        for side, row_slice in (("oof", slice(row_count)), ("test", slice(row_count, None))):
            columns = dict(zip(names, values[row_slice].T.round(3)))
            if task == "binary":
                columns = {"d1": columns["t"], "d2": second_draw[row_slice, 0].round(3)}
            workspace.write_table(
                f"{prefix}{side}/{name}.csv", id=range(row_count + _TEST_ROW_COUNT)[row_slice], **columns
            )
    draws = {"draws": ["d1", "d2"]} if task == "binary" else {}
    return {
        "test": {"path": "test/{name}.csv", **draws},
        "oof": {"path": "oof/{name}.csv", **draws},
        "labels": {"path": "train.csv", "columns": names},
        "metric": metric,
        "cv": 2,
        "sources": list(SOURCES),
    }


def _define_stack(model, **params):
    return {"combine": {"use": "stacked", "model": model, "params": params}}


# name: the task, the metric, and the blend
BLENDS = {
    "greedy": ("binary", "auc", {"normalize": "rank", "combine": "greedy", "postprocess": {"use": "clip", "low": 0.2}}),
    "auto": ("binary", "logloss", {"combine": "auto"}),
    "confidence": ("binary", "logloss", {"combine": {"use": "confidence", "strength": 0.1}, "postprocess": "isotonic"}),
    "xgboost": ("binary", "f1", _define_stack("xgboost", n_estimators=20, max_depth=1) | {"postprocess": "threshold"}),
    "forest": ("binary", "logloss", _define_stack("forest", n_estimators=2, max_depth=2)),
    "mlp": ("binary", "logloss", _define_stack("mlp", hidden_layer_sizes=[2])),
    "mixture": ("binary", "logloss", {"combine": {"use": "stacked", "model": "logistic", "average_folds": True}}),
    "classes": (
        "multiclass",
        "logloss",
        {"combine": {"use": "linear", "per_target": True}, "postprocess": "temperature"},
    ),
    "labels": ("multiclass", "balanced_accuracy", {"combine": "auto"}),
    "class-grades": ("multiclass", "qwk", {"combine": "auto"}),
    "grades": ("two-grades", "qwk", {"combine": "auto"}),
    "snap": ("two-grades", "rmse", {"combine": "median", "postprocess": "snap"}),
}
