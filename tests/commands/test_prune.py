"""Test `kensemble prune`, which selects a subset of the sources."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import kensemble

ROW_COUNT = 600
FOLDS = np.arange(ROW_COUNT) % 4


def write_library(workspace, labels, predictions, costs=None, **keys):
    workspace.write_table("train.csv", id=range(len(labels)), target=labels)
    for name, values in predictions.items():
        frame = pd.DataFrame({"id": range(len(labels)), "target": values})
        test = frame.assign(id=frame.id + 10_000, target=frame.target.to_numpy()[::-1])
        kensemble.log_predictions(name, frame, test, folds=FOLDS, cost=(costs or {}).get(name))
    registry = {"library": "predictions", "labels": {"path": "train.csv", "columns": "target"}, "metric": "rmse"}
    workspace.write_file("registry.yaml", registry | {"combine": "linear"} | keys)


def create_predictions():
    """Return labels, and sources of which `a`, `b` and `c` have independent errors; `a_copy` repeats those of `a`."""
    rng = np.random.default_rng(0)
    labels = rng.normal(size=ROW_COUNT) * 3
    errors = rng.normal(size=(6, ROW_COUNT))
    predictions = {
        "weak": labels + 3 * errors[3],
        "a": labels + 0.8 * errors[0],
        "a_copy": labels + 0.85 * errors[0] + 0.1 * errors[4],
        "b": labels + errors[1],
        "c": labels + 1.2 * errors[2],
    }
    return labels, predictions


@pytest.mark.parametrize("combine", ["linear", "mean", "greedy"])
def test_complementary_sources_are_preferred_to_a_copy(workspace, combine):
    write_library(workspace, *create_predictions(), combine=combine)
    record = workspace.run_json("prune", "registry.yaml", "--max-sources", 3, "-o", "out/pruned.yaml")
    assert sorted(name.removesuffix("_copy") for name in record["sources"]) == ["a", "b", "c"]
    assert [row["size"] for row in record["rows"]] == [1, 2, 3, 5]
    assert record["rows"][-1]["score"] == pytest.approx(
        workspace.run_json("build", "registry.yaml")["score"]["held_out"]
    )
    built = workspace.run_json("build", "out/pruned.yaml")
    assert sorted(source["name"] for source in built["segments"][0]["sources"]) == sorted(record["sources"])


def test_scores_match_a_forward_selection_inside_each_fold(workspace):
    rng = np.random.default_rng(1)
    labels = rng.normal(size=ROW_COUNT) * 3
    predictions = {f"m{index}": labels + rng.normal(size=ROW_COUNT) for index in range(8)}
    write_library(workspace, labels, predictions, combine="mean")
    held_out = np.empty((3, ROW_COUNT))
    for fold in range(4):
        is_train = fold != FOLDS
        selected = []
        for size in range(3):
            blends = {
                name: np.mean([predictions[other] for other in [*selected, name]], axis=0)
                for name in predictions
                if name not in selected
            }
            losses = {name: np.mean((blend - labels)[is_train] ** 2) for name, blend in blends.items()}
            selected.append(min(losses, key=losses.get))
            held_out[size, ~is_train] = blends[selected[-1]][~is_train]
    rows = workspace.run_json("prune", "registry.yaml")["rows"]
    assert [row["score"] for row in rows[:3]] == pytest.approx(np.sqrt(np.mean((held_out - labels) ** 2, axis=1)))


def test_selection_among_noise_scores_at_chance():
    held_out_scores = []
    in_sample_scores = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        labels = rng.integers(2, size=ROW_COUNT)
        predictions = {f"m{index}": rng.uniform(0.05, 0.95, ROW_COUNT) for index in range(30)}
        sources = {name: {"oof": values} for name, values in predictions.items()}
        row = kensemble.prune({"sources": sources, "labels": labels, "metric": "auc"}, max_sources=4).rows[3]
        held_out_scores.append(row.score)
        in_sample_scores.append(roc_auc_score(labels, np.mean([predictions[name] for name in row.sources], axis=0)))
    assert np.mean(in_sample_scores) > 0.56
    assert np.mean(held_out_scores) == pytest.approx(0.5, abs=0.03)


def test_a_cost_limit_prefers_several_cheap_sources_to_the_best_one(workspace):
    costs = {"weak": 0.3, "a": 0.3, "a_copy": 0.3, "b": 0.1, "c": 0.2}
    labels, predictions = create_predictions()
    predictions["a"] = labels + 1.1 * (predictions["a"] - labels)
    predictions["a_copy"] = labels + 1.1 * (predictions["a_copy"] - labels)
    write_library(workspace, labels, predictions, costs)
    result = kensemble.prune("registry.yaml", max_cost=0.3)
    assert result.sources == ["b", "c"]
    assert result.to_pandas()["cost"].tolist() == pytest.approx([0.1, 0.3, 1.2])


def test_each_segment_keeps_a_source(workspace):
    labels, predictions = create_predictions()
    segments = {"early": {"rows": [0, 300], "oof_rows": [0, 300]}, "late": {"rows": [300, 600], "oof_rows": [300, 600]}}
    sources = {"*": {"segment": "early"}, "weak": {"segment": "late"}}
    write_library(workspace, labels, predictions, segments=segments, sources=sources)
    record = workspace.run_json("prune", "registry.yaml", "--max-sources", 2, "-o", "pruned.yaml")
    assert record["sources"] == ["a", "weak"]
    expected = {"weak": {"segment": ["late"]}, "a": {"segment": ["early"]}}
    assert yaml.safe_load((workspace.path / "pruned.yaml").read_text())["sources"] == expected
    assert "every segment" in workspace.run_expecting_error("prune", "registry.yaml", "--max-sources", 1)


def test_multiclass_selection_skips_a_copy():
    rng = np.random.default_rng(3)
    labels = rng.integers(3, size=ROW_COUNT)
    noise = rng.normal(size=(3, ROW_COUNT, 3))
    scores = {"a": noise[0], "a_copy": noise[0] + 0.1 * noise[2], "b": 1.2 * noise[1]}
    odds = {name: np.exp(np.eye(3)[labels] + values) for name, values in scores.items()}
    sources = {name: {"oof": values / values.sum(axis=1, keepdims=True)} for name, values in odds.items()}
    registry = {"sources": sources, "labels": labels, "metric": "logloss", "combine": "linear"}
    assert kensemble.prune(registry, max_sources=2).sources[1] == "b"
    with pytest.raises(kensemble.KensembleError, match="cannot be written as YAML"):
        kensemble.prune(registry, output="pruned.yaml")


def test_terminal_report_and_html_page_are_rendered(workspace):
    write_library(workspace, *create_predictions())
    text = workspace.run_successfully("prune", "registry.yaml", "--html", "prune.html")
    assert "Keep 3 of 5 sources" in text or "Keep 4 of 5 sources" in text
    assert "Score against the number of sources" in (workspace.path / "prune.html").read_text()


@pytest.mark.parametrize(
    ("costs", "arguments", "message"),
    [
        ({"a": 1}, ["--max-cost", 5], "there is none for"),
        (dict.fromkeys(create_predictions()[1], 9), ["--max-cost", 5], "no source costs 5 or less"),
        ({}, ["--max-cost", "nan"], "max_cost must be"),
        ({}, ["-o", "registry.yaml"], "registry.yaml"),
        ({}, ["-o", "train.csv"], "suffix"),
    ],
)
def test_invalid_requests_change_nothing(workspace, costs, arguments, message):
    write_library(workspace, *create_predictions(), costs)
    assert message in workspace.run_expecting_error("prune", "registry.yaml", *arguments)
    assert json.loads((workspace.path / "registry.yaml").read_text())["library"] == "predictions"
