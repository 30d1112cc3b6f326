"""Test combinations of features end to end, through the command line."""

import numpy as np
import pytest
from pytest import approx

REGISTRY = {"oof": "oof_{name}.csv", "test": "test_{name}.csv", "labels": "y", "sources": ["good", "high"]}


def write_sources(workspace, y, oof_values, test_values=(0.2, 0.9)):
    """Write identical OOF and test files for both sources of `REGISTRY`."""
    for name in REGISTRY["sources"]:
        workspace.write_table(f"oof_{name}.csv", id=range(len(y)), y=y, t=oof_values)
        workspace.write_source(f"test_{name}.csv", test_values)


def compute_held_out_scores(workspace, registry):
    """Run `compare` and return each candidate's held-out score, by name."""
    record = workspace.run_json("compare", workspace.write_file("r.yaml", registry))
    return {row["name"]: row["held_out"] for row in record["rows"]}


def test_source_glob_excludes_previous_outputs(workspace):
    workspace.write_source("a.csv", [1, 2])
    workspace.write_source("b.csv", [3, 6])
    for output in ("submission.csv", "submission.csv", "second.csv"):
        record = workspace.build({"sources": ["*.csv"]}, "-o", output)
        assert list(record["segments"][0]["weights"]) == ["a.csv", "b.csv"]
    assert "earlier output" in record["notes"][0]
    workspace.write_source("submission.csv", [9, 9])
    assert "also an input" in workspace.build_expecting_error({"sources": ["*.csv"]})


@pytest.mark.parametrize("combine", ["best", "greedy", "linear", "auto"])
@pytest.mark.parametrize(
    ("scale", "steps"),
    [(1, {"normalize": "log1p", "postprocess": "expm1"}), (100, {"postprocess": {"use": "scale", "by": 100}})],
)
def test_learned_combiner_accounts_for_postprocessor_that_restores_label_scale(workspace, combine, scale, steps):
    rng = np.random.default_rng(0)
    y = np.exp(rng.normal(5, 1, 100))
    for name, bias in (("good", 1), ("high", 2)):
        workspace.write_table(
            f"oof_{name}.csv", id=range(100), y=y, t=bias * y * np.exp(rng.normal(0, 0.1, 100)) / scale
        )
        workspace.write_source(f"test_{name}.csv", [bias * 150 / scale])
    record = workspace.build(REGISTRY | steps | {"metric": "rmsle", "combine": combine})
    assert record["score"]["held_out"] < 0.3
    assert workspace.read_values() == approx([150], rel=0.15)


def test_postprocessor_that_changes_label_scale_is_applied_with_a_note(workspace):
    write_sources(workspace, [1, 2, 3, 4, 5, 6], [1.1, 2, 2.9, 4, 5.1, 6], test_values=[3])
    record = workspace.build(REGISTRY | {"metric": "rmse", "combine": "linear", "postprocess": "expm1"})
    assert workspace.read_values() == approx([np.expm1(3)], rel=0.1)
    assert any("output.transform" in line for line in record["notes"])


def test_variant_includes_disabled_source_only_by_explicit_name(workspace):
    workspace.write_source("a.csv", [1])
    workspace.write_source("b.csv", [3])
    sources = {"a.csv": 1, "b.csv": {"enabled": False}}
    registry = {"sources": sources, "variants": {"both": {"sources": list(sources)}, "all": {"sources": "*"}}}
    for variant, expected in (("both", 2), ("all", 1)):
        workspace.build(registry, "--variant", variant)
        assert workspace.read_values() == [expected]


def test_accuracy_averages_multiple_text_columns(workspace):
    pets = ["cat", "dog"] * 5
    sizes = ["big", "small"] * 5
    workspace.write_table("train.csv", id=range(10), pet=pets, size=sizes)
    workspace.write_table("a.csv", id=range(10), pet=pets, size=["big"] * 10)
    labels = {"path": "train.csv", "columns": ["pet", "size"]}
    registry = {"sources": "a", "oof": "{name}.csv", "labels": labels, "metric": "accuracy", "combine": "vote"}
    assert compute_held_out_scores(workspace, registry)["vote"] == 0.75


def test_compare_scores_numeric_variant_of_vote_registry(workspace):
    write_sources(workspace, [0, 1, 2, 1], [0, 1, 2, 2])
    registry = REGISTRY | {"metric": "accuracy", "combine": "vote", "variants": {"middle": {"combine": "median"}}}
    assert compute_held_out_scores(workspace, registry)["middle"] == 0.75


def test_label_metric_rejects_fractional_predictions(workspace):
    write_sources(workspace, [0, 1, 1, 0], [0.2, 0.8, 0.4, 0.6])
    assert "postprocess: threshold" in workspace.build_expecting_error(REGISTRY | {"metric": "f1"})
    assert not workspace.build(REGISTRY | {"metric": "f1", "postprocess": "threshold"})["notes"]


@pytest.mark.parametrize(("class_names", "positive"), [(["ok", "fraud"], "fraud"), (["False", "True"], "true")])
def test_blank_sample_uses_label_encoding_of_oof_labels(workspace, class_names, positive):
    write_sources(workspace, class_names * 2, [0.2, 0.8, 0.6, 0.4])
    workspace.write_source("sample.csv", ["", ""])
    keys = {"sample": "sample.csv", "labels": {"columns": "y", "positive": positive}, "metric": "accuracy"}
    workspace.build(REGISTRY | keys | {"postprocess": {"use": "threshold", "at": 0.5}})
    assert workspace.read_cells("t") == class_names


@pytest.mark.parametrize(("y", "message"), [([1, 1, 1], "the same in every row"), ([0, 0.3, 1], "needs 0 and 1")])
def test_auc_rejects_constant_or_non_binary_labels(workspace, y, message):
    write_sources(workspace, y, [0.2, 0.8, 0.4])
    assert message in workspace.run_expecting_error(
        "compare", workspace.write_file("r.yaml", REGISTRY | {"metric": "auc"})
    )


def test_check_notes_columns_inferred_as_classes(workspace):
    workspace.write_file("a.csv", "id,y,0,1,2\n1,0,.2,.3,.2\n2,1,.8,.7,.9\n")
    registry = workspace.write_file("r.yaml", {"sources": "a", "oof": "{name}.csv", "labels": "y", "metric": "mae"})
    notes = " ".join(workspace.run_json("check", registry)["notes"])
    assert "no row has '2'" in notes
    assert "not on the values of 'y'" in notes


def test_quantiles_are_matched_to_columns_by_name(workspace):
    workspace.write_file("a.csv", "id,y,q90,q10,q50\n1,0,1,-1,0\n2,5,6,4,5\n")
    metric = {"use": "pinball", "quantile": [0.1, 0.5, 0.9]}
    registry = {"sources": "a", "oof": "{name}.csv", "labels": "y", "metric": metric}
    assert compute_held_out_scores(workspace, registry)["mean"] == approx(0.2 / 3)


def test_labels_are_read_from_any_oof_file_and_must_agree(workspace):
    write_sources(workspace, [0, 1, 1, 0], [0.2, 0.8, 0.4, 0.6])
    workspace.write_source("oof_good.csv", [0.2, 0.8, 0.4, 0.6])
    assert workspace.build(REGISTRY | {"metric": "auc"})["score"]["held_out"] == 0.75
    workspace.write_table("oof_good.csv", id=range(4), y=[0.2, 0.8, 0.4, 0.6])
    assert "labels: {path: ...}" in workspace.build_expecting_error(REGISTRY | {"metric": "auc"})


def test_missing_fold_file_error_names_both_sources(workspace):
    for name, fold in [("good", 0), ("good", 1), ("high", 0), ("high", 1), ("high", 2)]:
        workspace.write_table(f"{name}{fold}.csv", id=[f"a{fold}", f"b{fold}"], y=[0, 1], t=[0.2, 0.8])
    registry = {"sources": ["good", "high"], "oof": "{name}?.csv", "labels": "y", "metric": "auc"}
    error = workspace.run_expecting_error("check", workspace.write_file("r.yaml", registry))
    assert "high2.csv: 2 extra ids not in good0.csv and 1 more" in error
