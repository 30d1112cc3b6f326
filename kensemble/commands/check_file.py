"""The `check FILE` command: find everything that Kaggle would reject in a finished file, which is read strictly."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.notes import collect_notes, note
from kensemble.commands.check import CheckRecord
from kensemble.data.alignment import IdCoverage, create_id_mismatch_error, find_missing_rows
from kensemble.data.ids import DuplicateIdsError, RowIds, format_ids, read_ids
from kensemble.data.inputs import InputFiles
from kensemble.data.roles import has_trailing_id_column
from kensemble.exceptions import KensembleError, run_collecting_errors
from kensemble.io.csv_table import CsvTable
from kensemble.io.table import ReadRequest, Table, select_by_name
from kensemble.pipeline.checks.cell_rules import (
    CellType,
    find_invalid_cells,
    format_cells,
    infer_cell_types,
    mark_fractions,
)
from kensemble.registry.catalog import load_catalog

_MAX_ID_COLUMN_COUNT = 4
_MAX_EXAMPLE_COUNT = 3
_FRACTIONS_NOTE = "fractions where the sample holds 0 and 1 (right for AUC or log loss, wrong for accuracy or F1)"


@dataclass
class _ViolationCounter:
    """Counts violations by noun ("row" or "cell") and description, and keeps the first examples of each."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], list[str]] = field(default_factory=lambda: defaultdict(list))

    def add_violations(self, noun: str, violation: str, count: int, examples: Sequence[str]) -> None:
        self.counts[noun, violation] += count
        self.examples[noun, violation] += examples[: _MAX_EXAMPLE_COUNT - len(self.examples[noun, violation])]

    def format_lines(self) -> Iterator[str]:
        for (noun, violation), count in self.counts.items():
            examples = self.examples[noun, violation]
            if count > len(examples):
                examples = [*examples, "..."]
            yield f"{format_count(count, noun)} {violation}: {', '.join(examples)}"


def check_file(path: Path, sample: Path, ids: Sequence[str] = ()) -> CheckRecord:
    """Compare `path` with `sample`; raise one `KensembleError` that lists every problem.

    `ids` names the id columns, by default the sample's leading ones.
    """
    inputs = InputFiles(load_catalog([]).find_loader)
    table, sample_table = run_collecting_errors([lambda: inputs.open(path), lambda: inputs.open(sample)])
    for opened in (table, sample_table):
        if opened.is_positional:
            raise KensembleError(f"{opened.name}: an array has no header and no ids")
    sample_ids = _read_sample_ids(sample_table, ids)
    problems = [*_find_csv_problems(table), *_find_header_problems(table, sample_table)]
    try:
        with collect_notes() as notes:
            problems += _find_row_problems(table, sample_table, sample_ids)
    except KensembleError as error:
        problems += error.problems
    inputs.verify_unchanged()
    if problems:
        prefix = f"{table.name}:"
        raise KensembleError(*(text if text.startswith(prefix) else f"{prefix} {text}" for text in problems))

    note_lines = notes.format_lines()
    if table.columns != sample_table.columns:
        expected = format_items(sample_table.columns, 6)
        note_lines.insert(0, f"the columns are in another order than {expected}, which Kaggle usually accepts")
    size = f"{format_count(len(sample_ids), 'row')} and {format_count(len(sample_table.columns), 'column')}"
    return CheckRecord(True, [f"{table.name}: {size}, as in {sample_table.name}"], note_lines)


def _read_sample_ids(sample: Table, names: Sequence[str]) -> RowIds:
    """Read the columns `names`, or else the fewest leading columns that identify each row."""
    if names:
        return read_ids([sample], [sample.require_column(name) for name in names])
    if has_trailing_id_column(sample):
        return read_ids([sample], sample.columns[-1:])
    max_column_count = max(1, min(_MAX_ID_COLUMN_COUNT, len(sample.columns) - 1))
    for column_count in range(1, max_column_count):
        with suppress(DuplicateIdsError):
            return read_ids([sample], sample.columns[:column_count])
    return read_ids([sample], sample.columns[:max_column_count])


def _find_csv_problems(table: Table) -> Iterator[str]:
    if not isinstance(table, CsvTable):
        return
    header = table.header
    if header.separator != ",":
        yield f"the separator is {header.separator!r}; Kaggle needs commas"
    if header.line_number > 1:
        yield f"the header is on line {header.line_number}; it must be the first"
    padded_names = [name for name in header.raw_names if name != name.strip()]
    if padded_names:
        yield f"spaces around {format_items(padded_names)} in the header"
    if len(header.raw_names) > len(header.names):
        yield "the header ends with a separator, which makes a column with no name"


def _find_header_problems(table: Table, sample: Table) -> Iterator[str]:
    if len(table.fields) - len(table.columns) > len(sample.fields) - len(sample.columns):
        yield "an index column was saved; write it with index=False (in R, row.names=FALSE)"
    missing = []
    matched = set()
    for name in sample.columns:
        column = table.find_column(name)
        if column is None:
            missing.append(name)
            continue
        matched.update(table.fields_by_name[column])
        if column != name:
            yield f"column '{column}' is spelt '{name}' in {sample.name}"
        if len(table.fields_by_name[column]) > 1:
            yield f"column '{column}' appears {len(table.fields_by_name[column])} times"
    if missing:
        yield f"{format_count(len(missing), 'column')} of {sample.name} missing: {format_items(missing)}"
    extra = [column for column in table.columns if column not in matched]
    if extra:
        yield f"{format_count(len(extra), 'column')} not in {sample.name}: {format_items(extra)}"


def _match_columns(table: Table, sample: Table) -> dict[str, str]:
    """Map the sample's columns to the table's. A misnamed column is matched by position, so its cells are checked."""
    by_position = {}
    if len(table.columns) == len(sample.columns):
        pairs = zip(sample.columns, table.columns)
        by_position = {name: column for name, column in pairs if not sample.find_column(column)}
    matches = {name: table.find_column(name) or by_position.get(name) for name in sample.columns}
    return {name: column for name, column in matches.items() if column}


def _find_row_problems(table: Table, sample: Table, sample_ids: RowIds) -> list[str]:
    columns = _match_columns(table, sample)
    id_columns = [columns[name] for name in sample_ids.names] if columns.keys() >= set(sample_ids.names) else []
    sample_types = infer_cell_types(sample, [name for name in columns if name not in sample_ids.names])
    cell_types = {columns[name]: cell_type for name, cell_type in sample_types.items()}
    violations = _ViolationCounter()
    coverage = IdCoverage(sample_ids)
    request = ReadRequest(
        dict.fromkeys([*id_columns, *cell_types] or table.fields[:1], pl.String),
        on_bad_row=lambda violation, line: violations.add_violations("row", violation, 1, [f"line {line}"]),
    )
    row_count = 0
    unordered_ids = []  # locating ids builds a hash table, so they are located together
    for batch in table.iter_batches(request):
        rows = np.arange(row_count, row_count + len(batch))
        if not id_columns:
            ids = pl.DataFrame({"row": rows + 1})
        else:
            ids = batch.select(select_by_name(id_columns))
            if sample_ids.match(ids, row_count):
                coverage.add_batch(ids, rows)
            elif sample_ids.frame is None:
                coverage.add_batch(ids, sample_ids.locate(ids))
            else:
                unordered_ids.append(ids)
        for column, cell_type in cell_types.items():
            _count_invalid_cells(batch[column], cell_type, ids, "id" if id_columns else "row", violations)
            if cell_type is CellType.BINARY:
                note(_FRACTIONS_NOTE, int(mark_fractions(batch[column]).sum()), subject=column)
        row_count += len(batch)
    if unordered_ids:
        ids = pl.concat(unordered_ids)
        coverage.add_batch(ids, sample_ids.locate(ids))

    problems = []
    if row_count != len(sample_ids):
        problems.append(f"{format_count(row_count, 'row')} where {sample.name} has {len(sample_ids):,}")
    missing_rows = find_missing_rows(coverage.is_matched, range(len(sample_ids)))
    if id_columns and len(missing_rows):
        problems.append(create_id_mismatch_error(table.name, sample_ids, missing_rows).signature)
    return [*problems, *coverage.describe_problems(), *violations.format_lines()]


def _count_invalid_cells(
    column: pl.Series, cell_type: CellType, ids: pl.DataFrame, id_noun: str, violations: _ViolationCounter
) -> None:
    for violation, rows in find_invalid_cells(column, cell_type).items():
        example_rows = rows[:_MAX_EXAMPLE_COUNT]
        examples = []
        for row_id, cell in zip(format_ids(ids[example_rows]), format_cells(column[example_rows])):
            location = f"{id_noun} {format_items([row_id])}"
            examples.append(f"{format_items([cell])} at {location}" if cell else location)
        violations.add_violations("cell", f"of '{column.name}' {violation}", len(rows), examples)
