"""A projected Newton method for a penalized `Problem`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.linear.design import Task
from kensemble.builtin.linear.losses import LogisticLoss, SoftmaxLoss
from kensemble.builtin.linear.problem import Evaluation, Problem
from kensemble.builtin.linear.quadratic import minimize_quadratic

# A penalty strength: one number, or one for each coefficient, which is the same for all sources.
Strength = float | Array

_MAX_ITERATIONS = 100
_MAX_STEP_HALVINGS = 30
_MAX_MODEL_ERROR = 0.15  # the Hessian is recomputed when the actual decrease differs this much from the predicted one
_INITIAL_ROWS_PER_COEFFICIENT = 32
_SAMPLE_GROWTH = 1.5


@dataclass(frozen=True, eq=False)
class QuadraticModel:
    """The second-order approximation of the unpenalized loss around `coefficients`."""

    coefficients: Array
    gradient: Array
    hessian: Array


@dataclass(frozen=True, eq=False)
class Regularizer:
    """The penalty and the constraints.

    The first `len(prior)` coefficients are source weights, which are shrunk toward the proportions of `prior`. The
    others, except the intercepts, are shrunk toward 0. Penalties are relative to `curvature`, so a strength means the
    same in any units.
    """

    prior: Array  # (sources,); 0 excludes a source
    curvature: Array  # (size,), the positive Hessian diagonal at `start`
    intercept_slice: slice
    allow_negative: bool
    start: Array  # (size,)
    anchor: Array  # (size,), the strengths of an additional L2 penalty toward `start`

    @cached_property
    def matrix(self) -> Array:
        """The Hessian `(size, size)` of the penalty at strength 1."""
        matrix = np.diag(self.curvature)
        matrix[self.intercept_slice] = 0
        source_count = len(self.prior)
        if source_count:
            shares = self.prior / self.prior.sum()
            # The Gram matrix of the map from weights to `weights - shares * weights.sum()`.
            gram = np.eye(source_count) - shares - shares[:, None] + shares @ shares
            matrix[:source_count, :source_count] = np.median(self.curvature[:source_count][shares > 0]) * gram
        return matrix

    @cached_property
    def _penalized_indices(self) -> Array:
        """The indices of all coefficients but the intercepts and the weights of excluded sources."""
        is_penalized = np.ones(len(self.start), bool)
        is_penalized[: len(self.prior)] = self.prior > 0
        is_penalized[self.intercept_slice] = False
        return np.flatnonzero(is_penalized)

    def exclude_source(self, source_index: int) -> "Regularizer":
        prior = self.prior.copy()
        prior[source_index] = 0
        return replace(self, prior=prior)

    def compute_penalty(self, coefficients: Array, strength: Strength) -> float:
        anchor_penalty = self.anchor @ (coefficients - self.start) ** 2
        return float((strength * coefficients) @ self.matrix @ coefficients + anchor_penalty) / 2

    def minimize_model(self, model: QuadraticModel, strength: Strength) -> Array:
        """Return the feasible coefficients that minimize `model` plus the penalty."""
        return self.minimize_model_path(model, [strength])[0]

    def minimize_model_path(self, model: QuadraticModel, strengths: Sequence[Strength]) -> Array:
        """Return `minimize_model` for each of `strengths`, shaped (strengths, size)."""
        hessian = model.hessian + np.diag(self.anchor)
        linear_term = model.hessian @ model.coefficients - model.gradient + self.anchor * self.start
        intercepts = self.intercept_slice
        penalized = self._penalized_indices
        # The intercepts are neither penalized nor bounded, so they are eliminated once for all strengths.
        coupling = hessian[intercepts].take(penalized, axis=1)
        elimination = np.linalg.solve(
            hessian[intercepts, intercepts], np.column_stack([coupling, linear_term[intercepts]])
        )
        correction = coupling.T @ elimination
        reduced_hessian = hessian.take(penalized, axis=0).take(penalized, axis=1) - correction[:, :-1]
        # Rounding must not cancel the anchor of a term that is constant on the fitted rows.
        np.fill_diagonal(reduced_hessian, np.maximum(reduced_hessian.diagonal(), self.anchor[penalized]))
        reduced_linear_term = linear_term[penalized] - correction[:, -1]
        penalty = self.matrix.take(penalized, axis=0).take(penalized, axis=1)
        is_bounded = penalized < (0 if self.allow_negative else len(self.prior))

        path = np.zeros((len(strengths), len(linear_term)))
        solution = model.coefficients[penalized]
        for coefficients, strength in zip(path, strengths):
            penalized_hessian = reduced_hessian + penalty * (
                strength[penalized] if isinstance(strength, np.ndarray) else strength
            )
            solution = minimize_quadratic(penalized_hessian, reduced_linear_term, is_bounded, solution)
            coefficients[penalized] = solution
        path[:, intercepts] = elimination[:, -1] - path[:, penalized] @ elimination[:, :-1].T
        return path

    def predict_decrease(self, model: QuadraticModel, strength: Strength, coefficients: Array) -> float:
        """Return the decrease in penalized loss that `model` predicts for moving to `coefficients`."""
        step = coefficients - model.coefficients
        penalty_change = self.compute_penalty(coefficients, strength)
        penalty_change -= self.compute_penalty(model.coefficients, strength)
        return -float(model.gradient @ step + step @ model.hessian @ step / 2 + penalty_change)


class NewtonSolver:
    """Minimize a penalized problem, reusing the Hessian for as long as it predicts the loss."""

    def __init__(self, problem: Problem, regularizer: Regularizer, point: Evaluation, hessian: Array) -> None:
        self.problem = problem
        self.regularizer = regularizer
        self.point = point  # the last accepted evaluation
        self.hessian = hessian
        self._rows_per_coefficient: float = _INITIAL_ROWS_PER_COEFFICIENT

    @property
    def model(self) -> QuadraticModel:
        return QuadraticModel(self.point.coefficients, self.point.gradient, self.hessian)

    def minimize(self, strength: Strength, tolerance: float) -> Task[Array]:
        """Return the minimum. The last step is the first that predicts a relative decrease below `tolerance`."""
        for _ in range(_MAX_ITERATIONS):
            objective = self._compute_objective(self.point, strength)
            target = self.regularizer.minimize_model(self.model, strength)
            predicted_decrease = self.regularizer.predict_decrease(self.model, strength, target)
            if predicted_decrease <= tolerance * abs(objective):
                return target
            point = yield from self._search_line(target, strength, objective)
            if point is None:
                break
            model_error = abs((objective - self._compute_objective(point, strength)) / predicted_decrease - 1)
            if model_error > _MAX_MODEL_ERROR:
                self._rows_per_coefficient *= _SAMPLE_GROWTH
                self.hessian = yield from self.problem.estimate_hessian(point, self._rows_per_coefficient)
            else:
                self.hessian = _update_bfgs(self.hessian, self.point, point)
            self.point = point
        return self.point.coefficients

    def _search_line(self, target: Array, strength: Strength, objective: float) -> Task[Evaluation | None]:
        """Halve the step to `target` until the penalized loss is below `objective`; return None if it never is."""
        for _ in range(_MAX_STEP_HALVINGS):
            point = yield from self.problem.evaluate(target)
            if self._compute_objective(point, strength) < objective:
                return point
            target = (target + self.point.coefficients) / 2
        return None

    def _compute_objective(self, point: Evaluation, strength: Strength) -> float:
        return point.value + self.regularizer.compute_penalty(point.coefficients, strength)


def create_solver(
    problem: Problem, start: Array, prior: Array, allow_negative: bool, guess: Array | None = None
) -> Task[NewtonSolver]:
    """Return a solver at `start`, or at `guess` if its loss is lower. The Hessian at `start` scales the penalties."""
    point = yield from problem.evaluate(start if guess is None else guess)
    sample = yield from problem.draw_sample(point, _INITIAL_ROWS_PER_COEFFICIENT)
    hessian = sample.compute_hessian(start)
    curvature = hessian.diagonal().copy()
    if guess is not None:
        guess_loss, start_loss = sample.compute_loss(sample.compute_scores(np.array([guess, start])))
        if guess_loss < start_loss:
            hessian = sample.compute_hessian(guess)
        else:
            point = yield from problem.evaluate(start)
    # A constant term has no curvature of its own to scale its penalty by.
    is_constant = curvature <= 0
    shared = curvature[: problem.design.shared_count]
    is_constant[: len(shared)] = shared <= 1e-12 * np.median(shared[: len(prior) or None])
    curvature[is_constant] = curvature.max() or 1
    # The anchor keeps coefficients finite on separable data and for absent classes.
    is_classification = isinstance(problem.loss, LogisticLoss | SoftmaxLoss)
    anchor = curvature * (0.01 / problem.row_count if is_classification else 1e-12)
    regularizer = Regularizer(prior, curvature, problem.design.intercept_slice, allow_negative, start, anchor)
    return NewtonSolver(problem, regularizer, point, hessian)


def _update_bfgs(hessian: Array, before: Evaluation, after: Evaluation) -> Array:
    """Correct `hessian` along the last step with the observed change of the gradient."""
    step = after.coefficients - before.coefficients
    observed = after.gradient - before.gradient
    predicted = hessian @ step
    observed_curvature = step @ observed
    predicted_curvature = step @ predicted
    # A large mismatch after an accurate step is rounding error, in a direction that the penalty determines.
    if not predicted_curvature / 2 < observed_curvature < 2 * predicted_curvature:
        return hessian
    correction = np.outer(observed, observed / observed_curvature) - np.outer(
        predicted, predicted / predicted_curvature
    )
    return hessian + correction
