"""Choose the candidates of `auto` and their shares, by cross-fitting them on inner folds."""

from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean
from kensemble.builtin.auto.candidates import Candidate, CandidateFitter, Complexity, list_candidates
from kensemble.builtin.auto.estimates import LossEstimate, LossEstimator, compute_shares
from kensemble.plugin.folds import sample_groups
from kensemble.plugin.model import Model, Training, predict_model
from kensemble.plugin.truth import Truth

# The candidates are compared on a sample that has at least this many rows, predictions and labels of the rarer class.
_SAMPLE_ROW_COUNT = 20_000
_SAMPLE_VALUE_COUNT = 1_000_000
_SAMPLE_MINORITY_COUNT = 1_000
_MAX_SAMPLE_VALUE_COUNT = 20_000_000
_BANDWIDTH = 1.75  # in standard errors
_SAMPLE_BANDWIDTH = 1.0  # narrower, because every candidate with a share is refitted on all rows
# The standard errors by which a candidate must beat every simpler one. Metadata that is noise must not pass by chance.
_MIN_GAINS = {Complexity.METADATA: 2.0}
_MIN_EVIDENCE = 2.0  # likewise, for a candidate with `needs_evidence`
_MIN_SAMPLE_GAINS = _MIN_GAINS | {Complexity.NONLINEAR: 1.0}  # these are slow to refit and to apply on many rows


@dataclass(frozen=True, eq=False)
class Trial:
    """A cross-fitted candidate."""

    candidate: Candidate
    model: Model  # fitted on all rows of the sample
    held_out: Array  # predictions of the inner splits' held-out rows
    estimate: LossEstimate


@dataclass(frozen=True, eq=False)
class _Option:
    """A mixture of trials that competes for a share of the final blend."""

    trial_weights: Array
    estimate: LossEstimate
    complexity: Complexity


@dataclass(frozen=True, eq=False)
class Selection:
    """The chosen trials, largest share first."""

    trials: list[Trial]
    shares: Array
    is_sampled: bool  # whether the trials' models were fitted on a sample of the rows
    held_out_rows: Array  # the rows of each trial's `held_out`

    def compute_held_out_blend(self) -> Array:
        return compute_weighted_mean([trial.held_out for trial in self.trials], self.shares)

    def describe(self) -> str:
        if len(self.trials) == 1:
            return self.trials[0].candidate.name
        return " + ".join(f"{share:.0%} {trial.candidate.name}" for share, trial in zip(self.shares, self.trials))


def select_candidates(training: Training, must_calibrate: bool, spread_features: tuple[str, ...]) -> Selection:
    """Cross-fit the candidates on `training`, or on a sample if it is large. See `list_candidates` for the options."""
    rows = _sample_rows(training)
    sampling_fraction = len(rows) / len(training.truth)
    is_sampled = sampling_fraction < 1
    fitter = CandidateFitter(training.take(rows).detach())
    must_calibrate = must_calibrate or not fitter.has_label_scale
    candidates = list_candidates(fitter, must_calibrate, sampling_fraction, spread_features)

    # With no inner splits there is one candidate, whose in-sample predictions stand in for held-out ones.
    fold_rows = [held_out_rows for _, held_out_rows in fitter.splits] or [np.arange(len(rows))]
    held_out_rows = np.concatenate(fold_rows)
    estimator = LossEstimator(fitter.training.truth.take(held_out_rows))
    trials = _cross_fit_candidates(candidates, fitter, fold_rows, estimator)
    shares = _choose_shares(trials, estimator, is_sampled)
    order = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
    return Selection([trials[index] for index in order], shares[order], is_sampled, rows[held_out_rows])


def _sample_rows(training: Training) -> Array:
    """Return the ascending row indices on which to compare the candidates, with groups kept whole."""
    truth = training.truth
    value_count = truth.y.size * len(training.weights)
    fraction = max(
        _SAMPLE_ROW_COUNT / len(truth),
        _SAMPLE_VALUE_COUNT / value_count,
        _SAMPLE_MINORITY_COUNT / max(_count_minority_labels(truth), 1),
    )
    fraction = min(fraction, max(_MAX_SAMPLE_VALUE_COUNT / value_count, _SAMPLE_ROW_COUNT / len(truth)))
    if fraction > 0.5:
        return np.arange(len(truth))
    return sample_groups(truth.get_resampling_codes(), fraction, truth.seed, min_group_count=10)


def _count_minority_labels(truth: Truth) -> float:
    """Return the number of labels outside each column's majority class; infinity for a regression."""
    if truth.task not in ("binary", "multiclass", "multilabel"):
        return np.inf
    positive_counts = truth.y.sum(axis=0)
    return float(np.minimum(positive_counts, len(truth) - positive_counts).sum())


def _cross_fit_candidates(
    candidates: list[Candidate], fitter: CandidateFitter, fold_rows: list[Array], estimator: LossEstimator
) -> list[Trial]:
    """Fit each candidate, and score its predictions of `fold_rows`, the held-out rows of each inner split."""
    folds = [fitter.training.take(rows) for rows in fold_rows]
    trials: list[Trial] = []
    for candidate in candidates:
        models = candidate.fit(fitter)
        if not models:
            continue
        fold_models = models[-len(folds) :]
        held_out = np.concatenate(
            [predict_model(model, fold.preds, fold.spread, fold.metadata) for model, fold in zip(fold_models, folds)]
        )
        estimate = estimator.estimate_loss(held_out)
        if candidate.needs_evidence:
            best = min((trial.estimate for trial in trials), key=lambda other: other.loss)
            if estimate.compute_z_score(best) > -_MIN_EVIDENCE:
                continue
        trials.append(Trial(candidate, models[0], held_out, estimate))
    return trials


def _choose_shares(trials: list[Trial], estimator: LossEstimator, is_sampled: bool) -> Array:
    """Return each trial's weight in the mixture."""
    options = _list_options(trials, estimator)
    mean = options[0]
    min_gains = _MIN_SAMPLE_GAINS if is_sampled else _MIN_GAINS
    eligible = []
    for option in options:
        if option.complexity > Complexity.WEIGHTED_MEAN and option.estimate.loss > mean.estimate.loss:
            continue
        if option.complexity in min_gains:
            simpler = [other.estimate for other in options if other.complexity < option.complexity]
            best_simpler = min(simpler, key=lambda estimate: estimate.loss)
            if option.estimate.compute_z_score(best_simpler) > -min_gains[option.complexity]:
                continue
        eligible.append(option)
    bandwidth = _SAMPLE_BANDWIDTH if is_sampled else _BANDWIDTH
    option_shares = compute_shares([option.estimate for option in eligible], bandwidth)
    return option_shares @ np.array([option.trial_weights for option in eligible])


def _list_options(trials: list[Trial], estimator: LossEstimator) -> list[_Option]:
    """Return each trial alone, then the boosted trees averaged with the best other trial, whose errors differ."""
    one_hot = np.eye(len(trials))
    options = [_Option(weights, trial.estimate, trial.candidate.complexity) for weights, trial in zip(one_hot, trials)]
    for index, trial in enumerate(trials):
        if trial.candidate.is_averaged_with_best:
            partner = np.argmin([simpler.estimate.loss for simpler in trials[:index]])
            estimate = estimator.estimate_loss((trial.held_out + trials[partner].held_out) / 2)
            options.append(_Option((one_hot[index] + one_hot[partner]) / 2, estimate, trial.candidate.complexity))
    return options
