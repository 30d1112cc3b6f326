"""Test plugin discovery and the calling convention of each plugin kind."""

import numpy as np
import pytest
from scipy import special, stats

PLUGIN_IMPORTS = "import numpy as np\nfrom kensemble import *\n"


@pytest.fixture(autouse=True)
def sources(workspace):
    workspace.write_source("a.csv", [1, 2, 6])
    workspace.write_source("b.csv", [3, 6, 0])


def test_options_are_derived_from_signature(workspace):
    code = "@normalizer\ndef shift(x, *, by: float = 1.0, label='a'):\n    '''Add.'''\n    return x + by * len(label)"
    workspace.write_file("custom/shift.py", PLUGIN_IMPORTS + code)
    workspace.write_file("custom/_ignored.py", "raise SystemExit")
    registry = {"sources": ["a.csv"], "plugins": "custom", "normalize": {"use": "shift", "by": "1e1", "label": 123}}
    workspace.build(registry)
    assert workspace.read_values() == [31, 32, 36]
    (description,) = workspace.run_json("plugins", "shift", "--plugins", "custom")["plugins"]
    assert (description["provider"].replace("\\", "/"), description["summary"]) == ("custom/shift.py", "Add.")
    assert [(option["name"], option["default"]) for option in description["options"]] == [("by", 1.0), ("label", "a")]


def test_unlisted_plugin_directory_is_not_executed(workspace):
    workspace.write_file("plugins/bad.py", "open('ran', 'w')")
    workspace.build("sources: [a.csv]")
    assert not (workspace.path / "ran").exists()


def test_hookimpl_registers_plugin(workspace):
    code = (
        "@hookimpl\ndef kensemble_combiners():\n    yield Plugin('combiner', 'last', lambda preds, weights: preds[-1])"
    )
    workspace.run_successfully(
        "blend", "a.csv", "b.csv", "--combine", "last", "--plugins", workspace.write_file("p.py", PLUGIN_IMPORTS + code)
    )
    assert workspace.read_values() == [3, 6, 0]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("@hookimpl\ndef kensemble_combiner(): ...", "unknown hook 'kensemble_combiner'"),
        ("@metric\ndef m(y, pred): ...", "higher_is_better"),
        ("@normalizer(from_='x')\ndef n(x): ...", "has no argument 'from_'"),
        ("@normalizer(form='grups')\ndef n(x): ...", "has no form 'grups'"),
        ("def broken(:", "SyntaxError"),
    ],
)
def test_invalid_plugin_file_is_rejected(workspace, code, message):
    assert message in workspace.run_expecting_error(
        "plugins", "--plugins", workspace.write_file("p.py", PLUGIN_IMPORTS + code)
    )


def test_plugin_traceback_omits_host_frames(workspace):
    plugin = workspace.write_file("p.py", PLUGIN_IMPORTS + "@normalizer\ndef bad(x):\n    return 1 / 0")
    error = workspace.run_expecting_error("blend", "a.csv", "--normalize", "bad", "--plugins", plugin)
    assert "source 'a.csv': normalizer 'bad' raised ZeroDivisionError" in error
    assert [line for line in error.splitlines() if "File" in line] == [f'  File "{plugin.resolve()}", line 5, in bad']


@pytest.mark.parametrize(
    "body",
    [
        "import pandas; return pandas.DataFrame({'id': [2, 1, 0], 't': [9., 8, 7]})",
        "import pandas; return pandas.Series([9., 8, 7], pandas.Index([2, 1, 0], name='id'), name='t')",
        "import pyarrow; return pyarrow.table({'id': ['0', '1', '2'], 't': [7, 8, 9]})",
        "return np.array([7, 8, 9])",
        "import pyarrow; yield from pyarrow.table({'id': [0, 1, 2], 't': [7, 8, 9]}).to_batches(2)",
        "yield from (np.array([7, 8]), np.array([9]))",
    ],
)
def test_loader_may_return_frames_arrays_or_batches(workspace, body):
    plugin = workspace.write_file(
        "p.py", PLUGIN_IMPORTS + f"@loader(suffixes=['.custom'])\ndef load_custom(path):\n    {body}"
    )
    workspace.run_successfully("blend", "a.csv", workspace.write_file("x.custom", ""), "--plugins", plugin)
    assert workspace.read_values() == [4, 5, 7.5]


def test_two_pass_normalizer_receives_every_chunk(workspace):
    code = """
@normalizer(form="passes")
def centre(chunks):
    mean = sum(chunk.sum() for chunk in chunks) / sum(map(len, chunks))
    return lambda x: x - mean
"""
    values = np.arange(70_000) % 11
    workspace.write_source("a.csv", values)
    workspace.run_successfully(
        "blend", "a.csv", "--normalize", "centre", "--plugins", workspace.write_file("p.py", PLUGIN_IMPORTS + code)
    )
    np.testing.assert_allclose(workspace.read_values(), values - values.mean())


def test_example_normalizers_match_scipy(workspace, project_directory):
    x = np.random.default_rng(0).standard_cauchy(200)
    workspace.write_source("a.csv", x)
    workspace.run_successfully("blend", "a.csv", "--normalize", "robust", "--plugins", project_directory / "plugins")
    np.testing.assert_allclose(workspace.read_values(), (x - np.median(x)) / stats.iqr(x))
    workspace.run_successfully(
        "blend", "a.csv", "--normalize", "{use: winsorize, tail: 0.1}", "--plugins", project_directory / "plugins"
    )
    np.testing.assert_allclose(workspace.read_values(), x.clip(*stats.scoreatpercentile(x, [10, 90])))


def test_example_logit_mean_matches_scipy(workspace, project_directory):
    flags = ["--combine", "logit_mean", "--weights", "3,1", "--plugins", project_directory / "plugins"]
    assert "source 'a.csv': its values are not probabilities" in workspace.run_expecting_error(
        "blend", "a.csv", "b.csv", *flags
    )
    workspace.write_source("a.csv", [0.9])
    workspace.write_source("b.csv", [0.2])
    workspace.run_successfully("blend", "a.csv", "b.csv", *flags)
    assert workspace.read_values() == pytest.approx([special.expit(special.logit([0.9, 0.2]) @ [0.75, 0.25])])


@pytest.mark.parametrize("key", ["normalize", "postprocess"])
def test_user_plugin_takes_precedence_over_builtin(workspace, key):
    workspace.write_source("a.csv", [0.25, 0.5])
    workspace.write_file("p.py", "from kensemble import normalizer\n@normalizer\ndef sigmoid(x): return x / 2")
    record = workspace.build({"sources": ["a.csv"], "plugins": "p.py", key: "sigmoid"})
    assert workspace.read_values() == [0.125, 0.25]
    assert "normalizer 'sigmoid' from p.py is used in place of the built-in" in record["notes"]


def test_step_names_ignore_case(workspace):
    workspace.write_source("a.csv", [0.25, 0.5])
    workspace.build({"sources": ["a.csv"], "normalize": "Rank", "combine": "MEAN"})
    assert workspace.read_values() == [0.25, 0.75]
