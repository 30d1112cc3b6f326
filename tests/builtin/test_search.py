"""Test the `greedy`, `grid` and `best` combiners against brute-force searches."""

import functools
import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as sk

from kensemble._utils.notes import collect_notes
from kensemble.builtin import metrics
from kensemble.builtin.search import best, greedy, grid
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import create_step, metric
from kensemble.plugin.model import Training
from kensemble.plugin.truth import Truth


def create_training(function, task="regression", rows=200, sources=6, weighted=False):
    rng = np.random.default_rng(0)
    shape = (rows,) if task in ("regression", "binary") else (rows, 3)
    signal = rng.normal(size=shape)
    y = signal + rng.normal(size=shape)
    preds = np.array([signal + rng.uniform(0.3, 1.2) * rng.normal(size=shape) for _ in range(sources)])
    if task == "multiclass":
        y, preds = np.eye(3)[y.argmax(axis=1)], special.softmax(preds, axis=2)
    elif task in ("binary", "multilabel"):
        y, preds = (y > 1).astype(float), special.expit(preds - 1)
    elif task == "multitarget":
        y, preds = y * [1, 3, 9], preds * [1, 3, 9]
    weight = rng.exponential(size=rows) ** 2 if weighted else None
    return Training(preds, np.ones(sources), Truth(y, task, create_step(function), weight=weight))


def select_by_brute_force(preds, loss, rounds):
    selected = []
    history = []
    for _ in range(rounds):
        losses = [loss(preds[[*selected, source]].mean(axis=0)) for source in range(len(preds))]
        selected.append(int(np.argmin(losses)))
        history.append(min(losses))
    kept = selected[: np.argmin(np.round(history, 12)) + 1]
    return np.bincount(kept, minlength=len(preds)) / len(kept), min(history)


def compute_loss(model, training):
    return training.truth.loss(model.predict(training.preds, {}))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("part", ["all_rows", "fold", "repeats"])
@pytest.mark.parametrize(
    ("function", "oracle", "task"),
    [
        (metrics.rmse, sk.root_mean_squared_error, "regression"),
        (metrics.rmse, sk.root_mean_squared_error, "multitarget"),
        (metrics.mse, sk.mean_squared_error, "multitarget"),
        (metrics.r2, lambda *pair, **weight: -sk.r2_score(*pair, **weight), "multitarget"),
        (metrics.mae, sk.mean_absolute_error, "regression"),
    ],
)
def test_greedy_equals_brute_force_selection(function, oracle, task, part, weighted):
    training = create_training(function, task, weighted=weighted)
    if part != "all_rows":
        training = training.take(training.truth.splits()[1][0] if part == "fold" else np.arange(150)[::-1] // 2)
    truth = training.truth
    model = greedy(training, rounds=12)
    expected, _ = select_by_brute_force(
        training.preds, lambda pred: oracle(truth.y, pred, sample_weight=truth.weight), 12
    )
    assert model.source_weights() == pytest.approx(expected)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("function", "task"),
    [
        (metrics.auc, "binary"),
        (metrics.auc, "multilabel"),
        (metrics.gini, "binary"),
        (metrics.logloss, "binary"),
        (metrics.logloss, "multilabel"),
        (metrics.kl, "multiclass"),
        (metrics.balanced_logloss, "binary"),
        (metrics.mae, "regression"),
        (metrics.mae, "multitarget"),
        (metrics.spearman, "regression"),
        (metrics.spearman, "multitarget"),
    ],
)
def test_shortlist_achieves_nearly_all_of_brute_force_gain(function, task, weighted):
    all_rows = create_training(function, task, rows=4000, sources=12, weighted=weighted)
    training = all_rows.take(all_rows.truth.splits()[0][0])
    loss = compute_loss(greedy(training, rounds=20), training)
    single, full = (select_by_brute_force(training.preds, training.truth.loss, rounds)[1] for rounds in (1, 20))
    assert single - loss > 0.98 * (single - full)


def test_user_metric_with_builtin_name_is_optimized():
    @metric(name="rmse", higher_is_better=True)
    @functools.wraps(metrics.rmse, updated=())
    def overshoot(y, pred, weight=None):
        return np.mean(pred - y)

    training = create_training(overshoot)
    training.preds[4] += 3
    for search in (best, grid, greedy):
        assert search(training).source_weights().tolist() == [0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("function", "oracle"), [(metrics.rmse, sk.root_mean_squared_error), (metrics.mae, sk.mean_absolute_error)]
)
def test_grid_and_best_find_the_lowest_loss(function, oracle):
    training = create_training(function, sources=4, weighted=True)
    y = training.truth.y
    weight = training.truth.weight
    points = [np.array(point) / 5 for point in itertools.product(range(6), repeat=4) if sum(point) == 5]
    expected = min(points, key=lambda point: oracle(y, point @ training.preds, sample_weight=weight))
    assert grid(training, steps=6).source_weights() == pytest.approx(expected)
    single = min(training.preds, key=lambda pred: oracle(y, pred, sample_weight=weight))
    assert np.array_equal(best(training).predict(training.preds, {}), single)


def test_invalid_options_are_rejected():
    with pytest.raises(KensembleError, match=r"92,378 blends of 10 sources.*greedy"):
        grid(create_training(metrics.rmse, sources=10))
    with pytest.raises(KensembleError, match="at least 2"):
        grid(create_training(metrics.rmse), steps=1)
    with pytest.raises(KensembleError, match="`rounds`"):
        greedy(create_training(metrics.rmse), rounds=0)


@pytest.mark.parametrize("search", [best, grid, greedy])
def test_nan_never_wins(search):
    @metric(higher_is_better=True)
    def undefined_when_large(y, pred):
        return np.nan if pred.max() > 20 else -np.abs(y - pred).mean()

    for function in (undefined_when_large, metrics.rmse):
        training = create_training(function, sources=3)
        training.preds[0, 7] = 2.7e195
        weights = create_step(search)(training).source_weights()
        assert weights[0] == 0 and weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("search", [best, grid, greedy])
def test_undefined_metric_keeps_registry_weights(search):
    training = replace(create_training(metrics.auc, "binary", sources=2), weights=np.array([3.0, 1]))
    with collect_notes() as notes:
        assert search(training.take(training.truth.y == 0)).source_weights().tolist() == [0.75, 0.25]
    assert "undefined" in notes.format_lines()[0]


@pytest.mark.parametrize("function", [metrics.auc, metrics.logloss])
def test_shortlist_with_binary_predictions(function):
    training = create_training(function, "binary", rows=3000)
    training = replace(training, preds=(training.preds > 0.4).astype(float))
    _, expected = select_by_brute_force(training.preds, training.truth.loss, 15)
    assert compute_loss(create_step(greedy, rounds=15)(training), training) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("function", [metrics.rmse, metrics.mae])
def test_negative_weights_cancel_a_shared_error(function):
    y, error = np.random.default_rng(0).normal(size=(2, 100))
    training = Training(np.array([y + error, y + 3 * error]), np.ones(2), Truth(y, "regression", create_step(function)))
    assert greedy(training).source_weights().tolist() == [1, 0]
    assert greedy(training, negative=True).source_weights() == pytest.approx([1.5, -0.5], abs=0.01)


def test_negative_weights_still_give_probabilities():
    training = create_training(metrics.logloss, "binary", rows=3000, sources=2)
    training.preds[1] = 1 - training.preds[1]
    model = greedy(training, negative=True)
    assert model.predict(np.array([[0.0, 1], [1, 0]]), {}).tolist() == [0, 1]
    assert model.source_weights()[1] < 0


def test_bags_are_seeded_and_spread_the_weight():
    training = create_training(metrics.rmse)
    training.preds[0] = training.truth.y
    first, again, other = (greedy(training, bags=10, seed=seed).source_weights() for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()
    assert 0 < first[0] < 1 == greedy(training).source_weights()[0]


def test_per_target_fits_each_column_alone():
    training = create_training(metrics.rmse, "multitarget", sources=3)
    for column in range(3):
        training.preds[column, :, column] = training.truth.y[:, column]
    assert compute_loss(best(training, per_target=True), training) == 0 < compute_loss(best(training), training)


def test_per_target_probabilities_sum_to_one_for_any_block_size():
    training = create_training(metrics.logloss, "multiclass")
    model = greedy(training, rounds=10, per_target=True)
    all_rows = model.predict(training.preds, {})
    assert all_rows.sum(axis=1) == pytest.approx(1)
    assert np.array_equal(all_rows, np.concatenate([model.predict(training.preds[:, [row]], {}) for row in range(200)]))


def test_a_fold_of_a_squared_error_is_fitted_without_copying_the_matrix():
    training = create_training(metrics.rmse, rows=40_000, sources=60)
    tracemalloc.start()
    greedy(training.take(training.truth.splits()[0][0]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < training.preds.nbytes / 2


@pytest.mark.parametrize(
    ("function", "task", "rows", "sources"),
    [
        (metrics.auc, "binary", 200_000, 5),
        (metrics.logloss, "multiclass", 70_000, 4),
        (metrics.mae, "regression", 200_000, 8),
        (metrics.spearman, "multitarget", 34_000, 5),
        (metrics.pearson, "regression", 20_000, 50),
    ],
)
def test_greedy_on_large_input_achieves_nearly_all_of_brute_force_gain(function, task, rows, sources):
    training = create_training(function, task, rows, sources)
    single, full = (select_by_brute_force(training.preds, training.truth.loss, rounds)[1] for rounds in (1, 12))
    assert single - compute_loss(greedy(training, rounds=12), training) > 0.98 * (single - full)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("function", "task"), [(metrics.auc, "binary"), (metrics.auc, "multilabel"), (metrics.logloss, "multiclass")]
)
def test_best_with_score_bounds_is_exact_among_nearly_equal_sources(function, task, weighted):
    training = create_training(function, task, rows=63_000, sources=6, weighted=weighted)
    training.preds[1:5] = training.preds[0] + np.geomspace(1e-5, 0.03, 4).reshape(-1, *[1] * training.truth.y.ndim) * (
        training.preds[1:5] - training.preds[0]
    )
    training.preds[5, 7] = np.nan
    for subset in (training, *(training.take(rows) for rows, _ in training.truth.splits()[:2])):
        expected = np.argmin([subset.truth.loss(pred) for pred in subset.preds])
        assert best(subset).source_weights().argmax() == expected


def test_gram_search_applies_column_weights():
    training = create_training(metrics.rmse, "multitarget")
    step = replace(training.truth.metric, column_weights={"a": 50, "c": 0})
    training = replace(training, truth=replace(training.truth, metric=step, columns=("a", "b", "c")))

    def compute_weighted_rmse(pred):
        return sk.root_mean_squared_error(training.truth.y, pred, multioutput=[50, 1, 0])

    expected, _ = select_by_brute_force(training.preds, compute_weighted_rmse, 12)
    assert greedy(training, rounds=12).source_weights() == pytest.approx(expected)


def test_user_copy_of_auc_with_its_traits_gets_the_same_search():
    calls = []

    def count_calls(y, pred, weight=None):
        calls.append(len(y))
        return metrics.auc(y, pred, weight)

    training = create_training(metrics.auc, "binary", rows=3000, sources=12)
    derivatives = training.truth.metric.traits.derivatives
    copy = metric(higher_is_better=True, takes="order", derivatives=derivatives)(count_calls)
    model = greedy(replace(training, truth=replace(training.truth, metric=create_step(copy))))
    assert np.array_equal(model.source_weights(), greedy(training).source_weights())
    assert len(calls) < 100 * 12 / 4
