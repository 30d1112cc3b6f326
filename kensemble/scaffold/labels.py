"""Find the labels and the folds of the OOF rows, in the OOF files or in the input tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kensemble._utils.formatting import format_items
from kensemble._utils.labels import canonicalize_label
from kensemble.io.cells import cast_to_text, convert_to_matrix
from kensemble.io.column_names import match_column_names
from kensemble.scaffold import names
from kensemble.scaffold.draft import Draft, Question, abbreviate_columns
from kensemble.scaffold.names import has_word, is_prediction_name
from kensemble.scaffold.predictions import Columns, compute_score, is_repeated
from kensemble.scaffold.preview import Previews, TablePreview

_SCORED_SOURCE_COUNT = 3
_MAX_CHOICE_COUNT = 6
_TIE_RATIO = 0.98
_MAX_FOLD_COUNT = 50
_MIN_GROUP_COUNT = 20

_ColumnsByTable = dict[TablePreview, list[str]]


def filter_input_tables(inputs: Previews, oof: TablePreview) -> list[TablePreview]:
    """Return the `inputs` that describe the rows of `oof`, which may have extra rows from another dataset."""
    inputs = [table for table in inputs if not table.is_array or has_word(table.pattern, names.LABEL_WORDS)]
    subsets = [table for table in inputs if oof.is_complete and oof.find_shared_ids(table) and oof.contains_rows(table)]
    return [table for table in inputs if table in subsets or table.contains_rows(oof)]


def find_labels(
    sources: Sequence[Columns], inputs: Previews, submission_columns: Sequence[str], draft: Draft
) -> Columns | None:
    """Return the columns that `sources` predict, and set the `labels` key."""
    # The file with the most other columns is the most likely to hold the labels.
    keyed = [source for source in sources if source.preview.ids] or sources
    first = max(keyed, key=lambda source: len(source.preview.value_columns) - len(source.names))
    others = [source for source in sources if source is not first]
    first = first.read_more_rows()
    references = [*inputs, *(source.preview for source in others)]
    columns = [name for name in first.preview.value_columns if name not in first.names]
    in_oof = {first.preview: [name for name in columns if not _is_predicted_class(first, name, references)]}
    in_inputs = {table: table.value_columns for table in inputs}
    # An input table gives the order of rows without ids, and lacks the extra rows from another dataset.
    row_count = min((table.row_count or np.inf for table in inputs), default=np.inf)
    has_extra_rows = any((source.preview.row_count or 0) > row_count for source in sources)
    prefers_inputs = has_extra_rows or not all(source.preview.ids for source in sources)
    available = in_inputs | in_oof if prefers_inputs else in_oof | in_inputs
    labels = _find_target_columns(available, first.names, submission_columns)
    labels = labels or _find_label_column(available, [first, *others][:_SCORED_SOURCE_COUNT], submission_columns, draft)
    if labels is None:
        draft.add_check("oof", "No labels found. To score, add labels: {path: ..., columns: ...} and a metric")
    elif labels.preview is first.preview:
        draft.set_key("labels", {"columns": labels.selector}, "in the OOF files")
    else:
        comment = "" if first.preview.find_shared_ids(labels.preview) else "matched by position"
        draft.set_key("labels", {"path": labels.preview.paths[0], "columns": labels.selector}, comment)
    return labels


def _is_predicted_class(source: Columns, column: str, references: Previews) -> bool:
    """Return whether `column` differs in other tables or, if none has it, follows exactly from `source`."""
    is_shared = is_repeated(source.preview, column, references)
    if is_shared is not None or has_word(column, names.TRUTH_WORDS | {"target"}):
        return is_shared is False
    return abs(compute_score(source, source.preview.sample[[column]]).value) > 1 - 1e-9


def _find_target_columns(
    available: _ColumnsByTable, predicted: Sequence[str], submission_columns: Sequence[str]
) -> Columns | None:
    """Return one label column for each of several `predicted` columns, named like it or like the submission's."""
    if len(predicted) == 1:
        return None
    for table, columns in available.items():
        contained = [max((name for name in columns if name in column), key=len, default="") for column in predicted]
        named = match_column_names([name for name in columns if has_word(name, names.LABEL_WORDS)], predicted) or []
        for candidate in [columns] if table.is_array else [submission_columns, contained, named]:
            if len(set(candidate)) == len(predicted) and set(candidate) <= set(columns):
                return Columns(table, list(candidate))
    return None


def _find_label_column(
    available: _ColumnsByTable, sources: Sequence[Columns], submission_columns: Sequence[str], draft: Draft
) -> Columns | None:
    """Return the column that `sources` predict best, among those with a label's name if there are any."""
    named = []
    unnamed = []
    for table, columns in available.items():
        is_label_file = len(columns) == 1 and has_word(table.pattern, names.LABEL_WORDS)
        for name in columns:
            if is_label_file or name in submission_columns or set(names.split_words(name)) <= names.LABEL_WORDS:
                named.append(Columns(table, [name]))
            elif not (has_word(name, names.ID_WORDS) or is_prediction_name(name)):
                unnamed.append(Columns(table, [name]))
    significances = _compute_significances(named, sources)
    is_certain = max(significances.values(), default=0) > 1
    if not is_certain:
        significances |= {key: value for key, value in _compute_significances(unnamed, sources).items() if value > 1}
    if not significances:
        return None
    threshold = _TIE_RATIO * max(significances.values())
    profile = sources[0].profile

    def get_rank(labels: Columns) -> tuple[float, float]:
        # `target` and `target * 100` tie, so the units decide. Rounding keeps equal columns in the tables' order.
        distance = abs(labels.profile.mean - profile.mean) / (profile.peak or 1)
        return -min(significances[labels], threshold), round(distance, 1)

    choices: dict[str, Columns] = {}
    for labels in sorted(significances, key=get_rank):
        choices.setdefault(labels.names[0], labels)
    best, *others = list(choices)[:_MAX_CHOICE_COUNT]
    if is_certain or not others:
        return choices[best]
    text = f"Is the label '{best}'? Next best: {format_items(others)}"
    return choices[draft.resolve_question("labels", Question(text, best, [best, *others]))]


def _compute_significances(candidates: Sequence[Columns], sources: Sequence[Columns]) -> dict[Columns, float]:
    """Return for each non-constant candidate the largest absolute significance that a source's score has."""
    significances = {}
    for labels in candidates:
        if len(labels.distinct_cells) > 1:
            values = [compute_score(source, labels.align_to(source.preview)).significance for source in sources]
            significances[labels] = float(np.abs(np.nan_to_num(values)).max())
    return significances


def find_positive_label(source: Columns, labels: Columns, draft: Draft) -> str | None:
    """For two labels other than 0 and 1, return the one whose probability `source` holds, and set it in `draft`."""
    classes = sorted(labels.distinct_cells)
    if len(classes) != 2 or labels.width > 1 or set(map(canonicalize_label, classes)) == {"0", "1"}:
        return None
    if source.width > 1 or source.are_labels or not (labels.are_text or source.profile.is_probability):
        return None
    is_second = cast_to_text(labels.align_to(source.preview).to_series()) == classes[1]
    guess = classes[0] if compute_score(source, is_second.to_frame()).value < 0 else classes[1]
    question = Question(f"Is the prediction the probability of '{guess}'?", guess, classes)
    positive = draft.resolve_question("labels", question)
    draft.keys["labels"]["positive"] = positive
    return positive


def find_folds(oof: TablePreview, inputs: Previews, labels: Columns, draft: Draft) -> None:
    """Set the `cv` key to the folds that the models were trained on, or else to a group column."""
    tables = [oof, *sorted(inputs, key=lambda table: table is not labels.preview)]
    for find_keys in (_find_fold_keys, _find_group_keys):
        for table in tables:
            keys = find_keys(table, draft)
            if keys:
                draft.set_key("cv", keys if table is oof else {"path": table.paths[0]} | keys)
                return


def _find_fold_keys(table: TablePreview, draft: Draft) -> dict[str, Any]:
    columns = table.find_columns(names.FOLD_WORDS)
    if (table.row_count or np.inf) < len(table.frame):  # repeated CV gives a row several folds
        return {}
    if len(columns) > 1:
        indicators = convert_to_matrix(table.sample[columns])
        if np.isin(indicators, (0, 1)).all() and (indicators.sum(axis=1) == 1).all():
            return {"column": abbreviate_columns(columns, table.table.columns)}
    for name in columns:
        # A file that is sorted by fold may show only the first one in its preview.
        min_count = 3 if len(columns) > 1 else 2 if table.is_complete else 1
        if min_count <= table.frame[name].n_unique() <= _MAX_FOLD_COUNT and not table.frame[name].has_nulls():
            return {"column": name}
    return {}


def _find_group_keys(table: TablePreview, draft: Draft) -> dict[str, Any]:
    columns = []
    for name in dict.fromkeys([*table.ids[:-1], *table.find_columns(names.GROUP_WORDS)]):
        is_key = name in table.ids or has_word(name, names.ID_WORDS) or name.lower() in names.GROUP_WORDS
        cells = table.frame[name]
        if is_key and _MIN_GROUP_COUNT <= cells.n_unique() < len(cells) and not cells.has_nulls():
            columns.append(name)
    if not columns:
        return {}
    question = Question(f"Should rows with the same '{columns[0]}' stay in one fold?", columns[0], [*columns, "none"])
    answer = draft.resolve_question("cv", question)
    return {"group": answer} if answer in columns else {}
