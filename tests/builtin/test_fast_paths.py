"""Compare the optimized ranking, grouping, summing and decision searches with plain implementations."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import kensemble
from kensemble._utils.arrays import compute_weighted_mean
from kensemble._utils.groups import RowGroups
from kensemble._utils.ranks import argsort_stable, rank_rows
from kensemble.builtin import combiners, metrics
from kensemble.builtin.decisions import cuts, multipliers, threshold
from kensemble.builtin.linear import linear
from kensemble.builtin.normalizers import minmax, softmax, zscore
from kensemble.builtin.postprocessors import round_values
from kensemble.builtin.stacked import stacked
from kensemble.plugin.decorators import create_step
from kensemble.plugin.model import Training
from kensemble.plugin.truth import Truth

ROW_COUNT = 150_001
EXTREMES = [0.0, -0.0, 5e-324, -5e-324, 1e308, -1e308, np.inf, -np.inf, 1.0, np.nextafter(1, 2)]
VALUE_GENERATORS = {
    "distinct": lambda rng: rng.normal(size=ROW_COUNT),
    "ties": lambda rng: rng.normal(size=ROW_COUNT).round(2),
    "constant": lambda rng: np.full(ROW_COUNT, 0.1),
    "mostly zeros": lambda rng: rng.normal(size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.2),
    "extremes": lambda rng: rng.choice(EXTREMES, ROW_COUNT),
    "last digits": lambda rng: np.r_[-1e300, 1 + rng.integers(0, 99_999, ROW_COUNT) * 2.0**-52, 1e300],
    "clusters": lambda rng: rng.integers(-500, 500, ROW_COUNT) * (1 + rng.integers(0, 50, ROW_COUNT) * 2.0**-52),
    "integers": lambda rng: 2**60 + rng.integers(0, 999, ROW_COUNT),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", VALUE_GENERATORS)
@pytest.mark.parametrize("rows", [1, 3, 1000])
def test_rank_rows_matches_scipy(name, rows, rng):
    values = VALUE_GENERATORS[name](rng)
    matrix = values[: len(values) // rows * rows].reshape(-1, rows).T
    np.testing.assert_array_equal(rank_rows(matrix), stats.rankdata(matrix, axis=1))


@pytest.mark.parametrize("scale", [1, 2**40, 2**56])
def test_argsort_stable_matches_numpy(scale, rng):
    codes = rng.integers(-50, 50, ROW_COUNT) * scale
    np.testing.assert_array_equal(argsort_stable(codes), np.argsort(codes, kind="stable"))


@pytest.mark.parametrize("codes, contiguous", [([2, 2, 0, 1], True), ([0, 1, 0], False), ([9, 1, 9], False)])
def test_row_groups_detect_contiguous_codes(codes, contiguous):
    assert RowGroups.from_codes(np.array(codes)).is_contiguous == contiguous


@pytest.mark.parametrize("size", [2, 3, 10, 33, 140, 3512, 4096, 4097, 20_001])
@pytest.mark.parametrize("normalizer", [zscore, minmax, softmax])
def test_group_normalizer_is_independent_of_block_size(normalizer, size, rng):
    x = rng.normal(size=(23, size)) + rng.choice([0, 30, 1e9], (23, 1))
    unsplit = normalizer(x).tobytes()
    for rows in (1, 2, 7):
        assert b"".join(normalizer(x[start : start + rows].copy()).tobytes() for start in range(0, 23, rows)) == unsplit


@pytest.mark.parametrize("offset, unit", [(0, 1), (2**12, 1), (2**50, 1), (0, 2.0**-700), (0, 2.0**700)])
def test_zscore_loses_no_digits(offset, unit, rng):
    x = rng.integers(-200, 200, (4, 140)).astype(float)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(zscore((x + offset) * unit), stats.zscore(x, axis=1), rtol=0, atol=1e-13)


@pytest.mark.parametrize("shape", [(ROW_COUNT,), (20_000, 3)])
def test_weighted_mean_adds_in_order(shape, rng):
    a, b, c, _ = preds = rng.normal(size=(4, *shape))
    preds[3] = np.nan
    preds[:3, 0] = -0.0
    expected = (0 + a * 0.3 + b + c * 2) / 3.3
    assert compute_weighted_mean(preds, np.array([0.3, 1, 2, 0])).tobytes() == expected.tobytes()


@pytest.mark.parametrize("sources", [3, 4, 7, 16, 17])
def test_sorting_combiners(sources, rng):
    preds = rng.normal(size=(sources, 5000, 2)).round(1)
    rank_weights = list(range(1, sources + 1))
    expected = np.average(np.sort(preds, axis=0), axis=0, weights=rank_weights)
    np.testing.assert_allclose(
        combiners.weight_by_rank(preds, np.ones(sources), places=rank_weights), expected, atol=1e-14
    )
    np.testing.assert_allclose(
        combiners.trimmed(preds, np.ones(sources), cut=0.4), stats.trim_mean(preds, 0.4), atol=1e-14
    )


@pytest.mark.parametrize("rows", [2, 3, 64, 65, 777])
@pytest.mark.parametrize("digits", [0, 9])
def test_concordance_counts_every_pair(rows, digits, rng):
    y, pred = (3 * rng.normal(size=(2, rows))).round(digits)
    y[0] = 99
    expected = (np.sign(pred[:, None] - pred)[y[:, None] > y].mean() + 1) / 2
    assert metrics.concordance(y, pred) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("width", [4, 256, 300])
def test_mapk_of_scores_breaks_ties_by_column(width, rng):
    y = (rng.random((500, width)) < 0.3) * 1.0
    pred = rng.integers(0, 4, (500, width)) * 1.0
    pred[pred == 0] = -np.inf
    hits = np.take_along_axis(y * (pred > 0), np.argsort(-pred, axis=1, kind="stable")[:, :3], axis=1)
    expected = (hits * hits.cumsum(axis=1) / [1, 2, 3]).sum(axis=1) / y.sum(axis=1).clip(1, 3)
    assert metrics.mapk(y, pred, k=3) == pytest.approx(expected.mean())


def disable_confusion_matrix(truth):
    """Return `truth` with a copy of its metric that takes `metadata`, and so must be scored on the rows."""

    @kensemble.metric(higher_is_better=True, takes=truth.metric.traits.takes, objective=truth.metric.objective)
    def copy(y, pred, weight=None, task=None, metadata=None):
        return truth.metric(y, pred, weight=weight, task=task)

    return replace(truth, metric=create_step(copy))


@pytest.mark.parametrize("metric", [metrics.qwk, metrics.f1, metrics.mcc])
@pytest.mark.parametrize("weighted", [False, True])
def test_cuts_from_confusion_matrix_equal_cuts_from_rows(metric, weighted, rng):
    pred = (4 * rng.random(1500)).round(2)
    y = np.rint(pred + rng.normal(size=1500)).clip(0, 4)
    truth = Truth(y, "regression", create_step(metric), weight=rng.random(1500) if weighted else None)
    np.testing.assert_allclose(cuts(pred, truth).at, cuts(pred, disable_confusion_matrix(truth)).at)


@pytest.mark.parametrize("metric", [metrics.accuracy, metrics.balanced_accuracy, metrics.f1, metrics.mcc, metrics.qwk])
@pytest.mark.parametrize(("shape", "task"), [((900,), "binary"), ((900, 3), "multilabel")])
@pytest.mark.parametrize(("weighted", "smooth"), [(False, False), (True, False), (False, True)])
def test_thresholds_from_confusion_matrix_equal_thresholds_from_rows(metric, shape, task, weighted, smooth, rng):
    pred = rng.random(shape).round(2)
    y = (rng.random(shape) < pred**2) * 1.0
    truth = Truth(y, task, create_step(metric), weight=rng.random(900) if weighted else None)
    expected = threshold(pred, disable_confusion_matrix(truth), smooth=smooth).at
    np.testing.assert_allclose(threshold(pred, truth, smooth=smooth).at, expected)


@pytest.mark.parametrize("metric", [metrics.balanced_accuracy, metrics.f1, metrics.qwk])
@pytest.mark.parametrize("postprocessor", [multipliers, cuts])
def test_class_decisions_from_confusion_matrix_equal_those_from_rows(postprocessor, metric, rng):
    pred = rng.dirichlet([4, 2, 1], 900)
    truth = Truth(
        np.eye(3)[(np.log(pred) + rng.gumbel(size=pred.shape)).argmax(axis=1)], "multiclass", create_step(metric)
    )
    expected = postprocessor(pred, disable_confusion_matrix(truth)).predict(pred, {})
    np.testing.assert_allclose(postprocessor(pred, truth).predict(pred, {}), expected)


def test_round_keeps_floats_beyond_int64():
    assert round_values(np.array([0.5, 1.5, -2.6])).tolist() == [0, 2, -3]
    assert round_values(np.array([0.6, 2.0**63])).tolist() == [1, 2.0**63]


def test_rank_rows_has_bounded_peak_memory(rng):
    row = rng.normal(size=(1, 2_000_000))
    tracemalloc.start()
    rank_rows(row)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * row.nbytes


def create_regression_training(rng):
    preds = rng.normal(size=(4, 2000))
    return Training(preds, np.ones(4), Truth(preds.sum(axis=0), "regression", create_step(metrics.rmse)))


@pytest.mark.parametrize("combiner", [linear, stacked])
def test_a_fold_is_fitted_without_a_copy_of_its_sources(combiner, rng):
    unsplit = create_regression_training(rng)
    rows = np.arange(0, 2000, 2)
    fold = unsplit.take(rows)
    result = combiner(fold).predict(unsplit.preds, {})
    assert callable(vars(fold)["preds"])  # still the function that would copy them
    copied = Training(unsplit.preds[:, rows], unsplit.weights, fold.truth)
    np.testing.assert_array_equal(result, combiner(copied).predict(unsplit.preds, {}))


@pytest.mark.parametrize("params", [{}, {"max_bin": 16}, {"tree_method": "exact"}])
def test_prebinned_features_give_the_same_trees(params, rng, monkeypatch):
    training = create_regression_training(rng)
    expected = stacked(training, params=params).predict(training.preds, {})
    monkeypatch.setattr("kensemble.builtin.stacked.boosting._MIN_PREBINNED_VALUE_COUNT", 0)
    np.testing.assert_array_equal(stacked(training, params=params).predict(training.preds, {}), expected)
