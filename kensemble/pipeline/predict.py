"""Blend the test rows, block by block, in the output's order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, starmap
from typing import cast

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.progress import report_progress
from kensemble.data.dataset import Dataset
from kensemble.data.source_reader import BlockIterator
from kensemble.io.spill import evaluate_all_blocks
from kensemble.pipeline.checks.draws import require_draws
from kensemble.pipeline.checks.roles import check_test_roles
from kensemble.pipeline.fit import FittedPipeline, FixedCombiner, FixedPostprocessor, needs_whole_segment
from kensemble.pipeline.output import infer_test_classes
from kensemble.pipeline.running_statistics import RunningStatistics
from kensemble.pipeline.statistics import SegmentStatistics
from kensemble.pipeline.steps import (
    are_class_probabilities,
    needs_renormalizing,
    renormalize_rows,
    sort_crossed_quantiles,
)
from kensemble.pipeline.transform import SegmentStream
from kensemble.pipeline.weights import resolve_column_weights, stack_weights
from kensemble.plugin.model import Model, Spread, predict_model
from kensemble.plugin.step import Step
from kensemble.registry.resolved import BlendSpec

_Inputs = tuple[list[Array], Spread]  # a block of each source, and their spreads


@dataclass
class Predictor:
    """Runs a blend on the test rows. `statistics` and `pipelines` are filled, by segment, as `iter_blocks` proceeds."""

    test: Dataset
    blend: BlendSpec
    fitted: Mapping[str, FittedPipeline] = field(default_factory=dict)  # by segment; without one, the steps are fixed
    classes: Sequence[str] = ()  # the class or target of each prediction column, if the labels determined them
    source_count: int | None = None  # see `SegmentStatistics`
    transform_start: int = 0  # index of the first step of `output.transform` to run
    model_index: int | None = None  # see `SegmentStream`
    statistics: dict[str, SegmentStatistics] = field(default_factory=dict)
    pipelines: dict[str, FittedPipeline] = field(default_factory=dict)

    def iter_blocks(self) -> BlockIterator:
        """Yield the final predictions in blocks of (rows[, columns])."""
        is_contiguous = all(isinstance(rows, range) for rows in self.test.segments.values())
        row_count = 0
        for block in self._iter_contiguous_segments() if is_contiguous else self._iter_interleaved_segments():
            row_count += len(block)
            report_progress("Blending", row_count, len(self.test.ids))
            yield block

    def _iter_contiguous_segments(self) -> BlockIterator:
        segments = self.test.segments
        for segment in sorted(segments, key=lambda name: segments[name][0]):
            yield from self._predict_segment(segment)

    def _iter_interleaved_segments(self) -> BlockIterator:
        predictions = self.test.assemble_segments(
            {segment: np.concatenate(list(self._predict_segment(segment))) for segment in self.test.segments}
        )
        block_row_count = self.test.context.get_block_row_count(1, len(self.test.columns))
        for start in range(0, len(predictions), block_row_count):
            yield predictions[start : start + block_row_count]

    def _predict_segment(self, segment: str) -> BlockIterator:
        blend = self.blend
        transform = self.test.context.registry.transform[self.transform_start :]
        sources = blend.get_segment_sources(segment)
        later_steps = (*blend.postprocess, *transform)
        stream = SegmentStream(self.test, segment, sources, blend.is_text, later_steps, model_index=self.model_index)
        if blend.needs_spread:
            require_draws(self.test, sources)
        statistics = self.statistics[segment] = SegmentStatistics(stream, self.source_count)
        pipeline = self.fitted.get(segment) or self._create_fixed_pipeline(stream)
        self.pipelines[segment] = pipeline

        blocks = self._combine_sources(pipeline.combiner, statistics)
        for model in pipeline.postprocessors:
            blocks = _postprocess_blocks(stream, model, blocks)
        blocks = _sample_blocks(blocks, statistics.blend)
        for model in self._create_postprocessors(transform):
            blocks = _postprocess_blocks(stream, model, blocks)
        yield from blocks

    def _create_fixed_pipeline(self, stream: SegmentStream) -> FittedPipeline:
        column_weights = resolve_column_weights(stream.sources, self.test.columns)
        weights = stack_weights(stream.names, stream.weights, column_weights)
        combiner = FixedCombiner(self.blend.combine, weights, stream.names, probabilities=False)
        return FittedPipeline(combiner, self._create_postprocessors(self.blend.postprocess))

    def _create_postprocessors(self, steps: Sequence[Step]) -> tuple[Model, ...]:
        return tuple(FixedPostprocessor(step, tuple(self.classes or infer_test_classes(self.test))) for step in steps)

    def _combine_sources(self, combiner: Model, statistics: SegmentStatistics) -> BlockIterator:
        stream = statistics.stream
        is_fitted = stream.segment in self.fitted
        takes_list = False
        may_renormalize = False
        if isinstance(combiner, FixedCombiner):
            takes_list = combiner.step.traits.listed
            # Without OOF rows, whether the sources are class probabilities is known only after the last test row.
            may_renormalize = not is_fitted and needs_renormalizing(combiner.step, combiner.weights)

        def combine_block(inputs: _Inputs, rows: slice) -> tuple[bool, list[Array]]:
            preds, spread = inputs
            statistics.update_normalized(preds)
            stacked = cast(Array, preds) if takes_list else np.stack(preds)
            blend = predict_model(combiner, stacked, spread, stream.metadata.take(rows))
            blend = sort_crossed_quantiles(blend, preds, self.test.columns)
            return may_renormalize and are_class_probabilities(preds), [blend]

        inputs = stream.iter_blocks(statistics.raw, self.blend.needs_spread)
        is_streamed = not needs_whole_segment(combiner)
        if is_streamed:
            blends = starmap(combine_block, zip(inputs, stream.block_slices, strict=True))
        else:
            blends = starmap(combine_block, [(_concatenate_inputs(inputs), slice(None))])
        for probabilities, (blend,) in evaluate_all_blocks(blends, stream.dataset.context.spill_store):
            if probabilities:
                blend = renormalize_rows(blend)
            yield from [blend] if is_streamed else stream.split_into_blocks(blend)
        check_test_roles(statistics, self.blend.combine, is_fitted)
        statistics.check_outliers(self.blend.combine)


def _concatenate_inputs(inputs: Iterable[_Inputs]) -> _Inputs:
    """Join the blocks of `SegmentStream.iter_blocks` into one block that has every row."""
    blocks, spreads = zip(*inputs)
    preds = [np.concatenate(source_blocks) for source_blocks in zip(*blocks)]
    return preds, {name: np.concatenate([spread[name] for spread in spreads], axis=1) for name in spreads[0]}


def _postprocess_blocks(stream: SegmentStream, model: Model, blocks: BlockIterator) -> BlockIterator:
    if needs_whole_segment(model):
        yield from stream.split_into_blocks(predict_model(model, np.concatenate(list(blocks)), {}, stream.metadata))
    elif isinstance(model, FixedPostprocessor):
        # The sources' whole-segment normalizers must finish first: they need the lock that `apply_step` takes.
        yield from stream.apply_step(model.step, model.postprocess, chain([next(blocks)], blocks))
    else:
        for block, rows in zip(blocks, stream.block_slices, strict=True):
            yield predict_model(model, block, {}, stream.metadata.take(rows))


def _sample_blocks(blocks: BlockIterator, statistics: RunningStatistics) -> BlockIterator:
    for block in blocks:
        statistics.update_sample(block)
        yield block
