"""OOF rows left at zero are rejected, and true predictions of zero are not."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import kensemble
from kensemble.data.unfilled_rows import has_unfilled_rows
from kensemble.exceptions import KensembleError

ROW_COUNT = 2000


def create_task(kind, rng):
    """Return (predictions, labels) with no unfilled row."""
    signal = rng.normal(0, 1, ROW_COUNT)
    noisy = signal + rng.normal(0, 0.5, ROW_COUNT)
    binary = 1.0 * (rng.random(ROW_COUNT) < expit(2 * signal))
    classes = rng.integers(0, 4, ROW_COUNT)
    is_open = rng.random(ROW_COUNT) < 0.7
    is_late = np.arange(ROW_COUNT) > 500
    return {
        "prices": (np.exp(10 + noisy), np.exp(10 + signal)),
        "centered": (0.1 * noisy, rng.normal(0.1 * signal, 1)),
        "probabilities": (expit(2 * noisy), binary),
        "forest": (rng.binomial(10, expit(2 * noisy)) / 10, binary),
        "classes": (0.3 * np.eye(4)[classes] + 0.7 * rng.dirichlet([1] * 4, ROW_COUNT), np.eye(4)[classes]),
        "hard_labels": (1.0 * (noisy > 1.5), binary),
        "clipped": (np.maximum(noisy, 0), np.maximum(signal, 0)),
        "clipped_noise": (np.maximum(rng.normal(0.5, 1, ROW_COUNT), 0), np.exp(signal)),
        "closed_stores": (is_open * (50 + noisy), is_open * (50 + signal)),
        "late_launch": (is_late * (50 + noisy), is_late * (50 + signal)),
    }[kind]


@pytest.mark.parametrize("kind", ["prices", "centered", "probabilities", "closed_stores", "classes"])
@pytest.mark.parametrize("is_contiguous", [True, False])
def test_unfilled_fold_is_detected(kind, is_contiguous):
    for seed in range(10):
        predictions, labels = create_task(kind, np.random.default_rng(seed))
        folds = np.arange(ROW_COUNT) // 400 if is_contiguous else np.arange(ROW_COUNT) % 5
        predictions[folds == 2] = 0
        assert has_unfilled_rows(predictions, labels, None)


@pytest.mark.parametrize("kind", ["forest", "hard_labels", "clipped"])
def test_unfilled_fold_among_true_zeros_is_detected_from_the_folds(kind):
    predictions, labels = create_task(kind, np.random.default_rng(0))
    folds = np.arange(ROW_COUNT) % 5
    assert has_unfilled_rows(predictions * (folds != 2), labels, folds)


@pytest.mark.parametrize("kind", ["forest", "hard_labels", "clipped", "clipped_noise", "closed_stores", "late_launch"])
def test_true_zeros_are_accepted(kind):
    for seed in range(20):
        predictions, labels = create_task(kind, np.random.default_rng(seed))
        assert (predictions == 0).any()
        assert not has_unfilled_rows(predictions, labels, np.arange(ROW_COUNT) % 5)


@pytest.mark.parametrize("normalize", ["none", "rank"])
def test_one_source_with_an_unfilled_fold_is_rejected(normalize):
    predictions, labels = create_task("probabilities", np.random.default_rng(0))
    complete = pd.Series(predictions)
    incomplete = complete.mask(complete.index % 5 == 1, 0)
    with pytest.raises(KensembleError, match=r"exactly 0 in 400 rows \(first: id '1'\).*unfilled_oof"):
        kensemble.blend(
            [complete, complete], oof=[complete, incomplete], labels=labels, metric="auc", normalize=normalize
        )
