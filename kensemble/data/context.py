"""The resources that one command's reads share: input files, the cache, threads, scratch space and the block size."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from threading import RLock

import polars as pl

from kensemble._utils.notes import note
from kensemble._utils.threads import WorkerPool
from kensemble.data.inputs import InputFiles
from kensemble.exceptions import KensembleError
from kensemble.io.cache import ColumnCache, get_cache_directory
from kensemble.io.spill import SpillStore
from kensemble.io.table import Table
from kensemble.registry.resolved import ResolvedRegistry

_BLOCK_VALUE_COUNT = 7 << 18  # over all sources
_MIN_SOURCE_VALUE_COUNT = 1 << 13
_MAX_BLOCK_ROWS = 7 << 16
_WIDE_BLOCK_ROWS = 1 << 9
_WIDE_BLOCK_VALUE_COUNT = 1 << 24
_LONG_COLUMN_ROWS = 1 << 22
_MAX_DEFAULT_THREAD_COUNT = 8


@dataclass(frozen=True)
class ExecutionContext:
    """A registry and the resources for reading its files. Create it with `open_context`."""

    registry: ResolvedRegistry
    inputs: InputFiles
    workers: WorkerPool
    cache: ColumnCache | None
    spill_store: SpillStore = field(default_factory=SpillStore)
    _long_column_lock: AbstractContextManager[object] = field(default_factory=RLock)

    def open_table(self, role: str) -> Table | None:
        """Return the `sample`, `index`, `labels` or `cv` table, if the registry names one."""
        if role not in self.registry.tables:
            return None
        table = self.inputs.open(self.registry.tables[role])
        labels = self.registry.config.labels
        return table.select_arrays(labels.columns) if labels and role == "labels" else table

    def get_block_row_count(self, source_count: int, column_count: int) -> int:
        """Return a block size whose memory does not grow with `source_count` or `column_count`."""
        row_count = max(_BLOCK_VALUE_COUNT // max(source_count, 2), _MIN_SOURCE_VALUE_COUNT) // column_count
        # polars has a cost for each column of each block, so wide tables get more values in a block.
        wide_row_count = min(_WIDE_BLOCK_ROWS, _WIDE_BLOCK_VALUE_COUNT // (source_count * column_count))
        return _read_count_setting("KENSEMBLE_BLOCK_ROWS", min(max(row_count, wide_row_count, 1), _MAX_BLOCK_ROWS))

    def limit_long_columns(self, row_count: int) -> AbstractContextManager[object]:
        """Return a lock to hold while `row_count` rows are in memory, so that only one long column is at a time."""
        return self._long_column_lock if row_count > _LONG_COLUMN_ROWS else nullcontext()

    def get_cache_key(self, tables: Iterable[Table]) -> object | None:
        """Return the cache key of the files of `tables`, or None if they are not to be cached."""
        min_bytes = _read_size_setting("KENSEMBLE_CACHE_MIN_MB", default=16, unit_bytes=1 << 20)
        return self.inputs.get_cache_key(tables, min_bytes) if self.cache else None

    def read_cached_frame(
        self, tables: Iterable[Table], description: object, compute: Callable[[], pl.DataFrame]
    ) -> pl.DataFrame:
        """Return the result of `compute`, which must depend only on `tables` and `description`."""
        file_key = self.get_cache_key(tables)
        if self.cache is None or file_key is None:
            return compute()
        return self.cache.read_frame((file_key, description), compute)


@contextmanager
def open_context(registry: ResolvedRegistry, cache: bool = True) -> Iterator[ExecutionContext]:
    """Yield the context for reading the files of `registry`, with the column cache if `cache`."""
    inputs = InputFiles(registry.catalog.find_loader)
    column_cache = None
    if cache:
        max_bytes = _read_size_setting("KENSEMBLE_CACHE_GB", default=20, unit_bytes=1 << 30)
        column_cache = ColumnCache(get_cache_directory(), max_bytes, inputs.verify_unchanged)
    for line in registry.notes:
        note(line)
    thread_count = _read_count_setting("KENSEMBLE_THREADS", min(pl.thread_pool_size(), _MAX_DEFAULT_THREAD_COUNT))
    with closing(column_cache) if column_cache else nullcontext(), WorkerPool(thread_count) as workers:
        try:
            yield ExecutionContext(registry, inputs, workers, column_cache)
        except Exception:
            inputs.verify_unchanged()  # a changed input explains any other failure
            raise


def _read_count_setting(name: str, default: int) -> int:
    return int(_read_setting(name, default, r"[1-9]\d{0,8}", "a whole number, 1 or more"))


def _read_size_setting(name: str, default: int, unit_bytes: int) -> int:
    return int(_read_setting(name, default, r"\d{1,9}(\.\d+)?", "a number such as 20 or 0.5") * unit_bytes)


def _read_setting(name: str, default: int, pattern: str, expected: str) -> float:
    text = os.environ.get(name, "").strip() or str(default)
    if not re.fullmatch(pattern, text):
        raise KensembleError(f"{name} must be {expected}, not '{text}'")
    return float(text)
