"""The order in which the checks run. `build`, `check`, `freeze` and `compare` all call these functions.

1. While a dataset is opened and read: ids, column roles and outliers (`kensemble.data`, `checks.roles`).
2. `check_oof_sources`, once the OOF files are read.
3. `check_training_data`, before each blend is fitted; then `pipeline.scale` checks the labels' units.
4. `check_oof_blend`, after the fit.
5. `check_test_predictions`, once the output is written and before it replaces an existing file.
"""

from collections.abc import Mapping

import numpy as np

from kensemble._utils.notes import note
from kensemble.data.dataset import Dataset
from kensemble.exceptions import KensembleError
from kensemble.pipeline.checks.draws import check_draw_counts
from kensemble.pipeline.checks.features import check_features
from kensemble.pipeline.checks.labels import check_label_leaks, note_leaking_sources, note_missing_decision_step
from kensemble.pipeline.checks.output import OutputValidator, check_crossed_quantiles, check_label_scale
from kensemble.pipeline.checks.sources import check_better_than_chance, check_source_values
from kensemble.pipeline.output import SubmissionFormatter
from kensemble.pipeline.predict import Predictor
from kensemble.pipeline.training import BlendEvaluation, LabelledDataset
from kensemble.plugin.model import Training
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry


def check_oof_sources(
    oof: Dataset, blend: BlendSpec, trainings: Mapping[str, Training], test: Dataset | None = None
) -> None:
    """Check the sources' OOF predictions, by segment, against the labels and against the `test` files."""
    for training in trainings.values():
        check_better_than_chance(oof, training, blend)
        note_leaking_sources(training)
    if test and blend.needs_spread:
        check_draw_counts(oof, test, blend)


def check_training_data(labelled: LabelledDataset, blend: BlendSpec, trainings: Mapping[str, Training]) -> None:
    """Check that the steps of `blend` can be fitted on `trainings`, which `labelled` has just loaded."""
    for segment, training in trainings.items():
        check_source_values(labelled.statistics[segment], blend.combine)
        check_label_leaks(labelled.oof, blend.combine, training)
    check_features(labelled.oof, blend, trainings)


def check_oof_blend(registry: ResolvedRegistry, evaluation: BlendEvaluation) -> None:
    """Check the blend's predictions of the OOF rows against the labels."""
    truth = evaluation.truth
    note_missing_decision_step(registry, truth, evaluation.in_sample)
    check_label_scale(registry, truth, evaluation.in_sample)
    if np.isnan(evaluation.in_sample_score):
        raise KensembleError(f"{truth.metric.title} is NaN for this blend of the OOF rows, so it cannot be scored")


def check_test_predictions(predictor: Predictor, formatter: SubmissionFormatter, validator: OutputValidator) -> None:
    """Check the test files and the output, once every block has passed through all three arguments."""
    for segment, statistics in predictor.statistics.items():
        check_crossed_quantiles(statistics)
        check_source_values(statistics, predictor.blend.combine, validator.expectations.profiles.get(segment))
    validator.check_format()
    if formatter.numeric_cell_count:
        validator.check_fractions(predictor, formatter)
        validator.check_probabilities(predictor, formatter)
        validator.check_magnitude(predictor, formatter)
    validator.check_not_constant(predictor)


def note_step_mismatches(registry: ResolvedRegistry, blend: BlendSpec) -> None:
    """Note settings that are valid but do not have the effect that they suggest."""
    if blend.combine.is_learned and any(source.column_weights for source in blend.sources):
        note(f"{blend.combine.name} learns its own weights, so the weights by column are not used")
    metric = registry.metric
    if metric is None:
        return
    if registry.config.labels is None and not blend.forecast and not any(source.config.lb for source in blend.sources):
        note(f"nothing is scored with {metric.name} until the registry has oof and labels")
    normalizers = [step for source in blend.sources for step in source.normalize]
    for step in (*normalizers, *blend.postprocess):
        if step.traits.rescales and step.per not in (None, metric.per):
            note(f"{step} changes what {metric.name} measures: differences between one {step.per} and another are lost")
