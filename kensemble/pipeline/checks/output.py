"""The last checks of a build, which run before the output file replaces an existing one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.formatting import format_items
from kensemble._utils.notes import note
from kensemble.checks import Check
from kensemble.data.dataset import Dataset
from kensemble.data.submission import SubmissionLayout
from kensemble.pipeline.checks.agreement import SourceProfile
from kensemble.pipeline.checks.cell_rules import CellType, find_invalid_cells, infer_cell_types, mark_fractions
from kensemble.pipeline.checks.labels import check_fractional_labels
from kensemble.pipeline.checks.scale_detection import compute_profile, find_scale_difference, is_probability_range
from kensemble.pipeline.checks.sources import (
    get_file_name,
    is_informative,
    profile_sources,
)
from kensemble.pipeline.output import SubmissionFormatter
from kensemble.pipeline.predict import Predictor
from kensemble.pipeline.statistics import SegmentStatistics, compute_prime_stride
from kensemble.pipeline.steps import is_nondecreasing
from kensemble.pipeline.training import BlendEvaluation, LabelledDataset
from kensemble.plugin.scoring import is_scale_invariant
from kensemble.plugin.step import Step
from kensemble.plugin.traits import LABEL_INPUTS, MetricInput
from kensemble.plugin.truth import Truth
from kensemble.registry.resolved import ResolvedRegistry

_MAX_LABEL_RATIO = 100.0  # of an output value to the largest label
_MAX_PLAUSIBLE_VALUE = 1e18  # where a transform or the lack of labels leaves the units unknown
_MAX_SOURCE_RATIO = 1e6
_MIN_CONSTANT_ROWS = 10
_MIN_CONSTANT_LABEL_ROWS = 50  # a few rows can all be of the majority class
_SAMPLED_ROWS = 5_000
_MIN_ORDERED_ROWS = 20  # fewer rows could be ordered by chance
_LOWER_BOUND_NAME = re.compile(r"(?<![a-z])(lo|low|lower|min|lb|q|quantile)(?![a-z])", re.IGNORECASE)
_LABEL_FIX = "Use combine: vote for sources that hold labels, or postprocess: threshold, round or argmax"


@dataclass(frozen=True)
class Expectations:
    """What the test predictions are checked against. Frozen blends store these fields."""

    profiles: Mapping[str, Mapping[str, SourceProfile]] = field(default_factory=dict)  # by segment, then source
    metric_input: str | None = None  # the metric's `takes`
    max_magnitude: float | None = None  # of the labels and the OOF blend, if the metric depends on the scale
    allows_constant: bool = False  # a fit to uninformative sources is rightly constant

    def with_test_profiles(self, test_statistics: Mapping[str, SegmentStatistics]) -> "Expectations":
        """Take the profiles from the test files if there were no OOF files, for `apply` to compare new files with."""
        profiles = self.profiles or {name: profile_sources(statistics) for name, statistics in test_statistics.items()}
        # File names are dropped, since they depend on the working directory and may be temporary.
        origin = "its OOF file at freeze time" if self.profiles else "its test file at freeze time"
        anonymous = {
            segment: {name: replace(profile, origin=origin) for name, profile in by_source.items()}
            for segment, by_source in profiles.items()
        }
        return replace(self, profiles=anonymous)


def derive_expectations(labelled: LabelledDataset, evaluation: BlendEvaluation) -> Expectations:
    """Return what the OOF rows imply for the test rows."""
    truth = labelled.truth
    max_magnitude = None
    if not (is_scale_invariant(truth.metric) or is_text(truth.y) or is_text(evaluation.in_sample)):
        extremes = [
            float(extreme) for values in (truth.y, evaluation.in_sample) for extreme in (values.min(), values.max())
        ]
        max_magnitude = max(1.0, *map(abs, extremes))
    has_signal = any(
        is_informative(sample, labelled.get_segment_truth(segment).y[:: statistics.stride])
        for segment, statistics in labelled.statistics.items()
        for sample in statistics.normalized
    )
    profiles = {segment: profile_sources(statistics) for segment, statistics in labelled.statistics.items()}
    return Expectations(profiles, truth.metric.traits.takes, max_magnitude, allows_constant=not has_signal)


def check_label_scale(registry: ResolvedRegistry, truth: Truth, blend: Array) -> None:
    """Reject an OOF blend that is on another scale than the labels, and so scores worse than a constant."""
    if is_scale_invariant(truth.metric) or is_text(blend) or is_text(truth.y) or blend.shape != truth.y.shape:
        return
    stride = compute_prime_stride(len(truth), _SAMPLED_ROWS)
    actual = compute_profile(blend[::stride], len(truth))
    expected = compute_profile(truth.y[::stride], len(truth))
    if actual.is_probability and expected.is_probability:
        return
    if expected.is_centered and actual.magnitude < expected.magnitude and not actual.is_rank:
        return  # a weak model of a zero-mean target shrinks toward zero
    difference = find_scale_difference(actual, expected)
    if not difference:
        return
    constants = (np.broadcast_to(average(truth.y, axis=0), blend.shape) for average in (np.mean, np.median))
    constant_losses = [truth.loss(constant) for constant in constants]
    if truth.loss(blend) > min(constant_losses):
        registry.checks.reject(
            Check.OUTPUT_RANGE,
            f"the blend of the OOF files ({actual.format_range()}) is on another scale than the labels "
            f"({expected.format_range()}): {difference}. Under {truth.metric.name} it is worse than a constant. "
            "Convert it with postprocess: expm1, sigmoid or scale, or use combine: linear",
        )


def check_crossed_quantiles(statistics: SegmentStatistics) -> None:
    """Reject a blend whose columns cross while its sources' columns are ordered in every sampled row.

    Columns can be ordered for other reasons, so this is only a note unless the metric or the first column's name
    shows that they are quantiles or bounds.
    """
    blend = statistics.blend.sample
    if blend.ndim == 1 or is_text(blend) or len(blend) < _MIN_ORDERED_ROWS:
        return
    if is_nondecreasing(blend).all() or is_nondecreasing(blend[:, ::-1]).all():  # a post-processor may reverse them
        return
    if not all(is_nondecreasing(raw.sample).all() for raw in statistics.raw.values()):
        return
    dataset = statistics.stream.dataset
    registry = dataset.context.registry
    message = (
        "every source's columns rise along each row, but the blend's do not; "
        "if they are quantiles, use postprocess: ordered"
    )
    if _scores_quantile_columns(registry.metric) or _LOWER_BOUND_NAME.search(dataset.columns[0]):
        registry.checks.reject(
            Check.CROSSED_QUANTILES, f"{dataset.ids.origin}, columns {format_items(dataset.columns)}: {message}"
        )
    else:
        note(message)


def _scores_quantile_columns(metric: Step | None) -> bool:
    """Return whether `metric` takes several quantiles of a label, and not the median of each of several labels."""
    if metric is None or metric.objective.quantile is None:
        return False
    return metric.traits.repeats_labels or np.size(metric.objective.quantile) > 1


class OutputValidator:
    """Inspect the output's frames as they are written, then run the checks that need all of them."""

    def __init__(
        self,
        test: Dataset,
        layout: SubmissionLayout,
        expectations: Expectations,
    ) -> None:
        self._registry = test.context.registry
        self._test = test
        self._non_prediction_columns = (*layout.ids, *layout.copied)
        if self._registry.metric:
            expectations = replace(expectations, metric_input=self._registry.metric.traits.takes)
        self.expectations = expectations
        self._sample = test.context.open_table("sample")
        self._cell_types: dict[str, CellType] = {}
        if self._sample:
            columns = [name for name in self._sample.columns if name not in self._non_prediction_columns]
            self._cell_types = infer_cell_types(self._sample, columns)
        self._row_count = 0
        self._format_problem: str | None = None
        self._first_row: pl.DataFrame | None = None
        self._is_constant = True

    def inspect_frames(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield `frames`, recording what the checks need of each."""
        for frame in frames:
            self._inspect_frame(frame)
            yield frame

    def _inspect_frame(self, frame: pl.DataFrame) -> None:
        if self._format_problem is None:
            self._format_problem = self._find_format_problem(frame)
        if self._is_constant:
            predictions = frame.drop(self._non_prediction_columns)
            if self._first_row is None:
                self._first_row = predictions.head(1)
            self._is_constant = all(map(self._equals_first, predictions, self._first_row))
        self._row_count += len(frame)

    def _equals_first(self, column: pl.Series, first: pl.Series) -> bool:
        if not (column.dtype.is_float() and first.dtype.is_float()):
            return bool(column.eq_missing(first.cast(column.dtype, strict=False)).all())
        values = column.to_numpy()
        extremes = np.array([first.item(), values.min(), values.max()])
        if self._registry.config.output.digits is not None:
            extremes = extremes.round(self._registry.config.output.digits)
        return np.allclose(extremes, extremes[0], rtol=1e-14, atol=0)

    def _find_format_problem(self, frame: pl.DataFrame) -> str | None:
        """Describe the first invalid cell of `frame`, in row order."""
        needs_labels = self.expectations.metric_input in LABEL_INPUTS
        violations = []
        for name, cell_type in self._cell_types.items():
            column = frame[name]
            # Every step's result is already known to be finite, so numbers for a numeric column need no pass.
            if not (cell_type.is_numeric and column.dtype.is_numeric()):
                if cell_type is CellType.LIST or not find_invalid_cells(column.unique(), cell_type):
                    continue
                violations += [
                    (rows[0], name, violation) for violation, rows in find_invalid_cells(column, cell_type).items()
                ]
            elif needs_labels and cell_type is not CellType.NUMBER and column.dtype.is_float():
                violation = "a fraction, where the metric and the sample need labels"
                violations += [(row, name, violation) for row in mark_fractions(column).arg_true().head(1)]
        if not violations:
            return None
        row, name, violation = min(violations)
        cell = frame[name][row]
        location = self._test.ids.describe_row(self._row_count + row)
        return f"'{name}' at {location} would be '{'' if cell is None else cell}': {violation}"

    def check_format(self) -> None:
        """Reject a cell that the sample's column does not allow."""
        if self._format_problem and self._sample:
            self._registry.checks.reject(
                Check.OUTPUT_FORMAT,
                f"the output does not match {self._sample.name}: {self._format_problem}. {_LABEL_FIX}",
            )

    def check_fractions(self, predictor: Predictor, formatter: SubmissionFormatter) -> None:
        """Reject fractions in place of labels, unless the sample has fractions too."""
        if formatter.label_encoding.pick_class or CellType.NUMBER in self._cell_types.values():
            return
        for statistics in predictor.statistics.values():
            check_fractional_labels(statistics, self.expectations.metric_input, bool(predictor.blend.postprocess))

    def check_probabilities(self, predictor: Predictor, formatter: SubmissionFormatter) -> None:
        """Reject values outside [0, 1] under a metric of probabilities."""
        if self.expectations.metric_input != MetricInput.PROBABILITIES:
            return
        ranges = [(formatter.low, formatter.high)]
        if self._registry.transform:  # it may leave the metric's units on purpose, or bring the blend into them
            samples = [statistics.blend.sample for statistics in predictor.statistics.values()]
            ranges.append((min(sample.min() for sample in samples), max(sample.max() for sample in samples)))
        if not any(is_probability_range(low, high) for low, high in ranges):
            self._registry.checks.reject(
                Check.OUTPUT_RANGE,
                f"the output would range from {formatter.low:.6g} to {formatter.high:.6g}, but the metric needs "
                f"probabilities from 0 to 1{_describe_extreme_source(predictor)}. Use postprocess: sigmoid for "
                "logits, or postprocess: {use: clip, low: 0, high: 1}",
            )

    def check_magnitude(self, predictor: Predictor, formatter: SubmissionFormatter) -> None:
        """Reject values far larger than the labels or, if their units are unknown, than the sources."""
        extreme = max(formatter.low, formatter.high, key=abs)
        max_magnitude = self.expectations.max_magnitude
        if max_magnitude is None or self._registry.transform or self._registry.config.keep_outliers:
            reference = "the sources"
            max_magnitude = max(
                abs(raw.peak[0]) for statistics in predictor.statistics.values() for raw in statistics.raw.values()
            )
            limit = max(_MAX_PLAUSIBLE_VALUE, _MAX_SOURCE_RATIO * max_magnitude)
        else:
            reference = "the labels"
            limit = _MAX_LABEL_RATIO * max_magnitude
        if abs(extreme) > limit:
            self._registry.checks.reject(
                Check.OUTPUT_RANGE,
                f"the output would hold {extreme:.3g}, far outside {reference} (up to {max_magnitude:.3g})"
                f"{_describe_extreme_source(predictor)}. Remove an expm1 or scale that the values do not need, or "
                "limit them with postprocess: {use: clip, low: ..., high: ...}",
            )

    def check_not_constant(self, predictor: Predictor) -> None:
        """Reject an output with the same values in every row, if a source varies."""
        if not self._is_constant or self._first_row is None:
            return
        steps = (predictor.blend.combine, *predictor.blend.postprocess)
        if self.expectations.allows_constant and any(step.is_learned for step in steps):
            return
        is_continuous = self._first_row.dtypes[0].is_float()
        if self._row_count < (_MIN_CONSTANT_ROWS if is_continuous else _MIN_CONSTANT_LABEL_ROWS):
            return
        for statistics in predictor.statistics.values():
            for name, raw in statistics.raw.items():
                sample = raw.sample
                if (sample != sample[0]).any():
                    self._registry.checks.reject(
                        Check.CONSTANT_BLEND,
                        f"every row of the output would be '{self._first_row.item(0, 0)}', although source '{name}' "
                        f"({get_file_name(self._test, name)}) varies. Check for sources that cancel out, and that any "
                        "threshold, clip, round or output.digits suits the scale of the blend",
                    )
                    return


def _describe_extreme_source(predictor: Predictor) -> str:
    """Name the source file with the value furthest from 0.5, as a clause of a message."""
    ranges = [
        (name, raw.low, raw.high)
        for statistics in predictor.statistics.values()
        for name, raw in statistics.raw.items()
        if raw.low <= raw.high
    ]
    if not ranges:
        return ""
    name, low, high = max(ranges, key=lambda entry: max(0.5 - entry[1], entry[2] - 0.5))
    return f"; {get_file_name(predictor.test, name)} ranges from {low:.3g} to {high:.3g}"
