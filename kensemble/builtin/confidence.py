"""The `confidence` combiner: a linear blend whose weights follow each row's spread of draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean, reduce_last_axis
from kensemble._utils.threads import limit_blas_threads
from kensemble.builtin.features import SpreadFeature
from kensemble.builtin.linear.fitting import Coefficients, fit_terms
from kensemble.builtin.linear.library import fit_linear
from kensemble.builtin.linear.losses import compute_row_losses
from kensemble.builtin.linear.model import Linear, get_spread_feature, require_numeric_predictions
from kensemble.builtin.linear.penalty import create_inner_splits
from kensemble.builtin.spaces import Link, apply_inverse_link
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import combiner
from kensemble.plugin.model import Model, Spread, Training
from kensemble.plugin.traits import Scale

_STRENGTHS = (0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99)
_MIN_Z_SCORE = 2.0  # of the gain over fixed weights


@dataclass(frozen=True, eq=False)
class Confidence(Model):
    """Inverse-variance weights."""

    base: Linear
    feature: str
    mean_variance: Array  # (sources,)
    strength: float  # the fraction of a source's error variance that the variance of its draws explains
    rescale: Coefficients | None = None  # calibrates the pooled sources; None if the weights are fixed

    def pool_sources(self, sources: Array, variance: Array) -> Array:
        """Return the weighted mean `(1, rows, columns)` of `sources`, `(sources, rows, columns)`."""
        weights = self.base.source_weights()
        if not weights.any():
            weights = np.ones(len(weights))
        error_variance = 1 - self.strength + self.strength * variance / self.mean_variance[:, None, None]
        return compute_weighted_mean(sources, weights[:, None, None] / error_variance)[None]

    def predict(self, preds: Array, spread: Spread) -> Array:
        if self.rescale is None:
            return self.base.predict(preds, spread)
        variance = _compute_link_variance(self.base.terms.link, preds, get_spread_feature(spread, self.feature))
        pooled = self.pool_sources(self.base.terms.predict(preds, {}), variance)
        return apply_inverse_link(self.base.link, self.rescale.compute_scores(pooled)).reshape(preds.shape[1:])

    def source_weights(self) -> Array:
        return self.base.source_weights()

    def get_used_sources(self) -> set[int] | None:
        return self.base.get_used_sources() or None  # with no positive weight, all sources are pooled equally

    def describe(self) -> str:
        result = f"strength {self.strength:.2f}" if self.strength else "the spread did not help, so weights are fixed"
        return f"confidence from {self.feature}: {result}"


def _list_spread_features(options: Mapping[str, Any]) -> list[str]:
    return [options.get("feature", "std")]


@combiner(learned=True, spread=_list_spread_features, thread_safe=True, rowwise=True, scale=Scale.LABEL)
def confidence(training: Training, *, feature: SpreadFeature = "std", strength: float | None = None) -> Model:
    """Give each source more weight on the rows where its draws agree.

    `strength` runs from 0, fixed weights, to just under 1, inverse-variance weights. By default it is learned, and
    shrunk to 0 unless its gain exceeds two standard errors.
    """
    require_numeric_predictions(training, "confidence")
    if strength is not None and not 0 <= strength < 1:
        raise KensembleError(f"combiner 'confidence' needs a `strength` from 0 to just under 1; got {strength}.")
    with limit_blas_threads():
        bases = fit_linear(training, create_inner_splits(training.truth), fit_folds=False)
        return fit_confidence(training, bases, feature, strength)[0]


def fit_confidence(
    training: Training, bases: Sequence[Linear], feature: str = "std", strength: float | None = None
) -> list[Confidence]:
    """Return one model for each of `bases`. All get the strength of the first, which was fitted on all rows."""
    base = bases[0]
    truth = training.truth
    sources = base.terms.compute_for_training(training)
    variance = _compute_link_variance(base.terms.link, training.preds, get_spread_feature(training.spread, feature))
    fixed = Confidence(base, feature, np.maximum(variance.mean(axis=(1, 2)), 1e-300), 0.0)

    def fit_strength(candidate: float) -> tuple[Confidence, Array]:
        """Return the calibrated model and its loss on each row."""
        model = replace(fixed, strength=candidate)
        pooled = model.pool_sources(sources, variance)
        (rescale,) = fit_terms(pooled, truth, base.link, [], prior=np.ones(1), penalty=0)
        return replace(model, rescale=rescale), compute_row_losses(truth, base.link, rescale.compute_scores(pooled))

    if strength is None:
        _, fixed_losses = fit_strength(0.0)
        gains = {candidate: fixed_losses - fit_strength(candidate)[1] for candidate in _STRENGTHS}
        best = max(gains, key=lambda candidate: gains[candidate].sum())
        strength = best * _compute_shrinkage(gains[best], truth.resampling_groups)
    model = fit_strength(strength)[0] if strength else fixed
    return [replace(model, base=base) for base in bases]


def _compute_shrinkage(row_gains: Array, group_ids: Array | None) -> float:
    """Return 0 if the total gain is within `_MIN_Z_SCORE` standard errors of 0, and up to 1 as it exceeds that."""
    gains = row_gains if group_ids is None else np.bincount(group_ids, row_gains)
    z_score = gains.sum() / np.sqrt(np.sum((gains - gains.mean()) ** 2) + 1e-300)
    return float(1 - (_MIN_Z_SCORE / z_score) ** 4) if z_score > _MIN_Z_SCORE else 0.0


def _compute_link_variance(link: Link, preds: Array, spread: Array) -> Array:
    """Return the variance `(sources, rows, columns or 1)` of the draws on the scale of `link`, by the delta method."""
    if link == "log":
        # The classes of a source share one weight, which keeps its log probabilities comparable.
        impurity = 1 - reduce_last_axis(np.add, preds**2)
        return reduce_last_axis(np.add, spread**2 / (np.abs(preds) + 1e-12)) / (impurity + 1e-3)
    if link == "logit":
        spread = spread / (np.abs(preds * (1 - preds)) + spread / 2 + 1e-12)
    elif link == "log1p":
        spread = spread / (1 + np.abs(preds))
    return np.atleast_3d(spread) ** 2
