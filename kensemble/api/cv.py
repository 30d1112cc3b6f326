"""Convert the Python forms of `cv` (fold arrays, index pairs, splitters, group arrays) to a table in memory."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.notes import suppress_notes
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_text
from kensemble.io.dataframe import check_unmasked
from kensemble.registry.library import FOLD_COLUMN
from kensemble.registry.resolved import OOF_SIDE

_GROUP_COLUMN = "cv_group"
_NON_PARTITION_HINT = (
    "For time series use cv={'time': COLUMN}, which predicts each fold from earlier rows only; "
    "for repeated folds use cv={'folds': 5, 'repeats': 3}"
)


def convert_cv(registry: Mapping[str, Any], plugins: Sequence[Path]) -> Any:
    """Return the `cv` key of `registry`, with folds and groups that are Python objects moved to a table at `path`."""
    cv = registry["cv"]
    keys = dict(cv) if isinstance(cv, Mapping) else {"folds": cv}
    has_folds = _is_splitter(keys.get("folds")) or _is_collection(keys.get("folds"))
    has_groups = _is_collection(keys.get("group"))
    if not has_folds and not has_groups:
        return cv
    if has_groups:
        if keys.get("path") is not None:
            raise KensembleError("cv: with `path`, `group` must be the name of a column")
        keys["path"] = _convert_column(keys["group"], _GROUP_COLUMN)
        keys["group"] = _GROUP_COLUMN
    if not has_folds:
        return keys

    for key in ("column", "time", "repeats"):
        if key in keys:
            raise KensembleError(f"cv: `{key}` cannot be combined with given folds or a splitter; remove one of them")
    folds = keys.pop("folds")
    if _is_splitter(folds):
        table = _run_splitter(folds, {**registry, "cv": keys}, plugins)
    else:
        table = _convert_folds(folds)
        if keys.get("group") is not None and keys.get("path") is not None:
            # The folds and the groups must share one table, and each may have its own row order.
            _, fold_table = _read_oof_rows({**registry, "cv": {"path": table, "group": FOLD_COLUMN}}, plugins)
            _, group_table = _read_oof_rows({**registry, "cv": keys}, plugins)
            table = group_table.with_columns(fold_table[FOLD_COLUMN])
    return keys | {"path": table, "column": FOLD_COLUMN}


def _is_splitter(value: Any) -> bool:
    return hasattr(value, "split") and not isinstance(value, str | bytes) and not _is_collection(value)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterator | list | tuple | range) or bool(getattr(value, "shape", ()))


def _convert_folds(folds: Any) -> Any:
    """Return a Series of folds, given the fold of each row or (train, validation) index pairs."""
    if isinstance(folds, Iterator | list | tuple):
        folds = list(folds)
        if folds and _is_collection(folds[0]):
            folds = _convert_splits(folds, row_count=None)
    return _convert_column(folds, FOLD_COLUMN)


def _convert_column(values: Any, name: str) -> Any:
    """Return `values`, shaped (rows,), as a Series called `name`. A pandas Series keeps its index."""
    if getattr(values, "ndim", None) == 1 and hasattr(values, "iloc"):
        return values.rename(name)
    check_unmasked("cv", values)
    array = np.asarray(list(values) if isinstance(values, Iterator) else values)
    if array.ndim != 1 or not array.size:
        raise KensembleError(f"cv: folds and groups need one value for each OOF row, not the shape {array.shape}")
    return pl.Series(name, array.tolist() if array.dtype.hasobject else array, strict=False)


def _convert_splits(splits: Sequence[Any], row_count: int | None) -> Array:
    """Return the fold of each row, shaped (rows,). A fold column can represent only a partition of the rows."""
    from kensemble.data.library import convert_splits_to_folds

    try:
        pairs = [(np.asarray(train), np.asarray(validation)) for train, validation in splits]
    except (TypeError, ValueError):
        pairs = []
    if not pairs or any(rows.ndim != 1 or rows.dtype.kind not in "iu" for pair in pairs for rows in pair):
        raise KensembleError("cv: each split must be a (train, validation) pair of integer row indices")
    if row_count is None:
        row_count = 1 + max(int(rows.max(initial=0)) for pair in pairs for rows in pair)
    try:
        folds = convert_splits_to_folds("cv", pairs, row_count)
    except KensembleError as error:
        raise KensembleError(f"{error}. {_NON_PARTITION_HINT}") from None
    for fold, (train, _) in enumerate(pairs):
        # Training on all other rows would undo a gap or an embargo.
        if not np.array_equal(np.sort(train), np.flatnonzero(folds != fold)):
            raise KensembleError(
                f"cv: the training set of split {fold} must be all rows outside its validation set. "
                f"{_NON_PARTITION_HINT}"
            )
    return folds


def _run_splitter(splitter: Any, registry: Mapping[str, Any], plugins: Sequence[Path]) -> pl.DataFrame:
    """Return the ids, groups and folds of the OOF rows, which `splitter` gets in the order of the labels."""
    labels, table = _read_oof_rows(registry, plugins)
    y = np.column_stack([_convert_to_array(column) for column in labels])
    if labels.width == 1:
        y = y[:, 0]
    group_column = registry["cv"].get("group")
    groups = None if group_column is None else _convert_to_array(table[:, -1])
    try:
        splits = list(splitter.split(np.zeros((len(y), 1)), y, groups))
    except (TypeError, ValueError) as error:
        problems = [f"cv: {type(splitter).__name__} cannot split the OOF rows: {error}"]
        if groups is None and "groups" in str(error):
            problems.append("Pass groups= to blend, or cv={'folds': splitter, 'group': groups} in a registry")
        raise KensembleError(*problems) from None
    return pl.DataFrame([*table, pl.Series(FOLD_COLUMN, _convert_splits(splits, len(y)))])


def _read_oof_rows(registry: Mapping[str, Any], plugins: Sequence[Path]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the label columns of the OOF rows, and a table of their ids followed by the column `cv.group`."""
    from kensemble.commands.resolve import load_registry
    from kensemble.data.context import open_context
    from kensemble.data.oof import load_oof_dataset

    if registry.get("labels") is None:
        raise KensembleError("cv: folds divide the OOF rows, so they need oof and labels")
    # The notes are discarded, since the command that follows reads the same rows and reports them.
    with suppress_notes():
        resolved = load_registry(registry, plugins, OOF_SIDE, cache=False)
        with open_context(resolved, False) as context:
            oof = load_oof_dataset(context, resolved.blend.sources)
            labels = oof.read_columns(oof.label_tables or oof.lookups[-1], oof.label_columns)
            columns = list(oof.ids.slice(0, len(oof.ids))) if oof.ids.names else []
            group_column = resolved.config.cv.group
            if group_column:
                columns = [column for column in columns if column.name != group_column]
                columns.append(oof.read_columns(oof.find_column_tables(group_column), [group_column]).to_series())
    return labels, pl.DataFrame(columns)


def _convert_to_array(column: pl.Series) -> Array:
    """Return `column` as integers, floats or text, so that a splitter sorts its values as it does the user's own."""
    text = cast_to_text(column)
    for dtype in (pl.Int64, pl.Float64):
        numbers = text.cast(dtype, strict=False)
        if numbers.null_count() == text.null_count():
            return numbers.to_numpy()
    return text.to_numpy()
