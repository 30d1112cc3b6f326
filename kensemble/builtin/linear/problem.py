"""The loss of one fit, and its derivatives with respect to the coefficients.

Values and gradients use every row, so the minimum is exact. On large designs the Hessian only steers the steps, and is
estimated from a sample of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.linear.design import Design, Task, Tile, concatenate_tiles
from kensemble.builtin.linear.losses import Loss, SoftmaxLoss

_FREE_HESSIAN_OPERATION_COUNT = 1 << 24  # a Hessian this cheap is not worth sampling
_MIN_SAMPLE_ROW_COUNT = 4096
_MAX_SAMPLE_VALUE_COUNT = 1 << 25
_UNIFORM_SAMPLING_SHARE = 0.2  # bounds the importance weight of rows whose loss is nearly linear
_FLOAT32_DAMPING = 2e-6  # exceeds the relative rounding error of a float32 Hessian, so that it stays positive definite


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The unpenalized loss at `coefficients`."""

    coefficients: Array
    value: float
    gradient: Array
    total_curvature: float  # the weighted sum of the second derivatives with respect to the scores
    gradient_variance: float  # the sum of the squared, weighted first derivatives

    @property
    def dispersion(self) -> float:
        """The loss that corresponds to one unit of log-likelihood."""
        return (self.gradient_variance + 1e-100) / (self.total_curvature + 1e-100)


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows of a problem, with their labels and weights."""

    tile: Tile
    labels: Array  # (columns, rows)
    weights: Array  # (columns or 1, rows)
    offset: Array | None  # (columns, rows)
    loss: Loss

    def take(self, indices: Array) -> "Batch":
        offset = None if self.offset is None else self.offset[:, indices]
        labels = self.labels.take(indices, axis=1)
        return Batch(self.tile.take(indices), labels, self.weights.take(indices, axis=1), offset, self.loss)

    def compute_scores(self, coefficients: Array) -> Array:
        scores = self.tile.compute_scores(coefficients)
        if self.offset is not None:
            scores += self.offset
        return scores

    def compute_loss(self, scores: Array) -> Array:
        """Return the weighted loss `(...)` of scores `(..., columns, rows)`."""
        return (self.loss.compute_values(self.labels, scores) * self.weights).sum(axis=(-2, -1), dtype=np.float64)

    def compute_derivatives(self, scores: Array) -> tuple[Array, Array]:
        """Return the weighted first and second derivatives with respect to `scores`, each `(columns, rows)`."""
        gradient, curvature = self.loss.compute_derivatives(self.labels, scores)
        gradient *= self.weights
        curvature *= self.weights
        return gradient, curvature

    def compute_hessian(self, coefficients: Array) -> Array:
        """Return the Hessian `(size, size)` with respect to the coefficients."""
        shared = self.tile.shared
        per_column = self.tile.per_column
        term_count, column_count, row_count = shared.shape
        scores = self.compute_scores(coefficients)
        hessian = np.zeros((len(coefficients), len(coefficients)))
        per_column_block = hessian[term_count:, term_count:]
        if isinstance(self.loss, SoftmaxLoss):
            # The Hessian with respect to a row's scores is diag(p) - outer(p, p).
            probabilities = self.loss.compute_probabilities(scores)
            root_curvature = np.sqrt(probabilities * self.weights)
            scaled = shared - np.einsum("tcr,cr->tr", shared, probabilities)[:, None]
            scaled *= root_curvature
            expected = (per_column[:, None] * (probabilities * np.sqrt(self.weights))).reshape(
                len(per_column_block), row_count
            )
            per_column_block -= expected @ expected.T
        else:
            root_curvature = np.sqrt(self.compute_derivatives(scores)[1])
            scaled = shared * root_curvature
        flat = scaled.reshape(term_count, column_count * row_count)
        hessian[:term_count, :term_count] = flat @ flat.T

        scaled_per_column = per_column * root_curvature[:, None]  # (columns, terms, rows)
        cross = (scaled_per_column @ scaled.transpose(1, 2, 0)).swapaxes(0, 1).reshape(-1, term_count)
        hessian[term_count:, :term_count] = cross
        hessian[:term_count, term_count:] = cross.T
        by_column = np.arange(len(per_column_block)).reshape(-1, column_count).T
        per_column_block[by_column[:, :, None], by_column[:, None]] += scaled_per_column @ scaled_per_column.swapaxes(
            1, 2
        )

        diagonal = np.abs(hessian.diagonal())
        np.fill_diagonal(hessian, diagonal * (1 + _FLOAT32_DAMPING) if shared.dtype == np.float32 else diagonal)
        return hessian


@dataclass(frozen=True, eq=False)
class Problem:
    """A loss over a design. Rows that are not fitted on have weight 0 and label 0."""

    design: Design
    labels: Array  # (columns, rows)
    weights: Array  # (columns or 1, rows), with mean 1 over the fitted rows
    offset: Array | None  # (columns, rows), added to the scores
    loss: Loss
    row_count: int  # of the fitted rows

    def get_batch(self, tile: Tile) -> Batch:
        offset = None if self.offset is None else _select_rows(self.offset, tile.rows)
        labels = _select_rows(self.labels, tile.rows)
        return Batch(tile, labels, _select_rows(self.weights, tile.rows), offset, self.loss)

    def evaluate(self, coefficients: Array) -> Task[Evaluation]:
        return self._evaluate_tiles(coefficients, Tile.compute_gradient)

    def evaluate_by_block(self, coefficients: Array, block_ids: Array, block_count: int) -> Task[Evaluation]:
        """Evaluate with a gradient `(block_count, size)` that separates the rows by `block_ids`, `(rows,)`."""

        def compute_block_gradients(tile: Tile, score_gradient: Array) -> Array:
            tile_block_ids = block_ids[tile.rows]
            gradients = np.zeros((block_count, len(coefficients)))
            for block in range(block_count):
                masked = score_gradient * (tile_block_ids == block)
                if masked.any():
                    gradients[block] = tile.compute_gradient(masked)
            return gradients

        return self._evaluate_tiles(coefficients, compute_block_gradients)

    def _evaluate_tiles(
        self, coefficients: Array, compute_gradient: Callable[[Tile, Array], Array]
    ) -> Task[Evaluation]:
        def evaluate_tile(tile: Tile) -> tuple[float, Array, float, float]:
            batch = self.get_batch(tile)
            scores = batch.compute_scores(coefficients)
            gradient, curvature = batch.compute_derivatives(scores)
            value = float(batch.compute_loss(scores))
            return value, compute_gradient(tile, gradient), float(curvature.sum()), float(np.vdot(gradient, gradient))

        values, gradients, curvatures, variances = zip(*(yield evaluate_tile))
        return Evaluation(coefficients, sum(values), np.sum(gradients, axis=0), sum(curvatures), sum(variances))

    def compute_residuals(self, coefficients: Array) -> Task[Array]:
        """Return labels minus scores, `(columns, rows)`."""
        scores = yield lambda tile: self.get_batch(tile).compute_scores(coefficients)
        return self.labels - np.concatenate(scores, axis=1)

    def draw_sample(self, point: Evaluation, rows_per_coefficient: float) -> Task[Batch]:
        """Sample rows in proportion to their curvature at `point`, weighted to estimate sums over all rows."""
        sample_size = self._choose_sample_size(rows_per_coefficient)

        def sample_tile(tile: Tile) -> tuple[Tile, Array]:
            batch = self.get_batch(tile)
            row_weights = batch.weights.mean(axis=0)
            if sample_size >= self.row_count:
                probabilities = np.sign(row_weights)
            else:
                curvature = batch.compute_derivatives(batch.compute_scores(point.coefficients))[1].sum(axis=0)
                shares = curvature / point.total_curvature + _UNIFORM_SAMPLING_SHARE / self.row_count * row_weights
                probabilities = np.minimum(shares * sample_size, 1)
            indices = (_draw_uniform(len(row_weights)) < probabilities).nonzero()[0]
            return tile.take(indices), probabilities[indices]

        tiles, probabilities = zip(*(yield sample_tile))
        batch = self.get_batch(concatenate_tiles(tiles))
        return Batch(batch.tile, batch.labels, batch.weights / np.concatenate(probabilities), batch.offset, self.loss)

    def estimate_hessian(self, point: Evaluation, rows_per_coefficient: float) -> Task[Array]:
        sample = yield from self.draw_sample(point, rows_per_coefficient)
        return sample.compute_hessian(point.coefficients)

    def _choose_sample_size(self, rows_per_coefficient: float) -> int:
        design = self.design
        if not design.is_single_precision:
            return self.row_count
        free_row_count = _FREE_HESSIAN_OPERATION_COUNT // (design.column_count * design.size**2)
        max_row_count = _MAX_SAMPLE_VALUE_COUNT // (design.column_count * design.shared_count)
        requested_row_count = min(int(rows_per_coefficient * design.size), max_row_count)
        return max(requested_row_count, free_row_count, _MIN_SAMPLE_ROW_COUNT)


def _select_rows(values: Array, rows: slice | Array) -> Array:
    return values[:, rows] if isinstance(rows, slice) else values.take(rows, axis=1)


def _draw_uniform(count: int) -> Array:
    """Return `count` pseudo-random numbers in [0, 1), the same on every call."""
    return _generate_uniform(1 << count.bit_length())[:count]


@cache
def _generate_uniform(count: int) -> Array:
    return np.random.default_rng(0).random(count, np.float32)
