"""A post-processor for models that were trained on resampled classes, or on another mix than the test set has.

postprocess: {use: prior_shift, trained: [0.5, 0.5], actual: [0.98, 0.02]}
"""

import numpy as np

from kensemble import KensembleError, postprocessor


@postprocessor(rowwise=True)
def prior_shift(pred: np.ndarray, *, trained: list[float], actual: list[float]) -> np.ndarray:
    """Move probabilities by Bayes' rule from the `trained` classes' shares to the `actual` ones.

    Each lists a share or a count for every class; for one column, the negative class and then the positive.
    """
    classes = np.column_stack([1 - pred, pred]) if pred.ndim == 1 else pred
    if not len(trained) == len(actual) == classes.shape[1] or min(*trained, *actual) <= 0:
        raise KensembleError(f"prior_shift needs {classes.shape[1]} shares above 0 in `trained` and in `actual`")
    if classes.min() < 0:
        raise KensembleError("prior_shift needs probabilities")
    shifted = classes * np.divide(actual, trained)
    shifted /= sum(shifted.T)[:, None]
    return shifted[:, 1] if pred.ndim == 1 else shifted
