"""Run-length encoded row groups, which take almost no memory when the rows are sorted by group."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from kensemble._utils.arrays import Array, RowIndices
from kensemble._utils.ranks import argsort_stable


@dataclass(frozen=True, eq=False)
class RowGroups:
    """Run `i` covers the rows `bounds[i]:bounds[i + 1]`, which belong to group `codes[i]`."""

    bounds: Array
    codes: Array
    _row_codes: Array | None = None  # the decoded form, retained where runs are too short to compress

    @staticmethod
    def from_runs(lengths: Array, codes: Array) -> "RowGroups":
        """Create groups from run lengths and their codes, merging adjacent runs with equal codes."""
        merged = RowGroups.from_codes(codes)
        return RowGroups(np.r_[0, np.cumsum(lengths, dtype=np.int64)][merged.bounds], merged.codes)

    @staticmethod
    def from_codes(codes: Array) -> "RowGroups":
        """Create groups from one code for each row."""
        is_boundary = np.ones(len(codes) + 1, bool)
        np.not_equal(codes[1:], codes[:-1], out=is_boundary[1:-1])
        has_short_runs = 2 * np.count_nonzero(is_boundary) > len(codes)
        return RowGroups(np.flatnonzero(is_boundary), codes[is_boundary[:-1]], codes if has_short_runs else None)

    @cached_property
    def sizes(self) -> Array:
        """The length of each run."""
        return np.diff(self.bounds)

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether each group is a single run."""
        max_group_count = int(self.codes.max(initial=0)) - int(self.codes.min(initial=0)) + 1
        return len(self.codes) <= max_group_count and bool((np.diff(np.sort(self.codes)) != 0).all())

    def to_codes(self) -> Array:
        """Return one code for each row."""
        return np.repeat(self.codes, self.sizes)

    def take(self, rows: RowIndices) -> "RowGroups":
        if not isinstance(rows, range):
            return RowGroups.from_codes(self.to_codes()[rows])
        first_run = np.searchsorted(self.bounds, rows.start, "right") - 1
        end_run = np.searchsorted(self.bounds, rows.stop, "left")
        bounds = self.bounds[first_run : end_run + 1].clip(rows.start, rows.stop) - rows.start
        return RowGroups(bounds, self.codes[first_run:end_run])

    @cached_property
    def slice_rows(self) -> Callable[[int, int], "RowGroups"]:
        """A memoized `take(range(start, stop))`, since every source requests the same block."""
        return lru_cache(4)(lambda start, stop: self.take(range(start, stop)))

    @cached_property
    def sorted_by_group(self) -> tuple[Array, "RowGroups"]:
        """The row permutation that makes the groups contiguous, and the groups after it."""
        codes = self.to_codes() if self._row_codes is None else self._row_codes
        group_sizes = np.bincount(codes)
        return argsort_stable(codes), RowGroups.from_runs(group_sizes[group_sizes > 0], np.flatnonzero(group_sizes))

    def iter_by_size(self) -> Iterator[tuple[int, slice | Array]]:
        """Yield each distinct run length, with the rows of all runs of that length."""
        if (self.sizes == self.sizes[0]).all():
            yield int(self.sizes[0]), slice(None)
            return
        order = argsort_stable(self.sizes)
        for runs in np.split(order, np.flatnonzero(np.diff(self.sizes[order])) + 1):
            size = int(self.sizes[runs[0]])
            yield size, (self.bounds[runs, None] + np.arange(size)).ravel()
