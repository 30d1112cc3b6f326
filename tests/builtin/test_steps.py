"""Test each normalizer and fixed combiner against numpy, scipy or pandas."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

NORMALIZERS = {
    "zscore": stats.zscore,
    "rank": lambda x: (stats.rankdata(x) - 0.5) / len(x),
    "rankgauss": lambda x: stats.norm.ppf((stats.rankdata(x) - 0.5) / len(x)),
    "minmax": lambda x: (x - x.min()) / np.ptp(x),
    "max": lambda x: x / x.max(),
    "softmax": special.softmax,
    "logit": special.logit,
    "sigmoid": special.expit,
    "log1p": lambda x: np.log(1 + x),
    "expm1": lambda x: np.exp(x) - 1,
    "power, p: 3": lambda x: x * x * x,
    "clip, low: 0.2, high: 0.6": lambda x: np.minimum(np.maximum(x, 0.2), 0.6),
    "scale, by: 100, shift: -1": lambda x: 100 * x - 1,
}


@pytest.mark.parametrize("per", [None, "sorted", "scattered", "row"])
@pytest.mark.parametrize("step", NORMALIZERS)
def test_normalizer_matches_oracle(workspace, monkeypatch, step, per):
    if (step, per) == ("softmax", None):
        per = "row"
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "50")
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.integers(1, 99, (400, 4)) / 100, columns=list("pqrs"))
    groups = rng.integers(0, 15, 400)
    index = pd.DataFrame({"sorted": np.sort(groups), "scattered": groups})
    frame.to_csv("a.csv", index_label="id")
    index.to_csv("index.csv", index_label="id")
    is_default_grouping = per is None or (step, per) == ("softmax", "row")
    options = step if is_default_grouping else f"{step}, per: {per}"
    workspace.build(f"{{sources: a.csv, index: index.csv, normalize: {{use: {options}}}}}")
    oracle = NORMALIZERS[step]
    if per in (None, "row"):
        axis = 1 if per == "row" else 0
        expected = np.apply_along_axis(oracle, axis, frame.to_numpy())
    else:
        expected = frame.groupby(index[per]).transform(lambda x: oracle(x.to_numpy()))
    np.testing.assert_allclose(pd.read_csv("submission.csv", index_col="id"), expected, atol=1e-12)


def test_normalizers_chain_and_source_overrides_them(workspace):
    workspace.write_source("a.csv", [1, 2, 4])
    workspace.write_source("b.csv", [1, 2, 4])
    sources = {"a.csv": {}, "b.csv": {"normalize": "none"}}
    workspace.build({"sources": sources, "normalize": ["max", "power"]})
    assert workspace.read_values() == [(1 / 16 + 1) / 2, (1 / 4 + 2) / 2, (1 + 4) / 2]


WEIGHTS = np.array([3, 1, 2, 1, 1])


def vectorize_over_rows(function):
    return lambda preds: np.apply_along_axis(function, 0, preds)


def compute_trimmed_mean(row):
    inner_indices = np.argsort(row)[1:-1]
    return np.average(row[inner_indices], weights=WEIGHTS[inner_indices])


def create_sorted_oracle(adjust_weights):
    """Return an oracle that averages each row's sorted values; `adjust_weights` maps the weights in that order."""
    return vectorize_over_rows(
        lambda row: np.average(np.sort(row), weights=adjust_weights(WEIGHTS[np.argsort(row)] / 8))
    )


COMBINERS = {
    "mean": lambda preds: preds.mean(axis=0),
    "weighted": vectorize_over_rows(lambda row: np.average(row, weights=WEIGHTS)),
    "gmean": vectorize_over_rows(lambda row: stats.gmean(row, weights=WEIGHTS)),
    "hmean": vectorize_over_rows(lambda row: stats.hmean(row, weights=WEIGHTS)),
    "power, p: 3": vectorize_over_rows(lambda row: stats.pmean(row, 3, weights=WEIGHTS)),
    "power, p: -0.5": vectorize_over_rows(lambda row: stats.pmean(row, -0.5, weights=WEIGHTS)),
    "power, root: false": vectorize_over_rows(lambda row: np.average(row**2, weights=WEIGHTS)),
    "median": lambda preds: np.median(np.repeat(preds, WEIGHTS, axis=0), axis=0),
    "trimmed": vectorize_over_rows(compute_trimmed_mean),
    "min": vectorize_over_rows(min),
    "max": vectorize_over_rows(max),
    "sorted, places: [0, 1, 2, 3, 4]": create_sorted_oracle(lambda weights: weights * np.arange(5)),
    "sorted, places: [-.1, 0, 0, 0, .1], add: true": create_sorted_oracle(
        lambda weights: weights + np.array([-0.1, 0, 0, 0, 0.1])
    ),
}


def run_blend(workspace, preds, *flags):
    for index, source in enumerate(preds):
        pd.DataFrame(source).add_prefix("c").to_csv(f"{index}.csv", index_label="id")
    workspace.run_successfully("blend", *(f"{index}.csv" for index in range(len(preds))), *flags)
    return np.loadtxt("submission.csv", delimiter=",", skiprows=1)[:, 1:]


@pytest.mark.parametrize("column_count", [1, 3])
@pytest.mark.parametrize("step", COMBINERS)
def test_combiner_matches_oracle(workspace, step, column_count):
    preds = np.random.default_rng(2).uniform(0.01, 3, (5, 60, column_count))
    actual = run_blend(workspace, preds, "--weights", "3,1,2,1,1", "--combine", f"{{use: {step}}}")
    np.testing.assert_allclose(actual, COMBINERS[step](preds), rtol=1e-12)


@pytest.mark.parametrize("source_count", [1, 2, 5, 6])
def test_equal_weight_median_equals_numpy(workspace, source_count):
    preds = np.random.default_rng(3).standard_normal((source_count, 40, 1))
    assert (run_blend(workspace, preds, "--combine", "median") == np.median(preds, axis=0)).all()


def test_normalizer_works_as_postprocessor(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "20")
    preds = np.random.default_rng(4).random((2, 300, 1))
    actual = run_blend(workspace, preds, "--postprocess", "rank")
    np.testing.assert_allclose(actual[:, 0], (stats.rankdata(preds.mean(axis=0)) - 0.5) / 300)
