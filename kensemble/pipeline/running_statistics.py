"""The range and a strided sample of one stream of blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kensemble._utils.arrays import Array, is_text

_MIN_OUTLIER_MAGNITUDE = 1e3


@dataclass
class RunningStatistics:
    """Accumulates blocks shaped (rows[, columns]). The result does not depend on the block size."""

    stride: int
    low: float = np.inf
    high: float = -np.inf
    peak: tuple[float, int] = (0.0, 0)  # the value of largest magnitude, and its row index
    row_count: int = 0
    _sampled_blocks: list[Array] = field(default_factory=list)

    def update(self, block: Array) -> None:
        """Add `block` to the range and to the sample."""
        if not is_text(block):
            low = float(block.min())
            high = float(block.max())
            self.low = min(self.low, low)
            self.high = max(self.high, high)
            extreme = max(high, low, key=abs)
            if abs(extreme) > abs(self.peak[0]):
                row = int((block == extreme).argmax()) // (block.size // len(block))
                self.peak = (extreme, self.row_count + row)
        self.update_sample(block)

    def update_sample(self, block: Array) -> None:
        """Add `block` to the sample only."""
        self._sampled_blocks.append(block[-self.row_count % self.stride :: self.stride].copy())
        self.row_count += len(block)

    def track_blocks(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Yield `blocks`, calling `update` on each."""
        for block in blocks:
            self.update(block)
            yield block

    @property
    def sample(self) -> Array:
        """Every `stride`-th row."""
        return np.concatenate(self._sampled_blocks)

    @cached_property
    def typical_magnitude(self) -> float:
        """The 90th percentile of the non-zero magnitudes, and at least 1; just 1 if no value can be an outlier."""
        if abs(self.peak[0]) <= _MIN_OUTLIER_MAGNITUDE:
            return 1.0
        magnitudes = np.abs(self.sample)
        if not magnitudes.any():
            return 1.0
        return max(1.0, float(np.quantile(magnitudes[magnitudes > 0], 0.9, method="lower")))
