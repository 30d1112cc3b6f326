"""The predictions and labels on which plugins are tested."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array, is_text
from kensemble.builtin.metrics.labels import accuracy
from kensemble.builtin.metrics.probability import logloss
from kensemble.builtin.metrics.regression import rmse
from kensemble.plugin.decorators import create_step
from kensemble.plugin.model import Training
from kensemble.plugin.step import Step
from kensemble.plugin.traits import MetricInput
from kensemble.plugin.truth import Task, Truth

_SOURCE_COUNT = 5
_ROW_COUNT = 150
_CLASS_COUNT = 3
_TASKS_BY_METRIC_INPUT: dict[MetricInput, Task] = {
    MetricInput.VALUES: "regression",
    MetricInput.GRADES: "regression",
    MetricInput.TEXT: "text",
}


@dataclass(frozen=True)
class Example:
    name: str
    preds: Array  # (sources, rows[, columns])
    y: Array  # (rows[, columns])
    task: Task

    def create_truth(self, metric: Step | None = None) -> Truth:
        default_metric = {"text": accuracy, "regression": rmse, "multitarget": rmse}.get(self.task, logloss)
        columns = tuple(f"c{index}" for index in range(self.y[:1].size))
        return Truth(self.y.copy(), self.task, metric or create_step(default_metric), columns, folds=3)

    def create_training(self) -> Training:
        """Return training data made of copies, so that a plugin that modifies it affects no other check."""
        spread = {}
        if not is_text(self.preds):
            variation = 0.1 + np.abs(np.sin(7 * self.preds))
            spread = {"std": 0.05 * variation, "iqr": 0.07 * variation, "range": 0.2 * variation}
        names = tuple(f"source{index + 1}" for index in range(len(self.preds)))
        return Training(self.preds.copy(), np.linspace(1.7, 0.3, len(names)), self.create_truth(), names, spread)


def create_examples(step: Step, preds: Any, labels: Any) -> list[Example]:
    """Return the user's example if `preds` is given, and otherwise the synthetic ones that suit `step`."""
    if preds is not None:
        return [_convert_user_example(step, preds, labels)]
    examples = _generate_examples()
    if step.plugin.kind == "metric":
        task = _TASKS_BY_METRIC_INPUT.get(step.traits.takes, "binary")
        return [example for example in examples if example.task == task]
    return [example for example in examples if (example.task == "text") == step.takes_text]


def _generate_examples() -> list[Example]:
    rng = np.random.default_rng(0)
    classes = rng.permutation(_ROW_COUNT) % _CLASS_COUNT
    one_hot = np.eye(_CLASS_COUNT)[classes]
    class_names = np.array(["ant", "bee", "cat"], object)
    odds = np.exp(1.5 * one_hot + rng.normal(size=(_SOURCE_COUNT, _ROW_COUNT, _CLASS_COUNT)))
    probabilities = odds / odds.sum(axis=2, keepdims=True)
    values = classes + 2 + rng.uniform(-1, 1, (_SOURCE_COUNT, _ROW_COUNT))
    return [
        Example("one column of probabilities", probabilities[:, :, 0].copy(), one_hot[:, 0].copy(), "binary"),
        Example("one column of values", values, classes + 2.0, "regression"),
        Example("three columns of class probabilities", probabilities, one_hot, "multiclass"),
        Example("labels as text", class_names[probabilities.argmax(axis=2)], class_names[classes], "text"),
    ]


def _convert_user_example(step: Step, values: Any, labels: Any) -> Example:
    is_combiner = step.plugin.kind == "combiner"
    preds = _convert_to_array(values) if is_combiner else _convert_to_array(values)[None]
    if preds.ndim not in (2, 3) or not preds.size:
        shape = "sources, rows" if is_combiner else "rows"
        raise TypeError(f"the example for {step.title} must be shaped ({shape}) or ({shape}, columns)")
    if labels is None and (step.is_learned or step.plugin.kind == "metric"):
        raise TypeError(f"{step.title} needs labels beside the example: check(plugin, example, labels)")
    y = preds[0] if labels is None else _convert_to_array(labels)
    if y.shape != preds.shape[1:]:
        raise TypeError(f"the labels must be shaped like one source, {preds.shape[1:]}, not {y.shape}")
    return Example("the example", preds, y, _infer_task(y))


def _convert_to_array(values: Any) -> Array:
    array = np.asarray(values)
    return np.array(array, object if is_text(array) else np.float64, order="C")


def _infer_task(y: Array) -> Task:
    if is_text(y):
        return "text"
    if not np.isin(y, (0, 1)).all():
        return "regression" if y.ndim == 1 else "multitarget"
    if y.ndim == 1:
        return "binary"
    return "multiclass" if (y.sum(axis=1) == 1).all() else "multilabel"
