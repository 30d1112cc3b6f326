"""Call a fixed normalizer, combiner or post-processor on arrays, and validate its result."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from threading import RLock
from typing import Any

import numpy as np

from kensemble._utils.arrays import (
    Array,
    SourceArrays,
    is_all_finite,
    is_text,
    iter_row_slices,
    make_read_only,
    reduce_last_axis,
)
from kensemble._utils.groups import RowGroups
from kensemble._utils.labels import parse_quantile_levels
from kensemble._utils.notes import note
from kensemble.exceptions import KensembleError, PluginError, SourceError
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.step import Step, call_plugin, is_rowwise
from kensemble.plugin.traits import NormalizerForm

_MAX_COMBINED_VALUES = 1 << 22  # in one call, so that a combiner's copies of a whole OOF matrix stay small
_ROW_SUM_TOLERANCE = 0.03  # allows for probabilities that were rounded to two decimals
_PASS_CHUNK_SIZE = 1 << 16  # fixed, so that a two-pass normalizer's sums do not depend on the block size
_MAX_SMALL_GROUP_SIZE = 1 << 12
# A loop over small groups holds the GIL, so two threads that run one at once are slower than one after the other.
_SMALL_GROUP_LOCK = RLock()


def validate_step_output(
    title: str, result: Any, shape: tuple[int, ...] | None, rows: int = 0, text: bool = False
) -> Array:
    """Return `result` as an array of `shape`, or, if that is None, of any shape with `rows` rows.

    Raise `PluginError` for another shape, for NaN or infinity, and for strings unless `text` is true.
    """
    values = np.asarray(result)
    is_allowed_text = text and is_text(values) and result is not None
    if values.dtype.kind not in "fiub" and not is_allowed_text:
        raise PluginError(f"{title} returned {'None' if result is None else values.dtype}, not an array of numbers")
    has_expected_rows = shape is None and values.shape[:1] == (rows,) and values.ndim <= 2
    if values.shape != shape and not has_expected_rows:
        raise PluginError(f"{title} returned shape {values.shape} where {shape or f'{rows} rows'} was expected")
    if not is_all_finite(values):
        raise PluginError(f"{title} returned NaN or infinity")
    return values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values


def is_nondecreasing(values: Array) -> Array:
    """Return a mask of the rows of `values`, (..., columns), that do not decrease from column to column."""
    return np.asarray((values[..., 1:] >= values[..., :-1]).all(axis=-1))


def sort_crossed_quantiles(blend: Array, preds: SourceArrays, columns: Sequence[str]) -> Array:
    """Sort the rows of `blend` that every source has in order, if `columns` are named after quantile levels."""
    levels = parse_quantile_levels(columns)
    if levels is None or is_text(blend) or blend.shape != preds[0].shape:
        return blend
    order = np.argsort(levels)
    crossed = np.flatnonzero(~is_nondecreasing(blend[:, order]))
    ordered_in_sources = np.all([is_nondecreasing(source[crossed][:, order]) for source in preds], axis=0)
    cells = np.ix_(crossed[ordered_in_sources], order)
    note("rows whose quantiles crossed and were sorted", len(cells[0]))
    blend = blend.copy()
    blend[cells] = np.sort(blend[cells], axis=1)
    return blend


def are_class_probabilities(preds: SourceArrays) -> bool:
    """Return whether every row of every source, each (rows, columns), is non-negative and sums to 1.

    NaN marks a missing draw and is ignored.
    """
    if preds[0].ndim < 2 or is_text(preds[0]):
        return False
    for source in preds:
        for rows in iter_row_slices(len(source), source.shape[1]):
            values = source[rows]
            if (values < 0).any() or (np.abs(reduce_last_axis(np.add, values) - 1) > _ROW_SUM_TOLERANCE).any():
                return False
    return True


def needs_renormalizing(step: Step, weights: Array) -> bool:
    """Return whether the rows that `step` combines from class probabilities may no longer sum to 1."""
    has_column_weights = weights.ndim == 2 and not step.evaluate_trait(step.traits.weighted_sum)
    return step.traits.renormalize or has_column_weights


def renormalize_rows(blend: Array) -> Array:
    """Scale each row of `blend`, (rows, columns), to sum to 1. A row of zeros becomes uniform."""
    totals = np.ascontiguousarray(blend).sum(axis=1, keepdims=True)
    return np.divide(blend, totals, out=np.full(blend.shape, 1 / blend.shape[1]), where=totals > 0)


def apply_combiner(
    step: Step,
    preds: SourceArrays,
    weights: Array,
    names: Sequence[str],
    probabilities: bool,
    metadata: Metadata = NO_METADATA,
) -> Array:
    """Reduce `preds`, (sources, rows[, columns]), to (rows[, columns]).

    `preds` may be a list of arrays only if `step` is declared `listed`. `weights` is (sources,) or (sources, columns).
    `probabilities` is true if the sources' rows are class probabilities.
    """
    if step.traits.public_scores:
        raise KensembleError(f"{step.name} works only as the `combine` of a registry or variant, on the test rows")
    row_count = len(preds[0])
    max_row_count = max(1, _MAX_COMBINED_VALUES * row_count // (preds[0].size * len(preds)))
    if isinstance(preds, np.ndarray) and row_count > max_row_count and is_rowwise(step):
        slices = (slice(start, start + max_row_count) for start in range(0, row_count, max_row_count))
        return np.concatenate(
            [
                apply_combiner(step, preds[:, rows], weights, names, probabilities, metadata.take(rows))
                for rows in slices
            ]
        )
    combine = _call_combiner if weights.ndim == 1 else _combine_by_column
    blend = combine(step, preds, weights, names, metadata)
    return renormalize_rows(blend) if probabilities and needs_renormalizing(step, weights) else blend


def _call_combiner(step: Step, preds: SourceArrays, weights: Array, names: Sequence[str], metadata: Metadata) -> Array:
    read_only = make_read_only(preds) if isinstance(preds, np.ndarray) else list(map(make_read_only, preds))
    try:
        result = step(read_only, make_read_only(weights), metadata=metadata)
    except SourceError as error:
        raise KensembleError(f"{step.title} cannot use source '{error.get_source_name(names)}': {error}") from None
    return validate_step_output(step.title, result, preds[0].shape, text=is_text(preds[0]))


def _combine_by_column(
    step: Step, preds: SourceArrays, weights: Array, names: Sequence[str], metadata: Metadata
) -> Array:
    """Call `step` once for each distinct column of `weights`, (sources, columns), without the sources of weight 0."""
    blend = np.empty(preds[0].shape, object if is_text(preds[0]) else np.float64)
    for source_weights in np.unique(weights, axis=1).T:
        columns = (source_weights == weights.T).all(axis=1)
        sources = np.flatnonzero(source_weights).tolist()
        # Only an elementwise step can do without the other columns.
        inputs = [preds[index][:, columns] if step.traits.elementwise else preds[index] for index in sources]
        source_names = [names[index] for index in sources]
        result = _call_combiner(step, np.stack(inputs), source_weights[sources], source_names, metadata)
        blend[:, columns] = result if step.traits.elementwise else result[:, columns]
    return blend


def apply_normalizer(
    step: Step, values: Array, groups: RowGroups | None = None, metadata: Metadata = NO_METADATA
) -> Array:
    """Normalize `values`, (rows,) or (rows, columns), which hold only complete `groups`."""
    values = np.ascontiguousarray(values, dtype=np.float64)
    if "metadata" not in step.plugin.parameters:
        return _normalize_columns(step, values, groups)
    result = np.empty_like(values)
    for rows in _iter_group_rows(step, len(values), groups):
        bound_step = replace(step, options={**step.options, "metadata": metadata.take(rows)})
        result[rows] = _normalize_columns(bound_step, values[rows], None)
    return result


def _iter_group_rows(step: Step, row_count: int, groups: RowGroups | None) -> Iterable[Array | slice]:
    """Return the rows of each group that `step` normalizes separately."""
    if step.per == "row" and step.traits.form is not NormalizerForm.VALUES:
        return (slice(row, row + 1) for row in range(row_count))
    if groups is None:
        return [slice(None)]
    order, sorted_groups = groups.sorted_by_group
    return np.split(order, sorted_groups.bounds[1:-1])


def _normalize_columns(step: Step, values: Array, groups: RowGroups | None) -> Array:
    if step.traits.form is NormalizerForm.VALUES:
        return _call_normalizer(step, values)
    if step.per == "row":
        return _normalize_matrix_rows(step, values.reshape(len(values), -1)).reshape(values.shape)
    columns = np.ascontiguousarray(values.reshape(len(values), -1).T)
    if groups is None:
        result = _normalize_matrix_rows(step, columns)
    elif groups.is_contiguous:
        result = _normalize_contiguous_groups(step, columns, groups)
    else:
        order, sorted_groups = groups.sorted_by_group
        sorted_result = _normalize_contiguous_groups(step, columns.take(order, axis=1), sorted_groups)
        result = np.empty_like(columns)
        for column, sorted_column in zip(result, sorted_result):
            column[order] = sorted_column
    return np.ascontiguousarray(result.T).reshape(values.shape)


def _normalize_contiguous_groups(step: Step, columns: Array, groups: RowGroups) -> Array:
    """Normalize `columns`, (columns, rows), with one call for all groups of each size."""
    result = np.empty_like(columns)
    for size, rows in groups.iter_by_size():
        matrix = np.ascontiguousarray(columns[:, rows]).reshape(-1, size)
        normalized = _normalize_matrix_rows(step, matrix).reshape(len(columns), -1)
        if isinstance(rows, slice):  # all groups have this size
            return normalized
        result[:, rows] = normalized
    return result


def _normalize_matrix_rows(step: Step, matrix: Array) -> Array:
    """Normalize `matrix`, (groups, group size)."""
    if step.traits.form is NormalizerForm.GROUPS:
        return _call_normalizer(step, matrix)
    normalize = _normalize_in_passes if step.traits.form is NormalizerForm.PASSES else _normalize_each_group
    result = call_plugin(step.title, normalize, step, make_read_only(matrix))
    return validate_step_output(step.title, result, matrix.shape)


def _call_normalizer(step: Step, values: Array) -> Array:
    return validate_step_output(step.title, step(make_read_only(values)), values.shape).astype(np.float64, copy=False)


def _normalize_each_group(step: Step, matrix: Array) -> Array:
    # There may be a million groups, so the function is called without the overhead of `Step.__call__`.
    function = step.plugin.function
    options = step.options
    shape = matrix.shape[1:]
    result = np.empty_like(matrix)
    with _SMALL_GROUP_LOCK if shape[0] <= _MAX_SMALL_GROUP_SIZE else nullcontext():
        for index, group in enumerate(matrix):
            normalized = function(group, **options)
            if getattr(normalized, "shape", None) != shape:
                normalized = validate_step_output(step.title, normalized, shape)
            result[index] = normalized
    return result


def _normalize_in_passes(step: Step, matrix: Array) -> Array:
    result = np.empty_like(matrix)
    chunks = [slice(start, start + _PASS_CHUNK_SIZE) for start in range(0, matrix.shape[1], _PASS_CHUNK_SIZE)]
    for index, group in enumerate(matrix):
        normalize_chunk = step([group[chunk] for chunk in chunks])
        for chunk in chunks:
            result[index, chunk] = validate_step_output(step.title, normalize_chunk(group[chunk]), group[chunk].shape)
    return result


def apply_postprocessor(
    step: Step,
    blend: Array,
    columns: Sequence[str],
    groups: RowGroups | None = None,
    metadata: Metadata = NO_METADATA,
) -> Array:
    """Post-process `blend`, (rows[, columns]). `step` may be a normalizer, with the `groups` of its `per`."""
    if step.plugin.kind == "normalizer":
        return apply_normalizer(step, blend, groups, metadata)
    result = step(make_read_only(blend), columns=tuple(columns), truth=None, metadata=metadata)
    return validate_step_output(step.title, result, None, rows=len(blend), text=True)
