"""Blends as sources of other blends."""

import shutil

import numpy as np
import pytest
from ledger_cases import write_competition
from sklearn.metrics import log_loss


@pytest.fixture
def outer_keys(workspace):
    """Return a registry of two sources: the blend of a and b, and c."""
    keys = write_competition(workspace)
    workspace.write_file(
        "inner.yaml", keys | {"sources": ["a", "b"], "combine": "linear", "variants": {"top": {"combine": "max"}}}
    )
    return keys | {"sources": {"one": {"registry": "inner.yaml"}, "c": {}}}


def read_mean_of_draws(workspace, name):
    return np.mean([workspace.read_values("d1", name), workspace.read_values("d2", name)], axis=0)


@pytest.mark.parametrize("link_key", ["registry", "run"])
def test_nested_blend_provides_held_out_predictions_as_oof(workspace, outer_keys, link_key):
    run = workspace.run_json("build", "inner.yaml", "-o", "one.csv", "--save-oof", "one_oof.csv")["id"]
    if link_key == "run":
        outer_keys["sources"]["one"] = {"run": run}
        (workspace.path / "inner.yaml").unlink()
    score = workspace.build(outer_keys)["score"]["held_out"]
    column = (workspace.path / "one.csv").read_text().split()[0].split(",")[1]
    oof = (workspace.read_values(column, "one_oof.csv") + read_mean_of_draws(workspace, "oof/c.csv")) / 2
    assert score == pytest.approx(log_loss(workspace.read_values("t", "train.csv"), oof))
    assert workspace.read_values(column) == pytest.approx(
        (workspace.read_values(column, "one.csv") + read_mean_of_draws(workspace, "test/c.csv")) / 2
    )


def test_nested_blend_is_restored_frozen_and_applied(workspace, outer_keys):
    workspace.build(outer_keys | {"combine": "linear"})
    workspace.run_successfully("freeze", "registry.yaml")
    workspace.run_successfully("check", "registry.yaml")
    workspace.run_successfully("compare", "registry.yaml", "--only", "mean")
    (workspace.path / "inner.yaml").unlink()
    shutil.rmtree(workspace.path / "oof")
    workspace.run_successfully("runs", "restore", "registry.yaml", "-o", "restored.csv")
    (workspace.path / "test/a.csv").rename(workspace.path / "new.csv")
    workspace.run_successfully("apply", "frozen.json", "--source", "one/a=new.csv", "-o", "applied.csv")
    assert len({(workspace.path / f"{name}.csv").read_bytes() for name in ("submission", "restored", "applied")}) == 1


def test_labelled_outer_blend_inherits_labels_and_folds_but_not_transform(workspace):
    workspace.write_table("a_oof.csv", id=range(4), t=[1, 2, 3, 4], pred=[2, 2, 3, 5], part=[0, 0, 1, 1])
    workspace.write_source("a.csv", [1, 2])
    keys = {"labels": "t", "metric": "mse", "cv": {"column": "part"}}
    file_keys = {"sources": ["a"], "test": "{name}.csv", "oof": "{name}_oof.csv"}
    workspace.write_file("one.yaml", keys | file_keys | {"output": {"transform": {"use": "scale", "by": 10}}})
    sources = {"sources": {"one": {"registry": "one.yaml"}}}
    assert workspace.build(keys | sources)["score"]["held_out"] == 0.5
    assert workspace.read_values() == [1, 2]
    workspace.build(sources)
    assert workspace.read_values() == [10, 20]


def test_variant_is_a_source_and_run_with_changed_input_is_rejected(workspace, outer_keys):
    run = workspace.run_json("build", "inner.yaml", "--variant", "top", "-o", "top.csv")["id"]
    workspace.build({"sources": {"one": {"registry": "inner.yaml", "variant": "top"}}})
    assert (workspace.path / "submission.csv").read_bytes() == (workspace.path / "top.csv").read_bytes()
    shutil.copy(workspace.path / "test/c.csv", workspace.path / "test/a.csv")
    assert "a.csv has changed" in workspace.build_expecting_error({"sources": {"one": {"run": run}}})


def test_cycle_is_rejected_and_shared_dependency_is_accepted(workspace):
    workspace.write_source("a.csv", [1, 2])
    workspace.write_file("base.yaml", {"sources": ["a.csv"]})
    workspace.write_file("side.yaml", {"sources": {"x": {"registry": "base.yaml"}}})
    top = {"sources": {"x": {"registry": "base.yaml"}, "y": {"registry": "side.yaml"}}}
    workspace.build(top)
    workspace.write_file("base.yaml", {"sources": {"x": {"registry": "registry.yaml"}}})
    assert "cycle: registry.yaml -> base.yaml -> registry.yaml" in workspace.build_expecting_error(top)
