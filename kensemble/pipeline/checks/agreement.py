"""Detect a test file that relates to the other sources differently than its OOF file does.

A shift between train and test affects all sources alike. A change in one source alone is an error in its test file:
a sum over fold models that was not divided, the probability of the other class, or values under the wrong ids.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.ranks import compute_pearson, rank_columns
from kensemble.checks import Check, CheckPolicy
from kensemble.pipeline.checks.scale_detection import ValueProfile

MAX_COMPARED_COLUMNS = 100  # the columns of a wider file are assumed to share one scale
MIN_COMPARED_ROWS = 100
STRONG_CORRELATION = 0.7
_MODERATE_CORRELATION = 0.5
_NEGLIGIBLE_CORRELATION = 0.2
_MAX_RANKED_ROWS = 500
_MAX_RANKED_COLUMNS = 8
_STABLE_RATIO = 1.2  # of a source's test magnitude to its OOF magnitude
_CHANGED_RATIO = 2.5
_CHANGED_COLUMN_RATIO = 4.0
_MIN_SPREAD_RATIO = 0.7


@dataclass(frozen=True)
class SourceProfile:
    """One source's statistics in one segment. Frozen blends store these fields."""

    origin: str  # the file's name
    raw: ValueProfile
    normalized: ValueProfile
    agreement: float | None = None  # from `compute_agreements`
    column_magnitudes: tuple[float, ...] = ()  # from `compute_column_magnitudes`


Profiles = Mapping[str, SourceProfile]  # by source name


def compute_agreements(samples: Sequence[Array]) -> list[float | None]:
    """Correlate the ranks of each sample (rows[, columns]) with the sum of the others' ranks; None if undefined."""
    row_count = len(samples[0])
    if len(samples) < 2 or row_count < MIN_COMPARED_ROWS:
        return [None] * len(samples)
    row_stride = -(-row_count // _MAX_RANKED_ROWS)
    matrices = [sample.reshape(row_count, -1)[::row_stride, :_MAX_RANKED_COLUMNS] for sample in samples]
    ranks = [rank_columns(matrix) for matrix in matrices]
    rank_sum = np.sum(ranks, axis=0)
    correlations = [compute_pearson(source_ranks, rank_sum - source_ranks) for source_ranks in ranks]
    return [None if np.isnan(correlation) else correlation for correlation in correlations]


def compute_column_magnitudes(sample: Array) -> tuple[float, ...]:
    """Return the 90th percentile of the absolute values in each of the several columns of `sample` (rows, columns)."""
    if sample.ndim == 1 or sample.shape[1] > MAX_COMPARED_COLUMNS:
        return ()
    return tuple(np.quantile(np.abs(sample), 0.9, axis=0, method="lower").tolist())


def check_test_agreement(tests: Profiles, references: Profiles, policy: CheckPolicy) -> None:
    """Reject a source that agrees with the others in `references`, but is reversed or unrelated in `tests`."""
    agreements = {
        name: profile.agreement
        for name, profile in tests.items()
        if profile.agreement is not None and name in references and _agrees_strongly(references[name])
    }
    if not agreements:
        return
    name = min(agreements, key=agreements.__getitem__)
    agreement = agreements.pop(name)
    test = tests[name]
    reference = references[name]
    # A model that cannot extrapolate predicts a narrow range, whose order is arbitrary.
    if any(tests[other].raw.spread < _MIN_SPREAD_RATIO * references[other].raw.spread for other in (name, *agreements)):
        return
    do_others_agree = len(agreements) > 1 and min(agreements.values()) > _MODERATE_CORRELATION
    if agreement < -_MODERATE_CORRELATION:
        cause = "the probability of the other class, or the wrong sign"
    elif agreement < _NEGLIGIBLE_CORRELATION and do_others_agree:
        cause = "values in another order than the ids, or columns under the wrong names"
    else:
        return
    suspects = [test.origin, *(profile.origin for profile in tests.values() if len(tests) == 2 and profile is not test)]
    policy.reject(
        Check.TEST_AGREEMENT,
        f"source '{name}': the rank correlation with the other sources is {agreement:.2f} in {test.origin}, but "
        f"{reference.agreement:.2f} in {reference.origin}. {' or '.join(suspects)} may hold {cause}. "
        "Save the test predictions again, or drop the source",
    )


def find_relative_scale_change(name: str, tests: Profiles, references: Profiles, columns: Sequence[str]) -> str | None:
    """Describe a factor between source `name` in `tests` and in `references` that the other sources do not have."""
    test = tests[name]
    reference = references[name]
    if not (_agrees_strongly(test) and _agrees_strongly(reference)):
        return None
    ratios = _compute_magnitude_ratios(test, reference)
    thresholds = np.full(len(ratios), _CHANGED_COLUMN_RATIO)
    thresholds[0] = _CHANGED_RATIO
    if test.raw.is_probability and reference.raw.is_probability:
        thresholds[1:] = np.inf  # the probabilities of a rare class vary widely between fits
    is_changed = (ratios > thresholds) | (ratios < 1 / thresholds)
    others = [other for other in tests if other != name and other in references]
    if not is_changed.any() or not others:
        return None
    other_ratios = np.median([_compute_magnitude_ratios(tests[other], references[other]) for other in others], axis=0)
    is_stable = (other_ratios < _STABLE_RATIO) & (other_ratios > 1 / _STABLE_RATIO)
    indices = np.flatnonzero(is_changed & is_stable)
    if not indices.size:
        return None
    index = indices[0]
    location = f" in column '{columns[index - 1]}'" if index else ""
    return f"a factor of about {ratios[index]:.3g}{location}, which the other sources do not have"


def _agrees_strongly(profile: SourceProfile) -> bool:
    return profile.agreement is not None and profile.agreement > STRONG_CORRELATION


def _compute_magnitude_ratios(test: SourceProfile, reference: SourceProfile) -> Array:
    """Return the ratio of magnitudes over all columns and then for each column; NaN where one is 0."""
    magnitudes = np.array([(profile.raw.magnitude, *profile.column_magnitudes) for profile in (test, reference)])
    magnitudes[magnitudes == 0] = np.nan
    return np.asarray(magnitudes[0] / magnitudes[1])
