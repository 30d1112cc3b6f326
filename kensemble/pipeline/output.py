"""Turn blocks of predictions into the submission's frames: ids, column names, and labels as the sample writes them."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.labels import canonicalize_label, infer_class_names
from kensemble.data.dataset import Dataset
from kensemble.data.submission import SubmissionLayout
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_text
from kensemble.io.table import Table
from kensemble.pipeline.overrides import Overrides

_BOOLEAN_PAIRS = (("False", "True"), ("FALSE", "TRUE"), ("false", "true"))
_PREVIEW_ROW_COUNT = 3


def _read_leading_values(table: Table, column: str) -> list[str]:
    """Return the distinct cells among the leading rows of `column`, in order of appearance."""
    return cast_to_text(table.head([column])[:, 0]).drop_nulls().unique(maintain_order=True).to_list()


def infer_test_classes(test: Dataset) -> tuple[str, ...]:
    """Return the class of each prediction column: `prob_cat` is `cat` if the sample's only column holds `cat`."""
    sample = test.context.open_table("sample")
    if sample is None or len(test.columns) == 1:
        return test.columns
    sample_columns = [name for name in sample.columns if name not in test.ids.names]
    if len(sample_columns) != 1:
        return test.columns
    cells = _read_leading_values(sample, sample_columns[0])
    list_items = {item for cell in cells for item in cell.split()}
    for labels in (cells, list_items, map(canonicalize_label, cells)):
        classes = infer_class_names(test.columns, labels)
        if classes != test.columns:
            return classes
    return test.columns


@dataclass(frozen=True)
class LabelFormatter:
    """Formats labels like a sample's `cells`. A sample often has one label only, so the others follow its style."""

    cells: Collection[str]

    def format_labels(self, labels: pl.Series) -> pl.Series:
        formatted = {label: self._format_label(label) for label in labels.unique()}
        changes = {label: text for label, text in formatted.items() if text != label}
        if changes:
            labels = labels.replace(changes)
        return labels.set(labels == "", None)  # polars would write an empty string as a pair of quotes

    def _format_label(self, label: str) -> str:
        canonical = canonicalize_label(label)
        if canonical in self._cells_by_label:
            return self._cells_by_label[canonical]
        if self._integer_suffix is not None and re.fullmatch(r"-?\d+", canonical):
            return canonical + self._integer_suffix
        return label

    @cached_property
    def _cells_by_label(self) -> dict[str, str]:
        booleans = _find_pair(self.cells, _BOOLEAN_PAIRS)
        return {canonicalize_label(cell): cell for cell in (*booleans, *reversed(list(self.cells)))}

    @cached_property
    def _integer_suffix(self) -> str | None:
        """The text that follows an integer, ".0" or ""; None if the cells are not numbers."""
        if not all(re.fullmatch(r"-?\d+(\.\d+)?", cell) for cell in self.cells):
            return None
        return ".0" if self.cells and all(cell.endswith(".0") for cell in self.cells) else ""


def _find_pair(cells: Collection[str], pairs: Sequence[Sequence[str]]) -> Sequence[str]:
    """Return the first of `pairs` that contains all of `cells`, or `()`."""
    return next((pair for pair in pairs if cells and set(cells) <= set(pair)), ())


@dataclass(frozen=True)
class LabelEncoding:
    """What the OOF labels determine about the output. Runs and frozen blends store these fields."""

    classes: tuple[str, ...] = ()  # the class or target of each prediction column
    words: tuple[str, ...] = ()  # the labels that are encoded as 0 and 1
    pick_class: bool = False  # the metric scores classes, so a single output column gets the most probable one
    label_column: str = ""  # the name of the only label column; the default header of a predicted class


@dataclass
class SubmissionFormatter:
    """Creates the output's frames, and accumulates the summary of them that the checks and the report use."""

    dataset: Dataset
    layout: SubmissionLayout
    label_encoding: LabelEncoding = field(default_factory=LabelEncoding)
    overrides: Overrides | None = None
    header: tuple[str, ...] = ()
    preview: list[list[str]] = field(default_factory=list)
    # Of the numeric cells.
    low: float = np.inf
    high: float = -np.inf
    total: float = 0.0
    numeric_cell_count: int = 0
    _label_formatters: dict[str, LabelFormatter] = field(default_factory=dict)

    def iter_frames(self, blocks: Iterable[Array]) -> Iterator[pl.DataFrame]:
        """Yield a frame with the ids and predictions for each of `blocks`, (rows[, columns])."""
        start = 0
        for block in blocks:
            predictions = self._create_columns(block.reshape(len(block), -1), start)
            ids = self.dataset.ids.slice(start, start + len(block))
            copied = {name: values.slice(start, len(block)) for name, values in self.layout.copied.items()}
            columns = dict(zip(self.layout.ids, ids)) | copied | predictions
            frame = pl.DataFrame({name: columns[name] for name in self.layout.header if name in columns} | columns)
            self.header = tuple(frame.columns)
            if len(self.preview) < _PREVIEW_ROW_COUNT:
                for row in frame.head(_PREVIEW_ROW_COUNT - len(self.preview)).rows():
                    self.preview.append(["" if cell is None else str(cell) for cell in row])
            start += len(block)
            yield frame

    def _create_columns(self, block: Array, start: int) -> dict[str, pl.Series]:
        """Convert `block`, (rows, columns), whose first row is row `start` of the output."""
        encoding = self.label_encoding
        if encoding.pick_class and block.shape[1] > 1 and len(self.layout.columns) == 1 and not is_text(block):
            block = np.array(encoding.classes)[block.argmax(axis=1)][:, None]
        names = self._get_column_names(block.shape[1])
        if self.overrides:
            block = self.overrides.replace_cells(block, start, names, self._binary_labels or encoding.words)
        if is_text(block):
            return {name: self._format_labels(name, column) for name, column in zip(names, block.T)}

        self.low = min(self.low, float(block.min()))
        self.high = max(self.high, float(block.max()))
        self.total += float(block.sum())
        self.numeric_cell_count += block.size
        if block.dtype.kind != "f" and self._binary_labels and block.min() >= 0 and block.max() <= 1:
            labels = pl.Series(self._binary_labels)
            return {name: labels.gather(column.astype(np.intp)) for name, column in zip(names, block.T)}
        if block.dtype.kind == "b":
            block = block.astype(np.int64)
        return {name: pl.Series(name, column) for name, column in zip(names, np.ascontiguousarray(block.T))}

    @property
    def _has_sample(self) -> bool:
        return "sample" in self.dataset.context.registry.tables

    def _get_column_names(self, column_count: int) -> tuple[str, ...]:
        names = self.layout.columns
        if len(names) == column_count:
            return names
        if self._has_sample and names:
            raise KensembleError(
                f"the blend has {format_count(column_count, 'column')} ({format_items(self.dataset.columns)}), but "
                f"{self.dataset.ids.origin} has {len(names)} ({format_items(names)}). Choose the predictions with "
                "test: {columns: ...}, or turn probabilities into labels with postprocess: argmax or topk"
            )
        if column_count == len(self.dataset.columns):
            return self.dataset.columns
        if column_count == 1 and self.label_encoding.label_column:
            return (self.label_encoding.label_column,)
        return tuple(f"target{index or ''}" for index in range(column_count))

    def _format_labels(self, name: str, labels: Array) -> pl.Series:
        if name not in self._label_formatters:
            sample = self.layout.sample
            cells = _read_leading_values(sample, name) if sample and name in sample.columns else []
            self._label_formatters[name] = LabelFormatter(cells)
        return self._label_formatters[name].format_labels(pl.Series(name, labels.tolist(), pl.String, strict=False))

    @cached_property
    def _binary_labels(self) -> Sequence[str]:
        """The labels to write for the integers 0 and 1; empty to write the integers."""
        sample = self.layout.sample
        cells = _read_leading_values(sample, self.layout.columns[0]) if sample else []
        pair = _find_pair(cells, [self.label_encoding.words, *_BOOLEAN_PAIRS])
        if pair or (cells and self._has_sample):
            return pair
        return self.label_encoding.words
