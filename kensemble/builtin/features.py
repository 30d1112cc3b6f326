"""Encode row metadata as numeric inputs: the `features` and `group_features` options of learned combiners."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean
from kensemble.builtin.spaces import Link, apply_link, choose_input_link, get_metric_link
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.model import Model, Spread, Training, predict_model

SpreadFeature = Literal["std", "iqr", "range"]
ENCODED_FEATURES = "<encoded features>"  # the key under which a wrapped model finds its features, (rows, features)
_SPREAD_FEATURES = get_args(SpreadFeature)
_MAX_CATEGORY_COUNT = 64
_MIN_CATEGORY_ROW_COUNT = 5
_GROUP_LOG_OFFSET = 1e-6


def split_features(features: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names in `features` that are statistics of the draws, and those that are metadata columns."""
    spread_features = tuple(name for name in features if name in _SPREAD_FEATURES)
    return spread_features, tuple(name for name in features if name not in _SPREAD_FEATURES)


def list_feature_columns(options: Mapping[str, Any]) -> list[str]:
    """Return the metadata columns that a step's `features` and `group_features` options name."""
    _, columns = split_features(options.get("features", ()))
    group_column = options.get("group_features")
    return [*columns, group_column] if group_column else list(columns)


def list_spread_features(options: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the statistics of the draws that a step's `features` option names."""
    spread_features, _ = split_features(options.get("features", ()))
    return spread_features


def has_no_group_features(options: Mapping[str, Any]) -> bool:
    return not options.get("group_features")


@dataclass(frozen=True, eq=False)
class NumericFeature(Model):
    """A standardized numeric column. A missing value is 0, with an indicator if the training rows had any."""

    column: str
    center: float
    scale: float
    has_indicator: bool

    @classmethod
    def from_values(cls, column: str, values: Array) -> "NumericFeature":
        finite = values[np.isfinite(values)]
        if not len(finite):
            return cls(column, 0.0, 1.0, has_indicator=True)
        return cls(column, float(finite.mean()), float(finite.std()) or 1.0, len(finite) < len(values))

    def encode(self, values: Array) -> Array:
        is_finite = np.isfinite(values)
        standardized = np.where(is_finite, (values - self.center) / self.scale, 0)
        return np.column_stack([standardized, ~is_finite] if self.has_indicator else [standardized])


@dataclass(frozen=True, eq=False)
class CategoricalFeature(Model):
    """An indicator for each frequent category of a text column. None is the category of missing values."""

    column: str
    categories: tuple[str | None, ...]

    @classmethod
    def from_values(cls, column: str, values: Array) -> "CategoricalFeature":
        counts = Counter(values.tolist()).most_common(_MAX_CATEGORY_COUNT)
        return cls(column, tuple(category for category, count in counts if count >= _MIN_CATEGORY_ROW_COUNT))

    def encode(self, values: Array) -> Array:
        return _encode_categories(values, self.categories)[:, None] == np.arange(len(self.categories))


def _encode_categories(values: Array, categories: Iterable[str | None]) -> Array:
    """Return the index in `categories` of each of `values`, or -1."""
    indices = {category: index for index, category in enumerate(categories)}
    return np.array([indices.get(value, -1) for value in values.tolist()], np.intp)


@dataclass(frozen=True, eq=False)
class GroupFeatures(Model):
    """Statistics of the sources' mean within each group of `column`: mean, maximum, deviation and size."""

    column: str
    link: Link

    def encode(self, preds: Array, values: Array) -> Array:
        """Return (rows, 3 * columns + 1). The maximum and the deviation are relative to the row's own prediction."""
        mean = compute_weighted_mean(np.atleast_3d(preds), np.ones(len(preds)))
        scores = apply_link(self.link, mean, _GROUP_LOG_OFFSET)
        group_ids = _number_groups(values)
        sizes = np.bincount(group_ids)[:, None]
        sums = np.zeros((len(sizes), scores.shape[1]))
        maxima = np.full_like(sums, -np.inf)
        np.add.at(sums, group_ids, scores)
        np.maximum.at(maxima, group_ids, scores)
        means = sums[group_ids] / sizes[group_ids]
        return np.hstack([means, maxima[group_ids] - scores, scores - means, np.log(sizes[group_ids])])


def _number_groups(values: Array) -> Array:
    """Return a group index for each row. A row whose value is missing is a group of its own."""
    if values.dtype != object:
        return np.unique(values, return_inverse=True, equal_nan=False)[1]
    categories = [value for value in dict.fromkeys(values.tolist()) if value is not None]
    group_ids = _encode_categories(values, categories)
    is_missing = group_ids < 0
    group_ids[is_missing] = len(categories) + np.arange(np.count_nonzero(is_missing))
    return group_ids


@dataclass(frozen=True, eq=False)
class FeatureEncoder(Model):
    """Converts metadata columns to numbers. It is fitted without labels, so all folds may share it."""

    features: tuple[NumericFeature | CategoricalFeature, ...]
    group_features: GroupFeatures | None

    @classmethod
    def from_training(cls, training: Training, columns: Sequence[str], group_column: str | None) -> "FeatureEncoder":
        features: list[NumericFeature | CategoricalFeature] = []
        for column in columns:
            values = training.metadata[column]
            if values.dtype == object:
                features.append(CategoricalFeature.from_values(column, values))
            else:
                features.append(NumericFeature.from_values(column, values))
        if not group_column:
            return cls(tuple(features), None)
        link = choose_input_link(training.preds, get_metric_link(training.truth))
        return cls(tuple(features), GroupFeatures(group_column, link))

    def encode(self, preds: Array, metadata: Metadata) -> Array:
        """Return the finite features, (rows, features). With group features, the rows must be a complete segment."""
        blocks = [feature.encode(metadata[feature.column]) for feature in self.features]
        if self.group_features is not None:
            blocks.append(self.group_features.encode(preds, metadata[self.group_features.column]))
        return np.hstack(blocks, dtype=np.float64)

    def describe(self) -> str:
        names = [feature.column for feature in self.features]
        if self.group_features is not None:
            names.append(f"statistics by {self.group_features.column}")
        return ", ".join(names)


@dataclass(frozen=True, eq=False)
class WithFeatures(Model):
    """A model that was fitted on the result of `attach_features`, with the encoder that it needs."""

    encoder: FeatureEncoder
    model: Model

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        encoded = Metadata.from_columns({ENCODED_FEATURES: self.encoder.encode(preds, metadata)})
        return predict_model(self.model, preds, spread, encoded)

    def source_weights(self) -> Array | None:
        return self.model.source_weights()

    def get_used_sources(self) -> set[int] | None:
        return self.model.get_used_sources() if self.encoder.group_features is None else None

    def describe(self) -> str:
        return f"{self.model.describe()}; features: {self.encoder.describe()}"


def attach_features(
    training: Training, columns: tuple[str, ...], group_column: str | None
) -> tuple[Training, FeatureEncoder | None]:
    """Return `training` with the encoded features in its metadata, and their encoder; None if no column is named.

    Group statistics are computed on all rows of the origin, as they are on all test rows.
    """
    if not columns and not group_column:
        return training, None
    origin, rows = training.origin
    attached, encoder = origin.memoize(_attach_to_origin, columns, group_column)
    return attached if rows is None else attached.take(rows), encoder


def _attach_to_origin(
    origin: Training, columns: tuple[str, ...], group_column: str | None
) -> tuple[Training, FeatureEncoder]:
    encoder = FeatureEncoder.from_training(origin, columns, group_column)
    encoded = encoder.encode(origin.preds, origin.metadata)

    def read_column(name: str) -> Array:
        return encoded if name == ENCODED_FEATURES else origin.metadata[name]

    metadata = Metadata([*origin.metadata, ENCODED_FEATURES], read_column, origin.metadata.origin)
    return replace(origin, truth=replace(origin.truth, metadata=metadata)), encoder


def add_features_to_spread(spread: Spread, metadata: Metadata) -> Spread:
    """Return `spread` with the encoded features as one more entry, (1, rows, features), to slice them together."""
    return {**spread, ENCODED_FEATURES: metadata[ENCODED_FEATURES][None]}
