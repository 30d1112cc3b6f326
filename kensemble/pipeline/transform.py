"""Stream a segment's sources in aligned blocks: read them, reduce their draws and normalize them.

OOF rows and test rows take this same route.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, pairwise
from math import prod

import numpy as np

from kensemble._utils.arrays import Array, RowIndices, to_indexer
from kensemble._utils.groups import RowGroups
from kensemble._utils.notes import suppress_notes
from kensemble.data.alignment import IdMismatchError
from kensemble.data.dataset import Dataset
from kensemble.data.source_reader import BlockIterator, SourceReader
from kensemble.exceptions import KensembleError, PluginError
from kensemble.io.spill import SpillStore, evaluate_all_blocks, iter_spilled_chunks, rechunk_arrays
from kensemble.pipeline.draws import SPREAD_NAMES, compute_spread, reduce_each_model, reduce_models
from kensemble.pipeline.running_statistics import RunningStatistics
from kensemble.pipeline.steps import apply_normalizer, are_class_probabilities
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Spread
from kensemble.plugin.step import Step, is_rowwise
from kensemble.registry.resolved import BlendSpec, ResolvedSource

StatisticsBySource = Mapping[str, RunningStatistics]  # each is updated with a source's values before normalizing
BlockFunction = Callable[[Array, RowGroups | None, Metadata], Array]  # takes a block with its groups and metadata

_MAX_GROUP_BLOCKS = 4  # blocks are aligned with groups of up to this many times the block size
_SOURCES_PER_BATCH_FACTOR = 32
_MAX_BATCH_FACTOR = 4
_MAX_CONCURRENT_READS = 8
_MIN_FLOAT32_VALUE_COUNT = 1 << 25
_MAX_FLOAT32_MAGNITUDE = 1e15  # its square, summed over the rows, is still a finite float32
_MAX_RELATIVE_ROUNDING_ERROR = 1e-5
_PRECISION_SAMPLE_ROW_COUNT = 2048
_MAX_REREAD_ROWS = 5_000_000  # above this a build stops at its first problem, and `check` finds the rest


@dataclass(frozen=True, eq=False)
class SegmentStream:
    """The sources of one segment. A block of a source is shaped (rows,) or (rows, columns)."""

    dataset: Dataset
    segment: str
    sources: Sequence[ResolvedSource]
    text: bool = False
    later_steps: Sequence[Step] = ()  # steps after the combiner, whose groups the blocks should not split either
    is_read_by_source: bool = False  # not all sources hold a block at once, so blocks can be longer
    model_index: int | None = None  # if set, only this fold model's draws are used
    _groups: dict[str, RowGroups] = field(default_factory=dict)

    @property
    def rows(self) -> RowIndices:
        return self.dataset.segments[self.segment]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(source.name for source in self.sources)

    @property
    def weights(self) -> Array:
        return np.array([source.weight for source in self.sources])

    @cached_property
    def metadata(self) -> Metadata:
        """The metadata of the segment's rows."""
        return self.dataset.metadata.take(to_indexer(self.rows))

    def get_step_groups(self, step: Step) -> RowGroups | None:
        """Return the segment's groups for the column that `step.per` names, if any."""
        if step.per is None or is_rowwise(step):
            return None
        if step.per not in self._groups:
            self._groups[step.per] = self.dataset.read_groups(step.per, self.rows)
        return self._groups[step.per]

    @cached_property
    def block_row_count(self) -> int:
        files = self.dataset.files
        max_width = max(sum(len(file.columns) for file in files[source.name]) for source in self.sources)
        return self.dataset.context.get_block_row_count(self._concurrent_source_count, max_width)

    @property
    def _concurrent_source_count(self) -> int:
        return min(len(self.sources), _MAX_CONCURRENT_READS) if self.is_read_by_source else len(self.sources)

    @cached_property
    def block_boundaries(self) -> Array:
        """The first row of each block, then the row count. Small contiguous groups are not split."""
        row_count = len(self.rows)
        boundaries = np.r_[0, np.arange(self.block_row_count, row_count, self.block_row_count), row_count]
        steps = [*(step for source in self.sources for step in source.normalize), *self.later_steps]
        alignable = [
            groups
            for groups in map(self.get_step_groups, steps)
            if groups and groups.is_contiguous and groups.sizes.max() <= _MAX_GROUP_BLOCKS * self.block_row_count
        ]
        if alignable:
            group_bounds = min(alignable, key=lambda groups: len(groups.codes)).bounds
            boundaries = group_bounds[np.searchsorted(group_bounds, boundaries)]
        return boundaries[np.r_[True, np.diff(boundaries) > 0]]

    @property
    def block_sizes(self) -> list[int]:
        return np.diff(self.block_boundaries).tolist()

    @property
    def block_slices(self) -> list[slice]:
        return [slice(start, stop) for start, stop in pairwise(self.block_boundaries.tolist())]

    def create_reader(self, source: ResolvedSource) -> SourceReader:
        # Many sources make blocks short, and each parser call has a fixed cost, so several blocks are parsed at once.
        batch_factor = min(max(self._concurrent_source_count // _SOURCES_PER_BATCH_FACTOR, 1), _MAX_BATCH_FACTOR)
        batch_row_count = self.block_row_count * batch_factor
        return SourceReader(self.dataset, source, self.rows, self.block_sizes, batch_row_count, self.text)

    def iter_source_blocks(
        self, source: ResolvedSource, raw: StatisticsBySource | None = None, spread: bool = False
    ) -> Iterator[tuple[Array, Spread]]:
        """Yield each normalized block of `source`, with the spread of its draws if `spread` is true."""
        reader = self.create_reader(source)
        model_count = reader.model_count
        draws: BlockIterator = (move_draws_to_front(source, block, model_count) for block in reader.iter_draws())
        if self.model_index is not None:
            draws = _select_model_draws(source, draws, model_count, self.model_index)
            model_count = 1
        spreads: deque[Spread] = deque()
        if spread:
            draws = _queue_spreads(draws, model_count, spreads)
        blocks = _reduce_blocks(source, draws, model_count, self.block_sizes, self.dataset.context.spill_store)
        if raw:
            blocks = raw[source.name].track_blocks(blocks)
        for step in source.normalize:
            blocks = self.apply_step(step, partial(normalize_source, source, step), blocks)
        for block in blocks:
            yield block, spreads.popleft() if spread else {}

    def iter_blocks(
        self, raw: StatisticsBySource | None = None, spread: bool = False
    ) -> Iterator[tuple[list[Array], Spread]]:
        """Yield the same block of every source, with their spreads stacked as (sources, rows[, columns])."""
        _ = self.block_boundaries  # computed once, before the worker threads need it
        streams = {source.name: self.iter_source_blocks(source, raw, spread) for source in self.sources}
        yield from map(_stack_spreads, self.dataset.context.workers.zip_prefetched(streams))

    def read_all(
        self, raw: StatisticsBySource | None = None, spread: bool = False, allow_float32: bool = False
    ) -> tuple[Array, Spread]:
        """Return all rows, shaped (sources, rows) or (sources, rows, columns), and their spread if requested.

        With `allow_float32`, a large matrix is float32 unless that would lose a source's variation.
        """
        stream = replace(self, is_read_by_source=True)
        block_slices = stream.block_slices
        shape: tuple[int, ...] = (len(self.sources), len(self.rows))
        if len(self.dataset.columns) > 1:
            shape = (*shape, len(self.dataset.columns))
        dtype: type = object if self.text else np.float64
        if allow_float32 and not self.text and prod(shape) >= _MIN_FLOAT32_VALUE_COUNT:
            dtype = np.float32
        preds: Array = np.empty(shape, dtype)
        spreads = {name: np.empty(shape) for name in (SPREAD_NAMES if spread else ())}
        float64_sources = {}

        def read_source(index: int) -> None:
            values = np.empty(shape[1:]) if dtype is np.float32 else preds[index]
            blocks = stream.iter_source_blocks(self.sources[index], raw, spread)
            for (block, block_spread), rows in zip(blocks, block_slices, strict=True):
                values[rows] = block
                for name, feature in block_spread.items():
                    spreads[name][index, rows] = feature
            if dtype is np.float32 and _fits_float32(values):
                preds[index] = values
            elif dtype is np.float32:
                preds[index] = 0
                float64_sources[index] = values

        self.dataset.context.workers.run_for_each(read_source, self.names)
        if float64_sources:
            preds = preds.astype(np.float64)
            for index, values in float64_sources.items():
                preds[index] = values
        return preds, spreads

    def split_into_blocks(self, values: Array) -> BlockIterator:
        """Split `values`, which has a row for each row of the segment, at `block_boundaries`."""
        return (values[rows] for rows in self.block_slices)

    def apply_step(self, step: Step, apply: BlockFunction, blocks: BlockIterator) -> BlockIterator:
        """Call `apply` on each block if no group of `step` spans two blocks, and otherwise on the whole segment."""
        groups = self.get_step_groups(step)
        block_slices = self.block_slices
        if is_rowwise(step) or len(block_slices) == 1 or (groups and self._is_aligned_with(groups)):
            for block, rows in zip(blocks, block_slices, strict=True):
                yield apply(block, groups and groups.slice_rows(rows.start, rows.stop), self.metadata.take(rows))
            return
        # One source at a time is held in memory; its result is spilled to disk if it is large.
        with self.dataset.context.limit_long_columns(len(self.rows)):
            result = apply(next(rechunk_arrays(blocks, [len(self.rows)])), groups, self.metadata)
            chunks = iter_spilled_chunks(result, self.block_row_count, self.dataset.context.spill_store)
            del result
        yield from rechunk_arrays(chunks, self.block_sizes)

    def _is_aligned_with(self, groups: RowGroups) -> bool:
        if not groups.is_contiguous:
            return False
        return bool((groups.bounds[groups.bounds.searchsorted(self.block_boundaries)] == self.block_boundaries).all())


def _fits_float32(values: Array) -> bool:
    """Return whether rounding `values` to float32 changes them by a negligible fraction of their standard deviation."""
    if max(values.max(), -values.min()) > _MAX_FLOAT32_MAGNITUDE:
        return False
    sample = values[:: 1 + len(values) // _PRECISION_SAMPLE_ROW_COUNT]
    errors = np.abs(sample - sample.astype(np.float32)).max(axis=0)
    return bool((errors <= _MAX_RELATIVE_ROUNDING_ERROR * sample.std(axis=0)).all() or np.ptp(values) == 0)


def _stack_spreads(source_blocks: list[tuple[Array, Spread]]) -> tuple[list[Array], Spread]:
    blocks, spreads = zip(*source_blocks)
    return list(blocks), {name: np.stack([spread[name] for spread in spreads]) for name in spreads[0]}


def move_draws_to_front(source: ResolvedSource, block: Array, model_count: int) -> Array:
    """Reshape a reader's block, (rows, draws, columns), to (draws, rows[, columns])."""
    if block.shape[1] % model_count:
        raise KensembleError(
            f"source '{source.name}': the number of draws ({block.shape[1]}) is not divisible by models={model_count}"
        )
    return (block[:, :, 0] if block.shape[2] == 1 else block).swapaxes(0, 1)


def _select_model_draws(source: ResolvedSource, blocks: BlockIterator, model_count: int, index: int) -> BlockIterator:
    """Yield the draws of the fold model `index` from blocks of (draws, rows[, columns])."""
    for block in blocks:
        draws = np.split(block, model_count)[index]
        if np.isnan(draws).all(axis=0).any():
            raise KensembleError(
                f"source '{source.name}': fold model {index + 1} of {model_count} has only blank draws for some rows"
            )
        yield draws


def _queue_spreads(blocks: BlockIterator, model_count: int, spreads: deque[Spread]) -> BlockIterator:
    """Yield blocks of draws, appending the spread of each to `spreads`."""
    for draws in blocks:
        spreads.append(compute_spread(draws, model_count))
        yield draws


def _reduce_blocks(
    source: ResolvedSource, blocks: BlockIterator, model_count: int, block_sizes: Sequence[int], spill_store: SpillStore
) -> BlockIterator:
    """Reduce blocks of (draws, rows[, columns]) to blocks of (rows[, columns])."""
    steps = (source.reduce_draws, source.reduce_models)
    may_renormalize = any(step.traits.renormalize for step in steps)
    prefix_errors = partial(_prefix_errors, f"source '{source.name}', reducing its draws")

    def reduce_within_models(blocks: Iterable[Array]) -> Iterator[tuple[bool, Sequence[Array]]]:
        for draws in blocks:
            with prefix_errors():
                reduced = reduce_each_model(draws, model_count, source.reduce_draws)
            yield may_renormalize and are_class_probabilities(draws), reduced

    def reduce_all(blocks: Iterable[Array]) -> BlockIterator:
        for probabilities, (predictions, mask) in evaluate_all_blocks(reduce_within_models(blocks), spill_store):
            with prefix_errors():
                block = reduce_models(predictions, mask, source.reduce_models, probabilities)
            yield block

    head = [next(blocks)]
    draw_count = len(head[0])
    all_blocks = chain(map(list.pop, [head]), blocks)  # popped, so that the first block is not kept alive
    if draw_count == 1:
        yield from (draws[0] for draws in all_blocks)
    elif all(map(is_rowwise, steps)):
        yield from reduce_all(all_blocks)
    else:
        yield from rechunk_arrays(reduce_all([np.concatenate(list(all_blocks), axis=1)]), block_sizes)


def normalize_source(
    source: ResolvedSource, step: Step, block: Array, groups: RowGroups | None, metadata: Metadata = NO_METADATA
) -> Array:
    """Call `apply_normalizer`, naming `source` in any error."""
    with _prefix_errors(f"source '{source.name}'"):
        if step.per == "row" and block.ndim == 1:
            raise KensembleError(f"{step.title} works across a row's columns, and there is only one; set per")
        return apply_normalizer(step, block, groups, metadata)


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except KensembleError as error:
        raise type(error)(f"{prefix}: {error}") from error.__cause__


@contextmanager
def report_all_source_errors(dataset: Dataset, blend: BlendSpec, always: bool = False) -> Iterator[None]:
    """After an error, read every source to its end, so that one message lists the problems of all of them.

    A large dataset is read again only if `always` is true.
    """
    try:
        yield
    except KensembleError as error:
        if not isinstance(error, PluginError) and (always or len(dataset.ids) <= _MAX_REREAD_ROWS):
            _validate_all_sources(dataset, blend)
        raise


def _validate_all_sources(dataset: Dataset, blend: BlendSpec) -> None:
    errors: dict[str, KensembleError] = {}
    for segment in dataset.segments:
        stream = SegmentStream(dataset, segment, blend.get_segment_sources(segment), blend.is_text)
        for source in stream.sources:
            try:
                with suppress_notes():
                    deque(stream.iter_source_blocks(source), maxlen=0)
            except KensembleError as error:
                errors.setdefault(source.name, error)
    signatures = {error.signature if isinstance(error, IdMismatchError) else None for error in errors.values()}
    if len(errors) > 1 and len(signatures) == 1 and None not in signatures:
        # The same mismatch everywhere points to the file that the expected ids came from.
        origin = dataset.ids.origin
        other_files = [
            dataset.files[source.name][0].table.name for source in blend.sources if source.name not in errors
        ]
        if not other_files:
            raise KensembleError(
                f"the sources agree with each other, and only {origin} differs; is it the right sample? "
                f"Each source has {signatures.pop()}"
            )
        if other_files == [origin]:
            raise KensembleError(
                f"{origin}: its ids differ from those of the other sources, which agree with each other. "
                f"Each of them has {signatures.pop()}"
            )
    if errors:
        raise KensembleError(*dict.fromkeys(problem for error in errors.values() for problem in error.problems))
