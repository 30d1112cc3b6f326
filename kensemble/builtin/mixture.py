"""The weighted mean of several fitted combiners."""

from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Model, Spread, collect_used_sources, predict_model


@dataclass(frozen=True, eq=False)
class Mixture(Model):
    """The mean of the predictions of `models`, weighted by `shares`."""

    models: tuple[Model, ...]
    shares: Array
    description: str

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        return compute_weighted_mean(
            [predict_model(model, preds, spread, metadata) for model in self.models], self.shares
        )

    def source_weights(self) -> Array | None:
        weights = [model.source_weights() for model in self.models]
        if any(model_weights is None for model_weights in weights):
            return None
        return compute_weighted_mean(np.array(weights), self.shares)

    def get_used_sources(self) -> set[int] | None:
        return collect_used_sources(model for model, share in zip(self.models, self.shares) if share)

    def describe(self) -> str:
        return self.description
