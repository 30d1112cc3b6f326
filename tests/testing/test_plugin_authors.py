"""Test `plugins new`, and the example loader, post-processor and metric."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import mean_poisson_deviance

import kensemble
from kensemble.plugin.traits import PLUGIN_KINDS


def test_generated_plugins_pass_their_tests_and_build_a_blend(workspace):
    for kind in PLUGIN_KINDS:
        assert f"my_{kind}.py" in workspace.run_successfully("plugins", "new", kind, f"my_{kind}")
    process = subprocess.run([sys.executable, "-m", "pytest", "-q", "plugins"], capture_output=True, text=True)
    assert "9 passed" in process.stdout, process.stdout
    assert "shrinkage" in workspace.run_successfully("plugins", "my_combiner", "--plugins", "plugins")
    workspace.write_file("a.my_loader", "id|t\n01|0\n02|1\n03|3\n")
    workspace.write_table("train.csv", id=["01", "02", "03"], y=[-1, 0, 5])
    steps = {"normalize": "my_normalizer", "combine": "my_combiner", "postprocess": "my_postprocessor"}
    oof_keys = {
        "oof": "{name}",
        "test": "{name}",
        "labels": {"path": "train.csv", "columns": "y"},
        "metric": "my_metric",
    }
    registry = {"plugins": "plugins", "sources": ["a.my_loader"]} | steps | oof_keys
    # The generated normalizer declares `rescales`, and the generated metric needs the labels' units.
    assert "my_normalizer has no inverse" in workspace.build_expecting_error(registry)
    record = workspace.build(registry, "--skip-check", "label_units")
    assert workspace.read_values() == [-1, 0, 2]
    assert record["score"]["in_sample"] == 1


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("normaliser", "mine", "Did you mean 'normalizer'"),
        ("metric", "mine", "test_mine.py exists"),
        ("metric", "auc", "already"),
        ("metric", "json", "would shadow"),
        *(("metric", name, "cannot name") for name in ("../up", "two-words", "class", "test_it", "_own", "")),
    ],
)
def test_new_rejects_invalid_name_and_overwrites_nothing(workspace, kind, name, message):
    existing_file = workspace.write_file("plugins/test_mine.py", "mine")
    assert message in workspace.run_expecting_error("plugins", "new", kind, name)
    assert list(workspace.path.rglob("*.py")) == [existing_file]
    assert existing_file.read_text() == "mine"


def test_json_lines_example_joins_files_by_id(workspace, project_directory):
    arguments = ["blend", "a.jsonl", "b.jsonl", "--plugins", project_directory / "plugins"]
    workspace.write_file("a.jsonl", '{"id": "01", "p": 0}\n{"id": "02", "p": 0.75}\n')
    workspace.write_file("b.jsonl", '{"id": "02", "p": 0.25}\n{"id": "01", "p": 0.5}\n')
    assert "in place of the built-in" not in workspace.run_successfully(*arguments)
    assert workspace.read_cells("id") == ["01", "02"]
    assert workspace.read_values("p") == [0.25, 0.5]
    workspace.write_file("b.jsonl", "id,p\n01,0.5\n")
    assert "b.jsonl: expected one JSON object" in workspace.run_expecting_error(*arguments)


def test_prior_shift_gives_the_posterior_under_the_new_prior(workspace, project_directory):
    x = np.linspace(-2, 3, 30)

    def compute_posterior(prior):
        return prior * norm.pdf(x, 1) / (prior * norm.pdf(x, 1) + (1 - prior) * norm.pdf(x))

    step = {"use": "prior_shift", "trained": [70, 30], "actual": [0.98, 0.02]}
    shifted = kensemble.blend([compute_posterior(0.3)], postprocess=step, plugins=project_directory / "plugins")
    assert shifted.to_numpy() == pytest.approx(compute_posterior(0.02))


def test_poisson_deviance_example_equals_scikit_learn(workspace, project_directory):
    rng = np.random.default_rng(0)
    rates = rng.gamma(2, size=200)
    y = rng.poisson(rates)
    plugins = project_directory / "plugins"
    result = kensemble.blend([rates], oof=[rates], labels=y, metric="poisson_deviance", plugins=plugins)
    assert result.score.held_out == pytest.approx(mean_poisson_deviance(y, rates))
