"""The `check REGISTRY` command: find every problem that a build would meet, and write nothing."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kensemble._utils.notes import collect_notes
from kensemble.commands.build import build
from kensemble.commands.outputs import check_output_table_path
from kensemble.data.context import ExecutionContext, open_context
from kensemble.data.submission import load_test_dataset
from kensemble.exceptions import KensembleError, run_collecting_errors
from kensemble.pipeline.blend import fit_blend
from kensemble.pipeline.checks.sequence import note_step_mismatches
from kensemble.pipeline.output import SubmissionFormatter
from kensemble.pipeline.predict import Predictor
from kensemble.pipeline.training import load_labelled_dataset
from kensemble.pipeline.transform import report_all_source_errors
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry


@dataclass(frozen=True)
class CheckRecord:
    """The result of a check that found no problem."""

    ok: bool
    checked: list[str]  # a line for each dataset or file
    notes: list[str]


def check(registry: ResolvedRegistry) -> CheckRecord:
    """Run a build without writing. If it fails, read each dataset to its end, so that one error lists every problem."""
    blend = registry.blend
    has_labels = registry.config.labels is not None
    has_test = registry.has_side("test") or not registry.has_side("oof")
    check_output = partial(check_output_table_path, registry, registry.output_path)
    with collect_notes() as notes, open_context(registry, cache=False) as context:
        try:
            check_output()
            checked = [_read_oof_dataset(context, blend)] if has_labels else []
            if has_test:
                record = build(registry, cache=False, write=False).record
                test_line = f"test: {len(blend.sources):,} sources, {record.summary.rows:,} rows"
                return CheckRecord(True, [test_line, *checked], record.notes)
            if has_labels:
                fit_blend(context, blend, None)
        except KensembleError:
            tasks: list[Callable[[], object]] = [check_output]
            if has_test:
                tasks.append(partial(_read_test_dataset, context, blend))
            if has_labels:
                tasks.append(partial(_read_oof_dataset, context, blend))
            run_collecting_errors(tasks)
            raise
        note_step_mismatches(registry, blend)
    return CheckRecord(True, checked, notes.format_lines())


def _read_test_dataset(context: ExecutionContext, blend: BlendSpec) -> None:
    test, layout = load_test_dataset(context, blend.sources)
    blend = _remove_learned_steps(context.registry, blend)
    with report_all_source_errors(test, blend, always=True):
        blocks = Predictor(test, blend).iter_blocks()
        # With labels, the output's columns depend on the fit.
        deque(
            blocks if context.registry.config.labels else SubmissionFormatter(test, layout).iter_frames(blocks),
            maxlen=0,
        )


def _remove_learned_steps(registry: ResolvedRegistry, blend: BlendSpec) -> BlendSpec:
    """Return a fixed blend, so that the test files can be read even if the OOF files cannot."""
    if blend.combine.is_learned:
        combine = registry.catalog.create_step("combiner", "mean")
        if blend.is_text:
            combine = replace(registry.catalog.create_step("combiner", "vote"), options={"fractions": True})
        return replace(blend, combine=combine, postprocess=())
    if any(step.is_learned for step in blend.postprocess):
        return replace(blend, postprocess=())
    return blend


def _read_oof_dataset(context: ExecutionContext, blend: BlendSpec) -> str:
    """Read every OOF file; return the report's line about them."""
    labelled = load_labelled_dataset(context, [blend])
    trainings = labelled.load_training_data(blend)
    fold_count = min(len(training.truth.splits()) for training in trainings.values())
    truth = labelled.truth
    return f"oof: {len(blend.sources):,} sources, {len(truth):,} rows, {truth.task}, {fold_count} folds"
