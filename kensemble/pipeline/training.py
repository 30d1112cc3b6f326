"""Load the OOF rows as a `Training` for each segment, and cross-validate a recipe over all segments."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kensemble._utils.arrays import Array, to_index_array
from kensemble._utils.formatting import format_items
from kensemble._utils.notes import note
from kensemble.data.context import ExecutionContext
from kensemble.data.dataset import Dataset
from kensemble.data.labels import Labels, read_labels
from kensemble.data.oof import load_oof_dataset
from kensemble.data.truth import read_truth
from kensemble.exceptions import PluginError
from kensemble.pipeline.checks.draws import require_draws
from kensemble.pipeline.checks.roles import check_oof_roles
from kensemble.pipeline.cross_validation import CrossValidationResult, cross_validate
from kensemble.pipeline.fit import Recipe
from kensemble.pipeline.statistics import SegmentStatistics
from kensemble.pipeline.transform import SegmentStream, report_all_source_errors
from kensemble.plugin.model import Training
from kensemble.plugin.traits import Aggregate, MetricInput
from kensemble.plugin.truth import Truth
from kensemble.registry.resolved import BlendSpec, collect_sources


@dataclass(frozen=True, eq=False)
class LabelledDataset:
    """The OOF dataset with its labels."""

    oof: Dataset
    labels: Labels
    truth: Truth
    statistics: dict[str, SegmentStatistics] = field(default_factory=dict)  # of the last `load_training_data`
    _segment_truths: dict[str, Truth] = field(default_factory=dict)

    def get_segment_truth(self, segment: str) -> Truth:
        """Return the labels of `segment`: the same object for every blend, so that all share its folds."""
        if segment not in self._segment_truths:
            rows = self.oof.segments[segment]
            has_all_rows = len(rows) == len(self.truth)
            self._segment_truths[segment] = self.truth if has_all_rows else self.truth.take(to_index_array(rows))
        return self._segment_truths[segment]

    def get_fold_rows(self) -> list[Array]:
        """Return the ascending rows that each fold holds out, over all segments."""
        rows_by_fold: dict[int, list[Array]] = {}
        for segment, rows in self.oof.segments.items():
            for fold, (_, held_out_rows) in enumerate(self.get_segment_truth(segment).splits()):
                rows_by_fold.setdefault(fold, []).append(to_index_array(rows)[held_out_rows])
        return [np.sort(np.concatenate(parts)) for parts in rows_by_fold.values()]

    def load_training_data(
        self, blend: BlendSpec, spread: bool = False, allow_float32: bool = False
    ) -> dict[str, Training]:
        """Read and normalize the sources of `blend`, by segment. `spread` adds spreads that it does not need."""
        trainings = {}
        for segment in self.oof.segments:
            stream = SegmentStream(self.oof, segment, blend.get_segment_sources(segment), blend.is_text)
            if blend.needs_spread:
                require_draws(self.oof, stream.sources)
            statistics = SegmentStatistics(stream)
            with report_all_source_errors(self.oof, blend):
                preds, spreads = stream.read_all(statistics.raw, spread or blend.needs_spread, allow_float32)
            statistics.check_outliers(blend.combine)
            statistics.update_normalized(preds)
            self.statistics[segment] = statistics
            trainings[segment] = Training(preds, stream.weights, self.get_segment_truth(segment), stream.names, spreads)
            check_oof_roles(statistics, trainings[segment])
        return trainings


def load_labelled_dataset(
    context: ExecutionContext, blends: Sequence[BlendSpec], test: Dataset | None = None
) -> LabelledDataset:
    """Open the OOF files of all `blends` and read the labels. With `test`, the columns follow its order."""
    sources = collect_sources(blends)
    oof = load_oof_dataset(context, sources, test)
    with report_all_source_errors(oof, blends[0]):
        labels = read_labels(oof, sources, blends[0].is_text)
    truth = replace(read_truth(oof, labels, blends), metadata=oof.metadata).apply_objective_targets()
    _note_metric_settings(truth)
    return LabelledDataset(oof, labels, truth)


def _is_undefined_on_column(truth: Truth, index: int) -> bool:
    """Return whether the labels of a column are all equal, and the metric has no value on them."""
    column = truth.select_column(index)
    if len(np.unique(column.y[~np.isnan(column.y)])) > 1:
        return False
    try:
        return bool(np.isnan(column.score(np.arange(len(column), dtype=float))))
    except PluginError:  # a user's metric need not accept one column
        return False


def _note_metric_settings(truth: Truth) -> None:
    """Validate the metric's column weights, and report the columns that it skips and a doubtful `aggregate`."""
    metric = truth.metric
    is_scored = np.ones(len(truth.columns), bool) if truth.column_weights is None else truth.column_weights > 0
    if metric.traits.takes is MetricInput.ORDER and truth.task != "text" and truth.scorer.is_columnwise:
        skipped = [
            truth.columns[index]
            for index in np.flatnonzero(is_scored).tolist()
            if _is_undefined_on_column(truth, index)
        ]
        if skipped:
            note(f"{metric.name} is undefined on the labels of {format_items(skipped, 10)}: left out of the mean")
    worst_case = (Aggregate.MIN, Aggregate.MEAN_MINUS_STD, Aggregate.SHARPE)
    if metric.aggregate is not Aggregate.MEAN and (metric.aggregate in worst_case) != metric.traits.higher_is_better:
        note(f"with {metric.name}, `aggregate: {metric.aggregate}` rewards blends whose groups score unevenly")


@dataclass(frozen=True, eq=False)
class BlendEvaluation:
    """A recipe's fit in each segment, and its predictions of all OOF rows, shaped (rows[, columns])."""

    segments: Mapping[str, CrossValidationResult]
    held_out: Array
    in_sample: Array
    scored_rows: Array  # the rows that some fold holds out; in the others `held_out` repeats `in_sample`
    truth: Truth
    repeated_held_out: tuple[Array, ...] = ()  # like `held_out`, for each repeat of the folds after the first

    @property
    def held_out_score(self) -> float:
        return self.score_rows(self.scored_rows)

    @cached_property
    def in_sample_score(self) -> float:
        return self.truth.score(self.in_sample)

    def score_rows(self, rows: Array) -> float:
        """Return the held-out score of the ascending `rows`, averaged over the repeats of the folds."""
        truth = self.truth if len(rows) == len(self.truth) else self.truth.take(rows)
        return float(np.mean([truth.score(held_out[rows]) for held_out in (self.held_out, *self.repeated_held_out)]))

    def get_seconds(self, stage: str) -> float:
        """Return the time of the stage "fit" or "crossfit", summed over the segments."""
        return sum(result.seconds[stage] for result in self.segments.values())


def evaluate_blend(labelled: LabelledDataset, recipe: Recipe, trainings: Mapping[str, Training]) -> BlendEvaluation:
    """Cross-validate `recipe` in each segment, and put the predictions in the order of the OOF rows."""
    oof = labelled.oof
    results = [cross_validate(recipe, training) for training in trainings.values()]

    def assemble(predictions: Iterable[Array]) -> Array:
        return oof.assemble_segments(dict(zip(trainings, predictions)))

    scored_rows = [to_index_array(oof.segments[name])[result.scored_rows] for name, result in zip(trainings, results)]
    return BlendEvaluation(
        segments=dict(zip(trainings, results)),
        held_out=assemble(result.held_out for result in results),
        in_sample=assemble(result.in_sample for result in results),
        scored_rows=np.sort(np.concatenate(scored_rows)),
        truth=labelled.truth,
        repeated_held_out=tuple(map(assemble, zip(*(result.repeated_held_out for result in results)))),
    )
