"""Metrics of predicted labels. Probabilities are thresholded at 0.5, or reduced to the most probable class."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from kensemble._utils.arrays import Array, is_text, iter_row_slices
from kensemble._utils.formatting import format_items
from kensemble._utils.labels import canonicalize_label, encode_labels
from kensemble.builtin.metrics.averages import are_classes, average_rows, transpose_columns
from kensemble.builtin.rounding import get_class_grades, snap_to_levels
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import metric
from kensemble.plugin.folds import renumber_codes
from kensemble.plugin.traits import Objective

_MAX_DIRECT_CLASS_CODE = 1000
_MAX_CONFUSION_MATRIX_SIZE = 32
_MAX_BLOCK_COUNT_VALUES = 1 << 20

Average = Literal["binary", "macro", "micro"]
Beta = Annotated[float, Field(gt=0, le=1e6)]


class _ClassCounts(NamedTuple):
    """The weight of the rows that have each class as their label, as their prediction, and as both.

    The arrays are shaped (groups, classes).
    """

    actual: Array
    predicted: Array
    correct: Array


def _encode_text_classes(y: Array, pred: Array) -> tuple[Array, Array, list[str]]:
    """Return the class codes of `y` and of `pred`, and the class names."""
    codes, names = encode_labels(np.stack([y, pred]))
    return codes[0], codes[1], names


def _encode_classes(y: Array, pred: Array, task: str) -> tuple[Array, Array]:
    """Return the actual and the predicted class codes, shaped like `y`."""
    if y.dtype.kind not in "biuf":
        return _encode_text_classes(y, pred)[:2]
    if task not in ("regression", "multitarget") and y.min() >= 0 and y.max() <= 1:
        return (y >= 0.5).astype(np.intp), (pred >= 0.5).astype(np.intp)
    values = np.stack([y, pred])
    if values.dtype.kind == "f":
        values = np.floor(values + 0.5)
    if values.min() >= 0 and values.max() < _MAX_DIRECT_CLASS_CODE:
        codes = values.astype(np.intp, copy=False)
    else:
        codes = renumber_codes(values.ravel()).reshape(values.shape)
    return codes[0], codes[1]


def _count_classes(actual: Array, predicted: Array, weight: Array | None, class_count: int) -> _ClassCounts:
    """Count the class codes `actual` and `predicted`, shaped (groups, size)."""

    def count(codes: Array, code_weight: Array | None, code_count: int) -> Array:
        if len(codes) > 1:
            codes = codes + code_count * np.arange(len(codes))[:, None]
        flat_weight = None if code_weight is None else code_weight.ravel()
        return np.bincount(codes.ravel(), flat_weight, len(codes) * code_count).reshape(len(codes), -1).astype(float)

    if class_count <= _MAX_CONFUSION_MATRIX_SIZE:  # one pass over the rows instead of three
        matrices = count(actual * class_count + predicted, weight, class_count**2).reshape(-1, class_count, class_count)
        return _ClassCounts(matrices.sum(axis=2), matrices.sum(axis=1), matrices.diagonal(axis1=1, axis2=2))
    correct_weight = (actual == predicted) * (1 if weight is None else weight)
    return _ClassCounts(
        count(actual, weight, class_count),
        count(predicted, weight, class_count),
        count(actual, correct_weight, class_count),
    )


def _score_group_counts(
    score: Callable[[_ClassCounts], Array], y: Array, pred: Array, weight: Array | None, task: str
) -> Array:
    """Apply `score` to the class counts of each group, for arrays shaped (groups, size)."""
    if pred.dtype.kind == "f" and np.isnan(pred).any():
        return np.full(len(y), np.nan)
    actual, predicted = _encode_classes(y, pred, task)
    class_count = max(int(actual.max()), int(predicted.max()), 1) + 1
    counts_per_group = class_count * min(class_count, _MAX_CONFUSION_MATRIX_SIZE)
    scores = np.empty(len(y))
    for block in iter_row_slices(len(y), counts_per_group, _MAX_BLOCK_COUNT_VALUES):
        block_weight = None if weight is None else weight[block]
        scores[block] = score(_count_classes(actual[block], predicted[block], block_weight, class_count))
    return scores


def _score_labels(score_groups: Callable[..., Array], y: Array, pred: Array, weight: Array | None, task: str) -> float:
    """Apply a metric's `score_groups` to the one label, or average it over the columns."""
    if are_classes(y, task):
        if np.isnan(pred).any():
            return np.nan
        y = y.argmax(axis=1)
        pred = pred.argmax(axis=1)
        task = "regression"  # the values are now class codes, which must not be thresholded
    return float(score_groups(*transpose_columns(y, pred, weight), task).mean())


def _divide_or_default(numerators: Array, denominators: Array, default: float = np.nan) -> Array:
    return np.divide(numerators, denominators, out=np.full(numerators.shape, default), where=denominators != 0)


def _average_ratios(numerators: Array, denominators: Array) -> Array:
    """Return each group's mean of the ratios whose denominator is not 0."""
    return _divide_or_default(
        _divide_or_default(numerators, denominators, 0.0).sum(axis=1), np.count_nonzero(denominators, axis=1)
    )


def _compute_accuracy(counts: _ClassCounts) -> Array:
    return _divide_or_default(counts.correct.sum(axis=1), counts.actual.sum(axis=1))


def _compute_balanced_accuracy(counts: _ClassCounts) -> Array:
    return _average_ratios(counts.correct, counts.actual)


def _compute_mcc(counts: _ClassCounts) -> Array:
    covariances = counts.correct.sum(axis=1) * counts.actual.sum(axis=1) - np.vecdot(counts.actual, counts.predicted)
    actual_variances, predicted_variances = (
        np.maximum(sizes.sum(axis=1) ** 2 - np.vecdot(sizes, sizes), 0) for sizes in (counts.actual, counts.predicted)
    )
    return _divide_or_default(covariances, np.sqrt(actual_variances * predicted_variances), 0.0)


_compute_group_accuracy = partial(_score_group_counts, _compute_accuracy)
_compute_group_balanced_accuracy = partial(_score_group_counts, _compute_balanced_accuracy)
_compute_group_mcc = partial(_score_group_counts, _compute_mcc)


@metric(higher_is_better=True, takes="labels", objective=Objective(mode=True), score_groups=_compute_group_accuracy)
def accuracy(y: Array, pred: Array, weight: Array | None = None, task: str = "multiclass") -> float:
    """The fraction of correct labels."""
    return _score_labels(_compute_group_accuracy, y, pred, weight, task)


@metric(higher_is_better=True, takes="labels", score_groups=_compute_group_balanced_accuracy)
def balanced_accuracy(y: Array, pred: Array, weight: Array | None = None, task: str = "multiclass") -> float:
    """The mean recall of the classes that occur."""
    return _score_labels(_compute_group_balanced_accuracy, y, pred, weight, task)


@metric(higher_is_better=True, takes="labels", score_groups=_compute_group_mcc)
def mcc(y: Array, pred: Array, weight: Array | None = None, task: str = "multiclass") -> float:
    """Matthews' correlation coefficient."""
    return _score_labels(_compute_group_mcc, y, pred, weight, task)


def _binarize_text_labels(y: Array, pred: Array, positive: str | None) -> tuple[Array, Array]:
    """Map `positive` to 1 and other labels to 0. Without `positive`, more than two classes are left unchanged."""
    actual, predicted, names = _encode_text_classes(y, pred)
    if positive is None and not set(names) <= {"0", "1"}:
        if len(names) > 2:
            return y, pred
        raise KensembleError(
            f"an F-score must know which of {format_items(names)} is the positive label: "
            "set labels: {positive: ...}, or give the metric `average: macro`."
        )
    is_positive = (np.array(names) == canonicalize_label(positive or "1")).astype(float)
    return is_positive[actual], is_positive[predicted]


def _compute_f_score(counts: _ClassCounts, beta: float, average: Average | None) -> Array:
    numerators = (1 + beta**2) * counts.correct
    denominators = beta**2 * counts.actual + counts.predicted
    is_binary = ~denominators[:, 2:].any(axis=1)
    if average == "binary" and not is_binary.all():
        raise KensembleError("an F-score with `average: binary` needs the classes 0 and 1. Use macro or micro.")
    if average == "micro":
        return _divide_or_default(numerators.sum(axis=1), denominators.sum(axis=1))
    macro_scores = _average_ratios(numerators, denominators)
    if average == "macro":
        return macro_scores
    return np.where(is_binary, _divide_or_default(numerators[:, 1], denominators[:, 1], 0.0), macro_scores)


def _compute_group_f_score(
    y: Array,
    pred: Array,
    weight: Array | None,
    task: str,
    *,
    beta: float = 1.0,
    average: Average | None = None,
    positive: str | None = None,
) -> Array:
    if task == "text" and average in (None, "binary"):
        y, pred = _binarize_text_labels(y, pred, positive)
        if is_text(y) and average is None:
            average = "macro"
    score = partial(_compute_f_score, beta=beta, average="binary" if task == "multilabel" else average)
    return _score_group_counts(score, y, pred, weight, task)


def _is_averaged_by_column(options: Mapping[str, Any]) -> bool:
    return options.get("average") != "micro"


@metric(higher_is_better=True, takes="labels", columnwise=_is_averaged_by_column, score_groups=_compute_group_f_score)
def fbeta(
    y: Array,
    pred: Array,
    weight: Array | None = None,
    task: str = "multiclass",
    *,
    beta: Beta = 1.0,
    average: Average | None = None,
    positive: str | None = None,
) -> float:
    """F-score in which recall counts `beta` times as much as precision; `average` and `positive` are as for f1."""
    if average == "micro" and y.ndim == 2 and task in ("multilabel", "multitarget"):
        is_labelled = ~np.isnan(y)
        weight = None if weight is None else np.repeat(weight, is_labelled.sum(axis=1))
        y = y[is_labelled]
        pred = pred[is_labelled]
    score_groups = partial(_compute_group_f_score, beta=beta, average=average, positive=positive)
    return _score_labels(score_groups, y, pred, weight, task)


@metric(higher_is_better=True, takes="labels", columnwise=_is_averaged_by_column, score_groups=_compute_group_f_score)
def f1(
    y: Array,
    pred: Array,
    weight: Array | None = None,
    task: str = "multiclass",
    *,
    average: Average | None = None,
    positive: str | None = None,
) -> float:
    """F1 of the positive class (`binary`), of each class (`macro`), or of all decisions together (`micro`).

    The default is binary for two classes and macro for more. Among text labels, `positive` names the positive class.
    """
    return fbeta(y, pred, weight, task, average=average, positive=positive)


@metric(higher_is_better=True, takes="labels")
def pfbeta(y: Array, pred: Array, weight: Array | None = None, task: str = "binary", *, beta: Beta = 1.0) -> float:
    """Probabilistic F-score: a predicted probability counts as that fraction of a positive prediction."""
    if task not in ("binary", "multilabel"):
        raise KensembleError("pfbeta needs labels of 0 and 1, with one prediction column for each label.")
    pred = np.clip(pred, 0, 1)
    numerators = (1 + beta**2) * average_rows(y * pred, weight)
    denominators = average_rows(beta**2 * y + pred, weight)
    return float(np.mean(numerators / np.where(denominators == 0, 1, denominators)))


def _compute_kappa(y: Array, pred: Array, weight: Array | None) -> Array:
    """Return the quadratic weighted kappa of each group, for grades shaped (groups, size)."""
    # With squared distances, the disagreement expected by chance needs only means, not a confusion matrix.
    weight = np.ones(y.shape) if weight is None else weight
    label_means = _divide_or_default(np.vecdot(weight, y), weight.sum(axis=1))[:, None]
    expected = np.vecdot(weight, (y - label_means) ** 2 + (pred - label_means) ** 2)
    return 1 - _divide_or_default(np.vecdot(weight, (y - pred) ** 2), expected)


def _compute_group_qwk(y: Array, pred: Array, weight: Array | None) -> Array:
    if np.isnan(pred).any():
        return np.full(len(y), np.nan)
    grades = np.clip(np.floor(pred + 0.5), y.min(axis=1, keepdims=True), y.max(axis=1, keepdims=True))
    for group in np.flatnonzero((y != np.floor(y)).any(axis=1)):
        grades[group] = snap_to_levels(np.unique(y[group]), pred[group])
    return _compute_kappa(y, grades, weight)


@metric(
    higher_is_better=True, takes="grades", objective=Objective(match_variance=True), score_groups=_compute_group_qwk
)
def qwk(
    y: Array, pred: Array, weight: Array | None = None, task: str = "multiclass", columns: Sequence[str] = ()
) -> float:
    """Quadratic weighted kappa. Predictions are rounded and clipped to the grades, whose values set the distances."""
    if not are_classes(y, task):
        return float(_compute_group_qwk(*transpose_columns(y, pred, weight)).mean())
    if np.isnan(pred).any():
        return np.nan
    grades = get_class_grades(columns, y.shape[1])
    return float(_compute_kappa(*transpose_columns(grades[y.argmax(axis=1)], grades[pred.argmax(axis=1)], weight))[0])
