"""`Truth`: the labels of the OOF rows, with their metric and their cross-validation splits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kensemble._utils.arrays import Array, is_all_finite
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.labels import canonicalize_label
from kensemble.exceptions import KensembleError
from kensemble.plugin.folds import (
    assign_group_folds,
    assign_stratified_folds,
    assign_time_folds,
    compute_strata,
    do_groups_span_time,
    merge_groupings,
    renumber_codes,
)
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.scoring import TASK_OF_ONE_COLUMN, Scorer, aggregate_scores, select_metric_column
from kensemble.plugin.scoring import Task as Task
from kensemble.plugin.step import Step
from kensemble.plugin.traits import MetricInput

Split = tuple[Array, Array]  # the indices of the rows to fit on, and of the rows to predict

_ROW_FIELDS = ("y", "raw_labels", "weight", "per", "group", "fold", "time")
_STRING_KINDS = "OUST"


class TooFewRowsError(KensembleError):
    """The rows cannot be split into two folds. A learner may catch this and fit without inner folds."""


@dataclass(frozen=True, eq=False)
class Truth:
    """The labels of the OOF rows, with the means to score predictions of them and to split them into folds.

    Attributes
    ----------
    y : ndarray of shape (rows,) or (rows, columns)
        The labels, shaped like one source: float64, or strings for the task "text". Classes are one-hot or soft
        rows, and a missing label is NaN. If the metric's objective has `targets`, `y` holds their result.
    task : {"binary", "regression", "multiclass", "multilabel", "multitarget", "text"}
    metric : Step
    columns : tuple of str
        The prediction columns; for "multiclass", the classes.
    weight : ndarray of shape (rows,) or None
        The sample weights.
    per : ndarray of shape (rows,) or None
        Integer codes of the groups that the metric is computed in.
    group : ndarray of shape (rows,) or None
        Integer codes of groups that no fold may split.
    fold : ndarray of shape (rows,) or None
        Integer codes of given folds.
    time : ndarray of shape (rows,) or None
        Integer codes in time order. A fold is then predicted from earlier rows only.
    folds, seed : int
        The number of folds to create if `fold` is None, and their random seed.
    groupings : mapping of str to ndarray of shape (rows,)
        Integer codes of each column that a post-processor's `per` names.
    has_decision_step : bool
        Whether a post-processor converts scores to labels, so that the combiner must return scores.
    metadata : Metadata
        The other columns of the same rows.
    repeats : int
        The number of cross-validations; repeat `i` creates its folds with `seed + i`.
    raw_labels : ndarray shaped like `y`, or None
        The labels as they were read, if `y` holds the objective's `targets`.
    """

    y: Array
    task: Task
    metric: Step
    columns: tuple[str, ...] = ()
    weight: Array | None = None
    per: Array | None = None
    group: Array | None = None
    fold: Array | None = None
    time: Array | None = None
    folds: int = 5
    seed: int = 0
    groupings: Mapping[str, Array] = field(default_factory=dict)
    has_decision_step: bool = False
    metadata: Metadata = field(default_factory=lambda: NO_METADATA)
    repeats: int = 1
    raw_labels: Array | None = None

    def __len__(self) -> int:
        return len(self.y)

    def score(self, pred: Array) -> float:
        """Compute the metric. Missing labels, and groups or columns on which it is undefined, are left out.

        Parameters
        ----------
        pred : ndarray shaped like `y`
            For "multiclass", class names shaped (rows,) are accepted too.

        Returns
        -------
        float
            The score, in the metric's own direction; NaN if it is undefined.
        """
        takes_values = self.metric.traits.takes is MetricInput.VALUES
        if self.y.ndim > pred.ndim and takes_values and self._class_values is not None:
            # A predicted class that is a number has an error: its distance from the label.
            return replace(self, y=self.y @ self._class_values, task="regression").score(pred)
        if self.is_pooled:
            return self.scorer.score(self.encode_predictions(pred))
        return aggregate_scores(self.metric.aggregate, *self.compute_group_scores(pred))

    def loss(self, pred: Array) -> float:
        """Compute the score with the sign that makes lower better.

        Parameters
        ----------
        pred : ndarray shaped like `y`

        Returns
        -------
        float
            Infinity if the score is undefined, so that such a prediction never wins a search.
        """
        score = self.score(pred)
        return self.loss_sign * score if np.isfinite(score) else np.inf

    def splits(self) -> list[Split]:
        """Split the rows by the given folds if there are two or more, and otherwise by time, group or stratum.

        Returns
        -------
        list of (ndarray, ndarray)
            The ascending indices of each fold's training rows and held-out rows. There are fewer than `folds` if
            there are too few rows, groups or times.

        Raises
        ------
        TooFewRowsError
            If no row can be held out.
        """
        fold_ids = self.fold_ids
        used_ids = np.flatnonzero(np.bincount(fold_ids))
        if len(used_ids) < 2:
            unit = "row" if self.resampling_groups is None else "group"
            raise TooFewRowsError(
                f"Cannot hold any rows out: {format_count(len(self), 'labelled row')} in one "
                f"{unit if self.time is None else 'time'}."
            )
        if self.time is not None:
            return [(np.flatnonzero(fold_ids < fold), np.flatnonzero(fold_ids == fold)) for fold in used_ids[1:]]
        return [(np.flatnonzero(fold_ids != fold), np.flatnonzero(fold_ids == fold)) for fold in used_ids]

    def take(self, rows: Array) -> "Truth":
        """Select rows.

        Parameters
        ----------
        rows : ndarray
            Row indices, or a boolean mask shaped (rows,).

        Returns
        -------
        Truth
        """
        arrays = {name: getattr(self, name)[rows] for name in _ROW_FIELDS if getattr(self, name) is not None}
        groupings = {name: codes[rows] for name, codes in self.groupings.items()}
        return replace(self, **arrays, groupings=groupings, metadata=self.metadata.take(rows))

    def select_column(self, index: int) -> "Truth":
        """Select one target. A metric's option that lists a value for each column keeps this column's value.

        Parameters
        ----------
        index : int

        Returns
        -------
        Truth
            Its `y` is shaped (rows,).
        """
        if self.metric.per == "row":
            raise KensembleError(f"{self.metric.title} is computed across each row, so no column can be fitted alone.")
        return replace(
            self,
            y=np.ascontiguousarray(self.y[:, index]),
            raw_labels=None if self.raw_labels is None else np.ascontiguousarray(self.raw_labels[:, index]),
            task=TASK_OF_ONE_COLUMN.get(self.task, self.task),
            metric=select_metric_column(self.metric, index, self.y.shape[1]),
            columns=self.columns[index : index + 1],
        )

    def apply_objective_targets(self) -> "Truth":
        """Return a truth whose `y` is what learners should fit; the metric still gets the labels."""
        compute_targets = self.metric.objective.targets
        if compute_targets is None or self.raw_labels is not None:
            return self
        targets = compute_targets(self.y, self.metadata)
        return replace(self, y=targets, raw_labels=self.y, task="regression" if targets.ndim == 1 else "multitarget")

    def drop_fold_columns(self) -> "Truth":
        """Return a truth without the arrays that only `splits` needs, so that `take` copies less."""
        return replace(self, group=None, fold=None, time=None)

    @property
    def is_pooled(self) -> bool:
        """Whether the metric is computed on all rows at once, and not in each group or row."""
        return self.per is None and self.metric.per != "row"

    @property
    def loss_sign(self) -> float:
        """The factor that converts a score to a loss."""
        return -1.0 if self.metric.traits.higher_is_better else 1.0

    @cached_property
    def has_missing_labels(self) -> bool:
        """Whether `y` holds NaN."""
        return not is_all_finite(self.y)

    @property
    def column_weights(self) -> Array | None:
        """The weight of each column in the score, shaped (columns,); None if they are equal."""
        return self.scorer.column_weights

    @cached_property
    def scorer(self) -> Scorer:
        labels = self.y
        if self.raw_labels is not None and self.metric.objective.targets is not None:
            labels = self.raw_labels
        codes = None if self.per is None or self.metric.per == "row" else renumber_codes(self.per)
        group_count = len(self) if codes is None else int(codes.max(initial=-1)) + 1
        return Scorer(self.metric, labels, self.task, self.columns, self.weight, self.metadata, codes, group_count)

    def encode_predictions(self, pred: Array) -> Array:
        """Return `pred` in the form and shape of `y`."""
        pred = encode_like_labels(pred, self.y, self.columns)
        if pred.shape != self.y.shape:
            raise KensembleError(f"Predictions shaped {pred.shape} cannot be scored on labels shaped {self.y.shape}.")
        if pred.dtype == np.float32 and self.metric.traits.takes is not MetricInput.ORDER:
            return pred.astype(np.float64)
        return pred

    def compute_group_scores(self, pred: Array) -> tuple[Array, Array]:
        """Return the score and the weight of each `per` group or row, shaped (groups,); both 0 where undefined."""
        pred = self.encode_predictions(pred)
        scores = self.scorer.score_groups(pred)
        weights = self.weight if self.metric.per == "row" and self.weight is not None else np.ones(len(scores))
        if not is_all_finite(pred):  # then the prediction may be the cause of a NaN, which must not be hidden
            return scores, weights
        is_undefined = np.isnan(scores)
        return np.where(is_undefined, 0.0, scores), np.where(is_undefined, 0.0, weights)

    @cached_property
    def _class_values(self) -> Array | None:
        """The classes as numbers, if they all are."""
        try:
            return np.array(self.columns, float) if self.task == "multiclass" and self.columns else None
        except ValueError:
            return None

    @cached_property
    def resampling_groups(self) -> Array | None:
        """Integer codes of the groups that folds and resamples must not split; None if rows are independent."""
        if self.group is None or self.per is None:
            return self.per if self.group is None else self.group
        return merge_groupings(self.group, self.per)

    def get_resampling_codes(self) -> Array:
        """Return `resampling_groups` numbered from 0 without gaps; an independent row is a group of its own."""
        return np.arange(len(self)) if self.resampling_groups is None else renumber_codes(self.resampling_groups)

    @cached_property
    def fold_ids(self) -> Array:
        """The fold of each row, shaped (rows,)."""
        if len(self) < 2:
            return np.zeros(len(self), np.intp)
        if self.fold is not None and self.fold.min() != self.fold.max():
            fold_ids = renumber_codes(self.fold)
            return fold_ids if self.time is None else assign_time_folds(self.time, fold_ids, fold_ids.max() + 1)
        if self.time is not None:
            # A metric's groups that last for most of the period, such as stores, cannot each be kept in one fold.
            is_per_split = self.per is not None and do_groups_span_time(self.per, self.time)
            return assign_time_folds(self.time, self.group if is_per_split else self.resampling_groups, self.folds + 1)
        strata = compute_strata(self.y, self.task)
        if self.resampling_groups is None:
            return assign_stratified_folds(strata, self.folds, self.seed)
        return assign_group_folds(self.resampling_groups, strata, self.folds, self.seed)


def encode_like_labels(pred: Array, y: Array, classes: Sequence[str]) -> Array:
    """Convert `pred` to the type of `y`. Class names become one-hot rows, and ranked lists of them become scores."""
    has_text_labels = y.dtype.kind in _STRING_KINDS
    if has_text_labels == (pred.dtype.kind in _STRING_KINDS):
        return pred
    if has_text_labels:
        return pred.astype(str).astype(object)
    names, codes = np.unique(pred.astype(object).astype(str), return_inverse=True)
    if y.ndim > pred.ndim:
        return _encode_class_names(names.tolist(), classes)[codes]
    try:
        return np.array([canonicalize_label(name) for name in names], float)[codes].reshape(pred.shape)
    except ValueError:
        raise KensembleError(
            f"The labels are numbers, but the predictions are text: {format_items(list(names))}."
        ) from None


def _encode_class_names(names: list[str], classes: Sequence[str]) -> Array:
    """Return a row of class scores for each of `names`, shaped (names, classes)."""
    unknown = [name for name in names if name not in classes]
    if not unknown:
        return np.equal.outer(np.array(names), np.array(classes)).astype(float)
    # The names may be ranked lists: the scores then fall along each list, and omitted classes get minus infinity.
    alternatives = "|".join(map(re.escape, sorted(classes, key=len, reverse=True)))
    item_pattern = re.compile(rf"(?<![^\s,;|])(?:{alternatives})(?![^\s,;|])")
    class_indices = {name: index for index, name in enumerate(classes)}
    scores = np.full((len(names), len(classes)), -np.inf)
    for row, text in enumerate(names):
        indices = [class_indices[name] for name in item_pattern.findall(text)]
        if not indices:
            raise KensembleError(
                f"The predicted {format_items(unknown)} is not among the classes {format_items(classes, 10)}."
            )
        scores[row, indices] = -np.arange(len(indices))
    return scores
