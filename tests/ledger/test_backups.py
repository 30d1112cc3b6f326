"""No command overwrites an input, and any other file that kensemble did not write is backed up."""

import os
import shutil

import pytest

import kensemble
from kensemble.io import atomic
from kensemble.ledger import backups

USER_CONTENT = b"id,t\n0,7\n1,8\n"
LABELLED = {"test": "{name}.csv", "oof": "oof_{name}.csv", "labels": "y", "metric": "rmse", "sources": ["a", "b"]}


@pytest.fixture
def workspace(workspace):
    for name, offset in (("a", 0.25), ("b", -0.5)):
        workspace.write_source(f"{name}.csv", [5 + offset, 12 + offset])
        workspace.write_table(f"oof_{name}.csv", id=range(20), y=range(20), t=[value + offset for value in range(20)])
    workspace.write_file("r.yaml", LABELLED)
    return workspace


def list_backups(workspace):
    return sorted((workspace.path.parent / "home/backups").glob("*/*"))


@pytest.mark.parametrize(
    "keys",
    [
        {"sources": {"a.csv": 1, "old": {"test": "keep.csv", "weight": 0}}},
        {"sources": {"a.csv": 1, "k*.csv": {"enabled": False}}},
        {"sources": {"a.csv": 1, "old": {"oof": ["missing.csv", "keep.csv"], "enabled": False}}},
        {"sources": ["a.csv"], "variants": {"other": {"sources": {"a.csv": {"test": "keep.csv"}}}}},
        {"sources": {"a.csv": 1, "inner": {"registry": "inner.yaml"}}},
        {"sources": {"a.csv": 1, "inner": {"registry": "inner.yaml", "enabled": False}}},
    ],
)
def test_build_rejects_an_unread_input_as_output(workspace, keys):
    workspace.write_file("keep.csv", USER_CONTENT)
    workspace.write_file(
        "inner.yaml", {"sources": {"b.csv": 1, "keep.csv": 0, "outer": {"registry": "r.yaml", "weight": 0}}}
    )
    assert "keep.csv: it is also an input" in workspace.build_expecting_error(keys, "-o", "keep.csv")
    assert (workspace.path / "keep.csv").read_bytes() == USER_CONTENT


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("target", ["oof_a.csv", "r.yaml", "steps.py"])
def test_build_rejects_a_link_to_an_input(workspace, link, target):
    workspace.write_file("steps.py", "")
    link(target, "alias.csv")
    message = workspace.run_expecting_error("build", "r.yaml", "--plugins", "steps.py", "-o", "alias.csv")
    assert f"also an input ({target})" in message


def test_build_rejects_an_input_spelled_through_a_missing_directory(workspace):
    assert "also an input" in workspace.run_expecting_error("build", "r.yaml", "-o", "missing/../a.csv")


@pytest.mark.parametrize(
    "arguments",
    [
        ["build", "r.yaml", "--save-oof", "keep.csv"],
        ["compare", "r.yaml", "--export", "keep.csv"],
        ["tta", "r.yaml", "--side", "oof", "--budget", 5, "-o", "keep.csv"],
        ["runs", "restore", "r.yaml", "-o", "keep.csv"],
        ["freeze", "r.yaml", "-o", "alias.json"],
        ["inspect", "r.yaml", "--html", "alias.html"],
    ],
)
def test_each_command_rejects_a_disabled_source_as_output(workspace, arguments):
    workspace.write_file("keep.csv", USER_CONTENT)
    os.link("keep.csv", "alias.json")
    os.link("keep.csv", "alias.html")
    workspace.write_file("r.yaml", LABELLED | {"sources": {"a": 1, "b": 1, "keep": {"enabled": False}}})
    workspace.run_successfully("build", "r.yaml")
    assert "also an input" in workspace.run_expecting_error(*arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        ["build", "r.yaml", "-o", "mine.csv"],
        ["build", "r.yaml", "--save-oof", "mine.csv"],
        ["blend", "a.csv", "b.csv", "-o", "mine.csv"],
        ["compare", "r.yaml", "--only", "mean", "--export", "mine.md"],
        ["runs", "restore", "r.yaml", "-o", "mine.csv"],
        ["runs", "plot", "r.yaml", "--html", "mine.html"],
        ["freeze", "r.yaml", "-o", "mine.json"],
        ["apply", "frozen.json", "-o", "mine.csv"],
        ["tta", "draws.yaml", "--budget", 5, "-o", "mine.csv"],
    ],
)
def test_each_command_backs_up_a_user_file_but_not_its_own(workspace, arguments):
    workspace.write_table("draws.csv", id=[0, 1], d0=[0.1, 0.5], d1=[0.2, 0.9])
    workspace.write_file("draws.yaml", {"sources": {"draws.csv": {"test": {"draws": "d*"}}}})
    workspace.run_successfully("build", "r.yaml")
    workspace.run_successfully("freeze", "r.yaml")
    target = workspace.write_file(arguments[-1], USER_CONTENT)
    notes = workspace.run_json(*arguments)["notes"]
    [backup] = list_backups(workspace)
    assert backup.read_bytes() == USER_CONTENT != target.read_bytes()
    assert os.path.samefile(notes[-1].partition("its backup is ")[2], backup)
    assert "its backup" not in workspace.run_successfully(*arguments)
    assert list_backups(workspace) == [backup]
    workspace.write_file(arguments[-1], USER_CONTENT)
    assert "backups" in workspace.run_successfully(*arguments)
    assert list_backups(workspace) == [backup]


def test_api_backs_up_a_user_file(workspace):
    workspace.write_file("mine.csv", USER_CONTENT)
    result = kensemble.blend(["a.csv", "b.csv"], output="mine.csv")
    [backup] = list_backups(workspace)
    assert backup.parent.name in result.notes[-1]


def test_edited_output_is_backed_up_even_with_the_same_size_and_mtime(workspace):
    workspace.run_successfully("build", "r.yaml")
    output = workspace.path / "submission.csv"
    status = output.stat()
    edited = output.read_bytes().replace(b"4", b"5")
    output.write_bytes(edited)
    os.utime(output, ns=(status.st_atime_ns, status.st_mtime_ns))
    workspace.run_successfully("build", "r.yaml")
    assert [backup.read_bytes() for backup in list_backups(workspace)] == [edited]


def test_failed_backup_leaves_every_output_unchanged(workspace):
    workspace.write_file("../home/backups", "a file in place of the directory")
    workspace.write_file("mine.csv", USER_CONTENT)
    assert "KENSEMBLE_HOME" in workspace.run_expecting_error("build", "r.yaml", "--save-oof", "mine.csv")
    assert (workspace.path / "mine.csv").read_bytes() == USER_CONTENT
    assert workspace.run_json("runs", "r.yaml") == []


def test_large_own_output_is_not_hashed_again(workspace, monkeypatch):
    monkeypatch.setattr(backups, "_MIN_BYTES_TO_TRUST_STAT", 0)
    monkeypatch.setattr(backups, "compute_file_digest", lambda path: pytest.fail(f"{path} was hashed"))
    for _ in range(2):
        workspace.run_successfully("build", "r.yaml", "--save-oof", "held_out.csv")


def test_recorded_output_without_a_manifest_is_not_backed_up(workspace):
    workspace.run_successfully("build", "r.yaml")
    shutil.rmtree(workspace.path.parent / "home/outputs")
    workspace.run_successfully("build", "r.yaml")
    assert list_backups(workspace) == []


def test_hard_link_made_during_a_build_is_not_a_change(workspace):
    def link_input(pred):
        if not os.path.exists("link.csv"):
            os.link("a.csv", "link.csv")
        return pred

    result = kensemble.blend(["a.csv", "b.csv"], postprocess=link_input)
    assert os.path.exists("link.csv")
    assert result.to_numpy().tolist() == [4.875, 11.875]


def test_windows_sweep_keeps_a_part_file_that_was_just_closed(tmp_path, monkeypatch):
    abandoned = tmp_path / ".abandoned.kensemble-part"
    abandoned.touch()
    replace = os.replace

    def sweep_and_replace(source, target):
        os.utime(abandoned, (0, 0))
        atomic.remove_stale_partial_files(tmp_path)
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(atomic.sys, "platform", "win32")
        patch.setattr(atomic.os, "replace", sweep_and_replace)
        with atomic.replace_atomically(tmp_path / "out.csv") as file:
            os.utime(file.name, (0, 0))
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]
