"""Statistics of one segment's sources and blend, gathered while their blocks are streamed."""

from collections.abc import Iterator

import numpy as np

from kensemble._utils.arrays import Array, SourceArrays
from kensemble._utils.notes import note
from kensemble.exceptions import KensembleError
from kensemble.pipeline.running_statistics import RunningStatistics
from kensemble.pipeline.transform import SegmentStream
from kensemble.plugin.step import Step
from kensemble.registry.resolved import ResolvedSource

_SAMPLED_VALUE_COUNT = 1 << 19
_MIN_SAMPLED_ROWS = 2_000
_MIN_SAMPLED_WIDE_ROWS = 100  # where `_MIN_SAMPLED_ROWS` would exceed `_SAMPLED_VALUE_COUNT`
_MAX_SAMPLED_ROWS = 100_000
# Bounds on the ratio of a source's largest magnitude to its typical magnitude.
_MIN_OUTLIER_RATIO = 1e3
_CERTAIN_OUTLIER_RATIO = 1e9
_MIN_RATIO_TO_OTHER_SOURCES = 1e2


class SegmentStatistics:
    """The statistics of each source before (`raw`) and after (`normalized`) its normalizers, and of the `blend`.

    The sample has about `value_count` values over `source_count` sources. Blends that pass the same `source_count`
    sample the same rows.
    """

    def __init__(self, stream: SegmentStream, source_count: int | None = None, value_count: int | None = None) -> None:
        column_count = len(stream.dataset.columns)
        values_per_row = (source_count or len(stream.sources)) * column_count
        min_row_count = min(_MIN_SAMPLED_ROWS, max(_MIN_SAMPLED_WIDE_ROWS, _SAMPLED_VALUE_COUNT // column_count))
        row_count = max((value_count or _SAMPLED_VALUE_COUNT) // values_per_row, min_row_count)
        self.stream = stream
        self.stride = compute_prime_stride(len(stream.rows), min(row_count, _MAX_SAMPLED_ROWS))
        # By default a source's raw sample, and so the checks on it, do not depend on the number of sources.
        raw_stride = self.stride if value_count else compute_prime_stride(len(stream.rows), min_row_count)
        self.raw = {source.name: RunningStatistics(raw_stride) for source in stream.sources}
        self.blend = RunningStatistics(self.stride)
        self._normalized = [RunningStatistics(self.stride) for _ in stream.sources]

    def update_normalized(self, preds: SourceArrays) -> None:
        """Add the next block of each normalized source to the sample."""
        for statistics, block in zip(self._normalized, preds):
            statistics.update_sample(block)

    @property
    def normalized(self) -> Array:
        """The sampled rows as the combiner received them, (sources, rows[, columns])."""
        return np.stack([statistics.sample for statistics in self._normalized])

    def find_outliers(self) -> Iterator[tuple[ResolvedSource, str]]:
        """Yield each source that has a value large enough to dominate the blend, with a description of it."""
        ratios = {name: abs(raw.peak[0]) / raw.typical_magnitude for name, raw in self.raw.items()}
        for source in self.stream.sources:
            if ratios[source.name] <= _MIN_OUTLIER_RATIO:
                continue
            # If most sources have as long a tail, it is a property of the target.
            other_ratios = sorted(ratio for name, ratio in ratios.items() if name != source.name) or [np.inf]
            median_ratio = other_ratios[len(other_ratios) // 2]
            if ratios[source.name] > min(_CERTAIN_OUTLIER_RATIO, _MIN_RATIO_TO_OTHER_SOURCES * median_ratio):
                value, row = self.raw[source.name].peak
                typical = self.raw[source.name].typical_magnitude
                location = self.stream.dataset.ids.describe_row(int(self.stream.rows[row]))
                yield source, f"{location} is {value:.3g}, far outside its other values (up to about {typical:.3g})"

    def check_outliers(self, combine: Step) -> None:
        """Reject outliers, or only note them if the registry keeps them or a step is robust to them."""
        dataset = self.stream.dataset
        problems = []
        for source, description in self.find_outliers():
            is_robust = any(step.traits.robust for step in (combine, *source.normalize))
            if is_robust or dataset.context.registry.config.keep_outliers:
                note(description, subject=source.name)
            else:
                problems.append(f"source '{source.name}' ({dataset.files[source.name][0].table.name}): {description}")
        if problems:
            raise KensembleError(
                *problems,
                "Such a value would dominate the blend. Drop the source, limit it (normalize: {use: clip, high: ...}), "
                "use combine: median, or set keep_outliers: true.",
            )


def compute_prime_stride(row_count: int, max_sample_size: int) -> int:
    """Return a stride that samples at most `max_sample_size` rows; a prime one is unlikely to divide a group size."""
    stride = -(-row_count // max_sample_size)
    while any(stride % factor == 0 for factor in range(2, int(stride**0.5) + 1)):
        stride += 1
    return stride
