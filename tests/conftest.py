"""Fixtures that all tests share."""

import csv
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from kensemble.cli import cli

# A shell starts background jobs with SIGINT ignored, which would hang the tests that send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Workspace:
    """A temporary working directory, with methods that write inputs, run commands and read outputs."""

    def __init__(self, path):
        self.path = path

    def write_file(self, name, content):
        """Write bytes unchanged, a dict as JSON (which is valid YAML), or a string after dedenting it."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps(content, indent=1)
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        path.write_bytes(content)
        return path

    def write_table(self, name, **columns):
        rows = [columns, *zip(*columns.values(), strict=True)]
        return self.write_file(name, "".join(",".join(map(str, row)) + "\n" for row in rows).encode())

    def write_source(self, name, values, ids=None):
        """Write a CSV file with the columns `id` and `t`."""
        return self.write_table(name, id=range(len(values)) if ids is None else ids, t=values)

    def run(self, *arguments, **options):
        return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False, **options)

    def run_subprocess(self, *arguments, **options):
        """Run the command line in a subprocess; `options` are passed to `subprocess.run`."""
        command = [sys.executable, "-m", "kensemble", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)

    def run_successfully(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.exit_code == 0, result.output
        return result.stdout

    def run_json(self, *arguments):
        return json.loads(self.run_successfully(*arguments, "--json"))

    def run_expecting_error(self, *arguments):
        """Assert that the command exits with status 2 and leaves submission.csv unchanged; return its stderr."""
        output = self.path / "submission.csv"
        original_bytes = output.read_bytes() if output.exists() else None
        result = self.run(*arguments)
        assert result.exit_code == 2, result.output
        assert (output.read_bytes() if output.exists() else None) == original_bytes
        assert not list(self.path.glob(".*part"))
        return result.stderr

    def build(self, registry, *arguments):
        return self.run_json("build", self.write_file("registry.yaml", registry), *arguments)

    def build_expecting_error(self, registry, *arguments):
        return self.run_expecting_error("build", self.write_file("registry.yaml", registry), *arguments)

    def read_cells(self, column, name="submission.csv"):
        with (self.path / name).open(newline="", encoding="utf-8") as file:
            return [row[column] for row in csv.DictReader(file)]

    def read_values(self, column="t", name="submission.csv"):
        return [float(cell) for cell in self.read_cells(column, name)]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    working_directory = tmp_path / "work"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    for name in list(os.environ):
        if name.startswith("KENSEMBLE_") and name != "KENSEMBLE_REAL_DATA":
            monkeypatch.delenv(name)
    monkeypatch.setenv("KENSEMBLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KENSEMBLE_HOME", str(tmp_path / "home"))
    return Workspace(working_directory)


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real competition files, which are not part of the project."""
    if not os.environ.get("KENSEMBLE_REAL_DATA"):
        pytest.skip("KENSEMBLE_REAL_DATA is not set")
    return Path(os.environ["KENSEMBLE_REAL_DATA"])


@pytest.fixture(scope="session")
def project_directory():
    return Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def commands():
    """Every click command and subcommand, by its full name such as "runs list"."""
    commands_by_name = {}
    for name in cli.list_commands(None):
        command = cli.get_command(None, name)
        commands_by_name[name] = command
        for subcommand_name, subcommand in getattr(command, "commands", {}).items():
            commands_by_name[f"{name} {subcommand_name}"] = subcommand
    return commands_by_name
