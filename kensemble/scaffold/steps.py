"""Propose the metric, the combiner, and the steps that convert the predictions to what the sample holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kensemble._utils.formatting import format_items
from kensemble._utils.labels import infer_class_names, parse_quantile_levels
from kensemble.data.roles import has_fractions
from kensemble.scaffold.draft import Draft, Question
from kensemble.scaffold.predictions import Columns

_MAX_GRADE_COUNT = 10
_UNIT_CHANGE_RATIO = 10
_LABEL_METRICS = ("accuracy", "f1", "mcc", "balanced_accuracy")


def propose_steps(
    sources: Mapping[str, Columns], sample: Columns | None, labels: Columns | None, metrics: Sequence[str], draft: Draft
) -> None:
    """Set the `metric`, `normalize`, `combine`, `postprocess` and `output.transform` keys."""
    hard_sources = [source for source in sources.values() if source.are_labels]
    first = next((source for source in sources.values() if not source.are_labels), None) or hard_sources[0]
    if not first.are_labels:
        _propose_conversions(sources, sample, labels, draft)
    if labels:
        guess, reason = _guess_metric(first, sample, labels)
        name = guess["use"] if isinstance(guess, dict) else guess
        question = Question(f"Is the competition's metric {name}? {reason}", name, metrics)
        answer = draft.resolve_question("metric", question)
        draft.set_key("metric", guess if answer == name else answer)
    if first.are_labels:
        draft.set_key("combine", "fusion" if first.list_length else "vote")
        return
    if hard_sources:
        paths = format_items([source.preview.display_path for source in hard_sources])
        draft.add_check("test", f"Labels in {paths}, and continuous predictions in other files. Should they be mixed?")
    if labels:
        draft.set_key("combine", "auto", "learns the blend, and any threshold that the metric needs")
    else:
        draft.set_key("combine", "weighted", "equal weights until sources give their own")
    _propose_postprocessor(first, sample, labels, draft)


def _guess_metric(source: Columns, sample: Columns | None, labels: Columns) -> tuple[Any, str]:
    """Return the metric's registry value, and the reason for the guess."""
    y = labels.numbers[~np.isnan(labels.numbers).any(axis=1)]
    list_length = source.list_length or _get_top_k(source, sample, labels)
    levels = parse_quantile_levels(source.names) if source.width > 1 else None
    if list_length:
        return {"use": "mapk", "k": list_length}, "The submission holds ranked lists"
    if source.are_labels:
        return "accuracy", "The predictions are labels"
    if levels:
        return {"use": "pinball", "quantile": levels}, "The columns are quantiles"
    if labels.width > 1:
        is_binary = np.isin(y, (0, 1)).all()
        if np.allclose(y.sum(axis=1), 1, atol=0.02):
            return ("logloss", "The labels are one-hot") if is_binary else ("kl", "The labels are soft")
        return ("auc", "The labels are 0 or 1") if is_binary else ("rmse", "The labels are numbers")
    class_count = len(labels.distinct_cells)
    if source.width > 1 or class_count == 2:
        # A sample of only zeros can stand for probabilities too.
        if sample and (sample.are_words or set(sample.distinct_cells) == {"0", "1"} or sample.width < source.width):
            return "accuracy", "The sample holds labels"
        return ("logloss", "There are several classes") if source.width > 1 else ("auc", "There are two classes")
    if class_count <= _MAX_GRADE_COUNT and not labels.are_text and not has_fractions(y):
        return "qwk", "The labels are grades"
    return "rmse", "The labels are numbers"


def _get_top_k(source: Columns, sample: Columns | None, labels: Columns | None) -> int:
    """Return the number of classes that each cell of `sample` lists; 0 for one class, even a name of several words."""
    if sample is None or source.width == 1 or not sample.list_length:
        return 0
    classes = [*infer_class_names(source.names, sample.distinct_cells), *(labels.distinct_cells if labels else ())]
    return 0 if sample.distinct_cells[0] in classes else sample.list_length


def _propose_postprocessor(source: Columns, sample: Columns | None, labels: Columns | None, draft: Draft) -> None:
    if source.width > 1 and parse_quantile_levels(source.names):
        draft.set_key("postprocess", "ordered", "so that the quantiles do not cross")
    elif sample and sample.width == 1 and source.width > 1:
        top_k = _get_top_k(source, sample, labels)
        if top_k:
            draft.set_key("postprocess", {"use": "topk", "k": top_k}, "the sample holds lists of classes")
        else:
            draft.set_key("postprocess", "argmax", "the sample has one column for the class")
    elif sample and sample.are_words and draft.keys.get("metric") not in _LABEL_METRICS:
        step = "threshold" if labels else {"use": "threshold", "at": 0.5}
        draft.set_key("postprocess", step, "the sample holds labels")


def _propose_conversions(
    sources: Mapping[str, Columns], sample: Columns | None, labels: Columns | None, draft: Draft
) -> None:
    """Convert each source to the labels' units, or else the blend to the sample's."""
    first = next(iter(sources.values()))
    steps = {name: _find_normalizer(source, labels) for name, source in sources.items()} if labels else {}
    converted = [name for name, step in steps.items() if step]
    if converted:
        text = f"The predictions of {format_items(converted)} are not in the labels' units. Convert them?"
        if not draft.confirm("normalize", text):
            return
        if all(step == steps[converted[0]] for step in steps.values()):
            draft.set_key("normalize", steps[converted[0]])
            return
        for name in converted:
            draft.keys["sources"][name]["normalize"] = steps[name]
    elif labels and _is_far_below(first, labels):
        draft.add_check("normalize", f"{_describe_medians('labels', labels, first)} Are they in the same units?")
    elif sample and _is_far_below(first, sample):
        text = _describe_medians("sample's values", sample, first)
        step = _find_unit_conversion(first, sample)
        if step is None:
            draft.add_check("output", f"{text} Are they in the same units?")
        elif draft.confirm("output", f"{text} Convert them?"):
            draft.keys.setdefault("output", {})["transform"] = step


def _find_normalizer(source: Columns, labels: Columns) -> Any:
    """Return the step that converts logits, logarithms or fractions to the units of `labels`, or None."""
    if source.width > 1:
        return "softmax" if labels.width == 1 and source.are_classes and source.profile.low < 0 else None
    if len(labels.distinct_cells) == 2:
        return "sigmoid" if source.profile.low < 0 and source.profile.outside_share >= 0.25 else None
    return _find_unit_conversion(source, labels) if _is_far_below(source, labels) else None


def _get_median(columns: Columns) -> float:
    return columns.profile.quantiles[2]


def _is_far_below(source: Columns, reference: Columns) -> bool:
    median = _get_median(source)
    return source.width == 1 and median > 0 and _get_median(reference) > max(1, _UNIT_CHANGE_RATIO * median)


def _describe_medians(title: str, reference: Columns, source: Columns) -> str:
    return f"The {title} are near {_get_median(reference):,.6g} and the predictions near {_get_median(source):.3g}."


def _find_unit_conversion(source: Columns, reference: Columns) -> Any:
    if source.profile.high <= 1.05 and reference.profile.high <= 100:
        return {"use": "scale", "by": 100}
    return "expm1" if abs(np.log1p(_get_median(reference)) - _get_median(source)) <= 1 else None
