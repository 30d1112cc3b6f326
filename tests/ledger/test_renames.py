"""A renamed registry keeps its runs, and other registries do not get them."""

import os

import pytest

REGISTRY = {"sources": ["subs/*.csv"]}


@pytest.fixture
def first_run(workspace):
    workspace.write_source("subs/a.csv", [0.1, 0.4])
    workspace.write_source("subs/b.csv", [0.3, 0.5])
    return workspace.run_json("build", workspace.write_file("draft.yaml", REGISTRY), "-o", "subs/v1.csv")["id"]


def list_run_ids(workspace, registry):
    return [run["id"] for run in workspace.run_json("runs", registry)]


@pytest.mark.parametrize("edit", [{}, {"combine": "median"}])
def test_renamed_registry_keeps_runs_and_skips_its_outputs(workspace, first_run, edit):
    os.rename("draft.yaml", "final.yaml")
    workspace.write_file("final.yaml", REGISTRY | edit)
    assert list_run_ids(workspace, "final.yaml") == [first_run]
    record = workspace.run_json("build", "final.yaml", "-o", "subs/v2.csv")
    assert [source["name"] for source in record["segments"][0]["sources"]] == ["subs/a.csv", "subs/b.csv"]
    workspace.write_file("draft.yaml", REGISTRY)
    assert list_run_ids(workspace, "final.yaml") == [record["id"], first_run]
    assert list_run_ids(workspace, "draft.yaml") == []


def test_rename_over_another_registry_keeps_the_runs_of_both(workspace, first_run):
    other_run = workspace.run_json("build", workspace.write_file("final.yaml", {"sources": ["subs/a.csv"]}))["id"]
    os.replace("draft.yaml", "final.yaml")
    assert list_run_ids(workspace, "final.yaml") == [other_run, first_run]


def test_copied_registry_has_separate_runs(workspace, first_run):
    copy_run = workspace.run_json("build", workspace.write_file("copy.yaml", REGISTRY))["id"]
    assert list_run_ids(workspace, "copy.yaml") == [copy_run]
    os.remove("draft.yaml")
    assert list_run_ids(workspace, "copy.yaml") == [copy_run]
    assert list_run_ids(workspace, "draft.yaml") == [first_run]


def test_unrelated_registry_does_not_get_the_runs_of_a_deleted_one(workspace, first_run):
    os.remove("draft.yaml")
    assert list_run_ids(workspace, workspace.write_file("stack.yaml", {"sources": ["subs/v1.csv"]})) == []


def test_exact_copy_takes_precedence_over_a_similar_registry(workspace, first_run):
    os.rename("draft.yaml", "final.yaml")
    assert list_run_ids(workspace, workspace.write_file("median.yaml", REGISTRY | {"combine": "median"})) == []
