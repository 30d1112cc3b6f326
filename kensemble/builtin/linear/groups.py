"""Coefficients for each group of rows, shrunk toward the overall ones.

The groups' deviations have a Gaussian prior, whose precision maximizes their marginal likelihood (empirical Bayes).
Groups that do not differ by more than noise therefore keep the overall coefficients.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.linear.design import Task
from kensemble.builtin.linear.problem import Evaluation, Problem
from kensemble.builtin.linear.solver import NewtonSolver

_PRIOR_ROW_COUNTS = 10 ** np.arange(-2, 7.1, 0.25)  # the prior's precision, in units of one row's curvature
_INTERCEPT_RATIOS = (1e-4, 1e-2, 1.0, 1e2)  # the intercepts' precision, relative to that of the weights
_MIN_LOG_EVIDENCE = 3.0
_MAX_EVIDENCE_GROUP_COUNT = 200
_ROWS_PER_COEFFICIENT = 64
_TOLERANCE = 1e-4


def fit_group_coefficients(solver: NewtonSolver, minimum: Array, groups: Sequence[Array]) -> list[Array]:
    """Return coefficients for each of `groups`, which are disjoint ascending rows; none if the groups do not differ.

    `minimum` is the result of `solver` on all rows. The prior replaces its penalty, which would keep the groups from
    differing wherever equal weights are best overall.
    """
    precision = _choose_precision(solver, minimum, groups)
    if precision is None:
        return []
    regularizer = replace(solver.regularizer, start=minimum, anchor=precision)

    def fit_group(problem: Problem) -> Task[Array]:
        point, hessian = yield from _expand_loss(problem, minimum)
        return (yield from NewtonSolver(problem, regularizer, point, hessian).minimize(0, _TOLERANCE))

    fits = []
    for rows in groups:
        problem = _select_rows(solver.problem, rows)
        fits += problem.design.run_tasks([fit_group(problem)])
    return fits


def _choose_precision(solver: NewtonSolver, minimum: Array, groups: Sequence[Array]) -> Array | None:
    """Return the prior precision `(size,)` of the deviations, or None if there is no evidence of any."""
    design = solver.problem.design
    (overall,) = design.run_tasks([solver.problem.evaluate(minimum)])
    row_curvature = solver.regularizer.curvature / solver.problem.row_count
    source_count = len(solver.regularizer.prior)
    row_curvature[:source_count] = np.median(row_curvature[:source_count])
    shapes = np.tile(row_curvature, (len(_INTERCEPT_RATIOS), 1))
    shapes[:, design.intercept_slice] *= np.array(_INTERCEPT_RATIOS)[:, None]

    largest_groups = sorted(groups, key=len, reverse=True)[:_MAX_EVIDENCE_GROUP_COUNT]
    log_evidence = _compute_log_evidence(solver.problem, overall, largest_groups, shapes)
    if log_evidence.max() >= _MIN_LOG_EVIDENCE:
        # With heavy-tailed gradients even random groups seem to differ, so their evidence is subtracted.
        shuffled_rows = np.random.default_rng(0).permutation(np.concatenate(groups))
        random_groups = np.split(shuffled_rows, np.cumsum([len(rows) for rows in largest_groups]))[:-1]
        log_evidence -= np.maximum(
            _compute_log_evidence(solver.problem, overall, map(np.sort, random_groups), shapes), 0
        )
    if not log_evidence.max() >= _MIN_LOG_EVIDENCE:
        return None
    shape_index, count_index = np.unravel_index(log_evidence.argmax(), log_evidence.shape)
    return shapes[shape_index] * _PRIOR_ROW_COUNTS[count_index]


def _compute_log_evidence(problem: Problem, overall: Evaluation, groups: Iterable[Array], shapes: Array) -> Array:
    """Return the log Bayes factor, against no deviations, of each precision `shapes[i] * _PRIOR_ROW_COUNTS[j]`."""
    scales = shapes**-0.5
    log_evidence = np.zeros((len(shapes), len(_PRIOR_ROW_COUNTS)))
    for rows in groups:
        group_problem = _select_rows(problem, rows)
        ((point, hessian),) = group_problem.design.run_tasks([_expand_loss(group_problem, overall.coefficients)])
        # The overall gradient balances the penalty and the constraints, and is no evidence about a group.
        share = problem.weights[:, rows].mean(axis=0).sum() / problem.row_count
        gradient = point.gradient - share * overall.gradient
        eigenvalues, eigenvectors = np.linalg.eigh(hessian * scales[:, :, None] * scales[:, None])
        eigenvalues = np.maximum(eigenvalues, 0)[:, None]
        projections = (gradient * scales)[:, None] @ eigenvectors
        fit_gain = projections**2 / (eigenvalues + _PRIOR_ROW_COUNTS[:, None]) / overall.dispersion
        log_evidence += (fit_gain - np.log1p(eigenvalues / _PRIOR_ROW_COUNTS[:, None])).sum(axis=2) / 2
    return log_evidence


def _select_rows(problem: Problem, rows: Array) -> Problem:
    return replace(problem, design=problem.design.take(rows), row_count=len(rows))


def _expand_loss(problem: Problem, coefficients: Array) -> Task[tuple[Evaluation, Array]]:
    point = yield from problem.evaluate(coefficients)
    return point, (yield from problem.estimate_hessian(point, _ROWS_PER_COEFFICIENT))
