"""Check that the manual's examples work and that it documents every public name.

A page's Python blocks run in order, except one whose fence follows the line `<!-- not run -->`. Every `kensemble`
command is parsed. Those that use the shipped `registries/` or create a plugin are also run, unless they call Kaggle.
"""

import ast
import glob
import json
import re
import shlex
import shutil
from pathlib import Path

import click
import pandas as pd
import pytest
import yaml
from sklearn.metrics import log_loss

import kensemble
from kensemble.cli import cli
from kensemble.plugin import hookspecs
from kensemble.registry import schema
from kensemble.registry.catalog import load_catalog
from kensemble.registry.steps import StepResolver
from kensemble.registry.yaml_loader import YamlDocument

PROJECT_DIRECTORY = Path(__file__).parents[1]
PAGES = [PROJECT_DIRECTORY / "README.md", *sorted(PROJECT_DIRECTORY.glob("docs/*.md"))]
MONTH_PAGE = PROJECT_DIRECTORY / "docs/month.md"  # has its own test, which checks its results
CODE_BLOCK_PATTERN = re.compile(r"^(<!-- not run -->\n+)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)")
KAGGLE_COMMANDS = ("submit", "sync")
PLUGIN_KIND_BY_KEY = {
    "normalize": "normalizer",
    "combine": "combiner",
    "postprocess": "postprocessor",
    "transform": "postprocessor",
    "metric": "metric",
}


def read_code_blocks(page, *languages):
    blocks = CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))
    return [code for skip_marker, language, code in blocks if language in languages and not skip_marker]


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text(encoding="utf-8"))


def read_commands(page):
    script = "\n".join(read_code_blocks(page, "sh", "")).replace("\\\n", " ")
    return [line for line in re.split(r"\n| && ", script) if line.startswith("kensemble ")]


def read_inline_code_words(*page_names):
    """Return the words in backticks on the pages named `page_names`, or on every page."""
    prose = "\n".join(read_prose(page) for page in PAGES if not page_names or page.name in page_names)
    return set(re.findall(r"[-\w]+", " ".join(re.findall(r"`([^`\n]+)`", prose))))


def parametrize_by_page(parameter_name, read_items):
    """Create one case for each page for which `read_items(page)` is not empty."""
    cases = []
    for page in PAGES:
        items = read_items(page)
        if items:
            cases.append(pytest.param(page, items, id=page.name))
    assert cases, f"no page has {parameter_name}"
    return pytest.mark.parametrize(("page", parameter_name), cases)


@pytest.fixture
def checkout(workspace):
    """A workspace with the project's example registries and plugins."""
    for name in ("registries", "plugins"):
        shutil.copytree(PROJECT_DIRECTORY / name, name, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    return workspace


def parse_arguments(arguments):
    """Parse `arguments` without running the command; click raises a usage error if they are invalid."""
    context = cli.make_context("kensemble", ["build"])
    while isinstance(context.command, click.Group):
        name, command, arguments = context.command.resolve_command(context, arguments)
        if isinstance(command, click.Group) and (not arguments or arguments[0] not in command.commands):
            arguments = ["list", *arguments]  # the default subcommand
        context = command.make_context(name, list(arguments), context)


def expand_globs(arguments, line):
    """Expand the globs in `arguments` as a shell would, except those that are quoted in `line`."""
    unquoted_words = line.split()
    expanded = []
    for argument in arguments:
        matches = sorted(glob.glob(argument)) if argument in unquoted_words else []
        expanded.extend(matches or [argument])
    return expanded


@parametrize_by_page("command_lines", read_commands)
def test_commands_parse_and_run(page, command_lines, checkout):
    for line in command_lines:
        arguments = shlex.split(line.partition(" > ")[0], comments=True)[1:]
        parse_arguments(arguments)
        has_inputs = "registries/" in line or "plugins new" in line
        if has_inputs and arguments[0] not in KAGGLE_COMMANDS:
            checkout.run_successfully(*expand_globs(arguments, line))


def run_python_blocks(page, blocks):
    """Run `blocks` in one namespace, and return it."""
    namespace = {"__name__": "__main__"}
    for code in blocks:
        exec(compile(code, page.name, "exec"), namespace)
    return namespace


@parametrize_by_page("blocks", lambda page: [] if page == MONTH_PAGE else read_code_blocks(page, "python"))
def test_python_blocks_run(page, blocks, checkout):
    run_python_blocks(page, blocks)


def test_month_example_beats_every_model_on_hidden_rows(workspace):
    namespace = run_python_blocks(MONTH_PAGE, read_code_blocks(MONTH_PAGE, "python"))
    models = namespace["models"]
    hidden_labels = namespace["y_hidden"]

    intervals = {ablation.name: ablation.interval for ablation in namespace["ablation"].ablations}
    assert intervals["me/neighbours"][0] > 0
    assert intervals["me/stump"][0] <= 0
    assert {row.name for row in namespace["ranking"].rows} == models.keys()

    kept_names = set(namespace["pruning"].sources)
    assert 2 <= len(kept_names) <= 3
    assert {name.partition("/")[0] for name in kept_names} == {"me", "ana"}
    assert namespace["predictions"].keys() == kept_names
    assert not list(workspace.path.rglob("test.parquet"))

    submission = pd.read_csv("submission.csv", index_col="id")["odd"]
    assert sorted(submission.index) == sorted(hidden_labels.index)
    blend_score = log_loss(hidden_labels, submission[hidden_labels.index])
    model_scores = [log_loss(hidden_labels, model.predict_proba(namespace["X_hidden"])) for model in models.values()]
    assert blend_score < min(model_scores)
    assert blend_score == pytest.approx(namespace["pruning"].score, abs=0.03)


def iter_steps(config):
    """Yield (plugin kind, value) for each key that names steps, at any depth of `config`."""
    if isinstance(config, dict):
        for entry in config.values():
            yield from iter_steps(entry)
    elif isinstance(config, schema.ConfigModel):
        for key, value in config:
            if isinstance(config, schema.ReduceConfig):
                yield "combiner", value
            elif key in PLUGIN_KIND_BY_KEY:
                yield PLUGIN_KIND_BY_KEY[key], value
            else:
                yield from iter_steps(value)


def find_step_errors(registry_fragment):
    """Validate the keys of `registry_fragment`, and return the errors in its step names and options."""
    config = schema.RegistryConfig.model_validate({"sources": ["a.csv"]} | yaml.safe_load(registry_fragment))
    resolver = StepResolver(YamlDocument(""), load_catalog([PROJECT_DIRECTORY / "plugins"]))
    for kind, value in iter_steps(config):
        resolver.resolve_steps(value, kind, ())
    return [message for _, message in resolver.document.problems]


@parametrize_by_page("blocks", lambda page: read_code_blocks(page, "yaml"))
def test_yaml_blocks_have_valid_keys_steps_and_options(page, blocks):
    for code in blocks:
        assert find_step_errors(code) == []


@pytest.mark.parametrize(
    ("registry_fragment", "message"),
    [
        ("metric: acu", "unknown metric"),
        ("sources: {a: {normalize: [rank, zcore]}}", "unknown normalizer"),
        ("reduce: {models: meen}", "unknown combiner"),
        ("variants: {v: {combine: {use: greedy, runds: 5}}}", "has no option 'runds'"),
        ("output: {transform: {use: clip, low: x}}", "option 'low'"),
    ],
)
def test_yaml_validation_detects_invalid_steps(registry_fragment, message):
    [error] = find_step_errors(registry_fragment)
    assert message in error


@parametrize_by_page("links", lambda page: RELATIVE_LINK_PATTERN.findall(read_prose(page)))
def test_relative_links_resolve(page, links):
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^-\w ]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_example_notebook_runs_and_renders_tables(checkout, monkeypatch):
    (checkout.path / "docs").mkdir()
    monkeypatch.chdir("docs")
    notebook = json.loads((PROJECT_DIRECTORY / "docs/example.ipynb").read_text(encoding="utf-8"))
    code = "\n".join("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    namespace = {"__name__": "__main__"}
    html_outputs = []
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Expr):
            html_outputs.append(eval(ast.unparse(statement), namespace)._repr_html_())
        else:
            exec(ast.unparse(statement), namespace)
    assert html_outputs
    assert all("<table" in html for html in html_outputs)
    assert kensemble.check("submission.csv", sample="../registries/data/tumours/sample_submission.csv").ok


def test_every_command_and_option_is_documented(commands):
    documented = read_inline_code_words("commands.md")
    parameters = [parameter for command in commands.values() for parameter in command.params]
    option_flags = [parameter.opts for parameter in parameters if isinstance(parameter, click.Option)]
    assert [name for name in commands if not documented.issuperset(name.split())] == []
    assert [flags for flags in option_flags if documented.isdisjoint(flags)] == []


def test_every_registry_key_is_documented():
    keys = set()
    for member in vars(schema).values():
        if isinstance(member, type) and issubclass(member, schema.ConfigModel):
            keys.update(member.model_fields)
    assert keys - read_inline_code_words("registry.md") == set()


def test_every_builtin_and_its_options_are_documented():
    expected = set()
    for kind, plugins in load_catalog().builtins.items():
        for plugin in plugins.values():
            if kind == "loader":
                expected.update(suffix.lstrip(".") for suffix in plugin.traits.suffixes)
            else:
                expected.update([plugin.name, *plugin.options])
    assert expected - read_inline_code_words() == set()


def test_every_hook_and_export_is_documented():
    hook_names = {name for name in vars(hookspecs) if name.startswith("kensemble_")}
    expected = hook_names | set(kensemble.__all__)
    assert expected - read_inline_code_words("plugins.md", "python.md") == set()
