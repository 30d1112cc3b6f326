"""Load the test `Dataset` and the layout of the submission. The sample, or else a source, gives the ids."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from kensemble._utils.formatting import format_items
from kensemble._utils.notes import note
from kensemble.data.alignment import KeyedTables
from kensemble.data.context import ExecutionContext
from kensemble.data.dataset import Dataset, open_sources, orient_arrays, read_row_ids, select_source_columns
from kensemble.data.ids import RowIds
from kensemble.data.positional import check_row_order
from kensemble.data.role_checks import check_key_columns, check_sample_names
from kensemble.data.roles import (
    RoleResolver,
    find_text_columns,
    infer_id_columns,
    resolve_id_columns,
    starts_with_fractions,
)
from kensemble.data.selection import ColumnSelection
from kensemble.data.table_views import SharedTable
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_group_names, cast_to_text
from kensemble.io.column_names import is_key_name, is_predicted_class_name, match_column_names
from kensemble.io.table import Table
from kensemble.plugin.step import Step
from kensemble.plugin.traits import MetricInput
from kensemble.registry.resolved import ResolvedRegistry, ResolvedSource

TablesBySource = Mapping[str, Sequence[Table]]


@dataclass(frozen=True)
class SubmissionLayout:
    """The columns of the submission file."""

    header: tuple[str, ...]  # empty if no file names the prediction columns
    ids: tuple[str, ...]
    sample: Table | None  # the file whose cells show how labels are spelled
    copied: Mapping[str, pl.Series] = field(default_factory=dict)  # descriptive columns, in the output's row order
    column_order: tuple[str, ...] = ()  # the dataset's columns, whose order may differ from the header's

    @property
    def columns(self) -> tuple[str, ...]:
        """The prediction columns, in the order of the blend's."""
        names = tuple(name for name in self.header if name not in self.ids and name not in self.copied)
        return self.column_order if set(names) == set(self.column_order) else names


def load_test_dataset(
    context: ExecutionContext, sources: Sequence[ResolvedSource], column_orders: Sequence[Sequence[str]] = ()
) -> tuple[Dataset, SubmissionLayout]:
    """Open the test files of `sources`, resolve their columns and read the ids. No prediction is validated yet.

    The prediction columns follow the first of `column_orders` that their names match, as a stored fit needs.
    """
    incomplete_sources = [source.name for source in sources if "test" not in source.files]
    if incomplete_sources:
        raise KensembleError(
            f"no test predictions for {format_items(incomplete_sources)}; add `test:`, or use compare to score the OOF"
        )
    tables = open_sources(context, sources, "test")
    sample = context.open_table("sample")
    id_source = _choose_id_source(context, sources, tables)
    ids = _read_test_ids(context, tables[id_source.name])
    if not sample:
        ids = _prefer_integer_ids(ids, tables)
    tables = orient_arrays(tables, len(ids))

    lead = id_source if sample else _choose_header_source(id_source, sources, tables)
    lead_table = tables[lead.name][0]
    lead_files = lead.files["test"]
    sample_columns = [sample.require_column(name) for name in sample.columns if name not in ids.names] if sample else []
    copied_names, dropped_names = _find_descriptive_columns(context, lead, tables, ids.names)
    expected = [name for name in sample_columns if name not in copied_names]
    metadata_names = [name for name in context.registry.metadata_columns if name not in expected]
    metadata_names += [*copied_names, *dropped_names]
    resolver = RoleResolver(context.registry, "test", ids.names, metadata_names=tuple(metadata_names))
    lead_selection = resolver.select_columns(lead_table, lead_files, expected)
    if len(expected) == 1 and len(lead_files.columns) <= 1 and not _may_need_every_class(context.registry):
        lead_selection = resolver.select_positive_class(lead_selection)
    columns = _name_prediction_columns(lead_selection, lead, expected)
    columns = tuple(
        next(filter(None, (match_column_names(columns, order) for order in column_orders if order)), columns)
    )
    for name in filter(is_predicted_class_name, (*copied_names, *dropped_names)):
        if len(columns) == 1 and lead_table.find_column(name):
            resolver.check_confidence(lead_table, lead_table.require_column(name), lead_selection.columns[0])
    selections = select_source_columns(resolver, sources, tables, columns)
    _check_selections(context, sources, selections, lead, ids, sample if len(expected) == len(columns) else None)

    metadata_tables = filter(None, (context.open_table("index"), sample))
    lookups: list[KeyedTables] = [[(table, resolve_id_columns(table, ids.names))] for table in metadata_tables]
    lookups.append([(selection.table, selection.ids) for selection in selections[lead.name]])
    dataset = Dataset(context, "test", ids, columns, selections, lookups)
    copied = {name: _read_descriptive_column(dataset, sources, name) for name in copied_names}
    if sample and expected:
        return dataset, SubmissionLayout(tuple(sample.columns), ids.names, sample, copied, columns)
    if isinstance(selections[lead.name][0].table, SharedTable) and len(columns) == 1:
        # The column is named after one model, which the blend is not.
        return replace(dataset, columns=("target",)), SubmissionLayout((), ids.names, None)
    if lead_table.is_positional or not set(columns) <= set(lead_table.columns):
        return dataset, SubmissionLayout((), ids.names, None)
    id_name_by_column = dict(zip(lead_selection.ids, ids.names))
    header = [id_name_by_column.get(name, name) for name in lead_table.columns]
    header = [name for name in header if name in ids.names or name in columns or name in copied]
    return dataset, SubmissionLayout(tuple(header), ids.names, lead_table, copied, columns)


def _choose_id_source(
    context: ExecutionContext, sources: Sequence[ResolvedSource], tables: TablesBySource
) -> ResolvedSource:
    """Return the first source with ids: files that have ids are joined by them, even if an earlier one has none."""
    id_names = context.registry.config.id
    sources_with_header = []
    for source in sources:
        table = tables[source.name][0]
        if id_names:
            has_ids = any(map(table.find_column, id_names)) or bool(table.index)
        else:
            inferred_ids = infer_id_columns(table)
            has_ids = bool(inferred_ids) and not (inferred_ids[0] == table.columns[0] and starts_with_fractions(table))
            has_ids = has_ids and not _has_minority_id_name(table, inferred_ids[0], tables)
        if has_ids:
            return source
        if not table.is_positional and len(table.columns) > 1:
            sources_with_header.append(source)
    return (*sources_with_header, *sources)[0]


def _has_minority_id_name(table: Table, id_name: str, tables: TablesBySource) -> bool:
    """Return whether only `table` has the column `id_name`, while several other sources share an id that it lacks."""
    others = [other for other, *_ in tables.values() if other is not table and not other.is_positional]
    if len(others) < 2 or any(other.find_column(id_name) for other in others):
        return False
    return any(
        is_key_name(name) and not table.find_column(name) and all(other.find_column(name) for other in others)
        for name in others[0].columns[:1]
    )


def _read_test_ids(context: ExecutionContext, tables: Sequence[Table]) -> RowIds:
    """Read the ids of the sample, or else of `tables`, the files of one source."""
    id_names = context.registry.config.id
    sample = context.open_table("sample")
    if sample:
        names = infer_id_columns(sample, id_names) or _require_source_ids(sample, tables[0], id_names)
        return read_row_ids(context, [sample], names)
    return read_row_ids(context, tables, infer_id_columns(tables[0], id_names))


def _prefer_integer_ids(ids: RowIds, tables: TablesBySource) -> RowIds:
    """Return `ids` as integers if their source saved them as floats, such as `7.0`, and another source did not."""
    integer_ids = ids.cast_float_ids_to_int()
    if integer_ids is ids:
        return ids
    for table, *_ in tables.values():
        if all(map(table.find_column, ids.names)):
            first_id = table.head([table.require_column(name) for name in ids.names], 1)
            if integer_ids.locate(first_id)[0] >= 0:
                return integer_ids
    return ids


def _require_source_ids(sample: Table, source_table: Table, id_names: Sequence[str]) -> tuple[str, ...]:
    """Return the source's id columns, which a sample of one column must be if the source has any."""
    names = infer_id_columns(source_table, id_names)
    if not all(map(sample.find_column, names)):
        raise KensembleError(
            f"{sample.name}: no column {format_items(names)}, which is the id in {source_table.name}; "
            "add it, or name no sample"
        )
    return tuple(map(sample.require_column, names))


def _choose_header_source(
    id_source: ResolvedSource, sources: Sequence[ResolvedSource], tables: TablesBySource
) -> ResolvedSource:
    """Return the source that stands in for the sample: `id_source`, unless most sources lack some of its columns."""
    files = id_source.files["test"]
    if files.columns or files.draws or tables[id_source.name][0].is_positional:
        return id_source
    headers = {source.name: frozenset(map(str.casefold, tables[source.name][0].columns)) for source in sources}
    counts = Counter(headers.values())
    id_source_header = headers[id_source.name]
    for source in sources:
        header = headers[source.name]
        if len(header) > 1 and header < id_source_header and 2 * counts[header] > len(sources):
            return source
    return id_source


def _find_descriptive_columns(
    context: ExecutionContext, lead: ResolvedSource, tables: TablesBySource, id_names: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the text columns beside the predictions that are copied to the submission, and those that are dropped."""
    sample = context.open_table("sample")
    lead_table = tables[lead.name][0]
    files = lead.files["test"]
    header_table = sample or lead_table
    id_columns = set(map(header_table.find_column, id_names))
    columns = [name for name in header_table.columns if name not in id_columns]
    if context.registry.blend.is_text or len(columns) < 2 or header_table.is_positional:
        return [], []
    if sample:
        return _find_sample_descriptions(sample, columns, lead_table), []
    if files.columns or files.draws:
        return [], []
    text_columns = find_text_columns(lead_table, columns)
    if len(text_columns) == len(columns):
        return [], []
    other_tables = [source_tables[0] for source_tables in tables.values() if not source_tables[0].is_positional]
    shared = [name for name in text_columns if all(table.find_column(name) for table in other_tables)]
    copied = [name for name in shared if not is_predicted_class_name(name)]
    dropped = [name for name in text_columns if name not in shared]
    if dropped:
        note(f"{format_items(dropped)} left out: no numbers, and not in every source", subject=lead_table.name)
    return copied, dropped


def _find_sample_descriptions(sample: Table, columns: Sequence[str], source_table: Table) -> list[str]:
    """Return the text among `columns` of `sample` that the source has as text too, or that no placeholder could be."""
    text_columns = find_text_columns(sample, columns)
    if not text_columns or len(text_columns) == len(columns):
        return []
    descriptions = []
    for cells in sample.head(text_columns):
        source_column = source_table.find_column(cells.name)
        if find_text_columns(source_table, [source_column]) if source_column else cells.n_unique() > 1:
            descriptions.append(cells.name)
    return descriptions


def _read_descriptive_column(dataset: Dataset, sources: Sequence[ResolvedSource], column: str) -> pl.Series:
    """Return `column` for the submission. The sample and every source that has it must agree, or it is a prediction."""
    frames = dataset.read_columns_per_source(sources, [column])
    sample = dataset.context.open_table("sample")
    if sample and sample.find_column(column):
        frames = {sample.name: dataset.read_columns([(sample, dataset.ids.names)], [column])} | frames
    first_name, *other_names = frames
    values = cast_to_text(frames[first_name].to_series())
    for name in other_names:
        other_values = cast_to_text(frames[name].to_series())
        differs = (cast_to_group_names(values) != cast_to_group_names(other_values)).fill_null(False)
        if differs.any():
            row = differs.arg_true()[0]
            raise KensembleError(
                f"{name}: column '{column}', {dataset.ids.describe_row(row)}: '{other_values[row]}' is not a number, "
                f"and {first_name} has '{values[row]}', so it can be neither blended nor copied. "
                "Name the predictions with test: {columns: ...}, or for labels use combine: vote"
            )
        values = values.fill_null(other_values)
    note(f"'{column}' is text, so it is copied to the submission", subject="")
    return values


def _may_need_every_class(registry: ResolvedRegistry) -> bool:
    """Return whether a step, or the metric, may turn the class probabilities into the sample's one column."""
    steps = (*registry.blend.postprocess, *registry.transform)
    if not all(map(_keeps_columns, steps)):
        return True
    scores_labels = registry.metric and registry.metric.traits.takes in (MetricInput.LABELS, MetricInput.GRADES)
    return bool(scores_labels) and not any(step.traits.decides for step in steps)


def _keeps_columns(step: Step) -> bool:
    traits = step.traits
    return step.plugin.kind == "normalizer" or traits.elementwise or traits.keeps_columns or traits.scale is not None


def _name_prediction_columns(
    selection: ColumnSelection, source: ResolvedSource, expected: Sequence[str]
) -> tuple[str, ...]:
    """Return the names of the dataset's prediction columns, given the selection of its lead `source`."""
    if len(expected) == selection.width:
        return tuple(expected)
    if selection.draw_count > 1 and source.files["test"].columns:
        return source.files["test"].columns
    if selection.table.is_positional or selection.draw_count > 1:
        return ("target",) if selection.width == 1 else tuple(map(str, range(selection.width)))
    return selection.columns


def _check_selections(
    context: ExecutionContext,
    sources: Sequence[ResolvedSource],
    selections: Mapping[str, Sequence[ColumnSelection]],
    lead: ResolvedSource,
    ids: RowIds,
    matching_sample: Table | None,
) -> None:
    """Reject samples and keys among the predictions. `matching_sample` is the sample if it has the same columns."""
    checks = context.registry.checks
    has_sample = "sample" in context.registry.tables
    lead_files = lead.files["test"]
    check_sample_names([files[0].table for files in selections.values()], checks)
    if not (lead_files.columns or lead_files.draws):
        implicit = [selections[source.name][0] for source in sources if not source.files["test"].columns]
        check_key_columns(implicit, matching_sample, checks)
        if not has_sample:
            _note_unused_columns(selections[lead.name][0].table, [files[0] for files in selections.values()])
    check_row_order([file for files in selections.values() for file in files], ids, has_sample, checks)


def _note_unused_columns(lead_table: Table, selections: Sequence[ColumnSelection]) -> None:
    """Note the columns that all the sources with more columns than `lead_table` have."""
    unused_sets = [
        {name for name in file.table.columns if not lead_table.find_column(name)} - {*file.ids, *file.columns}
        for file in selections
    ]
    unused = sorted(set.intersection(*filter(None, unused_sets))) if any(unused_sets) else []
    if unused:
        message = f"it stands in for the sample, so the other sources' {format_items(unused)} is left out"
        note(message, subject=lead_table.name)
