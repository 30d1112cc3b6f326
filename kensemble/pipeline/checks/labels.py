"""Checks that involve class labels: labels leaked into a source, and fractions written in place of labels."""

from itertools import compress

import numpy as np

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.formatting import format_items
from kensemble._utils.notes import note
from kensemble._utils.ranks import compute_pearson
from kensemble.checks import Check
from kensemble.data.dataset import Dataset
from kensemble.pipeline.checks.sources import get_file_name
from kensemble.pipeline.statistics import SegmentStatistics, compute_prime_stride
from kensemble.pipeline.steps import are_class_probabilities
from kensemble.plugin.model import Training
from kensemble.plugin.step import Step
from kensemble.plugin.traits import LABEL_INPUTS, MetricInput
from kensemble.plugin.truth import Truth
from kensemble.registry.resolved import ResolvedRegistry

_SAMPLED_ROW_COUNT = 20_000
_MIN_LEAK_ROW_COUNT = 50  # fewer rows can all be right by chance
# These bound 1 - r², the share of the labels' variance that a source leaves unexplained.
_EXACT_RESIDUAL = 1e-4
_MAX_LEAK_RESIDUAL = 0.01
_MAX_SUSPECT_RESIDUAL = 0.05
_EASY_CLASSIFICATION_RESIDUAL = 0.2  # where other classifiers get below this, one may be perfect
_MAX_INFORMATIVE_RESIDUAL = 0.95
_MIN_LEAK_RESIDUAL_RATIO = 100
_MIN_SUSPECT_RESIDUAL_RATIO = 10
_MAX_CLASS_COUNT = 20
_MIN_ROWS_PER_CLASS = 10


def check_label_leaks(oof: Dataset, combiner: Step, training: Training) -> None:
    """Reject a source whose OOF predictions contain the labels, if `combiner` would learn to rely on it."""
    if not combiner.is_learned:
        return
    for name in _find_certain_leaks(training):
        oof.context.registry.checks.reject(
            Check.LABEL_LEAK,
            f"{get_file_name(oof, name)}: the OOF predictions of source '{name}' are the labels, or nearly, so "
            f"{combiner.name} would rely on an accuracy that its test predictions do not have. Predict each row "
            "with a model that was not trained on it, name the right column under oof, or drop the source",
        )


def note_leaking_sources(training: Training) -> None:
    """Note each of `find_leaking_sources`."""
    for name in find_leaking_sources(training):
        note("a likely leak: the OOF predictions are the labels, or nearly, so no score can be trusted", subject=name)


def find_leaking_sources(training: Training) -> list[str]:
    """Return the sources whose OOF predictions are suspiciously close to the labels; less strict than the check."""
    if is_text(training.preds):
        truth = training.truth
        is_leak = [
            np.mean(truth.encode_predictions(source) == truth.y) > 1 - _EXACT_RESIDUAL for source in training.preds
        ]
        return list(compress(training.names, is_leak))
    residuals = training.memoize(_compute_residuals)
    # An easy task makes every source accurate, so one that is not exact must also be far ahead of the others.
    typical = np.nanmax(residuals, initial=0) if len(residuals) < 4 else np.median(np.nan_to_num(residuals, nan=1))
    threshold = max(_EXACT_RESIDUAL, min(_MAX_SUSPECT_RESIDUAL, typical / _MIN_SUSPECT_RESIDUAL_RATIO))
    return list(compress(training.names, residuals < threshold))


def _compute_residuals(training: Training) -> Array:
    stride = compute_prime_stride(len(training.truth), _SAMPLED_ROW_COUNT)
    labels = training.truth.y[::stride]
    return np.array([1 - compute_pearson(source[::stride], labels) ** 2 for source in training.preds])


def _find_certain_leaks(training: Training) -> list[str]:
    """Return the sources whose residual is near 0 and far below the median of the other informative sources."""
    if len(training.truth) < _MIN_LEAK_ROW_COUNT or is_text(training.preds):
        return []
    residuals = training.memoize(_compute_residuals)
    is_regression = training.truth.task in ("regression", "multitarget")
    easy_task_residual = _MAX_LEAK_RESIDUAL if is_regression else _EASY_CLASSIFICATION_RESIDUAL
    names = []
    for index in np.flatnonzero(residuals < _MAX_LEAK_RESIDUAL):
        others = np.delete(residuals, index)
        others = others[others < _MAX_INFORMATIVE_RESIDUAL]
        if others.size and np.median(others) > max(easy_task_residual, _MIN_LEAK_RESIDUAL_RATIO * residuals[index]):
            names.append(training.names[index])
    return names


def check_fractional_labels(statistics: SegmentStatistics, metric_input: str | None, has_postprocess: bool) -> None:
    """Reject a blend that has fractions although the metric or, without one, the sources show that labels are due.

    `metric_input` is the metric's `takes`. Rows of class probabilities are accepted.
    """
    dataset = statistics.stream.dataset
    blend = statistics.blend.sample
    if is_text(blend) or dataset.context.registry.transform or are_class_probabilities([blend]):
        return
    fractions = blend[blend != np.round(blend)]
    if not fractions.size:
        return
    if all(_has_class_labels(raw.sample) for raw in statistics.raw.values()):
        sources = statistics.stream.sources
        is_plain_average = len(sources) > 1 and not has_postprocess and not any(source.normalize for source in sources)
        if metric_input not in LABEL_INPUTS and not (metric_input is None and is_plain_average):
            return
        cause = "every source holds class labels"
        fix = "Use combine: vote, or name a metric that scores fractions"
    elif metric_input in LABEL_INPUTS:
        cause = "the metric scores labels"
        fix = "Use combine: auto, or add postprocess: threshold (for 0 and 1), cuts or round (for grades)"
    else:
        return
    files = format_items([get_file_name(dataset, name) for name in statistics.raw])
    dataset.context.registry.checks.reject(
        Check.FRACTIONAL_LABELS, f"the blend of {files} has fractions such as {fractions[0]:.3g}, but {cause}. {fix}"
    )


def _has_class_labels(values: Array) -> bool:
    """Return whether `values` are a few distinct integers, each repeated many times on average."""
    if is_text(values) or (values != np.round(values)).any():
        return False
    return len(np.unique(values)) <= min(_MAX_CLASS_COUNT, len(values) // _MIN_ROWS_PER_CLASS)


def note_missing_decision_step(registry: ResolvedRegistry, truth: Truth, blend: Array) -> None:
    """Note that a metric of labels rounds the OOF `blend` itself, and so does not score the values that are written."""
    scores_labels = truth.metric.traits.takes in LABEL_INPUTS and truth.task != "multiclass"
    if scores_labels and not registry.transform and not is_text(blend) and (blend != np.round(blend)).any():
        note(
            f"{truth.metric.name} is scored on labels, but the file holds fractions; if the competition wants labels, "
            f"add `postprocess: {get_decision_step_name(truth)}`"
        )


def get_decision_step_name(truth: Truth) -> str:
    """Return the built-in post-processor to suggest for converting scores to the labels of `truth`."""
    if truth.metric.traits.takes is not MetricInput.LABELS:
        return "cuts"
    return {"binary": "threshold", "multilabel": "threshold", "multiclass": "multipliers"}.get(truth.task, "cuts")
