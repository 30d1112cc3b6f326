"""Fit generalized linear models: from labels to a `Problem`, and from its minimum to `Coefficients`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_sum
from kensemble.builtin.linear.design import Design, Task, Tile, build_design
from kensemble.builtin.linear.groups import fit_group_coefficients
from kensemble.builtin.linear.losses import (
    PinballLoss,
    compute_row_weights,
    create_loss,
    get_metric_quantile,
    transform_labels,
)
from kensemble.builtin.linear.penalty import DEFAULT_STRENGTH, InnerFolds, expand_by_fold
from kensemble.builtin.linear.problem import Problem
from kensemble.builtin.linear.solver import NewtonSolver, Strength, create_solver
from kensemble.builtin.spaces import Link, apply_link
from kensemble.plugin.model import Model
from kensemble.plugin.truth import Split, Truth

# Relative decreases of the loss below which a Newton step is the last.
_PRELIMINARY_TOLERANCE = 1e-3
_FLOAT32_TOLERANCE = 1e-5
_FLOAT64_TOLERANCE = 1e-8
_ABLATION_ROWS_PER_COEFFICIENT = 256
_MIN_GATHER_FIT_COUNT = 8  # for fewer fits, scoring unneeded rows costs less than gathering the others
_MIN_COLUMN_WEIGHT = 1e-6  # a column that the metric ignores still gets its intercept
_QUANTILE_WIDTH = 0.1  # the smoothing of the pinball loss, relative to the median absolute residual


@dataclass(frozen=True, eq=False)
class Coefficients(Model):
    """The coefficients of uncentered terms. See `design` for shared and per-column terms."""

    shared: Array  # (terms,)
    per_column: Array  # (terms, columns)
    intercept: Array  # (columns,)
    penalty: float

    def compute_scores(self, shared: Array, per_column: Sequence[Array] | Array = ()) -> Array:
        """Return scores `(rows, columns)` for `shared` `(terms, rows, columns)` and `per_column` `(terms, rows)`."""
        scores = compute_weighted_sum(shared, self.shared) + self.intercept
        for term, coefficients in zip(per_column, self.per_column):
            scores += term[:, None] * coefficients
        return scores


@dataclass(frozen=True, eq=False)
class FitOptions:
    link: Link
    prior: Array  # (sources,), the proportions toward which the first shared terms are shrunk
    penalty: float | None = None  # None: chosen on inner folds
    negative: bool = False
    robust: bool = False


class LinearFit:
    """One fit on some rows of a design. It reads no label of any other row.

    `truth` and `offset` `(rows, columns)` describe `rows`, which are distinct indices into the design, or None for all.
    The methods that return a `Task` are run by `Design.run_tasks`, and `fit` comes first.
    """

    def __init__(
        self, design: Design, truth: Truth, rows: Array | None, options: FitOptions, offset: Array | None = None
    ) -> None:
        self.design = design
        self.options = options
        self._rows = slice(None) if rows is None else rows
        self._strength: Strength = DEFAULT_STRENGTH if options.penalty is None else options.penalty
        self._tolerance = _FLOAT32_TOLERANCE if design.is_single_precision else _FLOAT64_TOLERANCE
        self._is_regression = options.link in ("raw", "log1p")
        self._quantile = get_metric_quantile(truth) if self._is_regression else None
        self._start = np.zeros(design.size)
        self._label_shift = np.zeros(design.column_count)
        self._problem = self._create_problem(truth, offset)

    def _create_problem(self, truth: Truth, offset: Array | None) -> Problem:
        link = self.options.link
        labels = transform_labels(truth, link).T
        weights = compute_row_weights(truth)[None]
        if self._is_regression and offset is not None:
            labels = labels - offset.T
        is_labelled = ~np.isnan(labels)
        if not is_labelled.all():
            labels = np.where(is_labelled, labels, 0)
            weights = weights * (is_labelled.all(axis=0) if link == "log" else is_labelled)
        self._is_unlabelled = ~is_labelled.any(axis=1)
        label_means = _average_rows(labels, weights)
        if truth.column_weights is not None and link != "log":
            relative_weights = truth.column_weights / truth.column_weights.mean()
            weights = weights * np.maximum(relative_weights, _MIN_COLUMN_WEIGHT)[:, None]
        if self._is_regression:
            # Centered labels keep their precision as float32.
            self._label_shift = label_means
            labels = labels - label_means[:, None]
            if needs_group_centering(truth, link):
                labels = center_within_groups(labels.T, truth.per).T
        elif offset is None:
            self._start[self.design.intercept_slice] = apply_link(link, label_means, 1e-4)
        score_offset = None if offset is None or self._is_regression else self._scatter_rows(offset.T)
        return Problem(
            self.design,
            self._scatter_rows(labels),
            self._scatter_rows(weights),
            score_offset,
            create_loss(link),
            len(truth),
        )

    def _scatter_rows(self, values: Array) -> Array:
        """Expand `values` from the fitted rows to all rows of the design, with zeros elsewhere."""
        expanded = np.zeros((len(values), self.design.row_count), self.design.dtype)
        for target, source in zip(expanded, values):
            target[self._rows] = source
        return expanded

    def fit(self, folds: InnerFolds | None) -> Task[Coefficients]:
        """Fit the rows. Unless the options give a penalty, `folds` choose it."""
        guess = self._get_prior_coefficients() if len(self.options.prior) and not self._is_regression else None
        solver = yield from self._create_solver(self._start, guess)
        if self._is_regression and (self.options.robust or self._quantile is not None):
            for _ in range(2):  # outliers inflate the first estimate of the residual scale
                coefficients = yield from solver.minimize(self._strength, _PRELIMINARY_TOLERANCE)
                yield from self._set_pinball_loss(coefficients)
                solver = yield from self._create_solver(coefficients)
        if self.options.penalty is None and folds is not None:
            coefficients = yield from solver.minimize(self._strength, _PRELIMINARY_TOLERANCE)
            expansion = yield from expand_by_fold(solver, coefficients, folds)
            self._strength = expansion.choose_strength(solver.regularizer)
            del expansion  # releases its sample of rows
        self._solver = solver
        self._minimum = yield from solver.minimize(self._strength, self._tolerance)
        return (yield from self._export_coefficients(self._minimum))

    def approximate_fold_fits(self, folds: InnerFolds) -> Task[list[Coefficients]]:
        """Return the fit on each split's training rows, as one Newton step from the fit on all rows."""
        expansion = yield from expand_by_fold(self._solver, self._minimum, folds)
        fits = []
        for model, is_training in zip(expansion.get_training_models(), folds.is_training):
            coefficients = self._solver.regularizer.minimize_model(model, self._strength)
            row_mask = np.isin(folds.block_ids, np.flatnonzero(is_training)) if self._needs_mean_correction else True
            fits.append((yield from self._export_coefficients(coefficients, row_mask)))
        return fits

    def prepare_ablations(self) -> Task[None]:
        """Compute the accurate Hessian at the minimum that `refit_without` needs."""
        self._solver.point = yield from self._problem.evaluate(self._minimum)
        point = self._solver.point
        self._solver.hessian = yield from self._problem.estimate_hessian(point, _ABLATION_ROWS_PER_COEFFICIENT)

    def refit_without(self, source_index: int) -> Task[Coefficients]:
        """Refit without one source, with the same penalty. If the loss barely changes, this needs no pass."""
        model = self._solver.model
        regularizer = self._solver.regularizer.exclude_source(source_index)
        coefficients = regularizer.minimize_model(model, self._strength)
        step = coefficients - model.coefficients
        if step @ model.hessian @ step / 2 > _PRELIMINARY_TOLERANCE * self._solver.point.value:
            point = yield from self._problem.evaluate(coefficients)
            solver = NewtonSolver(self._problem, regularizer, point, model.hessian)
            coefficients = yield from solver.minimize(self._strength, self._tolerance)
        return (yield from self._export_coefficients(coefficients))

    def fit_groups(self, overall: Coefficients, groups: Sequence[Array]) -> list[Coefficients]:
        """Refit each group of rows of the design, shrunk toward `overall`, which is the result of `fit`."""
        fits = []
        for coefficients in fit_group_coefficients(self._solver, self._minimum, groups):
            shared, per_column, shift = self._split_coefficients(coefficients - self._minimum)
            fits.append(
                Coefficients(
                    overall.shared + shared, overall.per_column + per_column, overall.intercept + shift, overall.penalty
                )
            )
        return fits

    def _create_solver(self, start: Array, guess: Array | None = None) -> Task[NewtonSolver]:
        return create_solver(self._problem, start, self.options.prior, self.options.negative, guess)

    def _get_prior_coefficients(self) -> Array:
        """Return the coefficients of the weighted mean of the sources, which is usually near the minimum."""
        shares = self.options.prior / self.options.prior.sum()
        coefficients = np.zeros(self.design.size)
        coefficients[: len(shares)] = shares
        coefficients[self.design.intercept_slice] = shares @ self.design.shared_centers[: len(shares)]
        return coefficients

    def _set_pinball_loss(self, coefficients: Array) -> Task[None]:
        residuals = np.abs((yield from self._problem.compute_residuals(coefficients)))
        width = np.ones((len(residuals), 1))
        for column, weights in enumerate(np.broadcast_to(self._problem.weights, residuals.shape)):
            fitted = residuals[column][weights > 0]
            if len(fitted):
                width[column] = max(np.median(fitted), 1e-6 * fitted.mean() + 1e-12)
        quantile = np.array([[0.5]])
        if self._quantile is not None:
            quantile = self._quantile.reshape(-1, 1)
            width *= _QUANTILE_WIDTH
        loss = PinballLoss(quantile.astype(self.design.dtype), width.astype(self.design.dtype))
        self._problem = replace(self._problem, loss=loss)

    @property
    def _needs_mean_correction(self) -> bool:
        """Whether a robust loss fitted the median, although the metric is minimized by the mean."""
        return self._is_regression and self.options.robust and self._quantile is None

    def _export_coefficients(self, coefficients: Array, row_mask: Array | bool = True) -> Task[Coefficients]:
        """Convert the coefficients of centered terms and labels."""
        shared, per_column, intercept = self._split_coefficients(coefficients)
        intercept += self._label_shift
        if self._needs_mean_correction:
            residuals = yield from self._problem.compute_residuals(coefficients)
            intercept += _average_rows(residuals, self._problem.weights * row_mask)
        intercept[self._is_unlabelled] = 0
        return Coefficients(shared, per_column, intercept, float(np.ravel(self._strength)[0]))

    def _split_coefficients(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the shared coefficients, the per-column ones and the intercepts, for uncentered terms."""
        design = self.design
        shared = coefficients[: design.shared_count]
        per_column = coefficients[design.shared_count :].reshape(-1, design.column_count)
        return (
            shared,
            per_column[1:],
            per_column[0] - shared @ design.shared_centers - design.per_column_centers @ per_column,
        )


def _average_rows(values: Array, weights: Array) -> Array:
    """Return the weighted mean `(columns,)` of `values` `(columns, rows)`; 0 for a column with no weight."""
    totals = weights.sum(axis=1, dtype=np.float64)
    return (values * weights).sum(axis=1, dtype=np.float64) / np.where(totals > 0, totals, 1)


def compute_design_scores(design: Design, fits: Sequence[Coefficients], rows: Array) -> Task[Array]:
    """Return the scores `(fits, rows, columns)` of the ascending `rows` of a design that has no per-column terms."""
    weights = np.array([fit.shared for fit in fits])
    coefficients = np.hstack([weights, np.zeros((len(fits), design.column_count))])
    intercepts = np.array([fit.intercept for fit in fits]) + weights @ design.shared_centers
    scores = np.empty((len(fits), len(rows), design.column_count))

    def score_tile(tile: Tile) -> None:
        target, indices = tile.find_rows(rows)
        if len(fits) >= _MIN_GATHER_FIT_COUNT:
            tile_scores = tile.take(indices).compute_scores(coefficients)
        else:
            tile_scores = tile.compute_scores(coefficients).take(indices, axis=2)
        np.add(tile_scores.swapaxes(1, 2), intercepts[:, None], out=scores[:, target])

    yield score_tile
    return scores


def needs_group_centering(truth: Truth, link: Link) -> bool:
    """Return whether the metric is a correlation within groups or rows, which ignores their means."""
    return link == "raw" and truth.metric.objective.correlation and not truth.is_pooled


def center_within_groups(values: Array, group_ids: Array | None) -> Array:
    """Center `values` `(..., rows, columns)` within each group of rows, or within each row if `group_ids` is None."""
    if group_ids is None:
        return values - values.mean(axis=-1, keepdims=True)
    sizes = np.maximum(np.bincount(group_ids), 1)
    return np.apply_along_axis(lambda column: column - (np.bincount(group_ids, column) / sizes)[group_ids], -2, values)


def build_terms_design(shared: Array, truth: Truth, link: Link, per_column: Sequence[Array] = ()) -> Design:
    """Return the design of `shared` terms `(terms, rows, columns)` and `per_column` terms, each `(rows,)`."""
    if not needs_group_centering(truth, link):
        return build_design(lambda rows, _: shared[:, rows], len(truth), per_column)
    shared_means = shared.mean(axis=1, dtype=np.float64)
    per_column_means = np.array([0.0, *(term.mean() for term in per_column)])
    centered = center_within_groups(shared - shared_means[:, None], truth.per)
    per_column = [term - mean for term, mean in zip(per_column, per_column_means[1:])]
    if truth.per is not None:
        per_column = [center_within_groups(term[:, None], truth.per)[:, 0] for term in per_column]
    design = build_design(lambda rows, _: centered[:, rows], len(truth), per_column)
    return replace(
        design,
        shared_centers=design.shared_centers + shared_means,
        per_column_centers=design.per_column_centers + per_column_means,
    )


def fit_with_inner_splits(fit: LinearFit, splits: Sequence[Split], fit_folds: bool = True) -> list[Coefficients]:
    """Return the fit on all rows and, if `fit_folds`, on the training rows of each of `splits`, which index the design.

    The fits of the splits share its penalty and are approximate: they serve model selection, not reported scores.
    """
    folds = InnerFolds.from_splits(splits, fit.design.row_count) if splits else None
    fits = fit.design.run_tasks([fit.fit(folds)])
    if folds is not None and fit_folds:
        fits += fit.design.run_tasks([fit.approximate_fold_fits(folds)])[0]
    return fits


def fit_terms(
    shared: Array,
    truth: Truth,
    link: Link,
    splits: Sequence[Split],
    *,
    prior: Array,
    per_column: Sequence[Array] = (),
    offset: Array | None = None,
    penalty: float | None = None,
    negative: bool = False,
    robust: bool = False,
) -> list[Coefficients]:
    """Fit `shared` `(terms, rows, columns)` and `per_column` terms, each `(rows,)`, like `fit_with_inner_splits`.

    The first `len(prior)` shared terms are sources. `offset` `(rows, columns)` is added to the scores.
    """
    design = build_terms_design(shared, truth, link, per_column)
    options = FitOptions(link, prior, penalty, negative, robust)
    return fit_with_inner_splits(LinearFit(design, truth, None, options, offset), splits)
