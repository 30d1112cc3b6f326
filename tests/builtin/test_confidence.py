"""Test the `confidence` combiner, which weights sources by the spread of their draws."""

import numpy as np
import pytest
from blending_cases import compute_held_out_loss, create_training, split_in_half
from scipy.special import expit, softmax

from kensemble import KensembleError
from kensemble.builtin.auto import auto
from kensemble.builtin.confidence import confidence
from kensemble.builtin.linear import linear

TASKS = ["regression", "binary", "multiclass"]


def create_training_with_draws(task, is_informative, seed=0):
    """Return sources whose error scale differs by row. Their draws' spread follows that scale if `is_informative`."""
    rng = np.random.default_rng(seed)
    shape = (4000, 3) if task == "multiclass" else (4000,)
    signal = 1.5 * rng.normal(size=shape)
    error_scale, unrelated_scale = 0.7 * rng.lognormal(sigma=0.8, size=(2, 3, 4000) + (1,) * (len(shape) - 1))
    draw_noise = rng.normal(size=(12, 3, *shape)) * 0.3 * (error_scale if is_informative else unrelated_scale)
    draws = signal + error_scale * rng.normal(size=(3, *shape)) + draw_noise
    if task == "multiclass":
        draws = softmax(draws, axis=-1)
        y = np.eye(3)[(signal + rng.gumbel(size=shape)).argmax(axis=1)]
    elif task == "binary":
        draws = expit(draws)
        y = rng.random(shape) < expit(signal)
    else:
        y = signal + 0.3 * rng.normal(size=shape)
    return create_training(draws.mean(axis=0), y, task, spread={"std": draws.std(axis=0)})


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("fit", [confidence, auto])
def test_informative_spread_beats_the_best_fixed_weights(task, fit):
    training = create_training_with_draws(task, is_informative=True)
    held_out = split_in_half(training)[1]
    fixed = linear(held_out, penalty=0, negative=True).predict(held_out.preds, {})
    assert compute_held_out_loss(fit, training) < 0.985 * held_out.truth.loss(fixed)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", range(3))
def test_uninformative_spread_does_not_raise_the_loss(task, seed):
    training = create_training_with_draws(task, is_informative=False, seed=seed)
    assert compute_held_out_loss(confidence, training) <= 1.001 * compute_held_out_loss(linear, training)


def test_full_strength_is_inverse_variance_weighting():
    training = create_training_with_draws("regression", is_informative=True)
    model = confidence(training, strength=1 - 1e-12)
    variance = training.spread["std"] ** 2
    weights = (model.source_weights() * variance.mean(axis=1))[:, None] / variance
    expected = np.average(training.preds, axis=0, weights=weights)
    assert np.corrcoef(model.predict(training.preds, training.spread), expected)[0, 1] == pytest.approx(1, abs=1e-9)


def test_strength_of_one_is_rejected():
    with pytest.raises(KensembleError, match="from 0 to just under 1"):
        confidence(create_training_with_draws("binary", is_informative=True), strength=1)
