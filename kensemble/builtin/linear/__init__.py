"""The `linear` combiner: a penalized generalized linear model of the sources.

From the bottom up: `design` stores the terms, `losses` and `problem` give the loss and its derivatives, `solver`
minimizes it, `penalty` and `groups` choose how much to shrink, `fitting` runs one fit, and `library` runs the fits of a
library of sources. `model` holds what is stored and predicts.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kensemble._utils.threads import limit_blas_threads
from kensemble.builtin.features import has_no_group_features, list_feature_columns, list_spread_features
from kensemble.builtin.linear.library import Library, LinearOptions, predict_split
from kensemble.builtin.linear.model import require_numeric_predictions
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import combiner
from kensemble.plugin.model import Model, PerTarget, SplitFit, Training, fit_per_target
from kensemble.plugin.traits import Scale
from kensemble.plugin.truth import Split


def _create_library(training: Training, options: LinearOptions) -> Library:
    require_numeric_predictions(training, "linear")
    if options.penalty is not None and options.penalty < 0:
        raise KensembleError(f"combiner 'linear' needs a `penalty` of 0 or more; got {options.penalty}.")
    return Library(training, options)


def _list_metadata_columns(options: Mapping[str, Any]) -> list[str]:
    columns = list_feature_columns(options)
    return [*columns, options["per"]] if options.get("per") else columns


def _fit_splits(
    training: Training, splits: Sequence[Split], *, per_target: bool = False, **options: Any
) -> list[SplitFit]:
    truth = training.truth
    with limit_blas_threads():
        if not per_target or truth.y.ndim == 1:
            return _create_library(training, LinearOptions(**options)).fit_splits(splits)
        without_predictions = [(train_rows, train_rows[:0]) for train_rows, _ in splits]
        by_column = [
            _fit_splits(training.select_column(column), without_predictions, **options)
            for column in range(truth.y.shape[1])
        ]
    models = [PerTarget(tuple(fit.model for fit in fits), truth.task == "multiclass") for fits in zip(*by_column)]
    return [predict_split(model, training, rows) for model, (_, rows) in zip(models, splits)]


def _fit_ablations(
    training: Training,
    splits: Sequence[Split],
    source_indices: Sequence[int],
    *,
    per_target: bool = False,
    **options: Any,
) -> Iterator[list[SplitFit]] | None:
    if per_target:
        return None
    library = _create_library(training, LinearOptions(**options))

    def iter_ablations() -> Iterator[list[SplitFit]]:
        with limit_blas_threads():
            yield from library.fit_ablations(splits, source_indices)

    return iter_ablations() if library.can_predict_from_design else None


@combiner(
    learned=True,
    scale=Scale.LABEL,
    thread_safe=True,
    float32=True,
    missing_labels=True,
    fit_splits=_fit_splits,
    fit_ablations=_fit_ablations,
    spread=list_spread_features,
    rowwise=has_no_group_features,
    metadata_columns=_list_metadata_columns,
)
def linear(
    training: Training,
    *,
    penalty: float | None = None,
    negative: bool = False,
    robust: bool = False,
    per_target: bool = False,
    per: str | None = None,
    features: Sequence[str] = (),
    group_features: str | None = None,
) -> Model:
    """Weights and an intercept, fitted on the metric's own scale: logits, log probabilities, log1p or raw values.

    `penalty` shrinks the weights toward the registry's proportions: 0 not at all, 10 almost completely. By default
    inner folds choose it. `negative` allows weights below 0, and `robust` down-weights outlying labels in a regression.
    `per` names a column whose groups get their own weights, shrunk toward the overall ones. `features` adds terms for
    metadata columns or the spread of the draws, and `group_features` for the predictions within a column's groups.
    """
    options = LinearOptions(penalty, negative, robust, features, group_features, per)
    with limit_blas_threads():
        return fit_per_target(lambda part: _create_library(part, options).fit_all_rows(), training, per_target)
