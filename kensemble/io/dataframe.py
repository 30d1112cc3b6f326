"""Convert a loader's result, or a user's DataFrame or array, to a `Table`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from kensemble._utils.formatting import format_count
from kensemble.exceptions import KensembleError, PluginError
from kensemble.io.table import ID_NAME_PATTERN, ArrayTable, FrameTable, Table


def convert_to_table(name: str, load: Callable[[], Any], path: Path | None = None, ids: Sequence[str] = ()) -> Table:
    """Return the result of `load` as a table. `ids` are the registry's id column names.

    If `load` returns an iterator or a list of batches, it is called again for each read.
    """
    data = load()
    if isinstance(data, Table):
        return data
    if isinstance(data, np.ndarray):
        check_unmasked(name, data)
        return ArrayTable(name, lambda: data, path)
    if not isinstance(data, Iterator | list):
        frame, index = _convert_to_polars(name, data, ids, is_in_memory=path is None)
        return FrameTable(name, lambda: iter([frame]), path, index)
    if isinstance(next(iter(data), None), np.ndarray):
        return convert_to_table(name, lambda: np.concatenate(list(load())), path)
    return FrameTable(name, lambda: (_convert_to_polars(name, batch)[0] for batch in load()), path)


def check_unmasked(name: str, array: Any) -> None:
    """Raise if `array` is a masked array with masked values."""
    masked_count = int(np.count_nonzero(getattr(array, "mask", False)))
    if masked_count:
        raise KensembleError(f"{name}: {format_count(masked_count, 'masked value')}; fill each in, or omit its row")


def _convert_to_polars(
    name: str, data: Any, id_names: Sequence[str] = (), is_in_memory: bool = False
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Return `data` as a frame, and the names of the columns that hold its pandas index."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.Series | pandas.DataFrame):
        try:
            return _convert_pandas_object(data, id_names, is_in_memory)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise KensembleError(f"{name}: cannot read this {type(data).__name__}: {error}") from None
    if isinstance(data, pl.Series):
        return data.to_frame(data.name or "target"), ()
    if isinstance(data, pl.DataFrame) or hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
        return pl.DataFrame(data), ()
    raise PluginError(f"{name}: got {type(data).__name__}, not a DataFrame, an Arrow table or an array")


def _convert_pandas_object(
    data: Any, id_names: Sequence[str], is_in_memory: bool
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Convert a Series or DataFrame. Its index becomes the first columns if it holds the ids, and else the last."""
    frame = data
    if data.ndim == 1:
        frame = data.to_frame("target" if data.name is None else data.name)
        if frame.columns[0] in frame.index.names:
            raise ValueError(f"both it and its index are called '{frame.columns[0]}'; rename one")
    titles = [str(title) for title in frame.columns]
    if len(set(titles)) < len(titles):
        raise ValueError("two of its columns have the same name")
    columns = _convert_pandas_columns(frame.set_axis(titles, axis="columns"))

    index = frame.index
    level_names = [str(level_name) for level_name in index.names if level_name is not None]
    is_labelled = bool(level_names) or index.dtype.kind not in "iuf"
    if columns.is_empty() or set(level_names) & set(titles):
        return columns, ()
    if not (is_in_memory or is_labelled or _is_reordered(index)):
        return columns, ()
    levels = _convert_pandas_index(index.set_names([f"__index_level_{level}__" for level in range(index.nlevels)]))
    if not _is_index_the_id(columns, id_names, is_labelled):
        return pl.concat([columns, levels], how="horizontal"), tuple(levels.columns)
    if len(id_names) != index.nlevels:
        id_names = [f"id{level or ''}" for level in range(index.nlevels)]
    levels.columns = [id_name if name is None else str(name) for name, id_name in zip(index.names, id_names)]
    if set(levels.columns) & set(titles):
        raise ValueError("a column has the id's name; name the index, or reset it")
    return pl.concat([levels, columns], how="horizontal"), tuple(levels.columns)


def _convert_pandas_index(index: Any) -> pl.DataFrame:
    if isinstance(index, sys.modules["pandas"].RangeIndex):  # `to_frame` would cache the values in the user's index
        return pl.int_range(index.start, index.stop, index.step, eager=True).to_frame(index.name)
    return _convert_pandas_columns(index.to_frame(False))


def _convert_pandas_columns(frame: Any) -> pl.DataFrame:
    """Convert the columns of `frame`. Periods and intervals become the text that pandas writes for them."""
    pandas = sys.modules["pandas"]
    text_types = {
        name: "string"
        for name, dtype in frame.dtypes.items()
        if isinstance(dtype, pandas.PeriodDtype | pandas.IntervalDtype)
    }
    return pl.from_pandas(frame.astype(text_types) if text_types else frame)


def _is_reordered(index: Any) -> bool:
    return not np.array_equal(index, np.arange(index[0], index[0] + len(index)))


def _is_index_the_id(columns: pl.DataFrame, id_names: Sequence[str], is_labelled: bool) -> bool:
    """Return False if a column is a better candidate: one with the id's name, or a first column that is not float."""
    if any(title.casefold() == name.casefold() for title in columns.columns for name in id_names or ["id"]):
        return False
    if is_labelled or columns.width == 1:
        return True
    return columns.dtypes[0].is_float() and not ID_NAME_PATTERN.search(columns.columns[0])
