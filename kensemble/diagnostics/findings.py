"""Detect likely defects in a segment's sources."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.ranks import rank_columns
from kensemble.data.dataset import Dataset
from kensemble.data.metadata import factorize_values
from kensemble.data.truth import is_same_partition
from kensemble.diagnostics.similarity import compute_median_similarities, find_near_duplicates, scale_to_unit_norm
from kensemble.diagnostics.source_scan import SegmentScan
from kensemble.io.cells import cast_to_text
from kensemble.pipeline.checks.labels import find_leaking_sources
from kensemble.registry.resolved import ResolvedSource

_MAX_PERMUTED_COLUMNS = 300
_MAX_LISTED_SWAPS = 6


@dataclass(frozen=True)
class Finding:
    kind: str
    sources: list[str]
    detail: str


def detect_findings(scan: SegmentScan, similarity: Array) -> Iterator[Finding]:
    """Yield the findings for `scan`, whose sources have the (sources, sources) matrix `similarity`."""
    if scan.training:
        for name in find_leaking_sources(scan.training):
            yield Finding("likely leak", [name], "the OOF predictions are the labels, or nearly")
    for source, detail in scan.statistics.find_outliers():
        yield Finding("outlier", [source.name], detail)
    if not is_text(scan.preds):
        permuted = list(_detect_permuted_columns(scan))
        yield from permuted
        yield from _detect_unrelated_sources(scan, similarity, [finding.sources[0] for finding in permuted])
    for name, statistics in scan.statistics.raw.items():
        if statistics.low == statistics.high and statistics.row_count > 1:
            yield Finding("constant", [name], f"every value is {statistics.low:.6g}")
    for members in find_near_duplicates(similarity):
        detail = _describe_duplicates(scan.preds, similarity, members)
        yield Finding("near-duplicates", [scan.names[index] for index in members], detail)


def _describe_duplicates(preds: Array, similarity: Array, members: list[int]) -> str:
    if all(np.array_equal(preds[members[0]], preds[index]) for index in members[1:]):
        return "the same values"
    measure = "agreement" if is_text(preds) else "rank correlation"
    description = f"{measure} {np.nanmin(similarity[np.ix_(members, members)]):.5f}"
    return f"{description} or more" if len(members) > 2 else description


def _compute_correlation_threshold(row_count: int) -> float:
    """Return the smallest correlation that is at least 0.1 and four standard errors from 0."""
    return max(0.1, 4 / float(np.sqrt(row_count)))


def _detect_permuted_columns(scan: SegmentScan) -> Iterator[Finding]:
    """Find sources that match the labels (or else the other sources) better when permuted or reversed."""
    columns = scan.statistics.stream.dataset.columns
    if len(columns) > _MAX_PERMUTED_COLUMNS or (scan.truth is None and len(scan.names) < 2):
        return
    unit_ranks = scale_to_unit_norm(scan.ranks)
    if scan.truth:
        reference_name = "the labels"
        reference = scale_to_unit_norm(rank_columns(scan.truth.y))
    elif len(unit_ranks) == 2:
        reference_name = f"'{scan.names[0]}'"
        reference = unit_ranks[0]
    else:
        reference_name = "the other sources"
        reference = scale_to_unit_norm(np.median(unit_ranks, axis=0))

    threshold = _compute_correlation_threshold(scan.preds.shape[1])
    for name, source_ranks in zip(scan.names, unit_ranks):
        correlations = source_ranks.T @ reference
        if len(columns) == 1 and correlations[0, 0] < -threshold:
            detail = f"rank correlation {correlations[0, 0]:.2f} with {reference_name}"
            yield Finding("reversed", [name], f"{detail}; is it the other class's probability?")
        elif swaps := _find_column_swaps(correlations, threshold):
            descriptions = [f"'{columns[actual]}' looks like '{columns[expected]}'" for actual, expected in swaps]
            if len(descriptions) > _MAX_LISTED_SWAPS:
                descriptions[_MAX_LISTED_SWAPS:] = ["..."]
            yield Finding("swapped columns", [name], f"{', '.join(descriptions)} in {reference_name}")


def _find_column_swaps(correlations: Array, threshold: float) -> list[tuple[int, int]]:
    """Return the off-diagonal pairs of the optimal assignment, if their mean gain exceeds `threshold`."""
    if (correlations.max(axis=1) - correlations.diagonal() <= threshold).all():
        return []
    from scipy.optimize import linear_sum_assignment

    actual, expected = linear_sum_assignment(correlations, maximize=True)
    gains = correlations[actual, expected] - correlations.diagonal()
    is_swapped = actual != expected
    if is_swapped.any() and gains[is_swapped].mean() > threshold:
        return list(zip(actual[is_swapped], expected[is_swapped]))
    return []


def _detect_unrelated_sources(scan: SegmentScan, similarity: Array, excluded_names: Sequence[str]) -> Iterator[Finding]:
    """Find sources uncorrelated with a majority that agrees, which usually means shuffled rows."""
    medians = np.array(compute_median_similarities(similarity))
    source_count, row_count = scan.preds.shape[:2]
    if source_count < 4 or row_count < 30 or not np.median(np.nan_to_num(medians)) > 0.5:
        return
    for name, median in zip(scan.names, medians):
        if median < _compute_correlation_threshold(row_count) and name not in excluded_names:
            detail = f"rank correlation {median:.2f} with the other sources; are its rows under the right ids?"
            yield Finding("unrelated", [name], detail)


def detect_differing_folds(oof: Dataset, sources: Sequence[ResolvedSource]) -> Iterator[Finding]:
    """Find sources whose fold column differs from the most common partition; stacking them can leak labels."""
    fold_columns = oof.context.registry.config.cv.column
    column = fold_columns[0] if len(fold_columns) == 1 else "fold"
    partitions: list[tuple[Array, list[str]]] = []  # fold codes (-1 if missing), and the sources that use them
    for source in sources:
        for frame in oof.read_columns_per_source([source], [column]).values():
            codes = factorize_values(cast_to_text(frame[:, 0]))[0].astype(np.int64)
            for known_codes, names in partitions:
                if is_same_partition(known_codes[known_codes >= 0], codes[known_codes >= 0]):
                    names.append(source.name)
                    break
            else:
                partitions.append((codes, [source.name]))
    partitions.sort(key=lambda partition: -len(partition[1]))
    for codes, names in partitions[1:]:
        fold_count = format_count(len(np.unique(codes[codes >= 0])), "fold")
        majority_names = format_items(partitions[0][1], 2)
        yield Finding("differing folds", names, f"{fold_count}, split differently from {majority_names}")
