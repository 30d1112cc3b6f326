"""Predict the test rows as probabilities or in label units: before decisions, output transforms and overrides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.notes import suppress_notes
from kensemble.data.dataset import Dataset
from kensemble.exceptions import KensembleError
from kensemble.pipeline.blend import FittedBlend, resolve_recipe
from kensemble.pipeline.checks.output import Expectations, derive_expectations
from kensemble.pipeline.checks.sequence import check_oof_sources
from kensemble.pipeline.checks.sources import check_source_values
from kensemble.pipeline.fit import FittedPipeline, Recipe, fit_pipeline
from kensemble.pipeline.output import LabelEncoding
from kensemble.pipeline.predict import Predictor
from kensemble.pipeline.scale import OutputSteps, resolve_scale
from kensemble.pipeline.statistics import SegmentStatistics
from kensemble.pipeline.steps import are_class_probabilities
from kensemble.pipeline.training import BlendEvaluation, LabelledDataset, evaluate_blend, load_labelled_dataset
from kensemble.plugin.model import Training
from kensemble.plugin.scoring import is_scale_invariant
from kensemble.plugin.step import Step
from kensemble.plugin.traits import LABEL_INPUTS, Scale
from kensemble.plugin.truth import Truth

_RANGE_TOLERANCE = 1e-6
_MAX_MEAN_EXCESS = 0.02  # allows a small negative weight
_MIN_RANK_SAMPLE_SIZE = 200
_MIN_DISTINCT_RANK_FRACTION = 0.99  # rounded probabilities also lie on a grid, but they repeat


class ScoresError(KensembleError):
    """The blend gives ranks, scores or classes where probabilities or label units are required."""


@dataclass(frozen=True, eq=False)
class SoftBlend:
    """The registry's blend, with only those post-processors that precede its first decision step."""

    test: Dataset
    recipe: Recipe
    labelled: LabelledDataset | None = None
    trainings: Mapping[str, Training] = field(default_factory=dict)  # by segment

    @classmethod
    def load(cls, test: Dataset) -> "SoftBlend":
        """Resolve the steps of the blend, and read its OOF rows if the registry has labels."""
        registry = test.context.registry
        blend = registry.blend
        if not registry.config.labels:
            postprocess = resolve_scale(registry, blend).steps.postprocess
            return cls(test, Recipe(blend.combine, _drop_decision_steps(postprocess)))
        labelled = load_labelled_dataset(test.context, [blend], test)
        trainings = labelled.load_training_data(blend, allow_float32=blend.combine.traits.float32)
        check_oof_sources(labelled.oof, blend, trainings, test)
        recipe, _ = resolve_recipe(labelled, blend, trainings)
        recipe = replace(
            recipe,
            postprocess=_drop_decision_steps(recipe.postprocess),
            adapt_truth=partial(_request_scores, recipe.adapt_truth),
        )
        return cls(test, recipe, labelled, trainings)

    def drop_last_step(self) -> "SoftBlend":
        return replace(self, recipe=replace(self.recipe, postprocess=self.recipe.postprocess[:-1]))

    @cached_property
    def evaluation(self) -> BlendEvaluation | None:
        """The fit on all OOF rows with its held-out predictions; None without labels."""
        return evaluate_blend(self.labelled, self.recipe, self.trainings) if self.labelled else None

    def predict(self, model_index: int | None, fold_code: int | None, require_probabilities: bool) -> Array:
        """Return the test rows' blend, (rows[, columns]), of the fold model `model_index`, fitted without `fold_code`.

        Where they are None, all models and all OOF rows are used.
        """
        metric = self.test.context.registry.metric
        if require_probabilities or metric is None or is_scale_invariant(metric):  # other metrics enforce label units
            self._check_declared_scale()
        predictor = replace(self._create_predictor(fold_code), model_index=model_index)
        values = np.concatenate(list(predictor.iter_blocks()))
        expectations = Expectations()
        if self.labelled and self.evaluation:
            expectations = derive_expectations(self.labelled, self.evaluation)
        for segment, statistics in predictor.statistics.items():
            check_source_values(statistics, self.recipe.combine, expectations.profiles.get(segment))
        if require_probabilities:
            self._check_probabilities(values, predictor)
        return values

    def _create_predictor(self, fold_code: int | None) -> Predictor:
        registry = self.test.context.registry
        fit = FittedBlend(steps=OutputSteps(self.recipe.postprocess, transform_start=len(registry.transform)))
        if self.labelled:
            fit = replace(
                fit,
                models={segment: self._fit_segment(segment, fold_code) for segment in self.trainings},
                label_encoding=LabelEncoding(self.labelled.truth.columns),
                metadata_types=self.labelled.oof.metadata_types,
            )
        return fit.create_predictor(self.test, registry.blend)

    def _fit_segment(self, segment: str, fold_code: int | None) -> FittedPipeline:
        if fold_code is None or not self.recipe.is_learned:
            assert self.evaluation
            return self.evaluation.segments[segment].pipeline
        training = self.trainings[segment]
        assert training.truth.fold is not None
        with suppress_notes():  # each fold would repeat them
            return fit_pipeline(self.recipe, training.take(training.truth.fold != fold_code))

    def _check_declared_scale(self) -> None:
        """Raise `ScoresError` if a step leaves the labels' scale and no later step returns to it."""
        for source in self.test.context.registry.blend.sources:
            rescaling_step = None
            for step in (*source.normalize, self.recipe.combine, *self.recipe.postprocess):
                is_invertible = rescaling_step is None or rescaling_step.traits.inverse is not None
                if step.traits.scale in (Scale.LABEL, Scale.PROBABILITY):
                    if step.is_learned or is_invertible:
                        rescaling_step = None
                elif is_invertible and (step.traits.rescales or step.traits.scale not in (None, Scale.UNCHANGED)):
                    rescaling_step = step
            if rescaling_step:
                scale = rescaling_step.traits.scale or Scale.STANDARDIZED
                raise ScoresError(f"after {rescaling_step.name} the blend is on the {scale} scale")

    def _check_probabilities(self, values: Array, predictor: Predictor) -> None:
        """Raise `ScoresError` unless `values`, the (rows[, columns]) that `predictor` gave, can be probabilities."""
        _check_probability_range(values, "the blend")
        is_multiclass = self.labelled and self.labelled.truth.task == "multiclass"
        if is_multiclass and not are_class_probabilities([values]):
            raise ScoresError("the blend's class scores do not sum to 1 in each row")
        # Averaging or clipping can bring scores between 0 and 1 without making them probabilities.
        combine = self.recipe.combine
        keeps_scale = not combine.is_learned or combine.traits.scale is Scale.UNCHANGED
        if keeps_scale and all(step.traits.scale is Scale.UNCHANGED for step in self.recipe.postprocess):
            for statistics in predictor.statistics.values():
                _check_source_probabilities(statistics)
                if not self.recipe.postprocess and not are_class_probabilities([values]):
                    _check_blend_between_sources(statistics, combine)


def _check_source_probabilities(statistics: SegmentStatistics) -> None:
    for name, sample in zip(statistics.stream.names, statistics.normalized):
        _check_probability_range(sample, f"source '{name}'", allow_classes=True)
        if _are_ranks(sample.reshape(len(sample), -1)[:, 0], len(statistics.stream.rows)):
            raise ScoresError(f"source '{name}' holds ranks")


def _check_blend_between_sources(statistics: SegmentStatistics, combine: Step) -> None:
    """Raise `ScoresError` if `combine` is no average of the sources, as a mean of their powers or ranks is not."""
    sources = statistics.normalized
    blend = statistics.blend.sample
    if np.abs(blend - blend.clip(sources.min(axis=0), sources.max(axis=0))).mean() > _MAX_MEAN_EXCESS:
        raise ScoresError(f"{combine.name} gives values outside the range of each row's sources")


def _are_ranks(sample: Array, row_count: int) -> bool:
    """Return whether `sample`, (rows,), is from the ranks of `row_count` rows, scaled to the range from 0 to 1."""
    if len(sample) < _MIN_RANK_SAMPLE_SIZE or len(np.unique(sample)) < _MIN_DISTINCT_RANK_FRACTION * len(sample):
        return False
    if abs(np.median(sample) - 0.5) > 0.1:
        return False
    # Tied rows have half ranks. The divisor is the row count, or differs from it by 1.
    half_ranks = 2 * np.outer(row_count + np.arange(-1, 2), sample)
    return bool((np.abs(half_ranks - half_ranks.round()) < 0.1).all(axis=1).any())


def _check_probability_range(values: Array, subject: str, allow_classes: bool = False) -> None:
    if values.dtype.kind != "f" or (not allow_classes and np.isin(values, (0, 1)).all()):
        raise ScoresError(f"{subject} holds only classes")
    if values.min() < -_RANGE_TOLERANCE or values.max() > 1 + _RANGE_TOLERANCE:
        raise ScoresError(f"{subject} ranges from {values.min():.4g} to {values.max():.4g}")


def _drop_decision_steps(steps: Sequence[Step]) -> tuple[Step, ...]:
    return tuple(takewhile(lambda step: not step.traits.decides, steps))


def _request_scores(adapt_truth: Callable[[Truth], Truth] | None, truth: Truth) -> Truth:
    """Return a truth for which a learned combiner predicts no classes."""
    truth = adapt_truth(truth) if adapt_truth else truth
    return replace(truth, has_decision_step=True) if truth.metric.traits.takes in LABEL_INPUTS else truth
