"""A stored model must reproduce its probe rows when it is loaded."""

import json

import numpy as np
import pytest

from kensemble.builtin.calibration import Isotonic
from kensemble.builtin.stacked.boosting import Boosted

REGISTRY = {
    "sources": ["a", "b"],
    "test": "{name}.csv",
    "oof": "{name}.csv",
    "labels": {"path": "train.csv", "columns": "t"},
    "metric": "rmse",
    "combine": {"use": "stacked", "params": {"n_estimators": 5}},
    "cv": {"folds": 2},
}


@pytest.fixture(autouse=True)
def sources(workspace):
    rng = np.random.default_rng(1)
    labels = rng.normal(50, 5, 120)
    workspace.write_source("train.csv", labels)
    for name in "ab":
        workspace.write_source(f"{name}.csv", labels + rng.normal(0, 2, 120))


def freeze(workspace, **keys):
    workspace.run_successfully("freeze", workspace.write_file("registry.yaml", REGISTRY | keys), "-o", "frozen.json")
    return json.loads((workspace.path / "frozen.json").read_text())


def shift_predictions(monkeypatch, model_class):
    """Simulate a library version that loads a model with another intercept."""
    predict = model_class.predict
    monkeypatch.setattr(model_class, "predict", lambda *arguments: predict(*arguments) - 0.01)


@pytest.mark.parametrize(
    ("model_class", "title"), [(Boosted, "combiner 'stacked'"), (Isotonic, "postprocessor 'isotonic'")]
)
def test_apply_rejects_model_that_predicts_differently(workspace, monkeypatch, model_class, title):
    freeze(workspace, postprocess=[{"use": "clip", "low": 0}, "isotonic"])
    workspace.run_successfully("apply", "frozen.json")
    shift_predictions(monkeypatch, model_class)
    message = " ".join(workspace.run_expecting_error("apply", "frozen.json").split())
    assert title in message
    assert "stored_model" in message


def test_restore_verifies_probes_in_ledger(workspace, monkeypatch):
    workspace.build(REGISTRY)
    workspace.run_successfully("runs", "restore", "registry.yaml")
    shift_predictions(monkeypatch, Boosted)
    assert "stored_model" in workspace.run_expecting_error("runs", "restore", "registry.yaml")


def test_probes_are_optional(workspace):
    frozen = freeze(workspace)
    workspace.run_successfully("apply", "frozen.json", "-o", "with.csv")
    del frozen["blend"]["fit"]["probes"]
    workspace.run_successfully("apply", workspace.write_file("frozen.json", frozen), "-o", "without.csv")
    assert workspace.read_values(name="with.csv") == workspace.read_values(name="without.csv")


def test_damaged_probe_is_an_error(workspace):
    frozen = freeze(workspace)
    frozen["blend"]["fit"]["probes"]["all"] = {"list": [{"mapping": {"step": 0}}]}
    assert "damaged" in workspace.run_expecting_error("apply", workspace.write_file("frozen.json", frozen))
