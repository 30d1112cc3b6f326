"""Interpret the names of columns and files: keys, folds, repeats, classes and sample submissions."""

import re
from collections.abc import Callable, Sequence
from os.path import commonprefix

from kensemble._utils.labels import canonicalize_label
from kensemble.io.table import ID_NAME_PATTERN

_FOLD_NAME = re.compile(r"(k|cv)?_?folds?(_?(id|idx|no|num))?|resample", re.IGNORECASE)
_REPEAT_NAME = re.compile(
    r"(cv_?)?(repeats?|repetition|rep|seed|run|trial|iter|iteration)(_?(id|idx|no|num))?", re.IGNORECASE
)
_INDEX_NAME = re.compile(r"index|idx|key|\.?row(_?(index|idx|ids))?|level_\d", re.IGNORECASE)
_PREDICTED_CLASS_NAME = re.compile(
    r"\.?(predict|pred|prediction|predicted)([._]?(label|class))?|label|class|response", re.IGNORECASE
)
_SAMPLE_NAME = re.compile(r"(sample|(sample|example|gender)sub(mission)?|submission(sample|example|format))(v?\d+)?")


def is_fold_name(column: str) -> bool:
    """Return whether `column` is a usual name for the cross-validation fold."""
    return bool(_FOLD_NAME.fullmatch(column))


def is_repeat_name(column: str) -> bool:
    """Return whether `column` is a usual name for the repetition of a repeated cross-validation."""
    return bool(_REPEAT_NAME.fullmatch(column))


def is_key_name(column: str) -> bool:
    """Return whether `column` is named like an id, a row index or a fold."""
    return bool(ID_NAME_PATTERN.search(column) or _INDEX_NAME.fullmatch(column) or is_fold_name(column))


def is_predicted_class_name(column: str) -> bool:
    """Return whether AutoML tools use the name `column` for the predicted class, beside the class probabilities."""
    return bool(_PREDICTED_CLASS_NAME.fullmatch(column))


def is_sample_name(file_name: str) -> bool:
    """Return whether `file_name` is a usual name for a sample submission."""
    stem = file_name.partition(".")[0]
    return bool(_SAMPLE_NAME.fullmatch(re.sub(r"[\W_]", "", stem.lower())))


def match_column_names(names: Sequence[str], expected: Sequence[str]) -> list[str] | None:
    """Return `names` in the order of `expected`, or None if they do not correspond one to one.

    They may differ by case, by a prefix and a suffix that all share, and by the spellings that `match_classes` accepts.
    """
    if len(names) != len(expected):
        return None
    if set(names) == set(expected):
        return list(expected)
    for keys, expected_keys in ((names, expected), (_strip_affixes(names), _strip_affixes(expected))):
        name_by_key = {key.casefold(): name for key, name in zip(keys, names)}
        if len(name_by_key) == len(names) and name_by_key.keys() == {key.casefold() for key in expected_keys}:
            return [name_by_key[key.casefold()] for key in expected_keys]
    name_by_expected = _match_with_affixes(expected, names)
    if name_by_expected:
        return [name_by_expected[name] for name in expected]
    expected_by_name = _match_with_affixes(names, expected)
    if expected_by_name:
        return sorted(names, key=lambda name: expected.index(expected_by_name[name]))
    return None


def _strip_affixes(names: Sequence[str]) -> list[str]:
    prefix_length = len(commonprefix(list(names)))
    suffix_length = len(commonprefix([name[prefix_length:][::-1] for name in names]))
    return [name[prefix_length : len(name) - suffix_length] for name in names]


def match_classes(classes: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    """Return the column that is named after each of `classes`; a class with no such column is omitted.

    A column may add a prefix and a suffix (`p1`, `.pred_cat`), and may replace punctuation as R's `make.names` does.
    """
    if set(classes) <= set(columns):
        return {label: label for label in classes}
    column_by_class = _match_with_affixes(classes, columns)
    if column_by_class:
        return column_by_class
    return {label: column for label in classes if (column := _find_column_with_word(label, columns))}


_NAME_NORMALIZERS: tuple[Callable[[str], str], ...] = (
    str,
    str.casefold,
    lambda name: re.sub(r"\W", ".", name).casefold(),  # R
    lambda name: re.sub(r"[\W_]+", "_", name).strip("_").casefold(),
    canonicalize_label,
)


def _match_with_affixes(classes: Sequence[str], columns: Sequence[str]) -> dict[str, str] | None:
    """Return a column for every class, where all are `prefix + class + suffix` under one name normalizer."""
    for normalize_name in _NAME_NORMALIZERS:
        tokens = [normalize_name(label) for label in classes]
        column_by_name = {normalize_name(column): column for column in columns}
        if not all(tokens) or len(set(tokens)) < len(tokens) or len(column_by_name) < len(columns):
            continue
        longest = max(tokens, key=len)
        affixes = {
            (name[: match.start()], name[match.end() :])
            for name in column_by_name
            for match in re.finditer(re.escape(longest), name)
        }
        for prefix, suffix in sorted(affixes, key=lambda pair: (len("".join(pair)), pair)):
            splits_number = prefix[-1:].isdigit() or suffix[:1].isdigit()
            if not splits_number and all(prefix + token + suffix in column_by_name for token in tokens):
                return {label: column_by_name[prefix + token + suffix] for label, token in zip(classes, tokens)}
        # make.names prefixes only the names that do not start with a letter.
        r_names = [token if token[0].isalpha() else normalize_name("X") + token for token in tokens]
        if all(name in column_by_name for name in r_names):
            return {label: column_by_name[name] for label, name in zip(classes, r_names)}
    return None


def _find_column_with_word(label: str, columns: Sequence[str]) -> str | None:
    """Return the column named `label`, or else the one shortest column that contains it as a word."""
    if label in columns:
        return label
    start = r"(?<![\d.])" if label[:1].isdigit() else r"(?<![^\W_])"
    word = re.compile(rf"{start}{re.escape(label)}(\.0)?(?![^\W_])", re.IGNORECASE)
    matches = sorted(filter(word.search, columns), key=len)
    if not matches or (len(matches) > 1 and len(matches[0]) == len(matches[1])):
        return None
    return matches[0]
