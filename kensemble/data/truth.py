"""Build the `Truth` of the OOF rows: the labels with their sample weights, groups, folds and times."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.labels import parse_quantile_levels
from kensemble._utils.notes import note
from kensemble.checks import Check
from kensemble.data.alignment import KeyedTables
from kensemble.data.dataset import Dataset
from kensemble.data.labels import Labels
from kensemble.data.metadata import factorize_values
from kensemble.data.selection import expand_column_patterns
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_float, cast_to_text, convert_to_matrix
from kensemble.plugin.step import Step
from kensemble.plugin.truth import Truth
from kensemble.registry.paths import is_glob
from kensemble.registry.resolved import BlendSpec

_ISO_TIME = r"^\d{4}[-/]\d\d([-/]\d\d([ T]\d\d:\d\d.*)?)?$"


def read_truth(oof: Dataset, labels: Labels, blends: Sequence[BlendSpec]) -> Truth:
    """Read the columns that the metric, the folds and the post-processors of `blends` need."""
    registry = oof.context.registry
    assert registry.metric
    assert registry.config.labels
    cv = registry.config.cv
    weight_column = registry.config.labels.weight
    metric = _configure_metric(registry.metric, labels, registry.config.labels.positive)
    groups = _read_group_codes(oof, cv.group) if cv.group else None
    folds = _read_folds(oof, blends[0]) if cv.column else None
    if cv.group and groups is not None and folds is not None:
        _check_group_leak(oof, cv.group, groups, folds)
    step_columns = {step.per for blend in blends for step in blend.postprocess if step.per and step.per != "row"}
    return Truth(
        labels.y,
        labels.task,
        metric,
        labels.columns,
        weight=_read_weights(oof, weight_column) if weight_column else None,
        per=_read_group_codes(oof, metric.per) if metric.per and metric.per != "row" else None,
        group=groups,
        fold=folds,
        time=_read_times(oof, cv.time) if cv.time else None,
        folds=cv.folds,
        seed=cv.seed,
        repeats=1 if cv.column or cv.time else cv.repeats,
        groupings={column: _read_group_codes(oof, column) for column in step_columns},
    )


def _configure_metric(metric: Step, labels: Labels, positive: str | None) -> Step:
    """Return `metric` with the registry's positive label, and with its quantiles in the order of the columns."""
    options = dict(metric.options)
    if labels.task == "text" and positive and "positive" in metric.plugin.options:
        options.setdefault("positive", positive)
    quantiles = np.asarray(metric.objective.quantile)
    column_levels = parse_quantile_levels(labels.columns)
    if (
        column_levels
        and quantiles.shape == (len(column_levels),)
        and np.allclose(np.sort(quantiles), sorted(column_levels))
    ):
        options |= {name: column_levels for name, value in options.items() if np.array_equal(value, quantiles)}
    return replace(metric, options=options)


def _read_group_codes(oof: Dataset, column: str) -> Array:
    return oof.read_groups(column, range(len(oof.ids))).to_codes()


def _read_weights(oof: Dataset, column: str) -> Array:
    cells = oof.read_columns(oof.find_column_tables(column), [column])
    weights = convert_to_matrix(cells)[:, 0]
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all() or not weights.any():
        row = int(is_valid.argmin())
        raise KensembleError(
            f"{oof.find_column_file_name(column)}: column '{column}', {oof.ids.describe_row(row)} has "
            f"'{cells[row, 0] or ''}'; weights must be plain numbers, 0 or more, and not all 0"
        )
    return weights


def _find_fold_columns(oof: Dataset) -> tuple[KeyedTables, Sequence[str]]:
    patterns = oof.context.registry.config.cv.column
    is_one_hot = len(patterns) > 1 or is_glob(patterns[0]) or ".." in patterns[0]
    tables = oof.lookups[0] if is_one_hot else oof.find_column_tables(patterns[0])
    return tables, expand_column_patterns(tables[0][0], patterns)


def read_fold_names(oof: Dataset) -> list[str]:
    """Return the name of each code in `Truth.fold`: its value in `cv.column`, or its one-hot column."""
    _, columns = _find_fold_columns(oof)
    return list(columns) if len(columns) > 1 else oof.read_metadata_runs(columns[0])[1].to_list()


def _read_folds(oof: Dataset, blend: BlendSpec) -> Array:
    """Return the fold codes (rows,) from `cv.column`, which is one column of folds or several one-hot columns."""
    tables, columns = _find_fold_columns(oof)
    table = tables[0][0]
    if len(columns) > 1:
        indicators = convert_to_matrix(oof.read_columns(tables, columns))
        is_valid = np.isin(indicators, (0, 1)).all(axis=1) & (indicators.sum(axis=1) == 1)
        if not is_valid.all():
            row = oof.ids.describe_row(int(is_valid.argmin()))
            raise KensembleError(f"{table.name}: {row} must have a 1 in exactly one of {format_items(columns)}")
        return indicators.argmax(axis=1)
    folds = _read_group_codes(oof, columns[0])
    if not folds.any():
        raise KensembleError(f"{table.name}: column '{columns[0]}' holds one fold; held-out scores need two")
    for file_name, frame in oof.read_columns_per_source(blend.sources, columns).items():
        source_folds, _ = factorize_values(cast_to_text(frame.to_series()))
        if not is_same_partition(folds, source_folds):
            note(f"folds differ from those of {table.name}, which are the ones used", subject=file_name)
    return folds


def is_same_partition(codes: Array, other_codes: Array) -> bool:
    """Return whether two arrays of codes (rows,) define the same partition. Code -1 in `other_codes` is ignored."""
    is_known = other_codes >= 0
    codes = codes[is_known]
    other_codes = other_codes[is_known]
    pair_count = len(np.unique(codes * (int(other_codes.max(initial=0)) + 1) + other_codes))
    return pair_count == len(np.unique(codes)) == len(np.unique(other_codes))


def _check_group_leak(oof: Dataset, column: str, groups: Array, folds: Array) -> None:
    fold_by_group = np.zeros(groups.max() + 1, folds.dtype)
    fold_by_group[groups] = folds
    split_count = len(np.unique(groups[fold_by_group[groups] != folds]))
    if split_count:
        oof.context.registry.checks.reject(
            Check.GROUP_LEAK,
            f"{oof.find_column_file_name(column)}: the given folds split {format_count(split_count, 'group')} of "
            f"'{column}', which inflates held-out scores. Remove `cv.column`, so that folds are made from whole groups",
        )


def _read_times(oof: Dataset, column: str) -> Array:
    codes = _read_group_codes(oof, column)
    _, values = oof.read_metadata_runs(column)
    return np.asarray(rank_times(values, oof.find_column_file_name(column), column)[codes])


def rank_times(values: pl.Series, file_name: str, column: str) -> Array:
    """Return the dense rank from 0 of numbers or ISO dates. Other dates do not sort, and 01/02 is ambiguous."""
    keys = cast_to_float(values)
    if not keys.is_finite().all():
        is_iso = values.str.contains(_ISO_TIME)
        if not is_iso.all():
            raise KensembleError(
                f"{file_name}: column '{column}' holds '{values.filter(~is_iso)[0]}'; "
                "write times as numbers or as 2024-12-31"
            )
        keys = values.str.replace("T", " ").str.replace_all("/", "-")
    return keys.rank("dense").cast(pl.Int64).to_numpy() - 1
