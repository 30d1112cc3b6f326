"""Properties that every learned combiner has, for every task."""

import dataclasses
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from blending_cases import (
    DEFAULT_METRICS,
    compute_held_out_loss,
    compute_mean_blend_loss,
    create_training,
    generate_training,
    split_in_half,
)
from threadpoolctl import threadpool_limits

from kensemble import KensembleError, Model
from kensemble.builtin import metrics
from kensemble.builtin.auto import auto
from kensemble.builtin.confidence import confidence
from kensemble.builtin.linear import linear
from kensemble.builtin.stacked import stacked
from kensemble.pipeline.cross_validation import cross_validate
from kensemble.pipeline.fit import Recipe
from kensemble.plugin.decorators import create_step

LEARNERS = {
    "linear": linear,
    "linear-spread": partial(linear, features=["std"], per_target=True),
    "confidence": partial(confidence, strength=0.1),
    "auto": auto,
    "xgboost": partial(stacked, features=["std"]),
    "ridge": partial(stacked, model="ridge"),
    "mlp": partial(stacked, model="mlp"),
    "forest": partial(stacked, model="forest", params={"n_estimators": 20}),
}
for_each_learner = pytest.mark.parametrize("learn", LEARNERS.values(), ids=LEARNERS)


def is_plain_data(value):
    if isinstance(value, Model):
        fields = dataclasses.fields(value)
        return value.__dataclass_params__.frozen and all(is_plain_data(getattr(value, field.name)) for field in fields)
    if isinstance(value, tuple):
        return all(map(is_plain_data, value))
    return value.dtype.kind in "biuf" if isinstance(value, np.ndarray) else isinstance(value, int | float | str | None)


@for_each_learner
@pytest.mark.parametrize("task", DEFAULT_METRICS)
def test_model_is_plain_data_and_predicts_rows_independently(learn, task):
    train, test = split_in_half(generate_training(task, 1000, noise=(0.4, 0.6, 6)))
    model = learn(train)
    predictions = model.predict(test.preds, test.spread)
    assert test.truth.loss(predictions) < test.truth.loss(test.preds.mean(axis=0))
    assert is_plain_data(model)
    for rows in (slice(7, 8), slice(3, 20), slice(0, 0)):
        subset = model.predict(test.preds[:, rows], {"std": test.spread["std"][:, rows]})
        np.testing.assert_array_equal(subset, predictions[rows], strict=True)


@pytest.mark.parametrize("name", ["linear", "auto", "xgboost", "ridge", "mlp"])
def test_predictions_do_not_depend_on_blas_thread_count(name):
    training = generate_training("regression", 3000, noise=np.linspace(0.5, 2, 40))
    results = []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            results.append(LEARNERS[name](training).predict(training.preds, training.spread))
    np.testing.assert_array_equal(*results)


@for_each_learner
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_sample_weights_select_the_source(learn, task):
    rng = np.random.default_rng(0)
    preds = rng.uniform(0.02, 0.98, (2, 600))
    is_weighted = rng.random(600) < 0.4
    y = np.where(is_weighted, *preds)
    y = y if task == "regression" else y > 0.5
    training = create_training(
        preds, y, task, spread={"std": np.ones_like(preds)}, weight=np.where(is_weighted, 1, 1e-3)
    )
    blend = learn(training).predict(preds, training.spread)
    assert np.corrcoef(blend, preds[0])[0, 1] > 0.8


@for_each_learner
def test_learner_beats_mean_on_soft_labels(learn):
    hard = generate_training("multiclass", noise=(0.01, 0.5, 4))
    training = create_training(hard.preds[1:], hard.preds[0], "multiclass", metrics.kl, {"std": hard.spread["std"][1:]})
    assert compute_held_out_loss(learn, training) < 0.8 * compute_mean_blend_loss(training)


@for_each_learner
@pytest.mark.parametrize(
    "defect", ["one class", "absent class", "constant sources", "identical sources", "two rows", "one row"]
)
def test_degenerate_rows_give_probabilities(learn, defect):
    base = generate_training("multiclass" if defect == "absent class" else "binary", 60)
    preds = base.preds
    y = base.truth.y
    preds, y = {
        "one class": (preds, 0 * y),
        "absent class": (preds, np.eye(3)[np.arange(60) % 2 * 2]),
        "constant sources": (np.full_like(preds, 0.3), y),
        "identical sources": (np.stack([y, y, y]), y),
        "two rows": (preds[:, :2], [0, 1]),
        "one row": (preds[:, :1], [1]),
    }[defect]
    training = create_training(preds, y, base.truth.task, spread={"std": np.zeros_like(preds)})
    blend = learn(training).predict(base.preds, base.spread)
    assert np.all((blend >= 0) & (blend <= 1))
    if defect == "absent class":
        np.testing.assert_allclose(blend.sum(axis=1), 1)
        assert blend[:, 1].mean() < 0.1


@pytest.mark.parametrize("name", ["linear-spread", "confidence", "xgboost"])
def test_spread_needs_draws(name):
    with pytest.raises(KensembleError, match="'std' of the draws is needed, but there are no draws"):
        LEARNERS[name](dataclasses.replace(generate_training("binary"), spread={}))


@pytest.mark.parametrize("learn", [linear, confidence, stacked, auto])
def test_text_is_refused(learn):
    training = generate_training("binary")
    with pytest.raises(KensembleError, match="needs numbers"):
        learn(dataclasses.replace(training, truth=dataclasses.replace(training.truth, task="text")))


def test_builtin_modules_import_no_heavy_library():
    script = """
import sys
from kensemble.builtin import auto, calibration, decisions, metrics, postprocessors, stacked
sys.exit(sorted({"scipy", "sklearn", "xgboost"} & set(sys.modules)) or 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("combiner", [auto, stacked])
def test_each_column_is_fitted_on_its_labelled_rows(combiner):
    complete = generate_training("multitarget", 600, noise=(0.3, 3), folds=2)
    labels = np.where(np.random.default_rng(0).random((600, 3)) < 0.3, np.nan, complete.truth.y)
    training = dataclasses.replace(complete, truth=dataclasses.replace(complete.truth, y=labels))
    held_out = cross_validate(Recipe(create_step(combiner)), training).held_out
    assert complete.truth.loss(held_out) < 0.6 * complete.truth.loss(complete.preds.mean(axis=0))
