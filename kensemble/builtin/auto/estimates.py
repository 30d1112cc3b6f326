"""Compare candidates by their held-out losses, allowing for the sampling error of those losses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.plugin.truth import Truth

_BLOCK_COUNT = 8
_MAX_Z_SCORE = 100
_MIN_RELATIVE_SHARE = 0.15  # of the best candidate's share


@dataclass(frozen=True, eq=False)
class LossEstimate:
    """A candidate's held-out loss on all rows, and on each block of rows."""

    loss: float
    block_losses: Array

    def compute_z_score(self, other: "LossEstimate") -> float:
        """Return by how many standard errors this loss exceeds that of `other`; 0 if the error is unknown."""
        if not np.isfinite(self.loss) or not np.isfinite(other.loss):
            return np.inf if np.isfinite(other.loss) else -np.inf
        is_defined = np.isfinite(self.block_losses) & np.isfinite(other.block_losses)
        if np.count_nonzero(is_defined) < 2:
            return 0.0
        differences = self.block_losses[is_defined] - other.block_losses[is_defined]
        standard_error = differences.std() / np.sqrt(_BLOCK_COUNT - 1)
        excess = self.loss - other.loss
        if abs(excess) >= _MAX_Z_SCORE * standard_error:
            return float(np.sign(excess) * _MAX_Z_SCORE)
        return float(excess / standard_error)


class LossEstimator:
    """Scores predictions on all rows of `truth`, and on random partitions of them that keep groups whole."""

    def __init__(self, truth: Truth) -> None:
        codes = truth.get_resampling_codes()
        rng = np.random.default_rng(truth.seed)
        self._truth = truth.drop_fold_columns()
        self._blocks: list[tuple[Array, Truth]] = []
        for _ in range(np.clip(50_000 // truth.y.size, 2, 4)):
            block_ids = (rng.permutation(codes.max() + 1) % _BLOCK_COUNT)[codes]
            for block_id in np.unique(block_ids):
                rows = np.flatnonzero(block_ids == block_id)
                self._blocks.append((rows, self._truth.take(rows)))

    def estimate_loss(self, predictions: Array) -> LossEstimate:
        """Score `predictions`, which are shaped like the labels."""
        block_losses = [truth.loss(predictions.take(rows, axis=0)) for rows, truth in self._blocks]
        return LossEstimate(self._truth.loss(predictions), np.array(block_losses))


def compute_shares(estimates: Sequence[LossEstimate], bandwidth: float) -> Array:
    """Return a mixture weight for each estimate: a Gaussian kernel of its z-score against the best one.

    Averaging candidates that the rows cannot distinguish generalizes better than selecting one. `estimates` are
    ordered simplest first, and one whose loss equals an earlier one's gets no share. `bandwidth` is in standard errors.
    """
    losses = np.array([estimate.loss for estimate in estimates])
    if not np.isfinite(losses).any():
        return np.eye(len(losses))[0]
    best = estimates[int(losses.argmin())]
    shares = np.zeros(len(losses))
    for index, estimate in enumerate(estimates):
        if np.isclose(estimate.loss, losses[:index], rtol=1e-7, atol=0).any():
            continue
        is_best = np.isclose(estimate.loss, best.loss, rtol=2e-7, atol=0)
        shares[index] = 1 if is_best else np.exp(-((estimate.compute_z_score(best) / bandwidth) ** 2) / 2)
    shares[shares < _MIN_RELATIVE_SHARE] = 0
    return shares / shares.sum()
