"""The `auto` combiner: cross-fit candidate blends, mix the best, and add the metric's decision rule.

`candidates` lists and fits the blends, `estimates` compares held-out losses, `selection` chooses the shares, and
`rules` fits the decision rule. This module refits the chosen blends and assembles the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean, iter_row_slices
from kensemble._utils.notes import suppress_notes
from kensemble._utils.progress import report_progress
from kensemble._utils.threads import limit_blas_threads, map_in_threads
from kensemble.builtin.auto.candidates import Calibrated, CandidateFitter, Complexity
from kensemble.builtin.auto.rules import fit_decision_rule, needs_decision_rule, use_proper_metric
from kensemble.builtin.auto.selection import Selection, Trial, select_candidates
from kensemble.builtin.features import (
    WithFeatures,
    attach_features,
    has_no_group_features,
    list_feature_columns,
    list_spread_features,
    split_features,
)
from kensemble.builtin.linear.library import Library, LinearOptions
from kensemble.builtin.linear.model import require_numeric_predictions
from kensemble.builtin.mixture import Mixture
from kensemble.plugin.decorators import combiner
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Identity, Model, SplitFit, Spread, Training, predict_model
from kensemble.plugin.scoring import is_scale_invariant
from kensemble.plugin.traits import Scale
from kensemble.plugin.truth import Split

_MIN_THREADED_VALUE_COUNT = 200_000  # on smaller libraries, threads mostly wait for the GIL
_PREDICTION_BLOCK_VALUE_COUNT = 1 << 22


@dataclass(frozen=True, eq=False)
class Auto(Model):
    """A blend, followed by a decision rule. `choice` names the blend's candidates and their shares."""

    blend: Model
    rule: Model
    choice: str

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        return self.rule.predict(predict_model(self.blend, preds, spread, metadata), {})

    def get_used_sources(self) -> set[int] | None:
        return self.blend.get_used_sources()

    def source_weights(self) -> Array | None:
        return self.blend.source_weights()

    def describe(self) -> str:
        return "; ".join(filter(None, [f"chose {self.choice}", self.rule.describe()]))


class _AutoFitter:
    """Fits `auto` on several splits of one training."""

    def __init__(self, training: Training, features: Sequence[str] = (), group_features: str | None = None) -> None:
        require_numeric_predictions(training, "auto")
        self._truth = training.truth
        self._spread_features, columns = split_features(features)
        training, self._encoder = attach_features(training, columns, group_features)
        self._training = use_proper_metric(training) if needs_decision_rule(self._truth) else training

    def fit_splits(self, splits: Sequence[Split]) -> list[SplitFit]:
        """Fit on each split's training rows, and predict its other rows."""
        thread_count = len(splits) if self._training.origin.training.preds.size >= _MIN_THREADED_VALUE_COUNT else 1
        must_calibrate = is_scale_invariant(self._truth.metric) or needs_decision_rule(self._truth)
        completed_counts = count(1)

        def select(split: Split) -> Selection:
            selection = select_candidates(self._training.take(split[0]), must_calibrate, self._spread_features)
            report_progress("Fitting auto", next(completed_counts), len(splits) + 1)
            return selection

        selections = map_in_threads(select, splits, thread_count)
        jobs = zip(splits, selections, self._refit_linear_candidates(splits, selections))
        fits = map_in_threads(lambda job: self._assemble_mixture(*job), jobs, thread_count)
        report_progress("Fitting auto", len(splits) + 1, len(splits) + 1)
        return fits

    def _refit_linear_candidates(
        self, splits: Sequence[Split], selections: Sequence[Selection]
    ) -> list[dict[str, SplitFit]]:
        """Refit the linear candidates that were chosen on a sample, with passes that the splits share.

        Return each split's fits by the candidate's name.
        """
        split_indices: dict[str, list[int]] = {}
        linear_options: dict[str, LinearOptions] = {}
        for index, selection in enumerate(selections):
            for trial in selection.trials:
                if selection.is_sampled and trial.candidate.linear_options is not None:
                    split_indices.setdefault(trial.candidate.name, []).append(index)
                    linear_options[trial.candidate.name] = trial.candidate.linear_options
        fits: list[dict[str, SplitFit]] = [{} for _ in splits]
        for name, indices in split_indices.items():
            library = Library(self._training, linear_options[name])
            for index, fit in zip(indices, library.fit_splits([splits[index] for index in indices])):
                fits[index][name] = fit
        return fits

    def _assemble_mixture(self, split: Split, selection: Selection, linear_fits: dict[str, SplitFit]) -> SplitFit:
        """Return the mixture of the chosen candidates, with its decision rule."""
        train_rows, predict_rows = split
        fits = []
        for trial in selection.trials:
            if trial.candidate.name in linear_fits:
                fits.append(linear_fits[trial.candidate.name])
            else:
                model = self._finalize_model(trial, selection, train_rows)
                fits.append(SplitFit(model, self._predict_rows(model, predict_rows)))
        blend = fits[0].model
        predictions = fits[0].predictions
        if len(fits) > 1:
            blend = Mixture(tuple(fit.model for fit in fits), selection.shares, selection.describe())
            predictions = compute_weighted_mean([fit.predictions for fit in fits], selection.shares)
        uses_features = any(trial.candidate.complexity is Complexity.METADATA for trial in selection.trials)
        if self._encoder is not None and uses_features:
            blend = WithFeatures(self._encoder, blend)

        rule: Model = Identity()
        if needs_decision_rule(self._truth) and not self._truth.has_decision_step:
            truth = self._truth.take(train_rows[selection.held_out_rows])
            rule = fit_decision_rule(selection.compute_held_out_blend(), truth)
        return SplitFit(Auto(blend, rule, selection.describe()), rule.predict(predictions, {}))

    def _finalize_model(self, trial: Trial, selection: Selection, train_rows: Array) -> Model:
        """Return the model of `trial`, refitted on all of `train_rows` where that improves it."""
        model = trial.model
        # A weighted mean has too few parameters to gain from more rows than the sample has.
        if selection.is_sampled and trial.candidate.complexity is not Complexity.WEIGHTED_MEAN:
            refitted = trial.candidate.fit(CandidateFitter(self._training.take(train_rows)))
            return refitted[0] if refitted else model
        if len(selection.trials) == 1 and isinstance(model, Calibrated) and is_scale_invariant(self._truth.metric):
            return model.blend
        return model

    def _predict_rows(self, model: Model, rows: Array) -> Array:
        """Predict `rows` of the training, copying only a block of them at a time."""
        training = self._training
        predictions = np.empty((len(rows), *training.truth.y.shape[1:]))
        row_width = len(training.weights) * training.truth.y[0].size
        for block in iter_row_slices(len(rows), row_width, _PREDICTION_BLOCK_VALUE_COUNT):
            subset = training.take(rows[block])
            predictions[block] = predict_model(model, subset.preds, subset.spread, subset.metadata)
        return predictions


def _fit_splits(training: Training, splits: Sequence[Split], **options: Any) -> list[SplitFit]:
    with limit_blas_threads(), suppress_notes():  # notes about candidates that get no share would mislead
        return _AutoFitter(training, **options).fit_splits(splits)


@combiner(
    learned=True,
    spread=list_spread_features,
    float32=True,
    thread_safe=True,
    rowwise=has_no_group_features,
    metadata_columns=list_feature_columns,
    fit_splits=_fit_splits,
    scale=Scale.LABEL,
)
def auto(training: Training, *, features: Sequence[str] = (), group_features: str | None = None) -> Model:
    """Mix the blends that do best on inner folds, then add the threshold, multipliers or cuts that the metric needs.

    It tries the mean, greedy selection, linear stacks, a spline stack and boosted trees, and averages those that the
    folds cannot distinguish. On few rows it tries only the simpler ones. `features` names metadata columns, and
    `group_features` a column within whose groups the predictions are summarized; they are used only if they help.
    """
    rows = np.arange(len(training.truth))
    (fit,) = _fit_splits(training, [(rows, rows[:0])], features=features, group_features=group_features)
    return fit.model
