"""Confidence intervals for the gain over a baseline: a paired bootstrap over rows, or over groups if there are any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from kensemble._utils.arrays import Array, make_read_only
from kensemble._utils.notes import suppress_notes
from kensemble._utils.ranks import argsort_stable
from kensemble._utils.threads import limit_blas_threads
from kensemble.plugin.scoring import aggregate_scores
from kensemble.plugin.traits import Aggregate, MetricInput
from kensemble.plugin.truth import Truth

SIMULATION_COUNT = 2000
_MAX_SIMULATED_ROW_COUNT = 100_000
_TOTAL_RESAMPLED_VALUES = 15_000_000  # the default number of resamples times the number of labels
_MIN_RESAMPLE_COUNT = 50
_MAX_RESAMPLE_COUNT = 1000
_MIN_RESAMPLES_FOR_PERCENTILES = 400
_MAX_FIXED_GROUP_COUNT = 30
_BATCH_COUNT = 50
_MIN_CLASS_ROWS_PER_BATCH = 500
_MIN_UNITS_PER_BATCH = 100

# Maps an encoded prediction to its score on each replicate of the rows, shaped (replicates,).
_ReplicateScorer = Callable[[Array], Array]


@dataclass(frozen=True)
class GainEstimate:
    """A gain and its interval, in the metric's units: positive if the prediction is better; NaN if undefined."""

    value: float
    low: float
    high: float


def average_gains(gains: Sequence[GainEstimate]) -> GainEstimate:
    """Average the gains of repeats of the folds. They share their rows, so the interval is not narrowed."""
    return GainEstimate(*np.mean([(gain.value, gain.low, gain.high) for gain in gains], axis=0).tolist())


class GainEstimator:
    """Estimate gains over one baseline, one prediction at a time; the resamples are drawn once."""

    def __init__(self, truth: Truth, baseline: Array, level: float = 0.95, resamples: int | None = None) -> None:
        self._truth = truth
        self._level = level
        units = _get_resampling_units(truth)
        # A single unit is the same in every resample, which would look like certainty.
        self._has_interval = bool(units.any())
        self._has_percentiles = False
        if resamples is None and _is_nearly_linear(truth, units, _BATCH_COUNT):
            self._score_replicates = _create_batch_scorer(truth, units)
            self._replicate_scale = _BATCH_COUNT**-0.5
        elif resamples is None and _can_use_influence(truth, units):
            self._score_replicates = _create_influence_scorer(truth, units)
            self._replicate_scale = (int(units.max()) + 1) ** 0.5
        else:
            default_count = np.clip(_TOTAL_RESAMPLED_VALUES // truth.y.size, _MIN_RESAMPLE_COUNT, _MAX_RESAMPLE_COUNT)
            self._score_replicates = _create_resample_scorer(truth, units, resamples or int(default_count))
            self._replicate_scale = 1.0
            self._has_percentiles = True
        self._baseline = truth.encode_predictions(baseline)
        self._baseline_scores = self._compute_scores(self._baseline)

    def estimate_gain(self, pred: Array) -> GainEstimate:
        """Return the gain of `pred`, which is shaped like the labels, over the baseline."""
        pred = self._truth.encode_predictions(pred)
        scores = self._baseline_scores if np.array_equal(pred, self._baseline) else self._compute_scores(pred)
        with np.errstate(invalid="ignore"):
            gains = self._truth.loss_sign * (self._baseline_scores - scores) + 0.0  # adding 0 turns -0.0 into 0.0
        value = float(gains[0])
        replicates = gains[1:][np.isfinite(gains[1:])]
        if len(replicates) < 2 or not self._has_interval:
            return GainEstimate(value, np.nan, np.nan)
        if self._has_percentiles and len(replicates) >= _MIN_RESAMPLES_FOR_PERCENTILES:
            low, high = np.quantile(replicates, [(1 - self._level) / 2, (1 + self._level) / 2])
            return GainEstimate(value, float(low), float(high))
        # The other cases have many rows. The gain is then nearly normal, and its standard deviation is easier to
        # estimate than its percentiles.
        standard_error = self._replicate_scale * float(replicates.std(ddof=1))
        margin = NormalDist().inv_cdf((1 + self._level) / 2) * standard_error
        return GainEstimate(value, value - margin, value + margin)

    def _compute_scores(self, pred: Array) -> Array:
        """Return the score on all rows, followed by the score on each replicate."""
        with suppress_notes(), limit_blas_threads(), np.errstate(all="ignore"):
            return np.r_[self._truth.score(pred), self._score_replicates(pred)]


def simulate_scores(truth: Truth, preds: Sequence[Array], row_count: int) -> Array:
    """Return the score of each of `preds` on the same simulated sets of about `row_count` rows, (preds, simulations).

    The sets are drawn from the rows of `truth` with replacement, by group where there are groups. The result is NaN
    where the metric is undefined, and everywhere if there is only one group.
    """
    units = _get_resampling_units(truth)
    if not units.any():
        return np.full((len(preds), SIMULATION_COUNT), np.nan)
    units_per_row = (int(units.max()) + 1) / len(truth)
    drawn_row_count = min(row_count, max(len(truth), _MAX_SIMULATED_ROW_COUNT))
    value_count = max(drawn_row_count, len(truth)) * truth.y[:1].size
    resample_count = int(np.clip(_TOTAL_RESAMPLED_VALUES // value_count, 2 * _MIN_RESAMPLE_COUNT, SIMULATION_COUNT))
    draw_count = max(round(drawn_row_count * units_per_row), 1)
    score_resamples = _create_resample_scorer(truth, units, resample_count, draw_count)
    with suppress_notes(), limit_blas_threads(), np.errstate(all="ignore"):
        scores = np.array([score_resamples(truth.encode_predictions(pred)) for pred in preds])
        is_defined = np.isfinite(scores).all(axis=0)
        if resample_count == SIMULATION_COUNT or is_defined.sum() < 2:
            return np.pad(scores, ((0, 0), (0, SIMULATION_COUNT - resample_count)), constant_values=np.nan)
        # Few resamples mean many rows. The scores are then nearly normal, with a covariance proportional to 1 / rows.
        scores = scores[:, is_defined]
        deviations = scores - scores.mean(axis=1, keepdims=True)
        deviations *= np.sqrt(drawn_row_count / row_count / (scores.shape[1] - 1))
        factors = np.random.default_rng(truth.seed).normal(size=(scores.shape[1], SIMULATION_COUNT))
        return np.array([truth.score(pred) + row @ factors for pred, row in zip(preds, deviations)])


def _has_fixed_groups(truth: Truth) -> bool:
    """Return whether the metric compares a few `per` groups, which are then fixed strata and not a random sample."""
    compares_groups = truth.metric.aggregate not in (Aggregate.MEAN, Aggregate.SHARPE)
    return compares_groups and truth.per is not None and truth.scorer.group_count <= _MAX_FIXED_GROUP_COUNT


def _get_resampling_units(truth: Truth) -> Array:
    """Return the code of each row's resampling unit, numbered from 0 without gaps."""
    return (replace(truth, per=None) if _has_fixed_groups(truth) else truth).get_resampling_codes()


def _is_nearly_linear(truth: Truth, units: Array, batch_count: int) -> bool:
    """Return whether the score of each of `batch_count` random batches is nearly linear in its rows.

    That needs a metric that no single row can dominate, and many rows of every class in each batch.
    """
    is_bounded = truth.metric.traits.takes in (MetricInput.ORDER, MetricInput.LABELS, MetricInput.GRADES)
    if not is_bounded or not truth.is_pooled or truth.weight is not None or truth.task == "text":
        return False
    if np.bincount(units).max() * _MIN_UNITS_PER_BATCH * batch_count > len(truth):
        return False
    if truth.task in ("regression", "multitarget"):
        rarest_count = np.count_nonzero(truth.y != np.median(truth.y, axis=0), axis=0)
    else:
        rarest_count = np.minimum(np.nansum(truth.y, axis=0), np.nansum(1 - truth.y, axis=0))
    return bool(np.min(rarest_count) >= _MIN_CLASS_ROWS_PER_BATCH * batch_count)


def _can_use_influence(truth: Truth, units: Array) -> bool:
    """Return whether the metric's `influence` trait describes the score, and its linear approximation is accurate."""
    if truth.metric.traits.influence is None or truth.has_missing_labels or truth.column_weights is not None:
        return False
    return _is_nearly_linear(truth, units, batch_count=1)


def _create_influence_scorer(truth: Truth, units: Array) -> _ReplicateScorer:
    """Return the influence of each unit on the score. Their sum of squares is the variance that resamples estimate."""
    assert truth.metric.traits.influence is not None
    compute_influence = truth.metric.replace_function(truth.metric.traits.influence)
    y = make_read_only(truth.y)
    return lambda pred: np.bincount(units, compute_influence(y, make_read_only(pred), task=truth.task))


def _create_batch_scorer(truth: Truth, units: Array) -> _ReplicateScorer:
    """Score disjoint random batches of units, whose variance is `_BATCH_COUNT` times that of the score of all rows.

    This method of batch means reads each row once, where the bootstrap reads it once in each resample.
    """
    batch_ids = (np.random.default_rng(truth.seed).permutation(int(units.max()) + 1) % _BATCH_COUNT)[units]
    batches = np.split(argsort_stable(batch_ids), np.bincount(batch_ids).cumsum()[:-1])
    truths = [truth.take(rows) for rows in batches]
    return lambda pred: np.array([batch.score(pred.take(rows, axis=0)) for batch, rows in zip(truths, batches)])


def _create_resample_scorer(
    truth: Truth, units: Array, resample_count: int, draw_count: int | None = None
) -> _ReplicateScorer:
    """Score resamples that draw `draw_count` units with replacement; by default as many as there are."""
    rng = np.random.default_rng(truth.seed)
    unit_count = int(units.max()) + 1
    draw_count = draw_count or unit_count
    multiplicities = np.empty((resample_count, unit_count), np.uint8 if draw_count <= unit_count else np.uint32)
    for unit_counts in multiplicities:
        unit_counts[:] = np.bincount(rng.integers(unit_count, size=draw_count), minlength=unit_count)

    if not truth.is_pooled and not _has_fixed_groups(truth):
        group_units = units
        if truth.scorer.group_codes is not None:
            group_units = np.empty(truth.scorer.group_count, np.intp)
            group_units[truth.scorer.group_codes] = units

        def score_group_resamples(pred: Array) -> Array:
            scores, weights = truth.compute_group_scores(pred)  # a group has the same score in every resample
            aggregate = truth.metric.aggregate
            return np.array([aggregate_scores(aggregate, scores, weights * row[group_units]) for row in multiplicities])

        return score_group_resamples

    if truth.resampling_groups is not None:
        multiplicities = multiplicities.take(units, axis=1)
    scoring_truth = truth.drop_fold_columns()

    def score_row_resamples(pred: Array) -> Array:
        score_weighted = truth.scorer.prepare_reweighted(pred) if truth.is_pooled else None
        scores = np.empty(resample_count)
        for index, row_counts in enumerate(multiplicities):
            if score_weighted is None:
                rows = np.repeat(np.arange(len(truth)), row_counts)
                scores[index] = scoring_truth.take(rows).score(pred.take(rows, axis=0))
            elif truth.weight is None:
                scores[index] = score_weighted(row_counts.astype(np.int64))
            else:
                scores[index] = score_weighted(row_counts * truth.weight)
        return scores

    return score_row_resamples
