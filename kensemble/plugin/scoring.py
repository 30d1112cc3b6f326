"""Apply a metric: to all rows or to each group, with column weights, and without the missing labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from kensemble._utils.arrays import Array, is_all_finite, make_read_only
from kensemble._utils.formatting import format_items, suggest_choice
from kensemble._utils.ranks import argsort_stable
from kensemble.exceptions import KensembleError, PluginError
from kensemble.plugin.metadata import Metadata
from kensemble.plugin.step import Step
from kensemble.plugin.traits import Aggregate, MetricInput

Task = Literal["binary", "regression", "multiclass", "multilabel", "multitarget", "text"]
TASK_OF_ONE_COLUMN: Mapping[Task, Task] = {"multiclass": "binary", "multilabel": "binary", "multitarget": "regression"}


def is_scale_invariant(metric: Step) -> bool:
    """Return whether shifting the predictions, or multiplying them by a positive number, keeps the score."""
    return metric.traits.takes is MetricInput.ORDER or bool(metric.traits.scale_invariant)


def call_metric(metric: Step, y: Array, pred: Array, weight: Array | None, **context: Any) -> float:
    """Call the metric's function on read-only arrays, and check that it returns one number."""
    if weight is not None:
        if "weight" not in metric.plugin.parameters:
            raise KensembleError(
                f"{metric.title} cannot use the sample weights: give its function a `weight` parameter, or drop them."
            )
        context["weight"] = weight
    result = metric(make_read_only(y), make_read_only(pred), **context)
    try:
        return float(result)
    except (TypeError, ValueError):
        raise PluginError(f"{metric.title} returned {type(result).__name__}, not one number.") from None


def select_metric_column(metric: Step, index: int, column_count: int) -> Step:
    """Return `metric` for one column: an option that lists a value for each column keeps the one at `index`."""
    options = {
        name: value[index] if isinstance(value, list | tuple) and len(value) == column_count else value
        for name, value in metric.options.items()
    }
    return replace(metric, options=options, column_weights=None)


def aggregate_scores(aggregate: Aggregate, scores: Array, weights: Array) -> float:
    """Reduce the groups' `scores` to one; a group with weight 0 is left out."""
    total_weight = weights.sum()
    if not total_weight:
        return np.nan
    if aggregate is Aggregate.MIN:
        return float(scores[weights > 0].min())
    if aggregate is Aggregate.MAX:
        return float(scores[weights > 0].max())
    mean = float(scores @ weights / total_weight)
    if aggregate is Aggregate.MEAN:
        return mean
    std = float(np.sqrt((scores - mean) ** 2 @ weights / total_weight))
    if aggregate is Aggregate.SHARPE:
        return mean / std if std > 1e-12 * abs(mean) else np.nan
    return mean - std if aggregate is Aggregate.MEAN_MINUS_STD else mean + std


class _Part(NamedTuple):
    """Labelled cells that the metric scores in one call."""

    rows: Array | slice
    column: Array | int | slice
    weight: float
    scorer: "Scorer"


@dataclass(frozen=True, eq=False)
class Scorer:
    """Score predictions that are shaped like `y`. `Truth` describes the fields."""

    metric: Step
    y: Array
    task: Task
    columns: tuple[str, ...]
    weight: Array | None
    metadata: Metadata
    group_codes: Array | None  # (rows,), from 0 to `group_count - 1`
    group_count: int  # the row count for a metric with `per: row`
    is_part: bool = False  # missing labels and column weights have been dealt with

    @cached_property
    def has_missing_labels(self) -> bool:
        return not is_all_finite(self.y)

    @property
    def is_columnwise(self) -> bool:
        """Whether the score is the mean of the scores of the columns."""
        traits = self.metric.traits
        if self.y.ndim == 1 or self.metric.per == "row" or not self.metric.evaluate_trait(traits.columnwise):
            return False
        return self.task != "multiclass" or traits.takes in (MetricInput.ORDER, MetricInput.VALUES)

    @cached_property
    def column_weights(self) -> Array | None:
        """The metric's `column_weights`, shaped (columns,); a column that they do not name has weight 1."""
        weight_by_name = self.metric.column_weights
        if weight_by_name is None:
            return None
        if not self.is_columnwise:
            raise KensembleError(
                f"{self.metric.title} is not a mean over several columns here, so it cannot use `column_weights`. "
                "To weight rows or classes, use labels.weight."
            )
        unknown = [name for name in weight_by_name if name not in self.columns]
        if unknown:
            advice = suggest_choice(unknown[0], self.columns)
            raise KensembleError(f"`column_weights` has the unknown column {format_items(unknown)}. {advice}")
        weights = np.array([weight_by_name.get(name, 1) for name in self.columns], float)
        if not weights.any():
            raise KensembleError("`column_weights` gives every column the weight 0.")
        return weights

    def score(self, pred: Array) -> float:
        """Return the score of all rows together."""
        if self._parts is None:
            return call_metric(self.metric, self.y, pred, self.weight, **self._context)
        scores = np.array([part.scorer.score(_select_part(pred, part)) for part in self._parts])
        weights = np.array([part.weight for part in self._parts])
        for index in np.flatnonzero(np.isnan(scores)):
            scorer = self._parts[index].scorer
            if np.isnan(scorer.score(scorer.y)):  # the labels cause it, so no prediction has a score
                scores[index] = 0
                weights[index] = 0
        return aggregate_scores(Aggregate.MEAN, scores, weights)

    def prepare_reweighted(self, pred: Array) -> Callable[[Array], float] | None:
        """Return `score(pred)` as a function of the row weights; None if the metric does not declare `reweighted`."""
        if self.metric.traits.reweighted is None:
            return None
        parts = self._parts
        if parts is None:
            prepare = self.metric.replace_function(self.metric.traits.reweighted)
            return prepare(make_read_only(self.y), make_read_only(pred), **self._context)
        functions = [part.scorer.prepare_reweighted(_select_part(pred, part)) for part in parts]
        part_weights = np.array([part.weight for part in parts])

        def score_parts(weight: Array) -> float:
            scores = np.array([function(weight[part.rows]) for function, part in zip(functions, parts) if function])
            return aggregate_scores(Aggregate.MEAN, np.nan_to_num(scores), part_weights * ~np.isnan(scores))

        return score_parts

    def score_groups(self, pred: Array) -> Array:
        """Return the score of each group, shaped (groups,); NaN where it is undefined."""
        if self._parts is not None:
            scores = np.array([part.scorer.score_groups(_select_part(pred, part)) for part in self._parts])
            scores = scores.reshape(len(self._parts), self.group_count)
            weights = np.array([part.weight for part in self._parts])[:, None] * ~np.isnan(scores)
            totals = weights.sum(axis=0)
            return (np.where(weights > 0, scores, 0) * weights).sum(axis=0) / np.where(totals > 0, totals, np.nan)
        if self.group_codes is None:
            return self._score_each_row(pred)
        scores = np.full(self.group_count, np.nan)
        for rows in self._group_tables:
            weight = None if self.weight is None else self.weight[rows]
            scores[self.group_codes[rows[:, 0]]] = self.score_table(self.y[rows], pred[rows], weight, rows)
        return scores

    def score_table(self, y: Array, pred: Array, weight: Array | None, rows: Array) -> Array:
        """Score each entry of arrays shaped (groups, size[, columns]); `rows`, (groups, size), are their indices."""
        if y.ndim == 2 and self._group_metric is not None:
            return self._group_metric(make_read_only(y), make_read_only(pred), weight, **self._context)
        context = dict(self._context)
        scores = np.empty(len(y))
        for index in range(len(y)):
            context["metadata"] = self.metadata.take(rows[index])
            group_weight = None if weight is None else weight[index]
            scores[index] = call_metric(self.metric, y[index], pred[index], group_weight, **context)
        return scores

    def _score_each_row(self, pred: Array) -> Array:
        if self.y.ndim == 1:
            raise KensembleError(f"{self.metric.title} with `per: row` needs several columns; there is one.")
        rows = np.broadcast_to(np.arange(len(self.y))[:, None], self.y.shape)
        scorer = replace(self, task=TASK_OF_ONE_COLUMN.get(self.task, self.task), columns=())
        return scorer.score_table(self.y, pred, None, rows)

    @cached_property
    def _context(self) -> Mapping[str, Any]:
        return {"task": self.task, "columns": self.columns, "metadata": self.metadata}

    @cached_property
    def _group_metric(self) -> Step | None:
        function = self.metric.traits.score_groups
        return None if function is None else self.metric.replace_function(function)

    @cached_property
    def _group_tables(self) -> list[Array]:
        """The row indices as one (groups, size) table for each group size, so that each is scored in one call."""
        assert self.group_codes is not None
        order = argsort_stable(self.group_codes)
        starts = np.flatnonzero(np.r_[True, np.diff(self.group_codes[order]) != 0])
        sizes = np.diff(starts, append=len(order))
        return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]

    @cached_property
    def _parts(self) -> list[_Part] | None:
        """The parts whose weighted mean is the score; None if the metric can take all of `y` at once."""
        if self.is_part or (self.column_weights is None and not self.has_missing_labels):
            return None
        is_labelled = ~np.isnan(self.y) if self.has_missing_labels else np.ones(self.y.shape, bool)
        if self.metric.per == "row" and self.y.ndim == 2:
            rows, columns = np.nonzero(is_labelled)
            part = self._create_part(rows, columns, task=TASK_OF_ONE_COLUMN.get(self.task, self.task), columns=())
            parts = [part._replace(scorer=replace(part.scorer, weight=None, group_codes=rows))]
        elif self.is_columnwise:
            parts = [self._create_column_part(index, is_labelled[:, index]) for index in range(self.y.shape[1])]
        else:
            parts = [self._create_part(np.flatnonzero(is_labelled.reshape(len(self.y), -1).any(axis=1)), slice(None))]
        return [part for part in parts if part.weight and len(part.scorer.y)]

    def _create_column_part(self, index: int, is_labelled: Array) -> _Part:
        # A multi-label column keeps its task: as a binary one, a macro average would also score its zeros.
        task = self.task if self.task == "multilabel" else TASK_OF_ONE_COLUMN.get(self.task, self.task)
        part = self._create_part(
            slice(None) if is_labelled.all() else np.flatnonzero(is_labelled),
            index,
            task=task,
            columns=self.columns[index : index + 1],
            metric=select_metric_column(self.metric, index, self.y.shape[1]),
        )
        return part if self.column_weights is None else part._replace(weight=self.column_weights[index])

    def _create_part(self, rows: Array | slice, column: Array | int | slice, **changes: Any) -> _Part:
        scorer = replace(
            self,
            y=self.y[rows] if self.y.ndim == 1 else np.ascontiguousarray(self.y[rows, column]),
            weight=None if self.weight is None else self.weight[rows],
            metadata=self.metadata.take(rows),
            group_codes=None if self.group_codes is None else self.group_codes[rows],
            is_part=True,
            **changes,
        )
        return _Part(rows, column, 1.0, scorer)


def _select_part(pred: Array, part: _Part) -> Array:
    return pred[part.rows] if pred.ndim == 1 else pred[part.rows, part.column]
