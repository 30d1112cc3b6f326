"""Verify each OOF file against the labels, pair it with a test file, and name the resulting source."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import median_low, mode

import numpy as np

from kensemble._utils.formatting import format_items
from kensemble.io.cells import cast_to_text
from kensemble.scaffold import names
from kensemble.scaffold.draft import Draft, Question
from kensemble.scaffold.files import ClassifiedFiles
from kensemble.scaffold.labels import filter_input_tables, find_labels, find_positive_label
from kensemble.scaffold.names import extract_model_words
from kensemble.scaffold.predictions import (
    Columns,
    Score,
    compute_score,
    find_class_columns,
    find_oof_columns,
    group_columns,
    list_test_columns,
    match_test_columns,
)
from kensemble.scaffold.preview import Previews, TablePreview

UNKNOWN_COLUMN = "CHOOSE_ONE"  # no file has it, so every command stops and lists the columns
_MAX_SCORE_BESIDE_LEAK = 0.95  # above this median score, a perfect source may only have an easy task
_LEAK_SCORE = 0.995


def find_sources(files: ClassifiedFiles, draft: Draft) -> tuple[list[Columns], list[Columns], Columns | None]:
    """Return the sources' OOF predictions, their test predictions in the same order, and the labels."""
    oof, labels = _find_oof_predictions(files, draft) if files.oof else ([], None)
    if len(oof) == len(files.test) == 1 and oof[0].names == [UNKNOWN_COLUMN]:
        return oof, _find_test_predictions(files, draft), None
    pairs = _pair_test_files([source for source in oof if source.names != [UNKNOWN_COLUMN]], files, draft)
    # With fewer than two pairs, the side that has more files is used alone.
    if len(pairs) >= min(2, max(len(oof), len(files.test))):
        oof = draft.filter_files(oof, pairs.__contains__, "no test file goes with it")
        test = [pairs[source] for source in oof]
    elif len(oof) >= len(files.test) or (labels and len(oof) > 1 and "test" in draft.checks):
        test = []
    else:
        draft.filter_files(oof, lambda source: False, "no test file goes with it")
        draft.keys.clear()
        draft.checks.clear()
        return [], _find_test_predictions(files, draft), None
    draft.filter_files(files.test, {source.preview for source in test}.__contains__, "no OOF file goes with it")
    return oof, test, labels


def _find_oof_predictions(files: ClassifiedFiles, draft: Draft) -> tuple[list[Columns], Columns | None]:
    """Return the verified OOF predictions, then those whose column is unknown; and the labels."""
    inputs = filter_input_tables(files.inputs, max(files.oof, key=lambda preview: bool(preview.ids)))
    candidates = []
    for preview in files.oof:
        columns = find_oof_columns(preview, [*inputs, *files.oof], files.submission_columns)
        if not columns:
            choices = preview.value_columns
            text = f"Which column of {preview.display_path} is the prediction: {format_items(choices, 6)}?"
            columns = [draft.resolve_question("oof", Question(text, UNKNOWN_COLUMN, choices))]
        candidates.append(Columns(preview, columns))
    unknown = [candidate for candidate in candidates if candidate.names == [UNKNOWN_COLUMN]]
    candidates = [candidate for candidate in candidates if candidate not in unknown]
    labels = find_labels(candidates, inputs, files.submission_columns, draft) if candidates else None
    target_count = max(labels.width if labels else 1, len(files.submission_columns))
    header_counts = Counter(tuple(candidate.names) for candidate in candidates)
    sources = []
    for candidate in candidates:
        is_unique = header_counts[tuple(candidate.names)] == 1
        sources += _select_predictions(candidate, labels, target_count, is_unique, "oof", draft)
    if labels:
        sources = [_sort_class_columns(source, labels, files.submission_columns) for source in sources]
        sources = _verify_sources(sources, labels, draft)
    return sources + unknown, labels


def _find_test_predictions(files: ClassifiedFiles, draft: Draft) -> list[Columns]:
    """Return the predictions of test files that have no OOF file to be compared with."""
    sources = []
    is_unique = len(files.test) == 1
    for preview in files.test:
        candidate = Columns(preview, list_test_columns(preview, [files.submission_columns])[0])
        target_count = len(files.submission_columns) or (candidate.width if is_unique else 0)
        sources += _select_predictions(candidate, None, target_count, is_unique, "test", draft)
    return sources


def _select_predictions(
    candidate: Columns, labels: Columns | None, target_count: int, is_unique: bool, key: str, draft: Draft
) -> list[Columns]:
    """Return the predictions of each model among the `candidate` columns, usually of one.

    `is_unique` is true if no other file has these columns, so each may be a model. `key` receives the CHECK line.
    """
    preview = candidate.preview
    grouped = group_columns(preview, candidate.names, target_count)
    if grouped and not (grouped.width == 2 and target_count == 1 and grouped.sum_to_one and (labels or key == "test")):
        return [_replace_confidence(grouped, labels) if labels else grouped]
    singles = [Columns(preview, [name], model_name=names.strip_role_words(name) or name) for name in candidate.names]
    if labels:
        aligned = labels.align_to(preview)
        scores = {single: compute_score(single, aligned) for single in singles}
        if grouped:  # the two classes of a binary task: keep the one that rises with the label
            return [Columns(preview, singles[0 if scores[singles[0]].beats_chance else 1].names)]
        singles = [single for single, score in scores.items() if score.beats_chance and not score.is_perfect] or singles
    if is_unique and len({single.model_name for single in singles}) == len(singles) > 1:
        return singles
    choices = [single.names[0] for single in singles]
    choice = choices[-1] if grouped else min(choices, key=len)
    if len(choices) > 1:
        text = f"Is '{choice}' the prediction among {format_items(choices, 6)}?"
        choice = draft.resolve_question(key, Question(text, choice, choices))
    return [Columns(preview, [choice])]


def _replace_confidence(source: Columns, labels: Columns) -> Columns:
    """Return the file's predicted class if `source` is only the confidence in that class, else `source`."""
    if source.width > 1 or source.are_labels or not labels.are_labels:
        return source
    if not 1 / max(len(labels.distinct_cells), 1) - 1e-6 <= source.profile.low <= source.profile.high <= 1:
        return source
    preview = source.preview
    for name in preview.value_columns:
        predicted_class = Columns(preview, [name])
        if name in source.names or not predicted_class.are_labels:
            continue
        score = compute_score(predicted_class, labels.align_to(preview))
        # A probability of class 1 determines the predicted class, and a confidence does not.
        is_determined = compute_score(source, preview.sample[[name]]).is_perfect
        if score.beats_chance and not score.is_perfect and not is_determined:
            return predicted_class
    return source


def _sort_class_columns(source: Columns, labels: Columns, submission_columns: Sequence[str]) -> Columns:
    """Return an array's class columns in the order that the loader assumes, if the labels show another one."""
    if not source.preview.is_array or labels.width > 1 or not 2 < source.width == len(labels.distinct_cells):
        return source
    classes = sorted(labels.distinct_cells, key=str if labels.are_text else float)
    classes = list(submission_columns) if set(submission_columns) == set(classes) else classes
    aligned = labels.align_to(source.preview)
    one_hot = cast_to_text(aligned.to_series()).to_numpy()[:, None] == np.array(classes, dtype=object)
    columns = [source.names[index] for index in find_class_columns(np.nan_to_num(source.numbers), one_hot)]
    is_certain = len(set(columns)) == source.width and compute_score(source, aligned).beats_chance
    return Columns(source.preview, columns) if is_certain else source


def _verify_sources(sources: Sequence[Columns], labels: Columns, draft: Draft) -> list[Columns]:
    """Return the `sources` that score better than chance and not perfectly; add a CHECK line where that is unclear."""
    if not all(source.are_labels for source in sources):
        sources = draft.filter_files(sources, lambda source: not source.are_labels, "predicted classes, not scores")
    common_width = mode(source.width for source in sources)
    sources = draft.filter_files(sources, lambda source: source.width == common_width, "another number of columns")
    positive = find_positive_label(sources[0], labels, draft)
    scores = {source: _score_source(source, labels, positive) for source in sources}
    values = [score.value for score in scores.values() if score.beats_chance]
    if not values:
        if not all(np.isnan(score.value) for score in scores.values()):
            text = f"No source scores better than chance against {format_items(labels.names)}."
            draft.add_check("labels", f"{text} Are these the labels, in the same row order, with the right class as 1?")
        return list(sources)
    typical_value = median_low(values)
    if typical_value < _MAX_SCORE_BESIDE_LEAK:
        reason = "predicts the labels perfectly, so it is not out of fold"
        sources = draft.filter_files(sources, lambda source: not scores[source].value > _LEAK_SCORE, reason)
    # With few rows a weak model is indistinguishable from chance and from the other models.
    weak = [source for source in sources if scores[source].significance <= 1]
    failed = [source for source in weak if scores[source].value < typical_value - scores[source].margin]
    uncertain = weak + [source for source in sources if scores[source].is_perfect]
    paths = [source.display_path for source in uncertain if source not in failed]
    if paths:
        draft.add_check("sources", f"{format_items(paths)}: the score is near chance, or perfect. Keep them?")
    reason = f"no better than chance against {format_items(labels.names)}"
    return draft.filter_files(sources, lambda source: source not in failed, reason)


def _score_source(source: Columns, labels: Columns, positive: str | None) -> Score:
    """Score `source` against `labels`, or against their equality with the `positive` label."""
    aligned = labels.align_to(source.preview)
    if aligned.to_series().drop_nulls().n_unique() < 2:  # a truncated preview of rows sorted by label
        source = source.read_more_rows()
        aligned = labels.align_to(source.preview)
    return compute_score(source, (cast_to_text(aligned.to_series()) == positive).to_frame() if positive else aligned)


def _strip_scores(pattern: str) -> tuple[str, ...]:
    """Return the model words without scores, which differ between `oof_0.912` and `sub_0.905`."""
    return extract_model_words(re.sub(r"\d+\.\d+", "", pattern))


def _list_pairing_keys(patterns: Sequence[str]) -> list[Callable[[str], Hashable]]:
    """Return functions from one of a side's path `patterns` to a key, the strictest first."""
    word_sets = [set(" ".join(_strip_scores(pattern)).split()) for pattern in patterns]
    common_words = set.intersection(*word_sets)
    return [
        extract_model_words,
        _strip_scores,
        lambda pattern: _strip_scores(pattern)[:1] + _strip_scores(pattern)[-1:],
        lambda pattern: _strip_scores(pattern)[-1:],
        lambda pattern: tuple(word for word in " ".join(_strip_scores(pattern)).split() if word not in common_words),
        lambda pattern: pattern.rpartition("/")[0],
    ]


def _pair_test_files(sources: Sequence[Columns], files: ClassifiedFiles, draft: Draft) -> dict[Columns, Columns]:
    """Return the test predictions of each source that has a file with a matching path and similar values."""
    if not sources or not files.test:
        return {}
    pairs: dict[Columns, Columns] = {}
    dissimilar: dict[Columns, TablePreview] = {}

    def try_pairing(source: Columns, candidates: Previews) -> None:
        matches = (match_test_columns(source, preview, files.submission_columns) for preview in candidates)
        match = next(filter(None, matches), None)
        if match:
            pairs[source] = match
        elif candidates:
            dissimilar[source] = candidates[0]

    oof_patterns = [source.preview.pattern for source in sources]
    oof_keys = _list_pairing_keys(oof_patterns)
    test_keys = _list_pairing_keys([preview.pattern for preview in files.test])
    for level, (get_oof_key, get_test_key) in enumerate(zip(oof_keys, test_keys)):
        key_counts = Counter(map(get_oof_key, oof_patterns))
        claimed = {*dissimilar.values(), *(match.preview for match in pairs.values())}
        files_by_key = defaultdict(list)
        for preview in sorted(files.test, key=lambda preview: len(preview.paths)):
            if preview not in claimed:
                files_by_key[get_test_key(preview.pattern)].append(preview)
        for source in sources:
            key = get_oof_key(source.preview.pattern)
            if source.model_name and level == 0:
                try_pairing(source, files.test)
            elif source not in pairs and source not in dissimilar and key_counts[key] == 1 and (key or level == 0):
                try_pairing(source, files_by_key[key])
    paths = [preview.display_path for source, preview in dissimilar.items() if not source.model_name]
    if paths:
        text = f"{format_items(paths)}: the type or scale of the values differs from the OOF file's."
        draft.add_check("test", f"{text} To use such a file, save both in the same units")
    return pairs


def create_source_names(sources: Sequence[Columns]) -> list[str]:
    """Return unique names: the outermost path component that differs, else the innermost, else all that differ."""
    components = [[*names.split_path(source.preview.pattern), source.model_name] for source in sources]
    stripped = [list(map(names.strip_role_words, parts)) for parts in components]
    for paths in (stripped, components):
        shared = set.intersection(*map(set, paths)) if len(paths) > 1 else set()
        distinct = [[part for part in path if part and part not in shared] for path in paths]
        for selection in (slice(1), slice(-1, None), slice(None)):
            source_names = ["/".join(parts[selection]).replace(names.FOLD_MARKER, "") for parts in distinct]
            if all(source_names) and len(set(source_names)) == len(source_names):
                return source_names
    return [source.preview.pattern.replace(names.FOLD_MARKER, "") + source.model_name for source in sources]
