"""Classify a directory's tables as the sample, input data, OOF predictions or test predictions."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from statistics import mode

import polars as pl

from kensemble.io.column_names import is_sample_name
from kensemble.registry.resolved import SideName
from kensemble.scaffold import names
from kensemble.scaffold.draft import Draft
from kensemble.scaffold.names import find_side_hint, has_word, is_prediction_name
from kensemble.scaffold.predictions import Columns, compare_columns, group_columns
from kensemble.scaffold.preview import Previews, TablePreview

_FOLD_NUMBER = re.compile(r"((?:fold|tta|(?<![^\W_])f)[-_ ]?)\d+(?![^\W_])", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"()\d+(?=\D*$)")
_MIN_PLACEHOLDER_ROW_COUNT = 5
_MAX_UNNAMED_COLUMN_COUNT = 1000  # a wider array holds features


@dataclass(frozen=True)
class ClassifiedFiles:
    sample: TablePreview | None
    inputs: list[TablePreview]  # tables that may hold labels or folds
    oof: list[TablePreview]
    test: list[TablePreview]
    submission_columns: list[str]  # empty if unknown


def classify_files(previews: Previews, draft: Draft) -> ClassifiedFiles:
    """Assign a role to each table, and record in `draft` the prediction files that cannot be used."""
    samples = [preview for preview in previews if is_sample_name(preview.pattern.rpartition("/")[2]) and preview.ids]
    samples = samples or list(filter(_is_placeholder, previews))
    sample = min(samples, key=lambda preview: len(preview.pattern)).read_more_rows() if samples else None
    tables = [preview for preview in previews if preview not in samples and not _is_fold_summary(preview)]
    outputs = [preview for preview in tables if _is_model_output(preview, tables, sample)]
    sample_columns = sample.frame.columns if sample else []
    inputs = [preview.read_more_rows(sample_columns) for preview in tables if preview not in outputs]
    outputs = _group_fold_files(outputs)

    # A strong hint takes precedence over the rows, since OOF and test ids often both count from 0.
    sides = {preview: find_side_hint(preview.pattern, strong=True) for preview in outputs}
    references: dict[TablePreview, SideName] = {sample: "test"} if sample else {}
    references |= {preview: "test" if has_word(preview.pattern, {"test"}) else "oof" for preview in inputs}
    references |= {preview: side for preview, side in sides.items() if side}
    for preview in outputs:
        sides[preview] = sides[preview] or _infer_side(preview, references, outputs)
    inputs = [preview for preview in inputs if references[preview] == "oof"]
    oof = _select_oof_files([preview for preview in outputs if sides[preview] == "oof"], inputs, draft)
    test = _select_test_files([preview for preview in outputs if sides[preview] == "test"], oof, sample, draft)
    return ClassifiedFiles(sample, inputs, oof, test, _find_submission_columns(sample, test))


def _find_submission_columns(sample: TablePreview | None, test: Previews) -> list[str]:
    """Return the sample's prediction columns or, without a sample, those that all test files share."""
    if sample:
        # Descriptive columns vary between rows or hold text, and numeric placeholders do not.
        cells = [Columns(sample, [name]) for name in sample.value_columns]
        cells = [column for column in cells if len(column.distinct_cells) < 2] or cells
        cells = [column for column in cells if not column.are_text] or cells
        return [column.names[0] for column in cells]
    headers = [preview.value_columns for preview in test if preview.ids]
    if not headers or any(header != headers[0] for header in headers):
        return []
    if len(headers[0]) > 1 and len(headers) == 1:  # possibly a column for each model
        return []
    words = names.PREDICTION_WORDS | names.FOLD_WORDS | {"seed", "tta", "draw", "aug"}
    return [] if any(has_word(name, words) or name.isdecimal() for name in headers[0][1:]) else headers[0]


def _is_placeholder(preview: TablePreview) -> bool:
    if len(preview.frame) < _MIN_PLACEHOLDER_ROW_COUNT or has_word(preview.pattern, {"oof", "train"}):
        return False
    return bool(preview.ids) and {preview.sample[name].n_unique() for name in preview.value_columns} == {1}


def _is_fold_summary(preview: TablePreview) -> bool:
    """Return whether the table has one row for each fold, as a table of scores does."""
    return any(preview.sample[name].is_unique().all() for name in preview.find_columns(names.FOLD_WORDS))


def _is_model_output(preview: TablePreview, previews: Previews, sample: TablePreview | None) -> bool:
    """Return whether the table may hold predictions. Scores cannot decide this: features beat chance too."""
    stem = names.split_path(preview.pattern)[-1]
    columns = preview.value_columns
    if preview.is_array:
        is_input = has_word(stem, names.LABEL_WORDS | names.ID_WORDS | names.FEATURE_WORDS)
        is_input = is_input or (has_word(stem, names.FOLD_WORDS) and not preview.fractional_columns)
        is_named = is_prediction_name(stem.lower().replace("oof", ""))
        return len(columns) <= _MAX_UNNAMED_COLUMN_COUNT and (is_named or not is_input)
    has_input_name = set(names.split_words(stem)) <= names.INPUT_WORDS
    has_predictions = any(map(is_prediction_name, columns))
    if not columns or has_word(stem, names.OUTPUT_WORDS):
        return bool(columns)
    if has_predictions and (not has_input_name or has_word(preview.pattern, names.OUTPUT_WORDS | {"test"})):
        return True
    fits_sample = sample and preview.has_columns(sample.frame.columns) and sample.has_columns(preview.frame.columns)
    if fits_sample and (not has_input_name or has_word(stem, {"test"})):
        return True
    if not has_input_name and len(columns) == 1 and columns[0] in preview.fractional_columns:
        return True
    grouped = group_columns(preview, sorted(preview.fractional_columns) or columns[:1], target_count=2)
    holds_features = grouped is None or (grouped.width > 2 and not grouped.sum_to_one)
    if holds_features and not has_word(preview.pattern, names.OUTPUT_WORDS):
        return False
    # Different models write the same columns with different values, such as `lgbm/train.csv` and `xgb/train.csv`.
    return any(
        other.frame.columns == preview.frame.columns
        and other.row_count == preview.row_count
        and (not has_input_name or names.split_path(other.pattern)[-1] == stem)
        and not other.frame.equals(preview.frame)
        for other in previews
    )


def _group_fold_files(previews: Previews) -> list[TablePreview]:
    """Merge the files whose paths differ only in a fold number, keeping the order of `previews`."""
    groups = _group_by_pattern(previews, _FOLD_NUMBER)
    grouped = {preview for members in groups.values() for preview in members}
    numbered = _group_by_pattern([preview for preview in previews if preview not in grouped], _LAST_NUMBER)
    # A bare number is a fold number if the files' ids are disjoint, and then also in the model's test files.
    models = {
        names.extract_model_words(pattern)
        for pattern, members in numbered.items()
        if find_side_hint(pattern, strong=True) != "test" and _have_disjoint_ids(members[0], members[1])
    }
    groups |= {key: members for key, members in numbered.items() if names.extract_model_words(key) in models}
    merged: dict[TablePreview, TablePreview] = {}
    for pattern, members in groups.items():
        first = members[0]
        frame = pl.concat([member.frame for member in members], how="vertical_relaxed") if first.ids else first.frame
        paths = [member.paths[0] for member in members]
        is_complete = all(member.is_complete for member in members)
        group = replace(first, pattern=pattern, paths=paths, frame=frame, is_complete=is_complete)
        if not _have_disjoint_ids(first, members[1]):
            group.ids = first.ids
        merged |= dict.fromkeys(members, group)
    return list(dict.fromkeys(merged.get(preview, preview) for preview in previews))


def _group_by_pattern(previews: Previews, number: re.Pattern[str]) -> dict[str, list[TablePreview]]:
    """Return the groups of two or more files that have equal columns, and equal paths apart from `number`."""
    groups = defaultdict(list)
    for preview in previews:
        groups[number.sub(rf"\g<1>{names.FOLD_MARKER}", preview.pattern)].append(preview)
    return {
        pattern: members
        for pattern, members in groups.items()
        if len(members) > 1 and all(member.frame.columns == members[0].frame.columns for member in members)
    }


def _have_disjoint_ids(first: TablePreview, second: TablePreview) -> bool:
    return bool(first.find_shared_ids(second)) and first.locate_sample(second).count() == 0


def _infer_side(preview: TablePreview, references: dict[TablePreview, SideName], outputs: Previews) -> SideName:
    """Infer the side from the tables that have the same rows, a weak hint, or the presence of labels."""
    hint = find_side_hint(preview.pattern, strong=False)
    matching_sides = [side for reference, side in references.items() if preview.has_same_rows(reference)]
    if matching_sides and hint not in matching_sides:
        return matching_sides[0]
    if hint:
        return hint
    columns = [name for name in preview.value_columns if preview.sample[name].n_unique() > 1]
    named = [name for name in preview.frame.columns if is_prediction_name(name)]
    others = set(columns).difference(named).union(preview.find_columns(names.FOLD_WORDS))
    if named and any(has_word(name, names.TRUTH_WORDS | names.FOLD_WORDS | {"target"}) for name in others):
        return "oof"
    # Labels are equal in two models' files, and predictions are not.
    for other in outputs:
        if other is not preview and other.has_columns(columns) and other.has_same_rows(preview):
            return "oof" if len({compare_columns(preview, other, name) for name in columns}) > 1 else "test"
    return "test"


def _find_main_rows(previews: Previews) -> TablePreview:
    """Return a representative of the set of rows that accounts for the most predictions."""
    totals: dict[TablePreview, int] = defaultdict(int)
    for preview in sorted(previews, key=lambda preview: not preview.ids):
        representative = next(filter(preview.has_same_rows, totals), preview)
        totals[representative] += preview.row_count or len(preview.frame)
    return max(totals, key=totals.__getitem__)


def _drop_conflicting_files(previews: Previews, get_key: Callable[[str], Hashable], draft: Draft) -> list[TablePreview]:
    """Drop files with other id columns than most, and keep the most suitable file for each key of a path."""

    def get_rank(preview: TablePreview) -> tuple[int, ...]:
        has_hint = find_side_hint(preview.pattern, strong=True)
        return not preview.fractional_columns, not has_hint, not preview.ids, len(preview.paths)

    keyed = [preview for preview in previews if preview.ids]
    ids = mode(preview.ids for preview in keyed) if keyed else ()
    previews = draft.filter_files(previews, lambda file: not file.ids or file.has_columns(ids), "other id columns")
    preferred: dict[Hashable, TablePreview] = {}
    for preview in sorted(previews, key=get_rank):
        preferred.setdefault(get_key(preview.pattern), preview)
    return draft.filter_files(previews, set(preferred.values()).__contains__, "another file of the same model is used")


def _select_oof_files(previews: Previews, inputs: Previews, draft: Draft) -> list[TablePreview]:
    """Keep the files that have all of the most common rows."""
    joinable = [file for file in previews if file.ids or len(file.paths) == 1 or has_word(file.pattern, {"tta"})]
    previews = draft.filter_files(previews, joinable.__contains__, "folds with no ids")
    if not previews:
        return []
    main = _find_main_rows(previews)
    # Rows that the competition's table lacks are from another dataset, and are not required.
    subsets = [table for table in inputs if main.ids and main.is_complete and main.contains_rows(table)]
    main = next((file for file in previews if file.ids and any(map(file.has_same_rows, subsets))), main)
    previews = draft.filter_files(previews, lambda file: file.contains_rows(main), "other rows than most OOF files")
    return _drop_conflicting_files(previews, names.extract_model_words, draft)


def _select_test_files(
    previews: Previews, oof: Previews, sample: TablePreview | None, draft: Draft
) -> list[TablePreview]:
    """Keep the files with the sample's rows or, if there are none, with the most common rows."""
    if not sample or not any(map(sample.has_same_rows, previews)):
        if oof or any(_describes_test_rows(preview, oof) for preview in previews):
            previews = draft.filter_files(previews, lambda file: _describes_test_rows(file, oof), "not predictions")
        sample = _find_main_rows(previews) if previews else None
    if sample is None:
        return []
    previews = draft.filter_files(previews, sample.has_same_rows, "other rows than most test files")
    named = [preview for preview in previews if preview.ids or not preview.table.has_unnamed_first_column]
    previews = draft.filter_files(previews, named.__contains__, "the first column has no name")
    return _drop_conflicting_files(previews, names.strip_fold_and_suffix, draft)


def _describes_test_rows(preview: TablePreview, oof: Previews) -> bool:
    """Return whether the rows are test examples, as opposed to features, epochs or metrics."""
    if preview.is_array:
        return not oof or has_word(preview.pattern, names.OUTPUT_WORDS | {"test"})
    if has_word(names.split_path(preview.pattern)[-1], names.SUBMISSION_WORDS):
        return True
    words = names.ID_WORDS | names.LABEL_WORDS | names.PREDICTION_WORDS
    columns = (*preview.ids, *preview.value_columns)
    return any(has_word(name, words) or any(other.has_columns([name]) for other in oof) for name in columns)
