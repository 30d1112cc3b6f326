"""Run a fitted blend on only the sources that its models use."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from kensemble._utils.arrays import Array, iter_row_slices
from kensemble.pipeline.blend import FittedBlend
from kensemble.pipeline.fit import FixedCombiner, LearnedModel
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Model, Spread, index_spread, predict_model
from kensemble.registry.resolved import BlendSpec

_MAX_EXPANDED_VALUE_COUNT = 1 << 22


def find_used_sources(blend: BlendSpec, fit: FittedBlend, segments: Iterable[str]) -> set[str]:
    """Return the names of the sources of `blend` that affect its predictions, and at least one for each segment."""
    names: set[str] = set()
    for segment in segments:
        sources = blend.get_segment_sources(segment)
        indices = fit.models[segment].combiner.get_used_sources() if segment in fit.models else None
        # A leaderboard weight may be 0; a source with a registry weight of 0 is not in `blend.sources`.
        used = [
            source for index, source in enumerate(sources) if source.weight and (indices is None or index in indices)
        ]
        names.update(source.name for source in used or sources[:1])
    return names


def restrict_fit(fit: FittedBlend, blend: BlendSpec, names: Collection[str]) -> FittedBlend:
    """Return `fit`, which takes all sources of `blend`, for the sources in `names` alone."""
    models = {}
    for segment, pipeline in fit.models.items():
        sources = blend.get_segment_sources(segment)
        indices = [index for index, source in enumerate(sources) if source.name in names]
        combiner = pipeline.combiner
        if isinstance(combiner, FixedCombiner):
            kept_names = tuple(sources[index].name for index in indices)
            combiner = replace(combiner, weights=combiner.weights[indices], names=kept_names)
        elif isinstance(combiner, LearnedModel) and len(indices) < len(sources):
            combiner = replace(combiner, model=SourceSubset(combiner.model, indices, len(sources), combiner.rowwise))
        models[segment] = replace(pipeline, combiner=combiner)
    return replace(fit, models=models)


@dataclass(frozen=True, eq=False)
class SourceSubset(Model):
    """Adapts `model`, which takes `source_count` sources, to those at `indices`. It is never stored."""

    model: Model
    indices: list[int]
    source_count: int
    rowwise: bool

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        # The slot of an omitted source gets a copy of the first given one, which is valid input in any link space.
        slots = np.zeros(self.source_count, np.intp)
        slots[self.indices] = np.arange(len(self.indices))
        row_slices = [slice(None)]
        if self.rowwise:
            row_value_count = self.source_count * preds[0, :1].size
            row_slices = list(iter_row_slices(preds.shape[1], row_value_count, _MAX_EXPANDED_VALUE_COUNT))
        blocks = [
            predict_model(self.model, preds[slots, rows], index_spread(spread, (slots, rows)), metadata.take(rows))
            for rows in row_slices
        ]
        return np.concatenate(blocks)

    def source_weights(self) -> Array | None:
        weights = self.model.source_weights()
        return None if weights is None else np.asarray(weights)[self.indices]

    def get_used_sources(self) -> set[int] | None:
        used = self.model.get_used_sources()
        return None if used is None else {slot for slot, index in enumerate(self.indices) if index in used}

    def describe(self) -> str:
        return self.model.describe()
