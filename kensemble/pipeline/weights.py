"""Resolve weights that are given by prediction column, as in `weight: {liver: 3, kidney: 1}`."""

from collections.abc import Mapping, Sequence

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import suggest_choice
from kensemble.exceptions import KensembleError
from kensemble.registry.resolved import ResolvedSource

ColumnWeights = Mapping[str, Array]  # by source name, each (columns,); only for sources whose weight is a mapping


def resolve_column_weights(
    sources: Sequence[ResolvedSource], columns: Sequence[str], classes: Sequence[str] = ()
) -> ColumnWeights:
    """Order each source's weights as `columns`; a key may also be one of `classes`. Other columns have weight 1."""
    indices = {name: index for names in (classes, columns) for index, name in enumerate(names)}
    column_weights = {}
    for source in sources:
        if not source.column_weights:
            continue
        weights = np.ones(len(columns))
        for column, weight in source.column_weights.items():
            if column not in indices:
                raise KensembleError(
                    f"source '{source.name}': weight names '{column}', which is not a prediction column. "
                    f"{suggest_choice(column, columns)}"
                )
            weights[indices[column]] = weight
        column_weights[source.name] = weights
    if column_weights and len(column_weights) == len(sources):
        unweighted = np.flatnonzero(~np.any(list(column_weights.values()), axis=0))
        if unweighted.size:
            raise KensembleError(f"every source has weight 0 for column '{columns[unweighted[0]]}'; give one a weight")
    return column_weights


def stack_weights(names: Sequence[str], weights: Array, column_weights: ColumnWeights) -> Array:
    """Return the weights of the sources `names`: (sources, columns) if they differ by column, else (sources,)."""
    stacked = np.array(np.broadcast_arrays(*map(column_weights.get, names, weights))) if column_weights else weights
    return stacked[:, 0] if stacked.shape[1:] == (1,) else stacked
