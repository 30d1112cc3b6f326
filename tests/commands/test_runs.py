"""The ledger: what is recorded, and what can be restored."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from ledger_cases import write_competition

REGISTRY_PATH = "registry.yaml"
PLUGIN = """
from kensemble import combiner

@combiner(learned=True)
def closure(training):
    level = training.truth.y.mean()
    return lambda preds: (preds.mean(axis=0) + level) / 2
"""


@pytest.fixture
def glob_keys(workspace):
    workspace.write_source("subs/a.csv", [1, 2, 4])
    workspace.write_source("subs/b.csv", [3, 2, 8])
    return {"sources": ["subs/*.csv"]}


def read_output(workspace, name="submission.csv"):
    return (workspace.path / name).read_bytes()


def test_runs_lists_shows_and_annotates_a_run(workspace):
    record = workspace.build(write_competition(workspace) | {"combine": "greedy"})
    workspace.run_successfully("blend", "test/a.csv", "test/b.csv")
    workspace.run_successfully("runs", "note", REGISTRY_PATH, record["id"][:5], "[bold]best\x1b")
    workspace.run_successfully("runs", REGISTRY_PATH, "score", "last", "-0.5", "--private", "0.25")
    [row] = workspace.run_json("runs", REGISTRY_PATH)
    assert [row[key] for key in ("id", "score", "public", "private")] == [
        record["id"],
        record["score"]["held_out"],
        -0.5,
        0.25,
    ]
    assert "[bold]best\\x1b" in workspace.run_successfully("runs", REGISTRY_PATH)
    assert len(workspace.run_json("runs")) == 2
    details = workspace.run_json("runs", "show", REGISTRY_PATH)
    assert details["report"]["segments"] == record["segments"]
    assert details["report"]["versions"]["numpy"] == np.__version__
    assert len(details["snapshot"]["inputs"]) == 7
    assert details["snapshot"]["fit"]["models"]
    assert "oof/c.csv" in workspace.run_successfully("runs", "show", REGISTRY_PATH)
    assert "no run 'zz'" in workspace.run_expecting_error("runs", "show", REGISTRY_PATH, "zz")
    assert "finite" in workspace.run_expecting_error("runs", "score", REGISTRY_PATH, "last", "nan")


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.zip", "out.parquet"])
def test_restore_ignores_changed_registry_and_glob_matches(workspace, glob_keys, name):
    run = workspace.build(glob_keys | {"output": {"digits": 2, "transform": "log1p"}}, "-o", name)["id"]
    workspace.write_source("subs/c.csv", [0, 0, 0])
    workspace.write_file(REGISTRY_PATH, "not: [a registry")
    assert read_output(workspace, workspace.run_json("runs", "restore", REGISTRY_PATH, run)["output"]) == read_output(
        workspace, name
    )


@pytest.mark.parametrize("large", [False, True])
def test_restore_names_the_input_that_changed(workspace, glob_keys, monkeypatch, large):
    if large:
        monkeypatch.setattr("kensemble.data.inputs._MAX_FULLY_HASHED_BYTES", 1)
    workspace.build(glob_keys)
    workspace.write_source("subs/b.csv", [3, 2, 9])
    message = workspace.run_expecting_error("runs", "restore", REGISTRY_PATH, "-o", "submission.csv")
    assert "b.csv has changed" in message
    assert "a.csv" not in message
    (workspace.path / "subs/a.csv").unlink()
    assert "a.csv is missing" in workspace.run_expecting_error("runs", "restore", REGISTRY_PATH)


def test_restore_refits_a_closure_and_runs_only_named_plugins(workspace):
    workspace.write_file("mine.py", PLUGIN)
    keys = write_competition(workspace)
    run = workspace.build(keys | {"combine": "closure", "plugins": "mine.py"})["id"]
    workspace.write_file(REGISTRY_PATH, keys)
    assert "--plugins" in workspace.run_expecting_error("runs", "restore", REGISTRY_PATH, run)
    workspace.run_successfully("runs", "restore", REGISTRY_PATH, run, "--plugins", "mine.py", "-o", "again.csv")
    assert read_output(workspace, "again.csv") == read_output(workspace)
    workspace.write_file("mine.py", PLUGIN.replace("/ 2", "/ 3"))
    assert "mine.py has changed" in workspace.run_expecting_error(
        "runs", "restore", REGISTRY_PATH, run, "--plugins", "mine.py"
    )


def test_diff_reports_recipe_weights_and_predictions(workspace, glob_keys):
    first = workspace.build(glob_keys)["id"]
    workspace.build({"sources": {"subs/a.csv": 3, "subs/b.csv": 1}})
    record = workspace.run_json("runs", "diff", REGISTRY_PATH, first)
    assert record["recipe"] == [{"key": "sources.subs/a.csv.weight", "before": 1, "after": 3}]
    assert [(change["before"], change["after"]) for change in record["weights"]] == [(0.5, 0.75), (0.5, 0.25)]
    assert [record["predictions"][key] for key in ("changed", "mean", "largest")] == [2, 0.5, 1]
    assert "2 of 3 rows differ" in workspace.run_successfully("runs", "diff", REGISTRY_PATH, first)


def test_local_ledger_moves_with_its_directory(workspace, glob_keys, monkeypatch):
    monkeypatch.delenv("KENSEMBLE_HOME")
    workspace.write_source("old/a.csv", [1, 2])
    workspace.run_successfully("check", workspace.write_file("old/r.yaml", {"sources": ["a.csv"]}))
    assert workspace.run_json("runs", "old/r.yaml") == []
    assert not (workspace.path / "old/.kensemble").exists()
    workspace.run_successfully("build", "old/r.yaml")
    (workspace.path / "old").rename(workspace.path / "new")
    assert read_output(workspace, workspace.run_json("runs", "restore", "new/r.yaml")["output"]) == read_output(
        workspace
    )


@pytest.mark.parametrize("fault", ["not a directory", "garbage", "newer"])
def test_unwritable_ledger_does_not_stop_build(workspace, glob_keys, tmp_path, fault):
    ledger = tmp_path / "home/ledger.sqlite"
    if fault == "not a directory":
        ledger.parent.write_text("")
    else:
        workspace.build(glob_keys)
        with closing(sqlite3.connect(ledger)) as connection:
            connection.execute("PRAGMA user_version = 2")
        if fault == "garbage":
            ledger.write_bytes(b"garbage" * 99)
        assert ("upgrade" if fault == "newer" else "cannot read") in workspace.run_expecting_error(
            "runs", REGISTRY_PATH
        )
    assert "not recorded" in workspace.build(glob_keys | {"combine": "max"})["notes"][-1]
    assert workspace.read_values() == [
        3,
        2,
        8,
    ]


def test_concurrent_builds_and_interrupted_transaction_lose_no_run(workspace, glob_keys):
    workspace.write_file(REGISTRY_PATH, glob_keys)
    script = (
        "from kensemble.commands.recording import build_and_record\n"
        f"for _ in range(8): print(build_and_record('{REGISTRY_PATH}').record.id)"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    ids = {run for process in processes for run in process.communicate()[0].split()}
    interrupted_write = """
import os, pathlib
from kensemble.ledger.database import Ledger
with Ledger(pathlib.Path.cwd()).open_transaction() as connection:
    connection.execute("PRAGMA cache_size = 1")
    connection.execute("UPDATE runs SET id = hex(randomblob(99999))")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", interrupted_write]).returncode == 9
    assert len(ids) == 24
    assert {row["id"] for row in workspace.run_json("runs", REGISTRY_PATH)} == ids


def test_listing_loads_no_numerical_library(workspace, glob_keys):
    run = workspace.build(glob_keys)["id"]
    command = [sys.executable, "-X", "importtime", "-m", "kensemble", "runs", REGISTRY_PATH]
    result = subprocess.run(command, capture_output=True, text=True)
    assert run in result.stdout
    assert not [name for name in ("numpy", "polars", "kagglesdk") if name in result.stderr]
