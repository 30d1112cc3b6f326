"""No source is dropped without an error or a note."""

import numpy as np
import pytest

import kensemble

REGISTRY = {"test": "sub/{name}.csv", "oof": "oof/{name}.csv", "labels": "y", "metric": "rmse", "sources": ["*"]}


@pytest.fixture
def workspace(workspace):
    for name, offset in (("cat", 0.25), ("lgb", -0.5)):
        workspace.write_source(f"sub/{name}.csv", [5 + offset, 12 + offset])
        predictions = [value + offset for value in range(20)]
        workspace.write_table(f"oof/{name}.csv", id=range(20), y=range(20), t=predictions, fold=[0, 1] * 10)
    return workspace


def list_source_names(record):
    return [source["name"] for source in record["segments"][0]["sources"]]


def test_match_without_test_file_is_rejected_until_it_is_disabled(workspace):
    workspace.write_file("oof/net.csv", (workspace.path / "oof/cat.csv").read_bytes())
    message = workspace.build_expecting_error(REGISTRY)
    assert "'sub/net.csv' does not exist" in message
    assert "incomplete_source" in message
    for keys in (
        {"sources": {"*": 1, "net": {"enabled": False}}},
        {"sources": {"n*": 0, "*": 1}},
        {"skip_checks": "incomplete_source"},
    ):
        assert list_source_names(workspace.build(REGISTRY | keys)) == ["cat", "lgb"]


@pytest.mark.parametrize("arguments", [["build"], ["check"], ["freeze"], ["compare", "--only", "mean"]])
def test_match_without_oof_file_is_skipped_with_a_note(workspace, arguments):
    workspace.write_source("sub/public.csv", [5.5, 11.5])
    notes = workspace.run_json(*arguments, workspace.write_file("r.yaml", REGISTRY))["notes"]
    assert "public: skipped, since its OOF file 'oof/public.csv' does not exist" in notes


def test_match_without_oof_file_is_not_blended(workspace):
    workspace.write_source("sub/public.csv", [5.5, 11.5])
    assert list_source_names(workspace.build(REGISTRY)) == ["cat", "lgb"]
    assert workspace.read_values() == [4.875, 11.875]


def test_file_of_another_source_is_not_an_incomplete_match(workspace):
    for name in ("cat", "lgb"):
        (workspace.path / f"oof/{name}.csv").rename(workspace.path / f"sub/{name}_oof.csv")
    for _ in range(2):
        outputs = ("-o", "sub/blend.csv", "--save-oof", "sub/held_out_oof.csv")
        record = workspace.build(REGISTRY | {"oof": "sub/{name}_oof.csv"}, *outputs)
        assert list_source_names(record) == ["cat", "lgb"]


@pytest.mark.parametrize(
    "keys", [{"cv": {"path": "oof/lgb.csv", "column": "fold"}}, {"labels": {"path": "oof/lgb.csv", "columns": "y"}}]
)
def test_oof_file_that_gives_folds_or_labels_is_a_source(workspace, keys):
    assert list_source_names(workspace.build(REGISTRY | keys)) == ["cat", "lgb"]


def test_folds_file_without_a_test_template_is_ambiguous(workspace):
    keys = {key: value for key, value in REGISTRY.items() if key != "test"}
    registry = workspace.write_file("r.yaml", keys | {"cv": {"path": "oof/lgb.csv", "column": "fold"}})
    assert "oof/lgb.csv, which is cv.path" in workspace.run_expecting_error("compare", registry)


def test_table_that_a_glob_matches_is_not_a_source(workspace):
    workspace.write_table("oof/folds.csv", id=range(20), fold=[0, 1] * 10)
    record = workspace.build(REGISTRY | {"cv": {"path": "oof/folds.csv", "column": "fold"}})
    assert list_source_names(record) == ["cat", "lgb"]


def test_one_name_from_two_directories_is_rejected(workspace):
    workspace.write_source("ana/cat.csv", [6.5, 11.5])
    message = workspace.build_expecting_error(
        {"test": "sub/{name}.csv", "sources": {"*": 1, "c*": {"test": "ana/{name}.csv"}}}
    )
    assert "sub/cat.csv would be dropped" in message
    record = workspace.build({"test": "{name}.csv", "sources": ["sub/*", "ana/*"]})
    assert list_source_names(record) == ["sub/cat", "sub/lgb", "ana/cat"]


def test_later_glob_changes_the_weight_of_the_same_files(workspace):
    record = workspace.build({"test": "sub/{name}.csv", "sources": {"*": 1, "c*": 3}})
    assert record["segments"][0]["weights"] == {"cat": 0.75, "lgb": 0.25}


def test_blend_counts_a_repeated_file_each_time(workspace):
    workspace.run_successfully("blend", "sub/cat.csv", "sub/lgb.csv", "sub/cat.csv", "--weights", "1,4,3")
    assert workspace.read_values() == [4.875, 11.875]


def test_api_rejects_names_that_collide(workspace):
    values = np.array([0.25, 0.5])
    with pytest.raises(kensemble.KensembleError, match="two sources are named '1'"):
        kensemble.blend({1: values, "1": values})
    with pytest.raises(kensemble.KensembleError, match="'1' twice"):
        kensemble.build({"sources": {1: values, "1": values}})
