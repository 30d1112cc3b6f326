"""Resolve the steps after the combiner, so that the written values are on the scale that the metric scores.

With `normalize: log1p` and `metric: rmse`, for example, `expm1` must run exactly once before scoring. It is added if
the registry lacks it, moved if it is under `output.transform`, and removed after a combiner that predicts the labels.

Steps declare their output `scale` and their `inverse`. Where a plugin declares nothing, its output decides: `evidence`
compares it with the OOF labels, and `inverses` with probe values that were passed through the normalizers. This module
edits the list of steps, and `checks` rejects what no edit can repair.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from kensemble._utils.arrays import Array
from kensemble._utils.notes import note
from kensemble.checks import Check
from kensemble.pipeline.fit import Recipe
from kensemble.pipeline.scale.checks import check_label_units, note_steps_leaving_units, reject_label_units
from kensemble.pipeline.scale.evidence import LabelEvidence
from kensemble.pipeline.scale.inverses import Normalization
from kensemble.pipeline.scale.steps import Steps, apply_steps, format_steps, has_relative_scale, predicts_labels
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Training
from kensemble.plugin.scoring import call_metric, is_scale_invariant
from kensemble.plugin.step import Plugin, Step
from kensemble.plugin.traits import MetricInput, Traits
from kensemble.plugin.truth import Truth
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry


@dataclass(frozen=True)
class OutputSteps:
    """The steps that run after the combiner, in place of the registry's."""

    postprocess: Steps
    transform_start: int = 0  # index of the first step of `output.transform` that still runs


@dataclass(frozen=True)
class ScaleResolution:
    """The output steps, and how they change what a learned combiner optimizes."""

    steps: OutputSteps
    scored_after: Steps = ()  # the combiner's candidates are scored after these steps
    has_decision_step: bool = False

    def make_recipe(self, combine: Step) -> Recipe:
        """Return the recipe that fits `combine` and the resolved post-processors."""
        if not combine.is_learned or not (self.scored_after or self.has_decision_step):
            return Recipe(combine, self.steps.postprocess)
        return Recipe(combine, self.steps.postprocess, self._adapt_truth)

    def _adapt_truth(self, truth: Truth) -> Truth:
        metric = truth.metric
        if self.scored_after:
            function = partial(_score_after_steps, self.scored_after, metric.plugin)
            traits = Traits(
                higher_is_better=metric.traits.higher_is_better,
                objective=metric.traits.objective,
                columnwise=metric.traits.columnwise,
            )
            metric = replace(metric, plugin=Plugin("metric", metric.name, function, traits))
        return replace(truth, metric=metric, has_decision_step=self.has_decision_step)


def resolve_scale(
    registry: ResolvedRegistry, blend: BlendSpec, trainings: Mapping[str, Training] | None = None
) -> ScaleResolution:
    """Return the steps that invert the normalizers exactly once, or reject the blend.

    `trainings` has each segment's normalized OOF predictions; it is None for a registry without labels.
    """
    if registry.metric is None or blend.is_text:
        return ScaleResolution(OutputSteps(blend.postprocess))
    resolutions = {}
    for segment in trainings or registry.segments:
        training = trainings[segment] if trainings else None
        resolution = _SegmentResolver(registry, blend, registry.metric, segment, training).resolve()
        resolutions[format_steps(resolution.steps.postprocess), resolution.steps.transform_start] = resolution
    if len(resolutions) > 1:
        chains = " and ".join(f"'{chain or 'none'}'" for chain, _ in resolutions)
        reject_label_units(
            registry,
            "the segments need different post-processors to reach the labels' units "
            f"({chains}). Give the sources of all segments the same normalize",
        )
    return next(iter(resolutions.values()))


class _SegmentResolver:
    """Resolves the output steps of one segment."""

    def __init__(
        self, registry: ResolvedRegistry, blend: BlendSpec, metric: Step, segment: str, training: Training | None
    ) -> None:
        self._registry = registry
        self._blend = blend
        self._metric = metric
        self._has_labels = training is not None
        self._may_add_steps = registry.checks.is_enabled(Check.LABEL_UNITS)
        self._evidence = LabelEvidence(training, blend.combine, metric)
        self._normalization = Normalization(blend.get_segment_sources(segment), registry.catalog, self._evidence)

    def resolve(self) -> ScaleResolution:
        """Return the registry's post-processors with calibration, one inverse and clipping, where they are needed."""
        needs_label_units = not is_scale_invariant(self._metric) and self._metric.traits.takes is not MetricInput.TEXT
        postprocess = self._align_segments(self._blend.postprocess)
        transform = self._registry.transform if self._may_add_steps else ()

        # After ranks or z-scores, a transform may approach the labels by chance, but it inverts nothing.
        is_relative = any(map(has_relative_scale, self._normalization.steps))
        inverses = self._normalization.find_inverses(postprocess if is_relative else (*postprocess, *transform))
        transform_start = 0
        if inverses:
            # The transform's steps up to the last inverse become post-processors, or are removed.
            last_index = inverses[-1][-1]
            transform_start = max(last_index + 1 - len(postprocess), 0)
            postprocess = self._keep_one_inverse(postprocess, transform[:transform_start], inverses)
        elif needs_label_units:
            postprocess = (*self._get_missing_inverse(postprocess), *postprocess)

        if needs_label_units:
            check_label_units(self._registry, self._evidence, self._normalization.steps, postprocess, bool(inverses))
            if not inverses:
                note_steps_leaving_units(self._evidence, self._blend.postprocess)

        scored_after = self._get_steps_before_scoring(postprocess)
        has_decision_step = any(map(self._evidence.is_decision_step, postprocess))
        postprocess += self._get_clip_steps(has_transform=len(transform) > transform_start)
        return ScaleResolution(OutputSteps(postprocess, transform_start), scored_after, has_decision_step)

    def _align_segments(self, postprocess: Steps) -> Steps:
        """Put all segments on one scale under a metric that ignores scale but compares rows of different segments."""
        registry = self._registry
        metric = self._metric
        if len(registry.segments) == 1 or metric.per is not None or not is_scale_invariant(metric):
            return postprocess
        if any(map(predicts_labels, postprocess)):
            return postprocess
        normalizers = _select_segment_scalers([step for source in self._blend.sources for step in source.normalize])
        uncalibrated = _select_segment_scalers([*postprocess, *registry.transform])
        if not self._has_labels:
            uncalibrated += normalizers
        if uncalibrated:
            reject_label_units(
                registry,
                f"{uncalibrated[0]} scales each segment separately, but {metric.name} compares rows across "
                f"segments. Remove {uncalibrated[0].name}, give the metric a `per`, or use it under normalize with "
                "oof and labels, which calibrate the segments",
            )
        if not (self._has_labels and self._may_add_steps and (normalizers or self._blend.combine.is_learned)):
            return postprocess
        note(f"each segment is calibrated to the labels, since {metric.name} compares rows across segments")
        return (registry.catalog.create_step("postprocessor", "calibrate"), *postprocess)

    def _keep_one_inverse(self, postprocess: Steps, transform: Steps, inverses: list[list[int]]) -> Steps:
        """Return `postprocess` and `transform` as one list, in which the first inverse precedes every learned step.

        `inverses` index the joined list. After a combiner that predicts the labels, the first is removed too.
        """
        steps = (*postprocess, *transform)
        indices, *repetitions = inverses
        inverse = [steps[index] for index in indices]
        inverse_name = format_steps(inverse)
        for repetition in repetitions:
            note(f"a second inverse, {format_steps([steps[index] for index in repetition])}, is left out")
        removed = set(indices).union(*repetitions)
        leading = tuple(takewhile(lambda step: not step.is_learned, steps[: indices[0]]))
        trailing = tuple(step for index, step in enumerate(steps) if index >= len(leading) and index not in removed)

        if not self._evidence.combiner_predicts_labels:
            if indices[-1] >= len(postprocess):
                note(f"{inverse_name} runs before scoring, since it brings the blend to the labels' units")
            return (*leading, *inverse, *trailing)
        combiner_name = self._blend.combine.name
        if not leading or indices[0] >= len(postprocess):
            note(f"{inverse_name} is left out, since {combiner_name} already predicts in the labels' units")
            return (*leading, *trailing)

        # The options of the leading steps are on the normalized scale, so the prediction is mapped there first.
        chains = self._normalization.chains_to_invert or self._normalization.chains
        normalizers = self._normalization.get_declared_inverse(inverse) or (chains[0] if chains else ())
        if not normalizers:
            reject_label_units(
                self._registry,
                f"{combiner_name} predicts in the labels' units, but postprocess {format_steps(leading)} expects the "
                f"scale before {inverse_name}. Remove {inverse_name}, and give the other steps in the labels' units",
            )
        return (*normalizers, *leading, *inverse, *trailing)

    def _get_missing_inverse(self, postprocess: Steps) -> Steps:
        """Return the inverse to insert after the combiner, for a registry that has none."""
        if not self._may_add_steps:
            return ()
        chains = self._normalization.chains_to_invert
        if not chains or self._evidence.combiner_predicts_labels:
            return ()
        if any(step.traits.decides and not step.is_learned for step in postprocess):
            return ()  # its cut points are on the normalized scale
        chain_names = " and ".join(map(format_steps, chains))
        inverse = self._normalization.get_declared_inverse(chains[0])
        if inverse is not None and len(chains) == 1:
            note(f"{format_steps(inverse)} inverts {chain_names}, since {self._metric.name} needs the labels' units")
            return inverse
        if not any(map(predicts_labels, postprocess)):
            reject_label_units(
                self._registry,
                f"no declared inverse undoes normalize {chain_names}, and {self._metric.name} needs the "
                "labels' units. Give all sources one normalizer and add its inverse under postprocess, "
                "or use combine: linear",
            )
        return ()

    def _get_steps_before_scoring(self, postprocess: Steps) -> Steps:
        """Return the leading post-processors that an averaging combiner's candidates need to reach label units."""
        if not self._blend.combine.is_learned or self._metric.traits.takes is MetricInput.ORDER:
            return ()
        fixed_steps = tuple(takewhile(lambda step: not step.is_learned and step.per in (None, "row"), postprocess))
        inverses = self._normalization.find_inverses(fixed_steps)
        if not inverses or self._evidence.combiner_predicts_labels:
            return ()
        last_index = inverses[0][-1]
        return fixed_steps[: last_index + 1]

    def _get_clip_steps(self, has_transform: bool) -> Steps:
        """Return the step that clips the written values as the metric clips the scored ones."""
        bounds = self._metric.traits.bounds
        if bounds is None or not self._may_add_steps or (has_transform and not self._has_labels):
            return ()
        options = {name: float(bound) for name, bound in zip(("low", "high"), bounds) if bound is not None}
        return (replace(self._registry.catalog.create_step("postprocessor", "clip_to_metric"), options=options),)


def _select_segment_scalers(steps: Sequence[Step]) -> list[Step]:
    """Return the steps that rank or standardize a whole segment, and not each group or row."""
    return [step for step in steps if has_relative_scale(step) and step.per is None]


def _score_after_steps(
    steps: Steps,
    metric: Plugin,
    y: Array,
    pred: Array,
    weight: Array | None = None,
    task: str = "",
    columns: Sequence[str] = (),
    metadata: Metadata = NO_METADATA,
    **options: Any,
) -> float:
    """Return the score of `metric` on `pred` after `steps`."""
    pred = apply_steps(steps, pred, columns, metadata)
    return call_metric(Step(metric, options), y, pred, weight, task=task, columns=columns, metadata=metadata)
