"""A combiner for probabilities, which lets a confident source count for more than the plain mean does."""

import numpy as np

from kensemble import SourceError, combiner


@combiner(renormalize=True, elementwise=True)
def logit_mean(preds: np.ndarray, weights: np.ndarray, *, eps: float = 1e-6) -> np.ndarray:
    """Average the log-odds, and turn the mean back into a probability."""
    for index, source in enumerate(preds):
        if source.min() < 0 or source.max() > 1:
            raise SourceError(index, "its values are not probabilities")
    clipped = preds.clip(eps, 1 - eps)
    # Source by source: a matrix product's last bits would change with the size of the block.
    log_odds = sum(weight * np.log(source / (1 - source)) for source, weight in zip(clipped, weights))
    return 1 / (1 + np.exp(-log_odds / weights.sum()))
