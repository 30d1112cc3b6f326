"""The built-in normalizers. With `form="groups"`, `x` has shape (groups, rows)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array, apply_row_scalars, reduce_last_axis, sum_rows
from kensemble._utils.notes import note
from kensemble._utils.ranks import rank_rows
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import normalizer, postprocessor
from kensemble.plugin.traits import Scale

_MAX_COLUMNWISE_GROUP_SIZE = 32  # numpy's reduction along shorter rows is slower than one pass per column


@normalizer(form="groups", rescales=True, scale=Scale.STANDARDIZED)
def zscore(x: Array) -> Array:
    """Subtract the mean and divide by the standard deviation (ddof 0). A constant group becomes zeros."""
    centered, mean, std = _center_groups(x)
    is_well_conditioned = (std > 1e-150) & (std < 1e150) & (np.abs(mean) < 64 * std)
    if not is_well_conditioned.all():
        # Subtracting the first value makes a constant group exactly 0 and avoids cancellation under a large offset.
        # Dividing by the maximum prevents overflow and underflow in the squares.
        groups = np.flatnonzero(~is_well_conditioned)
        centered[groups], _, std[groups] = _center_groups(divide_by_max(x[groups] - x[groups, :1]))
        note("constant groups that zscore set to 0", np.count_nonzero(std == 0))
        std[std == 0] = np.inf
    return apply_row_scalars(np.multiply, centered, 1 / std, out=centered)


def _center_groups(x: Array) -> tuple[Array, Array, Array]:
    """Return the centered values, and each group's mean and std with shape (groups, 1)."""
    mean = sum_rows(x) / x.shape[1]
    centered = apply_row_scalars(np.subtract, x, mean)
    return centered, mean, np.sqrt(sum_rows(centered, squared=True) / x.shape[1])


@normalizer(form="groups", robust=True, rescales=True, scale=Scale.RANK)
def rank(x: Array) -> Array:
    """Compute (rank - 1/2) / n with ties averaged, so that files of any length share a scale."""
    ranks = rank_rows(x)
    ranks -= 0.5
    ranks /= x.shape[1]
    return ranks


@normalizer(form="groups", robust=True, rescales=True, scale=Scale.STANDARDIZED)
def rankgauss(x: Array) -> Array:
    """Map the ranks to a standard normal distribution."""
    from scipy.special import ndtri

    return ndtri(rank(x))


@normalizer(form="groups", rescales=True, scale=Scale.STANDARDIZED)
def minmax(x: Array) -> Array:
    """Rescale to the range 0 to 1. A constant group becomes zeros."""
    minimum = _reduce_groups(np.minimum, x)
    span = _reduce_groups(np.maximum, x) - minimum
    note("constant groups that minmax set to 0", np.count_nonzero(span == 0))
    shifted = apply_row_scalars(np.subtract, x, minimum)
    return _divide_groups(shifted, span, out=shifted)


@normalizer(name="max", form="groups", rescales=True, scale=Scale.STANDARDIZED)
def divide_by_max(x: Array) -> Array:
    """Divide by the largest absolute value."""
    return _divide_groups(x, np.maximum(_reduce_groups(np.maximum, x), -_reduce_groups(np.minimum, x)))


@normalizer(form="groups", per="row", scale=Scale.PROBABILITY)
def softmax(x: Array, *, temperature: float = 1.0) -> Array:
    """Convert logits to probabilities that sum to 1: across a row's columns, unless `per` names a group."""
    if not temperature > 0:
        raise KensembleError(f"softmax needs a temperature above 0, not {temperature:g}")
    result = apply_row_scalars(np.subtract, x, _reduce_groups(np.maximum, x))
    if temperature != 1:
        result /= temperature
    np.exp(result, out=result)
    result /= sum_rows(result)
    return result


@normalizer(form="values", scale=Scale.LOGIT, inverse="sigmoid")
def logit(x: Array, *, eps: float = 1e-15) -> Array:
    """Convert probabilities to log-odds, after clipping them to `eps` from 0 and 1."""
    if x.min() < 0 or x.max() > 1:
        raise KensembleError(f"logit needs values from 0 to 1, not {x.min():g} to {x.max():g}")
    probabilities = x.clip(eps, 1 - eps)
    return np.log(probabilities / (1 - probabilities))


@postprocessor(elementwise=True, scale=Scale.PROBABILITY, inverse="logit")
@normalizer(form="values", scale=Scale.PROBABILITY, inverse="logit")
def sigmoid(x: Array) -> Array:
    """Convert log-odds to probabilities."""
    result = np.negative(x, dtype=np.float64)
    np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


@normalizer(form="values", scale=Scale.LOG, inverse="expm1")
def log1p(x: Array) -> Array:
    """Compute log(1 + x)."""
    if x.min() <= -1:
        raise KensembleError(f"log1p needs values above -1, not {x.min():g}")
    return np.log1p(x)


@postprocessor(elementwise=True, scale=Scale.LABEL, inverse="log1p")
@normalizer(form="values", scale=Scale.LABEL, inverse="log1p")
def expm1(x: Array) -> Array:
    """Compute exp(x) - 1, the inverse of log1p."""
    return np.expm1(x)


def _invert_power(options: Mapping[str, float]) -> dict[str, Any] | None:
    return {"use": "power", "p": 1 / options["p"]} if options["p"] else None


@normalizer(form="values", scale=Scale.POWER, inverse=_invert_power)
def power(x: Array, *, p: float = 2.0) -> Array:
    """Raise to the power `p`."""
    if x.min() < 0:
        raise KensembleError(f"power needs values of 0 or more, not {x.min():g}")
    return x**p


@postprocessor(elementwise=True, scale=Scale.UNCHANGED)
@normalizer(form="values", robust=True, scale=Scale.UNCHANGED)
def clip(x: Array, *, low: float | None = None, high: float | None = None) -> Array:
    """Limit the values to the range from `low` to `high`."""
    if low is None and high is None:
        raise KensembleError("clip needs low, high or both")
    if low is not None and high is not None and low > high:
        raise KensembleError(f"clip has low {low} above high {high}")
    return np.clip(x, low, high)


def _invert_scale(options: Mapping[str, float]) -> dict[str, Any] | None:
    factor = options["by"]
    return {"use": "scale", "by": 1 / factor, "shift": 0 - options["shift"] / factor} if factor else None


@postprocessor(elementwise=True, inverse=_invert_scale)
@normalizer(form="values", inverse=_invert_scale)
def scale(x: Array, *, by: float = 1.0, shift: float = 0.0) -> Array:
    """Multiply by `by`, then add `shift`."""
    return x * by + shift


def _reduce_groups(operation: np.ufunc, x: Array) -> Array:
    """Return each group's minimum or maximum, shaped (groups, 1). Adding 0.0 converts -0.0 to 0.0."""
    if x.shape[1] <= _MAX_COLUMNWISE_GROUP_SIZE:
        return reduce_last_axis(operation, x) + 0.0
    return operation.reduce(x, axis=1, keepdims=True) + 0.0


def _divide_groups(x: Array, divisors: Array, out: Array | None = None) -> Array:
    """Divide each group by its divisor; a divisor of 0 gives zeros."""
    return apply_row_scalars(np.divide, x, np.where(divisors == 0, np.inf, divisors), out=out)
