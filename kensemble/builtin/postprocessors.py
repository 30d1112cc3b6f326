"""Post-processors that change a blend's form: rounding, normalized rows, class names and sorted quantiles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array, reduce_last_axis
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.labels import parse_quantile_levels
from kensemble._utils.notes import note
from kensemble.builtin.rounding import cast_integral_to_int, snap_to_levels
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import postprocessor
from kensemble.plugin.model import Model, Spread
from kensemble.plugin.traits import Scale
from kensemble.plugin.truth import Truth


@postprocessor(name="round", elementwise=True, scale=Scale.UNCHANGED)
def round_values(pred: Array, *, digits: int = 0) -> Array:
    """Round to `digits` decimals, halves to even. With `digits` of 0 or less, integers are written."""
    rounded = np.round(pred, digits)
    return cast_integral_to_int(rounded) if digits <= 0 else rounded


@postprocessor(rowwise=True, scale=Scale.UNCHANGED)
def normalize_rows(pred: Array) -> Array:
    """Scale each row to sum to 1. A row of zeros becomes uniform."""
    require_columns(pred, "normalize_rows")
    if pred.min(initial=0) < 0:
        raise KensembleError("postprocessor 'normalize_rows' got negative values. Use `softmax`, or `clip` them first.")
    totals = reduce_last_axis(np.add, pred)
    zero_rows = np.flatnonzero(totals == 0)
    note("rows of zeros that normalize_rows made uniform", len(zero_rows))
    totals[zero_rows] = 1
    normalized = pred / totals
    normalized[zero_rows] = 1 / pred.shape[1]
    return normalized


@postprocessor(rowwise=True, decides=True)
def argmax(pred: Array, columns: Sequence[str]) -> Array:
    """Write the name of each row's highest column; on a tie, the first."""
    require_columns(pred, "argmax")
    return np.array(list(columns) or range(pred.shape[1])).astype(str)[pred.argmax(axis=1)]


@postprocessor(rowwise=True, decides=True)
def topk(pred: Array, columns: Sequence[str], *, k: int = 5, separator: str = " ") -> Array:
    """Write the names of each row's `k` highest columns, highest first; on a tie, in column order."""
    require_columns(pred, "topk")
    if k < 1:
        raise KensembleError(f"postprocessor 'topk' needs `k` of 1 or more, not {k}.")
    names = pl.Series([str(name) for name in columns or range(pred.shape[1])])
    top_columns = np.argsort(-pred.astype(np.float64), axis=1, kind="stable")[:, :k]
    names_by_rank = pl.DataFrame({str(rank): names.gather(indices) for rank, indices in enumerate(top_columns.T)})
    return names_by_rank.select(pl.concat_str(pl.all(), separator=separator)).to_series().to_numpy()


@postprocessor(name="ordered", rowwise=True, scale=Scale.UNCHANGED)
def sort_quantiles(pred: Array, columns: Sequence[str], *, rising: list[str] | None = None) -> Array:
    """Sort each row so that quantiles do not cross, which never increases the pinball loss.

    `rising` lists the columns from lowest to highest. By default all are used, ordered by the quantile levels in
    their names or else by position.
    """
    if pred.ndim == 1 or pred.dtype.kind not in "fiu":
        raise KensembleError("postprocessor 'ordered' needs several columns of numbers.")
    if rising and (not set(rising) <= set(columns) or len(set(rising)) < len(rising)):
        choices = format_items(columns, 10)
        raise KensembleError(f"postprocessor 'ordered': `rising` must list some of {choices}, once each.")
    if rising:
        indices = np.array([columns.index(name) for name in rising])
    else:
        indices = np.argsort(parse_quantile_levels(columns) or range(pred.shape[1]))
    result = pred.copy()
    result[:, indices] = np.sort(pred.take(indices, axis=1), axis=1)
    note(
        "rows whose quantiles crossed and were sorted",
        np.count_nonzero(reduce_last_axis(np.logical_or, result != pred)),
    )
    return result


@postprocessor(elementwise=True, scale=Scale.UNCHANGED)
def clip_to_metric(pred: Array, *, low: float | None = None, high: float | None = None) -> Array:
    """Clip to the range that the metric clips to. It is added for metrics that declare `bounds`.

    With both bounds, a value more than half the range outside is on another scale, and is left for the output check.
    `high` applies to a single column only, since rows of class scores are rescaled and not clipped.
    """
    lower = -np.inf if low is None else low
    upper = np.inf if high is None else high
    margin = (upper - lower) / 2
    if pred.ndim > 1:
        upper = np.inf
    if pred.dtype.kind not in "fi" or (pred.min(initial=0) >= lower and pred.max(initial=0) <= upper):
        return pred
    clipped = np.clip(pred, lower, upper).astype(pred.dtype)
    result = np.where(np.abs(clipped - pred) <= margin, clipped, pred)
    note("values clipped to the metric's range", np.count_nonzero(result != pred))
    return result


@dataclass(frozen=True, eq=False)
class Snap(Model):
    values: tuple[Array, ...]  # each column's distinct labels, ascending

    def predict(self, preds: Array, spread: Spread) -> Array:
        columns = [snap_to_levels(levels, column) for levels, column in zip(self.values, np.atleast_2d(preds.T))]
        return np.stack(columns, axis=1).reshape(preds.shape)

    def describe(self) -> str:
        return f"snapped to {format_count(sum(map(len, self.values)), 'label value')}"


@postprocessor(learned=True, thread_safe=True, rowwise=True, scale=Scale.UNCHANGED)
def snap(pred: Array, truth: Truth) -> Model:
    """Move each prediction to the nearest value among its column's labels."""
    levels = [np.unique(column[~np.isnan(column)]) for column in np.atleast_2d(truth.y.T)]
    return Snap(tuple(map(cast_integral_to_int, levels)))


def require_columns(pred: Array, step_name: str) -> None:
    """Reject a blend with a single column."""
    if pred.ndim == 1 or pred.shape[1] == 1:
        raise KensembleError(
            f"postprocessor '{step_name}' needs a column for each class, but there is only one column."
        )
