"""Undeclared plugins get the whole segment, and no value depends on the leading rows or on the block size."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import gmean, rankdata

import kensemble
from kensemble import combiner, postprocessor
from kensemble.registry.catalog import load_catalog
from kensemble.testing import ContractError, check

ROW_COUNT = 400
PLUGINS = """
    import numpy as np
    from scipy.stats import rankdata
    from kensemble import combiner, note, postprocessor

    @combiner
    def rank_mean(preds, weights):
        return rankdata(preds, axis=1).mean(axis=0) / preds.shape[1]

    @postprocessor
    def divide_by_max(pred):
        return pred / pred.max()

    @combiner(learned=True)
    def learned_rank_mean(training):
        return lambda preds: rank_mean(preds, None)

    @postprocessor(learned=True)
    def learned_divide_by_max(pred, truth):
        return divide_by_max

    @postprocessor(rowwise=True)
    def block_length(pred):
        return np.full(len(pred), len(pred))
"""


@pytest.fixture
def preds(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "50")
    rng = np.random.default_rng(3)
    labels = rng.integers(0, 2, ROW_COUNT)
    preds = 0.2 * labels + 0.7 * rng.random((2, ROW_COUNT))
    workspace.write_file("steps.py", PLUGINS)
    workspace.write_source("train.csv", labels)
    for name, values in zip("ab", preds):
        workspace.write_source(f"{name}.csv", values)
        workspace.write_source(f"{name}_oof.csv", values)
    return preds


REGISTRY = {"plugins": "steps.py", "sources": ["a", "b"], "test": "{name}.csv"}
LABELLED = REGISTRY | {"oof": "{name}_oof.csv", "labels": {"path": "train.csv", "columns": "t"}, "metric": "auc"}


def compute_rank_mean(preds):
    return rankdata(preds, axis=1).mean(axis=0) / ROW_COUNT


def compute_scaled_mean(preds):
    return preds.mean(axis=0) / preds.mean(axis=0).max()


@pytest.mark.parametrize(
    ("keys", "oracle"),
    [
        ({"combine": "rank_mean"}, compute_rank_mean),
        ({"postprocess": "divide_by_max"}, compute_scaled_mean),
        ({"output": {"transform": "divide_by_max"}}, compute_scaled_mean),
    ],
)
def test_fixed_step_gets_whole_segment(workspace, preds, keys, oracle):
    workspace.build(REGISTRY | keys)
    np.testing.assert_allclose(workspace.read_values(), oracle(preds))


@pytest.mark.parametrize(
    ("keys", "oracle"),
    [
        ({"combine": "learned_rank_mean"}, compute_rank_mean),
        ({"postprocess": "learned_divide_by_max"}, compute_scaled_mean),
    ],
)
def test_learned_step_gets_whole_segment_on_test_and_held_out_rows(workspace, preds, keys, oracle):
    record = workspace.build(LABELLED | keys)
    np.testing.assert_allclose(workspace.read_values(), oracle(preds))
    assert record["score"]["held_out"] == pytest.approx(record["score"]["in_sample"], abs=1e-12)


@pytest.mark.parametrize(("key", "models"), [("draws", 1), ("models", 2)])
def test_reducer_gets_whole_segment(workspace, preds, key, models):
    workspace.write_table("draws.csv", id=range(ROW_COUNT), d0=preds[0], d1=preds[1])
    workspace.write_source("sample.csv", [0.5] * ROW_COUNT)
    files = {"path": "draws.csv", "draws": "d*", "models": models}
    workspace.build(REGISTRY | {"sources": ["a"], "sample": "sample.csv", "test": files, "reduce": {key: "rank_mean"}})
    np.testing.assert_allclose(workspace.read_values(), compute_rank_mean(preds))


def test_whole_segment_reducer_rejects_unequal_draw_counts(workspace, preds):
    workspace.write_table("draws.csv", id=range(ROW_COUNT), d0=preds[0], d1=["", *preds[1, 1:]])
    files = {"path": "draws.csv", "draws": "d*"}
    assert "from 1 to 2 draws" in workspace.build_expecting_error(
        REGISTRY | {"sources": ["a"], "test": files, "reduce": {"draws": "rank_mean"}}
    )


def test_bare_function_gets_whole_segment(preds):
    result = kensemble.blend(list(preds), postprocess=lambda pred: pred / pred.max())
    np.testing.assert_allclose(result.to_numpy().ravel(), compute_scaled_mean(preds))


def test_rowwise_step_is_streamed(workspace, preds):
    workspace.build(REGISTRY | {"postprocess": "block_length", "skip_checks": ["constant_blend"]})
    assert set(workspace.read_values()) == {50}


def test_builtin_steps_are_streamed():
    plugins = load_catalog().plugins
    steps = [*plugins["combiner"].values(), *plugins["postprocessor"].values()]
    steps = [step for step in steps if not step.traits.public_scores]  # these give weights, and combine nothing
    assert [step.name for step in steps if not (step.traits.rowwise or step.traits.elementwise)] == []


def test_check_verifies_only_declared_independence():
    check(postprocessor(lambda pred: pred - pred.mean()))
    check(postprocessor(rowwise=True)(lambda pred: pred.cumsum(axis=1) if pred.ndim > 1 else pred))
    for plugin in (
        postprocessor(rowwise=True)(lambda pred: pred - pred.mean()),
        postprocessor(elementwise=True)(lambda pred: pred.cumsum(axis=1) if pred.ndim > 1 else pred),
        combiner(elementwise=True)(lambda preds, weights: preds[0] - preds.mean()),
    ):
        with pytest.raises(ContractError, match="depends on the block"):
            check(plugin)


@pytest.mark.parametrize("as_draws", [False, True])
@pytest.mark.parametrize("first_unnormalized_row", [0, 300, ROW_COUNT - 1, ROW_COUNT])
def test_renormalization_depends_on_every_row(workspace, monkeypatch, as_draws, first_unnormalized_row):
    preds = np.random.default_rng(4).dirichlet([2, 2, 2], (2, ROW_COUNT))
    preds[:, first_unnormalized_row:] *= 0.6
    for number, values in enumerate(preds):
        pd.DataFrame(values, columns=list("xyz")).rename_axis("id").to_csv(workspace.path / f"seed{number}.csv")
    registry = {"sources": ["seed*.csv"], "combine": "gmean"}
    if as_draws:
        registry = {"sources": {"model": {"test": "seed*.csv"}}, "reduce": {"draws": "gmean"}}
    outputs = set()
    for block_rows in ("7", "130", "1000"):
        monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", block_rows)
        workspace.build(registry)
        outputs.add((workspace.path / "submission.csv").read_bytes())
    expected = gmean(preds, axis=0)
    if first_unnormalized_row == ROW_COUNT:
        expected /= expected.sum(axis=1, keepdims=True)
    assert len(outputs) == 1
    np.testing.assert_allclose(np.transpose([workspace.read_values(column) for column in "xyz"]), expected)


def test_long_column_is_ranked_before_and_after_combining(workspace, preds, monkeypatch):
    """Long columns share one lock, which the post-processor must not hold while the sources need it."""
    monkeypatch.setattr("kensemble.data.context._LONG_COLUMN_ROWS", 10)
    workspace.build(REGISTRY | {"normalize": "minmax", "postprocess": "rank"})
    scaled = (preds - preds.min(axis=1, keepdims=True)) / np.ptp(preds, axis=1, keepdims=True)
    np.testing.assert_allclose(workspace.read_values(), (rankdata(scaled.mean(axis=0)) - 0.5) / ROW_COUNT)


def test_tta_does_not_judge_probabilities_by_first_block(workspace, monkeypatch):
    preds = np.random.default_rng(5).dirichlet([2, 2, 2], (3, ROW_COUNT))
    preds[:, 300:] *= 0.6
    labels = pd.DataFrame(preds.mean(axis=0), columns=list("xyz")).rename_axis("id")
    labels.to_csv(workspace.path / "train.csv")
    for number, values in enumerate(preds):
        pd.DataFrame(values, columns=list("xyz")).rename_axis("id").to_csv(workspace.path / f"seed{number}.csv")
    keys = {"labels": {"path": "train.csv", "columns": list("xyz")}, "metric": "mse"}
    registry = workspace.write_file("registry.yaml", keys | {"sources": {"model": {"oof": "seed*.csv"}}})
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "50")
    scores = workspace.run_json("tta", registry)["parts"][0]["sources"][0]["scores"]
    assert scores["gmean"] == pytest.approx(np.mean((gmean(preds, axis=0) - preds.mean(axis=0)) ** 2))
