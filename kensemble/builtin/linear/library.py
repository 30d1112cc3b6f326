"""Fit linear blends of a library of sources: on all rows, on many splits at once, and without single sources."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.features import FeatureEncoder, split_features
from kensemble.builtin.linear.design import Design, Task, build_design, is_large
from kensemble.builtin.linear.fitting import (
    Coefficients,
    FitOptions,
    LinearFit,
    build_terms_design,
    compute_design_scores,
    fit_with_inner_splits,
    needs_group_centering,
)
from kensemble.builtin.linear.model import GroupCoefficients, Linear, Terms, split_rows_by_key
from kensemble.builtin.linear.penalty import InnerFolds, create_inner_splits
from kensemble.builtin.spaces import Link, apply_inverse_link, get_metric_link
from kensemble.plugin.model import Model, SplitFit, Training, predict_model
from kensemble.plugin.truth import Split, Truth

_MIN_REUSED_SPLIT_COUNT = 3  # a fit that would inherit fewer inner splits creates its own
_MAX_BATCH_FIT_COUNT = 8  # bounds the memory of the fits' labels, weights and samples
_ABLATION_BATCH_SCORE_COUNT = 1 << 24


@dataclass(frozen=True)
class LinearOptions:
    """The options of `linear`, except `per_target`."""

    penalty: float | None = None
    negative: bool = False
    robust: bool = False
    features: Sequence[str] = ()
    group_features: str | None = None
    per: str | None = None


class Library:
    """Fit the sources of `training`.

    The design is memoized on the training, or on its origin if that is large, and serves all fits with its features.
    """

    def __init__(self, training: Training, options: LinearOptions) -> None:
        self.training = training
        self.options = options
        self.link = get_metric_link(training.truth)
        self._fit_options = FitOptions(self.link, training.weights, options.penalty, options.negative, options.robust)
        self._is_group_centered = needs_group_centering(training.truth, self.link)
        self._design_rows: Array | None = None  # the training's rows in the design; None if they are all of its rows
        origin, origin_rows = training.origin
        arguments = (self.link, tuple(options.features), options.group_features)
        if self._is_group_centered:  # the result depends on the metric, so it is not memoized
            inputs = _build_inputs(training, *arguments, center_groups=True)
        elif origin_rows is not None and _can_share_design(origin, origin_rows):
            inputs = origin.memoize(_build_inputs, *arguments)
            self._design_rows = origin_rows
        else:
            inputs = training.memoize(_build_inputs, *arguments)
        self.terms, self.encoder, self.design = inputs

    @property
    def can_predict_from_design(self) -> bool:
        """Whether predictions come from the float32 design, and not from the sources in double precision."""
        is_plain = not self._is_group_centered and self.encoder is None and self.options.per is None
        return is_plain and self.design.is_single_precision

    def fit_all_rows(self) -> Linear:
        return self._fit_batch([np.arange(len(self.training.truth))])[0][1]

    def fit_with_inner_splits(self, splits: Sequence[Split], fit_folds: bool) -> list[Linear]:
        """Fit all rows, as `fitting.fit_with_inner_splits` does."""
        fit = LinearFit(self.design, self.training.truth, self._design_rows, self._fit_options)
        return list(map(self._create_model, fit_with_inner_splits(fit, self._map_splits(splits), fit_folds)))

    def fit_splits(self, splits: Sequence[Split]) -> list[SplitFit]:
        """Fit each split's training rows, with shared passes over the design, and predict its other rows."""
        if self._is_group_centered:  # a group's mean would include rows that are held out
            models = [Library(self.training.take(rows), self.options).fit_all_rows() for rows, _ in splits]
            return self.predict_splits(models, splits)
        models = []
        for start in range(0, len(splits), _MAX_BATCH_FIT_COUNT):
            batch = splits[start : start + _MAX_BATCH_FIT_COUNT]
            models += [model for _, model in self._fit_batch([rows for rows, _ in batch])]
        return self.predict_splits(models, splits)

    def predict_splits(self, models: Sequence[Linear], splits: Sequence[Split]) -> list[SplitFit]:
        """Predict the second rows of each of `splits` with its model."""
        if not self.can_predict_from_design:
            return [predict_split(model, self.training, rows) for model, (_, rows) in zip(models, splits)]
        tasks = [self._predict_from_design([model], rows) for model, (_, rows) in zip(models, splits)]
        return [result for (result,) in self.design.run_tasks(tasks)]

    def fit_ablations(self, splits: Sequence[Split], source_indices: Sequence[int]) -> Iterator[list[SplitFit]]:
        """Yield, for each of `source_indices`, the splits refitted without that source.

        Each split keeps its penalty, and its whole fit if the source has weight 0. Requires `can_predict_from_design`.
        """
        fits, models = zip(*self._fit_batch([rows for rows, _ in splits]))
        complete = self.predict_splits(models, splits)
        self.design.run_tasks([fit.prepare_ablations() for fit in fits])

        used_by_split = [model.get_used_sources() or set() for model in models]

        def ablate(split_index: int, indices: Sequence[int]) -> Task[list[SplitFit]]:
            refits = {}
            for index in indices:
                if index in used_by_split[split_index]:
                    refits[index] = self._create_model((yield from fits[split_index].refit_without(index)))
            results = {}
            if refits:
                predicted = yield from self._predict_from_design(list(refits.values()), splits[split_index][1])
                results = dict(zip(refits, predicted))
            return [results.get(index, complete[split_index]) for index in indices]

        used_indices = set().union(*used_by_split)
        score_count = sum(len(rows) for _, rows in splits) * self.design.column_count
        used_counts = np.cumsum([index in used_indices for index in source_indices])
        batch_ids = used_counts * score_count // _ABLATION_BATCH_SCORE_COUNT
        for batch_id in np.unique(batch_ids):
            batch = np.compress(batch_ids == batch_id, source_indices).tolist()
            by_split = self.design.run_tasks([ablate(split_index, batch) for split_index in range(len(splits))])
            yield from map(list, zip(*by_split))

    def _fit_batch(self, row_sets: Sequence[Array]) -> list[tuple[LinearFit, Linear]]:
        truth = self.training.truth
        shared_folds = self._create_inner_folds(truth, None) if self.options.penalty is None else None

        def fit_rows(rows: Array) -> Task[tuple[LinearFit, Linear]]:
            design_rows = self._map_rows(rows)
            folds = None if shared_folds is None else shared_folds.restrict(design_rows)
            if folds is not None and len(folds.held_out_blocks) < _MIN_REUSED_SPLIT_COUNT:
                folds = self._create_inner_folds(truth.take(rows), rows)
            fit = LinearFit(self.design, truth.take(rows), design_rows, self._fit_options)
            return fit, self._create_model((yield from fit.fit(folds)))

        results = self.design.run_tasks([fit_rows(rows) for rows in row_sets])
        return [(fit, self._fit_groups(fit, model, rows)) for (fit, model), rows in zip(results, row_sets)]

    def _fit_groups(self, fit: LinearFit, model: Linear, rows: Array) -> Linear:
        """Return `model` with coefficients for each value of the column `per` among `rows`."""
        column = self.options.per
        if column is None:
            return model
        keys, group_indices = split_rows_by_key(self.training.metadata[column][rows])
        fits = fit.fit_groups(model.coefficients, [self._map_rows(rows[indices]) for indices in group_indices])
        groups = GroupCoefficients.from_fits(column, keys[: len(fits)], [*fits, model.coefficients])
        return replace(model, groups=groups)

    def _create_model(self, coefficients: Coefficients) -> Linear:
        return Linear(self.terms, coefficients, self.link, self.encoder)

    def _predict_from_design(self, models: Sequence[Linear], rows: Array) -> Task[list[SplitFit]]:
        fits = [model.coefficients for model in models]
        scores = yield from compute_design_scores(self.design, fits, self._map_rows(rows))
        shape = (len(rows), *self.training.origin.training.preds.shape[2:])
        predictions = [apply_inverse_link(self.link, model_scores).reshape(shape) for model_scores in scores]
        return list(map(SplitFit, models, predictions))

    def _create_inner_folds(self, truth: Truth, rows: Array | None) -> InnerFolds | None:
        """Split `truth`, which describes `rows` of the training, or all of them if None."""
        splits = create_inner_splits(truth)
        if rows is not None:
            splits = [(rows[train_rows], rows[held_out_rows]) for train_rows, held_out_rows in splits]
        return InnerFolds.from_splits(self._map_splits(splits), self.design.row_count) if splits else None

    def _map_rows(self, rows: Array) -> Array:
        """Convert row indices of the training to row indices of the design."""
        return rows if self._design_rows is None else self._design_rows[rows]

    def _map_splits(self, splits: Sequence[Split]) -> list[Split]:
        return [(self._map_rows(train_rows), self._map_rows(held_out_rows)) for train_rows, held_out_rows in splits]


def predict_split(model: Model, training: Training, rows: Array) -> SplitFit:
    """Predict the ascending `rows` of `training` from its sources, in double precision."""
    selected = training if len(rows) == len(training.truth) else training.take(rows)
    return SplitFit(model, predict_model(model, selected.preds, selected.spread, selected.metadata))


def _can_share_design(origin: Training, rows: Array) -> bool:
    """Return whether a fit on `rows` should use the design of all of `origin`, with weight 0 for the other rows."""
    return is_large(origin.preds.size) and 2 * len(rows) > len(origin.truth) and bool((np.diff(rows) > 0).all())


def _build_inputs(
    training: Training, link: Link, features: tuple[str, ...], group_features: str | None, center_groups: bool = False
) -> tuple[Terms, FeatureEncoder | None, Design]:
    spread_features, columns = split_features(features)
    terms = Terms.from_training(training, link, spread_features)
    encoder = None
    per_column = []
    if columns or group_features:
        # Group statistics cover all rows of the origin, as they cover all test rows.
        origin, rows = training.origin
        encoder = FeatureEncoder.from_training(origin, columns, group_features)
        encoded = encoder.encode(origin.preds, origin.metadata)
        per_column = list((encoded if rows is None else encoded[rows]).T)
    if center_groups:
        design = build_terms_design(terms.compute_for_training(training), training.truth, link, per_column)
    else:
        design = build_design(partial(terms.compute_rows, training), len(training.truth), per_column)
    return terms, encoder, design


def fit_linear(
    training: Training,
    splits: Sequence[Split],
    *,
    penalty: float | None = None,
    negative: bool = False,
    robust: bool = False,
    features: Sequence[str] = (),
    fit_folds: bool = True,
) -> list[Linear]:
    """Return the fit on all rows and, if `fit_folds`, an approximate fit on the training rows of each of `splits`."""
    options = LinearOptions(penalty, negative, robust, features)
    return Library(training, options).fit_with_inner_splits(splits, fit_folds)


def predict_training_rows(model: Linear, training: Training) -> Array:
    """Return the predictions of `training` by a model that `fit_linear` fitted on it, from the memoized design."""
    rows = np.arange(len(training.truth))
    library = Library(training, LinearOptions(features=model.terms.features))
    return library.predict_splits([model], [(rows, rows)])[0].predictions
