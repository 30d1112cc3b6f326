"""Forward selection of sources: the order in which to add them, within a budget."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from kensemble._utils.arrays import Array
from kensemble._utils.notes import suppress_notes
from kensemble.builtin.linear.model import Terms
from kensemble.builtin.spaces import apply_link, get_metric_link
from kensemble.exceptions import KensembleError
from kensemble.pipeline.fit import Recipe, fit_pipeline, predict_training
from kensemble.plugin.folds import renumber_codes, sample_groups
from kensemble.plugin.model import Training
from kensemble.plugin.step import Step
from kensemble.plugin.truth import Truth

_MAX_SCORED_ROW_COUNT = 20_000
_MAX_APPROXIMATED_VALUE_COUNT = 200_000  # rows times columns
_SHORTLIST_SIZE = 16
_RELATIVE_RIDGE = 1e-7  # makes the Hessian of identical sources positive definite

SubsetLoss = Callable[[list[int]], float]  # maps indices of a training's sources to the loss of their blend


@dataclass(frozen=True, eq=False)
class SourceSelector:
    """Selects sources by name. A source that serves several segments is counted, and paid for, once."""

    names: Mapping[str, tuple[str, ...]]  # each segment's sources
    losses: Mapping[str, SubsetLoss]  # by segment
    costs: Mapping[str, float]

    @classmethod
    def from_trainings(
        cls, recipe: Recipe, linear: Step, trainings: Mapping[str, Training], costs: Mapping[str, float]
    ) -> "SourceSelector":
        """Create a selector that reads only the labels of `trainings`; `linear` is the built-in combiner."""
        names = {segment: training.names for segment, training in trainings.items()}
        losses = {segment: _create_subset_loss(recipe, linear, training) for segment, training in trainings.items()}
        return cls(names, losses, costs)

    def order_sources(self, max_count: int, max_cost: float) -> list[str]:
        """Return at most `max_count` sources that cost at most `max_cost` together; each prefix is a selection."""
        orders = [self._select_forward(max_count, max_cost, per_cost=False)]
        if sum(self.costs.values()) > max_cost:  # several cheap sources may beat the best one
            orders.append(self._select_forward(max_count, max_cost, per_cost=True))
        orders = [order for order in orders if not self._find_uncovered_segments(order)]
        if not orders:
            raise KensembleError("found no subset within the limits that has a source for every segment; raise them")
        return min(orders, key=lambda order: self._compute_loss(order, self.names))

    def _find_uncovered_segments(self, selected: Sequence[str]) -> list[str]:
        return [segment for segment, names in self.names.items() if set(selected).isdisjoint(names)]

    def _compute_loss(self, selected: Sequence[str], segments: Iterable[str]) -> float:
        loss = 0.0
        for segment in segments:
            names = self.names[segment]
            loss += self.losses[segment](sorted(names.index(name) for name in selected if name in names))
        return loss

    def _select_forward(self, max_count: int, max_cost: float, per_cost: bool) -> list[str]:
        """Add the source with the largest gain, or with `per_cost` the largest gain per unit of cost, repeatedly."""
        selected: list[str] = []
        ranking = list(self.costs)
        while len(selected) < max_count:
            selected_costs = [self.costs[name] for name in selected]
            ranking = [name for name in ranking if is_within_budget([*selected_costs, self.costs[name]], max_cost)]
            uncovered = self._find_uncovered_segments(selected)[:1]
            if uncovered:
                candidates = [name for name in ranking if name in self.names[uncovered[0]]]
            else:
                # Gains change slowly as the blend grows, so all sources are scored only when its size doubles.
                is_power_of_two = len(selected).bit_count() == 1
                candidates = ranking if is_power_of_two else ranking[:_SHORTLIST_SIZE]
            if not candidates:
                break
            losses = np.array([self._compute_loss([*selected, name], uncovered or self.names) for name in candidates])
            if per_cost:
                baseline = losses.max() if uncovered else self._compute_loss(selected, self.names)
                costs = np.maximum([self.costs[name] for name in candidates], max_cost * 1e-9 or 1.0)
                with np.errstate(invalid="ignore"):
                    losses = np.minimum(losses - baseline, 0) / costs + np.maximum(losses - baseline, 0)
            best, *others = [candidates[index] for index in np.argsort(losses, kind="stable")]
            selected.append(best)
            ranking = [*others, *(name for name in ranking if name not in candidates)]
        return selected


def is_within_budget(costs: Iterable[float], max_cost: float) -> bool:
    """Return whether `costs` sum to at most `max_cost`, allowing for the rounding of decimals as in 0.1 + 0.2."""
    return math.fsum(costs) <= max_cost * (1 + 1e-12)


def _create_subset_loss(recipe: Recipe, linear: Step, training: Training) -> SubsetLoss:
    """Return a loss that is proportional to the number of rows, so that those of segments can be added."""
    if recipe.combine.is_learned and training.truth.task != "text":
        return _create_quadratic_loss(linear, recipe.adapt_training(training))

    sample = training.take(_sample_rows(training.truth, _MAX_SCORED_ROW_COUNT))
    sample = sample.detach()  # the other rows of its origin need no predictions

    def compute_loss(indices: list[int]) -> float:
        subset = sample.select_sources(indices)
        with suppress_notes():
            return len(training.truth) * sample.truth.loss(predict_training(fit_pipeline(recipe, subset), subset))

    return compute_loss


def _sample_rows(truth: Truth, max_row_count: int) -> Array:
    """Return about `max_row_count` ascending rows, in whole groups if the metric is computed per group."""
    codes = np.arange(len(truth)) if truth.per is None else renumber_codes(truth.per)
    return sample_groups(codes, max_row_count / len(truth), truth.seed)


def _create_quadratic_loss(linear: Step, training: Training) -> SubsetLoss:
    """Approximate the loss of a non-negative linear blend of any subset, to second order around the blend of all.

    One pass over the rows then serves every subset, where a learned combiner would need a fit for each.
    """
    row_count = len(training.truth)
    column_count = training.truth.y[0].size
    sample = training.take(_sample_rows(training.truth, _MAX_APPROXIMATED_VALUE_COUNT // column_count + 1000)).detach()
    truth = sample.truth
    link = get_metric_link(truth)
    with suppress_notes():
        blend = predict_training(fit_pipeline(Recipe(linear), sample), sample).reshape(len(truth), -1)
    terms = Terms.from_training(sample, link).compute_for_training(sample)  # (sources, rows, columns)
    scores = apply_link(link, blend)
    labels = truth.y.reshape(blend.shape)

    residuals = labels - blend if link in ("logit", "log") else apply_link(link, labels) - scores
    curvatures = {"logit": blend * (1 - blend), "log": blend}.get(link, np.ones_like(blend))
    if link == "log":  # a constant added to all of a row's scores changes no probability
        terms -= np.einsum("src,rc->sr", terms, blend)[:, :, None]
        scores = scores - (scores * blend).sum(axis=1, keepdims=True)
    weights = np.isfinite(labels) * (1.0 if truth.weight is None else truth.weight[:, None])
    if truth.column_weights is not None:
        weights = weights * truth.column_weights
    curvatures = curvatures * weights
    # Centering each column stands for its intercept.
    terms -= (np.einsum("src,rc->sc", terms, curvatures) / np.maximum(curvatures.sum(axis=0), 1e-300))[:, None]

    scale = row_count / len(truth)
    matrix = terms.reshape(len(terms), -1)
    gradient = scale * matrix @ (curvatures * scores + weights * np.nan_to_num(residuals)).ravel()
    matrix *= np.sqrt(curvatures).ravel()
    hessian = scale * (matrix @ matrix.T)
    hessian[np.diag_indices_from(hessian)] += _RELATIVE_RIDGE * hessian.diagonal() + 1e-12

    def compute_loss(indices: list[int]) -> float:
        factor = np.linalg.cholesky(hessian[np.ix_(indices, indices)])
        target = np.linalg.solve(factor, gradient[indices])
        coefficients, _ = nnls(factor.T, target, maxiter=30 * len(indices))
        return float(-coefficients @ gradient[indices])

    return compute_loss
