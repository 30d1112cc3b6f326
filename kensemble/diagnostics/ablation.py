"""Measure the effect on a blend of removing each source."""

from collections.abc import Iterator, Sequence

import numpy as np

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.notes import note, suppress_notes
from kensemble._utils.progress import report_progress
from kensemble.exceptions import KensembleError
from kensemble.pipeline.bootstrap import GainEstimate, GainEstimator, average_gains
from kensemble.pipeline.cross_validation import CrossValidationResult, iter_ablated_predictions
from kensemble.pipeline.fit import Recipe
from kensemble.pipeline.steps import apply_combiner, are_class_probabilities
from kensemble.plugin.model import Training
from kensemble.plugin.step import Step
from kensemble.plugin.truth import Truth

# A segment's rows, and the result of cross-validating the recipe on them with all sources.
FittedSegment = tuple[Training, CrossValidationResult]


def estimate_source_gains(
    recipe: Recipe, segments: Sequence[FittedSegment], truth: Truth, names: Sequence[str]
) -> dict[str, GainEstimate | KensembleError]:
    """Return what each of `names` adds to the held-out score (positive if it helps), or why it cannot be left out.

    `truth` describes the scored rows of `segments`, one segment after another.
    """
    repeat_count = 1 + len(segments[0][1].repeated_held_out)
    by_repeat = [list(_iter_gains(recipe, segments, truth, names, repeat)) for repeat in range(repeat_count)]
    result: dict[str, GainEstimate | KensembleError] = {}
    for name, outcomes in zip(names, zip(*by_repeat)):
        errors = [outcome for outcome in outcomes if isinstance(outcome, KensembleError)]
        result[name] = errors[0] if errors else average_gains(outcomes)
    return result


def _iter_gains(
    recipe: Recipe, segments: Sequence[FittedSegment], truth: Truth, names: Sequence[str], repeat: int
) -> Iterator[GainEstimate | KensembleError]:
    def select_scored_rows(predictions: Sequence[Array]) -> Array:
        return np.concatenate([values[result.scored_rows] for values, (_, result) in zip(predictions, segments)])

    estimator = GainEstimator(truth, select_scored_rows([result.get_held_out(repeat) for _, result in segments]))
    by_segment = [_iter_segment_predictions(recipe, *segment, names, repeat) for segment in segments]
    for index, outcomes in enumerate(zip(*by_segment)):
        report_progress("Leaving out each source", index + 1, len(names))
        errors = [outcome for outcome in outcomes if isinstance(outcome, KensembleError)]
        if errors:
            yield errors[0]
        else:
            change = estimator.estimate_gain(select_scored_rows(outcomes))
            yield GainEstimate(0 - change.value, 0 - change.high, 0 - change.low)  # subtracting avoids -0.0


def _iter_segment_predictions(
    recipe: Recipe, training: Training, result: CrossValidationResult, names: Sequence[str], repeat: int
) -> Iterator[Array | KensembleError]:
    """Yield the segment's held-out predictions without each of `names`, which need not be among its sources."""
    indices = [training.names.index(name) for name in names if name in training.names]
    ablations = iter_ablated_predictions(recipe, training, result, indices, repeat)
    for name in names:
        if name not in training.names:
            yield result.get_held_out(repeat)
        elif len(training.names) == 1:
            yield KensembleError("it is the only source of its segment")
        else:
            yield next(ablations)


def compute_ablation_changes(step: Step, preds: Array, weights: Array, names: tuple[str, ...]) -> dict[str, float]:
    """Return the mean absolute change of a fixed blend without each source; for text, the fraction of changed cells."""
    are_probabilities = are_class_probabilities(preds)
    baseline = apply_combiner(step, preds, weights, names, are_probabilities)
    changes: dict[str, float] = {}
    if len(names) < 2:
        return changes
    for index, name in enumerate(names):
        report_progress("Leaving out each source", index, len(names))
        kept = np.delete(np.arange(len(names)), index)
        kept_names = names[:index] + names[index + 1 :]
        try:
            with suppress_notes():
                blend = apply_combiner(step, preds[kept], weights[kept], kept_names, are_probabilities)
        except KensembleError as error:
            note(f"cannot be left out: {error}", subject=name)
        else:
            changes[name] = float(np.mean(blend != baseline if is_text(baseline) else np.abs(blend - baseline)))
    return changes
