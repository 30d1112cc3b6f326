"""Decide from summary statistics whether two sets of predictions are on clearly different scales."""

from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array

_QUANTILE_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)
_MAX_VALUE_COUNT = 20_000
_MIN_ROW_COUNT = 20  # with fewer rows, only `_EXTREME_RATIO` is evidence
_EXTREME_RATIO = 50.0
_UNIT_CHANGE_RATIO = 8.0  # a factor of 10 less sampling error; growth from train to test stays below it
_DISJOINT_RATIO = 2.5
_PROBABILITY_TOLERANCE = 1e-6  # float32 rounding


@dataclass(frozen=True)
class ValueProfile:
    """Statistics of a sample of predictions, pooled over columns. Frozen blends store these fields."""

    row_count: int
    low: float
    high: float
    quantiles: tuple[float, float, float, float, float]  # at `_QUANTILE_LEVELS`
    mean: float
    magnitude: float  # the mean absolute value, clipped at `peak`
    peak: float  # the 98th percentile of the non-zero absolute values
    outside_share: float  # of the values outside [-0.25, 1.25], which a linear fit to 0/1 labels rarely leaves
    is_rank: bool

    @property
    def is_constant(self) -> bool:
        return self.low == self.high

    @property
    def is_probability(self) -> bool:
        return is_probability_range(self.low, self.high)

    @property
    def spread(self) -> float:
        return self.quantiles[-1] - self.quantiles[0]

    @property
    def is_centered(self) -> bool:
        return self.quantiles[0] < 0 < self.quantiles[-1]

    def format_range(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g}"


def is_probability_range(low: float, high: float) -> bool:
    """Return whether `[low, high]` lies in `[0, 1]`, up to rounding."""
    return low >= -_PROBABILITY_TOLERANCE and high <= 1 + _PROBABILITY_TOLERANCE


def compute_profile(sample: Array, row_count: int) -> ValueProfile:
    """Summarize `sample`, shaped (rows,) or (rows, columns), which was taken from `row_count` rows."""
    values = sample.astype(np.float64, copy=False).ravel()
    if values.size > _MAX_VALUE_COUNT:
        # A fixed stride could select the same column in every row.
        values = values[np.random.default_rng(0).integers(values.size, size=_MAX_VALUE_COUNT)]
    values = np.sort(values)
    magnitudes = np.abs(values)
    peak = float(np.quantile(magnitudes[magnitudes > 0], 0.98, method="lower")) if magnitudes.any() else 0.0
    clipped = values.clip(-peak, peak)
    return ValueProfile(
        row_count=row_count,
        low=float(values[0]),
        high=float(values[-1]),
        quantiles=tuple(np.quantile(values, _QUANTILE_LEVELS, method="nearest").tolist()),
        mean=float((clipped / len(values)).sum()),
        magnitude=float((np.abs(clipped) / len(values)).sum()),
        peak=peak,
        outside_share=float(np.mean(np.abs(values - 0.5) > 0.75)),
        is_rank=sample.ndim == 1 and _are_ranks(values, row_count),
    )


def _are_ranks(sorted_values: Array, row_count: int) -> bool:
    """Test for a uniform distribution on [0, 1] or [0, row_count], by the Kolmogorov-Smirnov distance."""
    count = len(sorted_values)
    if count < 100:
        return False
    upper_bound = row_count if sorted_values[-1] > 2 else 1
    distance = np.abs(sorted_values / upper_bound - (np.arange(count) + 0.5) / count).max()
    # A complete column of ranks is more even than random uniform values; a sample of it is not.
    critical_value = 0.3 if count == row_count else 1.8
    return bool(distance < critical_value / np.sqrt(count))


def find_scale_difference(first: ValueProfile, second: ValueProfile, correlation: float | None = None) -> str | None:
    """Describe the difference in scale between two profiles, or return None if there is no clear one.

    Pass `correlation` for two models' predictions of the same rows: they may differ in calibration but not in level.
    Omit it for one model's predictions of different rows: they may differ in level but not in calibration.
    """
    if first.is_constant or second.is_constant or not (first.magnitude and second.magnitude):
        return None
    small, large = sorted((first, second), key=lambda profile: profile.magnitude)
    ratio = large.magnitude / small.magnitude
    if min(small.row_count, large.row_count) >= _MIN_ROW_COUNT:
        for candidate, other in ((small, large), (large, small)):
            if _are_probabilities_and_logits(candidate, other):
                return "probabilities and logits"
            if _are_ranks_and_values(candidate, other):
                return "ranks and values"
        if _are_logarithms_and_values(small, large):
            return "logarithms and values"
    if not _is_unit_change(small, large, correlation):
        return None
    if small.is_probability and large.low >= 0 and large.high <= 100 and ratio > _EXTREME_RATIO:
        return "probabilities and percentages"
    return f"a factor of about {ratio:.3g}"


def _are_probabilities_and_logits(probabilities: ValueProfile, logits: ValueProfile) -> bool:
    if not probabilities.is_probability or logits.outside_share < 0.25:
        return False
    # A regularized regressor can stay inside [0, 1] too, but it keeps the mean of the other predictions.
    is_shrunk = probabilities.spread < 0.6 and abs(probabilities.mean - logits.mean) < 0.05 * logits.spread
    if is_shrunk:
        return False
    sigmoid_quantiles = 0.5 + 0.5 * np.tanh(np.array(logits.quantiles) / 2)
    return logits.quantiles[0] < -0.5 or np.allclose(sigmoid_quantiles, probabilities.quantiles, rtol=0, atol=0.1)


def _are_ranks_and_values(ranks: ValueProfile, values: ValueProfile) -> bool:
    return ranks.is_rank and not 0.4 < values.mean / ranks.mean < 1.6 and not _is_uniform_from_zero(values)


def _is_uniform_from_zero(profile: ValueProfile) -> bool:
    return np.allclose(profile.quantiles, np.multiply(_QUANTILE_LEVELS, profile.high), rtol=0.1, atol=0)


def _are_logarithms_and_values(logarithms: ValueProfile, values: ValueProfile) -> bool:
    if values.quantiles[0] < 0 or values.quantiles[-1] < max(3.0, 2 * logarithms.quantiles[-1]):
        return False
    return np.allclose(logarithms.quantiles, np.log1p(values.quantiles), rtol=0.1, atol=0.15)


def _is_unit_change(small: ValueProfile, large: ValueProfile, correlation: float | None) -> bool:
    ratio = large.magnitude / small.magnitude
    is_extreme = ratio > _EXTREME_RATIO and large.peak > _EXTREME_RATIO / 2 * small.peak
    if small.is_probability and large.outside_share == 0 and large.low > -0.25:
        return correlation is None and is_extreme and min(small.row_count, large.row_count) >= _MIN_ROW_COUNT
    if correlation is not None and large.is_centered and small.magnitude < 0.1 * large.spread:
        # A weak model of a zero-mean target shrinks toward zero, by any factor.
        is_centered_alike = abs(large.mean) < 0.25 * large.spread and not small.is_probability
        if is_centered_alike or not correlation > 0.3:
            return is_extreme and correlation > 0.7
    if min(small.row_count, large.row_count) < _MIN_ROW_COUNT:
        return is_extreme
    if ratio > _UNIT_CHANGE_RATIO and large.peak > _UNIT_CHANGE_RATIO / 2 * small.peak:
        return True
    is_disjoint = small.quantiles[-1] < large.quantiles[1] or small.quantiles[0] > large.quantiles[-2]
    return correlation is not None and ratio > _DISJOINT_RATIO and is_disjoint


def find_probability_sum(values: ValueProfile, probabilities: ValueProfile) -> str | None:
    """Describe `values` if they look like a sum of several models' `probabilities`, which must span most of [0, 1]."""
    if min(values.row_count, probabilities.row_count) < _MIN_ROW_COUNT or values.is_probability or values.low < 0:
        return None
    if not (probabilities.is_probability and probabilities.low < 0.1 and probabilities.high > 0.8):
        return None
    model_count = np.ceil(values.high - _PROBABILITY_TOLERANCE)
    high_ratio = values.high / model_count / probabilities.high
    mean_ratio = values.mean / model_count / probabilities.mean
    if abs(high_ratio - 1) < 0.1 and abs(mean_ratio - 1) < 0.25:
        return f"probabilities and a sum of {model_count:.0f} probabilities, as from fold models"
    return None


def find_sentinel(sample: Array, low: float, high: float) -> float | None:
    """Return `low` or `high`, the exact extremes of a source, if it is a placeholder for a missing prediction."""
    for extreme in (low, high):
        is_all_nines = abs(extreme) >= 99 and set(f"{abs(extreme):.0f}") == {"9"}
        if not float(extreme).is_integer() or not (is_all_nines or extreme <= -1):
            continue
        others = sample[sample != extreme]
        if not others.size:
            continue
        if is_all_nines and abs(extreme) > 10 * np.abs(others).max():
            return extreme
        if is_all_nines and extreme < 0 and np.mean(others >= 0) > 0.99:
            return extreme
        fractions = others[others != np.round(others)]
        is_mostly_fractions = fractions.size >= max(4, others.size / 2)
        if extreme < 0 and is_mostly_fractions and is_probability_range(fractions.min(), others.max()):
            return extreme
    return None
