"""The design matrix of a linear model, stored in cache-sized tiles, and passes over it that several fits share.

A coefficient vector holds one entry for each *shared* term, which has a value in every prediction column, and then one
entry for each *per-column* term and column. A per-column term has one value per row; the first is the constant 1 of the
intercept.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from kensemble._utils.arrays import Array, iter_row_slices
from kensemble._utils.threads import map_in_threads

T = TypeVar("T")
R = TypeVar("R")

_MAX_FLOAT64_VALUE_COUNT = 1 << 18  # larger matrices are stored as float32
_FLOAT32_MAGNITUDES = (1e-9, 1e9)  # within this range, sums of squares neither overflow nor underflow
_TILE_TERM_VALUE_COUNT = 1 << 21
_READ_VALUE_COUNT = 1 << 18  # terms are computed in smaller blocks, whose temporaries stay in cache
_TILE_SCORE_COUNT = 1 << 15
_MIN_TILE_ROW_COUNT = 256
_MIN_THREADED_TILE_COUNT = 4
_CENTER_SAMPLE_ROW_COUNT = 2048


@dataclass(frozen=True, eq=False)
class Tile:
    """The centered terms of some rows."""

    rows: slice | Array
    shared: Array  # (terms, columns, rows)
    per_column: Array  # (terms, rows)

    def compute_scores(self, coefficients: Array) -> Array:
        """Return scores `(..., columns, rows)` for `coefficients` of shape `(..., size)`."""
        term_count, column_count, row_count = self.shared.shape
        coefficients = coefficients.astype(self.shared.dtype)
        leading_shape = coefficients.shape[:-1]
        scores = coefficients[..., :term_count] @ self.shared.reshape(term_count, column_count * row_count)
        scores = scores.reshape(*leading_shape, column_count, row_count)
        per_column = coefficients[..., term_count:].reshape(*leading_shape, -1, column_count).swapaxes(-1, -2)
        scores += per_column if len(self.per_column) == 1 else per_column @ self.per_column
        return scores

    def compute_gradient(self, score_gradient: Array) -> Array:
        """Map a gradient with respect to the scores, `(columns, rows)`, to one with respect to the coefficients."""
        # Unlike `@`, `dot` releases the GIL for a short result.
        shared = np.dot(self.shared.reshape(len(self.shared), -1), score_gradient.ravel())
        return np.concatenate([shared, (self.per_column @ score_gradient.T).ravel()], dtype=np.float64)

    def find_rows(self, rows: Array) -> tuple[slice, Array]:
        """Return the slice of the ascending `rows` that a contiguous tile holds, and their indices within the tile."""
        assert isinstance(self.rows, slice)
        start, stop = rows.searchsorted([self.rows.start, self.rows.stop])
        return slice(start, stop), rows[start:stop] - self.rows.start

    def take(self, indices: Array) -> "Tile":
        """Return the rows at `indices` within the tile."""
        rows = indices + self.rows.start if isinstance(self.rows, slice) else self.rows[indices]
        return Tile(rows, self.shared.take(indices, axis=2), self.per_column.take(indices, axis=1))


def concatenate_tiles(tiles: Sequence[Tile]) -> Tile:
    """Join tiles that `Tile.take` returned."""
    if len(tiles) == 1:
        return tiles[0]
    return Tile(
        np.concatenate([tile.rows for tile in tiles]),
        np.concatenate([tile.shared for tile in tiles], axis=2),
        np.concatenate([tile.per_column for tile in tiles], axis=1),
    )


# A computation that needs passes over a design. It yields a function of a tile, is sent that function's result for
# each tile, and finally returns a T. `Design.run_tasks` serves all tasks from one pass, while each tile is in cache.
Task = Generator[Callable[[Tile], Any], list[Any], T]


@dataclass(frozen=True, eq=False)
class Design:
    """Centered terms. They depend on no label, so fits on different rows can share them."""

    tiles: Sequence[Tile]
    row_count: int
    shared_centers: Array  # (terms, columns)
    per_column_centers: Array  # (terms,)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tiles[0].shared.dtype

    @property
    def is_single_precision(self) -> bool:
        return self.dtype == np.float32

    @property
    def shared_count(self) -> int:
        return len(self.shared_centers)

    @property
    def column_count(self) -> int:
        return self.shared_centers.shape[1]

    @property
    def size(self) -> int:
        """The length of a coefficient vector."""
        return self.shared_count + len(self.per_column_centers) * self.column_count

    @property
    def intercept_slice(self) -> slice:
        """The intercepts' entries in a coefficient vector."""
        return slice(self.shared_count, self.shared_count + self.column_count)

    def take(self, rows: Array) -> "Design":
        """Return a design whose single tile is a copy of the ascending `rows`, which keep their indices."""
        parts = [(tile, tile.find_rows(rows)[1]) for tile in self.tiles]
        return replace(self, tiles=[concatenate_tiles([tile.take(indices) for tile, indices in parts if len(indices)])])

    def run_tasks(self, tasks: Sequence[Task[T]]) -> list[T]:
        """Run `tasks` together and return their results, which depend on neither each other nor the thread count."""
        results: dict[int, T] = {}

        def resume(index: int, tile_results: Any) -> Callable[[Tile], Any] | None:
            try:
                return tasks[index].send(tile_results)
            except StopIteration as finished:
                results[index] = finished.value
                return None

        pending: dict[int, Any] = dict.fromkeys(range(len(tasks)))
        while pending:
            functions = self._map_items(lambda item: resume(*item), pending.items())
            requests = {index: function for index, function in zip(pending, functions) if function is not None}
            if not requests:
                break
            by_tile = self._map_items(partial(_call_each, requests.values()), self.tiles)
            pending = {index: list(tile_results) for index, tile_results in zip(requests, zip(*by_tile))}
        return [results[index] for index in range(len(tasks))]

    def _map_items(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return _map_tiles(function, list(items), len(self.tiles))


def _call_each(functions: Iterable[Callable[[Tile], T]], tile: Tile) -> list[T]:
    return [function(tile) for function in functions]


def _map_tiles(function: Callable[[T], R], items: Sequence[T], tile_count: int) -> list[R]:
    if tile_count < _MIN_THREADED_TILE_COUNT:
        return [function(item) for item in items]
    return map_in_threads(function, items)


def is_large(value_count: int) -> bool:
    """Return whether a design with `value_count` shared values is large enough to be stored as float32."""
    return value_count > _MAX_FLOAT64_VALUE_COUNT


def _compute_center(values: Array) -> Array:
    """Return the mean along the last axis, exactly if the values are constant."""
    return values[..., 0] + np.subtract(values, values[..., :1], order="C").mean(axis=-1)


def build_design(
    read_shared: Callable[[slice, type], Array], row_count: int, per_column_terms: Sequence[Array] = ()
) -> Design:
    """Center and tile the terms of a linear model.

    `read_shared(rows, dtype)` returns the shared terms `(terms, rows, columns)` with at least the precision of `dtype`.
    Each of `per_column_terms` has shape `(rows,)`. The centers only serve conditioning, so they come from sampled rows.
    """
    sample_rows = slice(None, None, 1 + row_count // _CENTER_SAMPLE_ROW_COUNT)
    sample = read_shared(sample_rows, np.float64)
    term_count, _, column_count = sample.shape
    per_column_centers = np.array([0.0, *(_compute_center(term[sample_rows]) for term in per_column_terms)])
    dtype: type = np.float64
    if is_large(term_count * row_count * column_count):
        magnitude = np.abs(sample - sample[:, :1]).max()
        if _FLOAT32_MAGNITUDES[0] < magnitude < _FLOAT32_MAGNITUDES[1]:
            dtype = np.float32
            sample = read_shared(sample_rows, dtype)
    centers = _compute_center(sample.swapaxes(1, 2))
    row_size = term_count * column_count
    storage: Array = np.empty(row_count * row_size, dtype)

    def build_tile(rows: slice) -> Tile:
        shared = storage[rows.start * row_size : rows.stop * row_size].reshape(term_count, column_count, -1)
        for part in iter_row_slices(shared.shape[2], row_size, _READ_VALUE_COUNT):
            terms = read_shared(slice(rows.start + part.start, rows.start + part.stop), dtype)
            np.subtract(terms.swapaxes(1, 2), centers[:, :, None], out=shared[:, :, part])
        per_column: Array = np.ones((len(per_column_centers), shared.shape[2]), dtype)
        for index, term in enumerate(per_column_terms, 1):
            per_column[index] = term[rows] - per_column_centers[index]
        return Tile(rows, shared, per_column)

    step = max(min(_TILE_TERM_VALUE_COUNT // row_size, _TILE_SCORE_COUNT // column_count), _MIN_TILE_ROW_COUNT)
    slices = [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]
    return Design(
        _map_tiles(build_tile, slices, len(slices)), row_count, centers.astype(np.float64), per_column_centers
    )
