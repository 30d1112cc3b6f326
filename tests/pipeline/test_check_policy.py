"""Turning a check off: by flag, by registry key and in Python, and in what is stored."""

import numpy as np
import pytest

import kensemble
from kensemble.checks import Check
from kensemble.ledger.recipe import serialize_blend

VALUES = np.linspace(0.1, 0.9, 50)
REGISTRY = {"sources": ["a.csv", "b.csv"]}


@pytest.fixture(autouse=True)
def mixed_scales(workspace):
    workspace.write_source("a.csv", VALUES)
    workspace.write_source("b.csv", 100 * VALUES)
    workspace.write_file("registry.yaml", REGISTRY)


@pytest.mark.parametrize(
    "command",
    [
        ["build", "registry.yaml"],
        ["check", "registry.yaml"],
        ["freeze", "registry.yaml"],
        ["compare", "registry.yaml", "--only", "mean"],
        ["blend", "a.csv", "b.csv"],
    ],
)
def test_flag_turns_off_only_the_named_check(workspace, command):
    assert "source_scale" in workspace.run_expecting_error(*command, "--skip-check", "test_scale")
    notes = workspace.run_json(*command, "--skip-check", "source_scale")["notes"]
    assert any("skipped check source_scale" in note for note in notes)


def test_unknown_name_gets_a_suggestion(workspace):
    assert "Did you mean 'source_scale'" in workspace.build_expecting_error(REGISTRY | {"skip_checks": "source_scal"})
    assert "Did you mean 'test_scale'" in workspace.build_expecting_error(REGISTRY, "--skip-check", "test-scale")


def test_python_api_takes_skip_checks():
    with pytest.raises(kensemble.KensembleError, match=r"source_scale$"):
        kensemble.blend([VALUES, 100 * VALUES])
    kensemble.blend([VALUES, 100 * VALUES], skip_checks=["source_scale"])
    for function in (kensemble.build, kensemble.check, kensemble.compare):
        function("registry.yaml", skip_checks="source_scale")


def test_frozen_blend_keeps_the_skipped_checks(workspace):
    workspace.run_successfully("freeze", "registry.yaml", "--skip-check", "source_scale")
    workspace.run_successfully("apply", "frozen.json")
    np.testing.assert_allclose(workspace.read_values(), 50.5 * VALUES)


@pytest.mark.parametrize("predates_checks", [False, True])
def test_restore_reproduces_a_run_that_a_check_would_reject(workspace, monkeypatch, predates_checks):
    def create_old_recipe(*arguments):
        return {key: value for key, value in serialize_blend(*arguments).items() if key != "skip_checks"}

    if predates_checks:
        monkeypatch.setattr("kensemble.commands.snapshots.serialize_blend", create_old_recipe)
    workspace.run_successfully("build", "registry.yaml", "--skip-check", "source_scale")
    workspace.run_successfully("runs", "restore", "registry.yaml", "-o", "restored.csv")
    assert (workspace.path / "restored.csv").read_bytes() == (workspace.path / "submission.csv").read_bytes()


def test_every_check_is_documented(project_directory):
    manual = (project_directory / "docs/checks.md").read_text()
    assert [check for check in Check if f"| `{check}` |" not in manual] == []
