"""The spline stack: a second linear fit that corrects a linear blend with nonlinear terms.

The terms are linear splines of the blend and of each source, the sources' disagreement, and the other columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean, iter_row_slices, reduce_last_axis
from kensemble.builtin.extrapolation import compute_correction_range, extend_linearly
from kensemble.builtin.linear.fitting import Coefficients, fit_terms
from kensemble.builtin.linear.model import Linear, predict_in_blocks
from kensemble.builtin.spaces import apply_inverse_link
from kensemble.plugin.model import Model, Spread, Training
from kensemble.plugin.truth import Split

_BLEND_KNOT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9, 0.97)
_SOURCE_KNOT_QUANTILES = (0.5, 0.9)
_MAX_SOURCE_COUNT = 32  # each source adds three terms
_MAX_TERM_VALUE_COUNT = 30_000_000
_MAX_CROSS_COLUMN_COEFFICIENTS = 360


@dataclass(frozen=True, eq=False)
class SplineStack(Model):
    """A linear blend plus a correction, added on the blend's link scale."""

    base: Linear
    knots: Array  # of the blend
    source_knots: Array  # (knots, sources); empty if the sources have no terms of their own
    correction: Coefficients
    label_range: tuple[float, float] = (-np.inf, np.inf)  # on the link scale; outside it the base is not flattened
    source_indices: Array | None = None  # the sources that the correction uses; None for all

    def predict(self, preds: Array, spread: Spread) -> Array:
        return predict_in_blocks(self._predict_block, preds, spread)

    def _predict_block(self, preds: Array, spread: Spread) -> Array:
        scores, sources = _compute_base_scores(self.base, preds, self.source_indices)
        corrected = scores + self.correction.compute_scores(*self.build_terms(scores, sources))
        return apply_inverse_link(self.base.link, extend_linearly(corrected, scores, *self.label_range))

    def source_weights(self) -> Array:
        return self.base.source_weights()

    def get_used_sources(self) -> set[int] | None:
        base_sources = self.base.get_used_sources()
        if base_sources is None or self.source_indices is None:
            return None
        return base_sources | set(self.source_indices.tolist())

    def build_terms(self, scores: Array, sources: Array) -> tuple[Array, list[Array]]:
        """Return the correction's terms, from `scores`, (rows, columns), and `sources`, (sources, rows, columns).

        The shared terms, (terms, rows, columns), have one coefficient each. The cross-column terms, each (rows,), have
        one for each column.
        """
        column_count = scores.shape[1]
        weights = np.abs(self.base.source_weights())
        if self.source_indices is not None:
            weights = weights[self.source_indices]
        weights += (weights.mean() or 1) / 4
        center = compute_weighted_mean(sources, weights)
        deviations = sources - center
        variance = sum(weight * deviation**2 for deviation, weight in zip(deviations, weights / weights.sum()))
        disagreement = np.sqrt(variance)
        mean_disagreement = reduce_last_axis(np.add, disagreement) / column_count
        level = np.clip(scores, self.knots[0], self.knots[-1]) - self.knots[len(self.knots) // 2]

        shared = [scores, *(np.maximum(scores - knot, 0) for knot in self.knots)]
        shared += [disagreement, level * mean_disagreement, deviations.max(axis=0), deviations.min(axis=0)]
        cross_column = [*scores.T, mean_disagreement[:, 0]]
        if column_count > 1 and self.base.link in ("log", "logit"):
            probabilities = apply_inverse_link(self.base.link, scores)
            max_probability = reduce_last_axis(np.maximum, probabilities)
            shared += [probabilities, level * max_probability]
            cross_column += [*probabilities.T, max_probability[:, 0]]
        if len(self.source_knots):
            for knots in self.source_knots:
                shared += list(np.maximum(sources - knots[:, None, None], 0))
            shared += list(deviations)
            extended_count = len(cross_column) + (len(sources) + 1) * column_count
            if extended_count * column_count <= _MAX_CROSS_COLUMN_COEFFICIENTS:
                cross_column += [column for source in (center, *deviations) for column in source.T]
        if column_count == 1 or len(cross_column) * column_count > _MAX_CROSS_COLUMN_COEFFICIENTS:
            cross_column = []
        return np.stack(shared), cross_column


def fit_spline_stack(training: Training, splits: Sequence[Split], bases: Sequence[Linear]) -> list[Model]:
    """Fit a correction to each of `bases`: the model of all rows, then one for each split."""
    base = bases[0]
    truth = training.truth
    source_count = np.clip(_MAX_TERM_VALUE_COUNT // (3 * truth.y.size) - 4, 1, _MAX_SOURCE_COUNT)
    source_indices = np.sort(np.argsort(-np.abs(base.source_weights()), kind="stable")[:source_count])
    blocks = [
        _compute_base_scores(base, training.take(np.arange(rows.start, rows.stop)).preds, source_indices)
        for rows in iter_row_slices(len(truth), truth.y[0].size * len(training.weights), 1 << 21)
    ]
    scores = np.concatenate([block_scores for block_scores, _ in blocks])
    sources = np.concatenate([block_sources for _, block_sources in blocks], axis=1)
    del blocks

    stride = 1 + len(truth) // 10_000
    knots = np.quantile(scores[::stride], _BLEND_KNOT_QUANTILES)
    source_knots = np.quantile(sources[:, ::stride], _SOURCE_KNOT_QUANTILES, axis=(1, 2))
    label_range = compute_correction_range(truth, base.link, scores)
    model = SplineStack(base, knots, source_knots, base.coefficients, label_range, source_indices)
    shared, cross_column = model.build_terms(scores, sources)
    corrections = fit_terms(shared, truth, base.link, splits, prior=np.zeros(0), per_column=cross_column, offset=scores)
    return [
        replace(model, base=split_base, correction=correction) for split_base, correction in zip(bases, corrections)
    ]


def _compute_base_scores(base: Linear, preds: Array, source_indices: Array | None) -> tuple[Array, Array]:
    """Return the base's scores, (rows, columns), and the selected sources, both on its link scale."""
    sources = base.terms.predict(preds, {})
    scores = base.coefficients.compute_scores(sources)
    if base.link == "log":
        scores = np.log(apply_inverse_link("log", scores) + 1e-300)
    return scores, sources if source_indices is None else sources[source_indices]
