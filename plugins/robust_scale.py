"""Two normalizers for sources with heavy tails: the plain form, and the form that takes many groups at once."""

import numpy as np

from kensemble import normalizer


@normalizer(rescales=True)
def robust(x: np.ndarray, *, floor: float = 1e-9) -> np.ndarray:
    """Subtract the median and divide by the interquartile range, or by `floor` if that is larger."""
    quartiles = np.quantile(x, [0.25, 0.5, 0.75])
    return (x - quartiles[1]) / max(quartiles[2] - quartiles[0], floor)


@normalizer(form="groups", robust=True)
def winsorize(x: np.ndarray, *, tail: float = 0.01) -> np.ndarray:
    """Clip to the quantiles `tail` and 1 - `tail`."""
    low, high = np.quantile(x, [tail, 1 - tail], axis=1, keepdims=True)
    return np.clip(x, low, high)
