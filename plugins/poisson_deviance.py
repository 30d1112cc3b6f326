"""A metric for counts, with optional traits: `metric: poisson_deviance`."""

from collections.abc import Callable

import numpy as np

from kensemble import metric

MIN_RATE = 1e-9


def compute_row_deviances(y: np.ndarray, pred: np.ndarray) -> np.ndarray:
    """Return each row's mean deviance over its columns, shaped (rows,)."""
    rates = np.maximum(pred, MIN_RATE)
    deviances = 2 * (y * np.log(np.where(y > 0, y, 1) / rates) - y + rates)
    return deviances.reshape(len(y), -1).mean(axis=1)


def prepare_deviance(y: np.ndarray, pred: np.ndarray) -> Callable[[np.ndarray], float]:
    """Take the logarithms once, so that each bootstrap resample costs one weighted mean."""
    deviances = compute_row_deviances(y, pred)
    return lambda weight: float(np.average(deviances, weights=weight))


@metric(higher_is_better=False, bounds=(MIN_RATE, None), reweighted=prepare_deviance)
def poisson_deviance(y: np.ndarray, pred: np.ndarray, weight: np.ndarray | None = None) -> float:
    """Mean Poisson deviance. A predicted rate below 1e-9 counts as 1e-9."""
    return float(np.average(compute_row_deviances(y, pred), weights=weight))
