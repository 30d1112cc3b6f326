"""Convert the arguments of the Python API to paths, lists and registry keys."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from kensemble._utils.formatting import format_count, format_items, suggest_choice
from kensemble.api.cv import convert_cv
from kensemble.exceptions import KensembleError
from kensemble.io.dataframe import check_unmasked
from kensemble.registry.resolver import RegistryLike
from kensemble.registry.schema import LabelsConfig

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
BySource = Mapping[Any, Any] | Sequence[Any]  # a value for each source, by name or by position

_DEFAULT_LABEL_COLUMN = "target"


def as_path(value: PathLike | None) -> Path | None:
    """Return `value` as a path with `~` expanded, or None if it is None."""
    return None if value is None else Path(value).expanduser()


def as_paths(value: Paths) -> list[Path]:
    """Return one path or several as a list of paths with `~` expanded."""
    return [Path(item).expanduser() for item in as_list(value)]


def as_list(value: Any) -> list[Any]:
    """Return a list or tuple as a list, and any other value as a list of one item."""
    return list(value) if isinstance(value, list | tuple) else [value]


def is_table(value: Any) -> bool:
    """Return whether `value` is a frame, a Series or an array with at least one dimension."""
    return bool(getattr(value, "shape", ()))


def as_registry(registry: RegistryLike, plugins: Paths = ()) -> RegistryLike:
    """Return a registry's path, or its keys with the Python shorthands for `sources`, `labels` and `cv` expanded.

    `plugins` are loaded only if a splitter needs the labels. Convert a registry once, since `cv` may be a generator.
    """
    if isinstance(registry, str | os.PathLike):
        return Path(registry).expanduser()
    if not isinstance(registry, Mapping):
        raise KensembleError(f"a registry is a path or a dict of keys, not {type(registry).__name__}")
    keys = dict(registry)
    sources = keys.get("sources")
    if isinstance(sources, Mapping):
        keys["sources"] = {name: {"test": entry} if is_table(entry) else entry for name, entry in sources.items()}
    if "labels" in keys:
        keys["labels"] = _convert_labels(keys["labels"])
    if "cv" in keys:
        keys["cv"] = convert_cv(keys, as_paths(plugins))
    return keys


def _convert_labels(labels: Any) -> Any:
    """Return the `labels` key, with the column name that a Series or an array shaped (rows,) implies."""
    if isinstance(labels, Mapping):
        if _is_column(labels.get("path")) and "columns" not in labels:
            return {**labels, **_convert_label_column(labels["path"])}
        return labels
    if _is_column(labels):
        return _convert_label_column(labels)
    if is_table(labels):
        key_names = format_items(list(LabelsConfig.model_fields), 4)
        raise KensembleError(f"labels: give one column, or a dict with the table as its path. The keys are {key_names}")
    return labels


def _convert_label_column(column: Any) -> dict[str, Any]:
    if isinstance(column, np.ndarray):
        check_unmasked("labels", column)
        column = pl.Series(_DEFAULT_LABEL_COLUMN, column.tolist() if column.dtype.hasobject else column)
    name = _DEFAULT_LABEL_COLUMN if column.name in (None, "") else str(column.name)
    return {"path": column.rename(name), "columns": name}


def _is_column(value: Any) -> bool:
    return len(getattr(value, "shape", ())) == 1


def as_sources(predictions: BySource, weights: BySource | None, oof: BySource | None) -> dict[str, dict[str, Any]]:
    """Return the `sources` key for the arguments of `blend`."""
    sources = {name: {"test": as_predictions(value)} for name, value in _name_predictions(predictions).items()}
    for name, weight in _match_to_sources(list(sources), weights, "weight").items():
        sources[name]["weight"] = weight
    for name, value in _match_to_sources(list(sources), oof, "oof").items():
        sources[name]["oof"] = as_predictions(value)
    return sources


def as_predictions(value: Any) -> Any:
    """Return a list of numbers as an array. Tables, paths and lists of those are returned unchanged."""
    if value is None:
        raise KensembleError("a prediction is a DataFrame, a Series, an array or a path, not None")
    if isinstance(value, list | tuple) and value and isinstance(value[0], Real):
        return np.array(value)
    return value


def _name_predictions(predictions: BySource) -> dict[str, Any]:
    """Return `predictions` by name. In a list, a unique path is its own name, and any other item is `sourceN`."""
    if isinstance(predictions, Mapping):
        return _index_by_name([str(name) for name in predictions], predictions.values())
    if not isinstance(predictions, list | tuple):
        raise KensembleError(
            f"blend needs a dict or a list of predictions, not one {type(predictions).__name__}. "
            "For a DataFrame with a source in each column, pass dict(frame)"
        )
    paths = [os.fspath(value) if isinstance(value, str | os.PathLike) else "" for value in predictions]
    names = [path if path and paths.count(path) == 1 else f"source{index + 1}" for index, path in enumerate(paths)]
    return _index_by_name(names, predictions)


def _index_by_name(names: list[str], values: Iterable[Any]) -> dict[str, Any]:
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise KensembleError(f"two sources are named '{duplicates[0]}'; pass a dict with a distinct name for each")
    return dict(zip(names, values))


def _match_to_sources(names: list[str], values: Any, key: str) -> dict[str, Any]:
    """Return one of `values` for each of `names`: by name for a mapping or a pandas object, and else by position."""
    if values is None:
        return {}
    pandas = sys.modules.get("pandas")
    if isinstance(values, Mapping) or (pandas and isinstance(values, pandas.Series | pandas.DataFrame)):
        values_by_name = {str(name): value for name, value in values.items()}
        for name in values_by_name:
            if name not in names:
                raise KensembleError(f"{key}: no source '{name}'. {suggest_choice(name, names)}")
        missing_names = [name for name in names if name not in values_by_name]
        if missing_names:
            raise KensembleError(f"no {key} for {format_items(missing_names)}; give one for each source")
        return values_by_name
    items = list(values) if isinstance(values, np.ndarray) and values.ndim else as_list(values)
    if len(items) != len(names):
        raise KensembleError(f"{key}: {len(items)} given for {format_count(len(names), 'source')}; give one for each")
    return dict(zip(names, items))
