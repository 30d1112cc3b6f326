"""A user's copy of a built-in step, with the same traits under another name, gives the same submission."""

import numpy as np
import pytest

import kensemble
from kensemble.builtin import metrics, normalizers
from kensemble.plugin.decorators import get_declared_plugins
from kensemble.registry.catalog import load_catalog

ROW_COUNT = 2500


def copy_plugin(function, kind):
    """Return a new function that declares the traits of the built-in `function`, and a log of its input shapes."""
    (plugin,) = [plugin for plugin in get_declared_plugins(function) if plugin.kind == kind]
    defaults = vars(type(plugin.traits)())
    traits = {name: value for name, value in vars(plugin.traits).items() if value != defaults[name]}
    shapes = []

    def user_metric(y, pred, weight=None):
        shapes.append(pred.shape)
        return function(y, pred, weight)

    def user_step(x):
        shapes.append(x.shape)
        return function(x)

    return getattr(kensemble, kind)(**traits)(user_metric if kind == "metric" else user_step), shapes


@pytest.fixture
def regression():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=ROW_COUNT)
    preds = list(np.exp(signal + rng.normal(size=(6, ROW_COUNT)) * np.linspace(0.2, 0.6, 6)[:, None]))
    return {"sources": preds, "oof": preds, "labels": np.exp(signal + 0.7 * rng.normal(size=ROW_COUNT))}


def blend(sources, **keys):
    result = kensemble.blend(sources, **keys)
    return result.to_numpy().tobytes(), result.score.held_out


@pytest.mark.parametrize("combine", ["linear", "greedy", "auto"])
def test_copy_of_mae_gives_the_builtin_blend(workspace, regression, combine):
    copy, _ = copy_plugin(metrics.mae, "metric")
    assert blend(**regression, combine=combine, metric=copy) == blend(**regression, combine=combine, metric="mae")


def test_copy_of_auc_gets_the_shortlist_of_greedy(workspace, regression):
    regression["labels"] = (regression["labels"] > 1.5).astype(int)
    copy, shapes = copy_plugin(metrics.auc, "metric")
    assert blend(**regression, combine="greedy", metric=copy) == blend(**regression, combine="greedy", metric="auc")
    brute_force_call_count = 6 * 100 * len(regression["sources"])  # fits, rounds and sources
    assert len(shapes) < brute_force_call_count / 2


@pytest.mark.parametrize("combine", ["mean", "greedy", "linear"])
def test_copy_of_expm1_gives_the_builtin_blend(workspace, regression, combine):
    keys = regression | {"metric": "rmsle", "normalize": "log1p", "combine": combine}
    copy, _ = copy_plugin(normalizers.expm1, "postprocessor")
    assert blend(**keys, postprocess=copy) == blend(**keys, postprocess="expm1")


def test_copy_of_zscore_gets_the_builtin_blend_batching_and_checks(workspace, regression):
    copy, shapes = copy_plugin(normalizers.zscore, "normalizer")
    assert blend(**regression, metric="pearson", normalize=copy) == blend(
        **regression, metric="pearson", normalize="zscore"
    )
    assert {len(shape) for shape in shapes} == {2}  # whole tables of groups
    with pytest.raises(kensemble.KensembleError, match="label_units"):
        blend(**regression, metric="rmse", normalize=copy)


def test_learned_builtins_declare_thread_safety():
    plugins = load_catalog().plugins
    learned = [plugin for kind in plugins.values() for plugin in kind.values() if plugin.traits.learned]
    assert learned
    assert [plugin.name for plugin in learned if not plugin.traits.thread_safe] == []


def test_crossed_quantiles_check_reads_the_objective(workspace):
    @kensemble.metric(higher_is_better=False, objective=kensemble.Objective(quantile=[0.1, 0.5, 0.9]))
    def interval_loss(y, pred):
        return metrics.pinball(y, pred, quantile=[0.1, 0.5, 0.9])

    preds = list(np.sort(np.random.default_rng(0).normal(size=(2, 60, 3)), axis=2))
    for metric in (interval_loss, "pinball"):
        with pytest.raises(kensemble.KensembleError, match="crossed_quantiles"):
            kensemble.blend(preds, weights=[2, -1], metric=metric)
    assert kensemble.blend(preds, weights=[2, -1], metric="mae").to_numpy() == pytest.approx(2 * preds[0] - preds[1])
