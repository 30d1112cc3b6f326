"""Validate a model's predictions and store them in a library, atomically. `registry.library` defines the format."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from kensemble import __version__
from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_count, format_items, format_path, suggest_choice
from kensemble.checks import Check, CheckPolicy
from kensemble.exceptions import KensembleError
from kensemble.io.dataframe import check_unmasked, convert_to_table
from kensemble.io.table import ID_NAME_PATTERN, ReadRequest, select_by_name
from kensemble.registry.library import (
    FOLD_COLUMN,
    LIBRARY_FORMAT,
    MANIFEST_FILE_NAME,
    REPLACED_PREFIX,
    LibraryModel,
    ModelManifest,
    StoredTable,
    TableName,
    read_library,
)
from kensemble.registry.resolved import BOTH_SIDES, SideName

_LOCK_FILE_NAME = ".lock"
_LOCK_TIMEOUT_SECONDS = 600
_PREDICTION_COLUMN = "prediction"
# Names that are valid as a directory on every platform, and that a registry cannot mistake for a glob.
_VALID_NAME = re.compile(r"[^\W_][\w.+=,@() -]{0,119}(?<![. ])")
_RESERVED_NAME = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


@dataclass(frozen=True)
class _Table:
    """Rows to store: the id columns first, then the values."""

    frame: pl.DataFrame
    ids: tuple[str, ...]
    is_partition: bool = False  # the values are folds, whose names do not matter

    @property
    def values(self) -> pl.DataFrame:
        return self.frame[:, len(self.ids) :]

    def summarize(self) -> StoredTable:
        ids_digest = None
        if self.ids:
            ids = self.frame[:, : len(self.ids)].cast(pl.String)
            ids_digest = _compute_digest(ids.sort(select_by_name(self.ids)).write_csv(include_header=False).encode())
        widths = [dtype.size if isinstance(dtype, pl.Array) else 1 for dtype in self.values.dtypes]
        partition_digest = None
        if self.is_partition:
            folds = (self.frame.sort(select_by_name(self.ids)) if self.ids else self.frame)[FOLD_COLUMN].to_numpy()
            _, first_rows, codes = np.unique(folds, return_index=True, return_inverse=True)
            partition_digest = _compute_digest(first_rows[codes].astype("<i8").tobytes())
        return StoredTable(
            rows=len(self.frame),
            ids=self.ids,
            width=sum(widths),
            ids_digest=ids_digest,
            partition_digest=partition_digest,
        )


def store_model(
    library: Path,
    name: str,
    predictions: Mapping[SideName, Any],
    folds: Any,
    id_columns: Sequence[str],
    details: Mapping[str, Any],
    overwrite: bool,
    checks: CheckPolicy,
) -> Path:
    """Store a model and return its directory. `details` holds the given ones of `params`, `tags` and `cost`."""
    if not isinstance(name, str) or not _VALID_NAME.fullmatch(name) or _RESERVED_NAME.fullmatch(name):
        raise KensembleError(
            f"'{name}' cannot name a model: start with a letter or digit, and use only those, spaces and _-.+=,@()"
        )
    if not predictions:
        raise KensembleError(f"model '{name}': give oof, test or both")
    tables: dict[TableName, _Table] = {}
    for side, values in predictions.items():
        tables[side] = _convert_predictions(f"model '{name}', {side}", values, id_columns, side)
    if folds is not None:
        tables["folds"] = _convert_folds(f"model '{name}', folds", folds, tables.get("oof"))
    manifest = ModelManifest(
        format=LIBRARY_FORMAT,
        written_by=__version__,
        created=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        params=details.get("params", {}),
        tags=details.get("tags", ()),
        cost=details.get("cost"),
        tables={table_name: table.summarize() for table_name, table in tables.items()},
    )
    try:
        return _commit_model(library, name, tables, manifest, overwrite, checks)
    except (KensembleError, OSError) as error:
        problem = f"cannot write the library {format_path(library)}: {error}" if isinstance(error, OSError) else error
        raise KensembleError(f"{problem}", *_save_rejected_model(name, tables, manifest)) from None


def _commit_model(
    library: Path,
    name: str,
    tables: Mapping[TableName, _Table],
    manifest: ModelManifest,
    overwrite: bool,
    checks: CheckPolicy,
) -> Path:
    """Write the model to a staging directory, then rename that into the library while holding its lock."""
    from filelock import FileLock

    library.mkdir(parents=True, exist_ok=True)
    destination = library / name
    replaced = library / f"{REPLACED_PREFIX}{name}"
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=library) as staging_root:
        staged = LibraryModel(Path(staging_root, name), manifest)
        _write_tables(staged, tables)
        with FileLock(library / _LOCK_FILE_NAME, _LOCK_TIMEOUT_SECONDS):
            models = read_library(library)
            _check_name_is_free(library, name, models)
            existing = models.pop(name, None)
            if existing is not None and not overwrite:
                manifest = _merge_manifests(name, existing, staged, tables)
                if manifest == existing.manifest:
                    return existing.directory
                for table_name in manifest.tables.keys() - tables.keys():
                    shutil.copyfile(existing.get_path(table_name), staged.get_path(table_name))
            _check_sides_agree(name, staged, manifest)
            _check_rows_match_library(name, manifest, models, checks)
            _write_manifest(staged.directory, manifest)
            # Readers fall back to `replaced`, so the model exists at every moment, even if this process is killed.
            if destination.exists():
                shutil.rmtree(replaced, ignore_errors=True)
                destination.rename(replaced)
            staged.directory.rename(destination)
            shutil.rmtree(replaced, ignore_errors=True)
    return destination


def _write_tables(model: LibraryModel, tables: Mapping[TableName, _Table]) -> None:
    model.directory.mkdir()
    for table_name, table in tables.items():
        with model.get_path(table_name).open("wb") as file:
            table.frame.write_parquet(file)


def _write_manifest(directory: Path, manifest: ModelManifest) -> None:
    (directory / MANIFEST_FILE_NAME).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")


def _save_rejected_model(name: str, tables: Mapping[TableName, _Table], manifest: ModelManifest) -> list[str]:
    """Keep valid predictions that the library rejected in a temporary directory; return a message with its path."""
    try:
        model = LibraryModel(Path(tempfile.mkdtemp(prefix="kensemble-rejected-"), name), manifest)
        _write_tables(model, tables)
        _write_manifest(model.directory, manifest)
    except OSError:
        return []
    return [f"The library is unchanged, and these predictions are saved in {model.directory}"]


def _check_name_is_free(library: Path, name: str, models: Mapping[str, LibraryModel]) -> None:
    for other_name in models:
        if other_name != name and other_name.casefold() == name.casefold():
            raise KensembleError(f"model '{name}' differs only in case from '{other_name}'; choose another name")
    if name not in models and os.path.lexists(library / name):
        raise KensembleError(f"{format_path(library / name)} exists and is not a model; choose another name")


def _merge_manifests(
    name: str, existing: LibraryModel, staged: LibraryModel, tables: Mapping[TableName, _Table]
) -> ModelManifest:
    """Add what `staged` has and `existing` lacks; raise `KensembleError` if they differ in anything that both have."""
    old = existing.manifest
    new = staged.manifest
    conflicts: list[str] = [
        table_name
        for table_name, table in tables.items()
        if table_name in old.tables and not read_stored_frame(existing, table_name).equals(table.frame)
    ]
    if old.params and new.params and old.params != new.params:
        conflicts.append("params")
    if conflicts:
        raise KensembleError(
            f"{format_path(existing.directory)} holds a different model '{name}' (other {' and '.join(conflicts)}); "
            "choose another name, or pass overwrite=True to replace it"
        )
    changes = {
        "tables": new.tables | old.tables,
        "params": old.params or new.params,
        "tags": tuple(dict.fromkeys(old.tags + new.tags)),
        "cost": old.cost if new.cost is None else new.cost,
    }
    return old.model_copy(update=changes)


def read_stored_frame(model: LibraryModel, table_name: TableName) -> pl.DataFrame:
    path = model.get_path(table_name)
    try:
        return pl.read_parquet(path, glob=False)
    except pl.exceptions.PolarsError as error:
        raise KensembleError(f"{format_path(path)} is damaged: {error}") from None


def _check_sides_agree(name: str, model: LibraryModel, manifest: ModelManifest) -> None:
    """Require as many predictions per row on both sides. Named OOF columns may include labels and other metadata."""
    if not {"oof", "test"} <= manifest.tables.keys():
        return
    oof = manifest.tables["oof"]
    test = manifest.tables["test"]
    oof_schema, test_schema = (
        pl.scan_parquet(model.get_path(side), glob=False).collect_schema() for side in ("oof", "test")
    )
    has_test_columns = set(list(test_schema)[len(test.ids) :]) <= set(oof_schema)
    float_count = sum(dtype.is_float() for dtype in oof_schema.dtypes())
    has_extra_columns = len(oof_schema) - len(oof.ids) > test.width and (has_test_columns or float_count == test.width)
    if oof.width != test.width and not has_extra_columns:
        raise KensembleError(
            f"model '{name}': oof has {format_count(oof.width, 'prediction column')} and test has {test.width}; "
            "pass the same predictions on both sides"
        )


def _check_rows_match_library(
    name: str, manifest: ModelManifest, models: Mapping[str, LibraryModel], checks: CheckPolicy
) -> None:
    """Require that on each side the rows are those of at least one other model, if any has that side."""
    for side in BOTH_SIDES:
        table = manifest.tables.get(side)
        others = {
            other: model.manifest.tables[side] for other, model in models.items() if side in model.manifest.tables
        }
        if table is None or not others or any(_have_same_rows(table, other) for other in others.values()):
            continue
        other_name, other = next(iter(others.items()))
        difference = "other ids than" if table.rows == other.rows else f"{table.rows:,} rows, against {other.rows:,} in"
        checks.reject(
            Check.LIBRARY_ROWS,
            f"model '{name}': {side} has {difference} '{other_name}' in the same library. "
            "Pass the same rows, or use another library; in Python, skip_checks= takes this check's name",
        )


def _have_same_rows(first: StoredTable, second: StoredTable) -> bool:
    are_both_identified = first.ids_digest is not None and second.ids_digest is not None
    return first.rows == second.rows and (not are_both_identified or first.ids_digest == second.ids_digest)


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _convert_predictions(title: str, values: Any, id_columns: Sequence[str], side: SideName) -> _Table:
    """Convert a frame, a Series or an array to a table, rejecting invalid ids and values."""
    table = _convert_rows(title, values, id_columns)
    if table.frame.is_empty() or not table.values.width:
        raise KensembleError(f"{title}: holds no predictions")
    if table.ids:
        ids = table.frame[:, : len(table.ids)]
        if any(column.has_nulls() for column in ids):
            raise KensembleError(f"{title}: the id {format_items(table.ids)} has missing values")
        duplicates = ids.filter(ids.is_duplicated()).unique(maintain_order=True)
        if len(duplicates):
            examples = format_items(
                [",".join(map(str, row)) for row in duplicates.head(3).rows()], total=len(duplicates)
            )
            raise KensembleError(
                f"{title}: {format_count(len(duplicates), 'duplicate id')} in {format_items(table.ids)}: {examples}; "
                "give each row once, or name the id columns with id="
            )
    for column in table.values:
        _check_values(title, column, allow_missing=side == "oof")
    return table


def _check_values(title: str, column: pl.Series, allow_missing: bool) -> None:
    """Reject infinities and, unless `allow_missing` (for the first time fold), missing values."""
    if isinstance(column.dtype, pl.Array) or column.dtype.is_numeric():
        numbers = column.to_numpy().reshape(len(column), -1).astype(np.float64, copy=False)
        is_invalid = ~np.isfinite(numbers)
        if allow_missing and not is_invalid.all():
            is_invalid = np.isinf(numbers)
        invalid_rows = np.flatnonzero(is_invalid.any(axis=1))
        if invalid_rows.size:
            raise KensembleError(
                f"{title}: column '{column.name}' is NaN or infinite in {format_count(len(invalid_rows), 'row')}, "
                f"first at position {invalid_rows[0]:,}"
            )


def _convert_rows(title: str, values: Any, id_columns: Sequence[str]) -> _Table:
    if _has_default_index(values) and values.ndim == 1:  # row numbers are not ids
        values = values.to_numpy()
    if isinstance(values, str | os.PathLike):
        raise KensembleError(f"{title}: needs a DataFrame, a Series or an array, not a path")
    if isinstance(values, np.ndarray | list | tuple):
        return _convert_array(title, values)
    if _has_default_index(values):
        values = values.set_axis([str(column) for column in values.columns], axis="columns")
        index_columns: tuple[str, ...] = ()
        try:
            frame = pl.from_pandas(values)
        except (ValueError, TypeError) as error:
            raise KensembleError(f"{title}: cannot read this DataFrame: {error}") from None
    else:
        table = convert_to_table(title, lambda: values, ids=id_columns)
        frame = pl.concat(table.iter_batches(ReadRequest(dict.fromkeys(table.fields, pl.String))))
        index_columns = table.index
        frame = frame.drop([name for name in index_columns if name.startswith("__index_level_")])
    ids = _find_id_columns(title, frame, id_columns, index_columns)
    return _Table(frame.select(select_by_name(ids), pl.exclude(ids)) if ids else frame, ids)


def _has_default_index(values: Any) -> bool:
    index = getattr(values, "index", None)
    return (
        hasattr(values, "iloc")
        and index is not None
        and index.names == [None]
        and np.array_equal(index, range(len(index)))
    )


def _find_id_columns(
    title: str, frame: pl.DataFrame, id_columns: Sequence[str], index_columns: Sequence[str]
) -> tuple[str, ...]:
    """Return `id_columns`, else a pandas index, else a column named like an id, else a first column of non-floats."""
    for name in id_columns:
        if name not in frame.columns:
            raise KensembleError(f"{title}: no id column '{name}'. {suggest_choice(name, frame.columns)}")
    ids = tuple(id_columns) or tuple(name for name in index_columns if name in frame.columns)
    if ids or frame.width < 2:
        return ids
    named_like_id = [name for name in frame.columns if ID_NAME_PATTERN.search(name)]
    if "id" in frame.columns:
        return ("id",)
    if not frame.dtypes[0].is_float():
        return (frame.columns[0],)
    return tuple(named_like_id[:1])


def _convert_array(title: str, values: Any) -> _Table:
    """Store an array as one column, of fixed-length lists if it is 2-D, so that its columns stay positional."""
    check_unmasked(title, values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise KensembleError(f"{title}: the rows differ in length") from None
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1 and array.dtype.kind in "OUT" and all(isinstance(value, str) for value in array):
        return _Table(pl.DataFrame({_PREDICTION_COLUMN: array.tolist()}), ())
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiub" or not array.size:
        raise KensembleError(
            f"{title}: needs numbers shaped (rows,) or (rows, columns), not {array.dtype} shaped {array.shape}"
        )
    if array.dtype == np.float16:
        array = array.astype(np.float32)
    return _Table(pl.Series(_PREDICTION_COLUMN, np.ascontiguousarray(array)).to_frame(), ())


def _convert_folds(title: str, folds: Any, oof: _Table | None) -> _Table:
    """Return each OOF row's fold. `folds` has one value for each row, or is a list of (train, validation) indices."""
    if oof is None:
        raise KensembleError(f"{title}: folds describe the OOF rows, so pass oof too")
    row_count = len(oof.frame)
    if isinstance(folds, Iterator | list | tuple):
        folds = list(folds)
        if folds and isinstance(folds[0], tuple):
            folds = convert_splits_to_folds(title, folds, row_count)
    table = _convert_rows(title, folds, ())
    if table.values.width != 1 or table.values.dtypes[0].is_nested() or len(table.frame) != row_count:
        raise KensembleError(
            f"{title}: needs one fold for each of the {row_count:,} OOF rows, not {len(table.frame):,}"
        )
    values = table.values.to_series().alias(FOLD_COLUMN)
    ids = oof.frame[:, : len(oof.ids)]
    if table.ids and len(table.ids) == len(oof.ids):  # a Series with an index is aligned by id
        by_id = table.frame[:, : len(table.ids)].cast(pl.String).with_columns(values)
        values = ids.cast(pl.String).join(
            by_id, left_on=oof.ids, right_on=table.ids, how="left", maintain_order="left"
        )[FOLD_COLUMN]
    if len(values) != row_count or values.has_nulls() or (values.dtype.is_float() and values.is_nan().any()):
        raise KensembleError(f"{title}: some OOF rows have no fold; pass an array in the order of the OOF rows")
    if values.n_unique() < 2:
        raise KensembleError(f"{title}: holds one fold; held-out scores need two")
    return _Table(ids.with_columns(values) if oof.ids else values.to_frame(), oof.ids, is_partition=True)


def convert_splits_to_folds(title: str, splits: Sequence[tuple[Any, Any]], row_count: int) -> Array:
    """Convert (train, validation) index pairs to a fold for each row; the validation sets must partition the rows."""
    validation_rows = [np.asarray(validation) for _, validation in splits]
    if not np.array_equal(np.sort(np.concatenate(validation_rows)), np.arange(row_count)):
        raise KensembleError(f"{title}: the validation sets must hold each of the {row_count:,} rows once")
    folds = np.empty(row_count, np.int64)
    for number, rows in enumerate(validation_rows):
        folds[rows] = number
    return folds
