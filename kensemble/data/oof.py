"""Load the OOF `Dataset`: the rows that have both out-of-fold predictions and labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.notes import note
from kensemble.data.alignment import KeyedTables, join_columns
from kensemble.data.context import ExecutionContext
from kensemble.data.dataset import Dataset, open_sources, orient_arrays, read_row_ids, select_source_columns
from kensemble.data.ids import DuplicateIdsError, RowIds, format_ids
from kensemble.data.oof_rows import RowSubset, SelectionsBySource, count_rows, find_row_subset, has_plain_rows
from kensemble.data.positional import check_renamed_ids, check_row_order
from kensemble.data.role_checks import check_key_columns
from kensemble.data.roles import RoleResolver, has_pandas_index, infer_id_columns, resolve_id_columns
from kensemble.data.selection import ColumnSelection, expand_column_patterns
from kensemble.data.table_views import GatheredTable
from kensemble.data.truth import rank_times
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_text
from kensemble.io.column_names import is_key_name, match_column_names
from kensemble.io.table import ArrayTable, Table, select_columns
from kensemble.registry.resolved import ResolvedRegistry, ResolvedSource

TablesBySource = Mapping[str, Sequence[Table]]


def load_oof_dataset(
    context: ExecutionContext, sources: Sequence[ResolvedSource], test: Dataset | None = None
) -> Dataset:
    """Open the OOF files of `sources`, resolve their columns and read the ids. The columns follow those of `test`."""
    incomplete_sources = [source.name for source in sources if "oof" not in source.files]
    if incomplete_sources:
        raise KensembleError(
            f"no OOF predictions for {format_items(incomplete_sources)}; "
            'add a template such as `oof: "{name}/oof.csv"`'
        )
    registry = context.registry
    tables = open_sources(context, sources, "oof")
    label_names = _find_label_columns(context, tables)
    resolver = RoleResolver(registry, "oof", (), label_names, _list_metadata_names(registry, sources))
    lead = _choose_lead_source(context, resolver, sources, tables)
    resolver = replace(resolver, id_names=_infer_id_names(context, resolver, lead, tables[lead.name][0], test))

    # A source may have only its own segments' rows, so the ids come from one source of each segment.
    id_sources = {next(s.name for s in (lead, *sources) if name in s.segments): None for name in registry.segments}
    id_tables = [table for name in id_sources for table in tables[name]]
    lead_ids = resolver.find_id_columns(id_tables[0], lead.files["oof"])
    label_ids = _read_label_ids(context, resolver.id_names, has_source_ids=bool(lead_ids))
    read_source_ids = cache(partial(_read_distinct_ids, context, id_tables, lead_ids))
    reference = read_source_ids() if label_ids is None else label_ids
    if any(isinstance(table, ArrayTable) and len(reference) not in table.shape for table, *_ in tables.values()):
        tables = orient_arrays(tables, len(read_source_ids()))
    tables = orient_arrays(tables, len(reference))

    columns = test.columns if test else _infer_prediction_columns(context, resolver, lead, tables[lead.name][0])
    selections = select_source_columns(resolver, sources, tables, columns)
    if not test and not lead.files["oof"].columns and len(columns) != len(label_names):
        check_key_columns([files[0] for files in selections.values()], None, registry.checks)

    metadata_tables = {role: table for role in ("cv", "labels") if (table := context.open_table(role))}
    subset = None
    if all(set(source.segments) == registry.segments.keys() for source in sources):
        subset = _find_irregular_rows(context, selections, reference, label_ids is not None, label_names)
    if subset:
        ids = subset.ids
        selections = subset.selections
    else:
        ids = _require_plain_ids(context, id_tables, lead_ids, read_source_ids, label_ids)
    keyed_tables = {
        role: _key_metadata_table(table, resolver.id_names, subset) for role, table in metadata_tables.items()
    }
    source_tables = [(file.table, file.ids) for name in id_sources for file in selections[name]]
    lookups = [*keyed_tables.values(), source_tables]
    dataset = Dataset(context, "oof", ids, columns, selections, lookups, label_names, keyed_tables.get("labels", ()))
    _check_positional_matches(dataset)
    return dataset


def _find_label_columns(context: ExecutionContext, tables: TablesBySource) -> tuple[str, ...]:
    """Return the label columns of the labels' file, or else of the first OOF file that has them."""
    labels = context.registry.config.labels
    if labels is None:
        return ()
    table = context.open_table("labels")
    if table is None:
        candidates = [table for table, *_ in tables.values() if not table.is_positional]
        if not candidates:
            array_name = next(iter(tables.values()))[0].name
            raise KensembleError(f"{array_name}: an array holds no labels; name their file with labels: {{path: ...}}")
        with_labels = (table for table in candidates if all(map(table.find_column, labels.columns)))
        table = next(with_labels, max(candidates, key=lambda table: len(table.columns) > 1))
    return tuple(map(table.require_column, expand_column_patterns(table, labels.columns)))


def _list_metadata_names(registry: ResolvedRegistry, sources: Sequence[ResolvedSource]) -> tuple[str, ...]:
    """Return every column that the registry uses as a fold, a group, a weight or other metadata."""
    config = registry.config
    steps = [step for source in sources for step in source.normalize]
    steps += [step for blend in registry.blends for step in blend.postprocess]
    if registry.metric:
        steps.append(registry.metric)
    names = [config.cv.group, config.cv.time, *config.cv.column, config.labels.weight if config.labels else None]
    names += [*(step.per for step in steps), *registry.metadata_columns]
    names += [name for segment in registry.segments.values() for name in segment.where or ()]
    return (*filter(None, names), "fold")


def _choose_lead_source(
    context: ExecutionContext, resolver: RoleResolver, sources: Sequence[ResolvedSource], tables: TablesBySource
) -> ResolvedSource:
    """Return the first source whose file shows the most: the labels if they have no file, then ids, then a header."""
    needs_labels = "labels" not in context.registry.tables

    def rank_source(source: ResolvedSource) -> tuple[bool, bool, bool]:
        table = tables[source.name][0]
        has_labels = not needs_labels or all(map(table.find_column, resolver.label_names))
        has_ids = has_pandas_index(table) or bool(resolver.find_key_candidates(table, source.files["oof"]))
        return has_labels, has_ids, not table.is_positional

    return sources[0] if all(rank_source(sources[0])) else max(sources, key=rank_source)


def _infer_id_names(
    context: ExecutionContext, resolver: RoleResolver, lead: ResolvedSource, table: Table, test: Dataset | None
) -> tuple[str, ...]:
    """Return the id columns of the OOF rows: those of the test rows if `table` has them, or else its own."""
    config = context.registry.config
    if config.labels and config.labels.id:
        return config.labels.id
    label_table = context.open_table("labels")
    test_names = config.id or (test.ids.names if test else ())
    test_columns = [column for column in map(table.find_column, test_names) if column]
    if config.id and (test_columns or not (test or config.test)):
        return config.id
    if has_pandas_index(table):
        return test_names if test_columns or (test_names and (config.id or label_table)) else table.index
    candidates = resolver.find_key_candidates(table, lead.files["oof"])
    if test_columns:
        # An id of the test rows, such as a store, may be only one part of the OOF rows' id.
        key_table = label_table or table
        candidates = [name for name in candidates if name not in test_columns and key_table.find_column(name)]
        if len(test_names) > 1 or not key_table.find_column(test_names[0]):
            return test_names
        return _find_shortest_key(key_table, [*test_names, *candidates], () if label_table else resolver.label_names)
    if label_table and not label_table.is_positional:
        names = _infer_ids_from_labels(label_table, table, candidates, test_names)
        if names:
            return names
    if not candidates:
        return test_names or (("id",) if table.has_unnamed_first_column else ())
    default_ids = infer_id_columns(table)
    candidates.sort(key=lambda name: name not in default_ids)
    return _find_shortest_key(table, candidates, () if label_table else resolver.label_names)


def _infer_ids_from_labels(
    label_table: Table, table: Table, candidates: Sequence[str], test_names: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the id columns that `label_table` implies for the OOF file `table`; empty if it implies none."""
    shared_columns = [name for name in label_table.columns if table.find_column(name) in candidates]
    shared_key = _find_shortest_key(label_table, shared_columns)
    if shared_key and label_table.head(shared_key).is_unique().all():
        return tuple(map(table.require_column, shared_key))
    if test_names and (not candidates or all(map(label_table.find_column, test_names))):
        return test_names
    first_column = label_table.columns[0]
    if not candidates and is_key_name(first_column) and label_table.head([first_column]).is_unique().all():
        return (first_column,)  # joins cv.path to the labels
    return ()


def _find_shortest_key(table: Table, candidates: Sequence[str], label_names: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the fewest leading `candidates` that distinguish as many rows as all of them do.

    A shorter key is enough if it repeats equally often with equal `label_names`, as in a repeated cross-validation.
    """
    if len(candidates) <= 1 or candidates[0].casefold() == "id":
        return tuple(candidates[:1])
    columns = list(map(table.require_column, candidates))
    labels = [column for column in map(table.find_column, label_names) if column]
    frame = table.read(dict.fromkeys([*columns, *labels], pl.String))
    distinct_count = select_columns(frame, columns).n_unique()
    for length in range(1, len(columns)):
        key = select_columns(frame, columns[:length])
        key_count = key.n_unique()
        if key_count == distinct_count:
            return tuple(candidates[:length])
        has_equal_labels = labels and select_columns(frame, [*key.columns, *labels]).n_unique() == key_count
        if has_equal_labels and key.to_struct().unique_counts().n_unique() == 1:
            return tuple(candidates[:length])
    return tuple(candidates)


def _infer_prediction_columns(
    context: ExecutionContext, resolver: RoleResolver, lead: ResolvedSource, table: Table
) -> tuple[str, ...]:
    """Return the names of the prediction columns, where there are no test files to give them."""
    files = lead.files["oof"]
    labels = resolver.label_names
    selection = resolver.select_columns(table, files, labels)
    sample = context.open_table("sample") if table.is_positional and selection.width > 1 else None
    if sample:
        sample_ids = infer_id_columns(sample, context.registry.config.id)
        sample_columns = tuple(name for name in sample.columns if name not in sample_ids)
        if len(sample_columns) == selection.width:
            return sample_columns  # as in a build
    if selection.width == len(labels):
        has_implied_order = selection.width == 1 or selection.draw_count > 1 or table.is_positional
        if has_implied_order or len(files.columns) > 1 or match_column_names(selection.columns, labels):
            return labels
    if table.is_positional:
        return tuple(map(str, range(selection.width)))
    return selection.columns[: selection.width]


def _read_label_ids(context: ExecutionContext, id_names: Sequence[str], has_source_ids: bool) -> RowIds | None:
    """Return the rows of the labels' file if they define the row order, which files without ids must follow."""
    table = context.open_table("labels")
    if table is None:
        return None
    names = resolve_id_columns(table, id_names, optional=True)
    if has_source_ids and not names:
        return None
    return read_row_ids(context, [table], names)


def _read_distinct_ids(context: ExecutionContext, tables: Sequence[Table], names: Sequence[str]) -> RowIds:
    try:
        return read_row_ids(context, tables, names)
    except DuplicateIdsError:
        return read_row_ids(context, tables, names, allow_repeats=True)


def _find_irregular_rows(
    context: ExecutionContext,
    selections: SelectionsBySource,
    reference: RowIds,
    is_reference_labelled: bool,
    label_names: Sequence[str],
) -> RowSubset | None:
    """Return the usable rows if some files have blank, outside or repeated rows; None if all are plain, or invalid."""
    if all(context.workers.map(partial(has_plain_rows, row_count=len(reference)), selections.values())):
        return None
    if reference.names and not is_reference_labelled:
        # The lead source may lack a fold that another one has.
        id_sets = (
            _read_distinct_ids(context, [file.table for file in files], files[0].ids)
            for files in selections.values()
            if files[0].ids
        )
        reference = max(reference, *id_sets, key=len)
    read_times = cache(partial(_read_time_order, context, reference))
    source_label_names = () if "labels" in context.registry.tables else label_names
    is_text = context.registry.blend.is_text
    return find_row_subset(selections, reference, is_reference_labelled, source_label_names, is_text, read_times)


def _read_time_order(context: ExecutionContext, ids: RowIds) -> Array | None:
    """Return the rank (rows,) of `cv.time` for `ids`, if the cv or labels file has that column."""
    column = context.registry.config.cv.time
    for table in filter(None, map(context.open_table, ("cv", "labels"))):
        if column and table.find_column(column):
            keyed_table = (table, resolve_id_columns(table, ids.names, optional=True))
            times = join_columns(
                [keyed_table], {column: pl.String}, ids, range(len(ids)), allow_unknown=True
            ).to_series()
            return rank_times(cast_to_text(times), table.name, column)
    return None


def _require_plain_ids(
    context: ExecutionContext,
    tables: Sequence[Table],
    names: Sequence[str],
    read_source_ids: Callable[[], RowIds],
    label_ids: RowIds | None,
) -> RowIds:
    """Return the ids of the lead source, in the labels' order. Each must be unique and have a label."""
    if label_ids is not None and not names:
        return label_ids
    source_ids = read_source_ids()
    if names and len(tables) == 1 and source_ids.table is None:
        source_ids = read_row_ids(context, tables, names)  # raises the error for duplicate ids
    if label_ids is None:
        return source_ids
    if label_ids.types != source_ids.types:
        label_ids = label_ids.cast_float_ids_to_int()
    frame = source_ids.slice(0, len(source_ids))
    if len(label_ids) == len(source_ids) and label_ids.match(frame, 0):
        return label_ids
    rows = label_ids.locate(frame, source_ids.origin)
    unknown_count = int(np.count_nonzero(rows < 0))
    if unknown_count:
        examples = format_items(format_ids(frame.filter(rows < 0).head(3)), total=unknown_count)
        raise KensembleError(
            f"{source_ids.origin}: {format_count(unknown_count, 'id')} with no label in {label_ids.origin}: "
            f"{examples}. Its first id is '{label_ids.format_id(0)}'"
        )
    if len(rows) == len(label_ids):
        return label_ids
    note("labelled rows that have no OOF prediction and are not scored", len(label_ids) - len(rows), label_ids.origin)
    return replace(label_ids.take(np.unique(rows)), origin=source_ids.origin)


def _key_metadata_table(table: Table, id_names: Sequence[str], subset: RowSubset | None) -> KeyedTables:
    """Pair the labels or cv `table` with its id columns. Without ids, it is cut to the rows of `subset`."""
    id_columns = resolve_id_columns(table, id_names, optional=True)
    if subset and not id_columns and len(subset.ids) < len(subset.mask) == count_rows(table):
        table = GatheredTable(table, np.flatnonzero(subset.mask)[:, None])
    return [(table, id_columns)]


def _check_positional_matches(oof: Dataset) -> None:
    """Reject labels, folds or predictions without ids whose row order another file contradicts."""
    checks = oof.context.registry.checks
    selections = [file for files in oof.files.values() for file in files]
    positional_tables = [table for ((table, id_columns),) in reversed(oof.lookups[:-1]) if not id_columns]
    for table in positional_tables:
        check_renamed_ids(table, oof.ids, oof.label_columns, checks)
    has_declared_order = any(id_columns for _, id_columns in oof.label_tables)
    if positional_tables and not has_declared_order:
        table = positional_tables[0]
        columns = oof.label_columns if oof.label_tables else tuple(table.columns)
        selections.insert(0, ColumnSelection(table, (), columns, len(columns)))
    check_row_order(selections, oof.ids, has_declared_order, checks)
