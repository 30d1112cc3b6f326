"""The fitted linear blend, and the terms that it is linear in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from kensemble._utils.arrays import Array, iter_row_slices
from kensemble._utils.formatting import format_count
from kensemble._utils.threads import map_in_threads
from kensemble.builtin.features import FeatureEncoder
from kensemble.builtin.linear.fitting import Coefficients
from kensemble.builtin.spaces import (
    LINK_DESCRIPTIONS,
    Link,
    apply_inverse_link,
    apply_link,
    choose_input_link,
    compute_log_offset,
)
from kensemble.exceptions import KensembleError
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Model, Spread, Training, index_spread

T = TypeVar("T")

_MIN_THREADED_SOURCE_SIZE = 1 << 17
_BLOCK_VALUE_COUNT = 1 << 20
_MIN_BLOCK_ROW_COUNT = 256


def get_spread_feature(spread: Spread, name: str) -> Array:
    if name not in spread:
        raise KensembleError(
            f"The '{name}' of the draws is needed, but there are no draws. Give `oof` and `test` a `draws` key."
        )
    return spread[name]


def predict_in_blocks(predict: Callable[[Array, Spread], Array], preds: Array, spread: Spread) -> Array:
    """Call `predict` on blocks of rows, so that its intermediate arrays stay small."""
    result = np.empty(preds.shape[1:])
    for rows in _iter_block_rows(preds):
        block = predict(preds[:, rows], index_spread(spread, np.s_[:, rows]))
        result[rows] = block.reshape(result[rows].shape)
    return result


def _iter_block_rows(preds: Array) -> Iterator[slice]:
    step = max(_BLOCK_VALUE_COUNT // max(preds[:, :1].size, 1), _MIN_BLOCK_ROW_COUNT)
    return iter_row_slices(preds.shape[1], 1, step)


def require_numeric_predictions(training: Training, combiner_name: str) -> None:
    if training.truth.task == "text":
        raise KensembleError(f"combiner '{combiner_name}' needs numbers, but the predictions are text. Use `vote`.")


@dataclass(frozen=True, eq=False)
class Terms(Model):
    """The sources on a link scale; then, for each feature, every source's spread alone and times the source."""

    link: Link
    log_offsets: Array  # (sources,), the offsets added before taking logarithms
    features: tuple[str, ...] = ()
    centers: tuple[float, ...] = ()  # the mean of the sources, then of each feature

    @classmethod
    def from_training(cls, training: Training, link: Link, features: Sequence[str] = ()) -> "Terms":
        """Derive the terms from the predictions of `training`, without reading its labels."""
        origin, rows = training.origin
        link = origin.memoize(_choose_origin_link, link)

        def compute_offset(source: Array) -> float:
            return compute_log_offset(source if rows is None else source.take(rows, axis=0), link)

        terms = cls(link, np.array(_map_sources(compute_offset, origin.preds)))
        if not features:
            return terms
        blocks = [terms.compute_for_training(training)]
        blocks += [get_spread_feature(training.spread, name) for name in features]
        return replace(terms, features=tuple(features), centers=tuple(float(block.mean()) for block in blocks))

    def predict(self, preds: Array, spread: Spread) -> Array:
        """Return the terms, `(terms, rows, columns)` even for one column."""
        return self.compute(preds, spread, np.float64).astype(np.float64)

    def compute(self, preds: Array, spread: Spread, dtype: type) -> Array:
        """Return the terms with at least the precision of `dtype`. The result may be a view of `preds`."""
        sources = apply_link(self.link, np.atleast_3d(preds), self.log_offsets[:, None, None], dtype)
        if not self.features:
            return sources
        blocks = [sources]
        for name, center in zip(self.features, self.centers[1:]):
            feature = get_spread_feature(spread, name).reshape(sources.shape) - center
            blocks += [feature, feature * (sources - self.centers[0])]
        return np.concatenate(blocks)

    def compute_rows(self, training: Training, rows: slice, dtype: type) -> Array:
        """Return `compute` of some `rows` of `training`, without copying its other rows."""
        origin, origin_rows = training.origin

        def select(values: Array) -> Array:
            return values[:, rows] if origin_rows is None else values.take(origin_rows[rows], axis=1)

        spread = {name: select(get_spread_feature(origin.spread, name)) for name in self.features}
        return self.compute(select(origin.preds), spread, dtype)

    def compute_for_training(self, training: Training, dtype: type = np.float64) -> Array:
        """Return the terms `(terms, rows, columns)` of all rows of `training`, as a new array of `dtype`."""
        term_count = len(self.log_offsets) * (1 + 2 * len(self.features))
        column_count = np.atleast_3d(training.origin.training.preds).shape[2]
        result: Array = np.empty((term_count, len(training.truth), column_count), dtype)
        for rows in iter_row_slices(len(training.truth), term_count * column_count, _BLOCK_VALUE_COUNT):
            result[:, rows] = self.compute_rows(training, rows, np.float64)
        return result


def _choose_origin_link(origin: Training, link: Link) -> Link:
    if link in ("logit", "log"):  # only the range matters
        return choose_input_link(
            np.array(_map_sources(lambda source: (source.min(), source.max()), origin.preds)), link
        )
    return choose_input_link(origin.preds, link)


def _map_sources(function: Callable[[Array], T], preds: Array) -> list[T]:
    if preds[0].size < _MIN_THREADED_SOURCE_SIZE:
        return [function(source) for source in preds]
    return map_in_threads(function, preds)


@dataclass(frozen=True, eq=False)
class GroupCoefficients(Model):
    """`Coefficients` for each of `keys`, the values of a metadata column, and last for every other value."""

    column: str
    keys: Array  # (groups,), ascending numbers or strings
    shared: Array  # (groups + 1, terms)
    per_column: Array  # (groups + 1, terms, columns)
    intercept: Array  # (groups + 1, columns)

    @classmethod
    def from_fits(cls, column: str, keys: Array, fits: Sequence[Coefficients]) -> "GroupCoefficients":
        shared = np.array([fit.shared for fit in fits])
        per_column = np.array([fit.per_column for fit in fits])
        return cls(column, keys, shared, per_column, np.array([fit.intercept for fit in fits]))

    def compute_scores(self, shared: Array, per_column: Array, values: Array) -> Array:
        """Return `Coefficients.compute_scores` with the coefficients that `values`, `(rows,)`, select for each row."""
        keys, is_present = _convert_to_keys(values)
        indices = np.full(len(keys), len(self.keys))
        is_known = is_present & np.isin(keys, self.keys)
        indices[is_known] = self.keys.searchsorted(keys[is_known])
        scores = self.intercept[indices]
        for index in np.flatnonzero(self.shared.any(axis=0)):
            scores += shared[index] * self.shared[indices, index, None]
        for term, coefficients in zip(per_column, self.per_column.swapaxes(0, 1)):
            scores += term[:, None] * coefficients[indices]
        return scores


def _convert_to_keys(values: Array) -> tuple[Array, Array]:
    """Return a metadata column as sortable numbers or strings, and a mask of the values that are not missing."""
    if values.dtype == object:
        return values.astype(str), np.array([value is not None for value in values], bool)
    return values, ~np.isnan(values)


def split_rows_by_key(values: Array) -> tuple[Array, list[Array]]:
    """Return the distinct, non-missing `values` in ascending order, and the ascending indices at which each occurs."""
    keys, is_present = _convert_to_keys(values)
    indices = np.flatnonzero(is_present)
    indices = indices[np.argsort(keys[indices], kind="stable")]
    distinct_keys, starts = np.unique(keys[indices], return_index=True)
    return distinct_keys, np.split(indices, starts)[1:]


@dataclass(frozen=True, eq=False)
class Linear(Model):
    """A weighted sum of `terms` and of the features of `encoder`, mapped through the inverse of `link`."""

    terms: Terms
    coefficients: Coefficients
    link: Link
    encoder: FeatureEncoder | None = None
    groups: GroupCoefficients | None = None  # if given, they replace `coefficients`

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        terms = self.terms
        coefficients = self.coefficients
        sources: slice | Array = slice(None)
        if not terms.features and self.groups is None and coefficients.shared.any():
            # Most sources of a large library have weight 0, and need no logarithm.
            sources = np.flatnonzero(coefficients.shared)
            terms = replace(terms, log_offsets=terms.log_offsets[sources])
            coefficients = replace(coefficients, shared=coefficients.shared[sources])
        per_column = np.empty((0, preds.shape[1])) if self.encoder is None else self.encoder.encode(preds, metadata).T

        result = np.empty(preds.shape[1:])
        for rows in _iter_block_rows(preds):
            shared = terms.predict(preds[sources, rows], index_spread(spread, np.s_[:, rows]))
            if self.groups is None:
                scores = coefficients.compute_scores(shared, per_column[:, rows])
            else:
                scores = self.groups.compute_scores(shared, per_column[:, rows], metadata[self.groups.column][rows])
            result[rows] = apply_inverse_link(self.link, scores).reshape(result[rows].shape)
        return result

    def source_weights(self) -> Array:
        return self.coefficients.shared[: len(self.terms.log_offsets)]

    def get_used_sources(self) -> set[int] | None:
        if self.encoder is not None and self.encoder.group_features is not None:
            return None
        shared = self.coefficients.shared if self.groups is None else self.groups.shared
        return set(np.flatnonzero(shared.reshape(-1, len(self.terms.log_offsets)).any(axis=0)).tolist())

    def describe(self) -> str:
        inputs = [LINK_DESCRIPTIONS[self.terms.link], *self.terms.features]
        if self.encoder is not None:
            inputs.append(self.encoder.describe())
        description = f"linear in {' and '.join(inputs)}, penalty {self.coefficients.penalty:.2g}"
        if self.groups is None:
            return description
        if len(self.groups.keys) == 0:
            return f"{description}; the groups of {self.groups.column} do not differ, so they share their weights"
        return f"{description}; weights for {format_count(len(self.groups.keys), 'group')} of {self.groups.column}"
