"""Test cross-validation and ablation of learned steps."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from kensemble._utils.notes import collect_notes, note
from kensemble._utils.progress import listen_to_progress
from kensemble.builtin.linear import linear
from kensemble.builtin.metrics import accuracy, auc, rmse
from kensemble.builtin.search import greedy
from kensemble.exceptions import KensembleError, PluginError, SourceError
from kensemble.pipeline.cross_validation import cross_validate, iter_ablated_predictions
from kensemble.pipeline.fit import Recipe, fit_pipeline
from kensemble.plugin.decorators import combiner, create_step, normalizer, postprocessor
from kensemble.plugin.model import SplitFit, Training
from kensemble.plugin.truth import Truth


@combiner
def select_first(preds, weights):
    return preds[0]


@combiner(learned=True)
def least_squares(training):
    note("fits", 1)
    model = LinearRegression().fit(training.preds.T, training.truth.y)
    return lambda preds: model.predict(preds.T)


@postprocessor(learned=True)
def remove_bias(pred, truth):
    shift = np.mean(truth.y - pred)
    return lambda pred: pred + shift


@postprocessor
def double_values(pred):
    return 2 * pred


def create_training(metric=rmse, row_count=300, **fields):
    rng = np.random.default_rng(0)
    y = (rng.random(row_count) < 0.4).astype(float)
    truth = Truth(y, "binary", create_step(metric), **fields)
    return Training(y + rng.normal(size=(3, row_count)), np.ones(3), truth, ("a", "b", "c"))


def create_learned_step(function):
    return create_step(combiner(learned=True, name="mine")(function))


def test_held_out_predictions_match_scikit_learn_and_notes_count_once():
    training = create_training()
    x = training.preds.T
    y = training.truth.y
    with collect_notes() as notes:
        result = cross_validate(Recipe(create_step(least_squares)), training)
    assert result.held_out == pytest.approx(cross_val_predict(LinearRegression(), x, y, cv=training.truth.splits()))
    assert result.in_sample == pytest.approx(LinearRegression().fit(x, y).predict(x))
    assert notes.format_lines() == ["fits: 1"]


def test_learned_postprocessor_is_fitted_inside_the_folds_after_earlier_steps():
    training = create_training()
    result = cross_validate(
        Recipe(create_step(select_first), (create_step(double_values), create_step(remove_bias))), training
    )
    doubled = 2 * training.preds[0]
    for train_rows, held_out_rows in training.truth.splits():
        assert result.held_out[held_out_rows] == pytest.approx(
            doubled[held_out_rows] + (training.truth.y - doubled)[train_rows].mean()
        )


def test_normalizer_as_postprocessor_runs_per_group():
    @normalizer
    def center(x):
        return x - x.mean()

    cell = np.arange(300) % 30
    recipe = Recipe(create_step(least_squares), (create_step(center, per="cell"),))
    result = cross_validate(recipe, create_training(group=cell, groupings={"cell": cell}))
    assert np.bincount(cell, result.held_out) == pytest.approx(np.zeros(30))
    with pytest.raises(KensembleError, match="per 'cell'"):
        cross_validate(recipe, create_training())


def test_fixed_recipe_needs_no_folds():
    training = create_training(group=np.zeros(300, int))
    result = cross_validate(Recipe(create_step(select_first), (create_step(double_values),)), training)
    assert result.held_out is result.in_sample
    assert np.array_equal(result.held_out, 2 * training.preds[0])


def test_time_folds_leave_the_earliest_rows_out_of_the_score():
    training = create_training(time=np.arange(300)[::-1])
    x = training.preds.T
    y = training.truth.y
    result = cross_validate(Recipe(create_step(least_squares)), training)
    assert (
        result.scored_rows.tolist()
        == cross_validate(Recipe(create_step(select_first)), training).scored_rows.tolist()
        == list(range(250))
    )
    assert result.held_out[200:250] == pytest.approx(LinearRegression().fit(x[250:], y[250:]).predict(x[200:250]))
    score = training.truth.take(result.scored_rows).score(result.held_out[result.scored_rows])
    assert score == pytest.approx(np.std(result.held_out[:250] - y[:250]), rel=0.01)


def test_fold_models_on_different_scales_do_not_bias_a_pooled_auc():
    def rescale(training):
        scale = np.random.default_rng(len(training.truth)).uniform(0.1, 10)
        return lambda preds: scale * preds[0] + scale

    training = create_training(auc, fold=np.repeat([0, 1, 2], [60, 100, 140]))
    training.truth.y[:50] = 1
    training.preds[0, :50] += 2  # folds that really differ
    result = cross_validate(Recipe(create_learned_step(rescale)), training)
    assert training.truth.score(result.held_out) == pytest.approx(roc_auc_score(training.truth.y, training.preds[0]))


def test_greedy_scores_chance_on_noise():
    held_out = []
    in_sample = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=500).astype(float)
        training = Training(rng.random((30, 500)), np.ones(30), Truth(y, "binary", create_step(auc), seed=seed))
        result = cross_validate(Recipe(create_step(greedy)), training)
        held_out.append(roc_auc_score(y, result.held_out))
        in_sample.append(roc_auc_score(y, result.in_sample))
    assert np.mean(held_out) == pytest.approx(0.5, abs=0.025)
    assert np.mean(in_sample) > 0.58


def test_group_folds_prevent_leakage_to_a_memorizing_learner():
    def memorize(training):
        label_by_value = dict(zip(training.preds[0], training.truth.y))
        return lambda preds: np.array([label_by_value.get(value, 0.5) for value in preds[0]])

    group = np.arange(300) // 10
    leaky = Training(group[None] * 1.0, np.ones(1), Truth(group % 2 * 1.0, "binary", create_step(auc)))
    grouped = replace(leaky, truth=replace(leaky.truth, group=group))
    scores = [
        training.truth.score(cross_validate(Recipe(create_learned_step(memorize)), training).held_out)
        for training in (leaky, grouped)
    ]
    assert scores == [1, 0.5]


def test_class_names_of_any_length_survive_pooling():
    @postprocessor(learned=True)
    def name_classes(pred, truth):
        return lambda pred: np.array([truth.columns[index] for index in pred.argmax(axis=1)])

    y = np.eye(2)[[0, 0, 1, 1]]
    truth = Truth(y, "multiclass", create_step(accuracy), ("a", "longer"), fold=np.array([0, 0, 1, 1]))
    result = cross_validate(
        Recipe(create_step(select_first), (create_step(name_classes),)), Training(y[None], np.ones(1), truth)
    )
    assert result.held_out.tolist() == ["a", "a", "longer", "longer"]


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda training: 3, "must return a Model or a function"),
        (lambda training: lambda preds: preds, "shape"),
        (lambda training: lambda preds: preds[0] / 0, "NaN or infinity"),
        (lambda training: lambda preds: preds.oops, "raised AttributeError"),
        (lambda training: lambda preds: preds.sort(), "read-only"),
    ],
)
def test_faulty_learner_error_names_the_plugin(fit, message):
    with pytest.raises(PluginError, match=f"combiner 'mine'.*{message}"):
        cross_validate(Recipe(create_learned_step(fit)), create_training())


def test_source_error_names_the_source():
    def reject(training):
        raise SourceError(1, "it is negative")

    with pytest.raises(KensembleError, match="source 'b': it is negative"):
        fit_pipeline(Recipe(create_learned_step(reject)), create_training())


def test_nested_take_selects_rows_of_the_origin():
    training = create_training()
    training = replace(training, spread={"std": -training.preds})
    subset = training.take(np.arange(100, 200)).take(np.array([5, 1]))
    assert np.array_equal(subset.preds, training.preds[:, [105, 101]])
    assert np.array_equal(subset.spread["std"], -subset.preds)
    changed = replace(subset, preds=subset.preds + 1)
    assert changed.origin == (changed, None)


@pytest.mark.parametrize("is_thread_safe", [False, True])
def test_folds_run_in_threads_only_if_declared_and_give_the_same_predictions(is_thread_safe):
    threads = set()

    @combiner(learned=True, thread_safe=is_thread_safe)
    def record_thread(training):
        threads.add(threading.current_thread())
        return least_squares(training)

    training = create_training(row_count=20_000)
    progress = []
    with collect_notes() as notes, listen_to_progress(lambda _, *counts: progress.append(counts)):
        result = cross_validate(Recipe(create_step(record_thread)), training)
    expected = cross_val_predict(LinearRegression(), training.preds.T, training.truth.y, cv=training.truth.splits())
    assert result.held_out == pytest.approx(expected)
    assert (threading.current_thread() not in threads) == is_thread_safe
    assert notes.format_lines() == ["fits: 1"]
    assert sorted(progress) == [(count, 6) for count in range(7)]


def fit_least_squares_splits(training, splits):
    return [
        SplitFit(model, model(training.preds[:, rows]))
        for model, rows in ((least_squares(training.take(train_rows)), rows) for train_rows, rows in splits)
    ]


@pytest.mark.parametrize("postprocess", [(), (double_values, remove_bias)])
@pytest.mark.parametrize("rowwise", [False, True])
@pytest.mark.parametrize("truth_fields", [{}, {"metric": auc}, {"time": np.arange(300)}], ids=["rmse", "auc", "time"])
def test_fit_splits_is_called_once_and_matches_separate_fits(truth_fields, rowwise, postprocess):
    split_counts = []

    def fit_splits(training, splits):
        split_counts.append(len(splits))
        return fit_least_squares_splits(training, splits)

    @combiner(learned=True, rowwise=rowwise, fit_splits=fit_splits)
    def fit_in_batches(training):
        raise AssertionError("the host must call fit_splits")

    training = create_training(**truth_fields)
    steps = tuple(map(create_step, postprocess))
    actual = cross_validate(Recipe(create_step(fit_in_batches), steps), training)
    expected = cross_validate(Recipe(create_step(least_squares), steps), training)
    assert split_counts == [6]
    assert actual.held_out == pytest.approx(expected.held_out)
    assert actual.in_sample == pytest.approx(expected.in_sample)
    assert actual.pipeline.predict(training.preds, {}) == pytest.approx(expected.in_sample)


@pytest.mark.parametrize(
    ("fit_splits", "message"),
    [
        (lambda training, splits: [], "one SplitFit for each of the 6 splits"),
        (lambda training, splits: [SplitFit(np.mean, np.zeros(3))] * len(splits), "shape"),
    ],
)
def test_faulty_fit_splits_error_names_the_plugin(fit_splits, message):
    step = create_step(combiner(learned=True, name="mine", fit_splits=fit_splits)(lambda training: None))
    with pytest.raises(PluginError, match=f"combiner 'mine'.*{message}"):
        cross_validate(Recipe(step), create_training())


@pytest.mark.parametrize(
    ("step", "row_count"),
    [(create_step(least_squares), 300), (create_step(linear), 300), (create_step(linear, penalty=0.1), 100_000)],
)
def test_ablated_predictions_match_cross_validation_without_the_source(step, row_count):
    training = create_training(row_count=row_count)
    recipe = Recipe(step, (create_step(remove_bias),))
    ablations = iter_ablated_predictions(recipe, training, cross_validate(recipe, training), [2, 0])
    for kept, actual in zip([[0, 1], [1, 2]], ablations, strict=True):
        expected = cross_validate(recipe, Training(training.preds[kept], np.ones(2), training.truth)).held_out
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_ablating_sources_with_zero_weight_yields_one_array():
    training = create_training(row_count=100_000)
    training.preds[:2] *= -1
    recipe = Recipe(create_step(linear, penalty=0))
    baseline = cross_validate(recipe, training)
    first, second = iter_ablated_predictions(recipe, training, baseline, [0, 1])
    assert first is second
    np.testing.assert_array_equal(first, baseline.held_out)


def test_ablation_yields_the_error_of_a_failed_refit_and_continues():
    def require_source_a(training):
        if "a" not in training.names:
            raise KensembleError("source 'a' is required")
        return least_squares(training)

    training = create_training()
    recipe = Recipe(create_learned_step(require_source_a))
    error, held_out = iter_ablated_predictions(recipe, training, cross_validate(recipe, training), [0, 1])
    assert "source 'a' is required" in str(error)
    assert held_out.shape == (300,)
