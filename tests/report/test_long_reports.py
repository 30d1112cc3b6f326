"""Test that reports on many sources fit one screen, and that `--all` lists every source."""

import re

import numpy as np
import pytest

SOURCE_NAMES = [f"model{index:03}" for index in range(200)]
ROW_COUNT = 100
SCREEN_WIDTH = 100
SCREEN_HEIGHT = 50
COMMANDS = ["build", "inspect", "sources"]


@pytest.fixture
def registry_path(workspace):
    """A registry of 200 sources whose noise increases with their number."""
    rng = np.random.default_rng(0)
    y, test_y = rng.normal(size=(2, ROW_COUNT))
    noise = rng.normal(size=(len(SOURCE_NAMES), ROW_COUNT))
    noise /= np.sqrt(np.mean(noise**2, axis=1, keepdims=True))
    noise *= np.linspace(0.4, 0.8, len(SOURCE_NAMES))[:, None]
    for name, errors in zip(SOURCE_NAMES, noise):
        workspace.write_table(f"oof/{name}.csv", id=range(ROW_COUNT), y=y, t=y + errors)
        workspace.write_source(f"test/{name}.csv", test_y + errors)
    registry = {"oof": "oof/{name}.csv", "test": "test/{name}.csv", "labels": "y", "metric": "rmse", "sources": "*"}
    return workspace.write_file("registry.yaml", registry)


def render_report(workspace, *arguments):
    return workspace.run_successfully(*arguments, env={"COLUMNS": str(SCREEN_WIDTH)})


def split_tables(report):
    """Return the source names of each table in `report`, in row order."""
    tables = re.split(r"^source ", report, flags=re.MULTILINE)[1:]
    return [re.findall(r"^(model\d+) ", table, re.MULTILINE) for table in tables]


@pytest.mark.parametrize("command", COMMANDS)
def test_report_of_200_sources_fits_one_screen_and_counts_omitted_rows(workspace, registry_path, command):
    report = render_report(workspace, command, registry_path)
    lines = report.splitlines()
    assert len(lines) <= SCREEN_HEIGHT
    assert max(map(len, lines)) <= SCREEN_WIDTH
    tables = split_tables(report)
    omitted_counts = re.findall(r"^\.\.\. (\d+) more sources.*--all lists them", report, re.MULTILINE)
    assert tables
    for names, omitted_count in zip(tables, omitted_counts, strict=True):
        assert names
        assert len(names) + int(omitted_count) == len(SOURCE_NAMES)
    if command != "build":  # which sorts by weight, not by score
        assert tables[0] == SOURCE_NAMES[: len(tables[0])]


@pytest.mark.parametrize("command", COMMANDS)
def test_all_flag_lists_every_source_in_every_table(workspace, registry_path, command):
    report = render_report(workspace, command, registry_path, "--all")
    assert "--all lists them" not in report
    tables = split_tables(report)
    assert tables
    for names in tables:
        assert sorted(set(names)) == SOURCE_NAMES
