"""What the weight searches share: the model of one source, and the result of a search that scored nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.notes import note
from kensemble.plugin.model import Spread, Training, WeightedMean


@dataclass(frozen=True, eq=False)
class SingleSource(WeightedMean):
    """The unchanged values of one source, which may be text."""

    def predict(self, preds: Array, spread: Spread) -> Array:
        return preds[self.weights.argmax()]


def keep_registry_weights(training: Training) -> WeightedMean:
    """Return the result of a search in which no blend has a score."""
    note(f"{training.truth.metric.title} is undefined for every blend tried, so the registry's weights are kept")
    return WeightedMean(np.array(training.weights, float))


def has_shared_weights(options: Mapping[str, Any]) -> bool:
    """Return whether a search with `options` gives all columns the same weights."""
    return not options.get("per_target")
