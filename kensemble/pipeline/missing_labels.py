"""Fit a learned step that does not accept missing labels on the labelled rows of each column."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kensemble._utils.formatting import format_items
from kensemble._utils.notes import note
from kensemble.plugin.model import Model, PerTarget, Training
from kensemble.plugin.step import Step

_MIN_LABELLED_ROW_COUNT = 2


def must_remove_missing_labels(step: Step, training: Training) -> bool:
    """Return whether `step` needs `fit_on_labelled_rows`. The answer is the same for every fold."""
    return training.origin.training.truth.has_missing_labels and not step.evaluate_trait(step.traits.missing_labels)


def fit_on_labelled_rows(fit: Callable[[Training], Model], training: Training, unfitted: Model) -> Model:
    """Call `fit` once if only whole rows lack labels, and otherwise once for each column.

    A column with too few labels gets the model `unfitted`.
    """
    truth = training.truth
    is_labelled = ~np.isnan(truth.y.reshape(len(truth), -1))
    if (is_labelled == is_labelled[:, :1]).all():
        return _fit_labelled_subset(fit, training, unfitted)
    if truth.metric.per == "row":  # a column alone can only be scored down its rows
        training = replace(training, truth=replace(truth, metric=replace(truth.metric, per=None)))
    columns = map(training.select_column, range(is_labelled.shape[1]))
    return PerTarget(tuple(_fit_labelled_subset(fit, column, unfitted) for column in columns))


def _fit_labelled_subset(fit: Callable[[Training], Model], training: Training, unfitted: Model) -> Model:
    truth = training.truth
    rows = np.flatnonzero(~np.isnan(truth.y.reshape(len(truth), -1)[:, 0]))
    if len(rows) < _MIN_LABELLED_ROW_COUNT:
        note(f"nothing is learned for {format_items(truth.columns)}, which has too few labels to fit")
        return unfitted
    return fit(training.take(rows).detach())  # `fit` could otherwise reach a NaN through `origin`
