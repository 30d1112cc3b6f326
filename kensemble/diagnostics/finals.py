"""Statistics for choosing two final submissions from held-out and public scores."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.ranks import compute_spearman

_STANDARD_NORMAL = NormalDist()
_MIN_RUNS_FOR_TREND = 3
_MIN_RUNS_FOR_OUTLIERS = 5
_MAX_RUNS_FOR_SLOPE = 500
_OUTLIER_STD_COUNT = 3.5
_MAD_TO_STD = 1.4826


@dataclass(frozen=True)
class ScoreTrend:
    """The relation between the runs' held-out and public scores."""

    rank_correlation: float | None
    line: tuple[float, float] | None  # slope and intercept
    residuals: Array  # (runs,)
    outliers: Array  # (runs,), boolean


def fit_score_trend(cv: Array, public: Array) -> ScoreTrend:
    """Regress `public` on `cv` with the Theil-Sen estimator, which is robust to the outliers that it flags."""
    outliers = np.zeros(len(cv), bool)
    if len(cv) < _MIN_RUNS_FOR_TREND or not np.ptp(cv) or not np.ptp(public):
        return ScoreTrend(None, None, np.zeros(len(cv)), outliers)
    from scipy.stats import theilslopes

    subset = np.argsort(cv)[np.linspace(0, len(cv) - 1, min(len(cv), _MAX_RUNS_FOR_SLOPE)).astype(int)]
    slope = float(theilslopes(public[subset], cv[subset]).slope)
    intercept = float(np.median(public - slope * cv))
    residuals = public - slope * cv - intercept
    if len(cv) >= _MIN_RUNS_FOR_OUTLIERS:
        # The lower bound prevents rounding errors from being flagged when the other runs lie exactly on the line.
        robust_std = max(_MAD_TO_STD * float(np.median(np.abs(residuals))), 0.02 * float(np.ptp(public)))
        outliers = np.abs(residuals) > _OUTLIER_STD_COUNT * robust_std
    return ScoreTrend(compute_spearman(cv, public), (slope, intercept), residuals, outliers)


def combine_scores(cv: Array, public: Array, cv_weight: float) -> Array:
    """Return the weighted mean of each run's centered scores. Higher is better; a NaN score counts as average."""
    has_both = np.isfinite(cv) & np.isfinite(public)
    centered = np.zeros((2, len(cv)))
    for index, scores in enumerate((cv, public)):
        is_known = np.isfinite(scores)
        if is_known.any():
            centered[index] = scores - scores[has_both if has_both.any() else is_known].mean()
    return np.array([cv_weight, 1 - cv_weight]) @ np.nan_to_num(centered)


def estimate_gap_stds(distances: Array, gaps: Array, disagreements: Array) -> Array:
    """Estimate the std of each candidate's private score relative to the first final's.

    It is proportional to the distance between their predictions. The factor is fitted to `disagreements` (held-out
    gap minus public gap; NaN where either is missing) or, without those, to `gaps`.
    """
    for deviations in (disagreements, gaps):
        is_usable = np.isfinite(deviations) & (distances > 0)
        if deviations[is_usable].any():
            return distances * np.sqrt((deviations[is_usable] ** 2).sum() / (distances[is_usable] ** 2).sum())
    return distances * 1e-12  # all scores are equal, so only the distance ranks the candidates


def compute_expected_improvement(gap: float, gap_std: float) -> tuple[float, float]:
    """Return the probability that a candidate trailing by `gap` wins, and its expected gain to the better score."""
    if not gap_std:
        return 0.0, 0.0
    probability = _STANDARD_NORMAL.cdf(-gap / gap_std)
    return probability, max(gap_std * _STANDARD_NORMAL.pdf(gap / gap_std) - gap * probability, 0.0)
