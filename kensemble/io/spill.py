"""Bound the memory of array streams: spill arrays to a temporary file, and split streams into blocks."""

import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import call
from threading import Lock

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.exceptions import KensembleError

_MAX_CHUNKS_IN_MEMORY = 4


class _SpillFile:
    """An unnamed temporary file, so that even a killed process leaves nothing behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = Lock()
        weakref.finalize(self, self._file.close)

    def append(self, values: Array) -> int:
        remaining = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            while len(remaining):
                remaining = remaining[self._file.write(remaining.data) :]
        return offset

    def read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        with self._lock:
            self._file.seek(offset)
            return np.fromfile(self._file, dtype, math.prod(shape)).reshape(shape)


class SpillStore:
    """Temporary storage for arrays. All share one file, which is deleted whenever none of them is referenced."""

    def __init__(self) -> None:
        self._get_file: Callable[[], _SpillFile | None] = lambda: None

    def write(self, values: Array) -> Callable[[], Array]:
        """Store `values`, and return a function that reads it back."""
        try:
            file = self._get_file() or _SpillFile()
            self._get_file = weakref.ref(file)
            return partial(file.read, file.append(values), values.shape, values.dtype)
        except OSError as error:
            raise KensembleError(
                f"cannot use {tempfile.gettempdir()} for scratch space: {error.strerror}; "
                "set TMPDIR to another directory"
            ) from None


def iter_spilled_chunks(values: Array, chunk_rows: int, store: SpillStore) -> Iterator[Array]:
    """Return the rows of `values` in chunks. If there are many chunks, they wait in `store` and not in memory."""
    if len(values) <= _MAX_CHUNKS_IN_MEMORY * chunk_rows or values.dtype.hasobject:
        return iter([values])
    return map(call, [store.write(values[start : start + chunk_rows]) for start in range(0, len(values), chunk_rows)])


def evaluate_all_blocks(
    blocks: Iterable[tuple[bool, Sequence[Array]]], store: SpillStore
) -> Iterator[tuple[bool, Sequence[Array]]]:
    """Yield each block's arrays with the conjunction of all blocks' flags in place of its own flag.

    Blocks wait in `store` until a flag is false or the input ends, so the input is read once and memory is bounded.
    """
    remaining = iter(blocks)
    spilled_blocks: list[list[Callable[[], Array]]] = []
    latest: list[Sequence[Array]] = []
    all_true = True
    for all_true, arrays in remaining:
        if latest:
            spilled_blocks.append([store.write(array) for array in latest.pop()])
        latest.append(arrays)
        if not all_true:
            break
    while spilled_blocks:
        yield all_true, [load() for load in spilled_blocks.pop(0)]
    if latest:
        yield all_true, latest.pop()
    for _, arrays in remaining:
        yield False, arrays


def rechunk_arrays(arrays: Iterable[Array], sizes: Iterable[int]) -> Iterator[Array]:
    """Yield the rows of `arrays` in blocks of `sizes` rows.

    `arrays` is exhausted before the last block is yielded, so that its final checks have passed by then.
    """
    arrays = iter(arrays)
    sizes = list(sizes)
    remainder = np.empty(0)
    for block_number, size in enumerate(sizes, 1):
        if not len(remainder):
            remainder = next(arrays)
        block = remainder[:size]
        remainder = remainder[size:]
        if len(block) < size:
            parts = [block]
            missing_rows = size - len(block)
            while missing_rows:
                remainder = next(arrays)
                parts.append(remainder[:missing_rows])
                remainder = remainder[missing_rows:]
                missing_rows -= len(parts[-1])
            block = np.concatenate(parts)
            del parts
        if block_number == len(sizes):
            for _ in arrays:
                pass
        yield block
