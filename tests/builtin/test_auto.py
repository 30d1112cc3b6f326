"""`auto` on synthetic libraries whose best blend is known."""

from dataclasses import replace

import numpy as np
import pytest
from blending_cases import (
    compute_held_out_loss,
    compute_mean_blend_loss,
    create_training,
    generate_training,
    split_in_half,
)
from scipy import special, stats

from kensemble import metric
from kensemble.builtin import metrics
from kensemble.builtin.auto import auto
from kensemble.builtin.linear import linear
from kensemble.pipeline.cross_validation import cross_validate
from kensemble.pipeline.fit import Recipe
from kensemble.plugin.decorators import create_step


def test_held_out_auc_of_noise_is_one_half():
    scores = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        training = create_training(rng.random((30, 500)), rng.random(500) < 0.5, "binary", metrics.auc, seed=seed)
        scores.append(training.truth.score(cross_validate(Recipe(create_step(auto)), training).held_out))
    assert np.mean(scores) == pytest.approx(0.5, abs=0.025)


def test_identical_sources_get_the_mean():
    base = generate_training("binary", metric=metrics.auc, noise=[0.3])
    model = auto(create_training(np.repeat(base.preds, 2, axis=0), base.truth.y, "binary", metrics.auc))
    assert model.describe() == "chose mean"
    np.testing.assert_array_equal(model.predict(np.array([[0.25], [0.75]]), {}), [0.5])
    np.testing.assert_array_equal(model.source_weights(), [0.5, 0.5])


@pytest.mark.parametrize("label_metric", [metrics.f1, metrics.mcc, metrics.balanced_accuracy])
@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_rare_labels_get_a_threshold(task, label_metric):
    training = generate_training(task, 6000, label_metric, shift=-4)
    train, test = split_in_half(training)
    model = auto(train)
    decisions = model.predict(test.preds, test.spread)
    assert np.unique(decisions).tolist() == [0, 1] and "threshold" in model.describe()
    assert test.truth.loss(decisions) < compute_mean_blend_loss(training) - 0.05


def test_rare_classes_get_multipliers_and_keep_their_columns():
    training = generate_training("multiclass", 4000, metrics.balanced_accuracy, shift=np.array([0, -2, -4]))
    assert compute_held_out_loss(auto, training) < compute_mean_blend_loss(training) - 0.05


def test_grades_get_cuts():
    base = generate_training("regression", 4000, noise=(2, 2.5))
    train, test = split_in_half(
        create_training(base.preds, np.clip(base.truth.y.round(), -2, 2), "regression", metrics.qwk)
    )
    graded = auto(train).predict(test.preds, {})
    assert np.unique(graded).tolist() == [-2, -1, 0, 1, 2]
    assert test.truth.score(graded) > test.truth.score(linear(train).predict(test.preds, {})) + 0.02


def test_auto_beats_linear_on_nonlinear_predictions():
    base = generate_training("regression", 2000, noise=(0.1, 0.1))
    training = replace(base, preds=np.exp(base.preds / 2))
    assert compute_held_out_loss(auto, training) < 0.8 * compute_held_out_loss(linear, training)


def test_auto_corrects_swapped_classes():
    base = generate_training("multiclass", 3000)
    training = replace(base, preds=base.preds[:, :, [1, 0, 2]])
    assert (
        compute_held_out_loss(auto, training)
        < 1.03 * compute_held_out_loss(linear, base)
        < compute_held_out_loss(linear, training)
    )


def test_user_metric_determines_selection():
    @metric(higher_is_better=True)
    def compute_hit_rate(y, pred):
        return np.mean(np.abs(y - pred) < 0.01)

    y, outliers, noise = np.random.default_rng(0).normal(size=(3, 600))
    preds = [y + np.where(np.arange(600) % 5, 0, 10 * outliers), y + 0.3 * noise]
    assert compute_held_out_loss(auto, create_training(preds, y, "regression", compute_hit_rate)) == pytest.approx(
        -0.8, abs=0.01
    )


def test_zscores_are_mapped_to_probabilities():
    base = generate_training("binary", 2000, noise=(1, 1, 1))
    training = replace(base, preds=stats.zscore(special.logit(base.preds), axis=1))
    assert compute_held_out_loss(auto, training) < 1.02 * compute_mean_blend_loss(base)


def test_large_library_is_sampled_for_selection_but_refitted_on_all_rows(monkeypatch):
    monkeypatch.setattr("kensemble.builtin.auto.selection._SAMPLE_ROW_COUNT", 150)
    monkeypatch.setattr("kensemble.builtin.auto.selection._SAMPLE_VALUE_COUNT", 0)
    base = generate_training("regression", 20_000, group=np.arange(20_000) // 5)
    training = replace(base, preds=3 * base.preds + 5)
    blends = [learn(training).predict(training.preds, training.spread) for learn in (auto, linear)]
    assert training.truth.score(blends[0]) < 1.0005 * training.truth.score(blends[1])


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize(("task", "scoring"), [("binary", metrics.f1), ("regression", metrics.mae)])
def test_cross_validation_matches_separate_fits(monkeypatch, task, scoring, is_sampled):
    if is_sampled:
        for name, value in {"ROW_COUNT": 500, "VALUE_COUNT": 0, "MINORITY_COUNT": 0}.items():
            monkeypatch.setattr(f"kensemble.builtin.auto.selection._SAMPLE_{name}", value)
    training = generate_training(task, 2400, scoring, noise=(0.5, 1, 4), fold=np.arange(2400) % 3)
    result = cross_validate(Recipe(create_step(auto)), training)
    np.testing.assert_allclose(result.in_sample, result.pipeline.predict(training.preds, training.spread), atol=1e-9)
    for train_rows, held_out_rows in training.truth.splits():
        held_out = training.take(held_out_rows)
        expected = auto(training.take(train_rows)).predict(held_out.preds, held_out.spread)
        assert np.mean(np.abs(result.held_out[held_out_rows] - expected)) < 0.01


def test_held_out_predictions_do_not_depend_on_their_own_labels():
    training = generate_training("regression", 1500, fold=np.arange(1500) % 3)
    is_changed = training.truth.fold == 0
    changed = replace(training, truth=replace(training.truth, y=np.where(is_changed, 7.0, training.truth.y)))
    first, second = (cross_validate(Recipe(create_step(auto)), variant).held_out for variant in (training, changed))
    np.testing.assert_array_equal(first[is_changed], second[is_changed])
    assert not np.allclose(first[~is_changed], second[~is_changed])


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_boosted_trees_learn_interaction_in_any_units(unit):
    rng = np.random.default_rng(0)
    first, second, noise = rng.normal(size=(3, 4000))
    labels = (first + second) / 2 + 2.0 * ((first > 0.3) & (second < 0.3)) + 0.1 * noise
    train, test = split_in_half(create_training(unit * np.array([first, second]), unit * labels, "regression"))
    model = auto(train)
    assert "boosted trees" in model.describe()
    assert test.truth.loss(model.predict(test.preds, {})) < 0.3 * unit


def test_nearly_separable_classes_get_only_weighted_means():
    rng = np.random.default_rng(0)
    labels = rng.random(900) < 0.06
    scores = np.where(labels, 5, -5) + 1.7 * rng.normal(size=900) + rng.normal(size=(25, 900))
    model = auto(create_training(special.expit(scores), labels, "binary", metrics.f1))
    assert not {"linear", "spline", "trees"} & set(model.describe().replace(";", "").split())


def test_f1_threshold_of_calibrated_source_is_half_the_best_score():
    rng = np.random.default_rng(0)
    probabilities = special.expit(2 * rng.normal(size=8000) - 3)
    training = create_training([probabilities], rng.random(8000) < probabilities, "binary", metrics.f1)
    decisions = auto(training).predict(training.preds, {})
    assert probabilities[decisions == 1].min() == pytest.approx(training.truth.score(decisions) / 2, abs=0.04)


def test_few_rows_are_still_put_on_label_scale():
    base = generate_training("regression", 60, noise=(0.2, 0.3))
    assert compute_held_out_loss(auto, replace(base, preds=3 * base.preds + 5)) < 1.2 * compute_mean_blend_loss(base)


@pytest.mark.parametrize("direction", [-1, 1])
def test_nonlinear_candidates_do_not_shrink_predictions_beyond_label_range(direction):
    labels = np.array([np.linspace(-50, 50, 3000), direction * np.linspace(50, 80, 3000)])
    train, test = labels[:, None] + np.random.default_rng(0).normal(0, 8, (2, 3, 3000))
    model = auto(create_training(train, labels[0], "regression"))
    assert "boosted trees" in model.describe()
    assert abs(np.mean(model.predict(test, {}) - test.mean(axis=0))) < 2


def test_many_columns_get_their_own_best_source():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=(300, 40))
    is_accurate = np.arange(40) % 2 == np.arange(2)[:, None, None]
    preds = labels + np.where(is_accurate, 0.1, 1) * rng.normal(size=(2, 300, 40))
    assert compute_held_out_loss(auto, create_training(preds, labels, "multitarget")) < 0.12


def test_negative_weights_are_used_on_nearly_separable_classes_if_they_clearly_help(workspace, project_directory):
    registry = project_directory / "registries/digits/registry.yaml"
    rows = workspace.run_json("compare", registry, "--only", "auto,linear")["rows"]
    losses = {row["name"]: row["held_out"] for row in rows}
    assert losses["auto"] < 0.95 * losses["linear"]
