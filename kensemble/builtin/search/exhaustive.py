"""Searches that find the best of all their candidates: single sources, or weights on a grid."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations_with_replacement
from math import comb
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.threads import limit_blas_threads
from kensemble.builtin.search.library import SourceLibrary
from kensemble.builtin.search.squares import create_gram_loss
from kensemble.builtin.search.weights import SingleSource, has_shared_weights, keep_registry_weights
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import combiner
from kensemble.plugin.model import Model, Training, WeightedMean, fit_per_target
from kensemble.plugin.traits import Scale


def _has_text_option(options: Mapping[str, Any]) -> bool:
    return options.get("text") is True


@combiner(
    learned=True,
    thread_safe=True,
    weighted=False,
    weighted_mean=has_shared_weights,
    missing_labels=has_shared_weights,
    rowwise=True,
    scale=Scale.UNCHANGED,
    text=_has_text_option,
)
def best(training: Training, *, per_target: bool = False, text: bool = False) -> Model:
    """The one source that scores best. With `text`, the sources hold labels or lists and not numbers."""
    return fit_per_target(partial(_select_best_source, is_text=text), training, per_target and not text)


@limit_blas_threads()
def _select_best_source(training: Training, is_text: bool) -> WeightedMean:
    library = SourceLibrary(training)
    index, loss = library.find_best_source(np.arange(len(library)))
    weights = np.zeros(len(library))
    weights[index] = 1
    if is_text:
        return SingleSource(weights)
    return WeightedMean(weights) if loss < np.inf else keep_registry_weights(training)


@combiner(
    learned=True,
    thread_safe=True,
    weighted=False,
    weighted_mean=has_shared_weights,
    missing_labels=has_shared_weights,
    rowwise=True,
    scale_invariant=False,
    scale=Scale.UNCHANGED,
)
def grid(training: Training, *, steps: int = 11, limit: int = 20_000, per_target: bool = False) -> Model:
    """The best of all weights that sum to 1, each one of `steps` points from 0 to 1. Refuses over `limit` blends."""
    if steps < 2:
        raise KensembleError(f"grid needs at least 2 steps, not {steps}.")
    source_count = len(training.weights)
    blend_count = comb(source_count + steps - 2, steps - 1)
    if blend_count > limit:
        raise KensembleError(
            f"grid would score {blend_count:,} blends of {source_count} sources in {steps} steps, over its limit of "
            f"{limit:,}. Use greedy, or fewer `steps`, or raise `limit`."
        )
    return fit_per_target(partial(_search_grid, total=steps - 1), training, per_target)


def _iter_grid_points(source_count: int, total: int) -> Iterator[Array]:
    """Yield every array of `source_count` non-negative integers that sum to `total`."""
    for indices in combinations_with_replacement(range(source_count), total):
        yield np.bincount(indices, minlength=source_count).astype(float)


@limit_blas_threads()
def _search_grid(training: Training, total: int) -> WeightedMean:
    library = SourceLibrary(training)
    gram_loss = create_gram_loss(training)

    def compute_loss(counts: Array) -> float:
        if gram_loss is not None:
            return gram_loss.compute_loss(counts / total)
        first, *others = (counts[index] * library.get_source(index) for index in np.flatnonzero(counts).tolist())
        return library.truth.loss(sum(others, first) / total)

    best_counts = min(_iter_grid_points(len(library), total), key=compute_loss)
    return WeightedMean(best_counts) if compute_loss(best_counts) < np.inf else keep_registry_weights(training)
