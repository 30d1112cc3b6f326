"""Test help, shell completion, colour, start-up imports and --watch."""

import _thread
import os
import re
import shlex
import subprocess
import sys
import threading
import time

import click
import pytest

from kensemble import __version__

NUMERICAL_LIBRARIES = {"numpy", "polars", "pandas", "pyarrow", "scipy", "sklearn", "xgboost", "matplotlib"}


def find_numerical_imports(*commands):
    code = f"""
import sys
from kensemble.cli import cli
for arguments in {commands!r}:
    cli(arguments, standalone_mode=False)
print(*sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return NUMERICAL_LIBRARIES & set(process.stdout.splitlines()[-1].split())


def test_help_imports_no_numerical_library(commands):
    assert not find_numerical_imports(["--version"], ["--help"], *([*name.split(), "--help"] for name in commands))


def test_fixed_build_imports_only_numpy_and_polars(workspace):
    workspace.write_source("a.csv", [1, 2])
    workspace.write_file("registry.yaml", "sources: [a.csv]\nnormalize: rank")
    assert find_numerical_imports(["build", "registry.yaml"]) == {"numpy", "polars"}


def test_version_flag_prints_package_version(workspace):
    assert workspace.run_successfully("--version") == f"kensemble, version {__version__}\n"


def test_help_examples_exist_and_use_valid_flags(workspace, commands):
    for name, command in commands.items():
        examples = re.findall(r"^ +kensemble (.*)", workspace.run_successfully(*name.split(), "--help"), re.MULTILINE)
        assert examples, f"{name} has no example"
        flags = {flag for parameter in command.params for flag in parameter.opts}
        if isinstance(command, click.Group):
            continue  # its examples use the flags of its subcommands
        for example in examples:
            assert {word for word in shlex.split(example) if re.match(r"--?[a-z]", word)} <= flags, example


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("comp", ["compare"]),
        ("build r.yaml --wa", ["--watch"]),
        ("build r.yaml --variant s", ["soft", "stack"]),
        ("build gone.yaml --variant s", []),
        ("blend a.csv --normalize ran", ["rank", "rankgauss"]),
        ("plugins gre", ["greedy"]),
        ("plugins new me", ["metric"]),
    ],
)
def test_completion_lists_matching_candidates(workspace, command_line, expected):
    workspace.write_file("r.yaml", "sources: [a.csv]\nvariants: {stack: {}, soft: {}, other: {}}")
    env = {"COMP_WORDS": f"kensemble {command_line}", "COMP_CWORD": str(len(command_line.split()))}
    stdout = workspace.run_successfully(env=env | {"_KENSEMBLE_COMPLETE": "bash_complete"}, prog_name="kensemble")
    assert [line.partition(",")[2] for line in stdout.split()] == expected


def test_zsh_completion_script_is_printed(workspace):
    assert "compdef" in workspace.run_subprocess(env=os.environ | {"_KENSEMBLE_COMPLETE": "zsh_source"}).stdout


def test_no_color_disables_colour_codes(workspace, project_directory):
    def find_colour_codes(no_color):
        env = {"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": no_color}
        stdout = workspace.run_successfully("inspect", project_directory / "registries/pixels.yaml", env=env)
        sequences = re.findall(r"\x1b\[([\d;]+)m", stdout)
        return {code for sequence in sequences for code in sequence.split(";") if int(code) >= 30}

    assert find_colour_codes(None)
    assert not find_colour_codes("1")


def test_watch_rebuilds_on_edits_continues_after_errors_and_exits_on_sigint(workspace, monkeypatch):
    plugin = "from kensemble import normalizer\n@normalizer\ndef times(x): return x * {}"
    workspace.write_source("a.csv", [1.0])
    workspace.write_file("p/plugin.py", plugin.format(2))
    workspace.write_file("r.yaml", "sources: [a.csv]")
    edits = [
        ("r.yaml", "sources: [a.csv"),
        ("r.yaml", "sources: [a.csv]\nplugins: p\nnormalize: times"),
        ("p/plugin.py", plugin.format("(")),
        ("p/plugin.py", plugin.format("K") + "\nfrom watched_helper import K"),
        ("p/watched_helper.py", "K = 40"),
    ]
    workspace.write_file("p/watched_helper.py", "K = 3")
    monkeypatch.syspath_prepend(workspace.path / "p")
    output_values = []
    finished = threading.Event()

    def apply_edits():
        """Record the output and apply the next edit each time the command prints "Watching"; then send SIGINT."""
        for edit_index, edit in enumerate([*edits, None]):
            deadline = time.monotonic() + 20
            while sys.stderr.buffer.getvalue().count(b"Watching") <= edit_index and time.monotonic() < deadline:
                time.sleep(0.02)
            output_values.extend(workspace.read_values())
            if edit:
                workspace.write_file(*edit)
        time.sleep(0.6)
        if not finished.is_set():
            _thread.interrupt_main()

    thread = threading.Timer(0.2, apply_edits)
    thread.start()
    result = workspace.run("build", "r.yaml", "--watch")
    finished.set()
    thread.join()
    assert output_values == [1, 1, 2, 2, 3, 40]
    assert result.exit_code == 0
    assert result.stdout.count("Wrote") == 4
    assert "not valid YAML" in result.stderr
    assert "SyntaxError" in result.stderr
