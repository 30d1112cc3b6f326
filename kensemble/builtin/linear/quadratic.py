"""Convex quadratic minimization with non-negativity constraints."""

import numpy as np

from kensemble._utils.arrays import Array

_MAX_STALLED_PIVOTS = 5


def minimize_quadratic(hessian: Array, linear_term: Array, is_bounded: Array, guess: Array) -> Array:
    """Minimize `x @ hessian @ x / 2 - linear_term @ x` subject to `x[is_bounded] >= 0`.

    Uses block principal pivoting, starting from the positive entries of `guess`.
    """
    size = len(linear_term)
    scale = hessian.diagonal() ** -0.5
    hessian = hessian * scale * scale[:, None]
    hessian.flat[:: size + 1] += 1e-12
    linear_term = linear_term * scale
    tolerance = 1e-11 * np.abs(linear_term).max()
    is_free = ~is_bounded | (guess > 0)
    fewest_violations = size + 1
    stalled_pivots = 0
    for _ in range(10 * size):
        free = is_free.nonzero()[0]
        solution = np.zeros(size)
        solution[free] = np.linalg.solve(hessian.take(free, 0).take(free, 1), linear_term[free])
        slack = np.where(is_free, solution, hessian @ solution - linear_term)
        violations = (is_bounded & (slack < -tolerance)).nonzero()[0]
        if len(violations) == 0:
            break
        stalled_pivots = 0 if len(violations) < fewest_violations else stalled_pivots + 1
        fewest_violations = min(fewest_violations, len(violations))
        # Pivoting on all violations can cycle; pivoting on the last one cannot.
        is_free[violations if stalled_pivots < _MAX_STALLED_PIVOTS else violations[-1]] ^= True
    return np.maximum(solution, 0, out=solution, where=is_bounded) * scale
