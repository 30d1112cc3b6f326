"""Checks on the sources' values: sentinels, scale, and agreement with the labels.

They use the row sample of `SegmentStatistics`, which is the same for any block size and cache state.
"""

import numpy as np

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.notes import suppress_notes
from kensemble._utils.ranks import compute_pearson, compute_spearman, rank_columns
from kensemble.checks import Check
from kensemble.data.dataset import Dataset
from kensemble.pipeline.checks.agreement import (
    MAX_COMPARED_COLUMNS,
    MIN_COMPARED_ROWS,
    STRONG_CORRELATION,
    Profiles,
    SourceProfile,
    check_test_agreement,
    compute_agreements,
    compute_column_magnitudes,
    find_relative_scale_change,
)
from kensemble.pipeline.checks.scale_detection import (
    ValueProfile,
    compute_profile,
    find_probability_sum,
    find_scale_difference,
    find_sentinel,
    is_probability_range,
)
from kensemble.pipeline.cross_validation import cross_validate
from kensemble.pipeline.fit import Recipe
from kensemble.pipeline.statistics import SegmentStatistics, compute_prime_stride
from kensemble.plugin.model import Training
from kensemble.plugin.step import Step
from kensemble.plugin.traits import NormalizerForm
from kensemble.plugin.truth import Truth
from kensemble.registry.resolved import BlendSpec, ResolvedSource

_MAX_SAMPLED_VALUES = 50_000
_MIN_SAMPLED_ROWS = 100
_MIN_COLUMN_DISTANCE = 0.3  # the mean absolute difference over the sum of two magnitudes; 1/3 for a factor of 2
_SIGNIFICANT_Z_SCORE = 4.5
_INVERTED_GINI = -0.3  # an AUC of 0.35


def get_file_name(dataset: Dataset, source_name: str) -> str:
    """Return the name of the first file of a source."""
    return dataset.files[source_name][0].table.name


def profile_sources(statistics: SegmentStatistics) -> Profiles:
    """Return the profile of each source, once `statistics` has seen every block; none for text."""
    stream = statistics.stream
    if stream.text:
        return {}
    profiles = {}
    raw_samples = [statistics.raw[source.name].sample for source in stream.sources]
    agreements = compute_agreements(raw_samples)
    for source, raw_sample, sample, agreement in zip(stream.sources, raw_samples, statistics.normalized, agreements):
        raw = compute_profile(raw_sample, len(stream.rows))
        normalized = compute_profile(sample, len(stream.rows)) if source.normalize else raw
        origin = get_file_name(stream.dataset, source.name)
        magnitudes = compute_column_magnitudes(raw_sample)
        profiles[source.name] = SourceProfile(origin, raw, normalized, agreement, magnitudes)
    return profiles


def check_source_values(statistics: SegmentStatistics, combine: Step, references: Profiles | None = None) -> None:
    """Reject sentinels, sources on another scale than their `references`, and sources on different scales."""
    if statistics.stream.text:
        return
    profiles = profile_sources(statistics)
    for source in statistics.stream.sources:
        _check_sentinels(statistics, source, combine)
        if references and source.name in references:
            _check_test_scale(statistics.stream.dataset, source, profiles, references)
    if references:
        check_test_agreement(profiles, references, statistics.stream.dataset.context.registry.checks)
    if not _is_scale_invariant(combine):
        _check_common_scale(statistics, profiles)


def _check_sentinels(statistics: SegmentStatistics, source: ResolvedSource, combine: Step) -> None:
    dataset = statistics.stream.dataset
    is_clipped = any(step.traits.robust and not step.traits.rescales for step in source.normalize)
    if is_clipped or combine.traits.robust or dataset.context.registry.config.keep_outliers:
        return
    raw = statistics.raw[source.name]
    sentinel = find_sentinel(raw.sample, raw.low, raw.high)
    if sentinel is not None:
        dataset.context.registry.checks.reject(
            Check.SENTINEL_VALUES,
            f"source '{source.name}' ({get_file_name(dataset, source.name)}) holds {sentinel:.0f}, which is outside "
            "the range of its other values and looks like a placeholder for a missing prediction. "
            "Predict those rows, drop the source, or use combine: median",
        )


def _is_scale_invariant(combine: Step) -> bool:
    """Return whether the combiner fits each source's scale, or the user has given it as a coefficient."""
    declared = combine.traits.scale_invariant
    is_weighted_sum = combine.evaluate_trait(combine.traits.weighted_sum)
    return is_weighted_sum or (combine.is_learned if declared is None else bool(declared))


def _check_common_scale(statistics: SegmentStatistics, profiles: Profiles) -> None:
    normalized = dict(zip(statistics.stream.names, statistics.normalized))
    sources = [source for source in statistics.stream.sources if not profiles[source.name].normalized.is_constant]
    sources.sort(key=lambda source: profiles[source.name].normalized.magnitude)
    if len(sources) < 2:
        return
    reference = sources.pop((len(sources) - 1) // 2)
    expected = profiles[reference.name]
    for source in sources:
        actual = profiles[source.name]
        agreement = compute_pearson(normalized[source.name], normalized[reference.name])
        if _have_same_normalizers(source, reference):
            difference = _find_difference(source, actual, expected, agreement)
            ranges = (actual.raw.format_range(), expected.raw.format_range())
        else:
            difference = find_scale_difference(actual.normalized, expected.normalized, agreement)
            ranges = (f"{actual.normalized.format_range()} once normalized", expected.normalized.format_range())
        difference = difference or _find_column_difference(statistics, source, reference, normalized)
        if difference:
            statistics.stream.dataset.context.registry.checks.reject(
                Check.SOURCE_SCALE,
                f"sources '{source.name}' ({actual.origin}: {ranges[0]}) and '{reference.name}' ({expected.origin}: "
                f"{ranges[1]}) are on different scales: {difference}. Convert one with its own normalize (sigmoid, "
                "expm1 or scale), use normalize: rank if only the order counts, or fit combine: linear on OOF files",
            )


def _have_same_normalizers(source: ResolvedSource, other: ResolvedSource) -> bool:
    return list(map(str, source.normalize)) == list(map(str, other.normalize))


def _is_normalized_elementwise(source: ResolvedSource) -> bool:
    """Return whether the normalizers of `source`, if any, leave a difference in scale in place."""
    return all(step.traits.form is NormalizerForm.VALUES and not step.traits.rescales for step in source.normalize)


def _find_column_difference(
    statistics: SegmentStatistics, source: ResolvedSource, reference: ResolvedSource, normalized: dict[str, Array]
) -> str | None:
    """Describe a difference in scale that only one of several columns has. `normalized` has each source's sample."""
    columns = statistics.stream.dataset.columns
    row_count = len(statistics.stream.rows)
    if not 1 < len(columns) <= MAX_COMPARED_COLUMNS or row_count < MIN_COMPARED_ROWS:
        return None
    actual = normalized[source.name]
    expected = normalized[reference.name]
    if _have_same_normalizers(source, reference) and _is_normalized_elementwise(source):
        actual = statistics.raw[source.name].sample
        expected = statistics.raw[reference.name].sample
    # The probabilities of a rare class may differ by any factor.
    if all(is_probability_range(sample.min(), sample.max()) for sample in (actual, expected)):
        return None
    distances = np.abs(actual - expected).mean(axis=0)
    magnitudes = np.abs(actual).mean(axis=0) + np.abs(expected).mean(axis=0)
    for index in np.flatnonzero(distances > _MIN_COLUMN_DISTANCE * magnitudes):
        if _is_column_excluded(source, columns[index]) or _is_column_excluded(reference, columns[index]):
            continue
        first, second = (compute_profile(sample[:, index], row_count) for sample in (actual, expected))
        ranges = f"in column '{columns[index]}' ({first.format_range()} and {second.format_range()})"
        if _is_unfilled_column(first, second) or _is_unfilled_column(second, first):
            return f"only zeros {ranges}; give a column that a source does not predict the weight 0"
        correlation = compute_spearman(actual[:, index], expected[:, index])
        # One column is weaker evidence than all, so the criteria with and without a correlation must both hold.
        difference = find_scale_difference(first, second) and find_scale_difference(first, second, correlation)
        if difference and correlation > STRONG_CORRELATION:
            return f"{difference} {ranges}"
    return None


def _is_column_excluded(source: ResolvedSource, column: str) -> bool:
    return bool(source.column_weights) and source.column_weights.get(column) == 0


def _is_unfilled_column(column: ValueProfile, other: ValueProfile) -> bool:
    """Return whether `column` is all 0 while `other` is far from 0, which it is not for a sparse target."""
    return column.low == column.high == 0 and other.quantiles[0] > max(1.0, 0.05 * other.quantiles[-1])


def _find_difference(
    source: ResolvedSource, actual: SourceProfile, expected: SourceProfile, agreement: float | None = None
) -> str | None:
    """Describe a difference in scale that remains after the normalizers of `source` are applied to both profiles."""
    if any(step.traits.rescales for step in source.normalize):
        return None
    difference = find_scale_difference(actual.raw, expected.raw, agreement)
    # A normalizer that sees the whole column may remove the scale without declaring `rescales`.
    sees_column = any(step.traits.form is not NormalizerForm.VALUES and step.per != "row" for step in source.normalize)
    if sees_column and not find_scale_difference(actual.normalized, expected.normalized, agreement):
        return None
    return difference


def _check_test_scale(dataset: Dataset, source: ResolvedSource, tests: Profiles, references: Profiles) -> None:
    """Reject test predictions on another scale than in `references`: the OOF file, or the file that was frozen."""
    test = tests[source.name]
    reference = references[source.name]
    difference = _find_difference(source, test, reference)
    if not difference and _is_normalized_elementwise(source):
        relative_change = find_relative_scale_change(source.name, tests, references, dataset.columns)
        difference = find_probability_sum(test.raw, reference.raw) or relative_change
    if difference:
        dataset.context.registry.checks.reject(
            Check.TEST_SCALE,
            f"source '{source.name}': {test.origin} ({test.raw.format_range()}) is on another scale than "
            f"{reference.origin} ({reference.raw.format_range()}): {difference}. "
            "Save both files on one scale, or use normalize: rank if only the order counts",
        )


def check_better_than_chance(dataset: Dataset, training: Training, blend: BlendSpec) -> None:
    """Reject sources whose OOF predictions are in the reverse order of the labels."""
    truth = training.truth
    inverted = [
        name
        for name, weight, predictions in zip(training.names, training.weights, training.preds)
        if weight > 0 and _is_inverted(predictions, truth)
    ]
    if not inverted:
        _check_inverted_columns(dataset, training, blend)
        return
    recipe = Recipe(blend.combine, blend.postprocess)
    if len(inverted) == len(training.names) and blend.postprocess and not blend.combine.is_learned:
        # The post-processors may reverse the blend on purpose.
        with suppress_notes():
            postprocessed = cross_validate(recipe, training).in_sample
        if is_informative(postprocessed, truth.y):
            return
    others = f" and {len(inverted) - 1} more" if len(inverted) > 1 else ""
    if blend.is_text:
        advice = "since it rarely names the right label. Check how its classes were mapped to names, or drop it"
    else:
        advice = (
            "since the predictions fall as the labels rise. Check labels.positive and the order of the class columns, "
            "reverse the source with normalize: {use: scale, by: -1} (add shift: 1 for probabilities), or drop it"
        )
    dataset.context.registry.checks.reject(
        Check.WORSE_THAN_CHANCE,
        f"source '{inverted[0]}' ({get_file_name(dataset, inverted[0])}){others}: far worse than chance under "
        f"{truth.metric.name}, {advice}",
    )


def _check_inverted_columns(dataset: Dataset, training: Training, blend: BlendSpec) -> None:
    """Reject a source that is in the reverse order of the labels in one of several independent targets."""
    truth = training.truth
    if truth.task not in ("multilabel", "multitarget") or len(dataset.columns) > MAX_COMPARED_COLUMNS:
        return
    sources = {source.name: source for source in blend.sources}
    for name, weight, predictions in zip(training.names, training.weights, training.preds):
        if weight <= 0 or not _is_comparable(predictions, truth.y):
            continue
        for index in _find_inverted_columns(predictions, truth):
            column = dataset.columns[index]
            # The post-processors may reverse a column on purpose, but not that of one source alone.
            is_intended = bool(blend.postprocess) and all(
                index in _find_inverted_columns(other, truth) for other in training.preds
            )
            if not (is_intended or _is_column_excluded(sources[name], column)):
                dataset.context.registry.checks.reject(
                    Check.WORSE_THAN_CHANCE,
                    f"source '{name}' ({get_file_name(dataset, name)}): column '{column}' is far worse than chance "
                    f"under {truth.metric.name}, since its predictions fall as the labels rise. Save the column "
                    "again for the positive class or with the right sign, or drop the source",
                )
                return


def _find_inverted_columns(predictions: Array, truth: Truth) -> list[int]:
    """Return the indices of the columns that fall with their labels, and whose shuffling improves the score."""
    sample, labels = _sample_rows(predictions, truth.y)
    indices = []
    for index, is_labelled in enumerate(~np.isnan(labels).T):
        if is_labelled.any() and _falls_with_labels(sample[is_labelled, index], labels[is_labelled, index]):
            shuffled = predictions.copy()
            shuffled[:, index] = np.random.default_rng(0).permutation(predictions[:, index])
            if truth.loss(predictions) > truth.loss(shuffled):
                indices.append(index)
    return indices


def is_informative(predictions: Array, labels: Array) -> bool:
    """Return whether `predictions` rise significantly with the labels; True where that cannot be measured."""
    if not _is_comparable(predictions, labels):
        return True
    sample, labels = _sample_rows(predictions, labels)
    return bool(compute_spearman(sample, labels) * np.sqrt(len(sample)) > _SIGNIFICANT_Z_SCORE)


def _is_inverted(predictions: Array, truth: Truth) -> bool:
    if is_text(predictions):
        is_reversed = _agrees_less_than_chance(predictions, truth)
    else:
        is_reversed = _is_comparable(predictions, truth.y) and _falls_with_labels(*_sample_rows(predictions, truth.y))
    # The metric decides: a plugin may reward risk scores, or compare rows only within groups.
    return is_reversed and truth.loss(predictions) > truth.loss(np.random.default_rng(0).permutation(predictions))


def _agrees_less_than_chance(predictions: Array, truth: Truth) -> bool:
    """Return whether text `predictions` equal the labels far less often than they do in a random order."""
    if predictions.shape != truth.y.shape:
        return False
    stride = compute_prime_stride(len(predictions), _MAX_SAMPLED_VALUES)
    sample = truth.encode_predictions(predictions)[::stride]
    labels = truth.y[::stride]
    agreement = np.mean(sample == labels)
    chance = np.mean(np.random.default_rng(0).permutation(sample) == labels)
    is_significant = chance - agreement > _SIGNIFICANT_Z_SCORE * np.sqrt(chance * (1 - chance) / len(labels))
    return bool(is_significant and agreement < (1 + _INVERTED_GINI) * chance)


def _falls_with_labels(sample: Array, labels: Array) -> bool:
    if not compute_pearson(sample, labels) < 0:
        return False
    spearman = compute_spearman(sample, labels)
    # Tied labels bound the correlation. Dividing by the bound gives 2 * AUC - 1 for binary labels.
    bound = rank_columns(labels).std(axis=0).mean() / np.arange(len(labels)).std()
    return bool(spearman * np.sqrt(len(sample)) < -_SIGNIFICANT_Z_SCORE and spearman < _INVERTED_GINI * bound)


def _is_comparable(predictions: Array, labels: Array) -> bool:
    return not is_text(predictions) and not is_text(labels) and predictions.shape == labels.shape


def _sample_rows(predictions: Array, labels: Array) -> tuple[Array, Array]:
    row_limit = max(_MAX_SAMPLED_VALUES // labels[0].size, _MIN_SAMPLED_ROWS)
    stride = compute_prime_stride(len(labels), row_limit)
    return predictions[::stride].astype(np.float64), labels[::stride]
