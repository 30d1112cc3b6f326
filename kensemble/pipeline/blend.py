"""Fit a blend on the OOF rows: load them, check them, cross-validate, and keep what the test rows need."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.progress import report_progress
from kensemble.data.context import ExecutionContext
from kensemble.data.dataset import Dataset
from kensemble.data.metadata_values import MetadataType
from kensemble.data.submission import SubmissionLayout
from kensemble.pipeline.checks.output import Expectations, derive_expectations
from kensemble.pipeline.checks.sequence import check_oof_blend, check_oof_sources, check_training_data
from kensemble.pipeline.fit import FittedPipeline, Recipe
from kensemble.pipeline.output import LabelEncoding, SubmissionFormatter
from kensemble.pipeline.predict import Predictor
from kensemble.pipeline.scale import OutputSteps, resolve_scale
from kensemble.pipeline.training import BlendEvaluation, LabelledDataset, evaluate_blend, load_labelled_dataset
from kensemble.pipeline.weights import resolve_column_weights
from kensemble.plugin.model import Training
from kensemble.plugin.traits import LABEL_INPUTS
from kensemble.registry.resolved import BlendSpec


@dataclass(frozen=True)
class FittedBlend:
    """Everything that predicting the test rows needs from the OOF rows. The defaults suit a registry without labels."""

    models: Mapping[str, FittedPipeline] = field(default_factory=dict)  # by segment
    label_encoding: LabelEncoding = field(default_factory=LabelEncoding)
    expectations: Expectations = field(default_factory=Expectations)
    steps: OutputSteps | None = None  # None runs the registry's steps as written
    metadata_types: Mapping[str, MetadataType] = field(default_factory=dict)  # of the columns that the steps read
    columns: tuple[str, ...] = ()  # the prediction columns, in the order in which the models take them

    def create_predictor(self, test: Dataset, blend: BlendSpec) -> Predictor:
        """Return the predictor of `test`, whose metadata columns are then parsed as those of the OOF rows were."""
        test.metadata_types.update(self.metadata_types)
        steps = self.steps or OutputSteps(blend.postprocess)
        return Predictor(
            test,
            replace(blend, postprocess=steps.postprocess),
            self.models,
            self.label_encoding.classes,
            transform_start=steps.transform_start,
        )


@dataclass(frozen=True, eq=False)
class OofFit:
    """A fitted blend, with the OOF rows that it was fitted on and its predictions of them."""

    fit: FittedBlend
    labelled: LabelledDataset
    evaluation: BlendEvaluation

    def create_oof_frame(self) -> pl.DataFrame:
        """Return the ids and held-out predictions of the scored rows, as a source of another blend needs them."""
        oof = self.labelled.oof
        formatter = SubmissionFormatter(oof, SubmissionLayout((), oof.ids.names, None))
        return next(formatter.iter_frames([self.evaluation.held_out]))[self.evaluation.scored_rows]


def fit_blend(context: ExecutionContext, blend: BlendSpec, test: Dataset | None) -> OofFit:
    """Fit `blend` on the registry's OOF rows. With `test`, the prediction columns follow its order."""
    report_progress("Reading OOF", 0, 1)
    labelled = load_labelled_dataset(context, [blend], test)
    trainings = labelled.load_training_data(blend, allow_float32=blend.combine.traits.float32)
    check_oof_sources(labelled.oof, blend, trainings, test)

    report_progress("Fitting", 0, 1)
    evaluation, steps = train_blend(labelled, blend, trainings)
    check_oof_blend(context.registry, evaluation)

    fit = FittedBlend(
        models={segment: result.pipeline for segment, result in evaluation.segments.items()},
        label_encoding=_create_label_encoding(labelled),
        expectations=derive_expectations(labelled, evaluation),
        steps=steps,
        metadata_types=dict(sorted(labelled.oof.metadata_types.items())),
        columns=labelled.oof.columns,
    )
    return OofFit(fit, labelled, evaluation)


def resolve_recipe(
    labelled: LabelledDataset, blend: BlendSpec, trainings: Mapping[str, Training]
) -> tuple[Recipe, OutputSteps]:
    """Check `blend` on `trainings`, by segment, and return the recipe to fit with its output steps."""
    registry = labelled.oof.context.registry
    check_training_data(labelled, blend, trainings)
    resolution = resolve_scale(registry, blend, trainings)
    column_weights: dict[str, Array] = {}
    for segment in trainings:
        sources = blend.get_segment_sources(segment)
        column_weights.update(resolve_column_weights(sources, labelled.oof.columns, labelled.truth.columns))
    recipe = replace(resolution.make_recipe(blend.combine), column_weights=column_weights)
    return recipe, resolution.steps


def train_blend(
    labelled: LabelledDataset, blend: BlendSpec, trainings: Mapping[str, Training]
) -> tuple[BlendEvaluation, OutputSteps]:
    """Check and cross-validate `blend` on `trainings`, by segment. The predictions are rounded as the output is."""
    registry = labelled.oof.context.registry
    recipe, steps = resolve_recipe(labelled, blend, trainings)
    evaluation = evaluate_blend(labelled, recipe, trainings)

    digits = registry.config.output.digits
    if digits is not None and not registry.transform[steps.transform_start :]:
        evaluation = replace(
            evaluation,
            held_out=_round_as_written(evaluation.held_out, digits),
            in_sample=_round_as_written(evaluation.in_sample, digits),
            repeated_held_out=tuple(_round_as_written(values, digits) for values in evaluation.repeated_held_out),
        )
    return evaluation, steps


def _round_as_written(values: Array, digits: int) -> Array:
    if values.dtype.kind != "f":
        return values
    rounded = np.round(values, digits)
    # np.round multiplies by 10**digits first, which can move a value across a tie; the CSV writer does not.
    is_near_tie = np.abs(np.abs(values - rounded) * 10.0**digits - 0.5) < 1e-6
    rounded[is_near_tie] = [round(value, digits) for value in values[is_near_tie].tolist()]
    return rounded


def _create_label_encoding(labelled: LabelledDataset) -> LabelEncoding:
    truth = labelled.truth
    frame = labelled.labels.frame
    return LabelEncoding(
        classes=truth.columns,
        words=labelled.labels.binary_names,
        pick_class=truth.task == "multiclass" and truth.metric.traits.takes in LABEL_INPUTS,
        label_column=frame.columns[0] if frame is not None and frame.width == 1 else "",
    )
