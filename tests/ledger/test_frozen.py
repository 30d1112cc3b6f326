"""freeze and apply."""

import json
import shutil

import pytest
from ledger_cases import BLENDS, write_competition

PLUGIN = """
from dataclasses import dataclass
from pathlib import Path
import numpy as np
from kensemble import Model, combiner

Path("ran").touch()

@dataclass(frozen=True)
class Shifted(Model):
    by: np.float32
    notes: dict

    def predict(self, preds, spread):
        return preds.mean(axis=0) * self.by

@combiner(learned=True)
def shifted(training):
    return Shifted(np.float32(training.truth.y.mean()), {"limit": [float("inf"), None]})

@combiner(learned=True)
def closure(training):
    return lambda preds: preds[0]
"""


def have_same_bytes(workspace, *names):
    return len({(workspace.path / name).read_bytes() for name in names}) == 1


@pytest.mark.parametrize("name", BLENDS)
def test_apply_matches_build_without_registry_oof_or_labels(workspace, name):
    task, metric, blend = BLENDS[name]
    workspace.build(write_competition(workspace, task, metric=metric) | blend)
    workspace.run_successfully("freeze", "registry.yaml")
    shutil.rmtree(workspace.path / "oof")
    for file in ("train.csv", "registry.yaml"):
        (workspace.path / file).unlink()
    workspace.run_successfully("apply", "frozen.json", "-o", "applied.csv")
    assert have_same_bytes(workspace, "submission.csv", "applied.csv")


def test_apply_ignores_json_key_order(workspace):
    keys = write_competition(workspace, "regression", metric="rmse") | {"combine": "linear", "sources": ["c", "a", "b"]}
    workspace.build(keys)
    workspace.run_successfully("freeze", "registry.yaml")
    frozen = json.loads((workspace.path / "frozen.json").read_text())
    workspace.write_file("sorted.json", json.dumps(frozen, sort_keys=True))
    workspace.run_successfully("apply", "sorted.json", "-o", "applied.csv")
    assert have_same_bytes(workspace, "submission.csv", "applied.csv")
    del frozen["blend"]["recipe"]["sources"]["a"]
    assert "is damaged" in workspace.run_expecting_error("apply", workspace.write_file("cut.json", frozen))


def test_apply_matches_build_on_new_rows(workspace):
    keys = write_competition(workspace, "regression", metric="rmse") | {"combine": "linear", "normalize": "zscore"}
    workspace.run_successfully("freeze", workspace.write_file("r.yaml", keys))
    for index, name in enumerate("abc"):
        workspace.write_source(f"new/{name}.csv", [index, 5, -1], ids=["x", "y", "007"])
    workspace.write_source("sample.csv", [0, 0, 0], ids=["007", "x", "y"])
    workspace.build(keys | {"test": "new/{name}.csv", "sample": "sample.csv"})
    workspace.run_successfully(
        "apply", "frozen.json", "--test", "new/{name}.csv", "--sample", "sample.csv", "-o", "one.csv"
    )
    shutil.copytree(workspace.path / "new", workspace.path / "hidden/test")
    workspace.run_successfully("apply", "frozen.json", "--root", "hidden", "--sample", "sample.csv", "-o", "two.csv")
    assert have_same_bytes(workspace, "submission.csv", "one.csv", "two.csv")
    assert "Did you mean 'a'" in workspace.run_expecting_error("apply", "frozen.json", "--source", "A=new/a.csv")
    assert "{name}" in workspace.run_expecting_error("apply", "frozen.json", "--test", "new/a.csv")


def test_apply_runs_only_plugins_named_on_the_command_line(workspace):
    workspace.write_file("mine.py", PLUGIN)
    keys = write_competition(workspace) | {"plugins": "mine.py"}
    assert "'closure' cannot be frozen" in workspace.run_expecting_error(
        "freeze", workspace.write_file("r.yaml", keys | {"combine": "closure"})
    )
    workspace.build(keys | {"combine": "shifted"})
    workspace.run_successfully("freeze", "registry.yaml")
    data = json.loads((workspace.path / "frozen.json").read_text())
    data["blend"]["recipe"]["plugins"] = str(workspace.path / "mine.py")
    workspace.write_file("frozen.json", data)
    (workspace.path / "ran").unlink()
    assert "--plugins" in workspace.run_expecting_error("apply", "frozen.json")
    assert not (workspace.path / "ran").exists()
    workspace.run_successfully("apply", "frozen.json", "--plugins", "mine.py", "-o", "applied.csv")
    assert have_same_bytes(workspace, "submission.csv", "applied.csv")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "upgrade"),
        ('"model": "weights"', '"model": "os.system"', "unknown model"),
        ('"<f8"', '"|O"', "damaged"),
        ('"all"', '"other"', "damaged"),
        ('"recipe"', '"recipes"', "damaged"),
        ("{", "", "not a frozen blend"),
    ],
)
def test_apply_rejects_damaged_or_newer_file(workspace, old, new, message):
    workspace.run_successfully(
        "freeze", workspace.write_file("r.yaml", write_competition(workspace) | {"combine": "greedy"})
    )
    workspace.write_file("frozen.json", (workspace.path / "frozen.json").read_text().replace(old, new))
    assert message in workspace.run_expecting_error("apply", "frozen.json")


def test_apply_and_restore_preserve_segments_groups_and_text(workspace):
    workspace.write_table("index.csv", id=range(4), kind="xxyy", cell=[1, 1, 2, 2])
    for name, values in {"a": [1, 2, 3, 5], "b": [4, 1, 0, 2], "p": "uvuv", "q": "uuww", "r": "vvwv"}.items():
        workspace.write_source(f"{name}.csv", list(values))
    segmented = {
        "index": "index.csv",
        "segments": {name: {"where": {"kind": name}} for name in "xy"},
        "normalize": {"use": "zscore", "per": "cell"},
        "sources": {"a.csv": 2, "b.csv": {"segment": "x"}},
    }
    for keys in (segmented, {"sources": ["p.csv", "q.csv", "r.csv"], "combine": "vote"}):
        run = workspace.build(keys)["id"]
        workspace.run_successfully("freeze", "registry.yaml")
        workspace.run_successfully("apply", "frozen.json", "-o", "applied.csv")
        workspace.run_successfully("runs", "restore", "registry.yaml", "-o", "restored.csv")
        assert have_same_bytes(workspace, "submission.csv", "applied.csv", "restored.csv")
    workspace.build({"sources": ["p.csv"], "combine": "vote"})
    assert workspace.run_json("runs", "diff", "registry.yaml", run)["predictions"]["changed"] == 1
