"""Small seeded tasks for the learned combiners, in which each source is one signal plus independent noise."""

import numpy as np
from scipy.special import expit, softmax

from kensemble import Training, Truth
from kensemble.builtin import metrics
from kensemble.plugin.decorators import create_step

DEFAULT_METRICS = {
    "binary": metrics.logloss,
    "regression": metrics.rmse,
    "multiclass": metrics.logloss,
    "multilabel": metrics.logloss,
    "multitarget": metrics.rmse,
}


def create_training(preds, y, task, metric=None, spread=None, **truth_fields):
    """Return a `Training` with equal weights for `preds` (sources, rows[, columns])."""
    metric = metric or DEFAULT_METRICS[task]
    if not hasattr(metric, "plugin"):
        metric = create_step(metric)
    truth = Truth(np.asarray(y, float), task, metric, **truth_fields)
    return Training(np.asarray(preds, float), np.ones(len(preds)), truth, spread=spread or {})


def generate_training(task, row_count=600, metric=None, noise=(0.5, 0.8, 1.5), shift=0.0, seed=0, **truth_fields):
    """Return a random `Training` with one source for each standard deviation in `noise`."""
    rng = np.random.default_rng(seed)
    shape = (row_count, 3) if task.startswith("multi") else (row_count,)
    signal = 1.5 * rng.normal(size=shape) + shift
    scores = np.stack([signal + deviation * rng.normal(size=shape) for deviation in noise])
    if task == "multiclass":
        preds = softmax(scores, axis=2)
        y = np.eye(3)[(signal + rng.gumbel(size=shape)).argmax(axis=1)]
    elif task in ("binary", "multilabel"):
        preds = expit(scores)
        y = rng.random(shape) < expit(signal)
    else:
        preds = scores
        y = signal + 0.5 * rng.normal(size=shape)
    return create_training(preds, y, task, metric, {"std": rng.uniform(0.01, 0.1, preds.shape)}, **truth_fields)


def split_in_half(training):
    """Return the first and the second half of the rows."""
    is_first_half = np.arange(len(training.truth)) < len(training.truth) // 2
    return training.take(is_first_half), training.take(~is_first_half)


def compute_held_out_loss(fit_model, training):
    """Return the loss on the second half of the model that `fit_model` fits on the first."""
    first_half, second_half = split_in_half(training)
    return second_half.truth.loss(fit_model(first_half).predict(second_half.preds, second_half.spread))


def compute_mean_blend_loss(training):
    """Return the loss of the unweighted mean on the second half."""
    _, second_half = split_in_half(training)
    return second_half.truth.loss(second_half.preds.mean(axis=0))
