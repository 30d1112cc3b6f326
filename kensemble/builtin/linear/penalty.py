"""Choice of the penalty strength by cross-validation within the fitted rows.

The fit without an inner fold is approximated by one Newton step from the fit on all of them. All folds and strengths
together therefore cost one pass for the gradients and one Hessian.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.linear.design import Task
from kensemble.builtin.linear.problem import Batch
from kensemble.builtin.linear.solver import NewtonSolver, QuadraticModel, Regularizer, Strength
from kensemble.plugin.folds import renumber_codes
from kensemble.plugin.truth import Split, TooFewRowsError, Truth

DEFAULT_STRENGTH = 1e-2
_LOG_STRENGTHS = np.arange(1.5, -5.1, -0.5)
_MAX_INNER_FOLD_COUNT = 5
_ROWS_PER_COEFFICIENT = 64


@dataclass(frozen=True, eq=False)
class InnerFolds:
    """Splits of the fitted rows, expressed as disjoint blocks of rows."""

    block_ids: Array  # (rows,); rows that are not fitted on may have any id
    is_training: Array  # (splits, blocks)
    held_out_blocks: Array  # (splits,)

    @classmethod
    def from_splits(cls, splits: Sequence[Split], row_count: int) -> "InnerFolds":
        """Convert splits with disjoint held-out rows, which are the blocks. One more block holds all other rows."""
        block_ids = np.full(row_count, len(splits), np.min_scalar_type(len(splits)))
        for index, (_, held_out_rows) in enumerate(splits):
            block_ids[held_out_rows] = index
        counts = np.array([np.bincount(block_ids[rows], minlength=len(splits) + 1) for rows, _ in splits])
        return cls(block_ids, counts > 0, np.arange(len(splits)))

    def restrict(self, rows: Array) -> "InnerFolds":
        """Keep the splits that have both training and held-out rows among `rows`."""
        is_present = np.bincount(self.block_ids[rows], minlength=self.is_training.shape[1]) > 0
        is_training = self.is_training & is_present
        is_kept = is_present[self.held_out_blocks] & is_training.any(axis=1)
        return InnerFolds(self.block_ids, is_training[is_kept], self.held_out_blocks[is_kept])


def create_inner_splits(truth: Truth) -> list[Split]:
    """Return at most five splits of `truth` (or its given time folds), and none if it has too few rows."""
    if truth.fold is not None and truth.time is None:
        truth = replace(truth, fold=renumber_codes(truth.fold) % _MAX_INNER_FOLD_COUNT)
    if truth.folds > _MAX_INNER_FOLD_COUNT:
        truth = replace(truth, folds=_MAX_INNER_FOLD_COUNT)
    try:
        return truth.splits()
    except TooFewRowsError:
        return []


@dataclass(frozen=True, eq=False)
class FoldExpansion:
    """The gradient and Hessian of each block of `folds` at `coefficients`."""

    folds: InnerFolds
    coefficients: Array
    gradients: Array  # (blocks, size)
    hessians: Array  # (blocks, size, size)
    samples: Sequence[Batch]  # the rows of each block from which its Hessian was estimated
    dispersion: float  # the loss that corresponds to one unit of log-likelihood

    def get_training_models(self) -> list[QuadraticModel]:
        """Return the quadratic model of each split's training rows."""
        return [
            QuadraticModel(self.coefficients, self.gradients[mask].sum(axis=0), self.hessians[mask].sum(axis=0))
            for mask in self.folds.is_training
        ]

    def choose_strength(self, regularizer: Regularizer) -> Strength:
        """Return the strength that is best on the folds.

        Features beside the sources get their own, so that useless ones do not flatten the sources' weights.
        """
        is_source = np.arange(len(self.coefficients)) < len(regularizer.prior)
        is_feature = ~is_source
        is_feature[regularizer.intercept_slice] = False
        if not (is_source.any() and is_feature.any()):
            return self._search_grid(regularizer, lambda strength: strength)
        feature_strength = self._search_grid(
            regularizer, lambda strength: np.where(is_source, DEFAULT_STRENGTH, strength)
        )
        source_strength = self._search_grid(
            regularizer, lambda strength: np.where(is_source, strength, feature_strength)
        )
        return np.where(is_source, source_strength, feature_strength)

    def _search_grid(self, regularizer: Regularizer, get_strength: Callable[[float], Strength]) -> float:
        """Return the geometric mean of the grid, weighted by held-out likelihood; it is steadier than the best."""
        strengths = [get_strength(10**log_strength) for log_strength in _LOG_STRENGTHS]
        losses = np.zeros(len(strengths))
        for model, block in zip(self.get_training_models(), self.folds.held_out_blocks):
            losses += self._estimate_losses(block, regularizer.minimize_model_path(model, strengths))
        likelihoods = np.exp((losses.min() - losses) / self.dispersion)
        return float(10 ** np.average(_LOG_STRENGTHS, weights=likelihoods))

    def _estimate_losses(self, block: int, candidates: Array) -> Array:
        """Return the loss of `block` for each of `candidates`, `(count, size)`, up to a common constant.

        The first-order term is exact, and only the remainder comes from the sample.
        """
        sample = self.samples[block]
        score_gradient, _ = sample.compute_derivatives(sample.compute_scores(self.coefficients))
        gradient_error = self.gradients[block] - sample.tile.compute_gradient(score_gradient)
        first_order_correction = (candidates - self.coefficients) @ gradient_error
        return sample.compute_loss(sample.compute_scores(candidates)) + first_order_correction


def expand_by_fold(solver: NewtonSolver, coefficients: Array, folds: InnerFolds) -> Task[FoldExpansion]:
    """Compute each block's derivatives at `coefficients`, and move `solver` there."""
    problem = solver.problem
    block_count = folds.is_training.shape[1]
    by_block = yield from problem.evaluate_by_block(coefficients, folds.block_ids, block_count)
    solver.point = replace(by_block, gradient=by_block.gradient.sum(axis=0))
    sample = yield from problem.draw_sample(solver.point, _ROWS_PER_COEFFICIENT)
    sample_block_ids = folds.block_ids[sample.tile.rows]
    samples = [sample.take(np.flatnonzero(sample_block_ids == block)) for block in range(block_count)]
    hessians = np.array([block_sample.compute_hessian(coefficients) for block_sample in samples])
    solver.hessian = hessians.sum(axis=0)
    return FoldExpansion(folds, coefficients, by_block.gradient, hessians, samples, by_block.dispersion)
