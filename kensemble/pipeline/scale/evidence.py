"""Infer what steps do to the scale by running them on a sample of the OOF rows and comparing with the labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.notes import suppress_notes
from kensemble.pipeline.fit import Recipe, fit_pipeline, predict_training
from kensemble.pipeline.scale.steps import LABEL_SCALES, get_scale, try_steps
from kensemble.plugin.model import Training
from kensemble.plugin.step import Step
from kensemble.plugin.traits import LABEL_INPUTS

_SAMPLE_CELL_COUNT = 20_000
_MIN_SAMPLE_ROW_COUNT = 200
_MAX_ERROR_RATIO = 0.75  # of two mean squared errors; above it the labels do not distinguish two scales


@dataclass(frozen=True)
class LabelEvidence:
    """Tests of steps against one segment's labels. Without numeric labels, only declared traits make one true."""

    training: Training | None
    combine: Step
    metric: Step

    def is_closer_to_labels(self, steps: Sequence[Step], *, baseline: Sequence[Step]) -> bool:
        """Return whether the sources' mean is clearly closer to the labels after `steps` than after `baseline`."""
        if self._sample is None:
            return False
        labels = self._sample.truth.y
        bounds = (labels.min() - np.ptp(labels), labels.max() + np.ptp(labels))  # limit the influence of outliers

        def compute_clipped_error(candidate: Sequence[Step]) -> float:
            values = self._transform_sample(candidate)
            return _compute_mse(None if values is None else values.clip(*bounds), labels)

        return compute_clipped_error(steps) < _MAX_ERROR_RATIO * compute_clipped_error(baseline)

    @cached_property
    def combiner_predicts_labels(self) -> bool:
        """Whether the combiner predicts in label units, whatever the scale of its sources."""
        if not self.combine.is_learned or self._sample is None:
            return False
        if self.combine.traits.scale is not None:
            return self.combine.traits.scale in LABEL_SCALES
        # Halving the sources halves an average of them, and leaves a regression on them unchanged.
        original = self._fit_scaled_sources(self._sample, 1.0)
        halved = self._fit_scaled_sources(self._sample, 0.5)
        return original.dtype.kind != "f" or _compute_mse(halved, original) < _compute_mse(halved, original / 2)

    def restores_label_units(self, step: Step, earlier_steps: Sequence[Step]) -> bool:
        """Return whether `step` changes the units toward the labels', as opposed to clipping or adjusting values."""
        if not self.is_closer_to_labels([*earlier_steps, step], baseline=earlier_steps):
            return False
        before = self._transform_sample(earlier_steps)
        after = self._transform_sample([*earlier_steps, step])
        if before is None or after is None:
            return False
        if get_scale(step) in LABEL_SCALES:
            return True
        is_clip = np.mean(before == after) > 0.5
        is_adjustment = np.mean(np.abs(after - before) <= 0.5 * np.maximum(np.abs(before), np.abs(after))) > 0.9
        return not (is_clip or is_adjustment or self.is_decision_step(step))

    def is_decision_step(self, step: Step) -> bool:
        """Return whether `step` turns scores into labels: by declaration, or else by its output on the OOF rows."""
        if step.traits.decides:
            return True
        if step.is_learned or get_scale(step) is not None or self.metric.traits.takes not in LABEL_INPUTS:
            return False
        values = self._transform_sample([step])
        return self._sample is not None and values is not None and bool(np.isin(values, self._sample.truth.y).all())

    def keeps_labels_unchanged(self, step: Step) -> bool:
        """Return whether `step` leaves the labels unchanged, as zscore does to labels that are z-scores."""
        if self._sample is None or self._sample.truth.task not in ("regression", "multitarget"):
            return False
        labels = self._sample.truth.y
        return _compute_mse(try_steps([step], labels), labels) < 0.01 * float(labels.var())

    def differs_from_label_mean(self, steps: Sequence[Step]) -> bool:
        """Return whether the mean after `steps` differs from the mean label by over a factor of 2, beyond noise."""
        values = self._transform_sample(steps)
        if self._sample is None or values is None:
            return False
        labels = self._sample.truth.y
        difference = abs(values.mean() - labels.mean())
        return bool(difference > max(abs(values.mean()) / 2, abs(labels.mean()) / 2, labels.std() / 4))

    @cached_property
    def _sample(self) -> Training | None:
        """A seeded sample of the OOF rows, or None where there are no numeric labels to compare with."""
        if self.training is None or self.training.truth.y.shape != self.training.preds.shape[1:]:
            return None
        truth = self.training.truth
        row_count = min(len(truth), max(_SAMPLE_CELL_COUNT // truth.y[0].size, _MIN_SAMPLE_ROW_COUNT))
        return self.training.take(np.sort(np.random.default_rng(0).choice(len(truth), row_count, replace=False)))

    def _transform_sample(self, steps: Sequence[Step]) -> Array | None:
        """Return the mean of the normalized sources after `steps`, shaped like the sample's labels."""
        if self._sample is None:
            return None
        return try_steps(steps, self._sample.preds.mean(axis=0), self._sample.truth.columns, self._sample.metadata)

    def _fit_scaled_sources(self, sample: Training, factor: float) -> Array:
        """Return the combiner's in-sample predictions when every source is multiplied by `factor`."""
        training = replace(sample, preds=factor * sample.preds)
        with suppress_notes():
            return predict_training(fit_pipeline(Recipe(self.combine), training), training)


def _compute_mse(values: Array | None, expected: Array) -> float:
    """Return the mean squared error, which is infinite where `values` is None."""
    if values is None:
        return np.inf
    with np.errstate(over="ignore"):
        return float(np.mean((values - expected) ** 2))
