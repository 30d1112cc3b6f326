"""A fold's view of the sources, which never copies the whole prediction matrix."""

from functools import cached_property

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean
from kensemble.plugin.model import Training
from kensemble.plugin.truth import TooFewRowsError

_MAX_CACHE_BYTES = 256 << 20
_MIN_BOUNDED_ROW_COUNT = 50_000  # with fewer rows, scoring every source is cheap
_MIN_DIFFERENTIABLE_VALUE_COUNT = 2_000  # with fewer labels, derivatives are noisy and scoring every step is cheap


class SourceLibrary:
    """Read, blend and score the sources on the rows of one training."""

    def __init__(self, training: Training) -> None:
        self.truth = training.truth
        self._origin, self._rows = training.origin
        self._preds = self._origin.preds
        self._cache: dict[int, Array] = {}  # in order of last use
        self._source_losses: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._preds)

    def get_source(self, index: int) -> Array:
        """Return one source's predictions, shaped like the labels. They must not be modified."""
        if self._rows is None:
            return self._preds[index]
        values = self._cache.pop(index, None)
        if values is None:
            values = self._preds[index].take(self._rows, axis=0)
        self._cache[index] = values
        if len(self._cache) * values.nbytes > _MAX_CACHE_BYTES:
            del self._cache[next(iter(self._cache))]
        return values

    def take_rows(self, rows: Array) -> Array:
        """Return every source's predictions of `rows`, shaped (sources, len(rows)[, columns])."""
        return self._preds.take(rows if self._rows is None else self._rows[rows], axis=1)

    def compute_blend(self, weights: Array) -> Array:
        """Return the weighted mean of the sources, shaped like the labels."""
        blend = compute_weighted_mean(self._preds, weights)
        return blend if self._rows is None else blend.take(self._rows, axis=0)

    def find_best_source(self, candidates: Array) -> tuple[int, float]:
        """Return the first of `candidates` with the lowest loss, and that loss."""
        if self._loss_bounds is not None:
            lower_bounds, upper_bounds = self._loss_bounds[candidates].T
            candidates = candidates[lower_bounds <= upper_bounds.min()]
        for index in candidates.tolist():
            if index not in self._source_losses:
                self._source_losses[index] = self.truth.loss(self.get_source(index))
        best_index = min(candidates.tolist(), key=self._source_losses.__getitem__)
        return best_index, self._source_losses[best_index]

    @property
    def _is_scored_in_one_call(self) -> bool:
        """Whether the score is the metric's function of all labels, which is what its traits describe."""
        truth = self.truth
        return truth.is_pooled and not truth.has_missing_labels and truth.column_weights is None

    @cached_property
    def _loss_bounds(self) -> Array | None:
        """A lower and an upper bound on each source's loss, shaped (sources, 2); None if they are not available."""
        if self.truth.metric.traits.score_bounds is None or len(self.truth) < _MIN_BOUNDED_ROW_COUNT:
            return None
        if not self._is_scored_in_one_call or self._origin.truth.has_missing_labels:
            return None
        if self._rows is None:
            return self._origin.memoize(_compute_fold_loss_bounds)[0]
        for index, training_rows in enumerate(_list_training_rows(self._origin)):
            if np.array_equal(training_rows, self._rows):
                return self._origin.memoize(_compute_fold_loss_bounds)[1 + index]
        return None

    @property
    def is_differentiable(self) -> bool:
        """Whether `compute_derivatives` may be called."""
        has_trait = self.truth.metric.traits.derivatives is not None
        return has_trait and self._is_scored_in_one_call and self.truth.y.size >= _MIN_DIFFERENTIABLE_VALUE_COUNT

    def compute_derivatives(self, blend: Array) -> tuple[Array, Array] | None:
        """Return the gradient and the Hessian of the loss by the weights at `blend`; None where it is not smooth."""
        metric = self.truth.metric
        assert metric.traits.derivatives is not None
        derivatives = metric.replace_function(metric.traits.derivatives)(self.truth, blend, self.take_rows)
        if derivatives is None:
            return None
        gradient, hessian = derivatives
        if self._rows is not None:
            columns = [np.bincount(self._rows, column, self._preds.shape[1]) for column in np.atleast_2d(gradient.T)]
            gradient = np.stack(columns, axis=1)
        # With another dtype, numpy would convert the whole matrix.
        gradient = gradient.astype(self._preds.dtype, copy=False)
        return self._preds.reshape(len(self), -1) @ gradient.ravel(), hessian


def _list_training_rows(origin: Training) -> list[Array]:
    try:
        return [training_rows for training_rows, _ in origin.truth.splits()]
    except TooFewRowsError:
        return []


def _compute_fold_loss_bounds(origin: Training) -> Array:
    """Bound each source's loss on all rows and on each fold's training rows, shaped (1 + folds, sources, 2).

    Each source is read once. The bounds of a fold depend on the labels of its training rows only.
    """
    truth = origin.truth
    assert truth.metric.traits.score_bounds is not None
    fold_ids = truth.fold_ids.astype(np.intp)
    fold_count = int(fold_ids.max()) + 1
    subsets = [np.bincount(fold_ids[rows], minlength=fold_count) > 0 for rows in _list_training_rows(origin)]
    prepare = truth.metric.replace_function(truth.metric.traits.score_bounds)
    compute_bounds = prepare(
        truth.y, truth.weight, fold_ids, np.array([np.ones(fold_count), *subsets], bool), task=truth.task
    )
    with np.errstate(all="ignore"):
        scores = np.stack([compute_bounds(truth.encode_predictions(source)) for source in origin.preds], axis=1)
    bounds = np.sort(truth.loss_sign * scores, axis=2)
    return np.where(np.isfinite(bounds).all(axis=2, keepdims=True), bounds, [-np.inf, np.inf])
