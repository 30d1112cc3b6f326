"""Build a submission: fit on the OOF rows, predict the test rows, check the result and write it."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import polars as pl

from kensemble._utils.arrays import to_index_array
from kensemble._utils.formatting import format_count, format_items, format_path
from kensemble._utils.notes import collect_notes
from kensemble._utils.ranks import compute_similarity
from kensemble.commands.build_report import BuildRecord, Score, SegmentRecord, SourceRecord, Summary
from kensemble.commands.outputs import check_output_table_path, iter_resolved_inputs
from kensemble.data.context import ExecutionContext, open_context
from kensemble.data.dataset import Dataset
from kensemble.data.submission import SubmissionLayout, load_test_dataset
from kensemble.exceptions import KensembleError
from kensemble.io.writer import write_frames
from kensemble.ledger.backups import PendingOutput, open_output
from kensemble.pipeline.blend import FittedBlend, OofFit, fit_blend
from kensemble.pipeline.checks.output import OutputValidator
from kensemble.pipeline.checks.sequence import check_test_predictions, note_step_mismatches
from kensemble.pipeline.fit import FittedPipeline, FixedCombiner
from kensemble.pipeline.output import SubmissionFormatter
from kensemble.pipeline.overrides import read_overrides
from kensemble.pipeline.scale import resolve_scale
from kensemble.pipeline.statistics import SegmentStatistics
from kensemble.pipeline.training import BlendEvaluation
from kensemble.pipeline.transform import report_all_source_errors
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry

_MAX_KEPT_FRAME_BYTES = 256 << 20  # a larger submission can be read back from its file


@dataclass(frozen=True)
class BuildResult:
    """A build's report, and everything that is needed to take a snapshot of it."""

    record: BuildRecord
    fit: FittedBlend
    input_digests: Mapping[Path, str]  # of each file that was read
    registry: ResolvedRegistry
    blend: BlendSpec
    path: Path
    ids: tuple[str, ...]  # the output's id columns
    frames: Sequence[pl.DataFrame] = ()  # with `keep_frames`: the output, or one frame without rows if it is too large
    oof_frame: pl.DataFrame | None = None  # the ids and held-out predictions, with `keep_frames` or `oof_output`
    oof_ids: tuple[str, ...] = ()  # the id columns of `oof_frame`


@dataclass
class StagedBuild:
    """A build whose files are still temporary. The run id of `result` is stored with them, and may be replaced."""

    result: BuildResult


def build(
    registry: ResolvedRegistry, output: Path | None = None, variant: str | None = None, **options: Any
) -> BuildResult:
    """Run `stage_build` to its end. The run is not recorded; see `commands.recording`."""
    with stage_build(registry, output, variant, **options) as staged:
        return staged.result


@contextmanager
def stage_build(
    registry: ResolvedRegistry,
    output: Path | None = None,
    variant: str | None = None,
    *,
    cache: bool = True,
    oof_output: Path | None = None,
    fit: FittedBlend | None = None,
    keep_frames: bool = False,
    write: bool = True,
    temporary: bool = False,
) -> Iterator[StagedBuild]:
    """Build into temporary files, which replace the outputs when the `with` block ends without an exception.

    Parameters
    ----------
    oof_output : Path, optional
        Where to write the blend's held-out predictions.
    fit : FittedBlend, optional
        A stored fit. With it nothing is learned and no OOF file is read.
    keep_frames : bool
        Whether to keep the output in `BuildResult.frames`, and the held-out predictions in `oof_frame`.
    write : bool
        Whether to write the submission.
    temporary : bool
        Whether `output` is in a new temporary directory, and so needs no backup or manifest.
    """
    start_time = perf_counter()
    blend = registry.get_blend(variant)
    path = output or registry.output_path
    _check_output_paths(registry, path, oof_output, write)

    with collect_notes() as notes, open_context(registry, cache) as context, ExitStack() as stack:

        def open_pending_output(target: Path) -> PendingOutput:
            directory = None if temporary else registry.directory
            return stack.enter_context(open_output(target, iter_resolved_inputs(registry), directory))

        # The output is opened first, so that an unwritable directory is reported before a long fit.
        submission = open_pending_output(path) if write else None
        pending_outputs = [submission] if submission else []
        test, layout = _open_test_files(context, blend, fit)
        # A stored fit may be applied to other test rows than those that the overrides were written for.
        overrides = read_overrides(test, allow_unknown_ids=fit is not None)

        # Load the OOF rows, cross-validate and fit.
        score = None
        oof_frame = None
        oof_ids: tuple[str, ...] = ()
        fit_seconds = {"fit": 0.0, "crossfit": 0.0}
        if fit is None and registry.config.labels:
            oof_fit = fit_blend(context, blend, test)
            fit = oof_fit.fit
            score = _create_score(oof_fit.evaluation)
            fit_seconds = {stage: oof_fit.evaluation.get_seconds(stage) for stage in fit_seconds}
            if oof_output or keep_frames:
                oof_frame = oof_fit.create_oof_frame()
                oof_ids = oof_fit.labelled.oof.ids.names
            if oof_output and oof_frame is not None:
                saved_oof = open_pending_output(oof_output)
                saved_oof.digest = write_frames(saved_oof.file, oof_output.name, [oof_frame])
                pending_outputs.append(saved_oof)
        elif fit is None:
            fit = FittedBlend(steps=resolve_scale(registry, blend).steps)
        note_step_mismatches(registry, blend)
        predict_start_time = perf_counter()

        # Predict and write the test rows, one block at a time.
        predictor = fit.create_predictor(test, blend)
        formatter = SubmissionFormatter(test, layout, fit.label_encoding, overrides)
        validator = OutputValidator(test, layout, fit.expectations)
        frames = validator.inspect_frames(formatter.iter_frames(predictor.iter_blocks()))
        kept_frames: list[pl.DataFrame] = []
        if keep_frames:
            frames = _keep_frames(frames, kept_frames, _MAX_KEPT_FRAME_BYTES if write else np.inf)
        with report_all_source_errors(test, blend):
            if submission:
                submission.digest = write_frames(submission.file, path.name, frames, registry.config.output.digits)
                submission.file.flush()
            else:
                deque(frames, maxlen=0)  # consume the frames, so that the checks see every row

        # Check the result, and back up the files that it will replace.
        check_test_predictions(predictor, formatter, validator)
        input_digests = context.inputs.compute_digests() if write else {}
        context.inputs.verify_unchanged()
        backup_notes = [line for pending in pending_outputs for line in pending.back_up_target()]

        read_seconds = predict_start_time - start_time - sum(fit_seconds.values())
        record = BuildRecord(
            id=os.urandom(4).hex(),
            output=format_path(path) if write else None,
            variant=variant,
            combine=str(blend.combine),
            postprocess=[str(step) for step in blend.postprocess],
            segments=[
                _create_segment_record(predictor.statistics[segment], predictor.pipelines[segment])
                for segment in registry.segments
            ],
            left_out=[source.name for source in blend.disabled_sources],
            score=score,
            summary=_create_summary(formatter, submission),
            seconds={"read": read_seconds, **fit_seconds, "write": perf_counter() - predict_start_time},
            notes=[*blend.notes, *notes.format_lines(), *backup_notes],
            oof_output=format_path(oof_output) if oof_output else None,
            forecast=blend.forecast,
        )
        fit = replace(fit, expectations=fit.expectations.with_test_profiles(predictor.statistics))
        staged = StagedBuild(
            BuildResult(record, fit, input_digests, registry, blend, path, layout.ids, kept_frames, oof_frame, oof_ids)
        )
        yield staged
        for pending in pending_outputs:
            pending.run_id = staged.result.record.id


def build_oof(
    registry: ResolvedRegistry, variant: str | None = None, *, cache: bool = True, oof_output: Path | None = None
) -> BuildResult:
    """Fit a blend without test files, and write only its held-out predictions, if `oof_output` is given."""
    start_time = perf_counter()
    blend = registry.get_blend(variant)
    _check_output_paths(registry, registry.output_path, oof_output, write=False)
    with collect_notes() as notes, open_context(registry, cache) as context:
        oof_fit = fit_blend(context, blend, None)
        note_step_mismatches(registry, blend)
        input_digests = context.inputs.compute_digests()
        context.inputs.verify_unchanged()
        note_lines = [*blend.notes, *notes.format_lines()]
        oof_frame = None
        if oof_output:
            oof_frame = oof_fit.create_oof_frame()
            with open_output(oof_output, iter_resolved_inputs(registry), registry.directory) as saved_oof:
                saved_oof.registry = registry.path.name if registry.path else None
                saved_oof.digest = write_frames(saved_oof.file, oof_output.name, [oof_frame])
            note_lines += saved_oof.back_up_target()
            note_lines.append("no submission is written and no run is recorded, since there are no test files")
        result = create_oof_result(oof_fit, registry, variant, input_digests, note_lines, start_time, oof_output)
        return replace(result, oof_frame=oof_frame, oof_ids=oof_fit.labelled.oof.ids.names)


def create_oof_result(
    oof_fit: OofFit,
    registry: ResolvedRegistry,
    variant: str | None,
    input_digests: Mapping[Path, str],
    notes: list[str],
    start_time: float,
    oof_output: Path | None = None,
) -> BuildResult:
    """Return the result of a fit without test rows. Its segment records describe the OOF rows."""
    blend = registry.get_blend(variant)
    fit = oof_fit.fit
    segments = []
    for segment, statistics in oof_fit.labelled.statistics.items():
        statistics.blend.update_sample(oof_fit.evaluation.in_sample[to_index_array(statistics.stream.rows)])
        segments.append(_create_segment_record(statistics, fit.models[segment]))
    fit_seconds = {stage: oof_fit.evaluation.get_seconds(stage) for stage in ("fit", "crossfit")}
    record = BuildRecord(
        id=os.urandom(4).hex(),
        output=None,
        variant=variant,
        combine=str(blend.combine),
        postprocess=[str(step) for step in blend.postprocess],
        segments=segments,
        left_out=[source.name for source in blend.disabled_sources],
        score=_create_score(oof_fit.evaluation),
        summary=Summary(rows=0, header=[], preview=[], low=None, mean=None, high=None, bytes=0, digest=""),
        seconds={"read": perf_counter() - start_time - sum(fit_seconds.values()), **fit_seconds, "write": 0.0},
        notes=notes,
        oof_output=format_path(oof_output) if oof_output else None,
    )
    fit = replace(fit, expectations=fit.expectations.with_test_profiles({}))
    return BuildResult(record, fit, input_digests, registry, blend, registry.output_path, ids=())


def _check_output_paths(registry: ResolvedRegistry, path: Path, oof_output: Path | None, write: bool) -> None:
    if write:
        check_output_table_path(registry, path)
    if oof_output:
        check_output_table_path(registry, oof_output)
        if not registry.config.labels or oof_output.resolve() == path.resolve():
            raise KensembleError("the blend's OOF needs oof and labels in the registry, and a path of its own")


def _open_test_files(
    context: ExecutionContext, blend: BlendSpec, stored_fit: FittedBlend | None
) -> tuple[Dataset, SubmissionLayout]:
    """Load the test dataset. With `stored_fit`, its prediction columns must match those of the fit."""
    if stored_fit is None:
        return load_test_dataset(context, blend.sources)
    columns = stored_fit.columns
    test, layout = load_test_dataset(context, blend.sources, [columns, stored_fit.label_encoding.classes])
    if columns and len(columns) != len(test.columns):
        raise KensembleError(
            f"the blend was fitted on {format_count(len(columns), 'prediction column')} "
            f"({format_items(columns)}), but the test files have {len(test.columns)} "
            f"({format_items(test.columns)}). Set test: {{columns: ...}} or test: {{draws: ...}}, and freeze again"
        )
    return test, layout


def _keep_frames(frames: Iterable[pl.DataFrame], kept: list[pl.DataFrame], max_bytes: float) -> Iterator[pl.DataFrame]:
    """Yield `frames`, appending them to `kept`. Beyond `max_bytes`, `kept` holds only a frame without rows."""
    byte_count = 0.0
    for frame in frames:
        byte_count += frame.estimated_size()
        if byte_count > max_bytes:
            kept[:] = [frame.clear()]
        else:
            kept.append(frame)
        yield frame


def _create_score(evaluation: BlendEvaluation) -> Score:
    metric = evaluation.truth.metric
    return Score(
        metric=str(metric),
        held_out=evaluation.held_out_score,
        in_sample=evaluation.in_sample_score,
        rows=len(evaluation.scored_rows),
        higher_is_better=bool(metric.traits.higher_is_better),
    )


def _create_segment_record(statistics: SegmentStatistics, pipeline: FittedPipeline) -> SegmentRecord:
    stream = statistics.stream
    preds = statistics.normalized
    blend = statistics.blend.sample
    source_weights = pipeline.source_weights()
    weights = {} if source_weights is None else dict(zip(stream.names, map(float, source_weights)))
    column_weights = {}
    if isinstance(pipeline.combiner, FixedCombiner) and pipeline.combiner.weights.ndim == 2:
        for name, values in zip(stream.names, pipeline.combiner.get_effective_weights().tolist()):
            column_weights[name] = dict(zip(stream.dataset.columns, values))
    sources = [
        SourceRecord(
            name=source.name,
            weight=weights.get(source.name),
            lb=source.config.lb,
            low=None if stream.text else statistics.raw[source.name].low,
            high=None if stream.text else statistics.raw[source.name].high,
            correlation=compute_similarity(sample, blend),
            normalize=[str(step) for step in source.normalize],
            url=source.config.url,
            note=source.config.note,
            column_weights=column_weights.get(source.name),
        )
        for source, sample in zip(stream.sources, preds)
    ]
    return SegmentRecord(
        stream.segment, len(stream.rows), weights, sources, pipeline.describe(), len(blend), preds, blend
    )


def _create_summary(formatter: SubmissionFormatter, submission: PendingOutput | None) -> Summary:
    return Summary(
        rows=len(formatter.dataset.ids),
        header=list(formatter.header),
        preview=formatter.preview,
        low=formatter.low if formatter.numeric_cell_count else None,
        mean=formatter.total / formatter.numeric_cell_count if formatter.numeric_cell_count else None,
        high=formatter.high if formatter.numeric_cell_count else None,
        bytes=submission.file.tell() if submission else 0,
        digest=(submission.digest or "") if submission else "",
    )
