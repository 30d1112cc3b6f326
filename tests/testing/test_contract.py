"""Test that `kensemble.testing.check` passes every shipped plugin and detects each contract violation."""

from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kensemble import KensembleError, combiner, loader, metric, normalizer, postprocessor
from kensemble.registry.catalog import load_catalog
from kensemble.testing import ContractError, check

CATALOG = load_catalog([Path(__file__).parents[2] / "plugins"]).plugins
TABLE = pd.DataFrame({"id": range(20), "t": np.arange(20) / 7})
WRITERS = {
    "csv": lambda path: TABLE.to_csv(path, index=False),
    "parquet": TABLE.to_parquet,
    "feather": TABLE.to_feather,
    "npy": lambda path: np.save(path, TABLE["t"]),
    "npz": lambda path: np.savez(path, **TABLE),
    "jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
}
MASKS = [["1 3 9 2", "", "4 4"], ["2 3", "5 1", "4 2"], ["1 2 9 1", "", "5 3"]]
BOXES = [["0.9 10 10 50 50", "", "0.4 5 5 9 9"], ["0.6 15 10 50 55", "0.7 1 1 2 2", "0.5 80 80 9 9"]]
EXAMPLES = {"mask_vote": [MASKS], "dice": MASKS[:2], "box_fusion": [BOXES]}
OPTIONS = {
    "power": {"p": 2},
    "clip": {"low": 0.2},
    "sorted": {"places": [1, 2, 3, 2, 1]},
    "grid": {"steps": 3},
    "stacked": {"params": {"n_estimators": 5}},
    "prior_shift": {"trained": [1, 1], "actual": [9, 1]},
}
# The leaderboard combiner is fitted on public scores, which `check` does not generate.
SHIPPED_PLUGINS = [plugin for kind in CATALOG.values() for plugin in kind.values() if plugin.name != "leaderboard"]


@pytest.mark.parametrize("plugin", SHIPPED_PLUGINS, ids=lambda plugin: f"{plugin.kind}-{plugin.name}")
def test_shipped_plugin_satisfies_contract(plugin, tmp_path):
    example = EXAMPLES.get(plugin.name, [])
    if plugin.kind == "loader":
        example = [tmp_path / f"a.{plugin.name}"]
        WRITERS[plugin.name](*example)
    check(plugin, *example, **OPTIONS.get(plugin.name, {}))


CALL_COUNTER = count()


def mutate_in_place(values):
    values.flags.writeable = True
    values += 1
    return values


def compute_mae(y, pred):
    return np.abs(y - pred).mean()


def fit_nondeterministically(training):
    offset = next(CALL_COUNTER)
    return lambda preds: preds[0] + offset


def fit_mutating_labels(training):
    mutate_in_place(training.truth.y)
    return lambda preds: preds[0]


def load_and_overwrite(path):
    path.write_text("new")
    return TABLE


loss_metric = metric(higher_is_better=False)
learned_combiner = combiner(learned=True)
VIOLATIONS = [
    (normalizer, lambda x: x[1:], "shape"),
    (normalizer, lambda x: np.log(x - 9), "NaN"),
    (normalizer, lambda x: np.add(x, 1, out=x), "work on a copy"),
    (normalizer(form="values"), mutate_in_place, "changed its input"),
    (normalizer, lambda x: x + next(CALL_COUNTER), "not repeatable"),
    (normalizer(form="values"), lambda x: x - x.mean(), "depends on the block"),
    (normalizer(form="groups"), lambda x: x - x.mean(), "a group's result"),
    (normalizer(form="passes"), lambda chunks: lambda x: x - chunks[0].mean(), "other chunks"),
    (combiner, lambda preds, weights: preds.mean(axis=1), "shape"),
    (combiner, lambda preds, weights: preds[0] / 0, "infinity"),
    (combiner, lambda preds, weights: mutate_in_place(preds)[0], "changed its input"),
    (combiner, lambda preds, weights: preds[0] + next(CALL_COUNTER), "not repeatable"),
    (combiner(rowwise=True), lambda preds, weights: preds[0] / preds.max(), "depends on the block"),
    (combiner(rowwise=True), lambda preds, weights: preds[0] + 1e-14 * preds.shape[1], "last bits"),
    (combiner, lambda preds, weights: (preds * weights[:, None]).sum(axis=0), "three columns"),
    (learned_combiner, fit_nondeterministically, "not repeatable"),
    (learned_combiner, fit_mutating_labels, "changed its input"),
    (
        combiner(learned=True, rowwise=True),
        lambda training: lambda preds: preds[0] - preds.mean(),
        "depends on the block",
    ),
    (learned_combiner, lambda training: 3, "must return a Model"),
    (postprocessor, lambda pred: pred[:5], "shape"),
    (postprocessor, lambda pred: pred * np.nan, "NaN"),
    (postprocessor, mutate_in_place, "changed its input"),
    (postprocessor, lambda pred: pred + next(CALL_COUNTER), "not repeatable"),
    (postprocessor(rowwise=True), lambda pred: pred - pred.min(), "depends on the block"),
    (
        postprocessor(learned=True, rowwise=True),
        lambda pred, truth: lambda test_pred: test_pred / test_pred.max(),
        "depends on the block",
    ),
    (loss_metric, lambda y, pred: y - pred, "not one number"),
    (loss_metric, lambda y, pred: np.nan, "NaN"),
    (loss_metric, lambda y, pred: compute_mae(y, mutate_in_place(pred)), "changed its input"),
    (loss_metric, lambda y, pred: next(CALL_COUNTER), "not repeatable"),
    (loss_metric, lambda y, pred: compute_mae(y[:9], pred[:9]), "order of the rows"),
    (loss_metric, lambda y, pred: -compute_mae(y, pred), "higher_is_better=False"),
]


@pytest.mark.parametrize(("decorator", "function", "message"), VIOLATIONS)
def test_contract_violation_is_detected(decorator, function, message):
    with pytest.raises(ContractError, match=message):
        check(decorator(lambda *arguments: function(*arguments)))


@pytest.mark.parametrize(
    ("suffix", "function", "message"),
    [
        (".a", lambda path: "text", "not a DataFrame"),
        (".a", lambda path: np.ones((2, 2, 2, 2)), "dimensions"),
        (".a", lambda path: np.array([1, np.inf]), "infinity"),
        (".a", lambda path: TABLE.assign(t=np.nan), "only NaN"),
        (".a", load_and_overwrite, "changed its input"),
        (".a", lambda path: TABLE + next(CALL_COUNTER), "not repeatable"),
        (".a", lambda path: iter([TABLE, TABLE[["t", "id"]]]), "columns"),
        (".b", lambda path: TABLE, "never be given"),
    ],
)
def test_loader_contract_violation_is_detected(workspace, suffix, function, message):
    with pytest.raises(ContractError, match=message):
        check(loader(suffixes=[suffix])(function), workspace.write_file("file.a", "old"))


def test_plugin_may_reject_some_inputs_but_not_all():
    @normalizer
    def halve_large_values(x, *, minimum=100):
        if x.min() < minimum:
            raise KensembleError("too small")
        return x / 2

    with pytest.raises(ContractError, match="refused every input"):
        check(halve_large_values)
    check(halve_large_values, minimum=1)
    check(halve_large_values, [100, 200, 300])
    with pytest.raises(KensembleError, match="Did you mean 'minimum'"):
        check(halve_large_values, minimun=1)
    with pytest.raises(TypeError, match="not a plugin"):
        check(compute_mae)
