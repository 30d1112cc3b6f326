"""Greedy selection with replacement (Caruana et al., 2004).

After `n` rounds the sources' votes sum to `n`. A round takes the step with the lowest loss, which comes from a Gram
matrix, from a quadratic approximation on large inputs, or from the metric itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.threads import limit_blas_threads
from kensemble.builtin.search.library import SourceLibrary
from kensemble.builtin.search.squares import GramLoss, create_gram_loss
from kensemble.builtin.search.weights import has_shared_weights, keep_registry_weights
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import combiner
from kensemble.plugin.model import Model, Training, WeightedMean, fit_per_target
from kensemble.plugin.traits import MetricInput, Scale

_RELATIVE_TOLERANCE = 1e-13  # a smaller gain is rounding error
# With this many labels, a quadratic approximation is accurate enough to choose steps without the metric.
_MIN_APPROXIMATED_VALUE_COUNT = 100_000
# Steps shrink as rounds pass, so what is computed in round n is reused until round n times one of these factors.
_APPROXIMATION_LIFETIME = 3.2
_SHORTLIST_LIFETIME = 1.5
_MIN_WORKING_SET_VALUE_COUNT = 1_000_000  # of all sources together; with fewer, every step is scored
_MIN_WORKING_SET_SIZE = 8


@combiner(
    learned=True,
    thread_safe=True,
    weighted=False,
    weighted_mean=has_shared_weights,
    missing_labels=has_shared_weights,
    rowwise=True,
    scale_invariant=False,
    scale=Scale.UNCHANGED,
)
def greedy(
    training: Training,
    *,
    rounds: int = 100,
    bags: int = 1,
    fraction: float = 0.5,
    negative: bool = False,
    seed: int | None = None,
    per_target: bool = False,
) -> Model:
    """Each round, add the source that helps most, repeats allowed; keep the best round.

    With several `bags`, each selects from a random `fraction` of the sources, and their weights are averaged.
    With `negative`, a round may step away from a source. `seed` is by default the folds' seed.
    """
    if min(rounds, bags) < 1 or not 0 < fraction <= 1 or (seed or 0) < 0:
        raise KensembleError("greedy needs `rounds` and `bags` of 1 or more, `fraction` in (0, 1] and `seed` from 0.")
    rng = np.random.default_rng(training.truth.seed if seed is None else seed)
    source_count = len(training.weights)
    bag_size = source_count if bags == 1 else max(round(fraction * source_count), 1)
    signs = (1, -1) if negative else (1,)
    step_sets = [_Steps(np.sort(rng.choice(source_count, bag_size, replace=False)), signs) for _ in range(bags)]
    clip = negative and training.truth.metric.traits.takes is MetricInput.PROBABILITIES
    return fit_per_target(partial(_fit_bags, step_sets=step_sets, round_count=rounds, clip=clip), training, per_target)


@dataclass(frozen=True, eq=False)
class _Steps:
    """The steps that a round may take: toward each of `sources`, and then away from each if `signs` has -1."""

    sources: Array
    signs: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.signs) * len(self.sources)

    def __getitem__(self, index: int) -> tuple[int, int]:
        """Return the sign and the source of a step."""
        return self.signs[index // len(self.sources)], int(self.sources[index % len(self.sources)])


class _Selection(NamedTuple):
    votes: Array  # (sources,)
    loss: float


@dataclass(frozen=True, eq=False)
class _QuadraticLoss:
    """The second-order approximation of the loss around the weights `center`, minus the loss there."""

    center: Array
    gradient: Array
    hessian: Array

    def compute_step_losses(self, weights: Array, step: float) -> Array:
        """Return the loss of `(1 - step) * weights + step * source` for each source, shaped (sources,)."""
        offset = (1 - step) * weights - self.center
        gradient_change = self.hessian @ offset
        offset_loss = offset @ (self.gradient + gradient_change / 2)
        return offset_loss + step * (self.gradient + gradient_change) + step**2 / 2 * self.hessian.diagonal()


@limit_blas_threads()
def _fit_bags(training: Training, step_sets: list[_Steps], round_count: int, clip: bool) -> WeightedMean:
    library = SourceLibrary(training)
    gram_loss = None if clip else create_gram_loss(training)
    selections = [_select_sources(library, gram_loss, steps, round_count, clip) for steps in step_sets]
    bag_votes = [selection.votes for selection in selections if selection.loss < np.inf]
    if not bag_votes:
        return keep_registry_weights(training)
    if len(bag_votes) == 1:
        return WeightedMean(bag_votes[0], clip)
    return WeightedMean(np.mean([votes / votes.sum() for votes in bag_votes], axis=0), clip)


def _select_sources(
    library: SourceLibrary, gram_loss: GramLoss | None, steps: _Steps, round_count: int, clip: bool
) -> _Selection:
    """Return the best round of one bag; its loss is infinite if no source has a score."""
    votes = np.zeros(len(library))
    if gram_loss is None:
        source, loss = library.find_best_source(steps.sources)
    else:
        losses = _compute_model_losses(gram_loss, _Steps(steps.sources, (1,)), votes, 0)
        source, loss = int(steps.sources[losses.argmin()]), float(losses.min())
    votes[source] = 1
    first = _Selection(votes, loss)
    if loss == np.inf:
        return first
    rounds = range(1, round_count)
    if gram_loss is not None:
        return _run_rounds(partial(_compute_model_losses, gram_loss, steps), steps, first, rounds)[0]
    if library.is_differentiable and library.truth.y.size >= _MIN_APPROXIMATED_VALUE_COUNT and not clip:
        selection = _select_by_approximation(library, steps, first, round_count)
        if selection is not None:
            return selection
    scorer = _StepScorer(library, steps, source, clip)
    return _run_rounds(scorer.compute_losses, steps, first, rounds, scorer.take_step)[0]


def _run_rounds(
    compute_losses: Callable[[Array, int], Array],
    steps: _Steps,
    start: _Selection,
    rounds: range,
    on_step: Callable[[int, int], None] | None = None,
) -> tuple[_Selection, Array]:
    """Return the best selection, which may be `start`, and the votes after the last round.

    `compute_losses(votes, vote_count)` returns the loss of each of `steps`; `on_step(step, vote_count)` gets the best.
    """
    best = start
    votes = start.votes
    for vote_count in rounds:
        losses = compute_losses(votes, vote_count)
        step = int(losses.argmin())
        sign, source = steps[step]
        if on_step is not None:
            on_step(step, vote_count)
        votes = _rescale_for_step(votes, vote_count, sign).copy()
        votes[source] += sign
        loss = float(losses[step])
        if loss + _RELATIVE_TOLERANCE * abs(loss) < best.loss:
            best = _Selection(votes, loss)
    return best, votes


def _rescale_for_step(total: Array, vote_count: int, sign: int) -> Array:
    """A step away takes one vote from a source and adds two to the blend, so both kinds of step add one in all."""
    return total if sign > 0 else total * ((vote_count + 2) / vote_count)


def _compute_model_losses(model: GramLoss | _QuadraticLoss, steps: _Steps, votes: Array, vote_count: int) -> Array:
    weights = votes / max(vote_count, 1)
    losses = np.concatenate(
        [model.compute_step_losses(weights, sign / (vote_count + 1))[steps.sources] for sign in steps.signs]
    )
    return np.where(np.isnan(losses), np.inf, losses)


def _select_by_approximation(
    library: SourceLibrary, steps: _Steps, first: _Selection, round_count: int
) -> _Selection | None:
    """Run each series of rounds on a new approximation, and score only its best round with the metric.

    Return None if the loss is not smooth at one of the blends.
    """
    best = first
    votes = first.votes
    vote_count = 1
    blend = library.compute_blend(votes)
    while vote_count < round_count:
        derivatives = library.compute_derivatives(blend)
        if derivatives is None:
            return None
        compute_losses = partial(_compute_model_losses, _QuadraticLoss(votes / vote_count, *derivatives), steps)
        rounds = range(vote_count, min(ceil(_APPROXIMATION_LIFETIME * vote_count), round_count))
        candidate, votes = _run_rounds(compute_losses, steps, _Selection(votes, np.inf), rounds)
        blend = library.compute_blend(candidate.votes)
        loss = library.truth.loss(blend)
        if loss + _RELATIVE_TOLERANCE * abs(loss) < best.loss:
            best = _Selection(candidate.votes, loss)
        vote_count = rounds.stop
        if candidate.votes is not votes and vote_count < round_count:
            blend = library.compute_blend(votes)
    return best


class _StepScorer:
    """Score steps with the metric: all of them on small inputs, and otherwise a shortlist."""

    def __init__(self, library: SourceLibrary, steps: _Steps, first_source: int, clip: bool) -> None:
        self._library = library
        self._steps = steps
        self._clip = clip
        self._total = library.get_source(first_source).astype(float)  # the sum of the sources times their votes
        self._approximation: _QuadraticLoss | None = None
        self._working_set = np.arange(len(steps))
        self._expiry_round = 0.0

    def compute_losses(self, votes: Array, vote_count: int) -> Array:
        """Return the loss of each step; infinity for one that is not on the shortlist."""
        if self._library.is_differentiable:
            return self._score_steps(self._shortlist_by_derivatives(votes, vote_count), vote_count)
        if vote_count < self._expiry_round:
            return self._score_steps(self._working_set, vote_count)
        losses = self._score_steps(np.arange(len(self._steps)), vote_count)
        if len(self._steps) * self._total.size >= _MIN_WORKING_SET_VALUE_COUNT:
            # Until the next full scan, only the best steps and those of the selected sources are scored.
            is_kept = np.tile(votes[self._steps.sources] != 0, len(self._steps.signs))
            is_kept[np.argsort(losses, kind="stable")[:_MIN_WORKING_SET_SIZE]] = True
            self._working_set = np.flatnonzero(is_kept)
            self._expiry_round = _SHORTLIST_LIFETIME * vote_count
        return losses

    def take_step(self, step: int, vote_count: int) -> None:
        self._total = self._compute_total_after(step, vote_count)

    def _compute_total_after(self, step: int, vote_count: int) -> Array:
        sign, source = self._steps[step]
        operation = np.add if sign > 0 else np.subtract
        return operation(_rescale_for_step(self._total, vote_count, sign), self._library.get_source(source))

    def _score_steps(self, shortlist: Array, vote_count: int) -> Array:
        losses = np.full(len(self._steps), np.inf)
        for step in shortlist.tolist():
            blend = self._compute_total_after(step, vote_count)
            blend /= vote_count + 1
            losses[step] = self._library.truth.loss(np.clip(blend, 0, 1, out=blend) if self._clip else blend)
        return losses

    def _shortlist_by_derivatives(self, votes: Array, vote_count: int) -> Array:
        all_steps = np.arange(len(self._steps))
        # The first steps are too long to approximate well, so their shortlists are longer.
        length = max(2, len(all_steps) // (vote_count + 1))
        if length >= len(all_steps):
            return all_steps
        if self._approximation is None or vote_count >= self._expiry_round:
            derivatives = self._library.compute_derivatives(self._total / vote_count)
            if derivatives is None:
                return all_steps
            self._approximation = _QuadraticLoss(votes / vote_count, *derivatives)
            self._expiry_round = _SHORTLIST_LIFETIME * vote_count
        losses = _compute_model_losses(self._approximation, self._steps, votes, vote_count)
        order = np.argsort(losses, kind="stable")
        return order[:length] if losses[order[0]] < losses[order[-1]] else order
