"""The input of a learned combiner (`Training`) and its result (`Model`)."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from threading import Lock
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.truth import Truth

T = TypeVar("T")
Spread = Mapping[str, Array]  # "std", "iqr" and "range" of the draws, each shaped like `preds`; empty without draws


class _LazyField(Generic[T]):
    """A dataclass field that also accepts a function, which is called on first access to compute the value."""

    def __init__(self, default_factory: Callable[[], T] | None = None) -> None:
        self._default_factory = default_factory

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: T | Callable[[], T]) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type) -> T:
        if instance is None:  # `dataclass` asks for the default value
            if self._default_factory is None:
                raise AttributeError(self._name)
            return self._default_factory  # type: ignore[return-value]
        value = vars(instance)[self._name]
        if callable(value):
            value = vars(instance)[self._name] = value()
        return value


class Origin(NamedTuple):
    """The training that a subset was taken from, and the indices of the subset's rows there; None for all rows."""

    training: "Training"
    rows: Array | None


@dataclass(eq=False)
class Training:
    """One segment's normalized OOF predictions, with their labels.

    Attributes
    ----------
    preds : ndarray of shape (sources, rows) or (sources, rows, columns)
    weights : ndarray of shape (sources,)
        The registry's weights, all positive.
    truth : Truth
        The labels, metric and folds of the same rows.
    names : tuple of str
        The sources' names.
    spread : mapping of str to ndarray
        The "std", "iqr" and "range" of the draws, each shaped like `preds`; empty unless the step declares `spread`.
    """

    preds: _LazyField[Array] = _LazyField()
    weights: Array  # type: ignore[misc]  # `preds` has no default
    truth: Truth  # type: ignore[misc]
    names: tuple[str, ...] = ()
    spread: _LazyField[Spread] = _LazyField(dict)
    _origin: Origin | None = field(default=None, init=False, repr=False)
    _memoized: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _memo_locks: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def metadata(self) -> Metadata:
        """The other columns of these rows: a read-only mapping of column name to an array shaped (rows,)."""
        return self.truth.metadata

    @property
    def origin(self) -> Origin:
        """The training that this one was taken from and the indices of its rows there, or `(self, None)`."""
        return self._origin or Origin(self, None)

    def take(self, rows: Array) -> "Training":
        """Select `rows`, given as indices or a boolean mask.

        `preds` and `spread` are copied on first access, so a learner that uses `origin` copies nothing.
        """
        origin, origin_rows = self.origin
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        origin_rows = rows if origin_rows is None else origin_rows[rows]
        subset = Training(
            partial(np.take, origin.preds, origin_rows, axis=1),
            self.weights,
            self.truth.take(rows),
            self.names,
            partial(index_spread, origin.spread, np.s_[:, origin_rows]),
        )
        subset._origin = Origin(origin, origin_rows)
        return subset

    def detach(self) -> "Training":
        """Return the same rows as a training that is its own `origin`, with no memoized results."""
        return replace(self)  # `replace` resets the fields that have `init=False`

    def select_column(self, index: int) -> "Training":
        """Return the training for the prediction column `index`, with `preds` shaped (sources, rows)."""
        return replace(
            self,
            preds=np.ascontiguousarray(self.preds[:, :, index]),
            truth=self.truth.select_column(index),
            spread=index_spread(self.spread, np.s_[:, :, index]),
        )

    def select_sources(self, indices: Sequence[int]) -> "Training":
        """Return a copy of the training with only the sources at `indices`."""
        kept = np.array(indices, np.intp)
        names = tuple(self.names[index] for index in indices) if self.names else ()
        return Training(self.preds[kept], self.weights[kept], self.truth, names, index_spread(self.spread, kept))

    def drop_source(self, index: int) -> "Training":
        """Return a copy of the training without the source `index`."""
        return self.select_sources([other for other in range(len(self.weights)) if other != index])

    def memoize(self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """Return `compute(self, *arguments)`, computed once for this object.

        Call it on `origin.training` for a result that all folds share; such a result must not depend on the labels.
        """
        key = (compute, *arguments)
        if key not in self._memoized:
            with self._memo_locks.setdefault(key, Lock()):  # concurrent folds wait for one computation
                if key not in self._memoized:
                    self._memoized[key] = compute(self, *arguments)
            self._memo_locks.pop(key, None)  # a lock cannot be pickled
        return self._memoized[key]


def index_spread(spread: Spread, index: Any) -> Spread:
    """Apply the NumPy `index` to each array of `spread`."""
    return {name: values[index] for name, values in spread.items()}


class Model:
    """A fitted combiner or post-processor.

    A subclass that is a dataclass of numbers, text, arrays, tuples and other models can be frozen to a file.
    """

    def predict(self, preds: Array, spread: Spread) -> Array:
        """Predict the whole segment, or a block of its rows if the plugin is declared `rowwise` or `elementwise`.

        An override may add a parameter named `metadata`, which receives the `Metadata` of the same rows.

        Parameters
        ----------
        preds : ndarray
            Read-only. For a combiner, the normalized sources, shaped (sources, rows) or (sources, rows, columns).
            For a post-processor, the blend, shaped (rows,) or (rows, columns).
        spread : mapping of str to ndarray
            As `Training.spread`; empty for a post-processor.

        Returns
        -------
        ndarray of shape (rows,) or (rows, columns)
            Finite numbers, or one class name for each row.
        """
        raise NotImplementedError

    def is_cheap(self) -> bool:
        """Return whether predicting every row costs less than copying a fold's rows, as for a weighted sum."""
        return False

    def source_weights(self) -> Array | None:
        """Return each source's weight for the report, shaped (sources,), or None if the model has no weights."""
        return None

    def get_used_sources(self) -> set[int] | None:
        """Return the indices of the sources that `predict` depends on; None means all.

        `kensemble apply` reads no file of any other source. `predict` still receives every source: the slot of an
        unused one holds a copy of a used one.
        """
        return None

    def describe(self) -> str:
        """Return a one-line summary of the fitted parameters for the report."""
        return ""


def predict_model(model: Model, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
    """Call `model.predict`, passing `metadata` only if the method has a parameter of that name."""
    predict: Callable[..., Array] = model.predict
    if _has_metadata_parameter(type(model).predict):
        return predict(preds, spread, metadata=metadata)
    return predict(preds, spread)


@cache
def _has_metadata_parameter(method: Callable[..., Array]) -> bool:
    return "metadata" in inspect.signature(method).parameters


@dataclass(frozen=True, eq=False)
class SplitFit:
    """The result of fitting a combiner on one split, a pair of row indices `(train_rows, predict_rows)`.

    Attributes
    ----------
    model : Model
        Fitted on `train_rows`; no other row's label may affect it.
    predictions : ndarray of shape (len(predict_rows),) or (len(predict_rows), columns)
        The model's predictions of `predict_rows`.
    """

    model: Model
    predictions: Array


def collect_used_sources(models: Iterable[Model]) -> set[int] | None:
    """Return the union of `get_used_sources` over `models`, which all take the same sources."""
    indices: set[int] = set()
    for model in models:
        model_indices = model.get_used_sources()
        if model_indices is None:
            return None
        indices.update(model_indices)
    return indices


@dataclass(frozen=True, eq=False)
class WeightedMean(Model):
    """A weighted mean of the sources."""

    weights: Array  # (sources,)
    clip: bool = False  # to the range 0 to 1, which probabilities can leave if a weight is negative

    def predict(self, preds: Array, spread: Spread) -> Array:
        blend = compute_weighted_mean(preds, self.weights)
        return np.clip(blend, 0, 1, out=blend) if self.clip else blend

    def is_cheap(self) -> bool:
        return True

    def source_weights(self) -> Array:
        return self.weights / self.weights.sum()

    def get_used_sources(self) -> set[int]:
        return set(np.flatnonzero(self.weights).tolist())

    def describe(self) -> str:
        return f"{np.count_nonzero(self.weights)} of {len(self.weights)} sources"


@dataclass(frozen=True, eq=False)
class Identity(Model):
    """A post-processor or decision rule that returns its input."""

    def predict(self, preds: Array, spread: Spread) -> Array:
        return preds


@dataclass(frozen=True, eq=False)
class PerTarget(Model):
    """One model for each prediction column."""

    models: tuple[Model, ...]
    renormalize: bool = False  # the columns are class probabilities, so each row must sum to 1

    def predict(self, preds: Array, spread: Spread, metadata: Metadata = NO_METADATA) -> Array:
        columns = [
            predict_model(model, preds[..., index], index_spread(spread, np.s_[..., index]), metadata)
            for index, model in enumerate(self.models)
        ]
        blend = np.stack(columns, axis=1)
        if self.renormalize:
            totals = np.cumsum(blend, axis=1)[:, -1:]  # unlike `sum`, adds in the same order for any block size
            np.divide(blend, totals, out=blend, where=(totals > 0) & (blend >= 0).all(axis=1, keepdims=True))
        return blend

    def source_weights(self) -> Array | None:
        column_weights = [model.source_weights() for model in self.models]
        if any(weights is None for weights in column_weights):
            return None
        return np.array(column_weights).mean(axis=0)

    def get_used_sources(self) -> set[int] | None:
        return collect_used_sources(self.models)

    def describe(self) -> str:
        return f"each of {len(self.models)} columns fitted alone"


def fit_per_target(fit: Callable[[Training], Model], training: Training, per_target: bool) -> Model:
    """Call `fit` on each prediction column if `per_target` is true, and otherwise once on all of them."""
    truth = training.truth
    if not per_target or truth.y.ndim == 1:
        return fit(training)
    models = tuple(fit(training.select_column(index)) for index in range(truth.y.shape[1]))
    return PerTarget(models, renormalize=truth.task == "multiclass")
