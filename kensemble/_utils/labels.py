"""Canonical forms of class labels, and the classes or quantile levels that column names encode."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from kensemble._utils.arrays import Array

BOOLEAN_LABELS = {"false": "0", "true": "1"}
INTEGRAL_FLOAT_PATTERN = re.compile(r"(-?\d+)\.0+")
_SAVETXT_PATTERN = re.compile(r"-?\d\.\d+e\+0\d")  # the default format of np.savetxt
_NUMBERED_NAME_PATTERN = re.compile(r"(?P<prefix>.*?)(?P<number>\d*\.?\d+)(?P<suffix>\D*)")


def canonicalize_label(label: str) -> str:
    """Map `1`, `1.0`, `True` and `TRUE` to one label. Other text, such as `007` or `1.10`, is unchanged."""
    if "." in label:
        return strip_integral_decimals(label)
    return BOOLEAN_LABELS.get(label.lower(), label)


def strip_integral_decimals(label: str) -> str:
    """Convert an integer that was saved as a float, such as `7.0`, to its integer form."""
    match = INTEGRAL_FLOAT_PATTERN.fullmatch(label)
    if match:
        return "0" if match[1] == "-0" else match[1]
    if _SAVETXT_PATTERN.fullmatch(label) and float(label).is_integer():
        return str(int(float(label)))
    return label


def encode_labels(labels: Array) -> tuple[Array, list[str]]:
    """Return integer codes shaped like `labels`, and the sorted canonical labels that they index."""
    cells = labels.ravel().tolist()
    canonical_by_cell = {cell: canonicalize_label(cell) for cell in set(cells)}
    classes = sorted(set(canonical_by_cell.values()))
    code_by_class = {name: code for code, name in enumerate(classes)}
    code_by_cell = {cell: code_by_class[canonical] for cell, canonical in canonical_by_cell.items()}
    return np.fromiter(map(code_by_cell.__getitem__, cells), np.intp, len(cells)).reshape(labels.shape), classes


def infer_class_names(columns: Sequence[str], known_labels: Iterable[str]) -> tuple[str, ...]:
    """Strip the prefix and suffix that all `columns` share, if that reveals some of `known_labels`."""
    affix_counts: Counter[tuple[str, str]] = Counter()
    for label in filter(None, set(known_labels)):
        if label in columns:
            return tuple(columns)
        affix_counts.update(column.rpartition(label)[::2] for column in columns if label in column)
    for prefix, suffix in sorted(affix_counts, key=lambda pair: (-affix_counts[pair], len("".join(pair)), pair)):
        stems = [column[len(prefix) : len(column) - len(suffix)] for column in columns]
        splits_word = prefix[-1:].isalpha() and not any(stem[:1].isdigit() for stem in stems)
        if not splits_word and all(stem and prefix + stem + suffix == column for stem, column in zip(stems, columns)):
            return tuple(stems)
    return tuple(columns)


def parse_quantile_levels(columns: Sequence[str]) -> list[float] | None:
    """Return the levels in names such as `volume_10, volume_50, volume_90`; None unless symmetric about 0.5."""
    matches = [match for match in map(_NUMBERED_NAME_PATTERN.fullmatch, columns) if match]
    affixes = {(match["prefix"], match["suffix"]) for match in matches}
    if len(columns) < 2 or len(matches) < len(columns) or len(affixes) > 1:
        return None
    levels = np.array([float(match["number"]) for match in matches])
    if levels.max() > 1:
        levels /= 100
    ascending = np.sort(levels)
    is_symmetric = np.allclose(ascending + ascending[::-1], 1)
    is_enumeration = len(levels) > 3 and np.allclose(np.diff(ascending), 0.01)  # numbered classes or targets
    return levels.tolist() if ascending[0] > 0 and is_symmetric and not is_enumeration else None
