"""Extract hints from the words in paths and column names. The other modules verify them against the data."""

import re
from functools import lru_cache
from pathlib import PurePosixPath

from kensemble.registry.resolved import SideName

FOLD_MARKER = "\0"  # replaces the fold number in the path pattern of a group of files

SUBMISSION_WORDS = {"sub", "subs", "subm", "submit", "submission", "submissions"}
_VALIDATION_WORDS = {"val", "valid", "validation", "holdout", "train", "trn"}
# The first match wins: `oof_test.npy` holds test rows, and `sub_cv0.91.csv` is a submission.
_STRONG_HINTS: list[tuple[SideName, set[str]]] = [
    ("test", {"test", "tst"}),
    ("oof", {"oof", "oofs"}),
    ("test", SUBMISSION_WORDS),
]
_WEAK_HINTS: list[tuple[SideName, set[str]]] = [
    ("oof", _VALIDATION_WORDS),
    ("test", {"lb", "inference"}),
    ("oof", {"cv"}),
]
PREDICTION_WORDS = {"pred", "preds", "predict", "predicted", "prediction", "predictions", "oof", "yhat", "hat"}
PREDICTION_WORDS |= {"prob", "probs", "proba", "probas", "probability", "probabilities", "logit", "logits"}
TRUTH_WORDS = {"true", "truth", "gt", "actual", "obs", "solution"}
LABEL_WORDS = TRUTH_WORDS | {"target", "targets", "label", "labels", "y", "class"}
FOLD_WORDS = {"fold", "folds", "kfold", "kfolds", "resample"}
GROUP_WORDS = {"group", "patient", "subject", "user", "customer", "session", "study"}
ID_WORDS = {"id", "ids", "uid", "uuid", "key", "index", "idx"}
FEATURE_WORDS = {"x", "features", "embeddings"}
INPUT_WORDS = LABEL_WORDS | FOLD_WORDS | ID_WORDS | FEATURE_WORDS | {"train", "test", "meta", "metadata"}
_ROLE_WORDS = PREDICTION_WORDS.union(*(words for _, words in _STRONG_HINTS + _WEAK_HINTS))
OUTPUT_WORDS = _ROLE_WORDS - {"train", "test"}

_WORD = re.compile(r"\d+\.\d+|\d+|[A-Z]{2,}(?![a-z])|[A-Z]?[^\W\d_A-Z]+|[A-Z]")
_ROLE = rf"(?:{'|'.join(sorted(_ROLE_WORDS, key=len, reverse=True))}|(?:fold|f)?[-_]?{FOLD_MARKER})"
_OUTER_ROLES = re.compile(rf"^[-_. ]*(?:{_ROLE}(?:[-_. ]+|$))+|(?:[-_. ]+{_ROLE})+$", re.IGNORECASE)
_MARKED_FOLD = re.compile(rf"[-_. ]*(fold|tta|(?<![^\W_])f)?[-_ ]?{FOLD_MARKER}", re.IGNORECASE)


@lru_cache(maxsize=1 << 14)
def split_words(text: str) -> tuple[str, ...]:
    """Split `text` into lowercase words and numbers, at punctuation and at case changes."""
    return tuple(word.lower() for word in _WORD.findall(text))


def has_word(text: str, words: set[str]) -> bool:
    """Return whether `text` contains one of `words`."""
    return not words.isdisjoint(split_words(text))


def is_prediction_name(column: str) -> bool:
    """Return whether `column` is named like a prediction. `oof_target` is ambiguous, so it is not."""
    words = PREDICTION_WORDS - {"oof"} if has_word(column, LABEL_WORDS) else PREDICTION_WORDS
    return has_word(column, words) and not has_word(column, TRUTH_WORDS)


def split_path(path: str) -> list[str]:
    """Return the directories of `path`, followed by its file name without suffixes."""
    *directories, file_name = PurePosixPath(path).parts
    return [*directories, re.sub(r"(\.(csv|tsv|txt))?\.\w+$", "", file_name, flags=re.IGNORECASE)]


def find_side_hint(path: str, strong: bool) -> SideName | None:
    """Return the side that the file name suggests, or else the innermost directory with a hint."""
    for part in reversed(split_path(path)):
        for side, words in _STRONG_HINTS if strong else _WEAK_HINTS:
            if has_word(part, words):
                return side
        if strong and has_word(part, _VALIDATION_WORDS):  # as in `test_preds/lgbm_train.npy`
            return None
    return None


def strip_role_words(name: str) -> str:
    """Remove leading and trailing role words: `oof_lgbm_v2_preds` becomes `lgbm_v2`."""
    return _OUTER_ROLES.sub("", name)


def strip_fold_and_suffix(pattern: str) -> str:
    """Remove the fold marker and the file suffixes from a path pattern."""
    return _MARKED_FOLD.sub("", "/".join(split_path(pattern)))


def extract_model_words(pattern: str) -> tuple[str, ...]:
    """Return the words that can identify a model, as one string for each path component that has any."""
    parts = strip_fold_and_suffix(pattern).split("/")
    phrases = (" ".join(word for word in split_words(part) if word not in _ROLE_WORDS) for part in parts)
    return tuple(dict.fromkeys(filter(None, phrases)))
