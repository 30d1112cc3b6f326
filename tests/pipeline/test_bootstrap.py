"""Test the confidence intervals of score gains."""

from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from kensemble.builtin.metrics.correlation import pearson
from kensemble.builtin.metrics.ranking import auc
from kensemble.builtin.metrics.regression import mse
from kensemble.pipeline.bootstrap import GainEstimator
from kensemble.plugin.decorators import create_step, metric
from kensemble.plugin.traits import Aggregate
from kensemble.plugin.truth import Truth

rng = np.random.default_rng(0)
Y = (rng.random(400) < 0.3).astype(float)
BASELINE = (Y + rng.normal(size=400)).round(1)
BETTER = ((BASELINE + Y + rng.normal(size=400)) / 2).round(1)
GROUPS = np.arange(400) // 10


def bootstrap_gains(truth, baseline, preds, **options):
    estimator = GainEstimator(truth, baseline, **options)
    return [estimator.estimate_gain(pred) for pred in preds]


def compute_paired_interval(differences):
    margin = 1.96 * stats.sem(differences)
    return pytest.approx((differences.mean(), differences.mean() - margin, differences.mean() + margin), abs=margin / 5)


@pytest.mark.parametrize("resamples", [200, 1000])
def test_interval_of_mean_loss_equals_paired_t_test(resamples):
    improved_gain, baseline_gain = bootstrap_gains(
        Truth(Y, "binary", create_step(mse)), BASELINE, [BETTER, BASELINE], resamples=resamples
    )
    assert astuple(improved_gain) == compute_paired_interval((BASELINE - Y) ** 2 - (BETTER - Y) ** 2)
    assert astuple(baseline_gain) == (0, 0, 0)


def test_copies_of_a_row_in_one_group_add_no_certainty():
    truth = Truth(Y[GROUPS], "binary", create_step(mse), group=GROUPS)
    (gain,) = bootstrap_gains(truth, BASELINE[GROUPS], [BETTER[GROUPS]])
    assert astuple(gain) == compute_paired_interval(((BASELINE - Y) ** 2 - (BETTER - Y) ** 2)[:40])


def test_a_metric_per_group_resamples_the_groups():
    y = Y + np.arange(400) % 2
    scores = [stats.pearsonr(y.reshape(40, 10), pred.reshape(40, 10), axis=1)[0] for pred in (BASELINE, BETTER)]
    (gain,) = bootstrap_gains(Truth(y, "regression", create_step(pearson, per="cell"), per=GROUPS), BASELINE, [BETTER])
    assert astuple(gain) == compute_paired_interval(scores[1] - scores[0])


@pytest.mark.parametrize("fields", [{}, {"weight": rng.random(400), "group": GROUPS}])
def test_reweighted_auc_equals_user_auc_on_the_same_resamples(fields):
    @metric(higher_is_better=True)
    def user_auc(y, pred, weight=None):
        return roc_auc_score(y, pred, sample_weight=weight)

    truth = Truth(Y, "binary", create_step(auc), **fields)
    builtin_gain, user_gain = (
        bootstrap_gains(variant, BASELINE, [BETTER], resamples=30)[0]
        for variant in (truth, replace(truth, metric=create_step(user_auc)))
    )
    assert astuple(builtin_gain) == pytest.approx(astuple(user_gain))
    assert builtin_gain != bootstrap_gains(replace(truth, seed=1), BASELINE, [BETTER], resamples=30)[0]


def test_resamples_with_one_class_are_left_out_and_one_group_gives_no_interval():
    y = np.array([0.0, 0, 0, 1])
    assert astuple(bootstrap_gains(Truth(y, "binary", create_step(auc)), -y, [y])[0]) == (1, 1, 1)
    assert np.isnan(bootstrap_gains(Truth(y, "binary", create_step(auc), group=np.zeros(4, int)), -y, [y])[0].low)


@pytest.mark.parametrize(("row_count", "tolerance"), [(80_000, 0.25), (4_000, 0.001)], ids=["batches", "influence"])
def test_interval_of_large_auc_agrees_with_delong(row_count, tolerance):
    generator = np.random.default_rng(1)
    y = (generator.random(row_count) < 0.4).astype(float)
    baseline = y + generator.normal(size=len(y))
    improved_gain = baseline + 0.3 * (y + generator.normal(size=len(y)))

    def compute_placements(pred, label):
        others = np.sort(pred[y != label])
        return others.searchsorted(pred[y == label]) / len(others)

    differences = [compute_placements(improved_gain, label) - compute_placements(baseline, label) for label in (0, 1)]
    margin = 1.96 * np.hypot(*map(stats.sem, differences))
    (gain,) = bootstrap_gains(Truth(y, "binary", create_step(auc)), baseline, [improved_gain])
    assert gain.value == pytest.approx(roc_auc_score(y, improved_gain) - roc_auc_score(y, baseline))
    assert gain.high - gain.value == pytest.approx(margin, rel=tolerance)


@pytest.mark.parametrize("copy_count", [1, 5])
def test_influence_interval_of_tied_multi_label_auc_agrees_with_resampling(copy_count):
    generator = np.random.default_rng(2)
    y = (generator.random((2_500, 2)) < [0.3, 0.6]).astype(float)
    baseline = (y + generator.normal(size=y.shape)).round()
    improved_gain = (baseline + y + generator.normal(size=y.shape)).round()
    rows = np.repeat(np.arange(len(y)), copy_count)
    truth = Truth(y[rows], "multilabel", create_step(auc), ("a", "b"), group=rows)
    gain, resampled = (
        bootstrap_gains(truth, baseline[rows], [improved_gain[rows]], resamples=count)[0] for count in (None, 399)
    )
    assert gain.value == resampled.value
    assert gain.high - gain.value == pytest.approx(resampled.high - resampled.value, rel=0.1)


@pytest.mark.parametrize(
    ("aggregate", "reduce", "group_count", "resamples_groups"),
    [
        (Aggregate.SHARPE, lambda scores: scores.mean() / scores.std(), 20, True),
        (Aggregate.MEAN_MINUS_STD, lambda scores: scores.mean() - scores.std(), 40, True),
        (Aggregate.MIN, np.min, 4, False),
    ],
)
def test_aggregate_is_recomputed_in_each_resample(aggregate, reduce, group_count, resamples_groups):
    groups = np.arange(400) % group_count
    y = Y + np.arange(400) // group_count % 2

    def compute_gain(row_sets):
        improved_gain, baseline = (
            reduce(np.array([np.corrcoef(y[rows], pred[rows])[0, 1] for rows in row_sets]))
            for pred in (BETTER, BASELINE)
        )
        return improved_gain - baseline

    generator = np.random.default_rng(1)
    row_sets = np.argsort(groups, kind="stable").reshape(group_count, -1)
    if resamples_groups:
        gains = [compute_gain(generator.choice(row_sets, group_count)) for _ in range(150)]
    else:
        gains = [compute_gain([generator.choice(rows, len(rows)) for rows in row_sets]) for _ in range(150)]
    step = replace(create_step(pearson, per="site"), aggregate=aggregate)
    (gain,) = bootstrap_gains(Truth(y, "regression", step, per=groups), BASELINE, [BETTER], resamples=300)
    assert gain.value == pytest.approx(compute_gain(row_sets))
    assert gain.high - gain.value == pytest.approx(1.96 * np.std(gains), rel=0.25)


def test_reweighted_loss_with_missing_labels_and_column_weights_equals_resampled_rows():
    y = np.c_[Y, np.where(GROUPS % 3, Y, np.nan)]
    baseline = np.c_[BASELINE, BETTER]
    estimates = []
    for function in (mse, metric(higher_is_better=False)(lambda y, pred: np.mean((y - pred) ** 2))):
        truth = Truth(y, "multitarget", replace(create_step(function), column_weights={"b": 3}), ("a", "b"))
        estimates.append(astuple(bootstrap_gains(truth, baseline, [baseline[:, ::-1]], resamples=30)[0]))
    assert estimates[0] == pytest.approx(estimates[1])
